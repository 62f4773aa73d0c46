"""Where a statement needs a fragment's elements in other threads, pass them through shared memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from tilelang.cuda.analysis.ownership import fragment_uses, misfits, static_loops
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.layouts.subtile_exchange import by_shuffles, share_copies
from tilelang.cuda.threads.own_shares import verify_own_shares
from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nest import Nest, direct_effects, holds_collective, is_collective, parallel, window_of
from tilelang.ir.nodes import Buffer, Span, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout import FragmentLayout, SharedLayout
from tilelang.transform.context import Context

_MEMORIES = ir.GLOBAL, ir.SHARED


def stage_fragments(kernel: Kernel, context: Context) -> None:
    stager = _Stager(kernel, context)
    kernel.rewrite_in_groups(stager.visit)
    verify_own_shares(kernel)
    if stager.subtile_copies and not kernel.has_groups:
        share_copies(kernel, stager.subtile_copies)


def copy_loop(src: Buffer, dst: Buffer, layout: FragmentLayout, span: Span) -> Stmt:
    return parallel(layout.shape, lambda *at: ir.store(dst, at, ir.load(src, at), span), span, layout=layout)


class _Stager:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel = kernel
        self.context, self.facts = context, kernel.facts()
        self.counters = static_loops(kernel.body)
        self.homes: dict[Buffer, Group] = {}
        self.writers: dict[Buffer, set[Group]] = defaultdict(set)
        self.subtile_copies: dict[Stmt, tuple[Buffer, Buffer]] = {}
        for stmt, group in statements_by_group(kernel.body, kernel.all_threads):
            effects = direct_effects(stmt)
            self.homes |= dict.fromkeys(effects.touched if is_collective(stmt) else (), group)
            for buffer in effects.writes:
                self.writers[buffer].add(group)

    @cached_property
    def uniformity(self) -> Uniformity:
        return Uniformity(self.kernel)

    def visit(self, stmt: Stmt, group: Group) -> Any:
        nest, op = Nest.match(stmt), ops.tile_op(stmt)
        if nest is not None:
            return self.loop(stmt) if "layout" in nest.attrs else stmt
        if isinstance(op, ops.Gemm):
            return self.gemm(op)
        # A jump would skip the copy back into registers.
        may_jump = type(stmt) is ir.IfThenElse and walk.leaves_early(stmt)
        is_compound = holds_collective(stmt) or (may_jump and not self.uniformity.diverges(stmt))
        effects = own_effects(stmt) if is_compound else effects_of(stmt)
        # Outside parallel loops every thread may ask for any element.
        indexed = dict.fromkeys(access.buffer for access in effects.accesses if access.indices is not None)
        parts = [(stmt, group)] if is_compound else statements_by_group(stmt, group)
        made = ((access, threads) for part, threads in parts for access in own_effects(part).accesses)
        missed = {access.buffer for access, threads in made if self.misses_home(access, threads)}
        spread = [
            buffer
            for buffer in filter(ir.is_tile_fragment, indexed)
            if buffer in missed or not self.is_at_hand(buffer, buffer in effects.writes, group)
        ]
        return self.staged(stmt, spread, group, is_compound) if spread else None if is_compound else stmt

    def misses_home(self, access: Access, threads: Group) -> bool:
        """Whether threads outside a fragment's home would keep a store to themselves, or read without the home's."""
        fragment, home = access.buffer, self.homes.get(access.buffer, threads)
        if not ir.is_tile_fragment(fragment) or home.contains(threads) or fragment in self.uniformity.private:
            return False
        if access.is_write:
            return not threads.meets(home)
        return not all(writers.contains(threads) for writers in self.writers[fragment])

    def home(self, fragment: Buffer, group: Group) -> Group | None:
        """The threads that hold a fragment, if they are all in this group."""
        home = self.homes.get(fragment, group)
        return home if group.contains(home) and self.kernel.layouts[fragment].threads == home.count else None

    def is_at_hand(self, fragment: Buffer, is_written: bool, group: Group) -> bool:
        """Whether each thread can use its own registers for any element."""
        layout = self.kernel.layouts[fragment]
        if layout.replicas < layout.threads:
            return False
        has_holders = layout.threads > 1 and self.home(fragment, group) is not None
        is_scattered = is_written and has_holders and fragment in self.uniformity.scattered
        return not is_scattered or fragment in self.uniformity.private

    def staged(self, stmt: Stmt, fragments: list[Buffer], group: Group, is_compound: bool) -> list[Stmt]:
        written = [fragment for fragment in fragments if fragment in effects_of(stmt).writes]
        inside = partial(walk.rewrite_statements, rewrite=partial(self.visit, group=group))
        if written and is_compound and type(stmt) is ir.While:
            leave = ir.when(ir.negate(stmt.condition), ir.Break(stmt.span), span=stmt.span)
            return [ir.While(ir.as_expr(True), inside(ir.seq(leave, stmt.body)), stmt.span)]
        if written and not is_compound and walk.leaves_early(stmt):
            message = (
                f"Threads that write to the fragment `{written[0].name}` here may leave the loop at different times"
            )
            raise UnsupportedError(message, ir.location_of(stmt), "Make it a T.alloc_shared.")
        if any(self.home(fragment, group) is None for fragment in fragments):
            message = f"These threads read elements of `{fragments[0].name}` that other threads hold"
            raise UnsupportedError(message, ir.location_of(stmt), "Copy the fragment to shared memory first.")
        copies = self.shared_copies(fragments, stmt.span)

        def moved(fragment: Buffer, src: Buffer, dst: Buffer) -> Stmt:
            loop, home = copy_loop(src, dst, self.kernel.layouts[fragment], stmt.span), self.homes.get(fragment, group)
            return loop if home == group else home.run(loop, stmt.span)

        loads = [moved(fragment, fragment, copy) for fragment, copy in copies.items()]
        if not is_compound:
            stores = [moved(fragment, copies[fragment], fragment) for fragment in written]
            return [*loads, walk.replace_buffers(self.stored_once(stmt, set(written), group), copies), *stores]
        head = walk.map_own_expressions(stmt, lambda expr: walk.replace_buffers(expr, copies))
        return [*loads, walk.map_children(head, inside)]

    def stored_once(self, stmt: Stmt, fragments: set[Buffer], group: Group) -> Stmt:
        """Where all threads would make the same stores to these fragments, the first one does."""
        effects = effects_of(stmt)
        if not effects.writes & fragments or self.uniformity.diverges(stmt):
            return stmt
        is_only_that = effects.writes <= fragments and not effects.opaque and not walk.leaves_early(stmt)
        inner = list(walk.substatements(stmt))
        is_one_piece = type(stmt) is not ir.SeqStmt and not any(map(Group.match, inner))
        if is_only_that and is_one_piece and not any(map(self.uniformity.diverges, inner)):
            return Group(group.start, 1).run(stmt, stmt.span)
        return walk.map_children(stmt, lambda child: self.stored_once(child, fragments, Group.match(stmt) or group))

    def shared_copies(self, fragments: Sequence[Buffer], span: Span) -> dict[Buffer, Buffer]:
        copies = {}
        for fragment in fragments:
            name, shape, dtype = fragment.name, ir.shape_of(fragment), ir.dtype_of(fragment)
            self.context.decide(span, f"`{name}` goes through shared memory, as other threads hold the elements needed")
            has_whole_rows = len(shape) > 1 and shape[-2] % 8 == 0
            layout = (SharedLayout.swizzled if has_whole_rows else SharedLayout)(shape, dtypes.bits(dtype))
            copies[fragment] = self.kernel.allocate(f"{name}_staged", shape, dtype, ir.SHARED, layout)
            self.kernel.declared_at[copies[fragment]] = span
        return copies

    def loop(self, stmt: Stmt) -> list[Stmt]:
        nest = Nest.of(stmt)
        fragments = misfits(nest, fragment_uses(nest, self.counters), nest.attrs["layout"], self.kernel)
        if not fragments:
            return [stmt]
        if (whole := self.over_whole(nest, fragments[0])) is not None:
            return [whole.to_stmt()]
        sources = [item for item in fragments if nest.attrs.get("leads") and item not in effects_of(stmt).writes]
        for source in () if self.kernel.has_groups else sources:
            if loops := by_shuffles(self.kernel, nest, source):
                self.context.decide(stmt.span, f"`{source.name}`: sub-tiles by shuffles")
                return [*loops[:-1], *self.loop(loops[-1])]
        copies, before, after = self.shared_copies(fragments, stmt.span), [], []
        for fragment, copy in copies.items():
            layout = self.kernel.layouts[fragment]
            is_overwritten = fragment.same_as(nest.whole_target) and fragment not in effects_of(nest.body).reads
            before += [] if is_overwritten else [copy_loop(fragment, copy, layout, stmt.span)]
            after += [copy_loop(copy, fragment, layout, stmt.span)] if fragment in effects_of(stmt).writes else []
            self.subtile_copies |= {before[-1]: (fragment, copy)} if fragment in set(sources) else {}
        # Writing to shared memory can forbid replicas from running, which may unsettle the other fragments.
        return [*before, *self.loop(walk.replace_buffers(stmt, copies)), *after]

    def over_whole(self, nest: Nest, fragment: Buffer) -> Nest | None:
        """A loop that only updates a rectangle of a fragment, as one in which each element's holder does that."""
        effects, layout = effects_of(nest.body), self.kernel.layouts[fragment]
        first, *_ = accesses = [access for access in effects.accesses if ir.space_of(access.buffer) not in _MEMORIES]
        if effects.opaque or effects.writes != {fragment} or "preferred_layout" in nest.attrs or first.indices is None:
            return None
        if not all(access.buffer.same_as(fragment) and ir.same(access.indices, first.indices) for access in accesses):
            return None
        window = window_of(fragment, first.indices, nest, self.facts)
        if window is None or len(window.axes) != len(layout.shape) or layout.threads != nest.attrs["layout"].threads:
            return None
        starts = [ir.static(start) for start in window.starts]
        if None in starts:
            return None
        whole = Nest.build(layout.shape, lambda *_: None, nest.span, **nest.attrs | {"layout": layout})
        dims = list(zip(whole.vars, starts, nest.extents, strict=True))
        inside = ir.all_of(test for var, start, extent in dims for test in (var >= start, var < start + extent))
        body = walk.substitute(nest.body, {nest.vars[dim]: var - start for dim, (var, start, _) in enumerate(dims)})
        body = walk.redirect_elements(body, lambda held, _: (held, whole.vars) if held.same_as(fragment) else None)
        return whole.with_body(ir.when(inside, body, span=nest.span))

    def gemm(self, op: ops.Gemm) -> list[Stmt]:
        before, after = [], []
        for name, layout in (("a", op.plan.a_layout), ("c", op.plan.c_layout)):
            region = getattr(op, name)
            if region.space != ir.FRAGMENT or self.kernel.layouts[region.buffer] == layout:
                continue
            label = f"{region.buffer.name}_operand"
            moved = self.kernel.allocate(label, layout.shape, region.dtype, ir.FRAGMENT, layout)
            if name == "a" or ir.static(op.clear) != 1:
                before += self.loop(copy_loop(region.buffer, moved, layout, op.span))
            if name == "c":
                after += self.loop(copy_loop(moved, region.buffer, self.kernel.layouts[region.buffer], op.span))
            op = op.replace(**{name: Region.whole(moved)}, is_async=op.is_async and name == "a")
        return [*before, op.to_stmt(), *after]
