"""Reductions and scans from one local array to another, which each thread does by itself."""

from __future__ import annotations

from tilelang.cuda.expand.expander import Expander, serial_loops, within
from tilelang.ir import nodes as ir
from tilelang.ir import ops
from tilelang.ir.nodes import Expr, Stmt


def reduce_own(op: ops.Reduce) -> Stmt:
    """Both operands are whole arrays, and the result has the type to compute in."""
    src, dst, dim, span = op.src.buffer, op.dst.buffer, op.dim, op.span
    kind, dtype = op.combiner, op.dst.dtype

    def row(*at: Expr) -> list[Stmt]:
        place = at or (0,)

        def step(index: Expr) -> Stmt:
            value = op.term(ir.load(src, [*at[:dim], index, *at[dim:]]))
            return ir.store(dst, place, ops.accumulate(kind, ir.load(dst, place), value), span)

        start = ir.store(dst, place, ops.identity(kind, dtype), span)
        return [start, serial_loops([op.src.extents[dim]], step, span, independent=False)]

    return serial_loops(op.src.extents[:dim] + op.src.extents[dim + 1 :], row, span, independent=False)


def scan_own(expander: Expander, op: ops.Scan) -> list[Stmt]:
    shape, dim, span, dtype = op.src.shape, op.src.axes.index(op.dim), op.span, op.dtype
    # The results wait in a second array, as the operands may overlap.
    sizes = [ir.static(op.src.extents[axis]) or ir.shape_of(op.src.buffer)[axis] for axis in op.src.axes]
    results = expander.temporary(op.dst, "results", sizes, dtype, ir.LOCAL).buffer
    running = expander.temporary(op.dst, "running", [1], dtype, ir.LOCAL).buffer

    def row(*at: Expr) -> list[Stmt]:
        def step(count: Expr) -> list[Stmt]:
            place = [*at[:dim], shape[dim] - 1 - count if op.reverse else count, *at[dim:]]
            value = op.combined(ir.load(running, [0]), ir.cast(op.src.load(place), dtype))
            advance, keep = ir.store(running, [0], value, span), ir.store(results, place, ir.load(running, [0]), span)
            return [keep, advance] if op.exclusive else [advance, keep]

        start = ir.store(running, [0], op.neutral(dtype), span)
        return [start, serial_loops([shape[dim]], step, span, independent=False)]

    def store(*at: Expr) -> Stmt:
        stmt = ir.store(op.dst.buffer, op.dst.indices(at), ir.load(results, at), span)
        return ir.when(within(at, shape, op.dst, expander.facts), stmt, span=span)

    rows = serial_loops(shape[:dim] + shape[dim + 1 :], row, span, independent=False)
    return [rows, serial_loops(shape, store, span)]
