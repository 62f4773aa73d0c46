"""Kernels as `torch.library` operators, which `torch.compile` and autograd can see."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from tilelang.errors import ArgumentError, UnsupportedError
from tilelang.jit.graph_caches import key_graphs_by_kernel
from tilelang.runtime.autograd import forbid_gradient
from tilelang.runtime.signature import KernelParam
from tilelang.runtime.untraced import is_traced, untraced

if TYPE_CHECKING:
    from tilelang.jit.callable import CallableKernel

_named: dict[str, tuple[str, Any]] = {}
"""For each name, the identity of its kernel and its operator."""


def register_op(
    name: str, kernel: CallableKernel, backward: Callable[..., Any] | None, setup_context: Callable[..., Any] | None
) -> Any:
    if name.count("::") != 1:
        raise ValueError(f'An operator needs a name like "my_project::my_kernel", not {name!r}')
    inputs = kernel.signature.inputs
    mutated = [param.name for param in inputs if param.is_written]
    if backward is not None and mutated:
        raise UnsupportedError(
            f"`{name}` writes to its argument `{mutated[0]}`, and autograd takes only operators that do not",
            hint="Make it an output, with out_idx or T.empty.",
        )
    if name not in _named:
        names = [param.name for param in inputs]
        make = _mutating_operator if mutated else _operator
        _named[name] = kernel.identity, make(name, kernel, names, partial(key_graphs_by_kernel, name, kernel.identity))
    identity, op = _named[name]
    if identity != kernel.identity:
        raise ValueError(f"`{name}` is already the operator of another kernel. Give each its own name.")
    if backward is not None:
        op.register_autograd(backward, setup_context=setup_context)
    return op


def call_as_operator(kernel: CallableKernel, args: Sequence[Any]) -> Any:
    """What a plain call does, in a form that tracing sees. The operator's name follows from the kernel's code."""
    inputs, name = kernel.signature.inputs, kernel.signature.name
    kernel.signature.slots_for(args)
    for param, value in zip(inputs, args, strict=True):
        if param.entry["kind"] == "pointer" and not isinstance(value, torch.Tensor | None):
            raise ArgumentError(
                f"`{param.name}` must be a tensor or None under torch.compile, which knows no addresses"
            )
    changed = [value for param, value in zip(inputs, args, strict=True) if param.is_changed and value is not None]
    sources = [value for param, value in zip(inputs, args, strict=True) if param.entry.get("is_used", True)]
    with torch.no_grad():
        result = _unnamed_operator(kernel)(*args)
    outputs = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    forbid_gradient(name, sources, changed, outputs)
    return outputs if len(outputs) > 1 else result


@untraced
def _unnamed_operator(kernel: CallableKernel) -> Any:
    name = f"tilelang::{re.sub(r'[^A-Za-z0-9]', '_', 'k_' + kernel.signature.name)}_{kernel.identity[:16]}"
    if name not in _named:
        names = [f"argument_{place}" for place in range(len(kernel.signature.inputs))]
        _named[name] = kernel.identity, _operator(name, kernel, names)
    return _named[name][1]


def _operator(
    name: str, kernel: CallableKernel, names: Sequence[str], on_trace: Callable[[], None] = lambda: None
) -> Any:
    signature = kernel.signature
    inputs, outputs = signature.inputs, signature.outputs
    # Autograd hands out gradients with any strides, and a copy does no harm to a tensor that is only read.
    may_copy = [not (param.is_scalar() or param.is_written or param.entry["strides"]) for param in inputs]

    def run(*args: Any) -> Any:
        given = [a.contiguous() if copy and a is not None else a for a, copy in zip(args, may_copy, strict=True)]
        with torch.no_grad():
            result = kernel._launcher.call(tuple(given))
        return tuple(result) if len(outputs) > 1 else result

    def infer_shapes(*args: Any) -> Any:
        on_trace()
        slots = signature.slots_for(args)
        place = next((arg.device for arg in args if isinstance(arg, torch.Tensor)), kernel.program.device)
        results = tuple(param.empty(slots, place) for param in outputs)
        return results[0] if len(results) == 1 else results or None

    mutated = [written for written, param in zip(names, inputs, strict=True) if param.is_written]
    op = torch.library.custom_op(name, run, mutates_args=mutated, schema=_schema(kernel, names))
    op.register_fake(infer_shapes)
    return op


def _mutating_operator(name: str, kernel: CallableKernel, names: Sequence[str], on_trace: Callable[[], None]) -> Any:
    """Autograd ignores what a custom operator does to its arguments. It sees through one that is composed of others."""

    def run(*args: Any) -> Any:
        if is_traced():
            on_trace()
        result = call_as_operator(kernel, args)
        return tuple(result) if isinstance(result, list) else result

    torch.library.define(name, _schema(kernel, names), tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(name, "CompositeImplicitAutograd", run)
    namespace, short_name = name.split("::")
    return getattr(getattr(torch.ops, namespace), short_name).default


def _schema(kernel: CallableKernel, names: Sequence[str]) -> str:
    inputs, count = kernel.signature.inputs, len(kernel.signature.outputs)
    arguments = ", ".join(f"{_schema_type(param, place)} {names[place]}" for place, param in enumerate(inputs))
    return f"({arguments}) -> " + ("Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})")


def _schema_type(param: KernelParam, place: int) -> str:
    if param.entry["kind"] == "scalar":
        dtype = param.torch_dtype()
        return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "SymInt"
    return (f"Tensor(a{place}!)" if param.is_written else "Tensor") + ("" if param.entry.get("is_used") else "?")
