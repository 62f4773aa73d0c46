"""The two steps of a CUDA build, each through the disk cache: the passes, then the C++ compiler."""

from __future__ import annotations

import importlib.metadata
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilelang import cache
from tilelang.config import Config
from tilelang.cuda import backend
from tilelang.cuda.arch import Arch
from tilelang.cuda.codegen import nvrtc
from tilelang.errors import Location, recorded_warnings, warn
from tilelang.ir import nodes as ir
from tilelang.ir.collector import without_cycle_collection
from tilelang.jit.fingerprint import fingerprint
from tilelang.runtime.paths import PACKAGE
from tilelang.transform.context import Variant

# Taken at import, so that it describes the code that runs even if the files are edited meanwhile.
_COMPILER = cache.digest_of_files(PACKAGE, PACKAGE.rglob("*.py")), importlib.metadata.version("apache-tvm")
_NVRTC_DRIVER = cache.digest_of_files(PACKAGE, [Path(nvrtc.__file__)])
LINE_INFO_FLAGS = ("-lineinfo", "--lineinfo", "-generate-line-info", "--generate-line-info")


@without_cycle_collection()
def lower(func: ir.PrimFunc, arch: Arch, config: Config, variant: Variant) -> backend.Lowered:
    identity = fingerprint(func)
    if identity is None or not cache.is_cache_enabled():
        return backend.lower(func, arch, config, variant)
    switches = sorted((key.value, value) for key, value in config.items())
    key = cache.digest(_COMPILER, identity, arch, switches, sorted(variant.unaligned), variant.overlapping)
    if parts := cache.fetch(key):
        entry = json.loads(parts["lowered.json"], object_hook=_location_or_dict)
        for location, message in entry["warnings"]:
            warn(message, location)
        return backend.Lowered(
            entry["source"],
            entry["plan"],
            tuple(entry["origins"]),
            tuple(map(tuple, entry["decisions"])),
            lambda: backend.lower(func, arch, config, variant).device_func,
        )
    with recorded_warnings() as warnings:
        lowered = backend.lower(func, arch, config, variant)
    entry = {
        "source": lowered.kernel_source,
        "plan": lowered.plan,
        "origins": lowered.origins,
        "decisions": lowered.decisions,
        "warnings": warnings,
    }
    cache.store(key, {"lowered.json": json.dumps(entry, default=vars).encode()})
    return lowered


def _location_or_dict(fields: dict[str, Any]) -> Any:
    return Location(**fields) if fields.keys() == {"file", "line"} else fields


def compile_for_gpu(lowered: backend.Lowered, arch: Arch, flags: Sequence[str]) -> nvrtc.Binary:
    source = lowered.kernel_source
    key = cache.digest(
        cache.without_quotations(source),
        arch.name,
        list(flags),
        _NVRTC_DRIVER,
        cache.native_digest("cuda", "include"),
        nvrtc.version(),
    )
    has_line_info = any(flag in LINE_INFO_FLAGS for flag in flags)
    if has_line_info:
        key = cache.digest(key, lowered.origins)

    def build() -> dict[str, bytes]:
        text = _with_line_directives(source, lowered.origins) if has_line_info else source
        binary = nvrtc.compile_source(text, arch.name, flags, lowered.origins)
        return {"cubin": binary.cubin, "ptx": binary.ptx.encode(), "log": binary.log.encode()}

    parts = cache.fetch_or_build(None if cache.includes_outside_files(source, flags) else key, build)
    return nvrtc.Binary(parts["cubin"], parts["ptx"].decode(), parts["log"].decode())


def _with_line_directives(source: str, origins: Sequence[Location | None]) -> str:
    """The source, telling the compiler which Python line each of its lines came from."""
    lines, previous = [], None
    for number, (text, origin) in enumerate(zip(source.split("\n"), origins, strict=False), 1):
        if origin is not None:
            lines.append(f"#line {origin.line} {json.dumps(origin.file, ensure_ascii=False)}")
        elif previous is not None:
            lines.append(f'#line {number} "kernel.cu"')
        lines.append(text)
        previous = origin
    return "\n".join(lines) + "\n"
