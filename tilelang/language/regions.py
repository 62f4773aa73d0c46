"""The operands of tile operations and of stores, as regions of buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilelang.errors import DTypeError, ShapeError, warn
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.nodes import Expr
from tilelang.ir.region import Region
from tilelang.language import values, vectors
from tilelang.language.builder import active, current, refuse, user_location, user_span

_MODES = {1: "r", 2: "w", 3: "rw", "r": "r", "w": "w", "rw": "rw", "wr": "rw"}
_DEPTH = {ir.GLOBAL: 0, ir.SHARED: 1, ir.FRAGMENT: 2, ir.LOCAL: 2}


class TileOperand:
    """A buffer or a slice, as a program holds it."""

    is_whole_buffer = False
    indexed_dims: tuple[int, ...] = ()
    """The buffer's dims that were given an index and no range."""

    def as_region(self) -> Region:
        raise NotImplementedError


def as_point(operand: Any) -> Expr | None:
    """The element load that an operand stands for, if it does."""
    builder, operand = active(), values.unwrap(operand)
    if type(operand) is ir.Var and builder is not None:
        operand = builder.origins.get(operand)
    return operand if isinstance(operand, ir.TensorLoad) else None


def pointed_at(pointer: Any) -> Expr | None:
    """The element that a pointer names. An element may stand for its own address."""
    return pointer.args[0] if ir.call_name(pointer) == "address" else as_point(pointer)


def access_mode(given: Any) -> str:
    if given not in _MODES:
        raise refuse(f"Unknown access type {given!r}", 'Use "r", "w" or "rw".')
    return _MODES[given]


def buffer_behind(data: Any) -> ir.Buffer | None:
    """The buffer of which this is the `.data`: a pointer to its first element."""
    is_start = ir.call_name(data) == "address" and all(ir.static(index) == 0 for index in data.args[0].indices)
    return data.args[0].source if is_start else None


def as_region(operand: Any, what: str) -> Region:
    """The region of a buffer, a slice or a single element."""
    if isinstance(operand, TileOperand):
        return operand.as_region()
    if ir.is_buffer(operand):
        return Region.whole(operand)
    if type(operand) is ir.TensorRegion:
        return Region.from_node(operand)
    point = as_point(operand)
    if point is None:
        raise refuse(
            f"{what} must be a buffer, a slice or an element, but is {values.describe(operand)}", error=DTypeError
        )
    return Region(point.source, tuple(map(ir.folded, point.indices)), (1,) * len(point.indices))


def tile_at(point: Region, extents: Sequence[Expr]) -> Region:
    """The tile with its origin at `point`, aligned to the buffer's last dims."""
    rank = len(point.starts)
    if len(extents) > rank:
        extents = [extent for extent in extents if ir.static(extent) != 1]
    if len(extents) > rank:
        message = f"A tile of shape {tuple(extents)} does not fit in `{point.buffer.name}`, which has {rank} dims"
        raise refuse(message, error=ShapeError)
    return Region(point.buffer, point.starts, (1,) * (rank - len(extents)) + tuple(extents))


def elements_at(operand: Any, count: int, what: str) -> list[Expr]:
    """The elements of a slice of that length, or else `count` neighbours from the operand's first."""
    region = frozen(as_region(operand, what))
    if ir.same(region.shape, (count,)):
        return [region.load([lane]) for lane in range(count)]
    *row, column = region.starts
    return [ir.load(region.buffer, [*row, column + lane]) for lane in range(count)]


def element_after(element: Expr, lane: Expr, count: int) -> Expr:
    """The element `lane` places on in memory, for a run of `count` that starts at this one."""
    shape, indices = ir.shape_of(element.source), list(element.indices)
    # Rows of a run-time length must be whole runs too, or the instruction's addresses would be misaligned.
    stays_in_row = current().facts.is_multiple(indices[-1], count) and (ir.static(shape[-1]) or 0) % count == 0
    indices[-1] += lane
    if not (stays_in_row or len(element.source.ty.strides)):
        for dim in reversed(range(1, len(shape))):
            indices[dim - 1], indices[dim] = indices[dim - 1] + indices[dim] // shape[dim], indices[dim] % shape[dim]
    return ir.load(element.source, indices)


def frozen(region: Region) -> Region:
    """`region` with bounds that cannot change while an operation runs."""
    builder = current()
    starts = tuple(builder.snapshot(start, "start") for start in region.starts)
    extents = tuple(builder.snapshot(extent, "extent") for extent in region.extents)
    return Region(region.buffer, starts, extents, region.steps)


def as_shape(shape: Any) -> tuple[Expr, ...]:
    items = shape if isinstance(shape, Sequence) else [shape]
    extents = tuple(values.integer(extent, "A shape's extent") for extent in items)
    if any(isinstance(extent, int) and extent < 0 for extent in extents):
        raise refuse(f"The shape {extents} has a negative extent", error=ShapeError)
    return extents


def as_strides(strides: Any) -> tuple[Expr, ...]:
    """A stride that is a product of run-time sizes is computed in 64 bits."""

    def widened(term: Expr) -> Expr:
        return (
            type(term)(widened(term.a), widened(term.b)) if type(term) in (ir.Add, ir.Mul) else ir.cast(term, "int64")
        )

    return tuple(
        widened(stride) if any(type(term) is ir.Mul for term in walk.subexpressions(stride)) else stride
        for stride in as_shape(strides)
    )


def element_count(shape: Sequence[Expr]) -> Expr:
    return values.simplified(math.prod(shape))


def _unit_where_other_is(region: Region, other: Region) -> Region:
    """A whole tensor's run-time dim pairs with a unit dim in the same place, if it has no other partner."""
    if not region.is_whole or len(region.shape) <= len(other.shape) or len(region.extents) != len(other.extents):
        return region
    pairs = zip(region.extents, other.extents, strict=True)
    extents = tuple(1 if ir.static(own) is None and ir.static(theirs) == 1 else own for own, theirs in pairs)
    return Region(region.buffer, region.starts, extents)


def paired_regions(src: Any, dst: Any, what: str) -> tuple[Region, Region, str]:
    """The two regions of a tile move, and which of them ("src" or "dst") gives the tile's shape."""
    source, target = as_region(src, f"The source of {what}"), as_region(dst, f"The destination of {what}")
    if as_point(src) is not None:
        source = tile_at(source, target.extents)
    elif as_point(dst) is not None:
        target = tile_at(target, source.extents)
    source, target = _unit_where_other_is(source, target), _unit_where_other_is(target, source)
    mismatch = f"{what} from {source.shape} of `{source.buffer.name}` to {target.shape} of `{target.buffer.name}`"
    if len(source.shape) != len(target.shape):
        raise refuse(
            f"{mismatch}: the ranks differ", "Dims of extent 1 are skipped; the rest pair up in order.", ShapeError
        )
    tile = "dst" if _DEPTH[target.space] > _DEPTH[source.space] else "src"
    for have, room in zip(source.shape, target.shape, strict=True):
        if not (isinstance(have, int) and isinstance(room, int)) or have == room:
            continue
        if all(isinstance(side, TileOperand) and side.is_whole_buffer for side in (src, dst)):
            raise refuse(
                f"{mismatch}: the shapes differ", "Slice one side, or give the tile's origin as `A[i, j]`.", ShapeError
            )
        masks_store = tile == "src" and target.space == ir.GLOBAL and source.space != ir.GLOBAL
        if have > room and not masks_store:
            raise refuse(f"{mismatch}: the source is longer", "Make the two slices the same length.", ShapeError)
        if have > room or tile == "dst":
            outcome = "the rest of the tile is not stored" if have > room else "the rest of the tile becomes zero"
            warn(f"{mismatch}: the slice is shorter than the tile, so {outcome}", user_location())
    return frozen(source), frozen(target), tile


def store(element: Expr, value: Any) -> None:
    builder = current()
    builder.kernel("A store")
    value = values.unwrap(value)
    value, dtype = value if isinstance(value, float) else values.scalar(value), ir.dtype_of(element)
    if vectors.lane_count(value) > 1 and vectors.lane_count(element) == 1:
        raise refuse(f"A {ir.dtype_of(value)} does not fit in one {dtype}", "Store it to a slice.", DTypeError)
    builder.emit(ir.store(element.source, element.indices, values.convert(value, dtype), user_span()))


def store_lanes(elements: Sequence[Expr], value: Any) -> None:
    builder = current()
    lanes = vectors.unpack(builder.snapshot(values.scalar(value)), len(elements))
    for element, lane in zip([walk.map_operands(item, builder.snapshot) for item in elements], lanes, strict=True):
        store(element, lane)
