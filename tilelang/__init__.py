"""An independent compiler for the TileLang tile language.

The compiler, and TVM with it, is imported on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tilelang.config import PassConfigKey
from tilelang.math import cdiv, next_power_of_2

if TYPE_CHECKING:
    import tvm

    from tilelang.jit import JITKernel, compile, jit, lower

__version__ = "0.1.16+independent.1"
__all__ = ["JITKernel", "PassConfigKey", "cdiv", "compile", "jit", "lower", "next_power_of_2", "tvm"]

_HOMES = {"JITKernel": "tilelang.jit", "compile": "tilelang.jit", "lower": "tilelang.jit"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    module = "tvm" if name == "tvm" else f"tilelang.{name}"
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise AttributeError(f"tilelang has no `{name}`") from None
