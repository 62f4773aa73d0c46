"""What each stage of the CUDA pass list guarantees. Each function yields the faults that it finds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tilelang.cuda.memory.shared_memory import total_bytes
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Buffer
from tilelang.transform.channels import ChannelOp


def _used(kernel: Kernel, *spaces: str) -> set[Buffer]:
    owners = (kernel.views.get(buffer, buffer) for buffer in effects_of(kernel.body).touched)
    return {buffer for buffer in owners if ir.space_of(buffer) in spaces}


def tile_level(kernel: Kernel) -> Iterator[str]:
    """Copies and fills are loops, and each group lies within the threads around it, unless groups take turns."""
    for stmt, group in statements_by_group(kernel.body, kernel.all_threads):
        if isinstance(op := ops.tile_op(stmt), ops.Copy | ops.Fill):
            yield f"a {op.name} is left"
        if (inner := Group.match(stmt)) and not (group.contains(inner) or kernel.handed):
            yield f"{inner} is not within {group}"


def laid_out(kernel: Kernel) -> Iterator[str]:
    """Each tile has a layout of its shape, each gemm a plan, and each loop over a fragment a layout."""
    for buffer in _used(kernel, ir.SHARED, ir.FRAGMENT):
        if buffer not in kernel.layouts or tuple(kernel.layouts[buffer].shape) != ir.shape_of(buffer):
            yield f"`{buffer.name}` has no layout of its shape"
    for stmt in kernel.outer_statements():
        if isinstance(op := ops.tile_op(stmt), ops.Gemm) and op.plan is None:
            yield "a gemm has no plan"
        if (nest := Nest.match(stmt)) and "layout" in nest.attrs and tuple(nest.attrs["layout"].shape) != nest.extents:
            yield "a loop's layout has another shape"


def addressed(kernel: Kernel) -> Iterator[str]:
    """Each shared buffer lies, aligned, within the block's shared memory."""
    for buffer in _used(kernel, ir.SHARED, ir.BARRIER):
        offset, alignment = kernel.offsets.get(buffer), getattr(kernel.layouts.get(buffer), "alignment", 8)
        if offset is None or offset % alignment or offset + total_bytes(kernel, buffer) > kernel.shared_bytes:
            yield f"`{buffer.name}` has no aligned address within shared memory"


def scheduled(kernel: Kernel) -> Iterator[str]:
    """Each parallel loop has a layout. Each channel has slots and all four operations, each made by one role."""
    sites = set()
    for stmt, group in statements_by_group(kernel.body, kernel.all_threads):
        if (nest := Nest.match(stmt)) and getattr(nest.attrs.get("layout"), "threads", 0) != group.count:
            yield "a parallel loop has no layout for its threads"
        if isinstance(op := ops.tile_op(stmt), ChannelOp):
            sites.add((op.channel, op.name, *(role for role in kernel.roles if role.group.contains(group))))
            if len({kernel.stages.get(buffer) for buffer in op.channel.buffers} - {None}) != 1:
                yield f"the buffers of {op.channel} have no one number of slots"
    for channel, count in Counter(site[0] for site in sites).items():
        if count != 4:
            yield f"the operations of {channel} are not each made by one role"


def per_thread(kernel: Kernel) -> Iterator[str]:
    """Only one thread's code is left."""
    if any(is_parallel(stmt) or ops.tile_op(stmt) or Group.match(stmt) for stmt in walk.substatements(kernel.body)):
        yield "a parallel loop, a tile operation or a group is left"
    yield from (f"the fragment `{buffer.name}` is left" for buffer in _used(kernel, ir.FRAGMENT))


def flat(kernel: Kernel) -> Iterator[str]:
    """Each access has one index."""
    yield from (f"`{item.name}` has dims" for item in effects_of(kernel.body).touched if len(ir.shape_of(item)) != 1)
