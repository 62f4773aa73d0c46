"""Under fast math, move the scaling of a gemm's result into its readers, where it fuses.

    s = where(mask, s * c, -inf)            s = where(mask, s, -inf)
    m = max(s)                       ->     m = max(s) * c
    s = exp(s - m)                          s = exp2(s * (c * log2(e)) - m * log2(e))

That is one multiply-add for each element in the place of three operations, and the mask can be skipped.
"""

from __future__ import annotations

import math

from tilelang.config import has_fast_math
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.context import Context

_LOG2_E = math.log2(math.e)


def defer_scales(kernel: Kernel, context: Context) -> None:
    """Needs fills expanded to loops."""
    if has_fast_math(context.config):
        aliased = {*kernel.views, *kernel.views.values()}
        kernel.body = walk.rewrite_blocks(kernel.body, lambda items: _deferred(items, aliased))


def _deferred(items: list[Stmt], aliased: set[Buffer]) -> list[Stmt]:
    # Only a plain product qualifies. A bias as large as -1e30 would leave a rounding error that overflows `exp2`.
    cleared: set[Buffer] = set()
    products: set[Buffer] = set()
    for place in range(len(items)):
        nest, gemm = _whole_store(items[place]), ops.tile_op(items[place])
        written, was_product = effects_of(items[place]).writes, nest is not None and nest.body.buffer in products
        is_product = isinstance(gemm, ops.Gemm) and (ir.static(gemm.clear) == 1 or written <= cleared | products)
        products, cleared = products | (written - aliased) if is_product else products - written, cleared - written
        if nest is not None and type(nest.body.value) is ir.FloatImm and nest.body.value.value == 0:
            cleared |= written
        if nest is None or not was_product or (parts := _unscaled(nest.body.value, nest)) is None:
            continue
        value, factor = parts
        if factor == 1:
            products |= written
        elif (readers := _scaled_readers(items[place + 1 :], nest.body.buffer, factor)) is not None:
            store = ir.store(nest.body.buffer, nest.vars, value, nest.body.span)
            items[place] = ir.seq() if type(value) is ir.TensorLoad else nest.with_body(store).to_stmt()
            items[place + 1 : place + 1 + len(readers)] = readers
            products |= written
    return items


def _whole_store(stmt: Stmt) -> Nest | None:
    """The loop, if it only sets each element of one float32 fragment."""
    nest = Nest.match(stmt)
    buffer = nest and nest.whole_target
    return nest if buffer is not None and ir.is_tile_fragment(buffer) and ir.dtype_of(buffer) == "float32" else None


def _unscaled(value: Expr, nest: Nest) -> tuple[Expr, float] | None:
    """For the stored element itself, times a positive constant and masked with -inf: the same without it, and it."""
    if ir.same(value, ir.load(nest.body.buffer, nest.vars)):
        return value, 1.0
    if ir.call_name(value) == "if_then_else" and nest.body.buffer not in effects_of(ir.Evaluate(value.args[0])).reads:
        for kept, masked in ((1, 2), (2, 1)):
            operands = list(value.args)
            is_mask = type(operands[masked]) is ir.FloatImm and operands[masked].value == -math.inf
            if is_mask and (inner := _unscaled(operands[kept], nest)) is not None:
                operands[kept] = inner[0]
                return walk.with_operands(value, operands), inner[1]
    if type(value) in (ir.Mul, ir.Div):
        is_swapped = type(value) is ir.Mul and type(value.a) is ir.FloatImm
        scaled, constant = (value.b, value.a) if is_swapped else (value.a, value.b)
        if type(constant) is ir.FloatImm and 1e-18 < constant.value < 1e18 and (inner := _unscaled(scaled, nest)):
            return inner[0], inner[1] * (constant.value if type(value) is ir.Mul else 1 / constant.value)
    return None


def _scaled_readers(later: list[Stmt], buffer: Buffer, factor: float) -> list[Stmt] | None:
    """The statements up to the one that overwrites the buffer, each applying the factor itself."""
    readers: list[Stmt] = []
    for stmt in later:
        effects, op, nest = effects_of(stmt), ops.tile_op(stmt), Nest.match(stmt)
        if walk.leaves_early(stmt) or any(access.by_pointer for access in effects.accesses):
            return None
        if buffer not in effects.touched:
            readers.append(stmt)
        elif isinstance(op, ops.Reduce) and _is_maximum(op, buffer):
            readers.append(ir.seq(stmt, _times(op.dst.buffer, factor, op.span)))
        elif nest is not None and (buffer not in effects.writes or _whole_store(stmt) is not None):
            readers.append(walk.map_expressions(stmt, lambda expr: _scaled(expr, buffer, factor)))
            if buffer in effects.writes:
                return readers
        else:
            return None
    return None


def _is_maximum(op: ops.Reduce, buffer: Buffer) -> bool:
    is_own = op.dst.is_whole and op.dst.space == ir.FRAGMENT and not op.dst.buffer.same_as(buffer)
    return op.kind == "max" and op.clear and is_own and op.dst.dtype == "float32"


def _times(buffer: Buffer, factor: float, span: ir.Span) -> Stmt:
    def scale(*at: Expr) -> Stmt:
        return ir.store(buffer, at, ir.Mul(ir.load(buffer, at), _float(factor)), span)

    return parallel(ir.shape_of(buffer), scale, span)


def _scaled(expr: Expr, buffer: Buffer, factor: float) -> Expr:
    def is_element(node: Expr) -> bool:
        return type(node) is ir.TensorLoad and node.source.same_as(buffer)

    if ir.call_name(expr) == "exp" and type(expr.args[0]) is ir.Sub and is_element(expr.args[0].a):
        shift = ir.Mul(_scaled(expr.args[0].b, buffer, factor), _float(_LOG2_E))
        shift = ir.Max(shift, _float(dtypes.limits("float32")[0]))  # A very negative shift must stay finite.
        return ir.pure("exp2", [ir.Sub(ir.Mul(expr.args[0].a, _float(factor * _LOG2_E)), shift)], "float32")
    if is_element(expr):
        return ir.Mul(expr, _float(factor))
    return walk.map_operands(expr, lambda operand: _scaled(operand, buffer, factor))


def _float(value: float) -> Expr:
    return ir.const(value, "float32")
