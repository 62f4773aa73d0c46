"""What `target=` means, and the one interface through which `jit` reaches a back end."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from tilelang.config import Config, PassConfigKey, parse_config
from tilelang.cuda.arch import HOPPER, Arch
from tilelang.errors import TuningError, UnsupportedError
from tilelang.transform.context import Variant

if TYPE_CHECKING:
    from tilelang.cuda.codegen.nvrtc import Binary
    from tilelang.ir.nodes import PrimFunc
    from tilelang.jit.program import Program
    from tilelang.transform.pass_manager import Observer

# Each back end is imported when it is first named.
_BACK_ENDS = {
    "cuda": ("tilelang.jit.cuda_targets", "GpuTarget"),
    **dict.fromkeys(("sim", "cpu", "c", "llvm"), ("tilelang.jit.cuda_targets", "SimulatorTarget")),
    "pto": ("tilelang.jit.pto_target", "PtoTarget"),
}


@dataclass(frozen=True)
class Target:
    """A back end gives `lower` and `compile`. The rest is optional, and refuses or does nothing by default."""

    kind: ClassVar[str]
    source_file: ClassVar[str]
    """What `dump` calls the generated source."""
    has_cache: ClassVar[bool] = False
    """Whether its builds are kept on disk."""
    arch: Arch = HOPPER

    def __str__(self) -> str:
        return self.kind

    @classmethod
    def named(cls, arch: str | None, device: torch.device | None) -> Target:
        """The target for this architecture, or if none was asked for, for tensors on `device`."""
        return cls()

    def lower(
        self,
        func: PrimFunc,
        config: Config,
        flags: Sequence[str],
        variant: Variant = Variant(),
        observer: Observer | None = None,
    ) -> Any:
        """Run the passes. The result has the generated `kernel_source`."""
        raise NotImplementedError

    def lower_through_cache(
        self, func: PrimFunc, config: Config, flags: Sequence[str], variant: Variant = Variant()
    ) -> Any:
        return self.lower(func, config, flags, variant)

    def compile(self, lowered: Any, flags: Sequence[str]) -> tuple[Program, Binary | None]:
        """What the launcher needs, and all that the GPU's compiler gave if it ran."""
        raise NotImplementedError

    def settings(self, func: PrimFunc) -> dict[PassConfigKey, Callable[[], bool]]:
        """The switches that torch's own settings turn on for this program, each with the question to ask."""
        return {}

    def config_for(self, func: PrimFunc, pass_configs: Mapping[Any, Any] | None) -> Config:
        """The kernel's own keys, over the process's defaults, over torch's settings."""
        return {key: True for key, is_on in self.settings(func).items() if is_on()} | parse_config(pass_configs)

    def for_gpu(self, index: int) -> Target:
        """The target for tensors on that GPU."""
        return self

    def binary(self, lowered: Any, flags: Sequence[str]) -> Binary:
        raise self.lacks("machine code for a GPU")

    def explain(self, lowered: Any, get_binary: Callable[[], Binary]) -> str:
        raise self.lacks("a record of its decisions")

    def prepare_compiler(self) -> None:
        """Do once what each forked process would otherwise do."""

    def trial_device(self, inputs: Sequence[Any]) -> torch.device:
        """Where the autotuner runs candidates."""
        raise TuningError(f'Tuning runs each candidate, and "{self}" cannot run here. Pass a configuration.')

    def lacks(self, what: str) -> UnsupportedError:
        return UnsupportedError(f'The target "{self}" does not give {what}', hint='"cuda" and "sim" do.')


def resolve_target(target: Any, device: torch.device | None = None) -> Target:
    """From "auto", "cuda", "sim", "pto", "cuda -arch=sm_80", {"kind": ..., "arch": ...} or a TVM target.

    `device` is that of the tensors, if they are known.
    """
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
    if name not in _BACK_ENDS:
        hint = 'Use "auto", "cuda", "sim" or "pto". An architecture is named as in "cuda -arch=sm_80".'
        raise UnsupportedError(f"The target {name!r} is not supported", hint=hint)
    module, class_name = _BACK_ENDS[name]
    back_end: type[Target] = getattr(importlib.import_module(module), class_name)
    return back_end.named(None if arch is None else str(arch), device)


@cache
def _announce_simulator() -> None:
    print("tilelang: no GPU found, so kernels run on the CPU simulator.", file=sys.stderr)
