"""Compile CUDA source to a cubin with NVRTC. This needs neither a GPU nor a CUDA toolkit."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilelang.errors import CompileError, Location, ToolchainError
from tilelang.runtime.paths import NATIVE_SOURCES


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    log: str
    """What the compiler said, with ptxas's report of registers and spills."""


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:
        raise ToolchainError(
            f"NVRTC could not be loaded. Install a CUDA build of torch, or `pip install nvidia-cuda-nvrtc`. ({error})"
        ) from error
    return nvrtc


def usable_flags(compile_flags: Sequence[str]) -> list[str]:
    """The nvcc flags that mean something to NVRTC. The rest, such as -O3, are its defaults or concern the host."""
    words = [word for flag in compile_flags for word in flag.split()]
    return [
        word
        for word in words
        if re.match(r"-[DUI].|--?(use_fast_math|ftz|fmad|prec-div|prec-sqrt|lineinfo|generate-line-info)", word)
    ]


def compile_source(source: str, arch: str, flags: Sequence[str], origins: Sequence[Location | None] = ()) -> Binary:
    nvrtc = _nvrtc()
    includes = [f"-I{NATIVE_SOURCES / folder}" for folder in ("cuda", "include")]
    options = [
        f"--gpu-architecture={arch}",
        "-std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        "-w",
        *includes,
        *flags,
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(kind: str) -> bytes:
        data = bytes(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return data

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if int(status):
            raise rejection("NVRTC", log, origins)
        return Binary(fetch("CUBIN"), fetch("PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def rejection(compiler: str, log: str, origins: Sequence[Location | None]) -> CompileError:
    """The error for source that a C++ compiler refused, at the user's line if the log names one."""
    lines = (int(line) for line in re.findall(r"kernel\.c\w+[(:](\d+)", log))
    location = next((origins[line - 1] for line in lines if line <= len(origins) and origins[line - 1]), None)
    hint = "Check any CUDA text that the program brings. If it has none, this is a bug in tilelang."
    return CompileError(f"{compiler} rejected the generated source:\n{log[:4000]}", location, hint)
