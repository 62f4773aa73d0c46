"""Along a dim too long for int32, compute the whole index in 64 bits, named intermediates included."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilelang.config import Config, PassConfigKey
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import INDEX_TYPES
from tilelang.ir.nodes import Buffer, Expr, Stmt

ARITHMETIC = (ir.Add, ir.Sub, ir.Mul, ir.FloorDiv, ir.FloorMod, ir.Min, ir.Max)
BITWISE = (ir.LShift, ir.RShift, ir.BitwiseAnd, ir.BitwiseOr, ir.BitwiseXor)
LARGE_FACTORS = {"int32": 2**16, "int64": 2**32}


def has_large_factor(expr: Expr) -> bool:
    """An odd one. Even ones are strides, whose products the checks of bounds and alignment must see through."""
    if type(expr) is not ir.Mul or ir.dtype_of(expr) not in LARGE_FACTORS:
        return False
    factors = (ir.static(side) or 0 for side in (expr.a, expr.b))
    return any(abs(factor) >= LARGE_FACTORS[ir.dtype_of(expr)] and factor % 2 for factor in factors)


def terms_of(expr: Expr) -> Sequence[Expr]:
    """The operands that a wider `expr` needs wider. A hash, a rotation and a bit field keep their 32 bits."""
    kind, operands = type(expr), walk.operands(expr)
    if ir.dtype_of(expr) not in INDEX_TYPES:
        return ()
    if kind in BITWISE and kind is not ir.LShift:
        parts = list(walk.subexpressions(expr))
        is_field = kind is ir.RShift and type(expr.a) is ir.LShift
        shifted = {ir.fingerprint(part.a) for part in parts if type(part) is ir.LShift and ir.static(part.a) is None}
        is_mixed = all(any(ir.fingerprint(part) in shifted for part in walk.subexpressions(side)) for side in operands)
        return () if is_field or is_mixed or any(map(has_large_factor, parts)) else operands
    is_plain = kind in (*ARITHMETIC, ir.LShift, ir.BitwiseNot) or ir.call_name(expr) == "abs"
    return operands if is_plain else operands[1:] if ir.is_choice(expr) else ()


def in_int64(expr: Expr, widen: Callable[[Expr], Expr]) -> Expr:
    """`expr` in 64 bits, given a way to widen its terms."""
    if not (terms := list(map(widen, terms_of(expr)))):
        return ir.cast(expr, "int64")
    operands = [*walk.operands(expr)[: -len(terms)], *terms]
    return ir.pure(ir.call_name(expr), operands, "int64") if type(expr) is ir.Call else type(expr)(*operands)


def with_wide_indices(body: Stmt, config: Config) -> Stmt:
    in_every_dim = config.get(PassConfigKey.TL_CONFIG_INDEX_BITWIDTH) == 64
    long = {
        buffer: dims
        for buffer in effects_of(body).touched
        if ir.space_of(buffer) == ir.GLOBAL
        and any(dims := [in_every_dim or ir.dtype_of(extent) == "int64" for extent in ir.shape_of(buffer)])
    }
    if not long:
        return body
    narrow = (bind for bind in walk.find(body, ir.Bind) if ir.dtype_of(bind.var) == "int32")
    named = {bind.var: bind.value for bind in narrow if terms_of(bind.value)}
    twins: dict[Expr, tuple[Expr, Expr]] = {}

    def widened(index: Expr) -> Expr:
        if type(index) is ir.Cast and ir.dtype_of(index.value) == "int32":
            return widened(index.value)
        if type(index) is ir.Var and index in named:
            if index not in twins:
                twins[index] = ir.variable(f"{index.name}_wide", "int64"), widened(named[index])
            return twins[index][0]
        return in_int64(index, widened)

    def redirect(buffer: Buffer, indices: list[Expr]) -> Any:
        if buffer not in long:
            return None
        return buffer, [
            widened(index) if is_long else index for index, is_long in zip(indices, long[buffer], strict=True)
        ]

    def bind_twin(stmt: Stmt) -> list[Stmt] | None:
        if type(stmt) is not ir.Bind or stmt.var not in twins:
            return None
        twin, value = twins[stmt.var]
        wide = walk.redirect_elements(ir.Bind(twin, value, stmt.span), redirect)
        return [wide, ir.Bind(stmt.var, ir.cast(twin, "int32"), stmt.span)]

    return walk.rewrite_statements(walk.redirect_elements(body, redirect, with_regions=True), bind_twin)
