"""Prove index tests from run-time extents: `bx < n // 64` gives `bx * 64 + 63 < n`."""

from __future__ import annotations

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import Facts, conjuncts, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr


class SymbolicBounds:
    """`Facts` knows only constant bounds. Here each counter is replaced by the end of its range that is worst."""

    def __init__(self, kernel: Kernel, facts: Facts) -> None:
        self.facts = facts
        self.sizes = walk.variables(*kernel.sizes, *kernel.grid, *(extent for _, extent in kernel.ranges.values()))
        extents = dict(zip(kernel.block_vars, kernel.grid, strict=True))
        extents |= {var: start + extent for var, (start, extent) in kernel.ranges.items() if start >= 0}
        for loop in walk.find(kernel.body, ir.For):
            is_unique = loop.loop_var not in extents or ir.same(extents[loop.loop_var], loop.extent)
            extents[loop.loop_var] = loop.extent if is_unique else ir.variable("unknown")
        # Inner counters go first, as their extents may depend on outer ones. `Facts` widens a range of 1.
        ends = [(var, end) for var, end in reversed(extents.items()) if ir.static(end) in (None, 1)]
        self.extents = {var: end for var, end in ends if is_index(end)}

    def proves(self, test: Expr) -> bool:
        is_less = type(test) is ir.LT
        if is_less and type(test.a) is ir.FloorMod and ir.same(test.a.b, test.b):
            return self.facts.is_nonnegative(test.b)
        if type(test) not in (ir.LT, ir.GE) or walk.variables(test).isdisjoint(self.extents):
            return False
        if type(test.a) is ir.FloorDiv and (ir.static(test.a.b) or 0) > 0 and type(test.b) is ir.Var and is_less:
            test = ir.LT(test.a.a, test.b * test.a.b)
        if self._is_nonnegative(self._least(test.b - test.a - 1 if is_less else test.a - test.b)):
            return True
        # Taken by itself, a range's start cancels against its extent: `start + (end - start)`.
        return is_less and self._is_nonnegative(self._least(test.b - 1 + self.facts.simplify(self._least(0 - test.a))))

    def _least(self, slack: Expr) -> Expr:
        for var, extent in self.extents.items():
            form = self.facts.affine(slack, [var]) if var in walk.variables(slack) else None
            if form is not None:
                slack = form[0] + (ir.cast(extent - 1, ir.dtype_of(slack)) * form[1][0] if form[1][0] < 0 else 0)
        return slack

    def _is_nonnegative(self, slack: Expr) -> bool:
        return self.facts.is_nonnegative(self.facts.simplify(self._in_quotients(ir.as_expr(slack))))

    def limits(self, condition: Expr) -> Expr:
        """The constant bounds that follow from it: `i < end` gives `i < 55` if `end` is at most that."""
        tests = (test for test in conjuncts(condition) if type(test) is ir.LT and is_index(test))
        ends = ((test.a, self.facts.bounds(test.b)[1]) for test in tests if ir.static(test.b) is None)
        return ir.all_of(index < end for index, end in ends if abs(end) < 2**30)

    def _in_quotients(self, expr: Expr) -> Expr:
        """Where `n // 64` occurs, write `n` as `q * 64 + r`."""
        values = {}
        for node in walk.subexpressions(expr):
            if type(node) is ir.FloorDiv and node.a in self.sizes and (ir.static(node.b) or 0) > 1:
                quotient, rest = (ir.variable(name, ir.dtype_of(node)) for name in "qr")
                self.facts.bind_range(rest, ir.static(node.b))
                values[node.a] = quotient * node.b + rest
        return walk.substitute(expr, values)
