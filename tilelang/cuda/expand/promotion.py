"""Find the fp8 gemms whose sums the tensor cores would cut short.

The tensor cores align fp8 products to the largest term, the accumulator included, and keep 13 bits below it. Over a
long K the new terms vanish. A gemm that is *promoted* sums at most `PROMOTION_DEPTH` products there, from zero, and
adds that partial sum to its accumulator in float32.
"""

from __future__ import annotations

from functools import cache

from tilelang.config import PassConfigKey, has_fast_math
from tilelang.cuda.analysis.occupancy import gemm_registers
from tilelang.cuda.layouts.gemm_plan import PROMOTION_DEPTH
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.context import Context

_TOO_DEEP = PROMOTION_DEPTH + 1
_FEWEST_REGISTERS = 16


def promote_fp8_sums(kernel: Kernel, context: Context) -> None:
    """Needs gemms that sum into whole fragments, and fills as parallel loops.

    Afterwards `Gemm.promotion` is set on each fp8 gemm, unless its accumulator provably holds at most
    `PROMOTION_DEPTH` products since it was cleared.
    """
    if context.on(PassConfigKey.TL_ENABLE_FP8_FAST_ACCUM, has_fast_math(context.config)):
        return
    loops = kernel.body, *walk.find(kernel.body, ir.For, ir.While)  # An inner one comes later, and so wins.
    gemms = {stmt: loop for loop in loops for stmt in walk.substatements(loop) if _fp8_gemm(stmt)}
    accumulators = {gemm.c.buffer for gemm in map(_fp8_gemm, gemms) if gemm}
    lossy = {stmt for buffer in accumulators for stmt in _lossy_gemms(kernel.body, buffer)}

    def visit(stmt: Stmt, group: Group) -> Stmt | None:
        if stmt not in lossy or (gemm := _fp8_gemm(stmt)) is None:
            return None
        # It may take what a thread has left beside the fragments of its loop.
        held = ir.bytes_in(ir.FRAGMENT, effects_of(gemms[stmt]).touched) // (4 * group.count)
        spare = gemm_registers(kernel, context.machine, group) - held
        return gemm.replace(promotion=max(_FEWEST_REGISTERS, spare)).to_stmt()

    if lossy:
        kernel.rewrite_in_groups(visit)


def _fp8_gemm(stmt: Stmt) -> ops.Gemm | None:
    op = ops.tile_op(stmt)
    return op if isinstance(op, ops.Gemm) and op.a.dtype in dtypes.FLOAT8 else None


def _lossy_gemms(body: Stmt, sums: Buffer) -> set[Stmt]:
    """A forward dataflow analysis of the depth: the most products that `sums` holds since it was cleared."""
    lossy: set[Stmt] = set()

    @cache
    def after(stmt: Stmt, depth: int) -> int:
        if sums not in effects_of(stmt).writes:
            return depth
        gemm, nest = _fp8_gemm(stmt), Nest.match(stmt)
        if gemm is not None:
            depth = min(_TOO_DEEP, (0 if ir.static(gemm.clear) == 1 else depth) + gemm.mnk[2])
            lossy.update([stmt] if depth == _TOO_DEEP else [])
            return depth
        if nest is not None or sums in own_effects(stmt).writes:
            return 0 if nest is not None and _resets(nest, sums) else _TOO_DEEP
        if type(stmt) is ir.IfThenElse:
            return max(after(stmt.then_case, depth), depth if stmt.else_case is None else after(stmt.else_case, depth))
        if ir.is_loop(stmt):
            return after_loop(stmt, depth)
        for child in walk.children(stmt):
            depth = after(child, depth)
        return depth

    def after_loop(loop: Stmt, depth: int) -> int:
        if walk.leaves_early(loop.body, counts_exits=False):
            return max(_TOO_DEEP, after(loop.body, _TOO_DEEP))
        trips = ir.static(loop.extent) if type(loop) is ir.For else None
        for _ in range(_TOO_DEEP + 1 if trips is None else min(trips, _TOO_DEEP + 1)):
            depth = max(after(loop.body, depth), depth if trips is None else 0)
        return depth

    after(body, _TOO_DEEP)
    return lossy


def _resets(nest: Nest, sums: Buffer) -> bool:
    """Whether the loop's last write to `sums` sets all of it to values that lose no bits: zeros, or a mask's."""
    *_, last = (stmt for stmt in ir.statements(nest.body) if sums in effects_of(stmt).writes)
    is_whole = type(last) is ir.BufferStore and nest.covers(sums, last.indices)
    return is_whole and not walk.leaves_early(nest.body) and _is_zero_or_infinite(last.value)


def _is_zero_or_infinite(value: Expr) -> bool:
    if type(value) is ir.Cast:
        return _is_zero_or_infinite(value.value)
    if ir.is_choice(value):
        return all(map(_is_zero_or_infinite, walk.operands(value)[1:]))
    return type(value) in (ir.IntImm, ir.FloatImm) and abs(value.value) in (0, float("inf"))
