"""The CUDA text that a program brings, and what a module needs in order to call it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilelang.errors import UnsupportedError
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.kernel import Kernel

EXTERN_CALLS = ("call_extern", "call_pure_extern")


class ForeignCode:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        nodes = ((kernel, node) for kernel in kernels for node in walk.expressions(kernel.body))
        calls = [(kernel, node) for kernel, node in nodes if ir.call_name(node) in EXTERN_CALLS]
        callers = [kernel for kernel, call in calls if ir.call_effect(call)]
        shapes = {kernel.thread_shape if kernel.thread_shape[1:] != (1, 1) else () for kernel in callers}
        if len(shapes) > 1:
            raise UnsupportedError(
                "The launches of one function that call CUDA functions must agree on a multi-dim `threads`",
                ir.location_of(callers[-1].span),
                "Give them the same `threads`, or a function each.",
            )
        dims = [f"#define TL_BLOCK_{axis} {size}" for shape in shapes for axis, size in zip("XYZ", shape, strict=False)]
        self.thread_index = "tl::flat_thread()" if dims else "threadIdx.x"
        preludes = dict.fromkeys(text for kernel in kernels for text in kernel.prelude)
        self.head = [*dims, "#include <tl/foreign.h>", *preludes] if preludes or calls else ["#include <tl/tilelang.h>"]
        text = " ".join([*preludes, *(f"{call.args[0].value}()" for _, call in calls)])
        self.names = {*re.findall(r"#\s*define\s+(\w+)", text), *re.findall(r"(\w+)\s*[(<]", text)}
        """Its macros and functions, which the kernels' variables must leave alone."""
