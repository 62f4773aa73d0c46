"""Which calls act by the thread that makes them."""

from __future__ import annotations

from tilelang.ir import nodes as ir
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr


def sees_threads(node: Expr, kernel: Kernel) -> bool:
    """Whether this is a shuffle, a vote or their like, ours or external."""
    return ir.call_effect(node) == Effect.VARYING or is_foreign_by_thread(node, kernel)


def is_foreign_by_thread(node: Expr, kernel: Kernel) -> bool:
    """Whether this calls a function that, itself or through others, reads the thread index or meets other lanes."""
    return ir.call_name(node) == "call_extern" and str(node.args[0].value) in kernel.functions_by_thread
