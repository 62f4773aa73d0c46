"""The buffers behind stored tiles, while a launch is being built."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.language import types
from tilelang.language.builder import current, refuse, user_span
from tilelang.language.subtile import Elements


@dataclass(eq=False)
class Temporaries:
    """The buffers of a launch that the planner may move or merge. Every write to one covers all of it."""

    names: dict[Buffer, str] = field(default_factory=dict)
    explicit: set[Buffer] = field(default_factory=set)
    """From `tile.alloc`: these keep their memory and their layout."""
    loaded: set[Buffer] = field(default_factory=set)
    """Plain copies of a window of a tensor, or of an explicit buffer."""
    prefetched: set[Buffer] = field(default_factory=set)
    """Loaded from a tensor in a pipeline."""
    prefetch_room: int | None = None
    """The bytes that the open pipelines may still prefetch; None outside any."""

    def prefetch_if_room(self, buffer: Buffer) -> None:
        size = math.prod(ir.shape_of(buffer)) * dtypes.size(ir.dtype_of(buffer))
        if self.prefetch_room is not None and size <= self.prefetch_room:
            self.prefetch_room -= size
            self.prefetched.add(buffer)


_temporaries: ContextVar[Temporaries | None] = ContextVar("tilelang_temporaries", default=None)


@contextlib.contextmanager
def planned_launch() -> Iterator[Temporaries]:
    token = _temporaries.set(known := Temporaries())
    try:
        yield known
    finally:
        _temporaries.reset(token)


def temporaries() -> Temporaries:
    known = _temporaries.get()
    if known is None or current().open_kernel is None:
        raise refuse("Tiles exist only inside `for ... in tile.parallel(...)`", "Move this line into that nest.")
    return known


@dataclass(frozen=True, eq=False)
class Place:
    """A whole buffer, seen as a tile of `shape`. The buffer's dims are the tile's `axes`; its others have extent 1."""

    buffer: Buffer
    shape: tuple[int, ...]
    axes: tuple[int | None, ...]

    @staticmethod
    def temporary(
        shape: Sequence[int], dtype: Any, name: str = "", axes: Sequence[int] | None = None, scope: str = ir.FRAGMENT
    ) -> Place:
        known, kernel = temporaries(), current().kernel("A tile")
        axes = [axis for axis, extent in enumerate(shape) if extent != 1] if axes is None else axes
        buffer = kernel.allocate(name or "tile", [shape[axis] for axis in axes] or [1], types.ir_dtype(dtype), scope)
        kernel.declared_at[buffer] = user_span()
        known.names[buffer] = name
        return Place(buffer, tuple(shape), tuple(axes) or (None,))

    def suggest_name(self, name: str) -> None:
        names = temporaries().names
        names[self.buffer] = names[self.buffer] or name

    def rearranged(self, sources: Sequence[int | None]) -> Place:
        shape = tuple(1 if source is None else self.shape[source] for source in sources)
        axes = tuple(sources.index(axis) if axis is not None and axis in sources else None for axis in self.axes)
        return Place(self.buffer, shape, axes)

    def load(self, at: Sequence[Expr]) -> Expr:
        facts = current().facts
        return ir.load(self.buffer, [0 if axis is None else facts.simplify(at[axis]) for axis in self.axes])

    def fill(self, elements: Elements, span: Span, **attrs: Any) -> Stmt:
        def store(at: Sequence[Expr]) -> Stmt:
            return ir.store(self.buffer, self.load(at).indices, elements(at), span)

        return for_each(self.shape, store, span, **attrs)


def for_each(shape: Sequence[int], body: Any, span: Span, **attrs: Any) -> Stmt:
    """A parallel loop around `body(indices)`, with no loop for a unit axis."""
    facts = current().facts

    def with_unit_axes(*counters: Expr) -> Any:
        rest = iter(counters)
        at = [0 if extent == 1 else next(rest) for extent in shape]
        for index, extent in zip(at, shape, strict=True):
            if extent != 1:
                facts.bind_range(index, extent)
        return body(at)

    return parallel([extent for extent in shape if extent != 1], with_unit_axes, span, **attrs)
