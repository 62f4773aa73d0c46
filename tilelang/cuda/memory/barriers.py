"""Put a barrier wherever one thread's access could otherwise overtake another's.

Needs every loop's layout and every shared buffer's address. Afterwards a barrier lies on each path between two
conflicting accesses, unless both are in code that synchronises by hand. The program's own barriers count, and
those inside reductions and scans:

    s[tx] = a                         s[tx] = a
    for k in range(n):                for k in range(n):
        T.sync_threads()      ->          T.sync_threads()
        b = s[tx ^ 32]                    b = s[tx ^ 32]
        s[tx] = b                         barrier()
                                          s[tx] = b
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.hazards import SIGNALS, WAITS, Event, Hazards, is_async_copy, widened
from tilelang.cuda.memory.lock_step import LockStep, group_barrier, has_barrier
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.explicit import mbarrier_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.layout.spread import WARP
from tilelang.transform.context import Context

_FENCE = "fence_proxy_async"


def insert_barriers(kernel: Kernel, context: Context) -> None:
    placer = _Placer(kernel, not context.on(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC))
    kernel.body = placer.block(kernel.body, [], kernel.all_threads).stmt


def has_own_signals(kernel: Kernel) -> bool:
    """With barriers turned off, such a program is trusted. Any other still gets one where it evidently lacks it."""
    return effects_of(kernel.body).has(Effect.MBARRIER | Effect.NAMED_BARRIER | Effect.FOREIGN)


@dataclass(frozen=True, eq=False)
class _Placed:
    """A statement with its barriers."""

    stmt: Stmt
    exposed: list[Event]
    """The accesses that may come before its first barrier."""
    pending: list[Event]
    """Those that may come after its last."""
    has_barrier: bool = False
    """On every path through it."""


def _is_signal(stmt: Stmt) -> bool:
    """Whether it is a barrier of any kind, or an arrival at one."""
    effect = Effect.NONE if ops.tile_op(stmt) else ir.call_effect(stmt)
    return bool(effect & (Effect.SIGNALS | Effect.WARP_BARRIER)) and Effect.FOREIGN not in effect


def _exchanges(stmt: Stmt) -> bool:
    """Whether it is a reduction or a scan that crosses warps, and so has a barrier of its own."""
    op = ops.tile_op(stmt)
    return isinstance(op, ops.Combining) and getattr(op, "scratch", None) is not None


def _stops_all(stmt: Stmt, group: Group) -> bool:
    effect = ir.call_effect(stmt)
    if Effect.NAMED_BARRIER | Effect.WAITS in effect:
        return ir.static(stmt.value.args[1]) == group.count
    return Effect.BLOCK_BARRIER in effect


def _stops_warp(stmt: Stmt) -> bool:
    return Effect.WARP_BARRIER in ir.call_effect(stmt) and ir.static(stmt.value.args[0]) == 2**WARP - 1


def _engine_buffers(stmt: Stmt) -> frozenset[Buffer]:
    """The shared buffers that the copy engine or the tensor cores access."""
    accesses = effects_of(stmt).accesses
    return frozenset(item.buffer for item in accesses if item.asynchronous and ir.space_of(item.buffer) == ir.SHARED)


class _Placer:
    def __init__(self, kernel: Kernel, automatic: bool) -> None:
        self.kernel, self.hazards = kernel, Hazards(kernel)
        by_hand = None if has_own_signals(kernel) else self.hazards.is_evident
        self.is_hazard = self.hazards.conflict if automatic else by_hand
        self.all_written = self.hazards.written
        self.placed: dict[tuple[Stmt, Group], _Placed] = {}
        self.lock_step = LockStep(kernel, self.hazards.uniformity)
        has_roles = kernel.roles or kernel.cluster or any(map(self.hazards.parties, walk.substatements(kernel.body)))
        self.engine_buffers = _engine_buffers(kernel.body) if has_roles else frozenset()
        """Those that an engine may yet access. Roles run side by side, so for them the text's order says nothing."""

    def fence(self, pending: list[Event], span: ir.Span, with_loads: bool = False) -> list[Stmt]:
        """The copy engine and the tensor cores see a thread's stores only after that thread's fence.

        An arrival on an mbarrier can also overtake the thread's loads, and so let the engine overwrite their source.
        """
        own = (event.access for event in pending if event.ends and not (event.access.asynchronous or event.is_fenced))
        buffers = {access.buffer for access in own if access.is_write or with_loads}
        needed = any(self.hazards.overlap(buffer, other) for buffer in buffers for other in self.engine_buffers)
        return [ir.invoke(_FENCE, span=span)] if needed else []

    def conflict(self, earlier: list[Event], later: list[Event]) -> bool:
        return self.is_hazard is not None and any(itertools.starmap(self.is_hazard, itertools.product(earlier, later)))

    def peers(self, items: list[Stmt], place: int, group: Group) -> list[Event]:
        """The events of later statements that run beside this one, so that a barrier for them goes before it.

        Between two groups it would make them take turns, and between roles that wait for each other it would hang.
        """
        peers, own = [], Group.match(items[place])
        if self.hazards.parties(items[place]):
            later = itertools.takewhile(lambda stmt: not _stops_all(stmt, group), items[place + 1 :])
            peers = [stmt for stmt in later if Group.match(stmt) is not None or self.hazards.parties(stmt)]
        elif own is not None and own.count > 1:
            peers = list(itertools.takewhile(lambda stmt: not own.meets(Group.match(stmt) or own), items[place + 1 :]))
        return [event for stmt in peers for event in self.hazards.events(stmt, group)]

    def all_meet(self, first: Stmt, second: Stmt, group: Group) -> bool:
        """Whether each thread arrives at an mbarrier that counts them all, and at once waits for it."""
        effects = ir.call_effect(first), ir.call_effect(second)
        if effects != (Effect.MBARRIER | Effect.SIGNALS, Effect.MBARRIER | Effect.WAITS):
            return False
        arrived, awaited = mbarrier_of(first), mbarrier_of(second)
        counts = self.kernel.arrive_counts.get(arrived.source, (0,))
        return ir.same(arrived, awaited) and min(counts) >= group.count and not self.hazards.uniformity.varies(arrived)

    def block(self, body: Any, pending: list[Event], group: Group) -> _Placed:
        """`body` after these accesses, which no barrier has yet followed."""
        items, outer = ir.statements(body), self.engine_buffers
        ahead = list(itertools.accumulate(map(_engine_buffers, reversed(items)), frozenset.union, initial=outer))[::-1]
        result: list[Stmt] = []
        exposed: list[Event] = []
        is_synced, team = False, 1
        for place, stmt in enumerate(items):
            self.engine_buffers = ahead[place if type(stmt) in (ir.For, ir.While) else place + 1]
            if type(stmt) is ir.AttrStmt and Group.match(stmt) is None:
                placed, pending = self.block(stmt.body, pending, group), []
                placed = replace(placed, stmt=walk.rebuild(stmt, bodies=[placed.stmt]))
            else:
                placed = self.statement(stmt, group)
            self.engine_buffers = ahead[place]
            if self.conflict(pending, placed.exposed + self.peers(items, place, group)):
                result += [*self.fence(pending, stmt.span), group_barrier(stmt.span)]
                pending, is_synced = [], True
            has_signal = any(_is_signal(inner) or _exchanges(inner) for inner in walk.substatements(placed.stmt))
            fence = self.fence(pending, stmt.span, Effect.MBARRIER in ir.call_effect(stmt)) if has_signal else []
            result += [*fence, placed.stmt]
            if not is_synced:
                exposed += [replace(event, team=max(team, event.team)) for event in placed.exposed]
            if placed.has_barrier or (place and self.all_meet(items[place - 1], stmt, group)):
                pending, is_synced = [], True
            if fence or ir.call_name(stmt) == _FENCE:
                pending = [replace(event, is_fenced=True) for event in pending]
            if _stops_warp(stmt):
                pending, team = [replace(event, team=WARP) for event in pending], WARP
            pending = widened(pending + placed.pending)
        self.engine_buffers = outer
        return _Placed(ir.seq(result), exposed, pending, is_synced)

    def statement(self, stmt: Stmt, group: Group) -> _Placed:
        # A loop's body is visited twice, but what is nested in it needs its barriers only once.
        if (stmt, group) in self.placed:
            return self.placed[stmt, group]
        events = list(self.hazards.events(stmt, group))
        is_one_access = is_parallel(stmt) or is_async_copy(stmt)
        if not walk.children(stmt) or is_one_access or not (events or has_barrier(stmt)):
            pending = [event for event in events if event.ends]
            return _Placed(stmt, events, pending, _stops_all(stmt, group) or _exchanges(stmt))
        placed = self.compound(stmt, events, group)
        if self.hazards.written is self.all_written:
            self.placed[placed.stmt, group] = placed
        return placed

    def compound(self, stmt: Stmt, events: list[Event], group: Group) -> _Placed:
        if Group.match(stmt) is not None or self.hazards.uniformity.diverges(stmt):
            # For the threads that skip it, the barriers inside have ordered nothing.
            placed = self.uneven_loop(stmt, group) if type(stmt) in (ir.For, ir.While) else self.divergent(stmt, group)
            pending, members = self.hazards.after(events, stmt), Group.match(stmt)
            if members is not None and can_synchronise(members):
                # It ends with its own fence. Another would stand between roles, and so join their code.
                pending = [replace(event, is_fenced=True) if event.access.is_write else event for event in pending]
            return _Placed(placed, events, pending)
        head = list(self.hazards.events(stmt, group, nested=False))
        if type(stmt) is not ir.IfThenElse:
            return self.loop(stmt, head, events, group)
        sides = [self.block(side, head, group) for side in (stmt.then_case, stmt.else_case)]
        return _Placed(
            walk.rebuild(stmt, bodies=[side.stmt for side in sides]),
            head + [event for side in sides for event in side.exposed],
            [event for side in sides for event in side.pending],
            all(side.has_barrier for side in sides),
        )

    def loop(self, loop: Stmt, head: list[Event], events: list[Event], group: Group) -> _Placed:
        """A loop that all threads of the group run together. `head` are the events of its test or its extent."""
        body, has_jumps = self.block(loop.body, head, group), walk.leaves_early(loop.body)
        stmt, pending = body.stmt, events if has_jumps else body.pending
        # Iterations that are declared independent are trusted, unless a barrier already rules out a vector.
        if not (type(loop) is ir.For and ir.attrs_of(loop).get("independent")) or has_barrier(stmt):
            carried = self.hazards.after(pending, loop, True, body.has_barrier and not has_jumps)
            body = self.block(stmt, carried + head, group)
            stmt = body.stmt
            if type(loop) is ir.While and self.conflict(carried, head):
                stmt = walk.ending_with(stmt, [*self.fence(pending, loop.span), group_barrier(loop.span)])
        runs = type(loop) is ir.For and not has_jumps and (ir.static(loop.extent) or 0) > 0
        pending = self.hazards.after(head + pending, loop)
        return _Placed(walk.rebuild(loop, bodies=[stmt]), head + body.exposed, pending, runs and body.has_barrier)

    def divergent(self, stmt: Stmt, group: Group) -> Stmt:
        """A branch that only some threads take. Unless they have a barrier of their own, it is cut at the group's."""
        members = Group.match(stmt)
        if members is not None and can_synchronise(members):
            body = self.block(stmt.body, [], members)
            return members.run([body.stmt, *self.fence(body.pending, stmt.span)], stmt.span)
        # The block's barrier stops counting a thread that has ended; a named one would wait for it.
        if any(map(_is_signal, walk.substatements(stmt))) or walk.leaves_early(stmt, group != self.kernel.all_threads):
            return stmt
        head = list(self.hazards.events(stmt, group, nested=False))
        sides = [self.block(side, head, members or group).stmt for side in walk.children(stmt)]
        return self.lock_step.branch(walk.rebuild(stmt, bodies=sides)) if any(map(has_barrier, sides)) else stmt

    def uneven_loop(self, loop: Stmt, group: Group) -> Stmt:
        """If threads with different trip counts pass data through memory, they iterate in step."""
        may_wait = effects_of(loop).has(SIGNALS | WAITS | Effect.WARP_BARRIER | Effect.EXITS)
        if may_wait or (type(loop) is ir.For and ir.attrs_of(loop).get("independent")):
            return loop
        tensors = self.lock_step.tensors_passed(loop) & self.hazards.written
        if not tensors and not any(ir.space_of(buffer) == ir.SHARED for buffer in effects_of(loop).writes):
            return loop

        def with_barriers(iteration: Stmt) -> Stmt | None:
            written, self.hazards.written = self.hazards.written, tensors
            body = self.block(iteration, [], group)
            self.hazards.written = written
            carried = self.hazards.after(body.pending, loop, True)
            return body.stmt if has_barrier(body.stmt) or self.conflict(carried, body.exposed) else None

        return self.lock_step.loop(loop, with_barriers)


def is_in_one_warp(group: Group) -> bool:
    return group.start // WARP == (group.start + group.count - 1) // WARP


def can_synchronise(group: Group) -> bool:
    """Hardware barriers count whole warps, or work within one."""
    return is_in_one_warp(group) or (group.start % WARP == 0 and group.count % WARP == 0)
