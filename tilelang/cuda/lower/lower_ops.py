"""Lower every tile operation and parallel loop to what one thread does."""

from __future__ import annotations

from typing import Any

from tilelang.cuda.arch import WARP
from tilelang.cuda.lower.collectives import lower_reduce, lower_scan
from tilelang.cuda.lower.mma import lower_mma
from tilelang.cuda.lower.partition import Registers, partition
from tilelang.cuda.lower.sorting import lower_sort
from tilelang.cuda.lower.wgmma import await_gemms, lower_wgmma
from tilelang.cuda.lowering import Lowering, device
from tilelang.cuda.memory.barriers import can_synchronise
from tilelang.cuda.memory.lock_step import BARRIER
from tilelang.cuda.schedule.explicit_registers import separated_roles
from tilelang.errors import ResourceError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import ASSUME
from tilelang.ir.kernel import SLOT, Group, Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.ir.sorting import Sort
from tilelang.transform.context import Context

_BARRIER_IDS = 16
_COLLECTIVES: dict[type, Any] = {ops.Reduce: lower_reduce, ops.Scan: lower_scan, Sort: lower_sort}


def lower_ops(kernel: Kernel, context: Context) -> None:
    _Lowerer(kernel, context).run()


def _is_member(index: Expr, unit: int, group: Group, parent: Group) -> Expr:
    end = group.start + group.count
    above, below = index >= group.start // unit, index < end // unit
    return ir.all_of([group.start <= parent.start or above, end >= parent.start + parent.count or below])


class _Lowerer:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel = kernel
        self.context = context
        self.registers = Registers(kernel)
        self.warp = ir.variable("warp")
        kernel.ranges[self.warp] = 0, -(-kernel.threads // WARP)
        self.facts = kernel.facts()
        named = (stmt for stmt in walk.substatements(kernel.body) if ir.Effect.NAMED_BARRIER in ir.call_effect(stmt))
        taken = {ir.static(stmt.value.args[0]) for stmt in named} | kernel.named_barriers
        # A block holds all ids up to its highest, and resident blocks share few of them. Low ids are therefore
        # best, but ids that are computed or in CUDA text are likely to be those.
        are_all_known = None not in taken and not effects_of(kernel.body).has(ir.Effect.FOREIGN)
        # Few blocks with trading roles are resident. There, id 15 was 1 to 3% faster than id 1 in attention's backward.
        is_low = are_all_known and not (kernel.roles and kernel.entry_registers)
        self.free_ids = sorted(set(range(1, _BARRIER_IDS)) - taken, reverse=is_low)
        self.barrier_ids: dict[Group, int] = {}

    def run(self) -> None:
        kernel = self.kernel
        everyone, (opening, roles) = kernel.all_threads, separated_roles(kernel)
        # The roles then meet at a barrier from different places, which `__syncthreads` does not allow.
        self.barrier_ids |= {everyone: 0} if roles else {}
        copies = [(role, self.block(copy, everyone), kernel.span) for role, copy in roles]
        body = ir.seq(self.block(ir.seq(opening), everyone), self.branches(copies, everyone))
        warp: Expr = kernel.thread_var // WARP
        warp = ir.call("warp_uniform", [warp], "int32") if kernel.threads % WARP == 0 else warp
        kernel.body = ir.seq(ir.Bind(self.warp, warp) if self.warp in walk.variables(body) else None, body)
        kernel.body = walk.redirect_elements(kernel.body, self.registers.element)

    def block(self, body: Stmt, group: Group) -> Stmt:
        result: list[Stmt] = []
        chain: list[tuple[Group, Stmt, Span]] = []
        for stmt in [*ir.statements(body), None]:
            inner = None if stmt is None else Group.match(stmt)
            if chain and (inner is None or any(inner.meets(other) for other, *_ in chain)):
                result.append(self.branches(chain, group))
                chain = []
            if stmt is not None and inner is not None:
                chain.append((inner, self.block(stmt.body, inner), stmt.span))
            elif stmt is not None:
                result.append(ir.seq(self.statement(stmt, group)))
        return ir.seq(result)

    def branches(self, chain: list[tuple[Group, Stmt, Span]], parent: Group) -> Stmt:
        """Disjoint groups become one if/else chain, which `setmaxnreg` needs."""
        result, thread = None, self.kernel.thread_var
        is_complete = sum(group.count for group, *_ in chain) == parent.count
        for group, body, span in reversed(chain):
            test = _is_member(thread, 1, group, parent)
            if group.start % WARP == 0 and group.count % WARP == 0:
                # The CUDA compiler keeps code on the uniform datapath only under a test that it knows whole warps pass.
                body, test = ir.scoped(ASSUME, 0, body, test), _is_member(self.warp, WARP, group, parent)
            result = body if result is None and is_complete else ir.when(test, body, result, span)
        return result

    def statement(self, stmt: Stmt, group: Group) -> Any:
        nest, op, name = Nest.match(stmt), ops.tile_op(stmt), ir.call_name(stmt)
        at = Lowering(self.kernel, group, self.registers, self.facts, self.warp)
        if nest is not None:
            written = (inner for inner in walk.substatements(nest.body) if ir.call_name(inner) == "sync_threads")
            body = walk.rewrite_statements(nest.body, {inner: self.barrier(group, inner) for inner in written}.get)
            return partition(nest.with_body(body), group, self.kernel, self.registers, self.facts)
        if isinstance(op, ops.Gemm):
            return lower_wgmma(op, at) if op.plan.wgmma_n else lower_mma(op, at)
        if isinstance(op, ops.Await) and op.work == "gemm":
            return await_gemms(op.pending, op.finished, at, op.span)
        if isinstance(op, ops.Await):
            return device("await_copies", template=(op.pending,), span=op.span) if op.work == "copy" else []
        if op is not None:
            lowered = _COLLECTIVES.get(type(op), type(op).lower)(op, at)
            return [self.barrier(group, item) if ir.call_name(item) == BARRIER else item for item in lowered]
        if name in (BARRIER, "sync_threads"):
            return self.barrier(group, stmt)
        if type(stmt) is ir.AttrStmt and stmt.attr_key not in (SLOT, ASSUME):
            return self.block(stmt.body, group)
        return walk.map_children(stmt, lambda child: self.block(child, group))

    def barrier(self, group: Group, stmt: Stmt) -> Stmt:
        vote = walk.operands(stmt.value)
        if (group == self.kernel.all_threads and group not in self.barrier_ids) or not can_synchronise(group):
            return device("sync_threads", *vote, span=stmt.span)
        if group.count <= WARP:
            lanes = ir.const((2**group.count - 1) << group.start % WARP, "uint32")
            return device("sync_warp", lanes, *vote, span=stmt.span)
        if group not in self.barrier_ids:
            if not self.free_ids:
                hint = "Use fewer thread groups or named barriers."
                raise ResourceError("The block's 16 barriers are used up", ir.location_of(stmt), hint)
            self.barrier_ids[group] = self.free_ids.pop()
        return device("named_barrier_sync", self.barrier_ids[group], group.count, *vote, span=stmt.span)
