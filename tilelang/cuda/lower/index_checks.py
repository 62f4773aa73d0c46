"""Mark the indices into on-chip buffers that may lie outside their dims.

Such an index can land on another element of the same buffer, where no check of the address would notice it. The mark
is `tl::checked(offset, is_inside, name)`, which costs nothing on a GPU and which the simulator tests.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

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
    unrolled = {loop.loop_var for loop in walk.find(kernel.body, ir.For) if ir.static(loop.extent) is not None}

    def chooses_register(buffer: Buffer, dim: int, index: Expr) -> bool:
        is_own = ir.space_of(buffer) == ir.FRAGMENT and kernel.layouts[buffer].is_thread_local(dim)
        return is_own and not (walk.is_pure(index) and walk.variables(index) <= unrolled)

    kernel.body = _Checks(kernel, chooses_register).rewrite(kernel.body)


def check_memory_indices(kernel: Kernel, context: Context) -> None:
    """Needs per-thread code. Marks an element of shared memory or of a local array."""

    def has_neighbours(buffer: Buffer, dim: int, index: Expr) -> bool:
        is_one_row = len(ir.shape_of(buffer)) == 1 and buffer not in kernel.stages and buffer not in kernel.views
        return ir.space_of(buffer) in (ir.SHARED, ir.LOCAL) and not is_one_row

    kernel.body = _Checks(kernel, has_neighbours).rewrite(kernel.body)


def without_check(indices: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """The plain indices of an element, and the other operands of its mark, if it has one."""
    for dim, index in enumerate(indices):
        if ir.call_name(index) == _CHECKED:
            plain, *check = walk.operands(index)
            return [*indices[:dim], plain, *indices[dim + 1 :]], check
    return list(indices), []


def with_check(offset: Expr, check: Sequence[Expr | str]) -> Expr:
    return ir.pure(_CHECKED, [offset, *check], ir.dtype_of(offset)) if check else offset


class _Checks(FactsRewriter):
    """Marks an element on its first index that `matters` and is not proved to fit."""

    def __init__(self, kernel: Kernel, matters: Callable[[Buffer, int, Expr], bool]) -> None:
        super().__init__(kernel.facts())
        self.matters, accesses = matters, effects_of(kernel.body).accesses
        self.suspects = {at.buffer for at in accesses if at.indices and self.unproved_dims(at.buffer, at.indices)}

    def unproved_dims(self, buffer: Buffer, indices: Sequence[Expr]) -> list[int]:
        shape, bounds = ir.shape_of(buffer), self.facts.bounds
        reaches = ((dim, *bounds(index)) for dim, index in enumerate(indices) if self.matters(buffer, dim, index))
        return [dim for dim, least, most in reaches if least < 0 or most >= bounds(shape[dim])[0]]

    def checked(self, buffer: Buffer, indices: Sequence[Expr]) -> list[Expr]:
        indices = [self.expression(index) for index in indices]
        if buffer in self.suspects and (dims := self.unproved_dims(buffer, indices)):
            is_inside = self.facts.inside(buffer, indices)
            # The test evaluates the indices again.
            if ir.static(is_inside) != 1 and not any(map(ir.is_impure_call, walk.subexpressions(is_inside))):
                indices[dims[0]] = with_check(indices[dims[0]], [is_inside, buffer.name])
        return indices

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
