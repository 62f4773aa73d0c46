"""Clip accesses to global memory: outside a tensor, loads give zero and stores are dropped.

Needs per-thread code after `vectorize`. Afterwards each move is aligned and lies wholly inside or outside its tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.bounds import SymbolicBounds
from tilelang.cuda.lower.unswitch import fast_path
from tilelang.cuda.lower.vectorize import MOVE, move
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts, FactsRewriter, conjuncts
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.context import Context
from tilelang.transform.wide_indices import with_wide_indices

_ATOMICS = ("atomic", "ordered_atomic")


def guard_bounds(kernel: Kernel, context: Context) -> None:
    kernel.body = with_wide_indices(kernel.body, context.config)
    is_clipped = not context.on(PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS)
    kernel.body = _Guard(kernel, is_clipped).rewrite(kernel.body)


class _Guard(FactsRewriter):
    def __init__(self, kernel: Kernel, is_clipped: bool) -> None:
        super().__init__(kernel.facts())
        self.is_clipped = is_clipped
        self.bounds = SymbolicBounds(kernel, self.facts)

    def inside(self, buffer: Buffer, indices: Sequence[Expr], count: int = 1) -> Expr:
        if not self.is_clipped or ir.space_of(buffer) != ir.GLOBAL:
            return ir.as_expr(True)
        tests = conjuncts(self.facts.inside(buffer, indices, count))
        return ir.all_of(test for test in tests if not self.bounds.proves(test))

    def expression(self, expr: Expr) -> Expr:
        name = ir.call_name(expr)
        if name == "address":
            return walk.with_operands(expr, [walk.map_operands(expr.args[0], self.expression)])
        if name == "if_then_else":
            with self.facts.assuming(expr.args[0]):
                chosen = self.expression(expr.args[1])
            return ir.choose(self.expression(expr.args[0]), chosen, self.expression(expr.args[2]))
        expr = walk.map_operands(expr, self.expression)
        element = expr.args[0].args[0] if name in _ATOMICS else expr
        if type(element) is not ir.TensorLoad:
            return expr
        return ir.choose(self.inside(element.source, element.indices), expr, ir.const(0, ir.dtype_of(expr)))

    def rewrite(self, stmt: Stmt) -> Stmt:
        effects = effects_of(stmt)
        if not effects.has(Effect.MEMORY) and not any(ir.space_of(buffer) == ir.GLOBAL for buffer in effects.touched):
            return stmt
        stmt = walk.map_own_expressions(stmt, self.expression)
        is_guard = type(stmt) is ir.IfThenElse and stmt.else_case is None
        with self.facts.assuming(self.bounds.limits(stmt.condition)) if is_guard else nullcontext():
            stmt = self.descend(stmt)
        if type(stmt) is ir.BufferStore:
            return ir.when(self.inside(stmt.buffer, stmt.indices), stmt, span=stmt.span)
        if type(stmt) is ir.Evaluate and ir.call_name(stmt) == "if_then_else":
            return ir.when(stmt.value.args[0], ir.Evaluate(stmt.value.args[1], stmt.span), span=stmt.span)
        return self.move(stmt) if ir.call_name(stmt) == MOVE else stmt

    def move(self, stmt: Stmt) -> Stmt:
        to, source = (pointer.args[0] for pointer in stmt.value.args[:2])
        (condition, aligned), how, span = stmt.value.args[2:], ir.call_attrs(stmt.value), stmt.span
        count = how.pop("count")
        with self.facts.assuming(condition):
            readable = self.inside(source.source, source.indices, count)
        writable = self.inside(to.source, to.indices, count)
        may_straddle = any(
            ir.static(test) != 1 and not ends_on_vector(side.source, count, self.facts)
            for side, test in ((source, readable), (to, writable))
        )
        if may_straddle:
            test, wide = ir.all_of([aligned, readable, writable]), move(to, source, count, condition, span, **how)
        else:
            test = aligned
            wide = ir.when(writable, move(to, source, count, ir.all_of([condition, readable]), span, **how), span=span)
        if ir.static(test) == 1:
            return wide
        lane = ir.variable("v")
        to, source = (ir.load(side.source, [*side.indices[:-1], side.indices[-1] + lane]) for side in (to, source))
        value = ir.choose(condition, source, ir.const(0, ir.dtype_of(source)))
        if how.get("adds"):
            one = ir.Evaluate(ops.atomic("add", to, value), span)
        else:
            one = ir.store(to.source, to.indices, value, span)
        return fast_path(test, wide, self.rewrite(ir.loop(lane, count, one, ir.ForKind.UNROLLED, span)), span)


def ends_on_vector(tensor: Buffer, count: int, facts: Facts) -> bool:
    """Whether a row is whole vectors, so that no vector is partly inside it."""
    shape = ir.shape_of(tensor)
    # The launcher checks a row's stride, which in a contiguous tensor is its length.
    is_checked = len(shape) > 1 and ir.static(shape[-2]) != 1 and not len(tensor.ty.strides)
    return is_checked or facts.is_multiple(shape[-1], count)
