"""What the CUDA functions that a kernel calls do, going by their text and by the headers that it includes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel, kernels_of, map_kernels
from tilelang.ir.nodes import Expr
from tilelang.jit.cpp_text import CppText


def with_functions_declared(func: ir.PrimFunc, flags: Sequence[str]) -> ir.PrimFunc:
    """The program, in which a pointer into a tensor is declared "r" if the function cannot store through it.

    Otherwise each call that loads would need a barrier against the last. Each kernel also learns which functions
    tell its threads apart, and whether any sees the grid.
    """
    text = cache(lambda: CppText("\n".join(part for kernel in kernels_of(func) for part in kernel.prelude), flags))
    only_reads = cache(lambda name, position: text().only_reads(name, position))

    def declared(expr: Expr) -> Expr:
        expr = walk.map_operands(expr, declared)
        if ir.call_name(expr) != "call_extern":
            return expr
        name, *operands = ir.items(expr.args)
        for position, operand in enumerate(operands):
            if _is_undeclared(operand) and only_reads(str(name.value), position):
                operands[position] = ir.address(operand.args[0], "r", is_declared=True)
        return walk.with_operands(expr, [name, *operands])

    def edit(kernel: Kernel) -> None:
        if effects_of(kernel.body).has(Effect.FOREIGN):
            kernel.body = walk.map_expressions(kernel.body, declared)
            calls = (node for node in walk.expressions(kernel.body) if ir.call_name(node) == "call_extern")
            kernel.functions_by_thread = frozenset(filter(text().acts_by_thread, {str(c.args[0].value) for c in calls}))
            kernel.functions_read_grid = text().reads_grid

    return map_kernels(func, edit)


def _is_undeclared(operand: Expr) -> bool:
    is_address = ir.call_name(operand) == "address" and ir.space_of(operand.args[0].source) == ir.GLOBAL
    return is_address and not ir.call_attrs(operand).get("is_declared")


def with_read_only_loans(plan: dict[str, Any], source: str, flags: Sequence[str]) -> dict[str, Any]:
    """The plan, in which a parameter that is only lent to functions that cannot store through it is not changed."""
    if not any(entry.get("lent_to") for entry in plan["parameters"]):
        return plan
    text = CppText(source, flags)

    def settled(entry: dict[str, Any]) -> dict[str, Any]:
        is_read = entry.get("lent_to") and all(text.only_reads(*loan) for loan in entry["lent_to"])
        return entry | {"change": None} if is_read else entry

    return plan | {"parameters": list(map(settled, plan["parameters"]))}
