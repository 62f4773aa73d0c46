"""Find the runs of a vector loop: neighbouring elements for which registers can stand in all of its accesses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

from tilelang.cuda.analysis.contiguity import MAX_STEP, Contiguity, can_add_vectors
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.facts import holds_throughout, summands
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt

READ, WRITE, ADD, OTHER = "read", "write", "add", "other"
_MAX_ALIASES = 16  # Each is compared with all the others.


_Path = tuple[Expr, ...]
"""The conditions under which a statement runs, outermost first."""


class _Use(NamedTuple):
    buffer: Buffer
    indices: tuple[Expr, ...]
    kind: str
    path: _Path


@dataclass(eq=False)
class _Element:
    """All the accesses that are written with the same indices, in order."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    uses: list[_Use]

    @property
    def kinds(self) -> list[str]:
        return [use.kind for use in self.uses]


@dataclass(eq=False)
class Run:
    buffer: Buffer
    start: tuple[Expr, ...]
    """The indices of its lowest element. They are free of its own lane, but not of the loop's others."""
    length: int
    places: list[tuple[tuple[Expr, ...], Expr]]
    """The indices of each access, and the place in the run that they name."""
    width: int
    aligned: Expr
    """The run-time test that vectors of `width` need."""
    load_condition: Expr
    store_condition: Expr
    kinds: list[str]
    """Of its accesses, each element's in order."""


class VectorLoop:
    """Iterations over `lanes` that are independent, and so may share their loads and stores."""

    def __init__(self, lanes: dict[Expr, int], body: Stmt, span: Span, contiguity: Contiguity) -> None:
        self.lanes, self.body, self.span, self.contiguity = lanes, body, span, contiguity
        self.kernel, self.facts = contiguity.kernel, contiguity.facts
        self.defined = walk.defined_variables(body)
        self.written = self.kernel.storages(effects_of(body).writes)

    def is_hoistable(self, expr: Expr) -> bool:
        """Whether `expr` can be computed before the loop, given the lanes."""
        if self.kernel.storages(expression_effects(expr).reads) & self.written:
            return False
        return walk.variables(expr).isdisjoint(self.defined) and not any(map(ir.is_impure_call, walk.expressions(expr)))

    def is_invariant(self, expr: Expr) -> bool:
        return walk.variables(expr).isdisjoint(self.lanes) and self.is_hoistable(expr)

    def is_pair_aligned(self, buffer: Buffer, indices: Sequence[Expr], lane: Expr) -> bool:
        """Whether each even lane and the next name the two halves of one word of registers."""
        base, step = self.contiguity.step(indices, lane) or (0, 0)
        is_run = step == 1 and ir.space_of(buffer) == ir.LOCAL and all(map(self.is_hoistable, indices))
        return is_run and self.contiguity.width(buffer, base, 2) == 2

    def runs(self, spaces: Sequence[str] = (ir.GLOBAL, ir.SHARED)) -> list[Run]:
        elements = self._elements(spaces)
        aliases: dict[Any, list[_Element]] = defaultdict(list)
        for element in elements:
            if (storage := self.kernel.storage(element.buffer)) in self.written:
                aliases[storage].append(element)
        groups: dict[Any, list[tuple[int, _Element]]] = defaultdict(list)
        runs: list[Run | None] = []
        for element in elements:
            if (repeated := self._repeating_run(element)) is not None:
                runs.append(repeated)
            elif (found := self._interleaving(element)) is not None:
                groups[found[0]].append((found[1], element))
        for (buffer, lane, step, _), members in groups.items():
            others = aliases[self.kernel.storage(buffer)]
            members.sort(key=lambda member: member[0])
            size = abs(step) or len(members)
            for first in range(0, len(members), size):
                runs.append(self._run(members[first : first + size], lane, step, others))
        return [run for run in runs if run is not None]

    def _elements(self, spaces: Sequence[str]) -> list[_Element]:
        alike: dict[Any, list[_Use]] = defaultdict(list)
        for use in _uses(self.body, ()):
            if ir.space_of(use.buffer) in spaces:
                alike[use.buffer, ir.Syntax(*use.indices)].append(use)
        return [_Element(uses[0].buffer, uses[0].indices, uses) for uses in alike.values()]

    def _repeating_run(self, element: _Element) -> Run | None:
        """For `X[a + lane // 2]`, as packed codes and their scales are read."""
        nodes = walk.subexpressions(*element.indices[-1:])
        part = next((node for node in nodes if type(node) is ir.FloorDiv and node.a in self.lanes), None)
        if part is None or not ir.static(part.b) or self.kernel.storage(element.buffer) in self.written:
            return None
        lane, place = part.a, ir.variable("place", ir.dtype_of(part))
        *row, column = (self._hoisted(element, walk.replace(index, part, place)) for index in element.indices)
        base, step = self.contiguity.step([*row, column], place) or (0, 0)
        length, rest = divmod(self.lanes[lane], int(part.b.value))
        if step != 1 or rest or length < 1 or lane in walk.variables(*row, column) or self._obstacle(element):
            return None
        condition = self._load_condition(element)
        width, aligned = self.contiguity.tested_width(element.buffer, base, length)
        if width == 1 or condition is None:
            return None
        start, places = (*(walk.substitute(index, {place: 0}) for index in row), base), [(element.indices, part)]
        return Run(element.buffer, start, length, places, width, aligned, condition, False, element.kinds)

    def _interleaving(self, element: _Element) -> tuple[Any, int] | None:
        """A key that is equal for elements a constant distance apart, and this one's constant."""
        if not element.indices:
            return None
        *row, column = element.indices
        lane, (base, step) = None, (column, 0)
        for var in self.lanes:
            if (found := self.contiguity.step(element.indices, var)) is not None and abs(found[1]) <= MAX_STEP:
                lane, (base, step) = (var, found) if lane is None or abs(found[1]) < abs(step) else (lane, (base, step))
        if self.lanes and lane is None:
            if not walk.variables(self.facts.simplify(column)).isdisjoint(self.lanes):
                self._decline(element, "its index is not a small multiple of the loop's")
            return None
        constant = sum(factor * (ir.static(term) or 0) for factor, term in summands(base))
        rest = ir.as_expr(self.facts.simplify(base - constant))
        return (element.buffer, lane, step, ir.fingerprint(*row, rest)), constant

    def _run(self, members: list[tuple[int, _Element]], lane: Expr, step: int, others: list[_Element]) -> Run | None:
        (lowest, first), elements = members[0], [element for _, element in members]
        size, extent = abs(step) or len(members), self.lanes.get(lane, 1)
        *row, column = first.indices
        for place, (constant, element) in enumerate(members):
            is_next = constant == lowest + place and self.facts.proves(ir.equals(element.indices[-1] - column, place))
            if len(members) < size or not is_next or not ir.same(element.indices[:-1], row):
                return self._decline(first, "it skips elements")
            if (reason := self._obstacle(element)) is not None:
                return self._decline(first, reason)
        conditions = [(self._load_condition(element), self._store_condition(element)) for element in elements]
        if any(condition is None for both in conditions for condition in both):
            return self._decline(first, "it is accessed under a condition that differs between elements")
        if not all(ir.same(both, conditions[0]) for both in conditions) or len({ADD in e.kinds for e in elements}) > 1:
            return self._decline(first, "its interleaved elements are not accessed alike")
        if len(others) > _MAX_ALIASES:
            return self._decline(first, f"the loop writes it, and accesses it in over {_MAX_ALIASES} ways")
        for other in others:
            if other not in elements:
                commutes = {*first.kinds, *other.kinds} == {ADD}
                if not commutes and not all(self._are_apart(element, other) for element in elements):
                    return self._decline(first, "another access of the loop may reach the same elements")
        at_lowest = {} if lane is None else {lane: extent - 1 if step < 0 else 0}
        start = [self.facts.simplify(walk.substitute(self._hoisted(first, at), at_lowest)) for at in first.indices]
        start = list(map(ir.as_expr, start))
        width, aligned = self.contiguity.tested_width(first.buffer, start[-1], size * extent)
        if width == 1:
            self.contiguity.decline_unaligned(self.span, first.buffer, size * extent)
            return None
        turn = 0 if lane is None else extent - 1 - lane if step < 0 else lane
        places = [(element.indices, turn * size + place) for place, element in enumerate(elements)]
        kinds = [kind for element in elements for kind in element.kinds]
        return Run(first.buffer, tuple(start), size * extent, places, width, aligned, *conditions[0], kinds)

    def _hoisted(self, element: _Element, index: Expr) -> Expr:
        if not all(use.path for use in element.uses):
            return ir.as_expr(index)
        divisions = filter(walk.may_divide_by_zero, walk.always_evaluated(element.uses[0].path[0]))
        return self.facts.speculated(index, [division.b for division in divisions])

    def _obstacle(self, element: _Element) -> str | None:
        if OTHER in element.kinds:
            return "it is accessed through a pointer, or by an atomic that has no vector form"
        if not all(map(self.is_hoistable, element.indices)):
            return "its index depends on what the loop computes"
        if ADD in element.kinds:
            # Each lane needs a register of its own for its term.
            is_spread = self.lanes.keys() <= walk.variables(*element.indices)
            if len(element.uses) > 1 or not is_spread or not can_add_vectors(element.buffer):
                return "its atomics have no vector form"
        return None

    def _store_condition(self, element: _Element) -> Expr | None:
        """When all lanes store. None if some may store and others not."""
        paths = [use.path for use in element.uses if use.kind != READ]
        shortest = min(paths, key=len, default=(ir.as_expr(False),))
        is_common = all(_starts_with(path, shortest) for path in paths) and all(map(self.is_invariant, shortest))
        return ir.all_of(shortest) if is_common else None

    def _load_condition(self, element: _Element) -> Expr | None:
        """When the values from before the loop are needed. A read after the loop's own store finds a register."""
        stores: list[_Path] = []
        reads: list[_Path] = []
        for use in element.uses:
            if use.kind != READ:
                stores += [use.path] if all(map(self.is_hoistable, use.path)) else []
            elif not any(_starts_with(use.path, path) for path in (*stores, *reads)):
                reads = [*(path for path in reads if not _starts_with(path, use.path)), use.path]
        tests = [list(self._in_some_lane(path, element.buffer)) for path in reads]
        if any(test is None for path in tests for test in path):
            return None
        return reduce(ir.Or, map(ir.all_of, tests)) if tests else ir.as_expr(False)

    def _in_some_lane(self, path: _Path, buffer: Buffer) -> Iterator[Expr | None]:
        """Tests for loading all lanes. Those that the loop would skip must be harmless to load."""
        is_exact = True
        for written in path:
            test = written if is_exact else self.facts.speculated(written)
            if self.is_invariant(test):
                yield test
            elif not self.contiguity.may_speculate(buffer):
                yield None
            else:
                opposite, is_exact = test.a if type(test) is ir.Not else ir.Not(test), False
                nowhere = holds_throughout(opposite, self.lanes, self.facts) if self.is_hoistable(test) else None
                yield ir.as_expr(True) if nowhere is None else ir.negate(nowhere)

    def _are_apart(self, a: _Element, b: _Element) -> bool:
        """Whether no lane of one names an element that any lane of the other does."""
        if not a.buffer.same_as(b.buffer) or not b.indices or not all(map(self.is_hoistable, b.indices)):
            return False
        twins = {lane: ir.variable("twin", ir.dtype_of(lane)) for lane in self.lanes}
        for lane, twin in twins.items():
            self.facts.bind_range(twin, self.lanes[lane])
            self.facts.bind_range(lane, self.lanes[lane])
        pairs = zip(a.indices, b.indices, strict=True)
        distances = (self.facts.simplify(x - walk.substitute(y, twins)) for x, y in pairs)
        return any(low > 0 or high < 0 for low, high in map(self.facts.bounds, distances))

    def _decline(self, element: _Element, reason: str) -> Run | None:
        self.contiguity.decline(self.span, element.buffer, reason)
        return None


def is_first_test(condition: Expr, body: Stmt) -> bool:
    """Whether it guards an access, and nothing guards it."""
    return any(_starts_with(use.path, (condition,)) for use in _uses(body, ()))


def _starts_with(path: _Path, start: _Path) -> bool:
    return ir.same(path[: len(start)], start)


def _uses(body: Stmt, path: _Path) -> Iterator[_Use]:
    for stmt in ir.statements(body):
        added = ops.added_element(stmt)
        own = walk.own_expressions(stmt) if added is None else (*added.indices, stmt.value.args[1])
        for load, pointer, tests in walk.elements(*own, tests=path):
            is_single = not pointer or pointer.get("count") == 1
            yield _Use(load.source, tuple(load.indices) if is_single else (), OTHER if pointer else READ, tests)
        if type(stmt) is ir.BufferStore:
            yield _Use(stmt.buffer, tuple(stmt.indices), WRITE, path)
        elif added is not None:
            yield _Use(added.source, tuple(added.indices), ADD, path)
        elif type(stmt) is ir.IfThenElse:
            paths = (*path, stmt.condition), (*path, ir.negate(stmt.condition))
            sides = [list(_uses(side, at)) for side, at in zip((stmt.then_case, stmt.else_case), paths, strict=True)]
            yield from chain(*sides)
            # What both sides store is stored whatever the condition.
            stores = ([use for use in side if use.kind == WRITE and len(use.path) == len(path) + 1] for side in sides)
            then, otherwise = ({(use.buffer, ir.Syntax(*use.indices)): use for use in side} for side in stores)
            yield from (use._replace(path=path) for key, use in then.items() if key in otherwise)
        else:
            inside = (*path, _unknown()) if ir.is_loop(stmt) and not _runs_through(stmt) else path
            # In a loop one statement adds many terms, and a register holds only the last.
            for use in chain.from_iterable(_uses(child, inside) for child in walk.children(stmt)):
                yield use._replace(kind=OTHER) if use.kind == ADD else use


def _runs_through(loop: Stmt) -> bool:
    """Whether its whole body is sure to run."""
    return type(loop) is ir.For and (ir.static(loop.extent) or 0) > 0 and not walk.leaves_early(loop.body)


def _unknown() -> Expr:
    """A condition that no lane can test beforehand."""
    return ir.call("unknown", [ir.variable("unknown")], "bool")
