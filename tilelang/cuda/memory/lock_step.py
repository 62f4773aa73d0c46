"""Bring all threads to the barriers in a branch or a loop that only some of them run.

    if own > 0:                   taken = own > 0
        s[tx] = a                 if taken: s[tx] = a
        barrier()         ->      barrier()
        b = s[tx ^ 1]             if taken: b = s[tx ^ 1]

All threads repeat a loop until a vote finds that none of them has more to do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import Any

from tilelang.cuda.analysis.divergence import is_member
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Expr, Span, Stmt

BARRIER = "group_barrier"
"""A barrier for the threads of the innermost group around it. Given a pointer to a flag, it ORs their flags."""
_EVERYONE = "tl.everyone"
"""Scope that is run also by the threads that skip the branches around it."""


def group_barrier(span: Span = None) -> Stmt:
    return ir.invoke(BARRIER, span=span)


def has_barrier(stmt: Stmt) -> bool:
    return effects_of(stmt).has(ir.Effect.BLOCK_BARRIER)


class LockStep:
    def __init__(self, kernel: Kernel, uniformity: Uniformity) -> None:
        self.kernel, self.uniformity = kernel, uniformity

    def scalar(self, name: str, dtype: str = "bool") -> Expr:
        scalar = self.kernel.scalar(name, dtype)
        self.uniformity.add_varying(scalar.source)
        return scalar

    def tensors_passed(self, loop: Stmt) -> set[Any]:
        """The storages in global memory through which threads in this loop may pass data to each other."""
        accesses = [access for access in effects_of(loop).accesses if ir.space_of(access.buffer) == ir.GLOBAL]
        if type(loop) is ir.While and any(access.atomic for access in accesses):
            return set()  # It may be waiting for a thread outside it, which a barrier would hold up.
        counts = Counter(self.kernel.storage(access.buffer) for access in accesses)
        return {storage for storage in self.kernel.storages(effects_of(loop).writes) if counts[storage] > 1}

    def branch(self, stmt: Stmt) -> Stmt:
        """A branch or a group, cut at each barrier, with each piece under its condition."""
        members = Group.match(stmt)
        body, guard = (stmt, True) if members is None else (stmt.body, is_member(self.kernel.thread_var, members))
        return ir.seq(self.cut(self.without_bindings(body), guard, members, stmt.span))

    def loop(self, loop: Stmt, with_barriers: Callable[[Stmt], Stmt | None] = lambda body: body) -> Stmt:
        """A loop that all threads repeat until a vote finds that none has more to do.

        `with_barriers` gets one thread's iteration, free of jumps. If it gives None, the loop stays as it is.
        """
        span, running = loop.span, self.scalar("running")
        body = self.without_jumps(loop.body, running, span)
        if type(loop) is ir.While:
            start, first, again = [], loop.condition, loop.condition
        else:
            limit = self.scalar("trips", ir.dtype_of(loop.extent))
            start, first, again = [ir.assign(limit, loop.extent, span)], limit > 0, loop.loop_var + 1 < limit
        body = with_barriers(ir.seq(body, ir.assign(running, ir.And(running, ir.as_expr(again)), span)))
        if body is None:
            return loop
        repeated = ir.seq(self.vote(running, span), self.cut(self.without_bindings(body), running, None, span))
        most = min(self.uniformity.facts.bounds(loop.extent)[1], 2**31 - 1) if type(loop) is ir.For else None
        return ir.seq(
            ir.scoped(_EVERYONE, 0, ir.assign(running, False, span), span=span),
            start,
            ir.assign(running, first, span),
            ir.While(ir.as_expr(True), repeated, span)
            if most is None
            else ir.loop(loop.loop_var, most, repeated, span=span),
        )

    def without_jumps(self, body: Stmt, running: Expr, span: Span) -> Stmt:
        """A loop body in which a jump clears a flag that guards the rest, and a `break` clears `running` too."""
        busy = self.scalar("busy")

        def guarded(block: Any) -> Stmt:
            items = ir.statements(block)
            for place, stmt in enumerate(items):
                if walk.leaves_early(stmt):
                    cleared = {ir.Break: (busy, running), ir.Continue: (busy,)}.get(type(stmt), ())
                    head = [ir.assign(flag, False, span) for flag in cleared] or walk.map_children(stmt, guarded)
                    return ir.seq(items[:place], head, ir.when(busy, guarded(items[place + 1 :])))
            return ir.seq(items)

        return ir.seq(ir.assign(busy, True, span), guarded(body)) if walk.leaves_early(body) else body

    def vote(self, running: Expr, span: Span) -> Stmt:
        """All threads leave the loop if none is running."""
        any_running = self.kernel.scalar("any", "bool")
        steps = [
            ir.assign(any_running, running, span),
            ir.invoke(BARRIER, ir.address(any_running, "rw", 1), span=span),
            ir.when(ir.Not(any_running), ir.Break(span), span=span),
        ]
        return ir.scoped(_EVERYONE, 0, steps, span=span)

    def cut(self, body: Stmt, guard: Expr, members: Group | None, span: Span) -> list[Stmt]:
        """`body` with its barriers left to all threads, and the rest to those of `members` in which `guard` holds."""
        result: list[Stmt] = []
        for is_for_all, stmts in groupby(ir.statements(body), _is_for_all):
            if is_for_all:
                result += [self.cut_inside(stmt, guard, members, span) for stmt in stmts]
            else:
                piece = ir.when(guard, list(stmts), span=span)
                result.append(piece if members is None else members.run(piece, span))
        return result

    def cut_inside(self, stmt: Stmt, guard: Expr, members: Group | None, span: Span) -> Any:
        if ir.is_scope(stmt, _EVERYONE):
            return stmt
        if type(stmt) is ir.IfThenElse:
            self.uniformity.add_varying(flag := ir.variable("taken", "bool"))
            sides = (stmt.then_case, flag), (stmt.else_case, ir.all_of([guard, ir.Not(flag)]))
            pieces = [self.cut(side, test, members, span) for side, test in sides]
            return [ir.Bind(flag, ir.all_of([guard, stmt.condition]), stmt.span), pieces]
        if ir.is_loop(stmt) and not _is_known_to_all(stmt):
            return self.cut(self.without_bindings(self.loop(stmt)), guard, members, span)
        inner = None if Group.match(stmt) else members
        return walk.map_children(stmt, lambda child: self.cut(child, guard, inner, span))

    def without_bindings(self, body: Stmt) -> Stmt:
        """Keep bound values in mutable scalars, which outlive the pieces that a branch is cut into."""
        held: dict[Expr, Expr] = {}

        def visit(stmt: Stmt) -> Any:
            if type(stmt) is not ir.Bind:
                return stmt if is_parallel(stmt) else None
            held[stmt.var] = self.scalar(stmt.var.name, ir.dtype_of(stmt.var))
            return ir.assign(held[stmt.var], stmt.value, stmt.span)

        return walk.substitute(walk.rewrite_statements(body, visit), held)


def _is_for_all(stmt: Stmt) -> bool:
    return has_barrier(stmt) or ir.is_scope(stmt, _EVERYONE)


def _is_known_to_all(loop: Stmt) -> bool:
    """Whether the threads that skip the branch around a loop can tell by themselves when it ends."""
    jumps = (stmt for stmt in ir.statements(loop.body) if walk.leaves_early(stmt) and not ir.is_scope(stmt, _EVERYONE))
    return all(map(walk.is_pure, walk.own_expressions(loop))) and next(jumps, None) is None
