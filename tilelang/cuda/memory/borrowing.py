"""The last resort for a full shared memory: the compiler's short-lived buffers borrow the bytes of idle ones.

The threads keep what was there in their own memory meanwhile, and put it back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilelang.cuda.layouts.stage_fragments import copy_loop
from tilelang.cuda.memory.budget import Budget
from tilelang.cuda.memory.shared_memory import free_offset, total_bytes
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of, may_act_unseen, own_effects
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import is_parallel, parallel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.layout import SharedLayout
from tilelang.layout.spread import spread


def borrow_shared_memory(budget: Budget) -> None:
    kernel, trial = budget.kernel, budget.kernel.copy()
    # Otherwise a buffer that a statement does not name may still be in use while that runs.
    if not any(map(may_act_unseen, walk.substatements(kernel.body))) and _lend(trial, budget):
        vars(kernel).update(vars(trial))
        budget.context.decide(kernel.span, "to fit shared memory: staging and scratch borrow the bytes of idle buffers")


def _edit_uses(block: Stmt, buffer: Buffer, edit: Callable[[Stmt], Any]) -> Stmt:
    """Replace the shortest run of statements that holds every use of `buffer`, and that all threads go through."""
    items = ir.statements(block)
    places = [place for place, stmt in enumerate(items) if buffer in effects_of(stmt).touched]
    first, end = places[0], places[-1] + 1
    run = ir.seq(items[first:end])
    sides = [side for side in walk.children(run) if buffer in effects_of(side).touched]
    is_indivisible = buffer in own_effects(run).touched or is_parallel(run) or Group.match(run)
    if len(places) == len(sides) == 1 and not is_indivisible:
        run = walk.map_children(run, lambda side: _edit_uses(side, buffer, edit) if side.same_as(sides[0]) else side)
    else:
        run = edit(run)
    return ir.seq(items[:first], run, items[end:])


def _uses(kernel: Kernel, buffer: Buffer) -> Stmt:
    found: list[Stmt] = []
    _edit_uses(kernel.body, buffer, found.append)
    return found[0]


def _lend(kernel: Kernel, budget: Budget) -> bool:
    added = (buffer for buffer in kernel.offsets if buffer not in kernel.own_buffers)
    runs = {buffer: _uses(kernel, buffer) for buffer in added if buffer in effects_of(kernel.body).touched}
    guests = [buffer for buffer, run in runs.items() if not walk.leaves_early(run)]
    hosts, room = budget.placed([], set(guests)), budget.context.machine.shared_bytes
    kernel.offsets, used = hosts.offsets, hosts.shared_bytes
    if used > room:
        return False
    windows = []
    # Longer runs go first, so that a run inside another can borrow from it.
    for guest in sorted(guests, key=lambda guest: -len(walk.substatements(runs[guest]))):
        run, size = _uses(kernel, guest), total_bytes(kernel, guest)
        offset = free_offset(kernel, size, kernel.layouts[guest].alignment, kernel.storages(effects_of(run).touched))
        if offset + size > room:
            return False
        window = kernel.allocate("borrowed", (size // 4,), "uint32", ir.SHARED, SharedLayout((size // 4,), 32))
        kernel.offsets |= {guest: offset, window: offset}
        used = max(used, offset + size)
        windows.append(window)
        _preserve(kernel, window, guest)
    # What is saved may never have been written, and the simulator would report that read.
    kernel.body = ir.seq([_cleared(kernel, window) for window in windows], kernel.body)
    kernel.shared_bytes = used
    return True


def _preserve(kernel: Kernel, window: Buffer, guest: Buffer) -> None:
    layout, span = spread(ir.shape_of(window), kernel.threads, {}), kernel.span
    parked = kernel.allocate("parked", layout.shape, "uint32", ir.FRAGMENT, layout)
    save, restore = copy_loop(window, parked, layout, span), copy_loop(parked, window, layout, span)
    kernel.body = _edit_uses(kernel.body, guest, lambda run: [save, run, restore])


def _cleared(kernel: Kernel, window: Buffer) -> Stmt:
    layout = spread(ir.shape_of(window), kernel.threads, {})
    return parallel(layout.shape, lambda at: ir.store(window, [at], 0, kernel.span), kernel.span, layout=layout)
