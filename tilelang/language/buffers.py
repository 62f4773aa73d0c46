"""Buffers as a kernel's body sees them: indexing, slicing and the operands of tile operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from tilelang.errors import DTypeError, ShapeError, warn
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import INDEX_TYPES, Facts
from tilelang.ir.nodes import Expr
from tilelang.ir.region import Region
from tilelang.language import values, vectors
from tilelang.language.builder import active, current, refuse, user_location, user_span
from tilelang.language.old_tvm import adopted
from tilelang.language.types import dtype


class Buffer(tvm.runtime.ObjectConvertible):
    """A tensor in global memory, or a tile on chip."""

    def __init__(self, var: ir.Buffer, declared: Any = None) -> None:
        self.var = var
        self.dtype = dtype(declared or ir.dtype_of(var))
        self.shape = ir.shape_of(var)

    @property
    def name(self) -> str:
        return str(self.var.name)

    @property
    def strides(self) -> tuple[Expr, ...]:
        return ir.strides_of(self.var)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def data(self) -> Expr:
        return self.access_ptr("rw")

    def scope(self) -> str:
        return ir.scope_of(self.var)

    def asobject(self) -> ir.Buffer:
        return self.var

    def access_ptr(
        self, access_mask: Any = "rw", ptr_type: Any = None, content_lanes: int = 1, offset: Any = 0, extent: Any = None
    ) -> Expr:
        """A pointer to the element at a row-major `offset`."""
        mode = {1: "r", 2: "w", 3: "rw"}.get(access_mask, access_mask)
        return ir.address(ir.load(self.var, ir.unflatten(values.integer(offset, "An offset"), self.shape)), mode)

    def __getitem__(self, key: Any) -> Any:
        key = self._full_key(key)
        if key and vectors.lane_count(key[-1]) > 1:
            return vectors.pack([self[(*key[:-1], index)] for index in _lanes_of(key[-1])])
        if not any(isinstance(item, slice) for item in key):
            return values.evaluated(ir.load(self.var, [self._position(item, dim) for dim, item in enumerate(key)]))
        starts, extents, steps = zip(*(self._window(item, dim) for dim, item in enumerate(key)), strict=True)
        return Slice(Region(self.var, starts, extents, steps if set(steps) != {1} else ()), self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        target = self[key]
        if isinstance(target, Slice):
            from tilelang.language.copy_op import assign_slice

            assign_slice(target, value)
        elif ir.call_name(target) == "pack":
            store_lanes(list(target.args), value)
        else:
            store(target, value)

    def __len__(self) -> int:
        return values.constant(self.shape[0], "The length of a buffer")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Any:
        raise refuse(
            f"A buffer cannot be iterated or unpacked: `{self.name}`", "Loop over its indices with T.Parallel."
        )

    def __repr__(self) -> str:
        return f"buffer `{self.name}` {self.shape} {self.dtype}"

    def _full_key(self, key: Any) -> list[Any]:
        key = list(key) if isinstance(key, tuple | list) else [key]
        for place, item in enumerate(key):
            if item is Ellipsis:
                key[place : place + 1] = [slice(None)] * (self.ndim - len(key) + 1)
                break
        if len(key) != self.ndim:
            message = f"`{self.name}` has {self.ndim} dims, but is given {len(key)} indices"
            raise refuse(message, "Index every dim; `:` takes all of one.", ShapeError)
        return key

    def _position(self, index: Any, dim: int) -> Expr:
        index = values.integer(index, "An index")
        return index + self.shape[dim] if type(index) is not ir.Var and self._counts_from_end(index) else index

    def _counts_from_end(self, index: Expr) -> bool:
        """A provably negative index does, which may surprise where `i - 8` was meant as a halo."""
        facts = current().facts
        if facts.bounds(index)[1] >= 0:
            return False
        if not isinstance(index, int) and ir.space_of(self.var) == ir.GLOBAL and _is_negative_by_size(index, facts):
            warn(
                f"`{index}` counts from the end of `{self.var.name}`, as it is always negative at these sizes; "
                "to read zeros there instead, test the index",
                user_location(),
            )
        return True

    def _window(self, item: Any, dim: int) -> tuple[Expr, Expr, int]:
        if not isinstance(item, slice):
            return self._position(item, dim), 1, 1
        step = 1 if item.step is None else values.constant(item.step, "A slice's step")
        if step == 0:
            raise refuse("A slice's step cannot be 0", error=ShapeError)
        first, end = (0, self.shape[dim]) if step > 0 else (self.shape[dim] - 1, -1)
        start = first if item.start is None else values.integer(item.start, "A slice's start")
        stop = end if item.stop is None else values.integer(item.stop, "A slice's end")
        # `[-2:6]` is a window that hangs over the front edge, not one that starts near the end.
        if item.stop is None or self._counts_from_end(stop):
            start = start if item.start is None else self._position(start, dim)
            stop = stop if item.stop is None else self._position(stop, dim)
        length = _distance(start, stop) if step > 0 else _distance(stop, start)
        extent = values.simplified(ir.ceildiv(length, abs(step)))
        return start, max(extent, 0) if isinstance(extent, int) else extent, step


@dataclass(frozen=True, eq=False)
class Slice:
    """A window of a buffer, such as `A[i, 0:16]`."""

    window: Region
    dtype: dtype

    @property
    def buffer(self) -> Buffer:
        return Buffer(self.window.buffer, self.dtype)

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.window.extents

    @property
    def region(self) -> Any:
        return self.window.to_node().region

    def frozen(self) -> Slice:
        return Slice(frozen(self.window), self.dtype)

    def __repr__(self) -> str:
        return f"a {self.shape} slice of `{self.window.buffer.name}`"


class Variable(ir.TensorLoad):
    """A mutable scalar. As an expression it loads its current value."""

    is_named = False

    @staticmethod
    def at(element: Expr) -> Variable:
        variable = Variable.__new__(Variable)
        variable.__move_handle_from__(ir.load(element.source, element.indices))
        return variable

    def __getitem__(self, key: Any) -> Expr:
        return values.evaluated(ir.load(self.source, self.indices))

    def __setitem__(self, key: Any, value: Any) -> None:
        store(self, value)


def _distance(start: Expr, stop: Expr) -> Expr:
    """`stop - start`. Unsigned bounds a constant apart, as in `[n * 16 : (n + 1) * 16]`, are taken not to wrap."""
    if all(type(bound) is ir.Cast and ir.dtype_of(bound.value) in ("uint32", "uint64") for bound in (start, stop)):
        known = values.simplified(_without_wrapping(stop.value) - _without_wrapping(start.value))
        if isinstance(known, int):
            return known
    return stop - start


def _without_wrapping(value: Expr) -> Expr:
    if type(value) in (ir.Add, ir.Sub, ir.Mul):
        return type(value)(_without_wrapping(value.a), _without_wrapping(value.b))
    if type(value) is ir.Cast and ir.dtype_of(value.value) in INDEX_TYPES:
        return _without_wrapping(value.value)
    return ir.cast(value, "int64")


def _is_negative_by_size(index: Expr, facts: Facts) -> bool:
    """Whether a longer loop or a larger grid could lift this index to 0, as for `i - 8` but not `-i - 1`."""
    of_any_size = Facts()
    for var in walk.variables(index):
        if ir.dtype_of(var) in INDEX_TYPES and facts.bounds(var)[0] >= 0:
            of_any_size.bind_size(var)
    return of_any_size.bounds(index)[1] >= 0


def _lanes_of(vector: Expr) -> list[Expr]:
    return vectors.unpack(adopted(vector), vectors.lane_count(vector))


def store(element: Expr, value: Any) -> None:
    builder = current()
    builder.kernel("A store")
    value, dtype = value if isinstance(value, float) else values.scalar(value), ir.dtype_of(element)
    if vectors.lane_count(value) > 1 and vectors.lane_count(element) == 1:
        raise refuse(f"A {ir.dtype_of(value)} does not fit in one {dtype}", "Store it to a slice.", DTypeError)
    builder.emit(ir.store(element.source, element.indices, values.convert(value, dtype), user_span()))


def store_lanes(elements: Sequence[Expr], value: Any) -> None:
    builder = current()
    lanes = vectors.unpack(builder.snapshot(values.scalar(value)), len(elements))
    for element, lane in zip([walk.map_operands(item, builder.snapshot) for item in elements], lanes, strict=True):
        store(element, lane)


def buffer_store(buffer: Buffer, value: Any, indices: Sequence[Any]) -> None:
    """`buffer[indices] = value`, for plain Python functions."""
    buffer[tuple(indices)] = value


def as_point(operand: Any) -> Expr | None:
    """The element load that an operand stands for, if it does."""
    builder = active()
    if type(operand) is ir.Var and builder is not None:
        operand = builder.origins.get(operand)
    return operand if isinstance(operand, ir.TensorLoad) else None


def as_region(operand: Any, what: str) -> Region:
    """The region of a buffer, a slice or a single element."""
    if isinstance(operand, Buffer):
        return Region.whole(operand.var)
    if isinstance(operand, Slice):
        return operand.window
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


def element_count(shape: Sequence[Expr]) -> Expr:
    return values.simplified(math.prod(shape))
