"""Drop the masks and clamps that no iteration reaches, so that a program written for ragged sizes pays only for those.

What is left of `S[i, j] = T.if_then_else(j < N, X[i, T.min(j, N - 1)], 0)` is then a plain copy.
"""

from __future__ import annotations

from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import FactsRewriter, conjuncts, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.empty_work import at_zero, drop_empty_work, is_in_extent


def drop_proved_tests(kernel: Kernel, context: Any) -> None:
    """Needs the final grid, and copies as parallel loops."""
    for var, extent in zip(kernel.block_vars, kernel.grid, strict=True):
        if ir.static(extent) == 1 and var in walk.variables(kernel.body) and not is_in_extent(var, kernel.body):
            kernel.body = at_zero(var, kernel.body)
            drop_empty_work(kernel, context)
    kernel.body = _Prover(kernel.facts()).rewrite(kernel.body)


class _Prover(FactsRewriter):
    is_in_nest = False

    def rewrite(self, stmt: Stmt) -> Stmt:
        if is_parallel(stmt) and "im2col" in ir.attrs_of(stmt):
            return stmt  # The copy engine takes its padding whole.
        if not self.is_in_nest:
            self.is_in_nest = is_parallel(stmt)
            stmt, self.is_in_nest = self.descend(stmt), False
            return stmt
        stmt = walk.map_own_expressions(stmt, self.expression)
        if type(stmt) is ir.IfThenElse and (test := self.unproved(stmt.condition)) is not stmt.condition:
            stmt = ir.when(test, stmt.then_case, stmt.else_case, stmt.span)
            return self.rewrite(stmt) if ir.static(test) == 1 else self.descend(stmt)
        return self.descend(stmt)

    def unproved(self, condition: Expr) -> Expr:
        tests = conjuncts(condition)
        left = [test for test in tests if not (is_index(test) and self.facts.proves(test))]
        return condition if len(left) == len(tests) else ir.all_of(left)

    def expression(self, expr: Expr) -> Expr:
        expr = walk.map_operands(expr, self.expression)
        if ir.is_choice(expr):
            condition, *sides = walk.operands(expr)
            if (test := self.unproved(condition)) is not condition:
                return sides[0] if ir.static(test) == 1 else walk.with_operands(expr, [test, *sides])
        elif type(expr) in (ir.Min, ir.Max) and is_index(expr):
            for low, high in ((expr.a, expr.b), (expr.b, expr.a)):
                if self.facts.bounds(low)[1] <= self.facts.bounds(high)[0]:
                    return low if type(expr) is ir.Min else high
        return expr
