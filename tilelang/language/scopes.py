"""TVM's attribute scopes and blocks, and the reduction over threads that one of them sets up."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilelang.errors import UnsupportedError
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.nodes import Stmt
from tilelang.language import threads, values
from tilelang.language.allocate import alloc_shared, alloc_var
from tilelang.language.annotations import checked
from tilelang.language.builder import current, refuse
from tilelang.language.kernel import get_thread_bindings, get_thread_extents
from tilelang.language.loop import serial
from tilelang.language.regions import as_region, store
from tilelang.language.scalars import Value


@dataclass(frozen=True, eq=False)
class comm_reducer:
    """A commutative operator of two values, and its identity."""

    combiner: Callable[[Any, Any], Any]
    identity: Sequence[Any]


@contextlib.contextmanager
def attr(node: Any, attr_key: str, value: Any) -> Iterator[None]:
    """An attribute scope. Most are hints, but "reduce_scope" names the operator of `T.tvm_thread_allreduce`, and
    "async_scope" makes each `T.vectorized` copy from global to shared memory a `T.ptx_cp_async`.
    """
    builder = current()
    if attr_key in ("thread_extent", "virtual_thread"):
        raise refuse(
            f"The attribute {attr_key!r} is not supported", "Use T.Kernel or T.thread_binding.", UnsupportedError
        )
    if attr_key == "pragma_import_c":
        builder.preludes.append(str(getattr(value, "value", value)))
    outer = builder.thread_reducers
    builder.thread_reducers = [*outer, node] if attr_key == "reduce_scope" else outer
    statements, first = builder.frames[-1].statements, len(builder.frames[-1].statements)
    try:
        yield
    finally:
        builder.thread_reducers = outer
    if attr_key == "async_scope":
        statements[first:] = [walk.rewrite_statements(stmt, _as_async_copies) for stmt in statements[first:]]


def _as_async_copies(loop: Stmt) -> list[Stmt] | None:
    if type(loop) is not ir.For or not ir.attrs_of(loop).get("independent") or ir.static(loop.extent) is None:
        return None
    copies = ir.statements(loop.body)
    for stmt in copies:
        if type(stmt) is not ir.BufferStore or type(stmt.value) is not ir.TensorLoad:
            return None
        if (ir.space_of(stmt.buffer), ir.space_of(stmt.value.source)) != (ir.SHARED, ir.GLOBAL):
            return None
    if len({stmt.buffer for stmt in copies}) < len(copies):
        return None  # Two asynchronous copies to one place could land in either order.
    var, kind = loop.loop_var, ir.ForKind.VECTORIZED
    loops = (ir.loop(var, loop.extent, stmt, kind, loop.span, is_async=True) for stmt in copies)
    return list(map(walk.with_fresh_variables, loops))


def sblock(name: str = "", no_realize: bool = False) -> Any:
    """A named group of statements. It changes nothing."""
    return contextlib.nullcontext()


def sblock_attr(attrs: Any) -> None:
    """Hints for a block."""
    checked(attrs)


def func_attr(attrs: Any) -> None:
    """Attributes of the function. Only "global_symbol", its name, has an effect."""
    current().name = str(checked(attrs).get("global_symbol", current().name))


def tvm_thread_allreduce(count: Any, value: Any, condition: Any, out: Any, *axes: Any, dtype: Any = None) -> None:
    """Combine `value` over the threads that differ only along `axes`, and store the result to `out` in each."""
    builder = current()
    if not builder.thread_reducers or values.constant(count, "The number of values") != 1:
        message = 'T.tvm_thread_allreduce takes one value, inside `with T.attr(reducer, "reduce_scope", ...)`'
        raise refuse(message, error=UnsupportedError)
    reducer, indices, extents = builder.thread_reducers[-1], get_thread_bindings(), get_thread_extents()
    dims = [dim for dim in range(3) if any(ir.same(indices[dim], axis) for axis in axes)]
    if not all(any(ir.same(index, axis) for index in indices) for axis in axes):
        raise refuse("The axes of T.tvm_thread_allreduce must be thread indices")
    kind = ir.dtype_of(values.scalar(value))
    own = ir.choose(
        ir.as_expr(values.truth(condition)), values.scalar(value), values.convert(reducer.identity[0], kind)
    )
    total, width = alloc_var(kind, init=own), math.prod(extents[dim] for dim in dims)
    if dims[:1] == [0] and width == extents[0] and 32 % width == 0 and math.prod(extents) % 32 == 0:
        for bit in range(width.bit_length() - 1):
            total[0] = reducer.combiner(total[0], Value(threads.shfl_xor(total, 1 << bit)))
    else:
        offers = alloc_shared(extents[::-1], kind)
        threads.sync_threads()
        offers[indices[::-1]] = total
        threads.sync_threads()
        total[0] = reducer.identity[0]
        with serial(width).open() as position:
            place = dict(zip(dims, ir.unflatten(position, [extents[dim] for dim in dims]), strict=True))
            total[0] = reducer.combiner(total[0], offers[[place.get(dim, indices[dim]) for dim in (2, 1, 0)]])
    store(as_region(out, "The result of T.tvm_thread_allreduce").load(()), total)
