"""Copies that run in the background or reach other blocks, and the waits for them."""

from __future__ import annotations

from typing import Any

from tilelang.errors import DTypeError, ShapeError
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.explicit import BulkCopy, ClusterCopy
from tilelang.ir.nodes import Expr
from tilelang.language import values
from tilelang.language.annotations import checked
from tilelang.language.builder import current, refuse, user_span
from tilelang.language.copy_op import emit_copy
from tilelang.language.expert.barriers import barrier_pointer
from tilelang.language.expert.clusters import block_of_cluster, cluster_size
from tilelang.language.regions import as_region, element_after, paired_regions, pointed_at
from tilelang.language.threads import intrinsic

_EVICTION_POLICIES = (None, "evict_normal", "evict_first", "evict_last")


def pending_groups(count: Any, what: str) -> int:
    count = values.constant(count, f"The count of {what}")
    if count < 0:
        raise refuse(f"The count of {what} cannot be negative, but is {count}")
    return count


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> Expr:
    """Start a copy between global and shared memory.

    After a load, arrive on `barrier` and wait for it. After a store, call `tma_store_wait`.
    """
    checked(annotations)
    source, target, _ = paired_regions(src, dst, "T.tma_copy")
    if {source.space, target.space} != {ir.GLOBAL, ir.SHARED}:
        message = f"T.tma_copy joins global and shared memory, not {source.space} and {target.space}"
        raise refuse(message, "Use T.copy.")
    is_load = source.space == ir.GLOBAL
    if is_load and barrier is None:
        raise refuse("A load by T.tma_copy needs a `barrier`", "Pass one from T.alloc_barrier, or use T.copy.")
    if eviction_policy not in _EVICTION_POLICIES:
        raise refuse(f"Unknown eviction_policy {eviction_policy!r}", f"Use one of {_EVICTION_POLICIES[1:]}.")
    mask, blocks = values.constant(cluster_mask or 0, "`cluster_mask`"), cluster_size("T.tma_copy")
    if mask and not (is_load and 0 < mask < 1 << blocks):
        raise refuse(f"`cluster_mask` {mask:#b} must pick blocks that load, from the cluster's {blocks}")
    scope = values.constant(leader_scope_threads or 0, "`leader_scope_threads`")
    if scope < 0:
        raise refuse(f"`leader_scope_threads` must be positive, but is {scope}")
    pointer = barrier_pointer(barrier, "T.tma_copy") if is_load else None
    return current().emit_collective(
        "T.tma_copy", lambda span: BulkCopy(source, target, pointer, mask, scope, eviction_policy or "", span=span)
    )


def tma_store_arrive() -> None:
    """Close a group of stores. T.tma_copy does this itself."""
    intrinsic("commit_stores")


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Wait until at most `count` stores still read shared memory or, without `read`, are unfinished."""
    intrinsic("wait_stores", pending=pending_groups(count, "T.tma_store_wait"), only_reads=bool(read))


def copy_cluster(src: Any, dst: Any, *, dst_block: Any, remote_barrier: Any = None) -> Expr:
    """Copy shared memory into that of the cluster's block `dst_block`, then arrive once on its `remote_barrier`."""
    source, target, _ = paired_regions(src, dst, "T.copy_cluster")
    if {source.space, target.space} != {ir.SHARED}:
        message = f"T.copy_cluster joins two shared buffers, not {source.space} and {target.space} memory"
        raise refuse(message, "To multicast from global memory, use T.tma_copy with `cluster_mask`.")
    if source.dtype != target.dtype or dtypes.bits(source.dtype) < 8:
        message = f"T.copy_cluster needs one type of whole bytes, but got {source.dtype} and {target.dtype}"
        raise refuse(message, error=DTypeError)
    if not ir.same(source.shape, target.shape):
        raise refuse(f"T.copy_cluster from {source.shape} to {target.shape}: the shapes differ", error=ShapeError)
    builder = current()
    rank = builder.snapshot(block_of_cluster(dst_block, "`dst_block`"), "rank")
    pointer = None if remote_barrier is None else barrier_pointer(remote_barrier, "T.copy_cluster")
    return builder.emit_collective("T.copy_cluster", lambda span: ClusterCopy(source, target, rank, pointer, span=span))


def async_copy(
    src: Any, dst: Any, *, coalesced_width: int | None = None, annotations: Any = None, loop_layout: Any = None
) -> None:
    """Start a copy from global to shared memory, as one group for `ptx_wait_group`."""
    spaces = [as_region(operand, "An operand of T.async_copy").space for operand in (src, dst)]
    if spaces != [ir.GLOBAL, ir.SHARED]:
        message = f"T.async_copy goes from global to shared memory, not from {spaces[0]} to {spaces[1]}"
        raise refuse(message, "Use T.copy.")
    loop_layout = checked(annotations, "parallel_loop_layout").get("parallel_loop_layout", loop_layout)
    emit_copy(
        "T.async_copy", src, dst, coalesced_width=int(coalesced_width or 0), loop_layout=loop_layout, is_async=True
    )
    ptx_commit_group()


def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: int, predicate: Any = None) -> None:
    """Start this thread's copy of `num_elems` neighbouring elements. Where `predicate` fails, zeros arrive."""
    builder, span = current(), user_span()
    builder.kernel("T.ptx_cp_async")
    count, lane = values.constant(num_elems, "`num_elems`"), ir.variable("v")
    target = _run_from(dst_access_ptr, ir.SHARED, count, lane)
    value, dtype = _run_from(src_access_ptr, ir.GLOBAL, count, lane), ir.dtype_of(target)
    if dtypes.bits(ir.dtype_of(value)) != dtypes.bits(dtype):
        raise refuse(f"T.ptx_cp_async cannot copy {ir.dtype_of(value)} to {dtype}", "Use T.view.", DTypeError)
    if ir.dtype_of(value) != dtype:
        value = ir.pure("reinterpret", [value], dtype)
    if predicate is not None:
        value = ir.choose(builder.snapshot(ir.as_expr(values.truth(predicate)), "exists"), value, ir.const(0, dtype))
    store = ir.store(target.source, target.indices, value, span)
    builder.emit(ir.loop(lane, count, store, ir.ForKind.VECTORIZED, span, is_async=True))


def _run_from(pointer: Any, space: str, count: int, lane: Expr) -> Expr:
    """The element that lies `lane` places after the one pointed at."""
    element = pointed_at(pointer)
    if element is None or ir.space_of(element.source) != space:
        raise refuse(f"T.ptx_cp_async needs a pointer to {space} memory here", "Use T.access_ptr.", DTypeError)
    return element_after(element, lane, count)


def ptx_commit_group() -> None:
    """Close a group of this thread's asynchronous copies."""
    intrinsic("commit_copy_group")


def ptx_wait_group(num: int) -> None:
    """Wait until at most `num` groups of this thread's asynchronous copies are unfinished."""
    intrinsic("wait_copies", pending=pending_groups(num, "T.ptx_wait_group"))
