"""What compiled and loaded kernels have in common."""

from __future__ import annotations

from collections.abc import Callable as Function
from functools import cached_property
from typing import Any

from tilelang.jit.program import Program
from tilelang.jit.torch_op import register_op
from tilelang.profiler import Profiler, TensorSupplyType
from tilelang.runtime._launcher import Callable
from tilelang.runtime.signature import KernelParam, Signature


class CallableKernel(Callable):
    """A kernel that takes torch tensors and numbers, and returns its `out_idx` parameters."""

    out_idx: list[int]
    """The positions of the parameters that each call allocates and returns."""

    @property
    def program(self) -> Program:
        """The usual build, as plain data."""
        raise NotImplementedError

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
        return Profiler(self, self.signature, self.program.device, tensor_supply_type)

    def register_op(
        self, name: str, backward: Function[..., Any] | None = None, setup_context: Function[..., Any] | None = None
    ) -> Any:
        """Register the kernel as the `torch.library` operator `name` ("namespace::op"), and return that.

        Output shapes and mutated arguments are derived from the kernel. `backward` and `setup_context`
        are those of `torch.library.register_autograd`.
        """
        return register_op(name, self, self.signature, self.program.device, backward, setup_context)
