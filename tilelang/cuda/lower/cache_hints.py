"""Choose the cache that an asynchronous copy goes through."""

from __future__ import annotations

import math

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Stmt
from tilelang.transform.context import Context


def keep_common_tiles_in_l1(kernel: Kernel, context: Context) -> None:
    """Needs flat offsets. A `cp.async` bypasses L1, unless every block reads the same tile and so finds it there."""
    if (ir.static(math.prod(kernel.grid)) or math.inf) <= context.machine.multiprocessors:
        return
    unrolled = (loop.loop_var for loop in walk.find(kernel.body, ir.For) if loop.kind == ir.ForKind.UNROLLED)
    common = {kernel.thread_var, *kernel.sizes, *unrolled}
    written = kernel.storages(effects_of(kernel.body).writes)

    def visit(stmt: Stmt) -> Stmt | None:
        if ir.call_name(stmt) != "move" or not (attrs := ir.call_attrs(stmt.value)).get("is_async"):
            return None
        source = stmt.value.args[1].args[0]
        is_common = walk.is_pure(source.indices[0]) and walk.variables(source.indices[0]) <= common
        if not is_common or kernel.storage(source.source) in written:
            return stmt
        return ir.Evaluate(ir.call("move", stmt.value.args, **attrs, in_l1=True), stmt.span)

    kernel.body = walk.rewrite_statements(kernel.body, visit)
