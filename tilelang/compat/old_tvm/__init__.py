"""The names of older TVM that TileLang programs use.

Importing this adds them. Nothing that TVM defines is replaced, so only code that would have raised sees a difference.
"""

from __future__ import annotations

import sys
from typing import Any

import tvm
from tvm import tirx

from tilelang.compat.old_tvm import stmt_functor
from tilelang.ir import nodes as ir
from tilelang.ir.pickling import reduce_node


class _PrimFuncWithBufferMap(ir.PrimFunc):
    """A function's buffers are now its parameters. They used to be in a map, keyed by handles."""

    def __init__(self, params: Any, *args: Any, buffer_map: Any, **kwargs: Any) -> None:
        super().__init__([(buffer_map or {}).get(param, param) for param in params], *args, **kwargs)

    def __reduce__(self) -> Any:
        return reduce_node(self)


def _new_function(cls: type, *args: Any, **kwargs: Any) -> Any:
    return super(ir.PrimFunc, cls).__new__(_PrimFuncWithBufferMap if "buffer_map" in kwargs else cls)


def _missing_attribute(expr: Any, name: str) -> Any:
    if name == "dtype" and ir.is_expr(expr):
        return tvm.DataType(ir.dtype_of(expr))
    return object.__getattribute__(expr, name)


def _add_old_names() -> None:
    modules = {"tvm.tir": tirx, "tvm.arith": tvm.sym}
    modules |= {f"tvm.tir.{name}": getattr(tirx, name) for name in ("op", "expr", "stmt", "buffer", "function")}
    modules |= {f"tvm.{name}.stmt_functor": stmt_functor for name in ("tir", "tirx")}
    for name, module in modules.items():
        sys.modules.setdefault(name, module)
    names = [(tvm, "tir", tirx), (tvm, "arith", tvm.sym), (tirx, "Call", ir.Call), (tirx, "StringImm", ir.StringImm)]
    names += [(owner, "PrimExpr", tvm.ir.Expr) for owner in (tvm.ir, tirx, tirx.expr)]
    names += [(tirx.op, "Op", tvm.ir.Op), (tirx, "SizeVar", ir.Var), (tirx, "stmt_functor", stmt_functor)]
    names += [
        (tvm.ir.expr.ExprWithOp, "__getattr__", _missing_attribute),
        (ir.PrimFunc, "__new__", staticmethod(_new_function)),
        (ir.PrimFunc, "buffer_map", property(lambda func: {item: item for item in func.params if ir.is_buffer(item)})),
    ]
    for owner, name, value in names:
        if name not in vars(owner):
            setattr(owner, name, value)
    # Programs fetch these by name.
    for name in ("max_nan", "min_nan", "pack_b16"):
        ir.op(name, True)
    for name in ("ptx_stmatrix", "tma_store"):
        ir.op(name, False)


_add_old_names()
