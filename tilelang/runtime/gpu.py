"""A cubin or PTX, loaded in each context that it is launched in."""

from __future__ import annotations

import ctypes
import math
import re
import weakref
from functools import cache
from typing import Any

import torch

from tilelang.errors import ToolchainError
from tilelang.runtime import reports
from tilelang.runtime.untraced import untraced

NO_GPU = 'This kernel was compiled for a GPU, and there is none. Use target="sim" to run it on the CPU.'
TENSOR_MAP_TYPES = {"uint8": 0, "uint16": 1, "uint32": 2, "uint64": 4, "float16": 6, "float32": 7, "bfloat16": 9}
TENSOR_MAP_SWIZZLES = (0, 32, 64, 128)
_LOADING_ADVICE = "If the driver is for an older CUDA than the NVRTC that compiled this, update it."
_PORTABLE_CLUSTER = 8
_CUDA_LESS_PTX = 4  # CUDA 13 has PTX 9.
_GREEN_CONTEXTS = (12, 4)  # The first driver that has them.
_unused_libraries: list[Any] = []
"""Unloading waits for the GPU and would spoil a capture, so it is left to the next load, which does both anyway."""


@cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(result: tuple[Any, ...], advice: str = "") -> Any:
    if int(result[0]):
        raise ToolchainError(f"The CUDA driver reported {_driver().CUresult(int(result[0])).name}. {advice}".strip())
    return result[1] if len(result) > 1 else None


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver knows."""
    return divmod(_checked(_driver().cuDriverGetVersion()) // 10, 100)


def is_portable(arch: str) -> bool:
    """Whether it names PTX, which the driver compiles for any later GPU."""
    return arch.startswith("compute_")


def capabilities_of(arch: str) -> range:
    """The compute capabilities that run code for it, as 90 for 9.0."""
    least = int(arch.partition("_")[2].rstrip("a"))
    return range(least, 2**31 - 1 if is_portable(arch) else least + 1 if arch.endswith("a") else least // 10 * 10 + 10)


def runs_on(arch: str, capability: tuple[int, int]) -> bool:
    return 10 * capability[0] + capability[1] in capabilities_of(arch)


def has_faulty_tensor_maps(arch: str) -> bool:
    """Whether bit 85 must be cleared in the TMA descriptor of a tensor that spans less than 128 KiB.

    On Blackwell the driver may set it for such a tensor that is not dense, and transfers then fault now and then. See
    the known issues of NVIDIA's driver 595.71.05. The version that a driver reports does not tell whether it is mended.
    """
    return 100 <= capabilities_of(arch).start < 130


def _within_reach(ptx: bytes) -> bytes:
    """NVRTC labels PTX with its own version, which an older driver of that major version would refuse unread.

    The general path needs nothing so new. If foreign code does, the driver still says so.
    """
    major, minor = driver_version()
    known = major - _CUDA_LESS_PTX

    def label(match: re.Match[bytes]) -> bytes:
        return b".version %d.0" % known if int(match[1]) == known and int(match[2]) > minor else match[0]

    return re.sub(rb"(?m)^\.version (\d+)\.(\d+)", label, ptx, count=1)


def device_in_use() -> int | None:
    """The GPU of this thread's context, if it has one."""
    if not torch.cuda.is_initialized() or not int(_checked(_driver().cuCtxGetCurrent())):
        return None
    return int(_checked(_driver().cuCtxGetDevice()))


class GpuModule:
    device_type = 2

    def __init__(self, image: bytes, plan: dict[str, Any], arch: str) -> None:
        self.image, self.plan, self.arch = image, plan, arch
        self.has_faulty_tensor_maps = has_faulty_tensor_maps(arch)
        self._library: Any = None

    def entry_points(self) -> list[int]:
        names = "cuLaunchKernelEx cuTensorMapEncodeTiled cuCtxGetCurrent cuCtxSetCurrent cuStreamIsCapturing".split()
        names.append("cuTensorMapEncodeIm2col")
        if not torch.cuda.is_available():
            return [0] * len(names)
        library = ctypes.CDLL("libcuda.so.1")
        return [ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names]

    def pin(self) -> None:
        """Never unload it: a CUDA graph holds its functions, and may outlive it."""
        self._unloading.detach()

    def current_device(self) -> int:
        if not torch.cuda.is_available():
            raise ToolchainError(NO_GPU)
        return int(torch.cuda.current_device())

    @untraced
    def load(self, index: int) -> tuple[Any, int, list[int], list[int]]:
        """(torch device, context, each launch's function, how many of its blocks can be resident).

        The context is the caller's if that is on this GPU, as a green context is, and otherwise the primary one.
        """
        major, minor = torch.cuda.get_device_capability(index)
        if not runs_on(self.arch, (major, minor)):
            raise ToolchainError(
                f"`{self.plan['name']}` was compiled for {self.arch}, but cuda:{index} is sm_{major}{minor}. "
                "Compile or export it for that architecture."
            )
        driver = _driver()
        _checked(driver.cuInit(0))
        device, context = _checked(driver.cuDeviceGet(index)), _checked(driver.cuCtxGetCurrent())
        if not int(context) or int(_checked(driver.cuCtxGetDevice())) != int(device):
            context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        _checked(driver.cuCtxPushCurrent(context))
        try:
            while _unused_libraries and not torch.cuda.is_current_stream_capturing():
                _checked(driver.cuLibraryUnload(_unused_libraries.pop()))
            if self._library is None:
                image = _within_reach(self.image) if is_portable(self.arch) else self.image
                loading = driver.cuLibraryLoadData(image, [], [], 0, [], [], 0)
                self._library = _checked(loading, _LOADING_ADVICE)
                self._unloading = weakref.finalize(self, _unused_libraries.append, self._library)
            if reports.SYMBOL in self.image:
                self._connect_reports(index)
            is_primary = _is_primary(context, device)
            loaded = [self._kernel(launch, device, context, is_primary) for launch in self.plan["launches"]]
        finally:
            driver.cuCtxPopCurrent()
        return (
            torch.device("cuda", index),
            int(context),
            [function for function, _ in loaded],
            [blocks for _, blocks in loaded],
        )

    def _connect_reports(self, index: int) -> None:
        """Tell the module where the ring is, in a way that is allowed while a graph is captured."""
        driver, ring = _driver(), reports.ring_of(index).memory
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = _checked(driver.cuThreadExchangeStreamCaptureMode(mode))
        try:
            flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
            driver.cuMemHostRegister(ring.ctypes.data, ring.nbytes, flags)  # Only the first module's call succeeds.
            address = ctypes.c_uint64(int(_checked(driver.cuMemHostGetDevicePointer(ring.ctypes.data, 0))))
            variable = _checked(driver.cuLibraryGetGlobal(self._library, reports.SYMBOL))
            stream = _checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            _checked(driver.cuMemcpyHtoDAsync(variable, ctypes.addressof(address), 8, stream))
            _checked(driver.cuStreamSynchronize(stream))
            _checked(driver.cuStreamDestroy(stream))
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)

    def _kernel(self, launch: dict[str, Any], device: Any, context: Any, is_primary: bool) -> tuple[int, int]:
        """A handle to launch, and how many blocks can be resident in this context."""
        driver = _driver()
        attribute = driver.CUfunction_attribute
        kernel = _checked(driver.cuLibraryGetKernel(self._library, launch["name"].encode()), _LOADING_ADVICE)
        settings = {attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: launch["shared_bytes"]}
        if math.prod(launch["cluster"]) > _PORTABLE_CLUSTER:
            settings[attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
        for setting, value in settings.items():
            _checked(driver.cuKernelSetAttribute(setting, value, kernel, device))
        function = _checked(driver.cuKernelGetFunction(kernel), _LOADING_ADVICE)
        # A function is found sooner at a launch. A kernel's handle outlives a context that its user may destroy.
        handle = int(function if is_primary else kernel)
        if (
            _checked(driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function))
            < launch["entry_registers"]
        ):
            raise ToolchainError(
                f"`{launch['name']}` got fewer registers than its warps trade, and would hang. "
                'Remove any T.set_max_nreg, or compile it with pass_configs={"tl.disable_warp_specialized": True}.'
            )
        if not launch["persistent"]:
            return handle, 0
        size = launch["cluster"][0]
        if size == 1:
            per_sm = _checked(
                driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, launch["threads"], launch["shared_bytes"])
            )
            return handle, per_sm * _multiprocessors(device, context)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = size, launch["threads"], launch["shared_bytes"]
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        return handle, size * _checked(driver.cuOccupancyMaxActiveClusters(function, config))

    def fail(self, code: int) -> None:
        raise ToolchainError(f"Launching `{self.plan['name']}` failed with {_driver().CUresult(code).name}")


def _is_primary(context: Any, device: Any) -> bool:
    """Without creating the primary context."""
    _, _, is_active = _driver().cuDevicePrimaryCtxGetState(device)
    return bool(is_active) and int(_checked(_driver().cuDevicePrimaryCtxRetain(device))) == int(context)


def _multiprocessors(device: Any, context: Any) -> int:
    """How many the context may use. A green one has only some of its GPU's."""
    driver = _driver()
    if driver_version() < _GREEN_CONTEXTS:
        return int(torch.cuda.get_device_properties(int(device)).multi_processor_count)
    resource = _checked(driver.cuCtxGetDevResource(context, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    return int(resource.sm.smCount)
