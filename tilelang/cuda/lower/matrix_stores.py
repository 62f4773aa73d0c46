"""Move tiles between shared memory and an accumulator's layout by `stmatrix` and `ldmatrix`: four accesses in one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.tile_stores import TileStore, has_accumulators
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.arch import WARP
from tilelang.cuda.lowering import Lowering, device, unrolled
from tilelang.cuda.memory.barriers import has_own_signals
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest, window_of
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout.matrix import TILE_ROWS, whole_warp_grid
from tilelang.transform.context import Context

BLOCK_COLUMNS = 16
BLOCK_REGISTERS = 8
_ROW_ELEMENTS = 8  # A lane gives the address of one 16-byte row.


def store_block(target: Expr, source: Expr, span: ir.Span) -> Stmt:
    """A warp stores 16x16 elements. `target` is the element that `lane_offsets` names, `source` the first register."""
    return device("store_matrices", ir.address(target, "w"), ir.address(source, "r"), span=span)


def piece_origin(at: Lowering, tile: Region, warps: tuple[int, int], width: int, number: Expr) -> tuple[Expr, Expr]:
    """The first row and column of one of this warp's pieces of a tile. They are 16 x `width`, in register order."""
    warps_m, warps_n = warps
    columns = tile.shape[1] // warps_n
    row = (number // (columns // width) * warps_m + at.warp % warps_m) * TILE_ROWS
    return row, at.warp // warps_m % warps_n * columns + number % (columns // width) * width


def lane_offsets(lane: Expr) -> tuple[Expr, Expr]:
    return lane % TILE_ROWS, lane // TILE_ROWS * _ROW_ELEMENTS


@dataclass(frozen=True, eq=False)
class MatrixMove(ops.TileOp):
    """From a whole fragment to a window of shared memory, or the other way."""

    names = ("matrix_move",)
    src: Region
    dst: Region
    warps: tuple[int, int]
    meets: bool
    """Whether the warp meets before and after, for a program that counts on a thread moving its own elements."""
    is_transposed: bool = False

    def accesses(self) -> list[Access]:
        return [self.src.read(), self.dst.write()]

    def lower(self, at: Lowering) -> list[Stmt]:
        tile, window = (self.src, self.dst) if self.dst.space == ir.SHARED else (self.dst, self.src)
        registers, (down, across), span = at.registers[tile.buffer], lane_offsets(at.lane), self.span

        def block(number: Expr) -> Stmt:
            row, column = piece_origin(at, tile, self.warps, BLOCK_COLUMNS, number)
            line, first = down % _ROW_ELEMENTS, ir.load(registers, [number * BLOCK_REGISTERS])
            place = [column + across + line, row + down - line] if self.is_transposed else [row + down, column + across]
            if tile is self.src:
                return store_block(window.load(place), first, span)
            pointers = ir.address(first, "w"), ir.address(window.load(place), "r")
            return device("load_matrices", *pointers, template=(4, self.is_transposed), span=span)

        meeting = [device("sync_warp", span=span)] if self.meets else []
        return [*meeting, unrolled(ir.shape_of(registers)[0] // BLOCK_REGISTERS, block, span), *meeting]


def with_tiles_loaded(nest: Nest, fetch: Callable[[Expr], ops.TileOp | None]) -> tuple[list[Stmt], Nest]:
    """Take out the loads that every iteration makes, if `fetch` has an operation that brings them to a fragment."""
    loads: list[Stmt] = []

    def loaded(expr: Expr) -> Expr | None:
        op: Any = fetch(expr) if type(expr) is ir.TensorLoad else None
        loads.extend([op.to_stmt()] if op else ())
        return op and ir.load(op.dst.buffer, nest.vars)

    rewrite = partial(walk.rewrite_unconditional, rewrite=loaded)
    body = [
        walk.map_own_expressions(stmt, rewrite) if type(stmt) in (ir.Bind, ir.BufferStore) else stmt
        for stmt in ir.statements(nest.body)
    ]
    return loads, nest.with_body(body)


def use_matrix_stores(kernel: Kernel, context: Context) -> None:
    if context.on(PassConfigKey.TL_DISABLE_STMATRIX) or not (context.machine.has_stmatrix and has_accumulators(kernel)):
        return
    accesses = effects_of(kernel.body).accesses
    if not any(access.indices and ir.space_of(access.buffer) == ir.SHARED for access in accesses):
        return
    meets = context.on(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC)
    if meets and not has_own_signals(kernel):
        return  # Only a loop's indices show a race plainly enough for it to get its barrier.
    facts, uniformity = kernel.facts(), Uniformity(kernel)

    def fits(window: Region) -> bool:
        return (
            dtypes.bits(window.dtype) == 16
            and window.buffer not in kernel.views
            and bool(kernel.layouts[window.buffer].swizzle)
            and window.axes[-1] == len(window.starts) - 1
            and facts.is_multiple(window.starts[-1], _ROW_ELEMENTS)
        )

    def fetch(nest: Nest, warps: tuple[int, int], load: Expr) -> MatrixMove | None:
        """From a tile that the loop leaves as it is."""
        buffer, layout = load.source, nest.attrs["layout"]
        if ir.space_of(buffer) != ir.SHARED or kernel.storage(buffer) in kernel.storages(effects_of(nest.body).writes):
            return None
        upright = window_of(buffer, load.indices, nest, facts)
        turned = nest.with_ranges(dict(reversed(nest.ranges.items())), nest.body)
        window = upright or window_of(buffer, load.indices, turned, facts)
        if window is None or not fits(window):
            return None
        starts, own = list(map(ir.as_expr, window.starts)), walk.defined_variables(nest.body)
        if uniformity.varies(*starts) or own & walk.variables(*starts) or not all(map(walk.is_pure, starts)):
            return None
        context.decide(nest.span, f"`{buffer.name}`: read by ldmatrix")
        tile = nest.whole_target
        # A plain copy needs no registers of its own.
        if tile is None or not nest.body.value.same_as(load) or kernel.layouts.get(tile) != layout:
            tile = kernel.allocate(f"{buffer.name}_tile", layout.shape, window.dtype, ir.FRAGMENT, layout)
        return MatrixMove(window, Region.whole(tile), warps, meets, not upright, span=nest.span)

    def visit(stmt: Stmt, group: Group) -> Any:
        nest = Nest.match(stmt)
        if nest is None:
            # Not all lanes of a warp may get here.
            return stmt if Group.match(stmt) is None and uniformity.diverges(stmt) else None
        layout: Any = nest.attrs.get("layout")
        warps = whole_warp_grid(layout) if layout and not walk.leaves_early(nest.body) else None
        if not warps or layout.shape[1] // warps[1] % BLOCK_COLUMNS or group.start % WARP or effects_of(stmt).opaque:
            return stmt
        loads, nest = with_tiles_loaded(nest, partial(fetch, nest, warps))
        store = TileStore.match(nest, ir.SHARED, facts, uniformity)
        uses = Counter(access.buffer for access in effects_of(nest.body).accesses)
        if store is None or store.is_summed or uses[store.window.buffer] > 1 or not fits(store.window):
            return [loads, nest.to_stmt()] if loads else stmt
        context.decide(stmt.span, f"`{store.window.buffer.name}`: written by stmatrix")
        compute, result = store.into_registers(kernel)
        return [loads, compute, MatrixMove(result, store.window, warps, meets, span=stmt.span).to_stmt()]

    kernel.rewrite_in_groups(visit)
