"""Run-time checks that the threads of a group agree on a value that steers a tile operation.

They compare their copies, stop the kernel if these differ, and go on with one that the analysis knows to be uniform.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilelang.cuda.analysis.thread_dataflow import AGREE
from tilelang.cuda.memory.barriers import can_synchronise, is_in_one_warp
from tilelang.cuda.memory.lock_step import group_barrier
from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout.spread import WARP


def agreed(stmt: Stmt, values: Sequence[Expr], kernel: Kernel, group: Group) -> Stmt:
    """A branch, a loop or a tile operation, after a check that all threads of the group give it the same `values`."""
    span, checks, common = stmt.span, [], {}
    for value in ir.distinct(values):
        own = ir.maximum(value, 0) if type(stmt) is ir.For else value  # Empty loops are all alike.
        check, common[ir.Syntax(value)] = agreement_check(own, kernel, group, span)
        checks.append(check)

    def shared(expr: Expr) -> Expr:
        return walk.rewrite_expression(expr, lambda part: common.get(ir.Syntax(part)))

    if type(stmt) is ir.While:
        leave = ir.when(ir.negate(shared(stmt.condition)), ir.Break(span), span=span)
        return ir.While(ir.as_expr(True), ir.seq(checks, leave, stmt.body), span)
    if (nest := Nest.match(stmt)) is not None:
        return ir.seq(checks, replace(nest, extents=tuple(map(shared, nest.extents))).to_stmt())
    return ir.seq(checks, walk.map_own_expressions(stmt, shared))


def agreement_check(value: Expr, kernel: Kernel, group: Group, span: Span) -> tuple[Stmt, Expr]:
    """The check, and an expression that then has the value and is known to be the same in all threads."""
    if not (group == kernel.all_threads or can_synchronise(group)):
        message = f"Threads {group.start} to {group.start + group.count - 1} cannot check that they agree on this"
        raise UnsupportedError(message, ir.location_of(span), "Select whole warps, or the whole block.")
    dtype = "int32" if ir.dtype_of(value) == "bool" else ir.dtype_of(value)
    own, common = ir.variable("own", dtype), ir.variable("common", dtype)
    result = Region.whole(kernel.allocate("agreed", (1,), dtype, ir.LOCAL))
    scratch = None if is_in_one_warp(group) else Region.whole(kernel.allocate("agreement", (1,), dtype, ir.SHARED))
    check = Agree(result, own, scratch, span=span).to_stmt()
    stmts = ir.Bind(own, ir.cast(value, dtype), span), check, ir.Bind(common, result.load(()), span)
    return ir.seq(stmts), ir.cast(common, ir.dtype_of(value))


def is_same_number(a: Expr, b: Expr) -> Expr:
    """Equality under which a NaN equals a NaN."""
    return ir.Or(ir.EQ(a, b), ir.And(ir.NE(a, a), ir.NE(b, b))) if dtypes.is_float(ir.dtype_of(a)) else ir.EQ(a, b)


@dataclass(frozen=True, eq=False)
class Agree(ops.TileOp):
    """Set `result` to the first thread's `value`, and stop the kernel if another thread's differs.

    Its barriers appear only when it is lowered. Before that they would mark its group as synchronised by hand.
    """

    names = (AGREE,)
    scalars = ("value",)
    result: Region
    value: Expr
    scratch: Region | None = None

    def accesses(self) -> list[Access]:
        return [self.result.write(), *ops.scratch_accesses(self.scratch)]

    def lower(self, at: Any) -> list[Stmt]:
        span, group, dtype = self.span, at.group, self.result.dtype
        if self.scratch is None:
            lane, before = group.start % WARP, []
            mask = ir.const((2**group.count - 1) << lane, "uint32")
            first = ir.call("shuffle", [self.value, lane, WARP, mask], dtype)
        else:
            offer = ir.when(ir.equals(at.thread, 0), ir.store(self.scratch.buffer, [0], self.value, span), span=span)
            before, first = [group_barrier(span), offer, group_barrier(span)], self.scratch.load(())
        location = ir.location_of(span)
        message = "The threads disagree on a condition, a trip count or an operand of a tile operation"
        message += f" ({location.file}:{location.line})" if location else ""
        check = ir.invoke("check", is_same_number(self.result.load(()), self.value), message, span=span)
        return [*before, ir.store(self.result.buffer, [0], first, span), check]
