"""The axes of a block's tiles: which of their sizes the program's meaning does not depend on.

Buffer dims and parallel loops that pair up element by element form an axis. Say that an index `v` steps through tiles
of `size` along it, and that the program only ever uses `v * size + offset`. Then it is a program over those positions,
and any other size cuts them into tiles as well:

    for i, j in T.Parallel(128, 64):               for i, j in T.Parallel(192, 64):
        acc[i, j] += bias[v * 128 + i]      ->         acc[i, j] += bias[v * 192 + i]
    T.copy(acc, C[v * 128, 0])                     T.copy(acc, C[v * 192, 0])
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, expression_effects, own_effects
from tilelang.ir.facts import INDEX_TYPES, Facts, is_index
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, direct_effects, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region

Member = Any
"""(on-chip buffer, dim), (statement, field, dim) for a window of a tensor, or a parallel loop's index."""
_FIXED = "fixed"
"""The member of every axis whose size matters."""
_MAX_INLINED = 32  # Nodes of a named index.


def resizing_obstacle(kernel: Kernel) -> str:
    """Why the program may depend on which thread or block has which element, or ""."""
    effects, stmts = effects_of(kernel.body), list(walk.substatements(kernel.body))
    known = ops.Copy | ops.Fill | ops.Gemm | ops.Reduce | ops.Scan | None
    hints = [ir.attrs_of(stmt) for stmt in stmts if type(stmt) is ir.For]
    if (
        kernel.thread_var in walk.variables(kernel.body)
        or kernel.has_groups
        or any(ir.space_of(buffer) == ir.LOCAL for buffer in effects.touched)
        or any(op and not op.is_collective for op in map(ops.tile_op, stmts))
        or any(map(_is_atomic_of_each_thread, kernel.outer_statements()))
    ):
        return "the program deals in single threads"
    if effects.has(~Effect.MEMORY) or kernel.prelude or any(a.by_pointer and not a.atomic for a in effects.accesses):
        return "the program prints, asserts, synchronises or calls external code"
    if (
        any((kernel.layouts, kernel.tensor_layouts, kernel.cluster, kernel.min_blocks))
        or any(key.endswith("layout") for attrs in hints for key in attrs)
        or any(getattr(ops.tile_op(stmt), "loop_layout", None) for stmt in stmts)
    ):
        return "the program states layouts or how it is launched"
    if (
        kernel.views
        or kernel.safe_values
        or kernel.reducers
        or not all(isinstance(ops.tile_op(s), known) for s in stmts)
    ):
        return "the program has views, safe values, reducers or other operations"
    return "its tensors may overlap" if kernel.tensors_may_overlap else ""


def _is_atomic_of_each_thread(stmt: Stmt) -> bool:
    return any(access.atomic and access.region is None for access in own_effects(stmt).accesses)


def with_indices_inlined(body: Stmt) -> Stmt:
    """`body` without the names of short index expressions, so that a position is seen whole where it is used."""

    def is_short(_: Expr, value: Expr) -> bool:
        is_small = len(list(walk.subexpressions(value))) <= _MAX_INLINED
        return is_small and ir.dtype_of(value) in INDEX_TYPES and is_index(value)

    values = walk.named_values(body, is_short)
    body = walk.rewrite_statements(body, lambda stmt: [] if type(stmt) is ir.Bind and stmt.var in values else None)
    return walk.substitute(body, values)


@dataclass(frozen=True, eq=False)
class Use:
    """A statement's access to a tensor. Along an axis, dim `dim` of it is at `start + position`."""

    tensor: Buffer
    is_write: bool
    dim: int | None = None
    start: Expr = 0


@dataclass(frozen=True, eq=False)
class Axis:
    members: frozenset[Member]
    size: int
    step: Expr | None
    """The index that steps through its tiles. None if one tile holds all its positions."""
    uses: tuple[Use, ...]
    is_combined: bool
    """Whether a gemm, a reduction or a scan runs along it."""
    may_overrun: bool
    """Whether computing positions that the program does not have can do no harm but by their stores."""

    def dim_of(self, buffer: Buffer) -> int | None:
        return next((dim for dim in range(len(ir.shape_of(buffer))) if (buffer, dim) in self.members), None)

    def reach(self, is_write: bool) -> int | None:
        """From which position on all the stores, or all the loads, are outside their tensors. None if not known."""
        uses = [use for use in self.uses if use.is_write == is_write and use.dim is not None]
        ends = [ir.static(ir.shape_of(use.tensor)[use.dim] - use.start) for use in uses if use.dim is not None]
        return max(filter(None, ends), default=None) if self.may_overrun and None not in ends else None


class TileAxes:
    """Needs a kernel without a `resizing_obstacle`, whose tile operations are as the program wrote them."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.facts = kernel, kernel.facts()
        self.stmts = kernel.outer_statements()
        self._classes: dict[Member, set[Member]] = {}
        self._sizes: dict[Member, Expr] = {}
        self._combined: dict[Stmt, Member] = {}
        for stmt in self.stmts:
            self._pair_up(stmt)

    def _join(self, *members: Member) -> None:
        largest, *others = sorted((self._classes.setdefault(item, {item}) for item in members), key=len, reverse=True)
        for other in others:
            if other is not largest:
                largest |= other
                self._classes |= dict.fromkeys(other, largest)

    def _member(self, stmt: Stmt, field: str, region: Region, dim: int) -> Member:
        member = (stmt, field, dim) if region.space == ir.GLOBAL else (region.buffer, dim)
        is_whole = ir.same((region.starts[dim], region.extents[dim]), (0, ir.shape_of(region.buffer)[dim]))
        self._sizes[member] = region.extents[dim]
        self._join(member, _FIXED if region.steps or not (is_whole or region.space == ir.GLOBAL) else member)
        return member

    def _pair_up(self, stmt: Stmt) -> None:
        op, nest = ops.tile_op(stmt), Nest.match(stmt)
        self._sizes |= nest.ranges if nest else {}
        for access in direct_effects(stmt).accesses:
            for dim, index in enumerate(access.indices or () if ir.space_of(access.buffer) != ir.GLOBAL else ()):
                self._sizes[access.buffer, dim] = ir.shape_of(access.buffer)[dim]
                loops = walk.variables(index) & set(nest.vars if nest else ())
                self._join((access.buffer, dim), *loops, *([] if loops and type(index) is ir.Var else [_FIXED]))
        dims = {
            field: [self._member(stmt, field, region, dim) for dim in range(len(region.extents))]
            for field, region in _regions(op)
        }
        pairs: list[tuple[Member, ...]] = []
        if isinstance(op, ops.Gemm):
            a, b, c = ([dims[field][dim] for dim in op.matrix_axes(getattr(op, field))] for field in "abc")
            (m, k), (depth, n) = a[::-1] if op.transpose_a else a, b[::-1] if op.transpose_b else b
            pairs = [(m, c[0]), (n, c[1]), (k, depth)]
            self._combined[stmt] = k
        elif isinstance(op, ops.Copy | ops.Combining):
            self._combined |= {stmt: dims["src"][op.dim]} if isinstance(op, ops.Combining) else {}
            kept = [dim for dim in op.src.axes if not (isinstance(op, ops.Reduce) and dim == op.dim)]
            pairs = [(dims["src"][a], dims["dst"][b]) for a, b in zip(kept, op.dst.axes, strict=False)]
            pairs += [(_FIXED, *dims["src"], *dims["dst"])] if len(kept) != len(op.dst.axes) else []
        for pair in pairs:
            self._join(*pair)

    def along(self, buffer: Buffer, dim: int, step: Expr | None) -> Axis | None:
        """The axis of a buffer's dim, if its size is free. All that depends on `step` is part of it."""
        own = self._classes.get((buffer, dim), set())
        seeds = [(buffer, dim), *(self._stepped_by(step, own) if step is not None else ())]
        members = frozenset().union(*(self._classes.get(seed, {seed}) for seed in seeds))
        size = ir.shape_of(buffer)[dim]
        if _FIXED in members or size == 1 or any(ir.static(self._sizes.get(item, size)) != size for item in members):
            return None
        owners = [item[:-1] for item in members if isinstance(item, tuple)]
        if len(set(owners)) != len(owners):
            return None
        axis = Axis(members, size, step, (), not members.isdisjoint(self._combined.values()), False)
        rewriter = _Repositioner(self.facts, axis, size, 0)
        try:
            uses = tuple(use for stmt in self.stmts for use in self.uses(stmt, axis))
            rewriter.statement(self.kernel.body, None)
        except _NotAPosition:
            return None
        written = {use.tensor for use in uses if use.is_write} & {use.tensor for use in uses if use.dim is not None}
        first = {use.tensor: use for use in reversed(uses)}
        # Positions that pass data through a tensor must stay in one block.
        for use in (use for use in uses if use.tensor in written):
            if use.dim != first[use.tensor].dim or not ir.same(use.start, first[use.tensor].start):
                return None
            if self._may_change(use.start) and not self.facts.is_multiple(use.start, size):
                return None
        return dataclasses.replace(axis, uses=uses, may_overrun=rewriter.slopes <= {1} and self._takes_any_data())

    def runs_along(self, stmt: Stmt, axis: Axis) -> bool:
        """Whether it is a gemm, a reduction or a scan that combines the axis's positions."""
        return self._combined.get(stmt) in axis.members

    def _may_change(self, start: Expr) -> bool:
        """Whether a statement may find another value each time that a block runs it."""
        reads = expression_effects(ir.as_expr(start)).reads
        return not (reads | walk.variables(ir.as_expr(start))).isdisjoint(self._changing)

    @cached_property
    def _changing(self) -> set[Expr]:
        loops = [stmt for stmt in self.stmts if type(stmt) in (ir.For, ir.While) and not is_parallel(stmt)]
        offsets = {var for nest in filter(None, map(Nest.match, self.stmts)) for var in nest.vars}
        return walk.defined_variables(ir.seq(loops)) - offsets | effects_of(self.kernel.body).writes

    def _stepped_by(self, step: Expr, known: set[Member]) -> Iterator[Member]:
        """The windows and the loops at positions from `step`, which buffers may not pair up with the `known` ones."""
        for stmt in self.stmts:
            for field, region in _regions(ops.tile_op(stmt)):
                stepped = (dim for dim, start in enumerate(region.starts) if step in walk.variables(ir.as_expr(start)))
                yield from ((stmt, field, dim) if region.space == ir.GLOBAL else _FIXED for dim in stepped)
            if (nest := Nest.match(stmt)) and known.isdisjoint(nest.vars) and step in walk.variables(nest.body):
                indices = (expr for expr in walk.expressions(nest.body) if type(expr) in (ir.Add, ir.Sub))
                forms = filter(None, (self.facts.affine(index, (step, *nest.vars)) for index in indices))
                for _, (slope, *slopes) in forms:
                    yield from (
                        v for v, own in zip(nest.vars, slopes, strict=True) if slope == own * nest.ranges[v] != 0
                    )

    def uses(self, stmt: Stmt, axis: Axis) -> Iterator[Use]:
        """Raises if a loop along the axis stores where its positions meet."""
        op, nest, steps = ops.tile_op(stmt), Nest.match(stmt), [] if axis.step is None else [axis.step]
        loops = [var for var in nest.vars if var in axis.members] if nest else []
        for field, region in (item for item in _regions(op) if item[1].space == ir.GLOBAL):
            dims = [dim for dim in range(len(region.starts)) if (stmt, field, dim) in axis.members]
            found = [(dim, walk.substitute(ir.as_expr(region.starts[dim]), dict.fromkeys(steps, 0))) for dim in dims]
            yield from (Use(region.buffer, field == "dst", dim, self.facts.simplify(start)) for dim, start in found)
            yield from [] if dims else [Use(region.buffer, field == "dst")]
        for access in direct_effects(stmt).accesses:
            is_tensor = ir.space_of(access.buffer) == ir.GLOBAL
            slopes = [1, *(axis.size if is_tensor else 0 for _ in steps)]
            forms = enumerate(self.facts.affine(index, [*loops, *steps]) for index in access.indices or ())
            found = [(dim, form[0]) for dim, form in forms if loops and form and form[1] == slopes]
            if len(loops) > 1 or (loops and access.is_write and not found):
                raise _NotAPosition
            if is_tensor and access.region is None:
                yield Use(access.buffer, access.is_write, *(found[0] if found else ()))

    def _takes_any_data(self) -> bool:
        """Whether no zero that a clipped load gives could become a divisor, an on-chip index or a loop's test."""
        if any(type(stmt) is ir.While for stmt in walk.substatements(self.kernel.body)):
            return False
        divides = any(map(walk.may_divide_by_zero, walk.expressions(self.kernel.body)))
        on_chip = (item for item in effects_of(self.kernel.body).accesses if ir.space_of(item.buffer) != ir.GLOBAL)
        indices = (index for access in on_chip for index in access.indices or ())
        return not divides and all(type(index) in (ir.Var, ir.IntImm) for index in indices)


def _regions(op: ops.TileOp | None) -> list[tuple[str, Region]]:
    return [(field, value) for field, value in (vars(op) if op else {}).items() if isinstance(value, Region)]


class _NotAPosition(Exception):
    """The program uses a tile's index, or an offset in the tile, by itself."""


class _Repositioner:
    """Rewrites each position along an axis as `tile * size + offset`, and the axis's extents as `size`."""

    def __init__(self, facts: Facts, axis: Axis, size: int, tile: Expr) -> None:
        self.facts, self.axis, self.size, self.tile = facts, axis, size, tile
        self.slopes: set[int] = set()
        """The factors that the program multiplies positions by."""

    def statement(self, stmt: Stmt, loop: Expr | None) -> Stmt:
        """`loop` is the index of the parallel loop along the axis, within one."""
        if (op := ops.tile_op(stmt)) is not None:
            scalars = {field: getattr(op, field) for field in op.scalars if getattr(op, field) is not None}
            changes = {field: self.expression(ir.as_expr(value), None) for field, value in scalars.items()}
            return op.replace(**changes, **{f: self.region(stmt, f, item) for f, item in _regions(op)}).to_stmt()
        if type(stmt) is ir.BufferStore:
            target = self.expression(ir.load(stmt.buffer, stmt.indices), loop)
            return ir.store(stmt.buffer, target.indices, self.expression(stmt.value, loop), stmt.span)
        if type(stmt) is ir.For and (var := stmt.loop_var) in self.axis.members:
            return walk.rebuild(stmt, [ir.const(self.size, ir.dtype_of(var))], [self.statement(stmt.body, var)])
        stmt = walk.map_children(stmt, lambda child: self.statement(child, loop))
        return walk.map_own_expressions(stmt, lambda expr: self.expression(expr, loop))

    def region(self, stmt: Stmt, field: str, region: Region) -> Region:
        starts, extents = [], []
        for dim, (start, extent) in enumerate(zip(region.starts, region.extents, strict=True)):
            if (stmt, field, dim) in self.axis.members:
                offset = ir.variable("offset", ir.dtype_of(start))
                start = self.facts.simplify(walk.substitute(self.expression(start + offset, offset), {offset: 0}))
            else:
                start = self.expression(start, None)
            is_along = not self.axis.members.isdisjoint([(stmt, field, dim), (region.buffer, dim)])
            starts.append(start)
            extents.append(self.size if is_along else self.expression(extent, None))
        return Region(region.buffer, tuple(starts), tuple(extents), region.steps)

    def expression(self, expr: Expr, loop: Expr | None) -> Expr:
        if isinstance(expr, int):
            return expr
        if type(expr) is ir.TensorLoad:
            dims, members = enumerate(expr.indices), self.axis.members
            indices = [at if (expr.source, dim) in members else self.expression(at, loop) for dim, at in dims]
            return ir.load(expr.source, indices)
        variables = [var for var in (loop, self.axis.step) if var is not None]
        if ir.dtype_of(expr) in INDEX_TYPES and loop is not None and not walk.variables(expr).isdisjoint(variables):
            form = self.facts.affine(expr, variables)
            if form is not None and (self.axis.step is None or form[1][1] == form[1][0] * self.axis.size):
                slope, dtype = form[1][0], ir.dtype_of(expr)
                self.slopes.add(slope)
                position = ir.cast(self.tile, dtype) * self.size + ir.cast(loop, dtype)
                return ir.cast(self.expression(form[0], None), dtype) + position * slope
        if type(expr) is ir.Var and expr in set(variables):
            raise _NotAPosition
        return walk.map_operands(expr, lambda operand: self.expression(operand, loop))


def resize(axes: TileAxes, axis: Axis, size: int, tile: Expr) -> dict[Buffer, Buffer]:
    """Edit the kernel, so that it works on the `size` positions from `tile * size`. Gives the new buffers by the old.

    The caller sets the number of tiles, and joins up what runs along the axis. `axes` is outdated afterwards.
    """
    kernel, new = axes.kernel, {}
    for buffer in kernel.buffers:
        if (along := axis.dim_of(buffer)) is not None:
            shape = [size if dim == along else extent for dim, extent in enumerate(ir.shape_of(buffer))]
            new[buffer] = ir.new_buffer(buffer.name, shape, ir.dtype_of(buffer), ir.scope_of(buffer))
    kernel.body = walk.replace_buffers(_Repositioner(axes.facts, axis, size, tile).statement(kernel.body, None), new)
    kernel.buffers = [new.get(buffer, buffer) for buffer in kernel.buffers]
    kernel.stagings = tuple(new.get(buffer, buffer) for buffer in kernel.stagings)
    kernel.own_buffers = frozenset(new.get(buffer, buffer) for buffer in kernel.own_buffers)
    kernel.declared_at = {new.get(buffer, buffer): span for buffer, span in kernel.declared_at.items()}
    return new
