"""The part of a tile's region that lies inside its tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilelang.ascend import tiles
from tilelang.ir import nodes as ir
from tilelang.ir.facts import Facts
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region


def decided(facts: Facts, condition: Expr) -> Expr:
    """The condition, as a constant if it is known."""
    return ir.as_expr(condition) if isinstance(condition, bool) else ir.cast(facts.simplify(condition), "bool")


@dataclass(frozen=True, eq=False)
class Window:
    """`skips`, `counts` and `strides` have one entry for each of the region's non-unit dims."""

    bindings: list[Stmt]
    """They name the bounds, and must come first."""
    origin: Region
    skips: list[Expr]
    """Where in the tile the tensor begins."""
    counts: list[Expr]
    strides: list[Expr]
    exists: Expr
    is_whole: Expr


def clip(facts: Facts, region: Region, shape: Sequence[Expr], last_is_nonnegative: bool = False) -> Window:
    """The window of a tile of `shape` whose place in a tensor is `region`."""
    bindings: list[Stmt] = []

    def named(value: Expr, suffix: str) -> Expr:
        value = facts.simplify(value)
        if isinstance(value, int) or type(value) is ir.Var:
            return value
        var = ir.variable(f"{region.buffer.name}_{suffix}", ir.dtype_of(value))
        bindings.append(ir.Bind(var, value))
        facts.bind_value(var, value)
        return var

    starts, sizes, strides = list(region.starts), ir.shape_of(region.buffer), ir.strides_of(region.buffer)
    counts: list[Expr] = []
    skips, exists, whole = [], [], []
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if dim not in region.axes:
            exists += [] if facts.is_nonnegative(start) else [start >= 0]
            exists += [] if facts.is_less(start, size) else [start < size]
            continue
        extent, is_last = shape[len(counts)], dim == region.axes[-1]
        skip: Expr = 0
        if not (facts.is_nonnegative(start) or (is_last and last_is_nonnegative)):
            start = ir.maximum(start, 0 - extent)  # So that the differences below cannot overflow.
            skip = named(ir.maximum(0 - start, 0), "skip")
            starts[dim] = ir.maximum(starts[dim], 0)
        end = extent
        for limit in (region.extents[dim], size - start):
            end = end if facts.proves(end <= limit) else ir.minimum(end, limit)
        count = named(end - skip, "columns" if is_last else "rows")
        exists += [] if facts.proves(end > skip) else [count > 0]
        whole += [] if facts.proves(end - skip >= extent) else [count >= extent]
        skips.append(skip)
        counts.append(count)
    origin = tiles.point(region.buffer, starts)
    in_tensor, filled = (ir.all_of(decided(facts, test) for test in tests) for tests in (exists, whole))
    pitches = [strides[dim] for dim in region.axes]
    return Window(bindings, origin, skips, counts, pitches, in_tensor, ir.all_of([in_tensor, filled]))
