"""The copy engine (TMA): which tiles it can move, and in which boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tilelang.cuda.layouts.shared_layouts import in_rows
from tilelang.cuda.lower.flatten import panel_address
from tilelang.cuda.lowering import Lowering, device, unrolled
from tilelang.cuda.memory.shared_memory import BULK_ALIGNMENT
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.explicit import BulkCopy
from tilelang.ir.facts import INDEX_TYPES, Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.ops import TileOp
from tilelang.ir.region import Access, Region
from tilelang.layout import SharedLayout
from tilelang.transform.context import Context

MAX_BOX = 256
NO_BOXES = "the shared tile's rows do not suit TMA's boxes"
_MAX_UNROLLED_BOXES = 16
_EVICTIONS = {"evict_first": 1, "evict_last": 2}
_WARMED_ROWS = 64
_MAX_RANK = 5
_FAR_OUTSIDE = -(2**30)


@dataclass(frozen=True)
class Traversal:
    """The pixels that the im2col mode walks, by height and width. Corners count from the first and the last pixel."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A descriptor that the launcher builds and passes to the kernel."""

    tensor: Buffer
    box: tuple[int, ...]
    swizzle: int
    is_summed: bool = False
    """Whether the engine adds to the elements, and so must know their type."""
    traversal: Traversal | None = None
    """With one, the box is (pixels, channels)."""

    @property
    def key(self) -> tuple[Any, ...]:
        return self.tensor, self.box, self.swizzle, self.is_summed, self.traversal

    def __str__(self) -> str:
        walked = f", {self.traversal}" if self.traversal else ""
        return f"{self.tensor.name}, box {self.box}, swizzle {self.swizzle}{walked}"

    def reference(self) -> Expr:
        return ir.pure("tensor_map", [], "handle", map=self)


def coordinates(indices: Sequence[Expr]) -> list[Expr]:
    """Indices as the instructions take them: the fastest first."""
    return [_in_32_bits(index) for index in reversed(indices)]


def _in_32_bits(index: Expr) -> Expr:
    """An index that does not fit is outside every tensor that the engine takes, and must not wrap into one."""
    if ir.dtype_of(index) != "int64":
        return ir.cast(index, "int32")
    fits = ir.And(ir.as_expr(index >= -(2**31)), ir.as_expr(index < 2**31))
    return ir.cast(ir.Select(fits, ir.as_expr(index), ir.const(_FAR_OUTSIDE, "int64")), "int32")


def can_store_at(window: Region, facts: Facts) -> Expr:
    """A store's coordinates cannot be negative: the engine clips it at the far ends of a tensor only."""
    tests = [start >= 0 for start in window.starts if not facts.is_nonnegative(start)]
    ends = zip(window.starts, window.extents, strict=True)
    return ir.all_of(
        tests + [facts.simplify(start < 2**31 - 1 - extent) for start, extent in ends if ir.dtype_of(start) == "int64"]
    )


def tensor_obstacle(window: Region, kernel: Kernel, context: Context, facts: Facts) -> str:
    """Why the engine cannot address this window of a global tensor, or ""."""
    bits, shape = dtypes.bits(window.dtype), ir.shape_of(window.buffer)
    if bits not in (8, 16, 32, 64) or len(shape) > _MAX_RANK or any(ir.dtype_of(extent) != "int32" for extent in shape):
        return "the tensor's type, rank or size is beyond TMA"
    unsigned = (facts.bounds(start) for start in window.starts if ir.dtype_of(start) not in INDEX_TYPES)
    if not all(-(2**31) <= least <= most < 2**31 for least, most in unsigned):
        return "an unsigned index may not fit TMA's coordinates"
    if window.axes[-1:] != (len(shape) - 1,):
        return "the tile does not run along the tensor's last dim"
    run = 128 // bits
    if not context.can_align(kernel, window.buffer, run, facts) or not facts.is_multiple(window.starts[-1], run):
        return "the rows do not start at multiples of 16 bytes"
    return ""


def layout_of(kernel: Kernel, tile: Region) -> Any:
    return kernel.layouts.get(tile.buffer) or in_rows(tile.buffer)


def box_of(tile: Region, layout: SharedLayout) -> tuple[int, ...]:
    """The largest box that tiles the region and is dense in shared memory, per dim of the buffer; () if none."""
    size, rank, columns = dtypes.size(tile.dtype), len(tile.extents), tile.extents[-1]
    widths = [layout.pitch] if layout.swizzle else range(MAX_BOX, 0, -1)

    def bytes_to(dim: int, index: int) -> int:
        return layout.unswizzled_offset([index * (axis == dim) for axis in range(rank)]) * size

    def tiles(dim: int, step: int) -> bool:
        extent = tile.extents[dim]
        return extent % step == 0 and (extent == step or bytes_to(dim, step) % BULK_ALIGNMENT == 0)

    box = [
        next((width for width in widths if width <= columns and width * size % 16 == 0 and tiles(rank - 1, width)), 0)
    ]
    for dim in reversed(range(rank - 1)):
        most = min(MAX_BOX, tile.extents[dim]) if bytes_to(dim, 1) == math.prod(box) * size else 1
        box.insert(0, next((step for step in range(most, 0, -1) if tiles(dim, step)), 0))
    return tuple(box) if all(box) else ()


def tile_alignments(tile: Region, layout: SharedLayout) -> list[tuple[Expr, int]]:
    """(value, what must divide it) for the engine to take the tile's place in its buffer."""
    line = (layout.unswizzled_offset(tile.starts), BULK_ALIGNMENT // dtypes.size(tile.dtype))
    return [line, (tile.starts[-1], layout.pitch)] if layout.swizzle else [line]


@dataclass(frozen=True, eq=False)
class EngineCopy(BulkCopy):
    """Each thread that runs it gives the tile to the engine, box by box. Every use of TMA is lowered here.

    A load lands in all blocks of `cluster_mask`, or in its own for 0. Without a barrier it only reaches L2.
    """

    names = ("engine_copy",)
    is_summed: bool = False

    def lower(self, at: Lowering) -> list[Stmt]:
        tile, layout = self.tile, layout_of(at.kernel, self.tile)
        box = tuple(box_of(tile, layout)[dim] for dim in tile.axes)
        counts = [extent // size for extent, size in zip(tile.shape, box, strict=True)]

        def issue(number: Expr) -> Stmt:
            corner = [index * size for index, size in zip(ir.unflatten(number, counts), box, strict=True)]
            pointer = panel_address(tile.buffer, tile.indices(corner), "w" if self.is_load else "r")
            return self.instruction(at, box, layout.swizzle, corner, pointer)

        if math.prod(counts) <= _MAX_UNROLLED_BOXES:
            return [unrolled(math.prod(counts), issue, self.span, "box")]
        number = ir.variable("box")
        return [ir.loop(number, math.prod(counts), issue(number), span=self.span)]

    def instruction(self, at: Lowering, box: tuple[int, ...], swizzle: int, corner: list[Expr], pointer: Expr) -> Stmt:
        """For the box at this corner of the tile."""
        window, span, place = self.window, self.span, coordinates(self.window.indices(corner))
        descriptor = TensorMap(window.buffer, window.part(corner, box).extents, swizzle, self.is_summed).reference()
        if not self.is_load:
            return device("tma_store", descriptor, pointer, *place, template=(self.is_summed,), span=span)
        if self.barrier is None:
            return device("tma_prefetch", descriptor, *place, span=span)
        template = self.cluster_mask, _EVICTIONS.get(self.eviction_policy, 0)
        return device("tma_fetch", pointer, descriptor, self.barrier, *place, template=template, span=span)


@dataclass(frozen=True, eq=False)
class Prefetch(TileOp):
    """Bring a window of two dims into L2. It is only a hint, so it declares no access."""

    names = ("warm",)
    is_collective = False
    window: Region

    def accesses(self) -> list[Access]:
        return []

    def lower(self, at: Lowering) -> list[Stmt]:
        (rows, columns), height = self.window.shape, min(self.window.shape[0], _WARMED_ROWS)

        def issue(number: Expr) -> Stmt:
            box = self.window.part([number * height, 0], [height, columns])
            descriptor = TensorMap(box.buffer, box.extents, 0).reference()
            return device("tma_prefetch", descriptor, *coordinates(box.starts), span=self.span)

        return [unrolled(ir.ceildiv(rows, height), issue, self.span, "box")]


def band_of(region: Region, number: Expr, count: int) -> Region:
    """One of `count` equal bands of rows."""
    rows = region.shape[-2] // count
    return region.part([number * rows], [rows], region.axes[-2:-1])


@dataclass(frozen=True, eq=False)
class TileLoad(EngineCopy):
    """Start the load of a global window into a fixed part of the slot that is reserved in `channel`.

    With a `rank`, and if `shares` holds, this block fetches that band of the tile for both blocks of its pair.
    Without a channel, it only brings the window into L2.
    """

    names = ("fetch",)
    scalars: ClassVar[tuple[str, ...]] = ("barrier", "rank", "shares")
    effect = ir.Effect.MEMORY
    starts_accesses = False
    mode: ClassVar[str] = ""
    channel: Any = None
    rank: Expr = None
    shares: Expr = None

    def accesses(self) -> list[Access]:
        return [self.window.read(asynchronous=True)]

    def count_boxes(self, kernel: Kernel) -> int:
        """0 if the engine cannot write the tile."""
        layout = kernel.layouts[self.tile.buffer]
        box = box_of(self.tile, layout)
        is_aligned = all(value % factor == 0 for value, factor in tile_alignments(self.tile, layout))
        return math.prod(self.tile.extents) // math.prod(box) if box and is_aligned else 0

    def band(self, number: Expr, count: int) -> TileLoad:
        return self.replace(src=band_of(self.src, number, count), dst=band_of(self.dst, number, count))

    def has_bands(self, kernel: Kernel, count: int) -> bool:
        is_divisible = len(self.tile.shape) > 1 and self.tile.shape[-2] % count == 0
        return is_divisible and all(self.band(number, count).count_boxes(kernel) for number in range(count))
