"""How many blocks share a multiprocessor, and how its registers are divided among their warps."""

from __future__ import annotations

from tilelang.cuda.analysis.producer import pipelined_loops
from tilelang.cuda.arch import REGISTERS_PER_SM, WARP, WARP_GROUP, Arch
from tilelang.cuda.layouts.gemm_plan import WGMMA_SPARE_REGISTERS
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Group, Kernel, Role
from tilelang.ir.nodes import Stmt

OVERHEAD_REGISTERS = 48
"""An allowance for addresses, descriptors and temporaries."""
_LOOP_REGISTERS = 32
_MAX_BLOCKS = 4
_MAX_REGISTERS = 240
_PRODUCER_REGISTERS = (40, 32, 24)
_GATHERER_REGISTERS = (88, 72, 56, 40)


def fragment_registers(kernel: Kernel, stmt: Stmt) -> int:
    """Registers per thread for all the fragments that `stmt` touches, and for what its gemms hold meanwhile."""
    fragments = (buffer for buffer in effects_of(stmt).touched if ir.space_of(buffer) == ir.FRAGMENT)
    held = sum(-(-kernel.layouts[buffer].registers * dtypes.bits(ir.dtype_of(buffer)) // 32) for buffer in fragments)
    # Of the usual allowance, a gemm needs only its spare registers beside its scratch.
    scratch = max((op.plan.scratch_registers for op in ops.find(stmt, ops.Gemm)), default=0)
    return held + max(0, scratch + WGMMA_SPARE_REGISTERS - OVERHEAD_REGISTERS)


def gemm_registers(kernel: Kernel, arch: Arch, group: Group) -> int:
    """The most that each thread of a group can have for fragments, beside what a `wgmma` needs."""
    return RegisterFile(arch, max(group.count, kernel.threads - WARP_GROUP)).most() - WGMMA_SPARE_REGISTERS


def spare_registers(kernel: Kernel, arch: Arch, loop: Stmt) -> int:
    """What the consumers of a scheduled kernel have left in a loop, beside its fragments, cursors and addresses."""
    consumers = kernel.roles[-1] if kernel.roles else Role("", kernel.all_threads)
    own = consumers.registers or RegisterFile(arch, consumers.group.count).at_entry(kernel.min_blocks or 1)
    return own - fragment_registers(kernel, loop) - _LOOP_REGISTERS


class RegisterFile:
    """The registers of a block of `consumers` threads and one producer warp."""

    def __init__(self, arch: Arch, consumers: int, gathers: bool = False) -> None:
        self.arch, self.consumers = arch, consumers
        self.choices = _GATHERER_REGISTERS if gathers else _PRODUCER_REGISTERS
        """What the producer may keep, best first."""
        self.can_trade = arch.has_register_trading and consumers % WARP_GROUP == 0

    def at_entry(self, blocks: int) -> int:
        # Each quarter of a multiprocessor has its own registers, so one extra warp costs as much as four.
        warps_per_quarter = -(-(self.consumers + WARP) // WARP_GROUP) * blocks
        return min(248, REGISTERS_PER_SM // (warps_per_quarter * WARP_GROUP) // 8 * 8)

    def after_trade(self, blocks: int, producer: int) -> int:
        spare = self.at_entry(blocks) * (self.consumers + WARP_GROUP) - producer * WARP_GROUP
        return min(_MAX_REGISTERS, spare // self.consumers // 8 * 8)

    def most(self, blocks: int = 1) -> int:
        return max(self.at_entry(blocks), self.after_trade(blocks, self.choices[-1]) if self.can_trade else 0)


class Occupancy(RegisterFile):
    """What a kernel needs of that register file, were it given a producer."""

    def __init__(self, kernel: Kernel, arch: Arch, gathers: bool) -> None:
        super().__init__(arch, kernel.threads, gathers)
        self.kernel = kernel
        loops = pipelined_loops(kernel) or [kernel.body]
        self.needed = max(fragment_registers(kernel, loop) for loop in loops) + OVERHEAD_REGISTERS
        gemms = ops.find(kernel.body, ops.Gemm)
        self.widest = max((op.plan.wgmma_n // 2 for op in gemms), default=0) + WGMMA_SPARE_REGISTERS
        """ptxas wants one instruction's registers to fit at entry, before any are traded."""

    def resident_blocks(self, shared_bytes: int) -> int:
        """How many blocks fit on a multiprocessor without spilling."""
        asked, by_threads = self.kernel.min_blocks, self.arch.resident_threads // (self.consumers + WARP_GROUP)
        limit = min(_MAX_BLOCKS, self.arch.blocks_by_shared_memory(shared_bytes), by_threads, asked or _MAX_BLOCKS)
        possible = [blocks for blocks in range(2, limit + 1) if self.at_entry(blocks) >= self.widest]
        return max((blocks for blocks in possible if asked or self.most(blocks) >= self.needed), default=1)

    def trade(self, blocks: int, slack: int = OVERHEAD_REGISTERS) -> tuple[int, int]:
        """The registers of the producer and of the consumers, or zeros if all keep what they start with.

        The producer keeps as many as leave the consumers `slack` beyond their need.
        """
        is_short = self.at_entry(blocks) < min(self.needed, _MAX_REGISTERS)
        if not (is_short and self.can_trade) or self.kernel.keeps_registers:
            return 0, 0
        wanted = min(self.needed + slack, self.most(blocks))
        producer = next(count for count in self.choices if self.after_trade(blocks, count) >= wanted)
        return producer, self.after_trade(blocks, producer)
