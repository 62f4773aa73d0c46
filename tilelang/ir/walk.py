"""Walking and rewriting TIR. A buffer is never visited as an expression."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from tvm import tirx

from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Buffer, Expr, Stmt

BINARY = frozenset({
    ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Mod, ir.FloorDiv, ir.FloorMod, ir.Min, ir.Max, ir.LShift, ir.RShift,
    ir.BitwiseAnd, ir.BitwiseOr, ir.BitwiseXor, ir.EQ, ir.NE, ir.LT, ir.LE, ir.GT, ir.GE, ir.And, ir.Or,
})  # fmt: skip
_COMPOUND = BINARY | {ir.Cast, ir.Call, ir.TensorLoad, ir.Not, ir.BitwiseNot, ir.Select, ir.TensorRegion}


def operands(expr: Expr) -> Sequence[Expr]:
    if type(expr) not in _COMPOUND:
        return ()
    if (found := expr.__dict__.get("_tl_operands")) is None:
        found = expr.__dict__["_tl_operands"] = tuple(map(ir.interned, _read_operands(expr)))
    return found


def _read_operands(expr: Expr) -> Sequence[Expr]:
    kind = type(expr)
    if kind in BINARY:
        return expr.a, expr.b
    if kind is ir.Cast:
        return (expr.value,)
    if kind is ir.Call:
        return ir.items(expr.args)
    if type(expr) is ir.TensorLoad:
        return ir.items(expr.indices)
    if kind is ir.Not or kind is ir.BitwiseNot:
        return (expr.a,)
    if kind is ir.Select:
        return expr.condition, expr.true_value, expr.false_value
    return tuple(bound for axis in ir.items(expr.region) for bound in (axis.min, axis.extent))


def with_operands(expr: Expr, new: Sequence[Expr]) -> Expr:
    kind = type(expr)
    if kind is ir.Cast:
        return ir.Cast(ir.dtype_of(expr), new[0])
    if kind is ir.Call:
        return ir.new_call(expr.ty, expr.op, list(map(ir.as_expr, new)), expr.attrs, (), None)
    if type(expr) is ir.TensorLoad:
        return ir.load(expr.source, new)
    if kind is ir.TensorRegion:
        return tirx.BufferRegion(expr.source, list(map(ir.Range.from_min_extent, new[::2], new[1::2])))
    return ir.negate(new[0]) if kind is ir.Not else kind(*new)


def map_operands(expr: Expr, rewrite: Callable[[Expr], Expr]) -> Expr:
    if type(expr) not in _COMPOUND:
        return expr
    old = operands(expr)
    new = list(map(rewrite, old))
    return expr if all(map(operator.is_, old, new)) else with_operands(expr, new)


def rewrite_expression(expr: Expr, rewrite: Callable[[Expr], Expr | None]) -> Expr:
    """Top-down rewrite. `rewrite` gives a replacement, which is not revisited, or None to descend."""

    def visit(part: Expr) -> Expr:
        return map_operands(part, visit) if (new := rewrite(part)) is None else new

    return visit(expr)


def rewrite_unconditional(expr: Expr, rewrite: Callable[[Expr], Expr | None]) -> Expr:
    """The same over the values that are always computed: not those under a condition, nor what is only pointed to."""

    def visit(part: Expr) -> Expr | None:
        new = rewrite(part)
        return part if new is None and (is_lazy(part) or ir.call_name(part) == "address") else new

    return rewrite_expression(expr, visit)


def replace(expr: Expr, old: Expr, new: Expr) -> Expr:
    """`expr` with `new` wherever it has a part that is written like `old`."""
    return rewrite_expression(expr, lambda part: new if type(part) is type(old) and ir.same(part, old) else None)


class Element(NamedTuple):
    """An element that an expression loads or points to."""

    load: Expr
    pointer: dict[str, Any]
    """The attributes of its `address`, if it has one."""
    tests: tuple[Expr, ...]
    """The conditions within the expression under which it is evaluated, outermost first."""


def elements(*roots: Expr, tests: tuple[Expr, ...] = ()) -> Iterator[Element]:
    for expr in roots:
        load, pointer = (expr.args[0], ir.call_attrs(expr)) if ir.call_name(expr) == "address" else (expr, {})
        if type(load) is ir.TensorLoad:
            yield Element(load, pointer, tests)
        for part, outcome in guarded_operands(load):
            yield from elements(part, tests=(*tests, *outcome))


def guarded_operands(expr: Expr) -> list[tuple[Expr, tuple[Expr, ...]]]:
    """Each operand, with the condition under which it is evaluated if it has one."""
    parts = operands(expr)
    if not is_lazy(expr):
        return [(part, ()) for part in parts]
    outcomes = (ir.negate(parts[0]),) if type(expr) is ir.Or else (parts[0], ir.negate(parts[0]))
    return [(parts[0], ()), *((part, (outcome,)) for part, outcome in zip(parts[1:], outcomes, strict=False))]


def is_lazy(expr: Expr) -> bool:
    """Whether its first operand decides which of the others are evaluated."""
    return ir.is_choice(expr) or type(expr) in (ir.And, ir.Or)


def always_evaluated(expr: Expr) -> Iterator[Expr]:
    yield expr
    for operand in operands(expr)[: 1 if is_lazy(expr) else None]:
        yield from always_evaluated(operand)


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    """Each node before its operands, and the last root or operand first."""
    found, stack = [], list(roots)
    while stack:
        found.append(expr := stack.pop())
        if type(expr) in _COMPOUND:
            stack += operands(expr)
    return iter(found)


@lru_cache(maxsize=16384)
def own_expressions(stmt: Stmt) -> Sequence[Expr]:
    """The expressions that `stmt` holds itself, not those of nested statements."""
    return tuple(map(ir.interned, _read_expressions(stmt)))


def _read_expressions(stmt: Stmt) -> Sequence[Expr]:
    kind = type(stmt)
    if kind is ir.BufferStore:
        return stmt.value, *ir.items(stmt.indices)
    if kind is ir.Evaluate or kind is ir.Bind or kind is ir.AttrStmt:
        return (stmt.value,)
    if kind is ir.IfThenElse or kind is ir.While:
        return (stmt.condition,)
    return (stmt.extent,) if kind is ir.For else ()


@lru_cache(maxsize=16384)
def children(stmt: Stmt) -> Sequence[Stmt]:
    kind = type(stmt)
    if kind is ir.SeqStmt:
        return ir.block_items(stmt)
    if kind is ir.IfThenElse:
        return (stmt.then_case,) if stmt.else_case is None else (stmt.then_case, stmt.else_case)
    return (stmt.body,) if kind is ir.For or kind is ir.While or kind is ir.AttrStmt else ()


def rebuild(stmt: Stmt, exprs: Sequence[Expr] | None = None, bodies: Sequence[Any] | None = None) -> Stmt:
    """`stmt` with other expressions or other nested statements."""
    exprs = own_expressions(stmt) if exprs is None else exprs
    bodies = children(stmt) if bodies is None else bodies
    kind, span = type(stmt), stmt.span
    if kind is ir.SeqStmt:
        return ir.seq(bodies)
    if kind is ir.BufferStore:
        return ir.store(stmt.buffer, exprs[1:], exprs[0], span)
    if kind is ir.Evaluate:
        return ir.Evaluate(exprs[0], span)
    if kind is ir.Bind:
        return ir.Bind(stmt.var, exprs[0], span)
    if kind is ir.IfThenElse:
        return ir.when(exprs[0], bodies[0], bodies[1:], span)
    if kind is ir.While:
        return ir.While(exprs[0], ir.seq(bodies), span)
    if kind is ir.AttrStmt:
        return ir.AttrStmt(stmt.node, stmt.attr_key, exprs[0], ir.seq(bodies), span)
    if kind is ir.For:
        body = ir.seq(bodies)
        return ir.For(
            stmt.loop_var, stmt.min, exprs[0], stmt.kind, body, stmt.thread_binding, stmt.annotations, span=span
        )
    return stmt


def map_children(stmt: Stmt, rewrite: Callable[[Stmt], Any]) -> Stmt:
    if not (old := children(stmt)):
        return stmt
    new = list(map(rewrite, old))
    return stmt if all(map(operator.is_, old, new)) else rebuild(stmt, bodies=new)


def map_own_expressions(stmt: Stmt, rewrite: Callable[[Expr], Expr]) -> Stmt:
    old = own_expressions(stmt)
    new = list(map(rewrite, old))
    return stmt if all(map(operator.is_, old, new)) else rebuild(stmt, exprs=new)


def map_expressions(stmt: Stmt, rewrite: Callable[[Expr], Expr]) -> Stmt:
    """Apply `rewrite` to each outermost expression anywhere in `stmt`."""

    def visit(part: Stmt) -> Stmt:
        return map_own_expressions(map_children(part, visit), rewrite)

    return visit(stmt)


def rewrite_statements(stmt: Stmt, rewrite: Callable[[Stmt], Any]) -> Stmt:
    """Top-down rewrite. `rewrite` gives a replacement, which is not revisited, or None to descend."""

    def visit(part: Stmt) -> Stmt:
        replacement = None if type(part) is ir.SeqStmt else rewrite(part)
        return map_children(part, visit) if replacement is None else ir.seq(replacement)

    return visit(stmt)


def rewrite_blocks(stmt: Stmt, rewrite: Callable[[list[Stmt]], list[Stmt]]) -> Stmt:
    """Bottom-up rewrite of every list of consecutive statements outside parallel loops."""

    def inside(item: Stmt) -> Stmt:
        is_parallel = type(item) is ir.For and item.kind == ir.ForKind.PARALLEL
        return item if is_parallel else map_children(item, lambda child: rewrite_blocks(child, rewrite))

    old = ir.statements(stmt)
    new = rewrite(ir.statements(map(inside, old)))
    return stmt if len(old) == len(new) and all(map(operator.is_, old, new)) else ir.seq(new)


@lru_cache(maxsize=256)
def substatements(root: Stmt) -> Sequence[Stmt]:
    """`root` and all statements in it, in program order."""
    found, stack = [], [root]
    while stack:
        found.append(stmt := stack.pop())
        stack += children(stmt)[::-1]
    return tuple(found)


def outermost(root: Stmt, is_whole: Callable[[Stmt], Any]) -> list[Stmt]:
    """The statements that `is_whole` accepts or that hold no others, in program order, without those inside them."""
    if type(root) is not ir.SeqStmt and (not children(root) or is_whole(root)):
        return [root]
    return [stmt for child in children(root) for stmt in outermost(child, is_whole)]


def find(root: Stmt, *kinds: type) -> list[Stmt]:
    """The statements of these kinds, in program order."""
    return [stmt for stmt in substatements(root) if type(stmt) in kinds]


def calls(root: Stmt, *names: str) -> list[Stmt]:
    """The statements that call these intrinsics, in program order."""
    return [stmt for stmt in substatements(root) if type(stmt) is ir.Evaluate and ir.call_name(stmt) in names]


def expressions(node: Stmt | Expr) -> Iterator[Expr]:
    """Every expression node in a statement or an expression."""
    if not ir.derives(type(node), tirx.Stmt):
        return subexpressions(node)
    return chain.from_iterable(map(_own_nodes, reversed(substatements(node))))


@lru_cache(maxsize=4096)
def _own_nodes(stmt: Stmt) -> Sequence[Expr]:
    return tuple(subexpressions(*own_expressions(stmt)))


def variables(*nodes: Stmt | Expr) -> set[Expr]:
    """The scalar variables that are read."""
    return {expr for node in nodes for expr in expressions(node) if type(expr) is ir.Var and not ir.is_buffer(expr)}


def defined_variables(root: Stmt) -> set[Expr]:
    return {ir.interned(stmt.var if type(stmt) is ir.Bind else stmt.loop_var) for stmt in find(root, ir.Bind, ir.For)}


def is_pure(expr: Expr) -> bool:
    """Whether the value depends on variables alone: no memory and no other thread."""
    return not any(type(node) is ir.TensorLoad or ir.is_impure_call(node) for node in subexpressions(expr))


def substitute(node: Any, values: Mapping[Expr, Expr]) -> Any:
    """Replace variables in a statement or an expression."""
    if not values:
        return node
    typed = {var: ir.cast(value, ir.dtype_of(var)) for var, value in values.items()}

    def rewrite(expr: Expr) -> Expr:
        return typed.get(expr, expr) if type(expr) is ir.Var else map_operands(expr, rewrite)

    return map_expressions(node, rewrite) if ir.derives(type(node), tirx.Stmt) else rewrite(node)


def named_values(root: Stmt, is_wanted: Callable[[Expr, Expr], bool]) -> dict[Expr, Expr]:
    """The names that `is_wanted(as written, value)` accepts, and their values with the earlier of them written out."""
    values: dict[Expr, Expr] = {}
    for bind in find(root, ir.Bind):
        value = substitute(bind.value, {var: values[var] for var in variables(bind.value) & values.keys()})
        if is_wanted(bind.value, value):
            values[bind.var] = value
    return values


ElementMap = Callable[[Buffer, list[Expr]], "tuple[Buffer, Sequence[Expr]] | None"]


def redirect_elements(root: Any, redirect: ElementMap, with_regions: bool = False) -> Any:
    """Send the loads and stores in a statement or an expression elsewhere. `redirect` gives None to leave one alone.

    `with_regions` moves each region too, to where its first element goes.
    """

    def in_expr(expr: Expr) -> Expr:
        if with_regions and type(expr) is ir.TensorRegion:
            bounds = [in_expr(bound) for bound in operands(expr)]
            if (moved := redirect(expr.source, bounds[::2])) is not None:
                return tirx.BufferRegion(moved[0], list(map(ir.Range.from_min_extent, moved[1], bounds[1::2])))
        target = None
        if type(expr) is ir.TensorLoad:
            target = redirect(expr.source, list(ir.items(expr.indices)))
        if target is None:
            return map_operands(expr, in_expr)
        return ir.load(target[0], [in_expr(index) for index in target[1]])

    def in_stmt(stmt: Stmt) -> Stmt:
        target = redirect(stmt.buffer, list(ir.items(stmt.indices))) if type(stmt) is ir.BufferStore else None
        if target is None:
            return map_own_expressions(map_children(stmt, in_stmt), in_expr)
        return ir.store(target[0], [in_expr(index) for index in target[1]], in_expr(stmt.value), stmt.span)

    return in_stmt(root) if ir.derives(type(root), tirx.Stmt) else in_expr(root)


def replace_buffers(root: Any, buffers: Mapping[Buffer, Buffer]) -> Any:
    """Swap buffers for others of the same shape, in elements and in regions."""
    return redirect_elements(root, lambda buffer, at: (buffers[buffer], at) if buffer in buffers else None, True)


def with_fresh_variables(root: Stmt, fresh: Mapping[Expr, Expr] | None = None) -> Stmt:
    """A copy of `root` that defines its own variables, so that both may stand in one function.

    With `fresh`, only those variables are replaced.
    """
    fresh = fresh or {var: ir.variable(var.name, ir.dtype_of(var)) for var in defined_variables(root)}

    def redefine(stmt: Stmt) -> Stmt:
        stmt = map_children(stmt, redefine)
        if type(stmt) is ir.Bind and stmt.var in fresh:
            return ir.Bind(fresh[stmt.var], stmt.value, stmt.span)
        if type(stmt) is ir.For and stmt.loop_var in fresh:
            return ir.loop(fresh[stmt.loop_var], stmt.extent, stmt.body, stmt.kind, stmt.span, **ir.attrs_of(stmt))
        return stmt

    return substitute(redefine(root), fresh)


def may_divide_by_zero(expr: Expr) -> bool:
    """Whether this node divides an integer by what is not a constant."""
    is_division = type(expr) in (ir.Div, ir.Mod, ir.FloorDiv, ir.FloorMod)
    return is_division and dtypes.is_integer(ir.dtype_of(expr)) and not ir.static(expr.b)


def leaves_early(body: Stmt, counts_exits: bool = True) -> bool:
    """Whether a `break`, `continue` or thread exit can cut this loop body short."""
    if type(body) in (ir.Break, ir.Continue):
        return True
    if type(body) in (ir.For, ir.While) or not (inner := children(body)):
        return counts_exits and holds_exit(body)
    return any(leaves_early(child, counts_exits) for child in inner)


def ending_with(body: Any, last: list[Stmt], counts_breaks: bool = False) -> list[Stmt]:
    """A loop body with `last` at its end and before each of that loop's `continue`s."""

    def visit(stmt: Stmt) -> Any:
        if type(stmt) is ir.Continue or (counts_breaks and type(stmt) is ir.Break):
            return [*last, stmt]
        return stmt if type(stmt) in (ir.For, ir.While) else None

    return [rewrite_statements(ir.seq(body), visit), *last]


def holds_exit(root: Stmt) -> bool:
    return any(ir.Effect.EXITS in ir.call_effect(stmt) for stmt in substatements(root))
