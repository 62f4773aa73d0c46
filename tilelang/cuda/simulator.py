"""Build generated CUDA source for the CPU simulator, and present it to the launcher as a module."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tilelang.cuda.nvrtc import rejection
from tilelang.errors import Location, SimulationError, ToolchainError
from tilelang.runtime.paths import NATIVE_SOURCES, cache_directory

RESIDENT_BLOCKS = 6
"""So few that small problems still make persistent blocks take several tiles."""
_SOURCES = NATIVE_SOURCES / "simulator"
_FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-w",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-ffp-contract=off",
    "-U_FORTIFY_SOURCE",
    f"-I{_SOURCES}",
    f"-I{NATIVE_SOURCES / 'include'}",
)


class _Function(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("cluster", ctypes.c_uint32 * 3),
        ("entry_registers", ctypes.c_int),
        ("checks_races", ctypes.c_int),
        ("is_cooperative", ctypes.c_int),
    )


def _build(source: str, output: Path, *options: str) -> str:
    """Compile a shared library, and return the compiler's complaint if it fails."""
    compiler = os.environ.get("CXX") or shutil.which("g++") or shutil.which("clang++")
    if compiler is None:
        raise ToolchainError("The simulator needs a C++17 compiler. Install g++, or set CXX.")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kernel.cpp").write_text(source, encoding="utf-8")
        done = subprocess.run(
            [compiler, *_FLAGS, "kernel.cpp", *options, "-o", str(output)],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
        )
    return done.stderr or "no message" if done.returncode else ""


@cache
def _runtime() -> tuple[ctypes.CDLL, Path]:
    """The runtime library, which is built once and kept in the cache."""
    files = sorted([*_SOURCES.rglob("*.h"), *_SOURCES.glob("*.cpp"), NATIVE_SOURCES / "include/tl/types.h"])
    digest = hashlib.sha256(
        b"".join(file.read_bytes() for file in files) + repr((platform.machine(), platform.libc_ver())).encode()
    )
    path = cache_directory().resolve() / f"simulator-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(dir=path.parent)
        except OSError:
            folder = tempfile.mkdtemp()
            path = Path(tempfile.mkdtemp()) / path.name
        complaint = _build(
            "".join(f'#include "{file.name}"\n' for file in files if file.suffix == ".cpp"),
            Path(folder) / path.name,
            "-O2",
            "-ftree-vectorize",
            "-fvect-cost-model=dynamic" if "clang" not in os.environ.get("CXX", "") else "-O2",
        )
        if complaint:
            raise ToolchainError(f"The simulator's runtime did not compile:\n{complaint[:4000]}")
        os.replace(Path(folder) / path.name, path)
        os.rmdir(folder)
    library = ctypes.CDLL(str(path))
    library.tl_sim_report.restype = ctypes.c_char_p
    return library, path


class SimulatedModule:
    device_type = 1

    def __init__(
        self, source: str, plan: dict[str, Any], origins: Sequence[Location | None], flags: Sequence[str] = ()
    ) -> None:
        self.plan, self.origins = plan, origins
        self.runtime, runtime_path = _runtime()
        names = dict.fromkeys(launch["name"] for launch in plan["launches"])
        entries = "".join(
            f'extern "C" void tl_enter_{name}(void** arguments) {{ tl::sim::invoke({name}, arguments); }}\n'
            for name in names
        )
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "kernel.so"
            # Kernels of different modules may have the same name, or that of a C function.
            complaint = _build(
                source + entries,
                path,
                "-O1",
                "-Wl,-Bsymbolic",
                str(runtime_path),
                *(flag for flag in flags if flag[:2] in ("-D", "-U", "-I")),
            )
            if complaint:
                raise rejection("The host C++ compiler", complaint, origins)
            self.library = ctypes.CDLL(str(path))
        checks_races = os.environ.get("TILELANG_SIM_CHECK_RACES", "1") != "0"
        self.functions = [
            _Function(
                _address(self.library[f"tl_enter_{launch['name']}"]),
                (ctypes.c_uint32 * 3)(*launch["cluster"]),
                launch["entry_registers"],
                checks_races,
                launch["cooperative"],
            )
            for launch in plan["launches"]
        ]

    def entry_points(self) -> list[int]:
        return [_address(self.runtime.tl_sim_launch), _address(self.runtime.tl_sim_encode_tensor_map), 0, 0]

    def current_device(self) -> int:
        return 0

    def load(self, index: int) -> tuple[Any, int, list[int], list[int]]:
        return (
            torch.device("cpu"),
            0,
            [ctypes.addressof(function) for function in self.functions],
            [RESIDENT_BLOCKS] * len(self.functions),
        )

    def fail(self, code: int) -> None:
        def user_line(match: re.Match[str]) -> str:
            line = int(match[1])
            location = self.origins[line - 1] if 0 < line <= len(self.origins) else None
            return f" at line {line} of the generated source" if location is None else f" at\n{location}"

        raise SimulationError(re.sub(r" @(\d+)@", user_line, self.runtime.tl_sim_report().decode(errors="replace")))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
