"""The scheduler: give each load and store a role, a number of slots and a way to learn that it is complete.

| Operation                     | Role      | Slots              | Completion        |
|-------------------------------|-----------|--------------------|-------------------|
| A load that TMA can make      | producer  | the loop's stages  | a ring's mbarrier |
| A gathered operand of wgmma   | producer  | the loop's stages  | a ring's mbarrier |
| An 8-bit operand's transpose  | relay     | two                | a ring's mbarrier |
| Another load in such a loop   | consumers | the loop's stages  | a group of copies |
| A gemm's computed operand     | consumers | two                | the block barrier |
| The store of an accumulator   | consumers | up to four a warp  | a group of stores |

All that need shared memory are options in one budget.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import OVERHEAD_REGISTERS, Occupancy
from tilelang.cuda.analysis.producer import pipelined_loops
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.arch import WARP, WARP_GROUP
from tilelang.cuda.memory.borrowing import borrow_shared_memory
from tilelang.cuda.memory.budget import Budget, Option
from tilelang.cuda.memory.shared_memory import require_room, total_bytes
from tilelang.cuda.schedule.block_order import BlockOrder
from tilelang.cuda.schedule.handovers import handovers
from tilelang.cuda.schedule.loads import EngineLoads, stages_to_hide_loads, thread_loads
from tilelang.cuda.schedule.multicast import pair_blocks
from tilelang.cuda.schedule.prefetch import prefetch
from tilelang.cuda.schedule.relays import Relay
from tilelang.cuda.schedule.rings import PAIR, Ring, signals_on
from tilelang.cuda.schedule.stores import EngineStores
from tilelang.cuda.schedule.waits import started
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Group, Kernel, Role
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region
from tilelang.transform.allocation import ALWAYS
from tilelang.transform.channels import Message, Publish, Reserve, bundled, connect, in_slot
from tilelang.transform.context import Context
from tilelang.transform.liveness import Lifetime, lifetimes
from tilelang.transform.slicing import with_guards_for_jumps

_MAX_DEPTH = 32
_DRAWING_BLOCKS = 1
_LONG_LOOP, _LONE_SLOTS = 32, 4
_ROOM = 256  # For the barriers that later passes add.
_SHORT = "shared memory is short"
# Rough gains. They only rank the options when not all of them fit.
_DEPTH_GAINS = (0.45, 0.6, 0.8, 0.94, 0.99)
_PERSISTENCE_GAIN, _SECOND_SLOT_GAIN, _ALTERNATION_GAIN = 1.05, 1.01, 1.02


def schedule(kernel: Kernel, context: Context) -> None:
    """Needs layouts. Afterwards shared buffers have slots and addresses, and the body its roles and order of tiles."""
    kernel.drop_unused_buffers()
    if any(walk.leaves_early(ir.seq(kernel.body, loop.body)) for loop in pipelined_loops(kernel)):
        uniformity = Uniformity(kernel)
        kernel.body = with_guards_for_jumps(kernel.body, lambda test: not uniformity.varies(test))
    _Scheduler(kernel, context).run()
    require_room(kernel, context)


class _Scheduler:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context = kernel, context
        self.lives = lifetimes(kernel, kernel.facts())
        self.engine = EngineLoads(kernel, context, self.lives)
        others = {buffer: lives for buffer, lives in self.lives.items() if buffer not in self.engine.lives}
        self.prefetched = thread_loads(kernel, context, others)
        self.handovers = list(handovers(kernel, context))
        self.order = BlockOrder(kernel, context)
        self.pairing = pair_blocks(self.engine, self.order.obstacle)
        self.rings = {self.ring_for(messages): messages for messages in bundled(self.engine.lives)}
        self.alternating = self.computed_operands(others) if self.rings else []
        self.registers = Occupancy(kernel, context.machine, bool(self.engine.gathers))
        self.may_persist = bool(self.rings) and self.order.may_persist(self.can_draw())
        self.stores = EngineStores(kernel, context)
        self.asked = {life.buffer: life.stages for life in sorted(self.prefetched, key=lambda life: life.stages)}
        """The most stages that a loop asks for, for each buffer whose loads can start early."""
        self.asked |= {buffer: item.stages for item in self.handovers for buffer in item.buffers}
        for ring, messages in self.rings.items():
            self.asked |= dict.fromkeys(ring.slotted, max(1, *(life.stages for item in messages for life in item)))

    def ring_for(self, messages: Sequence[Message]) -> Ring:
        buffers, lives = tuple(life.buffer for life in messages[0]), [life for item in messages for life in item]
        fetched = [life.buffer for life in messages[0] if self.engine.gathers.isdisjoint(life.fills)]
        is_shared = self.pairing and any(fill in self.pairing.fills for life in lives for fill in life.fills)
        accesses = effects_of(ir.seq(user for life in lives for user in life.users)).accesses
        is_touched = any(not access.asynchronous for access in accesses if access.buffer in set(buffers))
        size, blocks = sum(Region.whole(buffer).bytes for buffer in fetched), PAIR if is_shared else 1
        gatherers = (WARP_GROUP + WARP_GROUP // WARP) * (len(fetched) < len(buffers))
        return Ring.create(
            self.kernel, buffers, 1 + gatherers, is_touched, bytes=size, blocks=blocks, is_gathered=gatherers > 0
        )

    def can_draw(self) -> bool:
        """One warp draws tiles, for one block. Where blocks share a multiprocessor, each hides the other's start."""
        stages = {buffer: max(1, own[0].stages) for buffer, own in self.engine.lives.items()}
        size = sum(count * total_bytes(self.kernel, buffer) for buffer, count in stages.items())
        return not (self.pairing or self.engine.gathers) and self.registers.resident_blocks(size) <= _DRAWING_BLOCKS

    def computed_operands(self, lives: dict[Buffer, list[Lifetime]]) -> list[Buffer]:
        """With two slots, writing one need not wait for the other warps' gemms on the last, which saves a barrier.

        The remaining barrier, before the gemm, keeps a fast warp from getting two slots ahead.
        """
        switches = PassConfigKey.TL_DISABLE_ALTERNATE_STAGES, PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC
        has_jumps = walk.find(self.kernel.body, ir.Break, ir.Continue)

        def meets_at_a_gemm(life: Lifetime) -> bool:
            is_operand = any(isinstance(ops.tile_op(user), ops.Gemm) for user in life.users)
            return (
                is_operand and life not in self.prefetched and life.buffer not in effects_of(ir.seq(life.users)).writes
            )

        found = [buffer for buffer, own in lives.items() if own[0].stages > 1 and all(map(meets_at_a_gemm, own))]
        return [] if has_jumps or any(map(self.context.on, switches)) else found

    def pipelines(self, depth: int) -> Option:
        """Loads in as many slots as their loops ask for, up to `depth`. With 0 there is no producer."""
        # The producer may write a slot from the very start.
        held = {buffer: (0, 0) for ring in self.rings for buffer in ring.slotted if depth}
        slots = {buffer: min(depth, stages) for buffer, stages in self.asked.items() if depth > 1 or buffer in held}
        return Option(_DEPTH_GAINS[depth] if depth < len(_DEPTH_GAINS) else 1 - 0.04 / depth, slots, held)

    def extras(self, base: Option) -> list[list[Option]]:
        ladders = self.stores.options()
        if not base.held:
            return ladders
        ladders += [[Option(_ALTERNATION_GAIN, {buffer: 2}), Option()] for buffer in self.alternating]
        # The next tile's loads start early, so nothing shares the rings' memory, and a second slot has a use.
        held, single = dict.fromkeys(base.held, ALWAYS), [ring for ring in self.rings if base.slots[ring.full] == 1]
        ticket = dict.fromkeys(self.order.counter.ring.slotted if self.order.counter else (), 1)
        persistent = [
            Option(
                _PERSISTENCE_GAIN * _SECOND_SLOT_GAIN**count,
                ticket | {buffer: 2 for ring in single[:count] for buffer in ring.slotted},
                held,
            )
            for count in reversed(range(len(single) + 1))
        ]
        return [*ladders, [*persistent, Option()]] if self.may_persist else ladders

    def resident_blocks(self, base: Option, shared_bytes: int) -> int:
        if base.held:
            return self.registers.resident_blocks(shared_bytes)
        # Two blocks hide each other's latency, unless they await their own loads or have only a warp or two.
        threads = self.kernel.threads
        useful = 4 * WARP_GROUP // threads if threads < WARP_GROUP else 4 if self.engine.is_exposed else 2
        return min(useful, self.context.machine.blocks_by_shared_memory(shared_bytes))

    def spare_slots(self, budget: Budget, chosen: list[Option]) -> Option:
        """More stages than a loop asks for, if nothing else hides its loads and the memory would be idle."""
        base, loops, context = chosen[0], pipelined_loops(self.kernel), self.context
        is_alone = (ir.static(math.prod(self.kernel.grid)) or math.inf) <= context.machine.multiprocessors
        if (len(loops) != 1 and not (is_alone and base.held)) or context.on(PassConfigKey.TL_DISABLE_EXTRA_STAGES):
            return Option()
        if base.held:
            blocks = 1 if is_alone else self.registers.resident_blocks(budget.placed(chosen).shared_bytes)
            # Only the grid or traded registers fix the number of resident blocks. ptxas may leave room for more.
            is_fixed = is_alone or any(self.registers.trade(blocks))
            wanted = min(stages_to_hide_loads(loop, blocks) for loop in loops) if is_fixed else 0
        else:
            # A block that has its multiprocessor to itself hides a long loop's loads only by starting them early.
            blocks, wanted = 2, _LONE_SLOTS if is_alone and (ir.static(loops[0].extent) or 0) >= _LONG_LOOP else 0
        buffers = list(base.held) or [life.buffer for life in self.prefetched]
        for depth in range(wanted, 2, -1):
            option = Option(slots={buffer: depth for buffer in buffers if 1 < base.slots.get(buffer, 0) < depth})
            needed = budget.placed([*chosen, option]).shared_bytes + _ROOM
            if option.slots and context.machine.blocks_by_shared_memory(needed) >= blocks:
                context.decide(loops[0].span, f"{depth} stages, as shared memory is free")
                return option
        return Option()

    def run(self) -> None:
        kernel, context, asked = self.kernel, self.context, max(self.asked.values(), default=0)
        budget = Budget(kernel, context, self.lives.keys())
        bases = [self.pipelines(depth) for depth in reversed(range(min(asked, _MAX_DEPTH) + 1))]
        chosen = budget.choose(bases, self.extras, self.resident_blocks)
        if chosen is None:
            context.decide(kernel.span, "to fit shared memory: no padding")
            budget.tighten()
            chosen = bases[-1:]
        placed = budget.final([*chosen, self.spare_slots(budget, chosen)])
        kernel.stages, kernel.offsets, kernel.shared_bytes = placed.stages, placed.offsets, placed.shared_bytes
        depth = max(chosen[0].slots.values(), default=0)
        has_producer, is_persistent = bool(chosen[0].held), any(option.held for option in chosen[1:])
        if depth < asked:
            fewer = f"at most {depth} stages of {asked}" if depth else "no loads ahead"
            context.decide(kernel.span, f"to fit shared memory: {fewer}")
        if self.may_persist and not is_persistent:
            context.decline(kernel.span, "no persistent blocks", _SHORT)
        for buffer in (buffer for buffer in self.alternating if buffer not in kernel.stages):
            context.decline(self.lives[buffer][0].span, f"`{buffer.name}`: one stage", _SHORT)
        if has_producer:
            self.split_roles()
        if depth > 1:
            for handover in self.handovers:
                handover.apply(kernel, context)
            prefetch(kernel, context, self.prefetched)
        self.stores.apply()
        if kernel.shared_bytes > context.machine.shared_bytes:
            borrow_shared_memory(budget)
        self.order.apply(self.pairing if has_producer else None, is_persistent)

    def fetch(self, fill: Stmt, ring: Ring) -> Stmt | None:
        if fill in self.engine.gathers:
            stages = self.kernel.stages[ring.full]
            self.context.decide(fill.span, f"copy: gathered by a producer warp group, {stages} stages")
            return started(fill)
        load, pairing = self.engine.loads[fill], self.pairing
        if load is None:
            self.context.decide(fill.span, "copy: TMA, joined with the tile's other parts")
            return None
        op, text = load.replace(channel=ring), load.mode
        if pairing is not None and fill in pairing.fills:
            op, text = op.replace(rank=pairing.rank, shares=pairing.shares), f"{text}, multicast to a pair of blocks"
        self.context.assume_alignment(self.kernel, load.window.buffer, 16 // dtypes.size(load.window.dtype))
        self.context.decide(load.span, f"copy: TMA from a producer warp, {self.kernel.stages[ring.full]} stages{text}")
        return op.to_stmt()

    def split_roles(self) -> None:
        """The producer and a relay get their work and the control flow that leads to it. The consumers get the rest."""
        kernel = self.kernel
        kernel.min_blocks = self.registers.resident_blocks(kernel.shared_bytes)
        relay = Relay(self.engine, self.rings, self.lives)
        hints = self.engine.prefetches()
        kernel.body = connect(kernel.body, dict([*self.rings.items(), *relay.channels.items()]))
        lives = ((ring, life) for ring, messages in self.rings.items() for message in messages for life in message)
        produced = {fill: self.fetch(fill, ring) for ring, life in lives for fill in life.fills}
        produced |= signals_on(self.rings, Reserve | Publish, kernel.body)
        fewer, more = self.registers.trade(kernel.min_blocks, 0 if relay.channels else OVERHEAD_REGISTERS)
        relayed = relay.work(fewer)
        consumers = walk.rewrite_statements(kernel.body, dict.fromkeys([*produced, *relayed], ()).get)
        starts = []
        for buffer in self.alternating:
            if buffer in kernel.stages and not any(buffer.same_as(ring.buffers[0]) for ring in relay.channels):
                cursor = kernel.scalar(f"{buffer.name}_stage")
                # It is set outside the roles, so that the turns go on from one tile of a persistent block to the next.
                starts.append(ir.assign(cursor, 0))
                consumers = self.alternated(consumers, buffer, cursor)
        # Only a whole warp group can give up its registers.
        added = Group(kernel.threads, WARP_GROUP if (fewer or self.engine.gathers) and not relay.channels else WARP)
        slicer = self.engine.slicer_of_body()
        bodies = {Role("producer", added, fewer): slicer.extract(produced | hints)}
        if relay.channels:
            bodies[Role("relay", relay.group, fewer)] = slicer.extract(relayed)
        bodies[Role("consumers", kernel.all_threads, more)] = consumers
        kernel.roles, kernel.threads = tuple(bodies), sum(role.group.count for role in bodies)
        kernel.body = ir.seq(starts, (role.group.run(body) for role, body in bodies.items()))

    def alternated(self, body: Stmt, buffer: Buffer, cursor: Expr) -> Stmt:
        firsts = [next(iter(life.fills)) for life in self.lives[buffer]]
        self.context.decide(firsts[0].span, f"`{buffer.name}`: two stages in turn, which saves a barrier")
        self.kernel.alternating += (buffer,)
        turned = {stmt: [ir.assign(cursor, 1 - cursor, stmt.span), stmt] for stmt in firsts}
        return in_slot([buffer], cursor, walk.rewrite_statements(body, turned.get))
