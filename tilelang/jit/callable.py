"""What compiled and loaded kernels have in common."""

from __future__ import annotations

from collections.abc import Callable as Function
from functools import cached_property
from typing import Any

import torch

from tilelang.jit.program import Program
from tilelang.jit.torch_op import register_op
from tilelang.profiler import Profiler, TensorSupplyType
from tilelang.runtime._launcher import Callable, Launcher
from tilelang.runtime.gpu import runs_on
from tilelang.runtime.signature import KernelParam, Signature


class CallableKernel(Callable):
    """A kernel that takes torch tensors and numbers, and returns its `out_idx` parameters."""

    out_idx: list[int]
    """The positions of the parameters that each call allocates and returns."""

    @property
    def program(self) -> Program:
        """The usual build, as plain data."""
        raise NotImplementedError

    def _variant(self, unaligned: frozenset[int], overlapping: bool) -> tuple[Program, Launcher]:
        """The build for tensors at these positions that are misaligned, and for overlapping ones."""
        raise NotImplementedError

    def _other_variant(self, unaligned: frozenset[int], overlapping: bool) -> Launcher:
        return self._variant(unaligned, overlapping)[1]

    def _load_early(self) -> None:
        """Loading a module is not allowed while a CUDA graph is captured, so do it now if the GPU is in use."""
        if self.program.kind == "cuda" and torch.cuda.is_initialized():
            if runs_on(self.program.arch, torch.cuda.get_device_capability()):
                self._launcher.load(torch.cuda.current_device())

    @cached_property
    def _launcher_into(self) -> Launcher:
        return self.program.launcher_into(lambda *needs: self._variant(*needs)[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> CallableKernel:
        """Like a function, it is shared by the copies of a module that holds it."""
        return self

    @cached_property
    def signature(self) -> Signature:
        """The parameters, sorted into inputs and outputs."""
        return self.program.signature(self.out_idx)

    @property
    def params(self) -> list[KernelParam]:
        """All parameters, outputs included."""
        return self.signature.params

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        """An object that checks and times this kernel on drawn inputs."""
        return Profiler(self, self.signature, self.program.device, tensor_supply_type, self._launcher_into)

    def register_op(
        self, name: str, backward: Function[..., Any] | None = None, setup_context: Function[..., Any] | None = None
    ) -> Any:
        """Register the kernel as the `torch.library` operator `name` ("namespace::op"), and return that.

        Output shapes and mutated arguments are derived from the kernel. `backward` and `setup_context`
        are those of `torch.library.register_autograd`.
        """
        return register_op(name, self, self.signature, self.program.device, backward, setup_context)
