"""Write masked and widened loads in the forms that ptxas overlaps best."""

from __future__ import annotations

import math

from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.context import Context


def reform_loads(kernel: Kernel, context: Context) -> None:
    """Needs vectors, so that the loads that are left are single."""
    kernel.body = walk.map_expressions(walk.rewrite_statements(kernel.body, _unconditional_sum), _widened)


def _unconditional_sum(stmt: Stmt) -> Stmt | None:
    """`if test: total += X[i]` adds -0 otherwise, which changes nothing. A waiting load then holds no predicate."""
    store: Stmt = stmt.then_case if type(stmt) is ir.IfThenElse and stmt.else_case is None else None
    if type(store) is not ir.BufferStore or ir.space_of(store.buffer) != ir.LOCAL or type(store.value) is not ir.Add:
        return None
    total, addend, dtype = store.value.a, store.value.b, ir.dtype_of(store.value)
    is_scalar = dtype == "float32" and all(ir.static(at) == 0 for at in store.indices)
    if not (is_scalar and ir.same(total, ir.load(store.buffer, store.indices))):
        return None
    if effects_of(stmt).kinds or not _is_single_load(addend.value if _is_widening(addend) else addend):
        return None
    value = ir.Add(total, ir.choose(stmt.condition, addend, ir.const(-0.0, dtype)))
    return ir.store(store.buffer, store.indices, value, store.span)


def _is_single_load(expr: Expr) -> bool:
    if ir.call_name(expr) == "if_then_else" and walk.is_pure(expr.args[2]):
        return _is_single_load(expr.args[1])
    return type(expr) is ir.TensorLoad and ir.space_of(expr.source) == ir.GLOBAL


def _is_widening(expr: Expr) -> bool:
    return type(expr) is ir.Cast and ir.dtype_of(expr) == "float32" and ir.dtype_of(expr.value) in dtypes.HALVES


def _widened(expr: Expr) -> Expr:
    if ir.call_name(expr) == "if_then_else" and _is_widening(expr.args[1]) and type(expr.args[2]) is ir.FloatImm:
        # Inside the choice it would make a branch that waits for its load, and holds up the next one.
        condition, narrow, other = expr.args[0], expr.args[1].value, expr.args[2].value
        if other == 0 or math.isinf(other):
            expr = ir.Cast("float32", ir.choose(condition, narrow, ir.const(other, ir.dtype_of(narrow))))
    expr = walk.map_operands(expr, _widened)
    if _is_widening(expr) and ir.dtype_of(expr.value) == "bfloat16" and _is_single_load(expr.value):
        return ir.pure("widen_single", [expr.value], "float32")
    return expr
