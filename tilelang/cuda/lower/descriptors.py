"""TMA and `wgmma` instructions that a program issues itself, through descriptors of its own.

Each names only the first element of its operand in shared memory. So it counts as an access to that whole buffer, which
keeps its rows unless the program gives it a layout.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field
from typing import ClassVar

from tilelang.cuda.layouts.shared_layouts import in_rows, swizzled
from tilelang.cuda.lower.flatten import panel_address
from tilelang.cuda.lower.tma import TensorMap, coordinates
from tilelang.cuda.lowering import Lowering, device
from tilelang.cuda.memory.shared_memory import BULK_ALIGNMENT
from tilelang.errors import UnsupportedError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.layout.shared import SWIZZLE_ROWS, SharedLayout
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
    layout: SharedLayout | None = field(default=None, kw_only=True)
    """The one that the program counts on, unless that is plain rows."""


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
            return [*fence, device("tma_fetch", *operands, *place, template=(0, self.eviction, True), span=span)]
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


def _through(buffer: Buffer, corner: Region) -> Region:
    """The same element under another name of its storage, if that has the same type and is dense."""
    if buffer.same_as(corner.buffer) or ir.dtype_of(buffer) != corner.dtype or len(buffer.ty.strides):
        return corner
    offset = sum(index * stride for index, stride in zip(corner.starts, ir.strides_of(corner.buffer), strict=True))
    shape = ir.shape_of(buffer)
    return Region(buffer, tuple(ir.unflatten(offset, shape)), (1,) * len(shape))


def _lay_out_operands(kernel: Kernel, addressed: list[_Addressed]) -> None:
    """A gemm's operand follows its descriptors, whichever instructions the gemm will get."""
    operands = dict.fromkeys(side.buffer for op in ops.find(kernel.body, ops.Gemm) for side in (op.a, op.b))
    given = kernel.storages(kernel.layouts)
    for buffer in (buffer for buffer in operands if kernel.storage(buffer) not in given):
        for op in (op for op in addressed if kernel.storage(op.corner.buffer).same_as(kernel.storage(buffer))):
            layout = swizzled(buffer) if op.swizzle else in_rows(buffer)
            if (swizzle := kernel.layouts.setdefault(buffer, layout).swizzle) != op.swizzle:
                message = f"T.gemm reads `{buffer.name}` with a swizzle of {swizzle} bytes, but this has {op.swizzle}"
                raise UnsupportedError(message, ir.location_of(op.span), "Give it a layout by T.annotate_layout.")


def _check_tensor_map(op: BoxCopy, kernel: Kernel, context: Context, inner: Set[Expr]) -> None:
    """The launcher builds it, without the variables in `inner`."""
    view, location = op.window.buffer, ir.location_of(op.span)
    if kernel.views[view] not in context.positions:
        raise UnsupportedError("A tensor map needs a tensor parameter or a workspace, not an address", location)
    for size in map(ir.as_expr, (*ir.shape_of(view), *ir.strides_of(view))):
        if not walk.is_pure(size) or not walk.variables(size).isdisjoint(inner):
            message = f"A tensor map is built before the launch, but its size `{size}` is computed in the kernel"
            raise UnsupportedError(message, location, "Compute it outside T.Kernel, from sizes and scalar parameters.")


def record_described_tiles(kernel: Kernel, context: Context) -> None:
    """Note their layouts. A descriptor is a plain number, so each `wgmma` may read any buffer that one was made for."""
    if not (addressed := ops.find(kernel.body, _Addressed)):
        return
    inner = {*walk.defined_variables(kernel.body), *kernel.block_vars, kernel.thread_var}
    for op in ops.find(kernel.body, BoxCopy):
        _check_tensor_map(op, kernel, context, inner)
    _lay_out_operands(kernel, addressed)
    laid_out = {kernel.storage(item): item for item, layout in kernel.layouts.items() if layout != in_rows(item)}

    def with_layout(op: _Addressed) -> Stmt | None:
        if (buffer := laid_out.get(kernel.storage(op.corner.buffer))) is None:
            return None
        return op.replace(corner=_through(buffer, op.corner), layout=kernel.layouts[buffer]).to_stmt()

    kernel.body = ops.rewrite(kernel.body, _Addressed, with_layout)
    tiles = tuple(dict.fromkeys(op.corner.buffer for op in ops.find(kernel.body, DescribeMatrix)))
    kernel.body = ops.rewrite(kernel.body, MatrixInstruction, lambda op: op.replace(tiles=tiles).to_stmt())


def plan_descriptors(kernel: Kernel, context: Context) -> None:
    """Give their buffers memory of their own, from the start of a swizzle's pattern."""
    arch = context.machine
    for op in ops.find(kernel.body, _Addressed):
        storage, location = kernel.storage(op.corner.buffer), ir.location_of(op.span)
        if not (arch.has_tma if isinstance(op, BoxCopy) else arch.has_wgmma):
            raise UnsupportedError(f"A descriptor of the program's own needs sm_90a, not {arch.name}", location)
        if op.layout is not None and op.layout != kernel.layouts.get(op.corner.buffer):
            message = f"`{storage.name}` cannot keep the layout that this counts on, as it is also used through a view"
            raise UnsupportedError(message, location, "Use one buffer, in one type, with its own layout.")
        kernel.pinned |= {storage}
        kernel.alignments[storage] = max(kernel.alignments.get(storage, BULK_ALIGNMENT), op.swizzle * SWIZZLE_ROWS)
