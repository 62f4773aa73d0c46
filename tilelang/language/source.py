"""Finding a function's syntax tree, in the text that Python compiled and not in what the file holds by now."""

from __future__ import annotations

import ast
import inspect
import linecache
import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType

from tilelang.errors import LanguageError, Location
from tilelang.language.syntax import statements_in

_versions: dict[str, list[str]] = defaultdict(list)
"""For each file, the texts that it was seen to hold, the newest last."""
_inner: dict[int, ast.FunctionDef] = {}
"""By the id of its code, the `def` of each function inside a rewritten one. No text compiles to such code."""


def remember_source(function: FunctionType) -> list[str]:
    """Keep what the function's file holds now, in case it is edited before the function is built."""
    file = function.__code__.co_filename
    for is_fresh in (False, True):
        if is_fresh:
            linecache.checkcache(file)
        text = "".join(linecache.getlines(file, function.__globals__)).removeprefix("\ufeff")
        if text:
            _versions[file] = [*(old for old in _versions[file] if old != text), text]
    return _versions[file]


def definition_of(function: FunctionType) -> ast.FunctionDef:
    """The function's `def`, with the line numbers of its file. The tree is shared, and must not be changed."""
    if id(function.__code__) in _inner:
        return _inner[id(function.__code__)]
    code, texts = function.__code__, remember_source(function)
    location = Location(code.co_filename, code.co_firstlineno)
    if not texts:
        raise LanguageError(
            f"The source of `{function.__name__}` is not available, so it cannot become a kernel",
            location,
            "Define it in a file or a notebook cell, not in exec(), `python -c` or standard input.",
        )
    text = next((text for text in reversed(texts) if code in _compiled(text)), None)
    # Other loaders, such as pytest's and a notebook's, may change the code that they compile.
    if text is None and type(function.__globals__.get("__loader__")) is SourceFileLoader and _is_own_file(function):
        message = f"The source of `{function.__name__}` was edited after it was imported"
        raise LanguageError(message, location, "Reload its module, or start Python again.")
    text = text or texts[-1]
    try:
        definitions = _definitions(text)
    except SyntaxError:  # A notebook cell may hold magics, so parse the function alone.
        lines = linecache.getlines(code.co_filename, function.__globals__)
        definitions = _definitions(_in_place(inspect.getblock(lines[location.line - 1 :]), location.line))
    found = definitions.get((code.co_name, code.co_firstlineno))
    if found is None:
        message = f"`{function.__name__}` is not a `def` at this line of its file"
        raise LanguageError(message, location, "A kernel cannot be a lambda. If the file was edited, import it again.")
    return found


def remember_inner_functions(code: CodeType, tree: ast.FunctionDef) -> None:
    """`code` was compiled from a rewritten copy of `tree`."""
    definitions = _definitions_in(tree)
    for inner in _nested(code):
        if found := definitions.get((inner.co_name, inner.co_firstlineno)):
            _inner[id(inner)] = found
            weakref.finalize(inner, _inner.pop, id(inner))


def _is_own_file(function: FunctionType) -> bool:
    return bool(function.__globals__.get("__file__") == function.__code__.co_filename)


def _in_place(block: list[str], line: int) -> str:
    """A module that holds only `block`, at its own line and indentation."""
    head = ["if True:\n"] if block[0][0].isspace() else []
    return "\n" * (line - 1 - len(head)) + "".join(head + block)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from _nested(item)


@lru_cache(maxsize=64)
def _compiled(text: str) -> tuple[CodeType, ...]:
    try:
        return tuple(_nested(compile(text, "", "exec", dont_inherit=True)))
    except SyntaxError:
        return ()


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    return _definitions_in(ast.parse(text))


def _definitions_in(tree: ast.AST) -> dict[tuple[str, int], ast.FunctionDef]:
    return {
        (node.name, min([node.lineno, *(item.lineno for item in node.decorator_list)])): node
        for node in statements_in(tree)
        if isinstance(node, ast.FunctionDef)
    }
