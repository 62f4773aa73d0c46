"""What a group of 128 threads does on its own: gemms in the background, and trading registers."""

from __future__ import annotations

from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.language import values
from tilelang.language.builder import current
from tilelang.language.expert.copies import pending_groups
from tilelang.language.gemm_op import GemmWarpPolicy, emit_gemm
from tilelang.language.hints import disable_warp_group_reg_alloc
from tilelang.language.regions import as_region
from tilelang.language.threads import intrinsic


def wgmma_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    annotations: Any = None,
) -> Expr:
    """Start `T.gemm`, as one group for `wait_wgmma`."""
    return emit_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, is_async=True)


def wait_wgmma(id: int) -> None:
    """Wait until at most `id` groups of gemms are unfinished."""
    intrinsic("wait_gemms", pending=pending_groups(id, "T.wait_wgmma"))


def warpgroup_arrive() -> None:
    """Order the registers' earlier uses before the gemms that follow. T.wgmma_gemm does this itself."""
    intrinsic("open_gemms")


def warpgroup_commit_batch() -> None:
    """Close a group of gemms. T.wgmma_gemm does this itself."""
    intrinsic("commit_gemms")


def warpgroup_fence_operand(
    buffer_or_ptr: Any, offset: Any = 0, num_regs: int | None = None, dtype: Any = None
) -> None:
    """Keep the CUDA compiler from moving uses of an accumulator across this point."""
    is_pointer = ir.call_name(buffer_or_ptr) == "address"
    region = as_region(buffer_or_ptr.args[0] if is_pointer else buffer_or_ptr, "The operand of a fence")
    intrinsic("fence_operand", region.to_node())


def set_max_nreg(reg_count: int, is_inc: Any) -> None:
    """Give each thread of this warp group `reg_count` registers. It is a hint; the direction follows from the count."""
    intrinsic("set_registers", count=values.constant(reg_count, "`reg_count`"))


def inc_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, True)


def dec_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, False)


def annotate_producer_reg_dealloc(reg_count: int = 24) -> None:
    """Accepted without effect: the compiler divides the registers among the warps that it adds."""
    values.constant(reg_count, "`reg_count`")


def shuffle_elect(thread_extent: int) -> Expr:
    """True in the first of every `thread_extent` threads; for 0, in the block's first thread."""
    kernel = current().kernel("T.shuffle_elect")
    return ir.equals(kernel.thread_var % (values.constant(thread_extent, "`thread_extent`") or kernel.threads), 0)


warpgroup_wait = wait_wgmma
no_set_max_nreg = disable_warp_group_reg_alloc
annotate_consumer_reg_alloc = annotate_producer_reg_dealloc
