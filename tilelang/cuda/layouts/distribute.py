"""Share out the parallel loops that no fragment constrains."""

from __future__ import annotations

import math
from typing import Any

from tilelang.cuda.analysis.contiguity import Contiguity
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Stmt
from tilelang.layout.fragment import FragmentLayout, register_mode, thread_mode
from tilelang.layout.spread import spread
from tilelang.transform.context import Context

_MAX_UNROLLED = 128  # Iterations per thread. Longer loops are cut into rounds.
_MAX_BRANCHES = 96
_VECTORS_PER_ROUND = 4
_ASYNC_BITS = 32


def distribute_loops(kernel: Kernel, context: Context) -> None:
    contiguity = Contiguity(kernel, context, kernel.facts())

    def asynchronous_run(nest: Nest, dim: int) -> int:
        """If this loop is to be copied by `cp.async`, the fewest elements that a thread must have in a row."""
        accesses = effects_of(nest.body).accesses if nest.attrs.get("is_async") else ()
        steps = [(access.buffer, contiguity.step(access.indices or (), nest.vars[dim])) for access in accesses]
        sides = [buffer for buffer, step in steps if step is not None and step[1] == 1]
        return max(2, _ASYNC_BITS // dtypes.bits(ir.dtype_of(sides[0]))) if len(sides) == 2 else 0

    def visit(stmt: Stmt, group: Group) -> Any:
        nest = Nest.match(stmt)
        if nest is None or "layout" in nest.attrs:
            return nest and stmt
        vectors = contiguity.vectors([nest])
        fast, width = next(iter(vectors.items()), (len(nest.vars) - 1, 1))
        # `spread` narrows vectors to occupy all threads, but only vectors are copied asynchronously.
        least = asynchronous_run(nest, fast) if width > 1 else 0
        if nest.is_static and least <= math.prod(nest.extents) / group.count <= _most_unrolled(nest, width):
            layout = spread(nest.extents, group.count, vectors)
            is_tight = layout.registers <= 1.25 * -(-math.prod(nest.extents) // group.count) or len(nest.vars) == 1
            if is_tight and layout.registers <= _MAX_UNROLLED:
                return nest.with_attrs(layout=layout).to_stmt()
        return _flattened(nest, group.count, contiguity.facts, fast, width)

    kernel.rewrite_in_groups(visit)


def _count_branches(nest: Nest) -> int:
    run_time_loops = sum(ir.static(loop.extent) is None for loop in walk.find(nest.body, ir.For))
    return run_time_loops + len(walk.find(nest.body, ir.IfThenElse, ir.While))


def _most_unrolled(nest: Nest, width: int) -> int:
    """Iterations per thread. The CUDA compiler's time grows much faster than the branches, bounds tests among them."""
    if (branches := _count_branches(nest)) <= 1:
        return _MAX_UNROLLED
    branches += sum(ir.space_of(access.buffer) == ir.GLOBAL for access in effects_of(nest.body).accesses)
    return min(_MAX_UNROLLED, max(1, _MAX_BRANCHES // branches) * width)


def _flattened(nest: Nest, threads: int, facts: Facts, fast: int, width: int) -> Stmt:
    """Number the nest's vectors in one sequence and deal them out, a round at a time."""
    order = [dim for dim in range(len(nest.vars)) if dim != fast] + [fast]
    counts = [ir.ceildiv(nest.extents[dim], width) if dim == fast else nest.extents[dim] for dim in order]
    if not nest.is_static:
        counts = [ir.maximum(count, 0) for count in counts]
    # The count of iterations may not fit the type of any one extent.
    is_long = math.prod(facts.bounds(count)[1] for count in counts) > 2**31 - 1 - threads * _VECTORS_PER_ROUND
    # Rounds of a power of two end at 2**31 exactly; others would count past it.
    overshoots = width == 1 and threads & (threads - 1) != 0
    is_long = is_long and (nest.is_static or overshoots or sum(not isinstance(count, int) for count in counts) > 1)
    if is_long:
        counts = [count if isinstance(count, int) else ir.cast(count, "int64") for count in counts]
    total: Expr = math.prod(counts)
    # Several vectors in a round overlap their loads, but not across branches, where they only lengthen the code.
    is_branchy = _count_branches(nest) > 1
    per_round = threads * (1 if is_branchy else _VECTORS_PER_ROUND)
    if isinstance(total, int) and total * width <= threads * _most_unrolled(nest, width):
        per_round = total
    turn = ir.variable("round", "int64" if is_long else ir.dtype_of(total))
    vector, lane = ir.variable("vector"), ir.variable("lane")
    is_single = ir.static(total) == per_round
    number = vector if is_single else turn * per_round + vector
    values = dict(zip((nest.vars[dim] for dim in order), ir.unflatten(number, counts), strict=True))
    values[nest.vars[fast]] = values[nest.vars[fast]] * width + lane
    inside = [] if isinstance(total, int) and total % per_round == 0 else [number < total]
    if ir.static(nest.extents[fast] % width) != 0:
        inside.append(values[nest.vars[fast]] < nest.extents[fast])
    body = ir.when(ir.all_of(inside), walk.substitute(nest.body, values), span=nest.span)
    dims = [[thread_mode(threads, 1), register_mode(-(-per_round // threads), 2)], [register_mode(width, 1)]]
    layout = FragmentLayout.of((per_round, width), dims, threads)
    stmt = Nest((vector, lane), layout.shape, body, nest.span, nest.attrs | {"layout": layout}).to_stmt()
    if is_single:
        return stmt
    attrs = {"independent": True, "keep_rolled": is_branchy or None, "may_race": nest.attrs.get("may_race")}
    return ir.loop(turn, ir.ceildiv(total, per_round), stmt, ir.ForKind.SERIAL, nest.span, **attrs)
