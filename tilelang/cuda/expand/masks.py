"""Skip a mask in the tiles where it changes nothing, and let a gemm do the clearing before it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts, conjuncts, holds_throughout, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.context import Context


def specialize_masks(kernel: Kernel, context: Context) -> None:
    if context.on(PassConfigKey.TL_DISABLE_MASK_SPECIALIZATION):
        return
    facts, uniformity = kernel.facts(), cache(lambda: Uniformity(kernel))

    def visit(stmt: Stmt) -> Stmt | None:
        nest = Nest.match(stmt)
        return None if nest is None else _specialized(nest, facts, uniformity, context) or stmt

    kernel.body = walk.rewrite_blocks(walk.rewrite_statements(kernel.body, visit), _fold_clears)


def _specialized(nest: Nest, facts: Facts, uniformity: Callable[[], Uniformity], context: Context) -> list[Stmt] | None:
    """`if all elements take the trivial side: do that side; else: the loop`."""
    body = nest.body
    if any(ir.space_of(buffer) != ir.FRAGMENT for buffer in effects_of(body).writes):
        return None
    if type(body) is ir.IfThenElse:
        condition, sides = body.condition, [body.then_case, body.else_case]
    elif type(body) is ir.BufferStore and ir.call_name(_uncast(body.value)) == "if_then_else":
        condition, *values = _uncast(body.value).args
        sides = [ir.store(body.buffer, body.indices, value, body.span) for value in values]
    else:
        return None
    if not is_index(condition) or uniformity().varies(*walk.variables(condition) - set(nest.vars)):
        return None
    for side, holds in zip(sides, (condition, ir.negate(condition)), strict=True):
        does_nothing = side is None or (
            type(side) is ir.BufferStore and ir.same(side.value, ir.load(side.buffer, side.indices))
        )
        test = holds_throughout(holds, nest.ranges, facts) if does_nothing or _stores_zero(side) else None
        test = None if test is None else facts.simplify(test)
        if test is not None and ir.static(test) != 0:
            context.decide(nest.span, f"mask: skipped where `{test}`")
            if does_nothing:
                return [ir.when(ir.negate(test), nest.to_stmt(), span=nest.span)]
            return [ir.when(test, walk.with_fresh_variables(nest.with_body(side).to_stmt()), nest.to_stmt(), nest.span)]
    return None


def split_where_unmasked(loop: Stmt, facts: Facts) -> Stmt:
    """If a mask is skipped in a range of the iterations, give those a loop of their own without the test."""
    conditions = (stmt.condition for stmt in ir.statements(loop.body) if type(stmt) is ir.IfThenElse)
    for test in (condition.a for condition in conditions if type(condition) is ir.Not):
        if (bounds := _range_of(test, loop, facts)) is None:
            continue
        var, parts = loop.loop_var, []
        clean = walk.map_expressions(loop.body, partial(walk.replace, old=test, new=ir.as_expr(True)))
        for (start, end), body in zip(pairwise([0, *bounds, loop.extent]), (loop.body, clean, loop.body), strict=True):
            if not facts.proves(ir.as_expr(end <= start)):
                count = ir.cast(facts.simplify(end - start), ir.dtype_of(var))
                shifted = walk.substitute(body, {var: var + ir.cast(start, ir.dtype_of(var))})
                parts.append(walk.with_fresh_variables(walk.rebuild(loop, [count], [shifted])))
        return ir.seq(parts)
    return loop


def _range_of(test: Expr, loop: Stmt, facts: Facts) -> tuple[Expr, Expr] | None:
    """The start and end of the iterations in which a conjunction of inequalities holds."""
    start: Expr = 0
    end = loop.extent
    for term in conjuncts(test):
        if type(term) not in (ir.LT, ir.LE) or not is_index(term) or (gap := facts.distance(term.a, term.b)) >= 2**62:
            return None
        a, b = (ir.cast(side, "int64") if gap >= 2**30 else side for side in (term.a, term.b))
        # It holds where `offset + slope * iteration` is positive.
        form = facts.affine(b - a + int(type(term) is ir.LE), [loop.loop_var])
        if form is None or form[1][0] == 0 or walk.variables(term) & walk.defined_variables(loop.body):
            return None
        offset, (slope,) = form
        if slope < 0:
            end = ir.minimum(ir.ceildiv(offset, -slope), end)
        else:
            start = ir.maximum(-offset // slope + 1, start)
    end = facts.simplify(ir.maximum(0, end))
    return facts.simplify(ir.minimum(start, end)), end


def _uncast(value: Expr) -> Expr:
    return value.value if type(value) is ir.Cast else value


def _stores_zero(stmt: Stmt) -> bool:
    return type(stmt) is ir.BufferStore and type(stmt.value) in (ir.IntImm, ir.FloatImm) and stmt.value.value == 0


def _clears(stmt: Stmt, buffer: ir.Buffer) -> bool:
    nest = Nest.match(stmt)
    return nest is not None and _stores_zero(nest.body) and buffer.same_as(nest.whole_target)


def _fold_clears(items: list[Stmt]) -> list[Stmt]:
    for place, stmt in enumerate(items):
        gemm = ops.tile_op(stmt)
        if not isinstance(gemm, ops.Gemm) or ir.static(gemm.clear) != 0:
            continue
        for earlier in reversed(range(place)):
            before = items[earlier]
            is_branch = type(before) is ir.IfThenElse and walk.is_pure(before.condition)
            if _clears(before, gemm.c.buffer):
                items[earlier], items[place] = ir.seq(), gemm.replace(clear=ir.as_expr(True)).to_stmt()
            elif is_branch and _clears(before.then_case, gemm.c.buffer):
                items[earlier] = ir.when(ir.negate(before.condition), before.else_case, span=before.span)
                items[place] = gemm.replace(clear=before.condition).to_stmt()
            if gemm.c.buffer in effects_of(before).touched or walk.leaves_early(before):
                break
    return items
