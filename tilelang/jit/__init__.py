"""Joins the front end to the back ends: `compile`, `lower` and the `jit` decorator."""

import sys
from types import ModuleType
from typing import Any

from tilelang.jit.function import JITFunction, jit
from tilelang.jit.kernel import JITKernel, compile, lower

__all__ = ["JITFunction", "JITKernel", "compile", "jit", "lower"]


class _CallableModule(ModuleType):
    """`tilelang.jit` is both this package and the decorator."""

    __call__: Any = staticmethod(jit)


sys.modules[__name__].__class__ = _CallableModule
