"""Loop unswitching: test once, before an unrolled loop, whether all its iterations take their fast paths.

Needs the branches that `fast_path` marks, and leaves no mark. The CUDA compiler starts a load early only within
straight code, so a branch in each iteration makes the loads wait for one another.

    for r in unrolled(4):                   if i + 3 * 128 < n:
        if i + r * 128 < n: fast(r)     ->      for r in unrolled(4): fast(r)
        else: general(r)                    else: the loop as it was

Masked loads wait for one another too, if the loop uses them at once. So a mask that they all share is tested first.
"""

from __future__ import annotations

from functools import partial

from tilelang.config import PassConfigKey
from tilelang.cuda.lower.quotients import share_divisors
from tilelang.cuda.lower.unrolling import is_unrolled, runs_straight
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of, expression_effects, own_effects
from tilelang.ir.facts import conjuncts, holds_throughout
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.transform.context import Context

_FAST_PATH = "tl.fast_path"


def fast_path(test: Expr, fast: Stmt, general: Stmt, span: Span) -> Stmt:
    """A branch whose test nearly always holds."""
    branch = ir.when(test, fast, general, span)
    return ir.scoped(_FAST_PATH, 0, branch, span=span) if ir.static(test) is None else branch


def unswitch_loops(kernel: Kernel, context: Context) -> None:
    if not context.on(PassConfigKey.TL_ENABLE_FAST_MATH):
        kernel.body = walk.rewrite_statements(kernel.body, partial(share_divisors, kernel))
    kernel.body = _with_guards_outside(kernel.body)
    if any(ir.is_scope(stmt, _FAST_PATH) or _is_masked_load(stmt) for stmt in walk.substatements(kernel.body)):
        unswitcher = _Unswitcher(kernel)
        body = walk.rewrite_statements(kernel.body, unswitcher.visit)
        kernel.body = _unmarked(walk.rewrite_blocks(body, unswitcher.with_loads_inside))


def _with_guards_outside(stmt: Stmt) -> Stmt:
    """An unrolled loop that loads, wholly under one unchanging condition, needs no second version."""
    stmt = walk.map_children(stmt, _with_guards_outside)
    if not is_unrolled(stmt) or type(guard := stmt.body) is not ir.IfThenElse or guard.else_case is not None:
        return stmt
    effects = effects_of(stmt)
    if effects.has(~Effect.MEMORY) or walk.leaves_early(guard) or ir.GLOBAL not in map(ir.space_of, effects.reads):
        return stmt
    if stmt.loop_var in walk.variables(guard.condition) or not walk.is_pure(guard.condition):
        return stmt
    return ir.when(guard.condition, walk.rebuild(stmt, bodies=[guard.then_case]), span=guard.span)


class _Unswitcher:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.facts = kernel.facts()
        self.versioned: set[Stmt] = set()

    def with_loads_inside(self, items: list[Stmt]) -> list[Stmt]:
        """A scalar that is loaded just before a test would be awaited there. In each version it joins the others."""
        result: list[Stmt] = []
        for stmt in items:
            is_versioned = stmt in self.versioned and type(stmt) is ir.IfThenElse
            tested = self.kernel.storages(own_effects(stmt).reads) if is_versioned else set()
            while is_versioned and result and _loads_scalar(result[-1]):
                if self.kernel.storage(result[-1].buffer) in tested:
                    break
                load = result.pop()
                stmt = walk.rebuild(stmt, bodies=[[load, side] for side in walk.children(stmt)])
            result.append(stmt)
        return result

    def visit(self, loop: Stmt) -> Stmt | None:
        # Threads may take different versions, so they must not need one another.
        if not is_unrolled(loop) or effects_of(loop).has(~Effect.MEMORY):
            return None
        tests: list[Expr] = []
        defined, written = walk.defined_variables(loop), self.kernel.storages(effects_of(loop).writes)
        temporaries = {stmt.buffer for stmt in walk.find(loop, ir.AllocBuffer)}
        is_rebound = any(ir.call_name(stmt) == "bind_tensor" for stmt in walk.substatements(loop))

        def hoisted(test: Expr, ranges: dict[Expr, int], is_reached: bool) -> Expr | None:
            test = holds_throughout(test, ranges, self.facts)
            if test is None or ir.static(test) == 0 or not walk.variables(test).isdisjoint(defined):
                return None
            accesses = expression_effects(test).accesses
            loaded = self.kernel.storages(access.buffer for access in accesses if not access.by_pointer)
            divides = any(map(walk.may_divide_by_zero, walk.subexpressions(test)))
            is_safe = is_reached or not (loaded or divides)
            return test if is_safe and not loaded & written and not (accesses and is_rebound) else None

        def assume(condition: Expr, ranges: dict[Expr, int], is_reached: bool) -> bool:
            found = [hoisted(test, ranges, is_reached) for test in conjuncts(condition)]
            if is_hoisted := all(test is not None for test in found):
                tests.extend(map(ir.as_expr, found))
            return is_hoisted

        def fast(stmt: Stmt, ranges: dict[Expr, int], is_reached: bool) -> Stmt:
            if ir.is_scope(stmt, _FAST_PATH) and type(stmt.body) is ir.IfThenElse:
                is_taken = assume(stmt.body.condition, ranges, is_reached)
                return fast(stmt.body.then_case, ranges, is_reached) if is_taken else stmt
            if is_reached and _is_masked_load(stmt):
                to, source, mask, aligned = stmt.value.args
                is_repeated = not walk.variables(source).isdisjoint(ranges)
                if to.args[0].source in temporaries and is_repeated and assume(mask, {}, is_reached):
                    return walk.rebuild(stmt, [walk.with_operands(stmt.value, [to, source, ir.as_expr(True), aligned])])
            if is_unrolled(stmt):
                ranges = ranges | {stmt.loop_var: int(stmt.extent.value)}
            is_reached = is_reached and (type(stmt) is ir.SeqStmt or runs_straight(stmt))
            return walk.map_children(stmt, lambda child: fast(child, ranges, is_reached))

        straight = fast(loop, {}, True)
        if not tests:
            return None
        self.versioned.add(versions := ir.when(ir.all_of(ir.distinct(tests)), _copy_of(straight), loop, loop.span))
        return versions


def _loads_scalar(stmt: Stmt) -> bool:
    is_local = type(stmt) is ir.BufferStore and ir.space_of(stmt.buffer) == ir.LOCAL and not own_effects(stmt).kinds
    return is_local and ir.GLOBAL in map(ir.space_of, own_effects(stmt).reads)


def _is_masked_load(stmt: Stmt) -> bool:
    is_masked = ir.call_name(stmt) == "move" and ir.static(stmt.value.args[2]) != 1
    return is_masked and ir.space_of(stmt.value.args[1].args[0].source) == ir.GLOBAL


def _unmarked(root: Stmt) -> Stmt:
    return walk.rewrite_statements(root, lambda stmt: _unmarked(stmt.body) if ir.is_scope(stmt, _FAST_PATH) else None)


def _copy_of(root: Stmt) -> Stmt:
    """With variables and arrays of its own."""
    own = (stmt.buffer for stmt in walk.find(root, ir.AllocBuffer))
    fresh = {old: ir.new_buffer(old.name, ir.shape_of(old), ir.dtype_of(old), ir.LOCAL) for old in own}
    declarations = {stmt: ir.AllocBuffer(fresh[stmt.buffer]) for stmt in walk.find(root, ir.AllocBuffer)}
    return walk.with_fresh_variables(walk.replace_buffers(walk.rewrite_statements(root, declarations.get), fresh))
