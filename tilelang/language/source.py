"""Finding a function's syntax tree."""

from __future__ import annotations

import ast
import copy
import inspect
import linecache
from functools import lru_cache
from types import FunctionType

from tilelang.errors import LanguageError, Location


def definition_of(function: FunctionType) -> ast.FunctionDef:
    """A fresh tree of the function's `def`, with the line numbers of its file."""
    code = function.__code__
    location = Location(code.co_filename, code.co_firstlineno)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if not lines:
        raise LanguageError(
            f"The source of `{function.__name__}` is not available, so it cannot become a kernel",
            location,
            "Define it in a file or a notebook cell, not in exec(), `python -c` or standard input.",
        )
    try:
        definitions = _definitions("".join(lines).removeprefix("\ufeff"))
    except SyntaxError:  # A notebook cell may hold magics, so parse the function alone.
        definitions = _definitions(_in_place(inspect.getblock(lines[location.line - 1 :]), location.line))
    found = definitions.get((code.co_name, code.co_firstlineno))
    if found is None:
        message = f"`{function.__name__}` is not a `def` at this line of its file"
        raise LanguageError(message, location, "A kernel cannot be a lambda. If the file was edited, import it again.")
    return copy.deepcopy(found)


def _in_place(block: list[str], line: int) -> str:
    """A module that holds only `block`, at its own line and indentation."""
    head = ["if True:\n"] if block[0][0].isspace() else []
    return "\n" * (line - 1 - len(head)) + "".join(head + block)


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    return {
        (node.name, min([node.lineno, *(item.lineno for item in node.decorator_list)])): node
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef)
    }
