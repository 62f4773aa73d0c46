"""The one effect model: what any statement reads and writes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.intrinsics import OPAQUE, SYNCHRONISES, Effect
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access


@dataclass(frozen=True, eq=False)
class Effects:
    accesses: tuple[Access, ...]
    kinds: Effect = Effect.NONE
    """Those of all its calls together."""

    @property
    def opaque(self) -> bool:
        """Whether it does something that its accesses do not describe."""
        return self.has(OPAQUE)

    def has(self, kinds: Effect) -> bool:
        """Whether it has any of these."""
        return bool(self.kinds._value_ & kinds._value_)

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
    if not (children := walk.children(stmt)):
        return own_effects(stmt)
    own = own_effects(stmt)
    accesses, kinds = list(own.accesses), own.kinds
    for part in map(effects_of, children):
        accesses += part.accesses
        kinds |= part.kinds
    return Effects(tuple(accesses), kinds)


@lru_cache(maxsize=16384)
def own_effects(stmt: Stmt) -> Effects:
    """The effects of `stmt` without those of the statements nested in it."""
    found = expression_effects(*walk.own_expressions(stmt))
    if type(stmt) is ir.BufferStore:
        store = Access(ir.interned(stmt.buffer), True, indices=tuple(walk.own_expressions(stmt)[1:]))
        return Effects((*found.accesses, store), found.kinds)
    op = ops.tile_op(stmt)
    return found if op is None else Effects((*found.accesses, *op.accesses()), found.kinds)


def may_act_unseen(stmt: Stmt) -> bool:
    """Whether `stmt` itself could signal or await some of the other threads, or leave an access in flight."""
    effects = own_effects(stmt)
    is_plain_barrier = effects.kinds == Effect.BLOCK_BARRIER | SYNCHRONISES
    harmless = Effect.TRAPS | Effect.WARP_BARRIER | Effect.AWAITS_LAUNCH | Effect.ALLOWS_LAUNCH
    return effects.has(OPAQUE & ~harmless) and not is_plain_barrier


def expression_effects(*roots: Expr) -> Effects:
    accesses: list[Access] = []
    kinds = Effect.NONE
    stack = list(roots)
    while stack:
        expr = stack.pop()
        if type(expr) is ir.Var or type(expr) is ir.IntImm:
            continue
        if type(expr) is ir.TensorLoad:
            accesses.append(Access(ir.interned(expr.source), False, indices=tuple(walk.operands(expr))))
        elif type(expr) is ir.Call and ir.call_name(expr) == "address":
            accesses.extend(_pointer_accesses(expr))
            expr = walk.operands(expr)[0]
        elif type(expr) is ir.Call:
            kinds |= ir.call_effect(expr)
        stack.extend(walk.operands(expr))
    return Effects(tuple(accesses), kinds)


def _pointer_accesses(pointer: Expr) -> Iterator[Access]:
    element, attrs = walk.operands(pointer)[0], ir.call_attrs(pointer)
    buffer, mode = ir.interned(element.source), attrs["mode"]
    indices = tuple(walk.operands(element)) if attrs.get("count") == 1 else None
    if "r" in mode:
        yield Access(buffer, False, indices=indices, by_pointer=True)
    if mode != "r":
        yield Access(buffer, True, indices=indices, atomic=mode == "atomic", by_pointer=True)
