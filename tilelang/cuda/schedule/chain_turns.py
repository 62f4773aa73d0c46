"""Two warp groups take turns at the first half of a chain of gemms, and each does its columns of every last gemm.

A step is `head` (the first gemm), `middle` (the arithmetic, which carries state from step to step) and `tail` (the last
gemm). The second group puts off each even tail, so that its head runs during the first group's middle:

    first:   head(0) middle(0) tail(0)                   tail(1)  head(2) ...
    second:  head(1)           tail(0)   middle(1)       tail(1)  head(3) ...

Needs the groups of `gemm_chains.py`, roles and addresses. A channel of one slot takes each middle's results and state
to both groups. Every fetched tile has two slots, so a step's loads need only the releases of the step before last.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilelang.cuda.analysis.producer import pipelined_loops
from tilelang.cuda.arch import WARP, WARP_GROUP
from tilelang.cuda.lower.tma import TileLoad
from tilelang.cuda.schedule.loop_body import LoopBody
from tilelang.cuda.schedule.rings import Ring, has_room_for_barriers
from tilelang.cuda.schedule.waits import holds
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import Effects, effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import holds_collective
from tilelang.ir.nodes import Stmt
from tilelang.transform.channels import Acquire, ChannelOp, Release, in_slot
from tilelang.transform.context import Context

FIRST, SECOND = Group(0, WARP_GROUP), Group(WARP_GROUP, WARP_GROUP)
DECLINED = "warp groups take no turns at the first gemm"
_HARMLESS = Effect.MEMORY | Effect.TRAPS | Effect.PRINTS | Effect.WARP_BARRIER


def take_turns(kernel: Kernel, context: Context) -> None:
    if not kernel.handed:
        return
    loop = next((loop for loop in pipelined_loops(kernel) if holds(loop, ops.Gemm)), None)
    step = Step(kernel, loop) if loop and kernel.roles else None
    obstacle = "there is no producer" if step is None else step.obstacle()
    if step is None or obstacle or not has_room_for_barriers(kernel, context, 1):
        context.decline(kernel.span, DECLINED, obstacle or "shared memory is short")
        kernel.handed = ()
        return
    context.decide(step.loop.span, "two warp groups take turns at the first gemm and its arithmetic")
    turns = {step.loop: step.in_turns()}
    kernel.body = walk.rewrite_statements(kernel.body, lambda stmt: turns.get(stmt) or _with_prefetches(stmt))


def _with_prefetches(loop: Stmt) -> Stmt | None:
    """Both slots are held for long, so a load starts late. The producer first brings its tile into L2."""
    if type(loop) is not ir.For or not ir.attrs_of(loop).get("num_stages") or walk.leaves_early(loop.body):
        return None
    var, own = loop.loop_var, walk.defined_variables(loop.body)
    loads = (op for op in map(ops.tile_op, ir.statements(loop.body)) if type(op) is TileLoad)
    hints = [op.replace(channel=None).to_stmt() for op in loads if all(map(walk.is_pure, op.window.starts))]
    hints = [walk.substitute(hint, {var: var + 1}) for hint in hints if own.isdisjoint(walk.variables(hint))]
    return walk.rebuild(loop, bodies=[[ir.when(var + 1 < loop.extent, hints), loop.body]])


def _effects(stmts: Iterable[Stmt]) -> Effects:
    return effects_of(ir.seq(stmts))


class Step:
    """The block of a chain's loop that holds its gemms, taken apart."""

    def __init__(self, kernel: Kernel, loop: Stmt) -> None:
        self.kernel, self.loop, self.body, handed = kernel, loop, LoopBody(loop), set(kernel.handed)
        items = self.body.items
        places = [at for at, stmt in enumerate(items) if holds_collective(stmt) or holds(stmt, ChannelOp)]
        self.before, self.items, self.after = (
            items[: places[0]],
            items[places[0] : places[-1] + 1],
            items[places[-1] + 1 :],
        )
        self.binds = [stmt for stmt in self.items if type(stmt) is ir.Bind]
        grouped = {stmt: stmt.body for stmt in self.items if Group.match(stmt) == FIRST}
        self.receiving = [body for body in grouped.values() if handed & effects_of(body).reads]
        self.own = {body: None for body in grouped.values() if body not in set(self.receiving)}
        """What the group does whose turn it is."""
        read, others = _effects(self.own).reads, (stmt for stmt in self.items if stmt not in grouped)
        shared = _effects(stmt for stmt in others if not holds(stmt, ChannelOp)).touched
        self.head: list[Stmt] = []
        self.middle: list[Stmt] = []
        self.tail: list[Stmt] = []
        late = handed | _effects(self.receiving).writes
        for stmt in (grouped.get(stmt, stmt) for stmt in self.items if type(stmt) is not ir.Bind):
            op, touched = ops.tile_op(stmt), effects_of(stmt).touched
            is_signal = isinstance(op, Acquire) or (isinstance(op, Release) and not touched & shared)
            if stmt in self.own or (is_signal and touched & read):
                (self.middle if touched & late else self.head).append(stmt)
                late |= touched if touched & late else set()
            elif stmt not in set(self.receiving):
                self.tail.append(stmt)

    def obstacle(self) -> str:
        kernel, loop, handed = self.kernel, self.loop, set(self.kernel.handed)
        around, effects = _effects([*self.body.around, *self.before, *self.after]), effects_of(loop)
        signals, written = ops.find(loop, ChannelOp), effects_of(kernel.body).writes
        fetched = {buffer for op in signals for buffer in op.channel.buffers}
        work = _effects(stmt for stmt in self.items if not isinstance(ops.tile_op(stmt), ChannelOp))
        if (
            effects.has(~_HARMLESS)
            or ir.in_space(work.writes - handed, ir.SHARED, ir.GLOBAL, ir.LOCAL)
            or kernel.storages(work.reads) & kernel.storages(ir.in_space(written, ir.GLOBAL))
            or not fetched.isdisjoint(work.writes)
        ):
            return "the threads store, synchronise or exchange values in the loop"
        if (
            ir.in_space(around.touched | _effects(self.binds).touched, ir.SHARED, ir.FRAGMENT)
            or any(map(walk.leaves_early, self.items))
            or not handed.isdisjoint(_effects(self.tail).writes)
            or any(holds(stmt, (ChannelOp, ops.Gemm)) and walk.children(stmt) for stmt in self.tail)
            or walk.variables(*self.after) & {stmt.var for stmt in self.binds}
        ):
            return "the loop's tile operations are not in one straight block"
        tail = ir.seq(self.tail)
        free = walk.variables(tail) - walk.defined_variables(tail)
        if free & walk.defined_variables(loop.body) or not around.writes.isdisjoint(effects_of(tail).reads):
            return "the last gemm needs scalars of its own iteration"
        channels = [op.channel for op in signals if isinstance(op, Acquire)]
        if len(set(channels)) != len(channels) or any(kernel.stages[buffer] < 2 for buffer in fetched):
            return "a tile has one stage, or is filled twice in an iteration"
        return ""

    def in_turns(self) -> list[Stmt]:
        kernel, var, span, head = self.kernel, self.loop.loop_var, self.loop.span, self.head
        ring = Ring.stored_by(kernel, kernel.handed, FIRST)
        reserve, publish, acquire, release = ring.signals(span=span)
        previous = kernel.scalar("previous", ir.dtype_of(var))
        is_odd, note, forget = previous >= 0, ir.assign(previous, var), ir.assign(previous, -1)
        first_write = next(at for at, stmt in enumerate(self.middle) if set(ring.buffers) & effects_of(stmt).writes)
        middle = [*self.middle[:first_write], reserve, *self.middle[first_write:], publish]
        # The other group passes its slots on, and keeps its cursors in step.
        passing = [stmt for stmt in [*head, *middle[:-1]] if stmt not in self.own]

        # Its layouts are for both groups, though each runs its share at its own time.
        tail = ir.seq(acquire, self.receiving, kernel.roles[-1].group.run(self.tail), release)

        def delayed(moved: Iterable[Any]) -> Stmt:
            stmt = walk.substitute(walk.with_fresh_variables(tail), {var: previous})
            for channel in moved:
                slots = kernel.stages[channel.full]
                stmt = in_slot(channel.buffers, (ir.load(channel.reading, [0]) + slots - 1) % slots, stmt)
            return stmt

        moved = [op.channel for op in ops.find(ir.seq(head), Acquire)]
        # If a lane's own signal ended a branch, ptxas would take the cursors to differ between lanes after it.
        join = ir.invoke("sync_warp", ir.const(2**WARP - 1, "uint32"))
        first = [ir.when(is_odd, [passing, forget, join], [head, middle, note, join]), tail, join]
        second = ir.when(is_odd, [head, delayed(moved), middle, tail, forget, join], [passing, note, join])
        loops = [self.body.with_items([self.before, self.binds, step, self.after]) for step in (first, second)]
        last = [walk.with_fresh_variables(loops[1]), ir.when(is_odd, [delayed(()), join])]
        return [forget, FIRST.run(loops[0], span), SECOND.run(last, span)]
