"""Reducers: updates go to partial results, which are combined before the reducer is next used.

`defer_updates` runs first, so that no other pass takes an update for an access to a fragment.
`place_partials` runs once the loops have layouts, and gives each update registers that its thread holds.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilelang.cuda.analysis.contiguity import Contiguity
from tilelang.cuda.analysis.ownership import Use, static_loops
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.expand.shape_loops import without_dead_bindings
from tilelang.cuda.layouts.shared_layouts import in_rows
from tilelang.cuda.memory.barriers import can_synchronise
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nest import Nest, holds_collective, is_parallel, parallel
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout import FragmentLayout
from tilelang.layout.spread import spread
from tilelang.transform.context import Context
from tilelang.transform.reducers import single_use_values, update_term

_UPDATE = "update_reducer"
_MAX_PARTIALS = 128  # Registers per thread. Beyond this, updates are atomics on shared memory.


@dataclass(frozen=True, eq=False)
class Finalize(ops.TileOp):
    """Combine the partial results into the reducer, and start them again."""

    names = ("finalize_partials",)
    reducer: Region
    number: int
    restarts: bool = True
    """False where another group has yet to take the same partial results."""
    is_carried: bool = False
    """Whether only an earlier iteration can have left partial results. In the first, the reducer may be unwritten."""

    def accesses(self) -> list[Access]:
        found = [self.reducer.read(), self.reducer.write()]
        return found[::-1] if self.is_carried else found


def defer_updates(kernel: Kernel, context: Any) -> None:
    for number, (reducer, operator) in enumerate(kernel.reducers.items()):
        deferrer = _Deferrer(kernel, reducer, operator, number)
        kernel.body = ir.seq(deferrer.finalized(deferrer.deferred(kernel.body), False)[0])


def updates_in(root: Stmt) -> list[Stmt]:
    return walk.calls(root, _UPDATE)


def _number(update: Stmt) -> int:
    return ir.call_attrs(update.value)["number"]


def without_updates(root: Stmt) -> Stmt:
    return walk.rewrite_statements(root, lambda stmt: [] if ir.call_name(stmt) == _UPDATE else None)


def renumbered(root: Stmt, numbers: Mapping[int, int]) -> Stmt:
    """`root` updating and finalizing the partial results of other reducers."""

    def visit(stmt: Stmt) -> Stmt | None:
        op = ops.tile_op(stmt)
        if isinstance(op, Finalize) and op.number in numbers:
            return op.replace(number=numbers[op.number]).to_stmt()
        if ir.call_name(stmt) == _UPDATE and _number(stmt) in numbers:
            return ir.invoke(_UPDATE, *stmt.value.args, number=numbers[_number(stmt)], span=stmt.span)
        return None

    return walk.rewrite_statements(root, visit)


class _Deferrer:
    def __init__(self, kernel: Kernel, reducer: Buffer, operator: str, number: int) -> None:
        self.kernel, self.reducer, self.operator, self.number = kernel, reducer, operator, number
        self.uniformity = Uniformity(kernel)
        self.old_values = single_use_values(kernel.body, {reducer})

    def touches(self, stmt: Stmt) -> bool:
        return self.reducer in self.kernel.storages(effects_of(stmt).touched)

    def update(self, stmt: Stmt) -> Stmt | None:
        if type(stmt) is not ir.BufferStore or not stmt.buffer.same_as(self.reducer):
            return None
        term = update_term(
            self.operator, walk.substitute(stmt.value, self.old_values), ir.load(self.reducer, stmt.indices)
        )
        return None if term is None else ir.invoke(_UPDATE, term, *stmt.indices, number=self.number, span=stmt.span)

    def deferred(self, root: Stmt) -> Stmt:
        """Defer the updates in parallel loops, and those that differ between threads. The others happen once."""

        def visit(stmt: Stmt) -> Stmt | None:
            if not self.touches(stmt):
                return stmt
            if not is_parallel(stmt) and (holds_collective(stmt) or not self.uniformity.diverges(stmt)):
                return None
            found = without_dead_bindings(walk.rewrite_statements(stmt, self.update))
            return stmt if self.touches(found) or type(stmt) is ir.Bind else found

        return walk.rewrite_statements(root, visit)

    def is_updated(self, stmt: Stmt) -> bool:
        return any(_number(update) == self.number for update in updates_in(stmt))

    def finalized(self, body: Stmt, is_pending: bool) -> tuple[list[Stmt], bool]:
        """`body` with a `Finalize` before each use that may follow an update, and whether one may be left over."""
        result, is_carried = [], is_pending
        for stmt in ir.statements(body):
            touches, updates = self.touches(stmt), self.is_updated(stmt)
            finalize = Finalize(Region.whole(self.reducer), self.number, span=stmt.span)
            if touches and is_pending:
                result.append(finalize.replace(is_carried=is_carried).to_stmt())
                is_pending = False
            if touches and updates:
                sides = [self.finalized(child, False) for child in walk.children(stmt)]
                if ir.is_loop(stmt) and (sides[0][1] or walk.leaves_early(stmt.body)):
                    again = self.finalized(stmt.body, True)[0]
                    is_tested = self.reducer in expression_effects(*walk.own_expressions(stmt)).reads
                    sides = [(walk.ending_with(again, [finalize.to_stmt()]) if is_tested else again, True)]
                stmt = walk.rebuild(stmt, bodies=[side for side, _ in sides])
                updates = any(is_left for _, is_left in sides)
            is_pending, is_carried = is_pending or updates, is_carried and not (touches or updates)
            result.append(stmt)
        return result, is_pending


def place_partials(kernel: Kernel, context: Context) -> None:
    if kernel.reducers:
        _Placer(kernel, context).run()


class _Placer:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context = kernel, context
        self.reducers = list(kernel.reducers.items())
        self.counters = static_loops(kernel.body)
        self.contiguity = Contiguity(kernel, context, kernel.facts())
        self.finalizers: dict[int, set[Group]] = defaultdict(set)
        self.partials: dict[int, dict[FragmentLayout | None, Buffer]] = defaultdict(dict)
        """For each reducer, its partial results by layout. Those under None are in shared memory."""

    def run(self) -> None:
        kernel = self.kernel
        for stmt, group in statements_by_group(kernel.body, kernel.all_threads):
            if isinstance(op := ops.tile_op(stmt), Finalize):
                self.finalizers[op.number].add(group)
        kernel.rewrite_in_groups(self.place)
        kernel.rewrite_ops(Finalize, self.finalize)
        starts = []
        for number, partials in self.partials.items():
            for layout, partial in partials.items():
                group = kernel.all_threads if layout is None else next(iter(self.finalizers[number]))
                start = self.restart(number, partial, kernel.span)
                starts.append(start if group == kernel.all_threads else group.run(start))
        kernel.body = ir.seq(starts, kernel.body)

    def place(self, stmt: Stmt, group: Group) -> Stmt | None:
        nest = Nest.match(stmt)
        if ir.call_name(stmt) == _UPDATE:
            return self.lowered(stmt, None, group)
        if nest is None or not updates_in(stmt):
            return nest and stmt
        if "layout" not in nest.attrs and nest.is_static and math.prod(nest.extents) <= _MAX_PARTIALS * group.count:
            nest = nest.with_attrs(layout=spread(nest.extents, group.count, self.contiguity.vectors([nest])))
        body = walk.rewrite_statements(
            nest.body, lambda inner: self.lowered(inner, nest, group) if ir.call_name(inner) == _UPDATE else None
        )
        return nest.with_body(body).to_stmt()

    def layout_for(self, update: Stmt, nest: Nest | None, group: Group) -> FragmentLayout | None:
        """A layout in which each thread has a register for every element that it updates."""
        reducer, indices = self.reducers[_number(update)][0], tuple(update.value.args)[1:]
        has_barrier = group == self.kernel.all_threads or can_synchronise(group)
        if self.finalizers[_number(update)] != {group} or not has_barrier:
            return None
        layout = FragmentLayout.replicated(ir.shape_of(reducer), group.count)
        if nest is not None and "layout" in nest.attrs:
            use = Use(nest, reducer, indices, False, self.counters)
            pushed = use.pushed(nest.attrs["layout"])
            layout = pushed if pushed is not None and use.fits(nest.attrs["layout"], pushed) else layout
        return layout if layout.registers <= _MAX_PARTIALS else None

    def lowered(self, update: Stmt, nest: Nest | None, group: Group) -> Stmt:
        number, span, (term, *indices) = _number(update), update.span, update.value.args
        if not self.finalizers[number]:
            return ir.seq()  # Nothing reads the result.
        (reducer, operator), layout = self.reducers[number], self.layout_for(update, nest, group)
        partials, name, dtype = self.partials[number], f"{reducer.name}_partial", ir.dtype_of(term)
        self.context.decide(span, "reducer: " + ("atomics on shared memory" if layout is None else "in registers"))
        if layout is None:
            if layout not in partials:
                partials[None] = table = self.kernel.allocate(name, ir.shape_of(reducer), dtype, ir.SHARED)
                self.kernel.layouts[table] = in_rows(table)
            element = ir.load(partials[None], indices)
            return ir.Evaluate(ops.atomic("add" if operator == "sum" else operator, element, term), span)
        if layout not in partials:
            apart = layout.with_dim(layout.replica_modes)
            partials[layout] = self.kernel.allocate(name, apart.shape, dtype, ir.PARTIAL, apart)
        element = ir.load(partials[layout], [*indices, 0])
        stmt = ir.store(element.source, element.indices, ops.combine(operator, element, term), span)
        if nest is None or "layout" not in nest.attrs:
            return stmt
        offset = nest.attrs["layout"].replica_offset(self.kernel.thread_var - group.start)
        return ir.when(ir.equals(offset, 0), stmt, span=span)

    def restart(self, number: int, partial: Buffer, span: Span) -> Stmt:
        neutral = ops.identity(self.reducers[number][1], ir.dtype_of(partial))
        attrs = {} if ir.space_of(partial) == ir.SHARED else {"layout": self.kernel.layouts[partial]}
        return parallel(ir.shape_of(partial), lambda *at: ir.store(partial, at, neutral, span), span, **attrs)

    def finalize(self, op: Finalize, group: Group) -> list[Stmt]:
        reducer, operator, span, result = op.reducer.buffer, self.reducers[op.number][1], op.span, []
        shape = ir.shape_of(reducer)
        for layout, partial in self.partials[op.number].items():
            total, dtype = partial, ir.dtype_of(partial)
            if layout is not None:
                total = self.kernel.allocate(f"{reducer.name}_total", shape, dtype, ir.FRAGMENT, layout)
                join = ops.Reduce(Region.whole(partial), Region.whole(total), operator, len(shape), span=span)
                result.append(join.to_stmt())

            def combine(*at: Expr, total: Buffer = total) -> Stmt:
                old = ir.cast(ir.load(reducer, at), ir.dtype_of(total))
                return ir.store(reducer, at, ops.combine(operator, old, ir.load(total, at)), span)

            result.append(parallel(shape, combine, span, layout=self.kernel.layouts[reducer]))
            result += [self.restart(op.number, partial, span)] if op.restarts else []
        return result
