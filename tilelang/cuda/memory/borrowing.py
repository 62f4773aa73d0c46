"""The last resort for a full shared memory: the compiler's own buffers borrow the bytes of idle ones.

Such a *guest* lives in the threads' own memory, and changes places with its host around each statement that uses it.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from tilelang.cuda.memory.budget import Budget
from tilelang.cuda.memory.shared_memory import total_bytes
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, may_act_unseen, own_effects
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import holds_collective, is_parallel, parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.layout import SharedLayout
from tilelang.layout.spread import spread
from tilelang.transform.allocation import first_fit, round_up


def borrow_shared_memory(budget: Budget) -> None:
    kernel = budget.kernel
    # A buffer that a statement does not name could then still be in use while that runs.
    if any(map(may_act_unseen, walk.substatements(kernel.body))):
        return
    uses = {buffer: _uses(kernel.body, buffer) for buffer in kernel.offsets if buffer not in kernel.own_buffers}
    guests = [buffer for buffer, stmts in uses.items() if not any(map(walk.leaves_early, stmts))]
    offsets = budget.placed([], set(guests)).offsets
    ranges = {buffer: (start, start + total_bytes(kernel, buffer)) for buffer, start in offsets.items()}
    for guest in guests:
        size, busy = total_bytes(kernel, guest), kernel.storages(effects_of(ir.seq(uses[guest])).touched)
        offsets[guest] = first_fit(size, kernel.layouts[guest].alignment, map(ranges.__getitem__, busy & ranges.keys()))
        ranges[guest] = offsets[guest], offsets[guest] + size
    if (needed := max(end for _, end in ranges.values())) <= budget.context.machine.shared_bytes:
        budget.context.decide(kernel.span, "to fit shared memory: staging and scratch borrow the bytes of idle buffers")
        kernel.offsets, kernel.shared_bytes = offsets, needed
        for guest in guests:
            _swap_around_uses(kernel, guest)


def _uses(stmt: Stmt, buffer: Buffer) -> list[Stmt]:
    """The smallest statements that touch the buffer, of those that all threads go through together."""
    if buffer not in effects_of(stmt).touched:
        return []
    is_common = holds_collective(stmt) and not (is_parallel(stmt) or Group.match(stmt))
    if type(stmt) is ir.SeqStmt or (is_common and buffer not in own_effects(stmt).touched):
        return [use for child in walk.children(stmt) for use in _uses(child, buffer)]
    return [stmt]


def _swap_around_uses(kernel: Kernel, guest: Buffer) -> None:
    # The simulator follows unwritten values element by element, and through registers but not through named integers.
    bits, span, uses = min(max(dtypes.bits(ir.dtype_of(guest)), 8), 32), kernel.span, _uses(kernel.body, guest)
    dtype, count, lanes = f"uint{bits}", total_bytes(kernel, guest) * 8 // bits, 32 // bits
    layout = spread((round_up(count, kernel.threads * lanes),), kernel.threads, {0: lanes})  # One holder for each.
    window = kernel.allocate("borrowed", (count,), dtype, ir.SHARED, SharedLayout((count,), bits))
    parked, passing = (
        kernel.allocate(name, layout.shape, dtype, ir.FRAGMENT, layout) for name in ("parked", "passing")
    )
    kernel.offsets[window] = kernel.offsets[guest]

    def each(body: Callable[[Expr], Any]) -> Stmt:
        return parallel(layout.shape, lambda at: ir.when(at < count, body(at), span=span), span, layout=layout)

    def swap(at: Expr) -> list[Stmt]:
        moves = pairwise((passing, window, parked, passing))
        return [ir.store(to, [at], ir.load(source, [at]), span) for to, source in moves]

    # What is swapped may never have been written, and the simulator would report that read.
    kernel.body = ir.seq(
        each(lambda at: [ir.store(side, [at], 0, span) for side in (window, parked)]),
        walk.rewrite_statements(kernel.body, {use: [each(swap), use, each(swap)] for use in uses}.get),
    )
