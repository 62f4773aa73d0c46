"""TMA and `wgmma` instructions that a program issues itself, through descriptors of its own.

Each names only the first element of its operand in shared memory. So it counts as an access to that whole buffer, which
keeps its rows unless the program gives it a layout.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tilelang.cuda.lower.flatten import panel_address
from tilelang.cuda.lower.tma import TensorMap, coordinates
from tilelang.cuda.lowering import Lowering, device
from tilelang.cuda.memory.shared_memory import BULK_ALIGNMENT
from tilelang.errors import UnsupportedError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout.shared import SWIZZLE_ROWS
from tilelang.transform.context import Context


def _anywhere_in(buffer: Buffer, is_write: bool = False) -> Access:
    return Access(buffer, is_write, asynchronous=True, by_pointer=True)


def _first_of(region: Region, mode: str) -> Expr:
    return panel_address(region.buffer, list(region.starts), mode)


@dataclass(frozen=True, eq=False)
class _Addressed(ops.TileOp):
    effect = Effect.CONTROLS
    is_collective = ends_accesses = False
    corner: Region
    """The first element in shared memory."""
    swizzle: int


@dataclass(frozen=True, eq=False)
class BoxCopy(_Addressed):
    """Each thread that runs it gives one box to the copy engine: a load if it has a barrier, and else a store."""

    names = ("box_copy",)
    effect = Effect.CONTROLS | Effect.SIGNALS
    scalars: ClassVar[tuple[str, ...]] = ("barrier",)
    window: Region
    barrier: Expr = None
    eviction: int = 0
    is_summed: bool = False
    follows_stores: bool = False
    """Whether the kernel's own ordinary accesses may have touched the window."""

    @property
    def is_load(self) -> bool:
        return self.barrier is not None

    def accesses(self) -> list[Access]:
        outside = self.window.read(True) if self.is_load else self.window.write(self.is_summed, True)
        return [outside, _anywhere_in(self.corner.buffer, self.is_load)]

    def lower(self, at: Lowering) -> list[Stmt]:
        window, span, place = self.window, self.span, coordinates(self.window.starts)
        tensor_map = TensorMap(window.buffer, window.extents, self.swizzle, self.is_summed).reference()
        fence = [device("fence_global_proxy_async", span=span)] if self.follows_stores else []
        if self.is_load:
            operands = _first_of(self.corner, "w"), tensor_map, self.barrier
            return [*fence, device("tma_fetch", *operands, *place, template=(0, self.eviction), span=span)]
        operands = tensor_map, _first_of(self.corner, "r"), *place
        return [*fence, device("tma_store", *operands, template=(self.is_summed,), span=span)]


@dataclass(frozen=True, eq=False)
class DescribeMatrix(_Addressed):
    """Set a `wgmma` descriptor. The offsets are in bytes, as PTX defines them."""

    names = ("describe_matrix",)
    starts_accesses = False
    descriptor: Region
    leading_offset: int
    stride_offset: int

    def accesses(self) -> list[Access]:
        return [_anywhere_in(self.corner.buffer), Access(self.descriptor.buffer, True, by_pointer=True)]

    def lower(self, at: Lowering) -> list[Stmt]:
        template = self.swizzle, self.leading_offset, self.stride_offset
        value = ir.pure("matrix_descriptor", [_first_of(self.corner, "r")], "uint64", template=template)
        return [ir.store(self.descriptor.buffer, self.descriptor.starts, value, self.span)]


@dataclass(frozen=True, eq=False)
class MatrixInstruction(ops.TileOp):
    """One `wgmma`, into a thread's own array. The left operand is a descriptor, or four words of registers."""

    names = ("matrix_instruction",)
    effect = Effect.CONTROLS
    scalars: ClassVar[tuple[str, ...]] = ("sums", "left", "right", "accumulates")
    is_collective = ends_accesses = False
    sums: Expr
    left: Expr
    right: Expr
    accumulates: Expr
    template: tuple[int, str, str, bool, bool]
    tiles: tuple[Buffer, ...] = ()
    """The shared buffers that its descriptors may point into."""

    def accesses(self) -> list[Access]:
        arrays = [(self.sums, True), *([(self.left, False)] if ir.call_name(self.left) == "address" else [])]
        in_registers = [_anywhere_in(pointer.args[0].source, is_write) for pointer, is_write in arrays]
        return [*in_registers, *map(_anywhere_in, self.tiles)]

    def lower(self, at: Lowering) -> list[Stmt]:
        name = "wgmma_registers" if ir.call_name(self.left) == "address" else "wgmma_shared"
        operands = self.sums, self.left, self.right, self.accumulates
        return [device(name, *operands, template=self.template, span=self.span)]


def record_described_tiles(kernel: Kernel) -> None:
    """A descriptor is a plain number, so each `wgmma` may read any buffer that one was made for."""

    def visit(stmt: Stmt) -> Stmt | None:
        op = ops.tile_op(stmt)
        return op.replace(tiles=tiles).to_stmt() if isinstance(op, MatrixInstruction) else None

    if tiles := tuple(dict.fromkeys(op.corner.buffer for op in ops.find(kernel.body, DescribeMatrix))):
        kernel.body = walk.rewrite_statements(kernel.body, visit)


def plan_descriptors(kernel: Kernel, context: Context) -> None:
    """Give their buffers memory of their own, from the start of a swizzle's pattern."""
    ordinary = [access for access in effects_of(kernel.body).accesses if not access.asynchronous]

    def visit(stmt: Stmt) -> Stmt | None:
        op, arch = ops.tile_op(stmt), context.machine
        if not isinstance(op, _Addressed):
            return None
        if not (arch.has_tma if isinstance(op, BoxCopy) else arch.has_wgmma):
            raise UnsupportedError(
                f"A descriptor of the program's own needs sm_90a, not {arch.name}", ir.location_of(stmt)
            )
        storage = kernel.storage(op.corner.buffer)
        kernel.pinned |= {storage}
        kernel.alignments[storage] = max(kernel.alignments.get(storage, BULK_ALIGNMENT), op.swizzle * SWIZZLE_ROWS)
        if not isinstance(op, BoxCopy):
            return None
        touched = kernel.storages(access.buffer for access in ordinary if access.is_write or not op.is_load)
        return op.replace(follows_stores=kernel.storage(op.window.buffer) in touched).to_stmt()

    kernel.body = walk.rewrite_statements(kernel.body, visit)
