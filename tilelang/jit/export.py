"""Reading an exported kernel, which needs neither TVM nor NVRTC. docs/deployment.md gives the format."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tilelang import cache
from tilelang.cuda.codegen import simulator
from tilelang.errors import ArgumentError, FormatError, UnsupportedError
from tilelang.jit.callable import CallableKernel
from tilelang.jit.program import Program
from tilelang.runtime import archive
from tilelang.runtime._launcher import Launcher
from tilelang.runtime.gpu import is_portable, runs_on
from tilelang.runtime.untraced import untraced

VERSION = 3


@dataclass(frozen=True, eq=False)
class ExportedVariant:
    arch: str
    unaligned: frozenset[int]
    plan: dict[str, Any]
    source: str
    image: bytes


@dataclass(frozen=True, eq=False)
class Exported:
    name: str
    """Of its file."""
    producer: str
    out_idx: list[int]
    flags: list[str]
    headers: str
    variants: list[ExportedVariant] = field(repr=False)
    """For each architecture in turn, from the one that assumes most to the one that assumes least."""


def image_name(number: int, arch: str) -> str:
    return f"{number}.ptx" if is_portable(arch) else f"{number}.cubin"


def read(data: bytes, name: str) -> Exported:
    version, parts = archive.unpack(data, name, VERSION)
    if "manifest.json" not in parts:
        raise FormatError(f"{name} is not an exported kernel")
    manifest = json.loads(parts["manifest.json"])
    entries = [_from_version_1(entry, manifest) if version == 1 else entry for entry in manifest["variants"]]
    variants = [
        ExportedVariant(
            entry["arch"],
            frozenset(entry["unaligned"]),
            entry["plan"],
            parts[f"{number}.cu"].decode(),
            parts[image_name(number, entry["arch"])],
        )
        for number, entry in enumerate(entries)
    ]
    return Exported(name, manifest["producer"], manifest["out_idx"], manifest["flags"], manifest["headers"], variants)


def _from_version_1(entry: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    def wrapping(value: Any) -> Any:
        """All its arithmetic wrapped at 64 bits. Only a formula is a list that holds an operator."""
        if isinstance(value, list):
            return [f"{item}%" if item in ("+", "-", "*", "<<") else wrapping(item) for item in value]
        return {key: wrapping(item) for key, item in value.items()} if isinstance(value, dict) else value

    plan = wrapping(entry["plan"]) | {"apart": []}
    for parameter in plan["parameters"]:
        parameter["change"] = "store" if parameter.get("is_written") else None
        if parameter["kind"] == "pointer":
            parameter["is_written"] = True
    return entry | {"arch": manifest["arch"], "plan": plan}


class LoadedKernel(CallableKernel):
    """A kernel read from an exported file. Call it as you would the kernel that was exported."""

    def __init__(self, exported: Exported, target: str) -> None:
        if target == "sim" and exported.headers != cache.native_digest("cuda", "include"):
            raise UnsupportedError(
                f"{exported.name} was exported by another release ({exported.producer}), so it runs only on a GPU",
                hint="Export it again to run it on the simulator.",
            )
        self.arch: str = exported.variants[0].arch
        """The GPU architecture that it was compiled for."""
        self.out_idx = exported.out_idx
        self._exported, self._target = exported, target
        self._built: dict[ExportedVariant, tuple[Program, Launcher]] = {}
        self._for_devices: dict[int, Launcher] = {}
        program, launcher = self._build(exported.variants[0])
        if target == "cuda":
            launcher.for_device = self._launcher_for
        self._start(program, launcher)

    def __repr__(self) -> str:
        return f"<LoadedKernel {self.program.plan['name']} for {self._target} -arch={self.arch}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedKernel, (self._exported, self._target)

    @property
    def program(self) -> Program:
        return self._build(self._exported.variants[0])[0]

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The CUDA C++ that it was compiled from."""
        return self._exported.variants[0].source

    @untraced
    def _build(self, variant: ExportedVariant) -> tuple[Program, Launcher]:
        if variant not in self._built:
            image = variant.image
            if self._target == "sim":
                image = simulator.compile_source(variant.source, variant.plan, flags=self._exported.flags)
            program = Program(self._target, variant.arch, variant.plan, image)
            launcher = program.launcher(self.out_idx, lambda *needs: self._fitting(variant.arch, *needs)[1])
            self._built[variant] = program, launcher
        return self._built[variant]

    def _launcher_for(self, device: int) -> Launcher:
        """If nothing in the file suits the GPU, the usual one, whose load says so."""
        if device not in self._for_devices:
            variants, capability = self._exported.variants, torch.cuda.get_device_capability(device)
            suitable = (variant for variant in variants if runs_on(variant.arch, capability))
            self._for_devices[device] = self._build(next(suitable, variants[0]))[1]
        return self._for_devices[device]

    def _variant(self, unaligned: frozenset[int], overlapping: bool) -> tuple[Program, Launcher]:
        return self._fitting(self.arch, unaligned, overlapping)

    def _fitting(self, arch: str, unaligned: frozenset[int], overlapping: bool) -> tuple[Program, Launcher]:
        own = (variant for variant in self._exported.variants if variant.arch == arch)
        variants = [variant for variant in own if variant.plan["allows_overlap"] or not overlapping]
        if not variants:
            name = self.program.plan["name"]
            raise ArgumentError(f"`{name}` has no build for tensors that overlap. Pass a .clone() of its input.")
        fitting = (variant for variant in variants if unaligned <= variant.unaligned)
        return self._build(next(fitting, variants[-1]))


def load(path: str | os.PathLike[str], target: str = "cuda") -> LoadedKernel:
    """Read a file that `JITKernel.export` wrote. This imports neither TVM nor NVRTC.

    `target="sim"` runs the file's source on the simulator. The file holds machine code, so load only files you trust.
    """
    if target not in ("cuda", "sim"):
        raise UnsupportedError(f"An exported kernel cannot run on {target!r}", hint='Use "cuda" or "sim".')
    return LoadedKernel(read(Path(path).read_bytes(), str(path)), target)
