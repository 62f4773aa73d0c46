"""`T.im2col`."""

from __future__ import annotations

import math
from typing import Any

from tilelang.errors import ShapeError
from tilelang.ir import nodes as ir
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.unfolding import Unfolding
from tilelang.language import values
from tilelang.language.buffers import Buffer
from tilelang.language.builder import current, refuse, user_span
from tilelang.language.regions import as_region, frozen


def im2col(
    img: Buffer,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: Any,
    stride: Any,
    dilation: Any,
    pad: Any,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Load tile (`nhw_step`, `c_step`) of the unfolded NHWC image into `col`.

    A row of that matrix is an output pixel (n, y, x), and a column is a tap and channel (ky, kx, c).
    `kernel`, `stride`, `dilation` and `pad` are each one number, or a pair for height and width.
    """
    builder, span = current(), user_span()
    builder.require_collective("T.im2col")
    tile = frozen(as_region(col, "The tile of T.im2col"))
    axes = tile.axes if len(tile.axes) == 2 else range(len(tile.extents))[-2:]
    if not isinstance(img, Buffer) or img.ndim != 4 or len(axes) != 2 or len(tile.axes) > 2:
        raise refuse("T.im2col needs a whole NHWC tensor and a two-dim tile", error=ShapeError)
    rows, columns = (values.constant(tile.extents[axis], "The tile's shape") for axis in axes)
    pairs = (pair if isinstance(pair, tuple | list) else [pair] * 2 for pair in (kernel, stride, dilation, pad))
    unfolding = Unfolding(*(tuple(values.integer(item, "A size of T.im2col") for item in pair) for pair in pairs))
    row_step, column_step = (builder.snapshot(values.integer(step, "A step"), "step") for step in (nhw_step, c_step))
    # Runs of this many columns stay within one tap, which lets them move as vectors.
    run = math.gcd(columns, img.extents[3]) if isinstance(img.extents[3], int) else 1
    runs = columns // run

    def load(row: Expr, column: Expr) -> Stmt:
        value = unfolding.element(img.var, row_step * rows + row, column_step * runs + column // run, column % run, run)
        return ir.store(tile.buffer, tile.indices([row, column], axes), value, span)

    # An attribute cannot hold run-time values, as passes would not see them.
    builder.emit(parallel((rows, columns), load, span, im2col=unfolding.is_static and unfolding))


c2d_im2col = im2col
