"""Which values may differ between the threads of a block."""

from __future__ import annotations

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import own_effects
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Expr, Stmt


class Uniformity:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._varying: set[Expr] = {kernel.thread_var}
        """Variables and per-thread buffers."""
        while True:
            before = len(self._varying)
            self._visit(kernel.body, False, False)
            if len(self._varying) == before:
                break

    def varies(self, *exprs: Expr) -> bool:
        for node in walk.subexpressions(*exprs):
            kind = type(node)
            if kind is ir.Var and node in self._varying:
                return True
            if kind is ir.TensorLoad and self._kernel.storage(node.source) in self._varying:
                return True
            if kind is ir.Call and ir.call_effect(node) is not ir.Effect.PURE:
                return True
        return False

    def diverges(self, stmt: Stmt) -> bool:
        """Whether threads may take different paths through this branch or loop."""
        if self.varies(*walk.own_expressions(stmt)):
            return True
        return type(stmt) in (ir.For, ir.While) and self._jumps_apart(stmt.body)

    def _jumps_apart(self, stmt: Stmt) -> bool:
        if type(stmt) in (ir.For, ir.While):
            return False
        if type(stmt) is ir.IfThenElse and self.varies(stmt.condition):
            return any(
                type(inner) in (ir.Break, ir.Continue) for inner in walk.substatements(stmt)
            ) and walk.leaves_early(stmt)
        return any(map(self._jumps_apart, walk.children(stmt)))

    def _visit(self, stmt: Stmt, diverged: bool, in_parallel: bool) -> None:
        kind = type(stmt)
        if kind in (ir.For, ir.While, ir.IfThenElse):
            in_parallel = in_parallel or is_parallel(stmt)
            if kind is ir.For and (
                in_parallel or (diverged and ir.static(stmt.extent) is None) or self.varies(stmt.extent)
            ):
                self._varying.add(stmt.loop_var)
            diverged = diverged or in_parallel or self.diverges(stmt)
        elif kind is ir.Bind and (diverged or self.varies(stmt.value)):
            self._varying.add(stmt.var)
        if kind in (ir.BufferStore, ir.Evaluate, ir.Bind):
            for access in own_effects(stmt).accesses:
                space = ir.space_of(access.buffer)
                is_private = space == ir.LOCAL or (space == ir.FRAGMENT and not in_parallel and kind is ir.BufferStore)
                is_private = is_private and access.buffer not in self._kernel.notes.get("reducers", ())
                if access.is_write and is_private and (diverged or self.varies(*walk.own_expressions(stmt))):
                    self._varying.add(self._kernel.storage(access.buffer))
        for child in walk.children(stmt):
            self._visit(child, diverged, in_parallel)
