"""The step of a gemm loop, apart from the control flow around it, and loops that know their previous step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilelang.cuda.schedule.waits import holds
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.channels import ChannelOp


class LoopBody:
    """A loop's innermost block that holds all its gemms and channel operations, and the code around that block."""

    def __init__(self, loop: Stmt) -> None:
        self.loop, self.items, self.around = loop, ir.statements(loop.body), list[Stmt]()
        self._block = loop.body
        self.is_last = True
        """Whether only branches lead to the block, and nothing follows it in an iteration."""
        self.bindings: list[Stmt] = []
        while len(inner := [stmt for stmt in self.items if holds(stmt, (ops.Gemm, ChannelOp))]) == 1:
            sides = [side for side in walk.children(inner[0]) if holds(side, (ops.Gemm, ChannelOp))]
            if len(sides) != 1 or type(inner[0]) not in (ir.IfThenElse, ir.AttrStmt) or Group.match(inner[0]):
                break
            self.is_last &= type(inner[0]) is ir.IfThenElse and inner[0].same_as(self.items[-1])
            self.bindings += [stmt for stmt in self.items if type(stmt) is ir.Bind]
            self.around += [stmt for stmt in self.items if not stmt.same_as(inner[0])]
            self.around += [side for side in walk.children(inner[0]) if not side.same_as(sides[0])]
            self.around += map(ir.Evaluate, walk.own_expressions(inner[0]))
            self._block, self.items = sides[0], ir.statements(sides[0])
        self.always_runs = not self.around and not walk.leaves_early(loop.body)

    def with_items(self, items: Any) -> Stmt:
        def visit(stmt: Stmt) -> Stmt:
            return ir.seq(items) if stmt.same_as(self._block) else walk.map_children(stmt, visit)

        return walk.rebuild(self.loop, bodies=[visit(self.loop.body)])

    def peeled(self, kernel: Kernel, previous: Expr, items: Callable[[bool], Any]) -> list[Stmt]:
        """Two loops of `items(is_first)`. The second resumes once the first has set `previous`."""
        loop, var, resume = self.loop, self.loop.loop_var, kernel.scalar("resume", ir.dtype_of(self.loop.loop_var))
        start = ir.variable("start", ir.dtype_of(var))
        kernel.ranges[start] = 0, ir.maximum(loop.extent, 0) + 1
        leave = ir.when(previous >= 0, [ir.assign(resume, var), ir.Break(loop.span)])
        first = walk.with_fresh_variables(walk.rebuild(loop, bodies=[[leave, self.with_items(items(True)).body]]))
        steady = walk.substitute(self.with_items(items(False)).body, {var: var + start})
        rest = walk.rebuild(loop, [loop.extent - start], [steady])
        return [ir.assign(resume, ir.maximum(loop.extent, 0)), first, ir.Bind(start, resume), rest]

    def searching(self, kernel: Kernel, opening: list[Stmt], step: Callable[[bool, list[Stmt]], Any]) -> list[Stmt]:
        """A loop over only the iterations that get past `opening`, the first items, which must have no effect.

        `step(is_first, search)` is given the search for the next such iteration, to hide behind its gemms.
        """
        loop, var, found = self.loop, self.loop.loop_var, kernel.scalar("next", ir.dtype_of(self.loop.loop_var))
        bindings = [*self.bindings, *(stmt for stmt in opening if type(stmt) is ir.Bind)]
        trial = self.with_items([opening, ir.assign(found, var), ir.Break(loop.span)]).body

        def search(first: Expr) -> list[Stmt]:
            ahead = ir.variable("ahead", ir.dtype_of(var))
            body = walk.substitute(walk.with_fresh_variables(trial), {var: ahead + first})
            return [ir.assign(found, -1), ir.loop(ahead, loop.extent - first, body, span=loop.span)]

        def visit(is_first: bool) -> Stmt:
            now = ir.variable(var.name, ir.dtype_of(var))
            kernel.ranges[now] = 0, loop.extent
            body = walk.with_fresh_variables(ir.seq(bindings, step(is_first, search(var + 1))))
            return ir.seq(ir.Bind(now, found), walk.substitute(body, {var: now}))

        return [*search(0), ir.when(found >= 0, [visit(True), ir.While(found >= 0, visit(False), loop.span)])]
