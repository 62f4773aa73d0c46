"""Persistent blocks draw their next tile from a counter, where tiles differ in length.

    for tile in drawn(total):          launch:    counter = 0
        body                    ->     launch:    tile = block
                                                  while tile < total:
                                                      body
                                                      producer:  tile = blocks + counter++; send(tile)
                                                      others:    tile = receive()

Needs every role. The counter is a workspace, so calls share nothing, whatever their streams or graphs. No result
depends on which block has which tile.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilelang.cuda.arch import WARP
from tilelang.cuda.lowering import device
from tilelang.cuda.schedule.rings import Ring
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.layout import SharedLayout
from tilelang.transform.context import Context


@dataclass(frozen=True, eq=False)
class TileCounter:
    """The attribute "drawn" of a loop whose iterations the blocks share out."""

    ring: Ring
    """It carries the next tile's index."""
    blocks: Expr
    cell: Expr
    """It holds the tile, so that no pass takes a block's next tile to be this one's neighbour."""

    @staticmethod
    def create(kernel: Kernel) -> TileCounter:
        ticket = kernel.allocate("next_tile", (1,), "int32", ir.SHARED, SharedLayout((1,), 32))
        ring = Ring.create(kernel, (ticket,), 1, is_touched=True, is_stored=True)
        return TileCounter(ring, ir.variable("launched_blocks"), kernel.scalar("drawn"))

    def over_tiles(self, tile: Expr, total: Expr, body: Stmt) -> Stmt:
        turn = ir.variable("turn")
        steps = [ir.assign(self.cell, turn), ir.Bind(tile, self.cell), body]
        return ir.loop(turn, total, steps, keep_rolled=True, drawn=self)


def draw_tiles(func: ir.PrimFunc, context: Context) -> ir.PrimFunc:
    counter, clearings = ir.new_buffer("tile_counter", (1,), "int32", ir.GLOBAL), []

    def visit(stmt: Stmt) -> Any:
        kernel = Kernel.match(stmt)
        if kernel is None:
            return None
        if not (loops := [loop for loop in walk.find(kernel.body, ir.For) if "drawn" in ir.attrs_of(loop)]):
            return stmt
        # With no more tiles than multiprocessors, the first launch would be all cost.
        is_counted = ir.as_expr(kernel.facts().simplify(kernel.grid[0] > context.machine.multiprocessors))
        _lower(kernel, loops, counter, is_counted)
        clearings.append(_clearing(kernel, counter, context).to_stmt())
        return [ir.when(is_counted, clearings[-1]), kernel.to_stmt()]

    body = walk.rewrite_statements(func.body, visit)
    return context.add_workspace(counter, body, ir.seq(clearings, context.func.body)) if clearings else func


def _clearing(user: Kernel, counter: Buffer, context: Context) -> Kernel:
    kernel = Kernel("clear_counter_kernel", (ir.variable("block"),), (1,), ir.variable("tid"), 1, span=user.span)
    kernel.is_dependent = context.launches_early
    signals = [device("allow_next_grid"), device("await_previous_grid")] * kernel.is_dependent
    kernel.body = ir.seq(signals, ir.store(counter, [0], 0))
    return kernel


def _lower(kernel: Kernel, loops: list[Stmt], counter: Buffer, is_counted: Expr) -> None:
    """There is a loop for each role, and the first is the producer's."""
    scheduler = ir.attrs_of(loops[0])["drawn"]
    tile, ticket = scheduler.cell, ir.load(scheduler.ring.buffers[0], [0])
    reserve, publish, acquire, release = scheduler.ring.signals()
    taken = ir.assign(tile, ops.atomic("add", ir.load(counter, [0]), 1))
    drawn = [ir.when(is_counted, taken), ir.assign(tile, tile + scheduler.blocks), ir.assign(ticket, tile)]
    sending = [reserve, ir.when(ir.equals(kernel.thread_var % WARP, 0), drawn), publish]
    receiving = [acquire, ir.assign(tile, ticket), release]

    def repeated(loop: Stmt) -> list[Stmt]:
        work = (stmt for stmt in ir.statements(loop.body) if loop.loop_var not in walk.variables(stmt))
        uniform = ir.assign(tile, ir.call("warp_uniform", [tile], "int32"))
        steps = ir.seq(work, sending if loop is loops[0] else receiving, uniform)
        return [ir.assign(tile, kernel.block_vars[0]), ir.While(tile < loop.extent, steps, loop.span)]

    kernel.body = walk.rewrite_statements(kernel.body, {loop: repeated(loop) for loop in loops}.get)
