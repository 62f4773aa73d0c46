"""Running a named list of passes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm

from tilelang.errors import ResourceError
from tilelang.ir import nodes as ir
from tilelang.ir import walk, well_formed
from tilelang.ir.collector import without_cycle_collection
from tilelang.ir.kernel import KERNEL, Kernel, kernels_of, map_kernels

KernelPass = Callable[[Kernel, Any], None]
"""Edits one kernel, given the compilation's context."""
Observer = Callable[[str, ir.PrimFunc], None]
Check = Callable[[Kernel], Iterable[str]]
"""Yields the ways in which a kernel breaks a contract."""


@dataclass(frozen=True)
class Contract:
    """An entry of a pass list: these checks hold from here on, in place of the last contract's."""

    name: str
    checks: tuple[Check, ...]


@dataclass(frozen=True)
class FunctionPass:
    """An entry of a pass list that may add launches and workspaces."""

    rewrite: Callable[[ir.PrimFunc, Any], ir.PrimFunc]


class BrokenContract(AssertionError):
    """A fault in the compiler."""


def _require(contract: Contract, func: ir.PrimFunc, after: str) -> None:
    sizes = (size for item in func.params if ir.is_buffer(item) for size in (*ir.shape_of(item), *ir.strides_of(item)))
    outer = {*func.params, *walk.variables(*sizes)}
    host = walk.rewrite_statements(func.body, lambda stmt: [] if ir.is_scope(stmt, KERNEL) else None)
    outer |= {loop.loop_var for loop in walk.find(host, ir.For)}
    for kernel in kernels_of(func):
        faults = [
            *well_formed.faults_of(kernel, outer),
            *(fault for check in contract.checks for fault in check(kernel)),
        ]
        if faults:
            raise BrokenContract(f"After {after}, `{kernel.name}` is not {contract.name}: {'; '.join(faults[:4])}")


def run_pass(name: str, rewrite: Callable[[ir.PrimFunc], ir.PrimFunc], func: ir.PrimFunc) -> ir.PrimFunc:
    """`func` after `rewrite` has run as the TVM pass `tl.<name>`."""
    # TVM would turn an exception into a plain RuntimeError, without its class or the user's line.
    raised: list[Exception] = []

    def transform(func: ir.PrimFunc, module: Any, pass_context: Any) -> ir.PrimFunc:
        try:
            return rewrite(func)
        except Exception as error:
            raised.append(error)
            return func

    module = tvm.tirx.transform.prim_func_pass(transform, opt_level=0, name=f"tl.{name}")(tvm.IRModule({"main": func}))
    if raised:
        raise raised.pop()
    return module["main"]


def _apply(edit: KernelPass | FunctionPass, context: Any, func: ir.PrimFunc) -> ir.PrimFunc:
    if isinstance(edit, FunctionPass):
        return edit.rewrite(func, context)

    def guarded(kernel: Kernel) -> None:
        try:
            edit(kernel, context)
        except RecursionError:
            message = "This kernel's branches, loops or expressions are nested too deeply"
            raise ResourceError(
                message, ir.location_of(kernel.span), "Use a table or a loop for a long `elif` chain."
            ) from None

    return map_kernels(func, guarded)


@without_cycle_collection()
def run_passes(
    func: ir.PrimFunc,
    passes: Sequence[KernelPass | FunctionPass | Contract],
    context: Any,
    observer: Observer | None = None,
) -> ir.PrimFunc:
    """`func` after each pass in turn. `observer` sees every pass's name and result.

    With TILELANG_CHECK_PASSES=1, the current contract is checked where it starts and after each pass.
    """
    contract, name = None, "the front end"
    is_checked = os.environ.get("TILELANG_CHECK_PASSES") == "1"
    for entry in passes:
        if isinstance(entry, Contract):
            contract = entry
        else:
            name = (entry.rewrite if isinstance(entry, FunctionPass) else entry).__name__
            func = run_pass(name, partial(_apply, entry, context), func)
            if observer is not None:
                observer(name, func)
        if is_checked and contract is not None:
            _require(contract, func, name)
    return func
