"""Bring parallel loops to one form, and drop bindings that nothing reads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of, expression_effects, own_effects
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.limits import MAX_ELEMENTS_PER_THREAD
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.check_bounds import clip_stores, clippable_dims

_ITERATIONS_PER_ROUND = 16  # For each thread.


def shape_loops(kernel: Kernel, context: Any) -> None:
    """Afterwards a nest holds no other, has no unit dims, and has static extents if it indexes a fragment."""
    kernel.body = without_dead_bindings(kernel.body)
    facts = kernel.facts()

    def visit(stmt: Stmt) -> Stmt | None:
        if not is_parallel(stmt):
            return None
        nest = _without_unit_dims(_merged(stmt, kernel))
        if not any(ir.space_of(buffer) == ir.FRAGMENT for buffer in effects_of(nest.body).touched):
            return nest.to_stmt()
        return _in_rounds(_bounded(nest, facts), kernel.threads)

    kernel.body = walk.rewrite_statements(kernel.body, visit)
    kernel.drop_unused_buffers()


def without_dead_bindings(root: Stmt) -> Stmt:
    used: set[Expr] = set()

    def sweep(stmt: Stmt) -> Stmt:
        if type(stmt) is ir.Bind and stmt.var not in used:
            effects = expression_effects(stmt.value)
            if not effects.opaque and not effects.writes:
                return ir.seq()
        old = walk.children(stmt)
        new = [sweep(child) for child in reversed(old)][::-1]
        used.update(walk.variables(*walk.own_expressions(stmt)))
        return stmt if all(a is b for a, b in zip(old, new, strict=True)) else walk.rebuild(stmt, bodies=new)

    return sweep(root)


def _merged(stmt: Stmt, kernel: Kernel) -> Nest:
    """The outermost loops as one nest. Parallel loops that cannot join it run in sequence."""
    ranges, body = {stmt.loop_var: ir.folded(stmt.extent)}, stmt.body
    prefix: list[Stmt] = []
    while True:
        *bindings, inner = ir.statements(body) or [body]
        if not is_parallel(inner) or any(type(item) is not ir.Bind for item in bindings):
            break
        outer = effects_of(ir.seq(bindings))
        is_rectangular = walk.variables(inner.extent).isdisjoint((*ranges, *(item.var for item in prefix + bindings)))
        is_overwritten = kernel.storages(outer.reads) & kernel.storages(effects_of(inner).writes)
        if outer.opaque or outer.writes or is_overwritten or not is_rectangular:
            break
        ranges[inner.loop_var] = ir.folded(inner.extent)
        prefix += bindings
        body = inner.body

    def sequential(inner: Stmt) -> Stmt:
        inner = walk.map_children(inner, sequential)
        return ir.loop(inner.loop_var, inner.extent, inner.body, span=inner.span) if is_parallel(inner) else inner

    return Nest.of(stmt).with_ranges(ranges, [prefix, sequential(body)])


def _without_unit_dims(nest: Nest) -> Nest:
    units = {var: 0 for var, extent in nest.ranges.items() if ir.static(extent) == 1}
    kept = {var: extent for var, extent in nest.ranges.items() if var not in units} or {nest.vars[0]: 1}
    return nest.with_ranges(kept, walk.substitute(nest.body, units))


def _bounded(nest: Nest, facts: Facts) -> Nest:
    """A nest over the most iterations that the fragments allow, which skips those past the run-time extents.

    Programs rely on a store doing nothing in the iterations that count past the end of its fragment.
    """
    unknown = {var: extent for var, extent in nest.ranges.items() if not isinstance(extent, int)}
    bounds = {var: min(facts.bounds(extent)[1], _reach(nest.body, var, facts)) for var, extent in unknown.items()}
    bounded = {var: max(bound, 1) for var, bound in bounds.items() if bound <= 2**20}
    ends = nest.ranges | bounds
    body = clip_stores(nest.body, lambda _, index, extent: ends.get(index, 0) > extent)
    guard = ir.all_of(var < unknown[var] for var in bounded)
    return nest.with_ranges(nest.ranges | bounded, ir.when(guard, body, span=nest.span))


def _reach(body: Stmt, var: Expr, facts: Facts) -> float:
    """A value of `var` from which on an iteration would do nothing, or would index past the end of a fragment."""
    if walk.leaves_early(body):
        return math.inf
    # A clipped store ends at its fragment's end, but the rest of the body may go on.
    ends = {stmt: _clipped_end(stmt, var) for stmt in ir.statements(body)}
    others = [stmt for stmt, end in ends.items() if end is None]
    reaches: list[float] = [end for end in ends.values() if end is not None]
    certain = [extent for stmt in others for extent in _indexed_extents(stmt, var, facts)]
    if certain:
        return max([*reaches, min(certain)])
    for stmt in others:
        own = own_effects(stmt)
        reaches += [math.inf] if own.writes or own.opaque or type(stmt) is ir.Evaluate else []
        reaches += [_reach(child, var, facts) for child in walk.children(stmt)]
    return max(reaches, default=0)


def _clipped_end(stmt: Stmt, var: Expr) -> int | None:
    return min((extent for index, extent in clippable_dims(stmt) if index.same_as(var)), default=None)


def _indexed_extents(stmt: Stmt, var: Expr, facts: Facts) -> Iterator[int]:
    """The extents of the fragments' dims that the statement itself always indexes at `var` or above."""
    elements = [ir.load(stmt.buffer, stmt.indices)] if type(stmt) is ir.BufferStore else []
    for load, _, tests in walk.elements(*elements, *walk.own_expressions(stmt)):
        if not tests and ir.space_of(load.source) == ir.FRAGMENT:
            for index, extent in zip(load.indices, ir.shape_of(load.source), strict=True):
                form = facts.affine(index, [var])
                if form is not None and form[1][0] > 0 and facts.is_nonnegative(form[0]):
                    yield extent


def _in_rounds(nest: Nest, threads: int) -> Stmt:
    """Cut the dims of run-time extent, and then the longest, into rounds until the nest is small enough to lay out."""
    size = math.prod(extent for extent in nest.extents if isinstance(extent, int))
    unbounded = [dim for dim, extent in enumerate(nest.extents) if not isinstance(extent, int)]
    if not unbounded and size <= MAX_ELEMENTS_PER_THREAD * threads:
        return nest.to_stmt()
    dim = unbounded[0] if unbounded else nest.extents.index(max(nest.extents))
    var, extent = nest.vars[dim], nest.extents[dim]
    chunk = max(2, _ITERATIONS_PER_ROUND * threads // (size if unbounded else size // extent))
    chunk = 2 if len(unbounded) > 1 else 1 << (chunk.bit_length() - 1)
    turn, offset = ir.variable("round", ir.dtype_of(var)), ir.variable(var.name)
    body = walk.substitute(ir.when(var < extent, nest.body, span=nest.span), {var: turn * chunk + offset})
    ranges = list(nest.ranges.items())
    inner = nest.with_ranges(dict([*ranges[:dim], (offset, chunk), *ranges[dim + 1 :]]), body)
    return ir.loop(turn, ir.ceildiv(extent, chunk), _in_rounds(inner, threads), span=nest.span)
