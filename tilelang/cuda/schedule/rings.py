"""Channels on a GPU: rings of slots, which a producer fills and the other warps consume.

Each slot has two mbarriers. `full` completes when its bytes have arrived, and `empty` when every consumer warp has
released it. Each side keeps a cursor of (slot, phase).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.arch import WARP, WARP_GROUP
from tilelang.cuda.lower import tma
from tilelang.cuda.lowering import device
from tilelang.cuda.schedule.explicit import EXPLICIT_HEADER
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel, Role
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.channels import Acquire, Channel, ChannelOp, Publish, Release, Reserve, in_slot
from tilelang.transform.context import Context

PAIR = 2  # Clusters of 4 leave multiprocessors of an H100 idle.


@dataclass(frozen=True, eq=False)
class Ring(Channel):
    full: Buffer
    empty: Buffer
    filling: Buffer
    reading: Buffer
    releasing: Buffer
    bytes: int
    """That TMA brings to each slot."""
    blocks: int
    """How many blocks of the cluster write to and release each slot."""
    is_touched: bool
    """Whether lanes load from or store to the slots themselves."""
    is_gathered: bool
    """Whether the producer's threads fill some of the buffers themselves, by `cp.async`."""

    @staticmethod
    def create(
        kernel: Kernel, buffers: tuple[Buffer, ...], size: int, blocks: int, is_touched: bool, is_gathered: bool
    ) -> Ring:
        name = buffers[0].name
        full, empty = (kernel.allocate(f"{name}_{use}", (1,), "uint64", ir.BARRIER) for use in ("full", "empty"))
        filling, reading, releasing = (
            kernel.allocate(f"{name}_{use}", (2,), "int32", ir.LOCAL) for use in ("filling", "reading", "releasing")
        )
        gatherers = (WARP_GROUP + WARP_GROUP // WARP) * is_gathered
        kernel.arrive_counts |= {full: (1 + gatherers,), empty: (kernel.threads // WARP * blocks,)}
        return Ring(buffers, full, empty, filling, reading, releasing, size, blocks, is_touched, is_gathered)

    @property
    def slotted(self) -> tuple[Buffer, ...]:
        return *self.buffers, self.full, self.empty

    def at(self, cursor: Buffer, body: Any) -> Stmt:
        return in_slot(self.slotted, ir.load(cursor, [0]), body)


def advance(cursor: Buffer, slots: int, span: ir.Span) -> Stmt:
    return device("next_stage", ir.address(ir.load(cursor, [0]), "rw"), template=(slots,), span=span)


def rewind(cursor: Buffer, slots: int, phase: int) -> list[Stmt]:
    """Put a cursor one step before slot 0."""
    return [ir.store(cursor, [0], slots - 1), ir.store(cursor, [1], phase)]


def _copies(load: tma.TileLoad) -> Any:
    barrier = _pointer(load.channel.full)
    if load.rank is None:
        return load.to_copy(barrier)
    apart = [load.band(rank, PAIR).to_copy(barrier) for rank in range(PAIR)]
    return ir.when(load.shares, load.band(load.rank, PAIR).to_copy(barrier, 2**PAIR - 1), apart)


def _pointer(barrier: Buffer) -> Expr:
    return ir.address(ir.load(barrier, [0]), "rw", 1)


def _wait(barrier: Buffer, cursor: Buffer, span: ir.Span) -> Stmt:
    return device("mbarrier_wait", _pointer(barrier), ir.load(cursor, [1]), span=span)


def _in_first_warp(body: Any, producer: Group) -> Stmt:
    return ir.seq(body) if producer.count == WARP else Group(producer.start, WARP).run(body)


def _in_one_lane(body: Any, producer: Group) -> Stmt:
    """The producer's lanes stay together otherwise, so that ptxas computes with what they load on the uniform path."""
    return _in_first_warp(ir.when(ir.call("elect_one", [], "bool"), body), producer)


def _next_free_slot(ring: Ring, slots: int, producer: Group, span: ir.Span) -> list[Stmt]:
    """Only the warps that fill the slot wait. Nothing holds the ring back for another, which could miss its phase."""
    wait = _wait(ring.empty, ring.filling, span)
    return [advance(ring.filling, slots, span), wait if ring.is_gathered else _in_first_warp(wait, producer)]


def _lowered(op: ChannelOp, ring: Ring, kernel: Kernel, producer: Group) -> list[Any]:
    slots, span, lane = kernel.stages[ring.full], op.span, kernel.thread_var % WARP
    if isinstance(op, Reserve):
        announce = device("mbarrier_arrive_expecting", _pointer(ring.full), ring.bytes, span=span)
        return [_next_free_slot(ring, slots, producer, span), _in_one_lane(announce, producer)]
    if isinstance(op, Acquire):
        # The threads that gathered the tile went on before it landed, and so could not fence it.
        fence = [device("fence_proxy_async", span=span)] if ring.is_gathered else []
        return [advance(ring.reading, slots, span), _wait(ring.full, ring.reading, span), fence]
    if isinstance(op, Publish) and ring.is_gathered:
        # Each warp also arrives for the elements that it stored itself, where a vector was not possible.
        full = _pointer(ring.full)
        stored = ir.when(ir.equals(lane, 0), device("mbarrier_arrive", full, span=span), span=span)
        return [device("mbarrier_arrive_after_copies", full, span=span), device("sync_warp", span=span), stored]
    if not isinstance(op, Release):
        return []  # The engine publishes a slot itself.
    # An arrival overtakes the lanes' loads that are still in the queue, and so can the next copy.
    fence = [device("fence_proxy_async", span=span), device("sync_warp", span=span)] if ring.is_touched else []
    name, ranks = ("mbarrier_arrive", []) if ring.blocks == 1 else ("mbarrier_arrive_in_block", [lane])
    signal = ir.when(lane < ring.blocks, device(name, _pointer(ring.empty), *ranks, span=span), span=span)
    return [advance(ring.releasing, slots, span), fence, ring.at(ring.releasing, signal)]


def lower_roles(kernel: Kernel, context: Context) -> None:
    """Needs barriers. Afterwards roles and channels are the explicit tier's groups, mbarriers, copies and trades."""
    if not kernel.roles:
        return
    rings = list(dict.fromkeys(op.channel for op in ops.find(kernel.body, Reserve) if isinstance(op.channel, Ring)))
    gathers = any(ring.is_gathered for ring in rings)
    producer = Group(kernel.roles[0].group.start, WARP_GROUP if gathers else WARP)

    def visit(stmt: Stmt) -> Any:
        op = ops.tile_op(stmt)
        if isinstance(op, ChannelOp) and isinstance(op.channel, Ring):
            return _lowered(op, op.channel, kernel, producer)
        if isinstance(op, tma.TileLoad):
            return _in_one_lane(_copies(op), producer)
        if isinstance(op, tma.Warm):
            return _in_one_lane(stmt, producer)
        # The producer loads from the start, so the wait for the previous launch is made there.
        return [] if Effect.AWAITS_LAUNCH in ir.call_effect(stmt) else None

    def produce(body: Stmt) -> Stmt:
        for ring in rings:
            # Its phase is such that the first round does not wait. A block outlives its neighbour's releases.
            slots = kernel.stages[ring.full]
            wait = _next_free_slot(ring, slots, producer, None)
            last = ir.loop(ir.variable("stage"), slots, wait) if ring.blocks > 1 else None
            body = ir.seq(rewind(ring.filling, slots, 0), ring.at(ring.filling, [body, last]))
        landing = [ir.invoke("commit_copies"), ops.Await("copy", 0).to_stmt()] if gathers else []
        return producer.run([body, landing])

    def consume(body: Stmt) -> Stmt:
        for ring in rings:
            starts = [rewind(cursor, kernel.stages[ring.full], 1) for cursor in (ring.reading, ring.releasing)]
            body = ir.seq(starts, ring.at(ring.reading, body))
        return body

    def lower(body: Stmt, role: Role | None) -> list[Any]:
        assert role is not None
        trade = ir.invoke("set_registers", count=role.registers) if role.registers else None
        body = walk.rewrite_statements(body, visit)
        return [trade, produce(body) if role.name == "producer" else consume(body)]

    effects = effects_of(kernel.body)
    kernel.rewrite_roles(lower)
    if gathers and EXPLICIT_HEADER not in kernel.prelude:
        kernel.prelude = EXPLICIT_HEADER, *kernel.prelude
    is_early = context.machine.has_dependent_launch and not context.on(PassConfigKey.TL_DISABLE_DEPENDENT_LAUNCH)
    kernel.is_dependent = kernel.is_dependent or is_early
    allows = device("allow_next_grid") if is_early and not effects.has(Effect.ALLOWS_LAUNCH) else None
    kernel.body = ir.seq(device("await_previous_grid") if kernel.is_dependent else None, allows, kernel.body)
