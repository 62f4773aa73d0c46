"""A strict simulator of the PTODSL that the back end emits.

It traces the source text, then interprets the trace over byte memories of the true sizes, with concurrent
pipes. It imports nothing from the compiler, so the two cannot share a mistake in a layout.
"""

from tilelang.ascend.sim.kernel import SimulatedKernel
from tilelang.ascend.sim.loader import load
from tilelang.ascend.sim.memory import DeviceArray

__all__ = ["DeviceArray", "SimulatedKernel", "load"]
