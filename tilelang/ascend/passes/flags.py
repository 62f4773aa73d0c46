"""Order the pipes wherever the effects of two statements conflict.

In each list of statements, work on one pipe that conflicts with later work on another forms a channel. The
first pipe sets a flag after its work, and the second waits for it. If the list can run again, the second
pipe also hands back a token, which the first takes before its next work. Tokens are made at the kernel's
start and taken at its end, so every flag is balanced on every path, and a set always follows the last wait.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tilelang.ascend import hardware, tiles
from tilelang.ascend.context import Context
from tilelang.ascend.ops import PIPE_BARRIER, SET_FLAG, STORE_BARRIER, WAIT_FLAG, CubeGemm, flag
from tilelang.ascend.passes.control import body_of, is_control, leaves, with_body
from tilelang.contrib.ptodsl.gemm import L0_STAGES
from tilelang.ir import nodes as ir
from tilelang.ir import ops
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt

_UNORDERED_PIPES = ("MTE1", "MTE2", "MTE3", "FIX")
"""Two transfers on one of these may finish in either order."""


class _Use(NamedTuple):
    pipe: str
    storage: int
    """A position in `_Synchroniser.storages`."""
    is_write: bool


@dataclass(eq=False)
class _Channel:
    source: str
    target: str
    counter: Expr
    """The loop counter that selects among `stages` flags."""
    stages: int
    producers: list[int]
    consumers: list[int]


def insert_flags(kernel: Kernel, context: Context) -> None:
    synchroniser = _Synchroniser(kernel)
    body = synchroniser.block(ir.statements(kernel.body), [])
    made, taken = ([flag(name, *token) for token in synchroniser.tokens] for name in (SET_FLAG, WAIT_FLAG))
    kernel.body = ir.seq(made, body, taken)


class _Synchroniser:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.storages: list[Buffer] = list(
            dict.fromkeys(tiles.storage(kernel, access.buffer) for access in effects_of(kernel.body).accesses)
        )
        self.positions = {storage: position for position, storage in enumerate(self.storages)}
        self.tokens: list[tuple[str, str, int]] = []
        self.used_ids: Counter[tuple[str, str]] = Counter()
        if any(isinstance(op, CubeGemm) and op.base_k for op in map(ops.tile_op, leaves(kernel.body))):
            self.used_ids["M", "MTE1"] = self.used_ids["MTE1", "M"] = L0_STAGES
        self.uses = cache(self._uses)
        self.overlap = cache(self._overlap)
        self.earlier: set[_Use] = set()
        """The writes so far that no barrier on their pipe has certainly followed."""

    def _uses(self, stmt: Stmt) -> frozenset[_Use]:
        if is_control(stmt):
            return frozenset().union(*map(self.uses, body_of(stmt)))
        op = ops.tile_op(stmt)

        def pipe(buffer: Buffer) -> str:
            if isinstance(op, CubeGemm):
                return "MTE1" if tiles.space_of(self.kernel, buffer) == hardware.L1 else "M"
            return "V" if is_parallel(stmt) else getattr(op, "pipe", "S")

        return frozenset(
            _Use(pipe(access.buffer), self.positions[tiles.storage(self.kernel, access.buffer)], access.is_write)
            for access in effects_of(stmt).accesses
        )

    def _overlap(self, first: int, second: int) -> bool:
        kernel, a, b = self.kernel, self.storages[first], self.storages[second]
        if first == second or tiles.is_global(a) or tiles.is_global(b):
            return first == second
        start, other = kernel.offsets[a], kernel.offsets[b]
        meet = start < other + tiles.total_bytes(kernel, b) and other < start + tiles.total_bytes(kernel, a)
        return meet and tiles.space_of(kernel, a) == tiles.space_of(kernel, b)

    def conflict(self, a: _Use, b: _Use) -> bool:
        return (a.is_write or b.is_write) and self.overlap(a.storage, b.storage)

    def channels(self, items: list[Stmt]) -> list[_Channel]:
        channels: list[_Channel] = []
        for later, item in enumerate(items):
            for earlier in range(later):
                for a in sorted(self.uses(items[earlier])):
                    for b in sorted(self.uses(item)):
                        by_unit_flags = self.kernel.notes.get("unit_flags") and {a.pipe, b.pipe} == {"M", "FIX"}
                        if a.pipe != b.pipe and self.conflict(a, b) and not by_unit_flags:
                            self.join(channels, a, b, earlier, later)
        return channels

    def join(self, channels: list[_Channel], a: _Use, b: _Use, earlier: int, later: int) -> None:
        """Add a conflict to a channel whose producers all come before its consumers, or to a new one."""
        tile = self.storages[a.storage]
        stages = self.kernel.stages.get(tile, 1) if a.storage == b.storage else 1
        counter = self.kernel.notes["stage_counters"][tile] if stages > 1 else 0
        for channel in channels:
            is_alike = (channel.source, channel.target, channel.stages) == (a.pipe, b.pipe, stages)
            if is_alike and ir.same(channel.counter, counter) and earlier < channel.consumers[0]:
                channel.producers.append(earlier)
                channel.consumers.append(later)
                return
        channels.append(_Channel(a.pipe, b.pipe, counter, stages, [earlier], [later]))

    def block(self, items: list[Stmt], loops: list[Stmt]) -> list[Stmt]:
        # Inner loops come first, so that they get the event ids if there are too few.
        inner = [self.item(item, loops) for item in items]
        before: list[list[Stmt]] = [[] for _ in items]
        after: list[list[Stmt]] = [[] for _ in items]
        for channel in self.channels(items):
            forward, backward = (channel.source, channel.target), (channel.target, channel.source)
            pairs = [forward, backward] if loops else [forward]
            first, last = channel.consumers[0], channel.consumers[-1]
            if any(self.used_ids[pair] + channel.stages > hardware.EVENT_IDS for pair in pairs):
                before[first].append(ir.invoke(PIPE_BARRIER, pipe="ALL"))
                after[last] += [ir.invoke(PIPE_BARRIER, pipe="ALL")] if loops else []
                continue
            stage = channel.counter % channel.stages
            events = [self.used_ids[pair] + stage for pair in pairs]
            after[max(channel.producers)].append(flag(SET_FLAG, *forward, events[0]))
            before[first].append(flag(WAIT_FLAG, *forward, events[0]))
            if loops:
                before[min(channel.producers)].append(flag(WAIT_FLAG, *backward, events[1]))
                after[last].append(flag(SET_FLAG, *backward, events[1]))
                self.tokens += [(*backward, self.used_ids[backward] + offset) for offset in range(channel.stages)]
            self.used_ids.update(dict.fromkeys(pairs, channel.stages))
        return ir.statements(zip(before, inner, after, strict=True))

    def item(self, stmt: Stmt, loops: list[Stmt]) -> list[Stmt]:
        if is_control(stmt):
            earlier = set(self.earlier)
            body = self.block(body_of(stmt), [*loops, stmt] if type(stmt) is ir.For else loops)
            self.earlier |= earlier
            return [with_body(stmt, body)]
        pipes = sorted({use.pipe for use in self.uses(stmt) if self.needs_barrier(stmt, use, loops)})
        self.earlier = {use for use in self.earlier if use.pipe not in pipes}
        self.earlier |= {use for use in self.uses(stmt) if use.is_write}
        barriers = [ir.invoke(STORE_BARRIER) if pipe == "V" else ir.invoke(PIPE_BARRIER, pipe=pipe) for pipe in pipes]
        return [*barriers, stmt]

    def needs_barrier(self, stmt: Stmt, use: _Use, loops: list[Stmt]) -> bool:
        """Whether `use` could overtake an earlier write on its own pipe."""
        may_overtake = use.pipe in _UNORDERED_PIPES if use.is_write else use.pipe == "V"
        if not may_overtake:
            return False
        candidates = set(self.earlier)
        if loops:
            # A channel within the innermost loop already puts each run of a statement after its last.
            has_channel = any(other.pipe != use.pipe and self.conflict(use, other) for other in self.uses(loops[-1]))
            repeated = leaves(loops[0])
            if has_channel and use.pipe != "V":
                del repeated[next(place for place, leaf in enumerate(repeated) if leaf.same_as(stmt))]
            candidates.update(*map(self.uses, repeated))
        return any(other.is_write and other.pipe == use.pipe and self.conflict(use, other) for other in candidates)
