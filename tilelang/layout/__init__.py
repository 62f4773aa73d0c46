"""Layout algebra on plain integers: which thread, register or address holds each element."""

from tilelang.layout.fragment import FragmentLayout, Mode
from tilelang.layout.shared import SharedLayout, make_swizzled_layout

__all__ = ["FragmentLayout", "Mode", "SharedLayout", "make_swizzled_layout"]
