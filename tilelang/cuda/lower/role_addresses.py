"""Keep ptxas from holding many addresses in shared memory, which a role that has given up its registers would spill."""

from __future__ import annotations

from typing import Any

from tilelang.cuda.lower.vectorize import MOVE
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import is_index, summands
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.context import Context

_MANY_PHASES = 6


def spare_address_registers(kernel: Kernel, context: Context) -> None:
    """Needs flat offsets."""
    if kernel.entry_registers:
        unrolled = {loop.loop_var for loop in walk.find(kernel.body, ir.For) if loop.kind == ir.ForKind.UNROLLED}
        body = walk.rewrite_statements(kernel.body, lambda stmt: _stepped(stmt, unrolled, kernel))
        kernel.body = walk.rewrite_blocks(body, lambda block: _in_phases(block, kernel.thread_var))


def _stepped(move: Stmt, unrolled: set[Expr], kernel: Kernel) -> Stmt | None:
    """Add what unrolled loops give to a `cp.async`'s fixed target last, so that it is the instruction's constant."""
    if ir.call_name(move) != MOVE or not ir.call_attrs(move.value).get("is_async"):
        return None
    to, *others = move.value.args
    tile, offset = to.args[0].source, to.args[0].indices[0]
    parts: dict[bool, Expr] = {}
    for factor, term in summands(offset):
        is_step = ir.static(term) is None and walk.variables(term) <= unrolled
        parts[is_step] = parts.get(is_step, 0) + term * factor
    if len(parts) < 2 or not is_index(offset) or kernel.storage(tile) in kernel.stages:
        return move
    place = ir.load(tile, [ir.Add(ir.as_expr(parts[False]), parts[True])])
    to = ir.call("address", [place], "handle", **ir.call_attrs(to), in_two_steps=True)
    return walk.rebuild(move, [walk.with_operands(move.value, [to, *others])])


def _in_phases(block: list[Stmt], thread: Expr) -> list[Stmt]:
    """A role that waits often computes its places anew after each wait."""
    waits = [stmt for stmt in block if ir.call_name(stmt) == "mbarrier_poll"]
    if len(waits) < _MANY_PHASES:
        return block
    stmts, fresh = [], thread

    def anew(buffer: Buffer, indices: list[Expr]) -> Any:
        return (buffer, [walk.substitute(indices[0], {thread: fresh})]) if ir.space_of(buffer) == ir.SHARED else None

    for stmt in block:
        stmts.append(walk.redirect_elements(stmt, anew))
        if stmt in waits:
            fresh = ir.variable("tid")
            stmts.append(ir.Bind(fresh, ir.call("afresh", [thread], "int32"), stmt.span))
    return stmts
