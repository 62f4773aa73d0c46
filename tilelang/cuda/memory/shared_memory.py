"""The sizes, alignments and live ranges of shared buffers."""

from __future__ import annotations

import math
from collections.abc import Set
from functools import cache

from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.errors import ResourceError
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, may_act_unseen
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.limits import declared_at
from tilelang.ir.nest import holds_collective
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.layout.shared import CHUNK_BYTES
from tilelang.transform.allocation import ALWAYS, Interval, round_up
from tilelang.transform.context import Context
from tilelang.transform.dependences import Dependences
from tilelang.transform.liveness import Concurrency, live_ranges

BULK_ALIGNMENT = 128


def _content_bytes(kernel: Kernel, buffer: Buffer) -> int:
    count = kernel.layouts[buffer].size if buffer in kernel.layouts else math.prod(ir.shape_of(buffer))
    return -(-count * dtypes.bits(ir.dtype_of(buffer)) // 8)


def alignment_of(kernel: Kernel, buffer: Buffer) -> int:
    """Whole lines, for a buffer that fills one or that the copy engine may write."""
    if ir.space_of(buffer) == ir.BARRIER:
        return 8
    in_lines = buffer in kernel.stages or _content_bytes(kernel, buffer) >= BULK_ALIGNMENT
    return max(kernel.layouts[buffer].alignment, BULK_ALIGNMENT if in_lines else 0, kernel.alignments.get(buffer, 0))


def stage_bytes(kernel: Kernel, buffer: Buffer) -> int:
    """The distance between two slots of a buffer."""
    is_spaced = buffer in kernel.stages or ir.space_of(buffer) == ir.BARRIER
    return round_up(_content_bytes(kernel, buffer), alignment_of(kernel, buffer) if is_spaced else CHUNK_BYTES)


def total_bytes(kernel: Kernel, buffer: Buffer) -> int:
    return stage_bytes(kernel, buffer) * kernel.stages.get(buffer, 1)


def dependences_of(kernel: Kernel) -> Dependences:
    """With edges between the buffers that share addresses."""
    return Dependences(kernel, {buffer: total_bytes(kernel, buffer) for buffer in kernel.offsets})


def require_room(kernel: Kernel, context: Context) -> None:
    if kernel.shared_bytes > context.machine.shared_bytes:
        sizes = sorted(((total_bytes(kernel, buffer), buffer) for buffer in kernel.offsets), key=lambda item: -item[0])
        listed = ", ".join(f"`{buffer.name}` {size}" for size, buffer in sizes[:5])
        raise ResourceError(
            f"The kernel needs {kernel.shared_bytes} bytes of shared memory, "
            f"but a block has {context.machine.shared_bytes} ({listed})",
            declared_at(kernel, sizes[0][1]),
            "Use smaller tiles.",
        )


def _may_wait(stmt: Stmt) -> bool:
    """An external function that yields an element of a tile or a tensor is arithmetic."""
    return may_act_unseen(stmt) and (type(stmt) is not ir.BufferStore or ir.space_of(stmt.buffer) == ir.LOCAL)


def shared_live_ranges(kernel: Kernel, renewed: Set[Buffer], is_tight: bool = False) -> dict[Buffer, Interval]:
    """The live ranges of a kernel that has no roles yet. Scratch, like `renewed`, carries nothing round a loop."""
    uniformity = cache(lambda: Uniformity(kernel))

    def concurrency(stmt: Stmt) -> Concurrency:
        effects = effects_of(stmt)
        if Group.match(stmt) is not None and effects.opaque:
            return Concurrency.ANYTHING  # Groups that synchronise by themselves run side by side.
        if Group.match(stmt) is not None and not is_tight:
            return Concurrency.NEIGHBOURS  # Sharing bytes would make the sides of a branch take turns.
        if (
            type(stmt) not in (ir.IfThenElse, ir.For, ir.While)
            or all(ir.space_of(buffer) != ir.SHARED for buffer in effects.touched)
            or holds_collective(stmt)
            or not uniformity().diverges(stmt)
        ):
            return Concurrency.NOTHING
        # Its threads may be at different places in it, or wait there for others that have gone on.
        return Concurrency.ANYTHING if any(map(_may_wait, walk.substatements(stmt))) else Concurrency.ITS_OWN_PARTS

    scratches = (getattr(ops.tile_op(stmt), "scratch", None) for stmt in walk.substatements(kernel.body))
    live = live_ranges(kernel, {*renewed, *(scratch.buffer for scratch in scratches if scratch)}, concurrency)
    return {
        buffer: ALWAYS if ir.space_of(buffer) == ir.BARRIER or buffer in kernel.pinned else live[buffer]
        for buffer in kernel.buffers
        if buffer in live and ir.space_of(buffer) in (ir.SHARED, ir.BARRIER)
    }
