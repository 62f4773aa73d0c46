"""The fixed point behind `Uniformity`: a forward walk, in which a loop repeats until its back edge adds nothing.

The state is a `Value` for each local buffer and the `Reach` of the current statement. Branches fork it and merge it
again. A jump sets its state aside for the loop that it leaves.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tilelang.cuda.analysis import divergence
from tilelang.cuda.analysis.divergence import DATA, EXCHANGE, ITERATION, SHARE, UNIFORM, Reach, Value, join, mix, select
from tilelang.cuda.analysis.ownership import is_loop_carried
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import Effects, effects_of
from tilelang.ir.facts import Facts, apply_operator
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import is_collective, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.layout.spread import WARP
from tilelang.transform.accumulators import accumulators
from tilelang.transform.liveness import overwritten

AGREE = "agree"
"""The operation whose result is the same in all threads, whatever its operand."""
_MAX_FORM = 256  # Terms. Writing out a chain of names that are each used twice would double it at every link.
_Locals = dict[Buffer, Value]


class ThreadDataflow:
    def __init__(self, kernel: Kernel, private: Mapping[Buffer, int]) -> None:
        self.kernel, self.private, self._index = kernel, private, np.arange(kernel.threads)
        thread = self.kernel.thread_var
        self.values: dict[Expr, Value] = {thread: Value(self._index, 0, thread, self._index)}
        self.stored: _Locals = {}
        """All that each local buffer ever holds, for loads that are made after the analysis."""
        self._definitions: dict[Expr, Expr] = {}
        self.snapshots: dict[Expr, tuple[Stmt, Expr]] = {}
        # A statement may stand in several places, so what is kept between rounds goes by position in program order.
        self._position, self._in_parallel = 0, False
        self._symbols: dict[tuple[int, Expr], Expr] = {}
        self.reaches: dict[Stmt, dict[int, Reach]] = defaultdict(dict)
        self._jumps: list[tuple[Stmt, Reach, _Locals]] = []
        self._back_edges: dict[int, tuple[_Locals, Reach]] = {}
        self.fragment_writes: list[tuple[Stmt, Buffer]] = []
        self._visit(self.kernel.body, Reach(self._index >= 0), {})

    @cached_property
    def facts(self) -> Facts:
        return self.kernel.facts()

    def simplified(self, value: Value) -> Value:
        """`(block * 128 + tx) // 32` is equal within a warp, which its operands do not show."""
        if not value.is_divergent or value.form is None or value.table is not None:
            return value
        return self.evaluate(ir.as_expr(self.facts.simplify(value.form)))

    # Expressions

    def evaluate(self, expr: Expr, site: tuple[Stmt, Reach, _Locals] | None = None) -> Value:
        """With a `site`, the dataflow is at that statement, and records what its loads and calls yield there."""
        kind = type(expr)
        if kind is ir.IntImm:
            return Value(form=expr, table=np.int64(expr.value) if ir.dtype_of(expr) != "uint64" else None)
        if kind is ir.Var:
            return self.values.get(expr) or Value(form=expr if _is_integer(expr) else None)
        is_load = kind is ir.TensorLoad or kind is ir.TensorRegion
        is_source = is_load or ir.is_impure_call(expr) or ir.call_name(expr) == "philox"
        if site is None and expr in self.values:
            return self.values[expr]
        operands = walk.operands(expr)
        parts = [self.evaluate(operand, site) for operand in operands]
        if is_source:
            value = self._load(expr, parts, site[2] if site else self.stored) if is_load else self._call(expr, parts)
        else:
            value = self._operation(expr, operands, parts)
        # An integer that comes from floats has no form, so a uniform one is named as a load's result is.
        needs_name = value.form is None and not value.varies and _is_integer(expr)
        if site is None or not (is_source or needs_name or expr in self.values):
            return value
        value = value.among(site[1].threads)
        if not value.varies and value.form is None and kind is not ir.TensorRegion and _is_integer(expr):
            symbol = self._symbols.setdefault((self._position, expr), ir.variable("uniform", ir.dtype_of(expr)))
            self.snapshots[symbol], value = (site[0], expr), Value(form=symbol)
        return self._record(expr, value)

    def _record(self, node: Expr, value: Value) -> Value:
        self.values[node] = value = join(self.values[node], value) if node in self.values else value
        return value

    def _operation(self, expr: Expr, operands: Any, parts: list[Value]) -> Value:
        size = 1 + sum(part.size for part in parts)
        if not parts or not _is_integer(expr):
            return mix(*parts)
        form, forms = None, [part.form for part in parts]
        if size <= _MAX_FORM and all(item is not None for item in forms):
            is_same = all(a is b for a, b in zip(forms, operands, strict=True))
            form = expr if is_same else walk.with_operands(expr, forms)
        table = None if any(part.table is None for part in parts) else apply_operator(expr, [p.table for p in parts])
        if table is None and form is None:
            return mix(*parts)
        if table is None:
            mixed = mix(*parts)
            return Value(mixed.classes, mixed.origins, form, None, size)
        is_divergent = any(part.is_divergent for part in parts) and (table != table[0]).any()
        return Value(table if is_divergent else 0, 0, form, table, size)

    def _load(self, load: Expr, indices: list[Value], stored: _Locals) -> Value:
        storage = self.kernel.views.get(load.source, load.source)
        if storage in self.private:
            return Value(self._index, self.private[storage])
        if storage in stored and self._is_scalar(storage):
            return stored[storage]
        value = mix(*indices, stored.get(storage, UNIFORM))
        return Value(value.classes, value.origins | DATA) if value.is_divergent else value

    def _call(self, call: Expr, operands: list[Value]) -> Value:
        name, thread = ir.call_name(call), self.kernel.thread_var
        if name == "address" and ir.space_of(call.args[0].source) == ir.GLOBAL:
            return Value(operands[0].classes, operands[0].origins)
        if name == "ballot":
            return Value(mix(Value(self._index // WARP), operands[1]).classes, EXCHANGE)
        width = ir.static(call.args[2]) if name == "shuffle" and len(operands) > 2 else None
        if not ir.call_effect(call) & Effect.VARYING and name != "philox":
            return Value(0, ITERATION) if self._in_parallel else Value(self._index, DATA)
        if not width:
            return Value(self._index, EXCHANGE)
        value, lane = operands[:2]
        if value.table is not None and lane.table is not None:
            return self.evaluate(walk.substitute(value.form, {thread: thread // width * width + lane.form % width}))
        return Value(mix(Value(self._index // width), lane).classes, EXCHANGE) if value.varies else UNIFORM

    def _is_scalar(self, buffer: Buffer) -> bool:
        is_one = ir.space_of(buffer) == ir.LOCAL and math.prod(ir.shape_of(buffer)) == 1
        return is_one and not self.kernel.has_views(buffer)

    # Statements

    def _visit(self, stmt: Stmt, reach: Reach, stored: _Locals) -> Reach:
        """The threads that go on after `stmt`. It updates `stored`."""
        self._position += 1
        self.reaches[stmt][self._position], kind = reach, type(stmt)
        if kind is ir.For or kind is ir.While:
            was_in_parallel, self._in_parallel = self._in_parallel, self._in_parallel or is_parallel(stmt)
            reach, self._in_parallel = self._loop(stmt, reach, stored), was_in_parallel
            return reach
        if kind is ir.IfThenElse:
            return self._branch(stmt, stmt.condition, reach, stored)
        if (group := Group.match(stmt)) is not None:
            return self._branch(stmt, divergence.is_member(self.kernel.thread_var, group), reach, stored)
        # Most stores involve no state, so their values can wait for a query.
        is_stateless = kind is ir.BufferStore and not _has_state(effects_of(stmt))
        exprs = () if is_stateless else walk.own_expressions(stmt)
        values = [self.evaluate(expr, (stmt, reach, stored)) for expr in exprs]
        if kind is ir.Break or kind is ir.Continue or ir.call_effect(stmt) & Effect.EXITS:
            self._jumps.append((stmt, reach, dict(stored)))
            return Reach(self._index < 0)
        if kind is ir.Bind:
            self._record(stmt.var, values[0].among(reach.threads))
            self._definitions[stmt.var] = stmt.value
        if kind is ir.Bind or kind is ir.BufferStore or kind is ir.Evaluate:
            self._write(stmt, values, stored)
        for child in walk.children(stmt):
            reach = self._visit(child, reach, stored)
        return reach

    def _write(self, stmt: Stmt, values: list[Value], stored: _Locals) -> None:
        if ir.call_name(stmt) == "bind_tensor":
            tensor, operands = stmt.value.args[0].args[0].source, walk.operands(stmt.value)[1:]
            self.stored[tensor] = stored[tensor] = mix(*map(self.evaluate, operands))
        for access in (access for access in effects_of(stmt).accesses if access.is_write):
            space, storage = ir.space_of(access.buffer), self.kernel.storage(access.buffer)
            if space == ir.FRAGMENT and not self._in_parallel and not is_collective(stmt):
                self.fragment_writes.append((stmt, storage))
            if space != ir.LOCAL:
                continue
            if access.by_pointer:
                value = Value(self._index, EXCHANGE)
            elif access.region is None:
                value = values[0] if self._is_scalar(storage) else mix(*values, stored.get(storage, UNIFORM))
            else:
                operands, part = walk.operands(stmt.value), overwritten(stmt, self.facts)
                if part is not None and part.is_whole and part.buffer.same_as(storage):
                    operands = [item for item in operands if not storage.same_as(getattr(item, "source", None))]
                value = UNIFORM if ir.call_name(stmt) == AGREE else mix(*map(self.evaluate, operands))
            stored[storage] = value
            self.stored[storage] = mix(self.stored.get(storage, UNIFORM), value)

    def _terms(self, condition: Expr, outcome: bool) -> Iterator[tuple[Value, bool]]:
        """The parts of a condition whose own outcomes follow from this one."""
        condition = self._definitions.get(condition, condition)
        if type(condition) is ir.Not:
            yield from self._terms(condition.a, not outcome)
        elif type(condition) is (ir.And if outcome else ir.Or):
            yield from (*self._terms(condition.a, outcome), *self._terms(condition.b, outcome))
        else:
            yield self.evaluate(condition), outcome

    def _narrow(self, reach: Reach, stmt: Stmt, condition: Expr, outcome: bool) -> Reach:
        """The threads in which the condition of `stmt` has this outcome."""
        terms, threads = list(self._terms(condition, outcome)), reach.threads
        for value, holds in terms:
            threads = threads if value.table is None else threads & ((value.table != 0) == holds)
        tests = [value.form if holds else ir.negate(value.form) for value, holds in terms if value.form is not None]
        unknown = [value for value, _ in terms if value.table is None]
        # The simplifier takes a counter to be below its extent, which is the very thing that a loop tests.
        unknown = [(value if type(stmt) is ir.For else self.simplified(value)).among(threads) for value in unknown]
        # One thread cannot work out another's outcome of a test that has no form.
        unknown += [Value(0, DATA) for value, _ in terms if value.form is None and value.varies and value.is_known]
        causes = (*reach.causes, stmt) if any(value.varies for value in unknown) else reach.causes
        control = mix(reach.control, *unknown) if unknown else reach.control
        return Reach(threads, control, (*reach.tests, *tests), causes)

    def _branch(self, stmt: Stmt, condition: Expr, reach: Reach, stored: _Locals) -> Reach:
        test, jumps = self.evaluate(condition, (stmt, reach, stored)), len(self._jumps)
        ends, sides = [self._narrow(reach, stmt, condition, taken) for taken in (True, False)], [dict(stored), stored]
        for side, body in enumerate(walk.children(stmt)):
            ends[side] = self._visit(body, ends[side], sides[side])
        for storage in (sides[0].keys() | stored.keys()) if ends[0].threads.any() else ():
            a, b = (side.get(storage, UNIFORM) for side in sides)
            if a is b or not ends[1].threads.any():
                stored[storage] = a
            elif test.table is None or not test.is_divergent:
                stored[storage] = mix(a, b, self.simplified(test).among(reach.threads))
            elif a.table is None or b.table is None or a.size + b.size + test.size > _MAX_FORM:
                stored[storage] = select(test.table != 0, a, b)
            else:
                stored[storage] = self.evaluate(ir.Select(test.form, a.form, b.form))
        return reach if len(self._jumps) == jumps else ends[0].union(ends[1])

    def _loop(self, loop: Stmt, entry: Reach, stored: _Locals) -> Reach:
        """Iterate until what the back edge carries, values and departures, stops growing."""
        start, jumps, is_for = self._position, len(self._jumps), type(loop) is ir.For
        written = {self.kernel.storage(item) for item in effects_of(loop).writes if ir.space_of(item) == ir.LOCAL}
        test = self.evaluate(loop.extent, (loop, entry, stored)) if is_for else UNIFORM
        if is_for and self._in_parallel:
            self.values[loop.loop_var] = Value(0, ITERATION, loop.loop_var)
        is_shared_out = bool(written) and is_parallel(loop) and entry.threads.sum() > 1 and ir.static(loop.extent) != 1
        partial = dict.fromkeys(accumulators(loop) if is_shared_out else (), Value(0, SHARE))
        carried, head = self._back_edges.get(start, (partial, entry))
        while True:
            self._position, self._jumps[jumps:] = start, []
            carried = {item: mix(stored.get(item, UNIFORM), carried.get(item, UNIFORM)) for item in written}
            inside, reach = stored | carried, _after(entry, [head])
            if not is_for:
                test = self.evaluate(loop.condition, (loop, reach, inside))
            if not is_for or test.varies:
                reach = self._narrow(reach, loop, loop.loop_var < loop.extent if is_for else loop.condition, True)
            self._visit(loop.body, reach, inside)
            before, taken = _heights(head.control, *carried.values()), self._jumps[jumps:]
            head = _after(head, [reach for jump, reach, _ in taken if type(jump) is not ir.Continue])
            carried = {item: mix(carried[item], inside[item], *_left(item, taken, ir.Continue)) for item in written}
            if _heights(head.control, *carried.values()) == before:
                break
        self._back_edges[start] = carried, head
        for item in written:
            value = mix(carried[item], test.among(entry.threads), *_left(item, taken, ir.Break))
            if is_parallel(loop) and entry.threads.sum() > 1:
                is_last = is_shared_out and self._is_scalar(item) and value.has(ITERATION)
                value = mix(value, Value(0, ITERATION | SHARE * (is_last or is_loop_carried(loop.body, {item}))))
            stored[item] = value
            self.stored[item] = mix(self.stored.get(item, UNIFORM), stored[item])
        self._jumps[jumps:] = exits = [jump for jump in taken if type(jump[0]) is ir.Evaluate]
        return _after(entry, [reach for _, reach, _ in exits])


def _is_integer(expr: Expr) -> bool:
    dtype = ir.dtype_of(expr)
    return dtype == "bool" or (dtype.startswith(("int", "uint")) and dtypes.lanes(dtype) == 1)


def _has_state(effects: Effects) -> bool:
    return bool(effects.kinds) or any(ir.space_of(buffer) == ir.LOCAL for buffer in effects.touched)


def _after(reach: Reach, departures: list[Reach]) -> Reach:
    """The same threads, now that some of them may have left by these paths."""
    paths = [path for path in departures if path is not reach and path.threads.any()]
    control = mix(reach.control, *(path.arrival for path in paths)) if paths else reach.control
    causes = tuple(dict.fromkeys(cause for path in (reach, *paths) for cause in path.causes))
    return dataclasses.replace(reach, control=control, causes=causes)


def _left(storage: Buffer, jumps: list[tuple[Stmt, Reach, _Locals]], kind: type) -> Iterator[Value]:
    """What the jumps of one kind leave in a local buffer, and who takes them."""
    for jump, reach, stored in jumps:
        yield from (stored.get(storage, UNIFORM), reach.arrival) if type(jump) is kind else ()


def _heights(*values: Value) -> list[tuple[int, float]]:
    """Numbers that grow whenever a value moves up the lattice."""
    return [
        (value.count(slice(None)), value.origins if type(value.origins) is int else value.origins.mean())
        for value in values
    ]
