"""Integer divisions by a counter, a block's index or a thread's that are certain to meet a zero."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator

import numpy as np

from tilelang.errors import LanguageError
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import evaluate
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.witnesses import Scope, holds_at, sample, statements_in


def check_divisions(kernel: Kernel) -> None:
    if not any(map(walk.may_divide_by_zero, walk.expressions(kernel.body))):
        return
    for stmt, scope in statements_in(kernel.body, Scope()):
        for expr in walk.own_expressions(stmt):
            for divisor, tests in _divisors(expr, ()):
                if _reaches_zero(kernel, divisor, scope.under(*tests, *_stores_inside(stmt))):
                    hint = "Start the range at 1, or guard the division with `if`."
                    raise LanguageError("Integer division by zero: the divisor reaches 0", ir.location_of(stmt), hint)


def _divisors(expr: Expr, tests: tuple[Expr, ...]) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    if walk.may_divide_by_zero(expr):
        yield expr.b, tests
    for operand, conditions in walk.guarded_operands(expr):
        yield from _divisors(operand, (*tests, *conditions))


def _stores_inside(stmt: Stmt) -> Iterator[Expr]:
    """A store that is clipped does not compute its value."""
    if type(stmt) is ir.BufferStore:
        for index, extent in zip(stmt.indices, ir.shape_of(stmt.buffer), strict=True):
            yield from [index >= 0, index < extent] if isinstance(extent, int) else [index >= 0]


def _reaches_zero(kernel: Kernel, divisor: Expr, scope: Scope) -> bool:
    ranges = scope.ranges(kernel)
    # A range that follows from the call's sizes is taken to start. Any other may be empty just where the divisor is 0.
    own = ChainMap(ranges, scope.bindings)
    uneven = (size for size in ranges.values() if not walk.is_pure(size) or any(v in own for v in walk.variables(size)))
    tests = [*scope.conditions, *(size > 0 for size in uneven)]
    if 0 in map(ir.static, ranges.values()):
        return False
    used = scope.sources(divisor, *(test for test in tests if test is not None))
    counters = set(used)
    points = sample({var: ir.static(size) or 1 for var, size in ranges.items() if var in counters})
    for name in reversed(used):
        if name in scope.bindings:
            points[name] = evaluate(scope.bindings[name], points)
    values = evaluate(divisor, points)
    return values is not None and bool(np.any((values == 0) & holds_at(tests, points)))
