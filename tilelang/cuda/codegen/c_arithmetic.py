"""Write integer arithmetic in forms that C defines, and that are cheap there."""

from __future__ import annotations

from collections.abc import Callable

from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import expression_effects
from tilelang.ir.facts import INDEX_TYPES, Facts, is_index
from tilelang.ir.nodes import Expr
from tilelang.ir.rounding import divided_in_parts, rounds_up_past_int32, without_addend

_SHIFTS = {ir.LShift: "shift_left", ir.RShift: "shift_right"}


class CArithmetic:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    def rewritten(self, expr: Expr, rewrite: Callable[[Expr], Expr]) -> Expr:
        """`rewrite` takes the operands of whatever is more than index arithmetic."""
        if type(expr) in walk.BINARY and is_index(expr):
            return self.index(ir.cast(self.facts.simplify(expr), ir.dtype_of(expr)))
        if type(expr) is ir.FloorDiv and rounds_up_past_int32(self.facts, expr):
            effects = expression_effects(expr)
            if not effects.writes and not effects.opaque:
                return self.division_of_sum(expr, rewrite)
        if type(expr) is ir.FloorMod and type(expr.b) is ir.Cast:
            if (ir.dtype_of(expr.b.value), ir.dtype_of(expr)) == INDEX_TYPES:
                return ir.pure("floor_mod_narrow", [rewrite(expr.a), rewrite(expr.b.value)], "int64")
        return self.whole_shift(walk.map_operands(expr, rewrite))

    def whole_shift(self, expr: Expr) -> Expr:
        """C leaves a shift by the type's width or more undefined. Here it shifts all the bits out."""
        if type(expr) not in _SHIFTS or self.greatest_count(expr.b) < max(32, dtypes.bits(ir.dtype_of(expr))):
            return expr
        return ir.pure(_SHIFTS[type(expr)], [expr.a, expr.b], ir.dtype_of(expr))

    def greatest_count(self, count: Expr) -> int:
        """A count is not negative, so no conversion of an integer makes it greater."""
        if type(count) is ir.Cast and dtypes.is_integer(ir.dtype_of(count.value)):
            return self.greatest_count(count.value)
        if type(count) in (ir.Add, ir.Mul, ir.BitwiseAnd) and dtypes.is_unsigned(ir.dtype_of(count)):
            a, b = self.greatest_count(count.a), self.greatest_count(count.b)
            return a + b if type(count) is ir.Add else a * b if type(count) is ir.Mul else min(a, b)
        return self.facts.bounds(ir.folded(count))[1]

    def index(self, expr: Expr, is_divided: bool = False) -> Expr:
        """C's division truncates, which is cheaper, and the same when nothing is negative."""
        # The analyser writes `ceildiv(n, 4) % 2` as `(n + 3) % 8 // 4`. Other masks of a sum are the program's own.
        is_mask = type(expr) is ir.FloorMod and (ir.static(expr.b) or 3).bit_count() == 1 and not is_divided
        if not is_mask and rounds_up_past_int32(self.facts, expr):
            return self.division_of_sum(expr, self.index)
        is_cheap = type(expr) in (ir.FloorDiv, ir.FloorMod) and ir.dtype_of(expr) in INDEX_TYPES
        is_cheap = is_cheap and self.facts.bounds(expr.a)[0] >= 0 and self.facts.bounds(expr.b)[0] >= 0
        divisor = (ir.static(expr.b) or 3) if is_cheap else 1
        if not divisor & (divisor - 1):
            return self.whole_shift(walk.map_operands(expr, lambda side: self.index(side, type(expr) is ir.FloorDiv)))
        # A 64-bit division takes several times the instructions.
        is_small = all(self.facts.bounds(side)[1] < 2**31 for side in (expr.a, expr.b))
        dtype = ir.dtype_of(expr)
        a, b = (ir.cast(self.index(side), "int32" if is_small else dtype) for side in (expr.a, expr.b))
        return ir.cast((ir.Div if type(expr) is ir.FloorDiv else ir.Mod)(a, b), dtype)

    def division_of_sum(self, expr: Expr, rewrite: Callable[[Expr], Expr]) -> Expr:
        (size, addend), divisor, is_quotient = without_addend(expr.a), expr.b, type(expr) is ir.FloorDiv
        size = rewrite(size)
        if self.facts.bounds(expr.a)[0] >= 0:
            unsigned = ir.Add(ir.cast(size, "uint32"), ir.const(addend, "uint32"))
            return ir.Cast("int32", (ir.Div if is_quotient else ir.Mod)(unsigned, ir.cast(divisor, "uint32")))
        return divided_in_parts(expr, size, addend)
