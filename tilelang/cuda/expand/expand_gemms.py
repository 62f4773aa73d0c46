"""A gemm gets operands that a matrix instruction takes, or else becomes multiply-adds."""

from __future__ import annotations

from tilelang.config import PassConfigKey, has_fast_math
from tilelang.cuda.expand.expander import Expander
from tilelang.cuda.expand.split_gemms import add_product, split_gemm, splitting_obstacle
from tilelang.cuda.layouts.gemm_plan import is_split, tensor_core_obstacle
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region


def expand_gemm(expander: Expander, op: ops.Gemm) -> list[Stmt]:
    context, before, after = expander.context, [], []
    obstacle = tensor_core_obstacle(context.machine, op, expander.group)
    has_instruction = not obstacle
    if context.on(PassConfigKey.TL_ENABLE_TF32, has_fast_math(context.config)):
        op = op.replace(tf32=True)
    if obstacle:
        context.decline(op.span, "gemm: multiply-add", obstacle)
    elif is_split(op) and context.machine.has_wgmma:
        if not (obstacle := splitting_obstacle(expander, op)):
            return split_gemm(expander, op)
        context.decline(op.span, "gemm: no wgmma", obstacle)
    for name in ("a", "b"):
        region = getattr(op, name)
        in_registers = name == "a" and has_instruction and region.space == ir.FRAGMENT and not op.transpose_a
        is_usable = _is_plain_matrix(expander, region) if in_registers else region.space == ir.SHARED
        if not is_usable or region.steps or expander.kernel.may_alias(region.buffer, op.c.buffer):
            space = ir.FRAGMENT if in_registers else ir.SHARED
            held, load = expander.moved(region, op.matrix_axes(region), space)
            op = op.replace(**{name: held})
            before.append(load)
    dtype = _sum_type(op, has_instruction)
    if not (_is_plain_matrix(expander, op.c) and op.c.dtype == dtype):
        c, axes = op.c, op.matrix_axes(op.c)
        sums = expander.temporary(c, "sums", op.mnk[:2], dtype)
        if dtypes.is_float(c.dtype) and not dtypes.is_float(dtype):
            # Integer sums cannot start from a float's value, so they are added to it afterwards.
            after.append(add_product(expander, op, sums))
            op = op.replace(clear=ir.as_expr(True))
        else:
            load = expander.define(sums, lambda *at: c.load(at, axes))
            before.append(ir.when(ir.negate(op.clear), load, span=op.span))
            after.append(expander.assign(c, lambda *at: ir.load(sums.buffer, at), axes))
        op = op.replace(c=sums, is_async=False)
    return [*before, *([op.to_stmt()] if has_instruction else _multiply_adds(expander, op)), *after]


def _is_plain_matrix(expander: Expander, region: Region) -> bool:
    return expander.is_plain_fragment(region) and len(region.extents) == 2


def _sum_type(op: ops.Gemm, has_instruction: bool) -> str:
    if has_instruction:
        return "float32" if dtypes.is_float(op.a.dtype) else "int32"
    dtype = dtypes.accumulator(op.c.dtype)
    return dtypes.promote(dtype, "int32") if dtypes.is_integer(dtype) else dtype


def _multiply_adds(expander: Expander, op: ops.Gemm) -> list[Stmt]:
    span, dtype, step = op.span, op.c.dtype, ir.variable("k")

    def multiply_add(i: Expr, j: Expr) -> Expr:
        a, b = ir.load(op.a.buffer, op.a_indices(i, step)), ir.load(op.b.buffer, op.b_indices(step, j))
        product = ir.Mul(ir.cast(a, dtype), ir.cast(b, dtype))
        # Integers wrap, as they do on the tensor cores.
        product = ir.wrapping(product) if dtype in ("int32", "int64") else product
        return ops.accumulate("sum", ir.load(op.c.buffer, [i, j]), product)

    clear = ir.when(op.clear, expander.assign(op.c, lambda *_: 0), span=span)
    return [clear, ir.loop(step, op.mnk[2], expander.define(op.c, multiply_add), span=span)]
