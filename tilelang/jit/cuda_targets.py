"""The two targets of the CUDA back end: a GPU, and the simulator."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilelang.config import Config, PassConfigKey
from tilelang.cuda import backend
from tilelang.cuda.arch import HOPPER, arch_named
from tilelang.cuda.codegen import nvrtc, simulator
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.jit import builds, inspection
from tilelang.jit.program import Program
from tilelang.jit.prototypes import with_functions_declared, with_read_only_loans
from tilelang.jit.targets import Target
from tilelang.runtime.gpu import runs_on
from tilelang.transform.context import Variant
from tilelang.transform.pass_manager import Observer


def torch_allows_tf32() -> bool:
    """`torch.set_float32_matmul_precision` and `allow_tf32` set this too."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


class _CudaTarget(Target):
    source_file = "kernel.cu"
    has_cache = True

    def __str__(self) -> str:
        return f"{self.kind} -arch={self.arch.name}"

    def fits(self, capability: tuple[int, int]) -> bool:
        return runs_on(self.arch.name, capability)

    def lower(
        self,
        func: ir.PrimFunc,
        config: Config,
        flags: Sequence[str],
        variant: Variant = Variant(),
        observer: Observer | None = None,
    ) -> backend.Lowered:
        return backend.lower(with_functions_declared(func, flags), self.arch, config, variant, observer)

    def lower_through_cache(
        self, func: ir.PrimFunc, config: Config, flags: Sequence[str], variant: Variant = Variant()
    ) -> backend.Lowered:
        return builds.lower(with_functions_declared(func, flags), self.arch, config, variant)

    def settings(self, func: ir.PrimFunc) -> dict[PassConfigKey, Callable[[], bool]]:
        operations = map(ops.tile_op, walk.substatements(func.body))
        has_float32_gemm = any(isinstance(op, ops.Gemm) and "float32" in (op.a.dtype, op.b.dtype) for op in operations)
        return {PassConfigKey.TL_ENABLE_TF32: torch_allows_tf32} if has_float32_gemm else {}

    def binary(self, lowered: backend.Lowered, flags: Sequence[str]) -> nvrtc.Binary:
        return builds.compile_for_gpu(lowered, self.arch, flags)

    def program(self, lowered: backend.Lowered, flags: Sequence[str], image: bytes) -> Program:
        plan = with_read_only_loans(lowered.plan, lowered.kernel_source, flags)
        return Program(self.kind, self.arch.name, plan, image, lowered.origins)

    def explain(self, lowered: backend.Lowered, get_binary: Callable[[], nvrtc.Binary]) -> str:
        return inspection.explain(lowered, self.arch, get_binary)


@dataclass(frozen=True)
class GpuTarget(_CudaTarget):
    kind = "cuda"
    follows_tensors: bool = False
    """Whether no architecture was asked for, so that tensors on another kind of GPU get a build for it."""

    @classmethod
    def named(cls, arch: str | None, device: torch.device | None) -> Target:
        if arch := arch or os.environ.get("TILELANG_ARCH"):
            return cls(arch_named(arch))
        if not torch.cuda.is_available():
            return cls(HOPPER, follows_tensors=True)
        is_known = device is not None and device.type == "cuda"
        return cls(follows_tensors=True).for_gpu(device.index if is_known else torch.cuda.current_device())  # type: ignore[union-attr]

    def for_gpu(self, index: int) -> Target:
        if not self.follows_tensors:
            return self
        return GpuTarget(arch_named("sm_{}{}".format(*torch.cuda.get_device_capability(index))), follows_tensors=True)

    def compile(self, lowered: backend.Lowered, flags: Sequence[str]) -> tuple[Program, nvrtc.Binary]:
        binary = self.binary(lowered, flags)
        return self.program(lowered, flags, binary.image), binary

    def prepare_compiler(self) -> None:
        nvrtc.version()

    def trial_device(self, inputs: Sequence[Any]) -> torch.device:
        if not torch.cuda.is_available():
            return super().trial_device(inputs)
        given = (item.device for item in inputs if isinstance(item, torch.Tensor) and item.is_cuda)
        return next(given, torch.device("cuda", torch.cuda.current_device()))


class SimulatorTarget(_CudaTarget):
    kind = "sim"

    @classmethod
    def named(cls, arch: str | None, device: torch.device | None) -> Target:
        return cls(HOPPER if arch is None else arch_named(arch))

    def compile(self, lowered: backend.Lowered, flags: Sequence[str]) -> tuple[Program, None]:
        image = simulator.compile_source(lowered.kernel_source, lowered.plan, lowered.origins, flags)
        return self.program(lowered, flags, image), None

    def prepare_compiler(self) -> None:
        simulator.runtime_image()

    def trial_device(self, inputs: Sequence[Any]) -> torch.device:
        return torch.device("cpu")
