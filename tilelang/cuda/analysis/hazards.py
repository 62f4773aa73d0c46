"""Whether two accesses can touch the same memory from different threads, with nothing to order them."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilelang.cuda.analysis.divergence import mask_of
from tilelang.cuda.analysis.footprints import Footprint
from tilelang.cuda.analysis.ownership import enumerate_points, replicas_run
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.memory.shared_memory import total_bytes
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest, direct_effects, is_parallel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Access
from tilelang.layout.spread import WARP

_MAX_REMEMBERED = 64  # Events of one buffer since the last barrier.
_RING_PERIOD = 12  # A multiple of the usual numbers of slots.
_ORDERED = "ordered"
_COMMUTING = {"add", "max", "min", "or"}
SIGNALS, WAITS = Effect.SIGNALS | Effect.RELEASES, Effect.WAITS | Effect.ACQUIRES


@dataclass(frozen=True, eq=False)
class Party:
    """One side of a choice of threads, which the program may order against other threads by itself."""

    threads: np.ndarray
    is_group: bool
    signals: bool
    waits: bool


@dataclass(frozen=True, eq=False)
class Event:
    """A memory event: an access to shared or global memory, and the threads that make it."""

    access: Access
    group: Group
    stmt: Stmt
    starts: bool = True
    ends: bool = True
    party: Party | None = None
    update: str = ""
    """For the statement's atomics on the buffer, their one operator, or "ordered" if their order shows."""
    polls: bool = False
    """Whether it is an atomic of per-thread code in a `while`, which may be waiting for a later statement."""
    stale: frozenset[Expr] = frozenset()
    """Variables that may have changed since."""
    stepped: Expr = None
    """A loop variable that has certainly grown since."""
    is_previous: bool = False
    """Whether that was by one step: a barrier in each iteration has ordered the ones before."""
    team: int = 1
    """A warp barrier between it and the other access has made this many threads act as one."""
    is_fenced: bool = False
    """Whether a fence has since ordered it before the work of the copy engine and the tensor cores."""


def is_async_copy(stmt: Stmt) -> bool:
    """Whether it is a loop whose stores land only at a later wait."""
    return type(stmt) is ir.For and bool(ir.attrs_of(stmt).get("is_async"))


def _update(root: Stmt, buffer: ir.Buffer) -> str:
    unused = {stmt.value for stmt in walk.find(root, ir.Evaluate)}
    operators = {
        ir.call_attrs(call)["operator"] if call in unused else _ORDERED
        for call in walk.expressions(root)
        if ir.call_name(call) in ("atomic", "ordered_atomic") and call.args[0].args[0].source.same_as(buffer)
    }
    return operators.pop() if len(operators) == 1 and operators <= _COMMUTING else _ORDERED


def _commute(earlier: Event, later: Event) -> bool:
    """Whether both are atomics that may land in either order. Two in per-thread code have none across threads."""
    if not (earlier.access.atomic and later.access.atomic):
        return False
    is_per_thread = not is_parallel(earlier.stmt) and not is_parallel(later.stmt)
    is_free = earlier.polls or is_per_thread or "" in (earlier.update, later.update)
    return is_free or earlier.update == later.update != _ORDERED


def _are_ordered_by_hand(earlier: Event, later: Event) -> bool:
    a, b = earlier.party, later.party
    if a is None or b is None:
        return False
    if a.is_group and b.is_group:
        return earlier.group != later.group
    return ((a.signals and b.waits) or (a.waits and b.signals)) and not (a.threads & b.threads).any()


def _may_signal(stmt: Stmt) -> bool:
    """Whether it holds a call through which a group of threads could order itself against another."""
    if is_parallel(stmt):  # An external function that yields an element of a tile is arithmetic.
        return any(map(_may_signal, walk.find(stmt, ir.Evaluate)))
    return effects_of(stmt).has(SIGNALS | WAITS) and (
        own_effects(stmt).has(SIGNALS | WAITS) or any(map(_may_signal, walk.children(stmt)))
    )


def widened(events: list[Event]) -> list[Event]:
    """The list with the older events of a much-used buffer made whole, so that no one is compared with very many."""
    if len(events) <= _MAX_REMEMBERED:
        return events
    kept: dict[Any, Event] = {}
    counts: Counter[ir.Buffer] = Counter()
    for event in reversed(events):
        access = event.access
        kind: Any = event
        counts[access.buffer] += 1
        if counts[access.buffer] > _MAX_REMEMBERED:
            how = access.buffer, access.is_write, access.atomic, access.asynchronous, is_parallel(event.stmt)
            kind = how, event.group, event.party, event.update, event.polls, event.is_fenced
            event = replace(event, access=replace(access, indices=None), team=1)
        kept.setdefault(kind, event)
    return list(reversed(kept.values()))


class Hazards:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.uniformity = kernel, Uniformity(kernel)
        # Giving a tensor its address declares a write, but changes no memory.
        stmts = (stmt for stmt in walk.substatements(kernel.body) if ir.call_name(stmt) != "bind_tensor")
        self.written = kernel.storages(buffer for stmt in stmts for buffer in own_effects(stmt).writes)
        self._sources = self._sources_in_flight()
        self._active: dict[tuple[Stmt, Group], np.ndarray] = {}
        self._footprints: dict[tuple[Access, Group], Footprint | None] = {}
        self._sizes = {buffer: total_bytes(kernel, buffer) for buffer in kernel.offsets}

    def _sources_in_flight(self) -> dict[ir.Buffer, set[ir.Buffer]]:
        """For each target of asynchronous copies, the tensors that they read and that the kernel also writes."""
        sources: dict[ir.Buffer, set[ir.Buffer]] = defaultdict(set)
        for copy in map(effects_of, filter(is_async_copy, walk.substatements(self.kernel.body))):
            tensors = [buffer for buffer in copy.reads if ir.space_of(buffer) == ir.GLOBAL]
            for target in copy.writes:
                sources[target].update(tensor for tensor in tensors if self.kernel.storage(tensor) in self.written)
        return sources

    def events(
        self, stmt: Stmt, group: Group, nested: bool = True, party: Party | None = None, in_while: bool = False
    ) -> Iterator[Event]:
        is_nest, op, inner = is_parallel(stmt), ops.tile_op(stmt), Group.match(stmt)
        is_copy = is_async_copy(stmt)
        in_while = in_while or (nested and type(stmt) is ir.While)
        accesses = direct_effects(stmt).accesses
        if isinstance(op, ops.Await) and op.work == "copy":
            # A copy may read its source until here, whatever barriers it has passed on the way.
            accesses += tuple(Access(source, False) for item in accesses for source in self._sources[item.buffer])
        for access in accesses:
            space = None if access.buffer in self.kernel.handed else ir.space_of(access.buffer)
            if space == ir.SHARED or (space == ir.GLOBAL and self.kernel.storage(access.buffer) in self.written):
                is_pending = is_copy and access.is_write
                starts, ends = (op.starts_accesses, op.ends_accesses) if op else (True, not is_pending)
                update = _update(stmt, access.buffer) if op is None and access.atomic else ""
                polls = in_while and not is_nest and bool(access.atomic)
                yield Event(access, group, stmt, starts, ends, party, update, polls)
        if nested and not is_nest:
            parties = self.parties(stmt) if party is None or (inner and not party.is_group) else []
            for child, own in zip(walk.children(stmt), itertools.chain(parties, itertools.repeat(party)), strict=False):
                found = self.events(child, inner or group, True, own, in_while)
                yield from (replace(event, ends=not event.access.is_write) for event in found) if is_copy else found

    def parties(self, stmt: Stmt) -> list[Party]:
        is_group = Group.match(stmt) is not None
        has_handshake = type(stmt) is ir.IfThenElse and effects_of(stmt).has(Effect.MBARRIER | Effect.NAMED_BARRIER)
        is_choice = is_group or (has_handshake and np.ndim(self.uniformity.value(stmt.condition).table))
        return [
            Party(self.uniformity.reach(side).threads, is_group, *map(effects_of(side).has, (SIGNALS, WAITS)))
            for side in (walk.children(stmt) if is_choice and _may_signal(stmt) else ())
        ]

    def after(self, events: list[Event], loop: Stmt, back_edge: bool = False, is_next: bool = False) -> list[Event]:
        """The events of a loop's body as seen after it, or from a later iteration, or from the very next."""
        stepped = loop.loop_var if back_edge and type(loop) is ir.For else None
        stale = self.uniformity.defined_in(loop) if events else frozenset()
        return [replace(event, stale=event.stale | stale, stepped=stepped, is_previous=is_next) for event in events]

    def conflict(self, earlier: Event, later: Event) -> bool:
        a, b = earlier.access, later.access
        if not (earlier.ends and later.starts) or not (a.is_write or b.is_write) or _commute(earlier, later):
            return False
        if not self.overlap(a.buffer, b.buffer) or _are_ordered_by_hand(earlier, later):
            return False
        if b.is_write and a.buffer.same_as(b.buffer) and b.buffer in self.kernel.alternating:
            return False
        if a.asynchronous or b.asynchronous:
            return True
        team, threads = max(earlier.team, later.team), np.flatnonzero(self._threads(earlier) | self._threads(later))
        if not len(threads) or threads[0] // team == threads[-1] // team:
            return False
        if a.buffer.same_as(b.buffer) and (self._take_turns(earlier, later) or self._reads_back(earlier, later)):
            return False
        first, second = (self._footprint(event) if a.buffer.same_as(b.buffer) else None for event in (earlier, later))
        # A wait ends accesses that some earlier iteration began.
        stale = None if ops.tile_op(earlier.stmt) else earlier.stale
        return first is None or second is None or first.meets(second, stale, earlier.stepped, team)

    def is_evident(self, earlier: Event, later: Event) -> bool:
        """Whether the indices themselves show two warps meeting in shared memory, and not just fail to rule it out."""
        buffer = earlier.access.buffer
        if ir.space_of(buffer) != ir.SHARED or not buffer.same_as(later.access.buffer) or ops.tile_op(earlier.stmt):
            return False
        footprints = self._footprint(earlier), self._footprint(later)
        return all(item and item.is_affine for item in footprints) and self.conflict(replace(earlier, team=WARP), later)

    def _take_turns(self, earlier: Event, later: Event) -> bool:
        """Whether they use different slots of a ring, as `s[k % 2]` does from one iteration to the next."""
        counter, facts = earlier.stepped, self.uniformity.facts
        if not earlier.is_previous or counter is None or ops.tile_op(earlier.stmt):
            return False
        for a, b in zip(earlier.access.indices or (), later.access.indices or (), strict=False):
            if walk.variables(a) == walk.variables(b) == {counter}:
                laps = (ir.variable("lap", ir.dtype_of(counter)) * _RING_PERIOD + step for step in range(_RING_PERIOD))
                gaps = (walk.substitute(a, {counter: k}) - walk.substitute(b, {counter: k + 1}) for k in laps)
                if walk.is_pure(a) and walk.is_pure(b) and all(ir.static(facts.simplify(gap)) for gap in gaps):
                    return True
        return False

    def _reads_back(self, earlier: Event, later: Event) -> bool:
        """Whether each thread reads what it has just stored itself, where any others store the same value."""
        store, indices, reach = earlier.stmt, later.access.indices, self.uniformity.reach(earlier.stmt)
        if type(store) is not ir.BufferStore or not earlier.access.is_write or later.access.is_write or not indices:
            return False
        if is_parallel(later.stmt) or not ir.same(ir.items(store.indices), indices) or earlier.stale:
            return False
        footprint = self._footprint(earlier) if all(map(walk.is_pure, indices)) and reach.is_convergent else None
        if footprint is None or (self._threads(later) & ~self._threads(earlier)).any():
            return False
        return footprint.determines(self.uniformity.value(store.value, at=store))

    def overlap(self, a: ir.Buffer, b: ir.Buffer) -> bool:
        a, b = self.kernel.storage(a), self.kernel.storage(b)
        offsets = self.kernel.offsets
        if a in self._sizes and b in self._sizes:
            return offsets[a] < offsets[b] + self._sizes[b] and offsets[b] < offsets[a] + self._sizes[a]
        return a in {b}

    def _threads(self, event: Event) -> np.ndarray:
        if (key := (event.stmt, event.group)) not in self._active:
            self._active[key] = mask_of(event.group, self.kernel.threads) & self.uniformity.reach(event.stmt).threads
        return self._active[key]

    def _footprint(self, event: Event) -> Footprint | None:
        if event.access.indices is not None and (event.access, event.group) not in self._footprints:
            self._footprints[event.access, event.group] = self._find_footprint(event, event.access.indices)
        return self._footprints.get((event.access, event.group))

    def _find_footprint(self, event: Event, indices: tuple[Expr, ...]) -> Footprint | None:
        nest, index = Nest.match(event.stmt), self.kernel.thread_var
        if nest is None:
            return Footprint.of(indices, {index: np.flatnonzero(self._threads(event))}, True, self.uniformity)
        if (points := enumerate_points(nest.attrs["layout"], nest.vars, {})) is None:
            return None
        values, thread, valid = points
        if not replicas_run(nest, self.kernel):
            valid = valid & (nest.attrs["layout"].replica_offset(thread) == 0)
        return Footprint.of(indices, values | {index: thread + event.group.start}, valid, self.uniformity)
