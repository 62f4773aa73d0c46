"""Give one copy for each stage to the tiles that a `T.Pipelined` loop loads, or receives from the cube.

The loop itself stays as it is: the scalar unit issues work ahead of the pipes, and flags for each stage
hold a load back only until its copy is free.
"""

from __future__ import annotations

from tilelang.ascend import hardware, tiles
from tilelang.ascend.context import Context
from tilelang.ascend.ops import Receive
from tilelang.ascend.passes.control import is_loop
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Stmt
from tilelang.transform.liveness import lifetimes


def add_stages(kernel: Kernel, context: Context) -> None:
    """Sets `kernel.stages` and `Plan.stage_counters`. Tiles that carry nothing round a loop count as temporaries."""
    plan, lives = tiles.plan_of(kernel), lifetimes(kernel, kernel.facts(), {ir.SHARED, ir.FRAGMENT, ir.LOCAL})
    plan.temporaries |= lives.keys()
    innermost: dict[Stmt, Stmt] = {}
    for loop in filter(is_loop, walk.substatements(kernel.body)):
        innermost |= dict.fromkeys(walk.substatements(loop.body), loop)
    for buffer, own in lives.items():
        fills = [fill for life in own for fill in life.fills]
        first = ops.tile_op(fills[0])
        loop, *others = dict.fromkeys(map(innermost.get, fills))
        if others or loop is None or type(loop) is not ir.For or not isinstance(first, ops.Copy):
            continue
        most = 2 if isinstance(first, Receive) else hardware.EVENT_IDS if first.src.space == ir.GLOBAL else 1
        stages = min(int(ir.attrs_of(loop).get("num_stages", 0)), most, ir.static(loop.extent) or most)
        # A sum that is added at once is soon free again.
        is_brief = isinstance(first, Receive) and all(len(life.users) == 1 for life in own)
        if stages > 1 and not is_brief:
            kernel.stages[buffer], plan.stage_counters[buffer] = stages, loop.loop_var
