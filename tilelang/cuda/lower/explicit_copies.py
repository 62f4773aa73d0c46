"""The program's own TMA and cluster copies: by the copy engine where it can, and by threads where not."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilelang.cuda.analysis.contiguity import Contiguity
from tilelang.cuda.arch import WARP
from tilelang.cuda.expand.expand_copies import move_element, safe_value
from tilelang.cuda.lower import tma
from tilelang.cuda.lower.descriptors import BoxCopy
from tilelang.cuda.lowering import Lowering, device
from tilelang.cuda.memory.barriers import can_synchronise
from tilelang.cuda.memory.lock_step import group_barrier
from tilelang.cuda.memory.shared_memory import BULK_ALIGNMENT, alignment_of
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.explicit import BulkCopy, ClusterCopy
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest, parallel, window_of
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout import SharedLayout
from tilelang.transform.context import Context
from tilelang.transform.empty_work import is_empty


@dataclass(frozen=True, eq=False)
class LeaderCopy(BulkCopy):
    """One thread gives the tile to the engine or, unless `fits`, moves the elements itself."""

    names = ("leader_copy",)
    scalars = ("barrier", "fits")
    fits: Expr = None
    has_engine: bool = True
    follows_stores: bool = False
    """Whether the kernel's own ordinary accesses may have touched the window."""

    def accesses(self) -> list[Access]:
        return [self.src.read(self.has_engine), self.dst.write(asynchronous=self.has_engine)]

    def lower(self, at: Lowering) -> list[Stmt]:
        span, shape, element = self.span, self.tile.shape, ir.variable("element")
        count = math.prod(ir.maximum(extent, 0) for extent in shape)
        move = _move(self, ir.unflatten(element, shape), at.kernel, at.facts)
        by_hand = [ir.loop(element, count, move, span=span, keep_rolled=self.has_engine or None)]
        by_hand += [device("fence_proxy_async", span=span)] if self.has_engine and self.is_load else []
        work = [ir.when(self.fits, self.by_engine(at) if ir.static(self.fits) != 0 else [], by_hand, span)]
        work += [device("tma_store_commit", span=span)] if self.has_engine and not self.is_load else []
        has_whole_warps = self.has_helpers and not (self.leader | at.group.count) % WARP
        if self.is_load and has_whole_warps and ir.static(self.fits) == 1:
            # Under a test of the thread's index, ptxas puts a loop over the lanes around each of the engine's copies.
            elected = ir.when(ir.call("elect_one", [], "bool"), work, span=span)
            return [ir.when(ir.equals(at.block_warp, self.leader // WARP), [elected, device("sync_warp")], span=span)]
        distance = at.kernel.thread_var - self.leader
        return [ir.when(ir.equals(distance % self.leader_scope if self.leader_scope else distance, 0), work, span=span)]

    def by_engine(self, at: Lowering) -> list[Any]:
        span, kernel = self.span, at.kernel

        def boxes(mask: int) -> list[Stmt]:
            copy = tma.EngineCopy(self.src, self.dst, self.barrier, mask, span=span)
            return copy.replace(eviction_policy=self.eviction_policy).lower(at)

        result = [device("fence_global_proxy_async", span=span)] if self.follows_stores else []
        if not self.is_load:
            return [*result, boxes(0)]
        result.append(device("mbarrier_expect", self.barrier, self.tile.bytes, span=span))
        mask = self.cluster_mask
        if not mask & (mask - 1):
            return [*result, boxes(0)]
        # The first block of the mask fetches for the others, and blocks outside it fetch for themselves.
        rank = ir.call("cluster_rank", [], "int32")
        is_outside = ir.equals((ir.as_expr(mask) >> rank) & 1, 0)
        alone = ir.when(is_outside, boxes(0)) if mask + 1 < 1 << math.prod(kernel.cluster or ()) else []
        return [*result, ir.when(ir.equals(rank, (mask & -mask).bit_length() - 1), boxes(mask), alone)]


def _move(op: BulkCopy, at: Sequence[Expr], kernel: Kernel, facts: Facts) -> Stmt:
    return move_element(ops.Copy(op.src, op.dst, "dst" if op.is_load else "src", span=op.span), at, kernel, facts)


def through_owner(region: Region, kernel: Kernel, facts: Facts) -> Region:
    """A region of a reshaped shared buffer as one of its owner, if it is one, so that the owner may be swizzled."""
    owner = None if region.buffer in kernel.safe_values else kernel.views.get(region.buffer)
    if owner is None or region.space != ir.SHARED or ir.dtype_of(owner) != region.dtype or not region.shape:
        return region
    nest = Nest.build(region.shape, lambda *_: None)
    for var, extent in nest.ranges.items():
        facts.bind_range(var, extent)
    strides = ir.strides_of(region.buffer)
    offset = sum(index * stride for index, stride in zip(region.indices(nest.vars), strides, strict=True))
    indices = [ir.as_expr(facts.simplify(index)) for index in ir.unflatten(offset, ir.shape_of(owner))]
    return window_of(owner, indices, nest, facts) or region


class CopyPlanner:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context, self.facts = kernel, context, kernel.facts()
        self.has_engine: bool = context.machine.has_tma
        self.ordinary = [access for access in effects_of(kernel.body).accesses if not access.asynchronous]

    def obstacle(self, op: BulkCopy) -> str:
        tile, window, kernel = op.tile, op.window, self.kernel
        if not self.has_engine:
            return f"{self.context.machine.name} has none"
        if tile.dtype != window.dtype or tile.steps or window.steps:
            return "it converts or skips elements"
        if not all(isinstance(extent, int) and extent > 0 for extent in tile.shape):
            return "the tile's shape is not static"
        # Where the window starts in its row is tested at run time.
        from_row_start = dataclasses.replace(window, starts=(*window.starts[:-1], window.starts[-1] * 0))
        found = tma.tensor_obstacle(from_row_start, kernel, self.context, self.facts)
        layout = tma.layout_of(kernel, tile)
        is_aligned = alignment_of(kernel, kernel.storage(tile.buffer)) >= BULK_ALIGNMENT
        if not found and not (isinstance(layout, SharedLayout) and is_aligned and tma.box_of(tile, layout)):
            return tma.NO_BOXES
        return found

    def fits(self, op: BulkCopy) -> Expr:
        """The engine's demands on run-time values, without those that are proved."""
        tile, window, layout, facts = op.tile, op.window, tma.layout_of(self.kernel, op.tile), self.facts
        per_chunk, row, start = 16 // dtypes.size(tile.dtype), ir.shape_of(window.buffer)[-1], window.starts[-1]
        multiples = [(start, per_chunk), *tma.tile_alignments(tile, layout)]
        tests = [ir.equals(value % factor, 0) for value, factor in multiples if not facts.is_multiple(value, factor)]
        tests += [ir.equals(a, b) for a, b in zip(tile.shape, window.shape, strict=True)]
        tests += [ir.And(ir.as_expr(start > -(2**31)), ir.as_expr(start < 2**31))] * (ir.dtype_of(start) != "int32")
        if not op.is_load:
            tests.append(tma.can_store_at(window, facts))
            # The engine clips a store at the next 16 bytes, not at the row's end.
            tests.append(ir.Or(ir.equals(row % per_chunk, 0), ir.as_expr(start + tile.shape[-1] <= row)))
        elif safe_value(window, tile, self.kernel) is not None:
            # The engine can only fill with zeros.
            corners = window.starts, window.indices([extent - 1 for extent in tile.shape])
            tests += [facts.inside(window.buffer, corner) for corner in corners]
        return ir.all_of(map(facts.simplify, tests))

    def follows_stores(self, op: BulkCopy | BoxCopy) -> bool:
        touched = self.kernel.storages(access.buffer for access in self.ordinary if access.is_write or not op.is_load)
        return self.kernel.storage(op.window.buffer) in touched

    def bulk(self, op: BulkCopy, group: Group) -> list[Stmt]:
        kernel, span, tile = self.kernel, op.span, op.tile
        obstacle = self.obstacle(op)
        fits = ir.as_expr(False) if obstacle else ir.as_expr(self.fits(op))
        leader = LeaderCopy(**vars(op), fits=ir.cast(fits, "bool"), has_engine=self.has_engine)
        if ir.static(fits) != 0:
            self.context.assume_alignment(kernel, op.window.buffer, 16 // dtypes.size(tile.dtype))
            self.context.decide(span, "tma_copy: TMA" + ("" if ir.static(fits) else f", when {fits}"))
            return [leader.replace(follows_stores=self.follows_stores(op)).to_stmt()]
        self.context.decline(span, "tma_copy: no TMA", obstacle or "the tile or the window is misaligned or cut")
        if not op.has_helpers or not (can_synchronise(group) or group == kernel.all_threads):
            return [leader.to_stmt()]
        # The program orders only the leader, so the barriers extend that to the threads that help it.
        moves = parallel(tile.shape, lambda *at: _move(op, at, kernel, self.facts), span, disable_tma=True)
        commit = [] if op.is_load else [device("commit_stores", span=span)]
        return [group_barrier(span), moves, group_barrier(span), *commit]

    def across_cluster(self, op: ClusterCopy, group: Group) -> list[Stmt]:
        span, shape = op.span, op.src.shape or (1,)
        contiguity = Contiguity(self.kernel, self.context, self.facts)
        width = min(
            contiguity.width(side.buffer, side.starts[-1], shape[-1])
            if isinstance(shape[-1], int) and ir.same(side.extents[-1], shape[-1]) and not side.steps
            else 1
            for side in (op.src, op.dst)
        )

        def send(*at: Expr) -> Stmt:
            offsets = [*at[:-1], at[-1] * width][: len(op.src.shape)]
            pointers = ir.address(op.dst.load(offsets), "w", width), ir.address(op.src.load(offsets), "r", width)
            size = width * dtypes.size(op.src.dtype)
            return device("move_to_block", *pointers, op.rank, template=(size,), span=span)

        result = [] if is_empty(shape) else [parallel((*shape[:-1], shape[-1] // width), send, span)]
        result.append(device("fence_cluster", span=span))
        if op.barrier is not None:
            arrive = device("mbarrier_arrive_in_block", op.barrier, op.rank, span=span)
            result += [group_barrier(span), ir.when(ir.equals(self.kernel.thread_var, group.start), arrive, span=span)]
        return result

    def visit(self, stmt: Stmt, group: Group) -> Any:
        op = ops.tile_op(stmt)
        if isinstance(op, BoxCopy):
            return op.replace(follows_stores=self.follows_stores(op)).to_stmt()
        if not isinstance(op, BulkCopy | ClusterCopy):
            return None
        # The engine or another block may be at work on the tile at any time, so nothing shares its memory.
        self.kernel.pinned |= {self.kernel.storage((op.tile if isinstance(op, BulkCopy) else op.dst).buffer)}
        return self.bulk(op, group) if isinstance(op, BulkCopy) else self.across_cluster(op, group)
