"""Helpers for outside toolchains."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "nvcc":
        raise AttributeError(f"tilelang.contrib has no `{name}`")
    return importlib.import_module("tilelang.contrib.nvcc")
