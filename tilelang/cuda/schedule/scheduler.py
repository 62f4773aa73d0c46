"""The scheduler: give each load and store a role, a number of slots and a way to learn that it is complete.

| Operation                     | Role      | Slots              | Completion        |
|-------------------------------|-----------|--------------------|-------------------|
| A load that TMA can make      | producer  | the loop's stages  | a ring's mbarrier |
| A gathered operand of wgmma   | producer  | the loop's stages  | a ring's mbarrier |
| Another load in such a loop   | consumers | the loop's stages  | a group of copies |
| A gemm's computed operand     | consumers | two                | the block barrier |
| The store of an accumulator   | consumers | up to four a warp  | a group of stores |

All that need shared memory are options in one budget.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import Occupancy
from tilelang.cuda.analysis.producer import pipelined_loops
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.arch import WARP, WARP_GROUP
from tilelang.cuda.lower.tma import Warm
from tilelang.cuda.memory.borrowing import borrow_shared_memory
from tilelang.cuda.memory.budget import Budget, Option
from tilelang.cuda.memory.shared_memory import require_room, total_bytes
from tilelang.cuda.schedule.block_order import BlockOrder
from tilelang.cuda.schedule.handovers import handovers
from tilelang.cuda.schedule.loads import EngineLoads, stages_to_hide_loads, thread_loads
from tilelang.cuda.schedule.multicast import pair_blocks
from tilelang.cuda.schedule.prefetch import prefetch
from tilelang.cuda.schedule.rings import PAIR, Ring
from tilelang.cuda.schedule.stores import EngineStores
from tilelang.cuda.schedule.waits import started
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Group, Kernel, Role
from tilelang.ir.nodes import Buffer, Stmt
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
        self.persistent: set[Option] = set()
        self.depths: dict[Option, int] = {}

    def ring_for(self, messages: Sequence[Message]) -> Ring:
        buffers, lives = tuple(life.buffer for life in messages[0]), [life for item in messages for life in item]
        fetched = [life.buffer for life in messages[0] if self.engine.gathers.isdisjoint(life.fills)]
        size = sum(math.prod(ir.shape_of(buffer)) * dtypes.size(ir.dtype_of(buffer)) for buffer in fetched)
        is_shared = self.pairing and any(fill in self.pairing.fills for life in lives for fill in life.fills)
        accesses = effects_of(ir.seq(user for life in lives for user in life.users)).accesses
        is_touched = any(not access.asynchronous for access in accesses if access.buffer in set(buffers))
        return Ring.create(
            self.kernel, buffers, size, PAIR if is_shared else 1, is_touched, len(fetched) < len(buffers)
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
        has_jumps = any(type(stmt) in (ir.Break, ir.Continue) for stmt in walk.substatements(self.kernel.body))

        def meets_at_a_gemm(life: Lifetime) -> bool:
            is_operand = any(isinstance(ops.tile_op(user), ops.Gemm) for user in life.users)
            return (
                is_operand and life not in self.prefetched and life.buffer not in effects_of(ir.seq(life.users)).writes
            )

        found = [buffer for buffer, own in lives.items() if own[0].stages > 1 and all(map(meets_at_a_gemm, own))]
        return [] if has_jumps or any(map(self.context.on, switches)) else found

    def pipelines(self, depth: int) -> Option:
        """Loads in as many slots as their loops ask for, up to `depth`. With 0 there is no producer."""
        slots: dict[Buffer, int] = {}
        for ring, messages in self.rings.items() if depth else ():
            asked = max(life.stages for message in messages for life in message)
            slots |= dict.fromkeys(ring.slotted, max(1, min(depth, asked)))
        # The producer may write a slot from the very start.
        held = dict.fromkeys(slots, (0, 0))
        for life in self.prefetched if depth > 1 else ():
            slots[life.buffer] = max(min(depth, life.stages), slots.get(life.buffer, 0))
        for handover in self.handovers if depth > 1 else ():
            slots |= dict.fromkeys(handover.buffers, min(depth, handover.stages))
        option = Option(_DEPTH_GAINS[depth] if depth < len(_DEPTH_GAINS) else 1 - 0.04 / depth, slots, held)
        self.depths[option] = depth
        return option

    def extras(self, base: Option) -> list[list[Option]]:
        ladders = self.stores.options()
        if not base.held:
            return ladders
        ladders += [[Option(_ALTERNATION_GAIN, {buffer: 2}), Option()] for buffer in self.alternating]
        # The next tile's loads start early, so nothing shares the rings' memory, and a second slot has a use.
        held, single = dict.fromkeys(base.held, ALWAYS), [ring for ring in self.rings if base.slots[ring.full] == 1]
        ticket = dict.fromkeys(self.order.drawing.ring.slotted if self.order.drawing else (), 1)
        persistent = [
            Option(
                _PERSISTENCE_GAIN * _SECOND_SLOT_GAIN**count,
                ticket | {buffer: 2 for ring in single[:count] for buffer in ring.slotted},
                held,
            )
            for count in reversed(range(len(single) + 1))
        ]
        self.persistent.update(persistent)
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
        kernel, context = self.kernel, self.context
        lives = [*self.prefetched, *(life for own in self.engine.lives.values() for life in own)]
        asked = max([*(max(life.stages, 1) for life in lives), *(item.stages for item in self.handovers)], default=0)
        budget = Budget(kernel, context, self.lives.keys())
        bases = [self.pipelines(depth) for depth in reversed(range(min(asked, _MAX_DEPTH) + 1))]
        chosen = budget.choose(bases, self.extras, self.resident_blocks)
        if chosen is None:
            context.decide(kernel.span, "to fit shared memory: no padding")
            budget.tighten()
            chosen = bases[-1:]
        depth = self.depths[chosen[0]]
        spare = self.spare_slots(budget, chosen)
        placed = budget.final([*chosen, spare])
        kernel.stages, kernel.offsets, kernel.shared_bytes = placed.stages, placed.offsets, placed.shared_bytes
        has_producer, is_persistent = bool(chosen[0].held), not self.persistent.isdisjoint(chosen)
        self.record(depth, asked, is_persistent)
        if has_producer:
            self.split_roles()
        staged = {item.loop: item.rewritten(min(depth, item.stages)) for item in self.handovers if depth > 1}
        kernel.body = ir.seq(staged.get(stmt, stmt) for stmt in ir.statements(kernel.body))
        slots = {life: spare.slots.get(life.buffer, min(depth, life.stages)) for life in self.prefetched if depth > 1}
        prefetch(kernel, context, slots)
        self.stores.apply()
        if kernel.shared_bytes > context.machine.shared_bytes:
            borrow_shared_memory(budget)
        self.order.apply(self.pairing if has_producer else None, is_persistent)

    def record(self, depth: int, asked: int, is_persistent: bool) -> None:
        kernel, context, room = self.kernel, self.context, "shared memory is short"
        if depth < asked:
            fewer = f"at most {depth} stages of {asked}" if depth > 1 or (depth and self.rings) else "no loads ahead"
            context.decide(kernel.span, f"to fit shared memory: {fewer}")
        if self.may_persist and not is_persistent:
            context.decline(kernel.span, "no persistent blocks", room)
        for handover in self.handovers if depth > 1 else ():
            context.decide(handover.loop.span, f"tiles and barriers: {min(depth, handover.stages)} stages")
        for buffer in self.alternating:
            span, text = self.lives[buffer][0].span, "two stages in turn"
            if buffer in kernel.stages:
                context.decide(span, f"`{buffer.name}`: {text}, which saves a barrier")
            else:
                context.decline(span, f"`{buffer.name}`: one stage", room)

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
        self.context.rely_on_alignment(self.kernel, load.window.buffer, 16 // dtypes.size(load.window.dtype))
        self.context.decide(load.span, f"copy: TMA from a producer warp, {self.kernel.stages[ring.full]} stages{text}")
        return op.to_stmt()

    def warm(self, stmt: Stmt, window: Region) -> Stmt:
        self.context.rely_on_alignment(self.kernel, window.buffer, 16 // dtypes.size(window.dtype))
        self.context.decide(stmt.span, f"`{window.buffer.name}`: brought into L2 by the producer")
        return Warm(window, span=stmt.span).to_stmt()

    def split_roles(self) -> None:
        """The producer gets the fetches and the control flow that leads to them. The consumers get the rest."""
        kernel, sends = self.kernel, (Reserve, Publish)
        hints = {stmt: list(map(partial(self.warm, stmt), own)) for stmt, own in self.engine.tiles_to_warm().items()}
        kernel.body = connect(kernel.body, {ring: messages for ring, messages in self.rings.items()})
        lives = ((ring, life) for ring, messages in self.rings.items() for message in messages for life in message)
        produced = {fill: self.fetch(fill, ring) for ring, life in lives for fill in life.fills}
        produced |= {stmt: stmt for stmt in walk.substatements(kernel.body) if isinstance(ops.tile_op(stmt), sends)}
        producer = self.engine.slicer_of_body().extract(produced | hints)
        consumers = walk.rewrite_statements(kernel.body, lambda stmt: [] if stmt in produced else None)
        starts = []
        for buffer in (buffer for buffer in self.alternating if buffer in kernel.stages):
            cursor = kernel.allocate(f"{buffer.name}_stage", (1,), "int32", ir.LOCAL)
            # It is set outside the roles, so that the turns go on from one tile of a persistent block to the next.
            starts.append(ir.store(cursor, [0], 0))
            consumers = self.alternated(consumers, buffer, cursor)
        kernel.min_blocks = self.registers.resident_blocks(kernel.shared_bytes)
        fewer, more = self.registers.trade(kernel.min_blocks)
        # Only a whole warp group can give up its registers.
        added = Group(kernel.threads, WARP_GROUP if fewer or self.engine.gathers else WARP)
        kernel.roles = Role("producer", added, fewer), Role("consumers", kernel.all_threads, more)
        kernel.body = ir.seq(starts, added.run(producer), kernel.all_threads.run(consumers))
        kernel.threads += added.count

    def alternated(self, body: Stmt, buffer: Buffer, cursor: Buffer) -> Stmt:
        firsts = {next(iter(life.fills)) for life in self.lives[buffer]}

        def visit(stmt: Stmt) -> Any:
            return [ir.store(cursor, [0], 1 - ir.load(cursor, [0]), stmt.span), stmt] if stmt in firsts else None

        self.kernel.alternating += (buffer,)
        return in_slot([buffer], ir.load(cursor, [0]), walk.rewrite_statements(body, visit))
