"""Warp groups issue their gemms in turn, so that one's gemms run during the others' arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

from tilelang.cuda.arch import WARP_GROUP
from tilelang.cuda.lowering import Lowering, device
from tilelang.ir import nodes as ir
from tilelang.ir import ops
from tilelang.ir.nodes import Stmt
from tilelang.ir.region import Access

FIRST_TURN_BARRIER = 1


@dataclass(frozen=True, eq=False)
class Turn(ops.TileOp):
    names = ("turn",)
    is_collective = ends_accesses = False
    action: str
    """"take" or "pass"; "open" and "close" put the first turn in play and take the last out."""
    guarded: tuple[Access, ...] = ()
    """What the gemms of this turn read. Any barrier for it must come before the turn is taken."""

    def accesses(self) -> list[Access]:
        return list(self.guarded)

    def lower(self, at: Lowering) -> list[Stmt]:
        takes = self.action in ("take", "close")
        whose = at.warp_group if takes else (at.warp_group + 1) % (at.group.count // WARP_GROUP)
        name = "named_barrier_sync" if takes else "named_barrier_arrive"
        stmt = device(name, whose + FIRST_TURN_BARRIER, 2 * WARP_GROUP, span=self.span)
        return [stmt if self.action in ("take", "pass") else ir.when(ir.equals(whose, 0), stmt)]
