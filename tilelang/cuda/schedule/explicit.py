"""The passes for programs that schedule copies, gemms and barriers themselves."""

from __future__ import annotations

import math
from typing import Any

from tilelang.cuda.arch import WARP
from tilelang.cuda.lower.descriptors import MatrixInstruction, plan_descriptors, record_described_tiles
from tilelang.cuda.lower.explicit_copies import CopyPlanner, through_owner
from tilelang.cuda.lowering import device
from tilelang.cuda.memory.lock_step import group_barrier
from tilelang.cuda.schedule.explicit_waits import WaitResolver, gemm_operands, settle_gemms
from tilelang.cuda.schedule.stores import has_engine_stores
from tilelang.cuda.threads.leaders import choose_leaders
from tilelang.errors import ResourceError, UnsupportedError
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.explicit import BulkCopy, ClusterCopy, mbarrier_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nodes import Stmt
from tilelang.transform.context import Context

_MAX_CLUSTER = 16
_WORTH_AN_ENGINE = 8192
EXPLICIT_HEADER = "#include <tl/explicit.h>"
_EXPLICIT = (
    Effect.CONTROLS | Effect.MBARRIER | Effect.CLUSTER | Effect.ACQUIRES | Effect.AWAITS_LAUNCH | Effect.ALLOWS_LAUNCH
)


def record_explicit_operands(kernel: Kernel, context: Context) -> None:
    """Note the operands as the program wrote them, before later passes put temporaries in their place."""
    _check_cluster(kernel, context)
    _store_by_engine(kernel, context)
    record_described_tiles(kernel, context)

    def visit(stmt: Stmt) -> Any:
        op = ops.tile_op(stmt)
        if isinstance(op, ops.Gemm) and op.is_async:
            return [stmt, device("gemm_started", operands=gemm_operands(op), span=stmt.span)]
        if isinstance(op, BulkCopy | ClusterCopy) and kernel.views:
            facts = kernel.facts()
            src, dst = (through_owner(region, kernel, facts) for region in (op.src, op.dst))
            return op.replace(src=src, dst=dst).to_stmt()
        return None

    kernel.body = walk.rewrite_statements(kernel.body, visit)
    if walk.calls(kernel.body, "bulk_copy"):
        choose_leaders(kernel)


def _store_by_engine(kernel: Kernel, context: Context) -> None:
    """A role of one warp gives its large copies from shared memory to the engine, and waits for them."""
    effects = effects_of(kernel.body)
    if not effects.has(Effect.MBARRIER) or effects.has(Effect.FOREIGN) or not has_engine_stores(context):
        return
    read = kernel.storages(effects.reads)

    def visit(stmt: Stmt, group: Group) -> Any:
        op, span = ops.tile_op(stmt), stmt.span
        if not isinstance(op, ops.Copy) or op.per_thread or op.atomic or op.is_async or op.disable_tma:
            return None
        if (op.src.space, op.dst.space, group.count, group.start % WARP) != (ir.SHARED, ir.GLOBAL, WARP, 0):
            return None
        is_large = (ir.static(math.prod(op.shape)) or 0) * dtypes.bits(op.src.dtype) >= 8 * _WORTH_AN_ENGINE
        is_plain = op.src.dtype == op.dst.dtype and ir.same(op.src.shape, op.dst.shape)
        if not (is_large and is_plain) or kernel.storage(op.dst.buffer) in read:
            return None
        wait = device("wait_stores", pending=0, only_reads=False, span=span)
        return [group_barrier(span), BulkCopy(op.src, op.dst, span=span).to_stmt(), wait, group_barrier(span)]

    kernel.rewrite_in_groups(visit)


def plan_explicit_work(kernel: Kernel, context: Context) -> None:
    """Choose how each copy is made, and tell each wait what it ends."""
    if effects_of(kernel.body).has(_EXPLICIT):
        plan_descriptors(kernel, context)
        kernel.rewrite_in_groups(CopyPlanner(kernel, context).visit)
        kernel.body = walk.rewrite_blocks(kernel.body, settle_gemms)
        WaitResolver(kernel, context.machine.has_tma).run()
        has_async_gemms = any(op.is_async for op in ops.find(kernel.body, ops.Gemm))
        kernel.awaits_gemms = has_async_gemms or bool(ops.find(kernel.body, MatrixInstruction))


def lower_explicit_calls(kernel: Kernel, context: Context) -> None:
    """Pick this GPU's form of each of the program's calls."""
    arch, effects = context.machine, effects_of(kernel.body)
    if not effects.has(_EXPLICIT):
        return
    after_copies = {mbarrier_of(stmt).source for stmt in walk.calls(kernel.body, "mbarrier_arrive_after_copies")}
    feeds_engines = arch.has_tma and any(access.asynchronous for access in effects.accesses)

    def visit(stmt: Stmt) -> Any:
        name, span, effect = ir.call_name(stmt), stmt.span, ir.call_effect(stmt)
        if (Effect.CLUSTER in effect and not arch.has_clusters) or (Effect.COUNTS_BYTES in effect and not arch.has_tma):
            raise UnsupportedError(f"This needs sm_90a, not {arch.name}", ir.location_of(stmt))
        if effect in (Effect.AWAITS_LAUNCH, Effect.ALLOWS_LAUNCH) and not arch.has_dependent_launch:
            return []
        if name == "mbarrier_wait":
            # The threads that started copies for this barrier went on, and so could not fence them.
            needs_fence = feeds_engines and mbarrier_of(stmt).source in after_copies
            fence = device("fence_proxy_async", span=span) if needs_fence else None
            return [device("mbarrier_poll", *stmt.value.args, span=span), fence]
        if name == "proxy_fence":
            return device("fence_proxy_async", span=span) if arch.has_tma else []
        if name == "commit_copy_group":
            return device("commit_copies", span=span)
        return _pin(stmt.value.args[0].source, kernel, span) if name == "fence_operand" else None

    kernel.body = walk.rewrite_statements(kernel.body, visit)
    kernel.prelude = (EXPLICIT_HEADER, *kernel.prelude)
    kernel.is_dependent = arch.has_dependent_launch and effects.has(Effect.AWAITS_LAUNCH)


def _pin(buffer: ir.Buffer, kernel: Kernel, span: ir.Span) -> list[Stmt]:
    space, bits = ir.space_of(buffer), dtypes.bits(ir.dtype_of(buffer))
    if space not in (ir.FRAGMENT, ir.LOCAL) or bits < 8 or buffer not in effects_of(kernel.body).touched:
        return []
    count = kernel.layouts[buffer].registers if space == ir.FRAGMENT else math.prod(ir.shape_of(buffer))
    pointer = ir.address(ir.load(buffer, [0] * len(ir.shape_of(buffer))), "r")
    return [device("pin_registers", pointer, template=(count,), span=span)]


def _check_cluster(kernel: Kernel, context: Context) -> None:
    size, location = math.prod(kernel.cluster or ()), ir.location_of(kernel.span)
    if size == 1:
        kernel.cluster = None
    elif not context.machine.has_clusters:
        raise UnsupportedError(f"Clusters need sm_90a or later, not {context.machine.name}", location)
    elif size > _MAX_CLUSTER:
        raise ResourceError(f"A cluster has at most {_MAX_CLUSTER} blocks, but {size} were asked for", location)
