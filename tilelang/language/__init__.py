"""The tile language, imported as `T`."""

from __future__ import annotations

import difflib
from typing import Any

from tilelang.language.allocate import (
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    empty,
    make_tensor,
    reshape,
    view,
)
from tilelang.language.atomic import atomic_add, atomic_max, atomic_min
from tilelang.language.control import Else, If, Then
from tilelang.language.copy_op import clear, copy, fill
from tilelang.language.debug import device_assert
from tilelang.language.eager import const
from tilelang.language.expert import *  # noqa: F403
from tilelang.language.functions import macro, prim_func
from tilelang.language.gemm_op import GemmWarpPolicy, gemm
from tilelang.language.hints import (
    annotate_layout,
    annotate_min_blocks_per_sm,
    assume,
    disable_warp_group_reg_alloc,
    use_swizzle,
)
from tilelang.language.kernel import (
    Kernel,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_lane_idx,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_warp_idx,
    ws,
)
from tilelang.language.layouts import Fragment, Layout
from tilelang.language.loop import (
    Parallel,
    Persistent,
    Pipelined,
    grid,
    index_to_coordinates,
    loop_break,
    parallel,
    serial,
    unroll,
    vectorized,
)
from tilelang.language.math_op import (
    And,
    Cast,
    Not,
    Or,
    Select,
    abs,
    acos,
    asin,
    atan,
    atan2,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    ceildiv,
    clamp,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    exp10,
    floor,
    floordiv,
    floormod,
    fma,
    fmod,
    hypot,
    if_then_else,
    infinity,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    max,
    max_value,
    min,
    min_value,
    nearbyint,
    popcount,
    pow,
    reinterpret,
    round,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from tilelang.language.parameters import Ref, StridedTensor, Tensor, dynamic, ptr
from tilelang.language.reduce_op import reduce, reduce_absmax, reduce_abssum, reduce_max, reduce_min, reduce_sum
from tilelang.language.scan_op import cummax, cummax_fragment, cumsum, cumsum_fragment
from tilelang.language.threads import (
    named_barrier_arrive,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_threads,
    sync_warp,
    thread_return,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from tilelang.language.types import dtype

Serial, Unroll, Vectorized = serial, unroll, vectorized
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
symbolic = dynamic
gemm_v1 = gemm

bool = dtype("bool")
int4, int8, int16, int32, int64 = map(dtype, ("int4", "int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(dtype, ("uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, float32, tfloat32, float64 = map(dtype, ("float16", "bfloat16", "float32", "tfloat32", "float64"))
float8_e4m3fn, float8_e4m3, float8_e5m2 = map(dtype, ("float8_e4m3fn", "float8_e4m3", "float8_e5m2"))
float8_e8m0fnu, float4_e2m1fn, handle = map(dtype, ("float8_e8m0fnu", "float4_e2m1fn", "handle"))
int, uint, float, half, double = int32, uint32, float32, float16, float64


def __getattr__(name: str) -> Any:
    base, _, lanes = name.rpartition("x")
    if lanes.isdigit() and isinstance(globals().get(base), dtype):
        return dtype(name)
    nearest = difflib.get_close_matches(name, [known for known in globals() if not known.startswith("_")], 1)
    raise AttributeError(f"tilelang.language has no `{name}`." + (f" Did you mean T.{nearest[0]}?" if nearest else ""))
