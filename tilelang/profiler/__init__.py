"""Checking kernels against a reference, and timing them."""

from tilelang.profiler.bench import do_bench
from tilelang.profiler.inputs import TensorSupplyType, get_tensor_supply
from tilelang.profiler.profiler import Profiler

__all__ = ["Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply"]
