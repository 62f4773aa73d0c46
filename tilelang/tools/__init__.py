"""Tools for looking at what the compiler did."""

from tilelang.tools.layout_plot import plot_layout

__all__ = ["plot_layout"]
