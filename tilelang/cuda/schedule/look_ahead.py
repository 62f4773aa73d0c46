"""Load a loop's few values from tensors ahead of their iteration: what steers it, and the scales of its gemms.

A load in every iteration costs an unbroken stream of `wgmma` a twentieth of its speed. So there the lanes that need the
same value each load it for another iteration. Where the threads await each gemm, the shuffles would cost more.

    for k in range(n):            next = S[lane]
        s = S[k]            ->    for k in range(n):
                                      s = shuffle(next, k % 32)
                                      if k % 32 == 31: next = S[k + 1 + lane]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import spare_registers
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.arch import WARP
from tilelang.cuda.lower.digit_levels import shuffle
from tilelang.cuda.lowering import device
from tilelang.cuda.memory.lock_step import BARRIER
from tilelang.cuda.schedule.waits import async_gemm, keeps_gemms_in_flight
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import SLOT, Group, Kernel, statements_by_group
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.context import Context

_MAX_REGISTERS, _MAX_SHUFFLES = 32, 4


def look_ahead(kernel: Kernel, context: Context) -> None:
    """Needs barriers, as the thread analysis cannot tell that a shuffled value is the same in all warps."""
    if context.on(PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS) or context.on(PassConfigKey.TL_DISABLE_EARLY_LOADS):
        return
    uniformity = cache(lambda: Uniformity(kernel))

    def visit(loop: Stmt) -> Any:
        if type(loop) is not ir.For or loop.kind != ir.ForKind.SERIAL:
            return None
        is_wanted = ir.attrs_of(loop).get("num_stages") or any(map(async_gemm, _certain(loop.body)))
        stmts = (stmt for stmt in walk.substatements(loop) if ir.call_name(stmt) != BARRIER)
        if not is_wanted or any(own_effects(stmt).has(Effect.ACQUIRES | Effect.AWAITS_LAUNCH) for stmt in stmts):
            return None
        loop = walk.rebuild(loop, bodies=[walk.rewrite_statements(loop.body, visit)])
        return _Loop(kernel, context, loop, uniformity).rewritten()

    kernel.body = walk.rewrite_statements(kernel.body, visit)


def _certain(body: Stmt) -> Iterator[Stmt]:
    """The statements that stand in no branch or inner loop."""
    for stmt in ir.statements(body):
        yield from _certain(stmt.body) if ir.is_scope(stmt, SLOT) else [stmt]


@dataclass(frozen=True, eq=False)
class _Early:
    load: Expr
    nest: Nest | None
    """For a value of each element of a small fragment. Otherwise it is a scalar."""
    now: Expr
    """What takes the load's place."""
    cell: Expr
    lanes: int
    """How many neighbours share it, and so for how many iterations it is loaded at once."""

    def each(self, body: Any) -> Any:
        """`body` for each of a thread's cells."""
        return body if self.nest is None else walk.with_fresh_variables(self.nest.with_body(body).to_stmt())


class _Loop:
    def __init__(self, kernel: Kernel, context: Context, loop: Stmt, uniformity: Callable[[], Uniformity]) -> None:
        self.kernel, self.context, self.loop, self.uniformity = kernel, context, loop, uniformity
        self.inner, self.facts = walk.defined_variables(loop.body), kernel.facts()
        own = (stmt for stmt, group in statements_by_group(loop, Group(0, 0)) if not group.count)
        self.has_wgmma = any(map(async_gemm, own))
        """Whole warps then run the loop together."""
        self.is_streaming = self.has_wgmma and keeps_gemms_in_flight(loop)
        self.known: dict[Expr, Expr] = {}
        self.found: list[_Early] = []
        self.room = min(_MAX_REGISTERS, spare_registers(kernel, context.machine, loop)) if self.has_wgmma else 0

    def rewritten(self) -> Any:
        loop, var, used, replaced = self.loop, self.loop.loop_var, walk.variables(self.loop.body), {}
        is_certain = not walk.leaves_early(loop.body)
        for stmt in _certain(loop.body):
            if type(stmt) is ir.IfThenElse or (type(stmt) is ir.Bind and stmt.var in used):
                replaced[stmt] = walk.map_own_expressions(stmt, lambda expr: self.early(expr, None, is_certain))
            elif (nest := Nest.match(stmt)) and self.fills_few_registers(nest):
                value = self.early(nest.body.value, nest, is_certain)
                store = ir.store(nest.body.buffer, nest.body.indices, value, nest.span)
                replaced[stmt] = stmt if value.same_as(nest.body.value) else nest.with_body(store).to_stmt()
            if type(stmt) is ir.Bind and walk.is_pure(stmt.value) and walk.variables(stmt.value).isdisjoint(self.inner):
                self.known[stmt.var] = stmt.value
        if not self.found:
            return loop
        moving = [item for item in self.found if var in walk.variables(item.load)]
        # As late as can be, which is during a gemm if one comes first. No jump may skip it.
        old = ir.statements(loop.body)
        items = [walk.rewrite_statements(stmt, replaced.get) for stmt in old]
        place = next(at for at, stmt in enumerate(old) if not items[at].same_as(stmt) or walk.leaves_early(stmt))
        body = [items[:place], list(map(self.current, self.found)), list(map(self.renewed, moving)), items[place:]]
        # Lanes past the loop's end load nothing, but still take part in the shuffles.
        zeros = [item.each(ir.assign(item.cell, 0)) for item in self.found if item.lanes > 1]
        return [zeros, [self.fetch(item, 0) for item in self.found], walk.rebuild(loop, bodies=[body])]

    def fills_few_registers(self, nest: Nest) -> bool:
        layout, is_store = nest.attrs["layout"], type(nest.body) is ir.BufferStore
        is_whole = layout.padded_shape == layout.shape and not effects_of(nest.body).kinds
        return is_store and is_whole and ir.space_of(nest.body.buffer) == ir.FRAGMENT and layout.registers <= self.room

    def early(self, expr: Expr, nest: Nest | None, is_certain: bool) -> Expr:
        if type(expr) is ir.TensorLoad and ir.space_of(expr.source) == ir.GLOBAL:
            load, own = walk.substitute(expr, self.known), set(nest.vars if nest else ())
            is_free = all(map(walk.is_pure, load.indices)) and walk.variables(load).isdisjoint(self.inner - own)
            if is_free and not self.kernel.may_change(expr.source):
                load = load if is_certain else self.facts.speculated(load)
                return self.value_of(load, None if own.isdisjoint(walk.variables(load)) else nest)
        return walk.map_operands(expr, lambda operand: self.early(operand, nest, is_certain and not walk.is_lazy(expr)))

    def value_of(self, load: Expr, nest: Nest | None) -> Expr:
        kernel, name, dtype = self.kernel, load.source.name, ir.dtype_of(load)
        layout: Any = nest and nest.attrs["layout"]
        own = nest.vars if nest else ()
        for item in self.found:
            if (item.nest and item.nest.attrs["layout"]) == layout:
                renamed = dict(zip(item.nest.vars if item.nest else (), own, strict=True))
                if ir.same(walk.substitute(item.load, renamed), load):
                    return walk.substitute(item.now, renamed)
        is_moving = self.is_streaming and self.loop.loop_var in walk.variables(load)
        is_shared = is_moving and not self.uniformity().varies(walk.substitute(load, dict.fromkeys(own, 0)))
        word = "int32" if dtypes.bits(dtype) < 32 and not dtypes.is_float(dtype) else dtype
        if nest is None:
            now, cell = ir.variable(f"{name}_now", dtype), kernel.scalar(f"{name}_next", word)
            lanes = WARP
        else:
            self.room -= layout.registers
            self.context.decide(nest.span, f"`{name}`: loaded an iteration early")
            now = ir.load(kernel.allocate(f"{name}_now", layout.shape, dtype, ir.FRAGMENT, layout), own)
            cell = ir.load(kernel.allocate(f"{name}_next", layout.shape, word, ir.FRAGMENT, layout), own)
            replicas = next((mode.size for mode in layout.replica_modes if mode.stride == 1), 1)
            lanes = math.gcd(WARP, replicas) if layout.registers <= _MAX_SHUFFLES else 1
        self.found.append(_Early(load, nest, now, cell, lanes if is_shared else 1))
        return now

    def fetch(self, item: _Early, first: Expr) -> Stmt:
        at = first + (self.kernel.thread_var % item.lanes if item.lanes > 1 else 0)
        load = walk.substitute(item.load, {self.loop.loop_var: at})
        return ir.when(at < self.loop.extent, item.each(ir.assign(item.cell, load)), span=self.loop.span)

    def renewed(self, item: _Early) -> Any:
        var = self.loop.loop_var
        if item.lanes > 1:
            return ir.when(ir.equals((var + 1) % item.lanes, 0), self.fetch(item, var + 1))
        # Loading the last value twice costs less than a branch.
        load = walk.substitute(item.load, {var: ir.minimum(var + 1, self.loop.extent - 1)})
        return item.each(ir.assign(item.cell, load))

    def current(self, item: _Early) -> Any:
        first = self.kernel.thread_var % WARP // item.lanes * item.lanes
        source = first + ir.cast(self.loop.loop_var % item.lanes, "int32")
        value = ir.cast(shuffle("shuffle", item.cell, source) if item.lanes > 1 else item.cell, ir.dtype_of(item.now))
        # Unless it is hidden, the CUDA compiler tests or moves each value as soon as it has asked for it.
        hidden = device("keep_value", ir.address(item.cell, "r", 1)) if item.lanes == 1 else None
        return item.each([hidden, ir.Bind(item.now, value) if item.nest is None else ir.assign(item.now, value)])
