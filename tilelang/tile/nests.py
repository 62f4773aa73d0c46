"""The loops of the value style. They say how iterations relate, and name no memory and no thread."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tilelang.errors import LanguageError
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.language import loop, values
from tilelang.language.builder import current, refuse
from tilelang.language.kernel import Kernel
from tilelang.tile.collectives import reduce_tile
from tilelang.tile.planning import choose_threads, plan_storage
from tilelang.tile.storage import planned_launch, temporaries
from tilelang.tile.value import Tile, as_scalar

_POLICIES = ("unordered_tree", "ordered_tree", "fold_left", "fold_right")
_DEFAULT_STAGES = 2
_PREFETCH_BYTES = 160 << 10  # For each iteration. Further loads go to registers, as shared memory could overflow.


@dataclass(frozen=True)
class Nest:
    open: Callable[[], contextlib.AbstractContextManager[Any]]
    carries: bool = True
    backwards: Callable[[], Nest] | None = None

    def __reversed__(self) -> Nest:
        if self.backwards is None:
            raise refuse("Only tile.serial, tile.pipeline and `range` can be reversed")
        return self.backwards()

    def __iter__(self) -> Any:
        raise refuse(
            "A nest must be the iterable of a `for` statement in a kernel",
            "Decorate a helper that loops with @tile.function.",
        )


def parallel(*extents: Any, threads: int | None = None) -> Nest:
    """Independent iterations. The outermost nest launches a block for each, the last index changing fastest."""
    if not extents:
        raise refuse("tile.parallel needs at least one extent")
    counts = [values.integer(as_scalar(extent), "A nest's extent") for extent in extents]
    if current().open_kernel is None:
        return Nest(lambda: _launch(counts, threads), carries=False)
    if threads is not None:
        raise refuse("Only the outermost tile.parallel takes `threads`")
    return Nest(loop.grid(*counts).open, carries=False)


@contextlib.contextmanager
def _launch(counts: list[Any], threads: int | None) -> Iterator[Any]:
    builder = current()
    leading = counts[:-2] if len(counts) > 3 else []
    grid = [math.prod(ir.maximum(count, 0) for count in leading), *counts[-2:]] if leading else counts
    builder.name_hints = builder.name_hints[::-1]
    with Kernel(*reversed(grid), threads=threads) as blocks:
        kernel, frame = builder.kernel("A launch"), builder.frames[-1]
        known = frame.entered.enter_context(planned_launch())
        indices = list(reversed(blocks)) if len(grid) > 1 else [blocks]
        if leading:
            indices[:1] = ir.unflatten(indices[0], [ir.maximum(count, 1) for count in leading])
        yield tuple(indices) if len(indices) > 1 else indices[0]
        body = ir.seq(frame.statements)
        effects = effects_of(body)
        for buffer in (known.explicit & effects.reads) - effects.writes:
            location = ir.location_of(kernel.declared_at[buffer])
            raise LanguageError(f"`{buffer.name}` is read, but nothing is stored to it", location)
        body = plan_storage(kernel, body, known)
        frame.statements[:] = [body]
        if threads is None:
            kernel.threads = choose_threads(body)
            kernel.thread_shape = (kernel.threads, 1, 1)


def _counting(start: Any, stop: Any, step: Any) -> loop.LoopSpec:
    temporaries()
    return loop.serial(as_scalar(start), as_scalar(stop), as_scalar(step))


def serial(start: Any, stop: Any = None, step: Any = None) -> Nest:
    """Iterations in order, with the arguments of `range`."""
    return _in_order(_counting(start, stop, step))


def _in_order(spec: loop.LoopSpec) -> Nest:
    @contextlib.contextmanager
    def prefetching() -> Iterator[Any]:
        known = temporaries()
        outer_room = known.prefetch_room
        known.prefetch_room = _PREFETCH_BYTES if outer_room is None else outer_room
        with spec.open() as index:
            yield index
        known.prefetch_room = outer_room

    return Nest(
        prefetching if "num_stages" in spec.attrs else spec.open, backwards=lambda: _in_order(spec.__reversed__())
    )


def pipeline(
    start: Any, stop: Any = None, step: Any = None, num_stages: int | None = None, loop_unroll_factor: int | None = None
) -> Nest:
    """The results of `serial`, with the loads of up to `num_stages` iterations in flight (1: no overlap)."""
    spec = _counting(start, stop, step)
    stages = values.constant(num_stages or _DEFAULT_STAGES, "`num_stages`")
    if stages < 1:
        raise refuse(f"`num_stages` cannot be {stages}")
    if stages > 1:
        spec.attrs["num_stages"] = stages
    elif loop_unroll_factor is not None:
        spec.kind, spec.attrs["unroll_factor"] = ir.ForKind.UNROLLED, loop_unroll_factor
    return _in_order(spec)


def reduce(
    space: Any, axis: Any = None, op: str = "sum", *, keepdims: bool = False, policy: str = "unordered_tree"
) -> Any:
    """Of an extent or a tuple of them: a nest whose carried values accumulate. Of a tile: its reduction by `op`.

    The nest visits its indices in order, which every policy allows, except that "fold_right" reverses it.
    """
    if isinstance(space, Tile):
        if policy != "unordered_tree" and op in ("sum", "abssum") and dtypes.is_float(space.dtype):
            raise refuse(f"A tile's floats cannot be summed in the order {policy!r}", "Use the nest tile.reduce(n).")
        return reduce_tile(space, axis, op, keepdims)
    if axis is not None:
        raise refuse("The nest tile.reduce takes one extent or one tuple", "Write tile.reduce((m, n)).")
    if op != "sum" or keepdims:
        raise refuse("The nest tile.reduce has no `op` or `keepdims`", "Its body says how values are combined.")
    if policy not in _POLICIES:
        raise refuse(f"Unknown policy {policy!r}", f"Use one of {_POLICIES}.")
    temporaries()
    extents = [
        current().snapshot(values.integer(as_scalar(extent), "A nest's extent"), "extent")
        for extent in (space if isinstance(space, tuple | list) else [space])
    ]
    # One loop, so that `break` leaves the whole nest.
    total = math.prod(ir.maximum(extent, 0) for extent in extents)

    def indices(counter: Any) -> Any:
        position = total - 1 - counter if policy == "fold_right" else counter
        found = ir.unflatten(position, [ir.maximum(extent, 1) for extent in extents])
        return tuple(found) if len(found) > 1 else found[0]

    return Nest(loop.LoopSpec([total], indices=indices).open)
