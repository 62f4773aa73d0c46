"""Give each fragment a home: the smallest group that does tile operations on it, or a copy in each such group.

Needs thread groups. Afterwards a tile operation on a fragment runs in that fragment's home, and in no wider group.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tilelang.cuda.expand.reducers import Finalize, renumbered, updates_in, without_updates
from tilelang.errors import LanguageError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import Effects, effects_of, own_effects
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nest import direct_effects, holds_collective, is_collective
from tilelang.ir.nodes import Buffer, Stmt

_HINT = "Pass the data through shared memory."


def assign_homes(kernel: Kernel) -> None:
    homes: dict[Buffer, set[Group]] = defaultdict(set)
    pooled: set[int] = set()  # The reducers whose partial results come from outside the home that takes them.
    readers: dict[Buffer, set[Group]] = defaultdict(set)  # In per-thread code.
    writers: dict[Buffer, set[Group | None]] = defaultdict(set)  # None stands for per-thread code.
    for stmt, group in statements_by_group(kernel.body, kernel.all_threads):
        for storage in kernel.storages(direct_effects(stmt).writes):
            writers[storage].add(group if is_collective(stmt) else None)

    def note(stmt: Stmt, group: Group) -> Any:
        if is_collective(stmt):
            for fragment in _fragments(effects_of(stmt), kernel):
                homes[fragment].add(group)
            return stmt
        for fragment in _fragments(own_effects(stmt), kernel) & kernel.storages(own_effects(stmt).reads):
            readers[fragment].add(group)
        return None

    def narrow(stmt: Stmt, group: Group) -> Any:
        if not is_collective(stmt):
            return None
        fragments, op = _fragments(effects_of(stmt), kernel), ops.tile_op(stmt)
        inner = {home for fragment in fragments for home in _smallest(homes[fragment]) if group.contains(home)}
        narrower = _in_order(inner - {group})
        parts = [stmt] * len(narrower)
        spaces = {ir.space_of(buffer) for buffer in effects_of(stmt).writes}
        if narrower and isinstance(op, Finalize):
            pooled.add(op.number)
            parts[:-1] = [op.replace(restarts=False).to_stmt()] * (len(narrower) - 1)
        elif len(narrower) > 1 and (spaces - {ir.FRAGMENT} or updates_in(stmt)):
            # If only the whole group wrote them, all copies are alike and one home can do this for the rest.
            are_alike = all(writer.contains(group) for item in fragments for writer in writers[item] if writer)
            if spaces == {ir.FRAGMENT}:
                parts[1:] = [without_updates(stmt)] * (len(narrower) - 1)
            else:
                narrower = [home for home in narrower if all(home in homes[fragment] for fragment in fragments)][:1]
            if spaces > {ir.FRAGMENT} or not are_alike or not narrower:
                message = "This mixes fragments that live in the registers of different thread groups"
                raise LanguageError(message, ir.location_of(stmt), _HINT)
        pairs = zip(narrower, parts, strict=False)
        return [home.run(walk.with_fresh_variables(part), stmt.span) for home, part in pairs] or stmt

    while True:
        homes.clear()
        kernel.rewrite_in_groups(note)
        for fragment, groups in homes.items():
            # A group that only reads single elements needs a copy too, if no home shares a thread with it.
            for reader in sorted(readers[fragment], key=lambda reader: (-reader.count, reader.start)):
                if not any(home.meets(reader) for home in _smallest(groups)):
                    groups.add(reader)
        if all(set(_smallest(groups)) == groups for groups in homes.values()):
            break
        kernel.rewrite_in_groups(narrow)
    if several := {fragment: _in_order(groups) for fragment, groups in homes.items() if len(groups) > 1}:
        apart = {storage for storage, groups in writers.items() if groups - {kernel.all_threads}}
        separator = _Separator(kernel, several, pooled, apart)
        kernel.body = separator.renamed(kernel.body, kernel.all_threads, kernel.all_threads)
        copies = {names[fragment]: home in several[fragment] for (fragment, home), names in separator.copies.items()}
        _require_own_values(kernel, copies)


def _require_own_values(kernel: Kernel, copies: Mapping[Buffer, bool]) -> None:
    """Refuse a group that reads its copy of a fragment before writing it, or that only ever updates it.

    `copies` says which are a home's. The block's further one also gets the updates that are meant for those.
    """
    stmts, begun, written = kernel.outer_statements(), set[Buffer](), set[Buffer]()
    for stmt in stmts:
        first = {kernel.storage(access.buffer): access for access in reversed(direct_effects(stmt).accesses)}
        targets = kernel.storages(direct_effects(stmt).writes) & copies.keys()
        begun |= {copy for copy in targets if first[copy].is_write or _may_skip_reads(stmt)}
    for stmt in stmts:
        reads, writes = kernel.storages(direct_effects(stmt).reads), kernel.storages(direct_effects(stmt).writes)
        written |= writes & begun
        for copy in reads & copies.keys() - written:
            if copies[copy] or copy not in writes:
                message = f"`{copy.name}` was written by other threads, whose registers these cannot read"
                raise LanguageError(message, ir.location_of(stmt), _HINT)


def _may_skip_reads(stmt: Stmt) -> bool:
    op = ops.tile_op(stmt)
    if op is not None:
        return isinstance(op, ops.Gemm) and ir.static(op.clear) is None
    return any(map(ir.is_choice, walk.expressions(stmt))) or bool(walk.find(stmt, ir.IfThenElse))


def _fragments(effects: Effects, kernel: Kernel) -> set[Buffer]:
    return {kernel.storage(buffer) for buffer in effects.touched if ir.space_of(buffer) == ir.FRAGMENT}


def _smallest(groups: set[Group]) -> list[Group]:
    return [group for group in groups if not any(other != group and group.contains(other) for other in groups)]


def _in_order(groups: Iterable[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: group.start)


class _Separator:
    """Groups that use the same fragment each have their own copy of it."""

    def __init__(
        self, kernel: Kernel, homes: Mapping[Buffer, list[Group]], pooled: set[int], apart: set[Buffer]
    ) -> None:
        """`apart` are the storages that anything but a tile operation of the whole block writes."""
        self.kernel, self.homes, self.apart = kernel, homes, apart
        self.copies: dict[tuple[Buffer, Group], dict[Buffer, Buffer]] = {}
        """What stands for a fragment and for its views in a group."""
        self.views = dict(kernel.views)
        reducers = enumerate(kernel.reducers)
        self.unpooled = {number: reducer for number, reducer in reducers if reducer in homes and number not in pooled}
        """The reducers that each home finalizes by itself. They may do so side by side, and so share nothing."""

    def renamed(self, stmt: Stmt, group: Group, around: Group) -> Stmt:
        """`group` runs the statement, and `around` the nearest tile operations."""
        if not is_collective(stmt) and walk.children(stmt):
            names, inner = self.names(own_effects(stmt), group), Group.match(stmt)
            head = walk.map_own_expressions(stmt, lambda expr: walk.replace_buffers(expr, names))
            around = inner if inner is not None and holds_collective(stmt) else around
            return walk.map_children(head, lambda child: self.renamed(child, inner or group, around))
        homes = self.homes.get(self.kernel.storage(stmt.buffer), ()) if type(stmt) is ir.BufferStore else ()
        # A store that is no one home's goes to the copy of each.
        others = [] if group in homes else [home for home in homes if not home.contains(group)]
        groups = [group, *filter(around.contains, others)]
        stmt = renumbered(stmt, self.numbers(group)) if self.unpooled else stmt
        return ir.seq(walk.replace_buffers(stmt, self.names(effects_of(stmt), each)) for each in groups)

    def home(self, fragment: Buffer, group: Group) -> Group:
        """Threads of no one home read any copy if all are alike, and otherwise share a further one."""
        homes = self.homes[fragment]
        alike = [] if fragment in self.apart else [home for home in homes if group.meets(home)] + homes
        return next((home for home in homes if home.contains(group)), [*alike, self.kernel.all_threads][0])

    def names(self, effects: Effects, group: Group) -> dict[Buffer, Buffer]:
        shared = _fragments(effects, self.kernel) & self.homes.keys()
        return {old: new for item in shared for old, new in self.copy(item, self.home(item, group)).items()}

    def numbers(self, group: Group) -> dict[int, int]:
        own = {number: self.copy(item, self.home(item, group))[item] for number, item in self.unpooled.items()}
        return {number: list(self.kernel.reducers).index(copy) for number, copy in own.items()}

    def copy(self, fragment: Buffer, home: Group) -> dict[Buffer, Buffer]:
        if (fragment, home) not in self.copies:
            kernel, reducers = self.kernel, self.kernel.reducers
            copy = kernel.allocate(fragment.name, ir.shape_of(fragment), ir.dtype_of(fragment), ir.FRAGMENT)
            views = {
                view: ir.new_buffer(view.name, ir.shape_of(view), ir.dtype_of(view), ir.FRAGMENT, list(view.ty.strides))
                for view, owner in self.views.items()
                if owner.same_as(fragment)
            }
            kernel.views |= dict.fromkeys(views.values(), copy)
            if fragment in reducers:
                kernel.reducers = reducers | {copy: reducers[fragment]}
            self.copies[fragment, home] = {fragment: copy} | views
        return self.copies[fragment, home]
