"""Epilogues by TMA: each warp passes its strip of an accumulator through shared memory of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilelang.cuda.lower.matrix_stores import BLOCK_COLUMNS, BLOCK_REGISTERS, lane_offsets, piece_origin, store_block
from tilelang.cuda.lower.tma import EngineCopy
from tilelang.cuda.lower.vectorize import move
from tilelang.cuda.lowering import Lowering, device, unrolled
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout.matrix import TILE_ROWS
from tilelang.transform.channels import in_slot


@dataclass(frozen=True, eq=False)
class BulkStore(ops.TileOp):
    """Store or add a fragment to a global window. The scheduler orders it against other accesses."""

    names = ("bulk_store",)
    scalars = ("only",)
    starts_accesses = False
    ends_accesses = False
    src: Region
    dst: Region
    warps: tuple[int, int]
    staging: Buffer
    """Of shape (warps, 16, panel), in as many slots as each warp has strips."""
    is_summed: bool = False
    is_awaited: bool = False
    """Whether the block relies on its having landed."""
    only: Expr = None
    """The one batch that a piece stores."""

    def accesses(self) -> list[Access]:
        return [self.src.read(), self.dst.write(self.is_summed, asynchronous=True)]

    def batches(self, kernel: Kernel) -> tuple[int, int]:
        """How many, and the chunks in each. A fence takes long, so if every chunk has a slot they share one."""
        chunks = kernel.layouts[self.src.buffer].registers // (ir.shape_of(self.staging)[-1] // 2)
        return (1, chunks) if kernel.stages[self.staging] == chunks else (chunks, 1)

    def lower(self, at: Lowering) -> list[Stmt]:
        span, slots, is_first_lane = self.span, at.kernel.stages[self.staging], ir.equals(at.lane, 0)
        count, together = self.batches(at.kernel)

        def batch(number: Expr) -> list[Stmt]:
            def each(step: Callable[[Lowering, Expr, Expr], Stmt]) -> Stmt:
                def one(chunk: Expr) -> Stmt:
                    # A warp's strips lie side by side. With one in each slot, atomic adds were up to 13% slower.
                    place, warps = at.warp * slots + chunk % slots, ir.shape_of(self.staging)[0]
                    return in_slot([self.staging], place // warps, step(at, chunk, place % warps))

                return unrolled(together, lambda offset: one(number * together + offset), span)

            return [
                ir.when(is_first_lane, device("tma_store_wait_read", template=(slots // together - 1,), span=span)),
                device("sync_warp", span=span),
                each(self.stage),
                device("fence_proxy_async", span=span),
                device("sync_warp", span=span),
                ir.when(is_first_lane, [each(self.send), device("tma_store_commit", span=span)], span=span),
            ]

        return [unrolled(count, batch, span)] if self.only is None else batch(ir.folded(self.only))

    def stage(self, at: Lowering, chunk: Expr, strip: Expr) -> Stmt:
        """Put 16 rows of one panel in a strip."""
        panel = ir.shape_of(self.staging)[-1]
        lane, first, span = at.lane, chunk * (panel // 2), self.span

        def slot(row: Expr, column: Expr) -> Expr:
            return ir.load(self.staging, [strip, row, column])

        def held(register: Expr) -> Expr:
            return ir.load(at.registers[self.src.buffer], [first + register])

        def choose(test: Expr, a: Expr, b: Expr) -> Expr:
            return ir.pure("pick", [test, held(a), held(b)], self.src.dtype)

        def matrices(block: Expr) -> Stmt:
            down, across = lane_offsets(lane)
            return store_block(slot(down, block * BLOCK_COLUMNS + across), held(block * BLOCK_REGISTERS), span)

        def pair(number: Expr) -> Stmt:
            target = slot(number % 2 * 8 + lane // 4, number // 2 * 8 + lane % 4 * 2)
            return move(target, held(number * 2), 2, ir.as_expr(True), span)

        def pair_of_words(number: Expr) -> list[Stmt]:
            # The swizzle gives two rows' 32 bytes the same banks, so one of the two starts at the panel's middle.
            is_shifted, other = lane // (128 // panel) % 2, (number + panel // 8) % (panel // 4)
            column = (number // 2 ^ is_shifted * (panel // 16)) % (panel // 8) * 8 + lane % 4 * 2
            words = ir.new_buffer("words", [2], self.src.dtype, ir.LOCAL)
            return [
                ir.AllocBuffer(words),
                *(
                    ir.store(words, [word], choose(is_shifted > 0, other * 2 + word, number * 2 + word))
                    for word in (0, 1)
                ),
                move(slot(number % 2 * 8 + lane // 4, column), ir.load(words, [0]), 2, ir.as_expr(True), span),
            ]

        size = dtypes.size(self.src.dtype)
        if size == 2:
            return unrolled(panel // BLOCK_COLUMNS, matrices, span)
        return unrolled(panel // 4, pair_of_words if size == 4 and panel > 8 else pair, span)

    def send(self, at: Lowering, chunk: Expr, strip: Expr) -> Stmt:
        panel = ir.shape_of(self.staging)[-1]
        rows = Region(self.staging, (strip, 0, 0), (1, TILE_ROWS, panel))
        window = self.dst.part(piece_origin(at, self.src, self.warps, panel, chunk), rows.shape)
        return ir.seq(EngineCopy(rows, window, is_summed=self.is_summed, span=self.span).lower(at))
