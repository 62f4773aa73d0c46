"""Loops that write a tile laid out like an accumulator to a window of memory, which whole warps can do at once."""

from __future__ import annotations

from dataclasses import dataclass

from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.facts import INDEX_TYPES, Facts, holds_throughout
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, window_of
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region
from tilelang.layout import FragmentLayout
from tilelang.layout.matrix import warp_grid, whole_warp_grid

_MAX_REPEATED_TERMS = 64  # Writing out a chain of names that are each used twice would double it at every link.


def has_accumulators(kernel: Kernel) -> bool:
    return any(isinstance(layout, FragmentLayout) and warp_grid(layout) for layout in kernel.layouts.values())


def unguarded(nest: Nest, kernel: Kernel, facts: Facts) -> tuple[Nest, Expr]:
    """The loop without the conditions around its last statement, and a test under which it does the same."""
    written, tests, kept = kernel.storages(effects_of(nest.body).writes), [], []

    def is_hoistable(expr: Expr) -> bool:
        """Whether it may be evaluated anywhere in the loop, or before it."""
        terms = list(walk.subexpressions(expr))
        read = expression_effects(expr).touched
        is_changed = any(kernel.storage(buffer) in written or ir.space_of(buffer) == ir.FRAGMENT for buffer in read)
        return len(terms) <= _MAX_REPEATED_TERMS and not is_changed and not any(map(ir.is_impure_call, terms))

    waiting = ir.statements(nest.body)
    while waiting:
        stmt, *waiting = waiting
        if type(stmt) is ir.Bind and ir.dtype_of(stmt.var) in (*INDEX_TYPES, "bool") and is_hoistable(stmt.value):
            waiting = [walk.substitute(later, {stmt.var: stmt.value}) for later in waiting]
            continue
        is_guard = type(stmt) is ir.IfThenElse and not waiting and is_hoistable(stmt.condition)
        test = holds_throughout(stmt.condition, nest.ranges, facts) if is_guard else None
        if test is None:
            kept.append(stmt)
        else:
            tests.append(test)
            waiting = ir.statements(stmt.then_case)
    return nest.with_body(kept), ir.all_of(tests)


@dataclass(frozen=True, eq=False)
class TileStore:
    nest: Nest
    layout: FragmentLayout
    window: Region
    value: Expr
    is_summed: bool
    warps: tuple[int, int]
    """How many warps go down the rows, and across."""

    @staticmethod
    def match(nest: Nest, space: str, facts: Facts, uniformity: Uniformity) -> TileStore | None:
        last = (ir.statements(nest.body) or [nest.body])[-1]
        if type(last) is ir.BufferStore:
            target, value = ir.load(last.buffer, last.indices), last.value
        elif (target := ops.added_element(last)) is not None:
            value = last.value.args[1]
        else:
            return None
        layout = nest.attrs.get("layout")
        if ir.space_of(target.source) != space or layout is None or walk.leaves_early(nest.body):
            return None
        warps = whole_warp_grid(layout)
        if warps is None:
            return None
        window = window_of(target.source, target.indices, nest, facts)
        # One lane names the place for other lanes, and does so after the loop.
        if window is None or uniformity.varies(*window.starts):
            return None
        if expression_effects(*window.starts).reads & effects_of(nest.body).writes:
            return None
        return TileStore(nest, layout, window, value, type(last) is not ir.BufferStore, warps)

    @property
    def columns(self) -> int:
        """Of each warp."""
        return self.layout.shape[1] // self.warps[1]

    def into_registers(self, kernel: Kernel) -> tuple[Stmt, Region]:
        """The loop writing a new fragment instead, and that fragment."""
        *earlier, last = ir.statements(self.nest.body)
        name, dtype = f"{self.window.buffer.name}_tile", ir.dtype_of(self.value)
        result = kernel.allocate(name, self.layout.shape, dtype, ir.FRAGMENT, self.layout)
        loop = self.nest.with_body([*earlier, ir.store(result, self.nest.vars, self.value, last.span)])
        return loop.to_stmt(), Region.whole(result)
