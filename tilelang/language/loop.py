"""The kinds of run-time loop."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.language import values
from tilelang.language.annotations import checked
from tilelang.language.builder import current, refuse, user_location, user_span
from tilelang.language.scalars import to_program
from tilelang.language.side_effects import changes_once

MAX_UNROLLED_TRIPS = 64


@dataclass(eq=False)
class LoopSpec:
    """Nested loops that count from 0. `indices` turns the counters into what the body sees."""

    extents: Sequence[Expr]
    kind: int = ir.ForKind.SERIAL
    attrs: dict[str, Any] = field(default_factory=dict)
    indices: Callable[..., Any] | None = None

    def iterations(self) -> list[tuple[int, ...]]:
        """The counters of each iteration, if the loop is one that may be unrolled."""
        extents = [values.simplified(extent) for extent in self.extents]
        is_short = all(isinstance(extent, int) for extent in extents) and math.prod(extents) <= MAX_UNROLLED_TRIPS
        if not is_short or self.kind == ir.ForKind.PARALLEL or self.attrs.get("num_stages"):
            return []
        return list(itertools.product(*map(range, extents)))

    @contextlib.contextmanager
    def open(self, first: Sequence[int] = ()) -> Iterator[Any]:
        """Build the body once. Given the counters of an iteration, the body may turn out to be only that one."""
        builder, span = current(), user_span()
        is_parallel = self.kind == ir.ForKind.PARALLEL
        if is_parallel:
            builder.kernel("T.Parallel")
        extents = [builder.snapshot(values.simplified(extent), "extent") for extent in self.extents]
        with builder.frame("parallel" if is_parallel else "loop") as frame:
            frame.always_runs = all(isinstance(extent, int) and extent > 0 for extent in extents)
            frame.can_unroll = bool(first)
            counters = [builder.define(builder.take_name("i"), ir.dtype_of(extent)) for extent in extents]
            frame.counters = counters
            for counter, extent in zip(counters, extents, strict=True):
                builder.facts.bind_range(counter, max(extent, 1) if isinstance(extent, int) else extent)
            builder.counters.update(zip(counters, first, strict=False))
            yield self.seen(counters)
        if frame.kind == "unrolled":
            builder.frames[-1].statements.append(frame.statements)
            return
        if any(isinstance(extent, int) and extent <= 0 for extent in extents):
            return
        stmt = ir.seq(frame.statements)
        for depth in reversed(range(len(extents))):
            stmt = ir.loop(counters[depth], extents[depth], stmt, self.kind, span, **({} if depth else self.attrs))
        builder.emit(stmt)

    def seen(self, counters: Sequence[Expr]) -> Any:
        return self.indices(*counters) if self.indices else tuple(counters) if len(counters) > 1 else counters[0]

    def __enter__(self) -> Any:
        self._opened = self.open()
        return to_program(self._opened.__enter__())

    def __exit__(self, *exception: Any) -> Any:
        return self._opened.__exit__(*exception)

    def __iter__(self) -> Iterator[Any]:
        """The loop of a plain function, which is never unrolled."""
        builder, caller = current(), sys._getframe(1)
        before = dict(caller.f_locals)
        with self.open() as indices:
            with builder.side_effects.names_from(lambda frame: before.items() if frame is builder.frames[-1] else ()):
                builder.side_effects.expect()
            yield to_program(indices)
            for name, now in caller.f_locals.items():
                if all(isinstance(item, int | float) for item in (now, before.get(name))) and now != before[name]:
                    raise changes_once(name, user_location())

    def __reversed__(self) -> LoopSpec:
        extents = [current().snapshot(values.simplified(extent), "extent") for extent in self.extents]

        def indices(*counters: Expr) -> Any:
            return self.seen([extent - 1 - counter for extent, counter in zip(extents, counters, strict=True)])

        return LoopSpec(extents, self.kind, self.attrs, indices)


def _stepping(start: Any, stop: Any, step: Any, kind: int = ir.ForKind.SERIAL, **attrs: Any) -> LoopSpec:
    if stop is None:
        start, stop = 0, start
    builder = current()
    start, step = (
        builder.snapshot(values.integer(bound, "A loop's bound"), "bound")
        for bound in (start, 1 if step is None else step)
    )
    stop = values.integer(stop, "A loop's bound")
    if ir.static(step) == 0:
        raise refuse("A loop's step cannot be 0")
    extent = ir.ceildiv(stop - start, step) if builder.facts.bounds(step)[0] > 0 else 0 - (start - stop) // step
    # A short loop has an int32 counter, whatever its bounds.
    is_wide = ir.static(step) != 1 and "int64" in map(ir.dtype_of, (start, stop, step))
    return LoopSpec(
        [extent], kind, attrs, lambda counter: (ir.cast(counter, "int64") if is_wide else counter) * step + start
    )


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> LoopSpec:
    """A sequential loop, as `range` is."""
    stages = values.constant(checked(annotations).get("num_stages", 0), "`num_stages`")
    return _stepping(start, stop, step, num_stages=stages) if stages > 0 else _stepping(start, stop, step)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> LoopSpec:
    """A sequential loop that the compiler unrolls. Its index is still a run-time value."""
    return _stepping(start, stop, step, ir.ForKind.UNROLLED, unroll_factor=unroll_factor)


def vectorized(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> LoopSpec:
    """A loop in one thread whose iterations are independent, so that their accesses can merge."""
    spec = _stepping(start, stop, step)
    spec.kind = ir.ForKind.UNROLLED if isinstance(values.simplified(spec.extents[0]), int) else ir.ForKind.SERIAL
    spec.attrs["independent"] = True
    return spec


def grid(*extents: Any) -> LoopSpec:
    """Nested sequential loops."""
    return LoopSpec([values.integer(extent, "A loop's extent") for extent in extents])


def Parallel(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: Any = None,
) -> LoopSpec:
    """Independent iterations, shared among the block's threads."""
    if not extents:
        raise refuse("T.Parallel needs at least one extent")
    loop_layout = checked(annotations, "parallel_loop_layout").get("parallel_loop_layout", loop_layout)
    attrs = {"coalesced_width": coalesced_width and int(coalesced_width), "preferred_layout": loop_layout}
    return LoopSpec([values.integer(extent, "A loop's extent") for extent in extents], ir.ForKind.PARALLEL, attrs)


def parallel(start: Any, stop: Any = None, *, annotations: Any = None) -> LoopSpec:
    checked(annotations)
    return _stepping(start, stop, None, ir.ForKind.PARALLEL)


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
    annotations: Any = None,
) -> LoopSpec:
    """A sequential loop whose loads may run up to `num_stages` iterations ahead.

    `order`, `stage`, `sync` and `group` are hints; the compiler schedules by dependences.
    """
    current().require_collective("T.Pipelined")
    stages = values.constant(num_stages, "`num_stages`")
    if not stages and stage:
        stages = max(stage) + 1
    return _stepping(start, stop, None, num_stages=stages if stages > 0 else None)


def Persistent(
    domain: Sequence[Any],
    wave_size: Any,
    index: Any,
    group_size: int = 8,
    num_stages: int = 0,
    *,
    annotations: Any = None,
) -> LoopSpec:
    """Visit tiles `index`, `index + wave_size`, ... of `domain`, in groups along its last dim."""
    builder = current()
    shape = [builder.snapshot(values.integer(extent, "A domain's extent"), "extent") for extent in domain]
    spec = _stepping(index, math.prod(shape), wave_size, num_stages=num_stages or None)
    position = spec.indices
    assert position is not None

    def coordinates(counter: Expr) -> Any:
        tile = position(counter)
        if len(shape) == 1:
            return tile
        # The body of an empty loop is built too, and must not divide by 0.
        *outer, columns = (max(extent, 1) if isinstance(extent, int) else extent for extent in shape)
        rows = math.prod(outer)
        first = tile // (rows * group_size) * group_size
        width = group_size if ir.static(columns % group_size) == 0 else ir.minimum(group_size, columns - first)
        within = tile % (rows * group_size)
        found = (*ir.unflatten(within // width, outer), first + within % width)
        return tuple(builder.snapshot(values.simplified(item), "tile") for item in found)

    spec.indices = coordinates
    return spec


def loop_break() -> None:
    """Leave the innermost run-time loop."""
    builder = current()
    loops = [frame for frame in builder.frames if frame.kind in ("loop", "parallel", "unrolled")]
    if not loops or loops[-1].kind != "loop":
        raise refuse("T.loop_break must be inside a sequential loop that runs at run time")
    loops[-1].always_runs = loops[-1].can_unroll = False
    builder.emit(ir.Break(user_span()))


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Expr]:
    """The row-major coordinates of `index`."""
    return ir.unflatten(values.integer(index, "An index"), [values.integer(extent, "An extent") for extent in shape])
