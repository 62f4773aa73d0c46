"""Accesses that are provably outside an on-chip buffer.

Where a parallel loop counts past the end of a fragment, its store does nothing. If such a loop also reads those
elements, the fragment grows to hold them. Anything else is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tilelang.errors import ShapeError, warn
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import evaluate
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access
from tilelang.transform.empty_work import is_empty
from tilelang.transform.witnesses import Scope, Site, ValueFlow, holds_at, sample


def check_bounds(kernel: Kernel, accesses: Sequence[Site]) -> None:
    flow = ValueFlow(kernel, accesses)
    faults = [(site, dim, index) for site in accesses for dim, index in _overruns(flow, site.access, site.scope)]
    written: dict[tuple[Buffer, int], int] = {}
    for site, dim, index in faults:
        if site.access.is_write and _may_grow(kernel, site):
            written[site.access.buffer, dim] = max(index, written.get((site.access.buffer, dim), 0))
    faults = [(site, dim, index) for site, dim, index in faults if not _is_clipped(flow, site, dim)]
    first_reads = {site.access.buffer: site.stmt for site, _, _ in reversed(faults) if not site.access.is_write}
    for site, dim, index in faults:
        buffer = site.access.buffer
        if not (buffer in first_reads and _may_grow(kernel, site) and 0 < index <= written.get((buffer, dim), 0)):
            size = ir.shape_of(buffer)[dim]
            message = f"Index {index} is outside dim {dim} of `{buffer.name}`, which has {size} elements"
            raise ShapeError(message, ir.location_of(site.stmt), "Only accesses to global memory are clipped.")
    for fragment, read in first_reads.items():
        old = ir.shape_of(fragment)
        new = tuple(max(extent, written.get((fragment, dim), 0) + 1) for dim, extent in enumerate(old))
        message = f"T.Parallel writes and reads past the end of `{fragment.name}`, which grows from {old} to {new}"
        warn(message, ir.location_of(read))
        kernel.declared_at[kernel.replace_by_fragment(fragment, new)] = kernel.declared_at.get(fragment, read.span)


def _may_grow(kernel: Kernel, site: Site) -> bool:
    buffer = site.access.buffer
    is_plain = ir.space_of(buffer) == ir.FRAGMENT and not kernel.has_views(buffer) and buffer not in kernel.reducers
    return is_plain and bool(site.scope.parallel_loops)


def clippable_dims(stmt: Stmt) -> list[tuple[Expr, int]]:
    """The index and the extent of each dim, if this is a store to a fragment."""
    is_clippable = type(stmt) is ir.BufferStore and ir.space_of(stmt.buffer) == ir.FRAGMENT
    return list(zip(stmt.indices, ir.shape_of(stmt.buffer), strict=True)) if is_clippable else []


def clip_stores(root: Stmt, may_overrun: Callable[[Buffer, Expr, int], bool]) -> Stmt:
    """Guard the stores to fragments along each dim whose index may count past its extent."""

    def clip(stmt: Stmt) -> Stmt | None:
        tests = [index < extent for index, extent in clippable_dims(stmt) if may_overrun(stmt.buffer, index, extent)]
        return ir.when(ir.all_of(tests), stmt, span=stmt.span) if tests else None

    return walk.rewrite_statements(root, clip)


def _is_clipped(flow: ValueFlow, site: Site, dim: int) -> bool:
    """Whether it overruns only in iterations where its statement, a store past the end of a fragment, does nothing."""
    counters = {loop.loop_var for loop in site.scope.parallel_loops}
    tests = [index < extent for index, extent in clippable_dims(site.stmt) if index in counters]
    return dim not in dict(_overruns(flow, site.access, site.scope.under(*tests)))


def _overruns(flow: ValueFlow, access: Access, scope: Scope) -> Iterator[tuple[int, int]]:
    """(dim, its worst index) for each dim along which the access certainly leaves its buffer."""
    region = access.region
    if ir.space_of(access.buffer) == ir.GLOBAL or (access.by_pointer and not access.atomic):
        return
    if is_empty(region.extents) if region else access.indices is None:
        return
    ends: list[Sequence[Expr]] = [access.indices or ()]
    if region is not None:
        ends = [region.starts, region.indices([extent - 1 for extent in region.extents], range(len(region.starts)))]
        scope = scope.under(*(size > 0 for size in region.extents if not isinstance(size, int)))
    for dim, extent in enumerate(ir.shape_of(access.buffer)):
        found = [index for end in ends for index in _extremes(flow, end[dim], scope) if ir.static(extent)]
        if outside := [index for index in found if not 0 <= index < extent]:
            yield dim, max(outside, key=abs)


def _extremes(flow: ValueFlow, index: Expr, scope: Scope) -> list[int]:
    """The least and the greatest value that the index is known to take."""
    if ir.static(index) is not None:
        return [int(ir.folded(index))]
    extents = {var: ir.static(size) for var, size in scope.ranges(flow.kernel).items()}
    # A loop of run-time extent may be empty in just the threads or iterations that would overrun.
    loops = (loop for loop in scope.counted_loops if ir.static(loop.extent) is None)
    uneven = (
        loop
        for loop in loops
        if walk.variables(loop.extent) & extents.keys()
        or flow.may_follow(loop.extent, walk.variables(index) - walk.defined_variables(loop), scope)
    )
    tests = [*scope.conditions, *(loop.extent > 0 for loop in uneven)]
    used = walk.variables(index, *(test for test in tests if test is not None))
    if 0 in extents.values() or not all(extents.get(var) for var in used):
        return []
    points = sample({var: extents[var] or 0 for var in used})
    values = evaluate(index, points)
    if values is None:
        return []
    values, holds = np.broadcast_arrays(values, holds_at(tests, points))
    return [int(values[holds].min()), int(values[holds].max())] if holds.any() else []
