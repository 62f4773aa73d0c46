"""Work on two lanes of a vector loop with one instruction, where that gives the same values."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilelang.cuda.analysis.contiguity import Contiguity
from tilelang.cuda.analysis.runs import VectorLoop
from tilelang.cuda.lower.unrolling import is_unrolled, unrolled_loops
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.nodes import Expr, Stmt

_OPERATORS = {ir.Add: "pair_add", ir.Sub: "pair_sub", ir.Mul: "pair_mul", ir.Max: "pair_max", ir.Min: "pair_min"}
_FUNCTIONS = {"abs": "pair_abs", "neg": "pair_neg"}
_E4M3 = ("float8_e4m3fn", "float8_e4m3")
_NARROWED = (*dtypes.HALVES, *dtypes.FLOAT8, "float4_e2m1fn")


def in_pairs(loop: VectorLoop) -> Stmt:
    """The loop, unrolled. Its memory accesses should be in registers by now."""
    if not loop.lanes or list(loop.lanes.values())[-1] % 2:
        return unrolled_loops(loop.lanes, loop.body, loop.span)
    before, body = _with_packed_widening(loop)
    loop = VectorLoop(loop.lanes, body, loop.span, loop.contiguity) if before else loop
    return ir.seq(before, _with_packed_arithmetic(loop) or _with_packed_narrowing(loop))


def narrowed_in_pairs(stmt: Stmt, contiguity: Contiguity) -> Stmt:
    """An unrolled loop's iterations need not be independent for this, as nothing in it sees the stores that wait."""
    items = ir.statements(stmt.body) if is_unrolled(stmt) and not ir.attrs_of(stmt) else []
    is_flat = all(type(item) in (ir.BufferStore, ir.Bind) for item in items)
    if not (is_flat and any(map(_is_narrowing, items))) or stmt.extent.value % 2 or effects_of(stmt).kinds:
        return stmt
    return _with_packed_narrowing(VectorLoop({stmt.loop_var: int(stmt.extent.value)}, stmt.body, stmt.span, contiguity))


def _over_pairs(loop: VectorLoop, body: Any) -> Stmt:
    """Loops in which the last lane takes only its even values."""
    lane, extent = list(loop.lanes.items())[-1]
    counts = loop.lanes | {lane: extent // 2}
    counters = {each: ir.variable("v") if count > 1 else 0 for each, count in counts.items()}
    extents = {counters[each]: count for each, count in counts.items() if count > 1}
    return unrolled_loops(extents, walk.substitute(ir.seq(body), counters | {lane: counters[lane] * 2}), loop.span)


def _operation(expr: Expr) -> str | None:
    name = _OPERATORS.get(type(expr)) or _FUNCTIONS.get(ir.call_name(expr))
    return name if name and ir.dtype_of(expr) in dtypes.HALVES else None


def _with_packed_arithmetic(loop: VectorLoop) -> Stmt | None:
    """For a loop that only computes 16-bit floats into registers."""
    items, lane, effects = ir.statements(loop.body), list(loop.lanes)[-1], effects_of(loop.body)
    if any(type(stmt) not in (ir.BufferStore, ir.Bind) for stmt in items) or effects.kinds:
        return None
    if any(ir.dtype_of(stmt.value) not in dtypes.HALVES for stmt in items):
        return None
    changing = (access for access in effects.accesses if loop.kernel.storage(access.buffer) in loop.written)
    if not any(_operation(stmt.value) for stmt in items) or not all(
        ir.dtype_of(access.buffer) in dtypes.HALVES and loop.is_pair_aligned(access.buffer, access.indices or (), lane)
        for access in changing
    ):
        return None
    named: dict[Expr, Expr] = {}

    def paired(expr: Expr) -> Expr:
        dtype = f"{ir.dtype_of(expr)}x2"
        if (name := _operation(expr)) is not None:
            return ir.pure(name, map(paired, walk.operands(expr)), dtype)
        if type(expr) is ir.Var and expr in named:
            return named[expr]
        if type(expr) is ir.TensorLoad and loop.is_pair_aligned(expr.source, expr.indices, lane):
            return ir.call("load_pair", [ir.address(expr, "r", 2)], dtype)
        is_narrowing = type(expr) is ir.Cast and ir.dtype_of(expr.value) == "float32"
        halves = []
        for half in (0, 1):
            values = {var: ir.pure("lane", [pair, half], ir.dtype_of(var)) for var, pair in named.items()}
            halves.append(walk.substitute(expr.value if is_narrowing else expr, values | {lane: lane + half}))
        if is_narrowing:
            return ir.pure("pack_narrowed", halves, dtype, template=(ir.dtype_of(expr),))
        return ir.pure("pack", halves, dtype)

    body = []
    for stmt in items:
        value = paired(stmt.value)
        if type(stmt) is ir.Bind:
            named[stmt.var] = ir.variable(stmt.var.name, ir.dtype_of(value))
            body.append(ir.Bind(named[stmt.var], value, stmt.span))
        else:
            target = ir.address(ir.load(stmt.buffer, stmt.indices), "w", 2)
            body.append(ir.Evaluate(ir.call("store_pair", [target, value]), stmt.span))
    return _over_pairs(loop, body)


def _with_packed_widening(loop: VectorLoop) -> tuple[list[Stmt], Stmt]:
    """What converts e4m3 operands to float16 before the loop, which is exact, and the body that reads those."""
    before: list[Stmt] = []
    cells: dict[Any, tuple[Expr, Expr]] = {}
    lanes = loop.lanes

    def widened(expr: Expr) -> Expr | None:
        source = expr.value if type(expr) is ir.Cast else expr
        is_load = source is not expr and type(source) is ir.TensorLoad
        if is_load and ir.dtype_of(source) in _E4M3 and loop.is_hoistable(source):
            key = source.source, ir.fingerprint(*source.indices)
            if key not in cells and loop.is_pair_aligned(source.source, source.indices, list(lanes)[-1]):
                halves = ir.new_buffer("halves", [math.prod(lanes.values())], "float16", ir.LOCAL)
                cells[key] = source, ir.load(halves, [ir.flatten(list(lanes), list(lanes.values()))])
                widen = ir.call("widen_pair", [ir.address(cells[key][1], "w", 2), ir.address(source, "r", 2)])
                before.extend([ir.AllocBuffer(halves), _over_pairs(loop, ir.Evaluate(widen, loop.span))])
            if key in cells and ir.same(cells[key][0], source):
                return ir.cast(cells[key][1], ir.dtype_of(expr))
        return None

    if not any(ir.dtype_of(buffer) in _E4M3 for buffer in effects_of(loop.body).reads):
        return [], loop.body
    # An index that is used only under a condition may be out of range.
    rewrite = partial(walk.rewrite_unconditional, rewrite=widened)
    return before, ir.seq([walk.map_own_expressions(stmt, rewrite) for stmt in ir.statements(loop.body)])


def _is_narrowing(stmt: Stmt) -> bool:
    is_cast = type(stmt) is ir.BufferStore and type(stmt.value) is ir.Cast
    return is_cast and ir.dtype_of(stmt.value.value) == "float32" and ir.dtype_of(stmt.value) in _NARROWED


def _can_wait(store: Stmt, place: int, loop: VectorLoop) -> bool:
    """Whether nothing in the loop sees what the statement at `place` stores. Its lane may read the element before."""
    storage, items = loop.kernel.storage(store.buffer), ir.statements(loop.body)
    earlier, later = (effects_of(ir.seq(part)) for part in (items[: place + 1], items[place + 1 :]))
    touches = [access for access in earlier.accesses if loop.kernel.storage(access.buffer) == storage]
    is_in_place = len(loop.lanes) == 1 and all(
        access.buffer.same_as(store.buffer) and ir.same(access.indices or (), store.indices) for access in touches
    )
    return (len(touches) == 1 or is_in_place) and storage not in loop.kernel.storages(later.touched)


def _with_packed_narrowing(loop: VectorLoop) -> Stmt:
    """The scalar loop, with narrowing from float32 done two elements at a time after it."""
    before, after, items, lanes = [], [], ir.statements(loop.body), loop.lanes
    for place, stmt in enumerate(items):
        is_paired = _is_narrowing(stmt) and loop.is_pair_aligned(stmt.buffer, stmt.indices, list(lanes)[-1])
        if is_paired and _can_wait(stmt, place, loop):
            cell, items[place] = stmt.value.value, None
            is_held = type(cell) is ir.TensorLoad and loop.kernel.storage(cell.source) not in loop.written
            if not (is_held and loop.is_pair_aligned(cell.source, cell.indices, list(lanes)[-1])):
                wide = ir.new_buffer("wide", [math.prod(lanes.values())], "float32", ir.LOCAL)
                cell = ir.load(wide, [ir.flatten(list(lanes), list(lanes.values()))])
                items[place] = ir.store(wide, cell.indices, stmt.value.value, stmt.span)
                before.append(ir.AllocBuffer(wide))
            operands = [ir.address(ir.load(stmt.buffer, stmt.indices), "w", 2), ir.address(cell, "r", 2)]
            name = "convert_nibbles" if dtypes.bits(ir.dtype_of(stmt.buffer)) == 4 else "convert_pair"
            after.append(_over_pairs(loop, ir.Evaluate(ir.call(name, operands), stmt.span)))
    return ir.seq(before, unrolled_loops(lanes, items, loop.span) if ir.statements(items) else None, after)
