"""Switches that change how a kernel is compiled."""

from __future__ import annotations

import difflib
import enum
from collections.abc import Mapping
from typing import Any

from tilelang.errors import CompileError


class PassConfigKey(str, enum.Enum):
    """Keys of `pass_configs`. Their plain strings work too.

    Those from `TL_PTXAS_REGISTER_USAGE_LEVEL` on are accepted for TileLang programs, and have no effect.
    """

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_ENABLE_TF32 = "tl.enable_tf32"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_DISABLE_GEMM_OVERLAP = "tl.disable_gemm_overlap"
    TL_DISABLE_PING_PONG = "tl.disable_ping_pong"
    TL_DISABLE_PERSISTENT = "tl.disable_persistent"
    TL_DISABLE_MULTICAST = "tl.disable_multicast"
    TL_DISABLE_BLOCK_REORDER = "tl.disable_block_reorder"
    TL_DISABLE_TMA_STORE = "tl.disable_tma_store"
    TL_DISABLE_STMATRIX = "tl.disable_stmatrix"
    TL_DISABLE_ALTERNATE_STAGES = "tl.disable_alternate_stages"
    TL_DISABLE_EARLY_LOADS = "tl.disable_early_loads"
    TL_DISABLE_MASK_SPECIALIZATION = "tl.disable_mask_specialization"
    TL_DISABLE_TILE_FORWARDING = "tl.disable_tile_forwarding"
    TL_DISABLE_DEPENDENT_LAUNCH = "tl.disable_dependent_launch"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"

    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = "tl.disable_dynamic_tail_split"
    TL_DYNAMIC_ALIGNMENT = "tl.dynamic_alignment"
    TIR_DISABLE_CSE = "tirx.disable_cse"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"


Config = dict[PassConfigKey, Any]


def parse_config(pass_configs: Mapping[Any, Any] | None) -> Config:
    known = [key.value for key in PassConfigKey]
    config = {}
    for key, value in (pass_configs or {}).items():
        name = key.value if isinstance(key, PassConfigKey) else str(key).replace("tir.", "tirx.")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            raise CompileError(f"Unknown pass config {key!r}", hint=f"Did you mean {nearest[0]!r}?" if nearest else "")
        config[PassConfigKey(name)] = value
    return config
