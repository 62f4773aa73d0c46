"""Compile CUDA source to a cubin with NVRTC. This needs neither a GPU nor a CUDA toolkit."""

from __future__ import annotations

import ctypes
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tilelang.errors import CompileError, Location, ToolchainError
from tilelang.runtime.paths import NATIVE_SOURCES

_MAX_INCLUDES = 8
_FOREIGN = re.compile(r"#\s*include\s*(?!<tl/tilelang\.h>)\S|\bcuda[A-Z]")
"""Another header, or a name of CUDA's runtime: the printer writes neither by itself."""
_OPTIONAL = {
    "ATOMICS": ("atomic_", "add_vector", "nibble"),
    "MMA": ("::mma", "split_floats"),
    "RARE_MATH": ("ieee_", "extremeness", "plain_quotient", "cast_toward", "philox", "floor_mod_narrow"),
    "SMALL_TYPES": ("float4_", "e8m0", "signed4", "nibble"),
}
"""Parts of the headers that take NVRTC time to read, and what a source that needs them holds."""
# nvcc's flags whose value follows a space or "=", and what comes before that value here.
_WITH_VALUE = {
    **dict.fromkeys(("-include", "--pre-include"), ""),
    **dict.fromkeys(("-D", "--define-macro"), "-D"),
    **dict.fromkeys(("-U", "--undefine-macro"), "-U"),
    **dict.fromkeys(("-I", "--include-path", "-isystem", "--system-include"), "-I"),
    **dict.fromkeys(("-Xptxas", "--ptxas-options"), "--ptxas-options="),
    **{dashes + name: f"--{name}=" for name in ("ftz", "fmad", "prec-div", "prec-sqrt") for dashes in ("-", "--")},
}


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    log: str
    """What the compiler said, with ptxas's report of registers and spills."""

    @property
    def image(self) -> bytes:
        """What the driver loads. A `compute_` architecture has no cubin, and the driver compiles its PTX."""
        return self.cubin or self.ptx.encode() + b"\0"


def _wheel_folders() -> list[Path]:
    """Where NVIDIA's wheels put their `lib` and `include`, for any version of CUDA."""
    patterns = ("cu[0-9][0-9]", "cuda_nvrtc", "cuda_runtime")
    return [folder for root in sys.path for pattern in patterns for folder in Path(root, "nvidia").glob(pattern)]


@cache
def _nvrtc() -> Any:
    """The driver suits torch's major version of CUDA. cuda-bindings takes a loaded NVRTC, or else the newest."""
    major = str(torch.version.cuda).partition(".")[0]
    libraries = (folder / "lib" / f"libnvrtc.so.{major}" for folder in _wheel_folders())
    try:
        from cuda.bindings import nvrtc

        if library := next(filter(Path.exists, libraries), None):
            ctypes.CDLL(str(library))
        nvrtc.nvrtcVersion()
    except Exception as error:
        raise ToolchainError(
            f"NVRTC could not be loaded. Install a CUDA build of torch, or `pip install nvidia-cuda-nvrtc`. ({error})"
        ) from error
    return nvrtc


def version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def usable_flags(compile_flags: Sequence[str]) -> list[str]:
    """The nvcc flags that mean something to NVRTC. The rest, such as -O3, are its defaults or concern the host."""
    words = iter([word for flag in compile_flags for word in ([flag] if os.path.exists(flag) else shlex.split(flag))])
    flags: list[str] = []
    headers: list[str] = []
    for word in words:
        name, equals, value = word.partition("=")
        if name in _WITH_VALUE:
            value = value if equals else next(words, "")
            # nvcc takes a list of options for ptxas, and NVRTC one at a time.
            values = re.split(r"[,\s]+", value) if "ptxas" in name else [value]
            (flags if _WITH_VALUE[name] else headers).extend(_WITH_VALUE[name] + item for item in values)
        elif re.match(r"-[DUI].|--?(use_fast_math|lineinfo|generate-line-info)", word):
            flags.append(word)
    return flags + _inclusion_flags(headers)


def _inclusion_flags(headers: list[str]) -> list[str]:
    """Macros that make <tl/foreign.h> include these files, and their folders, which keep the build out of the cache."""
    if len(headers) > _MAX_INCLUDES:
        raise CompileError(f"At most {_MAX_INCLUDES} `-include` flags are supported", hint="Use T.import_source.")
    files = [Path(header).resolve() if os.path.isfile(header) else None for header in headers]
    flags = [
        f'-DTL_INCLUDE_{n}="{file or header}"' for n, (file, header) in enumerate(zip(files, headers, strict=True))
    ]
    return [*flags, *(f"-I{file.parent}" for file in files if file)]


@cache
def _toolkit_headers() -> list[Path]:
    """The folder with cuda_fp16.h and its like for NVRTC's major version, from NVIDIA's wheels or a toolkit."""
    toolkits = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    wanted = rb"#define CUDA_VERSION %d\d{3}\b" % version()[0]
    for folder in (root / "include" for root in (*_wheel_folders(), *toolkits, Path("/usr/local/cuda"))):
        if all((folder / name).exists() for name in ("cuda_fp16.h", "cuda.h")):
            if re.search(wanted, (folder / "cuda.h").read_bytes()):
                return [folder]
    return []


def _standard_headers() -> dict[str, str]:
    """NVRTC has none. These give foreign text what it commonly takes from them; the rest is built in."""
    integers = "#include <tl/types.h>\ntypedef unsigned long uintptr_t;\nnamespace std { using ::size_t, ::uintptr_t"
    integers += "".join(f", ::{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)) + "; }"
    maths = "#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fffffff)"
    limits = "#define FLT_MAX 3.402823466e+38f\n#define FLT_MIN 1.175494351e-38f\n#define FLT_EPSILON 1.192092896e-07f"
    texts = {"stdint": integers, "stddef": integers, "math": maths, "float": limits, "stdio": ""}
    texts["string"] = "namespace std { using ::memcpy, ::memset; }"
    return {name: f"#pragma once\n{text}\n" for stem, text in texts.items() for name in (f"{stem}.h", f"c{stem}")}


def compile_source(source: str, arch: str, flags: Sequence[str], origins: Sequence[Location | None] = ()) -> Binary:
    nvrtc = _nvrtc()
    includes = [f"-I{NATIVE_SOURCES / folder}" for folder in ("cuda", "include")]
    is_foreign = _FOREIGN.search(source) is not None
    includes += [f"-I{folder}" for folder in _toolkit_headers()] if is_foreign else []
    unused = (part for part, signs in _OPTIONAL.items() if not any(sign in source for sign in signs))
    options = [
        f"--gpu-architecture={arch}",
        "-std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        "-w",
        # Its own cache initialises the driver, which a forked process must not touch.
        *(["--no-cache"] if version() >= (12, 9) else []),
        # This leaves out its declarations of textures and of the runtime, which take time to read.
        *(["--minimal"] if version() >= (12, 9) and not is_foreign else []),
        *(f"-DTL_NO_{part}" for part in unused if not is_foreign),
        *includes,
        *flags,
    ]
    headers = {name.encode(): text.encode() for name, text in _standard_headers().items()}
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(headers), [*headers.values()], [*headers])

    def fetch(kind: str) -> bytes:
        data = bytes(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        if data:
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
    if re.search(r"cuda_\w+\.h", log.partition("\n")[0]) and compiler == "NVRTC":
        wheel = "nvidia-cuda-runtime" + ("-cu12" if version()[0] == 12 else f"=={version()[0]}.*")
        hint = f"CUDA's headers come with `pip install '{wheel}'`, or from a toolkit of that version in CUDA_HOME."
    elif compiler != "NVRTC" and re.search(r"\basm\b|Assembler|cuda_\w+\.h", log):
        hint = "Inline PTX and CUDA's headers need a GPU. Give the simulator plain C++ under `#ifdef TL_SIMULATOR`."
    return CompileError(f"{compiler} rejected the generated source:\n{log[:4000]}", location, hint)
