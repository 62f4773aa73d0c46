"""Kernels as `torch.library` operators, which `torch.compile` and autograd can see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilelang.errors import UnsupportedError
from tilelang.runtime.signature import KernelParam, Signature


def register_op(
    name: str,
    kernel: Callable[..., Any],
    signature: Signature,
    device: str,
    backward: Callable[..., Any] | None,
    setup_context: Callable[..., Any] | None,
) -> Any:
    if name.count("::") != 1:
        raise ValueError(f'An operator needs a name like "my_project::my_kernel", not {name!r}')
    inputs, outputs = signature.inputs, signature.outputs
    mutated = [param.name for param in inputs if param.is_written]
    if backward is not None and mutated:
        raise UnsupportedError(
            f"`{name}` writes to its argument `{mutated[0]}`, and autograd takes only operators that do not",
            hint="Make it an output, with out_idx or T.empty.",
        )
    # Autograd hands out gradients with any strides, and a copy does no harm to a tensor that is only read.
    may_copy = [not (param.is_scalar() or param.is_written or param.entry["strides"]) for param in inputs]

    def run(*args: Any) -> Any:
        result = kernel(
            *[a.contiguous() if copy and a is not None else a for a, copy in zip(args, may_copy, strict=True)]
        )
        return tuple(result) if len(outputs) > 1 else result

    def infer_shapes(*args: Any) -> Any:
        slots = signature.slots_for(args)
        place = next((arg.device for arg in args if isinstance(arg, torch.Tensor)), device)
        results = tuple(param.empty(slots, place) for param in outputs)
        return results[0] if len(results) == 1 else results or None

    arguments = ", ".join(f"{_schema_type(param, place)} {param.name}" for place, param in enumerate(inputs))
    results = "Tensor" if len(outputs) == 1 else f"({', '.join(['Tensor'] * len(outputs))})"
    op = torch.library.custom_op(name, run, mutates_args=mutated, schema=f"({arguments}) -> {results}")
    op.register_fake(infer_shapes)
    if backward is not None:
        op.register_autograd(backward, setup_context=setup_context)
    return op


def _schema_type(param: KernelParam, place: int) -> str:
    if param.entry["kind"] == "pointer":
        raise UnsupportedError(
            f"`{param.name}` is a pointer, so torch cannot be told what the kernel does through it",
            hint="Make it a T.Tensor or a T.StridedTensor.",
        )
    if param.is_scalar():
        dtype = param.torch_dtype()
        return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "SymInt"
    return f"Tensor(a{place}!)" if param.is_written else "Tensor" if param.entry["is_used"] else "Tensor?"
