"""A reduction or a scan of any region becomes one of a whole fragment, between parallel loops."""

from __future__ import annotations

from typing import Any

from tilelang.cuda.expand.expand_copies import expand_copy
from tilelang.cuda.expand.expander import Chunks, Expander, chunk_shape, loops_over
from tilelang.cuda.expand.own_arrays import reduce_own, scan_own
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.safe_values import in_bounds


def expand_reduce(expander: Expander, op: ops.Reduce) -> list[Stmt]:
    space = ir.LOCAL if op.src.space == op.dst.space == ir.LOCAL else ir.FRAGMENT
    if not (op.src.is_whole if space == ir.LOCAL else expander.is_plain_fragment(op.src)):
        axes = sorted({*op.src.axes, op.dim})
        src, load = expander.moved(op.src, axes, space)
        return [load, *expand_reduce(expander, op.replace(src=src, dim=axes.index(op.dim)))]
    if op.kind.startswith("arg"):
        return _find_extreme(expander, op)
    kept = op.src.extents[: op.dim] + op.src.extents[op.dim + 1 :]
    partial = expander.temporary(op.dst, "partial", kept, op.dtype, space)

    def result(*at: Expr) -> Expr:
        if op.clear:
            return partial.load(at)
        common = dtypes.promote(op.dtype, op.dst.dtype)
        return ops.accumulate(op.combiner, ir.cast(op.dst.load(at), common), ir.cast(partial.load(at), common))

    return [_of_whole(op.replace(dst=partial, clear=True)), expander.assign(op.dst, result)]


def _of_whole(op: ops.Reduce) -> Stmt:
    return reduce_own(op) if op.src.space == ir.LOCAL else op.to_stmt()


def _find_extreme(expander: Expander, op: ops.Reduce) -> list[Stmt]:
    """The extreme value, and then the least position that holds it."""
    src, dim, dtype = op.src, op.dim, op.dtype
    best = expander.temporary(src, "extreme", src.extents[:dim] + src.extents[dim + 1 :], dtype, src.space)
    places = expander.temporary(src, "places", src.extents, "int32", src.space)

    def mark(*at: Expr) -> Expr:
        value = ir.cast(ir.load(src.buffer, at), dtype)
        is_best = ir.EQ(value, ir.load(best.buffer, at[:dim] + at[dim + 1 :] or [0]))
        is_best = ir.Or(is_best, ir.NE(value, value)) if dtypes.is_float(dtype) else is_best
        return ir.choose(is_best, at[dim], ir.as_expr(src.extents[dim]))

    extreme = _of_whole(ops.Reduce(src, best, op.kind.replace("arg", "nan"), dim, span=op.span))
    return [extreme, expander.define(places, mark), *expand_reduce(expander, op.replace(src=places, kind="min"))]


def expand_scan(expander: Expander, op: ops.Scan) -> Any:
    span, move = op.span, ops.Copy(op.src, op.dst, span=op.span)
    if op.dim not in op.src.axes:
        return expander.assign(op.dst, lambda *_: op.identity) if op.exclusive else expand_copy(expander, move)
    if op.src.space == op.dst.space == ir.LOCAL:
        return scan_own(expander, op)
    shape, dim, dtype, neutral = op.src.shape, op.src.axes.index(op.dim), op.dtype, op.neutral(op.dtype)
    tile = list(shape) if op.src.space == ir.FRAGMENT and op.src.is_whole else chunk_shape(shape, expander.group.count)
    chunks = Chunks(shape, tile, expander.facts, lambda axis: op.reverse and axis == dim)
    if chunks.steps and expander.may_overlap(op.src, op.dst):
        if op.src.dtype == op.dst.dtype:
            return [expand_copy(expander, move), expand_scan(expander, op.replace(src=op.dst, dim=op.dst.axes[dim]))]
        expander.context.assume_no_overlap(expander.kernel, op.src.buffer, op.dst.buffer, may_coincide=False)
    values = expander.temporary(op.dst, "running", tile, dtype)
    carry = expander.temporary(op.dst, "carry", tile[:dim] + tile[dim + 1 :], dtype) if dim in chunks.steps else None

    def loaded(*at: Expr) -> Expr:
        exists, place = chunks.within(at, op.src), chunks.place(at)
        if op.kind != "sum":  # The zero that a load outside a tensor gives is neutral only in a sum.
            exists = ir.all_of([exists, in_bounds(op.src.buffer, op.src.indices(place), expander.facts)])
        return ir.choose(exists, ir.cast(op.src.load(place), dtype), neutral)

    def store(*at: Expr) -> Stmt:
        value = ir.load(values.buffer, at)
        if carry is not None:
            value = op.combined(ir.load(carry.buffer, at[:dim] + at[dim + 1 :] or [0]), value)
        inside = ir.all_of([chunks.within(at, op.src), ir.same(shape, op.dst.shape) or chunks.within(at, op.dst)])
        return ir.when(inside, op.dst.store(chunks.place(at), value, span), span=span)

    scan, load = op.replace(src=values, dst=values, dim=dim), expander.define(values, loaded)
    rest = [scan.to_stmt(), loops_over(op.dst.space)(tile, store, span)]
    if carry is None:
        return chunks.loops(chunks.steps, [load, rest], span)
    total = expander.temporary(op.dst, "total", carry.extents, dtype)
    advance = expander.assign(carry, lambda *at: op.combined(carry.load(at), total.load(at)))
    along = chunks.loops([dim], [load, scan.total(total).to_stmt(), rest, advance], span)
    return chunks.loops(chunks.steps.keys() - {dim}, [expander.assign(carry, lambda *_: neutral), along], span)
