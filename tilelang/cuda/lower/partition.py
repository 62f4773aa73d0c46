"""Turn parallel loops into each thread's share, and fragments into each thread's registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilelang.cuda.analysis.contiguity import VECTOR_BYTES
from tilelang.cuda.analysis.ownership import replicas_run
from tilelang.cuda.lower.unrolling import MAX_REGISTER_COPIES, unrolled_loops
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts, is_index
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.layout import FragmentLayout, Mode


class Registers:
    """The per-thread array behind each fragment."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._arrays: dict[Buffer, Buffer] = {}

    def __getitem__(self, fragment: Buffer) -> Buffer:
        if fragment not in self._arrays:
            count = self.kernel.layouts[fragment].registers
            self._arrays[fragment] = self.kernel.allocate(fragment.name, (count,), ir.dtype_of(fragment), ir.LOCAL)
        return self._arrays[fragment]

    def element(self, buffer: Buffer, indices: list[Expr]) -> tuple[Buffer, list[Expr]] | None:
        """Where a thread finds an element of a fragment outside parallel loops."""
        is_fragment = ir.space_of(buffer) == ir.FRAGMENT
        return (self[buffer], [self.kernel.layouts[buffer].register_of(indices)]) if is_fragment else None


def over_modes(modes: Sequence[Mode], body: Callable[[Expr], Any], span: Span) -> Stmt:
    """Unrolled loops over the digits `modes` of a register index, around `body(register)`."""
    digits = {ir.variable("r"): mode for mode in sorted(modes, key=lambda mode: -mode.stride)}
    register = sum(digit * mode.stride for digit, mode in digits.items())
    return unrolled_loops({digit: mode.size for digit, mode in digits.items()}, body(register), span)


def register_modes(layout: FragmentLayout) -> list[Mode]:
    return [mode for modes in layout.dims for mode in modes if not mode.is_thread]


def is_inside(layout: FragmentLayout, element: Sequence[Expr]) -> Expr:
    """Whether coordinates from `layout.element` are not padding."""
    bounds = zip(element, layout.shape, layout.padded_shape, strict=True)
    return ir.all_of(coordinate < extent for coordinate, extent, padded in bounds if padded > extent)


def partition(nest: Nest, group: Group, kernel: Kernel, registers: Registers, facts: Facts) -> Stmt:
    layout: FragmentLayout = nest.attrs["layout"]
    thread = kernel.thread_var - group.start
    widths = [8, *(dtypes.bits(ir.dtype_of(buffer)) for buffer in effects_of(nest.body).touched)]
    loops, own = _register_loops(layout, VECTOR_BYTES * 8 // min(widths))
    for var, extent, _ in loops:
        facts.bind_range(var, extent)
    element = [first + offset for first, offset in zip(layout.element(thread, 0), own, strict=True)]
    in_first = dict(zip(nest.vars, own, strict=True))

    def to_register(buffer: Buffer, indices: list[Expr]) -> Any:
        if ir.space_of(buffer) != ir.FRAGMENT:
            return None
        # Along a spread dim the register is the same in all threads, so the first thread's index finds it.
        held: FragmentLayout = kernel.layouts[buffer]
        place = [at if held.is_thread_local(dim) else walk.substitute(at, in_first) for dim, at in enumerate(indices)]
        return registers[buffer], [facts.simplify(held.register_of(place))]

    body = walk.substitute(walk.redirect_elements(nest.body, to_register), dict(zip(nest.vars, element, strict=True)))
    limits: list[Stmt] = []
    if type(nest.body) is ir.BufferStore and set(map(ir.space_of, effects_of(nest.body).touched)) == {ir.FRAGMENT}:
        body = _with_constant_bounds(body, [var for var, *_ in loops], facts, limits)
    is_first_replica = ir.equals(layout.replica_offset(thread), 0)
    if layout.replicas > 1 and replicas_run(nest, kernel):
        body, is_first_replica = _effects_once(body, is_first_replica), ir.as_expr(True)
    inside = is_inside(layout, element)
    if ir.static(inside) is None and _only_loads(nest, kernel):
        # The fragment has registers for the padding, and a branch around each load would make the next one wait.
        stmt = walk.map_own_expressions(body, partial(_masked, inside))
    else:
        stmt = ir.when(inside, body, span=nest.span)
    if not loops and walk.leaves_early(body):
        loops = [(ir.variable("once"), 1, False)]
    is_rolled = layout.registers > MAX_REGISTER_COPIES
    for var, extent, is_vector in reversed(loops):
        kind = ir.ForKind.VECTORIZED if is_vector else ir.ForKind.SERIAL if is_rolled else ir.ForKind.UNROLLED
        is_async = nest.attrs.get("is_async") if is_vector else None
        stmt = ir.loop(var, extent, stmt, kind, nest.span, is_async=is_async, may_race=nest.attrs.get("may_race"))
    return ir.when(is_first_replica, [limits, stmt], span=nest.span)


def _with_constant_bounds(body: Stmt, counters: list[Expr], facts: Facts, limits: list[Stmt]) -> Stmt:
    """Each test of a mask compares one of a thread's `limits` with what unrolling makes a constant."""

    def visit(test: Expr) -> Expr | None:
        if type(test) not in (ir.LT, ir.LE, ir.GT, ir.GE) or ir.dtype_of(test.a) != "int32" or not is_index(test):
            return None
        form = facts.affine(test.b - test.a, counters)
        if form is None or not any(form[1]) or ir.static(form[0]) is not None:
            return None
        if facts.distance(test.a, test.b) >= 2**31 or any(map(walk.may_divide_by_zero, walk.expressions(test))):
            return None
        limits.append(ir.Bind(ir.variable("limit"), form[0]))
        return type(test)(sum(var * -slope for var, slope in zip(counters, form[1], strict=True)), limits[-1].var)

    return walk.map_own_expressions(body, lambda expr: walk.rewrite_expression(expr, visit))


def _only_loads(nest: Nest, kernel: Kernel) -> bool:
    """Whether it fills a fragment of its own layout from tensors, by arithmetic that cannot fail."""
    store, effects = nest.body, effects_of(nest.body)
    if type(store) is not ir.BufferStore or ir.space_of(store.buffer) != ir.FRAGMENT:
        return False
    held = kernel.layouts[store.buffer]
    dims = [dim for dim in zip(store.indices, held.shape, held.dims, strict=True) if dim[1] > 1]
    own = tuple(zip(nest.vars, nest.extents, nest.attrs["layout"].dims, strict=True))
    if len(dims) != len(own) or not all(a[0].same_as(b[0]) and a[1:] == b[1:] for a, b in zip(dims, own, strict=True)):
        return False
    is_plain = not effects.kinds and not any(map(walk.may_divide_by_zero, walk.expressions(nest.body)))
    return is_plain and {ir.space_of(buffer) for buffer in effects.reads} == {ir.GLOBAL}


def _masked(inside: Expr, expr: Expr) -> Expr:
    if type(expr) is ir.TensorLoad:
        return ir.choose(inside, expr, ir.const(0, ir.dtype_of(expr)))
    return walk.map_operands(expr, partial(_masked, inside))


def _register_loops(layout: FragmentLayout, most_lanes: int) -> tuple[list[tuple[Expr, int, bool]], list[Expr]]:
    """(variable, extent, is a vector) for each loop, outermost first; and the coordinates that they sweep."""
    digits = []
    for dim, modes in enumerate(layout.dims):
        weight = 1
        if len(modes) > 1 and modes[0].size % 2 and not (modes[0].is_thread or modes[1].is_thread):
            # Neighbours are one run whichever registers hold them, and only the joint run has vectors.
            joint = Mode(modes[0].size * modes[1].size, min(modes[0].stride, modes[1].stride), False)
            modes = (joint, *modes[2:])
        for mode in modes:
            digits += [] if mode.is_thread else [(mode.stride, mode.size, dim, weight)]
            weight *= mode.size
    coordinates: list[Expr] = [0] * len(layout.dims)
    outer: list[tuple[Expr, int, bool]] = []
    vectors: list[tuple[Expr, int, bool]] = []
    for place, (_, size, dim, weight) in enumerate(sorted(digits)):
        width = math.gcd(size, most_lanes) if weight == 1 and place == len(vectors) < 2 else 1
        for extent, step, is_vector in ((width, weight, True), (size // width, weight * width, False)):
            if extent > 1:
                var = ir.variable("v" if is_vector else "r")
                coordinates[dim] = var * step + coordinates[dim]
                (vectors if is_vector else outer).append((var, extent, is_vector))
    return outer[::-1] + vectors[::-1], coordinates


def _effects_once(body: Stmt, is_first_replica: Expr) -> Stmt:
    """All replicas update their registers, but only the first touches memory."""

    def visit(stmt: Stmt) -> Stmt | None:
        is_effect = type(stmt) is ir.Evaluate or (type(stmt) is ir.BufferStore and ir.space_of(stmt.buffer) != ir.LOCAL)
        return ir.when(is_first_replica, stmt, span=stmt.span) if is_effect else None

    return walk.rewrite_statements(body, visit)
