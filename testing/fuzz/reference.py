"""What the NumPy twin of a generated kernel calls. Nothing here comes from the compiler.

Every value is a small integer held in float64, so results are exact in any order of summation.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

EXACT_UP_TO = {
    "float8_e4m3fn": 16, "float8_e5m2": 8, "int8": 127, "bfloat16": 256, "float16": 2048, "int16": 2**15 - 1,
    "float32": 2**24, "int32": 2**24, "int64": 2**24, "float64": 2**24,
    "bool": 1, "int4": 8, "uint8": 255, "uint16": 2**16 - 1, "uint32": 2**24,
}  # fmt: skip


class Inexact(Exception):
    """A value does not fit its type, so the generator must try again."""


def exact(values: Any, dtype: str) -> Any:
    assert not np.isnan(values).any(), "the generator read a value that it never wrote"
    if np.abs(values).max(initial=0) > EXACT_UP_TO[dtype]:
        raise Inexact
    return values


def _clipped(array: np.ndarray, indices: Sequence[Any]) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    indices = [index.astype(np.int64) for index in np.broadcast_arrays(*indices)]
    bounds = list(zip(indices, array.shape, strict=True))
    inside = np.all([(index >= 0) & (index < extent) for index, extent in bounds], axis=0)
    return tuple(np.clip(index, 0, extent - 1) for index, extent in bounds), inside


def get(array: np.ndarray, *indices: Any, outside: int = 0) -> np.ndarray:
    at, inside = _clipped(array, indices)
    return np.where(inside, array[at], outside)


def put(
    array: np.ndarray, indices: Sequence[Any], values: Any, dtype: str, atomic: str = "", where: Any = True
) -> None:
    """Stores outside the array are dropped."""
    *indices, where = np.broadcast_arrays(*indices, where)
    at, inside = _clipped(array, indices)
    inside = inside & where
    values = (
        np.reshape(values, inside.shape) if np.size(values) == inside.size else np.broadcast_to(values, inside.shape)
    )
    at, values = tuple(index[inside] for index in at), exact(np.asarray(values)[inside], dtype)
    if atomic == "add":
        exact(
            np.abs(array[at]).max(initial=0) + np.bincount(np.ravel_multi_index(at, array.shape), np.abs(values)), dtype
        )
    if atomic:
        {"add": np.add, "max": np.maximum, "min": np.minimum}[atomic].at(array, at, values)
    else:
        array[at] = values


def window(*axes: tuple[int, int, int]) -> tuple[np.ndarray, ...]:
    """The indices of (start, extent, step) along each dim."""
    return np.ix_(*(start + step * np.arange(extent) for start, extent, step in axes))


def reduce(kind: str, values: np.ndarray, dim: int, old: Any = None) -> np.ndarray:
    values = np.abs(values) if kind.startswith("abs") else values
    exact(np.abs(values).sum(dim), "float32")
    if kind.startswith("arg"):
        return getattr(values, kind)(dim)
    fold = {
        "sum": np.add, "max": np.maximum, "min": np.minimum,
        "bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor,
    }[kind.removeprefix("abs")]  # fmt: skip
    result = fold.reduce(values.astype(np.int64), dim)
    return result if old is None else fold(result, old.reshape(result.shape).astype(np.int64))


def scan(kind: str, values: np.ndarray, dim: int, reverse: bool) -> np.ndarray:
    exact(np.abs(values).sum(dim), "float32")
    order = slice(None, None, -1 if reverse else 1)
    fold = np.add if kind == "cumsum" else np.maximum
    return np.moveaxis(fold.accumulate(np.moveaxis(values, dim, 0)[order])[order], 0, dim)


def product(a: np.ndarray, b: np.ndarray, old: Any, limit: str) -> np.ndarray:
    """`old + a @ b`, if every partial sum is exact in the type `limit`."""
    exact(np.abs(a) @ np.abs(b) + np.abs(old), limit)
    return a @ b + old


T = SimpleNamespace(
    cast=exact,
    max=np.maximum,
    min=np.minimum,
    abs=np.abs,
    if_then_else=np.where,
    Select=np.where,
    ceildiv=lambda a, b: -(-a // b),
)
"""Scalar expressions have one text for the kernel and for NumPy."""
