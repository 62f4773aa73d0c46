"""Load what a computed operand takes from tensors, such as its scales, once for each row."""

from __future__ import annotations

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, parallel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.layout.fragment import FragmentLayout, register_mode

_RUNS = (256, 128, 64, 32, 16)


def steady_run(load: Expr, nest: Nest, facts: Facts) -> tuple[int, Expr] | None:
    """The longest runs of columns that read one element, and the load with the column standing for its run."""
    column, depth = nest.vars[1], nest.extents[1]
    for run in (depth, *(run for run in _RUNS if run < depth and depth % run == 0)):
        number, offset = ir.variable("run"), ir.variable("offset")
        facts.bind_range(number, depth // run)
        facts.bind_range(offset, run)
        at = {column: offset if run == depth else number * run + offset}
        indices = [facts.simplify(walk.substitute(index, at)) for index in load.indices]
        if offset not in walk.variables(*indices):
            return run, walk.substitute(ir.load(load.source, indices), {number: column})
    return None


def hold_scales(
    value: Expr, nest: Nest, rows: tuple[Expr, Expr], layout: FragmentLayout, kernel: Kernel, facts: Facts
) -> tuple[list[Stmt], Expr]:
    """Loops that fill small fragments, and `value` reading those.

    `rows` are a variable for a row of `layout`, and the nest's row that belongs there.
    """
    fetches: list[Stmt] = []
    held: dict[ir.Syntax, Expr] = {}

    def from_fragment(expr: Expr) -> Expr | None:
        is_global = type(expr) is ir.TensorLoad and ir.space_of(expr.source) == ir.GLOBAL
        if not is_global or (steady := steady_run(expr, nest, facts)) is None:
            return None
        if (key := ir.Syntax(expr)) in held:
            return held[key]
        run, load = steady
        rank, runs = 1 + (run < nest.extents[1]), nest.extents[1] // run
        shape, dims = (nest.extents[0], runs)[:rank], [layout.dims[0], [register_mode(runs, 0)]][:rank]
        scales = kernel.allocate(f"{expr.source.name}_held", shape, ir.dtype_of(expr), ir.FRAGMENT)
        kernel.layouts[scales] = FragmentLayout.of(shape, dims, layout.threads)

        def fetch(*at: Expr) -> Stmt:
            own = walk.substitute(load, {nest.vars[0]: rows[1]})
            return ir.store(scales, at, walk.substitute(own, {rows[0]: at[0], nest.vars[1]: at[-1]}), nest.span)

        fetches.append(parallel(shape, fetch, nest.span))
        return held.setdefault(key, ir.load(scales, [rows[0], nest.vars[1] // run][:rank]))

    return fetches, walk.rewrite_unconditional(value, from_fragment)
