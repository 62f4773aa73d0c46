"""TMA's im2col mode, in which the engine walks a convolution's output pixels and reads one tap of each."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass

from tilelang.config import PassConfigKey
from tilelang.cuda.lower import tma
from tilelang.cuda.lowering import Lowering, device
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region
from tilelang.ir.unfolding import Unfolding
from tilelang.transform.context import Context

_CORNERS, _OFFSETS, _STRIDES = range(-128, 128), range(256), range(1, 9)


def _traversal(unfolding: Unfolding) -> tma.Traversal:
    """The engine walks the places of the first tap. They end where the last tap would leave the padded image."""
    upper = tuple(pad - reach for pad, reach in zip(unfolding.pads, unfolding.reaches, strict=True))
    return tma.Traversal(tuple(-pad for pad in unfolding.pads), upper, unfolding.strides)


@dataclass(frozen=True, eq=False)
class Im2colLoad(tma.TileLoad):
    """The tile at (`row`, `column`) of the unfolded image. The window is the whole image."""

    names = ("im2col_fetch",)
    scalars = (*tma.TileLoad.scalars, "row", "column")
    mode = ", in im2col mode"
    row: Expr = None
    column: Expr = None
    unfolding: Unfolding = dataclasses.field(kw_only=True)

    def band(self, number: Expr, count: int) -> Im2colLoad:
        row = self.row + number * (self.tile.shape[0] // count)
        return self.replace(row=row, dst=tma.band_of(self.tile, number, count))

    def instruction(self, at: Lowering, box: tuple[int, ...], swizzle: int, corner: list[Expr], pointer: Expr) -> Stmt:
        image, unfolding, channels = self.src.buffer, self.unfolding, self.src.extents[3]
        descriptor = tma.TensorMap(image, box, swizzle, traversal=_traversal(unfolding)).reference()
        n, *pixel = unfolding.pixel(image, self.row + corner[0])
        ky, kx, channel = ir.unflatten(self.column + corner[1], [*unfolding.taps, channels])
        # Columns past the last tap are zeros, as are channels past the last.
        is_tap = at.facts.simplify(ky < unfolding.taps[0])
        channel = ir.choose(is_tap, channel, ir.const(channels, ir.dtype_of(channel)))
        base = [pixel[d] * unfolding.strides[d] - unfolding.pads[d] for d in range(2)]
        offsets = [at.facts.simplify(ky % unfolding.taps[0]) * unfolding.dilations[0], kx * unfolding.dilations[1]]
        operands = pointer, descriptor, self.barrier, *tma.coordinates([n, *base, channel]), *tma.coordinates(offsets)
        return device("tma_fetch_im2col", *operands, template=(self.cluster_mask,), span=self.span)


def _dividends(expr: Expr) -> list[Expr]:
    return [expr, *_dividends(expr.a)] if type(expr) is ir.FloorDiv else [expr]


def _read_back(nest: Nest, tile: Region, unfolding: Unfolding, facts: Facts) -> Im2colLoad | None:
    """Passes may have changed the loop since it got its attribute, so only a body that can be built again counts."""
    store = nest.body
    if type(store) is not ir.BufferStore or ir.call_name(store.value) != "if_then_else":
        return None
    test, load, _ = store.value.args
    if type(test) is not ir.LT or type(load) is not ir.TensorLoad or len(load.indices) != 4:
        return None
    channels = ir.shape_of(load.source)[3]
    run = math.gcd(tile.shape[1], channels) if isinstance(channels, int) else 1
    offset = nest.vars[-1] % run
    for row, number in itertools.product(_dividends(load.indices[0]), _dividends(test.a)):
        if ir.same(store.value, unfolding.element(load.source, row, number, offset, run)):
            top, left = (
                facts.simplify(index - store.indices[dim] + tile.starts[dim])
                for index, dim in zip((row, number * run + offset), tile.axes, strict=True)
            )
            if walk.variables(top, left).isdisjoint(nest.vars):
                return Im2colLoad(
                    Region.whole(load.source), tile, row=top, column=left, unfolding=unfolding, span=nest.span
                )
    return None


def match(nest: Nest, tile: Region, kernel: Kernel, context: Context, facts: Facts) -> Im2colLoad | str:
    """The load that does the work of a `T.im2col` loop, or why there is none."""
    unfolding = nest.attrs["im2col"]
    if context.on(PassConfigKey.TL_DISABLE_TMA_IM2COL):
        return "the im2col mode is off"
    if not unfolding:
        return "its taps, strides, dilations or padding are not known until the call"
    traversal = _traversal(unfolding)
    limits = (traversal.lower + traversal.upper, _CORNERS), (unfolding.reaches, _OFFSETS), (traversal.strides, _STRIDES)
    if any(size not in allowed for sizes, allowed in limits for size in sizes):
        return "its taps, strides, dilations or padding are beyond the im2col mode"
    box = tma.box_of(tile, tma.layout_of(kernel, tile))
    if not box or len(tile.axes) != 2 or tile.axes[1] != len(box) - 1:
        return tma.NO_BOXES
    load = _read_back(nest, tile, unfolding, facts)
    if load is None:
        return "it converts its elements, or the image has a safe value or a layout"
    image, channels = load.window.buffer, load.window.extents[3]
    if not isinstance(channels, int) or channels % box[-1] or not facts.is_multiple(load.column, box[-1]):
        return f"a box of {box[-1]} columns may straddle two taps"
    if not (facts.is_nonnegative(load.row) and facts.is_nonnegative(load.column)):
        return "a step may be negative"
    first = Region(image, (load.row, 0, 0, load.column), (1, 1, 1, box[-1]))
    return tma.tensor_obstacle(first, kernel, context, facts) or load
