"""Start the loads of several unrolled iterations before the first of them branches.

The CUDA compiler moves no load up across a branch, so each iteration would wait for memory alone. An exact division
has a branch too.

    for r in unrolled(16):              for batch in unrolled(4):
        if rows[r] >= 0:                    for r in the batch: if rows[r] >= 0: held[r % 4] = X[rows[r]]
            use(X[rows[r]])     ->          for r in the batch: if rows[r] >= 0: use(held[r % 4])
"""

from __future__ import annotations

import math
from itertools import dropwhile, takewhile

from tilelang.config import PassConfigKey
from tilelang.cuda.expand.shape_loops import without_dead_bindings
from tilelang.cuda.lower.load_split import LoadSplit, loads_globally, prefetch_hints, registers_of
from tilelang.cuda.lower.unrolling import is_unrolled, runs_straight
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import EFFECTS
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.context import Context

_REGISTERS = 24  # For the loads in flight. More would often cost a resident block.
_BUSY = 40  # Registers. Beside so many of a loop's own, a batch costs one too, and hints take its place.
_ENOUGH = 8  # An iteration that loads this many gains too little from a second.
_ORDINARY = ir.Effect.MEMORY | ir.Effect.VARYING | EFFECTS["sync_threads"]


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
            if tested & own and tested - counters and loads_globally(guard.then_case) and _is_branch(guard):
                return True
        return any(_is_long_choice(expr) or (divides_exactly and _is_division(expr)) for expr in walk.expressions(loop))

    def visit(loop: Stmt) -> Stmt | None:
        if (
            not runs_straight(loop)
            or "unroll_factor" in ir.notes_of(loop)
            or not loads_globally(loop)
            or not branches(loop)
        ):
            return None
        effects = effects_of(loop)
        tensors = [buffer for buffer in effects.touched if ir.space_of(buffer) == ir.GLOBAL]
        is_plain = not effects.has(~ir.Effect.MEMORY)
        are_apart = all(context.is_argument(kernel, tensor) for tensor in tensors)
        return _batched(loop, kernel) if is_plain and are_apart else None

    kernel.body = walk.rewrite_statements(kernel.body, visit)


def prefetch_late_loads(kernel: Kernel, context: Context) -> None:
    """In a small grid no other block hides the wait for a load that follows a barrier. So it is hinted at the start."""
    blocks, effects = ir.static(math.prod(kernel.grid)), effects_of(kernel.body)
    is_small = blocks is not None and blocks <= context.machine.multiprocessors
    if not is_small or effects.has(~_ORDINARY) or context.on(PassConfigKey.TL_DISABLE_EARLY_LOADS):
        return
    items = ir.statements(kernel.body)
    start = sum(1 for _ in takewhile(lambda stmt: type(stmt) is ir.Bind and not loads_globally(stmt), items))
    unbound, written = walk.defined_variables(ir.seq(items[start:])), kernel.storages(effects.writes)

    def is_known(hints: Stmt) -> bool:
        reads = effects_of(hints).reads
        are_arguments = all(context.is_argument(kernel, tensor) for tensor in reads)
        return (
            are_arguments and kernel.storages(reads).isdisjoint(written) and walk.variables(hints).isdisjoint(unbound)
        )

    late = dropwhile(lambda stmt: not effects_of(stmt).has(ir.Effect.BLOCK_BARRIER), items)
    hints = filter(None, map(prefetch_hints, filter(loads_globally, late)))
    kernel.body = ir.seq(items[:start], list(filter(is_known, hints)), items[start:])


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
    trial = LoadSplit()
    loads, uses = trial.split(loop.body, {})
    loads = without_dead_bindings(loads)
    moves_alone = kernel.storages(effects_of(loads).reads).isdisjoint(kernel.storages(effects_of(loop).writes))
    if loads_globally(uses) or not moves_alone or effects_of(loads).has(~ir.Effect.MEMORY):
        return None
    extent, most = int(loop.extent.value), _REGISTERS // registers_of(trial.held)
    size = max((size for size in range(2, most + 1) if extent % size == 0), default=1)
    if size == 1 or registers_of(trial.held) >= _ENOUGH or loop.loop_var not in walk.variables(loads):
        return None
    if registers_of(effects_of(loop).touched & set(kernel.buffers)) > _BUSY:
        return ir.seq(prefetch_hints(loop), loop)
    batch, member = ir.variable("batch") if size < extent else 0, ir.variable(loop.loop_var.name)
    split = LoadSplit()
    loads, uses = split.split(walk.substitute(loop.body, {loop.loop_var: batch * size + member}), {member: size})

    def over(var: Expr, count: int, body: Stmt) -> Stmt:
        return ir.loop(var, count, body, loop.kind, loop.span, **ir.notes_of(loop))

    loads = walk.with_fresh_variables(over(member, size, without_dead_bindings(loads)))
    body = ir.seq(*map(ir.AllocBuffer, split.held), loads, over(member, size, uses))
    return over(batch, extent // size, body) if size < extent else body
