"""Refuse what has no meaning on Ascend, and drop what needs no code there."""

from __future__ import annotations

from typing import Any

from tilelang.ascend import hardware, tiles
from tilelang.ascend.context import Context, refusal
from tilelang.ascend.functions import CLASSIFIERS, FUNCTIONS
from tilelang.ascend.ops import SET_HF32_MODE, AscendCopy, CubeGemm, atomic_parts
from tilelang.config import PassConfigKey, has_fast_math
from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import own_effects
from tilelang.ir.intrinsics import SYNCHRONISES, Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.limits import declared_at
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.wide_indices import with_wide_indices

_NO_THREADS = "an Ascend block has no threads or warps"
_TILE_HINT = "Write it with tile operations and T.Parallel."
_ONLY_UPDATES = "Ascend's atomics only add, or take a maximum or a minimum, with no order and no old value"
_SECOND_KERNEL = "Let each block store a partial result, and combine them in a second T.Kernel."
_NEEDLESS = (Effect.BLOCK_BARRIER | SYNCHRONISES, Effect.WARP_BARRIER, Effect.AWAITS_LAUNCH, Effect.ALLOWS_LAUNCH)
"""The compiler orders a block's work itself, and launches run one after another."""
_TILE_OPS = (ops.Copy, ops.Fill, ops.Gemm, ops.Reduce, ops.Scan)
_DTYPES = frozenset({
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float8_e8m0fnu", hardware.FP4,
    *hardware.WIDE_FLOATS, *dtypes.FLOAT8,
})  # fmt: skip


def admit(kernel: Kernel, context: Context) -> None:
    """Afterwards every copy is an `AscendCopy` and every gemm a `CubeGemm`."""
    for buffer in (buffer for buffer in kernel.buffers if None in map(ir.static, ir.shape_of(buffer))):
        raise UnsupportedError(f"On Ascend, `{buffer.name}` needs a static shape", declared_at(kernel, buffer))
    shapes = (extent for param in context.func.params if ir.is_buffer(param) for extent in ir.shape_of(param))
    kernel.sizes = tuple(dict.fromkeys(extent for extent in shapes if type(extent) is ir.Var))
    kernel.ascend = tiles.Plan(context.aliases, has_fast_math(context.config))
    kernel.tensors_may_overlap = bool(context.aliases)
    indices = zip((*kernel.block_vars, kernel.thread_var), (*kernel.grid, kernel.threads), strict=True)
    kernel.body = walk.substitute(kernel.body, {var: 0 for var, extent in indices if ir.static(extent) == 1})
    rounding = "ROUND_EVEN" if context.config.get(PassConfigKey.TL_ENABLE_TF32) else ""

    def visit(stmt: Stmt) -> Any:
        nonlocal rounding
        name = ir.call_name(stmt)
        if name == SET_HF32_MODE:
            rounding = ir.call_attrs(stmt.value)["rounding"]
        if name == SET_HF32_MODE or (name and ir.call_effect(stmt) in _NEEDLESS):
            return []
        stmt = walk.map_own_expressions(stmt, _without_powers)
        op = ops.tile_op(stmt)
        _check(stmt, op, kernel)
        if isinstance(op, ops.Gemm):
            mode = (rounding or ("ROUND_EVEN" if op.tf32 else "")) if op.a.dtype == "float32" else ""
            return CubeGemm.of(op).replace(rounding=mode).to_stmt()
        if isinstance(op, ops.Copy):
            copy = AscendCopy.of(op)
            return (copy.replace(pad=tiles.safe_value(kernel, op.src, op.dst)) if copy.pad is None else copy).to_stmt()
        return walk.map_children(stmt, lambda child: walk.rewrite_statements(child, visit))

    if kernel.tensor_layouts:
        raise refusal("On Ascend a tensor cannot have a layout of its own", kernel.body)
    kernel.body = with_wide_indices(walk.rewrite_statements(kernel.body, visit), context.config)


def _without_powers(expr: Expr) -> Expr:
    """Small whole powers become products."""
    expr = walk.map_operands(expr, _without_powers)
    if ir.call_name(expr) != "pow" or type(expr.args[1]) is not ir.FloatImm or expr.args[1].value not in range(1, 9):
        return expr
    product = base = ir.cast(expr.args[0], "float32")
    for _ in range(int(expr.args[1].value) - 1):
        product = ir.Mul(product, base)
    return ir.cast(product, ir.dtype_of(expr))


def _check(stmt: Stmt, op: ops.TileOp | None, kernel: Kernel) -> None:
    if type(stmt) is ir.AttrStmt:
        raise refusal(f"The scope `{stmt.attr_key}` has no meaning on Ascend", stmt, _TILE_HINT)
    if op is not None and not isinstance(op, _TILE_OPS):
        raise refusal(f"`{op.name}` has no meaning on Ascend", stmt, _TILE_HINT)
    if isinstance(op, ops.Combining) and op.kind == "custom":
        raise refusal("Ascend has only the inclusive T.cumsum and T.cummax, and the named reductions", stmt)
    roots = walk.own_expressions(stmt) if op is None else walk.operands(stmt.value)
    if isinstance(op, ops.Copy) and op.atomic:
        _check_atomic(op.atomic, op.dst.buffer, op.memory_order, stmt)
    elif ir.call_name(stmt) == "atomic":
        operator, element, operand = atomic_parts(stmt)
        _check_atomic(operator, element.source, "", stmt)
        roots = element, operand
    for expr in walk.subexpressions(*roots):
        name = ir.call_name(expr)
        if name and name not in FUNCTIONS and name not in (*CLASSIFIERS, "if_then_else"):
            raise _refused_call(expr, stmt)
        if expr.same_as(kernel.thread_var):
            raise refusal(f"This uses the thread index, but {_NO_THREADS}", stmt, _TILE_HINT)
        if type(expr) not in (ir.TensorRegion, ir.StringImm) and ir.dtype_of(expr) not in _DTYPES:
            raise refusal(f"Ascend cannot compute in {ir.dtype_of(expr)}", stmt)
    for access in own_effects(stmt).accesses:
        is_unpacked = ir.dtype_of(access.buffer) == hardware.FP4 and not tiles.is_global(access.buffer)
        if is_unpacked and kernel.has_views(access.buffer):
            raise refusal(f"On Ascend a tile of FP4 such as `{access.buffer.name}` can have no view", stmt)
        if ir.dtype_of(access.buffer) not in _DTYPES or ir.space_of(access.buffer) == ir.BARRIER:
            raise refusal(f"Ascend has no tiles of {ir.dtype_of(access.buffer)} such as `{access.buffer.name}`", stmt)


def _check_atomic(operator: str, target: Buffer, order: str, stmt: Stmt) -> None:
    dtype = ir.dtype_of(target)
    if order not in ("", "relaxed") or operator not in ("add", "max", "min"):
        raise refusal(_ONLY_UPDATES, stmt, _SECOND_KERNEL)
    if (
        tiles.is_global(target)
        and (dtype.removeprefix("u") if operator == "add" else dtype) not in hardware.ATOMIC_TYPES
    ):
        raise refusal(f"Ascend has no atomic {operator} of {dtype} in a tensor", stmt, _SECOND_KERNEL)


def _refused_call(call: Expr, stmt: Stmt) -> Exception:
    name, effect = ir.call_name(call), ir.call_effect(call)
    if "atomic" in name:
        return refusal(_ONLY_UPDATES, stmt, _SECOND_KERNEL)
    if effect & (Effect.VARYING | Effect.EXITS | SYNCHRONISES) and Effect.FOREIGN not in effect:
        return refusal(f"`{name}` has no meaning here: {_NO_THREADS}", stmt, _TILE_HINT)
    if name == "pow":
        return refusal("On Ascend the exponent of T.pow must be a constant from 1 to 8", stmt, "Use T.exp and T.log.")
    if name == "check":
        return refusal("T.device_assert is not supported inside an Ascend kernel", stmt, "Move it before T.Kernel.")
    return refusal(f"`{name}` is not supported on Ascend: no instruction known to this compiler does it", stmt)
