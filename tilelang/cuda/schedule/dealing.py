"""Deal tiles of graded lengths, such as causal attention's, to persistent blocks so that all finish together.

Each row of tiles (a head, say) is ranked from the longest down. In two waves a block takes a long tile and the short
one that makes up for it, from two rows at a time, which keeps few rows in L2. Whole pairs would leave a ragged end, so
the last two to four waves take the remaining rows longest first, going back and forth over the blocks.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr, Stmt


@dataclass(frozen=True, eq=False)
class Dealer:
    wave: Expr
    worker: Expr
    workers: Expr
    bindings: list[Stmt] = field(default_factory=list)

    def named(self, name: str, value: Expr) -> Expr:
        self.bindings.append(ir.Bind(ir.variable(name), ir.cast(value, "int32")))
        return self.bindings[-1].var

    def deal(self, rows: Expr, length: Expr) -> tuple[Expr, Expr]:
        """The row and the rank of this worker's tile in this wave."""
        wave, worker, workers, named = self.wave, self.worker, self.workers, self.named
        last_wave = named("last_wave", (rows * length - 1) // workers)
        paired_waves = named("paired_waves", ir.maximum((last_wave + 1) // 2 - 1, 0) * 2)
        # The last rows form one section. The paired waves may take its outermost pairs.
        early_rows = named("early_rows", paired_waves * workers // (2 * length) * 2)
        is_paired = wave < paired_waves
        pair = named("pair", ir.Select(is_paired, wave // 2 * workers + worker, paired_waves // 2 * workers))
        first_row = named("first_row", ir.minimum(pair // length * 2, early_rows))
        width = named("width", ir.Select(first_row < early_rows, ir.as_expr(2), ir.maximum(rows - early_rows, 1)))
        outer = named("outer", pair - first_row // 2 * length)
        seat = ir.Select(ir.equals((last_wave - wave) % 2, 0), worker, workers - 1 - worker)
        of_pair = ir.Select(ir.equals(wave % 2, 0), outer, width * length - 1 - outer)
        place = named("place", ir.Select(is_paired, of_pair, outer + (wave - paired_waves) * workers + seat))
        return first_row + place % width, place // width
