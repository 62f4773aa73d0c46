"""The target that "auto" stands for."""

from __future__ import annotations

from typing import Any

from tilelang.jit.targets import resolve_target


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    """The target's name, or with `return_object` the TVM target of the GPU that is used or simulated."""
    resolved = resolve_target(target)
    if not return_object:
        return resolved.kind
    from tilelang import tvm

    return tvm.target.Target({"kind": "cuda", "arch": resolved.arch.name})
