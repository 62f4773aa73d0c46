"""Build generated CUDA source for the CPU simulator, and present it to the launcher as a module."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tilelang import cache
from tilelang.cuda.codegen.nvrtc import rejection
from tilelang.errors import Location, SimulationError, ToolchainError
from tilelang.runtime.paths import NATIVE_SOURCES
from tilelang.runtime.untraced import untraced

RESIDENT_BLOCKS = 6
"""So few that small problems still make persistent blocks take several tiles."""
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=off", "-U_FORTIFY_SOURCE")
_KERNEL_FLAGS = (
    "-Og",  # Building takes longer than most runs.
    "-Wl,-Bsymbolic",  # Kernels of different modules may have the same name, or that of a C function.
    "-fsanitize=signed-integer-overflow,shift-exponent",
    "-nodefaultlibs",  # The simulator's runtime takes the place of the sanitizer's.
    "-lm",
    "-lc",
    "-lgcc",
)
_REGISTER_STORE = re.compile(r"^( +)(\w+|tl::view<.+?>\(\w+\))(\[.*\] = )", re.MULTILINE)
_PASSES_VALUES_ON = re.compile(r"^ +(const (float|double|tl::)|tl::(?!sim::|store\(|check\()).*\[.*;$", re.MULTILINE)
_MOVE = re.compile(r"^( +tl::move(?:_async)?<[^>]+>)\((.*)\);$", re.MULTILINE)
_ITERATION = re.compile(r"^( +)// Independent (access|update) for each (\S+)$", re.MULTILINE)


class _Function(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("cluster", ctypes.c_uint32 * 3),
        ("entry_registers", ctypes.c_int),
        ("checks_races", ctypes.c_int),
        ("is_cooperative", ctypes.c_int),
    )


def host_compiler() -> str:
    path = shutil.which(os.environ.get("CXX") or "g++") or shutil.which("clang++")
    if path is None:
        raise ToolchainError("The simulator needs a C++17 compiler. Install g++, or set CXX.")
    return path


def _toolchain_digest() -> str:
    """A key for all about this machine that shapes what it builds."""
    compiler = Path(host_compiler()).resolve()
    identity = str(compiler), compiler.stat().st_size, platform.machine(), platform.libc_ver()
    return cache.digest(identity, _FLAGS, cache.native_digest("simulator", "include"))


def _build(source: str, *options: str, library: bytes = b"") -> dict[str, bytes]:
    """A cache entry with a shared library linked against `library`. A refusal raises `CalledProcessError`."""
    includes = [f"-I{NATIVE_SOURCES / name}" for name in ("simulator", "include")]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.cpp").write_text(source, encoding="utf-8")
        (folder / "library.so").write_bytes(library)
        inputs = [folder / "kernel.cpp", *([folder / "library.so"] if library else [])]
        command = [host_compiler(), *_FLAGS, *includes, *inputs, *options, "-o", folder / "built.so"]
        subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
        return {"library": (folder / "built.so").read_bytes()}


def _open(image: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.so"
        path.write_bytes(image)
        return ctypes.CDLL(str(path))


@functools.cache
def runtime_image() -> bytes:
    """The simulator's own library. It is no kernel and takes seconds to build, so it is always cached."""
    options = ["-O2", "-fwrapv", "-ftree-vectorize", "-ldl"]
    options += [] if "clang" in host_compiler() else ["-fvect-cost-model=dynamic"]
    key = cache.digest(_toolchain_digest(), options)
    # Kernels find the loaded library by this name, wherever its file was.
    options.append(f"-Wl,-soname,tilelang-simulator-{key[:16]}.so")
    source = "".join(f'#include "{file.name}"\n' for file in sorted((NATIVE_SOURCES / "simulator").glob("*.cpp")))
    try:
        return cache.fetch_or_build(key, lambda: _build(source, *options), even_if_disabled=True)["library"]
    except subprocess.CalledProcessError as error:
        raise ToolchainError(f"The simulator's runtime did not compile:\n{error.stderr[:4000]}") from None


@functools.cache
def _runtime() -> ctypes.CDLL:
    library = _open(runtime_image())
    library.tl_sim_report.restype = ctypes.c_char_p
    return library


def _with_lazy_source(move: re.Match[str]) -> str:
    """A clipped move's address may overflow where nothing is read from it, as for a table's marker of no row."""
    depths = itertools.accumulate((char in "([") - (char in ")]") for char in move[2])
    commas = [place for place, depth in enumerate(depths) if depth == 0 and move[2][place] == ","]
    if len(commas) != 2:
        return move[0]
    to, source, exists = move[2][: commas[0]], move[2][commas[0] + 1 : commas[1]], move[2][commas[1] + 1 :]
    return f"{move[1]}({to}, ({exists}) ? ({source}) : tl::sim::nowhere<decltype({source})>(), {exists});"


def _instrumented(source: str) -> str:
    """Mark the statements that write a register or only pass its value on, which C++ cannot tell from a use, and
    the iterations of parallel loops.

    Lines keep their numbers.
    """
    head, start, kernels = source.partition('\nextern "C" __global__ void __launch_bounds__')
    kernels = _MOVE.sub(_with_lazy_source, kernels)
    kernels = _REGISTER_STORE.sub(r"\1tl::sim::assigned(\2)\3", kernels)
    kernels = _ITERATION.sub(r"\1tl::sim::Iteration tl_iteration(\3 == 0, tl::sim::Iteration::\2);", kernels)
    return head + start + _PASSES_VALUES_ON.sub(r"\g<0> tl::sim::end_naming();", kernels)


def compile_source(
    source: str, plan: dict[str, Any], origins: Sequence[Location | None] = (), flags: Sequence[str] = ()
) -> bytes:
    """A shared library that has an entry for each launch of the plan."""
    source = _instrumented(source) + "".join(
        f'extern "C" void tl_enter_{name}(void** arguments) {{ tl::sim::invoke({name}, arguments); }}\n'
        for name in dict.fromkeys(launch["name"] for launch in plan["launches"])
    )
    options = [*_KERNEL_FLAGS, *(flag for flag in flags if flag[:2] in ("-D", "-U", "-I"))]
    if "tl::to_foreign(tl::plain_pointer(" in source and "clang" not in host_compiler():
        options.append("-fsanitize=kernel-address")  # It calls the runtime before each access of a CUDA function.
    is_cacheable = not cache.includes_outside_files(source, flags)
    key = cache.digest(_toolchain_digest(), cache.without_quotations(source), options) if is_cacheable else None
    try:
        return cache.fetch_or_build(key, lambda: _build(source, *options, library=runtime_image()))["library"]
    except subprocess.CalledProcessError as error:
        raise rejection("The host C++ compiler", error.stderr, origins) from None


class SimulatedModule:
    device_type = 1

    def __init__(self, image: bytes, plan: dict[str, Any], origins: Sequence[Location | None]) -> None:
        self.plan, self.origins = plan, origins
        self.runtime, self.library = _runtime(), _open(image)
        self.checks_races = os.environ.get("TILELANG_SIM_CHECK_RACES", "1") != "0"
        self.functions = [
            _Function(
                _address(self.library[f"tl_enter_{launch['name']}"]),
                (ctypes.c_uint32 * 3)(*launch["cluster"]),
                launch["entry_registers"],
                self.checks_races,
                launch["cooperative"],
            )
            for launch in plan["launches"]
        ]

    def entry_points(self) -> list[int]:
        names = "tl_sim_launch", "tl_sim_encode_tensor_map", "tl_sim_encode_im2col_map"
        return [_address(getattr(self.runtime, name)) for name in names]

    def current_device(self) -> int:
        return 0

    @untraced
    def load(self, index: int) -> tuple[Any, int, list[int], list[int]]:
        return (
            torch.device("cpu"),
            0,
            [ctypes.addressof(function) for function in self.functions],
            [RESIDENT_BLOCKS] * len(self.functions),
        )

    @untraced
    def start_call(self, allocated: Sequence[torch.Tensor]) -> None:
        self.runtime.tl_sim_start_call()
        for storage in (tensor.untyped_storage() for tensor in allocated if self.checks_races):
            self.runtime.tl_sim_allocated(ctypes.c_void_p(storage.data_ptr()), ctypes.c_int64(storage.nbytes()))

    def fail(self, code: int) -> None:
        def user_line(match: re.Match[str]) -> str:
            line = int(match[1])
            location = self.origins[line - 1] if 0 < line <= len(self.origins) else None
            return f" at line {line} of the generated source" if location is None else f" at\n{location}"

        raise SimulationError(re.sub(r" @(\d+)@", user_line, self.runtime.tl_sim_report().decode(errors="replace")))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
