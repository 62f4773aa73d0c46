"""Separate the loads of per-thread code from their uses, so that they can start earlier."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilelang.cuda.expand.shape_loops import without_dead_bindings
from tilelang.cuda.lower.unrolling import is_unrolled, runs_straight
from tilelang.cuda.lower.vectorize import MOVE, move
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.nodes import Buffer, Expr, Stmt

_MAX_HINTED_REGISTERS = 48


def loads_globally(stmt: Stmt) -> bool:
    return ir.GLOBAL in map(ir.space_of, effects_of(stmt).reads)


def registers_of(buffers: Iterable[Buffer]) -> int:
    return sum(-(-ir.bits_of(buffer) // 32) for buffer in buffers if ir.space_of(buffer) == ir.LOCAL)


def prefetch_hints(root: Stmt) -> Stmt | None:
    """What brings its loads into the cache, which takes no registers. None if they are many, or depend on another."""
    split = LoadSplit()

    def hint(stmt: Stmt) -> Stmt | None:
        if type(stmt) is ir.BufferStore:
            return ir.invoke("warm_element", ir.address(stmt.value, "r", 1))
        if ir.call_name(stmt) == MOVE:
            return ir.when(stmt.value.args[2], ir.invoke("warm_element", stmt.value.args[1]))
        return None

    hints = walk.rewrite_statements(without_dead_bindings(split.split(root, {})[0]), hint)
    is_direct = effects_of(hints).reads.isdisjoint(split.held) and not effects_of(hints).has(~ir.Effect.MEMORY)
    is_few = 0 < registers_of(split.held) <= _MAX_HINTED_REGISTERS
    return walk.with_fresh_variables(hints) if is_direct and is_few else None


class LoadSplit:
    """Gives the loads into new arrays, under the conditions that they had, and then the rest."""

    def __init__(self) -> None:
        self.held: list[Buffer] = []

    def cell(self, load: Expr, ranges: dict[Expr, int], count: int) -> Expr:
        size = math.prod(ranges.values()) * count
        self.held.append(ir.new_buffer(f"{load.source.name}_held", [size], ir.dtype_of(load), ir.LOCAL))
        return ir.load(self.held[-1], [ir.flatten(list(ranges), list(ranges.values())) * count])

    def split(self, stmt: Stmt, ranges: dict[Expr, int]) -> tuple[Stmt, Stmt]:
        """`ranges` has the unrolled loops around it."""
        loads, span = list[Stmt](), stmt.span

        def held(expr: Expr, path: tuple[Expr, ...] = ()) -> Expr:
            if ir.call_name(expr) == "address" or not walk.operands(expr):
                return expr
            expr = walk.with_operands(expr, [held(part, path + test) for part, test in walk.guarded_operands(expr)])
            is_global = type(expr) is ir.TensorLoad and ir.space_of(expr.source) == ir.GLOBAL
            if not is_global or dtypes.bits(ir.dtype_of(expr)) < 8:
                return expr
            cell = self.cell(expr, ranges, 1)
            loads.append(ir.when(ir.all_of(path), ir.store(cell.source, cell.indices, expr, span), span=span))
            return cell

        if ir.call_name(stmt) == MOVE and loads_globally(stmt) and ir.call_attrs(stmt.value).keys() == {"count"}:
            to, source = (pointer.args[0] for pointer in stmt.value.args[:2])
            count = ir.call_attrs(stmt.value)["count"]
            cell = self.cell(source, ranges, count)
            return move(cell, source, count, stmt.value.args[2], span), move(to, cell, count, True, span)
        if walk.children(stmt) and type(stmt) not in (ir.SeqStmt, ir.IfThenElse) and not runs_straight(stmt):
            return ir.seq(), stmt
        stmt = walk.map_own_expressions(stmt, held)
        inner = ranges | {stmt.loop_var: int(stmt.extent.value)} if is_unrolled(stmt) else ranges
        parts = [self.split(child, inner) for child in walk.children(stmt)]
        if type(stmt) in (ir.Bind, ir.SeqStmt) or any(loads_globally(first) for first, _ in parts):
            loads.append(walk.rebuild(stmt, bodies=[first for first, _ in parts]))
        return ir.seq(loads), walk.rebuild(stmt, bodies=[rest for _, rest in parts])
