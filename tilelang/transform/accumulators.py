"""Make reducers of the variables and fragments that the iterations of a parallel loop accumulate into.

That gives them the loop's sequential meaning. In a program that deals in single threads a variable stays each thread's
own, since there it may be a partial result that the program combines by itself.

    for i, j in T.Parallel(m, n):
        total += X[i, j]             a sum
        most[i] = max(most[i], X[i, j])
        if X[i, j] < 0:
            found = 1                a maximum, if no other store to `found` is greater
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Buffer, Stmt

_OPERATORS = {ir.Add: "sum", ir.Sub: "sum", ir.Max: "max", ir.Min: "min"}


def promote_accumulators(kernel: Kernel, context: Any) -> None:
    parts = kernel.outer_statements()
    loops = list(filter(is_parallel, parts))
    operators: dict[Buffer, set[str | None]] = defaultdict(set)
    for loop in loops:
        variables, nest = accumulators(loop), Nest.of(loop)
        for store in walk.find(loop, ir.BufferStore):
            if store.buffer in variables or _is_shared_by_iterations(store, nest):
                value = store.value.value if type(store.value) is ir.Cast else store.value
                operators[store.buffer].add(_OPERATORS.get(type(value)))
    flags = _flags(kernel, loops)
    operators |= {flag: {"max"} for flag in flags}
    if not operators:
        return
    deals_in_threads = (
        kernel.thread_var in walk.variables(kernel.body)
        or effects_of(kernel.body).has(Effect.VARYING)
        or any(access.by_pointer for stmt in parts if not is_parallel(stmt) for access in own_effects(stmt).accesses)
    )
    for buffer, (operator, *others) in operators.items():
        if operator is None or others or kernel.has_views(buffer):
            continue
        if ir.space_of(buffer) == ir.FRAGMENT:
            kernel.reducers.setdefault(buffer, operator)
        elif not deals_in_threads:
            _promote(kernel, buffer, operator, buffer in flags)


def accumulators(loop: Stmt) -> set[Buffer]:
    """The variables that a loop only ever updates, so that each iteration sees what the earlier ones left."""
    writers = [effects_of(stmt) for stmt in walk.substatements(loop) if not walk.children(stmt)]
    variables = set(filter(_is_variable, effects_of(loop).writes))
    return variables.difference(*(effects.writes - effects.reads for effects in writers))


def _is_variable(buffer: Buffer) -> bool:
    return ir.space_of(buffer) == ir.LOCAL and ir.shape_of(buffer) == (1,)


def _is_shared_by_iterations(store: Stmt, nest: Nest) -> bool:
    """Whether it updates a fragment at indices that leave out one of the nest's counters."""
    if ir.space_of(store.buffer) != ir.FRAGMENT or store.buffer not in effects_of(store).reads:
        return False
    counters = {var for var, extent in nest.ranges.items() if ir.static(extent) != 1}
    used = walk.variables(*store.indices)
    for bind in reversed(walk.find(nest.body, ir.Bind)):
        used |= walk.variables(bind.value) if bind.var in used else set()
    return not counters <= used


def _flags(kernel: Kernel, loops: list[Stmt]) -> set[Buffer]:
    """The variables that parallel loops never read, and only ever set to the greatest constant that they can hold."""
    inside = [store for loop in loops for store in walk.find(loop, ir.BufferStore) if _is_variable(store.buffer)]
    found = {store.buffer for store in inside if ir.static(store.value)}
    found -= {buffer for loop in loops for buffer in effects_of(loop).reads & effects_of(loop).writes}
    stores = [store for store in walk.find(kernel.body, ir.BufferStore) if store.buffer in found] if found else []
    found -= {access.buffer for access in effects_of(kernel.body).accesses if access.region and access.is_write}
    found -= {store.buffer for store in stores if ir.static(store.value) is None}
    greatest = {flag: max(store.value.value for store in stores if store.buffer.same_as(flag)) for flag in found}
    raising = (store for store in inside if store.buffer in found)
    return found - {store.buffer for store in raising if store.value.value < greatest[store.buffer]}


def _promote(kernel: Kernel, variable: Buffer, operator: str, is_flag: bool) -> None:
    def raised(stmt: Stmt) -> Stmt | None:
        if type(stmt) is not ir.BufferStore or not stmt.buffer.same_as(variable):
            return None
        return ir.store(variable, [0], ir.Max(ir.load(variable, [0]), stmt.value), stmt.span)

    if is_flag:
        kernel.body = walk.rewrite_statements(
            kernel.body, lambda stmt: walk.rewrite_statements(stmt, raised) if is_parallel(stmt) else None
        )
    kernel.reducers[kernel.replace_by_fragment(variable)] = operator
