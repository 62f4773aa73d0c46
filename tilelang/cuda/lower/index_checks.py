"""Mark the indices into on-chip buffers that may lie outside their dims.

Such an index can land on another element of the same buffer, where no check of the address would notice it. The mark
is `tl::checked(offset, is_inside, name)`, which costs nothing on a GPU and which the simulator tests.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import FactsRewriter
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.context import Context

_CHECKED = "checked"


def check_fragment_indices(kernel: Kernel, context: Context) -> None:
    """Needs layouts. Marks the indices that choose a register at run time; any other is known to fit."""
    kernel.body = _FragmentChecks(kernel).rewrite(kernel.body)


def check_memory_indices(kernel: Kernel, context: Context) -> None:
    """Needs per-thread code. Marks an element of shared memory or of a local array, on its first index."""
    kernel.body = _MemoryChecks(kernel).rewrite(kernel.body)


def without_check(indices: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """The plain indices of an element, and the other operands of its mark, if it has one."""
    if not indices or ir.call_name(indices[0]) != _CHECKED:
        return list(indices), []
    first, *check = walk.operands(indices[0])
    return [first, *indices[1:]], check


def with_check(offset: Expr, check: Sequence[Expr | str]) -> Expr:
    return ir.pure(_CHECKED, [offset, *check], ir.dtype_of(offset)) if check else offset


class _Checks(FactsRewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.facts())
        self.kernel = kernel
        accesses = effects_of(kernel.body).accesses
        self.suspects = {at.buffer for at in accesses if at.indices and self.may_land_inside(at.buffer, at.indices)}

    def may_land_inside(self, buffer: Buffer, indices: Sequence[Expr]) -> bool:
        raise NotImplementedError

    def checked(self, buffer: Buffer, indices: Sequence[Expr]) -> list[Expr]:
        indices = [self.expression(index) for index in indices]
        if buffer not in self.suspects or not self.may_land_inside(buffer, indices):
            return indices
        is_inside = self.facts.inside(buffer, indices)
        # The test evaluates the indices again.
        if ir.static(is_inside) == 1 or any(map(ir.is_impure_call, walk.subexpressions(is_inside))):
            return indices
        place = self.marked_dim(buffer, indices)
        return [*indices[:place], with_check(indices[place], [is_inside, buffer.name]), *indices[place + 1 :]]

    def marked_dim(self, buffer: Buffer, indices: Sequence[Expr]) -> int:
        return 0

    def is_unproved(self, index: Expr, extent: Expr) -> bool:
        least, most = self.facts.bounds(index)
        return least < 0 or most >= self.facts.bounds(extent)[0]

    def expression(self, expr: Expr) -> Expr:
        name = ir.call_name(expr)
        if type(expr) is ir.TensorLoad and expr.source in self.suspects:
            return ir.load(expr.source, self.checked(expr.source, expr.indices))
        if name == "if_then_else":
            with self.facts.assuming(expr.args[0]):
                chosen = self.expression(expr.args[1])
            return walk.with_operands(expr, [self.expression(expr.args[0]), chosen, self.expression(expr.args[2])])
        # A bare pointer may stand past the end, and a masked move need not use its source.
        is_bare = name == "address" and "count" not in ir.call_attrs(expr)
        is_masked = name == "move" and ir.static(expr.args[2]) != 1
        return expr if is_bare or is_masked else walk.map_operands(expr, self.expression)

    def rewrite(self, stmt: Stmt) -> Stmt:
        if self.suspects.isdisjoint(effects_of(stmt).touched):
            return stmt
        if type(stmt) is ir.BufferStore:
            indices = self.checked(stmt.buffer, stmt.indices)
            return ir.store(stmt.buffer, indices, self.expression(stmt.value), stmt.span)
        return walk.map_own_expressions(self.descend(stmt), self.expression)


class _FragmentChecks(_Checks):
    def __init__(self, kernel: Kernel) -> None:
        self.unrolled = {loop.loop_var for loop in walk.find(kernel.body, ir.For) if ir.static(loop.extent) is not None}
        super().__init__(kernel)

    def run_time_dims(self, buffer: Buffer, indices: Sequence[Expr]) -> list[int]:
        return [
            dim
            for dim, (index, extent) in enumerate(zip(indices, ir.shape_of(buffer), strict=True))
            if not (walk.is_pure(index) and walk.variables(index) <= self.unrolled)
            and self.kernel.layouts[buffer].is_thread_local(dim)
            and self.is_unproved(index, extent)
        ]

    def may_land_inside(self, buffer: Buffer, indices: Sequence[Expr]) -> bool:
        return ir.space_of(buffer) == ir.FRAGMENT and bool(self.run_time_dims(buffer, indices))

    def marked_dim(self, buffer: Buffer, indices: Sequence[Expr]) -> int:
        return self.run_time_dims(buffer, indices)[0]


class _MemoryChecks(_Checks):
    def may_land_inside(self, buffer: Buffer, indices: Sequence[Expr]) -> bool:
        if ir.space_of(buffer) not in (ir.SHARED, ir.LOCAL):
            return False
        if len(indices) == 1 and buffer not in self.kernel.stages and buffer not in self.kernel.views:
            return False
        return any(map(self.is_unproved, indices, ir.shape_of(buffer)))
