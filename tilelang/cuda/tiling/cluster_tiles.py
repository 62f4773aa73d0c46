"""Spread a fragment that is too large for one block's registers over the blocks of a cluster.

Needs tile operations as the program wrote them. Each block takes a slice of the long dim. After a reduction or a scan
along it, the blocks send each other their totals, and each combines them in the same order:

    v = X[row, :]                  v = X[row, rank's slice]
    top = max(v)          ->       totals[rank] = max(v), in every block
                                   top = max(totals)
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.arch import REGISTERS_PER_SM, WARP
from tilelang.cuda.lowering import device
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context
from tilelang.transform.tile_axes import Axis, TileAxes, resize, resizing_obstacle, with_indices_inlined

_TOO_LARGE = REGISTERS_PER_SM // 2  # Words of one fragment, which leave no room for a second block.
_WORDS_PER_THREAD, _SPARE_REGISTERS = 64, 16
_BLOCK_WORDS = 256 * _WORDS_PER_THREAD
_CLUSTERS = (2, 4, 8)  # Larger ones are not portable.
_MAX_GRID_YZ = 65535


def _words(buffer: Buffer) -> int:
    return ir.bits_of(buffer) // 32


def spread_over_clusters(kernel: Kernel, context: Context) -> None:
    fragments = [buffer for buffer in kernel.buffers if ir.space_of(buffer) == ir.FRAGMENT]
    largest = max(fragments, key=_words, default=None)
    if largest is None or _words(largest) <= _TOO_LARGE or largest not in effects_of(kernel.body).touched:
        return
    has_clusters = context.machine.has_clusters and not context.on(PassConfigKey.TL_DISABLE_CLUSTER_TILES)
    if not has_clusters or ops.find(kernel.body, ops.Gemm):
        return
    trial, shape, span = kernel.copy(), ir.shape_of(largest), kernel.declared_at.get(largest, kernel.span)
    trial.body = with_indices_inlined(kernel.body)
    dim = shape.index(max(shape))
    sizes = [size for size in _CLUSTERS if shape[dim] % size == 0]
    axes = None if (obstacle := resizing_obstacle(trial)) else TileAxes(trial)
    axis = axes.along(largest, dim, None) if axes else None
    if axes is None or axis is None or not sizes or (obstacle := _obstacle(axes, axis, context)):
        obstacle = obstacle or "its long dim cannot be cut into equal slices that are used alike"
        context.decline(span, f"`{largest.name}`: in one block", obstacle)
        return
    blocks = next((size for size in sizes if _words(largest) <= size * _BLOCK_WORDS), sizes[-1])
    _Spreader(trial, blocks).run(axes, axis)
    room = max(context.machine.shared_bytes, ir.bytes_in(ir.SHARED, kernel.buffers))
    if ir.bytes_in(ir.SHARED, trial.buffers) > room:
        context.decline(span, f"`{largest.name}`: in one block", "shared memory is short for the blocks' totals")
        return
    trial.threads = min(1024, WARP << (ir.ceildiv(_words(largest), blocks * WARP * _WORDS_PER_THREAD) - 1).bit_length())
    # While one block waits for its neighbours, another should be loading.
    words = ir.bytes_in(ir.FRAGMENT, trial.buffers) // 4
    fitting = REGISTERS_PER_SM // (words + _SPARE_REGISTERS * trial.threads)
    trial.min_blocks = max(2, min(3, fitting)) if trial.threads * _WORDS_PER_THREAD <= _BLOCK_WORDS else None
    vars(kernel).update(vars(trial))
    context.decide(span, f"`{largest.name}`: spread over a cluster of {blocks} blocks of {kernel.threads} threads")


def _obstacle(axes: TileAxes, axis: Axis, context: Context) -> str:
    kernel, top_level = axes.kernel, set(ir.statements(axes.kernel.body))
    if any(axes.facts.bounds(extent)[1] > _MAX_GRID_YZ for extent in kernel.grid[1:]):
        return "the grid may be too tall for clusters"
    if context.on(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC):
        return "the program places its own barriers"
    stored_once = {use.tensor for use in axis.uses if use.is_write and use.dim is None}
    if any(use.tensor in stored_once and not use.is_write for use in axis.uses):
        return "the block reads a tensor that it writes"
    for stmt in axes.stmts:
        op, effects = ops.tile_op(stmt), effects_of(stmt)
        if isinstance(op, ops.Combining) and axes.runs_along(stmt, axis):
            if stmt not in top_level or op.kind.startswith("arg") or op.src.space == ir.GLOBAL:
                return f"a {op.name} along it is under control flow, yields positions or reads a tensor"
            if dtypes.size(dtypes.accumulator(op.src.dtype)) < 4:
                return f"a {op.name} along it is of narrow integers"
            if None in map(ir.static, (*op.src.extents, *op.dst.extents)):
                return f"the shape of a {op.name} along it is not known until the call"
        elif _stores_once(axes, axis, stmt) and any(ir.space_of(buffer) != ir.GLOBAL for buffer in effects.writes):
            return "a statement writes both a tensor and a tile that do not run along it"
    return ""


def _stores_once(axes: TileAxes, axis: Axis, stmt: Stmt) -> bool:
    return any(use.is_write and use.dim is None for use in axes.uses(stmt, axis))


class _Spreader:
    def __init__(self, kernel: Kernel, blocks: int) -> None:
        self.kernel, self.blocks, self.rank = kernel, blocks, ir.variable("rank")

    def run(self, axes: TileAxes, axis: Axis) -> None:
        kernel = self.kernel
        # Resizing keeps the statements in their order.
        kinds = [(axes.runs_along(stmt, axis), _stores_once(axes, axis, stmt)) for stmt in axes.stmts]
        resize(axes, axis, axis.size // self.blocks, self.rank)
        found = dict(zip(kernel.outer_statements(), kinds, strict=True))

        def visit(stmt: Stmt) -> Any:
            (is_along, is_once), op = found.get(stmt, (False, False)), ops.tile_op(stmt)
            if is_along and isinstance(op, ops.Reduce):
                return self.reduce(op, is_once)
            if is_along and isinstance(op, ops.Scan):
                return self.scan(op)
            return self.in_first_block(stmt) if is_once else None

        block = ir.variable("block")
        names = [ir.Bind(kernel.block_vars[0], block // self.blocks), ir.Bind(self.rank, block % self.blocks)]
        kernel.ranges[kernel.block_vars[0]] = 0, kernel.grid[0]
        kernel.body = ir.seq(names, walk.rewrite_statements(kernel.body, visit))
        kernel.block_vars = block, *kernel.block_vars[1:]
        kernel.grid = kernel.grid[0] * self.blocks, *kernel.grid[1:]
        kernel.cluster = self.blocks, 1, 1

    def in_first_block(self, stmt: Stmt) -> Stmt:
        return ir.when(ir.equals(self.rank, 0), stmt, span=stmt.span)

    def buffer(self, name: str, shape: Any, dtype: str, space: str) -> Region:
        return Region.whole(self.kernel.allocate(name, shape, dtype, space))

    def totals(self, op: ops.Reduce, dtype: str) -> tuple[list[Stmt], Region]:
        """Each block's own result of the reduction, by rank, in every block."""
        shape, span = [extent for dim, extent in enumerate(op.src.extents) if dim != op.dim and extent != 1], op.span
        own = self.buffer("own_total", shape or [1], dtype, ir.SHARED)
        table = self.buffer("totals", [self.blocks, *shape], dtype, ir.SHARED)
        # Another block may write the table at any time.
        self.kernel.pinned |= {table.buffer}

        arrived, size = self.kernel.allocate("arrived", (1,), "uint64", ir.BARRIER), dtypes.size(dtype)
        self.kernel.arrive_counts[arrived], barrier = (1,), ir.address(ir.load(arrived, [0]), "rw", 1)

        def send(rank: Expr, *at: Expr) -> Stmt:
            pointers = ir.address(table.load([self.rank, *at]), "w", 1), ir.address(own.load(at), "r", 1)
            return device("send_to_block", *pointers, barrier, rank, template=(size,), span=span)

        total = op.replace(dst=own, clear=True).to_stmt()
        expect = device("mbarrier_arrive_expecting", barrier, math.prod(table.shape) * size, span=span)
        meeting = ir.when(ir.equals(self.kernel.thread_var, 0), expect), device("mbarrier_wait", barrier, 0, span=span)
        return [total, parallel([self.blocks, *shape], send, span), *meeting], table

    def reduce(self, op: ops.Reduce, is_once: bool) -> list[Stmt]:
        stmts, table = self.totals(op, op.dtype)
        last = op.replace(src=table, dim=0, kind=op.combiner).to_stmt()
        return [*stmts, self.in_first_block(last) if is_once else last]

    def scan(self, op: ops.Scan) -> list[Stmt]:
        span, dim = op.span, op.src.axes.index(op.dim)
        # The results are rounded once, after what the other blocks carry in is added.
        values = self.buffer("running", op.src.shape, op.dtype, ir.FRAGMENT)
        local = op.replace(src=values, dst=values, dim=dim)
        stmts, table = self.totals(local.total(values), op.dtype)
        carry = self.buffer("carry", table.shape[1:] or [1], op.dtype, ir.FRAGMENT)

        def gather(*at: Expr) -> Iterator[Stmt]:
            value = op.neutral(op.dtype)
            for rank in range(self.blocks - 1, 0, -1) if op.reverse else range(self.blocks - 1):
                precedes = self.rank < rank if op.reverse else self.rank > rank
                value = op.combined(value, ir.choose(precedes, table.load([rank, *at]), op.neutral(op.dtype)))
                yield ir.Bind(name := ir.variable("carried", op.dtype), value, span)
                value = name
            yield carry.store(at, value, span)

        def finish(*at: Expr) -> Stmt:
            return op.dst.store(at, op.combined(carry.load(at[:dim] + at[dim + 1 :]), values.load(at)), span)

        load = ops.Copy(op.src, values, span=span).to_stmt()
        ends = parallel(carry.shape, gather, span), parallel(values.shape, finish, span)
        return [load, *stmts, local.to_stmt(), *ends]
