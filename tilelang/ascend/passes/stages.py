"""Give the tiles that a `T.Pipelined` loop loads one copy for each stage.

The loop itself stays as it is: the scalar unit issues work ahead of the pipes, and flags for each stage
hold a load back only until its copy is free.
"""

from __future__ import annotations

from collections import Counter

from tilelang.ascend import hardware
from tilelang.ascend.context import Context
from tilelang.ascend.passes.control import body_of, is_control
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Stmt


def add_stages(kernel: Kernel, context: Context) -> None:
    """Sets `kernel.stages`, and notes for each such tile the counter that selects its stage."""
    everywhere = _access_counts(kernel.body)
    counters = {}
    for loop in walk.substatements(kernel.body):
        stages = int(ir.notes_of(loop).get("num_stages", 0)) if type(loop) is ir.For else 0
        stages = min(stages, hardware.EVENT_IDS, ir.static(loop.extent) or stages) if stages else 0
        if stages < 2:
            continue
        for buffer, count in _access_counts(loop).items():
            if count == everywhere[buffer] and not kernel.has_views(buffer) and _is_loaded_first(loop, buffer):
                kernel.stages[buffer], counters[buffer] = stages, loop.loop_var
    kernel.notes["stage_counters"] = counters


def _access_counts(stmt: Stmt) -> Counter[Buffer]:
    return Counter(access.buffer for access in effects_of(stmt).accesses if ir.space_of(access.buffer) != ir.GLOBAL)


def _is_loaded_first(control: Stmt, buffer: Buffer) -> bool:
    """Whether each run of the body replaces all of `buffer` from a tensor before any other use."""
    first, *others = (item for item in body_of(control) if buffer in effects_of(item).touched)
    if type(first) is ir.IfThenElse and is_control(first) and first.else_case is None and not others:
        return _is_loaded_first(first, buffer)
    op = ops.tile_op(first)
    return isinstance(op, ops.Copy) and op.src.space == ir.GLOBAL and op.dst.buffer.same_as(buffer) and op.dst.is_whole
