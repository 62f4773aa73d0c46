"""Loads into shared memory that may all be in flight together, as they fill windows that lie apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilelang.cuda.schedule.loads import is_plain_load
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, is_parallel, window_of
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region
from tilelang.transform.dependences import Dependences


class LoadBatches:
    def __init__(self, kernel: Kernel, dependences: Dependences) -> None:
        self.kernel, self.dependences, self.facts = kernel, dependences, kernel.facts()

    def may_pass(self, load: Stmt, later: Stmt) -> bool:
        if self.dependences.commute(load, later):
            return True
        first, second = _window(load, self.facts), _window(later, self.facts)
        return first is not None and second is not None and self.facts.are_apart(first, second)

    def loads_of(self, root: Stmt) -> list[Stmt]:
        """A load, or those of a loop or a branch that does nothing else, such as one that gathers pages."""
        if type(root) not in (ir.For, ir.IfThenElse) or is_parallel(root):
            return [root] if is_plain_load(root) else []
        effects, loads = effects_of(root), []
        if effects.kinds or self.kernel.storages(effects.reads) & self.kernel.storages(effects.writes):
            return []
        for stmt, counters in _leaves(root, ()):
            if not is_plain_load(stmt) or not all(self._moves_with(stmt, counter, root) for counter in counters):
                return []
            loads.append(stmt)
        return loads if all(itertools.starmap(self.dependences.commute, itertools.combinations(loads, 2))) else []

    def _moves_with(self, load: Stmt, counter: Expr, root: Stmt) -> bool:
        """Whether each value of the counter has a window of its own."""
        window, changing = _window(load, self.facts), walk.defined_variables(root) - {counter}
        for start, size in zip(map(ir.as_expr, window.starts), window.extents, strict=True) if window else ():
            form = self.facts.affine(start, [counter])
            if form and changing.isdisjoint(walk.variables(start)) and self.facts.proves(size <= abs(form[1][0])):
                return True
        return False


def _window(stmt: Stmt, facts: Facts) -> Region | None:
    nest = Nest.match(stmt)
    if nest is None or not is_plain_load(stmt) or type(nest.body) is not ir.BufferStore:
        return None
    return window_of(nest.body.buffer, nest.body.indices, nest, facts)


def _leaves(stmt: Stmt, counters: tuple[Expr, ...]) -> Iterator[tuple[Stmt, tuple[Expr, ...]]]:
    """What is neither control flow nor a binding, with the counters of the loops around it."""
    if type(stmt) in (ir.SeqStmt, ir.IfThenElse, ir.For) and not is_parallel(stmt):
        for child in walk.children(stmt):
            yield from _leaves(child, (*counters, stmt.loop_var) if type(stmt) is ir.For else counters)
    elif type(stmt) is not ir.Bind:
        yield stmt, counters
