"""Integer division of traced `index` values of any sign. PTODSL's own `//` and `%` get only positive operands."""

from __future__ import annotations

from typing import Any


def _pto() -> Any:
    from ptodsl import pto

    return pto


def _magnitude(value: Any) -> Any:
    return _pto().max(value, 0 - value)


def trunc_div(a: Any, b: Any) -> Any:
    """The quotient rounded toward zero. A divisor of 0 counts as 1, since a select evaluates both of its sides."""
    pto = _pto()
    quotient = _magnitude(a) // pto.max(_magnitude(b), pto.const(1))
    return pto.select((a < 0) ^ (b < 0), 0 - quotient, quotient)


def trunc_mod(a: Any, b: Any) -> Any:
    return a - trunc_div(a, b) * b


def floor_div(a: Any, b: Any) -> Any:
    quotient = trunc_div(a, b)
    return _pto().select((quotient * b != a) & ((a < 0) ^ (b < 0)), quotient - 1, quotient)


def floor_mod(a: Any, b: Any) -> Any:
    return a - floor_div(a, b) * b
