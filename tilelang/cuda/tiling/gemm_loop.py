"""Recognise a kernel whose work is one pipelined loop that sums products, and find which of its sizes are free."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilelang.cuda.lower import tma
from tilelang.cuda.tiling.gemm_costs import ELEMENT_BYTES, Extent, Product, Tiling
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context
from tilelang.transform.liveness import overwritten
from tilelang.transform.tile_axes import Axis, TileAxes

_ROWS, _COLUMNS, _DEPTHS = (16, 32, 64, 128, 192, 256), range(32, 257, 16), (64, 128, 256)
_PANEL = 64  # A tile's last dim is swizzled in panels of this many elements.


def _is_matrix(region: Region, space: str) -> bool:
    return region.space == space and region.is_whole and len(region.axes) == len(region.extents) == 2


def _is_move(op: ops.TileOp | None) -> bool:
    """Whether it loads a matrix of 16-bit floats as it is."""
    if not isinstance(op, ops.Copy) or op.disable_tma or op.src.steps or not ir.same(op.src.shape, op.dst.shape):
        return False
    is_half = op.src.dtype == op.dst.dtype and op.src.dtype in ("float16", "bfloat16")
    return is_half and op.src.space == ir.GLOBAL and _is_matrix(op.dst, ir.SHARED)


@dataclass(frozen=True, eq=False)
class GemmLoop:
    kernel: Kernel
    loop: Stmt
    fills: dict[Buffer, Stmt]
    """What each iteration loads or computes anew."""
    gemms: list[ops.Gemm]

    @staticmethod
    def match(kernel: Kernel) -> GemmLoop | None:
        """The loop, if it holds every gemm, and its iterations leave nothing behind but their terms of the sums."""
        items = ir.statements(kernel.body)
        loops = [stmt for stmt in items if type(stmt) is ir.For and ir.attrs_of(stmt).get("num_stages")]
        found, facts = GemmLoop(kernel, loops[0], {}, []) if len(loops) == 1 else None, kernel.facts()
        if found is None or not all(found._takes(stmt, facts) for stmt in ir.statements(found.loop.body)):
            return None
        rest = ir.seq(stmt for stmt in items if not stmt.same_as(found.loop))
        sums = {gemm.c.buffer for gemm in found.gemms}
        is_apart = found.fills.keys().isdisjoint(effects_of(rest).touched | sums) and not ops.find(rest, ops.Gemm)
        is_alike = len({gemm.mnk for gemm in found.gemms}) == 1 and len(sums) == len(found.gemms)
        return found if is_apart and is_alike else None

    def _takes(self, stmt: Stmt, facts: Facts) -> bool:
        op, effects = ops.tile_op(stmt), effects_of(stmt)
        on_chip = {buffer for buffer in effects.reads if ir.space_of(buffer) != ir.GLOBAL}
        if isinstance(op, ops.Gemm):
            self.gemms.append(op)
            is_sum = ir.static(op.clear) == 0 and not op.is_async and _is_matrix(op.c, ir.FRAGMENT)
            reads = {op.a.buffer, op.b.buffer} | (on_chip - {op.c.buffer})
            return is_sum and op.c.dtype == "float32" and dtypes.is_float(op.a.dtype) and reads <= self.fills.keys()
        if type(stmt) is ir.Bind:
            return _reads_only_tensors(stmt)
        tile = overwritten(stmt, facts)
        if tile is None or not tile.is_whole or tile.space == ir.GLOBAL or tile.buffer in self.fills:
            return False
        self.fills[tile.buffer] = stmt
        return on_chip <= self.fills.keys() and len(effects.writes) == 1 and not getattr(op, "is_async", False)

    def is_plain(self, context: Context) -> bool:
        """Whether TMA loads whole 16-bit operands and nothing else happens, which is what the estimate describes."""
        operands = [side for gemm in self.gemms for side in (gemm.a, gemm.b)]
        loads: list[Any] = [ops.tile_op(stmt) for stmt in self.fills.values()]
        return (
            all(_is_move(load) for load in loads)
            and all(side.is_whole for side in operands)
            and {side.buffer for side in operands} == self.fills.keys()
            and all(gemm.a.dtype == gemm.b.dtype for gemm in self.gemms)
            and all(_reads_only_tensors(stmt, buffer) for buffer, stmt in self.fills.items())
            and not any(tma.tensor_obstacle(load.src, self.kernel, context, self.axes.facts) for load in loads)
        )

    @property
    def tiling(self) -> Tiling:
        return Tiling(*self.gemms[0].mnk, self.kernel.threads, ir.attrs_of(self.loop)["num_stages"])

    @cached_property
    def axes(self) -> TileAxes:
        return TileAxes(self.kernel)

    def result_axis(self, dim: int) -> Axis | None:
        """The rows (0) or the columns (1) of the sums, if a block index steps through them."""
        for var in self.kernel.block_vars:
            axis = self.axes.along(self.gemms[0].c.buffer, dim, var)
            if axis and not axis.is_combined and all(axis.dim_of(gemm.c.buffer) == dim for gemm in self.gemms):
                if all(use.dim is not None for use in axis.uses if use.is_write):
                    return axis
        return None

    def depth_axis(self) -> Axis | None:
        dims = [(gemm.a.buffer, int(not gemm.transpose_a)) for gemm in self.gemms]
        axis = self.axes.along(*dims[0], self.loop.loop_var)
        return axis if axis and axis.members.issuperset(dims) else None

    def scalars(self) -> list[Stmt] | None:
        """The bindings before the loop that it needs. None if it needs anything else that the kernel writes."""
        items, needed, found = ir.statements(self.kernel.body), walk.variables(self.loop), list[Stmt]()
        for stmt in reversed(items):
            if type(stmt) is ir.Bind and stmt.var in needed:
                found.insert(0, stmt)
                needed |= walk.variables(stmt)
        tensors = (item for item in effects_of(ir.seq(found, self.loop)).reads if ir.space_of(item) == ir.GLOBAL)
        is_stable = effects_of(self.kernel.body).writes.isdisjoint(tensors)
        return found if is_stable and all(map(_reads_only_tensors, found)) else None

    def obstacle(self) -> str:
        if None in map(ir.static, (*self.kernel.grid, self.loop.extent)):
            return "its sizes are not known until the call"
        if min(*self.kernel.grid, int(self.loop.extent)) <= 0:
            return "it has no work"
        return "" if self.scalars() is not None else "the loop reads what the kernel writes"

    def product(self, may_clip: bool, may_split: bool, is_plain: bool) -> Product:
        """Needs static sizes. Unless the loop is plain, its steps stay as they are."""
        kernel, axes = self.kernel, [self.result_axis(0), self.result_axis(1), self.depth_axis() if is_plain else None]
        counts = dict(zip(kernel.block_vars, kernel.grid, strict=True)) | {self.loop.loop_var: int(self.loop.extent)}
        operands = self.fills.keys()

        def extent(axis: Axis | None, size: int, sizes: Sequence[int], count: int = 1) -> Extent:
            if axis is None:
                return Extent(size * count, [size], False)
            # Rows and columns past the end are not stored, and terms past the end are zeros.
            length, reach = size * counts[axis.step], axis.reach(is_write=axis is not axes[2])
            is_last = any(axis.dim_of(operand) == 1 for operand in operands)
            sizes = [item for item in sizes if item % _PANEL == 0 or not is_last]
            is_clipped = may_clip and reach is not None and 0 < reach <= length
            return Extent(reach if reach and is_clipped else length, sizes, is_clipped)

        def size_of(buffers: Sequence[Buffer], unit: int) -> Callable[[Tiling], int]:
            """Their size in units of so many bytes. The search asks for it hundreds of times."""
            sizes = [ir.bits_of(item) / 8 for item in buffers]
            olds = [[axis and axis.dim_of(item) is not None and axis.size for axis in axes[:2]] for item in buffers]

            def scaled(size: float, old: list[Any], new: Tiling) -> float:
                return float(size * (new.rows / old[0] if old[0] else 1) * (new.columns / old[1] if old[1] else 1))

            return lambda tiling: int(sum(scaled(*pair, tiling) for pair in zip(sizes, olds, strict=True))) // unit

        (m, n, k), touched = self.gemms[0].mnk, effects_of(kernel.body).touched
        shared = [buffer for buffer in touched - set(operands) if ir.space_of(buffer) == ir.SHARED]
        fragments = [buffer for buffer in touched if ir.space_of(buffer) == ir.FRAGMENT]
        extents = extent(axes[0], m, _ROWS), extent(axes[1], n, _COLUMNS)
        depth = extent(axes[2], k, _DEPTHS, int(self.loop.extent))
        batch = math.prod(kernel.grid) // math.prod(counts[axis.step] for axis in axes[:2] if axis)
        lefts, rights = (len({getattr(gemm, side).buffer for gemm in self.gemms}) for side in "ab")
        rows, columns = (item.length for item in extents)
        moved = batch * ((lefts * rows + rights * columns) * depth.length + rows * columns)
        whole = sum(ir.static(math.prod(ir.shape_of(t))) or moved for t in touched if ir.space_of(t) == ir.GLOBAL)
        return Product(
            *extents,
            depth,
            batch,
            lefts,
            rights,
            len(self.gemms),
            min(moved, whole) * ELEMENT_BYTES,
            size_of(shared, 1),
            size_of(fragments, 4),
            may_split and all(axes if is_plain else axes[:2]),
        )


def _reads_only_tensors(stmt: Stmt, *written: Buffer) -> bool:
    effects = effects_of(stmt)
    return all(ir.space_of(buffer) == ir.GLOBAL for buffer in effects.reads) and effects.writes <= set(written)
