"""What the expansions of all tile operations work with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import add, mul
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context
from tilelang.transform.forward_tiles import SCAN_REGISTERS


@dataclass(frozen=True, eq=False)
class Expander:
    kernel: Kernel
    context: Context
    facts: Facts
    group: Group
    span: Span
    """Of the operation being expanded."""

    def temporary(
        self, like: Region, suffix: str, shape: Sequence[int], dtype: str, space: str = ir.FRAGMENT
    ) -> Region:
        buffer = self.kernel.allocate(f"{like.buffer.name}_{suffix}", shape or [1], dtype, space)
        self.kernel.declared_at[buffer] = self.span
        return Region.whole(buffer)

    def is_plain_fragment(self, region: Region) -> bool:
        return region.space == ir.FRAGMENT and region.is_whole and region.buffer not in self.kernel.views

    def may_overlap(self, a: Region, b: Region) -> bool:
        """Whether the regions may share elements other than at equal positions."""
        return self.kernel.may_alias(a.buffer, b.buffer) and self.facts.may_cross(a, b)

    def assign(self, dst: Region, value: Callable[..., Expr], axes: Sequence[int] | None = None) -> Stmt:
        """Loops that set each element of `dst` to `value` of its offsets along `axes`; by default the non-unit dims."""
        shape = dst.shape if axes is None else [dst.extents[dim] for dim in axes]
        return loops_over(dst.space)(shape, lambda *at: dst.store(at, value(*at), self.span, axes), self.span)

    def define(self, temporary: Region, value: Callable[..., Expr]) -> Stmt:
        """The same, with an offset along every dim."""
        return self.assign(temporary, value, range(len(temporary.extents)))

    def moved(self, region: Region, axes: Sequence[int], space: str) -> tuple[Region, Stmt]:
        """A whole buffer with the region's `axes` as its dims, and the loop that fills it."""
        held = self.temporary(region, "tile", [region.extents[dim] for dim in axes], region.dtype, space)
        return held, self.define(held, lambda *at: region.load(at, axes))


class Chunks:
    """A shape cut into tiles, which are taken in turn: from the last along each dim that `is_backward`."""

    def __init__(self, shape: Sequence[Expr], tile: Sequence[int], facts: Facts, is_backward: Callable[[int], Expr]):
        self.counts = [facts.simplify(ir.ceildiv(extent, size)) for extent, size in zip(shape, tile, strict=True)]
        self.facts, self.reach, self.origin = facts, list(map(mul, self.counts, tile)), [0] * len(tile)
        self.steps: dict[int, Expr] = {}
        """A counter for each dim that has more than one tile."""
        for dim, count in enumerate(self.counts):
            if ir.static(count) != 1:
                self.steps[dim] = step = ir.variable("chunk", ir.dtype_of(count))
                self.origin[dim] = ir.choose(is_backward(dim), count - 1 - step, step) * tile[dim]

    def place(self, at: Sequence[Expr]) -> list[Expr]:
        """Of the element at these offsets in the current tile."""
        return list(map(add, self.origin, at))

    def within(self, at: Sequence[Expr], region: Region) -> Expr:
        return within(self.place(at), self.reach, region, self.facts)

    def loops(self, dims: Iterable[int], body: Any, span: Span) -> Any:
        for dim in sorted(dims, reverse=True):
            body = ir.loop(self.steps[dim], self.counts[dim], body, span=span)
        return body


def within(offsets: Sequence[Expr], tile: Sequence[Expr], region: Region, facts: Facts) -> Expr:
    """Whether the offsets into a tile lie within a region that may be shorter."""
    limits = zip(offsets, tile, region.shape, strict=True)
    return ir.all_of(offset < limit for offset, extent, limit in limits if not facts.proves(extent <= limit))


def serial_loops(extents: Sequence[Expr], body: Any, span: Span, independent: bool = True) -> Stmt:
    """Nested sequential loops in each thread around `body(*indices)`."""
    indices = [ir.variable("v", ir.dtype_of(extent)) for extent in extents]
    stmt = ir.seq(body(*indices))
    for index, extent in reversed(list(zip(indices, extents, strict=True))):
        kind = ir.ForKind.UNROLLED if isinstance(extent, int) and extent <= 128 else ir.ForKind.SERIAL
        stmt = ir.loop(index, extent, stmt, kind, span, independent=independent or None)
    return stmt


def loops_over(space: str) -> Callable[..., Stmt]:
    """The loops that write a buffer in this space: every thread must write all of its own local array."""
    return serial_loops if space == ir.LOCAL else parallel


def chunk_shape(shape: Sequence[Expr], threads: int) -> list[int]:
    """How much of a region is held in registers at a time."""
    if all(isinstance(extent, int) for extent in shape) and math.prod(shape) <= SCAN_REGISTERS * threads:
        return list(shape)
    tile, room = [], 32 * threads
    for extent in reversed(shape):
        tile.append(max(1, min(extent, room)) if isinstance(extent, int) else min(room, 8 * threads))
        room = max(1, room // tile[-1])
    return tile[::-1]
