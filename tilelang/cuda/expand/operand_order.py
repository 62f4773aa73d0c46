"""Keep a 16-bit operand in the order of the tensor that it comes from, as the tensor cores read either order.

    b[k, n] = X[n, k]            b[n, k] = X[n, k]
    c += a @ b            ->     c += a @ b.T

The fill then moves whole vectors, where it stored single elements to the same few banks.
"""

from __future__ import annotations

from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.layouts.shared_layouts import swizzled
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context

_SIDE = 32  # Either dim then makes rows that `wgmma` reads at full speed.


def keep_tensor_order(kernel: Kernel, context: Context) -> None:
    """Needs copies as parallel loops."""
    gemms = [op for op in ops.find(kernel.body, ops.Gemm) if dtypes.bits(op.a.dtype) == 16 and not op.is_async]
    if not gemms or context.on(PassConfigKey.TL_DISABLE_OPERAND_TRANSPOSE):
        return
    operands = [region for op in gemms for region in (op.a, op.b) if region.space == ir.SHARED and region.is_whole]
    fills = [nest for nest in map(Nest.match, walk.substatements(kernel.body)) if nest and _is_transposing(nest)]
    for tile in dict.fromkeys(region.buffer for region in operands):
        own, shape = [nest for nest in fills if _last_store(nest).buffer.same_as(tile)], ir.shape_of(tile)
        uses = len(own) + sum(region.buffer.same_as(tile) for region in operands)
        if not own or uses != sum(access.buffer.same_as(tile) for access in effects_of(kernel.body).accesses):
            continue
        if any(size % _SIDE for size in shape) or kernel.has_views(tile) or tile in kernel.safe_values:
            continue
        if tile not in kernel.layouts or kernel.layouts[tile] == swizzled(tile):
            context.decide(own[0].span, f"`{tile.name}`: kept in the tensor's order, and transposed by the gemm")
            _transpose(kernel, tile)


def _last_store(nest: Nest) -> Any:
    return (ir.statements(nest.body) or [None])[-1]


def _is_transposing(nest: Nest) -> bool:
    """Whether it fills a matrix whose columns are the rows of the tensors that it reads."""
    store = _last_store(nest)
    if type(store) is not ir.BufferStore or len(store.indices) != 2 or set(store.indices) != set(nest.vars):
        return False
    reads = [access for access in effects_of(nest.body).accesses if not access.is_write]
    tiles = [access for access in reads if walk.variables(*access.indices or ()) >= set(nest.vars)]
    return bool(tiles) and all(
        ir.space_of(access.buffer) == ir.GLOBAL
        and ir.static(ir.strides_of(access.buffer)[-1]) == 1
        and walk.variables(*(access.indices or ())[-1:]) & set(nest.vars) == {store.indices[0]}
        for access in tiles
    )


def _transpose(kernel: Kernel, tile: Buffer) -> None:
    new = kernel.allocate(tile.name, ir.shape_of(tile)[::-1], ir.dtype_of(tile), ir.SHARED)
    if tile in kernel.declared_at:
        kernel.declared_at[new] = kernel.declared_at[tile]

    def transposed(op: ops.Gemm) -> Stmt:
        if op.a.buffer.same_as(tile):
            op = op.replace(a=Region.whole(new), transpose_a=not op.transpose_a)
        if op.b.buffer.same_as(tile):
            op = op.replace(b=Region.whole(new), transpose_b=not op.transpose_b)
        return op.to_stmt()

    body = ops.rewrite(kernel.body, ops.Gemm, transposed)
    kernel.body = walk.redirect_elements(body, lambda buffer, at: (new, at[::-1]) if buffer.same_as(tile) else None)
    kernel.drop_unused_buffers()
