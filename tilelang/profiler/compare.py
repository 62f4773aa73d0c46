"""Comparing what a kernel gave with what a reference gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilelang.profiler.inputs import copy_inputs
from tilelang.runtime.signature import Signature


@dataclass(frozen=True)
class Tolerance:
    atol: float = 1e-2
    rtol: float = 1e-2
    max_mismatched_ratio: float = 0.01


def as_list(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


def written_inputs(signature: Signature, inputs: Sequence[Any]) -> list[torch.Tensor]:
    return [value for param, value in zip(signature.inputs, inputs, strict=True) if param.is_written]


def with_poisoned_outputs(signature: Signature, inputs: Sequence[Any], device: Any) -> tuple[list[Any], list[Any]]:
    """An argument for every parameter, and the outputs among them.

    These are all ones in binary, or what an earlier computation left in that memory could pass for a result.
    """
    slots = signature.slots_for(inputs)
    outputs = [param.empty(slots, device) for param in signature.outputs]
    for output in outputs:
        output.untyped_storage().fill_(255)
    given = dict(zip([*signature.inputs, *signature.outputs], [*inputs, *outputs], strict=True))
    return [given[param] for param in signature.params], outputs


def expected_results(reference: Callable[..., Any], signature: Signature, inputs: Sequence[Any]) -> list[Any]:
    """What the reference returns. If that is nothing, its copies of the arguments that the kernel writes."""
    copies = copy_inputs(inputs)
    return as_list(reference(*copies)) or written_inputs(signature, copies)


def mismatch(actual: Sequence[torch.Tensor], expected: Sequence[Any], tolerance: Tolerance) -> str | None:
    """How the results differ, if they do. An expected None matches anything."""
    if len(actual) != len(expected):
        return f"The kernel gives {len(actual)} results, but the reference {len(expected)}"
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if theirs is None:
            continue
        if ours.shape != theirs.shape:
            return f"Result {number} has shape {tuple(ours.shape)}, but the reference's has {tuple(theirs.shape)}"
        ours, theirs = _comparable(ours, theirs.to(ours.device))
        is_wrong = ~torch.isclose(ours, theirs, tolerance.rtol, tolerance.atol, equal_nan=True)
        count = int(is_wrong.sum())
        if count > tolerance.max_mismatched_ratio * ours.numel():
            first = tuple(int(i) for i in torch.unravel_index(is_wrong.flatten().byte().argmax(), ours.shape or (1,)))
            first = first[: ours.ndim]
            return (
                f"Result {number} differs in {count} of {ours.numel()} elements. "
                f"At {first} it is {ours[first].item():.6g}, not {theirs[first].item():.6g}"
            )
    return None


def _comparable(*tensors: torch.Tensor) -> list[torch.Tensor]:
    tensors = tuple(item.view(torch.uint8) if item.dtype == torch.float4_e2m1fn_x2 else item for item in tensors)
    fit_float32 = all(item.element_size() <= 2 or item.dtype == torch.float32 for item in tensors)
    return [item.detach().to(torch.float32 if fit_float32 else torch.float64) for item in tensors]
