"""Tell ptxas when registers cost no resident block.

It knows neither the grid nor the shared memory. So it saves registers for blocks that will never come, by waiting for
each load before it starts the next.
"""

from __future__ import annotations

import math

from tilelang.cuda.arch import REGISTERS_PER_SM, WARP
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.transform.context import Context

_MAX_REGISTERS = 256
_TILE_BYTES = 4096
_LIKELY_REGISTERS = 112  # Threads without gemms seldom take more.


def free_registers(kernel: Kernel, context: Context) -> None:
    if kernel.min_blocks:
        return
    arch, count = context.machine, ir.static(math.prod(kernel.grid))
    has_gemm = any("mma" in (ir.call_name(stmt) or "") for stmt in walk.substatements(kernel.body))
    room = REGISTERS_PER_SM // (kernel.threads * (_MAX_REGISTERS if has_gemm else _LIKELY_REGISTERS))
    blocks = arch.blocks_by_shared_memory(kernel.shared_bytes)
    # Blocks that wait for one another must all be resident, also on a card with half the multiprocessors.
    may_spin = walk.find(kernel.body, ir.While) or effects_of(kernel.body).has(ir.Effect.FOREIGN)
    if count is not None and (kernel.is_cooperative or not may_spin):
        blocks = min(blocks, -(-count * (1 + kernel.is_cooperative) // arch.multiprocessors))
    # Single warps lose little, and a tile's loads should all start at once. Without one, run-time sizes lose up to
    # a tenth, where static ones gain or stay.
    gains = kernel.threads == WARP or (not has_gemm and (count is not None or kernel.shared_bytes >= _TILE_BYTES))
    if (gains and not (may_spin or kernel.is_cooperative)) or blocks <= max(room, 1):
        kernel.min_blocks = max(blocks, 1) if kernel.is_cooperative else 1
