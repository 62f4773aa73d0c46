"""Decide which block computes which tile, and when.

The grid becomes one sequence of tiles, ordered for L2 reuse or longest first. In a kernel with a producer each
resident block walks through many tiles, so that the next one loads during an epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.producer import pipelined_loops
from tilelang.cuda.schedule.multicast import Pairing
from tilelang.cuda.schedule.rings import PAIR
from tilelang.cuda.schedule.tile_counter import TileCounter
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel, Role
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.channels import Acquire, Release
from tilelang.transform.context import Context
from tilelang.transform.slicing import Slicer

_MAX_GRID_YZ = 65535
_L2_BUDGET = 16 << 20  # Bytes of tiles that blocks running together may hope to share.
_WAVES_TO_DRAW = 2  # With fewer, clearing the counter costs more than the early loads save.
_GROWS, _SHRINKS, _VARIES = 1, 2, 4


class BlockOrder:
    """What it needs of the kernel is gathered first, before the scheduler rewrites the loops."""

    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context, self.loops = kernel, context, pipelined_loops(kernel)
        stmts = list(walk.substatements(kernel.body))
        found = [self.trends_along(var, stmts) for var in kernel.block_vars]
        self.trends, self.skips_vary = [trend for trend, _ in found], any(skips for _, skips in found)
        self.counter: TileCounter | None = None
        """If persistent blocks would take their tiles from a counter."""
        self.loads = self.looped_loads()
        self.is_fixed = kernel.functions_read_grid or any(
            isinstance(extent, int) and extent <= 0 for extent in kernel.grid
        )
        polls = any(access.atomic for stmt in stmts if type(stmt) is ir.While for access in effects_of(stmt).accesses)
        effects = effects_of(kernel.body)
        self.obstacle = "the program relies on its blocks' places" if self.is_fixed else ""
        if polls or effects.has(Effect.ACQUIRES):
            self.obstacle = "blocks may wait for one another, and rely on the order in which they start"
        sizes = zip(kernel.grid, kernel.cluster or (), strict=False)
        if self.loops and not effects.has(Effect.CLUSTER | Effect.CONTROLS) and not self.is_fixed:
            if kernel.cluster and all((ir.static(extent) or 0) % size == 0 for extent, size in sizes):
                context.decide(kernel.span, "`cluster_dims`: left to the compiler, as the blocks exchange nothing")
                kernel.cluster = None
        self.obstacle = "the program arranges its own clusters" if kernel.cluster else self.obstacle

    def trends_along(self, var: Expr, stmts: list[Stmt]) -> tuple[int, bool]:
        """How the pipelined loops' trip counts follow a block index, and the tests by which they skip gemms.

        A window that slides both grows and shrinks.
        """
        known = {var: _GROWS}

        def of(expr: Expr) -> int:
            kind, parts = type(expr), [of(operand) for operand in walk.operands(expr)]
            if kind is ir.Sub:
                parts[1] = parts[1] & _VARIES | (parts[1] & _GROWS and _SHRINKS) | (parts[1] & _SHRINKS and _GROWS)
            is_scaled = kind in (ir.Mul, ir.FloorDiv, ir.Div) and (ir.static(expr.b) or 0) > 0
            is_monotonic = is_scaled or kind in (ir.Add, ir.Sub, ir.Min, ir.Max, ir.Cast)
            if kind is ir.TensorLoad and ir.space_of(expr.source) != ir.GLOBAL:
                return _VARIES
            combined = sum({bit for part in parts for bit in (_GROWS, _SHRINKS, _VARIES) if part & bit})
            return known.get(expr, 0) if kind is ir.Var else combined if is_monotonic else combined and _VARIES

        for stmt in stmts if self.loops else ():
            if type(stmt) in (ir.Bind, ir.For):
                known[stmt.var if type(stmt) is ir.Bind else stmt.loop_var] = of(walk.own_expressions(stmt)[0])
        branches = (stmt for loop in self.loops for stmt in walk.find(loop, ir.IfThenElse))
        tests = (stmt.condition for stmt in branches if ops.find(stmt, ops.Gemm) or walk.leaves_early(stmt))
        return next(filter(None, (of(loop.extent) for loop in self.loops)), 0), any(map(of, tests))

    def looped_loads(self) -> list[tuple[set[Expr], int, Buffer]]:
        """(variables used, bytes, tensor) for each tile that a pipelined loop reads."""
        loads = []
        for stmt in dict.fromkeys(inner for loop in self.loops for inner in walk.substatements(loop.body)):
            nest = Nest.match(stmt)
            if nest and len(nest.vars) > 1 and nest.is_static and type(nest.body) is ir.BufferStore:
                tensors = (item for item in expression_effects(nest.body.value).reads if ir.space_of(item) == ir.GLOBAL)
                size = math.prod(nest.extents)
                loads += [(walk.variables(stmt), size * dtypes.size(ir.dtype_of(item)), item) for item in tensors]
        return loads

    def may_persist(self, can_draw: bool) -> bool:
        tiles, obstacle = ir.static(math.prod(self.kernel.grid)), self.obstacle
        is_small = tiles is not None and tiles <= self.context.machine.multiprocessors
        if is_small or self.context.on(PassConfigKey.TL_DISABLE_PERSISTENT):
            return False
        is_uneven = any(trend not in (0, _GROWS | _SHRINKS) for trend in self.trends)
        is_long = tiles is None or tiles > _WAVES_TO_DRAW * self.context.machine.multiprocessors
        may_draw = self.context.may_add_workspace and not self.context.on(PassConfigKey.TL_DISABLE_TILE_COUNTER)
        if (is_uneven or self.skips_vary) and is_long and can_draw and may_draw:
            self.counter = TileCounter.create(self.kernel)
        if is_uneven and not self.counter:
            obstacle = "the tiles' trip counts differ, and here the hardware hands them out better than a counter"
        elif any(access.atomic for loop in self.loops for access in effects_of(loop).accesses):
            obstacle = "they would stay in step, and their atomics meet at the same addresses"
        if obstacle:
            self.context.decline(self.kernel.span, "no persistent blocks", obstacle)
        return not obstacle

    def panel(self, pairing: Pairing | None) -> tuple[int, bool] | None:
        """(panel size, whether it spans y) that makes the blocks running together read the fewest bytes."""
        (asked, spans_y), (x, y) = self.kernel.panel or (None, True), self.kernel.block_vars[:2]
        by_x, by_y = (
            sum(size for used, size, _ in self.loads if own in used and other not in used)
            for own, other in ((x, y), (y, x))
        )
        if asked == 0 or not (by_x and by_y):
            return (asked, spans_y) if asked else None
        rows = 2 ** round(math.log2(self.context.machine.multiprocessors * by_x / by_y) / 2)
        return max(1, int(rows) // (PAIR if pairing and pairing.axis == 1 else 1)), True

    def section(self, axis: int) -> int:
        """How many rows of blocks (heads, say) can run together while their tiles stay in L2."""
        rows = ir.static(math.prod(extent for dim, extent in enumerate(self.kernel.grid) if dim != axis))
        tensors = {load[2] for load in self.loads}
        size = ir.static(sum(math.prod(ir.shape_of(item)) * dtypes.size(ir.dtype_of(item)) for item in tensors))
        return min(rows, max(1, round(_L2_BUDGET * rows / size))) if rows and size else 8

    def apply(self, pairing: Pairing | None, is_persistent: bool) -> None:
        kernel, facts = self.kernel, self.kernel.facts()
        may_reorder = not self.obstacle and not self.context.on(PassConfigKey.TL_DISABLE_BLOCK_REORDER)
        slopes = [trend & ~_VARIES for trend in self.trends if may_reorder]
        uneven = next((axis for axis, slope in enumerate(slopes) if slope in (_GROWS, _SHRINKS)), None)
        panel = self.panel(pairing) if may_reorder and uneven is None and len(kernel.grid) > 1 else None
        too_tall = any(facts.bounds(extent)[1] > _MAX_GRID_YZ for extent in kernel.grid[1:])
        if self.obstacle and kernel.panel and kernel.panel[0]:
            self.context.decline(kernel.span, "use_swizzle: dropped", self.obstacle)
        if self.is_fixed or kernel.cluster or not (uneven is not None or panel or is_persistent or too_tall or pairing):
            return

        grid, size = [facts.simplify(ir.maximum(extent, 0)) for extent in kernel.grid], PAIR if pairing else 1
        total = facts.simplify(ir.ceildiv(math.prod(grid), size))
        counter = self.counter if is_persistent else None
        block, launched = ir.variable("block"), counter.blocks if counter else ir.variable("launched_blocks")

        def one_tile(tile: Expr, body: Stmt, role: Role | None) -> Stmt:
            def locate(tile: Expr, extents: Sequence[Expr]) -> list[Expr]:
                if uneven is None:
                    return _in_order(tile, extents) if panel is None else _in_panels(tile, extents, *panel)
                others, length = [extent for dim, extent in enumerate(extents) if dim != uneven], extents[uneven]
                row, rank, _ = _panel_position(tile, length, math.prod(others), self.section(uneven))
                found = _in_order(row, others)
                return [*found[:uneven], length - 1 - rank if slopes[uneven] == _GROWS else rank, *found[uneven:]]

            found, extra = _paired(tile, grid, pairing, locate) if pairing else (locate(tile, grid), [])
            binds = [ir.Bind(var, ir.cast(at, "int32")) for var, at in zip(kernel.block_vars, found, strict=True)]
            if pairing and role and role.name == "consumers" and not facts.is_multiple(math.prod(grid), PAIR):
                body = ir.when(tile * PAIR + pairing.rank < math.prod(grid), body, self.idle(body))
            return ir.seq(extra, binds, body)

        def over_tiles(body: Stmt, role: Role | None) -> Stmt:
            worker, workers, wave, tile = block // size, launched // size, ir.variable("wave"), ir.variable("tile")
            if counter:
                # A block learns only afterwards that a tile was its last.
                triggers = dict.fromkeys(walk.calls(body, "allow_next_grid"), ir.seq())
                body = one_tile(tile, walk.rewrite_statements(body, triggers.get), role)
                body = ir.seq(counter.over_tiles(tile, total, body), [*triggers][:1])
                kernel.ranges[tile] = 0, total
            elif is_persistent:
                body = walk.rewrite_statements(body, partial(_in_last_wave, tile + workers >= total))
                inner = [ir.Bind(tile, wave * workers + worker), one_tile(tile, body, role)]
                body = ir.loop(wave, ir.ceildiv(total - worker, workers), inner, keep_rolled=True)
            else:
                body = one_tile(worker, body, role)
            # Each role has its own copies of the block's indices.
            own = {var: ir.variable(var.name, ir.dtype_of(var)) for var in (*kernel.block_vars, *unbound)}
            kernel.ranges |= {own[var]: (0, extent) for var, extent in zip(kernel.block_vars, kernel.grid, strict=True)}
            return walk.with_fresh_variables(body, own)

        unbound = walk.variables(pairing.shares) if pairing else set()
        kernel.rewrite_roles(over_tiles)
        count = ir.Bind(launched, ir.pure("grid_blocks", [], "int32")) if is_persistent else None
        kernel.body = ir.seq(count, pairing and ir.Bind(pairing.rank, block % PAIR), kernel.body)
        kernel.ranges[launched] = size, 2**20
        kernel.block_vars, kernel.grid, kernel.is_persistent = (block,), (total * size,), is_persistent
        kernel.cluster = (PAIR, 1, 1) if pairing else None
        order = "longest first" if uneven is not None else f"in panels of {panel[0]}" if panel else "in order"
        where = ", on persistent blocks" * is_persistent + " that draw them from a counter" * bool(counter)
        self.context.decide(kernel.span, f"tiles {order}{where}")

    def idle(self, body: Stmt) -> Stmt:
        """What the partner of an odd grid's last block does: it only releases the tiles."""
        signals = (stmt for stmt in walk.substatements(body) if isinstance(ops.tile_op(stmt), Acquire | Release))
        return Slicer(self.kernel, body, lambda _: True, True).extract({stmt: stmt for stmt in signals})


def _in_last_wave(is_last: Expr, stmt: Stmt) -> Stmt | None:
    """The next launch may start once every tile has allowed it, and so every block's last."""
    return ir.when(is_last, stmt, span=stmt.span) if ir.call_effect(stmt) == Effect.ALLOWS_LAUNCH else None


def _in_order(tile: Expr, extents: Sequence[Expr]) -> list[Expr]:
    return ir.unflatten(tile, extents[::-1])[::-1]


def _paired(pair: Expr, grid: Sequence[Expr], pairing: Pairing, locate: Any) -> tuple[list[Expr], list[Stmt]]:
    """A block's indices, and the binding of `shares`. The last row of an odd axis comes after all the others."""
    axis, is_even = pairing.axis, ir.static(pairing.shares) == 1
    halved = [extent // PAIR if dim == axis else extent for dim, extent in enumerate(grid)]
    found = locate(pair, halved if is_even else [ir.maximum(extent, 1) for extent in halved])
    found[axis] = found[axis] * PAIR + pairing.rank
    if is_even:
        return found, []
    others = [extent for dim, extent in enumerate(grid) if dim != axis]
    last = _in_order(ir.minimum((pair - math.prod(halved)) * PAIR + pairing.rank, math.prod(others) - 1), others)
    last.insert(axis, grid[axis] - 1)
    chosen = [
        ir.Select(pairing.shares, ir.cast(a, "int32"), ir.cast(b, "int32")) for a, b in zip(found, last, strict=True)
    ]
    return chosen, [ir.Bind(pairing.shares, ir.as_expr(pair < math.prod(halved)))]


def _in_panels(tile: Expr, extents: Sequence[Expr], size: int, spans_y: bool) -> list[Expr]:
    long, across = extents[:2] if spans_y else extents[1::-1]
    index, along, panel = _panel_position(tile % (long * across) if len(extents) > 2 else tile, long, across, size)
    # Each panel starts where the last one ended, whose tiles are still in L2.
    along = ir.Select(ir.equals(panel % 2, 0), ir.as_expr(along), long - 1 - ir.as_expr(along))
    return [*((along, index) if spans_y else (index, along)), *[tile // (long * across)] * (len(extents) - 2)]


def _panel_position(tile: Expr, long: Expr, across: Expr, size: int) -> tuple[Expr, Expr, Expr]:
    """(index across the panels, index along them, panel), with the first changing fastest."""
    size = min(size, across) if isinstance(across, int) else size
    panel, within = tile // (long * size), tile % (long * size)
    width = (
        size
        if isinstance(across, int) and across % size == 0
        else ir.maximum(ir.minimum(size, across - panel * size), 1)
    )
    return panel * size + within % width, within // width, panel
