"""Writing an exported kernel."""

from __future__ import annotations

import ast
import copy
import dataclasses
import json
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import tilelang
from tilelang import cache
from tilelang.cuda.arch import arch_named
from tilelang.cuda.backend import Lowered
from tilelang.errors import ResourceError, UnsupportedError
from tilelang.ir import nodes as ir
from tilelang.jit import export
from tilelang.jit.builds import LINE_INFO_FLAGS
from tilelang.jit.prototypes import with_read_only_loans
from tilelang.runtime import archive
from tilelang.runtime.gpu import is_portable
from tilelang.transform.context import Variant

if TYPE_CHECKING:
    from tilelang.jit.kernel import JITKernel

_PORTABLE = "compute_80"
_LEFT_OUT = "an assertion whose text was not exported"


def pack(kernel: JITKernel, portable: bool, with_python: bool) -> bytes:
    targets = [kernel.target]
    if portable and not is_portable(kernel.target.arch.name):
        targets.append(dataclasses.replace(kernel.target, arch=arch_named(_PORTABLE)))
    flags = [flag for flag in kernel.flags if with_python or flag not in LINE_INFO_FLAGS]
    entries: list[dict[str, Any]] = []
    parts: dict[str, bytes] = {}
    for target in targets:
        lower = partial(target.lower_through_cache, kernel.prim_func, kernel.pass_configs, flags)
        for variant, lowered in _builds(kernel.prim_func, lower).items():
            if not with_python and isinstance(lowered, Lowered):
                lowered = _without_python(lowered)
            parts[export.image_name(len(entries), target.arch.name)] = target.binary(lowered, flags).image
            parts[f"{len(entries)}.cu"] = lowered.kernel_source.encode()
            plan = with_read_only_loans(lowered.plan, lowered.kernel_source, flags)
            entries.append({"arch": target.arch.name, "unaligned": sorted(variant.unaligned), "plan": plan})
    manifest = {
        "producer": f"tilelang {tilelang.__version__}",
        "out_idx": kernel.out_idx,
        "flags": [flag for flag in flags if with_python or not flag.startswith(("-I", "-DTL_INCLUDE_"))],
        "headers": cache.native_digest("cuda", "include"),
        "variants": entries,
    }
    return archive.pack({"manifest.json": json.dumps(manifest).encode(), **parts}, export.VERSION)


def _builds(func: ir.PrimFunc, lower: Callable[[Variant], Any]) -> dict[Variant, Any]:
    """From the one that assumes most to the one that assumes least."""
    tensors = frozenset(position for position, param in enumerate(func.params) if ir.is_buffer(param))
    usual = {Variant(): lower(Variant())}
    try:
        return usual | {variant: lower(variant) for variant in (Variant(overlapping=True), Variant(tensors, True))}
    except (ResourceError, UnsupportedError):
        # Only a call with overlapping tensors would meet that refusal, and so it must not stop the export.
        return usual | {Variant(tensors): lower(Variant(tensors))}


def _without_python(lowered: Lowered) -> Lowered:
    def in_source(match: re.Match[str]) -> str:
        text = ast.literal_eval(f'b"{match[2]}"').decode(errors="replace")
        return f'{match[1]}"{_LEFT_OUT if _is_python(text) else _without_place(match[2])}"'

    lines = (line for line in lowered.kernel_source.split("\n") if not re.match(r" *// .+:\d+: ", line))
    source = re.sub(r'(\btl::check\(.*, )"((?:[^"\\]|\\.)*)"', in_source, "\n".join(lines))
    plan = copy.deepcopy(lowered.plan)
    for check in plan["checks"]:
        check["message"] = _LEFT_OUT if _is_python(check["message"]) else _without_place(check["message"])
    return dataclasses.replace(lowered, kernel_source=source, plan=plan, origins=())


def _without_place(message: str) -> str:
    """A check's message may hold " (file:line)", and the file's name may hold anything."""
    return re.sub(r" \(([/<].*?|[^(]*?):\d+\)", "", message)


def _is_python(message: str) -> bool:
    """An `assert` that has no message is given its own text."""
    try:
        ast.parse(_without_place(message), mode="eval")
    except (SyntaxError, ValueError):
        return False
    return True
