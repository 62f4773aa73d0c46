"""Pair neighbouring blocks, so that each fetches half of the tiles that both need."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.producer import pipelined_loops
from tilelang.cuda.schedule.loads import EngineLoads
from tilelang.cuda.schedule.rings import PAIR
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr, Stmt

_MIN_SHARED_TILE_BYTES = 8192
_MAX_WORK_PER_BYTE = 288  # Multiplications times their operands' size, which measures the tensor cores' time.


@dataclass(frozen=True, eq=False)
class Pairing:
    axis: int
    """The grid axis along which the blocks of a pair are neighbours."""
    fills: frozenset[Stmt]
    """The loads that they share."""
    rank: Expr
    shares: Expr
    """False in the last row of an odd axis. Its blocks pair up with each other, and keep in step but share nothing."""


def pair_blocks(engine: EngineLoads, order_obstacle: str) -> Pairing | None:
    """Along the axis on which a pair would fetch the most bytes twice. An even axis is preferred."""
    kernel, context, facts = engine.kernel, engine.context, engine.facts
    if not engine.loads or not context.machine.has_multicast or context.on(PassConfigKey.TL_DISABLE_MULTICAST):
        return None
    loops, loads = pipelined_loops(kernel), {fill: load for fill, load in engine.loads.items() if load}
    looped = dict.fromkeys(stmt for loop in loops for stmt in walk.substatements(loop))
    gemms = [op for op in map(ops.tile_op, looped) if isinstance(op, ops.Gemm)]
    work = sum(math.prod(gemm.mnk) * dtypes.size(gemm.a.dtype) for gemm in gemms)
    blocks = ir.static(math.prod(kernel.grid))
    obstacle = order_obstacle
    if blocks is not None and blocks <= context.machine.multiprocessors:
        obstacle = "starting clusters costs more than it saves in a grid of one wave"
    elif work > _MAX_WORK_PER_BYTE * sum(load.tile.bytes for fill, load in loads.items() if fill in looped):
        obstacle = "the loop loads too little to pay for tying two blocks to the slower one's pace"
    elif any(ops.find(loop, ops.Reduce) for loop in loops) and {dtypes.bits(gemm.a.dtype) for gemm in gemms} == {8}:
        obstacle = "with 8-bit gemms the arithmetic sets the pace, which tying two blocks together would slow"
    if obstacle:
        context.decline(loops[0].span, "no multicast", obstacle)
        return None
    control = walk.variables(engine.slicer.extract(dict.fromkeys(loads, ir.invoke("commit_copies"))))
    used = {fill: walk.variables(engine.slicer.extract({fill: fill})) for fill in loads}
    candidates = []
    for axis, (var, extent) in enumerate(zip(kernel.block_vars, kernel.grid, strict=True)):
        is_even = facts.is_multiple(extent, PAIR)
        fills = [fill for fill, load in loads.items() if var not in used[fill] and load.has_bands(kernel, PAIR)]
        saved = sum(loads[fill].tile.bytes for fill in fills if fill in looped)
        is_in_step = control.isdisjoint([var] if is_even else kernel.block_vars)
        if is_in_step and saved >= _MIN_SHARED_TILE_BYTES and ir.static(extent) != 1:
            candidates.append((is_even, saved, -axis, fills))
    if not candidates:
        context.decline(
            loops[0].span, "no multicast", "no neighbouring blocks take the same steps through a large tile"
        )
        return None
    is_even, _, axis, fills = max(candidates, key=lambda item: item[:3])
    shares = ir.as_expr(True) if is_even else ir.variable("shares", "bool")
    return Pairing(-axis, frozenset(fills), ir.variable("cluster_rank"), shares)
