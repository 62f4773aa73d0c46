"""A third role, the *relay*: the idle warps of the producer's group transpose a tile on its way to the consumers.

    producer: Reserve(b); TileLoad(b); Publish(b)
    relay:    Acquire(b); Reserve(t); t = b.T; Release(b); Publish(t)
    consumers:                                  Acquire(t); gemm(t); Release(t)

The consumers see an ordinary channel, so they need no barrier and their gemms overlap as before. The relay keeps the
program's order, so each wait is still for something earlier in the program.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilelang.config import PassConfigKey
from tilelang.cuda.arch import WARP, WARP_GROUP
from tilelang.cuda.lower.byte_transposes import ByteTranspose
from tilelang.cuda.memory.shared_memory import total_bytes
from tilelang.cuda.schedule.loads import EngineLoads, Lives
from tilelang.cuda.schedule.rings import Ring, has_room_for_barriers, signals_on
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Group
from tilelang.ir.nodes import Stmt
from tilelang.transform.channels import Acquire, Message, Publish, Release, Reserve
from tilelang.transform.liveness import Lifetime

_WARPS = WARP_GROUP // WARP - 1
_REGISTERS = 40  # Enough for four loads in flight.


@dataclass(frozen=True, eq=False)
class RelayedTranspose(ByteTranspose):
    """The channels order its accesses, so no barrier is placed for them."""

    names = ("relayed_transpose",)
    starts_accesses = ends_accesses = False


class Relay:
    """Needs addresses. It takes each fetched tile that has no other use than to be transposed."""

    def __init__(self, engine: EngineLoads, rings: Mapping[Ring, Sequence[Message]], lives: Lives) -> None:
        self.engine, self.kernel, self.context, self.lives = engine, engine.kernel, engine.context, lives
        self.group = Group(self.kernel.threads + WARP, _WARPS * WARP)
        self.channels: dict[Ring, Sequence[Message]] = {}
        """To the consumers."""
        self.sources: list[Ring] = []
        """From the producer."""
        self.transposes: dict[Stmt, ByteTranspose] = {}
        has_bytes = any(dtypes.bits(ir.dtype_of(buffer)) == 8 for buffer in self.kernel.stages)
        stmts = walk.substatements(self.kernel.body) if has_bytes else ()
        found = {stmt: op for stmt in stmts if (op := ByteTranspose.match(stmt, self.kernel, engine.facts))}
        for ring, messages in rings.items():
            if own := {stmt: op for stmt, op in found.items() if op.src.buffer in set(ring.buffers)}:
                self.add_route(ring, [life for message in messages for life in message], own)

    def add_route(self, ring: Ring, fetches: list[Lifetime], transposes: dict[Stmt, ByteTranspose]) -> None:
        op = next(iter(transposes.values()))
        if obstacle := self.obstacle(fetches, transposes):
            self.context.decline(op.span, f"`{op.src.buffer.name}`: transposed by the gemm's own warps", obstacle)
            return
        self.context.decide(op.span, f"`{op.src.buffer.name}`: transposed by {_WARPS} warps beside the producer")
        channel = Ring.stored_by(self.kernel, (op.dst.buffer,), self.group)
        self.channels[channel] = [[life] for life in self.lives[op.dst.buffer]]
        self.sources.append(ring)
        self.transposes |= transposes

    def obstacle(self, fetches: list[Lifetime], transposes: dict[Stmt, ByteTranspose]) -> str:
        kernel, context, op = self.kernel, self.context, next(iter(transposes.values()))
        switches = PassConfigKey.TL_DISABLE_RELAY, PassConfigKey.TL_DISABLE_STMATRIX
        if any(map(context.on, (*switches, PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC))):
            return "the relay is turned off"
        if self.engine.gathers:
            return "the producer's group has no idle warps"
        target, lives, alone = op.dst.buffer, self.lives.get(op.dst.buffer, []), [[stmt] for stmt in transposes]
        if (
            not all(other.src.is_whole and other.is_reordered == op.is_reordered for other in transposes.values())
            or [life.users for life in fetches] != alone
            or [list(life.fills) for life in lives] != alone
            or any(target in effects_of(user).writes for life in lives for user in life.users)
        ):
            return "the tile or its transpose has other uses"
        # Only within such a loop does no other buffer share the tile's bytes.
        if not all(life.stages for life in lives):
            return "it is filled outside the pipelined loops"
        start, end = kernel.offsets[target], kernel.offsets[target] + total_bytes(kernel, target)
        overlays = [item for item, at in kernel.offsets.items() if at < end and start < at + total_bytes(kernel, item)]
        has_room = has_room_for_barriers(kernel, context, kernel.stages.get(target, 1))
        return "" if kernel.stages.get(target, 1) > 1 and len(overlays) == 1 and has_room else "shared memory is short"

    def work(self, registers: int) -> dict[Stmt, Stmt]:
        """Needs the channels connected. The statements that the relay takes over, each with what it does for it."""
        body = self.kernel.body
        found = signals_on(self.sources, Acquire | Release, body) | signals_on(self.channels, Reserve | Publish, body)
        for stmt, op in self.transposes.items():
            ahead = 1 if 0 < registers < _REGISTERS else op.loads_ahead
            found[stmt] = RelayedTranspose(op.src, op.dst, op.is_reordered, ahead, span=op.span).to_stmt()
        return found
