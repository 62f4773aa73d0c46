"""The names that a function's code can read, and what it takes from each, as in `CONFIG.sizes["block"]`."""

from __future__ import annotations

import ast
import contextlib
import dis
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from tilelang.errors import CompileError
from tilelang.language.source import definition_of
from tilelang.language.syntax import statements_in

_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_CALLS = ("PRECALL", "CALL", "CALL_METHOD", "CALL_FUNCTION")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "DEREF")


class Step(NamedTuple):
    kind: str
    """ "attribute", "item", or "any attribute" for a `getattr` with a computed name."""
    key: Any = None


class Path(NamedTuple):
    """A variable, and the steps that follow its load at once. Whatever they lead to may be used in any way."""

    scope: str
    """ "global", "local" (a closure's cells too) or "either"."""
    name: str
    steps: tuple[Step, ...]


@dataclass
class Reads:
    paths: set[Path] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    """Every attribute that it may take from any object, among others."""
    strings: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    """Modules that it imports as it runs. A relative name starts with dots."""


def reads_of(function: FunctionType) -> Reads:
    """Those of the function and of all that is defined in it."""
    reads = _entry(function.__code__, id(function.__code__))
    if not reads:
        found = Reads()
        for code in (function.__code__, *_annotations(function)):
            _add(code, found)
        reads.append(found)
    return reads[0]


@lru_cache(maxsize=4096)
def _entry(code: CodeType, identity: int) -> list[Reads]:
    """Code objects that are equal may still differ in their annotations."""
    return []


def _annotations(function: FunctionType) -> Iterator[CodeType]:
    """The front end evaluates annotations that Python leaves out of the bytecode."""
    with contextlib.suppress(CompileError):  # Without its source, a function can define no kernel.
        for stmt in (stmt for outer in definition_of(function).body for stmt in statements_in(outer)):
            for node in ast.walk(stmt.args) if isinstance(stmt, ast.FunctionDef | ast.AsyncFunctionDef) else [stmt]:
                if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
                    yield compile(ast.Expression(node.annotation), "<annotation>", "eval")


def _add(code: CodeType, reads: Reads) -> None:
    instructions = [item for item in dis.get_instructions(code) if item.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    reads.names.update(code.co_names)
    for place, item in enumerate(instructions):
        if item.opname in _CONSTANTS:
            constants = item.argval if isinstance(item.argval, tuple) else (item.argval,)
            reads.strings.update(value for value in constants if isinstance(value, str))
        elif item.opname == "IMPORT_NAME":
            reads.imports.add("." * instructions[place - 2].argval + item.argval)
        elif "LOAD" in item.opname and any(kind in item.opname for kind in _VARIABLES):
            # One instruction may load two variables.
            *others, name = item.argval if isinstance(item.argval, tuple) else (item.argval,)
            scope = {"LOAD_GLOBAL": "global", "LOAD_NAME": "either"}.get(item.opname, "local")
            is_looked_into = place > 0 and instructions[place - 1].argval in ("getattr", "hasattr")
            steps = _steps(instructions[place + 1 : place + 64], is_looked_into)
            reads.paths.add(Path(scope, name, steps))
            reads.paths.update(Path(scope, other, (Step("any attribute"),) * is_looked_into) for other in others)
            reads.names.update(step.key for step in steps if step.kind == "attribute")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _add(constant, reads)


def _steps(following: Sequence[dis.Instruction], is_looked_into: bool) -> tuple[Step, ...]:
    """An instruction that is not known here only ends the path early, which is always safe."""
    steps: list[Step] = []
    while len(following) > 1:
        first, second = following[:2]
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if first.argval == "get" and _is_constant_argument(following[1:]):
                return (*steps, Step("item", second.argval))
            steps.append(Step("attribute", first.argval))
            following = following[1:]
        elif first.opname in _CONSTANTS and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
            if not isinstance(first.argval, str | int):
                break
            steps.append(Step("item", first.argval))
            following = following[2:]
        else:
            break
    if is_looked_into:
        is_named = _is_constant_argument(following) and isinstance(following[0].argval, str)
        steps.append(Step("attribute", following[0].argval) if is_named else Step("any attribute"))
    return tuple(steps)


def _is_constant_argument(following: Sequence[dis.Instruction]) -> bool:
    """Whether a call's remaining arguments are constants."""
    after = next((place for place, item in enumerate(following) if item.opname not in _CONSTANTS), 0)
    return after > 0 and following[after].opname in _CALLS
