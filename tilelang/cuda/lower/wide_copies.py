"""Move a 16-bit tile between a tensor and an accumulator's layout 16 bytes at a time, where a lane would get only 4.

Each lane moves 8 adjacent columns, and the four lanes that share a row exchange them in pairs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.tile_stores import has_accumulators
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.arch import WARP
from tilelang.cuda.lower.matrix_stores import with_tiles_loaded
from tilelang.cuda.lowering import Lowering, unrolled
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest, window_of
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout import FragmentLayout
from tilelang.layout.matrix import matrix_layout, warp_grid, whole_warp_grid
from tilelang.transform.context import Context

_RUN, _QUAD = 8, 4
_BLOCK = 2 * _RUN  # A lane's registers for two rows of 32 columns, within which the exchange stays.
_PIECE_BLOCKS = 2


@dataclass(frozen=True, eq=False)
class WideCopy(ops.TileOp):
    """One side is a whole fragment, which a store leaves in disorder. A piece does one step for some blocks of it."""

    names = ("wide_copy",)
    src: Region
    dst: Region
    steps: tuple[str, ...] = ("move", "exchange")
    first: int = 0
    count: int = 0

    def accesses(self) -> list[Access]:
        return [self.src.read(), self.dst.write()]

    def pieces(self, kernel: Kernel) -> list[WideCopy]:
        """All moves come first, so that none is waited for."""
        blocks = kernel.layouts[self.dst.buffer].registers // _BLOCK
        ranges = [(first, min(_PIECE_BLOCKS, blocks - first)) for first in range(0, blocks, _PIECE_BLOCKS)]
        return [self.replace(steps=(step,), first=first, count=count) for step in self.steps for first, count in ranges]

    def lower(self, at: Lowering) -> list[Stmt]:
        is_load, span = self.src.space == ir.GLOBAL, self.span
        window, fragment = (self.src, self.dst.buffer) if is_load else (self.dst, self.src.buffer)
        layout, held = at.kernel.layouts[fragment], at.registers[fragment]
        (rows, columns), (down, across) = layout.shape, warp_grid(layout) or (1, 1)
        wide = matrix_layout(rows, columns, down, across, layout.threads, _RUN)
        words = ir.new_buffer(fragment.name, [layout.registers // 2], "uint32", ir.LOCAL)
        at.kernel.views[words] = held

        def move(block: Expr) -> Stmt:
            def one_run(half: Expr) -> Stmt:
                lane, first = ir.variable("v"), block * _BLOCK + half * _RUN
                row, column = wide.element(at.thread, first)
                ends = [ir.load(held, [first + lane]), window.load([row, column + lane])]
                target, source = ends if is_load else ends[::-1]
                store = ir.store(target.source, target.indices, source, span)
                return ir.loop(lane, _RUN, store, ir.ForKind.VECTORIZED, span)

            return unrolled(2, one_run, span)

        def exchange(block: Expr) -> list[Stmt]:
            stmts: list[Stmt] = []
            stores: list[Stmt] = []

            def named(value: Expr) -> Expr:
                stmts.append(ir.Bind(ir.variable("word", "uint32"), value, span))
                return stmts[-1].var

            for half in range(2):
                ends = [[half * _QUAD + place for place in range(_QUAD)], [half + 2 * place for place in range(_QUAD)]]
                sources, targets = ends if is_load else ends[::-1]
                row = [ir.load(words, [block * _RUN + place]) for place in sources]
                for low, distance in ((0, 1), (2, 1), (0, 2), (1, 2)):
                    is_upper, a, b = at.lane // distance % 2 > 0, row[low], row[low + distance]
                    sent = ir.pure("pick", [is_upper, a, b], "uint32")
                    got = named(ir.call("shuffle_xor", [sent, distance], "uint32"))
                    row[low] = named(ir.pure("pick", [is_upper, got, a], "uint32"))
                    row[low + distance] = named(ir.pure("pick", [is_upper, b, got], "uint32"))
                stores += [ir.store(words, [block * _RUN + targets[at]], word, span) for at, word in enumerate(row)]
            return stmts + stores

        def over_blocks(step: Any) -> Stmt:
            return unrolled(self.count or layout.registers // _BLOCK, lambda block: step(self.first + block), span)

        return [over_blocks(move if step == "move" else exchange) for step in self.steps[:: 1 if is_load else -1]]


def has_blocks(layout: FragmentLayout) -> bool:
    warps = whole_warp_grid(layout)
    return warps is not None and layout.shape[1] % (warps[1] * _RUN * _QUAD) == 0


def is_wide(window: Region, kernel: Kernel, context: Context, facts: Facts) -> bool:
    return (
        dtypes.bits(window.dtype) == 16
        and window.axes[1:] == (len(window.starts) - 1,)
        and all(map(walk.is_pure, window.starts))
        and facts.is_multiple(window.starts[-1], _RUN)
        and context.can_align(kernel, window.buffer, _RUN, facts)
        and not context.on(PassConfigKey.TIR_DISABLE_VECTORIZE)
    )


def widen_loads(kernel: Kernel, context: Context) -> None:
    """Needs layouts. It takes the loads that run once for a tile, such as a residual or a sum's first value."""
    if not has_accumulators(kernel):
        return
    facts, uniformity = kernel.facts(), Uniformity(kernel)

    def fetch(nest: Nest, load: Expr) -> WideCopy | None:
        tensor, layout = load.source, nest.attrs["layout"]
        window = window_of(tensor, load.indices, nest, facts) if ir.space_of(tensor) == ir.GLOBAL else None
        if window is None or not is_wide(window, kernel, context, facts) or uniformity.varies(*window.starts):
            return None
        pairs = kernel.allocate(f"{tensor.name}_loaded", layout.shape, window.dtype, ir.FRAGMENT, layout)
        return WideCopy(window, Region.whole(pairs), span=nest.span)

    def visit(stmt: Stmt, group: Group) -> Any:
        nest = Nest.match(stmt)
        if nest is None:
            is_pipelined = type(stmt) is ir.For and ir.attrs_of(stmt).get("num_stages")
            return stmt if is_pipelined or (Group.match(stmt) is None and uniformity.diverges(stmt)) else None
        layout: Any = nest.attrs.get("layout")
        if not (layout and has_blocks(layout)) or type(nest.body) is not ir.BufferStore:
            return stmt
        if effects_of(stmt).kinds or group.start % WARP:
            return stmt
        loads, nest = with_tiles_loaded(nest, partial(fetch, nest))
        return [loads, nest.to_stmt()] if loads else stmt

    kernel.rewrite_in_groups(visit)
