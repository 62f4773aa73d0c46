"""Reduce a vector kernel's tile operations to transfers, row reductions and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilelang.ascend import hardware, tiles
from tilelang.ascend.context import Context, refusal
from tilelang.ascend.ops import AscendCopy, RowReduce
from tilelang.ascend.passes.control import serial
from tilelang.ascend.passes.transfers import can_transfer
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.effects import own_effects
from tilelang.ir.facts import FactsRewriter
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.ir.region import Region
from tilelang.transform.safe_values import apply_safe_values, in_bounds

_MAX_CARRIED = 16 * 1024
"""The most running values of a scan across rows."""
_SCAN_CHUNK = 2048
"""The elements of a tensor that a scan along a row holds in UB at a time."""


def expand_tile_ops(kernel: Kernel, context: Context) -> None:
    if not tiles.is_cube(kernel):
        kernel.body = _Expander(kernel).rewrite(kernel.body)
    apply_safe_values(kernel)


def _is_static(shape: Sequence[Expr]) -> bool:
    return all(isinstance(extent, int) for extent in shape)


def _store(region: Region, at: Sequence[Expr], value: Expr, span: Span) -> Stmt:
    return ir.store(region.buffer, region.indices(at), value, span)


def _sweep(op: ops.Reduce, step: Callable[..., Stmt]) -> Stmt:
    """`step(position, *at)` for each position along the reduced dim in turn, and each element of the result."""
    return serial([op.src.extents[op.dim]], lambda k: parallel(op.dst.shape, partial(step, k), op.span), op.span)


def _line(region: Region, axis: int, at: Sequence[Expr]) -> Region:
    """The elements along one of the non-unit dims, at the position `at` in the others."""
    dim = region.axes[axis]
    extents = tuple(extent if other == dim else 1 for other, extent in enumerate(region.extents))
    return Region(region.buffer, tuple(region.indices([*at[:axis], 0, *at[axis:]])), extents, region.steps)


class _Expander(FactsRewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.facts())
        self.kernel = kernel

    def rewrite(self, stmt: Stmt) -> Stmt:
        if any(ir.dtype_of(access.buffer) == hardware.FP4 for access in own_effects(stmt).accesses):
            raise refusal("On Ascend only T.gemm_blockscaled and the copies that feed it take FP4", stmt)
        op = ops.tile_op(stmt)
        if isinstance(op, AscendCopy):
            return ir.seq(self.copy(op))
        if isinstance(op, ops.Fill):
            return self.fill(op.dst, op.value, op.span)
        if isinstance(op, ops.Reduce):
            return ir.seq(self.reduce(op))
        return ir.seq(self.scan(op)) if isinstance(op, ops.Scan) else self.descend(stmt)

    def fill(self, region: Region, value: Expr, span: Span) -> Stmt:
        return parallel(region.shape, lambda *at: _store(region, at, value, span), span)

    def overlap(self, a: Region, b: Region) -> bool:
        """Whether the regions may share elements other than at equal positions."""
        return tiles.share_memory(self.kernel, a.buffer, b.buffer) and self.facts.may_cross(a, b)

    def held(self, region: Region, span: Span, pad: Expr = None) -> tuple[Region, Any]:
        """A copy of `region` in a tile of its own, and the statements that make it."""
        bounds = [max(self.facts.bounds(extent)[1], 1 + (not isinstance(extent, int))) for extent in region.extents]
        if math.prod(bounds) * dtypes.size(region.dtype) > hardware.UB.capacity:
            message = f"This needs all of {region.extents} of `{region.buffer.name}` in UB, where it may not fit"
            raise refusal(message, span, "Work on one tile of it at a time.")
        tile = tiles.temporary(self.kernel, f"{region.buffer.name}_held", bounds, region.dtype)
        tile = Region(tile.buffer, tile.starts, region.extents)
        pad = tiles.safe_value(self.kernel, region, tile) if pad is None else pad
        return tile, self.copy(AscendCopy(region, tile, "dst", pad=pad, span=span))

    def copy(self, op: AscendCopy) -> Any:
        src, dst, span, order = op.src, op.dst, op.span, -1 if op.transpose else 1
        if self.overlap(src, dst):
            tile, load = self.held(src, span, None if op.pad is None else ir.cast(op.pad, src.dtype))
            return [load, self.copy(op.replace(src=tile))]
        if op.pad is None and not op.transpose and can_transfer(self.kernel, self.facts, op):
            return op.to_stmt()

        def within(region: Region, at: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
            limits = zip(at, region.shape, shape, strict=True)
            return ir.all_of(index < limit for index, limit, extent in limits if not self.facts.proves(extent <= limit))

        def move(*at: Expr) -> Stmt:
            for index, extent in zip(at, op.shape, strict=True):
                self.facts.bind_range(index, extent)
            exists = within(src, at[::order], op.shape[::order])
            if op.pad is not None:
                exists = ir.all_of([exists, self.facts.inside(src.buffer, src.indices(at[::order]))])
            filler = ir.const(0, dst.dtype) if op.pad is None else op.pad
            value = ir.choose(exists, ir.cast(src.load(at[::order]), dst.dtype), filler)
            return _store(dst, at, value, span)

        # Where the destination is shorter than the tile, the loop is too.
        shape = [
            extent if self.facts.proves(extent <= room) else ir.minimum(extent, room)
            for extent, room in zip(op.shape, dst.shape, strict=True)
        ]
        return parallel(shape, move, span) if shape else move()

    def reduce(self, op: ops.Reduce) -> list[Any]:
        src, dst, span, before = op.src, op.dst, op.span, None
        if src.space == ir.GLOBAL:
            src, before = self.held(src, span)
        kept = [dim for dim in src.axes if dim != op.dim]
        if op.kind.startswith("arg"):
            return [before, self.find_extreme(op.replace(src=src), kept)]
        dtype, kind = dtypes.accumulator(dtypes.promote(src.dtype, dst.dtype)), op.kind.removeprefix("abs")
        in_rows = dtype == "float32" and self.lies_in_rows(src, op.dim)
        is_apart = not tiles.share_memory(self.kernel, src.buffer, dst.buffer)
        if in_rows and op.clear and is_apart and dst.space != ir.GLOBAL and dst.dtype == dtype:
            return [before, RowReduce(src, dst, op.kind, op.dim, span=span).to_stmt()]
        totals = tiles.temporary(self.kernel, f"{dst.buffer.name}_totals", dst.shape, dtype)

        def step(position: Expr, *at: Expr) -> Stmt:
            value = ir.cast(src.load([position, *at], [op.dim, *kept]), dtype)
            if kind != op.kind and not dtypes.is_unsigned(dtype):
                value = ir.pure("abs", [value], dtype)
            return _store(totals, at, ops.combine(kind, totals.load(at), value), span)

        def finish(*at: Expr) -> Stmt:
            value = totals.load(at)
            return _store(dst, at, value if op.clear else ops.combine(kind, ir.cast(dst.load(at), dtype), value), span)

        if in_rows:
            work = [RowReduce(src, totals, op.kind, op.dim, span=span).to_stmt()]
        else:
            work = [self.fill(totals, ops.identity(kind, dtype), span), _sweep(op, step)]
        return [before, work, parallel(dst.shape, finish, span)]

    def find_extreme(self, op: ops.Reduce, kept: list[int]) -> list[Stmt]:
        """The position of the first greatest or least element. A NaN beats both."""
        src, dst, span, kind = op.src, op.dst, op.span, op.kind.removeprefix("arg")
        dtype = "int32" if src.dtype == "bool" else src.dtype
        best = tiles.temporary(self.kernel, f"{dst.buffer.name}_best", dst.shape, dtype)
        places = tiles.temporary(self.kernel, f"{dst.buffer.name}_places", dst.shape, dst.dtype)

        def step(position: Expr, *at: Expr) -> Stmt:
            value, old = ir.cast(src.load([position, *at], [op.dim, *kept]), dtype), best.load(at)
            is_better = ir.And(ir.EQ(old, old), ir.Not((ir.LE if kind == "max" else ir.GE)(value, old)))
            return ir.when(is_better, [_store(places, at, position, span), _store(best, at, value, span)], span=span)

        return [
            self.fill(best, ops.identity(kind, dtype), span),
            self.fill(places, ir.const(0, dst.dtype), span),
            _sweep(op, step),
            parallel(dst.shape, lambda *at: _store(dst, at, places.load(at), span), span),
        ]

    def lies_in_rows(self, region: Region, dim: int) -> bool:
        """Whether vector loads can walk along `dim` from the start of every row."""
        strides, block = tiles.strides(self.kernel, region.buffer), hardware.per_block(region.dtype)
        return (
            region.dtype in hardware.VECTOR_FLOATS
            and not region.steps
            and strides[dim] == 1
            and all(strides[other] % block == 0 for other in region.axes if other != dim)
            and tiles.starts_block(self.kernel, self.facts, region.buffer, region.starts)
        )

    def scan(self, op: ops.Scan) -> list[Any]:
        src, dst, span, before = op.src, op.dst, op.span, None
        if not all(map(self.facts.proves, map(ir.equals, src.shape, dst.shape))):
            raise refusal("On Ascend the source and the destination of a scan must be known to have one shape", span)
        if op.dim not in src.axes:
            return [self.copy(AscendCopy(src, dst, span=span))]
        if self.overlap(src, dst):
            src, before = self.held(src, span, None if op.kind == "sum" else ops.identity(op.combiner, src.dtype))
        axis, dtype = src.axes.index(op.dim), dtypes.accumulator(dst.dtype)
        length, others = src.shape[axis], src.shape[:axis] + src.shape[axis + 1 :]
        across_rows = axis < len(others) and _is_static(others) and math.prod(others) <= _MAX_CARRIED
        carry = tiles.temporary(self.kernel, "carry", others if across_rows else (), dtype)
        identity = ops.identity(op.combiner, dtype)
        # The zero that a load outside a tensor gives is neutral only in a sum.
        corners = src.starts, src.indices([extent - 1 for extent in src.shape])
        is_plain = op.kind == "sum" or all(ir.static(in_bounds(src.buffer, at, self.facts)) for at in corners)

        def element(source: Region, at: Sequence[Expr]) -> Expr:
            exists = is_plain or in_bounds(source.buffer, source.indices(at), self.facts)
            return ir.choose(ir.as_expr(exists), ir.cast(source.load(at), dtype), identity)

        def steps(source: Region, target: Region, place: Sequence[Expr], count: Expr) -> list[Stmt]:
            at = [source.shape[0] - 1 - count if op.reverse else count]
            total = ir.variable("total", dtype)
            value = ops.combine(op.combiner, carry.load(place), element(source, at))
            return [ir.Bind(total, value, span), _store(carry, place, total, span), _store(target, at, total, span)]

        def line(*at: Expr) -> list[Stmt]:
            source, target = _line(src, axis, at), _line(dst, axis, at)
            if ir.GLOBAL not in (src.space, dst.space):
                work = serial([length], lambda count: steps(source, target, (), count), span)
            else:
                work = serial([ir.ceildiv(length, _SCAN_CHUNK)], lambda number: chunk(source, target, number), span)
            return [_store(carry, (), identity, span), work]

        def chunk(source: Region, target: Region, number: Expr) -> list[Stmt]:
            size = ir.minimum(length - number * _SCAN_CHUNK, _SCAN_CHUNK)
            first = ir.maximum(length - (number + 1) * _SCAN_CHUNK, 0) if op.reverse else number * _SCAN_CHUNK
            held = Region(tiles.temporary(self.kernel, "chunk", [_SCAN_CHUNK], dtype).buffer, (0,), (size,))
            return [
                parallel([size], lambda i: _store(held, [i], element(source, [first + i]), span), span),
                serial([size], lambda count: steps(held, held, (), count), span),
                parallel([size], lambda i: _store(target, [first + i], held.load([i]), span), span),
            ]

        def row(count: Expr) -> Stmt:
            return parallel(others, lambda *at: steps(_line(src, axis, at), _line(dst, axis, at), at, count), span)

        if across_rows:
            return [before, self.fill(carry, identity, span), serial([length], row, span)]
        return [before, serial(others, line, span)]
