"""What holds of a kernel's TIR between any two passes, on every target."""

from __future__ import annotations

from collections.abc import Iterator, Set
from functools import lru_cache

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import EFFECTS
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Stmt

LOOP_ATTRS = {
    "num_stages": "how many iterations' tiles may be in memory at once",
    "unroll_factor": "how many copies of the body the CUDA compiler makes",
    "keep_rolled": "the CUDA compiler makes none",
    "drawn": "the blocks share out its iterations, through this channel",
    "independent": "its iterations do not depend on one another",
    "may_race": "they must not, which is unproved, so the simulator watches them",
    "layout": "which thread runs which iteration",
    "preferred_layout": "the layout that the program asked for",
    "leads": "how strongly its fragments' layouts follow its own",
    "coalesced_width": "the most elements of one access",
    "eviction_policy": "the cache hint of its loads",
    "disable_tma": "the copy engine does not take it",
    "im2col": "the `Unfolding` by which T.im2col wrote it, or False if that has run-time sizes",
    "is_async": "it only starts its copies, and something else waits for them",
    "scalar_because": "why Ascend's vector unit does not take it",
}
"""The attributes that a loop may carry."""


@lru_cache(maxsize=16384)
def _free_variables(stmt: Stmt) -> frozenset[Expr]:
    free: set[Expr] = set()
    for child in reversed(walk.children(stmt)):
        free -= {child.var} if type(child) is ir.Bind and type(stmt) is ir.SeqStmt else set()
        free |= _free_variables(child)
    free -= {stmt.loop_var} if type(stmt) is ir.For else set()
    return frozenset(free | walk.variables(*walk.own_expressions(stmt)))


@lru_cache(maxsize=16384)
def _local_faults(stmt: Stmt) -> tuple[str, ...]:
    """Those that need no context."""
    faults = [fault for child in walk.children(stmt) for fault in _local_faults(child)]
    for call in walk.subexpressions(*walk.own_expressions(stmt)):
        if ir.is_impure_call(call) and call.op.name.startswith("tl.") and ir.call_name(call) not in EFFECTS:
            faults.append(f"`{call.op.name}` has no declared effects")
    if type(stmt) is ir.For:
        faults += [f"a loop has the unknown attribute {key!r}" for key in ir.attrs_of(stmt) if key not in LOOP_ATTRS]
        faults += ["a loop does not start at 0"] * (ir.static(stmt.min) != 0)
    return tuple(faults)


def faults_of(kernel: Kernel, outer: Set[Expr]) -> Iterator[str]:
    """`outer` are the variables that the function defines around the kernel."""
    yield from _local_faults(kernel.body)
    for var in _free_variables(kernel.body) - outer - {*kernel.block_vars, kernel.thread_var}:
        yield f"`{var.name}` is used where it is not defined"
    if walk.leaves_early(kernel.body, counts_exits=False):
        yield "a jump stands outside any loop"
    touched = (kernel.views.get(buffer, buffer) for buffer in effects_of(kernel.body).touched)
    unlisted: set[ir.Buffer] = {buffer for buffer in touched if ir.space_of(buffer) != ir.GLOBAL} - set(kernel.buffers)
    if unlisted:
        stmts = walk.substatements(kernel.body)
        unlisted -= {stmt.buffer for stmt in stmts if type(stmt) is ir.AllocBuffer}
    yield from (f"`{buffer.name}` is not allocated" for buffer in unlisted)
