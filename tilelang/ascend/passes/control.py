"""The shape of control flow around work on the pipes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilelang.ascend.context import Context
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Expr, Span, Stmt


def is_tile_work(stmt: Stmt) -> bool:
    return is_parallel(stmt) or ops.tile_op(stmt) is not None


def is_control(stmt: Stmt) -> bool:
    """Whether `stmt` is a sequential loop or a branch around tile operations or parallel loops."""
    if is_parallel(stmt) or type(stmt) not in (ir.For, ir.While, ir.IfThenElse):
        return False
    return any(map(is_tile_work, walk.substatements(stmt)))


def is_loop(stmt: Stmt) -> bool:
    return type(stmt) in (ir.For, ir.While)


def is_pipelined(stmt: Stmt) -> bool:
    return type(stmt) is ir.For and is_control(stmt) and bool(ir.attrs_of(stmt).get("num_stages"))


def body_of(control: Stmt) -> list[Stmt]:
    return ir.statements(walk.children(control))


def with_body(control: Stmt, body: Any) -> Stmt:
    return walk.rebuild(control, bodies=[ir.seq(body)]) if ir.statements(body) else ir.seq()


def leaves(stmt: Stmt) -> list[Stmt]:
    """The statements in `stmt` that are not control, in program order."""
    return [
        leaf for item in ir.statements(stmt) for leaf in (leaves(ir.seq(body_of(item))) if is_control(item) else [item])
    ]


def serial(extents: Sequence[Expr], body: Callable[..., Any], span: Span) -> Stmt:
    """Nested sequential loops around `body(*indices)`."""
    indices = [ir.variable("i", ir.dtype_of(extent)) for extent in extents]
    stmt = ir.seq(body(*indices))
    for index, extent in reversed(list(zip(indices, extents, strict=True))):
        stmt = ir.loop(index, extent, stmt, span=span)
    return stmt


def straighten_control(kernel: Kernel, context: Context) -> None:
    """Give control one body and a header that reads no memory, so that flags can stand around any part of it.

    A `while` has that form from `lower_jumps` on.
    """

    def straighten(stmt: Stmt) -> Any:
        if not is_control(stmt):
            return stmt
        stmt = walk.map_children(stmt, lambda child: walk.rewrite_statements(child, straighten))
        if type(stmt) not in (ir.For, ir.IfThenElse):
            return stmt
        (header,), before = walk.own_expressions(stmt), []
        if not walk.is_pure(header):
            value, header = header, ir.variable("extent" if type(stmt) is ir.For else "taken", ir.dtype_of(header))
            before.append(ir.Bind(header, value, stmt.span))
        if type(stmt) is ir.For:
            return [*before, walk.rebuild(stmt, exprs=[header])]
        sides = (header, stmt.then_case), (ir.negate(header), stmt.else_case)
        return [*before, *(ir.when(condition, body, span=stmt.span) for condition, body in sides)]

    kernel.body = walk.rewrite_statements(kernel.body, straighten)


def drop_unused_values(kernel: Kernel, context: Context) -> None:
    kernel.body = without_unused_values(kernel.body)


def without_unused_values(body: Stmt) -> Stmt:
    """`body` without the bindings that nothing reads, and without the loops that this leaves empty."""
    used = walk.variables(body)

    def is_dead(stmt: Stmt) -> bool:
        return not ir.statements(stmt.body) if type(stmt) is ir.For else type(stmt) is ir.Bind and stmt.var not in used

    if not any(map(is_dead, walk.substatements(body))):
        return body
    return without_unused_values(walk.rewrite_statements(body, lambda stmt: [] if is_dead(stmt) else None))
