"""Shared buffers whose shape depends on the call's sizes.

Needs the program as it was written. Afterwards every on-chip buffer has a static shape, of which the program uses a
corner. So that small calls keep their occupancy, the kernel is built for three capacities, and the launcher picks one:

    s = T.alloc_shared((n,))      ->      if n <= 3584:     s = T.alloc_shared((3584,))
                                          elif n <= 14336:  s = T.alloc_shared((14336,))
                                          else:             s = T.alloc_shared((57344,)); assert n <= 57344
"""

from __future__ import annotations

import bisect
import itertools
import math
from typing import Any

from tilelang.errors import ResourceError, UnsupportedError
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts, evaluate
from tilelang.ir.kernel import Kernel
from tilelang.ir.limits import declared_at
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.allocation import round_up
from tilelang.transform.context import Context

_FRACTIONS = (16, 4, 1)
_HINT = "Allocate the greatest size, and slice it."
_SCRATCH_BYTES = 3072  # For reductions, barriers and alignment.


def bound_shared_shapes(func: ir.PrimFunc, context: Context) -> ir.PrimFunc:
    def visit(stmt: Stmt) -> Any:
        kernel = Kernel.match(stmt)
        shapes = {} if kernel is None else _dynamic_shapes(kernel)
        return _by_capacity(kernel, shapes, context) if kernel and shapes else kernel and stmt

    return func.with_body(walk.rewrite_statements(func.body, visit))


def _dynamic_shapes(kernel: Kernel) -> dict[Buffer, list[Expr]]:
    """In terms of the call's arguments."""
    buffers = [buffer for buffer in kernel.buffers if None in map(ir.static, ir.shape_of(buffer))]
    if not buffers:
        return {}
    values = {bind.var: bind.value for bind in walk.find(kernel.body, ir.Bind) if walk.is_pure(bind.value)}
    inner = {*kernel.block_vars, kernel.thread_var, *walk.defined_variables(kernel.body)}
    lent = {access.buffer for access in effects_of(kernel.body).accesses if access.by_pointer and not access.atomic}
    shapes = {}
    for buffer in buffers:
        shape, location = [ir.as_expr(extent) for extent in ir.shape_of(buffer)], declared_at(kernel, buffer)
        for var in reversed(values):
            shape = [walk.substitute(extent, {var: values[var]}) for extent in shape]
        if not all(map(walk.is_pure, shape)) or not inner.isdisjoint(walk.variables(*shape)):
            message = f"The shape of `{buffer.name}` may depend only on the call's sizes and scalars"
            raise UnsupportedError(message, location, _HINT)
        # Its rows lie further apart than their length, which these would show.
        is_lent = buffer in lent and None in map(ir.static, shape[1:])
        if is_lent or kernel.has_views(buffer) or buffer in kernel.layouts:
            message = f"`{buffer.name}` has a run-time shape, so it takes no view, layout or pointer across its rows"
            raise UnsupportedError(message, location, _HINT)
        shapes[buffer] = shape
    return shapes


def _bytes(buffer: Buffer, shape: Any) -> int:
    return int(math.prod(shape)) * dtypes.bits(ir.dtype_of(buffer)) // 8


def _bound(extent: Expr, most: int) -> int:
    facts = Facts()
    for symbol in walk.variables(extent):
        facts.bind_range(symbol, most + 1)
    return facts.bounds(extent)[1]


def _reach(extent: Expr, most: int) -> int:
    """Where the analyser knows no bound an estimate serves, as each call's own shape is tested."""
    symbols = list(walk.variables(extent))
    corners = itertools.product((1, most), repeat=len(symbols)) if _bound(extent, 1) >= 2**31 - 1 else ()
    values = (evaluate(extent, dict(zip(symbols, at, strict=True))) for at in corners)
    return int(max(filter(None, values), default=_bound(extent, most)))


def _capacities(shapes: dict[Buffer, list[Expr]], most: int) -> dict[Buffer, list[int]]:
    """The shapes that suffice if each size is at most `most`. Rows of run-time length are whole vectors."""
    found = {}
    for buffer, shape in shapes.items():
        found[buffer] = [max(1, _reach(extent, most)) for extent in shape]
        if ir.static(shape[-1]) is None:
            found[buffer][-1] = round_up(found[buffer][-1], 128 // dtypes.bits(ir.dtype_of(buffer)) or 1)
    return found


def _with_shapes(written: Kernel, shapes: dict[Buffer, list[int]]) -> Kernel:
    """A copy that can stand beside the others, which its thread index tells apart."""
    kernel, thread = written.copy(), ir.variable(written.thread_var.name)
    new = {old: ir.new_buffer(old.name, shape, ir.dtype_of(old), ir.scope_of(old)) for old, shape in shapes.items()}
    kernel.body = walk.substitute(walk.replace_buffers(kernel.body, new), {kernel.thread_var: thread})
    kernel.thread_var, kernel.buffers = thread, [new.get(buffer, buffer) for buffer in kernel.buffers]
    kernel.declared_at = {new.get(buffer, buffer): span for buffer, span in kernel.declared_at.items()}
    kernel.safe_values = {new.get(buffer, buffer): value for buffer, value in kernel.safe_values.items()}
    return kernel


def _by_capacity(kernel: Kernel, shapes: dict[Buffer, list[Expr]], context: Context) -> Stmt:
    others = (buffer for buffer in kernel.buffers if ir.space_of(buffer) == ir.SHARED and buffer not in shapes)
    room = context.machine.shared_bytes - _SCRATCH_BYTES - sum(_bytes(item, ir.shape_of(item)) for item in others)

    def needed(most: int) -> int:
        return sum(_bytes(buffer, shape) for buffer, shape in _capacities(shapes, most).items())

    sizes = range(2, 8 * context.machine.shared_bytes)
    counts = {bisect.bisect(sizes, room // fraction, key=needed) for fraction in _FRACTIONS} - {0}
    if not counts:
        message = "The shared buffers do not fit a block, even for the least of the sizes that they depend on"
        raise ResourceError(message, declared_at(kernel, next(iter(shapes))), "Use smaller tiles.")
    choices = [_capacities(shapes, sizes[count - 1]) for count in sorted(counts)]
    result = None
    for capacities in reversed(choices):
        own, tests = _with_shapes(kernel, capacities), []
        for buffer, capacity in capacities.items():
            fits = ir.all_of(extent <= most for extent, most in zip(shapes[buffer], capacity, strict=True))
            tests.append((fits, f"shared memory holds `{buffer.name}` up to the shape {tuple(capacity)}"))
        if result is None:
            own.preconditions += tuple(tests)
        result = ir.when(result is None or ir.all_of(fits for fits, _ in tests), own.to_stmt(), result, kernel.span)
    for buffer in shapes:
        listed = ", ".join("x".join(map(str, capacities[buffer])) for capacities in choices)
        context.decide(kernel.declared_at.get(buffer), f"`{buffer.name}`: each call takes the least of {listed}")
    return result
