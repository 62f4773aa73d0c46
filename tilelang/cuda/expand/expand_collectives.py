"""A reduction or a scan of any region becomes one of a whole fragment, between parallel loops."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from tilelang.cuda.expand.expand_copies import expand_copy, expand_fill
from tilelang.cuda.expand.expander import Expander, chunk_loops, chunk_shape, loops_over, within
from tilelang.cuda.expand.own_arrays import reduce_own, scan_own
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.kernel import Group
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region
from tilelang.transform.safe_values import in_bounds


def expand_reduce(expander: Expander, op: ops.Reduce, group: Group) -> list[Stmt]:
    src, dim, span, result = op.src, op.dim, op.span, []
    space = ir.LOCAL if src.space == op.dst.space == ir.LOCAL else ir.FRAGMENT
    if not (src.is_whole if space == ir.LOCAL else expander.is_plain_fragment(src)):
        axes = sorted({*src.axes, dim})
        dim = axes.index(dim)
        src, load = expander.moved(src, axes, space, span)
        result.append(load)
    if op.kind.startswith("arg"):
        return result + _find_extreme(expander, op.replace(src=src, dim=dim), group)
    widens = op.kind.endswith("sum") or op.kind.startswith("abs")
    dtype = dtypes.accumulator(dtypes.promote(src.dtype, op.dst.dtype) if widens else src.dtype)
    partial = expander.temporary(op.dst, "partial", src.extents[:dim] + src.extents[dim + 1 :], dtype, space)

    def finish(*at: Expr) -> Stmt:
        value = partial.load(at)
        if not op.clear:
            common = dtypes.promote(dtype, op.dst.dtype)
            value = ops.accumulate(op.combiner, ir.cast(op.dst.load(at), common), ir.cast(value, common))
        return ir.store(op.dst.buffer, op.dst.indices(at), value, span)

    return [
        *result,
        _of_whole(op.replace(src=src, dst=partial, dim=dim, clear=True)),
        loops_over(op.dst.space)(partial.shape, finish, span),
    ]


def _of_whole(op: ops.Reduce) -> Stmt:
    return reduce_own(op) if op.src.space == ir.LOCAL else op.to_stmt()


def _find_extreme(expander: Expander, op: ops.Reduce, group: Group) -> list[Stmt]:
    """The extreme value, and then the least position that holds it."""
    src, dim, span, dtype = op.src, op.dim, op.span, dtypes.accumulator(op.src.dtype)
    best = expander.temporary(src, "extreme", src.extents[:dim] + src.extents[dim + 1 :], dtype, src.space)
    places = expander.temporary(src, "places", src.extents, "int32", src.space)

    def mark(*at: Expr) -> Stmt:
        value = ir.cast(ir.load(src.buffer, at), dtype)
        is_best = ir.EQ(value, ir.load(best.buffer, at[:dim] + at[dim + 1 :] or [0]))
        is_best = ir.Or(is_best, ir.NE(value, value)) if dtypes.is_float(dtype) else is_best
        return ir.store(places.buffer, at, ir.choose(is_best, at[dim], ir.as_expr(src.extents[dim])), span)

    return [
        _of_whole(ops.Reduce(src, best, op.kind.replace("arg", "nan"), dim, span=span)),
        loops_over(src.space)(src.extents, mark, span),
        *expand_reduce(expander, op.replace(src=places, kind="min"), group),
    ]


def _total_of(scan: ops.Scan, values: Region, total: Region, dim: int) -> ops.Reduce:
    """The reduction that gives a scan's last value."""
    combine = scan.combine
    if combine is not None and scan.reverse:
        combine = scan.combined(ops.combiner_operand(1, values.dtype), ops.combiner_operand(0, values.dtype))
    return ops.Reduce(values, total, scan.combiner, dim, combine=combine, identity=scan.identity, span=scan.span)


def expand_scan(expander: Expander, op: ops.Scan, group: Group) -> list[Stmt]:
    if op.dim not in op.src.axes and op.exclusive:
        return expand_fill(expander, ops.Fill(op.dst, op.identity, span=op.span), group)
    if op.dim not in op.src.axes:
        return expand_copy(expander, ops.Copy(op.src, op.dst, span=op.span), group)
    if op.src.space == op.dst.space == ir.LOCAL:
        return scan_own(expander, op)
    shape, dim, span = op.src.shape, op.src.axes.index(op.dim), op.span
    tile = list(shape) if op.src.space == ir.FRAGMENT and op.src.is_whole else chunk_shape(shape, group.count)
    steps, counts = expander.chunks(shape, tile)
    is_chunked = any(not isinstance(step, int) for step in steps)
    if is_chunked and expander.may_overlap(op.src, op.dst):
        if op.src.dtype == op.dst.dtype:
            move = expand_copy(expander, ops.Copy(op.src, op.dst, span=span), group)
            return move + expand_scan(expander, op.replace(src=op.dst, dim=op.dst.axes[dim]), group)
        expander.context.rely_on_distance(expander.kernel, op.src.buffer, op.dst.buffer, may_coincide=False)
    dtype = op.dtype
    neutral = op.neutral(dtype)
    values = expander.temporary(op.dst, "running", tile, dtype)
    origin = [
        (count - 1 - step if op.reverse and axis == dim else step) * size
        for axis, (step, count, size) in enumerate(zip(steps, counts, tile, strict=True))
    ]

    def position(at: Sequence[Expr]) -> list[Expr]:
        return [start + offset for start, offset in zip(origin, at, strict=True)]

    def valid(at: Sequence[Expr], region: Region) -> Expr:
        return within(position(at), list(map(operator.mul, counts, tile)), region, expander.facts)

    def load(*at: Expr) -> Stmt:
        exists = valid(at, op.src)
        if op.kind != "sum":  # The zero that a load outside a tensor gives is neutral only in a sum.
            exists = ir.all_of([exists, in_bounds(op.src.buffer, op.src.indices(position(at)), expander.facts)])
        return ir.store(values.buffer, at, ir.choose(exists, ir.cast(op.src.load(position(at)), dtype), neutral), span)

    rest = tile[:dim] + tile[dim + 1 :]
    carry = None if isinstance(steps[dim], int) else expander.temporary(op.dst, "carry", rest, dtype)

    def store(*at: Expr) -> Stmt:
        value = ir.load(values.buffer, at)
        if carry is not None:
            value = op.combined(ir.load(carry.buffer, at[:dim] + at[dim + 1 :] or [0]), value)
        inside = ir.all_of([valid(at, op.src), ir.as_expr(True) if ir.same(shape, op.dst.shape) else valid(at, op.dst)])
        return ir.when(inside, ir.store(op.dst.buffer, op.dst.indices(position(at)), value, span), span=span)

    body = [
        parallel(tile, load, span),
        op.replace(src=values, dst=values, dim=dim).to_stmt(),
        loops_over(op.dst.space)(tile, store, span),
    ]
    if carry is not None:
        total = expander.temporary(op.dst, "total", carry.extents, dtype)

        def advance(*at: Expr) -> Stmt:
            return ir.store(carry.buffer, carry.indices(at), op.combined(carry.load(at), total.load(at)), span)

        body.insert(1, _total_of(op, values, total, dim).to_stmt())
        chunks = ir.loop(steps[dim], counts[dim], [*body, parallel(carry.shape, advance, span)], span=span)
        body = [expand_fill(expander, ops.Fill(carry, neutral, span=span), group), chunks]
    return chunk_loops([*steps[:dim], 0, *steps[dim + 1 :]], counts, body, span)
