"""Refuse a parallel loop in which two iterations are seen to race.

    for i in T.Parallel(n):
        Y[i + 1] = Y[i]          one reads what another writes
        Y[i // 2] += X[i]        two update one element
        Y[i // 2] = X[i]         two store different values in it

Storing one value many times, as in `Y[i // 2] = X[i // 2]`, is harmless. A loop that is neither refused nor
plainly safe is marked for the simulator to watch.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilelang.config import PassConfigKey
from tilelang.errors import LanguageError
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import evaluate, summands
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.context import Context
from tilelang.transform.witnesses import Scope, Site, holds_at, sample, sites_in

_LONG = 1 << 20  # Stands for a tensor's run-time extent.
_FEW = 16  # Stands for a run-time trip count.
_MAX_PATTERNS = 16  # Of one buffer in one loop.
_HINT = "Use T.reduce_sum or T.atomic_add, a second buffer, or a T.serial inside the T.Parallel."


@dataclass(frozen=True, eq=False)
class _Instances:
    """One access at the sampled iterations: a row of each array for each of them."""

    stmt: Stmt
    is_write: bool
    origin: Any
    """The parts of its indices that are not known. Only accesses with the same ones can be compared."""
    elements: np.ndarray
    iterations: np.ndarray
    values: np.ndarray
    """Of a store, the integers that its value is computed from."""


def _suspects(accesses: Iterable[Site]) -> Iterator[tuple[Stmt, list[Site]]]:
    """Each parallel loop, with its accesses to a buffer that it writes other than elementwise."""
    users: dict[tuple[Stmt, Buffer], dict[Any, Site]] = defaultdict(dict)
    for site in accesses:
        access, loops = site.access, site.scope.parallel_loops
        if loops and access.indices and not access.by_pointer and ir.space_of(access.buffer) != ir.LOCAL:
            pattern = access.is_write, ir.fingerprint(*access.indices), len(site.scope.conditions)
            users[loops[0], access.buffer].setdefault(pattern, site)
    for (nest, buffer), patterns in users.items():
        sites, effects = list(patterns.values()), effects_of(nest)
        if buffer in effects.writes and not effects.has(Effect.BLOCK_BARRIER) and not _is_elementwise(nest, sites):
            yield nest, sites


def mark_possible_races(kernel: Kernel, context: Context) -> None:
    """Needs the program's own loops. Those that the compiler makes may rely on the order within a thread."""

    def mark(stmt: Stmt) -> Stmt:
        return ir.with_attrs(stmt, may_race="access") if stmt in nests else walk.map_children(stmt, mark)

    if not context.on(PassConfigKey.TL_DISABLE_DATA_RACE_CHECK):
        nests = {nest for nest, _ in _suspects(sites_in(kernel.body))}
        kernel.body = mark(kernel.body) if nests else kernel.body


def check_races(kernel: Kernel, accesses: Sequence[Site]) -> None:
    for _, sites in _suspects(accesses):
        comparable = defaultdict(list)
        for instances in filter(None, (_instances(kernel, site) for site in sites[:_MAX_PATTERNS])):
            comparable[instances.origin].append(instances)
        for found in comparable.values():
            _check_writes(found)
            _check_reads(found)


def check_blocks(kernel: Kernel, accesses: Sequence[Site]) -> None:
    """Refuse a store by which the first block and a neighbour add to one element, or put different values in it."""
    if effects_of(kernel.body).has(Effect.ACQUIRES | Effect.CLUSTER | Effect.EXITS) or walk.find(kernel.body, ir.While):
        return  # The blocks may take turns, or leave.
    # Each block may have its own address for a T.make_tensor.
    pointed = kernel.storages(site.access.buffer for site in accesses if site.access.by_pointer)
    axes = [var for var, extent in zip(kernel.block_vars, kernel.grid, strict=True) if (ir.static(extent) or 0) > 1]
    for (stmt, access, scope), axis in itertools.product(accesses, axes):
        if type(stmt) is not ir.BufferStore or not access.is_write or ir.space_of(stmt.buffer) != ir.GLOBAL:
            continue
        loops, indices = scope.counted_loops, ir.items(stmt.indices)
        if kernel.storage(access.buffer) in pointed or axis in walk.variables(*indices):
            continue
        points = dict.fromkeys((*kernel.block_vars, kernel.thread_var, *(loop.loop_var for loop in loops)), 0)
        points |= dict.fromkeys(kernel.sizes, _LONG) | {axis: np.arange(2)}
        inside = [ir.And(i >= 0, i < extent) for i, extent in zip(indices, ir.shape_of(stmt.buffer), strict=True)]
        happens = holds_at([*scope.conditions, *(loop.extent > 0 for loop in loops), *inside], points)
        adds = type(stmt.value) in (ir.Add, ir.Sub) and ir.same(stmt.value.a, ir.load(stmt.buffer, indices))
        if happens.all() and (
            adds or any(np.unique(item).size > 1 for item in _inputs([stmt.value], scope, points)[0])
        ):
            message = f"Several blocks change one element of `{stmt.buffer.name}` here, but blocks must be independent"
            raise LanguageError(message, ir.location_of(stmt), "Index it by the block, or use T.atomic_add.")


def _split_loops(scope: Scope) -> tuple[list[Stmt], list[Stmt]]:
    """The counted loops around the parallel nest, and those from it inward."""
    place = scope.counted_loops.index(scope.parallel_loops[0])
    return scope.counted_loops[:place], scope.counted_loops[place:]


def _is_elementwise(nest: Stmt, sites: list[Site]) -> bool:
    """Whether all have the same indices, and each counter moves one of those by itself."""
    indices, counters = sites[0].access.indices or (), {loop.loop_var for loop in _split_loops(sites[0].scope)[1]}
    changing = walk.defined_variables(nest)
    moving = [
        [term for _, term in summands(index) if walk.variables(term) & changing or not walk.is_pure(term)]
        for index in indices
    ]
    alone = {terms[0] for terms in moving if len(terms) == 1}
    return counters <= alone and all(ir.same(site.access.indices, indices) for site in sites)


def _instances(kernel: Kernel, site: Site) -> _Instances | None:
    """The access in the first block, the first time that its nest runs."""
    stmt, access, scope = site
    outer, inner = _split_loops(scope)
    points = dict.fromkeys((*kernel.block_vars, *(loop.loop_var for loop in outer)), 0)
    points |= dict.fromkeys(kernel.sizes, _LONG)
    points |= sample({loop.loop_var: ir.static(loop.extent) or _FEW for loop in inner})
    limits = [loop.loop_var < loop.extent for loop in inner if evaluate(loop.extent, points) is not None]
    offsets, unknown = [], []
    for dim, (index, extent) in enumerate(zip(access.indices or (), ir.shape_of(access.buffer), strict=True)):
        terms = [(factor, term, evaluate(term, points)) for factor, term in summands(index)]
        offsets.append(sum(factor * value for factor, _, value in terms if value is not None))
        unknown += [(dim, factor, term) for factor, term, value in terms if value is None]
        if evaluate(index, points) is not None and evaluate(extent, points) is not None:
            limits += [index >= 0, index < extent]
    happens = holds_at([*scope.conditions, *limits], points)
    inputs, is_complete = _inputs([term for _, _, term in unknown], scope, points)
    if not is_complete or not happens.any():
        return None
    happens = np.broadcast_arrays(happens, *(points[loop.loop_var] for loop in inner))[0]

    def rows(*columns: Any) -> np.ndarray:
        return np.stack([np.broadcast_to(column, happens.shape)[happens] for column in (0, *columns)], axis=1)

    # One iteration may store several values in turn.
    in_first_turn = points | {loop.loop_var: 0 for loop in inner if not is_parallel(loop)}
    values = _inputs([stmt.value], scope, in_first_turn)[0] if access.is_write else []
    origin = tuple(scope.parallel_loops), tuple((dim, factor, ir.fingerprint(term)) for dim, factor, term in unknown)
    iterations = rows(*(points[loop.loop_var] for loop in scope.parallel_loops))
    return _Instances(stmt, access.is_write, origin, rows(*offsets, *inputs), iterations, rows(*values))


def _inputs(exprs: list[Expr], scope: Scope, points: dict[Expr, Any]) -> tuple[list[Any], bool]:
    """The sampled integers that these are computed from, and whether equal ones give equal results."""
    found, is_complete, stack, seen = [], True, list(exprs), set()
    while stack:
        expr = stack.pop()
        if (value := evaluate(expr, points)) is not None:
            found.append(value)
        elif type(expr) is ir.Var and expr in scope.bindings and expr not in seen:
            seen.add(expr)
            stack.append(scope.bindings[expr])
        elif ir.is_impure_call(expr) or (type(expr) is ir.TensorLoad and ir.space_of(expr.source) == ir.LOCAL):
            is_complete = False
        else:
            stack.extend(walk.operands(expr))
    return found, is_complete


def _numbers(*parts: np.ndarray) -> np.ndarray:
    """A number for each row of these arrays side by side, equal where the rows are."""
    rows = np.hstack(parts)
    order = np.lexsort(rows.T)
    is_new = np.diff(rows[order], axis=0, prepend=rows[order[:1]]).any(axis=1)
    return np.cumsum(is_new)[np.argsort(order)]


def _check_writes(found: list[_Instances]) -> None:
    for place, write in enumerate(found):
        if not write.is_write or _numbers(write.elements, write.iterations).max() == _numbers(write.elements).max():
            continue
        if any(not item.is_write and np.array_equal(item.elements, write.elements) for item in found[:place]):
            _refuse(write.stmt, "updates the same element of `{}` in several iterations")
        if _numbers(write.elements, write.values).max() > _numbers(write.elements).max():
            _refuse(write.stmt, "stores different values in one element of `{}`")


def _check_reads(found: list[_Instances]) -> None:
    writes = [item for item in found if item.is_write]
    for read in (item for item in found if writes and not item.is_write):
        elements = np.vstack([item.elements for item in (read, *writes)])
        iterations = np.vstack([item.iterations for item in (read, *writes)])
        size, places, owners = len(read.elements), _numbers(elements), _numbers(elements, iterations)
        if (np.isin(places[:size], places[size:]) & ~np.isin(owners[:size], owners[size:])).any():
            _refuse(writes[0].stmt, "writes an element of `{}` that another iteration reads")


def _refuse(store: Stmt, fault: str) -> None:
    message = f"This {fault.format(store.buffer.name)}, but the iterations of T.Parallel must be independent"
    raise LanguageError(message, ir.location_of(store), _HINT)
