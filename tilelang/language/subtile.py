"""`T.extract_tile` and `T.insert_tile`: dense windows of a tile, on a grid of origins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilelang.errors import DTypeError, ShapeError
from tilelang.ir import nodes as ir
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr
from tilelang.language import values
from tilelang.language.allocate import alloc_fragment
from tilelang.language.buffers import Buffer, Slice
from tilelang.language.builder import current, refuse, user_span
from tilelang.language.regions import as_region, frozen

_NEAR = 2**15
Elements = Callable[[Sequence[Expr]], Expr]
"""A tile, as the function from indices to the element there."""


@dataclass(frozen=True, eq=False)
class Window:
    """The place of a sub-tile in its source."""

    source_shape: tuple[int, ...]
    shape: tuple[int, ...]
    origin: tuple[Expr, ...]
    exists: Expr
    """False when a run-time index is off the grid."""

    @staticmethod
    def at(source_shape: Sequence[int], index: Any, shape: Any, strides: Any, what: str) -> Window:
        shape = _static_sizes(shape, f"The tile shape of {what}")
        strides = shape if strides is None else _static_sizes(strides, f"The strides of {what}")
        grid = _grid(tuple(source_shape), shape, strides, what)
        if not isinstance(index, Sequence):
            linear, exists = _coordinate(index, math.prod(grid), what)
            coordinates = ir.unflatten(linear, grid)
        elif len(index) == len(grid):
            checked = [_coordinate(item, count, what) for item, count in zip(index, grid, strict=True)]
            coordinates, exists = [item for item, _ in checked], ir.all_of(test for _, test in checked)
        else:
            message = f"{what} got {len(index)} coordinates for a tile of {len(grid)} dims"
            raise refuse(message, "Give one per dim, or a single row-major index.", ShapeError)
        places = zip(coordinates, strides, grid, strict=True)
        origin = tuple(0 if count == 1 else place * stride for place, stride, count in places)
        return Window(tuple(source_shape), shape, origin, exists)

    def extracted(self, source: Elements, at: Sequence[Expr]) -> Expr:
        value = source([offset + start for offset, start in zip(at, self.origin, strict=True)])
        return ir.choose(self.exists, value, ir.const(0, ir.dtype_of(value)))

    def inserted(self, source: Elements, part: Elements, at: Sequence[Expr]) -> Expr:
        facts, tests, offsets = current().facts, [self.exists], []
        for index, start, extent, whole in zip(at, self.origin, self.shape, self.source_shape, strict=True):
            bounds = [] if ir.static(start) == 0 else [index >= start]
            bounds += [] if ir.static(start) == whole - extent else [index < start + extent]
            tests += bounds
            # Wrapped, the offset stays in the part everywhere, so that a layout can be carried through it.
            wraps = bounds and isinstance(start, int)
            offsets.append(facts.simplify((index + -start % extent) % extent if wraps else index - start))
        return ir.choose(ir.all_of(tests), part(offsets), source(at))


def _static_sizes(sizes: Any, what: str) -> tuple[int, ...]:
    found = tuple(values.constant(size, what) for size in (sizes if isinstance(sizes, Sequence) else [sizes]))
    if min(found, default=1) < 1:
        raise refuse(f"{what} must be positive, but got {found}", error=ShapeError)
    return found


def _grid(source: tuple[int, ...], shape: tuple[int, ...], strides: tuple[int, ...], what: str) -> list[int]:
    """How many origins there are along each dim."""
    subject = f"{what} of a {shape} tile with strides {strides} in a {source} source"
    if not len(source) == len(shape) == len(strides):
        raise refuse(f"{subject}: the ranks differ", error=ShapeError)
    for dim, (whole, extent, stride) in enumerate(zip(source, shape, strides, strict=True)):
        if extent > whole:
            raise refuse(f"{subject}: the tile is longer than the source along dim {dim}", error=ShapeError)
        if (whole - extent) % stride:
            message = f"{subject}: along dim {dim} the stride {stride} does not divide {whole} - {extent}"
            raise refuse(message, "With a stride of 1 the index is an element offset.", ShapeError)
    return [(whole - extent) // stride + 1 for whole, extent, stride in zip(source, shape, strides, strict=True)]


def _coordinate(index: Any, count: int, what: str) -> tuple[Expr, Expr]:
    """The index as int32, and whether it is below `count`."""
    builder = current()
    index = builder.snapshot(values.integer(index, f"The index of {what}"), "index")
    if isinstance(index, int):
        if not 0 <= index < count:
            message = f"The index {index} of {what} is outside its grid of {count} positions"
            raise refuse(message, f"Use 0 to {count - 1}.", ShapeError)
        return index, ir.as_expr(True)
    low, high = builder.facts.bounds(index)
    # Far off the grid, its product with a stride would overflow.
    near = index if max(-low, high) < _NEAR else ir.minimum(ir.maximum(index, 0), count - 1)
    return ir.cast(near, "int32"), ir.all_of([low >= 0 or index >= 0, high < count or index < count])


def require_same_dtype(source: str, part: str) -> None:
    if source != part:
        raise refuse(f"insert_tile cannot put a {part} tile in a {source} one", "Convert one of them.", DTypeError)


def _operand(x: Any, what: str) -> tuple[tuple[int, ...], Elements]:
    region = frozen(as_region(x, what)) if isinstance(x, Buffer | Slice) else None
    if region is None or region.space not in (ir.FRAGMENT, ir.SHARED):
        message = f"{what} must be a fragment, a shared buffer or a tile value, but is {values.describe(x)}"
        raise refuse(message, "Copy it to one first.", DTypeError)
    shape = _static_sizes(region.extents, f"The shape of {what.lower()}")
    return shape, lambda at: region.load(at, range(len(shape)))


def _new_fragment(shape: Sequence[int], dtype: str, elements: Elements, what: str, **attrs: Any) -> Buffer:
    builder, span = current(), user_span()
    builder.require_collective(what)
    result = alloc_fragment(shape, dtype)
    builder.emit(parallel(shape, lambda *at: ir.store(result.var, at, elements(at), span), span, **attrs))
    return result


def extract_tile(x: Any, index: Any, tile_shape: Any, strides: Any = None) -> Any:
    """A new tile with the window of `x` that starts at `index * strides`.

    `strides` space the origins, and default to `tile_shape`. `index` is one coordinate per dim, or
    a single row-major number. A run-time index that is off the grid gives zeros.
    """
    if hasattr(x, "extract_tile"):
        return x.extract_tile(index, tile_shape, strides)
    shape, source = _operand(x, "The source of extract_tile")
    window = Window.at(shape, index, tile_shape, strides, "extract_tile")
    return _new_fragment(window.shape, x.dtype, lambda at: window.extracted(source, at), "T.extract_tile", leads=1)


def insert_tile(x: Any, tile: Any, index: Any, strides: Any = None) -> Any:
    """A new tile like `x`, with `tile` in the window that `extract_tile` would read.

    A run-time index that is off the grid inserts nothing.
    """
    if hasattr(x, "insert_tile"):
        return x.insert_tile(tile, index, strides)
    shape, source = _operand(x, "The source of insert_tile")
    part_shape, part = _operand(tile, "The tile of insert_tile")
    require_same_dtype(x.dtype, tile.dtype)
    window = Window.at(shape, index, part_shape, strides, "insert_tile")
    return _new_fragment(shape, x.dtype, lambda at: window.inserted(source, part, at), "T.insert_tile")
