"""Start loads early, and keep them in flight.

To save registers, the CUDA compiler moves loads down to their uses, where each of them then waits for memory alone.
"""

from __future__ import annotations

import math
from collections import Counter

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import Occupancy
from tilelang.cuda.analysis.producer import pipelined_loops
from tilelang.cuda.arch import REGISTERS_PER_SM, Arch
from tilelang.cuda.memory.lock_step import BARRIER
from tilelang.cuda.memory.shared_memory import dependences_of
from tilelang.cuda.schedule.loads import is_plain_load, reads_tensors
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.transform.context import Context

_USEFUL_REGISTERS = 128  # A lower limit could spill what the estimate misses.


def start_loads_early(kernel: Kernel, context: Context) -> None:
    """Needs addresses. A copy into shared memory moves up to an earlier load, so that they share their wait."""
    if context.on(PassConfigKey.TL_DISABLE_EARLY_LOADS) or not context.on(PassConfigKey.TL_ENABLE_ASYNC_COPY, True):
        return
    dependences = dependences_of(kernel)

    def block(items: list[Stmt]) -> list[Stmt]:
        result: list[Stmt] = []
        for stmt in items:
            place = len(result)
            for at, other in reversed(list(enumerate(result))) if is_plain_load(stmt) else ():
                is_work = is_parallel(other) or isinstance(ops.tile_op(other), ops.Gemm) or type(other) is ir.Bind
                if not is_work or not dependences.commute(other, stmt):
                    break
                if is_plain_load(other):
                    place = at + 1
                    break
                place = at if is_parallel(other) and reads_tensors(other) else place
            result.insert(place, stmt)
        return result

    kernel.body = walk.rewrite_blocks(kernel.body, block)


def _allow_registers(kernel: Kernel, arch: Arch) -> None:
    """A gemm loop whose threads await loads may use the registers of the blocks that shared memory keeps out."""
    loops = (loop for loop in pipelined_loops(kernel) if ops.find(loop, ops.Gemm))
    nests = (nest for loop in loops for nest in map(Nest.match, walk.substatements(loop)) if nest)
    if not kernel.min_blocks and any(reads_tensors(nest.body) and not nest.attrs.get("is_async") for nest in nests):
        blocks = arch.blocks_by_shared_memory(kernel.shared_bytes)
        has_arrays = any(math.prod(ir.shape_of(buffer)) > 1 for buffer in ir.in_space(kernel.buffers, ir.LOCAL))
        needed = max(_USEFUL_REGISTERS, Occupancy(kernel, arch, False).needed)
        kernel.min_blocks = blocks if blocks * kernel.threads * needed <= REGISTERS_PER_SM and not has_arrays else 0


def keep_loads_early(kernel: Kernel, context: Context) -> None:
    """A load that starts before a barrier and is used after it becomes an ordinary one, which stays above."""
    if context.on(PassConfigKey.TL_DISABLE_EARLY_LOADS):
        return
    _allow_registers(kernel, context.machine)
    early: Counter[Buffer] = Counter()
    for block in walk.substatements(kernel.body):
        waiting: list[Stmt] = []
        for stmt in walk.children(block) if type(block) is ir.SeqStmt else ():
            effects = effects_of(stmt)
            waiting = [load for load in waiting if not effects_of(load).writes & effects.touched]
            if ir.call_name(stmt) in (BARRIER, "sync_threads") or getattr(ops.tile_op(stmt), "scratch", None):
                early.update(access.buffer for load in waiting for access in effects_of(load).accesses)
                waiting = []
            elif is_parallel(stmt) and all(ir.space_of(buffer) == ir.FRAGMENT for buffer in effects.writes):
                waiting += [stmt] if reads_tensors(stmt) else []
    # A tensor's other loads would lose the freedom to pass stores.
    every = Counter(access.buffer for access in effects_of(kernel.body).accesses)
    kernel.early_loads = frozenset(buffer for buffer, count in early.items() if count == every[buffer])
