"""Let hashes wrap. The analyser and the C++ compiler assume that signed integers never do."""

from __future__ import annotations

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr
from tilelang.transform.context import Context
from tilelang.transform.wide_indices import LARGE_FACTORS, has_large_factor, with_wide_indices


def wrap_hashes(kernel: Kernel, context: Context) -> None:
    """A signed product with a large constant that may overflow is computed unsigned, as is what builds on it."""
    if not any(map(has_large_factor, walk.expressions(kernel.body))):
        return
    # A far place in a tensor is no hash.
    kernel.body = with_wide_indices(kernel.body, context.config)
    facts = kernel.facts()
    wrapped: set[Expr] = set()

    def visit(expr: Expr) -> Expr:
        expr = walk.map_operands(expr, visit)
        if type(expr) not in (ir.Add, ir.Sub, ir.Mul) or ir.dtype_of(expr) not in LARGE_FACTORS:
            return expr
        if not wrapped & {expr.a, expr.b} and not (has_large_factor(expr) and facts.may_overflow(expr)):
            return expr
        expr = ir.wrapping(expr)
        wrapped.add(expr)
        return expr

    kernel.body = walk.map_expressions(kernel.body, visit)
