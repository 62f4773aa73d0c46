"""Tell ptxas when registers cost no resident block.

It knows neither the grid nor the shared memory. So it saves registers for blocks that will never come, by waiting for
each load before it starts the next.
"""

from __future__ import annotations

import math

from tilelang.cuda.arch import REGISTERS_PER_SM
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.transform.context import Context

_MAX_REGISTERS = 256
_MANY_BLOCKS, _LIKELY_REGISTERS = 16, 112  # Single warps without gemms seldom take more.


def free_registers(kernel: Kernel, context: Context) -> None:
    arch, count = context.machine, ir.static(math.prod(kernel.grid))
    blocks = arch.blocks_by_shared_memory(kernel.shared_bytes)
    # Blocks that wait for one another must all be resident, also on a card with fewer multiprocessors.
    may_spin = walk.find(kernel.body, ir.While) or effects_of(kernel.body).has(ir.Effect.FOREIGN)
    if count is not None and not (kernel.is_cooperative or may_spin):
        blocks = min(blocks, -(-count // arch.multiprocessors))
    has_gemm = any("mma" in (ir.call_name(stmt) or "") for stmt in walk.substatements(kernel.body))
    registers = _LIKELY_REGISTERS if blocks >= _MANY_BLOCKS and not has_gemm else _MAX_REGISTERS
    if not kernel.min_blocks and (blocks == 1 or blocks * kernel.threads * registers <= REGISTERS_PER_SM):
        kernel.min_blocks = 1
