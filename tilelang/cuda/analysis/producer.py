"""Whether the scheduler may add a producer warp to a kernel."""

from __future__ import annotations

from tilelang.cuda.arch import WARP, WARP_GROUP
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import holds_collective

# What an added warp cannot stand beside: it would be counted in, or would miss, the program's own signals.
_AGAINST_A_PRODUCER = {
    Effect.FOREIGN: "the program calls external code, which may wait for all threads (T.call_pure_extern cannot)",
    Effect.CLUSTER: "the blocks of a cluster work together",
    Effect.MBARRIER | Effect.NAMED_BARRIER | Effect.CONTROLS: "the program schedules its own asynchronous work",
    Effect.EXITS: "some threads may end early",
}


def pipelined_loops(kernel: Kernel) -> list[ir.Stmt]:
    return [loop for loop in walk.find(kernel.body, ir.For) if ir.attrs_of(loop).get("num_stages")]


def producer_obstacle(kernel: Kernel) -> str:
    if kernel.threads % WARP or kernel.threads + WARP_GROUP > 1024:
        return f"{kernel.threads} threads are not whole warps, or leave no room for it"
    if kernel.is_cooperative:
        return "the whole grid meets at a barrier"
    groups = (stmt for stmt in walk.substatements(kernel.body) if Group.match(stmt))
    if not kernel.handed and any(map(holds_collective, groups)):
        return "the program divides its threads itself"
    return next((reason for kinds, reason in _AGAINST_A_PRODUCER.items() if effects_of(kernel.body).has(kinds)), "")


def most_threads(kernel: Kernel) -> int:
    """The block's threads, with those of a producer if it may get one."""
    return kernel.threads + (WARP_GROUP if pipelined_loops(kernel) and not producer_obstacle(kernel) else 0)
