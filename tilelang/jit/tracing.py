"""Calls under `torch.compile`. Importing this imports Dynamo, so only a traced call does.

Dynamo puts the functions marked `allow_in_graph` into its graph unread. Later stages run them on fake tensors, and
so see only the operator that they call. Their arguments must be plain, so kernels and functions go by a label.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake

from tilelang.jit import callable, routed, torch_op
from tilelang.jit.graph_caches import keep_graph_off_disk
from tilelang.jit.traced_values import SYMBOLS, fixed, mapped, packed, pending_changes, require_unchanged, unpacked
from tilelang.runtime._launcher import Route
from tilelang.runtime.untraced import untraced

_UNKNOWN_SIZE = 2


def call_function(label: str, is_eager: bool, state: str, args: Any, kwargs: Any) -> Any:
    """Dynamo guards on `state`, as it goes into the graph."""
    if not torch.compiler.is_dynamo_compiling():
        keep_graph_off_disk()
    if is_eager:
        return _call_eager(label, state, pending_changes(), packed(args), packed(kwargs))
    return DeferredKernel(label, state, pending_changes(), packed(args), packed(kwargs))


@dataclasses.dataclass(eq=False)
class DeferredKernel:
    """What a lazy function gives in traced code, where its arguments may be symbols. It acts as the kernel."""

    label: str
    state: str
    changes: str
    args: Any
    kwargs: Any

    def __call__(self, *values: Any) -> Any:
        return _call_lazy(self.label, self.state, self.changes, self.args, self.kwargs, values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("label", "state", "changes", "args", "kwargs"):
            raise AttributeError(name)
        return getattr(routed.functions[self.label](*unpacked(self.args), **unpacked(self.kwargs)), name)


def call_kernel(identity: str, args: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        keep_graph_off_disk()
    return _call_kernel(identity, args)


@torch.compiler.allow_in_graph
def _call_kernel(identity: str, args: Any) -> Any:
    return _run(callable.kernel_with(identity), args)


@torch.compiler.allow_in_graph
def _call_lazy(label: str, state: str, changes: str, args: Any, kwargs: Any, values: Any) -> Any:
    function, (args, kwargs) = routed.functions[label], fixed(unpacked((args, kwargs)))
    is_traced = _has_symbols(values) or torch.compiler.is_compiling()
    kernel = (
        _traced_route(function, changes, args, kwargs).kernel
        if is_traced
        else function._calls.call(args, kwargs, function)
    )
    return _run(kernel, values)


@torch.compiler.allow_in_graph
def _call_eager(label: str, state: str, changes: str, args: Any, kwargs: Any) -> Any:
    function, args, kwargs = routed.functions[label], unpacked(args), unpacked(kwargs)
    if not _has_symbols((args, kwargs)) and not torch.compiler.is_compiling():
        return function._calls.call(args, kwargs, function)
    examples = _examples((args, kwargs))
    route = _traced_route(function, changes, *examples)
    given = dict(zip(function.parameter_names, args, strict=False)) | kwargs
    for name, *place in untraced(lambda: list(function.build_time_parts(*examples)))():
        value = given.get(name)
        if isinstance(value, torch.Tensor):
            sizes = (value.shape, value.stride())
            value = sizes[place[0]][place[1]] if place else sizes
        fixed(value)
    values = (*args, *kwargs.values(), *route.defaults)
    return _run(route.kernel, [values[place] for place in route.places or ()])


def _traced_route(function: routed.RoutedFunction, changes: str, args: Any, kwargs: Any) -> Route:
    route = function.route(args, kwargs)
    require_unchanged(route.guards, changes)
    if route.guards is not None and route.guards not in function.traced:
        function.traced.append(route.guards)
    return route


def _run(kernel: Any, args: Any) -> Any:
    return torch_op.call_as_operator(kernel, args) if _has_symbols(args) else kernel._launcher.call(tuple(args))


def _has_symbols(value: Any) -> bool:
    found: list[bool] = []
    mapped(lambda item: found.append(isinstance(item, SYMBOLS) or is_fake(item)), value)
    return any(found)


def _examples(value: Any) -> Any:
    """With each symbol replaced by a value that it may have, which does not narrow the graph."""

    @untraced
    def tensor(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with FakeTensorMode():
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def example(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return tensor(_examples(item.shape), _examples(item.stride()), item.dtype, item.device)
        if isinstance(item, SYMBOLS):
            return _UNKNOWN_SIZE if item.node.hint is None else item.node.hint
        return item

    return mapped(example, value)
