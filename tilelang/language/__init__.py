"""The tile language, imported as `T`."""

from __future__ import annotations

from importlib import import_module as _import_module
from types import FunctionType as _FunctionType
from typing import Any

from tilelang import tvm as _tvm  # First, which keeps TVM from replacing `sys.excepthook`.
from tilelang.compat import old_tvm as _old_tvm
from tilelang.language.allocate import (
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    empty,
    make_tensor,
    match_buffer,
    reshape,
    view,
)
from tilelang.language.associative_op import associative_reduce, associative_scan
from tilelang.language.atomic import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
)
from tilelang.language.buffers import buffer_store
from tilelang.language.control import Else, If, Then, meta_var
from tilelang.language.copy_op import clear, copy, fill, transpose
from tilelang.language.debug import device_assert, print
from tilelang.language.eager import const
from tilelang.language.expert import *  # noqa: F403
from tilelang.language.extern import (
    access_ptr,
    address_of,
    call_extern,
    evaluate,
    import_source,
    tvm_access_ptr,
    type_annotation,
)
from tilelang.language.functions import macro, prim_func
from tilelang.language.gemm_op import GemmWarpPolicy, gemm
from tilelang.language.hints import (
    annotate_compile_flags,
    annotate_layout,
    annotate_min_blocks_per_sm,
    annotate_pass_configs,
    assume,
    disable_warp_group_reg_alloc,
    use_swizzle,
)
from tilelang.language.hints import unused_hint as _unused_hint
from tilelang.language.kernel import (
    Kernel,
    KernelLaunchFrame,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_lane_idx,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    get_warp_group_idx,
    get_warp_idx,
    thread_binding,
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
    acosh,
    add2,
    align_up,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    ceildiv,
    clamp,
    clz,
    copysign,
    cos,
    cosh,
    dp4a,
    erf,
    exp,
    exp2,
    exp10,
    expm1,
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
    ldexp,
    log,
    log1p,
    log2,
    log10,
    max,
    max_nan,
    max_value,
    min,
    min_nan,
    min_value,
    mul2,
    nearbyint,
    nextafter,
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
    sub2,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from tilelang.language.math_op import ffs as __ffs
from tilelang.language.missing import missing as _missing
from tilelang.language.named_scans import cummax, cummin, cumprod, cumsum, logcumsumexp
from tilelang.language.parameters import Ref, StridedTensor, Tensor, dynamic, ptr
from tilelang.language.random import rng_init, rng_rand, rng_rand_float
from tilelang.language.reduce_op import (
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_argmax,
    reduce_argmin,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from tilelang.language.reducer import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from tilelang.language.rounding import approximation as _approximation
from tilelang.language.rounding import (
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_frsqrt,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
)
from tilelang.language.safe_value import annotate_safe_value
from tilelang.language.scalars import Value as _Value
from tilelang.language.scalars import dtype
from tilelang.language.scalars import exposed as _exposed
from tilelang.language.scan_op import cummax_fragment, cumsum_fragment
from tilelang.language.scopes import attr, comm_reducer, func_attr, sblock, sblock_attr, tvm_thread_allreduce
from tilelang.language.sort_op import argsort, sort, topk
from tilelang.language.subtile import extract_tile, insert_tile
from tilelang.language.threads import (
    all_sync,
    any_sync,
    ballot_sync,
    named_barrier_arrive,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_threads,
    sync_warp,
    thread_return,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from tilelang.language.vectors import Broadcast, Ramp, Shuffle, extract_lane
from tilelang.language.votes import (
    activemask,
    all_of,
    any_of,
    match_all_sync,
    match_any_sync,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
)
from tilelang.language.warp_mma import ptx_ldmatrix, ptx_mma
from tilelang.language.words import ldg as __ldg
from tilelang.language.words import (
    ldg32,
    ldg64,
    ldg128,
    ldg256,
    lds32,
    lds64,
    lds128,
    stg32,
    stg64,
    stg128,
    stg256,
    sts32,
    sts64,
    sts128,
)

Serial, Unroll, Vectorized = serial, unroll, vectorized
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
symbolic = dynamic
gemm_v1 = gemm_v2 = gemm
block, call_pure_extern, ballot, get_warp_idx_sync = sblock, call_extern, ballot_sync, get_warp_idx
abs2, max2, min2, fma2, fabs, cdiv = abs, max, min, fma, abs, ceildiv
block_attr = sblock_attr
reads = writes = annotate_l2_hit_ratio = annotate_restrict_buffers = _unused_hint
__exp, __exp10, __log, __log2, __log10 = map(_approximation, ("exp", "exp10", "log", "log2", "log10"))
__sin, __cos, __tan, fast_rcp = map(_approximation, ("sin", "cos", "tan", "rcp"))

bool = dtype("bool")
int4, int8, int16, int32, int64 = map(dtype, ("int4", "int8", "int16", "int32", "int64"))
uint4, uint8, uint16, uint32, uint64 = map(dtype, ("uint4", "uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, float32, tfloat32, float64 = map(dtype, ("float16", "bfloat16", "float32", "tfloat32", "float64"))
float8_e4m3fn, float8_e4m3, float8_e5m2 = map(dtype, ("float8_e4m3fn", "float8_e4m3", "float8_e5m2"))
float8_e8m0fnu, float4_e2m1fn, handle = map(dtype, ("float8_e8m0fnu", "float4_e2m1fn", "handle"))
short, int, uint, long, half, float, double = int16, int32, uint32, int64, float16, float32, float64


def call_intrin(dtype: Any, op: Any, *args: Any) -> Any:
    """Call an operation by its TVM name, such as "tirx.exp"."""
    name = str(getattr(op, "name", op)).rpartition(".")[2]
    if name in ("call_extern", "call_pure_extern"):
        return call_extern(dtype, *args)
    result = (globals().get(name) or __getattr__(name))(*args)
    return result.astype(dtype) if isinstance(result, _Value) and dtype not in ("handle", "void") else result


# The modules above work on TVM's nodes, and a program on values. The decorators take neither.
globals().update(
    (name, _exposed(item))
    for name, item in list(globals().items())
    if type(item) is _FunctionType
    and item not in (prim_func, macro, _exposed, _missing, _approximation, _import_module)
)


def __getattr__(name: str) -> Any:
    if name in ("fp8", "dtypes"):
        return _import_module(f"{__name__}.{name}")
    base, _, lanes = name.rpartition("x")
    if lanes.isdigit() and isinstance(globals().get(base), dtype):
        return dtype(name)
    for home in () if name.startswith("_") else ("tvm_script", "emitters", "tile_scheduler", "descriptors"):
        if name in (module := _import_module(f"tilelang.compat.{home}")).__all__:
            return getattr(module, name)
    return _missing(name, globals())
