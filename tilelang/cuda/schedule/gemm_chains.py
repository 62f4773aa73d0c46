"""Give the first half of a chain of gemms to one warp group.

With 64 rows, two warp groups can only share a gemm by columns. Each then reads all of the left operand, a row's
reduction crosses the groups, and no gemm runs during it. That suits a wide last gemm, as in latent attention, but not
what feeds it:

    for k in range(n):                    for k in range(n):
        s = q @ K[k]                          one group:  s = q @ K[k]; p, c, m = f(s, m); c_sent = c; m_sent = m
        p, c, m = f(s, m)        ->           both:       o = o * c_sent + p @ V[k]
        o = o * c + p @ V[k]                  one group:  m = m_sent

Needs loops, gemms and reductions without layouts. Afterwards a step passes its results and its state only through the
shared buffers of `Kernel.handed`. That is right as it stands, and `chain_turns.py` lets the groups take turns at it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Set

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import OVERHEAD_REGISTERS, RegisterFile
from tilelang.cuda.analysis.producer import pipelined_loops, producer_obstacle
from tilelang.cuda.arch import WARP_GROUP
from tilelang.cuda.layouts.gemm_plan import is_split
from tilelang.cuda.schedule.chain_turns import DECLINED, FIRST, Step
from tilelang.cuda.schedule.loads import EngineLoads, Lives, awaits_loads
from tilelang.cuda.schedule.loop_body import LoopBody
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import Effects, effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import holds_collective, is_parallel, parallel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.transform.context import Context
from tilelang.transform.liveness import lifetimes, overwritten

_ROWS = 64
_MOST_BLOCKS = 1  # With more on a multiprocessor, one's gemms already run during another's arithmetic.
_MAX_SENT_BYTES = 1024  # Of a value that is no operand of a gemm.
_ROOM = 512  # For barriers and alignment.
_SWITCHES = (
    PassConfigKey.TL_DISABLE_PING_PONG, PassConfigKey.TL_DISABLE_WGMMA, PassConfigKey.TL_DISABLE_TMA_LOWER,
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED, PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC,
)  # fmt: skip


def divide_chain(kernel: Kernel, context: Context) -> None:
    if kernel.threads != 2 * WARP_GROUP or not context.machine.has_wgmma or any(map(context.on, _SWITCHES)):
        return
    loops = pipelined_loops(kernel)
    gemms = ops.find(loops[0], ops.Gemm) if len(loops) == 1 else []
    if len({gemm.c.buffer for gemm in gemms}) < 2 or any(gemm.mnk[0] != _ROWS or is_split(gemm) for gemm in gemms):
        return
    lives = lifetimes(kernel, kernel.facts())
    if producer_obstacle(kernel) or awaits_loads(lives, kernel.facts()):
        return
    chain = _Chain(kernel.copy(), context, lives, loops[0])
    if obstacle := chain.obstacle() or chain.divide():
        context.decline(loops[0].span, DECLINED, obstacle)
    else:
        vars(kernel).update(vars(chain.kernel))


def _bytes(buffer: Buffer) -> int:
    return ir.bits_of(buffer) // 8


def _tiles(buffers: Iterable[Buffer]) -> set[Buffer]:
    return ir.in_space(buffers, ir.FRAGMENT, ir.SHARED)


def _linked(seeds: Iterable[Stmt], stmts: list[Stmt], links: Callable[[Effects], Set[Buffer]]) -> set[Stmt]:
    """The seeds, and those of `stmts` that touch what `links` picks from the effects of all that are found."""
    found = set(seeds)
    while True:
        buffers = links(effects_of(ir.seq(found)))
        more = {stmt for stmt in stmts if buffers & effects_of(stmt).touched}
        if more <= found:
            return found
        found |= more


class _Chain:
    def __init__(self, kernel: Kernel, context: Context, lives: Lives, loop: Stmt) -> None:
        self.kernel, self.context, self.lives, self.loop = kernel, context, lives, loop
        self.engine = EngineLoads(kernel, dataclasses.replace(context, decisions=[]), lives)
        self.last, self.step = ops.find(loop, ops.Gemm)[-1], LoopBody(loop).items
        parts = walk.outermost(kernel.body, lambda stmt: not self.is_common(stmt))
        self.work = [stmt for stmt in parts if not (self.is_common(stmt) or self.is_fetched(stmt))]
        fixed = (stmt for stmt in self.work if not self.is_movable(stmt))
        consumed = _linked(fixed, self.work, lambda found: _tiles(found.writes) | {self.last.c.buffer})
        free = [stmt for stmt in self.work if stmt not in consumed]
        gemms = (stmt for stmt in free if isinstance(ops.tile_op(stmt), ops.Gemm))
        self.fed = _linked(gemms, free, lambda found: found.touched & effects_of(ir.seq(free)).writes)
        """The first half: those gemms, and the statements that pass values to them or take values from them."""
        self.made = effects_of(ir.seq(self.fed)).writes
        self.sent = {stmt: own for stmt in self.work if stmt not in self.fed and (own := self.made_for(stmt))}
        inside = [stmt for stmt in self.step if stmt in self.fed]
        touched = dict.fromkeys(access.buffer for access in effects_of(ir.seq(inside)).accesses)
        touched |= dict.fromkeys(buffer for stmt in self.step for buffer in self.sent.get(stmt, ()))
        self.state = [item for item in touched if ir.space_of(item) == ir.FRAGMENT and not self.is_renewed(item)]

    def is_common(self, stmt: Stmt) -> bool:
        """Whether it is control flow or scalar code, which is the same in both groups."""
        is_scalar = type(stmt) is ir.BufferStore and ir.space_of(stmt.buffer) == ir.LOCAL
        is_control = type(stmt) not in (ir.BufferStore, ir.Evaluate) and not (self.is_loops(stmt) or Group.match(stmt))
        return (is_scalar or is_control) and self.engine.slicer.can_compute_at(stmt, *walk.own_expressions(stmt))

    def is_loops(self, stmt: Stmt) -> bool:
        """Whether it is a parallel loop or a branch around some, such as a mask."""
        inner = ir.statements(walk.children(stmt)) if type(stmt) is ir.IfThenElse else [stmt]
        return is_parallel(stmt) or all(is_parallel(item) and not self.is_fetched(item) for item in inner)

    def is_fetched(self, stmt: Stmt) -> bool:
        return stmt in self.engine.loads or stmt in self.engine.gathers

    def is_movable(self, stmt: Stmt) -> bool:
        """Whether any threads could run it."""
        effects = effects_of(stmt)
        is_plain = not effects.has(~Effect.MEMORY) and not any(access.by_pointer for access in effects.accesses)
        is_known = self.is_loops(stmt) or isinstance(ops.tile_op(stmt), ops.Gemm | ops.Combining)
        is_private = is_known and effects.writes == _tiles(effects.writes)
        return is_plain and is_private and self.engine.slicer.can_run(stmt, _tiles(effects.touched))

    def made_for(self, stmt: Stmt) -> list[Buffer]:
        return list(dict.fromkeys(item.buffer for item in effects_of(stmt).accesses if item.buffer in self.made))

    def is_renewed(self, fragment: Buffer) -> bool:
        """Whether each step overwrites it before it reads it, and nothing else uses it."""
        users = [stmt for stmt in self.work if fragment in effects_of(stmt).touched]
        if not set(users) <= set(self.step):
            return False
        first, gemm = users[0], ops.tile_op(users[:2][-1])
        if (
            type(first) is ir.IfThenElse
            and isinstance(gemm, ops.Gemm)
            and gemm.c.is_whole
            and gemm.c.buffer.same_as(fragment)
        ):
            # A mask fills it in some steps, and the gemm clears it in the others.
            first = first.then_case if ir.same(ir.negate(first.condition), gemm.clear) else first
        own = [access for access in effects_of(first).accesses if access.buffer.same_as(fragment)]
        region = overwritten(first, self.engine.facts) or own[-1].region
        return all(access.is_write for access in own) and region is not None and region.is_whole

    def obstacle(self) -> str:
        kernel, step = self.kernel, set(self.step)
        if self.last.a.buffer not in self.made or not any(ops.tile_op(stmt) for stmt in step & self.fed):
            return "it depends on the last gemm or on single threads, or does not feed that gemm"
        hints = [ir.attrs_of(stmt) for stmt in walk.find(kernel.body, ir.For)]
        if (
            any((kernel.reducers, kernel.flags, kernel.keeps_registers, (kernel.min_blocks or 1) > 1))
            or ir.in_space(kernel.layouts, ir.FRAGMENT)
            or any(key.endswith("layout") for attrs in hints for key in attrs)
            or _tiles(kernel.views)
        ):
            return "the program has views or reducers, or states layouts or registers"
        looped = [stmt for stmt in walk.substatements(self.loop) if stmt in self.fed or self.is_fetched(stmt)]
        if not step.issuperset(looped) or FIRST in map(Group.match, walk.substatements(self.loop)):
            return "the loop's tile operations are not in one straight block"
        sendable = all(self.can_send(stmt, buffer) for stmt, own in self.sent.items() for buffer in own)
        if not sendable or any(_bytes(buffer) > _MAX_SENT_BYTES for buffer in self.state):
            return "more than an operand and a few vectors would pass between them"
        return self.resource_obstacle()

    def can_send(self, reader: Stmt, buffer: Buffer) -> bool:
        if ir.space_of(buffer) == ir.FRAGMENT:
            is_operand = isinstance(ops.tile_op(reader), ops.Gemm)
            return is_operand or (_bytes(buffer) <= _MAX_SENT_BYTES and not ops.find(reader, ops.TileOp))
        if buffer not in effects_of(self.loop).writes:
            return True
        lives = self.lives.get(buffer, ())
        is_once = len(lives) == 1 and set(lives[0].fills) <= set(self.step) & self.fed
        return is_once and self.fed.isdisjoint(lives[0].users) and buffer not in effects_of(reader).writes

    def resource_obstacle(self) -> str:
        kernel, machine = self.kernel, self.context.machine
        sizes = {item: _bytes(item) for item in ir.in_space(effects_of(kernel.body).touched, ir.SHARED)}
        stage = sum(sizes[buffer] for buffer, own in self.engine.lives.items() if own[0].stages)
        once, stages = sum(sizes.values()), ir.attrs_of(self.loop)["num_stages"]
        if machine.blocks_by_shared_memory(once + (stages - 1) * stage) > _MOST_BLOCKS:
            return "several blocks may share a multiprocessor"
        sent = sum(_bytes(item) for own in (*self.sent.values(), self.state) for item in own if item not in sizes)
        if stages < 2 or once + stage + sent + _ROOM > machine.shared_bytes:
            return "there is no room for two stages"
        held = ir.in_space(effects_of(self.loop).touched, ir.FRAGMENT)
        needed = sum(_bytes(buffer) // 4 // (WARP_GROUP if buffer in self.made else kernel.threads) for buffer in held)
        most = RegisterFile(machine, kernel.threads, bool(self.engine.gathers)).most()
        return "" if needed + OVERHEAD_REGISTERS <= most else "registers are short"

    def divide(self) -> str:
        """Rewrite the kernel, and say why the groups could take no turns at the result."""
        kernel = self.kernel
        kernel.body = ir.seq(self.grouped(kernel.body))
        without_loads = walk.rewrite_statements(kernel.body, lambda stmt: [] if self.is_fetched(stmt) else None)
        loop = pipelined_loops(dataclasses.replace(kernel, body=without_loads))[0]
        written = effects_of(ir.seq(stmt for stmt in walk.substatements(loop) if Group.match(stmt) == FIRST)).writes
        kernel.handed = tuple(item for item in kernel.buffers if item in written and ir.space_of(item) == ir.SHARED)
        kernel.pinned |= set(kernel.handed)
        kernel.stages |= dict.fromkeys(kernel.handed, 1)
        # Only the copies of the state may read what is handed on.
        read = effects_of(ir.seq(stmt for stmt in self.step if stmt in self.fed)).reads
        return Step(kernel, loop).obstacle() if read.isdisjoint(kernel.handed) else "it works in shared memory"

    def grouped(self, body: Stmt) -> list[Stmt]:
        items, placed = ir.statements(body), list[Stmt]()
        for stmt in items:
            if stmt in self.fed:
                placed.append(FIRST.run(stmt, stmt.span))
                continue
            for fragment in (buffer for buffer in self.sent.get(stmt, ()) if ir.space_of(buffer) == ir.FRAGMENT):
                copy = self.shared_copy(fragment)
                placed.append(_copying(fragment, copy, stmt.span))
                stmt = walk.replace_buffers(stmt, {fragment: copy})
            placed.append(walk.map_children(stmt, self.grouped) if self.is_common(stmt) else stmt)
        if items and items[0].same_as(self.step[0]):
            copies = {fragment: self.shared_copy(fragment) for fragment in self.state}
            end = 1 + max(at for at, stmt in enumerate(placed) if holds_collective(stmt))
            placed[end:end] = [
                *(_copying(fragment, copy, self.loop.span) for fragment, copy in copies.items()),
                *(_copying(copy, fragment, self.loop.span) for fragment, copy in copies.items()),
            ]
        return placed

    def shared_copy(self, fragment: Buffer) -> Buffer:
        return self.kernel.allocate(f"{fragment.name}_sent", ir.shape_of(fragment), ir.dtype_of(fragment), ir.SHARED)


def _copying(source: Buffer, target: Buffer, span: ir.Span) -> Stmt:
    return FIRST.run(parallel(ir.shape_of(source), lambda *at: ir.store(target, at, ir.load(source, at), span), span))
