"""A third role, the *relay*: the idle warps of the producer's group transpose a tile on its way to the consumers.

    producer: Reserve(b); TileLoad(b); Publish(b)
    relay:    Acquire(b); Reserve(t); t = b.T; Release(b); Publish(t)
    consumers:                                  Acquire(t); gemm(t); Release(t)

The consumers see an ordinary channel, so they need no barrier and their gemms overlap as before. The relay takes its
tiles in the producer's order, so each wait is still for something earlier in the program.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import OVERHEAD_REGISTERS, RegisterFile, fragment_registers
from tilelang.cuda.analysis.producer import pipelined_loops
from tilelang.cuda.arch import WARP, WARP_GROUP
from tilelang.cuda.lower.byte_transposes import ByteTranspose
from tilelang.cuda.lower.tma import TileLoad
from tilelang.cuda.memory.shared_memory import total_bytes
from tilelang.cuda.schedule.rings import Ring, has_room_for_barriers
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.kernel import SLOT, Group, Kernel, Role
from tilelang.ir.nest import holds_collective
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.transform.channels import Acquire, Channel, ChannelOp, Publish, Release, Reserve, connect
from tilelang.transform.context import Context
from tilelang.transform.liveness import Lifetime, lifetimes
from tilelang.transform.slicing import Slicer

_WARPS = WARP_GROUP // WARP - 1
_REGISTERS = 40  # Enough for four loads in flight.


@dataclass(frozen=True, eq=False)
class RelayedTranspose(ByteTranspose):
    """The channels order its accesses, so no barrier is placed for them."""

    names = ("relayed_transpose",)
    starts_accesses = ends_accesses = False


def relay_transposes(kernel: Kernel, context: Context) -> None:
    """Needs roles and addresses. Afterwards the relay transposes each fetched tile that has no other use."""
    if [role.name for role in kernel.roles] != ["producer", "consumers"]:
        return
    if any(dtypes.bits(ir.dtype_of(buffer)) == 8 for buffer in kernel.stages):
        _Relay(kernel, context).run()


def _is_on(stmt: Stmt, kind: Any, channels: Any) -> bool:
    op = ops.tile_op(stmt)
    return isinstance(op, kind) and op.channel in channels


class _Relay:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context, self.facts = kernel, context, kernel.facts()
        self.producer, self.consumers = kernel.roles
        self.group = Group(self.producer.group.start + WARP, _WARPS * WARP)
        self.routes: dict[Channel, tuple[ByteTranspose, Ring]] = {}
        self.lives: dict[Buffer, list[Lifetime]] = {}

    def run(self) -> None:
        kernel, stmts = self.kernel, list(walk.substatements(self.kernel.body))
        transposes = {stmt: op for stmt in stmts if (op := ByteTranspose.match(stmt, kernel, self.facts))}
        self.lives = lifetimes(kernel, self.facts) if transposes else {}
        for ring in dict.fromkeys(op.channel for op in ops.find(kernel.body, TileLoad)):
            own = {stmt: op for stmt, op in transposes.items() if op.src.buffer in set(ring.buffers)}
            if not own:
                continue
            op = next(iter(own.values()))
            if obstacle := self.obstacle(ring, own):
                self.context.decline(op.span, f"`{op.src.buffer.name}`: transposed by the gemm's own warps", obstacle)
            else:
                self.context.decide(
                    op.span, f"`{op.src.buffer.name}`: transposed by {_WARPS} warps beside the producer"
                )
                self.routes[ring] = op, self.channel_for(ring, op.dst.buffer)
        if self.routes:
            self.split()

    def obstacle(self, ring: Ring, transposes: dict[Stmt, ByteTranspose]) -> str:
        kernel, context, op = self.kernel, self.context, next(iter(transposes.values()))
        switches = PassConfigKey.TL_DISABLE_RELAY, PassConfigKey.TL_DISABLE_STMATRIX
        if any(map(context.on, (*switches, PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC))):
            return "the relay is turned off"
        if any(
            Group.match(stmt) == self.producer.group and holds_collective(stmt) for stmt in ir.statements(kernel.body)
        ):
            return "the producer's group has no idle warps"
        target, lives = op.dst.buffer, self.lives.get(op.dst.buffer, [])
        reads = [item for item in effects_of(kernel.body).accesses if item.buffer in set(ring.buffers)]
        is_alike = all(other.src.is_whole and other.is_reordered == op.is_reordered for other in transposes.values())
        if (
            not is_alike
            or sum(not access.is_write for access in reads) != len(transposes)
            or {fill for life in lives for fill in life.fills} != transposes.keys()
            or any(target in effects_of(user).writes for life in lives for user in life.users)
            or not self.follows_each_fetch(ring, transposes)
        ):
            return "the tile or its transpose has other uses"
        # Only within such a loop does no other buffer share the tile's bytes.
        if not all(life.stages for life in lives):
            return "it is filled outside the pipelined loops"
        start, end = kernel.offsets[target], kernel.offsets[target] + total_bytes(kernel, target)
        overlays = [item for item, at in kernel.offsets.items() if at < end and start < at + total_bytes(kernel, item)]
        has_room = has_room_for_barriers(kernel, context, kernel.stages.get(target, 1))
        return "" if kernel.stages.get(target, 1) > 1 and len(overlays) == 1 and has_room else "shared memory is short"

    def follows_each_fetch(self, ring: Ring, transposes: dict[Stmt, ByteTranspose]) -> bool:
        """Whether the consumers do nothing with a slot but transpose it at once, and do that with every message."""
        stmts = list(walk.substatements(self.kernel.body))
        sent = sum(_is_on(stmt, Publish, [ring]) for stmt in stmts)
        found = 0
        for block in (stmt for stmt in stmts if type(stmt) is ir.SeqStmt):
            items = [item for item in walk.children(block) if type(item) is not ir.BufferStore or _is_shared(item)]
            for first, second, third in zip(items, items[1:], items[2:], strict=False):
                found += _is_on(first, Acquire, [ring]) and second in transposes and _is_on(third, Release, [ring])
        return sent == found == len(transposes)

    def channel_for(self, source: Ring, target: Buffer) -> Ring:
        ring = Ring.between(self.kernel, (target,), self.group, self.consumers.group)
        ring.place_barriers(self.kernel)
        self.kernel.arrive_counts[source.empty] = (_WARPS * source.blocks,)
        return ring

    def split(self) -> None:
        kernel, start = self.kernel, self.producer.group.start
        fewer, more = self.registers()
        producer, relay = Group(start, WARP), self.group
        channels = [channel for _, channel in self.routes.values()]
        body = connect(kernel.body, {item: [[life] for life in self.lives[item.buffers[0]]] for item in channels})

        def visit(stmt: Stmt) -> Any:
            if Group.match(stmt) == self.producer.group:
                return [producer.run(stmt.body), relay.run(self.relay_body(stmt.body, 0 < fewer < _REGISTERS))]
            return walk.rewrite_blocks(stmt, self.without_transposes) if Group.match(stmt) else stmt

        kernel.body = ir.seq(map(visit, ir.statements(self.without_turns(body))))
        kernel.roles = (
            Role("producer", producer, fewer),
            Role("relay", relay, fewer),
            Role("consumers", self.consumers.group, more),
        )
        kernel.threads = start + WARP_GROUP

    def registers(self) -> tuple[int, int]:
        """Those of the producer's group and of the consumers."""
        kernel, file = self.kernel, RegisterFile(self.context.machine, self.consumers.group.count)
        needed = max(fragment_registers(kernel, loop) for loop in pipelined_loops(kernel) or [kernel.body])
        left = file.after_trade(kernel.min_blocks or 1, _REGISTERS)
        if self.producer.registers and left >= needed + OVERHEAD_REGISTERS:
            return _REGISTERS, left
        return self.producer.registers, self.consumers.registers

    def relay_body(self, producer: Stmt, is_short: bool) -> Stmt:
        work: dict[Stmt, list[Stmt]] = {}
        for stmt in walk.substatements(producer):
            if isinstance(sent := ops.tile_op(stmt), Publish) and sent.channel in self.routes:
                op, channel = self.routes[sent.channel]
                steps = (
                    Acquire(sent.channel, sent.order, span=sent.span),
                    Reserve(channel, sent.order, span=op.span),
                    RelayedTranspose(op.src, op.dst, op.is_reordered, 1 if is_short else 4, span=op.span),
                    Release(sent.channel, sent.order, span=sent.span),
                    Publish(channel, sent.order, span=op.span),
                )
                work[stmt] = [step.to_stmt() for step in steps]
        return Slicer(self.kernel, producer, lambda _: True, True).extract(work)

    def without_transposes(self, items: list[Stmt]) -> list[Stmt]:
        """The consumers' share of these statements."""
        result: list[Stmt] = []
        targets = [channel for _, channel in self.routes.values()]
        for stmt, later in itertools.zip_longest(items, items[1:]):
            op = ops.tile_op(stmt)
            if isinstance(op, Acquire) and op.channel in self.routes and _is_on(later, Release, [op.channel]):
                # A block without a tile of its own only passes the slots on.
                result += [kind(self.routes[op.channel][1], op.order).to_stmt() for kind in (Acquire, Release)]
            elif not (
                _is_on(stmt, ChannelOp, self.routes)
                or _is_on(stmt, Reserve | Publish, targets)
                or any(stmt in life.fills for channel in targets for life in self.lives[channel.buffers[0]])
            ):
                result.append(stmt)
        return result

    def without_turns(self, body: Stmt) -> Stmt:
        """The channels now choose the slots that the consumers were to take in turn."""
        targets = {channel.buffers[0] for _, channel in self.routes.values()}
        scopes = [stmt for stmt in walk.substatements(body) if ir.is_scope(stmt, SLOT) and stmt.node in targets]
        cursors = {cursor for scope in scopes for cursor in own_effects(scope).reads}
        self.kernel.alternating = tuple(buffer for buffer in self.kernel.alternating if buffer not in targets)
        stale = tuple(f"`{buffer.name}`: two stages in turn" for buffer in targets)
        self.context.decisions[:] = [entry for entry in self.context.decisions if not entry[1].startswith(stale)]

        def visit(stmt: Stmt) -> Any:
            if type(stmt) is ir.BufferStore and stmt.buffer in cursors:
                return []
            return walk.rewrite_statements(stmt.body, visit) if stmt in set(scopes) else None

        return walk.rewrite_statements(body, visit)


def _is_shared(store: Stmt) -> bool:
    return ir.space_of(store.buffer) == ir.SHARED
