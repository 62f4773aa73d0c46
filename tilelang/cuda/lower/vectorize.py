"""Merge the accesses of a vector loop into wide ones.

Needs per-thread code, with its independent loops marked. Afterwards wide moves fill a few registers before such a
loop, the loop works on those, and wide moves empty them after it:

    for v in vectorized(4):         move(x_lanes[0], X[i], 4)
        Y[i + v] = f(X[i + v])  ->  for v in unrolled(4): y_lanes[v] = f(x_lanes[v])
                                    move(Y[i], y_lanes[0], 4)

The moves are not yet clipped to their tensors, nor is their alignment tested: `guard_bounds` does both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.contiguity import Contiguity
from tilelang.cuda.analysis.runs import ADD, READ, WRITE, Run, VectorLoop, is_first_test
from tilelang.cuda.lower.pairs import in_pairs, narrowed_in_pairs
from tilelang.cuda.lower.unrolling import unrolled_loops
from tilelang.cuda.lower.unswitch import fast_path
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.facts import FactsRewriter, conjuncts, holds_throughout, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.transform.context import Context

MOVE = "move"
_MAX_LANES = 64
_MAX_MASKS = 16
# Whether the left side is the lesser, and by how much it may exceed the other in `lesser < greater`.
_BOUNDS = {ir.LT: (True, 0), ir.LE: (True, 1), ir.GT: (False, 0), ir.GE: (False, 1)}


def vectorize(kernel: Kernel, context: Context) -> None:
    vectorizer = _Vectorizer(kernel, context)
    kernel.body = vectorizer.with_marks(vectorizer.rewrite(kernel.body))


def move(to: Expr, source: Expr, count: int, condition: Expr, span: Span, aligned: Expr = True, **how: bool) -> Stmt:
    """Copy `count` elements, or store zeros if the condition fails. Unless `aligned` holds, they go one by one.

    `how` is `is_async` for an asynchronous copy, or `adds` for an atomic addition.
    """
    operands = [ir.address(to, "atomic" if how.get("adds") else "w", count), ir.address(source, "r", count)]
    flags: dict[str, Any] = {name: True for name, is_set in how.items() if is_set}
    return ir.Evaluate(ir.call(MOVE, [*operands, condition, aligned], count=count, **flags), span)


class _Vectorizer(FactsRewriter):
    def __init__(self, kernel: Kernel, context: Context) -> None:
        super().__init__(kernel.facts())
        self.kernel = kernel
        self.context = context
        self.contiguity = Contiguity(kernel, context, self.facts)
        loops = walk.find(kernel.body, ir.For)
        self.watched = {loop.loop_var: "access" for loop in loops if ir.attrs_of(loop).get("may_race")}
        """The counters of loops that may race, and whether each store in them ends an "update" that began earlier."""

    def with_marks(self, root: Stmt) -> Stmt:
        """The loops over lanes are made anew, and the simulator must still watch them."""
        if not self.watched:
            return root
        root = walk.map_children(root, self.with_marks)
        if type(root) is not ir.For or root.loop_var not in self.watched:
            return root
        return ir.with_attrs(root, may_race=self.watched[root.loop_var])

    def rewrite(self, stmt: Stmt) -> Stmt:
        if type(stmt) is ir.SeqStmt:
            return self.with_merged_additions(self.descend(stmt))
        if type(stmt) is not ir.For or not _is_vector_loop(stmt):
            return narrowed_in_pairs(self.descend(stmt), self.contiguity)
        lanes: dict[Expr, int] = {}
        body = stmt
        while type(body) is ir.For and _is_vector_loop(body) and (not lanes or body.kind == ir.ForKind.VECTORIZED):
            lanes[body.loop_var] = int(body.extent.value)
            body = body.body
        if any(map(_is_vector_loop, walk.find(body, ir.For))):
            return unrolled_loops(lanes, self.rewrite(body), stmt.span)
        if effects_of(body).opaque or walk.leaves_early(body):
            for buffer in dict.fromkeys(access.buffer for access in effects_of(body).accesses):
                self.contiguity.decline(stmt.span, buffer, "the loop jumps, waits or calls a function with effects")
            return unrolled_loops(lanes, self.rewrite(body), stmt.span)
        if math.prod(lanes.values()) > _MAX_LANES and len(lanes) > 1:
            return ir.loop(stmt.loop_var, stmt.extent, self.rewrite(stmt.body), ir.ForKind.UNROLLED, stmt.span)
        if any(type(node) in (ir.FloorDiv, ir.FloorMod) for node in walk.expressions(body)):
            for lane, extent in lanes.items():
                rewrite = partial(self.contiguity.with_lane_outside_divisions, lane=lane, extent=extent)
                body = walk.map_expressions(body, rewrite)
        return self.vector_loop(lanes, body, stmt.span, bool(ir.attrs_of(stmt).get("is_async")))

    def with_merged_additions(self, block: Stmt) -> Stmt:
        """Consecutive atomic additions, as `T.atomic_addx4` makes them, are a vector loop without lanes."""
        items: list[Stmt] = []
        for adds, group in groupby(ir.statements(block), lambda stmt: ops.added_element(stmt) is not None):
            stmts = list(group)
            if adds and len(stmts) > 1:
                stmts = [self.through_registers(VectorLoop({}, ir.seq(stmts), stmts[0].span, self.contiguity))]
            items += stmts
        return ir.seq(items)

    def settled(self, condition: Expr, lanes: dict[Expr, int]) -> Expr:
        """`condition` without the lane variables, in the terms where all lanes agree."""

        def term(test: Expr) -> Expr:
            if walk.variables(test).isdisjoint(lanes) or not is_index(test):
                return test
            if type(test) in _BOUNDS:
                is_below, slack = _BOUNDS[type(test)]
                difference = (test.a - test.b if is_below else test.b - test.a) - slack
                rest, slopes = self.facts.affine(difference, list(lanes)) or (0, [0] * len(lanes))
                for place, (lane, extent) in enumerate(lanes.items()):
                    # The test is `rest + slope * lane < 0`, and a multiple of the extent is never crossed.
                    others = slopes[:place] + slopes[place + 1 :]
                    if abs(slopes[place]) == 1 and all(other % extent == 0 for other in others):
                        if self.facts.is_multiple(rest + (slopes[place] < 0), extent):
                            test = walk.substitute(test, {lane: 0})
            return ir.as_expr(self.facts.simplify(test))

        return ir.all_of(map(term, conjuncts(condition)))

    def vector_loop(self, lanes: dict[Expr, int], body: Stmt, span: Span, is_async: bool) -> Stmt:
        body = _if_converted(_with_bindings_sunk(body))
        loop = VectorLoop(lanes, body, span, self.contiguity)

        def or_one_by_one(test: Expr, wide: Stmt) -> Stmt:
            if ir.static(test) == 1:
                return wide
            general = self.with_marks(unrolled_loops(lanes, body, span))
            return fast_path(test, wide, walk.with_fresh_variables(general), span)

        is_branch = type(body) is ir.IfThenElse
        if is_branch and not self.kernel.storages(expression_effects(body.condition).reads) & loop.written:
            condition = self.settled(body.condition, lanes)
            if not walk.variables(condition) & lanes.keys():
                with self.facts.assuming(condition):
                    then = self.vector_loop(lanes, body.then_case, span, is_async)
                otherwise = None if body.else_case is None else self.vector_loop(lanes, body.else_case, span, is_async)
                return ir.when(condition, then, otherwise, span)
            *outer, last = lanes
            if last not in walk.variables(condition):
                inner = self.vector_loop({last: lanes[last]}, body, span, is_async)
                return unrolled_loops({lane: lanes[lane] for lane in outer}, inner, span)
            everywhere = holds_throughout(condition, lanes, self.facts)
            if everywhere is not None and _in_memory(effects_of(body.then_case).touched):
                return or_one_by_one(everywhere, self.vector_loop(lanes, body.then_case, span, is_async))
        body = _map_choices(body, lambda test, *sides: ir.choose(self.settled(test, lanes), *sides))
        items = ir.statements(body)
        if fixed := [item for item in items[:-1] if type(item) is ir.Bind and loop.is_invariant(item.value)]:
            rest = ir.seq([item for item in items if not any(map(item.same_as, fixed))])
            return ir.seq(fixed, self.vector_loop(lanes, rest, span, is_async))
        whole = body = self.with_settled_conditions(body, lanes)
        tests: list[Expr] = []
        while len(tests) < _MAX_MASKS and (mask := self.liftable_mask(loop, whole)) is not None:
            whole = _map_choices(whole, partial(_taking, mask[1]))
            tests.append(mask[0])
        loop = VectorLoop(lanes, whole, span, self.contiguity)
        return or_one_by_one(ir.all_of(tests), self.direct_move(loop, is_async) or self.through_registers(loop))

    def liftable_mask(self, loop: VectorLoop, body: Stmt) -> tuple[Expr, Expr] | None:
        """A test that can be made before the loop, and the condition of choices that then holds in all lanes."""
        for chosen in (expr for expr in walk.expressions(body) if ir.call_name(expr) == "if_then_else"):
            test, value, _ = chosen.args
            is_load = walk.variables(test) & loop.lanes.keys() and _in_memory(expression_effects(value).reads)
            everywhere = holds_throughout(test, loop.lanes, self.facts) if is_load else None
            if everywhere is not None and loop.is_invariant(ir.as_expr(everywhere)):
                return everywhere if is_first_test(test, body) else self.facts.speculated(everywhere), test
        return None

    def with_settled_conditions(self, stmt: Stmt, lanes: dict[Expr, int]) -> Stmt:
        stmt = walk.map_children(stmt, lambda child: self.with_settled_conditions(child, lanes))
        return walk.rebuild(stmt, [self.settled(stmt.condition, lanes)]) if type(stmt) is ir.IfThenElse else stmt

    def moves(self, run: Run, loop: VectorLoop, make: Callable[[Expr], Stmt], kind: str = "access") -> Stmt:
        """Loops around `make(place)`, for the first place of each vector and for all values of the other lanes."""
        counts = _other_lanes(run, loop)
        fresh = {lane: ir.variable("v") for lane in counts}
        self.watched |= {fresh[lane]: kind for lane in counts if lane in self.watched}
        vector = ir.variable("v") if run.length > run.width else 0
        counts = {fresh[lane]: count for lane, count in counts.items()}
        counts |= {vector: run.length // run.width} if run.length > run.width else {}
        return unrolled_loops(counts, walk.substitute(make(vector * run.width), fresh), loop.span)

    def record(self, run: Run, span: Span) -> None:
        if ir.space_of(run.buffer) != ir.GLOBAL:
            return
        if self.context.is_argument(self.kernel, run.buffer):
            self.context.assume_alignment(self.kernel, run.buffer, run.width)
        what = f"{_bytes(run)}-byte {'atomics' if ADD in run.kinds else 'accesses'}"
        where = "" if ir.static(run.aligned) else ", where a run-time test finds them aligned"
        self.context.decide(span, f"`{run.buffer.name}`: {what}{where}")

    def direct_move(self, loop: VectorLoop, is_async: bool) -> Stmt | None:
        """A loop that only copies needs no registers in between."""
        if type(loop.body) is not ir.BufferStore:
            return None
        value, condition = loop.body.value, ir.as_expr(True)
        if ir.call_name(value) == "if_then_else" and ir.same(value.args[2], ir.const(0, ir.dtype_of(value))):
            condition, value = value.args[:2]
        if type(value) is not ir.TensorLoad or not loop.is_hoistable(value) or not loop.is_invariant(condition):
            return None
        runs = loop.runs((ir.GLOBAL, ir.SHARED, ir.LOCAL))
        target, source = (
            next((run for run in runs if run.buffer.same_as(buffer) and ir.same(run.places[0][0], tuple(at))), None)
            for buffer, at in ((loop.body.buffer, loop.body.indices), (value.source, value.indices))
        )
        if target is None or source is None or not ir.same(target.places[0][1], source.places[0][1]):
            return None
        if not loop.lanes.keys() <= walk.variables(*value.indices):
            return None
        target.width = source.width = min(target.width, source.width)
        self.record(source, loop.span)
        self.record(target, loop.span)
        by_cp_async = is_async and ir.space_of(source.buffer) == ir.GLOBAL and _bytes(source) >= 4
        aligned = ir.all_of([source.aligned, target.aligned])

        def copy(place: Expr) -> Stmt:
            sides = _element(target, place), _element(source, place)
            return move(*sides, source.width, condition, loop.span, aligned, is_async=by_cp_async)

        return self.moves(source, loop, copy)

    def through_registers(self, loop: VectorLoop) -> Stmt:
        runs, span = loop.runs(), loop.span
        before: list[Stmt] = []
        after: list[Stmt] = []
        cells: dict[Any, Expr] = {}
        masks: dict[Buffer, Expr] = {}
        for run in runs:
            self.record(run, span)
            others = _other_lanes(run, loop)
            size, first = math.prod(others.values()) * run.length, ir.flatten(list(others), list(others.values()))
            held = ir.new_buffer(f"{run.buffer.name}_lanes", [size], ir.dtype_of(run.buffer), ir.LOCAL)
            for indices, place in run.places:
                cells[run.buffer, ir.fingerprint(*indices)] = indices, ir.load(held, [first * run.length + place])

            def transfer(place: Expr, loads: bool, run: Run = run, held: Buffer = held, first: Expr = first) -> Stmt:
                cell, element = ir.load(held, [first * run.length + place]), _element(run, place)
                if loads:
                    return move(cell, element, run.width, run.load_condition, span, run.aligned)
                return move(element, cell, run.width, True, span, run.aligned, adds=ADD in run.kinds)

            before.append(ir.AllocBuffer(held))
            if set(run.kinds) == {READ} and ir.static(run.load_condition) is None:
                masks[held] = run.load_condition
            if ir.static(run.load_condition) != 0:
                before.append(self.moves(run, loop, partial(transfer, loads=True)))
            if ir.static(run.store_condition) != 0:
                kind = "update" if run.kinds[0] == READ else "access"
                stores = self.moves(run, loop, partial(transfer, loads=False), kind)
                after.append(ir.when(run.store_condition, stores, span=span))

        def redirect(buffer: Buffer, indices: list[Expr]) -> Any:
            written, cell = cells.get((buffer, ir.fingerprint(*indices)), ((), None))
            return (cell.source, cell.indices) if ir.same(indices, written) and cell is not None else None

        def in_registers(stmt: Stmt) -> Any:
            element = ops.added_element(stmt)
            if element is not None and redirect(element.source, list(element.indices)):
                return ir.store(element.source, element.indices, stmt.value.args[1], stmt.span)
            if type(stmt) is not ir.BufferStore or stmt.buffer not in read_back:
                return None
            # An element outside a tensor still reads as zero after a store, so its register must too.
            outside = ir.negate(self.facts.inside(stmt.buffer, stmt.indices))
            return [stmt, ir.when(outside, ir.store(stmt.buffer, stmt.indices, 0, stmt.span), span=stmt.span)]

        read_back = {run.buffer for run in runs if self.is_read_after_clipped_store(run, loop)}
        body = walk.redirect_elements(walk.rewrite_statements(loop.body, in_registers), redirect) if runs else loop.body
        body = _map_choices(body, partial(_without_repeated_mask, masks)) if masks else body
        return ir.seq(before, in_pairs(VectorLoop(loop.lanes, body, span, self.contiguity)), after)

    def is_read_after_clipped_store(self, run: Run, loop: VectorLoop) -> bool:
        is_clipped = not self.context.on(PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS)
        if not is_clipped or ir.space_of(run.buffer) != ir.GLOBAL or WRITE not in run.kinds:
            return False
        return READ in run.kinds[0 if walk.find(loop.body, ir.For, ir.While) else run.kinds.index(WRITE) :]


def _other_lanes(run: Run, loop: VectorLoop) -> dict[Expr, int]:
    used = walk.variables(*run.start)
    return {lane: extent for lane, extent in loop.lanes.items() if lane in used}


def _element(run: Run, place: Expr) -> Expr:
    return ir.load(run.buffer, [*run.start[:-1], run.start[-1] + place])


def _bytes(run: Run) -> int:
    return run.width * dtypes.bits(ir.dtype_of(run.buffer)) // 8


def _is_vector_loop(loop: Stmt) -> bool:
    if loop.kind == ir.ForKind.VECTORIZED:
        return True
    is_marked = loop.kind == ir.ForKind.UNROLLED and ir.attrs_of(loop).get("independent")
    return bool(is_marked) and 1 < (ir.static(loop.extent) or 0) <= 2 * _MAX_LANES


def _with_bindings_sunk(body: Stmt) -> Stmt:
    """Values that are computed only for a final `if` move into it, so that its test can be made for a whole vector."""
    *bindings, last = ir.statements(body) or [body]
    if not bindings or type(last) is not ir.IfThenElse or last.else_case is not None:
        return body
    tested = walk.variables(last.condition)
    if any(type(item) is not ir.Bind or item.var in tested for item in bindings):
        return body
    if any(map(ir.is_impure_call, walk.expressions(ir.seq(*bindings, ir.Evaluate(last.condition))))):
        return body
    return ir.when(last.condition, [bindings, last.then_case], span=last.span)


def _if_converted(stmt: Stmt) -> Stmt:
    """Two sides that store to one element become one store, as the loads of straight code can start together."""
    sides = walk.children(stmt) if type(stmt) is ir.IfThenElse else ()
    if len(sides) < 2 or any(type(side) is not ir.BufferStore for side in sides):
        return stmt
    then, otherwise = sides
    if not then.buffer.same_as(otherwise.buffer) or not ir.same(tuple(then.indices), tuple(otherwise.indices)):
        return stmt
    return ir.store(then.buffer, then.indices, ir.choose(stmt.condition, then.value, otherwise.value), then.span)


def _map_choices(stmt: Stmt, rewrite: Callable[[Expr, Expr, Expr], Expr]) -> Stmt:
    """Bottom-up. `rewrite` gets the condition and the two sides of each `if_then_else`."""

    def visit(expr: Expr) -> Expr:
        expr = walk.map_operands(expr, visit)
        return rewrite(*expr.args) if ir.call_name(expr) == "if_then_else" else expr

    return walk.map_expressions(stmt, visit)


def _taking(known: Expr, test: Expr, value: Expr, other: Expr) -> Expr:
    return value if ir.same(test, known) else ir.choose(test, value, other)


def _without_repeated_mask(masks: dict[Buffer, Expr], test: Expr, value: Expr, other: Expr) -> Expr:
    """A masked move has left zeros already. Choosing them again would make a branch, which holds up later loads."""
    cell = value.value if type(value) is ir.Cast else value
    is_masked = type(cell) is ir.TensorLoad and cell.source in masks and ir.same(masks[cell.source], test)
    is_zero = is_masked and "e8m0" not in ir.dtype_of(cell) and ir.same(other, ir.const(0, ir.dtype_of(other)))
    return value if is_zero else ir.choose(test, value, other)


def _in_memory(buffers: Iterable[Buffer]) -> bool:
    return any(ir.space_of(buffer) != ir.LOCAL for buffer in buffers)
