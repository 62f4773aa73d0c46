"""Running a named list of passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tvm

from tilelang.ir import nodes as ir
from tilelang.ir.kernel import Kernel, map_kernels

KernelPass = Callable[[Kernel, Any], None]
"""Edits one kernel, given the compilation's context."""
Observer = Callable[[str, ir.PrimFunc], None]


def as_tvm_pass(edit: KernelPass, context: Any) -> Any:
    def transform(func: ir.PrimFunc, module: Any, pass_context: Any) -> ir.PrimFunc:
        return map_kernels(func, lambda kernel: edit(kernel, context))

    return tvm.tirx.transform.prim_func_pass(transform, opt_level=0, name=f"tl.{edit.__name__}")


def run_passes(
    func: ir.PrimFunc, passes: Sequence[KernelPass], context: Any, observer: Observer | None = None
) -> ir.PrimFunc:
    """`func` after each pass in turn. `observer` sees every pass's name and result."""
    module = tvm.IRModule({"main": func})
    for edit in passes:
        module = as_tvm_pass(edit, context)(module)
        if observer is not None:
            observer(edit.__name__, module["main"])
    return module["main"]
