"""Reduce the tile operations to a small set.

Afterwards copies and fills are parallel loops. A reduction or a scan works on whole fragments. A
gemm has a matrix instruction, sums into a whole fragment, and takes B from shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context
from tilelang.transform.forward_tiles import SCAN_REGISTERS


def expand_ops(kernel: Kernel, context: Context) -> None:
    expander = _Expander(kernel, context)

    def visit(stmt: Stmt, group: Group) -> Any:
        op = ops.tile_op(stmt)
        method = getattr(expander, type(op).__name__.lower(), None)
        return None if method is None else method(op, group)

    kernel.rewrite_in_groups(visit)
    _resolve_views(kernel)


def serial_loops(extents: Sequence[Expr], body: Any, span: Span, independent: bool = True) -> Stmt:
    """Nested sequential loops in each thread around `body(*indices)`."""
    indices = [ir.variable("v", ir.dtype_of(extent)) for extent in extents]
    stmt = ir.seq(body(*indices))
    for index, extent in reversed(list(zip(indices, extents, strict=True))):
        kind = ir.ForKind.UNROLLED if isinstance(extent, int) and extent <= 128 else ir.ForKind.SERIAL
        stmt = ir.loop(index, extent, stmt, kind, span, independent=independent or None)
    return stmt


class _Expander:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel = kernel
        self.context = context
        self.facts = kernel.facts()

    def temporary(
        self, like: Region, suffix: str, shape: Sequence[int], dtype: str, space: str = ir.FRAGMENT
    ) -> Region:
        return Region.whole(self.kernel.allocate(f"{like.buffer.name}_{suffix}", shape or [1], dtype, space))

    def is_plain_fragment(self, region: Region) -> bool:
        return region.space == ir.FRAGMENT and region.is_whole and region.buffer not in self.kernel.views

    def may_overlap(self, a: Region, b: Region) -> bool:
        """Whether the regions may share elements other than at equal positions."""
        if self.kernel.storage(a.buffer) != self.kernel.storage(b.buffer):
            return False
        if not a.buffer.same_as(b.buffer):
            return True
        if ir.same(a.starts, b.starts) and a.axes == b.axes and a.steps == b.steps:
            return False
        bounds = zip(a.starts, a.extents, b.starts, b.extents, strict=True)
        return bool(a.steps or b.steps) or not any(
            self.facts.proves(s + n <= t) or self.facts.proves(t + m <= s) for s, n, t, m in bounds
        )

    def inside(self, offsets: Sequence[Expr], tile: Sequence[Expr], region: Region) -> Expr:
        """Whether the offsets into a tile lie within a region that may be shorter."""
        limits = zip(offsets, tile, region.shape, strict=True)
        return ir.all_of(offset < limit for offset, extent, limit in limits if not self.facts.proves(extent <= limit))

    def copy(self, op: ops.Copy, group: Group) -> list[Stmt]:
        shape, span = op.shape, op.span
        if shape and self.may_overlap(op.src, op.dst) and all(isinstance(extent, int) for extent in shape):
            held = self.temporary(op.src, "moved", shape, op.src.dtype, ir.LOCAL if op.per_thread else ir.FRAGMENT)
            first = ops.Copy(op.src, held, "dst", op.per_thread, span=span)
            return self.copy(first, group) + self.copy(op.replace(src=held, tile="src"), group)

        def move(*at: Expr) -> Stmt:
            value = ir.choose(self.inside(at, shape, op.src), op.src.load(at), ir.const(0, op.src.dtype))
            if op.atomic:
                stmt = ir.Evaluate(ops.atomic(op.atomic, op.dst.load(at), value, op.memory_order), span)
            else:
                stmt = ir.store(op.dst.buffer, op.dst.indices(at), value, span)
            return ir.when(self.inside(at, shape, op.dst), stmt, span=span)

        if op.per_thread:
            return [serial_loops(shape, move, span)]
        hints = {
            name: getattr(op, name) or None
            for name in ("disable_tma", "eviction_policy", "coalesced_width", "unawaited")
        }
        return [parallel(shape, move, span, **hints)]

    def fill(self, op: ops.Fill, group: Group) -> Stmt:
        loops = serial_loops if op.dst.space == ir.LOCAL else parallel
        return loops(op.dst.shape, lambda *at: ir.store(op.dst.buffer, op.dst.indices(at), op.value, op.span), op.span)

    def moved(self, region: Region, axes: Sequence[int], space: str, span: Span) -> tuple[Region, Stmt]:
        """A whole buffer with the region's `axes` as its dims, and the loop that fills it."""
        shape = [region.extents[dim] for dim in axes]
        held = self.temporary(region, "tile", shape, region.dtype, space)
        return held, parallel(shape, lambda *at: ir.store(held.buffer, at, region.load(at, axes), span), span)

    def reduce(self, op: ops.Reduce, group: Group) -> list[Stmt]:
        src, dim, span, result = op.src, op.dim, op.span, []
        if not self.is_plain_fragment(src):
            axes = sorted({*src.axes, dim})
            dim = axes.index(dim)
            src, load = self.moved(src, axes, ir.FRAGMENT, span)
            result.append(load)
        is_sum = op.kind.endswith("sum")
        dtype = dtypes.accumulator(dtypes.promote(src.dtype, op.dst.dtype) if is_sum else src.dtype)
        partial = self.temporary(op.dst, "partial", src.extents[:dim] + src.extents[dim + 1 :], dtype)

        def finish(*at: Expr) -> Stmt:
            value = partial.load(at)
            if not op.clear:
                common = dtypes.promote(dtype, op.dst.dtype)
                value = ops.combine(
                    op.kind.removeprefix("abs"), ir.cast(op.dst.load(at), common), ir.cast(value, common)
                )
            return ir.store(op.dst.buffer, op.dst.indices(at), value, span)

        return [
            *result,
            ops.Reduce(src, partial, op.kind, dim, span=span).to_stmt(),
            parallel(partial.shape, finish, span),
        ]

    def scan(self, op: ops.Scan, group: Group) -> list[Stmt]:
        if op.dim not in op.src.axes:
            return self.copy(ops.Copy(op.src, op.dst, span=op.span), group)
        shape, dim, span = op.src.shape, op.src.axes.index(op.dim), op.span
        tile = list(shape) if op.src.space == ir.FRAGMENT and op.src.is_whole else _scan_tile(shape, group.count)
        counts = [self.facts.simplify(ir.ceildiv(extent, size)) for extent, size in zip(shape, tile, strict=True)]
        steps = [0 if ir.static(count) == 1 else ir.variable("chunk", ir.dtype_of(count)) for count in counts]
        if any(not isinstance(step, int) for step in steps) and self.may_overlap(op.src, op.dst):
            message = "The source and the destination of this scan may overlap without being the same"
            raise UnsupportedError(message, ir.location_of(span), "Scan in place, or into another buffer.")
        dtype = dtypes.accumulator(op.dst.dtype)
        neutral = ops.identity(op.combiner, dtype)
        values = self.temporary(op.dst, "running", tile, dtype)
        origin = [
            (count - 1 - step if op.reverse and axis == dim else step) * size
            for axis, (step, count, size) in enumerate(zip(steps, counts, tile, strict=True))
        ]

        def position(at: Sequence[Expr]) -> list[Expr]:
            return [start + offset for start, offset in zip(origin, at, strict=True)]

        def valid(at: Sequence[Expr], region: Region) -> Expr:
            return self.inside(position(at), [count * size for count, size in zip(counts, tile, strict=True)], region)

        def load(*at: Expr) -> Stmt:
            return ir.store(
                values.buffer,
                at,
                ir.choose(valid(at, op.src), ir.cast(op.src.load(position(at)), dtype), neutral),
                span,
            )

        carry = (
            None
            if isinstance(steps[dim], int)
            else self.temporary(op.dst, "carry", tile[:dim] + tile[dim + 1 :], dtype)
        )

        def store(*at: Expr) -> Stmt:
            value = ir.load(values.buffer, at)
            if carry is not None:
                value = ops.combine(op.combiner, ir.load(carry.buffer, at[:dim] + at[dim + 1 :] or [0]), value)
            inside = ir.all_of(
                [valid(at, op.src), ir.as_expr(True) if ir.same(shape, op.dst.shape) else valid(at, op.dst)]
            )
            return ir.when(inside, ir.store(op.dst.buffer, op.dst.indices(position(at)), value, span), span=span)

        body = [
            parallel(tile, load, span),
            op.replace(src=values, dst=values, dim=dim).to_stmt(),
            parallel(tile, store, span),
        ]
        if carry is not None:
            total = self.temporary(op.dst, "total", carry.extents, dtype)

            def advance(*at: Expr) -> Stmt:
                return ir.store(
                    carry.buffer, carry.indices(at), ops.combine(op.combiner, carry.load(at), total.load(at)), span
                )

            body.insert(1, ops.Reduce(values, total, op.combiner, dim, span=span).to_stmt())
            chunks = ir.loop(steps[dim], counts[dim], [*body, parallel(carry.shape, advance, span)], span=span)
            body = [self.fill(ops.Fill(carry, neutral, span=span), group), chunks]
        for axis in reversed(range(len(shape))):
            if axis != dim and not isinstance(steps[axis], int):
                body = [ir.loop(steps[axis], counts[axis], body, span=span)]
        return body

    def gemm(self, op: ops.Gemm, group: Group) -> list[Stmt]:
        span, before, after = op.span, [], []
        has_instruction = self.context.machine.has_matrix_instruction(op, group, self.context.config)
        for name in ("a", "b"):
            region = getattr(op, name)
            in_registers = name == "a" and has_instruction and region.space == ir.FRAGMENT and not op.transpose_a
            is_usable = (
                self.is_plain_fragment(region) and len(region.extents) == 2
                if in_registers
                else region.space == ir.SHARED
            )
            if not is_usable or region.steps or self.kernel.storage(region.buffer) == self.kernel.storage(op.c.buffer):
                held, load = self.moved(
                    region, op.matrix_axes(region), ir.FRAGMENT if in_registers else ir.SHARED, span
                )
                op = op.replace(**{name: held})
                before.append(load)
        m, n, k = op.mnk
        dtype = dtypes.accumulator(op.c.dtype)
        if has_instruction or dtypes.is_integer(dtype):
            dtype = (
                "float32"
                if dtypes.is_float(op.a.dtype)
                else "int32"
                if has_instruction
                else dtypes.promote(dtype, "int32")
            )
        if not (self.is_plain_fragment(op.c) and len(op.c.extents) == 2 and op.c.dtype == dtype):
            c, axes, sums = op.c, op.matrix_axes(op.c), self.temporary(op.c, "sums", (m, n), dtype)
            load = parallel((m, n), lambda *at: ir.store(sums.buffer, at, c.load(at, axes), span), span)
            before.append(ir.when(ir.negate(op.clear), load, span=span))
            after.append(
                parallel(
                    (m, n), lambda *at: ir.store(c.buffer, c.indices(at, axes), ir.load(sums.buffer, at), span), span
                )
            )
            op = op.replace(c=sums, unawaited=False)
        if has_instruction:
            return [*before, op.to_stmt(), *after]
        self.context.decide(
            span, f"gemm: multiply-add, as no tensor-core instruction takes {op.a.dtype} x {op.b.dtype} here"
        )
        step = ir.variable("k")

        def multiply_add(i: Expr, j: Expr) -> Stmt:
            a, b = ir.load(op.a.buffer, op.a_indices(i, step)), ir.load(op.b.buffer, op.b_indices(step, j))
            return ir.store(
                op.c.buffer,
                [i, j],
                ir.Add(ir.load(op.c.buffer, [i, j]), ir.Mul(ir.cast(a, dtype), ir.cast(b, dtype))),
                span,
            )

        clear = ir.when(op.clear, self.fill(ops.Fill(op.c, ir.const(0, dtype), span=span), group), span=span)
        return [*before, clear, ir.loop(step, k, parallel((m, n), multiply_add, span), span=span), *after]


def _scan_tile(shape: Sequence[Expr], threads: int) -> list[int]:
    """How much of a region is scanned at a time."""
    if all(isinstance(extent, int) for extent in shape) and math.prod(shape) <= SCAN_REGISTERS * threads:
        return list(shape)
    tile, room = [], 32 * threads
    for extent in reversed(shape):
        tile.append(max(1, min(extent, room)) if isinstance(extent, int) else min(room, 8 * threads))
        room = max(1, room // tile[-1])
    return tile[::-1]


def _resolve_views(kernel: Kernel) -> None:
    """Index a reshaped on-chip buffer through its owner, so that it needs no layout of its own."""

    def redirect(buffer: Buffer, indices: list[Expr]) -> Any:
        owner = kernel.views.get(buffer)
        if owner is None or ir.space_of(buffer) == ir.GLOBAL:
            return None
        if ir.dtype_of(owner) != ir.dtype_of(buffer):
            if ir.space_of(buffer) == ir.FRAGMENT:
                message = f"The fragment `{owner.name}` cannot be viewed as {ir.dtype_of(buffer)}"
                raise UnsupportedError(
                    message, ir.location_of(kernel.span), "Use T.reinterpret on its elements, or view a shared copy."
                )
            return None
        offset = sum(index * stride for index, stride in zip(indices, ir.strides_of(buffer), strict=True))
        return owner, [facts.simplify(index) for index in ir.unflatten(offset, ir.shape_of(owner))]

    if kernel.views:
        facts = kernel.facts()
        kernel.body = walk.redirect_elements(kernel.body, redirect)
