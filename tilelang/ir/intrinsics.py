"""What each intrinsic does besides computing its value. Passes ask this table, and keep no lists of names.

The memory that a call reads and writes is declared by its pointer arguments, or by its `TileOp`.
"""

from __future__ import annotations

import enum
import re
from functools import cache


class Effect(enum.Flag):
    NONE = 0
    VARYING = enum.auto()
    """Its result differs between threads, or needs the other lanes of the warp."""
    MEMORY = enum.auto()
    """It touches the memory that its arguments name."""
    PRINTS = enum.auto()
    TRAPS = enum.auto()
    EXITS = enum.auto()
    """It ends the thread."""
    CONTROLS = enum.auto()
    """It starts, groups, fences or awaits the thread's own asynchronous work, or sets up hardware."""
    WARP_BARRIER = enum.auto()
    WAITS = enum.auto()
    """It may block until threads outside the warp have acted."""
    SIGNALS = enum.auto()
    """It may let such threads go on."""
    BLOCK_BARRIER = enum.auto()
    """All threads of the group meet at it."""
    NAMED_BARRIER = enum.auto()
    """Its first two arguments are one of the block's numbered barriers, and a count of threads."""
    MBARRIER = enum.auto()
    COUNTS_BYTES = enum.auto()
    """It makes an mbarrier wait for bytes too."""
    CLUSTER = enum.auto()
    """It involves the other blocks of the cluster."""
    ACQUIRES = enum.auto()
    """Afterwards the thread sees what other blocks have published in global memory."""
    RELEASES = enum.auto()
    """It publishes the earlier stores to global memory, which must be complete by then."""
    AWAITS_LAUNCH = enum.auto()
    """Afterwards the thread sees what the stream's previous launch wrote."""
    ALLOWS_LAUNCH = enum.auto()
    FOREIGN = enum.auto()
    """Code that the compiler cannot see."""

    # Flag computes these in Python, each time.
    __hash__ = object.__hash__
    __or__, __and__, __invert__ = cache(enum.Flag.__or__), cache(enum.Flag.__and__), cache(enum.Flag.__invert__)


SYNCHRONISES = Effect.WAITS | Effect.SIGNALS
UNKNOWN = Effect.FOREIGN | Effect.VARYING | Effect.CONTROLS | SYNCHRONISES | Effect.ACQUIRES | Effect.RELEASES
OPAQUE = ~(Effect.VARYING | Effect.MEMORY | Effect.PRINTS)
"""The effects that a call's accesses do not describe."""
_BARRIER = Effect.BLOCK_BARRIER | SYNCHRONISES
_FENCE = Effect.ACQUIRES | Effect.RELEASES

_ROWS = {
    "shuffle shuffle_xor shuffle_down shuffle_up ballot warp_uniform elect_one cluster_rank": Effect.VARYING,
    "warp_sum warp_max warp_min afresh": Effect.VARYING,
    "address atomic ordered_atomic expect bind_tensor move convert_pair mma next_stage update_reducer": Effect.MEMORY,
    "mma_promoted mma_split split_floats": Effect.MEMORY,
    "chosen extremeness warm_element move_chosen convert_nibbles widen_pair load_pair store_pair": Effect.MEMORY,
    "print": Effect.PRINTS,
    "check": Effect.TRAPS,
    "thread_return": Effect.EXITS,
    # Barriers
    "sync_warp": Effect.WARP_BARRIER,
    "sync_threads group_barrier": _BARRIER,
    "named_barrier_sync": Effect.NAMED_BARRIER | SYNCHRONISES,
    "named_barrier_arrive": Effect.NAMED_BARRIER | Effect.SIGNALS,
    "mbarrier_wait mbarrier_poll": Effect.MBARRIER | Effect.WAITS,
    "mbarrier_arrive mbarrier_arrive_after_copies": Effect.MBARRIER | Effect.SIGNALS,
    "mbarrier_arrive_in_block": Effect.MBARRIER | Effect.SIGNALS | Effect.CLUSTER,
    "mbarrier_arrive_expecting": Effect.MBARRIER | Effect.SIGNALS | Effect.COUNTS_BYTES,
    "mbarrier_expect": Effect.MBARRIER | Effect.CONTROLS | Effect.COUNTS_BYTES,
    "mbarrier_init": Effect.MBARRIER | Effect.CONTROLS,
    # Between blocks and launches
    "cluster_sync": _BARRIER | Effect.CLUSTER | _FENCE,
    "cluster_meet": _BARRIER | Effect.CLUSTER,
    "cluster_arrive": Effect.SIGNALS | Effect.CLUSTER | Effect.RELEASES,
    "cluster_arrive_relaxed": Effect.SIGNALS | Effect.CLUSTER,
    "cluster_wait": Effect.WAITS | Effect.CLUSTER | Effect.ACQUIRES,
    "fence_cluster": Effect.CLUSTER | _FENCE,
    "move_to_block": Effect.MEMORY | Effect.CLUSTER,
    "send_to_block": Effect.MEMORY | Effect.CLUSTER | Effect.COUNTS_BYTES,
    "sync_grid": _BARRIER | _FENCE,
    "await_previous_grid": Effect.AWAITS_LAUNCH,
    "allow_next_grid": Effect.ALLOWS_LAUNCH,
    # Asynchronous work, as a program writes it and as the hardware has it
    "open_gemms gemm_started commit_gemms wait_gemms fence_operand commit_copy_group wait_copies": Effect.CONTROLS,
    "commit_stores wait_stores proxy_fence set_registers": Effect.CONTROLS,
    "commit_copies fence_proxy_async keep_order keep_value look_ahead check_monoid": Effect.MEMORY,
    "await_copies wgmma_fence wgmma_commit wgmma_wait wgmma_shared wgmma_registers pin_registers": Effect.CONTROLS,
    "tma_fetch tma_prefetch tma_store tma_store_commit tma_store_wait tma_store_wait_read": Effect.CONTROLS,
    "tma_fetch_im2col prefetch_tensor_map fence_global_proxy_async fence_mbarrier_init": Effect.CONTROLS,
    "load_matrices store_matrices claim_registers release_registers": Effect.CONTROLS,
    # Ascend
    "set_hf32_mode pipe_barrier vector_barrier": Effect.CONTROLS,
    "set_flag set_intra_block": Effect.SIGNALS,
    "wait_flag wait_intra_block": Effect.WAITS,
}
EFFECTS = {name: effect for names, effect in _ROWS.items() for name in names.split()}
"""By the op's name. Tile operations add themselves, and a call that is missing has `UNKNOWN` effects."""

ORDERS = {
    "relaxed": Effect.NONE,
    "consume": Effect.ACQUIRES,
    "acquire": Effect.ACQUIRES,
    "release": Effect.RELEASES,
    "acq_rel": _FENCE,
    "seq_cst": _FENCE,
}
"""What a memory order adds to an atomic."""

_PURE_FUNCTION = re.compile(
    # CUDA's arithmetic intrinsics
    r"__([fd](add|sub|mul|div|dividef|maf?|rcp|r?sqrt)(_ieee)?(_r[nzud])?|(exp|log|sin|cos|tanh?|pow|saturate)\d*f"
    r"|u?mul(24|64hi|hi)|v[a-z]+[24]|byte_perm|(brev|clz|ffs|popc)(ll)?|dp[24]a\w*|funnelshift_[lr]c?|\w+_as_\w+"
    r"|(float|double|half|bfloat16|u?int|u?ll)2\w+)"
    # Its maths library, less the functions that return through a pointer
    r"|(a?(sin|cos|tan)h?|atan2|(sin|cos)pi|exp(2|10|m1)?|log(2|10|1p|b)?|pow|r?(sqrt|cbrt|hypot)|erfc?(inv|x)?"
    r"|normcdf(inv)?|[lt]gamma|f(abs|max|min|mod|ma|dim)|floor|ceil|trunc|l{0,2}(round|rint)|nearbyint|copysign"
    r"|remainder|ldexp|scalbn|nextafter|[jy][01n]|cyl_bessel_i[01])f?"
    r"|h2?(exp(2|10)?|log(2|10)?|r?sqrt|rcp|sin|cos|tanh|floor|ceil|trunc|rint)|l{0,2}abs|u?(min|max)"
)


def is_pure_function(name: str) -> bool:
    """Whether CUDA defines this external function, with a result that follows from its arguments alone."""
    return _PURE_FUNCTION.fullmatch(name) is not None
