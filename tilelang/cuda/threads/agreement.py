"""Run-time checks that the threads of a group agree on a value that steers a tile operation.

They compare their copies, stop the kernel if these differ, and go on with one that the analysis knows to be uniform.
"""

from __future__ import annotations

from tilelang.cuda.memory.barriers import can_synchronise, is_in_one_warp
from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.layout.spread import WARP


def agreed(stmt: Stmt, kernel: Kernel, group: Group) -> Stmt:
    """A branch or a loop, after a check that all threads of the group take the same path through it."""
    span, (test,) = stmt.span, walk.own_expressions(stmt)
    value = ir.maximum(test, ir.const(0, ir.dtype_of(test))) if type(stmt) is ir.For else test
    check, common = agreement_check(value, kernel, group, span)
    if type(stmt) is not ir.While:
        return ir.seq(check, walk.rebuild(stmt, exprs=[common]))
    leave = ir.when(ir.negate(common), ir.Break(span), span=span)
    return ir.While(ir.as_expr(True), ir.seq(check, leave, stmt.body), span)


def with_agreed(operation: Stmt, values: list[Expr], kernel: Kernel, group: Group) -> Stmt:
    """A tile operation, after a check that all threads of the group give it the same `values`."""
    checks = {ir.Syntax(value): agreement_check(value, kernel, group, operation.span) for value in ir.distinct(values)}
    common = {key: result for key, (_, result) in checks.items()}
    call = walk.rewrite_expression(operation.value, lambda part: common.get(ir.Syntax(part)))
    return ir.seq([check for check, _ in checks.values()], ir.Evaluate(call, operation.span))


def with_agreed_extent(nest: Nest, dim: int, kernel: Kernel, group: Group) -> Stmt:
    """Parallel loops, after a check that all threads of the group give one of them the same extent."""
    check, count = agreement_check(ir.maximum(nest.extents[dim], 0), kernel, group, nest.span)
    return ir.seq(check, nest.with_ranges(nest.ranges | {nest.vars[dim]: count}, nest.body).to_stmt())


def agreement_check(value: Expr, kernel: Kernel, group: Group, span: Span) -> tuple[Stmt, Expr]:
    """The check, and an expression that then has the value and is known to be the same in all threads."""
    if not (group == kernel.all_threads or can_synchronise(group)):
        message = f"Threads {group.start} to {group.start + group.count - 1} cannot check that they agree on this"
        raise UnsupportedError(message, ir.location_of(span), "Select whole warps, or the whole block.")
    dtype = "int32" if ir.dtype_of(value) == "bool" else ir.dtype_of(value)
    own, common = ir.variable("own", dtype), ir.variable("common", dtype)
    offer, first = _broadcast(own, kernel, group, span)
    location = ir.location_of(span)
    message = "The threads disagree on a condition, a trip count or an operand of a tile operation"
    message += f" ({location.file}:{location.line})" if location else ""
    check = ir.invoke("check", is_same_number(common, own), message, span=span)
    stmts = ir.Bind(own, ir.cast(value, dtype), span), offer, ir.Bind(common, first, span), check
    return ir.seq(stmts), ir.cast(common, ir.dtype_of(value))


def _broadcast(value: Expr, kernel: Kernel, group: Group, span: Span) -> tuple[list[Stmt], Expr]:
    """Statements, and an expression that after them has the value of the group's first thread."""
    dtype, lane = ir.dtype_of(value), group.start % WARP
    if is_in_one_warp(group):
        return [], ir.call("shuffle", [value, lane, WARP, ir.const((2**group.count - 1) << lane, "uint32")], dtype)
    scratch, barrier = kernel.allocate("agreement", (1,), dtype, ir.SHARED), ir.invoke("sync_threads", span=span)
    offer = ir.when(ir.equals(kernel.thread_var, group.start), ir.store(scratch, [0], value, span), span=span)
    return [barrier, offer, barrier], ir.load(scratch, [0])


def is_same_number(a: Expr, b: Expr) -> Expr:
    """Equality under which a NaN equals a NaN."""
    return ir.Or(ir.EQ(a, b), ir.And(ir.NE(a, a), ir.NE(b, b))) if dtypes.is_float(ir.dtype_of(a)) else ir.EQ(a, b)
