"""Software pipelining within one role: the threads start a loop's loads some iterations before they use them.

for k in range(n):            for k in range(slots - 1): start(k); commit
    load(k)                   for k in range(n):
    use(k)                        await all but slots - 2; start(k + slots - 1); commit
                                  use(k)

That leaves a slot idle. With only two, or with no gemm to hide the loads, a slot is refilled right after its last use,
at the cost of a barrier.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilelang.cuda.lowering import device
from tilelang.cuda.schedule.loads import is_plain_load, reads_tensors, slicer_of_loop
from tilelang.cuda.schedule.waits import await_copies, commit_copies, started
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.facts import is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.channels import in_slot
from tilelang.transform.context import Context
from tilelang.transform.liveness import Lifetime

_FEW_SLOTS = 2


def prefetch(kernel: Kernel, context: Context, lives: Sequence[Lifetime]) -> None:
    """A loop's loads go to slot `iteration % slots`."""
    filled = {fill: life for life in lives for fill in life.fills}

    def visit(loop: Stmt) -> Stmt | None:
        inside = walk.outermost(loop.body, ir.is_loop) if type(loop) is ir.For else ()
        if not (loads := [stmt for stmt in inside if stmt in filled]):
            return None
        loop = walk.rebuild(loop, bodies=[walk.rewrite_statements(loop.body, visit)])
        buffers = dict.fromkeys(filled[load].buffer for load in loads)
        slots, slicer = min(map(kernel.stages.__getitem__, buffers)), slicer_of_loop(kernel, loop)
        has_jumps = walk.leaves_early(loop.body)
        for load in loads:
            context.decide(filled[load].span, f"copy: started ahead, in {slots} stages")

        def warm(iteration: Expr) -> Stmt | None:
            hints = {load: hint for load in loads if (hint := _index_hints(load))}
            if not hints or has_jumps:
                return None
            return ir.when(iteration < loop.extent, walk.substitute(slicer.extract(hints), {loop.loop_var: iteration}))

        def issue(iteration: Expr) -> list[Stmt]:
            copies = slicer.extract({load: started(load) for load in loads})
            copies = walk.substitute(copies, {loop.loop_var: iteration})
            if has_jumps and any(ir.space_of(b) != ir.GLOBAL for b in effects_of(copies).reads):
                copies = ir.seq(device("look_ahead", True), copies, device("look_ahead", False))
            copies = in_slot(buffers, iteration % slots, copies)
            return [warm(iteration + 1), ir.when(iteration < loop.extent, copies, span=loop.span), commit_copies(loads)]

        first = ir.variable("stage", ir.dtype_of(loop.loop_var))
        rest = walk.rewrite_statements(loop.body, lambda stmt: [] if stmt in filled else None)
        has_gemm = bool(ops.find(rest, ops.Gemm))
        is_eager = (slots <= _FEW_SLOTS or not has_gemm) and not has_jumps
        lead = slots if is_eager else slots - 1
        ahead, items = issue(loop.loop_var + lead), ir.statements(rest)
        uses = [at for at, stmt in enumerate(items) if not effects_of(stmt).touched.isdisjoint(buffers)]
        # The threads' own loads before the first use need not wait for the tiles, and one barrier then serves both.
        place = uses[0] if uses and not has_jumps and reads_tensors(items[: uses[0]]) else 0
        # Within the body, a later load would await the refill with its own, and a gemm be awaited too soon.
        if is_eager and uses and not has_gemm and not any(map(is_plain_load, walk.substatements(rest))):
            items.insert(uses[-1] + 1, ir.seq(ahead))
            ahead = []
        before, use = items[:place], in_slot(buffers, loop.loop_var % slots, items[place:])
        if is_eager:
            steady = [before, await_copies(lead - 1, loads), use, ahead]
        elif before:
            steady = [ahead, before, await_copies(lead, loads), use]
        else:
            steady = [await_copies(lead - 1, loads), ahead, use]
        return ir.seq(
            ir.loop(first, lead, issue(first), ir.ForKind.UNROLLED, loop.span),
            walk.rebuild(loop, bodies=[steady]),
            await_copies(0, loads) if has_jumps else None,
        )

    kernel.body = walk.rewrite_statements(kernel.body, visit)


def _index_hints(load: Stmt) -> list[Stmt]:
    """Bring a gather's indices into the cache, or its copies would first wait for memory."""
    nest, hints = Nest.of(load), []
    own = walk.defined_variables(nest.body)
    for index in ir.distinct(node for node in walk.expressions(nest.body) if type(node) is ir.TensorLoad):
        ranges = {var: extent for var, extent in nest.ranges.items() if var in walk.variables(index)}
        is_table = ir.space_of(index.source) == ir.GLOBAL and 0 < len(ranges) < len(nest.vars) and nest.is_static
        if is_table and all(map(is_index, index.indices)) and own.isdisjoint(walk.variables(index)):
            hint = device("warm_element", ir.address(index, "r", 1), span=nest.span)
            hints.append(Nest(tuple(ranges), tuple(ranges.values()), hint, nest.span).to_stmt())
    return hints


def record_async_copies(kernel: Kernel, context: Context) -> None:
    """Needs vectors. Say which loads of shared tiles became `cp.async`, which only their final width decides."""
    found: dict[Any, tuple[ir.Span, bool]] = {}
    for stmt in walk.substatements(kernel.body):
        if stmt.span is not None and any(ir.space_of(buffer) == ir.SHARED for buffer in own_effects(stmt).writes):
            is_async = ir.call_name(stmt) == "move" and bool(ir.call_attrs(stmt.value).get("is_async"))
            found[ir.location_of(stmt)] = stmt.span, is_async or found.get(ir.location_of(stmt), (None, False))[1]
    ahead = {location for location, text in context.decisions if text.startswith("copy: started ahead")}
    for location, (span, is_async) in found.items():
        if is_async:
            context.decide(span, "copy: asynchronous, by cp.async")
        elif location in ahead:
            context.decline(span, "copy: not asynchronous", "cp.async needs aligned runs of 4 bytes or more")
