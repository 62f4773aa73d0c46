"""Drop the loops and tile operations that have no elements, so that no later pass meets an extent of 0.

A serial loop of one iteration becomes its body.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilelang.errors import ShapeError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import own_effects
from tilelang.ir.explicit import BulkCopy, ClusterCopy
from tilelang.ir.facts import Facts, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Stmt


def is_empty(extents: Iterable[Expr]) -> bool:
    return any(size is not None and size <= 0 for size in map(ir.static, extents))


def drop_empty_work(kernel: Kernel, context: Any) -> None:
    kernel.body = walk.rewrite_statements(kernel.body, _remainder)
    empty = {buffer for buffer in (*kernel.buffers, *kernel.views) if is_empty(ir.shape_of(buffer))}
    empty = {buffer for buffer in empty if ir.space_of(buffer) != ir.GLOBAL}
    for stmt in walk.substatements(kernel.body) if empty else ():
        for buffer in own_effects(stmt).touched & empty:
            message = f"`{buffer.name}` has the shape {ir.shape_of(buffer)}, and so no element to access"
            raise ShapeError(message, ir.location_of(stmt))
    kernel.buffers = [buffer for buffer in kernel.buffers if buffer not in empty]
    kernel.layouts = {buffer: layout for buffer, layout in kernel.layouts.items() if buffer not in empty}


def _remainder(stmt: Stmt) -> Any:
    """What is left of a statement without elements, or None if it has some."""
    if type(stmt) is ir.For:
        if is_empty([stmt.extent]):
            return []
        if _runs_once(stmt):
            return walk.rewrite_statements(at_zero(stmt.loop_var, stmt.body), _remainder)
        loop = walk.map_children(stmt, lambda body: walk.rewrite_statements(body, _remainder))
        return loop if loop is stmt or ir.statements(loop.body) else []
    op, span = ops.tile_op(stmt), stmt.span
    if isinstance(op, ops.Fill | ops.Scan | ops.Reduce | ops.Copy) and is_empty(op.dst.extents):
        return []
    if isinstance(op, ops.Copy) and is_empty(op.shape):
        return []
    if isinstance(op, ops.Reduce) and is_empty(op.src.extents):
        neutral = ir.const(0, op.dst.dtype) if op.kind.startswith("abs") else ops.identity(op.kind, op.dst.dtype)
        return ops.Fill(op.dst, neutral, span=span).to_stmt() if op.clear else []
    if isinstance(op, ops.Gemm) and is_empty(op.mnk):
        clear = [] if is_empty(op.c.extents) else ops.Fill(op.c, ir.const(0, op.c.dtype), span=span).to_stmt()
        return [ir.when(op.clear, clear, span=span), ir.invoke("commit_gemms", span=span) if op.is_async else None]
    # What the program waits for must still happen.
    if isinstance(op, BulkCopy) and is_empty(op.tile.extents):
        return [] if op.is_load else ir.invoke("commit_stores", span=span)
    if isinstance(op, ClusterCopy) and is_empty(op.src.extents) and op.barrier is None:
        return []
    return None


def _runs_once(loop: Stmt) -> bool:
    is_plain = loop.kind in (ir.ForKind.SERIAL, ir.ForKind.UNROLLED) and not ir.attrs_of(loop).get("num_stages")
    if not is_plain or ir.static(loop.extent) != 1 or walk.leaves_early(loop.body, counts_exits=False):
        return False
    return not is_in_extent(loop.loop_var, loop.body)


def is_in_extent(var: Expr, body: Stmt) -> bool:
    """An extent that became 1 would change which dims of two regions pair up."""
    regions = (expr for expr in walk.expressions(body) if type(expr) is ir.TensorRegion)
    return var in walk.variables(*(axis.extent for region in regions for axis in region.region))


def at_zero(counter: Expr, body: Stmt) -> Stmt:
    def folded(expr: Expr) -> Expr:
        if is_index(expr) and walk.variables(expr) == {counter}:
            return ir.cast(Facts().simplify(walk.substitute(expr, {counter: 0})), ir.dtype_of(expr))
        return walk.map_operands(expr, folded)

    return walk.map_expressions(body, folded)
