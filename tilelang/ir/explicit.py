"""Tile operations of the explicit tier, whose completion the program awaits itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tilelang.ir import nodes as ir
from tilelang.ir.intrinsics import Effect
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.ops import TileOp
from tilelang.ir.region import Access, Region


def mbarrier_of(call: Stmt) -> Expr:
    """The element on which an arrival or a wait acts."""
    return call.value.args[0].args[0]


@dataclass(frozen=True, eq=False)
class BulkCopy(TileOp):
    """Start a copy between global and shared memory. A load holds `barrier`'s phase open until it has landed."""

    names = ("bulk_copy",)
    effect = Effect.CONTROLS | Effect.SIGNALS
    scalars: ClassVar[tuple[str, ...]] = ("barrier",)
    ends_accesses = False
    src: Region
    dst: Region
    barrier: Expr = None
    cluster_mask: int = 0
    """The blocks of the cluster that all load this same tile, so that one of them can fetch it for all."""
    leader_scope: int = 0
    """If not 0, each run of this many threads makes a copy of its own."""
    eviction_policy: str = ""
    leader: int = 0
    """The thread that issues it: the first that its conditions on the thread index let through."""
    has_helpers: bool = False
    """Whether all threads of the group are known to reach it together."""

    @property
    def is_load(self) -> bool:
        return self.src.space == ir.GLOBAL

    @property
    def tile(self) -> Region:
        return self.dst if self.is_load else self.src

    @property
    def window(self) -> Region:
        return self.src if self.is_load else self.dst

    @property
    def is_collective(self) -> bool:
        return self.has_helpers

    def accesses(self) -> list[Access]:
        return [self.src.read(asynchronous=True), self.dst.write(asynchronous=True)]


@dataclass(frozen=True, eq=False)
class ClusterCopy(TileOp):
    """Copy to the shared memory of the cluster's block `rank`, then arrive once on that block's `barrier`."""

    names = ("cluster_copy",)
    effect = Effect.CLUSTER | Effect.SIGNALS
    scalars = ("rank", "barrier")
    src: Region
    dst: Region
    rank: Expr
    barrier: Expr = None

    def accesses(self) -> list[Access]:
        return [self.src.read(), self.dst.write()]
