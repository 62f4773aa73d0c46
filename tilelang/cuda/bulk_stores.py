"""Epilogues by TMA: each warp passes its strip of an accumulator through shared memory of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda import tma
from tilelang.cuda.arch import RESERVED_SHARED_BYTES, WARP
from tilelang.cuda.lowering import Lowering, device, unrolled
from tilelang.cuda.occupancy import resident_blocks
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout import FragmentLayout, SharedLayout
from tilelang.layout.matrix import TILE_ROWS, warp_grid
from tilelang.transform.barriers import group_barrier
from tilelang.transform.context import Context
from tilelang.transform.contiguity import window_of
from tilelang.transform.flatten import panel_address
from tilelang.transform.forward_tiles import forward_copies
from tilelang.transform.shared_memory import place_buffers, stage_bytes
from tilelang.transform.uniformity import Uniformity
from tilelang.transform.vectorize import move

_SUMMABLE = ("float32", "float16", "bfloat16")
_MAX_SLOTS = 4


@dataclass(frozen=True, eq=False)
class BulkStore(ops.TileOp):
    """Store or add a fragment to a global window. Nothing else in the kernel touches that tensor."""

    names = ("bulk_store",)
    starts_accesses = False
    ends_accesses = False
    src: Region
    dst: Region
    staging: Buffer
    """Of shape (warps, slots, 16, panel)."""
    is_summed: bool = False

    def accesses(self) -> list[Access]:
        return [self.src.read(), self.dst.write(self.is_summed, asynchronous=True)]

    def lower(self, at: Lowering) -> list[Stmt]:
        layout, span, staging = at.kernel.layouts[self.src.buffer], self.span, self.staging
        warps_m, warps_n = warp_grid(layout) or (1, 1)
        _, slots, _, panel = ir.shape_of(staging)
        columns, values, lane = layout.shape[1] // warps_n, at.registers[self.src.buffer], at.lane
        box = [1] * len(self.dst.extents)
        box[self.dst.axes[0]], box[-1] = TILE_ROWS, panel
        descriptor = tma.TensorMap(
            self.dst.buffer, tuple(box), at.kernel.layouts[staging].swizzle, self.is_summed
        ).reference()

        def chunk(number: Expr) -> list[Stmt]:
            slot, first = [at.warp, number % slots], number * (panel // 2)

            def matrices(block: Expr) -> Stmt:
                target = ir.address(ir.load(staging, [*slot, lane % 16, block * 16 + lane // 16 * 8]), "w")
                return device(
                    "store_matrices", target, ir.address(ir.load(values, [first + block * 8]), "r"), span=span
                )

            def pairs(pair: Expr) -> Stmt:
                target = ir.load(staging, [*slot, pair % 2 * 8 + lane // 4, pair // 2 * 8 + lane % 4 * 2])
                return move(target, ir.load(values, [first + pair * 2]), 2, ir.as_expr(True), span)

            row = (number // (columns // panel) * warps_m + at.warp % warps_m) * TILE_ROWS
            column = at.warp // warps_m * columns + number % (columns // panel) * panel
            operands = (
                descriptor,
                panel_address(staging, [*slot, 0, 0], "r"),
                *tma.coordinates(self.dst.indices([row, column])),
            )
            issue = [
                device("tma_store", *operands, template=(self.is_summed,), span=span),
                device("tma_store_commit", span=span),
            ]
            return [
                ir.when(ir.equals(lane, 0), device("tma_store_wait_read", template=(slots - 1,), span=span)),
                device("sync_warp", span=span),
                unrolled(panel // 16, matrices, span)
                if dtypes.size(self.src.dtype) == 2
                else unrolled(panel // 4, pairs, span),
                device("fence_proxy_async", span=span),
                device("sync_warp", span=span),
                ir.when(ir.equals(lane, 0), issue, span=span),
            ]

        return [unrolled(layout.registers // (panel // 2), chunk, span)]


def _is_enabled(kernel: Kernel, context: Context) -> bool:
    is_off = context.on(PassConfigKey.TL_DISABLE_TMA_LOWER) or context.on(PassConfigKey.TL_DISABLE_TMA_STORE)
    # A program that signals other blocks expects its stores to be complete by then.
    signals = any(
        effects_of(stmt).opaque and ir.call_name(stmt) != "sync_threads"
        for stmt in walk.substatements(kernel.body)
        if not walk.children(stmt)
    )
    return context.machine.is_hopper and not is_off and not signals


def _is_addition(stmt: Stmt) -> bool:
    return ir.call_name(stmt) == "atomic" and ir.call_attrs(stmt.value)["operator"] == "add"


def _can_store(window: Region, is_summed: bool, kernel: Kernel, context: Context, facts: Facts) -> bool:
    size, storage = dtypes.size(window.dtype), kernel.storage(window.buffer)
    touches = [access for access in effects_of(kernel.body).accesses if kernel.storage(access.buffer) in {storage}]
    # The engine's additions land at any time, so only other additions may meet them.
    sums = [stmt.value.args[0].args[0].source for stmt in walk.substatements(kernel.body) if _is_addition(stmt)]
    is_alone = len(touches) == (sum(kernel.storage(tensor) in {storage} for tensor in sums) if is_summed else 1)
    ends_on_chunk = not len(window.buffer.ty.strides) or facts.is_multiple(ir.shape_of(window.buffer)[-1] * size, 16)
    return (
        is_alone and ends_on_chunk and size <= 4 and len(window.axes) == 2 and not window.steps
        and all(map(facts.is_nonnegative, window.starts)) and not tma.tensor_obstacle(window, kernel, context, facts)
    )  # fmt: skip


def forward_tiles(kernel: Kernel, context: Context) -> None:
    """Drop the program's own trips through shared memory where the compiler has a better way."""
    if context.on(PassConfigKey.TL_DISABLE_TILE_FORWARDING):
        return
    stmts, facts = list(walk.substatements(kernel.body)), kernel.facts()
    has_gemm = any(isinstance(ops.tile_op(stmt), ops.Gemm) for stmt in stmts)
    is_pipelined = any(type(stmt) is ir.For and ir.notes_of(stmt).get("num_stages") for stmt in stmts)

    def is_wanted(copy: ops.Copy) -> bool:
        if copy.src.space == ir.GLOBAL:
            return not has_gemm and not is_pipelined
        is_whole_tile = ir.same(copy.src.shape, copy.dst.shape) and not copy.disable_tma
        return not has_gemm or (
            is_whole_tile and _is_enabled(kernel, context) and _can_store(copy.dst, False, kernel, context, facts)
        )

    forward_copies(kernel, is_wanted)


def use_bulk_stores(kernel: Kernel, context: Context) -> None:
    has_accumulators = any(
        isinstance(layout, FragmentLayout) and warp_grid(layout) for layout in kernel.layouts.values()
    )
    if not has_accumulators:
        return
    used = place_buffers(kernel, True)[1]
    blocks = (
        resident_blocks(kernel, context, used)
        if "roles" in kernel.notes
        else min(2, max(1, context.machine.blocks_by_shared_memory(used)))
    )
    # Spend only the memory that costs no resident block.
    limit = (context.machine.shared_bytes + RESERVED_SHARED_BYTES) // blocks - RESERVED_SHARED_BYTES
    if _is_enabled(kernel, context):
        _Stores(kernel, context, limit - used).run()
    for ring in kernel.notes["roles"].rings if kernel.notes.get("persistent") else ():
        if (
            ring.stages(kernel) == 1
            and place_buffers(kernel, True)[1] + sum(stage_bytes(kernel, buffer) for buffer in ring.buffers) + 16
            <= limit
        ):
            ring.resize(kernel, 2)


class _Stores:
    def __init__(self, kernel: Kernel, context: Context, room: int) -> None:
        self.kernel, self.context, self.room = kernel, context, room
        self.facts = kernel.facts()
        self.uniformity = Uniformity(kernel)
        loops = (
            stmt
            for stmt in walk.substatements(kernel.body)
            if type(stmt) is ir.While
            or (type(stmt) is ir.For and not is_parallel(stmt) and not ir.notes_of(stmt).get("separate_blocks"))
        )
        self.repeated = {stmt for loop in loops for stmt in walk.substatements(loop)}
        self.stagings: dict[tuple[Any, ...], Buffer] = {}

    def run(self) -> None:
        self.kernel.rewrite_in_groups(self.visit)

    def visit(self, stmt: Stmt, group: Group) -> Any:
        nest = Nest.match(stmt)
        if nest is None:
            return None
        layout = nest.notes.get("layout")
        *bindings, last = ir.statements(nest.body) or [nest.body]
        is_summed = _is_addition(last)
        if layout is None or nest.notes.get("disable_tma") or not (is_summed or type(last) is ir.BufferStore):
            return stmt
        target, value = (
            (last.value.args[0].args[0], last.value.args[1])
            if is_summed
            else (ir.load(last.buffer, last.indices), last.value)
        )
        grid, dtype = warp_grid(layout), ir.dtype_of(value)
        if (
            ir.space_of(target.source) != ir.GLOBAL
            or grid is None
            or layout.replicas > 1
            or layout.padded_shape != layout.shape
        ):
            return stmt
        window = window_of(target.source, target.indices, nest, self.facts)
        # One lane names the place for its whole warp, and does so after the loop.
        if window is None or self.uniformity.varies(*window.starts) or (is_summed and dtype not in _SUMMABLE):
            return stmt
        if expression_effects(*window.starts).reads & effects_of(stmt).writes:
            return stmt
        staging = (
            self.staging(layout, grid, dtype, group)
            if _can_store(window, is_summed, self.kernel, self.context, self.facts)
            else None
        )
        if staging is None:
            return stmt
        self.context.rely_on_alignment(self.kernel, window.buffer, 16 // dtypes.size(dtype))
        self.context.decide(
            stmt.span,
            f"{'atomic add' if is_summed else 'store'}: TMA, from {ir.shape_of(staging)[1]} staging slots per warp",
        )
        result = self.kernel.allocate(f"{window.buffer.name}_tile", layout.shape, dtype, ir.FRAGMENT, layout)
        compute = nest.with_body([*bindings, ir.store(result, nest.vars, value, last.span)]).to_stmt()
        # The engine does not order two stores to one place, which a loop could make.
        drain = (
            [device("tma_store_wait", template=(0,)), group_barrier()]
            if stmt in self.repeated and not is_summed
            else []
        )
        return [compute, *drain, BulkStore(Region.whole(result), window, staging, is_summed, span=stmt.span).to_stmt()]

    def staging(self, layout: FragmentLayout, grid: tuple[int, int], dtype: str, group: Group) -> Buffer | None:
        columns, warps = layout.shape[1] // grid[1], group.count // WARP
        swizzle = math.gcd(columns * dtypes.size(dtype), 128)
        if swizzle < 32:
            return None
        panel = swizzle // dtypes.size(dtype)
        chunks = layout.registers // (panel // 2)
        key = group, dtype, panel, chunks
        if key not in self.stagings:
            slot_bytes = warps * TILE_ROWS * swizzle
            slots = max(
                (
                    count
                    for count in range(1, min(chunks, _MAX_SLOTS) + 1)
                    if chunks % count == 0 and count * slot_bytes <= self.room
                ),
                default=0,
            )
            if not slots:
                return None
            self.room -= slots * slot_bytes
            shape = (warps, slots, TILE_ROWS, panel)
            self.stagings[key] = self.kernel.allocate(
                "staging", shape, dtype, ir.SHARED, SharedLayout(shape, dtypes.bits(dtype), swizzle)
            )
            self.kernel.notes["reserved"] = (*self.kernel.notes.get("reserved", ()), self.stagings[key])
        return self.stagings[key]
