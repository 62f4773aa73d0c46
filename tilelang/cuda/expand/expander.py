"""What the expansions of all tile operations work with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context
from tilelang.transform.forward_tiles import SCAN_REGISTERS


class Expander:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel = kernel
        self.context = context
        self.facts = kernel.facts()
        self.span = kernel.span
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

    def chunks(self, shape: Sequence[Expr], tile: Sequence[int]) -> tuple[list[Expr], list[Expr]]:
        """Along each dim, a counter of tiles, or 0 if one is enough; and how many there are."""
        counts = [self.facts.simplify(ir.ceildiv(extent, size)) for extent, size in zip(shape, tile, strict=True)]
        return [0 if ir.static(count) == 1 else ir.variable("chunk", ir.dtype_of(count)) for count in counts], counts

    def moved(self, region: Region, axes: Sequence[int], space: str, span: Span) -> tuple[Region, Stmt]:
        """A whole buffer with the region's `axes` as its dims, and the loop that fills it."""
        shape = [region.extents[dim] for dim in axes]
        held = self.temporary(region, "tile", shape, region.dtype, space)
        loops = loops_over(space)
        return held, loops(shape, lambda *at: ir.store(held.buffer, at, region.load(at, axes), span), span)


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


def chunk_loops(steps: Sequence[Expr], counts: Sequence[Expr], body: Any, span: Span) -> list[Stmt]:
    """Sequential loops over those of `Expander.chunks`'s steps that are variables."""
    for step, count in reversed(list(zip(steps, counts, strict=True))):
        body = body if isinstance(step, int) else [ir.loop(step, count, body, span=span)]
    return list(body)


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
