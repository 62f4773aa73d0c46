"""Rough instruction counts for one thread, by which layouts are compared."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilelang.cuda.arch import WARP
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Stmt
from tilelang.layout import FragmentLayout

_BARRIER = 16
_UNCOALESCED = 8


def trip_counts(root: Stmt, unknown: int = 8) -> dict[Stmt, int]:
    """How often each statement outside parallel loops runs, if a loop of a run-time length has `unknown` trips."""
    counts, stack = {}, [(root, 1)]
    while stack:
        stmt, count = stack.pop()
        counts[stmt] = count
        if type(stmt) in (ir.For, ir.While):
            count *= (type(stmt) is ir.For and ir.static(stmt.extent)) or unknown
        stack += [] if is_parallel(stmt) else [(child, count) for child in walk.children(stmt)]
    return counts


def loop_cost(layout: FragmentLayout, vectors: Mapping[int, int]) -> int:
    """`vectors` has the dims along which the loop's memory is contiguous, with the elements of a vector."""
    for dim, width in list(vectors.items())[:1]:
        in_warp = 1
        for place, mode in enumerate(layout.dims[dim]):
            if mode.stride >= WARP if mode.is_thread else place:
                break
            in_warp *= mode.size
        if in_warp < min(2 * width, layout.shape[dim]):
            return _UNCOALESCED * layout.registers
    return layout.registers


def staging_cost(fragment: FragmentLayout) -> int:
    return 2 * (fragment.registers + _BARRIER)


def collective_cost(source: FragmentLayout, dim: int) -> int:
    """Of a reduction or a scan along `dim`."""
    across = [mode for mode in source.dims[dim] if mode.is_thread]
    shuffles = source.without_dim(dim).registers * (math.prod(mode.size for mode in across) - 1).bit_length()
    return source.registers + 2 * shuffles + 2 * _BARRIER * any(mode.stride * mode.size > WARP for mode in across)
