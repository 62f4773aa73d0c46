"""What compiled and loaded kernels have in common."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable as Function
from functools import cached_property
from typing import Any

import torch

from tilelang import cache
from tilelang.jit.program import Program
from tilelang.jit.torch_op import register_op
from tilelang.profiler import Profiler, TensorSupplyType
from tilelang.runtime._launcher import Launcher, NativeKernel, call_natively
from tilelang.runtime.gpu import device_in_use, runs_on
from tilelang.runtime.signature import KernelParam, Signature
from tilelang.runtime.untraced import is_traced

_alive: weakref.WeakSet[CallableKernel] = weakref.WeakSet()
_traced: dict[str, CallableKernel] = {}


def kernel_with(identity: str) -> CallableKernel:
    """From now on it is kept, as a graph of `torch.compile` calls it."""
    if identity not in _traced:
        _traced[identity] = next(kernel for kernel in list(_alive) if kernel.identity == identity)
    return _traced[identity]


class CallableKernel(NativeKernel):
    """A kernel that takes torch tensors and numbers, and returns its `out_idx` parameters."""

    out_idx: list[int]
    """The positions of the parameters that each call allocates and returns."""

    def __init_subclass__(cls) -> None:
        if cls.__call__ is CallableKernel.__call__:
            call_natively(cls, NativeKernel)

    @property
    def program(self) -> Program:
        """The usual build, as plain data."""
        raise NotImplementedError

    def _variant(self, unaligned: frozenset[int], overlapping: bool) -> tuple[Program, Launcher]:
        """The build for tensors at these positions that are misaligned, and for overlapping ones."""
        raise NotImplementedError

    def _other_variant(self, unaligned: frozenset[int], overlapping: bool) -> Launcher:
        return self._variant(unaligned, overlapping)[1]

    def _start(self, program: Program, launcher: Launcher) -> None:
        """Take calls through the usual build."""
        self._launcher = launcher
        self.identity = cache.digest(program.plan, hashlib.sha256(program.image).hexdigest(), self.out_idx)
        """Equal for kernels that have the same code and outputs, in any process."""
        _alive.add(self)
        # Loading is not allowed while a CUDA graph is captured, so do it now if this thread uses a GPU.
        if program.kind == "cuda" and (device := device_in_use()) is not None:
            if runs_on(program.arch, torch.cuda.get_device_capability(device)):
                launcher.load(device)

    def __call__(self, *args: Any) -> Any:
        if is_traced():
            from tilelang.jit.tracing import call_kernel

            return call_kernel(self.identity, args)
        return self._launcher.call(args)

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
        are those of `torch.library.register_autograd`. A name can stand for only one kernel.
        """
        return register_op(name, self, backward, setup_context)
