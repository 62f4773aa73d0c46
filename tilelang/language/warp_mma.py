"""`T.ptx_mma` and `T.ptx_ldmatrix`: single instructions, on registers that the program lays out as PTX says."""

from __future__ import annotations

import math
from typing import Any

from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.language import types, values
from tilelang.language.allocate import alloc_local, view
from tilelang.language.buffers import Buffer
from tilelang.language.builder import current, refuse
from tilelang.language.regions import buffer_behind, elements_at, pointed_at, store

_SHORT_NAMES = {
    "fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "tf32": "float32", "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2", "s8": "int8", "u8": "uint8", "s32": "int32",
}  # fmt: skip
# For each depth of an instruction, the sets of types that may be multiplied with each other.
_OPERANDS = {8: [{"float32"}], 16: [{"float16"}, {"bfloat16"}], 32: [set(dtypes.FLOAT8), {"int8", "uint8"}]}


def operand_type(name: Any) -> str:
    return types.ir_dtype(_SHORT_NAMES.get(name, name))


def can_multiply(depth: int, a: str, b: str) -> bool:
    return any({a, b} <= allowed for allowed in _OPERANDS.get(depth, ()))


def typed_registers(data: Any, index: Any, dtype: str, mode: str) -> Expr:
    """A `dtype` pointer, `index` of the array's own elements into it."""
    if buffer_behind(data) is None or ir.space_of(data.args[0].source) != ir.LOCAL:
        raise refuse(
            "The registers of a matrix instruction are the `.data` of T.alloc_local arrays", error=UnsupportedError
        )
    array = Buffer(data.args[0].source)
    own_bits, bits = dtypes.bits(array.dtype), dtypes.bits(dtype)
    typed = view(array, [math.prod(array.shape) * own_bits // bits], dtype)
    offset = values.simplified(values.integer(index, "An offset") * own_bits // bits)
    return ir.address(ir.load(typed.var, [offset]), mode)


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: bool = False,
) -> None:
    """`mma.sync` of a 16x8 tile, summed in float32 or int32. A float16 accumulator is rounded after each call."""
    a, b, c = map(operand_type, (A_dtype, B_dtype, C_dtype))
    is_known = any(shape == f"m16n8k{depth}" and can_multiply(depth, a, b) for depth in _OPERANDS)
    is_known &= c in (("float32", "float16") if dtypes.is_float(a) else ("int32",)) and (A_layout, B_layout) == (
        "row",
        "col",
    )
    if not is_known or values.truth(saturate) is not False:
        message = f"T.ptx_mma has no {shape}.{A_layout}.{B_layout} of {a} by {b} into {c} with saturate={saturate}"
        raise refuse(message, "Use T.gemm.", UnsupportedError)
    factors = typed_registers(multiplicand_a, a_index, a, "r"), typed_registers(multiplicand_b, b_index, b, "r")
    sums = typed_registers(accumulator, c_index, c, "rw")
    if c != "float16":
        current().evaluate(ir.call("mma", [sums, *factors]), "T.ptx_mma")
        return
    current().name_hints = ["sums"]
    halves, wide = elements_at(sums.args[0], 4, "The accumulator"), alloc_local(4, "float32")
    for place, half in enumerate(halves):
        wide[place] = half
    current().evaluate(ir.call("mma", [ir.address(wide.at(0), "rw"), *factors]), "T.ptx_mma")
    for place, half in enumerate(halves):
        store(half, wide.at(place))


def ptx_ldmatrix(trans: Any, num: int, src_access_ptr: Any, dst_access_ptr: Any) -> None:
    """`ldmatrix` of 2 or 4 matrices of 8 rows. Each lane names 16 bytes of shared memory, and gets a word of each."""
    count, pointers = values.constant(num, "`num`"), (dst_access_ptr, src_access_ptr)
    elements = list(map(pointed_at, pointers))
    spaces = [None if element is None else ir.space_of(element.source) for element in elements]
    if count not in (2, 4) or spaces != [ir.LOCAL, ir.SHARED]:
        raise refuse("T.ptx_ldmatrix loads 2 or 4 matrices from shared memory into a T.alloc_local array")
    operands = map(ir.address, elements, "wr")
    template = count, bool(values.constant(trans, "`trans`"))
    current().evaluate(ir.call("load_matrices", operands, template=template), "T.ptx_ldmatrix")
