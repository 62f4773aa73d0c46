"""Channels: buffers with several slots, which one role of a block fills while another uses earlier slots.

A role is a part of the hardware that runs its own copy of the control flow, such as a warp or a core. A back end
connects the program, gives each role its statements, and lowers the four operations to its own signals.

    fill(x)              producer: Reserve(x); fill(x); Publish(x)
    use(x); use(x)       consumer: Acquire(x); use(x); use(x); Release(x)

Each wait is for something earlier in the program, so the roles cannot deadlock. A `Release` may be put off
past as many later fills as its channel has spare slots.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.kernel import SLOT
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.transform.liveness import Lifetime

Message = Sequence[Lifetime]
"""What one slot holds: a lifetime of each of the channel's buffers."""


@dataclass(frozen=True, eq=False)
class Channel:
    buffers: tuple[Buffer, ...]
    """`Kernel.stages` has their number of slots."""

    def __str__(self) -> str:
        return "+".join(buffer.name for buffer in self.buffers)

    def signals(self, order: int = 0, span: ir.Span = None) -> list[Stmt]:
        """`Reserve`, `Publish`, `Acquire` and `Release`."""
        return [kind(self, order, span=span).to_stmt() for kind in (Reserve, Publish, Acquire, Release)]


@dataclass(frozen=True, eq=False)
class ChannelOp(ops.TileOp):
    """A consumer's declared writes keep other statements in order; the back end's signals do the synchronising."""

    is_collective = starts_accesses = ends_accesses = False
    channel: Channel
    order: int
    """Where the message's last fill stands in the program. A producer sends in this order."""

    def accesses(self) -> list[Access]:
        is_consumer = isinstance(self, Acquire | Release)
        return [Region.whole(buffer).write() for buffer in self.channel.buffers] if is_consumer else []


class Reserve(ChannelOp):
    """Wait until the next slot is free."""

    names = ("reserve",)


class Publish(ChannelOp):
    """The slot is full once the fills before this have finished."""

    names = ("publish",)


class Acquire(ChannelOp):
    """Wait until the next slot is full. Accesses then go to that slot."""

    names = ("acquire",)


class Release(ChannelOp):
    """Free the oldest slot that is held."""

    names = ("release",)


def in_slot(buffers: Iterable[Buffer], index: Expr, body: Any) -> Stmt:
    """`body`, in which each access to these buffers goes to the slot that `index` gives at that time."""
    for buffer in buffers:
        body = ir.scoped(SLOT, buffer, body, index)
    return ir.seq(body)


def bundled(lives: Mapping[Buffer, Sequence[Lifetime]]) -> list[list[Message]]:
    """The messages of each channel. Buffers that are first and last used by the same statements share one."""
    bundles: dict[Any, list[Sequence[Lifetime]]] = defaultdict(list)
    for own in lives.values():
        key = tuple((life.users[0], life.users[-1], life.jumps) if life.users else life for life in own)
        bundles[key].append(own)
    return [list(zip(*bundle, strict=True)) for bundle in bundles.values()]


def connect(body: Stmt, channels: Mapping[Channel, Sequence[Message]]) -> Stmt:
    """`body` with the four operations around each message. A jump past a message's users releases it first."""
    order = {stmt: place for place, stmt in enumerate(walk.substatements(body))}
    before: dict[Stmt, list[Stmt]] = defaultdict(list)
    after: dict[Stmt, list[Stmt]] = defaultdict(list)
    owed: dict[Stmt, list[Stmt]] = {}
    for channel, messages in channels.items():
        for message in messages:
            fills = sorted((fill for life in message for fill in life.fills), key=order.__getitem__)
            reserve, publish, acquire, release = channel.signals(order[fills[-1]], fills[0].span)
            owed[publish] = [acquire, release]
            before[fills[0]].append(reserve)
            after[fills[-1]].append(publish)
            users = message[0].users
            (before[users[0]] if users else after[fills[-1]]).append(acquire)
            after[(users or fills)[-1]].append(release)

    def block(body: Stmt) -> Stmt:
        result: list[Stmt] = []
        due: list[Stmt] = []
        for stmt in (part for item in ir.statements(body) for part in (*before[item], item, *after[item])):
            due = [signal for signal in due if signal is not stmt] + owed.get(stmt, [])
            inner = stmt if is_parallel(stmt) else walk.map_children(stmt, block)
            result.append(walk.ending_with(inner, due, True)[0] if due and walk.leaves_early(stmt) else inner)
        return ir.seq(result)

    return block(body)
