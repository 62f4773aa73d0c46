"""Channels on a GPU: rings of slots, which one role fills and the others consume.

Each slot has two mbarriers. `full` completes when its bytes have arrived, and `empty` when every consumer warp has
released it. Each side keeps a cursor of (slot, phase).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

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
from tilelang.transform.allocation import round_up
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
    is_touched: bool
    """Whether lanes load from or store to the slots themselves."""
    bytes: int = 0
    """That TMA brings to each slot."""
    blocks: int = 1
    """How many blocks of the cluster write to and release each slot."""
    is_gathered: bool = False
    """Whether the producer's threads fill some of the buffers themselves, by `cp.async`."""
    is_stored: bool = False
    """Whether a role fills it by plain stores."""

    @staticmethod
    def create(kernel: Kernel, buffers: tuple[Buffer, ...], arrivals: int, is_touched: bool, **fields: Any) -> Ring:
        """A slot is full after this many arrivals. Those that empty it are counted when the roles are lowered."""
        name = buffers[0].name
        full, empty = (kernel.allocate(f"{name}_{use}", (1,), "uint64", ir.BARRIER) for use in ("full", "empty"))
        filling, reading, releasing = (
            kernel.allocate(f"{name}_{use}", (2,), "int32", ir.LOCAL) for use in ("filling", "reading", "releasing")
        )
        kernel.arrive_counts |= {full: (arrivals,), empty: (0,)}
        return Ring(buffers, full, empty, filling, reading, releasing, is_touched, **fields)

    @staticmethod
    def stored_by(kernel: Kernel, buffers: tuple[Buffer, ...], sender: Group) -> Ring:
        """For buffers that have their slots and addresses. Its barriers go at the end of shared memory."""
        reads = (item for item in effects_of(kernel.body).accesses if item.buffer in set(buffers) and not item.is_write)
        is_touched, slots = any(not item.asynchronous for item in reads), kernel.stages[buffers[0]]
        ring = Ring.create(kernel, buffers, sender.count // WARP, is_touched, is_stored=True)
        for barrier in (ring.full, ring.empty):
            kernel.stages[barrier], kernel.offsets[barrier] = slots, round_up(kernel.shared_bytes, 8)
            kernel.shared_bytes = kernel.offsets[barrier] + 8 * slots
        return ring

    @property
    def slotted(self) -> tuple[Buffer, ...]:
        return *self.buffers, self.full, self.empty

    def at(self, cursor: Buffer, body: Any) -> Stmt:
        return in_slot(self.slotted, ir.load(cursor, [0]), body)


def has_room_for_barriers(kernel: Kernel, context: Context, slots: int) -> bool:
    """Whether those of this many more slots cost no resident block."""
    needed = round_up(kernel.shared_bytes, 8) + 2 * 8 * slots
    return bool(context.machine.blocks_by_shared_memory(needed) >= (kernel.min_blocks or 1))


def signals_on(rings: Container[Ring], kind: Any, body: Stmt) -> dict[Stmt, Stmt]:
    """One side's operations on these rings, as a slice wants them."""
    found = ((stmt, ops.tile_op(stmt)) for stmt in walk.substatements(body))
    return {stmt: stmt for stmt, op in found if isinstance(op, kind) and op.channel in rings}


def _advance(cursor: Buffer, slots: int, span: ir.Span) -> Stmt:
    return device("next_stage", ir.address(ir.load(cursor, [0]), "rw"), template=(slots,), span=span)


def _rewind(cursor: Buffer, slots: int, phase: int) -> list[Stmt]:
    """Put a cursor one step before slot 0."""
    return [ir.store(cursor, [0], slots - 1), ir.store(cursor, [1], phase)]


def _copies(load: tma.TileLoad) -> Any:
    load = load.replace(barrier=load.channel and _pointer(load.channel.full))
    if load.rank is None:
        return load.to_stmt()
    apart = [load.band(rank, PAIR).to_stmt() for rank in range(PAIR)]
    return ir.when(load.shares, load.band(load.rank, PAIR).replace(cluster_mask=2**PAIR - 1).to_stmt(), apart)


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
    wait, all_fill = _wait(ring.empty, ring.filling, span), ring.is_gathered or ring.is_stored
    return [_advance(ring.filling, slots, span), wait if all_fill else _in_first_warp(wait, producer)]


class _Lowerer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.lane = kernel, kernel.thread_var % WARP
        self.gathers = any(ring.is_gathered for ring in _rings(kernel.body, Reserve))
        self.producer = Group(kernel.roles[0].group.start, WARP_GROUP if self.gathers else WARP)
        accesses = effects_of(kernel.body).accesses
        self.engine_buffers = {access.buffer for access in accesses if access.asynchronous}

    def signal(self, op: ChannelOp, ring: Ring, is_fenced: bool) -> list[Any]:
        slots, span, lane = self.kernel.stages[ring.full], op.span, self.lane
        fence, gather = device("fence_proxy_async", span=span), device("sync_warp", span=span)
        full, empty = _pointer(ring.full), _pointer(ring.empty)
        stored = ir.when(ir.equals(lane, 0), device("mbarrier_arrive", full, span=span), span=span)
        if isinstance(op, Reserve):
            announce = device("mbarrier_arrive_expecting", full, ring.bytes, span=span)
            wait = _next_free_slot(ring, slots, self.producer, span)
            return wait if ring.is_stored else [wait, _in_one_lane(announce, self.producer)]
        if isinstance(op, Acquire):
            # The threads that gathered the tile went on before it landed, and so could not fence it.
            wait = [_advance(ring.reading, slots, span), _wait(ring.full, ring.reading, span)]
            return [*wait, fence] if ring.is_gathered else wait
        if isinstance(op, Publish) and ring.is_stored:
            is_operand = not self.engine_buffers.isdisjoint(ring.buffers)
            return [stored] if is_fenced else [fence if is_operand else None, gather, stored]
        if isinstance(op, Publish):
            # Each warp also arrives for the elements that it stored itself, where a vector was not possible.
            # The engine publishes a slot itself.
            return [device("mbarrier_arrive_after_copies", full, span=span), gather, stored] * ring.is_gathered
        # An arrival overtakes the lanes' loads that are still in the queue, and so can the next copy.
        loads = [None if ring.is_stored else fence, gather] * ring.is_touched
        name, ranks = ("mbarrier_arrive", []) if ring.blocks == 1 else ("mbarrier_arrive_in_block", [lane])
        arrive = ir.when(lane < ring.blocks, device(name, empty, *ranks, span=span), span=span)
        return [_advance(ring.releasing, slots, span), loads, ring.at(ring.releasing, arrive)]

    def block(self, items: list[Stmt]) -> list[Stmt]:
        result: list[Any] = []
        is_fenced = False
        for stmt in items:
            op = ops.tile_op(stmt)
            ring = op.channel if isinstance(op, ChannelOp) and isinstance(op.channel, Ring) else None
            if isinstance(op, ChannelOp) and ring:
                result.append(self.signal(op, ring, is_fenced))
            elif isinstance(op, tma.TileLoad | tma.Prefetch):
                result.append(_in_one_lane(_copies(op) if isinstance(op, tma.TileLoad) else stmt, self.producer))
            # The producer loads from the start, so the wait for the previous launch is made there.
            elif Effect.AWAITS_LAUNCH not in ir.call_effect(stmt):
                result.append(stmt)
            is_fenced = ring is not None and isinstance(op, Release) and ring.is_touched and not ring.is_stored
        return ir.statements(result)

    def role(self, body: Stmt, role: Role | None) -> Stmt:
        assert role is not None
        sent, received, body = _rings(body, Reserve), _rings(body, Acquire), walk.rewrite_blocks(body, self.block)
        for ring in sent:
            # Its phase is such that the first round does not wait. A block outlives its neighbour's releases.
            slots = self.kernel.stages[ring.full]
            wait = _next_free_slot(ring, slots, self.producer, None)
            last = ir.loop(ir.variable("stage"), slots, wait) if ring.blocks > 1 else None
            body = ir.seq(_rewind(ring.filling, slots, 0), ring.at(ring.filling, [body, last]))
        for ring in received:
            arrivals = self.kernel.arrive_counts[ring.empty][0] + role.group.count // WARP * ring.blocks
            self.kernel.arrive_counts[ring.empty] = (arrivals,)
            starts = [_rewind(cursor, self.kernel.stages[ring.full], 1) for cursor in (ring.reading, ring.releasing)]
            body = ir.seq(starts, ring.at(ring.reading, body))
        landing = [ir.invoke("commit_copies"), ops.Await("copy", 0).to_stmt()] if self.gathers else []
        return self.producer.run([body, landing]) if role.name == "producer" else body


def _rings(body: Stmt, kind: type[ChannelOp]) -> list[Ring]:
    return list(dict.fromkeys(op.channel for op in ops.find(body, kind) if isinstance(op.channel, Ring)))


def _trade_registers(kernel: Kernel) -> None:
    """All warps of a group must do so by one instruction, so the producer and a relay share a branch."""
    producer, *relay, consumers = kernel.roles
    if relay:
        items, both = ir.statements(kernel.body), Group(producer.group.start, WARP_GROUP)
        place = [*map(Group.match, items)].index(producer.group)
        items[place : place + 2] = [both.run(items[place : place + 2])]
        kernel.body, kernel.roles = ir.seq(items), (dataclasses.replace(producer, group=both), consumers)
    if consumers.registers:
        kernel.rewrite_roles(lambda body, role: [role and ir.invoke("set_registers", count=role.registers), body])


def lower_roles(kernel: Kernel, context: Context) -> None:
    """Needs barriers. Afterwards roles and channels are the explicit tier's groups, mbarriers, copies and trades."""
    if not kernel.roles:
        return
    lowerer, effects = _Lowerer(kernel), effects_of(kernel.body)
    kernel.rewrite_roles(lowerer.role)
    _trade_registers(kernel)
    if lowerer.gathers and EXPLICIT_HEADER not in kernel.prelude:
        kernel.prelude = EXPLICIT_HEADER, *kernel.prelude
    is_early = context.launches_early
    kernel.is_dependent = kernel.is_dependent or is_early
    allows = device("allow_next_grid") if is_early and not effects.has(Effect.ALLOWS_LAUNCH) else None
    kernel.body = ir.seq(device("await_previous_grid") if kernel.is_dependent else None, allows, kernel.body)
