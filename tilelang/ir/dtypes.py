"""Facts about element types, which the compiler names by plain strings."""

from __future__ import annotations

import math
import re
from functools import cache

import ml_dtypes
import numpy as np

FLOAT8 = ("float8_e4m3fn", "float8_e4m3", "float8_e5m2")
HALVES = ("float16", "bfloat16")


@cache
def lanes(dtype: str) -> int:
    match = re.search(r"x(\d+)$", dtype)
    return int(match[1]) if match else 1


@cache
def scalar(dtype: str) -> str:
    return re.sub(r"x\d+$", "", dtype)


@cache
def bits(dtype: str) -> int:
    """Storage bits of one element, all lanes included."""
    if dtype == "handle":
        return 64
    match = re.search(r"\d+", scalar(dtype))
    return (int(match[0]) if match else 8) * lanes(dtype)


def size(dtype: str) -> int:
    """Bytes of one element, rounded up."""
    return -(-bits(dtype) // 8)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def is_unsigned(dtype: str) -> bool:
    return dtype.startswith("uint") or dtype == "bool"


def is_narrow_float(dtype: str) -> bool:
    return is_float(dtype) and bits(scalar(dtype)) < 32


def numpy_type(dtype: str) -> type:
    name = "float8_e4m3fn" if dtype == "float8_e4m3" else dtype
    return getattr(ml_dtypes, name, None) or np.dtype(name).type


def limits(dtype: str) -> tuple[int, int] | tuple[float, float]:
    """The least and the greatest finite value."""
    if is_float(dtype):
        info = ml_dtypes.finfo(numpy_type(dtype))
        return float(info.min), float(info.max)
    if dtype == "bool":
        return 0, 1
    width = bits(dtype)
    return (0, 2**width - 1) if is_unsigned(dtype) else (-(2 ** (width - 1)), 2 ** (width - 1) - 1)


@cache
def greatest_run(dtype: str) -> int:
    """The greatest n for which a float type holds every integer from -n to n."""
    return 0 if dtype == "float8_e8m0fnu" else 2 ** (ml_dtypes.finfo(numpy_type(dtype)).nmant + 1)


def round_float(value: float, dtype: str) -> float:
    """`value` after the conversion that the device would apply: narrow floats come by way of float32."""
    if bits(dtype) < 32:
        value = round_float(value, "float32")
    if dtype == "float8_e8m0fnu" and not math.isnan(value):
        fraction, exponent = math.frexp(min(max(abs(value), 2.0**-127), 2.0**127))
        return 2.0 ** (exponent - (fraction < 0.75))
    if dtype == "float4_e2m1fn" and math.isnan(value):
        return 6.0
    has_infinity = bits(dtype) >= 16 or dtype == "float8_e5m2"
    if bits(dtype) <= 8 and not math.isnan(value) and not (has_infinity and math.isinf(value)):
        low, high = limits(dtype)
        value = min(max(value, low), high)
    with np.errstate(over="ignore"):
        return float(numpy_type(dtype)(value))


def wrap_integer(value: int, dtype: str) -> int:
    low, high = limits(dtype)
    return int((value - low) % (high - low + 1) + low)


def promote(a: str, b: str) -> str:
    """The type in which a binary operation on `a` and `b` is done."""
    if a == b:
        return a
    if lanes(a) > 1 or lanes(b) > 1:
        return f"{promote(scalar(a), scalar(b))}x{max(lanes(a), lanes(b))}"
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    if "bool" in (a, b):
        return b if a == "bool" else a
    if bits(a) != bits(b):
        return a if bits(a) > bits(b) else b
    if is_float(a):
        return "float16" if bits(a) <= 16 else a
    return a if is_unsigned(a) else b


def accumulator(dtype: str) -> str:
    """The type in which sums of `dtype` are kept until the final rounding."""
    return "float32" if is_narrow_float(dtype) else dtype
