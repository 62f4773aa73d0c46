"""Choosing the fastest of a kernel's configurations that gives the right result."""

from tilelang.autotuner.decorator import TunedFunction, autotune
from tilelang.autotuner.options import set_autotune_inputs
from tilelang.autotuner.tuner import AutoTuner, AutotuneResult
from tilelang.jit.function import jit

__all__ = ["AutoTuner", "AutotuneResult", "TunedFunction", "autotune", "jit", "set_autotune_inputs"]
