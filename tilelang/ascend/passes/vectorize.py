"""Give each parallel loop to the vector unit if it can run there, and otherwise make it sequential.

A loop that stays parallel has its last dim along the lanes. Its body holds only bindings of floats and
unconditional stores, and each of its conditions compares floats or tests the lane's position.
"""

from __future__ import annotations

from typing import Any

from tilelang.ascend import hardware, tiles
from tilelang.ascend.context import Context
from tilelang.ascend.functions import VECTOR_FUNCTIONS, VECTOR_ONLY
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import Facts, FactsRewriter, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Expr, Stmt

COMPARISONS = (ir.LT, ir.LE, ir.GT, ir.GE, ir.EQ, ir.NE)
_ARITHMETIC = (ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Min, ir.Max)
_INFINITY = float("inf")


class _Obstacle(Exception):
    """Why a loop cannot run on the vector unit."""


def vectorize(kernel: Kernel, context: Context) -> None:
    class Rewriter(FactsRewriter):
        def rewrite(self, stmt: Stmt) -> Stmt:
            nest = Nest.match(stmt)
            return self.descend(stmt) if nest is None else vectorized(kernel, self.facts, nest)

    kernel.body = Rewriter(kernel.facts()).rewrite(kernel.body)


def vectorized(kernel: Kernel, facts: Facts, nest: Nest) -> Stmt:
    for var, extent in nest.ranges.items():
        facts.bind_range(var, extent)
    try:
        converter = _Converter(kernel, facts, nest.vars[-1])
        converter.convert(nest.body, ir.as_expr(True))
        return nest.with_body(converter.body).to_stmt()
    except _Obstacle as obstacle:
        stmt = nest.body
        for dim in reversed(range(len(nest.vars))):
            reason = None if dim else str(obstacle)
            stmt = ir.loop(nest.vars[dim], nest.extents[dim], stmt, span=nest.span, scalar_because=reason)
        return stmt


def is_uniform(expr: Expr, varying: set[Expr]) -> bool:
    """Whether the scalar unit can compute `expr` once for all lanes."""
    return not any(
        isinstance(node, ir.TensorLoad)
        or ir.call_name(node) in VECTOR_ONLY
        or (type(node) is ir.Var and node in varying)
        for node in walk.subexpressions(expr)
    )


def element_step(kernel: Kernel, facts: Facts, buffer: Buffer, indices: Any, var: Expr) -> int | None:
    """How many elements an access moves on when `var` grows by 1, if that is constant."""
    total = 0
    for index, stride in zip(indices, tiles.strides(kernel, buffer), strict=True):
        form = facts.affine(index, [var])
        if form is None:
            return None
        total += form[1][0] * stride
    return total


class _Converter:
    def __init__(self, kernel: Kernel, facts: Facts, lane: Expr) -> None:
        self.kernel, self.facts, self.lane = kernel, facts, lane
        self.varying = {lane}
        self.inlined: dict[Expr, Expr] = {}
        self.body: list[Stmt] = []

    def convert(self, root: Stmt, condition: Expr) -> None:
        is_guarded = ir.static(condition) != 1
        for stmt in ir.statements(root):
            exprs = [walk.substitute(expr, self.inlined) for expr in walk.own_expressions(stmt)]
            if type(stmt) is ir.IfThenElse:
                test = self.test(exprs[0], is_guarded)
                self.convert(stmt.then_case, ir.all_of([condition, test]))
                self.convert(stmt.else_case, ir.all_of([condition, ir.negate(test)]))
            elif type(stmt) is ir.BufferStore:
                self.check_access(stmt.buffer, exprs[1:], is_guarded, is_store=True)
                value = ir.choose(condition, self.value(exprs[0], is_guarded), ir.load(stmt.buffer, exprs[1:]))
                self.body.append(ir.store(stmt.buffer, exprs[1:], value, stmt.span))
            elif type(stmt) is not ir.Bind:
                raise _Obstacle("its body holds a sequential loop")
            elif ir.dtype_of(stmt.var) == "bool":
                self.inlined[stmt.var] = self.test(exprs[0], is_guarded)
            elif ir.dtype_of(stmt.var) in hardware.VECTOR_FLOATS:
                self.bind(stmt.var, self.value(exprs[0], is_guarded))
            elif is_uniform(exprs[0], self.varying - {self.lane}):
                self.inlined[stmt.var] = exprs[0]
            else:
                raise _Obstacle(f"it computes in {ir.dtype_of(stmt.var)}")

    def bind(self, var: Expr, value: Expr) -> Expr:
        self.body.append(ir.Bind(var, value))
        self.varying.add(var)
        return var

    def check_access(self, buffer: Buffer, indices: Any, is_guarded: bool, is_store: bool = False) -> None:
        name = f"`{buffer.name}`"
        if ir.dtype_of(buffer) not in hardware.VECTOR_FLOATS:
            raise _Obstacle(f"{name} holds {ir.dtype_of(buffer)}")
        if tiles.is_global(buffer):
            raise _Obstacle(f"no transfer fits its access to {name}")
        is_plain = all(is_uniform(index, self.varying - {self.lane}) for index in indices)
        stride = element_step(self.kernel, self.facts, buffer, indices, self.lane) if is_plain else None
        if stride != 1 and (stride != 0 or is_store):
            raise _Obstacle(f"it does not walk along the rows of {name}")
        first = [self.facts.simplify(walk.substitute(index, {self.lane: 0})) for index in indices]
        if stride and not tiles.starts_block(self.kernel, self.facts, buffer, first):
            raise _Obstacle(f"its rows of {name} may not start on a 32-byte boundary")
        if is_guarded and ir.static(self.facts.inside(buffer, indices)) != 1:
            raise _Obstacle(f"only a condition keeps it inside {name}")

    def value(self, expr: Expr, is_guarded: bool) -> Expr:
        kind, name = type(expr), ir.call_name(expr)
        if ir.dtype_of(expr) not in hardware.VECTOR_FLOATS:
            raise _Obstacle(f"it computes in {ir.dtype_of(expr)}")
        if kind is ir.Var or is_uniform(expr, self.varying):
            return expr
        if isinstance(expr, ir.TensorLoad):
            self.check_access(expr.source, list(expr.indices), is_guarded)
            return expr
        if kind is ir.Cast and ir.dtype_of(expr.value) == "bool":
            return ir.choose(self.test(expr.value, is_guarded), *(ir.const(bit, ir.dtype_of(expr)) for bit in (1, 0)))
        if name == "if_then_else" or kind is ir.Select:
            condition, *sides = walk.operands(expr)
            return ir.choose(self.test(condition, is_guarded), *(self.value(side, True) for side in sides))
        if kind is ir.Cast or kind in _ARITHMETIC or name in VECTOR_FUNCTIONS:
            return walk.map_operands(expr, lambda operand: self.value(operand, is_guarded))
        raise _Obstacle(f"the vector unit has no `{name or kind.__name__}`")

    def test(self, expr: Expr, is_guarded: bool) -> Expr:
        """The condition over variables alone, so that it keeps its value while the body stores."""
        kind, name = type(expr), ir.call_name(expr)
        if is_uniform(expr, self.varying):
            return expr
        if kind is ir.Not:
            return ir.Not(self.test(expr.a, is_guarded))
        if kind in (ir.And, ir.Or):
            return kind(self.test(expr.a, is_guarded), self.test(expr.b, True))
        if name == "if_then_else":
            condition, a, b = (self.test(side, is_guarded or place > 0) for place, side in enumerate(expr.args))
            return ir.Or(ir.And(condition, a), ir.And(ir.Not(condition), b))
        if name in ("isnan", "isinf", "isfinite"):
            value = self.held(expr.args[0], is_guarded)
            size, limit = ir.pure("abs", [value], ir.dtype_of(value)), ir.const(_INFINITY, ir.dtype_of(value))
            return ir.NE(value, value) if name == "isnan" else (ir.EQ if name == "isinf" else ir.LT)(size, limit)
        if kind in COMPARISONS and ir.dtype_of(expr.a) in hardware.VECTOR_FLOATS:
            return kind(self.held(expr.a, is_guarded), self.held(expr.b, is_guarded))
        form = self.facts.affine(expr.a - expr.b, [self.lane]) if kind in COMPARISONS and is_index(expr) else None
        if form is None or abs(form[1][0]) != 1:
            raise _Obstacle("a condition is neither a comparison of floats nor a bound of the last index")
        return expr

    def held(self, expr: Expr, is_guarded: bool) -> Expr:
        value = self.value(expr, is_guarded)
        return value if walk.is_pure(value) else self.bind(ir.variable("tested", ir.dtype_of(value)), value)
