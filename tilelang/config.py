"""Switches that change how a kernel is compiled."""

from __future__ import annotations

import difflib
import enum
import json
import numbers
import os
from collections.abc import Mapping
from typing import Any

from tilelang.compat import ignored_keys
from tilelang.compat.ignored_keys import IgnoredKey
from tilelang.errors import CompileError

DEFAULTS_VARIABLE = "TILELANG_PASS_CONFIGS"


class _WithIgnoredKeys(enum.EnumMeta):
    def __getattr__(cls, name: str) -> Any:
        members = {**IgnoredKey.__members__, **vars(cls).get("_member_map_", {})}
        if name not in members:
            raise AttributeError(f"{cls.__name__} has no `{name}`")
        return members[name]


class PassConfigKey(str, enum.Enum, metaclass=_WithIgnoredKeys):
    """Keys of `pass_configs`. Their plain strings work too. A key takes True or False, unless it says otherwise."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_ENABLE_TF32 = "tl.enable_tf32"
    TL_ENABLE_FP8_FAST_ACCUM = "tl.enable_fp8_fast_accum"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_TMA_IM2COL = "tl.disable_tma_im2col"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_DISABLE_GEMM_OVERLAP = "tl.disable_gemm_overlap"
    TL_DISABLE_PING_PONG = "tl.disable_ping_pong"
    TL_DISABLE_EPILOGUE_OVERLAP = "tl.disable_epilogue_overlap"
    TL_DISABLE_PERSISTENT = "tl.disable_persistent"
    TL_DISABLE_TILE_COUNTER = "tl.disable_tile_counter"
    TL_DISABLE_MULTICAST = "tl.disable_multicast"
    TL_DISABLE_BLOCK_REORDER = "tl.disable_block_reorder"
    TL_DISABLE_GATHERING_PRODUCER = "tl.disable_gathering_producer"
    TL_DISABLE_EXTRA_STAGES = "tl.disable_extra_stages"
    TL_DISABLE_RETILING = "tl.disable_retiling"
    TL_DISABLE_SPLIT_K = "tl.disable_split_k"
    TL_DISABLE_CLUSTER_TILES = "tl.disable_cluster_tiles"
    TL_DISABLE_TMA_STORE = "tl.disable_tma_store"
    TL_DISABLE_STMATRIX = "tl.disable_stmatrix"
    TL_DISABLE_OPERAND_TRANSPOSE = "tl.disable_operand_transpose"
    TL_DISABLE_RELAY = "tl.disable_relay"
    TL_DISABLE_OPERAND_FORWARDING = "tl.disable_operand_forwarding"
    TL_DISABLE_PACKED_UNPACKING = "tl.disable_packed_unpacking"
    TL_DISABLE_ALTERNATE_STAGES = "tl.disable_alternate_stages"
    TL_DISABLE_EARLY_LOADS = "tl.disable_early_loads"
    TL_DISABLE_MASK_SPECIALIZATION = "tl.disable_mask_specialization"
    TL_DISABLE_REDUCTION_HOISTING = "tl.disable_reduction_hoisting"
    TL_DISABLE_TILE_FORWARDING = "tl.disable_tile_forwarding"
    TL_DISABLE_DEPENDENT_LAUNCH = "tl.disable_dependent_launch"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    """More `compile_flags`: a string, or a list of them."""
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    """From 0 to 10: how readily `ptxas` spends registers on speed."""
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    """32 or 64. With 64, all arithmetic in an index of a tensor is done in 64 bits."""


Config = dict[PassConfigKey, Any]
_KEYS: dict[str, Any] = {key.value: key for key in (*PassConfigKey, *IgnoredKey)}
_VALUES: dict[Any, Any] = {
    PassConfigKey.TL_DEVICE_COMPILE_FLAGS: list,
    PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL: range(11),
    PassConfigKey.TL_CONFIG_INDEX_BITWIDTH: (32, 64),
    **ignored_keys.VALUE_TYPES,
}
"""The type, or the choices, of each key that is no switch."""


def parse_config(pass_configs: Mapping[Any, Any] | None) -> Config:
    """The checked keys of one build: those given, over the defaults of the process."""
    return default_config() | _checked({} if pass_configs is None else pass_configs, "pass_configs")


def has_fast_math(config: Config) -> bool:
    return bool(config.get(PassConfigKey.TL_ENABLE_FAST_MATH) and not config.get(PassConfigKey.TL_DISABLE_FAST_MATH))


def default_config() -> Config:
    """What `TILELANG_PASS_CONFIGS` asks for."""
    try:
        given = json.loads(os.environ.get(DEFAULTS_VARIABLE) or "{}")
    except ValueError as error:
        hint = f"""Write it as in {DEFAULTS_VARIABLE}='{{"tl.enable_tf32": true}}'."""
        raise CompileError(f"{DEFAULTS_VARIABLE} is not JSON: {error}", hint=hint) from None
    return _checked(given, DEFAULTS_VARIABLE)


def _checked(given: Any, origin: str) -> Config:
    if not isinstance(given, Mapping):
        raise CompileError(f"{origin} must map keys to values, but is a {type(given).__name__}")
    config = {}
    for written, value in given.items():
        name = written.value if isinstance(written, enum.Enum) else str(written).replace("tir.", "tirx.")
        if name not in _KEYS:
            nearest = difflib.get_close_matches(name, _KEYS, 1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else ""
            raise CompileError(f"Unknown pass config {name!r} in {origin}", hint=hint)
        key = _KEYS[name]
        value = _checked_value(value, _VALUES.get(key, bool), f"{name!r} in {origin}")
        if isinstance(key, PassConfigKey):
            config[key] = value
    return config


def _checked_value(value: Any, kind: Any, subject: str) -> Any:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if kind is bool:
        # Comparisons of NumPy's numbers give a bool of its own.
        if type(value).__name__ in ("bool", "bool_") or (is_integer and value in (0, 1)):
            return bool(value)
        wanted = "True or False"
    elif kind is list:
        items = [value] if isinstance(value, str) else value
        if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
            return list(items)
        wanted = "a string or a list of strings"
    elif kind is str:
        if isinstance(value, str):
            return value
        wanted = "a string"
    else:
        if is_integer and (kind is int or value in kind):
            return int(value)
        wanted = "an int" if kind is int else f"one of {', '.join(map(str, kind))}"
    raise CompileError(f"{subject} must be {wanted}, but is {value!r}")
