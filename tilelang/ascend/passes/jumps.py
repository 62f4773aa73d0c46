"""PTODSL's loops have no `break` or `continue`, so flags guard what those would skip.

Afterwards the condition of each `while` is one such flag, which is computed before the loop and at the end of its body.
"""

from __future__ import annotations

from tilelang.ascend.context import Context
from tilelang.ascend.passes.control import is_loop
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Span, Stmt

_MAX_IDLE_ITERATIONS = 64


def lower_jumps(kernel: Kernel, context: Context) -> None:
    facts = kernel.facts()

    def visit(stmt: Stmt) -> Stmt | None:
        if not is_loop(stmt):
            return None
        loop = walk.map_children(stmt, lambda body: walk.rewrite_statements(body, visit))
        needs_flags = type(loop) is ir.While or (type(loop) is ir.For and walk.leaves_early(loop.body))
        return _structured(kernel, facts, loop) if needs_flags else loop

    kernel.body = walk.rewrite_statements(kernel.body, visit)


def _set(variable: Expr, value: Expr, span: Span) -> Stmt:
    return ir.store(variable.source, [0], value, span)


def _structured(kernel: Kernel, facts: Facts, loop: Stmt) -> Stmt:
    span = loop.span
    goes_on, is_running = (
        ir.load(kernel.allocate(name, [1], "bool", ir.LOCAL), [0]) for name in ("goes_on", "is_running")
    )
    has_break = any(type(stmt) is ir.Break for stmt in walk.substatements(loop.body))

    def guarded(block: Stmt) -> list[Stmt]:
        result: list[Stmt] = []
        for stmt in reversed(ir.statements(block)):
            if type(stmt) in (ir.Break, ir.Continue):
                result = [_set(flag, False, span) for flag in (is_running, goes_on)[: 1 + (type(stmt) is ir.Break)]]
            elif walk.leaves_early(stmt):
                result = [walk.map_children(stmt, guarded), ir.when(is_running, result, span=span)]
            else:
                result.insert(0, stmt)
        return result

    body = [_set(is_running, True, span), *guarded(loop.body)] if walk.leaves_early(loop.body) else [loop.body]
    if type(loop) is ir.While:
        before, condition = [], loop.condition
    elif not has_break:
        return walk.rebuild(loop, bodies=[body])
    elif ir.attrs_of(loop).get("num_stages") or (ir.static(loop.extent) or _MAX_IDLE_ITERATIONS) < _MAX_IDLE_ITERATIONS:
        # The counter still selects the stages.
        return ir.seq(_set(goes_on, True, span), walk.rebuild(loop, bodies=[ir.when(goes_on, body, span=span)]))
    else:
        dtype = ir.dtype_of(loop.loop_var)
        count, extent = ir.load(kernel.allocate("count", [1], dtype, ir.LOCAL), [0]), ir.variable("extent", dtype)
        before, condition = [ir.Bind(extent, loop.extent, span), _set(count, 0, span)], count < extent
        body = [ir.Bind(loop.loop_var, count, span), _set(count, loop.loop_var + 1, span), *body]
        kernel.ranges[loop.loop_var] = 0, min(facts.bounds(loop.extent)[1], dtypes.limits(dtype)[1])
    again = ir.when(goes_on if has_break else True, _set(goes_on, condition, span), span=span)
    return ir.seq(before, _set(goes_on, condition, span), ir.While(goes_on, ir.seq(body, again), span))
