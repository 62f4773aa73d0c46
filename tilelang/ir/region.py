"""Rectangular parts of buffers, and accesses to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt


@dataclass(frozen=True, eq=False)
class Region:
    """`extents[d]` elements along each dim of `buffer`, from `starts[d]`, `steps[d]` apart."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    steps: tuple[int, ...] = ()

    @staticmethod
    def whole(buffer: Buffer) -> Region:
        shape = ir.shape_of(buffer)
        return Region(buffer, (0,) * len(shape), shape)

    @staticmethod
    def from_node(node: Expr, steps: tuple[int, ...] = ()) -> Region:
        axes = ir.items(node.region)
        starts = tuple(ir.folded(axis.min) for axis in axes)
        return Region(ir.interned(node.source), starts, tuple(ir.folded(axis.extent) for axis in axes), steps)

    def to_node(self) -> Expr:
        bounds = zip(map(ir.as_expr, self.starts), map(ir.as_expr, self.extents), strict=True)
        return tirx.BufferRegion(self.buffer, [ir.Range.from_min_extent(start, extent) for start, extent in bounds])

    @property
    def space(self) -> str:
        return ir.space_of(self.buffer)

    @property
    def dtype(self) -> str:
        return ir.dtype_of(self.buffer)

    @property
    def bytes(self) -> Expr:
        return math.prod(self.extents) * dtypes.bits(self.dtype) // 8

    @property
    def is_whole(self) -> bool:
        at_origin = all(ir.static(start) == 0 for start in self.starts)
        return at_origin and not self.steps and ir.same(self.extents, ir.shape_of(self.buffer))

    @property
    def axes(self) -> tuple[int, ...]:
        """The dims whose extent is not 1."""
        return tuple(dim for dim, extent in enumerate(self.extents) if ir.static(extent) != 1)

    @property
    def shape(self) -> tuple[Expr, ...]:
        """The extents without unit dims."""
        return tuple(self.extents[dim] for dim in self.axes)

    def indices(self, offsets: Sequence[Expr], axes: Sequence[int] | None = None) -> list[Expr]:
        """The buffer indices of the element at `offsets` along `axes`; by default the non-unit dims."""
        indices = list(self.starts)
        for dim, offset in zip(self.axes if axes is None else axes, offsets, strict=True):
            indices[dim] = indices[dim] + offset * (self.steps[dim] if self.steps else 1)
        return indices

    def part(self, offsets: Sequence[Expr], shape: Sequence[Expr], axes: Sequence[int] | None = None) -> Region:
        """The region of this shape at `offsets` along `axes`. It keeps its extents along the other dims."""
        sizes = dict(zip(self.axes if axes is None else axes, shape, strict=True))
        extents = tuple(sizes.get(dim, extent) for dim, extent in enumerate(self.extents))
        return Region(self.buffer, tuple(self.indices(offsets, axes)), extents, self.steps)

    def load(self, offsets: Sequence[Expr], axes: Sequence[int] | None = None) -> Expr:
        return ir.load(self.buffer, self.indices(offsets, axes))

    def store(self, offsets: Sequence[Expr], value: Expr, span: Span, axes: Sequence[int] | None = None) -> Stmt:
        return ir.store(self.buffer, self.indices(offsets, axes), value, span)

    def read(self, asynchronous: bool = False) -> Access:
        return Access(self.buffer, False, self, asynchronous=asynchronous)

    def write(self, atomic: bool = False, asynchronous: bool = False) -> Access:
        return Access(self.buffer, True, self, atomic=atomic, asynchronous=asynchronous)


@dataclass(eq=False, slots=True)  # Passes make thousands, and a frozen class takes four times as long for each.
class Access:
    """A read or a write of a region, of one element, or of an unknown part of a buffer."""

    buffer: Buffer
    is_write: bool
    region: Region | None = None
    indices: tuple[Expr, ...] | None = None
    atomic: bool = False
    asynchronous: bool = False
    """Done by the copy engine or the tensor cores, not by a thread's own loads and stores."""
    by_pointer: bool = False
