"""What must open and close a kernel that uses mbarriers, TMA or other blocks' shared memory."""

from __future__ import annotations

from typing import Any

from tilelang.cuda.lowering import device, unrolled
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import SYNCHRONISES, Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.transform.channels import in_slot
from tilelang.transform.context import Context


def open_and_close(kernel: Kernel, context: Context) -> None:
    """Needs per-thread code. One thread sets up the mbarriers, and shared memory outlives every use of it."""
    effects = effects_of(kernel.body)
    if not effects.has(Effect.MBARRIER | Effect.CLUSTER | Effect.CONTROLS):
        return
    fetches, stores = walk.calls(kernel.body, "tma_fetch", "tma_fetch_im2col"), walk.calls(kernel.body, "tma_store")
    drain = [device("tma_store_wait_read", template=(0,))] if stores else []
    body = walk.rewrite_statements(
        kernel.body, lambda stmt: [drain, stmt] if ir.call_effect(stmt) == Effect.EXITS else None
    )
    calls = [ir.call_effect(stmt) for stmt in walk.substatements(kernel.body)]
    is_multicast = any(ir.call_attrs(stmt.value)["template"][0] for stmt in fetches)
    is_remote = is_multicast or any(
        Effect.CLUSTER in call and call & (Effect.MBARRIER | Effect.MEMORY) for call in calls
    )
    # A block must outlive its neighbours' writes to it. A producer sees to that, and so does a split cluster barrier.
    is_split = any(call & (Effect.CLUSTER | SYNCHRONISES) == Effect.CLUSTER | Effect.WAITS for call in calls)
    # Nor need it wait for bytes that its own mbarriers count.
    is_counted = all(Effect.COUNTS_BYTES in call for call in calls if Effect.CLUSTER in call) and not is_multicast
    closing = device("cluster_sync") if is_remote and not (is_split or is_counted or kernel.roles) else None
    setups = [_initialise(kernel, buffer) for buffer in kernel.arrive_counts if buffer in effects.touched]
    opening: list[Any] = [device("cluster_meet" if kernel.cluster else "sync_threads")] if setups or is_remote else []
    if kernel.cluster and is_remote and not kernel.roles and not effects.has(Effect.EXITS):
        # The neighbours must have started before they are written to, but not before the block's own loads.
        items, needs = ir.statements(body), Effect.CLUSTER | Effect.MBARRIER | Effect.CONTROLS
        place = next(place for place, stmt in enumerate(items) if effects_of(stmt).has(needs))
        opening, body = [device("cluster_arrive_relaxed"), items[:place], device("cluster_wait")], items[place:]
    if setups:
        copies = walk.calls(kernel.body, "tma_fetch", "tma_fetch_im2col", "tma_store")
        found = (expr for stmt in copies for expr in walk.expressions(stmt) if ir.call_name(expr) == "tensor_map")
        maps = {ir.call_attrs(expr)["map"].key: expr for expr in found}
        fences = [device("fence_mbarrier_init"), device("fence_proxy_async")] if context.machine.has_tma else []
        # A fence would wait for the descriptors, so another thread asks for those.
        prefetches = [device("prefetch_tensor_map", item) for item in maps.values()]
        jobs = ((0, [setups, fences]), (kernel.threads - 1, prefetches))
        opening.insert(0, [ir.when(ir.equals(kernel.thread_var, thread), job) for thread, job in jobs])
    kernel.body = ir.seq(opening, _drained(ir.seq(body), drain), closing)


def _drained(body: Stmt, drain: list[Stmt]) -> list[Stmt]:
    """Roles that store nothing end without it, so that their code never joins the others' again."""
    *earlier, last = ir.statements(body) or [body]
    is_stored_earlier = walk.calls(ir.seq(earlier), "tma_store")
    if type(last) is not ir.IfThenElse or is_stored_earlier or not effects_of(last).has(Effect.MBARRIER):
        return [body, *drain] if walk.calls(body, "tma_store") else [body]
    return [*earlier, walk.map_children(last, lambda side: _drained(side, drain))]


def _initialise(kernel: Kernel, barriers: Buffer) -> Stmt:
    counts = enumerate(kernel.arrive_counts[barriers])
    each = [device("mbarrier_init", ir.address(ir.load(barriers, [index]), "rw", 1), count) for index, count in counts]
    return unrolled(kernel.stages.get(barriers, 1), lambda slot: in_slot([barriers], slot, each), None, "stage")
