"""`T.Parallel` loops: a nest of independent iterations that a group's threads share out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import Effects, effects_of, own_effects
from tilelang.ir.facts import Facts
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.ir.region import Region


@dataclass(frozen=True, eq=False)
class Nest:
    vars: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    body: Stmt
    span: Span = None
    attrs: dict[str, Any] = field(default_factory=dict)
    """Hints from the program, and the "layout" that maps threads to iterations."""

    @staticmethod
    def build(extents: Sequence[Expr], body: Callable[..., Any], span: Span = None, **attrs: Any) -> Nest:
        """A nest whose body is `body(*indices)`."""
        names = [chr(ord("i") + dim) for dim in range(len(extents))]
        indices = [ir.variable(name, ir.dtype_of(extent)) for name, extent in zip(names, extents, strict=True)]
        stmt = ir.seq(body(*indices))
        return Nest(tuple(indices or [ir.variable("i")]), tuple(extents or [1]), stmt, span, attrs)

    @staticmethod
    def match(stmt: Stmt) -> Nest | None:
        return Nest.of(stmt) if is_parallel(stmt) else None

    @staticmethod
    def of(stmt: Stmt) -> Nest:
        span, attrs, loops = stmt.span, ir.attrs_of(stmt), []
        while is_parallel(stmt):
            loops.append(stmt)
            stmt = stmt.body
        extents = tuple(ir.folded(loop.extent) for loop in loops)
        return Nest(tuple(ir.interned(loop.loop_var) for loop in loops), extents, stmt, span, attrs)

    @property
    def is_static(self) -> bool:
        return all(isinstance(extent, int) for extent in self.extents)

    @property
    def ranges(self) -> dict[Expr, Expr]:
        return dict(zip(self.vars, self.extents, strict=True))

    def with_body(self, body: Any) -> Nest:
        return dataclasses.replace(self, body=ir.seq(body))

    def with_ranges(self, ranges: Mapping[Expr, Expr], body: Any) -> Nest:
        return dataclasses.replace(self, vars=tuple(ranges), extents=tuple(ranges.values()), body=ir.seq(body))

    def covers(self, buffer: Buffer, indices: Iterable[Expr]) -> bool:
        """Whether these indices are the nest's own, and so name each element of the buffer once."""
        return ir.same(self.extents, ir.shape_of(buffer)) and ir.same(tuple(indices), self.vars)

    @property
    def whole_target(self) -> Buffer | None:
        """The buffer, if the body is one store that sets each of its elements."""
        is_whole = type(self.body) is ir.BufferStore and self.covers(self.body.buffer, self.body.indices)
        return self.body.buffer if is_whole else None

    def with_attrs(self, **attrs: Any) -> Nest:
        return dataclasses.replace(self, attrs=self.attrs | attrs)

    def to_stmt(self) -> Stmt:
        stmt = self.body
        for dim in reversed(range(len(self.vars))):
            attrs = {} if dim else self.attrs
            stmt = ir.loop(self.vars[dim], self.extents[dim], stmt, ir.ForKind.PARALLEL, self.span, **attrs)
        return stmt


def parallel(extents: Sequence[Expr], body: Callable[..., Any], span: Span = None, **attrs: Any) -> Stmt:
    return Nest.build(extents, body, span, **attrs).to_stmt()


def is_parallel(stmt: Stmt) -> bool:
    return type(stmt) is ir.For and stmt.kind == ir.ForKind.PARALLEL


def is_collective(stmt: Stmt) -> bool:
    """Whether `stmt` is a tile operation or a parallel loop."""
    op = ops.tile_op(stmt)
    return is_parallel(stmt) if op is None else op.is_collective


def holds_collective(stmt: Stmt) -> bool:
    return any(map(is_collective, walk.substatements(stmt)))


def direct_effects(stmt: Stmt) -> Effects:
    """`own_effects`, with a parallel loop as one statement."""
    return effects_of(stmt) if is_parallel(stmt) else own_effects(stmt)


def window_of(buffer: Buffer, indices: Sequence[Expr], nest: Nest, facts: Facts) -> Region | None:
    """The region that the indices sweep, if each of the nest's variables steps one dim, in order."""
    starts, extents, order = [], [], []
    for index in indices:
        form = facts.affine(index, nest.vars)
        if form is None or any(slope not in (0, 1) for slope in form[1]) or sum(form[1]) > 1:
            return None
        starts.append(form[0])
        order += [form[1].index(1)] if 1 in form[1] else []
        extents.append(nest.extents[order[-1]] if 1 in form[1] else 1)
    swept = [dim for dim, extent in enumerate(nest.extents) if ir.static(extent) != 1]
    return Region(buffer, tuple(starts), tuple(extents)) if order == swept else None
