"""A cubin, loaded on each GPU that it is launched on."""

from __future__ import annotations

import ctypes
import math
from functools import cache
from typing import Any

import torch

from tilelang.errors import ToolchainError
from tilelang.runtime.untraced import untraced

NO_GPU = 'This kernel was compiled for a GPU, and there is none. Use target="sim" to run it on the CPU.'
_LOADING_ADVICE = "If the driver is for an older major version of CUDA than the NVRTC that compiled this, update it."
_PORTABLE_CLUSTER = 8


@cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(result: tuple[Any, ...], advice: str = "") -> Any:
    if int(result[0]):
        raise ToolchainError(f"The CUDA driver reported {_driver().CUresult(int(result[0])).name}. {advice}".strip())
    return result[1] if len(result) > 1 else None


def runs_on(arch: str, capability: tuple[int, int]) -> bool:
    major, minor = divmod(int(arch.removeprefix("sm_").rstrip("a")), 10)
    return major == capability[0] and minor <= capability[1]


class GpuModule:
    device_type = 2

    def __init__(self, cubin: bytes, plan: dict[str, Any], arch: str) -> None:
        self.cubin, self.plan, self.arch = cubin, plan, arch

    def entry_points(self) -> list[int]:
        if not torch.cuda.is_available():
            return [0, 0, 0, 0]
        library = ctypes.CDLL("libcuda.so.1")
        names = ("cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuCtxGetCurrent", "cuCtxSetCurrent")
        return [ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names]

    def current_device(self) -> int:
        if not torch.cuda.is_available():
            raise ToolchainError(NO_GPU)
        return int(torch.cuda.current_device())

    @untraced
    def load(self, index: int) -> tuple[Any, int, list[int], list[int]]:
        """(torch device, context, each launch's function, how many of its blocks can be resident)."""
        major, minor = torch.cuda.get_device_capability(index)
        if not runs_on(self.arch, (major, minor)):
            raise ToolchainError(
                f"`{self.plan['name']}` was compiled for {self.arch}, but cuda:{index} is sm_{major}{minor}. "
                "Compile or export it for that architecture."
            )
        driver = _driver()
        _checked(driver.cuInit(0))
        context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        _checked(driver.cuCtxPushCurrent(context))
        try:
            module = _checked(driver.cuModuleLoadData(self.cubin), _LOADING_ADVICE)
            loaded = [self._function(module, launch, index) for launch in self.plan["launches"]]
        finally:
            driver.cuCtxPopCurrent()
        return (
            torch.device("cuda", index),
            int(context),
            [function for function, _ in loaded],
            [blocks for _, blocks in loaded],
        )

    def _function(self, module: Any, launch: dict[str, Any], index: int) -> tuple[int, int]:
        driver = _driver()
        attribute = driver.CUfunction_attribute
        function = _checked(driver.cuModuleGetFunction(module, launch["name"].encode()))
        _checked(
            driver.cuFuncSetAttribute(
                function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch["shared_bytes"]
            )
        )
        if math.prod(launch["cluster"]) > _PORTABLE_CLUSTER:
            _checked(
                driver.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            )
        if (
            _checked(driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function))
            < launch["entry_registers"]
        ):
            raise ToolchainError(
                f"`{launch['name']}` got fewer registers than its warps trade, and would hang. "
                'Compile it with pass_configs={"tl.disable_warp_specialized": True}.'
            )
        if not launch["persistent"]:
            return int(function), 0
        size = launch["cluster"][0]
        if size == 1:
            per_sm = _checked(
                driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, launch["threads"], launch["shared_bytes"])
            )
            return int(function), per_sm * torch.cuda.get_device_properties(index).multi_processor_count
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = size, launch["threads"], launch["shared_bytes"]
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        return int(function), size * _checked(driver.cuOccupancyMaxActiveClusters(function, config))

    def fail(self, code: int) -> None:
        raise ToolchainError(f"Launching `{self.plan['name']}` failed with {_driver().CUresult(code).name}")
