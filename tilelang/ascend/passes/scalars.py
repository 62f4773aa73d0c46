"""Make scalar code something that the scalar unit can run.

It loads from tensors that the launch only reads. Every other element of a tensor, and every function that
only the vector unit has, takes a trip through a cell of UB.
"""

from __future__ import annotations

from typing import Any

from tilelang.ascend import tiles
from tilelang.ascend.context import Context, refusal
from tilelang.ascend.functions import VECTOR_ONLY
from tilelang.ascend.ops import AscendCopy
from tilelang.ascend.passes.control import is_tile_work
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import FactsRewriter
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.ir.region import Region


def lower_scalars(kernel: Kernel, context: Context) -> None:
    kernel.body = _Lowerer(kernel).rewrite(kernel.body)


class _Lowerer(FactsRewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.facts())
        self.kernel = kernel
        self.written = tiles.storages(kernel, effects_of(kernel.body).writes)
        self.span: Span = None

    def rewrite(self, stmt: Stmt) -> Stmt:
        if is_tile_work(stmt):
            return stmt
        before: list[Stmt] = []
        self.span = stmt.span
        stmt = walk.map_own_expressions(stmt, lambda expr: self.expression(expr, before))
        if type(stmt) is not ir.BufferStore or not tiles.is_global(stmt.buffer):
            return ir.seq(before, self.descend(stmt))
        cell = self.cell(stmt.buffer.name, ir.dtype_of(stmt.buffer))
        copy = AscendCopy(cell, tiles.point(stmt.buffer, self.held(stmt.indices, before)), span=stmt.span)
        return ir.seq(before, ir.store(cell.buffer, [0], stmt.value, stmt.span), copy.to_stmt())

    def cell(self, name: str, dtype: str) -> Region:
        if tiles.is_cube(self.kernel):
            message = f"The cube has no vector unit and no UB, which `{name}` would need in this scalar"
            raise refusal(message, self.span, "Compute it in an earlier T.Kernel.")
        return tiles.temporary(self.kernel, f"{name}_cell", (), dtype)

    def held(self, exprs: Any, before: list[Stmt]) -> list[Expr]:
        """The values, with those that read memory bound to variables."""
        result = []
        for expr in exprs:
            if not walk.is_pure(expr):
                before.append(ir.Bind(ir.variable("at", ir.dtype_of(expr)), expr, self.span))
                expr = before[-1].var
            result.append(expr)
        return result

    def expression(self, expr: Expr, before: list[Stmt]) -> Expr:
        """`expr` in a form that the printer takes, given the statements that this adds to `before`."""
        kind, name, span = type(expr), ir.call_name(expr), self.span
        if name == "if_then_else" or kind in (ir.And, ir.Or):
            first, *rest = walk.operands(expr)
            first = self.expression(first, before)
            guards = [ir.negate(first) if kind is ir.Or else first, ir.negate(first)]
            for place, side in enumerate(rest):
                needed: list[Stmt] = []
                rest[place] = self.expression(side, needed)
                before.append(ir.when(guards[place], needed, span=span))
            return walk.with_operands(expr, [first, *rest])
        expr = walk.map_operands(expr, lambda operand: self.expression(operand, before))
        if name in VECTOR_ONLY:
            cells = [self.cell(name, ir.dtype_of(expr)).buffer for _ in expr.args]
            before += [ir.store(cell, [0], value, span) for cell, value in zip(cells, expr.args, strict=True)]

            def compute(lane: Expr) -> Stmt:
                return ir.store(cells[0], [lane], walk.with_operands(expr, [ir.load(cell, [lane]) for cell in cells]))

            before.append(parallel([1], compute, span))
            return ir.load(cells[0], [0])
        if not isinstance(expr, ir.TensorLoad) or not tiles.is_global(expr.source):
            return expr
        if tiles.storage(self.kernel, expr.source) not in self.written:
            return ir.choose(self.facts.inside(expr.source, expr.indices), expr, ir.const(0, ir.dtype_of(expr)))
        cell = self.cell(expr.source.name, ir.dtype_of(expr))
        copy = AscendCopy(tiles.point(expr.source, self.held(expr.indices, before)), cell, "dst", span=span)
        before.append(copy.to_stmt())
        return cell.load(())
