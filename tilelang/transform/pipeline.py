"""Running a named list of passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm

from tilelang.errors import ResourceError
from tilelang.ir import nodes as ir
from tilelang.ir.kernel import Kernel, map_kernels

KernelPass = Callable[[Kernel, Any], None]
"""Edits one kernel, given the compilation's context."""
Observer = Callable[[str, ir.PrimFunc], None]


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


def _edit_kernels(edit: KernelPass, context: Any, func: ir.PrimFunc) -> ir.PrimFunc:
    def guarded(kernel: Kernel) -> None:
        try:
            edit(kernel, context)
        except RecursionError:
            message = "This kernel's branches, loops or expressions are nested too deeply"
            raise ResourceError(
                message, ir.location_of(kernel.span), "Use a table or a loop for a long `elif` chain."
            ) from None

    return map_kernels(func, guarded)


def run_passes(
    func: ir.PrimFunc, passes: Sequence[KernelPass], context: Any, observer: Observer | None = None
) -> ir.PrimFunc:
    """`func` after each pass in turn. `observer` sees every pass's name and result."""
    for edit in passes:
        func = run_pass(edit.__name__, partial(_edit_kernels, edit, context), func)
        if observer is not None:
            observer(edit.__name__, func)
    return func
