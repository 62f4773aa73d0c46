"""`T.set_max_nreg`. A trade of registers that does not add up would hang, so such a hint is dropped."""

from __future__ import annotations

import itertools
from typing import Any

from tilelang.cuda.arch import REGISTERS_PER_SM, WARP_GROUP
from tilelang.cuda.lowering import device
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nest import direct_effects, is_collective
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.transform.context import Context

_FEWEST, _MOST = 24, 248
_THREADS_PER_SM = 2048


def trade_registers(kernel: Kernel, context: Context) -> None:
    if not (requests := walk.calls(kernel.body, "set_registers")):
        return
    # The CUDA compiler takes the count at entry from this bound, and ignores one that cannot be met.
    blocks = kernel.min_blocks = min(kernel.min_blocks or 1, _THREADS_PER_SM // kernel.threads)
    at_entry = REGISTERS_PER_SM // (kernel.threads * blocks) // 8 * 8
    lack = "" if context.machine.has_register_trading else f"{context.machine.name} cannot trade registers"
    obstacle = lack or _obstacle(requests, kernel, at_entry)
    if obstacle:
        context.decline(requests[0].span, "set_max_nreg: dropped", obstacle)
    elif any(_count(stmt) != at_entry for stmt in requests):
        kernel.entry_registers = at_entry

    def lowered(stmt: Stmt) -> Any:
        # Even a request that changes nothing stays: without it, ptxas may hold this role to another's count.
        name = "claim_registers" if _count(stmt) > at_entry else "release_registers"
        return device(name, template=(_count(stmt),), span=stmt.span) if kernel.entry_registers else []

    kernel.body = walk.rewrite_statements(kernel.body, {stmt: lowered(stmt) for stmt in requests}.get)


def separated_roles(kernel: Kernel) -> tuple[list[Stmt], list[tuple[Group, Stmt]]]:
    """The statements before a trade, and a copy of the rest for each warp group, if the roles go on to meet.

    In shared code ptxas keeps every role's fragments live in all of them, ignores the trade, and spills.
    """
    items, trades = ir.statements(kernel.body), ("claim_registers", "release_registers")
    if not _roles_meet(kernel, *trades):
        return items, []
    rest = list(itertools.dropwhile(lambda stmt: not walk.calls(stmt, *trades), items))

    def copy_for(role: Group) -> Stmt:
        def pruned(stmt: Stmt) -> Any:
            return [] if (group := Group.match(stmt)) and not group.meets(role) else None

        return walk.with_fresh_variables(walk.rewrite_statements(ir.seq(rest), pruned))

    roles = [Group(start, WARP_GROUP) for start in range(0, kernel.threads, WARP_GROUP)]
    return items[: -len(rest)], [(role, copy_for(role)) for role in roles]


def _roles_meet(kernel: Kernel, *trades: str) -> bool:
    """Whether the block shares code after a trade: a loop around groups, or a step that a group's fragment outlives."""
    if not (calls := walk.calls(kernel.body, *trades)):
        return False
    has_traded, held, carried = False, set[Buffer](), set[Buffer]()
    for stmt, group in statements_by_group(kernel.body, kernel.all_threads):
        has_traded, effects = has_traded or stmt.same_as(calls[0]), direct_effects(stmt)
        if group != kernel.all_threads:
            if not carried.isdisjoint(effects.reads):
                return True
            held.update(buffer for buffer in effects.writes if ir.space_of(buffer) == ir.FRAGMENT)
        elif has_traded and ir.is_loop(stmt) and any(map(Group.match, walk.substatements(stmt))):
            return True
        elif has_traded and (is_collective(stmt) or effects.has(Effect.BLOCK_BARRIER)):
            carried |= held
    return False


def _count(request: Stmt) -> int:
    return ir.call_attrs(request.value)["count"]


def _obstacle(requests: list[Stmt], kernel: Kernel, at_entry: int) -> str:
    if at_entry >= _MOST:
        return "every thread can have all the registers that it can use"
    # A barrier that counts its threads would wait for those that have left, and wider ones need one place to meet.
    is_inseparable = effects_of(kernel.body).has(Effect.EXITS | Effect.FOREIGN | Effect.CLUSTER)
    if (is_inseparable or kernel.is_cooperative) and _roles_meet(kernel, "set_registers"):
        return "the roles share code, in a kernel with early exits, external code or barriers between blocks"
    counts: dict[int, int] = {}
    groups = dict(statements_by_group(kernel.body, kernel.all_threads))
    run_once = walk.outermost(kernel.body, lambda stmt: type(stmt) is not ir.AttrStmt)
    for stmt in requests:
        group = groups[stmt] if stmt in run_once else None
        if group is None or group.start % WARP_GROUP or group.count % WARP_GROUP or kernel.threads % WARP_GROUP:
            return "whole groups of 128 threads must run it, under no other condition"
        if _count(stmt) % 8 or not _FEWEST <= _count(stmt) <= _MOST + 8:
            return f"{_count(stmt)} is not a multiple of 8 from {_FEWEST} to {_MOST + 8}"
        for first in range(group.start, group.start + group.count, WARP_GROUP):
            if first in counts:
                return "a warp group runs it twice"
            counts[first] = _count(stmt)
    if sum(counts.values()) > at_entry * len(counts):
        return f"more registers are claimed than released, starting from {at_entry}"
    return ""
