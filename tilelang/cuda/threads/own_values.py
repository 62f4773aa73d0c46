"""Keep a tile operation's result from depending on which thread the compiler gives an element to.

A thread's own values may always feed its own variables, and choose the target of an atomic, as in a histogram for each
warp. Both are partial results that the program combines. Where they reach a tile or a tensor otherwise, one of these
holds, or the program is refused:

- The program has fixed the layout.
- The loop has no more iterations than threads. Iteration k then runs in thread k.
- Loops of one shape pass them on, and just one dim is as long as the group. Its index k then runs in thread k.
- They come from a shuffle or a vote before the operation, and the threads find at run time that they agree.

A shuffle or a vote between the iterations of a loop needs its layout fixed too, wherever the result goes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from tilelang.cuda.analysis.divergence import EXCHANGE, ITERATION, SHARE, Value
from tilelang.cuda.analysis.foreign_threads import is_foreign_by_thread, sees_threads
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.threads.agreement import agreement_check
from tilelang.errors import LanguageError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.layout.fragment import FragmentLayout, register_mode, thread_mode

_OWN = "a value that differs between threads", "Compute it from the loop's indices, or give T.Parallel a `loop_layout`."
_LEFT = "what each thread kept from its own iterations of T.Parallel", "Use T.alloc_reducer or T.reduce_sum."
_LANES = (
    "a shuffle, a vote or external code that acts by the thread",
    "Give T.Parallel a `loop_layout`, or use a reduction.",
)


def independent_of_layout(stmt: Stmt, group: Group, uniformity: Uniformity) -> Stmt:
    kernel, nest = uniformity.kernel, Nest.match(stmt)
    fragments = {buffer for buffer in effects_of(stmt).touched if ir.space_of(buffer) == ir.FRAGMENT}
    if fragments & kernel.layouts.keys() or (nest is not None and "preferred_layout" in nest.attrs):
        return stmt
    if nest is not None and _passes_values_along_dim(nest, group.count, uniformity):
        return nest.with_attrs(preferred_layout=_dim_across_threads(nest, group.count)).to_stmt()
    own = list(_own_values(stmt, uniformity))
    faults = [(user, _LANES) for user in _exchanges_between_iterations(stmt, uniformity)]
    exchanged: list[Expr] = []
    for user, source, value in _sources(own, stmt, uniformity):
        if not value.has(EXCHANGE):
            faults.append((user, _LEFT if value.has(SHARE) else _OWN))
        elif ir.is_impure_call(source):
            faults.append((user, _LANES))
        else:
            exchanged.append(source)
    if not faults and not exchanged:
        return stmt
    needs_all = any(value.has(SHARE) for _, _, value in own)
    if nest is not None and (layout := _one_for_each_thread(nest, group.count, needs_all)) is not None:
        return nest.with_attrs(preferred_layout=layout).to_stmt()
    if not faults:
        return ir.seq([agreement_check(value, kernel, group, stmt.span)[0] for value in ir.distinct(exchanged)], stmt)
    user, (what, hint) = faults[0]
    message = f"This uses {what}, so its result would depend on which thread gets which element"
    raise LanguageError(message, ir.location_of(user), hint)


def _exchanges_between_iterations(root: Stmt, uniformity: Uniformity) -> Iterator[Stmt]:
    """The statements that hand a value of their iteration to code which sees the other lanes."""
    if not effects_of(root).has(Effect.VARYING):
        return
    for stmt in walk.substatements(root):
        for node in walk.subexpressions(*walk.own_expressions(stmt)):
            if sees_threads(node, uniformity.kernel) and uniformity.value(*walk.operands(node), at=stmt).has(ITERATION):
                yield stmt


def _own_values(root: Stmt, uniformity: Uniformity) -> Iterator[tuple[Stmt, Expr, Value]]:
    """The expressions that follow the thread and decide a write to a tile or a tensor, each with its statement."""
    for stmt in walk.substatements(root):
        op, exprs = ops.tile_op(stmt), walk.own_expressions(stmt)
        if all(ir.space_of(buffer) == ir.LOCAL for buffer in effects_of(stmt).writes):
            continue
        if isinstance(op, ops.Copy) and op.src.buffer in uniformity.private and op.dst.space != ir.FRAGMENT:
            exprs = walk.operands(stmt.value)[:1]
        elif op is not None:
            exprs = [op.value] if isinstance(op, ops.Fill) else []
        elif type(stmt) is ir.Evaluate:
            exprs = [item for item in walk.operands(stmt.value) if ir.call_name(item) != "address"]
        for expr in exprs:
            if (value := uniformity.value(expr, at=stmt)).is_divergent or value.has(SHARE):
                yield stmt, expr, value


def _sources(
    own: list[tuple[Stmt, Expr, Value]], operation: Stmt, uniformity: Uniformity
) -> Iterator[tuple[Stmt, Expr, Value]]:
    """The largest parts of these that owe nothing to an exchange, can be computed before the operation, or are
    calls that tell the threads apart."""
    if not own:
        return
    definitions: dict[Expr | Buffer, list[Expr]] = defaultdict(list)
    for stmt in walk.substatements(operation):
        if type(stmt) is ir.Bind or (type(stmt) is ir.BufferStore and ir.space_of(stmt.buffer) == ir.LOCAL):
            definitions[stmt.var if type(stmt) is ir.Bind else stmt.buffer].append(stmt.value)
    defined, written = walk.defined_variables(operation), effects_of(operation).writes
    stack = [(user, expr) for user, expr, _ in reversed(own)]
    while stack:
        user, node = stack.pop()
        if ir.call_name(node) in ("address", "philox"):
            continue
        value, effects = uniformity.value(node, at=user), expression_effects(node)
        if not (value.is_divergent or value.has(SHARE | EXCHANGE)):
            continue
        is_changing = any(buffer in written or ir.space_of(buffer) != ir.LOCAL for buffer in effects.reads)
        is_early = not (is_changing or effects.kinds or walk.variables(node) & defined)
        tells_apart = ir.call_name(node) == "elect_one" or is_foreign_by_thread(node, uniformity.kernel)
        if is_early or tells_apart or not value.has(EXCHANGE):
            yield user, node, value
        else:
            parts = definitions.pop(node.source if type(node) is ir.TensorLoad else node, [])
            stack += [(user, part) for part in (*parts, *walk.operands(node))]


def _one_for_each_thread(nest: Nest, threads: int, needs_all: bool) -> FragmentLayout | None:
    """The layout that runs the k-th iteration in thread k. With `needs_all`, no thread may be left out."""
    extents = [extent for extent in nest.extents if ir.static(extent) != 1]
    if not nest.is_static or not extents or not 0 < math.prod(extents) <= threads:
        return None
    if threads % math.prod(extents[1:]) or (needs_all and math.prod(extents) < threads):
        return None
    sizes = [threads // math.prod(extents[1:]), *extents[1:]]
    modes = [[thread_mode(size, math.prod(sizes[dim + 1 :]))] for dim, size in enumerate(sizes)]
    return FragmentLayout.of(extents, modes, threads)


def _dim_across_threads(nest: Nest, threads: int) -> FragmentLayout:
    extents = [extent for extent in nest.extents if extent != 1]
    modes = [
        [thread_mode(extent, 1) if extent == threads else register_mode(extent, math.prod(extents[dim + 1 :]))]
        for dim, extent in enumerate(extents)
    ]
    return FragmentLayout.of(extents, modes, threads)


def _passes_values_along_dim(nest: Nest, threads: int, uniformity: Uniformity) -> bool:
    """Whether the loop leaves or uses a value for each index of one dim, in a variable that only its like touch."""
    own = {buffer for buffer in effects_of(nest.body).touched if ir.space_of(buffer) == ir.LOCAL}
    if not own or not nest.is_static or math.prod(nest.extents) <= threads or list(nest.extents).count(threads) != 1:
        return False
    loops = [(Nest.match(stmt), stmt) for stmt in uniformity.kernel.outer_statements()]
    peers = [(other, stmt) for other, stmt in loops if other is not None and effects_of(stmt).touched & own]
    if any(other.extents != nest.extents or "preferred_layout" in other.attrs for other, _ in peers):
        return False
    values = [value for _, stmt in peers for _, _, value in _own_values(stmt, uniformity)]
    return bool(values) and all(value.has(SHARE) and not value.has(EXCHANGE) for value in values)
