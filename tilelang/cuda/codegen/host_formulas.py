"""Write the expressions that the launcher computes as formulas: lists in postfix order, over 64-bit slots."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilelang.errors import Location, UnsupportedError
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr

_OPERATORS = {
    ir.Add: "+", ir.Sub: "-", ir.Mul: "*", ir.FloorDiv: "//", ir.FloorMod: "%", ir.Div: "/", ir.Mod: "rem",
    ir.Min: "min", ir.Max: "max", ir.LShift: "<<", ir.RShift: ">>", ir.BitwiseAnd: "&", ir.BitwiseOr: "|",
    ir.BitwiseXor: "^", ir.And: "&", ir.Or: "|", ir.LT: "<", ir.LE: "<=", ir.GT: ">", ir.GE: ">=", ir.EQ: "==",
    ir.NE: "!=", ir.Not: "not", ir.Select: "?",
}  # fmt: skip
_DIVISIONS = (ir.FloorDiv, ir.FloorMod, ir.Div, ir.Mod)
_CHOICES = (ir.And, ir.Or, ir.Select)
_COMPARISONS = (ir.LT, ir.LE, ir.GT, ir.GE, ir.EQ, ir.NE)
_WRAPPING = (ir.Add, ir.Sub, ir.Mul, ir.LShift)
_BY_VALUE = (*_DIVISIONS, ir.RShift, ir.Min, ir.Max)
_SIGN = -(2**63)
Formula = list[Any]


def _wraps(dtype: str) -> bool:
    """Whether its arithmetic is defined to wrap. That of sizes is exact, or the launcher refuses the call."""
    return dtype not in ("int32", "int64")


def _within(dtype: str) -> Formula:
    """What follows a value to refuse it unless the type holds it."""
    return [*dtypes.limits(dtype), "in"] if dtype == "int32" else []


def _conversion(dtype: str) -> Formula:
    """What follows a value to wrap it into a type."""
    bits = dtypes.bits(dtype)
    if dtype == "bool":
        return [0, "!="]
    if bits == 64:
        return []
    mask, half = 2**bits - 1, 2 ** (bits - 1)
    return [mask, "&"] if dtype.startswith("u") else [half, "+%", mask, "&", half, "-"]


def _bits_of(value: float, dtype: str) -> int:
    return int(np.array(value, dtype).view(f"int{dtypes.bits(dtype)}"))


class Formulas:
    """Numbers the slots. A tensor has three: its address and the bounds of its memory."""

    def __init__(self) -> None:
        self.slots: dict[Expr, int] = {}
        self.slot_names: list[str] = []
        self.location: Location | None = None
        """The line to blame for an expression that the launcher cannot compute."""

    def slot(self, var: Expr) -> int:
        if var not in self.slots:
            self.slots[var] = len(self.slot_names)
            self.slot_names += [f"{var.name}"] * (3 if ir.is_buffer(var) else 1)
        return self.slots[var]

    def refusal(self, expr: Expr) -> UnsupportedError:
        return UnsupportedError(
            f"`{expr}` cannot be computed before the launch",
            self.location,
            "Outside T.Kernel, use integer arithmetic on sizes and scalar parameters, or compare float parameters.",
        )

    def fitting(self, expr: Expr) -> Formula:
        """A size that the kernel computes too, and so must fit its type. The launcher itself checks a lone symbol."""
        items = self.postfix(expr)
        return items + _within(ir.dtype_of(expr)) if len(items) > 1 else items

    def postfix(self, expr: Expr, is_needed: Expr = True) -> Formula:
        """The launcher computes every operand, so where the value is not needed it must not divide by zero."""
        if ir.static(expr) is not None:
            return [ir.static(expr)]
        kind, dtype = ir.Select if ir.is_choice(expr) else type(expr), ir.dtype_of(expr)
        is_absolute = ir.call_name(expr) == "abs"
        if dtypes.is_float(dtype) or not (is_absolute or kind in (*_OPERATORS, ir.Var, ir.Cast, ir.BitwiseNot)):
            raise self.refusal(expr)
        if kind is ir.Var:
            return [f"${self.slot(expr)}"]
        first, *others = walk.operands(expr)
        if kind in _COMPARISONS and dtypes.is_float(ir.dtype_of(first)):
            return self.float_comparison(kind, first, *others)
        items = self.postfix(first, is_needed)
        narrowing = _conversion(dtype) if _wraps(dtype) else []
        if kind is ir.Cast:
            is_exact = not _wraps(dtype) and not dtypes.is_unsigned(ir.dtype_of(first))
            return items + (_within(dtype) if is_exact else _conversion(dtype))
        if kind is ir.BitwiseNot:
            return [*items, "not"] if dtype == "bool" else [*items, -1, "^", *narrowing]
        if is_absolute:
            return items if dtypes.is_unsigned(dtype) else [*items, 0, *items, "-", "max", *narrowing]
        if kind in _COMPARISONS and ir.dtype_of(first) == "uint64":  # The slots are signed.
            return [*items, _SIGN, "^", *self.postfix(others[0], is_needed), _SIGN, "^", _OPERATORS[kind]]
        # The slots are signed, so these would misread a uint64 from 2**63 on.
        limits = [0, -_SIGN - 1, "in"] if dtype == "uint64" and kind in _BY_VALUE else []
        items += limits
        if kind in _DIVISIONS and ir.static(others[0]) is None and ir.static(is_needed) != 1:
            divisor = [*self.postfix(is_needed), *self.postfix(others[0], is_needed), 1, "?"]
            return [*items, *divisor, *limits, _OPERATORS[kind]]
        for place, operand in enumerate(others):
            is_else = kind is ir.Or or place == 1
            is_chosen = (ir.negate(first) if is_else else first) if kind in _CHOICES else True
            items += self.postfix(operand, ir.all_of([is_needed, is_chosen])) + limits
        if kind in _WRAPPING and _wraps(dtype):
            return [*items, f"{_OPERATORS[kind]}%", *narrowing]
        return [*items, _OPERATORS[kind]]

    def float_comparison(self, kind: type, a: Expr, b: Expr) -> Formula:
        (rank_a, is_nan_a), (rank_b, is_nan_b) = self.ranked(a), self.ranked(b)
        return [*is_nan_a, *is_nan_b, "|", int(kind is ir.NE), *rank_a, *rank_b, _OPERATORS[kind], "?"]

    def ranked(self, expr: Expr) -> tuple[Formula, Formula]:
        """From a float's bits: an integer that is ordered like it, and whether it is NaN."""
        dtype = ir.dtype_of(expr)
        if dtype not in ("float32", "float64") or type(expr) not in (ir.Var, ir.FloatImm):
            raise self.refusal(expr)
        bits = f"${self.slot(expr)}" if type(expr) is ir.Var else _bits_of(expr.value, dtype)
        sign = dtypes.bits(dtype) - 1
        magnitude = [bits, 2**sign - 1, "&"]
        rank = [bits, sign, ">>", 0, *magnitude, "-", *magnitude, "?"]
        return rank, [*magnitude, _bits_of(np.inf, dtype), ">"]
