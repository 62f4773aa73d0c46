"""What `target=` means."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tilelang.cuda.arch import HOPPER, Arch, arch_named
from tilelang.errors import UnsupportedError
from tilelang.runtime.gpu import runs_on

_KINDS = {"cuda": "cuda", "sim": "sim", "cpu": "sim", "c": "sim", "llvm": "sim", "pto": "pto"}


@dataclass(frozen=True)
class Target:
    kind: str
    """"cuda", "sim" or "pto"."""
    arch: Arch = HOPPER

    def __str__(self) -> str:
        return self.kind if self.kind == "pto" else f"{self.kind} -arch={self.arch.name}"

    def fits(self, capability: tuple[int, int]) -> bool:
        return runs_on(self.arch.name, capability)


def resolve_target(target: Any) -> Target:
    """From "auto", "cuda", "sim", "pto", "cuda -arch=sm_80", {"kind": ..., "arch": ...} or a TVM target."""
    if isinstance(target, Target):
        return target
    if target is None or target == "auto":
        if not torch.cuda.is_available():
            _announce_simulator()
        target = "cuda" if torch.cuda.is_available() else "sim"
    if isinstance(target, str):
        name, *options = target.split() or [""]
        arch = next((option.partition("=")[2] for option in options if option.startswith("-arch=")), None)
    elif isinstance(target, Mapping):
        name, arch = target.get("kind", ""), target.get("arch")
    elif hasattr(target, "attrs"):
        name, arch = str(target.kind.name), target.attrs.get("arch")
    else:
        name, arch = target, None
    if name not in _KINDS:
        hint = 'Use "auto", "cuda", "sim" or "pto". An architecture is named as in "cuda -arch=sm_80".'
        raise UnsupportedError(f"The target {name!r} is not supported", hint=hint)
    if arch is None and name == "cuda" and torch.cuda.is_available():
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    return Target(_KINDS[name], HOPPER if arch is None or name == "pto" else arch_named(str(arch)))


@cache
def _announce_simulator() -> None:
    print("tilelang: no GPU found, so kernels run on the CPU simulator.", file=sys.stderr)
