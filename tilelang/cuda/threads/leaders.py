"""Give a statement that happens once to its leader: the first thread that the conditions on the way let through.

Where only the run decides those conditions, each thread that gets there looks for an earlier one that does too:

    if tx // 32 == k:            if tx // 32 == k:
        T.tma_copy(...)    ->        first = 0
                                     while first < tx and not first // 32 == k: first += 1
                                     if first == tx: T.tma_copy(...)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.explicit import BulkCopy
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nodes import Expr, Stmt


def choose_leaders(kernel: Kernel) -> None:
    """Tell each `BulkCopy` which thread issues it, and whether the others could help."""
    leaders = Leaders(Uniformity(kernel))

    def visit(stmt: Stmt, group: Group) -> Stmt | None:
        op = ops.tile_op(stmt)
        if not isinstance(op, BulkCopy):
            return None
        if not op.leader_scope and not leaders.is_static(stmt):
            return leaders.search(stmt, op.replace(leader_scope=1).to_stmt())
        # Other threads can help only if they know the leader's windows.
        reach, windows = leaders.uniformity.reach(stmt), walk.operands(stmt.value)[:2]
        has_helpers = reach.is_all_of(group) and not (op.leader_scope or leaders.uniformity.varies(*windows))
        return op.replace(leader=int(reach.threads.argmax()), has_helpers=has_helpers).to_stmt()

    leaders.rewrite(visit)


class Leaders:
    def __init__(self, uniformity: Uniformity) -> None:
        self.uniformity, self.kernel = uniformity, uniformity.kernel
        self._cells: dict[Expr, Expr] = {}
        """Where the searches find the uniform values that their tests saw, which may have changed since."""

    def is_static(self, stmt: Stmt) -> bool:
        reach = self.uniformity.reach(stmt)
        unknown = (test for test in reach.tests if self.uniformity.value(test).table is None)
        return reach.is_convergent or self.kernel.thread_var not in walk.variables(*unknown)

    def search(self, stmt: Stmt, body: Stmt) -> Stmt:
        """`body` in the first of the threads that reach `stmt`."""
        reach, thread, span = self.uniformity.reach(stmt), self.kernel.thread_var, stmt.span
        for symbol in walk.variables(*reach.tests) & self.uniformity.snapshots.keys() - self._cells.keys():
            self._cells[symbol] = ir.load(self.kernel.allocate("tested", (1,), ir.dtype_of(symbol), ir.LOCAL), [0])
        first = ir.load(self.kernel.allocate("leader", (1,), "int32", ir.LOCAL), [0])
        passes = ir.all_of(walk.substitute(test, self._cells | {thread: first}) for test in reach.tests)
        return ir.seq(
            ir.store(first.source, [0], int(reach.threads.argmax()), span),
            ir.While(ir.And(first < thread, ir.negate(passes)), ir.store(first.source, [0], first + 1, span), span),
            ir.when(ir.equals(first, thread), body, span=span),
        )

    def rewrite(self, replace: Callable[[Stmt, Group], Stmt | None]) -> None:
        """Put what `replace` gives in the place of each statement, and fill the cells that its searches read."""
        stmts = statements_by_group(self.kernel.body, self.kernel.all_threads)
        replacements = {stmt: replace(stmt, group) for stmt, group in stmts}
        saves: dict[Stmt, list[Stmt]] = defaultdict(list)
        for symbol, cell in self._cells.items():
            stmt, value = self.uniformity.snapshots[symbol]
            saves[stmt].append(ir.store(cell.source, [0], value, stmt.span))

        def rebuilt(stmt: Stmt) -> Any:
            new, saved = replacements.get(stmt) or walk.map_children(stmt, rebuilt), saves[stmt]
            if saved and type(new) is ir.While:
                return walk.rebuild(new, bodies=[saved, new.body])
            return ir.seq(saved, new) if saved else new

        self.kernel.body = rebuilt(self.kernel.body)
