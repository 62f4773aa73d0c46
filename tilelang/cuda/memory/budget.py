"""The one budget: stages, store slots, persistence and resident blocks all compete for shared memory.

The scheduler offers options, each with a gain and a cost. The budget picks the set with the greatest gain that fits,
and gives every shared buffer its address. No later pass takes more, and none moves an access past another to the
same address.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from tilelang.config import PassConfigKey
from tilelang.cuda.memory.shared_memory import alignment_of, shared_live_ranges, total_bytes
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer
from tilelang.layout import SharedLayout
from tilelang.transform.allocation import ALWAYS, Interval, Request, place
from tilelang.transform.context import Context

_NOT_WORTH_SHARING = 4096  # Bytes in all. Each overlay costs a barrier.
_SMALL_BUFFER = 1024
_LOST_BLOCK = 0.8  # The gain of a choice that costs a resident block.


@dataclass(frozen=True, eq=False)
class Option:
    gain: float = 1.0
    """An estimate of the kernel's relative speed with it."""
    slots: Mapping[Buffer, int] = field(default_factory=dict)
    """The buffers that it rotates through. Each is live throughout its loops, and a new one throughout the kernel."""
    held: Mapping[Buffer, Interval] = field(default_factory=dict)
    """Where else a buffer is live, because another role uses it."""


class Budget:
    def __init__(self, kernel: Kernel, context: Context, renewed: Set[Buffer]) -> None:
        self.kernel, self.context, self.renewed = kernel, context, renewed
        self.live = shared_live_ranges(kernel, renewed)
        self.live_in_loops = shared_live_ranges(kernel, set()) if renewed else self.live
        switches = PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE, PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC
        self.may_overlay = not any(map(context.on, switches))
        self.is_tight = False

    def placed(self, options: Iterable[Option], without: Set[Buffer] = frozenset(), apart: int = 0) -> Kernel:
        """A copy of the kernel with these options' slots and with addresses. Buffers up to `apart` bytes share none."""
        kernel, live = self.kernel.copy(), {key: value for key, value in self.live.items() if key not in without}
        for option in options:
            live |= {buffer: self.live_in_loops.get(buffer, ALWAYS) for buffer in option.slots.keys() - kernel.stages}
            kernel.stages |= option.slots
            for buffer, (first, last) in option.held.items():
                live[buffer] = min(first, live[buffer][0]), max(last, live[buffer][1])
        sizes = {buffer: total_bytes(kernel, buffer) for buffer in kernel.buffers if buffer in live}
        overlays = self.may_overlay and sum(sizes.values()) > _NOT_WORTH_SHARING
        requests = {
            buffer: Request(size, self.alignment(kernel, buffer), live[buffer] if overlays and size > apart else ALWAYS)
            for buffer, size in sizes.items()
        }
        order = sorted(requests.items(), key=lambda item: (-item[1].alignment, -item[1].size))
        kernel.offsets, kernel.shared_bytes = place(dict(order))
        return kernel

    def final(self, options: Sequence[Option]) -> Kernel:
        """`placed`, with small buffers on bytes of their own if that costs no resident block."""
        tight, loose = self.placed(options), self.placed(options, apart=_SMALL_BUFFER)
        blocks = self.context.machine.blocks_by_shared_memory
        return loose if blocks(loose.shared_bytes) >= max(1, blocks(tight.shared_bytes)) else tight

    def alignment(self, kernel: Kernel, buffer: Buffer) -> int:
        is_free = self.is_tight and buffer in kernel.layouts and buffer not in kernel.pinned
        return kernel.layouts[buffer].alignment if is_free else alignment_of(kernel, buffer)

    def choose(
        self,
        bases: Sequence[Option],
        extras: Callable[[Option], Sequence[Sequence[Option]]],
        resident_blocks: Callable[[Option, int], int],
    ) -> list[Option] | None:
        """One of `bases`, and one from each list of its `extras`; None if nothing fits. Lists have their best first.

        For each base, the extras that give the least for their bytes are lowered one step at a time.
        """
        best, best_gain, room = None, 0.0, self.context.machine.shared_bytes
        for base in bases:
            ladders = [list(options) for options in extras(base)]
            if base.gain * math.prod(ladder[0].gain for ladder in ladders) <= best_gain:
                continue
            least = self.placed([base]).shared_bytes
            while least <= room:
                chosen = [base, *(ladder[0] for ladder in ladders)]
                used = self.placed(chosen).shared_bytes
                keeps_blocks = resident_blocks(base, used) >= resident_blocks(base, least)
                gain = math.prod(option.gain for option in chosen) * (1 if keeps_blocks else _LOST_BLOCK)
                if used <= room and gain > best_gain:
                    best, best_gain = chosen, gain
                if used <= room and keeps_blocks:
                    break
                lowerable = (ladder for ladder in ladders if len(ladder) > 1)
                min(lowerable, key=lambda ladder: self.loss_per_byte(chosen, ladder[0], ladder[1], used)).pop(0)
        return best

    def loss_per_byte(self, chosen: list[Option], old: Option, new: Option, used: int) -> float:
        saved = used - self.placed(new if option is old else option for option in chosen).shared_bytes
        return (old.gain - new.gain) / max(saved, 1)

    def tighten(self) -> None:
        """Give up the alignment and the padding that only buy speed, and let thread groups take turns."""
        self.live = shared_live_ranges(self.kernel, self.renewed, is_tight=True)
        self.is_tight, accesses = True, effects_of(self.kernel.body).accesses
        exposed = self.kernel.storages(access.buffer for access in accesses if access.by_pointer or access.asynchronous)
        for buffer in self.live.keys() - exposed:
            shape = ir.shape_of(buffer)
            if ir.space_of(buffer) == ir.SHARED and self.kernel.layouts[buffer].size > math.prod(shape):
                self.kernel.layouts[buffer] = SharedLayout(shape, dtypes.bits(ir.dtype_of(buffer)))
