"""Transpose an 8-bit tile in shared memory by `ldmatrix`, byte permutes and `stmatrix`.

`ldmatrix` transposes pairs of bytes, which leaves a lane with 2 rows by 2 columns in each word. A permute of two such
words gives 4 rows of one column, and that is one word of the result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.arch import WARP
from tilelang.cuda.layouts.gemm_plan import ldmatrix_obstacle
from tilelang.cuda.lower.byte_exchange import accumulator_column, permuted
from tilelang.cuda.lowering import Lowering, device, unrolled
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts, evaluate
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest, window_of
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.transform.context import Context

_ROWS, _COLUMNS = 32, 16  # Of the source, that a warp moves with one load and one store.
_EVEN_BYTES, _OTHER_COLUMN, _OTHER_WORD = 0x6420, 0x1111, 0x4444


@dataclass(frozen=True, eq=False)
class ByteTranspose(ops.TileOp):
    names = ("byte_transpose",)
    src: Region
    dst: Region
    is_reordered: bool
    """Whether the source's rows are taken in the order of `accumulator_column`."""
    loads_ahead: int = 4
    """How many loads a warp has in flight. Each takes four registers."""

    @staticmethod
    def match(stmt: Stmt, kernel: Kernel, facts: Facts) -> ByteTranspose | None:
        """For a loop that fills a whole shared buffer with the transpose of a window of another."""
        nest = Nest.match(stmt)
        if nest is None or len(nest.vars) != 2 or type(nest.body) is not ir.BufferStore:
            return None
        dst, value, (n, k) = nest.body.buffer, nest.body.value, nest.vars
        if type(value) is not ir.TensorLoad or dtypes.bits(ir.dtype_of(dst)) != 8 or len(value.indices) < 2:
            return None
        if {ir.space_of(dst), ir.space_of(value.source)} != {ir.SHARED} or any(
            map(kernel.has_views, (dst, value.source))
        ):
            return None
        if nest.extents != ir.shape_of(dst) or dst.same_as(value.source) or not all(map(walk.is_pure, value.indices)):
            return None
        *outer, row, column = value.indices
        first = facts.simplify(walk.substitute(row, {k: 0}))
        places = np.arange(nest.extents[1])
        swept = evaluate(facts.simplify(row - first), {k: places})
        is_reordered = np.array_equal(swept, accumulator_column(places))
        if not ir.same(tuple(nest.body.indices), nest.vars) or not (is_reordered or np.array_equal(swept, places)):
            return None
        src = window_of(value.source, [*outer, first + k, column], Nest((k, n), nest.extents[::-1], nest.body), facts)
        if src is None or src.extents[-2] % _ROWS or src.extents[-1] % _COLUMNS:
            return None
        if any(ldmatrix_obstacle(x, True, kernel, facts) for x in (src, Region.whole(dst))):
            return None
        return ByteTranspose(src, Region.whole(dst), is_reordered, span=stmt.span)

    def accesses(self) -> list[Access]:
        return [self.src.read(), self.dst.write()]

    def lower(self, at: Lowering) -> list[Stmt]:
        (rows, columns), warps, span = self.src.shape, at.group.count // WARP, self.span
        ahead, strips = math.gcd(rows // _ROWS, self.loads_ahead), columns // _COLUMNS
        pieces, turn = strips * (rows // _ROWS // ahead), ir.variable("turn")
        piece = ir.variable("piece")
        top, left = piece // strips * (ahead * _ROWS), piece % strips * _COLUMNS
        loaded, stored = (
            ir.new_buffer(name, [4 * n], "uint32", ir.LOCAL) for name, n in (("pairs", ahead), ("quads", 1))
        )
        line, matrix = at.lane % 8, at.lane // 8
        # The 8 lines of each matrix must differ modulo 8, or they meet in a bank. So lines 4 to 7 trade places with
        # those of the next matrix, and the lanes that hold them permute the other way round.
        partner = (matrix + line // 4) % 2
        row = at.lane if self.is_reordered else matrix // 2 * 16 + line // 2 * 4 + partner * 2 + line % 2
        selector = _EVEN_BYTES ^ ir.as_expr(at.lane // 16 * _OTHER_COLUMN)
        selector = selector if self.is_reordered else selector ^ at.lane // 2 % 2 * _OTHER_WORD

        def load(step: Expr) -> Stmt:
            source = ir.address(self.src.load([top + step * _ROWS + row, left]), "r")
            target = ir.address(ir.load(loaded, [4 * step]), "w")
            return device("load_matrices", target, source, template=(4, True), span=span)

        def permute(step: Expr, word: Expr) -> Stmt:
            low, high = (ir.load(loaded, [4 * step + word // 2 * 2 + half]) for half in (0, 1))
            return ir.store(stored, [word], permuted(low, high, selector ^ word % 2 * _OTHER_COLUMN), span)

        def store(step: Expr) -> list[Stmt]:
            target = self.dst.load([left + line * 2 + partner, top + step * _ROWS + matrix // 2 * 16])
            return [
                ir.AllocBuffer(stored),
                unrolled(4, lambda word: permute(step, word), span),
                device("store_matrices", ir.address(target, "w"), ir.address(ir.load(stored, [0]), "r"), span=span),
            ]

        body = [ir.AllocBuffer(loaded), unrolled(ahead, load, span), unrolled(ahead, store, span)]
        body = [ir.Bind(piece, turn * warps + at.warp, span), ir.when(pieces % warps == 0 or piece < pieces, body)]
        return [ir.loop(turn, ir.ceildiv(pieces, warps), body, span=span, keep_rolled=True)]


def use_byte_transposes(kernel: Kernel, context: Context) -> None:
    """Needs layouts. Afterwards each loop that `ByteTranspose` matches is that operation, in whole warps."""
    shared = (buffer for buffer in effects_of(kernel.body).writes if ir.space_of(buffer) == ir.SHARED)
    if not context.machine.has_stmatrix or all(dtypes.bits(ir.dtype_of(buffer)) != 8 for buffer in shared):
        return
    if context.on(PassConfigKey.TL_DISABLE_STMATRIX) or context.on(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC):
        return
    facts, uniformity = kernel.facts(), Uniformity(kernel)

    def visit(stmt: Stmt, group: Group) -> Any:
        if Nest.match(stmt) is None:
            return stmt if Group.match(stmt) is None and uniformity.diverges(stmt) else None
        op = ByteTranspose.match(stmt, kernel, facts)
        if op is None or group.start % WARP or group.count % WARP or uniformity.varies(*op.src.starts):
            return stmt
        context.decide(stmt.span, f"`{op.src.buffer.name}`: transposed by ldmatrix and stmatrix")
        return op.to_stmt()

    kernel.rewrite_in_groups(visit)
