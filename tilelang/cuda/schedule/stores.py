"""Which stores of accumulators the copy engine makes, and what orders them against the tensor's other accesses."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.contiguity import can_add_vectors
from tilelang.cuda.analysis.producer import pipelined_loops
from tilelang.cuda.analysis.tile_stores import TileStore, has_accumulators, unguarded
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.arch import WARP
from tilelang.cuda.lower import tma
from tilelang.cuda.lower.bulk_stores import BulkStore
from tilelang.cuda.lower.guards import ends_on_vector
from tilelang.cuda.lower.wide_copies import WideCopy, has_blocks, is_wide
from tilelang.cuda.lowering import device
from tilelang.cuda.memory.budget import Option
from tilelang.cuda.memory.lock_step import group_barrier
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.facts import Facts
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nest import Nest, direct_effects, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region
from tilelang.layout import SharedLayout
from tilelang.layout.matrix import TILE_ROWS, warp_grid
from tilelang.transform.context import Context
from tilelang.transform.forward_tiles import forward_copies

_MAX_SLOTS = 4
_GAIN, _GAIN_PER_SLOT = 1.03, 0.003


def has_engine_stores(context: Context) -> bool:
    switches = PassConfigKey.TL_DISABLE_TMA_LOWER, PassConfigKey.TL_DISABLE_TMA_STORE
    return context.machine.has_tma and context.machine.has_stmatrix and not any(map(context.on, switches))


def _window_obstacle(window: Region, is_summed: bool, kernel: Kernel, context: Context, facts: Facts) -> str:
    size = dtypes.size(window.dtype)
    if not (can_add_vectors(window.buffer) if is_summed else size <= 4) or len(window.axes) != 2 or window.steps:
        return "it is not a matrix of a type that the engine takes"
    if not ends_on_vector(window.buffer, 16 // size, facts):
        return "the tensor's rows do not end at multiples of 16 bytes"
    return tma.tensor_obstacle(window, kernel, context, facts)


def forward_tiles(kernel: Kernel, context: Context) -> None:
    """Drop the program's own trips through shared memory where the compiler has a better way."""
    if context.on(PassConfigKey.TL_DISABLE_TILE_FORWARDING):
        return
    has_gemm, loops, facts = bool(ops.find(kernel.body, ops.Gemm)), pipelined_loops(kernel), kernel.facts()
    in_stages = {buffer for loop in loops if ir.attrs_of(loop)["num_stages"] > 1 for buffer in effects_of(loop).writes}

    def replacement(copy: ops.Copy, tile: Buffer) -> Stmt | None:
        if not has_gemm:
            # A pipelined load needs its shared tile to run ahead, and can convert only on its way out of it.
            is_load, dtype = bool(loops) and copy.src.space == ir.GLOBAL, copy.src.dtype
            if is_load and dtype == ir.dtype_of(tile):
                return None
            widens = 8 <= dtypes.bits(dtype) < dtypes.bits(ir.dtype_of(tile))
            if is_load and widens and tile in in_stages and copy.src.buffer not in kernel.safe_values:
                narrow = Region.whole(kernel.allocate(tile.name, ir.shape_of(tile), dtype, ir.SHARED))
                return ir.seq(copy.replace(dst=narrow).to_stmt(), copy.replace(src=narrow).to_stmt())
            return copy.to_stmt()
        if copy.src.space == ir.GLOBAL or copy.disable_tma or not ir.same(copy.src.shape, copy.dst.shape):
            return None
        is_possible = has_engine_stores(context) and ir.static(tma.can_store_at(copy.dst, facts)) == 1
        return copy.to_stmt() if is_possible and not _window_obstacle(copy.dst, False, kernel, context, facts) else None

    forward_copies(kernel, replacement)


@dataclass(frozen=True, eq=False)
class _Store:
    tile: TileStore
    test: Expr
    """Holds in the tiles of which the loop stores all."""
    staging: Buffer
    before: list[Stmt | None]
    after: list[Stmt]


class EngineStores:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context = kernel, context
        self.stores: dict[Stmt, _Store] = {}
        self.stagings: dict[tuple[Group, str, int, int], Buffer] = {}
        self.matches: dict[Stmt, tuple[TileStore, Expr]] = {}
        if not has_accumulators(kernel):
            return
        self.facts, self.uniformity = kernel.facts(), Uniformity(kernel)
        self.groups = dict(statements_by_group(kernel.body, kernel.all_threads))
        self.places = {stmt: place for place, stmt in enumerate(self.groups)}
        loops = (stmt for stmt in walk.outermost(kernel.body, ir.is_loop) if ir.is_loop(stmt) and not is_parallel(stmt))
        self.loops = {stmt: loop for loop in loops for stmt in walk.substatements(loop)}
        """The outermost loop around each statement that is in one."""
        self.users: dict[Any, list[Stmt]] = defaultdict(list)
        self.releases = [stmt for stmt in self.groups if direct_effects(stmt).has(Effect.RELEASES)]
        for stmt in self.groups:
            for storage in kernel.storages(direct_effects(stmt).touched):
                self.users[storage].append(stmt)
        self.matches = {stmt: found for stmt in self.groups if (found := self.match(stmt))}
        for stmt, (tile, test) in self.matches.items() if has_engine_stores(context) else ():
            store = self.plan(stmt, tile, test)
            if isinstance(store, str):
                context.decline(stmt.span, "store: no TMA", store)
            else:
                self.stores[stmt] = store

    def match(self, stmt: Stmt) -> tuple[TileStore, Expr] | None:
        """The store that a loop makes, and the test for the tiles in which it makes all of it."""
        nest = Nest.match(stmt)
        if nest is None or nest.attrs.get("disable_tma") or "layout" not in nest.attrs:
            return None
        if ir.GLOBAL not in map(ir.space_of, effects_of(stmt).writes) or not warp_grid(nest.attrs["layout"]):
            return None
        whole, is_whole = unguarded(nest, self.kernel, self.facts)
        tile = TileStore.match(whole, ir.GLOBAL, self.facts, self.uniformity)
        if tile is None and has_engine_stores(self.context):
            self.context.decline(stmt.span, "store: no TMA", "it does not fill one window in whole strips of 16 rows")
        return (tile, ir.all_of([is_whole, tma.can_store_at(tile.window, self.facts)])) if tile else None

    def plan(self, stmt: Stmt, tile: TileStore, test: Expr) -> _Store | str:
        window, group = tile.window, self.groups[stmt]
        swizzle = math.gcd(tile.columns * dtypes.size(window.dtype), 128)
        if obstacle := _window_obstacle(window, tile.is_summed, self.kernel, self.context, self.facts):
            return obstacle
        if swizzle < 32:
            return "a warp's part of a row is not a multiple of 32 bytes"
        if ir.static(test) != 1 and not self.can_branch_on(test):
            return "the threads cannot tell together whether the tile is whole"
        others = [other for other in self.users[self.kernel.storage(window.buffer)] if self.may_meet(stmt, other)]
        if any(not group.contains(self.groups[other]) or effects_of(other).has(Effect.CONTROLS) for other in others):
            return "other threads or the program's own copies use the tensor"
        # The engine orders its stores neither with each other nor with the threads' accesses.
        fence, wait = device("fence_global_proxy_async"), device("tma_store_wait", template=(0,))
        earlier = [other for other in others if other.same_as(stmt) or self.can_follow(other, stmt)]
        later = [other for other in self.releases + others if self.can_follow(stmt, other)]
        # If only the engine's next store from here can follow, that one does the waiting.
        is_alone = ir.static(test) == 1 and self.count_accesses(stmt, window) == 1 and set(later) <= {stmt}
        before = [wait if is_alone else None, fence, group_barrier()] if earlier else []
        after = [wait, fence, group_barrier()] if later and (not is_alone or self.releases) else []
        panel = swizzle // dtypes.size(window.dtype)
        key = group, window.dtype, panel, tile.layout.registers // (panel // 2)
        if key not in self.stagings:
            shape = (group.count // WARP, TILE_ROWS, panel)
            layout = SharedLayout(shape, dtypes.bits(window.dtype), swizzle)
            self.stagings[key] = self.kernel.allocate("staging", shape, window.dtype, ir.SHARED, layout)
        return _Store(tile, test, self.stagings[key], before, after)

    def can_follow(self, first: Stmt, second: Stmt) -> bool:
        share_loop = first in self.loops and self.loops[first].same_as(self.loops.get(second))
        return share_loop or self.places[first] < self.places[second]

    def count_accesses(self, stmt: Stmt, window: Region) -> int:
        effects, storage = direct_effects(stmt), self.kernel.storage
        return sum(storage(access.buffer) in {storage(window.buffer)} for access in effects.accesses)

    def may_meet(self, stmt: Stmt, other: Stmt) -> bool:
        """Whether the order of this store and another use of its tensor, or its own other uses, could show."""
        tile, storage = self.matches[stmt][0], self.kernel.storage(self.matches[stmt][0].window.buffer)
        count = self.count_accesses(other, tile.window)
        added = map(ops.added_element, walk.substatements(other) if is_parallel(other) else [other])
        if tile.is_summed and count == sum(x is not None and self.kernel.storage(x.source) in {storage} for x in added):
            return False
        if count > 1 or other not in self.matches or stmt in self.loops or other in self.loops:
            return True
        windows = tile.window, self.matches[other][0].window
        is_fixed = all(walk.is_pure(start) for window in windows for start in window.starts)
        return not other.same_as(stmt) and not (is_fixed and self.facts.are_apart(*windows))

    def can_branch_on(self, test: Expr) -> bool:
        """Whether the test may hold, and all threads find the same whenever they evaluate it."""
        read = expression_effects(test).reads
        may_change = ir.in_space(read, ir.FRAGMENT) or any(map(self.kernel.may_change, ir.in_space(read, ir.GLOBAL)))
        return ir.static(test) is None and not may_change and not self.uniformity.varies(test)

    def options(self) -> list[list[Option]]:
        """For each staging buffer, the numbers of slots that divide a warp's strips, and last none."""
        ladders = []
        for (*_, chunks), staging in self.stagings.items():
            counts = [count for count in range(_MAX_SLOTS, 0, -1) if chunks % count == 0]
            ladders.append([*(Option(_GAIN + _GAIN_PER_SLOT * count, {staging: count}) for count in counts), Option()])
        return ladders

    def apply(self) -> None:
        """Needs the slots that the budget gave."""
        self.kernel.body = walk.rewrite_statements(self.kernel.body, self.rewritten)

    def rewritten(self, stmt: Stmt) -> Any:
        store, span = self.stores.get(stmt), stmt.span
        if store is None:
            return self.widened(stmt) if is_parallel(stmt) else None
        if store.staging not in self.kernel.stages:
            self.context.decline(span, "store: no TMA", "shared memory is short")
            return self.widened(stmt)
        tile, slots, is_certain = store.tile, self.kernel.stages[store.staging], ir.static(store.test) == 1
        self.context.assume_alignment(self.kernel, tile.window.buffer, 16 // dtypes.size(tile.window.dtype))
        what, where = "atomic add" if tile.is_summed else "store", "" if is_certain else ", in tiles that are whole"
        self.context.decide(span, f"{what}: TMA, from {slots} staging slots per warp{where}")
        compute, result = tile.into_registers(self.kernel)
        # The barriers do not count the store's accesses, so what its place is read from is read by a statement.
        starts = [
            start if walk.is_pure(start) else ir.variable("start", ir.dtype_of(start)) for start in tile.window.starts
        ]
        reads = [ir.Bind(new, old, span) for new, old in zip(starts, tile.window.starts, strict=True) if new is not old]
        window = dataclasses.replace(tile.window, starts=tuple(starts))
        op = BulkStore(result, window, tile.warps, store.staging, tile.is_summed, bool(store.after), span=span)
        plain = None if is_certain else walk.with_fresh_variables(stmt)
        return ir.when(store.test, [compute, store.before, reads, op.to_stmt(), store.after], plain, span)

    def widened(self, stmt: Stmt) -> Any:
        if stmt not in self.matches:
            return stmt
        tile, test = self.matches[stmt]
        # Lanes then store one another's elements, which only a barrier would order with other uses of the tensor.
        is_alone = self.users[self.kernel.storage(tile.window.buffer)] == [stmt] and not self.releases
        is_plain = ir.static(test) == 1 and not tile.is_summed and (stmt in self.stores or is_alone)
        if not (is_plain and has_blocks(tile.layout) and is_wide(tile.window, self.kernel, self.context, self.facts)):
            return stmt
        compute, result = tile.into_registers(self.kernel)
        return [compute, WideCopy(result, tile.window, span=stmt.span).to_stmt()]
