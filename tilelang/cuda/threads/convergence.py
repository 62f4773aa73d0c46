"""All threads of a group must reach a tile operation together, and agree on its operands.

That is proved, or else checked at run time. A copy or a fill whose target follows the thread index becomes each
thread's own. What is left is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from tilelang.cuda.analysis.divergence import EXCHANGE
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.expand.expander import serial_loops
from tilelang.cuda.threads.agreement import agreed
from tilelang.cuda.threads.own_shares import flags_tested
from tilelang.errors import LanguageError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.facts import conjuncts
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nest import Nest, is_collective
from tilelang.ir.nodes import Span, Stmt

_MISSED = (
    "Only some threads would reach this tile operation",
    "Its conditions and loop bounds must be the same in all threads, or select warps or a range of threads.",
)
_EXTENT = "The extent of T.Parallel differs between threads", "Use T.serial."
_OPERAND = "An operand of this tile operation differs between threads", "Select a warp with `if`, or use a loop."
_CHECKED = "the threads check at run time that they agree on this"
_OWN = "each thread does all of this, on its own window"


@dataclass(frozen=True, eq=False)
class _Divergence:
    cause: Stmt
    operation: Stmt
    error: tuple[str, str]
    fix: Callable[[Group], Stmt] | None = None
    """What can take the place of the cause."""
    decision: str = _CHECKED


def require_convergence(kernel: Kernel, uniformity: Uniformity) -> tuple[Uniformity, list[tuple[Span, str]]]:
    """Returns the analysis of the result, and what was decided where."""
    decisions = []
    # One fix can settle other divergences, as the threads then also agree on what is assigned under it.
    while found := list(_divergences(uniformity)):
        first = next((item for item in found if item.fix), None)
        if first is None:
            message, hint = found[0].error
            raise LanguageError(message, ir.location_of(found[0].operation), hint)
        # Giving each thread its own window settles nothing else, so a run of those needs no analysis in between.
        chosen = list(takewhile(lambda item: item.decision == _OWN, found)) or [first]
        kernel.rewrite_in_groups(partial(_fixed, {item.cause: item.fix for item in chosen}))
        decisions += [(item.cause.span, item.decision) for item in chosen]
        uniformity = Uniformity(kernel)
    return uniformity, decisions


def _fixed(fixes: Mapping[Stmt, Any], stmt: Stmt, group: Group) -> Stmt | None:
    return fixes[stmt](group) if stmt in fixes else None


def _divergences(uniformity: Uniformity) -> Iterator[_Divergence]:
    kernel = uniformity.kernel
    for stmt, group in statements_by_group(kernel.body, kernel.all_threads):
        reach = uniformity.reach(stmt)
        if not is_collective(stmt) or not reach.threads.any():
            continue
        operands = list(_operands(stmt, op, uniformity)) if (op := ops.tile_op(stmt)) is not None else []
        # An operation that each thread does on its own window needs no other thread to get there.
        if not reach.is_all_of(group) and all(item.decision != _OWN for item in operands):
            causes = [cause for cause in reach.causes if (uniformity.reach(cause).threads & reach.threads).any()]
            flags = [flags_tested(cause, uniformity) for cause in causes]
            if not flags or not all(flags) or reach.threads.sum() < group.count:
                fixable = next((cause for cause in causes if _may_agree(cause, uniformity)), None)
                fix = fixable and partial(agreed, fixable, walk.own_expressions(fixable), kernel)
                yield _Divergence(fixable, stmt, _MISSED, fix)
                continue
            kernel.flags = kernel.flags.union(*flags)
        yield from operands
        if (nest := Nest.match(stmt)) is not None:
            yield from _extents(stmt, nest, uniformity)


def _may_agree(cause: Stmt, uniformity: Uniformity) -> bool:
    """Whether a test is likely to be uniform at run time: it comes from an exchange, or guards an exit by data."""
    (test,) = walk.own_expressions(cause)
    is_on_data = all(uniformity.value(term).table is None for term in conjuncts(test))
    return uniformity.value(test, at=cause).has(EXCHANGE) or (is_on_data and walk.holds_exit(cause))


def _extents(stmt: Stmt, nest: Nest, uniformity: Uniformity) -> Iterator[_Divergence]:
    """The loops of a nest are shared out as one, unless an extent follows an outer index."""
    for dim, extent in enumerate(nest.extents):
        value = uniformity.value(extent, at=stmt)
        if value.varies and walk.variables(extent).isdisjoint(nest.vars):
            fix = partial(agreed, stmt, [extent], uniformity.kernel)
            yield _Divergence(stmt, stmt, _EXTENT, fix if dim or value.has(EXCHANGE) else None)
            return  # A check of an inner extent must not excuse an outer one.


def _operands(stmt: Stmt, op: ops.TileOp, uniformity: Uniformity) -> Iterator[_Divergence]:
    regions = [access.region for access in op.accesses() if access.region is not None]
    operands = [bound for region in regions for bound in (*region.starts, *region.extents)]
    operands += [op.clear] if isinstance(op, ops.Gemm) else []
    varying = [operand for operand in operands if uniformity.value(operand, at=stmt).varies]
    if any(uniformity.value(operand, at=stmt).is_known for operand in varying):
        own = _in_each_thread(stmt, op, uniformity)
        yield _Divergence(stmt, stmt, _OPERAND, *(() if own is None else (lambda _: own, _OWN)))
    elif varying:
        yield _Divergence(stmt, stmt, _OPERAND, partial(agreed, stmt, varying, uniformity.kernel))


def _in_each_thread(stmt: Stmt, op: ops.TileOp, uniformity: Uniformity) -> Stmt | None:
    if not isinstance(op, ops.Copy | ops.Fill) or any(ir.is_tile_fragment(item.buffer) for item in op.accesses()):
        return None
    threads, target = uniformity.reach(stmt).threads, uniformity.value(*op.dst.starts, at=stmt)
    if not target.varies:
        return None
    if isinstance(op, ops.Fill):
        dst, value, span = op.dst, op.value, op.span
        return serial_loops(dst.shape, lambda *at: ir.store(dst.buffer, dst.indices(at), value, span), span)
    # Threads that share a target repeat each other's work, which only a plain store can bear.
    is_update = op.atomic or uniformity.kernel.may_alias(op.src.buffer, op.dst.buffer)
    return None if is_update and target.count(threads) < threads.sum() else op.replace(per_thread=True).to_stmt()
