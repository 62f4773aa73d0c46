"""All threads of a group must reach its tile operations together: prove it, check it at run time, or refuse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilelang.errors import LanguageError
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import own_effects
from tilelang.ir.facts import conjuncts, evaluate
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import holds_collective, is_collective, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.transform.agreement import agreed, exchange_test, with_agreed
from tilelang.transform.own_shares import flags_tested
from tilelang.transform.uniformity import Uniformity

_CONTROL = (ir.IfThenElse, ir.For, ir.While)
_Doubt = tuple[Stmt, Stmt]
"""A branch or a loop on which threads may differ, and a tile operation that some of them would then miss."""


def require_convergence(kernel: Kernel) -> list[Span]:
    """Returns where the threads compare their values at run time."""
    if not _Survey(kernel).doubts:
        return []
    _separate_locals(kernel)
    checked: list[Span] = []
    # One check can settle other doubts, as the threads then also agree on what is assigned under it.
    while (survey := _Survey(kernel)).doubts:
        is_exchanged, tests = exchange_test(kernel.body), [test for test, _ in survey.doubts]
        checkable = survey.checkable | {test for test in tests if type(test) in _CONTROL and is_exchanged(test)}
        test = next((test for test in tests if test in checkable), None)
        if test is None:
            raise _refusal(*survey.doubts[0])
        _check_at_run_time(test, survey.bounds, kernel)
        checked.append(test.span)
    return checked


def _check_at_run_time(test: Stmt, bounds: list[Expr], kernel: Kernel) -> None:
    def within(root: Stmt, group: Group) -> Stmt:
        if root.same_as(test):
            return agreed(root, kernel, group) if type(root) in _CONTROL else with_agreed(root, bounds, kernel, group)
        return walk.map_children(root, lambda child: within(child, Group.match(root) or group))

    kernel.body = within(kernel.body, kernel.all_threads)


def _refusal(test: Stmt, missed: Stmt) -> LanguageError:
    if is_parallel(test):
        return LanguageError("The extent of T.Parallel differs between threads", ir.location_of(test), "Use T.serial.")
    if test is missed:
        hint = "All threads share one tile operation. Select a warp with `if`, or loop over the elements."
        return LanguageError("This window differs between threads", ir.location_of(test), hint)
    return LanguageError(
        "Only some threads would reach this tile operation",
        ir.location_of(missed),
        "Its conditions and loop bounds must be the same in all threads, or select warps or a range of threads.",
    )


class _Survey:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.uniformity = kernel, Uniformity(kernel)
        self.doubts: list[_Doubt] = []
        self.checkable: set[Stmt] = set()
        """Exits and windows that depend on data, which the threads may well have in common."""
        self.bounds: list[Expr] = []
        """The values that they may differ on, of the first such window."""
        self.gone: list[tuple[Stmt, Group, np.ndarray]] = []
        """For each exit so far that some threads take: the test, its group, and the threads that may have taken it."""
        self.visit(kernel.body, kernel.all_threads)

    def visit(self, stmt: Stmt, group: Group) -> None:
        if is_collective(stmt):
            self.doubts += [(stmt, stmt)] if is_parallel(stmt) and self.uniformity.varies(stmt.extent) else []
            self.note_windows(stmt, group)
            self.after_exits(stmt, group)
            return
        if type(stmt) in _CONTROL and holds_collective(stmt) and self.uniformity.diverges(stmt):
            if flags := flags_tested(stmt, self.kernel):
                self.kernel.notes["flags"] = self.kernel.notes.get("flags", frozenset()) | flags
                return
            missed = next(filter(is_collective, walk.substatements(stmt)))
            tests = [stmt, *(() if type(stmt) is ir.IfThenElse else _jump_tests(stmt.body))]
            self.doubts += [(test, missed) for test in tests if self.uniformity.varies(*walk.own_expressions(test))]
        elif type(stmt) in _CONTROL and walk.holds_exit(stmt) and self.uniformity.diverges(stmt):
            self.note_exit(stmt, group)
            return
        before = len(self.gone)
        for child in walk.children(stmt):
            self.visit(child, Group.match(stmt) or group)
        if Group.match(stmt) and walk.holds_exit(stmt):
            inner = Group.match(stmt) or group
            self.gone += [(stmt, inner, np.arange(inner.start, inner.start + inner.count))] * (inner != group)
        if type(stmt) in (ir.For, ir.While) and len(self.gone) > before:
            self.visit(stmt.body, group)

    def note_windows(self, stmt: Stmt, group: Group) -> None:
        regions = [access.region for access in own_effects(stmt).accesses if access.region and group.count > 1]
        bounds = (bound for region in regions for bound in (*region.starts, *region.extents))
        thread, threads = self.kernel.thread_var, np.arange(group.start, group.start + group.count)
        unknown = []
        for bound in filter(self.uniformity.varies, bounds):
            simplest = ir.as_expr(self.kernel.facts().simplify(bound))
            found = evaluate(simplest, dict.fromkeys(walk.variables(simplest), 0) | {thread: threads})
            if found is not None and np.ptp(found):
                self.doubts.append((stmt, stmt))
                return
            if self.uniformity.varies(simplest) and evaluate(simplest, {thread: threads}) is None:
                unknown.append(bound)
        if unknown and not self.doubts:
            self.doubts, self.bounds = [(stmt, stmt)], unknown
            self.checkable.add(stmt)

    def note_exit(self, stmt: Stmt, group: Group) -> None:
        threads = np.arange(group.start, group.start + group.count)
        is_one_sided = type(stmt) is ir.IfThenElse and stmt.else_case is None
        terms = conjuncts(stmt.condition) if is_one_sided else []
        tests = [evaluate(term, {self.kernel.thread_var: threads}) for term in terms]
        known = [test != 0 for test in tests if test is not None]
        if not known and not self.doubts and self.uniformity.varies(*walk.own_expressions(stmt)):
            self.checkable.add(stmt)
        self.gone.append((stmt, group, threads[np.all(np.broadcast_arrays(threads >= 0, *known), axis=0)]))

    def after_exits(self, operation: Stmt, group: Group) -> None:
        for test, exiting, threads in self.gone:
            is_missed = ((threads >= group.start) & (threads < group.start + group.count)).any()
            # A group that leaves as one misses its own operations as one.
            if is_missed and not (Group.match(test) and exiting.contains(group)):
                self.doubts.append((test, operation))


def _jump_tests(stmt: Stmt) -> Iterator[Stmt]:
    """The branches around the `break` and `continue` statements of this loop body."""
    if type(stmt) not in (ir.For, ir.While) and walk.leaves_early(stmt):
        yield from [stmt] if type(stmt) is ir.IfThenElse else []
        for child in walk.children(stmt):
            yield from _jump_tests(child)


def _separate_locals(kernel: Kernel) -> None:
    """Disjoint groups that use one local array get one each, so that what one stores says nothing of the other's."""
    users: dict[Buffer, set[Group]] = defaultdict(set)

    def note(stmt: Stmt, group: Group) -> None:
        # A plain store, such as that of an initial value, can be repeated for each copy.
        is_plain = type(stmt) is ir.BufferStore and all(map(walk.is_pure, walk.own_expressions(stmt)))
        for buffer in () if is_plain else (access.buffer for access in own_effects(stmt).accesses):
            if ir.space_of(buffer) == ir.LOCAL and not kernel.has_views(buffer):
                users[buffer].add(group)
        for child in walk.children(stmt):
            note(child, Group.match(stmt) or group)

    note(kernel.body, kernel.all_threads)
    copies: dict[Buffer, dict[Group, Buffer]] = {}
    for buffer, groups in users.items():
        homes = [group for group in groups if not any(other != group and other.contains(group) for other in groups)]
        if len(homes) > 1 and not any(a != b and a.meets(b) for a in homes for b in homes):
            shape, dtype, scope = ir.shape_of(buffer), ir.dtype_of(buffer), ir.scope_of(buffer)
            homes.sort(key=lambda home: home.start)
            copies[buffer] = {home: kernel.allocate(buffer.name, shape, dtype, scope) for home in homes}

    def rename(stmt: Stmt, group: Group) -> Any:
        stmt = walk.map_children(stmt, lambda child: rename(child, Group.match(stmt) or group))
        used = [buffer for buffer in own_effects(stmt).touched if buffer in copies]
        own = {buffer: copy for buffer in used for home, copy in copies[buffer].items() if home.contains(group)}
        if len(own) < len(used):  # A plain store, by threads of several homes or of none.
            met = (copy for home, copy in copies[used[0]].items() if home.meets(group))
            return ir.seq(walk.replace_buffers(stmt, {used[0]: copy}) for copy in met)
        return walk.replace_buffers(stmt, own) if own else stmt

    kernel.body = rename(kernel.body, kernel.all_threads) if copies else kernel.body
