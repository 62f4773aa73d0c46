"""Compiled kernels."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilelang.config import Config, PassConfigKey, parse_config
from tilelang.cuda import backend, nvrtc
from tilelang.cuda.simulator import SimulatedModule
from tilelang.errors import CompileError
from tilelang.ir import nodes as ir
from tilelang.jit.targets import Target, resolve_target
from tilelang.runtime._launcher import Callable, Launcher
from tilelang.runtime.gpu import GpuModule
from tilelang.transform.context import Variant


@dataclass(frozen=True, eq=False)
class Build:
    """One variant of a kernel, ready to launch."""

    lowered: backend.Lowered
    binary: nvrtc.Binary | None
    """None on the simulator."""
    launcher: Launcher


def lower(
    func: ir.PrimFunc, target: Any = "auto", target_host: Any = None, pass_configs: Mapping[Any, Any] | None = None
) -> Any:
    """Run the passes and print the source, which the result has as `kernel_source`. Nothing is loaded."""
    _require_prim_func(func)
    target, config = resolve_target(target), parse_config(pass_configs)
    if target.kind == "pto":
        return importlib.import_module("tilelang.ascend.backend").lower(func, config)
    return backend.lower(func, target.arch, config)


def _require_prim_func(func: Any) -> None:
    if not isinstance(func, ir.PrimFunc):
        hint = "Decorate the kernel with @T.prim_func. If this is a function that builds one, call it first."
        raise CompileError(f"Expected a PrimFunc, but got a {type(func).__name__}", hint=hint)


def _output_positions(func: ir.PrimFunc, out_idx: Any) -> list[int]:
    declared = [int(position) for position in func.attrs["tl.outputs"]]
    if out_idx is None or (isinstance(out_idx, Sequence) and not out_idx):
        return declared
    if declared:
        raise CompileError("out_idx cannot be used with T.empty", hint="Return the outputs instead.")
    count = len(func.params) - len(func.attrs["tl.workspaces"])
    positions = [out_idx] if isinstance(out_idx, int) else list(out_idx)
    for position in positions:
        if (
            not isinstance(position, int)
            or not -count <= position < count
            or not ir.is_buffer(func.params[position % count])
        ):
            raise CompileError(f"out_idx {position!r} does not name one of the tensors among the {count} parameters")
    return [position % count for position in positions]


class JITKernel(Callable):
    """A compiled kernel. Call it with torch tensors and numbers, leaving out the `out_idx` parameters.

    The first build assumes that tensors are aligned for wide accesses and that a written tensor
    overlaps no other. A call that breaks this gets a more general build, compiled on the spot.
    """

    def __init__(
        self, func: ir.PrimFunc, out_idx: Any, target: Target, config: Config, compile_flags: Sequence[str]
    ) -> None:
        self.prim_func = func
        self.out_idx = _output_positions(func, out_idx)
        self.target = target
        self.pass_configs = config
        fast_math = config.get(PassConfigKey.TL_ENABLE_FAST_MATH) and not config.get(PassConfigKey.TL_DISABLE_FAST_MATH)
        self.flags = list(
            dict.fromkeys([*nvrtc.usable_flags(compile_flags), *(["--use_fast_math"] if fast_math else [])])
        )
        self._builds: dict[Variant, Build] = {}
        if target.kind == "pto":
            self.lowered = lower(func, target, pass_configs=config)
            self._launcher = importlib.import_module("tilelang.ascend.backend").make_callable(
                func, self.lowered, self.out_idx
            )
            return
        build = self.build()
        self.lowered, self._launcher = build.lowered, build.launcher
        # Loading a module is not allowed while a CUDA graph is captured, so do it now if the GPU is in use.
        if target.kind == "cuda" and torch.cuda.is_initialized() and target == resolve_target("cuda"):
            build.launcher.load(torch.cuda.current_device())

    def build(self, variant: Variant = Variant()) -> Build:
        if variant not in self._builds:
            lowered = backend.lower(self.prim_func, self.target.arch, self.pass_configs, variant)
            binary = None
            module: Any
            if self.target.kind == "sim":
                module = SimulatedModule(lowered.kernel_source, lowered.plan, lowered.origins, self.flags)
            else:
                binary = nvrtc.compile_source(lowered.kernel_source, self.target.arch.name, self.flags, lowered.origins)
                module = GpuModule(binary.cubin, lowered.plan, self.target.arch.name)
            self._builds[variant] = Build(
                lowered, binary, Launcher(lowered.plan, self.out_idx, module, self._other_variant)
            )
        return self._builds[variant]

    def _other_variant(self, unaligned: frozenset[int], overlapping: bool) -> Launcher:
        return self.build(Variant(unaligned, overlapping)).launcher

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The generated CUDA C++, or PTODSL."""
        return str(self.lowered.kernel_source)


def compile(
    func: ir.PrimFunc,
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: Any = None,
    target_host: Any = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: Sequence[str] | str | None = None,
) -> JITKernel:
    """Compile a `@T.prim_func`.

    `out_idx` names the parameters that each call allocates and returns. `target` is "auto", "cuda",
    "sim", "pto" or a dict such as `{"kind": "cuda", "arch": "sm_90a"}`. `execution_backend` and
    `target_host` are accepted for TileLang programs; there is one launcher.
    """
    _require_prim_func(func)
    flags = [compile_flags] if isinstance(compile_flags, str) else list(compile_flags or ())
    kernel = JITKernel(func, out_idx, resolve_target(target), parse_config(pass_configs), flags)
    if verbose:
        print(kernel.get_kernel_source())
    return kernel
