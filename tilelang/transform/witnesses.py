"""The accesses that a kernel is certain to make, at sample values of its loop counters.

A fault found at such a point is real, so the checks that rest on this never refuse a program for want of a proof.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import expression_effects, own_effects
from tilelang.ir.facts import evaluate
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access

_MAX_POINTS = 1 << 14
_MAX_NAMES = 64  # Following longer chains of named values would take quadratic time.


@dataclass(frozen=True, eq=False)
class Scope:
    """What leads to an access."""

    loops: tuple[Stmt, ...] = ()
    conditions: tuple[Expr | None, ...] = ()
    """None stands for one that has no formula, such as not having left a loop."""
    bindings: dict[Expr, Expr] = field(default_factory=dict)

    def under(self, *conditions: Expr | None) -> Scope:
        return Scope(self.loops, (*self.conditions, *conditions), self.bindings)

    def ranges(self, kernel: Kernel) -> dict[Expr, Expr]:
        """The extent of each counter. In a parallel loop the layout decides the thread's index, so that is none."""
        ranges = {loop.loop_var: loop.extent for loop in self.counted_loops}
        ranges |= dict(zip(kernel.block_vars, map(ir.as_expr, kernel.grid), strict=True))
        return ranges if self.parallel_loops else ranges | {kernel.thread_var: ir.as_expr(kernel.threads)}

    def sources(self, *exprs: Expr) -> list[Expr]:
        """The variables that these are computed from. Each name comes before those in its value."""
        found = list(walk.variables(*exprs))
        for var in found:
            if var in self.bindings and len(found) <= _MAX_NAMES:
                found += walk.variables(self.bindings[var])
        return found

    @property
    def counted_loops(self) -> list[Stmt]:
        return [loop for loop in self.loops if type(loop) is ir.For]

    @property
    def parallel_loops(self) -> list[Stmt]:
        return [loop for loop in self.loops if is_parallel(loop)]


class Site(NamedTuple):
    stmt: Stmt
    access: Access
    scope: Scope


class ValueFlow:
    """Which counters a value may depend on, through names and a thread's own variables, in any order of the stores."""

    def __init__(self, kernel: Kernel, accesses: Iterable[Site]) -> None:
        self.kernel, self._writes = kernel, defaultdict[Buffer, list[Site]](list)
        for site in accesses:
            # A CUDA function may take a variable by reference.
            may_write = site.access.is_write or own_effects(site.stmt).has(ir.Effect.FOREIGN)
            if may_write and ir.space_of(site.access.buffer) == ir.LOCAL:
                self._writes[kernel.storage(site.access.buffer)].append(site)

    def may_follow(self, value: Expr, counters: Set[Expr], scope: Scope) -> bool:
        """True also where the flow is not known, or too long to follow."""
        inputs, seen = [value] * bool(counters), set[Expr | Buffer]()
        for expr in inputs:
            if expr is None or len(inputs) > _MAX_NAMES or (effects := expression_effects(expr)).kinds:
                return True
            if ir.in_space(effects.reads, ir.FRAGMENT) and not seen.isdisjoint(self._writes):
                return True  # A variable may have taken it from a fragment that is each thread's own.
            found = (walk.variables(expr) | self.kernel.storages(ir.in_space(effects.reads, ir.LOCAL))) - seen
            seen |= found
            inputs += (scope.bindings[name] for name in found if name in scope.bindings)
            for stmt, _, at in (site for name in found for site in self._writes.get(name, ())[:_MAX_NAMES]):
                inputs += (*walk.own_expressions(stmt), *at.conditions)
                inputs += (part for loop in at.counted_loops for part in (loop.loop_var, loop.extent))
                inputs += [self.kernel.thread_var] * bool(at.parallel_loops)
        return not seen.isdisjoint(counters)


def sites_in(body: Stmt) -> Iterator[Site]:
    """Every access by index or by region, in program order."""
    for stmt, scope in statements_in(body, Scope()):
        for load, pointer, tests in walk.elements(*walk.own_expressions(stmt)):
            mode, indices = pointer.get("mode", "r"), ir.items(load.indices)
            access = Access(load.source, mode != "r", None, indices, mode == "atomic", by_pointer=bool(pointer))
            yield Site(stmt, access, scope.under(*tests))
        op = ops.tile_op(stmt)
        yield from (Site(stmt, access, scope) for access in (op.accesses() if op else ()))
        if type(stmt) is ir.BufferStore:
            yield Site(stmt, Access(stmt.buffer, True, indices=ir.items(stmt.indices)), scope)


def statements_in(body: Stmt, scope: Scope) -> Iterator[tuple[Stmt, Scope]]:
    for stmt in ir.statements(body):
        yield stmt, scope
        kind, scopes = type(stmt), [scope]
        if kind is ir.Bind:
            scope.bindings[stmt.var] = stmt.value
        elif kind is ir.IfThenElse:
            scopes = [scope.under(stmt.condition), scope.under(ir.negate(stmt.condition))]
        elif ir.is_loop(stmt):
            inner = Scope((*scope.loops, stmt), scope.conditions, scope.bindings)
            scopes = [inner.under(None) if kind is ir.While or walk.leaves_early(stmt.body) else inner]
        for child, inner in zip(walk.children(stmt), scopes, strict=False):
            yield from statements_in(child, inner)
        if walk.leaves_early(stmt) and all(condition is not None for condition in scope.conditions):
            scope = scope.under(None)


def sample(extents: Mapping[Expr, int]) -> dict[Expr, Any]:
    """A grid of these variables' values. Where it would be large, the longest axes keep only their two ends."""
    counts = dict(extents)
    while math.prod(counts.values()) > _MAX_POINTS and max(counts.values()) > 1:
        counts[max(counts, key=counts.__getitem__)] //= 2
    axes = [np.r_[0 : (count + 1) // 2, extents[var] - count // 2 : extents[var]] for var, count in counts.items()]
    return dict(zip(counts, np.ix_(*axes), strict=True))


def holds_at(conditions: Iterable[Expr | None], points: Mapping[Expr, Any]) -> Any:
    """Where all these conditions are known to hold."""
    holds: Any = np.True_
    for condition in conditions:
        found = None if condition is None else evaluate(condition, points)
        if found is None:
            return np.False_
        holds = holds & (found != 0)
    return holds
