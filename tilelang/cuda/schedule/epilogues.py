"""Make an epilogue's loads and stores while the tensor cores work, a piece every few iterations of a main loop.

    for tile:                         for tile:
        for k: acc += a @ b               for k: acc += a @ b; store a piece of the last `out`, or load one of `r`
        r = load(R[tile])       ->        out = f(acc, r)
        out = f(acc, r)               store the last `out`
        store(out, C[tile])

The pieces wait in registers that the loop leaves free. `r` and `out` can be the same ones, as the stores come first.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import fragment_registers, spare_registers
from tilelang.cuda.lower.bulk_stores import BulkStore
from tilelang.cuda.lower.tma import Prefetch
from tilelang.cuda.lower.wide_copies import WideCopy, is_wide
from tilelang.cuda.lowering import unrolled
from tilelang.cuda.schedule.waits import async_gemm, holds, keeps_gemms_in_flight
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel, Role
from tilelang.ir.nest import Nest, is_parallel, window_of
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.context import Context

# Iterations from one piece to the next. All blocks reach a piece together, and DRAM needs a while to serve them.
_GAPS = 8, 4, 2


def add_first_values_last(kernel: Kernel, context: Context) -> None:
    """Needs layouts. A sum that starts from a tensor's tile starts from zero, and its epilogue adds the tile."""
    if context.on(PassConfigKey.TL_DISABLE_EPILOGUE_OVERLAP):
        return
    items, facts = ir.statements(kernel.body), kernel.facts()
    for place, (first, loop) in enumerate(itertools.pairwise(items)):
        nest = Nest.match(first) if type(loop) is ir.For and ir.attrs_of(loop).get("num_stages") else None
        if nest is None or type(store := nest.body) is not ir.BufferStore or type(store.value) is not ir.Cast:
            continue
        load, sums = store.value.value, store.buffer
        is_global = type(load) is ir.TensorLoad and ir.space_of(load.source) == ir.GLOBAL
        window = window_of(load.source, load.indices, nest, facts) if is_global else None
        if window is None or not is_wide(window, kernel, context, facts) or not ir.same(store.indices, nest.vars):
            continue
        if _only_sums(loop, sums) and not kernel.has_views(sums) and _passes(first, loop, kernel):
            values = ir.const(0, "float32"), ir.Add(ir.load(sums, nest.vars), store.value)
            clear, add = (nest.with_body(ir.store(sums, nest.vars, value, store.span)).to_stmt() for value in values)
            context.decide(first.span, f"`{load.source.name}`: added after the loop")
            kernel.body = ir.seq(items[:place], clear, loop, walk.with_fresh_variables(add), items[place + 2 :])
            return


def _only_sums(loop: Stmt, sums: Buffer) -> bool:
    users = [async_gemm(stmt) for stmt in walk.substatements(loop) if sums in own_effects(stmt).touched]
    return (
        bool(users)
        and ir.dtype_of(sums) == "float32"
        and all(op and sums not in {op.a.buffer} and ir.static(op.clear) == 0 and not op.is_async for op in users)
    )


def _passes(load: Stmt, others: Stmt, kernel: Kernel) -> bool:
    """Whether a load from tensors gives the same before and after these statements."""
    effects = effects_of(others)
    # A barrier may be what orders the load with a write anywhere else.
    has_barrier = effects.has(Effect.WARP_BARRIER | Effect.BLOCK_BARRIER | Effect.NAMED_BARRIER)
    writes = (effects_of(kernel.body) if has_barrier else effects).writes
    is_changed = not kernel.storages(effects_of(load).reads).isdisjoint(kernel.storages(writes))
    return not is_changed and not effects.has(Effect.ACQUIRES | Effect.RELEASES | Effect.AWAITS_LAUNCH)


def overlap_epilogues(kernel: Kernel, context: Context) -> None:
    """Needs barriers, which it leaves right: a store only moves later, and a load past nothing that could change it."""
    if not kernel.roles or context.on(PassConfigKey.TL_DISABLE_EPILOGUE_OVERLAP):
        return
    overlapper = _Overlapper(kernel, context)

    def visit(body: Stmt, role: Role | None) -> Any:
        if role != kernel.roles[-1]:
            return body
        if not kernel.is_persistent:
            return overlapper.tile(body)
        waves = walk.find(body, ir.For)[0]
        loop = walk.rebuild(waves, bodies=[overlapper.tile(waves.body)])
        return walk.rewrite_statements(body, {waves: [overlapper.before, loop, overlapper.after]}.get)

    def without_hint(stmt: Stmt) -> Any:
        return [] if isinstance(op := ops.tile_op(stmt), Prefetch) and op.window.buffer in overlapper.loaded else None

    kernel.rewrite_roles(visit)
    kernel.body = walk.rewrite_statements(kernel.body, without_hint)


def _main_loop(stmt: Stmt) -> Stmt | None:
    """The loop in a staged scope, if gemms are in flight at the end of each iteration."""
    items = ir.statements(stmt.body) if ir.is_scope(stmt, "tl.staged") else []
    loops = [item for item in items if type(item) is ir.For and not is_parallel(item) and not holds(item, BulkStore)]
    return loops[0] if len(loops) == 1 and keeps_gemms_in_flight(loops[0]) else None


class _Overlapper:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context, self.loaded = kernel, context, set[Buffer]()
        self.before: list[Stmt] = []
        self.after: list[Stmt] = []
        """Around all of a block's tiles."""

    def tile(self, body: Stmt) -> Stmt:
        """It takes the block that holds the last main loop. Whatever follows the loop there is its epilogue."""
        items = ir.statements(body)
        place = max((place for place, stmt in enumerate(items) if _main_loop(stmt)), default=None)
        if place is not None:
            return self.overlapped(items[:place], items[place], items[place + 1 :])
        branches = [stmt for stmt in items if holds(stmt, ops.Gemm)]
        if [type(stmt) for stmt in branches] != [ir.IfThenElse]:
            return body
        taken, *other = walk.children(branches[0])
        branch = walk.rebuild(branches[0], bodies=[self.tile(taken), *other])
        return ir.seq(branch if stmt.same_as(branches[0]) else stmt for stmt in items)

    def overlapped(self, prologue: list[Stmt], scope: Stmt, epilogue: list[Stmt]) -> Stmt:
        kernel, loop = self.kernel, _main_loop(scope)
        assert loop is not None
        free = spare_registers(kernel, self.context.machine, loop)
        order = walk.outermost(ir.seq(epilogue), lambda stmt: type(stmt) is not ir.IfThenElse)
        site, load = self.store_in(order, free), self.load_in(scope, epilogue)
        store: Any = site and ops.tile_op(site)
        copy: Any = load and ops.tile_op(load)
        alias: dict[Buffer, Buffer] = {}
        if site and load and order.index(load) < order.index(site) and _are_alike(store.src, copy.dst, kernel):
            alias = {copy.dst.buffer: store.src.buffer}
        elif load and fragment_registers(kernel, ir.seq(site, load)) > free:
            self.context.decline(load.span, "load: not made during the loop", "registers are short")
            load = None
        if not (site or load):
            return ir.seq(prologue, scope, epilogue)
        step, replaced, stores = kernel.scalar("piece"), dict[Stmt, Any](), 0
        if site:
            self.context.decide(site.span, "store: made during the next tile's loop")
            origin = tuple(kernel.scalar("origin", ir.dtype_of(start)) for start in store.dst.starts)
            later = store.replace(dst=dataclasses.replace(store.dst, starts=origin))
            stores = later.batches(kernel)[0]
            replaced[site] = [*map(ir.assign, origin, store.dst.starts), ir.assign(step, 0)]
            self.after = [ir.when(ir.equals(step, 0), later.to_stmt())]
        loads, trips = copy.pieces(kernel) if load else [], ir.static(loop.extent) or 0
        count = stores + len(loads)
        gap = next((gap for gap in _GAPS if gap * count <= trips), 1)
        idle = ir.assign(step, stores * gap)
        if load:
            self.context.decide(load.span, f"`{copy.src.buffer.name}`: loaded during the loop")
            self.loaded.add(copy.src.buffer)
            replaced[load] = []
        self.before = [idle]

        def pieces(is_due: Callable[[Expr, Expr], Expr]) -> list[Any]:
            def batch(number: Expr) -> Stmt:
                return ir.when(is_due(step, number * gap), later.replace(only=number).to_stmt())

            moves = (ir.when(is_due(step, number * gap), piece.to_stmt()) for number, piece in enumerate(loads, stores))
            return [site and unrolled(stores, batch, None), *moves]

        due = ir.when(ir.equals(step % gap, 0), pieces(ir.equals)) if gap > 1 else pieces(ir.equals)
        advanced = ir.when(step < count * gap, [due, ir.assign(step, step + 1)])
        is_long = trips >= count and not walk.leaves_early(loop.body)
        rest = [] if is_long else pieces(operator.le)
        replaced[loop] = [walk.rebuild(loop, bodies=[[loop.body, advanced]]), rest, idle]
        body = walk.rewrite_statements(ir.seq(prologue, scope, epilogue), replaced.get)
        return walk.replace_buffers(ir.seq(None if kernel.is_persistent else idle, body), alias)

    def store_in(self, epilogue: list[Stmt], free: int) -> Stmt | None:
        """The last, if nothing waits for it."""
        site = next((stmt for stmt in reversed(epilogue) if isinstance(ops.tile_op(stmt), BulkStore)), None)
        if site is None or not self.kernel.is_persistent or getattr(ops.tile_op(site), "is_awaited", True):
            return None
        if fragment_registers(self.kernel, site) > free:
            self.context.decline(site.span, "store: not made during the next tile's loop", "registers are short")
            return None
        return site

    def load_in(self, scope: Stmt, epilogue: list[Stmt]) -> Stmt | None:
        """The first, if it gives the same when the loop starts."""
        for place, stmt in enumerate(epilogue):
            if isinstance(op := ops.tile_op(stmt), WideCopy) and op.src.space == ir.GLOBAL:
                passed = ir.seq(scope, epilogue[:place])
                is_known = walk.variables(stmt).isdisjoint(walk.defined_variables(passed))
                return stmt if is_known and _passes(stmt, passed, self.kernel) else None
        return None


def _are_alike(a: Any, b: Any, kernel: Kernel) -> bool:
    return bool(a.dtype == b.dtype and kernel.layouts[a.buffer] == kernel.layouts[b.buffer])
