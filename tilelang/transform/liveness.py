"""When a buffer's contents are defined, and for how long they are needed."""

from __future__ import annotations

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field

from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, direct_effects, is_parallel, window_of
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.ir.region import Region
from tilelang.transform.allocation import ALWAYS, Interval

_MAX_PARTS = 16


@dataclass(eq=False)
class Lifetime:
    """The statements of one block that together overwrite a buffer, and the later ones that use those contents."""

    buffer: Buffer
    fills: dict[Stmt, Region]
    """Each with the part that it writes."""
    jumps: int
    """How many statements before the fills can leave the block. None stands between them."""
    stages: int = 0
    """The depth asked for by the innermost pipelined loop around it; 0 outside any."""
    users: list[Stmt] = field(default_factory=list)

    @property
    def span(self) -> ir.Span:
        return next(iter(self.fills)).span


def overwritten(stmt: Stmt, facts: Facts) -> Region | None:
    """The part of a buffer that this copy, fill or parallel loop certainly overwrites, without reading that buffer."""
    nest, op, region = Nest.match(stmt), ops.tile_op(stmt), None
    if isinstance(op, ops.Fill) or (isinstance(op, ops.Copy) and ir.same(op.shape, op.dst.shape)):
        region = op.dst
    elif nest is not None and nest.is_static:
        *bindings, store = ir.statements(nest.body) or [nest.body]
        if type(store) is ir.BufferStore and all(type(item) is ir.Bind for item in bindings):
            region = window_of(store.buffer, store.indices, nest, facts)
    return None if region is None or region.steps or region.buffer in effects_of(stmt).reads else region


def _cover(parts: Iterable[Region], facts: Facts) -> bool:
    """Whether these parts of one buffer hold each of its elements once."""
    parts = list(parts)
    shape = ir.shape_of(parts[0].buffer)
    bounds = [bound for part in parts for bound in zip(part.starts, part.extents, shape, strict=True)]
    return (
        all(isinstance(start + extent, int) and 0 <= start <= size - extent for start, extent, size in bounds)
        and sum(math.prod(part.extents) for part in parts) == math.prod(shape)
        and all(itertools.starmap(facts.are_apart, itertools.combinations(parts, 2)))
    )


def _definitions(items: list[Stmt], facts: Facts, spaces: Set[str]) -> dict[Stmt, Lifetime]:
    """For each statement of a block that helps to overwrite a whole buffer, the lifetime that they start."""
    found: dict[Stmt, Lifetime] = {}
    partial: dict[Buffer, dict[Stmt, Region]] = {}
    jumps = 0
    for stmt in items:
        effects = effects_of(stmt)
        is_tracked = any(ir.space_of(buffer) in spaces for buffer in effects.writes)
        part = overwritten(stmt, facts) if is_tracked else None
        earlier = {buffer: partial.pop(buffer) for buffer in effects.touched & partial.keys()}
        if part is not None and part.space in spaces:
            fills = ({} if part.is_whole else earlier.get(part.buffer, {})) | {stmt: part}
            if _cover(fills.values(), facts):
                found |= dict.fromkeys(fills, Lifetime(part.buffer, fills, jumps))
            elif len(fills) < _MAX_PARTS:
                partial[part.buffer] = fills
        elif walk.leaves_early(stmt):
            partial, jumps = {}, jumps + 1
    return found


def lifetimes(kernel: Kernel, facts: Facts, spaces: Set[str] = frozenset({ir.SHARED})) -> dict[Buffer, list[Lifetime]]:
    """The buffers whose every use follows a whole overwrite in the same or an enclosing block.

    Nothing is carried in them from one iteration of a loop to the next, so each lifetime may have memory of its own.
    """
    found: dict[Buffer, list[Lifetime]] = defaultdict(list)
    live_in: set[Buffer] = set()

    def visit(block: Stmt, defined: set[Buffer], stages: int) -> None:
        items = ir.statements(block)
        definitions = _definitions(items, facts, spaces)
        current: dict[Buffer, Lifetime] = {}
        for stmt in items:
            life = definitions.get(stmt)
            filled = {life.buffer} if life else set()
            for buffer in effects_of(stmt).touched & current.keys() - filled:
                current[buffer].users.append(stmt)
            live_in.update(direct_effects(stmt).touched - defined - current.keys() - filled)
            if life and life.buffer not in defined and current.get(life.buffer) is not life:
                life.stages, current[life.buffer] = stages, life
                found[life.buffer].append(life)
            depth = ir.attrs_of(stmt).get("num_stages", stages) if type(stmt) is ir.For else stages
            for child in () if is_parallel(stmt) else walk.children(stmt):
                visit(child, defined | current.keys(), depth)

    visit(kernel.body, set(), 0)
    # A descriptor keeps its address for as long as the program likes.
    live_in.update(item.buffer for item in effects_of(kernel.body).accesses if item.by_pointer and item.asynchronous)
    return {buffer: lives for buffer, lives in found.items() if buffer not in live_in and not kernel.has_views(buffer)}


class Concurrency(enum.Enum):
    """What else may be running while a statement does."""

    NOTHING = enum.auto()
    ITS_OWN_PARTS = enum.auto()
    NEIGHBOURS = enum.auto()
    """The adjacent statements of this kind."""
    ANYTHING = enum.auto()


def live_ranges(
    kernel: Kernel, renewed: Set[Buffer], concurrency: Callable[[Stmt], Concurrency] = lambda _: Concurrency.NOTHING
) -> dict[Buffer, Interval]:
    """The live range of each on-chip buffer that is used. Those in `renewed` carry nothing round a loop."""
    live: dict[Buffer, Interval] = {}
    position = 0

    def extend(buffers: Iterable[Buffer], first: float, last: float) -> None:
        for buffer in kernel.storages(buffer for buffer in buffers if ir.space_of(buffer) != ir.GLOBAL):
            old = live.get(buffer, (first, last))
            live[buffer] = min(old[0], first), max(old[1], last)

    def visit(stmt: Stmt, first_neighbour: int = 0) -> int:
        """Given where the run of neighbours before it starts, or 0, the same for the next statement."""
        nonlocal position
        start = position = position + 1
        own, touched = direct_effects(stmt), effects_of(stmt).touched
        extend(own.touched, start, start)
        extend((access.buffer for access in own.accesses if access.by_pointer and access.indices is None), *ALWAYS)
        run = 0
        for child in () if is_parallel(stmt) else walk.children(stmt):
            run = visit(child, run)
        if type(stmt) in (ir.For, ir.While):
            carried = (buffer for buffer in touched if buffer not in renewed or live.get(buffer, (start,))[0] < start)
            extend(carried, start, position)
        if (beside := concurrency(stmt)) is Concurrency.NEIGHBOURS:
            extend(touched if first_neighbour else (), first_neighbour, start)
            return first_neighbour or start
        if beside is not Concurrency.NOTHING:
            extend(touched, *(ALWAYS if beside is Concurrency.ANYTHING else (start, position)))
        return 0

    visit(kernel.body)
    return live
