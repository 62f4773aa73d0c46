"""Choose which serial loops the CUDA compiler unrolls: those that index registers, or are short and use memory."""

from __future__ import annotations

import math
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.limits import MAX_UNROLLED_COPIES
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.transform.context import Context

MAX_REGISTER_COPIES = 512
_MAX_INDEXING_LOOP = 128
_MAX_LOADING_COPIES = 64
_MAX_CARRYING_LOOP = 8
_PREDICATES = 7  # A guarded load in flight holds one, so more copies of it only take registers.
_LOADS_IN_FLIGHT = 16
_MAX_LOADING_STATEMENTS = 16


def is_unrolled(stmt: Stmt) -> bool:
    return type(stmt) is ir.For and stmt.kind == ir.ForKind.UNROLLED and bool(ir.static(stmt.extent))


def runs_straight(stmt: Stmt) -> bool:
    """Whether it is an unrolled loop that no jump cuts short, so each iteration gets to all of its statements."""
    return is_unrolled(stmt) and not walk.leaves_early(stmt.body)


def unrolled_loops(extents: dict[Expr, int], body: Any, span: Span) -> Stmt:
    stmt = ir.seq(body)
    for var, extent in reversed(extents.items()):
        stmt = ir.loop(var, extent, stmt, ir.ForKind.UNROLLED, span)
    return stmt


def unroll_loops(kernel: Kernel, context: Context) -> None:
    kernel.body = _unrolled(kernel.body, kernel.facts())[0]


def _unrolled(stmt: Stmt, facts: Facts) -> tuple[Stmt, int]:
    """The statement, and how many copies of its innermost part unrolling makes."""
    results = [_unrolled(child, facts) for child in walk.children(stmt)]
    copies = max((count for _, count in results), default=1)
    least, extent = facts.bounds(ir.folded(stmt.extent)) if type(stmt) is ir.For else (0, -1)
    if least != extent:
        return walk.rebuild(stmt, bodies=[child for child, _ in results]) if results else stmt, copies
    kind, body, attrs = stmt.kind, results[0][0], ir.attrs_of(stmt)
    if kind == ir.ForKind.UNROLLED and extent * copies > MAX_UNROLLED_COPIES and not attrs.get("unroll_factor"):
        kind = ir.ForKind.SERIAL
    if kind == ir.ForKind.SERIAL and extent <= _MAX_INDEXING_LOOP and extent * copies <= MAX_REGISTER_COPIES:
        indexed = [at for at in effects_of(body).accesses if stmt.loop_var in walk.variables(*at.indices or ())]
        loads = any(ir.space_of(access.buffer) == ir.GLOBAL and not access.is_write for access in indexed)
        overlaps = loads and not attrs and _is_straight(body)
        folds = _is_ragged(stmt, body) or (extent <= _MAX_CARRYING_LOOP and _carries_through_shared(stmt, body))
        if any(ir.space_of(access.buffer) == ir.LOCAL for access in indexed) or (folds and not attrs):
            kind = ir.ForKind.UNROLLED
        elif overlaps and _count_guarded_loads(stmt.body) >= _PREDICATES:
            attrs = {"keep_rolled": True}
        elif overlaps and extent * copies <= _MAX_LOADING_COPIES:
            kind = ir.ForKind.UNROLLED
        elif overlaps and copies == 1 and walk.find(body, ir.IfThenElse):  # Without one, NVRTC unrolls enough.
            kind, attrs = ir.ForKind.UNROLLED, {"unroll_factor": _LOADS_IN_FLIGHT}
    copies *= 1 if kind == ir.ForKind.SERIAL else extent
    return ir.loop(stmt.loop_var, extent, body, kind, stmt.span, **attrs), copies


def _carries_through_shared(loop: Stmt, body: Stmt) -> bool:
    """Whether a thread updates the same shared elements in each iteration. Unrolled, it keeps them in registers."""
    effects, stores = effects_of(body), walk.find(body, ir.BufferStore)
    updates = [stmt for stmt in stores if ir.space_of(stmt.buffer) == ir.SHARED and stmt.buffer in effects.reads]
    is_fixed = all(loop.loop_var not in walk.variables(*stmt.indices) for stmt in updates)
    return bool(updates) and is_fixed and not (effects.kinds or walk.find(body, ir.IfThenElse, ir.While))


def _guards_load(stmt: Stmt) -> bool:
    return type(stmt) is ir.IfThenElse and ir.GLOBAL in map(ir.space_of, effects_of(stmt.then_case).reads)


def _is_ragged(loop: Stmt, body: Stmt) -> bool:
    """Whether it makes batches of loads under a test such as `batch * 8 + k < 50`, which unrolling decides."""
    batches = (inner for inner in ir.statements(body) if is_unrolled(inner))
    tests = ((batch, batch.body.condition) for batch in batches if _guards_load(batch.body))
    return any(is_index(test) and walk.variables(test) == {loop.loop_var, batch.loop_var} for batch, test in tests)


def _count_guarded_loads(stmt: Stmt, loops: tuple[Stmt, ...] = ()) -> int:
    """How many different conditions its serial loops put around loads, as a padded window's do."""
    if _guards_load(stmt):
        tested = walk.variables(stmt.condition)
        return math.prod(ir.static(loop.extent) or 1 for loop in loops if loop.loop_var in tested)
    inner = (*loops, stmt) if type(stmt) is ir.For and stmt.kind == ir.ForKind.SERIAL else loops
    return max((_count_guarded_loads(child, inner) for child in walk.children(stmt)), default=0)


def _is_straight(body: Stmt) -> bool:
    """Whether it is a little arithmetic with nothing that stops a load from starting early."""
    stmts = list(walk.substatements(body))
    repeats = any(type(stmt) is ir.While or (type(stmt) is ir.For and stmt.kind == ir.ForKind.SERIAL) for stmt in stmts)
    return len(stmts) <= _MAX_LOADING_STATEMENTS and not (repeats or effects_of(body).opaque or walk.leaves_early(body))
