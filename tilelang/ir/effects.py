"""The one effect model: what any statement reads and writes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access

_HARMLESS_CALLS = ("sync_threads", "sync_warp", "check", "print")


@dataclass(frozen=True, eq=False)
class Effects:
    accesses: tuple[Access, ...]
    opaque: bool = False
    """Holds a call with unknown effects, or one that synchronises."""

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(access.buffer for access in self.accesses if not access.is_write or access.atomic)

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(access.buffer for access in self.accesses if access.is_write)

    @cached_property
    def touched(self) -> frozenset[Buffer]:
        return self.reads | self.writes


@lru_cache(maxsize=16384)
def effects_of(stmt: Stmt) -> Effects:
    parts = [own_effects(stmt), *map(effects_of, walk.children(stmt))]
    return Effects(tuple(access for part in parts for access in part.accesses), any(part.opaque for part in parts))


def own_effects(stmt: Stmt) -> Effects:
    """The effects of `stmt` without those of the statements nested in it."""
    found = expression_effects(*walk.own_expressions(stmt))
    if type(stmt) is ir.BufferStore:
        return Effects((*found.accesses, Access(stmt.buffer, True, indices=ir.items(stmt.indices))), found.opaque)
    op = ops.tile_op(stmt)
    return found if op is None else Effects((*found.accesses, *op.accesses()), found.opaque)


def may_act_unseen(stmt: Stmt) -> bool:
    """Whether `stmt` itself makes an opaque call that could signal other threads, or leave an access in flight."""
    return own_effects(stmt).opaque and ir.call_name(stmt) not in _HARMLESS_CALLS


def expression_effects(*roots: Expr) -> Effects:
    accesses: list[Access] = []
    opaque = False
    stack = list(roots)
    while stack:
        expr = stack.pop()
        if type(expr) is ir.TensorLoad:
            accesses.append(Access(expr.source, False, indices=ir.items(expr.indices)))
        elif ir.call_name(expr) == "address":
            accesses.extend(_pointer_accesses(expr))
            expr = expr.args[0]
        elif type(expr) is ir.Call:
            opaque = opaque or ir.call_effect(expr) is ir.Effect.OPAQUE
        stack.extend(walk.operands(expr))
    return Effects(tuple(accesses), opaque)


def _pointer_accesses(pointer: Expr) -> Iterator[Access]:
    element, attrs = pointer.args[0], ir.call_attrs(pointer)
    mode = attrs["mode"]
    indices = tuple(element.indices) if attrs.get("count") == 1 else None
    if "r" in mode:
        yield Access(element.source, False, indices=indices, by_pointer=True)
    if mode != "r":
        yield Access(element.source, True, indices=indices, atomic=mode == "atomic", by_pointer=True)
