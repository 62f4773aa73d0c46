"""Start the loads of several unrolled iterations before the first of them branches.

The CUDA compiler moves no load up across a branch, so each iteration would wait for memory alone. An exact division
has a branch too.

    for r in unrolled(16):              for batch in unrolled(4):
        if rows[r] >= 0:                    for r in the batch: if rows[r] >= 0: held[r % 4] = X[rows[r]]
            use(X[rows[r]])     ->          for r in the batch: if rows[r] >= 0: use(held[r % 4])
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilelang.config import PassConfigKey
from tilelang.cuda.expand.shape_loops import without_dead_bindings
from tilelang.cuda.lower.unrolling import is_unrolled, runs_straight
from tilelang.cuda.lower.vectorize import MOVE, move
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.context import Context

_REGISTERS = 24  # For the loads in flight. More would often cost a resident block.
_BUSY = 40  # Registers. Beside so many of a loop's own, a batch costs one too, and hints take its place.
_LONG = 1024  # Statements, once unrolled.
_MAX_HINTED = 48  # Registers' worth.
_ENOUGH = 8  # An iteration that loads this many gains too little from a second.


def batch_loads(kernel: Kernel, context: Context) -> None:
    if kernel.entry_registers or context.on(PassConfigKey.TL_DISABLE_EARLY_LOADS):
        return
    counters = {loop.loop_var for loop in walk.find(kernel.body, ir.For) if is_unrolled(loop)}
    divides_exactly = not context.on(PassConfigKey.TL_ENABLE_FAST_MATH)

    def branches(loop: Stmt) -> bool:
        """Whether each iteration has a branch of its own between two uses of loads."""
        own = walk.defined_variables(loop)
        for guard in walk.find(loop, ir.IfThenElse):
            tested = walk.variables(guard.condition)
            if tested & own and tested - counters and _loads(guard.then_case) and _is_branch(guard):
                return True
        return any(_is_long_choice(expr) or (divides_exactly and _is_division(expr)) for expr in walk.expressions(loop))

    def visit(loop: Stmt) -> Stmt | None:
        if not runs_straight(loop) or "unroll_factor" in ir.attrs_of(loop) or not _loads(loop) or not branches(loop):
            return None
        effects = effects_of(loop)
        tensors = [buffer for buffer in effects.touched if ir.space_of(buffer) == ir.GLOBAL]
        is_plain = not effects.has(~ir.Effect.MEMORY)
        are_apart = all(context.is_argument(kernel, tensor) for tensor in tensors)
        return _batched(loop, kernel) if is_plain and are_apart else None

    kernel.body = walk.rewrite_statements(kernel.body, visit)


def _loads(stmt: Stmt) -> bool:
    return bool(ir.in_space(effects_of(stmt).reads, ir.GLOBAL))


def _registers(buffers: Iterable[Buffer]) -> int:
    return sum(-(-ir.bits_of(buffer) // 32) for buffer in ir.in_space(buffers, ir.LOCAL))


def _is_branch(guard: Stmt) -> bool:
    """Whether ptxas cannot predicate it: it does so for one statement, or for two that only set registers."""
    is_in_registers = set(map(ir.space_of, effects_of(guard).writes)) <= {ir.LOCAL}
    return len(ir.statements(guard.then_case)) > 1 + is_in_registers


def _is_division(expr: Expr) -> bool:
    return type(expr) is ir.Div and ir.dtype_of(expr) == "float32" and type(expr.b) is not ir.FloatImm


def _is_long_choice(expr: Expr) -> bool:
    """Whether it loads and calls a function on one side only, which is too much to predicate."""
    side = list(walk.subexpressions(expr.args[1])) if ir.call_name(expr) == "if_then_else" else []
    loads = any(type(node) is ir.TensorLoad and ir.space_of(node.source) == ir.GLOBAL for node in side)
    return loads and any(type(node) is ir.Call and not ir.is_choice(node) for node in side)


def _batched(loop: Stmt, kernel: Kernel) -> Stmt | None:
    trial = _Split()
    loads, uses = trial.split(loop.body, {})
    loads = without_dead_bindings(loads)
    moves_alone = kernel.storages(effects_of(loads).reads).isdisjoint(kernel.storages(effects_of(loop).writes))
    if _loads(uses) or not moves_alone or effects_of(loads).has(~ir.Effect.MEMORY):
        return None
    extent, most = int(loop.extent.value), _REGISTERS // _registers(trial.held)
    size = max((size for size in range(2, most + 1) if extent % size == 0), default=1)
    if size == 1 or _registers(trial.held) >= _ENOUGH or loop.loop_var not in walk.variables(loads):
        return None
    if _registers(effects_of(loop).touched & set(kernel.buffers)) > _BUSY:
        return ir.seq(_hints(loop, loads, trial.held, kernel), loop)
    batch, member = ir.variable("batch") if size < extent else 0, ir.variable(loop.loop_var.name)
    split = _Split()
    loads, uses = split.split(walk.substitute(loop.body, {loop.loop_var: batch * size + member}), {member: size})

    def over(var: Expr, count: int, body: Stmt, keep_rolled: bool = False) -> Stmt:
        kind, attrs = (ir.ForKind.SERIAL, {"keep_rolled": True}) if keep_rolled else (loop.kind, {})
        return ir.loop(var, count, body, kind, loop.span, **ir.attrs_of(loop) | attrs)

    loads = walk.with_fresh_variables(over(member, size, without_dead_bindings(loads)))
    body = ir.seq(*map(ir.AllocBuffer, split.held), loads, over(member, size, uses))
    if size == extent:
        return body
    # No load passes from one batch into another, so many copies would only fill the instruction cache.
    is_long = extent * len(walk.substatements(body)) > _LONG
    return over(batch, extent // size, body, keep_rolled=is_long and _indexes_registers_alike(body))


def _indexes_registers_alike(body: Stmt) -> bool:
    """Whether only the counters of its own loops choose among registers."""
    counters = {loop.loop_var for loop in walk.find(body, ir.For)}
    local = (access for access in effects_of(body).accesses if ir.space_of(access.buffer) == ir.LOCAL)
    return all(access.indices is not None and walk.variables(*access.indices) <= counters for access in local)


def _hints(loop: Stmt, loads: Stmt, held: list[Buffer], kernel: Kernel) -> Stmt | None:
    """What brings each thread's own vectors of tensors into the cache. Hints at one address would queue in L2."""

    def hint(stmt: Stmt) -> Stmt | None:
        if ir.call_name(stmt) != MOVE:
            return ir.seq() if type(stmt) is ir.BufferStore else None
        source, condition = stmt.value.args[1], stmt.value.args[2]
        is_own = ir.space_of(source.args[0].source) == ir.GLOBAL and kernel.thread_var in walk.variables(source)
        return ir.when(condition, ir.invoke("warm_element", source)) if is_own else ir.seq()

    hints = walk.rebuild(loop, bodies=[without_dead_bindings(walk.rewrite_statements(loads, hint))])
    is_direct = _loads(hints) and effects_of(hints).reads.isdisjoint(held)
    is_few = loop.extent.value * _registers(held) <= _MAX_HINTED
    return walk.with_fresh_variables(hints) if is_direct and is_few else None


class _Split:
    """Cuts an iteration in two: the loads into new arrays, under the conditions that they had, and the rest."""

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

        if ir.call_name(stmt) == MOVE and _loads(stmt) and ir.call_attrs(stmt.value).keys() == {"count"}:
            to, source = (pointer.args[0] for pointer in stmt.value.args[:2])
            count = ir.call_attrs(stmt.value)["count"]
            cell = self.cell(source, ranges, count)
            return move(cell, source, count, stmt.value.args[2], span), move(to, cell, count, True, span)
        if walk.children(stmt) and type(stmt) not in (ir.SeqStmt, ir.IfThenElse) and not runs_straight(stmt):
            return ir.seq(), stmt
        stmt = walk.map_own_expressions(stmt, held)
        inner = ranges | {stmt.loop_var: int(stmt.extent.value)} if is_unrolled(stmt) else ranges
        parts = [self.split(child, inner) for child in walk.children(stmt)]
        if type(stmt) in (ir.Bind, ir.SeqStmt) or any(_loads(first) for first, _ in parts):
            loads.append(walk.rebuild(stmt, bodies=[first for first, _ in parts]))
        return ir.seq(loads), walk.rebuild(stmt, bodies=[rest for _, rest in parts])
