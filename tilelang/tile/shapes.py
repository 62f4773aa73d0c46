"""Static shapes, and the index arithmetic of slicing and reshaping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilelang.errors import ShapeError
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.language import values
from tilelang.language.builder import refuse


def static_shape(shape: Any) -> tuple[int, ...]:
    items = shape if isinstance(shape, Sequence) else [shape]
    extents = tuple(values.constant(extent, "A tile's shape") for extent in items)
    if min(extents, default=1) < 1:
        raise refuse(f"A tile's extents must be positive, but are {extents}", error=ShapeError)
    return extents


def broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        message = f"The shapes {' and '.join(map(str, shapes))} do not broadcast"
        raise refuse(message, "Shapes align from the right; `x[:, None]` adds an axis.", ShapeError) from None


def selection(key: Any, shape: Sequence[int], subject: str) -> tuple[list[range], list[int | None]]:
    """What a NumPy basic index takes along each axis, and the axis behind each of the result's (None for a new one)."""
    items = list(key) if isinstance(key, tuple) else [key]
    given = sum(item is not None and item is not Ellipsis for item in items)
    gaps = [place for place, item in enumerate(items) if item is Ellipsis] or [len(items)]
    if given > len(shape) or len(gaps) > 1:
        raise refuse(f"{subject} is given too many indices", error=ShapeError)
    items[gaps[0] : gaps[0] + 1] = [slice(None)] * (len(shape) - given)
    ranges: list[range] = []
    sources: list[int | None] = []
    for item in items:
        if item is None or isinstance(item, slice):
            sources.append(None if item is None else len(ranges))
        if item is not None:
            ranges.append(_positions(item, shape[len(ranges)]))
    return ranges, sources


def _positions(item: Any, extent: int) -> range:
    if isinstance(item, slice):
        start, stop, step = (None if end is None else _static_index(end) for end in (item.start, item.stop, item.step))
        line = range(0) if step == 0 else range(extent)[start:stop:step]
    else:
        index = _static_index(item)
        line = range(index % extent, index % extent + 1) if -extent <= index < extent else range(0)
    if not line:
        raise refuse(f"The index {item} selects nothing of an axis of {extent} elements", error=ShapeError)
    return line


def _static_index(item: Any) -> int:
    index = ir.folded(values.unwrap(item))
    if type(index) is not int:
        message = "A tile takes only static indices: ints, slices, None and `...`"
        raise refuse(message, "Use tile.extract_tile or tile.where, or gather from a tensor.")
    return index


def reshaped_indices(at: Sequence[Expr], shape: Sequence[int], source: Sequence[int]) -> list[Expr]:
    """Indices into `source`. Axes that hold the same elements on both sides are converted apart from the rest."""
    result: list[Expr] = []
    start = 0
    for end in range(1, len(shape) + 1):
        count = math.prod(shape[:end])
        stops = [stop for stop in range(len(result), len(source) + 1) if math.prod(source[:stop]) == count]
        if stops:
            result += ir.unflatten(ir.flatten(at[start:end], shape[start:end]), source[len(result) : stops[-1]])
            start = end
    return result
