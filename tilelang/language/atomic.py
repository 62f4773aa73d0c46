"""Atomic updates of one element or of a whole tile."""

from __future__ import annotations

from typing import Any

from tilelang.errors import DTypeError
from tilelang.ir import nodes as ir
from tilelang.ir import ops
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr
from tilelang.language import values
from tilelang.language.buffers import Buffer, Slice, as_region, frozen
from tilelang.language.builder import current, refuse, user_span
from tilelang.language.copy_op import emit_copy

_MEMORY_ORDERS = ("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")


def _update(operator: str, dst: Any, value: Any, memory_order: str | None, return_prev: bool) -> Expr:
    what, builder = f"T.atomic_{operator}", current()
    order = memory_order or "relaxed"
    if order not in _MEMORY_ORDERS:
        raise refuse(f"Unknown memory_order {order!r}", f"Use one of {_MEMORY_ORDERS}.")
    region = as_region(dst, f"The destination of {what}")
    if region.space not in (ir.GLOBAL, ir.SHARED):
        raise refuse(
            f"{what} needs a destination in global or shared memory", "Registers are private: use `+=`.", DTypeError
        )
    is_tile = isinstance(value, Buffer | Slice)
    if return_prev and (is_tile or region.shape):
        raise refuse(f"{what} can return the old value of one element only")
    if is_tile:
        return emit_copy(what, value, dst, atomic=operator, memory_order=order)
    operand = values.scalar(value)
    if region.shape:
        builder.require_collective(what)
        window, operand = frozen(region), builder.snapshot(operand)
        span = user_span()
        builder.emit(
            parallel(
                window.shape, lambda *at: ir.Evaluate(ops.atomic(operator, window.load(at), operand, order), span), span
            )
        )
        return None
    call = ops.atomic(operator, region.load(()), operand, order)
    if return_prev:
        return builder.snapshot(call, builder.take_name("previous"))
    builder.evaluate(call, what)
    return None


def atomic_add(
    dst: Any,
    value: Any,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Any = None,
) -> Expr:
    """Add to one element, or to a whole tile when a side is a buffer or a slice."""
    return _update("add", dst, value, memory_order, return_prev)


def atomic_max(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Expr:
    return _update("max", dst, value, memory_order, return_prev)


def atomic_min(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Expr:
    return _update("min", dst, value, memory_order, return_prev)
