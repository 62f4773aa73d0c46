"""Questions about a function's syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TypeGuard

_PLACES = (ast.Name, ast.Subscript, ast.Attribute)
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")


def names_in(target: ast.AST) -> tuple[str, ...]:
    if isinstance(target, ast.Tuple | ast.List):
        return tuple(name for item in target.elts for name in names_in(item))
    return (target.id,) if isinstance(target, ast.Name) else ()


def pair_up(targets: ast.Tuple, values: ast.Tuple) -> bool:
    return len(targets.elts) == len(values.elts) and not any(isinstance(item, ast.Starred) for item in values.elts)


def takings(node: ast.Assign | ast.AnnAssign) -> dict[ast.expr, ast.expr]:
    """For each source of an assignment that only names something which exists, its target."""
    target, *others = node.targets if isinstance(node, ast.Assign) else [node.target]
    pairs = [(node.value, target)]
    if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple) and pair_up(target, node.value):
        pairs = list(zip(node.value.elts, target.elts, strict=True))
    return {
        value: place
        for value, place in pairs
        if not others and isinstance(value, _PLACES) and isinstance(place, _PLACES)
    }


def used_as_variables(function: ast.AST) -> set[str]:
    """The names that are indexed, or assigned anything but what `takings` covers."""
    nodes = list(ast.walk(function))
    takers = {name for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign) for name in takings(node).values()}
    stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store) and node not in takers)
    indexed = (node.value for node in nodes if isinstance(node, ast.Subscript))
    return {node.id for node in (*stored, *indexed) if isinstance(node, ast.Name)}


def statements_in(parent: ast.AST, closed: tuple[type, ...] = ()) -> Iterator[ast.stmt]:
    """`parent` if it is a statement, and those at any depth in it, except inside these kinds."""
    if isinstance(parent, ast.stmt):
        yield parent
    for field in () if isinstance(parent, closed) else _BLOCKS:
        for node in getattr(parent, field, ()):
            yield from statements_in(node, closed)


def own_statements(function: ast.FunctionDef) -> Iterator[ast.stmt]:
    return (node for stmt in function.body for node in statements_in(stmt, (ast.FunctionDef, ast.ClassDef)))


def outer_names(function: ast.FunctionDef) -> set[str]:
    declarations = (node for node in own_statements(function) if isinstance(node, ast.Nonlocal | ast.Global))
    return {name for node in declarations for name in node.names}


def calls(node: ast.AST, name: str) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == name


def last_name(node: ast.expr) -> str:
    """`f` for `f` and for `T.f`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def has_call(*nodes: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) for node in nodes for inner in ast.walk(node))


def free_names(function: ast.FunctionDef) -> set[str]:
    """The names in a function that neither it nor a scope inside it binds for itself."""
    nodes = list(ast.walk(function))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {name.id for name in names if not isinstance(name.ctx, ast.Load)}
    return {name.id for name in names} - (own - outer_names(function))


def asserted(stmt: ast.stmt) -> list[ast.expr]:
    """The condition, if this is an assertion."""
    call = stmt.value if isinstance(stmt, ast.Expr) else None
    if isinstance(call, ast.Call) and last_name(call.func).endswith("device_assert"):
        return call.args[:1] or [word.value for word in call.keywords if word.arg == "condition"]
    return [stmt.test] if isinstance(stmt, ast.Assert) else []
