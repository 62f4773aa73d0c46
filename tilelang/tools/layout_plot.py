"""Pictures of layouts."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilelang.errors import ToolchainError
from tilelang.layout import FragmentLayout, SharedLayout

_MOST_LABELS = 4096
_CORNER = 16, 32
_CELL_INCHES = 0.36
_OVERVIEW_INCHES = 6
_WARP = 32
_BANK_GROUPS = 8  # Of four banks each: what one 16-byte access covers.


@dataclass(frozen=True, eq=False)
class _Picture:
    title: str
    key: str
    """What the labels mean."""
    labels: np.ndarray
    colours: np.ndarray
    """A whole number for each element, which picks its colour."""
    legend: str


def _owners(threads: np.ndarray, labels: np.ndarray, title: str, key: str) -> _Picture:
    if threads.max() >= _WARP and threads.size <= _MOST_LABELS:
        return _Picture(title, key, labels, threads // _WARP, "warp")
    return _Picture(title, key, labels, threads, "thread")


def _picture(layout: Any) -> _Picture:
    if not hasattr(layout, "shape"):
        raise TypeError(f"Expected a layout, such as a value of kernel.get_layouts(), but got {type(layout).__name__}")
    shape = tuple(layout.shape)
    indices, size = list(np.indices(shape)), " x ".join(map(str, shape))
    if isinstance(layout, FragmentLayout):
        threads, registers = (np.broadcast_to(f(indices), shape) for f in (layout.first_owner, layout.register_of))
        copies = f", lowest of {layout.replicas} holders" if layout.replicas > 1 else ""
        labels = np.vectorize("T{}\nr{}".format)(threads, registers)
        return _owners(threads, labels, f"{size} fragment on {layout.threads} threads", f"T thread, r register{copies}")
    if isinstance(layout, SharedLayout):
        offsets = np.broadcast_to(layout.offset(indices), shape)
        manner = f"{layout.swizzle}-byte swizzle" if layout.swizzle else f"rows padded by {layout.padding}"
        banks = offsets * layout.element_bits // 128 % _BANK_GROUPS
        return _Picture(f"{size} shared tile, {manner}", "element offsets", offsets.astype(str), banks, "banks / 4")
    if hasattr(layout, "owners"):
        return _owners(layout.owners, np.vectorize("T{}".format)(layout.owners), f"{size} fragment", "T thread")
    return _Picture(f"{size} layout", "element offsets", layout.offsets.astype(str), layout.offsets, "offset")


def _colour(axes: Any, colours: np.ndarray, legend: str, colormap: str, **lines: Any) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap
    from matplotlib.ticker import MaxNLocator

    (rows, columns), count = colours.shape, int(colours.max()) + 1
    shades = ListedColormap(colormaps[colormap](np.linspace(0.1, 0.9, count)) * 0.75 + 0.25)
    edges = np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5
    mesh = axes.pcolormesh(*edges, colours, cmap=shades, vmin=-0.5, vmax=count - 0.5, **lines)
    axes.invert_yaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8], min_n_ticks=1))
    ticks = MaxNLocator(integer=True, min_n_ticks=1)
    axes.figure.colorbar(mesh, ax=axes, label=legend, aspect=min(2 * rows + 4, 36), ticks=ticks)


def plot_layout(
    layout: Any,
    save_directory: str | os.PathLike[str] | None = ".",
    name: str = "layout",
    colormap: str = "Spectral",
    verbose: bool = False,
    formats: str | Sequence[str] = "png",
) -> Any:
    """Draw which thread and register, or which offset and bank, holds each element, and return the figure.

    `layout` is a value of `kernel.get_layouts()`, a `T.Fragment` or a `T.Layout`. Leading dims are stacked as rows,
    and of more than 4096 elements only a corner is labelled. The picture is saved as `name` in each of `formats`,
    unless `save_directory` is None. `verbose` prints the paths.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ToolchainError("plot_layout needs matplotlib. Install it with `pip install matplotlib`.") from error
    picture = _picture(layout)
    rows, columns = math.prod(layout.shape[:-1]), layout.shape[-1]
    colours, labels = picture.colours.reshape(rows, columns), picture.labels.reshape(rows, columns)
    is_small = colours.size <= _MOST_LABELS and max(rows, columns) <= 256
    part = np.s_[:, :] if is_small else np.s_[: _CORNER[0], : _CORNER[1]]
    height, width = (extent * _CELL_INCHES for extent in colours[part].shape)
    widths = [max(width, 5) + 2] if is_small else [_OVERVIEW_INCHES, max(width, 5) + 2]
    figure = Figure((sum(widths), max(height, 1) + 1.2), layout="constrained")
    *overview, detail = figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0]
    for axes in overview:
        _colour(axes, colours, picture.legend, colormap)
        axes.set_title(picture.title, fontsize=10)
    _colour(detail, colours[part], picture.legend, colormap, edgecolors="white", linewidth=0.5)
    detail.set_title(f"{picture.title if is_small else 'Its corner'} ({picture.key})", fontsize=10)
    for (row, column), label in np.ndenumerate(labels[part]):
        detail.text(column, row, label, ha="center", va="center", fontsize=7, in_layout=False)
    suffixes = formats.replace("all", "png,pdf,svg").split(",") if isinstance(formats, str) else formats
    if save_directory is not None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        for suffix in suffixes:
            figure.savefig(path := Path(save_directory) / f"{name}.{suffix.strip()}", dpi=110)
            if verbose:
                print(path)
    return figure
