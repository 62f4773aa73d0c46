"""Which loads of shared tiles can start early, and who makes them: a producer, or the threads."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.contiguity import Contiguity
from tilelang.cuda.analysis.occupancy import Occupancy
from tilelang.cuda.analysis.producer import pipelined_loops, producer_obstacle
from tilelang.cuda.arch import REGISTERS_PER_SM
from tilelang.cuda.lower import im2col, tma
from tilelang.cuda.lower.wide_copies import WideCopy
from tilelang.cuda.tiling.gemm_costs import stages_for_step
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts
from tilelang.ir.intrinsics import SYNCHRONISES, Effect
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nest import Nest, direct_effects, is_parallel, window_of
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context
from tilelang.transform.liveness import Lifetime
from tilelang.transform.slicing import Slicer

Lives = Mapping[Buffer, Sequence[Lifetime]]
_STREAMED_BYTES = 32 << 20
_WORTH_PREFETCHING = 8192
_MAX_BOXES = 64
_MANY_BLOCKS = 4
_EXPOSED = "the threads convert an operand as they load it, which only more resident blocks can hide"
_COMPUTED = "it depends on values that the block computes or on tensors that may change"


def reads_tensors(stmts: Any) -> bool:
    return any(ir.space_of(buffer) == ir.GLOBAL for buffer in effects_of(ir.seq(stmts)).reads)


def awaits_loads(lives: Lives, facts: Facts) -> bool:
    """Whether the threads compute a gemm's operand in a pipelined loop, from a window of a tensor."""
    staged = (life for own in lives.values() for life in own if life.stages > 1)
    operands = (life for life in staged if any(isinstance(ops.tile_op(user), ops.Gemm) for user in life.users))
    fills = (fill for life in operands for fill in life.fills if Nest.match(fill) and not is_plain_load(fill))
    return any(window is not None for fill in fills for window in _windows_read(fill, facts))


class EngineLoads:
    """The buffers all of whose fills a producer can make: by TMA, or as a warp group that gathers by `cp.async`."""

    def __init__(self, kernel: Kernel, context: Context, lives: Lives) -> None:
        self.kernel, self.context, self.facts = kernel, context, kernel.facts()
        self.lives: dict[Buffer, Sequence[Lifetime]] = {}
        self.loads: dict[Stmt, tma.TileLoad | None] = {}
        """None for a fill that a later one's load includes."""
        self.gathers: set[Stmt] = set()
        loops = pipelined_loops(kernel)
        self.is_exposed = not loops or awaits_loads(lives, self.facts)
        """Whether the threads await loads as they make them. Only other blocks hide that, and a producer costs some."""
        switches = PassConfigKey.TL_DISABLE_WARP_SPECIALIZED, PassConfigKey.TL_DISABLE_TMA_LOWER
        if not loops or not context.machine.has_tma or any(map(context.on, switches)):
            return
        registers = kernel.threads * Occupancy(kernel, context.machine, False).needed if self.is_exposed else math.inf
        if obstacle := producer_obstacle(kernel) or _EXPOSED * (_MANY_BLOCKS * registers <= REGISTERS_PER_SM):
            context.decline(loops[0].span, "no producer warp", obstacle)
            return
        self.slicer = self.slicer_of_body()
        for buffer, own in lives.items():
            found = [self.match(life) for life in own]
            obstacle = next((item for item in found if isinstance(item, str)), "")
            if not obstacle:
                self.lives[buffer] = own
                self.loads |= {fill: load for item in found if isinstance(item, dict) for fill, load in item.items()}
            elif reads_tensors([*own[0].fills]):
                context.decline(own[0].span, "copy: no TMA", obstacle)
                if not self.is_exposed and all(map(self.is_worth_gathering, own)):
                    self.lives[buffer] = own
                    self.gathers |= {fill for life in own for fill in life.fills}

    def is_worth_gathering(self, life: Lifetime) -> bool:
        """Whether it is an operand of `wgmma`, which then stays in flight while the producer moves whole vectors."""
        kernel, context = self.kernel, self.context
        plans = [op.plan for op in ops.find(ir.seq(life.users), ops.Gemm)]
        if life.stages < 2 or not any(plan is None or plan.asynchronous for plan in plans):
            return False
        if context.on(PassConfigKey.TL_DISABLE_GATHERING_PRODUCER):
            return False
        contiguity, width = Contiguity(kernel, context, self.facts), 128 // dtypes.bits(ir.dtype_of(life.buffer))
        for fill in life.fills:
            nest = Nest.match(fill)
            if nest is None or "layout" in nest.attrs or not is_plain_load(fill) or not self.slicer.can_run(fill):
                return False
            if nest.attrs.get("disable_tma") or contiguity.vectors([nest]).get(len(nest.vars) - 1, 1) < width:
                return False
        return True

    def slicer_of_body(self) -> Slicer:
        kernel, tensors = self.kernel, ir.in_space(effects_of(self.kernel.body).reads, ir.GLOBAL)
        stable = {tensor for tensor in tensors if not kernel.may_change(tensor)}
        return Slicer(kernel, kernel.body, stable.__contains__, True)

    def match(self, life: Lifetime) -> dict[Stmt, tma.TileLoad | None] | str:
        loads: dict[Stmt, tma.TileLoad] = {}
        for fill, tile in life.fills.items():
            nest = Nest.match(fill)
            if nest is None or nest.attrs.get("disable_tma") or nest.attrs.get("is_async"):
                return "the program asked for another kind of copy"
            if "im2col" in nest.attrs:
                load: tma.TileLoad | str = im2col.match(nest, tile, self.kernel, self.context, self.facts)
            else:
                load = self.match_window(nest, tile)
            if isinstance(load, str):
                return load
            if not self.slicer.can_run(fill):
                return _COMPUTED
            loads[fill] = load
        whole = self.coalesced(list(loads.values()))
        kept = {fill: self.with_eviction(load) for fill, load in ({[*loads][-1]: whole} if whole else loads).items()}
        laid_out = (load for load in kept.values() if load.tile.buffer in self.kernel.layouts)
        if not all(0 < load.count_boxes(self.kernel) <= _MAX_BOXES for load in laid_out):
            return tma.NO_BOXES
        return dict.fromkeys(loads) | kept

    def match_window(self, nest: Nest, tile: Region) -> tma.TileLoad | str:
        value = nest.body.value if type(nest.body) is ir.BufferStore else None
        if value is None or type(value) is not ir.TensorLoad or ir.space_of(value.source) != ir.GLOBAL:
            return "it converts or masks its elements"
        window = window_of(value.source, value.indices, nest, self.facts)
        if window is None or tile.axes[-1:] != (len(tile.extents) - 1,):
            return "it does not read a rectangular window"
        obstacle = tma.tensor_obstacle(window, self.kernel, self.context, self.facts)
        policy = nest.attrs.get("eviction_policy", "")
        return obstacle or tma.TileLoad(window, tile, eviction_policy=policy, span=nest.span)

    def coalesced(self, parts: list[tma.TileLoad]) -> tma.TileLoad | None:
        """One load for all the parts of a tile, if they lie in the tensor as they do in the tile."""
        last, tile = parts[-1], Region.whole(parts[-1].tile.buffer)
        if len(parts) == 1 or any(isinstance(part, im2col.Im2colLoad) for part in parts):
            return None
        if any(part.tile.axes != tile.axes or part.window.axes != last.window.axes for part in parts):
            return None
        origins = [part.window.indices([-part.tile.starts[dim] for dim in tile.axes]) for part in parts]
        gaps = (a - b for origin in origins for a, b in zip(origin, origins[-1], strict=True))
        if (
            any(not part.window.buffer.same_as(last.window.buffer) for part in parts)
            or not all(walk.is_pure(start) for origin in origins for start in origin)
            or any(ir.static(self.facts.simplify(gap)) != 0 for gap in gaps)
        ):
            return None
        extents = last.window.part([0] * len(tile.shape), tile.shape).extents
        return last.replace(
            src=Region(last.src.buffer, tuple(map(self.facts.simplify, origins[-1])), extents), dst=tile
        )

    def prefetches(self) -> dict[Stmt, list[Stmt]]:
        """For the large windows that the consumers load themselves between loops, with nothing to hide the wait."""
        found: dict[Stmt, list[Stmt]] = defaultdict(list)
        for stmt in walk.outermost(self.kernel.body, ir.is_loop):
            for window in () if stmt in self.loads or stmt in self.gathers else _windows_read(stmt, self.facts):
                if window is None or len(window.axes) != 2 or window.bytes < _WORTH_PREFETCHING:
                    continue
                is_box = window.shape[1] <= tma.MAX_BOX and window.bytes // window.shape[0] % 16 == 0
                is_known = is_box and self.slicer.can_compute_at(stmt, *window.starts)
                if is_known and not tma.tensor_obstacle(window, self.kernel, self.context, self.facts):
                    self.context.assume_alignment(self.kernel, window.buffer, 16 // dtypes.size(window.dtype))
                    self.context.decide(stmt.span, f"`{window.buffer.name}`: brought into L2 by the producer")
                    found[stmt].append(tma.Prefetch(window, span=stmt.span).to_stmt())
        return found

    def with_eviction(self, load: tma.TileLoad) -> tma.TileLoad:
        """A large tensor of which every block reads its own part should not push other data out of L2.

        Other loads get no hint at all: any hint stops neighbouring blocks' requests from being merged.
        """
        window, grid = load.window, zip(self.kernel.block_vars, self.kernel.grid, strict=True)
        dims = list(zip(map(ir.as_expr, window.starts), window.extents, strict=True))

        def steps_past(var: ir.Expr, start: ir.Expr, extent: int) -> bool:
            """Whether the next block starts beyond all that this one's loops reach."""
            form = self.facts.affine(start, [var])
            least, most = self.facts.bounds(walk.substitute(start, dict.fromkeys(self.kernel.block_vars, 0)))
            return form is not None and form[1][0] >= most - least + (ir.static(extent) or math.inf)

        is_private = all(ir.static(count) == 1 or any(steps_past(var, *dim) for dim in dims) for var, count in grid)
        size = ir.static(Region.whole(window.buffer).bytes) or 0
        if load.eviction_policy or not is_private or size < _STREAMED_BYTES:
            return load
        return load.replace(eviction_policy="evict_first")


def _windows_read(stmt: Stmt, facts: Facts) -> Iterator[Region | None]:
    nest = Nest.match(stmt)
    for access in effects_of(stmt).accesses:
        if not access.is_write and ir.space_of(access.buffer) == ir.GLOBAL:
            if isinstance(op := ops.tile_op(stmt), WideCopy):
                yield op.src
            elif nest and nest.is_static and len(nest.vars) == 2 and access.indices:
                yield window_of(access.buffer, access.indices, nest, facts)


def stages_to_hide_loads(loop: Stmt, blocks: int) -> int:
    """For a loop that only sums products by `wgmma`, so that they set its pace. Otherwise 0."""
    found = {stmt: ops.tile_op(stmt) for stmt in ir.statements(loop.body)}
    gemms = [op for op in found.values() if isinstance(op, ops.Gemm) and op.plan.asynchronous]
    rest = effects_of(ir.seq(stmt for stmt, op in found.items() if op not in gemms))
    if not gemms or any(op.c.buffer in rest.touched for op in gemms):
        return 0
    stages = stages_for_step(blocks * sum(math.prod(op.mnk) * dtypes.size(op.a.dtype) / 2 for op in gemms))
    return min(stages, ir.static(loop.extent) or stages)


def is_plain_load(stmt: Stmt) -> bool:
    """Whether this is a parallel loop that only moves global memory into shared memory."""
    nest = Nest.match(stmt)
    store: Stmt = None if nest is None or nest.attrs.get("is_async") else (ir.statements(nest.body) or [None])[-1]
    if type(store) is not ir.BufferStore or ir.space_of(store.buffer) != ir.SHARED:
        return False
    value = store.value.args[1] if ir.call_name(store.value) == "if_then_else" else store.value
    effects = effects_of(stmt)
    is_move = type(value) is ir.TensorLoad and ir.space_of(value.source) == ir.GLOBAL
    return is_move and effects.writes == {store.buffer} and store.buffer not in effects.reads and not effects.opaque


def slicer_of_loop(kernel: Kernel, loop: Stmt) -> Slicer:
    # A loop that may synchronise can see what other threads and blocks store anywhere in the kernel.
    written = kernel.storages(effects_of(kernel.body if effects_of(loop).has(SYNCHRONISES) else loop).writes)
    return Slicer(kernel, loop.body, lambda buffer: kernel.storage(buffer) not in written, False)


def _loop_obstacle(loop: Stmt, context: Context) -> str:
    for stmt, _ in statements_by_group(loop, Group(0, 1)) if effects_of(loop).opaque else ():
        # After these, even a tensor that this kernel never writes may have changed.
        effects = direct_effects(stmt)
        is_arithmetic = is_parallel(stmt) and effects.has(Effect.FOREIGN)
        if effects.has(Effect.ACQUIRES | Effect.AWAITS_LAUNCH) and not (
            is_arithmetic or effects.has(Effect.BLOCK_BARRIER)
        ):
            return "the loop may wait for other blocks or launches"
    if walk.leaves_early(loop.body) and context.on(PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS):
        return "the loop may end early, and loads past its end would not be clipped"
    return ""


def thread_loads(kernel: Kernel, context: Context, lives: Lives) -> list[Lifetime]:
    """The lifetimes whose fills the threads can start some iterations ahead, by `cp.async`."""
    if not context.on(PassConfigKey.TL_ENABLE_ASYNC_COPY, True):
        return []
    starts = {next(iter(life.fills)): life for own in lives.values() for life in own}
    by_fill = {fill: life for fill, life in starts.items() if reads_tensors([*life.fills])}
    found = []
    for loop in (loop for loop in pipelined_loops(kernel) if by_fill and ir.attrs_of(loop)["num_stages"] > 1):
        inside = [by_fill[stmt] for stmt in walk.outermost(loop.body, ir.is_loop) if stmt in by_fill]
        started = [starts[stmt] for stmt in walk.substatements(loop.body) if stmt in starts]
        slicer, common = (slicer_of_loop(kernel, loop), _loop_obstacle(loop, context)) if inside else (None, "")
        for life in inside:
            # The load arrives before its iteration starts, so nothing may write that slot before it is used.
            first, *later = (other for other in started if other.buffer.same_as(life.buffer))
            if not all(map(is_plain_load, life.fills)):
                obstacle = "it converts its elements, or the program awaits it itself"
            elif first is not life or reads_tensors(fill for other in later for fill in other.fills):
                obstacle = "its buffer is filled twice in an iteration"
            else:
                obstacle = common or ("" if slicer and all(map(slicer.can_run, life.fills)) else _COMPUTED)
            if obstacle:
                context.decline(life.span, "copy: not started ahead", obstacle)
            else:
                found.append(life)
    return found
