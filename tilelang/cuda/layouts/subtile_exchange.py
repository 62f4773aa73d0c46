"""Cheaper ways than a trip through shared memory for each loop that reads sub-tiles held by other threads.

`stage_fragments` has put a copy to shared memory before each such loop. Where the elements only
cross lanes of a warp, shuffles replace it. Otherwise one copy serves all the loops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilelang.cuda.analysis.ownership import enumerate_points, fragment_uses
from tilelang.cuda.arch import WARP
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import evaluate
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, direct_effects, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.layout import FragmentLayout
from tilelang.transform.context import Context

_MAX_SHUFFLES = 64  # Per thread and source. Beyond it, wide accesses to shared memory are cheaper.


@dataclass(frozen=True, eq=False)
class _Staging:
    """`copy` puts `fragment` in `staged` for the one loop `reader`."""

    fragment: Buffer
    staged: Buffer
    copy: Stmt
    reader: Stmt


def exchange_subtiles(kernel: Kernel, context: Context) -> None:
    stagings = [] if kernel.has_groups else list(_stagings(kernel))
    if not stagings:
        return
    by_copy = {staging.copy: staging for staging in stagings}
    by_reader: dict[Stmt, list[_Staging]] = defaultdict(list)
    for staging in stagings:
        by_reader[staging.reader].append(staging)
    shuffled = {staging for staging in stagings if _can_shuffle(kernel, staging)}
    for staging in shuffled:
        context.decisions[:] = [
            (location, text)
            for location, text in context.decisions
            if location != ir.location_of(staging.reader) or not text.startswith(f"`{staging.fragment.name}` goes")
        ]
        context.decide(staging.reader.span, f"`{staging.fragment.name}`: sub-tiles by shuffles")

    shared: dict[Buffer, Buffer] = {}

    def visit_reader(stmt: Stmt) -> Iterator[Stmt]:
        for staging in filter(shuffled.__contains__, by_reader[stmt]):
            moves, stmt = _shuffled(kernel, staging, stmt)
            yield from moves
        yield walk.replace_buffers(stmt, shared)

    # The first copy of a fragment stands for the later ones until the fragment may have changed.
    def visit(block: Stmt, fresh: dict[Buffer, Buffer]) -> Stmt:
        fresh, result = dict(fresh), list[Stmt]()
        for stmt in ir.statements(block):
            written, staging = effects_of(stmt).writes, by_copy.get(stmt)
            if staging is not None:
                if staging not in shuffled:
                    result += [] if staging.fragment in fresh else [stmt]
                    shared[staging.staged] = fresh.setdefault(staging.fragment, staging.staged)
                continue
            unchanged = {fragment: staged for fragment, staged in fresh.items() if fragment not in written}
            if stmt in by_reader:
                result += visit_reader(stmt)
            elif is_parallel(stmt):
                result.append(stmt)
            else:
                for inner in (by_copy.get(item) for item in walk.substatements(stmt) if type(stmt) is ir.For):
                    if inner and inner not in shuffled and inner.fragment not in {*written, *unchanged}:
                        result.append(walk.with_fresh_variables(inner.copy))
                        unchanged[inner.fragment] = inner.staged
                result.append(walk.map_children(stmt, partial(visit, fresh=unchanged)))
            fresh = unchanged
        return ir.seq(result)

    kernel.body = visit(kernel.body, {})
    kernel.drop_unused_buffers()


def _stagings(kernel: Kernel) -> Iterator[_Staging]:
    users: dict[tuple[Buffer, bool], dict[Stmt, None]] = defaultdict(dict)
    for stmt in kernel.outer_statements():
        for access in direct_effects(stmt).accesses:
            users[access.buffer, access.is_write][stmt] = None
    for staged in kernel.buffers:
        writers, readers = list(users[staged, True]), list(users[staged, False])
        if ir.space_of(staged) != ir.SHARED or len(writers) != 1 or len(readers) != 1:
            continue
        copy, reader = Nest.match(writers[0]), Nest.match(readers[0])
        if copy is None or reader is None or not reader.notes.get("leads") or type(copy.body) is not ir.BufferStore:
            continue
        # A staging copy has the very span of the loop that it serves; a copy that the program wrote has its own.
        value, is_added = copy.body.value, reader.span is not None and reader.span.same_as(copy.span)
        if is_added and type(value) is ir.TensorLoad and ir.space_of(value.source) == ir.FRAGMENT:
            if copy.covers(value.source, value.indices) and copy.covers(staged, copy.body.indices):
                yield _Staging(value.source, staged, writers[0], readers[0])


def _windows(staging: _Staging, reader: Stmt) -> tuple[Nest, list[tuple[Expr, ...]]]:
    """The loop as it was before staging, and each way in which it indexes the fragment."""
    nest = Nest.of(walk.replace_buffers(reader, {staging.staged: staging.fragment}))
    return nest, [use.indices for use in fragment_uses(nest, {}) if use.buffer.same_as(staging.fragment)]


def _models(held: FragmentLayout, nest: Nest, indices: tuple[Expr, ...]) -> list[int] | None:
    """Threads that between them want every register that any thread wants. None if shuffles cannot fetch them."""
    points = enumerate_points(nest.notes["layout"], nest.vars, {})
    if points is None:
        return None
    values, thread, _ = points
    element: list[Any] = [evaluate(index, values) for index in indices]
    if any(at is None or np.any((at < 0) | (at >= size)) for at, size in zip(element, held.shape, strict=True)):
        return None
    own = [at + 0 * thread for dim, at in enumerate(element) if held.is_thread_local(dim)]
    owner = held.first_owner(element) + held.replica_offset(thread)
    if np.any(owner // WARP != thread // WARP) or any(np.any(at != at[:1]) for at in own):
        return None
    register = held.register_of(element) + 0 * thread
    models, unserved = [], np.ones(register.shape, bool)
    while unserved.any():
        models.append(int(np.argmax(unserved.sum(axis=1))))
        unserved &= register != register[models[-1]]
    return models


def _can_shuffle(kernel: Kernel, staging: _Staging) -> bool:
    nest, windows = _windows(staging, staging.reader)
    loop, held = nest.notes["layout"], kernel.layouts[staging.fragment]
    if loop.threads % WARP or loop.padded_shape != loop.shape or len(windows) * loop.registers > _MAX_SHUFFLES:
        return False
    models = [_models(held, nest, indices) for indices in windows]
    count = sum(len(threads or ()) for threads in models) * loop.registers
    return None not in models and count <= _MAX_SHUFFLES and dtypes.bits(ir.dtype_of(staging.fragment)) in (16, 32, 64)


def _shuffled(kernel: Kernel, staging: _Staging, reader: Stmt) -> tuple[list[Stmt], Stmt]:
    """Loops that fetch each window into a fragment laid out like the reader, and the reader using those."""
    nest, windows = _windows(staging, reader)
    fragment, held, dtype = staging.fragment, kernel.layouts[staging.fragment], ir.dtype_of(staging.fragment)
    loop, moves, parts = nest.notes["layout"], [], []
    starts = loop.element(kernel.thread_var, 0)
    in_first_thread = {var: var - start for var, start in zip(nest.vars, starts, strict=True)}
    for indices in windows:
        parts.append(kernel.allocate(f"{fragment.name}_part", nest.extents, dtype, ir.FRAGMENT, loop))
        lane = (held.first_owner(indices) + held.replica_offset(kernel.thread_var)) % WARP
        body, value = [], None
        for model in _models(held, nest, indices) or ():
            # Every lane offers the register that the model thread wants, and keeps the offer that it needs itself.
            # A fragment's index picks its register as the first thread evaluates it.
            theirs = {var: var + first for var, first in zip(nest.vars, loop.element(model, 0), strict=True)}
            offer = [at if held.is_thread_local(dim) else walk.substitute(at, theirs) for dim, at in enumerate(indices)]
            wanted = [walk.substitute(index, in_first_thread) for index in offer]
            received = ir.variable("received", dtype)
            body.append(ir.Bind(received, ir.call("shuffle", [ir.load(fragment, offer), lane], dtype), nest.span))
            is_mine = ir.equals(held.register_of(wanted), held.register_of(indices))
            value = received if value is None else ir.choose(is_mine, received, value)
        body.append(ir.store(parts[-1], nest.vars, value, nest.span))
        moves.append(walk.with_fresh_variables(nest.with_body(body).to_stmt()))

    def redirect(buffer: Buffer, indices: list[Expr]) -> Any:
        if not buffer.same_as(fragment):
            return None
        return next(part for part, window in zip(parts, windows, strict=True) if ir.same(window, indices)), nest.vars

    return moves, walk.redirect_elements(nest.to_stmt(), redirect)
