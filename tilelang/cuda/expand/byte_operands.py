"""Give `wgmma` the 8-bit operands that it cannot read as they are stored, because K is not their last dim.

    fill(b)                     fill(b); b_transposed[n, k] = b[k, n]
    c += a @ b           ->     c += a @ b_transposed.T

A lane holds 4 adjacent columns of an 8-bit left operand, but 2 and 2 of an accumulator. So if the left operand is
computed from an accumulator, both operands list K in the accumulator's order, and no element changes its thread. If
the right operand needs no copy, shuffles reorder the left one instead.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.layouts.gemm_plan import STEP_BYTES, plan_gemm
from tilelang.cuda.layouts.shared_layouts import swizzle
from tilelang.cuda.lower.byte_exchange import ByteExchange, accumulator_column, operand_place
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest, is_parallel, parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context
from tilelang.transform.liveness import Lifetime, lifetimes


def arrange_byte_operands(kernel: Kernel, context: Context) -> None:
    """Needs copies as parallel loops. Afterwards an 8-bit gemm has K last wherever that gets it `wgmma`."""
    gemms = ops.find(kernel.body, ops.Gemm)
    if any(dtypes.bits(op.a.dtype) == 8 and (_misplaced(op) or op.a.space == ir.FRAGMENT) for op in gemms):
        _Arranger(kernel, context, _like_accumulators(kernel, gemms)).run()


def _misplaced(op: ops.Gemm) -> list[str]:
    """The names of the operands whose last dim is not K."""
    return ["a"] * op.transpose_a + ["b"] * (not op.transpose_b)


def _like_accumulators(kernel: Kernel, gemms: list[ops.Gemm]) -> set[Buffer]:
    """The gemms' results, and the fragments of the same shape that loops compute from those."""
    nests = [effects_of(stmt) for stmt in walk.substatements(kernel.body) if is_parallel(stmt)]
    found, work = set(), [op.c.buffer for op in gemms]
    while work:
        if (source := work.pop()) not in found:
            found.add(source)
            results = (item for nest in nests if source in nest.reads for item in nest.writes)
            work += [x for x in results if ir.space_of(x) == ir.FRAGMENT and ir.shape_of(x) == ir.shape_of(source)]
    return found


class _Arranger:
    def __init__(self, kernel: Kernel, context: Context, like_accumulators: set[Buffer]) -> None:
        self.kernel, self.context, self.like_accumulators = kernel, context, like_accumulators
        self.lives = {} if kernel.has_groups else lifetimes(kernel, kernel.facts())
        self.copies: dict[tuple[Buffer, bool], Buffer] = {}
        self.after: dict[Stmt, dict[Buffer, Stmt]] = defaultdict(dict)
        """For a tile's last fill, the loops that follow it, by their targets."""
        self.reordered: set[Buffer] = set()

    def run(self) -> None:
        kernel = self.kernel
        kernel.rewrite_in_groups(self.visit)
        body = walk.rewrite_statements(
            kernel.body, lambda stmt: [stmt, *self.after[stmt].values()] if stmt in self.after else None
        )
        kernel.body = walk.redirect_elements(
            body, lambda buffer, at: (buffer, [at[0], operand_place(at[1])]) if buffer in self.reordered else None
        )

    def visit(self, stmt: Stmt, group: Group) -> Any:
        op, context = ops.tile_op(stmt), self.context
        if not isinstance(op, ops.Gemm) or dtypes.bits(op.a.dtype) != 8:
            return None
        has_wgmma = context.machine.has_wgmma and not context.on(PassConfigKey.TL_DISABLE_WGMMA)
        names, is_reordered = _misplaced(op) * has_wgmma, op.a.buffer in self.like_accumulators
        if names and (obstacle := self.obstacle(op, names, group)):
            context.decline(op.span, "gemm: no transposed copy", obstacle)
            names = []
        if not names:
            return self.exchanged(op) if is_reordered else None
        before: list[Stmt] = []
        if is_reordered:
            context.decide(op.span, f"gemm: K is reordered, so that `{op.a.buffer.name}` stays in its threads")
            op = op.replace(a=self.renamed(op) or self.reordered_copy(op, before))
        for name in names:
            copy = self.transposed(stmt, getattr(op, name), is_reordered, before)
            op = op.replace(**{name: Region.whole(copy)})
        return [*before, op.replace(transpose_a=False, transpose_b=True).to_stmt()]

    def obstacle(self, op: ops.Gemm, names: list[str], group: Group) -> str:
        context, trial = self.context, self.kernel.copy()
        if context.on(PassConfigKey.TL_DISABLE_OPERAND_TRANSPOSE):
            return "it is turned off"
        if op.is_async or context.on(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC):
            return "the program orders its own accesses to shared memory"
        for name in names:
            region = getattr(op, name)
            copy = trial.allocate(region.buffer.name, op.matrix_shape(region, True), region.dtype, ir.SHARED)
            op = op.replace(**{name: Region.whole(copy)})
        if ir.bytes_in(ir.SHARED, trial.buffers) > context.machine.shared_bytes - 1024 * len(trial.buffers):
            return "shared memory is short"
        swizzle(trial, op.a.buffer)
        swizzle(trial, op.b.buffer)
        op = op.replace(transpose_a=False, transpose_b=True)
        return plan_gemm(op, trial, group, context).declined

    def exchanged(self, op: ops.Gemm) -> list[Stmt] | None:
        """Where the right operand keeps its order, neighbouring lanes bring the left one into it."""
        context, name, before = self.context, op.a.buffer.name, list[Stmt]()
        is_off = context.on(PassConfigKey.TL_DISABLE_OPERAND_FORWARDING)
        if is_off or op.mnk[2] % STEP_BYTES or op.is_async:
            reason = "it is turned off" if is_off else f"K is not a multiple of {STEP_BYTES}, or the program awaits it"
            context.decline(op.span, f"gemm: no shuffles for `{name}`", reason)
            return None
        context.decide(op.span, f"gemm: `{name}` becomes an operand by shuffles")
        copy = self.reordered_copy(op, before)
        return [*before, ByteExchange(copy, span=op.span).to_stmt(), op.replace(a=copy).to_stmt()]

    def renamed(self, op: ops.Gemm) -> Region | None:
        """If only loops share the left operand with this gemm, they index it in the other order."""
        kernel, fragment = self.kernel, op.a.buffer
        accesses = effects_of(kernel.body).accesses
        in_tiles = [access for access in accesses if access.buffer.same_as(fragment) and access.indices is None]
        if len(in_tiles) > 1 or fragment in kernel.layouts or kernel.has_views(fragment):
            return None
        self.reordered.add(fragment)
        return op.a

    def reordered_copy(self, op: ops.Gemm, before: list[Stmt]) -> Region:
        fragment = op.a.buffer
        copy = self.kernel.allocate(f"{fragment.name}_reordered", op.a.extents, op.a.dtype, ir.FRAGMENT)

        def move(i: Expr, place: Expr) -> Stmt:
            return ir.store(copy, [i, place], ir.load(fragment, [i, accumulator_column(place)]), op.span)

        before.append(parallel(op.a.extents, move, op.span))
        return Region.whole(copy)

    def transposed(self, gemm: Stmt, region: Region, is_reordered: bool, before: list[Stmt]) -> Buffer:
        """The copy is made as soon as the tile is filled, where it serves all gemms and other warps can make it."""
        kernel, span, axes = self.kernel, gemm.span, ops.Gemm.matrix_axes(region)
        life, shape = self.steady_lifetime(gemm, region), ops.Gemm.matrix_shape(region, True)
        copy = self.copies.get((region.buffer, is_reordered)) if life else None
        if copy is None:
            copy = kernel.allocate(f"{region.buffer.name}_transposed", shape, region.dtype, ir.SHARED)
            kernel.declared_at[copy] = span
            swizzle(kernel, region.buffer)

        def move(n: Expr, k: Expr) -> Stmt:
            return ir.store(copy, [n, k], region.load([accumulator_column(k) if is_reordered else k, n], axes), span)

        if life is None:
            before.append(parallel(shape, move, span))
            return copy
        self.copies[region.buffer, is_reordered] = copy
        self.after[[*life.fills][-1]][copy] = parallel(shape, move, span)
        staged = [buffer for buffer, own in self.lives.items() if own[0].stages > 1]
        needed = ir.bytes_in(ir.SHARED, [*kernel.buffers, *staged, *self.copies.values()]) + 1024 * len(kernel.buffers)
        if life.stages > 1 and needed <= self.context.machine.shared_bytes:
            # A second slot of its own lets other warps run ahead, which gains more than a third stage.
            kernel.stages[copy] = 2
            kernel.pinned |= {copy}
        return copy

    def steady_lifetime(self, gemm: Stmt, region: Region) -> Lifetime | None:
        """That of a whole operand which is complete after its fills, and does not change afterwards."""
        for life in self.lives.get(region.buffer, ()) if region.is_whole else ():
            users = ir.seq(life.users)
            if gemm in set(walk.substatements(users)) and region.buffer not in effects_of(users).writes:
                is_awaited = all((nest := Nest.match(fill)) and not nest.attrs.get("is_async") for fill in life.fills)
                return life if is_awaited else None
        return None
