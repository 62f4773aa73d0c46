"""Keeping `torch.compile` and its fake tensors out of the compiler."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._guards import TracingContext, tracing
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def is_traced() -> bool:
    """Whether any stage of `torch.compile` is running. In torch 2.11, `is_compiling` holds only under Dynamo."""
    return torch.compiler.is_compiling() or TracingContext.try_get() is not None


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like `torch.compiler.disable`, but without importing Dynamo, which takes a second."""
    disabled: Callable[_Arguments, _Result] | None = None

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        nonlocal disabled
        if disabled is None and "torch._dynamo" in sys.modules:
            disabled = torch.compiler.disable(function)
        modes = contextlib.nullcontext() if _get_current_dispatch_mode() is None else _disable_current_modes()
        # `torch.load` finds the fake mode through the tracing context too, and then reads no data.
        with modes, tracing(None):
            return (function if disabled is None else disabled)(*args, **kwargs)

    return call
