"""Layout algebra on plain integers: which thread, register or address holds each element."""

import importlib
from typing import Any

from tilelang.layout.fragment import FragmentLayout, Mode
from tilelang.layout.shared import SharedLayout, make_swizzled_layout

__all__ = ["FragmentLayout", "Mode", "SharedLayout", "make_swizzled_layout"]


def __getattr__(name: str) -> Any:
    """TileLang programs import the layouts that they write from here."""
    if name in ("Layout", "Fragment") or name.startswith("make_"):
        return getattr(importlib.import_module("tilelang.language.layouts"), name)
    raise AttributeError(f"tilelang.layout has no `{name}`")
