"""What an operator does to one element of a tile. Unlike in `T`, a Python number never widens its partner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilelang.errors import DTypeError
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.language import math_op, values
from tilelang.language.builder import refuse

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def operate(name: str, a: Any, b: Any) -> Expr:
    """`operator.<name>`, or "max" or "min"."""
    if name in COMPARISONS:
        a, b = _comparable(a, b), _comparable(b, a)
    return math_op.pow(a, b) if name == "pow" else values.binary(name, a, b)


def _comparable(number: Any, other: Any) -> Any:
    """A Python float as the 16-bit `other` would hold it, so that `full(n, 0.1, "float16") == 0.1`."""
    is_rounded = isinstance(number, float) and ir.is_expr(other) and ir.dtype_of(other) in dtypes.HALVES
    return values.convert(number, ir.dtype_of(other)) if is_rounded else number


def without_literals(result: str, typed: Sequence[Expr]) -> str:
    """The result's type if Python numbers decide only between integer and float, as in NumPy and torch."""
    kinds = {ir.dtype_of(item) for item in typed}
    if set(dtypes.HALVES) <= kinds:
        raise refuse("float16 and bfloat16 do not mix", "Convert one side with .astype.", DTypeError)
    widest = "bool"
    for kind in sorted(kinds):
        widest = dtypes.promote(widest, kind)
    is_alike = dtypes.is_float(widest) == dtypes.is_float(result) and "bool" not in (widest, result)
    return widest if is_alike and result != "int64" else result
