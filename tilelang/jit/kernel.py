"""Compiled kernels."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilelang.config import Config, PassConfigKey, has_fast_math
from tilelang.cuda.codegen import nvrtc
from tilelang.errors import CompileError, ToolchainError
from tilelang.ir import nodes as ir
from tilelang.ir.kernel import kernels_of
from tilelang.ir.text import to_text
from tilelang.jit import c_source, export, exporting, inspection
from tilelang.jit.callable import CallableKernel
from tilelang.jit.fresh_tensors import require_initialised
from tilelang.jit.program import Program
from tilelang.jit.targets import Target, resolve_target
from tilelang.runtime import archive
from tilelang.runtime._launcher import Launcher
from tilelang.runtime.untraced import untraced
from tilelang.transform.context import Variant


@dataclass(frozen=True, eq=False)
class Build:
    """One variant of a kernel, ready to launch."""

    lowered: Any
    binary: nvrtc.Binary | None
    """None unless it is for a GPU."""
    program: Program
    launcher: Launcher


def lower(
    func: ir.PrimFunc, target: Any = "auto", target_host: Any = None, pass_configs: Mapping[Any, Any] | None = None
) -> Any:
    """Run the passes and print the source, which the result has as `kernel_source`. Nothing is loaded."""
    require_prim_func(func)
    target = resolve_target(target)
    return target.lower(func, target.config_for(func, with_stated_configs(func, pass_configs)), ())


def with_stated_configs(func: ir.PrimFunc, given: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """The keys given, after those of `T.annotate_pass_configs`."""
    stated = func.attrs.get("tl.pass_configs")
    return given if stated is None else {**json.loads(str(stated)), **(given or {})}


def require_prim_func(func: Any) -> None:
    if not isinstance(func, ir.PrimFunc):
        hint = "Decorate the kernel with @T.prim_func. If this is a function that builds one, call it first."
        raise CompileError(f"Expected a PrimFunc, but got a {type(func).__name__}", hint=hint)


def output_positions(func: ir.PrimFunc, out_idx: Any) -> list[int]:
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
    if len({position % count for position in positions}) < len(positions):
        raise CompileError(f"out_idx {positions} names a parameter twice")
    return [position % count for position in positions]


def native_flags(compile_flags: Sequence[str] | str | None, config: Config) -> list[str]:
    """The flags for NVRTC or the host compiler."""
    given = [compile_flags] if isinstance(compile_flags, str) else compile_flags or ()
    flags = nvrtc.usable_flags([*given, *config.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS, ())])
    if (level := config.get(PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL)) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={level}")
    if has_fast_math(config):
        flags.append("--use_fast_math")
    if os.environ.get("TILELANG_LINE_INFO", "0") not in ("", "0"):
        flags.append("-lineinfo")
    return list(dict.fromkeys(flags))


class JITKernel(CallableKernel):
    """A compiled kernel. Call it with torch tensors and numbers, leaving out the `out_idx` parameters.

    The first build assumes that tensors are aligned for wide accesses and that a written tensor
    overlaps no other. A call that breaks this gets a more general build, compiled on the spot.
    """

    config: dict[str, Any] | None = None
    """The configuration that the autotuner chose."""
    latency: float | None = None
    """Its time in milliseconds."""
    ref_latency: float | None = None
    """The time of the autotuner's reference program, if it had one."""

    def __init__(self, func: ir.PrimFunc, out_idx: list[int], target: Target, config: Config, flags: list[str]) -> None:
        self.prim_func, self.out_idx = func, out_idx
        self.target, self.pass_configs, self.flags = target, config, flags
        self._builds: dict[Variant, Build] = {}
        self._for_devices: dict[int, Launcher] = {}
        build = self.build()
        self.lowered = build.lowered
        build.launcher.for_device = self._launcher_for
        self._start(build.program, build.launcher)

    def __reduce__(self) -> tuple[Any, ...]:
        """The other process compiles the program again, which the disk cache makes quick."""
        labels = {"config": self.config, "latency": self.latency, "ref_latency": self.ref_latency}
        return JITKernel, (self.prim_func, self.out_idx, self.target, self.pass_configs, self.flags), labels

    def __repr__(self) -> str:
        return f"<JITKernel {self.prim_func.attrs['global_symbol']} for {self.target}>"

    @property
    def program(self) -> Program:
        return self.build().program

    @untraced
    def build(self, variant: Variant = Variant()) -> Build:
        """The build that makes only the assumptions that `variant` allows."""
        if variant not in self._builds:
            lowered = self.target.lower_through_cache(self.prim_func, self.pass_configs, self.flags, variant)
            program, binary = self.target.compile(lowered, self.flags)
            require_initialised(self.prim_func, program.plan, self.out_idx)
            launcher = program.launcher(self.out_idx, self._other_variant)
            self._builds[variant] = Build(lowered, binary, program, launcher)
        return self._builds[variant]

    def _launcher_for(self, device: int) -> Launcher:
        if device not in self._for_devices:
            target, kernel = self.target.for_gpu(device), self
            if target != self.target:
                kernel = JITKernel(self.prim_func, self.out_idx, target, self.pass_configs, self.flags)
            self._for_devices[device] = kernel._launcher
        return self._for_devices[device]

    def _variant(self, unaligned: frozenset[int], overlapping: bool) -> tuple[Program, Launcher]:
        build = self.build(Variant(unaligned, overlapping))
        return build.program, build.launcher

    def _binary(self) -> nvrtc.Binary:
        return self.build().binary or self.target.binary(self.lowered, self.flags)

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The generated CUDA C++, or PTODSL."""
        return str(self.lowered.kernel_source)

    def get_ptx(self) -> str:
        """The PTX that NVRTC makes of the source. This needs no GPU."""
        return self._binary().ptx

    def get_sass(self) -> str:
        """The machine code, as `nvdisasm` prints it. This needs no GPU."""
        if not self._binary().cubin:
            raise ToolchainError(f"{self.target.arch.name} has no machine code until a GPU's driver compiles its PTX")
        return inspection.disassemble(self._binary().cubin)

    def get_ir(self) -> list[tuple[str, str]]:
        """The name of each pass and the IR after it, starting with ("source", the program as written)."""
        return [(name, to_text(func)) for name, func in self._stages()]

    def get_layouts(self) -> dict[str, Any]:
        """The layout of each fragment and shared tile, by name. `tilelang.tools.plot_layout` draws one."""
        stages = [list(kernels_of(func)) for _, func in self._stages()]
        return {
            f"{kernel.name}.{buffer.name}" if len(kernels) > 1 else str(buffer.name): layout
            for kernels in stages
            for kernel in kernels
            for buffer, layout in kernel.layouts.items()
        }

    def _stages(self) -> list[tuple[str, ir.PrimFunc]]:
        stages = [("source", self.prim_func)]
        self.target.lower(self.prim_func, self.pass_configs, self.flags, observer=lambda *stage: stages.append(stage))
        return stages

    def explain(self) -> str:
        """What the compiler chose for each source line and why, then registers, shared memory and occupancy."""
        return self.target.explain(self.lowered, self._binary)

    def dump(self, folder: str | os.PathLike[str]) -> None:
        """Write the IR after each pass, the source, and what the target has of PTX, SASS and the explanation."""
        files = {f"{number:02}_{name}.tir": text for number, (name, text) in enumerate(self.get_ir())}
        files[self.target.source_file] = self.get_kernel_source()
        files["explain.txt"] = self.explain()
        inspection.write_files(Path(folder), files, {"kernel.ptx": self.get_ptx, "kernel.sass": self.get_sass})

    def export(self, path: str | os.PathLike[str], portable: bool = False, with_python: bool = False) -> None:
        """Write one file that `tilelang.load` runs without TVM or NVRTC. This needs no GPU.

        Beside the usual build, the file has the general one for misaligned and overlapping tensors. With `portable`
        it also has PTX, for GPUs of any other architecture. With `with_python` it keeps your lines and paths.
        """
        archive.write_whole(Path(path), exporting.pack(self, portable, with_python))

    def export_c(self, stem: str | os.PathLike[str], name: str | None = None, portable: bool = False) -> None:
        """Write `stem.h` and `stem.c`, through which C or C++ calls the kernel with only the CUDA driver.

        `name` is that of the C function. By default it is the last part of `stem`.
        """
        exported = export.read(exporting.pack(self, portable, with_python=False), str(stem))
        c_source.write(exported, Path(stem), name)


@untraced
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
    require_prim_func(func)
    target = resolve_target(target)
    config = target.config_for(func, with_stated_configs(func, pass_configs))
    given = [compile_flags] if isinstance(compile_flags, str) else compile_flags or ()
    flags = native_flags([*map(str, func.attrs.get("tl.compile_flags", ())), *given], config)
    kernel = JITKernel(func, output_positions(func, out_idx), target, config, flags)
    if verbose:
        print(kernel.get_kernel_source())
    return kernel
