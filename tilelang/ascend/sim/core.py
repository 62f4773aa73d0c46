"""One AI core: its concurrent pipes, the flags between them, and what each pipe knows to have finished.

A pipe runs as soon as it can. Hazards are found from happens-before, so they do not depend on that choice.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilelang.ascend.sim.memory import Fault, Memory, Pointer, check_range
from tilelang.ascend.sim.trace import Block, Branch, Loop, Step, VectorScope
from tilelang.errors import Location, SimulationError

CUBE_PIPES = ("S", "MTE2", "MTE1", "M", "FIX")
VECTOR_PIPES = ("S", "MTE2", "V", "MTE3")
Clock = dict[str, int]
"""For each pipe, the time up to which its work has finished."""


class Blocked(Exception):
    """A job cannot start yet. It has changed nothing, and is tried again later."""


@dataclass(eq=False)
class _Job:
    run: Callable[[], Any]
    where: Location | None
    issued_at: int
    issued_after: Clock


class Core:
    def __init__(self, name: str, is_cube: bool, block: int, blocks: int, time: int) -> None:
        self.name, self.block, self.blocks = name, block, blocks
        self.time = time
        self.pipe = "S"
        self.is_initialised = False
        self.full_units: dict[int, int] = {}
        """Unit flags: the full fractals of L0C, each with the time of the mad that filled it."""
        self.emptied_units: dict[int, int] = {}
        pipes = CUBE_PIPES if is_cube else VECTOR_PIPES
        self._known = {pipe: dict.fromkeys(pipes, time) for pipe in pipes}
        self._queues: dict[str, deque[_Job]] = {pipe: deque() for pipe in pipes}
        self._memories: dict[str, Memory] = {}
        self._flags: dict[tuple[str, str, int], Clock] = {}
        self._taken_at: dict[tuple[str, str, int], int] = {}
        self._blocked: dict[str, str] = {}
        self._where: Location | None = None
        self._issued_at = time

    def run(self, body: Block, slots: list[Any]) -> None:
        try:
            self._interpret(body, slots)
            self.drain()
            self._where = None
            if self._flags:
                raise Fault("Flags are still set at the end: " + ", ".join(map(_flag_name, self._flags)))
            if self.full_units:
                raise Fault("Unit flags of L0C are still set at the end")
        except Fault as fault:
            raise SimulationError(f"{fault} (block {self.block} of `{self.name}`)\n{self._where or ''}") from None

    def _interpret(self, block: Block, slots: list[Any]) -> None:
        for node in block.nodes:
            if type(node) is Step:
                self._where = node.where
                operands = [slots[slot] for slot in node.operands]
                if node.pipe is None:
                    slots[node.result] = node.run(self, *operands)
                else:
                    self._issue(node.pipe, lambda run=node.run, operands=operands: run(self, *operands))  # type: ignore[misc]
            elif type(node) is Loop:
                start, stop, step = (slots[slot] for slot in node.bounds)
                check_range(1, 2**63, step=step)
                for slots[node.counter] in range(start, stop, step):
                    self._interpret(node.body, slots)
            elif type(node) is Branch:
                taken = node.then if slots[node.condition] else node.otherwise
                if taken is not None:
                    self._interpret(taken, slots)
            elif type(node) is VectorScope:
                self._where = node.where
                self._issue("V", lambda body=node.body, copy=list(slots): self._interpret(body, copy))  # type: ignore[misc]

    # Scheduling

    def _issue(self, pipe: str, run: Callable[[], Any]) -> None:
        # Whatever S has waited for is over before it issues more, but its own stores need a flag.
        self._queues[pipe].append(_Job(run, self._where, self.time, {**self._known["S"], "S": 0}))
        while any([self._advance(other) for other, queue in self._queues.items() if queue]):
            pass
        self.pipe = "S"
        if self._queues["S"]:
            raise self._deadlock()

    def _advance(self, pipe: str) -> bool:
        queue, started = self._queues[pipe], False
        while queue:
            job = queue[0]
            self.pipe, self._where, self._issued_at = pipe, job.where, job.issued_at
            self._learn(job.issued_after)
            try:
                job.run()
            except Blocked as blocked:
                self._blocked[pipe] = str(blocked)
                break
            queue.popleft()
            started = True
        return started

    def _deadlock(self) -> Fault:
        stuck = [pipe for pipe, queue in self._queues.items() if queue]
        self._where = min((self._queues[pipe][0] for pipe in stuck), key=lambda job: job.issued_at).where
        return Fault("Deadlock: " + "; ".join(f"{pipe} waits for {self._blocked[pipe]}" for pipe in stuck))

    def _learn(self, clock: Clock) -> None:
        known = self._known[self.pipe]
        for pipe, time in clock.items():
            if time > known[pipe]:
                known[pipe] = time

    def drain(self) -> None:
        """Wait for every pipe."""
        if any(self._queues.values()):
            raise self._deadlock()
        for known in self._known.values():
            known.update(dict.fromkeys(known, self.time))

    def barrier(self) -> None:
        """Let the running pipe's earlier work finish."""
        self._known[self.pipe][self.pipe] = self.time

    def set_flag(self, target: str, event: int) -> None:
        check_range(0, 7, event_id=event)
        key, known = (self.pipe, target, event), self._known[self.pipe]
        if key in self._flags:
            raise Fault(f"Double set: {_flag_name(key)} is already set")
        if self._taken_at.get(key, 0) > (self._issued_at if target == "S" else known[target]):
            raise Fault(f"Double set: nothing orders this set of {_flag_name(key)} after the wait for the last one")
        self._flags[key] = {**known, self.pipe: self.time}

    def wait_flag(self, source: str, event: int) -> None:
        check_range(0, 7, event_id=event)
        key = source, self.pipe, event
        if key not in self._flags:
            raise Blocked(_flag_name(key))
        self._learn(self._flags.pop(key))
        self.time += 1
        self._taken_at[key] = self.time

    # Memory

    def pointer(self, space: str, address: int) -> Pointer:
        if space not in self._memories:
            self._memories[space] = Memory.on_chip(space)
        memory = self._memories[space]
        return Pointer(memory, address, 0, memory.data.size)

    def touch(
        self, memory: Memory, where: Any, is_write: bool, *, in_order: bool = False, after: Clock | None = None
    ) -> None:
        """Check and note an access by the running pipe.

        With `in_order` it cannot overtake that pipe's earlier work. `after` is known for this access alone.
        """
        known = self._known[self.pipe]
        for (pipe, was_write), latest in memory.latest.items():
            finished = max(known[pipe], after.get(pipe, 0)) if after else known[pipe]
            if latest <= finished or not (is_write or was_write) or (in_order and pipe == self.pipe):
                continue
            if memory.stamps[pipe, was_write][where].max(initial=0) > finished:
                now, before = "writes" if is_write else "reads", "write" if was_write else "read"
                cure = "flag" if pipe != self.pipe else "mem_bar" if pipe == "V" else "pipe_barrier"
                raise Fault(
                    f"Hazard: {self.pipe} {now} bytes of {memory.name} with no {cure} after their {before} by {pipe}"
                )
        self.time += 1
        memory.stamp(self.pipe, is_write, where, self.time)

    def read(self, memory: Memory, where: Any, **order: Any) -> np.ndarray:
        self.touch(memory, where, False, **order)
        return memory.data[where].copy()

    def read_defined(self, memory: Memory, where: Any, **order: Any) -> np.ndarray:
        """A read on the cube, where stale data is a fault: a saturating mad would hide the poison."""
        data = self.read(memory, where, **order)
        if not memory.is_written(where).all():
            raise Fault(f"{self.pipe} reads bytes of {memory.name} that nothing has written")
        return data

    def write(self, memory: Memory, where: Any, data: Any, **order: Any) -> None:
        self.touch(memory, where, True, **order)
        memory.data[where] = data


def _flag_name(key: tuple[str, str, int]) -> str:
    return f"flag {key[0]}->{key[1]} {key[2]}"
