"""Refuse a program that builds on what its outputs or workspaces hold when a call has just allocated them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilelang.errors import LanguageError, Location
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import kernels_of
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.transform.witnesses import Site, sites_in


def require_initialised(func: ir.PrimFunc, plan: Mapping[str, Any], out_idx: Sequence[int]) -> None:
    for position in (*out_idx, *plan["workspaces"]):
        entry = plan["parameters"][position]
        if entry["is_only_updated"]:
            raise _refusal(entry["name"], "only atomics update it", None)
        # The passes may add workspaces of their own.
        if position < len(func.params) and (stmt := _first_update(func, func.params[position])) is not None:
            raise _refusal(entry["name"], "this adds to it before anything is stored there", ir.location_of(stmt))


def _refusal(name: str, fault: str, location: Location | None) -> LanguageError:
    hint = "Fill it first, as in an earlier T.Kernel, or pass it in as an argument, such as torch.zeros(...)."
    return LanguageError(f"`{name}` is allocated uninitialised at each call, and {fault}", location, hint)


def _first_update(func: ir.PrimFunc, tensor: Buffer) -> Stmt | None:
    """A `+=` on the tensor, if no store can precede it."""
    for kernel in kernels_of(func):
        effects = effects_of(kernel.body)
        if kernel.has_views(tensor) or any(item.by_pointer for item in effects.accesses if item.buffer.same_as(tensor)):
            return None
        if tensor in effects.writes:
            writes = [site for site in sites_in(kernel.body) if site.access.is_write]
            writes = [site for site in writes if site.access.buffer.same_as(tensor)]
            # In a loop, or between threads that wait for each other, a later statement may run first.
            first = writes[0].scope
            if not first.conditions and not effects.has(Effect.WAITS | Effect.ACQUIRES):
                writes = [site for site in writes if site is writes[0] or set(first.loops) & set(site.scope.loops)]
            return writes[0].stmt if all(map(_adds, writes)) else None
    return None


def _adds(site: Site) -> bool:
    stmt = site.stmt
    if type(stmt) is not ir.BufferStore or type(stmt.value) not in (ir.Add, ir.Sub):
        return False
    return any(ir.same(term, ir.load(stmt.buffer, stmt.indices)) for term in walk.operands(stmt.value))
