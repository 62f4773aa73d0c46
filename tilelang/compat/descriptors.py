"""TileLang's single Hopper instructions, for programs that build their own descriptors and lay out their own tiles."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilelang.cuda.lower.descriptors import BoxCopy, DescribeMatrix, MatrixInstruction
from tilelang.cuda.lower.tma import MAX_BOX
from tilelang.errors import DTypeError, ShapeError, UnsupportedError
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.ir.region import Region
from tilelang.language import math_op, values
from tilelang.language.allocate import alloc_local, make_tensor
from tilelang.language.buffers import Buffer
from tilelang.language.builder import current, refuse
from tilelang.language.expert.barriers import barrier_pointer
from tilelang.language.regions import buffer_behind, pointed_at
from tilelang.language.scalars import exposed
from tilelang.language.threads import intrinsic
from tilelang.language.warp_mma import can_multiply, operand_type, typed_registers

__all__ = [
    "alloc_wgmma_desc",
    "create_tma_descriptor",
    "increase_descriptor_offset",
    "initialize_wgmma_descriptor",
    "pack_b16",
    "ptx_stmatrix",
    "ptx_wgmma_rs",
    "ptx_wgmma_ss",
    "tma_load",
    "tma_store",
]

# By the values of the driver's enumerations, and of a `wgmma` descriptor's field.
_MAP_TYPES = dict(enumerate("uint8 uint16 uint32 int32 uint64 int64 float16 float32 float64 bfloat16".split()))
_MAP_SWIZZLES = dict(enumerate((0, 32, 64, 128)))
_MATRIX_SWIZZLES = dict(enumerate((0, 128, 64, 32)))
_NEVER_SUMMED = ("uint8", "uint16", "float64")
_EVICTIONS = {code: code for code in range(3)}
_UNIT = 16  # Bytes. A `wgmma` descriptor counts in these.


def _chosen(table: dict[int, Any], code: Any, what: str) -> Any:
    if (code := values.constant(code, what)) not in table:
        raise refuse(f"{what} must be from 0 to {max(table)}, but is {code}", error=UnsupportedError)
    return table[code]


def _corner(pointer: Any, what: str) -> Region:
    element = pointed_at(pointer)
    if element is None or ir.space_of(element.source) != ir.SHARED:
        raise refuse(f"{what} needs a pointer to shared memory", "Use T.access_ptr.", DTypeError)
    builder, buffer = current(), ir.interned(element.source)
    builder.described.add(builder.kernel(what).views.get(buffer, buffer))
    builder.require_exact_layouts()
    return Region(buffer, tuple(element.indices), (1,) * len(element.indices))


def _emit(what: str, make: Callable[[ir.Span], Any]) -> None:
    if any(frame.kind == "parallel" for frame in current().frames):
        raise refuse(f"{what} cannot be inside T.Parallel", "Use T.serial, and choose the threads by their index.")
    current().emit_tile_op(what, make)


@dataclass(frozen=True, eq=False)
class TensorDescriptor:
    """A strided view of a tensor, and the box in which the copy engine moves it."""

    view: ir.Buffer
    box: tuple[int, ...]
    swizzle: int


@exposed
def create_tma_descriptor(dtype: Any, rank: Any, data: Any, *fields: Any) -> TensorDescriptor:
    """As `cuTensorMapEncodeTiled`, fastest dim first.

    `fields` are `rank` extents, strides in bytes, extents of the box and steps, and then the interleave, the swizzle,
    the L2 promotion and the fill. The first stride and the promotion have no effect.
    """
    dtype, rank = _chosen(_MAP_TYPES, dtype, "A tensor map's type"), values.constant(rank, "A tensor map's rank")
    tensor, size = buffer_behind(data), dtypes.size(dtype)
    if tensor is None or ir.space_of(tensor) != ir.GLOBAL or not 1 <= rank <= 5 or len(fields) != 4 * rank + 4:
        raise refuse("A tensor map takes a tensor's `.data`, 1 to 5 dims with four values each, and four options")
    shape, strides = ([values.integer(item, "A size") for item in fields[at : at + rank]] for at in (0, rank))
    *lengths, interleave, swizzle, _, fill = (values.constant(item, "A box's field") for item in fields[2 * rank :])
    box, swizzle = lengths[:rank], _chosen(_MAP_SWIZZLES, swizzle, "A tensor map's swizzle")
    if interleave or fill or set(lengths[rank:]) != {1}:
        raise refuse("A tensor map cannot interleave, skip elements or fill with NaNs", error=UnsupportedError)
    if not all(0 < extent <= MAX_BOX for extent in box) or box[0] * size % 16 or 0 < swizzle < box[0] * size:
        message = f"A box has extents up to {MAX_BOX}, and rows of 16-byte units that fit its swizzle, unlike {box}"
        raise refuse(message, error=ShapeError)
    if not all(current().facts.is_multiple(stride, size) for stride in strides[1:]):
        raise refuse("A tensor map's strides must be whole elements", error=ShapeError)
    steps = [1, *(values.simplified(stride // size) for stride in strides[1:])]
    current().name_hints = [tensor.name]
    return TensorDescriptor(make_tensor(data, shape[::-1], dtype, steps[::-1]).var, tuple(box[::-1]), swizzle)


def _copy_box(what: str, descriptor: Any, pointer: Any, coordinates: list[Any], **options: Any) -> None:
    if not isinstance(descriptor, TensorDescriptor) or len(coordinates) != len(descriptor.box):
        raise refuse(f"{what} needs the result of T.create_tma_descriptor, and a coordinate for each of its dims")
    if options.get("is_summed") and (dtype := ir.dtype_of(descriptor.view)) in _NEVER_SUMMED:
        raise refuse(f"TMA cannot add {dtype}", "Use T.atomic_add.", UnsupportedError)
    starts = tuple(values.integer(index, "A coordinate") for index in reversed(coordinates))
    operands = _corner(pointer, what), descriptor.swizzle, Region(descriptor.view, starts, descriptor.box)
    _emit(what, lambda span: BoxCopy(*operands, **options, span=span))


@exposed
def tma_load(descriptor: Any, barrier: Any, pointer: Any, *rest: Any) -> None:
    """Load one box. `rest` are its coordinates and an eviction policy. The program expects its bytes on `barrier`."""
    *coordinates, policy = rest or [0]
    barrier = barrier if ir.call_name(barrier) == "address" else barrier_pointer(barrier, "T.tma_load")
    eviction = _chosen(_EVICTIONS, policy, "An eviction policy")
    _copy_box("T.tma_load", descriptor, pointer, coordinates, barrier=barrier, eviction=eviction)


@exposed
def tma_store(descriptor: Any, pointer: Any, *rest: Any) -> None:
    """Store one box. `rest` are its coordinates, whether to add, and an eviction policy, which has no effect."""
    *coordinates, adds, _ = rest if len(rest) > 1 else [0, 0]
    _copy_box("T.tma_store", descriptor, pointer, coordinates, is_summed=bool(values.constant(adds, "Whether to add")))


@exposed
def alloc_wgmma_desc(dtype: Any = "uint64") -> Buffer:
    """A variable for a `wgmma` descriptor."""
    return alloc_local(1, "uint64")


def _variable(descriptor: Any) -> ir.Buffer:
    variable = descriptor.var if isinstance(descriptor, Buffer) else buffer_behind(descriptor)
    kind = None if variable is None else (ir.space_of(variable), ir.dtype_of(variable), ir.shape_of(variable))
    if kind != (ir.LOCAL, "uint64", (1,)):
        raise refuse("This needs a descriptor from T.alloc_wgmma_desc", error=DTypeError)
    return variable


def _advanced(descriptor: Any, distance: Expr) -> Expr:
    return ir.pure("advance_descriptor", [ir.load(_variable(descriptor), [0]), ir.cast(distance, "int32")], "uint64")


@exposed
def initialize_wgmma_descriptor(
    descriptor: Any,
    start_address: Any,
    layout_type_: Any = 0,
    leading_byte_offset: Any = 0,
    stride_byte_offset: Any = 0,
) -> None:
    """Set the fields as PTX encodes them, so the offsets count 16 bytes."""
    what = "T.initialize_wgmma_descriptor"
    leading, stride = (values.constant(offset, "An offset") for offset in (leading_byte_offset, stride_byte_offset))
    if not (0 <= leading < 2**14 and 0 <= stride < 2**14):
        raise refuse(f"The offsets of {what} have 14 bits, but are {leading} and {stride}")
    operands = _corner(start_address, what), _chosen(_MATRIX_SWIZZLES, layout_type_, "A descriptor's layout")
    variable = Region.whole(_variable(descriptor))
    _emit(what, lambda span: DescribeMatrix(*operands, variable, leading * _UNIT, stride * _UNIT, span=span))


@exposed
def increase_descriptor_offset(descriptor: Any, offset: Any) -> None:
    """Move its start on by `offset` bytes."""
    Buffer(_variable(descriptor))[0] = _advanced(descriptor, values.integer(offset, "An offset"))


def _words(data: Any, offset: Any, dtype: str, mode: str, count: int) -> Expr:
    """A pointer to `count` registers of a local array."""
    pointer = typed_registers(data, offset, dtype, mode)
    (first,), (size,) = pointer.args[0].indices, ir.shape_of(pointer.args[0].source)
    last = size - count * 32 // dtypes.bits(dtype)
    if last < 0 or current().facts.proves(ir.Or(ir.as_expr(first < 0), ir.as_expr(first > last))):
        message = f"This wgmma takes {count} registers of `{data.args[0].source.name}`, which reach outside it"
        raise refuse(message, error=ShapeError)
    return pointer


def _multiply(shape: str, names: tuple[str, str, str], are_k_major: tuple[Any, Any], left: Any, *rest: Any) -> None:
    """`left` gives the left operand for its type."""
    right, right_offset, sums, sums_offset, scale_out, *scales_in = rest
    (a, b, c), sizes = map(operand_type, names), re.fullmatch(r"m64n(\d+)k(\d+)", shape)
    turns_a, turns_b = (not values.constant(flag, "Whether K is the last dim") for flag in are_k_major)
    width, depth = map(int, sizes.groups()) if sizes else (0, 0)
    is_known = can_multiply(depth, a, b) and c == ("float32" if dtypes.is_float(a) else "int32")
    is_known &= 0 < width <= 256 and width % (16 if c == "int32" and width > 24 else 8) == 0
    if not is_known or ((turns_a or turns_b) and dtypes.bits(a) != 16):
        raise refuse(f"There is no wgmma {shape} of {a} by {b} into {c} in this order", "Use T.gemm.", UnsupportedError)
    if any(values.constant(scale, "The scale of an operand") != 1 for scale in scales_in):
        raise refuse("A wgmma cannot negate its operands", error=UnsupportedError)
    right = _advanced(right, values.integer(right_offset, "An offset") * _UNIT)
    operands = _words(sums, sums_offset, c, "rw", width // 2), left(a), right, ir.as_expr(values.truth(scale_out))
    _emit("A wgmma", lambda span: MatrixInstruction(*operands, (width, a, b, turns_a, turns_b), span=span))


@exposed
def ptx_wgmma_ss(
    dtype: Any,
    wgmma_prefix: str,
    a_is_k_major: Any,
    b_is_k_major: Any,
    a_dtype: str,
    b_dtype: str,
    accum_dtype: str,
    A_desc: Any,
    A_offset: Any,
    *rest: Any,
) -> None:
    """`wgmma` of two operands in shared memory, whose offsets count 16 bytes.

    `rest` are B's descriptor and offset, the sums' `.data` and offset, whether to add to them, and two scales of 1.
    """
    left = _advanced(A_desc, values.integer(A_offset, "An offset") * _UNIT)
    _multiply(wgmma_prefix, (a_dtype, b_dtype, accum_dtype), (a_is_k_major, b_is_k_major), lambda _: left, *rest)


@exposed
def ptx_wgmma_rs(
    dtype: Any,
    wgmma_prefix: str,
    b_is_k_major: Any,
    a_dtype: str,
    b_dtype: str,
    accum_dtype: str,
    A_buf: Any,
    A_offset: Any,
    *rest: Any,
) -> None:
    """The same with the left operand in a local array, from its element `A_offset` on."""

    def left(kind: str) -> Expr:
        return _words(A_buf, A_offset, kind, "r", 4)

    _multiply(wgmma_prefix, (a_dtype, b_dtype, accum_dtype), (True, b_is_k_major), left, *rest)


@exposed
def pack_b16(low: Any, high: Any) -> Expr:
    """The bits of two 16-bit values as one word."""
    low, high = (ir.cast(math_op.reinterpret(half, "uint16"), "uint32") for half in (low, high))
    return ir.BitwiseOr(low, ir.LShift(high, ir.const(16, "uint32")))


@exposed
def ptx_stmatrix(trans: Any, num: Any, pointer: Any, *words: Any) -> None:
    """`stmatrix` of four matrices. Each lane names 16 bytes of shared memory, and gives a word of each matrix."""
    words = tuple(word for word in words if not (isinstance(word, str) and word == "m8n8"))
    if (values.constant(trans, "`trans`"), values.constant(num, "`num`"), len(words)) != (0, 4, 4):
        raise refuse("T.ptx_stmatrix stores four m8n8 matrices, and cannot transpose them", error=UnsupportedError)
    row = ir.address(_corner(pointer, "T.ptx_stmatrix").load(()), "w")
    current().name_hints = ["matrices"]
    held = alloc_local(4, "uint32")
    for place, word in enumerate(words):
        held[place] = math_op.reinterpret(word, "uint32")
    intrinsic("store_matrices", row, ir.address(held.at(0), "r"))
