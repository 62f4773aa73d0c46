"""Parallel loops that each thread may skip its own share of.

A common program raises a per-thread flag in one parallel loop, and guards a second with it or with a vote on it:
"rescale my part of the accumulator only if one of my rows moved". This is right if both loops stay in registers, and if
every thread that holds an element takes part in raising the flag.
"""

from __future__ import annotations

from typing import Any

from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.expand.expander import serial_loops
from tilelang.cuda.threads.agreement import is_same_number
from tilelang.errors import LanguageError
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, holds_collective, is_collective, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt

_CHANGED = "A thread's flag skips elements that this loop would change"


def flags_tested(stmt: Stmt, uniformity: Uniformity) -> frozenset[Buffer]:
    """The flags that decide this branch, if it has the form above: locals that only ever get constants."""
    if type(stmt) is not ir.IfThenElse or any(map(holds_collective, walk.children(stmt)[1:])):
        return frozenset()
    kernel = uniformity.kernel
    test = walk.substitute(stmt.condition, _votes(kernel))
    flags, is_foreign = expression_effects(test).reads, expression_effects(test).opaque
    raised = uniformity.value(*(node for node in walk.subexpressions(test) if type(node) is ir.TensorLoad))
    if walk.variables(test) or is_foreign or raised.is_divergent:
        return frozenset()
    stores = [store for store in walk.find(kernel.body, ir.BufferStore) if store.buffer in flags]
    are_local = all(ir.space_of(flag) == ir.LOCAL for flag in flags)
    are_flags = are_local and all(ir.static(store.value) is not None for store in stores)
    return flags if are_flags and _stays_in_registers(stmt) else frozenset()


def _votes(kernel: Kernel) -> dict[Expr, Expr]:
    """The variables that hold a warp's vote, or something computed from one, and their values."""

    def is_vote(written: Expr, value: Expr) -> bool:
        return ir.call_name(written) == "ballot" or (walk.is_pure(written) and not walk.is_pure(value))

    return walk.named_values(kernel.body, is_vote)


def _stays_in_registers(stmt: Stmt) -> bool:
    effects = effects_of(stmt)
    only_loops = all(is_parallel(inner) for inner in walk.substatements(stmt) if is_collective(inner))
    in_registers = all(ir.space_of(buffer) in (ir.LOCAL, ir.FRAGMENT) for buffer in effects.touched)
    return only_loops and in_registers and not effects.opaque


def _flag_tests(kernel: Kernel) -> set[Stmt]:
    """The branches by which a thread may skip its share."""
    if not kernel.flags:
        return set()
    votes, branches = _votes(kernel), filter(holds_collective, walk.find(kernel.body, ir.IfThenElse))
    tests = {stmt: walk.substitute(stmt.condition, votes) for stmt in branches}
    return {stmt for stmt, test in tests.items() if expression_effects(test).reads & kernel.flags}


def verify_own_shares(kernel: Kernel) -> None:
    """Refuse such a program if the layouts have not come out as it assumes."""
    flags, tests = kernel.flags, _flag_tests(kernel)
    for stmt in walk.substatements(kernel.body) if flags else ():
        nest = Nest.match(stmt)
        if stmt in tests:
            holds = _stays_in_registers(stmt)
        elif nest is not None and effects_of(stmt).writes & flags:
            read = (buffer for buffer in effects_of(stmt).reads if ir.space_of(buffer) != ir.LOCAL)
            holds = "layout" in nest.attrs and all(
                kernel.layouts.get(buffer) == nest.attrs["layout"] for buffer in read
            )
        else:
            continue
        if not holds:
            raise LanguageError(
                "A per-thread flag guards a T.Parallel loop, but the threads that raise it hold other elements",
                ir.location_of(stmt),
                "Drop the test, or move it inside the loop.",
            )


def check_skipped_shares(kernel: Kernel, context: Any) -> None:
    """Have the simulator check that the share which a thread skips would have changed nothing.

    On a GPU `expect` is empty, and the CUDA compiler removes the `else`.

        if moved:                         if moved: ...
            acc[i, j] *= scale[i]   ->    else:
                                              expect(acc[i, j] == acc[i, j] * scale[i])
    """

    def visit(stmt: Stmt) -> Stmt | None:
        if stmt not in tests:
            return None
        written = [buffer for buffer in effects_of(stmt.then_case).writes if ir.space_of(buffer) == ir.LOCAL]
        copies = {buffer: _copy_of(buffer, kernel, stmt.span) for buffer in sorted(written, key=lambda item: item.name)}
        skipped = walk.replace_buffers(stmt.then_case, {buffer: copy for buffer, (copy, _) in copies.items()})
        checks = walk.with_fresh_variables(walk.rewrite_statements(skipped, _compared))
        fills = [fill for _, fill in copies.values()]
        return ir.when(stmt.condition, stmt.then_case, [fills, checks, stmt.else_case], stmt.span)

    if tests := _flag_tests(kernel):
        kernel.body = walk.rewrite_statements(kernel.body, visit)


def _copy_of(local: Buffer, kernel: Kernel, span: ir.Span) -> tuple[Buffer, Stmt]:
    """A stand-in that the check may change, and what fills it."""
    copy = kernel.allocate(local.name, ir.shape_of(local), ir.dtype_of(local), ir.LOCAL)
    return copy, serial_loops(ir.shape_of(local), lambda *at: ir.store(copy, at, ir.load(local, at), span), span)


def _compared(stmt: Stmt) -> Stmt | None:
    if type(stmt) is not ir.BufferStore or ir.space_of(stmt.buffer) != ir.FRAGMENT:
        return None
    is_unchanged = is_same_number(ir.load(stmt.buffer, stmt.indices), stmt.value)
    return ir.invoke("expect", is_unchanged, _CHANGED, span=stmt.span)
