"""Reduce the tile operations to a small set.

Afterwards copies and fills are parallel loops. A reduction or a scan works on whole fragments. A
gemm has a matrix instruction, sums into a whole fragment, and takes B from shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context
from tilelang.transform.forward_tiles import SCAN_REGISTERS
from tilelang.transform.safe_values import apply_safe_values, in_bounds
from tilelang.transform.views import resolve_views

_MAX_HELD = 1024  # Elements per thread.


def expand_ops(kernel: Kernel, context: Context) -> None:
    expander = _Expander(kernel, context)

    def visit(stmt: Stmt, group: Group) -> Any:
        op = ops.tile_op(stmt)
        method = getattr(expander, type(op).__name__.lower(), None)
        expander.span = stmt.span
        return None if method is None else method(op, group)

    kernel.rewrite_in_groups(visit)
    apply_safe_values(kernel)
    resolve_views(kernel)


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
        self.span = kernel.span
        """Of the operation being expanded."""

    def temporary(
        self, like: Region, suffix: str, shape: Sequence[int], dtype: str, space: str = ir.FRAGMENT
    ) -> Region:
        buffer = self.kernel.allocate(f"{like.buffer.name}_{suffix}", shape or [1], dtype, space)
        self.kernel.notes.setdefault("declared_at", {})[buffer] = self.span
        return Region.whole(buffer)

    def is_plain_fragment(self, region: Region) -> bool:
        return region.space == ir.FRAGMENT and region.is_whole and region.buffer not in self.kernel.views

    def may_overlap(self, a: Region, b: Region) -> bool:
        """Whether the regions may share elements other than at equal positions."""
        return self.kernel.storage(a.buffer) in {self.kernel.storage(b.buffer)} and self.facts.may_cross(a, b)

    def inside(self, offsets: Sequence[Expr], tile: Sequence[Expr], region: Region) -> Expr:
        """Whether the offsets into a tile lie within a region that may be shorter."""
        limits = zip(offsets, tile, region.shape, strict=True)
        return ir.all_of(offset < limit for offset, extent, limit in limits if not self.facts.proves(extent <= limit))

    def copy(self, op: ops.Copy, group: Group) -> list[Stmt]:
        shape, span = op.shape, op.span
        if shape and self.may_overlap(op.src, op.dst):
            staged = self.overlapping_copy(op, group)
            if staged is not None:
                return staged
        outside = self.safe_value(op.src.buffer, op.dst.buffer)

        def move(*at: Expr) -> Stmt:
            exists = self.inside(at, shape, op.src)
            if outside is not None:
                exists = ir.all_of([exists, in_bounds(op.src.buffer, op.src.indices(at), self.facts)])
                value = ir.choose(exists, ir.cast(op.src.load(at), op.dst.dtype), ir.cast(outside, op.dst.dtype))
            else:
                value = ir.choose(exists, op.src.load(at), ir.const(0, op.src.dtype))
            return ir.when(self.inside(at, shape, op.dst), _put(op, at, value), span=span)

        if op.per_thread:
            return [serial_loops(shape, move, span)]
        hints = {
            name: getattr(op, name) or None
            for name in ("disable_tma", "eviction_policy", "coalesced_width", "unawaited")
        }
        return [parallel(shape, move, span, preferred_layout=op.loop_layout, **hints)]

    def safe_value(self, src: Buffer, dst: Buffer) -> Expr | None:
        """What a copy reads outside its source, if the program has set that for either side."""
        known = self.kernel.notes.get("safe_values", {})
        return known.get(src, known.get(dst))

    def overlapping_copy(self, op: ops.Copy, group: Group) -> list[Stmt] | None:
        """Read each part into registers before it can be overwritten. None if no order is known to be safe."""
        shape, span, threads = op.shape, op.span, 1 if op.per_thread else group.count
        tile = self.bounding_tile(op.src if op.tile == "src" else op.dst)
        is_shift = op.src.buffer.same_as(op.dst.buffer) and (op.src.axes, op.src.steps) == (op.dst.axes, op.dst.steps)
        if is_shift and math.prod(tile) > SCAN_REGISTERS * threads:
            tile = _scan_tile(shape, threads)
            counts = [self.facts.simplify(ir.ceildiv(extent, size)) for extent, size in zip(shape, tile, strict=True)]
        elif math.prod(tile) <= _MAX_HELD * threads:
            counts = [1] * len(shape)
        elif self.kernel.storage(op.src.buffer) is ir.GLOBAL and not op.src.buffer.same_as(op.dst.buffer):
            return None  # Two arguments, which the program takes to be apart or the same.
        else:
            message = "The two sides of this copy may overlap, and it is too large to be held in registers"
            raise UnsupportedError(message, ir.location_of(span), "Copy through another buffer.")
        held = self.temporary(op.src, "moved", tile, op.src.dtype, ir.LOCAL if op.per_thread else ir.FRAGMENT)

        def part(*steps: Expr) -> list[Stmt]:
            origin = []
            for dim, step, count, size in zip(op.src.axes, steps, counts, tile, strict=True):
                if ir.static(count) != 1:
                    # As in memmove, start at the end toward which the elements move.
                    ahead = (op.dst.starts[dim] - op.src.starts[dim]) * (op.src.steps[dim] if op.src.steps else 1)
                    step = ir.choose(self.facts.simplify(ir.as_expr(ahead > 0)), count - 1 - step, step)
                origin.append(0 if ir.static(count) == 1 else step * size)

            def moved(at: Sequence[Expr], reads: bool) -> Stmt:
                place = [start + offset for start, offset in zip(origin, at, strict=True)]
                if reads:
                    exists = ir.all_of(index < limit for index, limit in zip(place, op.src.shape, strict=True))
                    value = ir.choose(exists, op.src.load(place), ir.const(0, op.src.dtype))
                    return ir.store(held.buffer, at, value, span)
                limits = [*zip(place, shape, strict=True), *zip(place, op.dst.shape, strict=True)]
                stmt = _put(op, place, ir.load(held.buffer, at))
                return ir.when(ir.all_of(index < limit for index, limit in limits), stmt, span=span)

            loops = serial_loops if op.per_thread else parallel
            return [loops(tile, lambda *at, reads=reads: moved(at, reads), span) for reads in (True, False)]

        if all(ir.static(count) == 1 for count in counts):
            return part(*[0] * len(counts))
        steps = [ir.variable("chunk", ir.dtype_of(count)) for count in counts]
        body = part(*steps)
        for step, count in reversed(list(zip(steps, counts, strict=True))):
            body = [ir.loop(step, count, body, span=span)]
        return body

    def bounding_tile(self, region: Region) -> list[int]:
        """The greatest extents that the region can have."""
        sizes = ir.shape_of(region.buffer)
        bounds = [self.facts.bounds(extent)[1] for extent in region.shape]
        if region.space != ir.GLOBAL:
            bounds = [min(bound, sizes[dim]) for bound, dim in zip(bounds, region.axes, strict=True)]
        return [max(bound, 1) for bound in bounds]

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
        if op.kind.startswith("arg"):
            return result + self.find_extreme(op.replace(src=src, dim=dim), group)
        widens = op.kind.endswith("sum") or op.kind.startswith("abs")
        dtype = dtypes.accumulator(dtypes.promote(src.dtype, op.dst.dtype) if widens else src.dtype)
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

    def find_extreme(self, op: ops.Reduce, group: Group) -> list[Stmt]:
        """The extreme value, and then the least position that holds it."""
        src, dim, span, dtype = op.src, op.dim, op.span, dtypes.accumulator(op.src.dtype)
        best = self.temporary(src, "extreme", src.extents[:dim] + src.extents[dim + 1 :], dtype)
        places = self.temporary(src, "places", src.extents, "int32")

        def mark(*at: Expr) -> Stmt:
            value = ir.cast(ir.load(src.buffer, at), dtype)
            is_best = ir.EQ(value, ir.load(best.buffer, at[:dim] + at[dim + 1 :] or [0]))
            is_best = ir.Or(is_best, ir.NE(value, value)) if dtypes.is_float(dtype) else is_best
            return ir.store(places.buffer, at, ir.choose(is_best, at[dim], ir.as_expr(src.extents[dim])), span)

        return [
            ops.Reduce(src, best, op.kind.replace("arg", "nan"), dim, span=span).to_stmt(),
            parallel(src.extents, mark, span),
            *self.reduce(op.replace(src=places, kind="min"), group),
        ]

    def scan(self, op: ops.Scan, group: Group) -> list[Stmt]:
        if op.dim not in op.src.axes:
            return self.copy(ops.Copy(op.src, op.dst, span=op.span), group)
        shape, dim, span = op.src.shape, op.src.axes.index(op.dim), op.span
        tile = list(shape) if op.src.space == ir.FRAGMENT and op.src.is_whole else _scan_tile(shape, group.count)
        counts = [self.facts.simplify(ir.ceildiv(extent, size)) for extent, size in zip(shape, tile, strict=True)]
        steps = [0 if ir.static(count) == 1 else ir.variable("chunk", ir.dtype_of(count)) for count in counts]
        is_chunked = any(not isinstance(step, int) for step in steps)
        if is_chunked and op.src.dtype == op.dst.dtype and self.may_overlap(op.src, op.dst):
            in_place = op.replace(src=op.dst, dim=op.dst.axes[dim])
            return self.copy(ops.Copy(op.src, op.dst, span=span), group) + self.scan(in_place, group)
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
            exists = valid(at, op.src)
            if op.kind != "sum":  # The zero that a load outside a tensor gives is neutral only in a sum.
                exists = ir.all_of([exists, in_bounds(op.src.buffer, op.src.indices(position(at)), self.facts)])
            return ir.store(
                values.buffer, at, ir.choose(exists, ir.cast(op.src.load(position(at)), dtype), neutral), span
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


def _put(op: ops.Copy, at: Sequence[Expr], value: Expr) -> Stmt:
    if op.atomic:
        return ir.Evaluate(ops.atomic(op.atomic, op.dst.load(at), value, op.memory_order), op.span)
    return ir.store(op.dst.buffer, op.dst.indices(at), value, op.span)


def _scan_tile(shape: Sequence[Expr], threads: int) -> list[int]:
    """How much of a region is scanned at a time."""
    if all(isinstance(extent, int) for extent in shape) and math.prod(shape) <= SCAN_REGISTERS * threads:
        return list(shape)
    tile, room = [], 32 * threads
    for extent in reversed(shape):
        tile.append(max(1, min(extent, room)) if isinstance(extent, int) else min(room, 8 * threads))
        room = max(1, room // tile[-1])
    return tile[::-1]
