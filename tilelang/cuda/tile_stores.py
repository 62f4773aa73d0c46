"""Loops that write a tile laid out like an accumulator to a window of memory, which whole warps can do at once."""

from __future__ import annotations

from dataclasses import dataclass

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region
from tilelang.layout import FragmentLayout
from tilelang.layout.matrix import warp_grid
from tilelang.transform.contiguity import window_of
from tilelang.transform.uniformity import Uniformity


def has_accumulators(kernel: Kernel) -> bool:
    return any(isinstance(layout, FragmentLayout) and warp_grid(layout) for layout in kernel.layouts.values())


def added_to(stmt: Stmt) -> Expr | None:
    """The element, if `stmt` is an atomic addition."""
    is_addition = ir.call_name(stmt) == "atomic" and ir.call_attrs(stmt.value)["operator"] == "add"
    return stmt.value.args[0].args[0] if is_addition else None


@dataclass(frozen=True, eq=False)
class TileStore:
    nest: Nest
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
        elif (target := added_to(last)) is not None:
            value = last.value.args[1]
        else:
            return None
        layout = nest.notes.get("layout")
        if ir.space_of(target.source) != space or layout is None or walk.leaves_early(nest.body):
            return None
        warps = warp_grid(layout)
        if warps is None or layout.replicas > 1 or layout.padded_shape != layout.shape:
            return None
        window = window_of(target.source, target.indices, nest, facts)
        # One lane names the place for other lanes, and does so after the loop.
        if window is None or uniformity.varies(*window.starts):
            return None
        if expression_effects(*window.starts).reads & effects_of(nest.body).writes:
            return None
        return TileStore(nest, window, value, type(last) is not ir.BufferStore, warps)

    @property
    def layout(self) -> FragmentLayout:
        layout: FragmentLayout = self.nest.notes["layout"]
        return layout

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
