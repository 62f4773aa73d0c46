"""Arithmetic and conversions whose rounding is chosen, and the GPU's fast approximations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.language import values
from tilelang.language.builder import refuse
from tilelang.language.vectors import lanewise

_MODES = {"rn": "rn", "rz": "rz", "ru": "ru", "rp": "ru", "rd": "rd", "rm": "rd"}
_TO_WHOLE = {"rn": "nearbyint", "rz": "trunc", "ru": "ceil", "rd": "floor"}
# The least magnitudes that round to nearest beyond the largest finite value.
_OVERFLOWS = {"float8_e4m3fn": (math.nextafter(464, 465), math.nan), "float8_e5m2": (61440.0, math.inf)}


def _mode(name: str) -> str:
    if name not in _MODES:
        raise refuse(f"Unknown rounding mode {name!r}", 'Use "rn", "rz", "ru" or "rd".')
    return _MODES[name]


@lanewise
def convert(value: Any, dtype: str, rounding_mode: str, saturates: bool) -> Expr:
    value = values.once(values.scalar(value))
    source, mode = ir.dtype_of(value), rounding_mode and _mode(rounding_mode)
    if not dtypes.is_float(dtype):
        return ir.cast(ir.pure(_TO_WHOLE[mode], [value], source) if mode and dtypes.is_float(source) else value, dtype)
    wide = ir.cast(value, "float64")
    if mode in ("rz", "ru", "rd"):
        if source in ("int64", "uint64") or not saturates:
            raise refuse(
                f"T.cast from {source} with round={mode!r}, sat={saturates} is not supported", error=UnsupportedError
            )
        if dtype == "float8_e8m0fnu":
            return _power_of_two_toward(ir.cast(value, "float32"), mode)
        return wide if dtype == "float64" else ir.pure("cast_toward", [wide], dtype, template=(dtype,), rounding=mode)
    overflow = None if saturates else _OVERFLOWS.get("float8_e4m3fn" if dtype == "float8_e4m3" else dtype)
    if overflow is None:
        return ir.cast(value, dtype)
    beyond = ir.pure("copysign", [ir.const(overflow[1], "float64"), wide], "float64")
    return ir.cast(
        ir.choose(ir.pure("abs", [wide], "float64") >= ir.const(overflow[0], "float64"), beyond, wide), dtype
    )


def _power_of_two_toward(value: Expr, mode: str) -> Expr:
    size = ir.pure("reinterpret", [value], "int32") & 0x7FFFFFFF
    up = ir.choose(size <= 0x400000, ir.as_expr(0), ((size - 1) >> 23) + 1)
    exponent = ir.choose(size > 0x7F800000, ir.as_expr(255), ir.minimum(up if mode == "ru" else size >> 23, 254))
    return ir.pure("reinterpret", [ir.cast(exponent, "uint8")], "float8_e8m0fnu")


@lanewise
def _exactly(name: str, rounding_mode: str, *operands: Any) -> Expr:
    scalars, mode = values.unify_as_floats(*operands), _mode(rounding_mode)
    dtype = ir.dtype_of(scalars[0])
    if dtypes.is_narrow_float(dtype) and mode != "rn":
        return convert(_exactly(name, mode, *(ir.cast(item, "float32") for item in scalars)), dtype, mode, True)
    return ir.pure(f"ieee_{name}", scalars, dtype, rounding=mode)


def ieee_add(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    """The sum, rounded once and never fused with a multiplication. The other `ieee_*` are alike."""
    return _exactly("add", rounding_mode, x, y)


def ieee_sub(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    x, y = values.unify(x, y)
    return _exactly("add", rounding_mode, x, values.negative(y))


def ieee_mul(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    return _exactly("mul", rounding_mode, x, y)


def ieee_fdiv(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    return _exactly("div", rounding_mode, x, y)


def ieee_fmaf(x: Any, y: Any, z: Any, rounding_mode: str = "rn") -> Expr:
    return _exactly("fma", rounding_mode, x, y, z)


def ieee_frcp(x: Any, rounding_mode: str = "rn") -> Expr:
    return _exactly("div", rounding_mode, 1, x)


def ieee_fsqrt(x: Any, rounding_mode: str = "rn") -> Expr:
    return _exactly("sqrt", rounding_mode, x)


def ieee_frsqrt(x: Any) -> Expr:
    return values.convert(ieee_frcp(ieee_fsqrt(values.convert(x, "float64"))), ir.dtype_of(values.scalar(x)))


def approximation(name: str) -> Callable[[Any], Expr]:
    """The function as the GPU's special function unit computes it, in float32."""

    @lanewise
    def function(x: Any) -> Expr:
        dtype = ir.dtype_of(values.scalar(x))
        result = ir.pure(f"fast_{name}", [values.convert(x, "float32")], "float32")
        return ir.cast(result, dtype) if dtypes.is_float(dtype) else result

    return function
