"""Program slices: the control flow and the scalar code that some statements need, so that they can run ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of, expression_effects, own_effects
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt


class Slicer:
    """Which statements in `root` could be reached and computed without running the rest of it.

    Such a statement may read only what `is_stable` accepts. A slice for another role has other threads, and its own
    copy of each mutable scalar whose updates it can repeat. A slice for the same threads, of a loop's body, is
    speculative: it passes over that loop's jumps.
    """

    def __init__(self, kernel: Kernel, root: Stmt, is_stable: Callable[[Buffer], bool], is_for_role: bool) -> None:
        self._kernel, self._root, self._is_stable, self._is_for_role = kernel, root, is_stable, is_for_role
        written = effects_of(root).writes if is_for_role else ()
        self._scalars = {item for item in written if ir.space_of(item) == ir.LOCAL and not kernel.has_views(item)}
        self._unknown: set[Expr] = {kernel.thread_var} if is_for_role else set()
        self._unknown_loops: set[Stmt] = set()
        """Those with a jump that the slice cannot follow."""
        self._reachable: set[Stmt] = set()
        state = None
        while state != (state := (len(self._unknown), len(self._scalars), len(self._unknown_loops))):
            self._reachable.clear()
            self._visit(root, True, None)

    def can_run(self, stmt: Stmt, given: Set[Buffer] = frozenset()) -> bool:
        """Whether a slice could run it, if the slice had the contents of the `given` buffers too."""
        effects, free = effects_of(stmt), walk.variables(stmt) - walk.defined_variables(stmt)
        return stmt in self._reachable and not effects.opaque and self._knows(effects.reads - given, free)

    def can_compute_at(self, stmt: Stmt, *exprs: Expr) -> bool:
        effects = expression_effects(*exprs)
        return stmt in self._reachable and not effects.kinds and self._knows(effects.reads, walk.variables(*exprs))

    def can_reach(self, stmt: Stmt) -> bool:
        """Whether a slice could get to this tile operation and compute its operands, whatever its regions hold."""
        reads = expression_effects(*walk.own_expressions(stmt)).reads
        return stmt in self._reachable and self._knows(reads, walk.variables(stmt))

    def _knows(self, buffers: Iterable[Buffer], variables: set[Expr]) -> bool:
        is_readable = all(buffer in self._scalars or self._is_stable(buffer) for buffer in buffers)
        return is_readable and variables.isdisjoint(self._unknown)

    def _ends_lookahead(self, stmt: Stmt) -> bool:
        """After an acquire, even a tensor that this kernel never writes may have changed."""
        return self._is_for_role and effects_of(stmt).has(Effect.ACQUIRES)

    def _visit(self, stmt: Stmt, reachable: bool, loop: Stmt | None) -> None:
        kind = type(stmt)
        if reachable:
            self._reachable.add(stmt)
        elif kind in (ir.Break, ir.Continue):
            self._unknown_loops.add(loop)
        known = (
            reachable
            and Group.match(stmt) is None
            and not is_parallel(stmt)
            and self.can_compute_at(stmt, *walk.own_expressions(stmt))
        )
        if ir.is_loop(stmt):
            known, loop = known and stmt not in self._unknown_loops and not self._ends_lookahead(stmt), stmt
        if not known:
            self._scalars -= own_effects(stmt).writes
            self._unknown |= {stmt.var} if kind is ir.Bind else {stmt.loop_var} if kind is ir.For else set()
        for child in walk.children(stmt):
            self._visit(child, known, loop)
            known = known and not self._ends_lookahead(child)

    def extract(self, wanted: Mapping[Stmt, Any]) -> Stmt:
        """A `slice` with variables of its own, which may stand beside the original."""
        result = self.slice(wanted)
        if not self._is_for_role and walk.leaves_early(self._root):
            result = walk.map_expressions(result, self._kernel.facts().speculated)
        fresh = {var: ir.variable(var.name, ir.dtype_of(var)) for var in walk.defined_variables(result)}
        self._kernel.ranges |= {fresh[var]: bounds for var, bounds in self._kernel.ranges.items() if var in fresh}
        return walk.with_fresh_variables(result, fresh)

    def slice(self, wanted: Mapping[Stmt, Any]) -> Stmt:
        """The code that leads to the wanted statements, each replaced by its value."""
        needed: set[Expr | Stmt] = set()

        def keep(stmt: Stmt, loop: Stmt | None) -> Stmt | None:
            if stmt in wanted:
                kept = ir.seq(wanted[stmt])
                needed.update(walk.variables(kept), effects_of(kept).reads)
                return kept
            loops = [stmt] if ir.is_loop(stmt) else []
            bodies = [keep(child, stmt if loops else loop) for child in reversed(walk.children(stmt))][::-1]
            if self._provided(stmt, loop) not in needed and all(body is None for body in bodies):
                return None
            needed.update(loops, walk.variables(*walk.own_expressions(stmt)), own_effects(stmt).reads)
            return walk.rebuild(stmt, bodies=bodies) if bodies else stmt

        while True:
            before, result = len(needed), keep(self._root, None)
            if len(needed) == before:
                return ir.seq(result)

    def _provided(self, stmt: Stmt, loop: Stmt | None) -> Any:
        """The variable or the scalar that it sets, or the loop that it cuts short."""
        if type(stmt) is ir.BufferStore and stmt.buffer in self._scalars:
            return stmt.buffer
        return stmt.var if type(stmt) is ir.Bind else loop if type(stmt) in (ir.Break, ir.Continue) else None


def with_guards_for_jumps(body: Stmt, is_uniform: Callable[[Expr], bool]) -> Stmt:
    """`if c: continue; rest` becomes `if not c: rest`, and so does a thread's exit outside any loop."""

    def guarded(block: Stmt, ends: Callable[[Stmt], bool]) -> list[Stmt]:
        items = ir.statements(walk.rewrite_statements(block, in_loops))
        for place, stmt in reversed(list(enumerate(items))):
            then = ir.statements(stmt.then_case) if type(stmt) is ir.IfThenElse and stmt.else_case is None else []
            if then and ends(then[-1]) and is_uniform(stmt.condition):
                test, rest = stmt.condition, items[place + 1 :]
                items[place:] = [ir.when(ir.negate(test), rest, then[:-1], stmt.span)]
        return items

    def in_loops(stmt: Stmt) -> Stmt | None:
        if not ir.is_loop(stmt) or is_parallel(stmt):
            return stmt if is_parallel(stmt) else None
        is_pipelined = type(stmt) is ir.For and bool(ir.attrs_of(stmt).get("num_stages"))
        return walk.rebuild(stmt, bodies=[guarded(stmt.body, lambda last: is_pipelined and type(last) is ir.Continue)])

    return ir.seq(guarded(body, lambda last: Effect.EXITS in ir.call_effect(last)))
