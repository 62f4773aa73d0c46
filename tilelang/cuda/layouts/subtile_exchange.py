"""Cheaper ways than a trip through shared memory for each loop that reads sub-tiles held by other threads.

Where the elements only cross lanes of a warp, shuffles fetch them. Otherwise one copy serves all the loops.
"""

from __future__ import annotations

from collections.abc import Mapping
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
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.layout import FragmentLayout

_MAX_SHUFFLES = 64  # Per thread and source. Beyond it, wide accesses to shared memory are cheaper.


def share_copies(kernel: Kernel, copies: Mapping[Stmt, tuple[Buffer, Buffer]]) -> None:
    """The first copy of a fragment stands for the later ones until the fragment may have changed.

    `copies` has the loops that put a fragment in shared memory for one reader, each with those two buffers.
    """
    shared: dict[Buffer, Buffer] = {}

    def visit(block: Stmt, fresh: dict[Buffer, Buffer]) -> Stmt:
        fresh, result = dict(fresh), list[Stmt]()
        for stmt in ir.statements(block):
            if stmt in copies:
                fragment, staged = copies[stmt]
                result += [] if fragment in fresh else [stmt]
                shared[staged] = fresh.setdefault(fragment, staged)
                continue
            written = effects_of(stmt).writes
            fresh = {fragment: staged for fragment, staged in fresh.items() if fragment not in written}
            for copy in filter(copies.__contains__, walk.substatements(stmt) if type(stmt) is ir.For else ()):
                fragment, staged = copies[copy]
                if fragment not in written and fragment not in fresh:
                    result.append(walk.with_fresh_variables(copy))
                    fresh[fragment] = staged
            result.append(stmt if is_parallel(stmt) else walk.map_children(stmt, partial(visit, fresh=fresh)))
        return ir.seq(result)

    kernel.body = walk.replace_buffers(visit(kernel.body, {}), shared)
    kernel.drop_unused_buffers()


def _models(held: FragmentLayout, nest: Nest, indices: tuple[Expr, ...]) -> list[int]:
    """Threads that between them want every register that any thread wants; none if shuffles cannot fetch them."""
    points = enumerate_points(nest.attrs["layout"], nest.vars, {})
    if points is None:
        return []
    values, thread, _ = points
    element: list[Any] = [evaluate(index, values) for index in indices]
    if any(at is None or np.any((at < 0) | (at >= size)) for at, size in zip(element, held.shape, strict=True)):
        return []
    own = [at + 0 * thread for dim, at in enumerate(element) if held.is_thread_local(dim)]
    owner = held.first_owner(element) + held.replica_offset(thread)
    if np.any(owner // WARP != thread // WARP) or any(np.any(at != at[:1]) for at in own):
        return []
    register = held.register_of(element) + 0 * thread
    models, unserved = [], np.ones(register.shape, bool)
    while unserved.any():
        models.append(int(np.argmax(unserved.sum(axis=1))))
        unserved &= register != register[models[-1]]
    return models


def by_shuffles(kernel: Kernel, nest: Nest, fragment: Buffer) -> list[Stmt] | None:
    """Loops that fetch each window into a fragment laid out like the reader, and last the reader using those."""
    loop, held, dtype = nest.attrs["layout"], kernel.layouts[fragment], ir.dtype_of(fragment)
    windows = [use.indices for use in fragment_uses(nest, {}) if use.buffer.same_as(fragment)]
    if loop.threads % WARP or loop.padded_shape != loop.shape or len(windows) * loop.registers > _MAX_SHUFFLES:
        return None
    models = [_models(held, nest, indices) for indices in windows]
    count = sum(map(len, models)) * loop.registers
    if not all(models) or count > _MAX_SHUFFLES or dtypes.bits(dtype) not in (16, 32, 64):
        return None
    moves, parts = [], []
    starts = loop.element(kernel.thread_var, 0)
    in_first_thread = {var: var - start for var, start in zip(nest.vars, starts, strict=True)}
    for indices, threads in zip(windows, models, strict=True):
        parts.append(kernel.allocate(f"{fragment.name}_part", nest.extents, dtype, ir.FRAGMENT, loop))
        lane = (held.first_owner(indices) + held.replica_offset(kernel.thread_var)) % WARP
        body, value = [], None
        for model in threads:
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

    return [*moves, walk.redirect_elements(nest.to_stmt(), redirect)]
