"""What the lowering of every tile operation works with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilelang.cuda.arch import WARP, WARP_GROUP
from tilelang.cuda.lower.partition import Registers
from tilelang.ir import nodes as ir
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt


@dataclass(frozen=True, eq=False)
class Lowering:
    kernel: Kernel
    group: Group
    registers: Registers
    facts: Facts
    block_warp: Expr
    """The warp's index in the block, which the CUDA compiler knows to be the same in all its lanes."""

    @property
    def thread(self) -> Expr:
        """The thread's index in its group."""
        return self.kernel.thread_var - self.group.start

    @property
    def lane(self) -> Expr:
        return self.kernel.thread_var % WARP

    @property
    def warp(self) -> Expr:
        return self.block_warp - self.group.start // WARP

    @property
    def warp_group(self) -> Expr:
        return self.warp // (WARP_GROUP // WARP)


device = ir.invoke
"""A call of `tl::<name>` from the device headers."""


def unrolled(extent: int, body: Callable[[Expr], Any], span: Span, name: str = "r") -> Stmt:
    var = ir.variable(name)
    stmt = ir.seq(body(0 if extent == 1 else var))
    if extent == 1 and not any(type(item) is ir.AllocBuffer for item in ir.statements(stmt)):
        return stmt
    return ir.loop(var, extent, stmt, ir.ForKind.UNROLLED, span)


def pointer(array: Buffer, index: Expr, mode: str) -> Expr:
    return ir.address(ir.load(array, [index]), mode)


def fill(array: Buffer, value: Callable[[Expr], Expr], span: Span, count: int = 0, first: Expr = 0) -> Stmt:
    """Set each register of an array, or `count` of them from `first` on, to `value` of its place among those."""
    return unrolled(count or ir.shape_of(array)[0], lambda at: ir.store(array, [first + at], value(at), span), span)
