"""Lower copies between tensors and UB to bursts, clipped at the tensor's edges."""

from __future__ import annotations

from typing import Any

from tilelang.ascend import hardware, tiles
from tilelang.ascend.context import Context
from tilelang.ascend.ops import LoadUB, StoreUB
from tilelang.ascend.passes.control import serial
from tilelang.ascend.passes.vectorize import vectorized
from tilelang.ascend.passes.windows import clip, decided
from tilelang.ir import nodes as ir
from tilelang.ir import ops
from tilelang.ir.facts import Facts, FactsRewriter
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region


def sides(copy: ops.Copy) -> tuple[Region, Region]:
    """The tensor's region and the tile's."""
    return (copy.src, copy.dst) if copy.src.space == ir.GLOBAL else (copy.dst, copy.src)


def moves_runs(kernel: Kernel, copy: ops.Copy) -> bool:
    """Whether the last dim is contiguous on both sides. Otherwise each burst is one element."""
    return all(
        region.axes and ir.static(tiles.strides(kernel, region.buffer)[region.axes[-1]]) == 1 for region in sides(copy)
    )


def can_transfer(kernel: Kernel, facts: Facts, copy: ops.Copy) -> bool:
    tensor, tile = sides(copy)
    if tensor.space != ir.GLOBAL or tile.space == ir.GLOBAL or tensor.dtype != tile.dtype or tensor.steps or tile.steps:
        return False
    block, strides = hardware.per_block(tile.dtype), tiles.strides(kernel, tile.buffer)
    if not moves_runs(kernel, copy) or any(strides[dim] % block for dim in tile.axes[:-1]):
        return False
    dim = tile.axes[-1]
    # A load spoils the rest of its last block, which must therefore be padding.
    ends_row = facts.proves(ir.equals(tile.starts[dim] + tile.extents[dim], ir.shape_of(tile.buffer)[dim]))
    is_harmless = tile is copy.src or facts.is_multiple(tile.extents[dim], block)
    is_harmless = is_harmless or (ends_row and not kernel.has_views(tile.buffer))
    return is_harmless and tiles.starts_block(kernel, facts, tile.buffer, tile.starts)


def lower_transfers(kernel: Kernel, context: Context) -> None:
    if not tiles.is_cube(kernel):
        kernel.body = _Lowerer(kernel).rewrite(kernel.body)


class _Lowerer(FactsRewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.facts())
        self.kernel = kernel

    def rewrite(self, stmt: Stmt) -> Stmt:
        op = ops.tile_op(stmt)
        return ir.seq(self.transfer(op)) if isinstance(op, ops.Copy) else self.descend(stmt)

    def transfer(self, op: ops.Copy) -> list[Any]:
        (tensor, tile), span = sides(op), op.span
        is_load, has_runs = op.src.space == ir.GLOBAL, moves_runs(self.kernel, op)
        window = clip(self.facts, tensor, tile.shape, last_is_nonnegative=has_runs)
        strides = tiles.strides(self.kernel, tile.buffer)
        row_dims = len(tile.axes) - has_runs
        length = window.counts[-1] if has_runs else 1
        rows: tuple[Expr, Expr, int] = 1, 0, 0
        if row_dims:
            rows = window.counts[row_dims - 1], window.strides[row_dims - 1], strides[tile.axes[row_dims - 1]]

        def burst(*outer: Expr) -> Stmt:
            at = [*outer, *[0] * (len(tile.axes) - len(outer))]
            in_tensor = window.origin.indices(at, tensor.axes)
            in_tile = tile.indices([index + skip for index, skip in zip(at, window.skips, strict=True)])
            far, near = tiles.point(tensor.buffer, in_tensor), tiles.point(tile.buffer, in_tile)
            if is_load:
                return LoadUB(far, near, length, *rows, span=span).to_stmt()
            return StoreUB(near, far, length, *rows, span=span).to_stmt()

        moved = ir.when(window.exists, serial(window.counts[: max(row_dims - 1, 0)], burst, span), span=span)
        is_partial = decided(self.facts, ir.negate(window.is_whole))
        if not is_load or ir.static(is_partial) == 0:
            return [window.bindings, moved]

        def pad(*at: Expr) -> Stmt:
            loaded = [window.exists]
            for index, skip, count, extent in zip(at, window.skips, window.counts, tile.shape, strict=True):
                loaded += [] if ir.static(skip) == 0 else [index >= skip]
                loaded += [] if ir.same(count, extent) else [index < skip + count]
            zero = ir.store(tile.buffer, tile.indices(at), ir.const(0, tile.dtype), span)
            return ir.when(ir.negate(ir.all_of(loaded)), zero, span=span)

        padding = vectorized(self.kernel, self.facts, Nest.build(tile.shape, pad, span))
        return [window.bindings, moved, ir.when(is_partial, padding, span=span)]
