"""Products of sizes, strides and counters never wrap at 32 bits.

One that is converted to a wider type is computed in 64 bits. One that stays int32 keeps its speed, and the launcher
refuses the sizes at which it would not fit:

    Y[0] = T.float32(m * n)     ->  Y[0] = T.float32(T.int64(m) * T.int64(n))
    if bx * n + i < count:      ->  unchanged, given (blocks - 1) * n + (extent - 1) < 2**31 at each call
"""

from __future__ import annotations

from collections.abc import Iterator

from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.context import Context
from tilelang.transform.size_bounds import SizeBounds, with_array_loops_unrolled
from tilelang.transform.wide_indices import in_int64, terms_of, with_wide_indices

_LIMIT = 2**31
_RING = (ir.Add, ir.Sub, ir.Mul)
_LONG_SHIFT = 16  # A counter that is shifted further is packed into a word.


def widen_products(kernel: Kernel, context: Context) -> None:
    """Needs hashes to be wrapped already, as those are meant to overflow."""
    products = _Products(kernel, context.func)
    checks: dict[tuple[int, ...], tuple[Expr, str]] = {}

    def check(stmt: Stmt, guard: Expr) -> Stmt:
        for expr, fits in (found for root in walk.own_expressions(stmt) for found in products.checks(root, guard)):
            location = ir.location_of(stmt)
            where = f" ({location.file}:{location.line})" if location else ""
            message = f"At these sizes `{expr}` may not fit in int32{where}. Convert a factor with T.int64"
            checks.setdefault(ir.fingerprint(fits), (fits, message))
        return stmt

    kernel.body = products.follow(kernel.body, lambda stmt, _: walk.map_own_expressions(stmt, products.widened))
    # The indices along a long dim are widened later, and need no check.
    products.follow(with_array_loops_unrolled(with_wide_indices(kernel.body, context.config)), check)
    # A view that nothing uses may be of a tensor that the call leaves out.
    views = [view for view in kernel.views if view in effects_of(kernel.body).touched]
    for size in (size for view in views for size in (*view.ty.shape, *view.ty.strides)):
        check(ir.Evaluate(size, kernel.span), True)
    kernel.preconditions += tuple(checks.values())


class _Products(SizeBounds):
    def widened(self, expr: Expr) -> Expr:
        expr = walk.map_operands(expr, self.widened)
        if type(expr) is not ir.Cast or not (products := list(self.products_in(expr.value))):
            return expr
        # Converting from int64 is slow, so a float is widened only for sizes, and not for a product of data.
        is_size = dtypes.is_float(ir.dtype_of(expr)) and self.of(expr.value) is not None
        if ir.dtype_of(expr) in ("int64", "uint64") or (is_size and any(map(self.limits, products))):
            return ir.cast(self.in_int64(expr.value), ir.dtype_of(expr))
        return expr

    def in_int64(self, expr: Expr) -> Expr:
        is_packed = type(expr) is ir.LShift and not self.is_product(expr)
        return ir.cast(expr, "int64") if is_packed else in_int64(expr, self.in_int64)

    def is_product(self, expr: Expr) -> bool:
        if type(expr) is not ir.LShift:
            return type(expr) is ir.Mul and -1 not in (ir.static(expr.a), ir.static(expr.b))
        is_scaled = self.is_exact(expr.a) or self.facts.bounds(expr.b)[1] < _LONG_SHIFT
        return is_scaled and ir.static(expr.a) is None and self.of(expr) is not None

    def products_in(self, expr: Expr) -> Iterator[Expr]:
        """The products in this int32 arithmetic that are not known to fit."""
        if ir.dtype_of(expr) != "int32":
            return
        if self.is_product(expr) and self.facts.may_overflow(expr):
            yield expr
        for term in terms_of(expr):
            yield from self.products_in(term)

    def limits(self, expr: Expr) -> list[Expr]:
        """What the sizes must satisfy for it to fit, as far as they decide that."""
        if (bound := self.of(expr)) is None:
            return []
        least, most = self.facts.bounds(bound)
        return [bound < ir.const(_LIMIT, "int64")] * (most >= _LIMIT) + [bound >= -_LIMIT] * (least < -_LIMIT)

    def checks(self, expr: Expr, guard: Expr, is_hashed: bool = False) -> Iterator[tuple[Expr, Expr]]:
        """Each part of `expr` that may overflow, with the condition under which it does not."""
        kind, operands = type(expr), walk.operands(expr)
        if (kind in _RING or (kind is ir.LShift and not is_hashed)) and ir.dtype_of(expr) == "int32":
            # A variable that a loop adds to holds a product too.
            is_sum = kind in _RING and any(type(term) is ir.TensorLoad for term in _terms(expr))
            if (is_sum or any(True for _ in self.products_in(expr))) and (limits := self.limits(expr)):
                yield expr, ir.all_of(limits) if guard is True else ir.Or(ir.negate(guard), ir.all_of(limits))
                operands = _terms(expr) if kind in _RING else operands
        is_masked = kind is ir.BitwiseAnd and (ir.static(expr.b) or 0) > 0
        is_unsigned = kind is ir.Cast and dtypes.is_unsigned(ir.dtype_of(expr))
        is_mixed = kind in (ir.BitwiseOr, ir.RShift) and not terms_of(expr)
        is_hashed = (
            is_masked or is_unsigned or is_mixed or kind is ir.BitwiseXor or (is_hashed and kind is not ir.TensorLoad)
        )
        for place, operand in enumerate(operands):
            is_side = ir.is_choice(expr) and place > 0
            inner = self.guarded(guard, operands[0] if place == 1 else ir.negate(operands[0])) if is_side else guard
            yield from self.checks(operand, inner, is_hashed)


def _terms(expr: Expr) -> list[Expr]:
    return [*_terms(expr.a), *_terms(expr.b)] if type(expr) in _RING else [expr]
