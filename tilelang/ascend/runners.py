"""Launches emitted source: on the simulator for CPU tensors, and through the real `ptodsl` for NPU tensors."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilelang.ascend import sim
from tilelang.ascend.arguments import byte_range, overlapping_groups
from tilelang.ascend.host import Launch
from tilelang.errors import ToolchainError


class SimulatorRunner:
    def __init__(self, source: str) -> None:
        self.module = sim.load(source)

    def run(self, launches: Sequence[Launch], device: Any) -> None:
        for launch in launches:
            tensors = [argument for argument in launch.arguments if isinstance(argument, torch.Tensor)]
            arrays = iter(device_arrays(tensors))
            arguments = [next(arrays) if isinstance(item, torch.Tensor) else item for item in launch.arguments]
            getattr(self.module, launch.name).launch(launch.blocks, *arguments)


def device_arrays(tensors: Sequence[torch.Tensor]) -> list[sim.DeviceArray]:
    """The simulator's view of CPU tensors. Those that overlap share one memory, so that races between them show."""
    ranges = list(map(byte_range, tensors))
    arrays: dict[int, sim.DeviceArray] = {}
    for group in overlapping_groups(tensors):
        # Starting on a block keeps each address's alignment, though only the tensors' own bytes can be reached.
        start, stop = ranges[group[0]][0] // 32 * 32, max(ranges[place][1] for place in group)
        is_empty = ranges[group[0]][0] == stop
        memory = bytearray() if is_empty else (ctypes.c_uint8 * (stop - start)).from_address(start)
        storage = np.frombuffer(memory, np.uint8)
        arrays |= {
            place: sim.DeviceArray(storage, ranges[place][0] - start, ranges[place][1] - start) for place in group
        }
    return [arrays[place] for place in range(len(tensors))]


def missing_components() -> list[str]:
    """What this machine lacks to run a kernel on an NPU."""
    missing = []
    for module, source in (("torch_npu", "Ascend's torch plugin"), ("ptodsl", "in the ptoas-vmi wheel of PTOAS")):
        if sys.modules.get(module) is None and importlib.util.find_spec(module) is None:
            missing.append(f"the module `{module}` ({source})")
    if not os.environ.get("ASCEND_HOME_PATH"):
        missing.append("CANN (ASCEND_HOME_PATH is not set)")
    if shutil.which("bisheng") is None:
        missing.append("CANN's compiler `bisheng` (it is not on PATH)")
    return missing


class NpuRunner:
    def __init__(self, source: str) -> None:
        missing = missing_components()
        if missing:
            raise ToolchainError(f"Running on an NPU needs {'; '.join(missing)}. CPU tensors run on the simulator.")
        if not hasattr(importlib.import_module("ptodsl").pto, "init_core"):
            raise ToolchainError("This `ptodsl` has no pto.init_core: it is older than the emitted code needs.")
        # PTODSL may read a kernel's source, so the file lives as long as the kernels do.
        self._folder = tempfile.TemporaryDirectory(prefix="tilelang-pto-")
        path = Path(self._folder.name, "kernels.py")
        path.write_text(source, encoding="utf-8")
        spec: Any = importlib.util.spec_from_file_location("tilelang_pto_kernels", path)
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        self.compiled: dict[str, Any] = {}

    def run(self, launches: Sequence[Launch], device: Any) -> None:
        with torch.npu.device(device):
            stream = torch.npu.current_stream()._as_parameter_
            for launch in launches:
                if launch.name not in self.compiled:
                    self.compiled[launch.name] = getattr(self.module, launch.name).compile()
                arguments = [item.data_ptr() if isinstance(item, torch.Tensor) else item for item in launch.arguments]
                self.compiled[launch.name][launch.blocks, stream](*arguments)
            # torch_npu queues its own launches apart from these, so nothing else orders later work after them.
            torch.npu.synchronize()
