"""The text of a run-time value, as in `f"row {i}"`, names the value and holds no number.

As a key or a piece of code it would be silently wrong, and a `str` cannot be followed through plain Python. So
while a function is built, only a statement that shows its text may ask for it.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from functools import lru_cache
from itertools import dropwhile, islice, takewhile
from types import FrameType

from tilelang.language import syntax
from tilelang.language.builder import active, is_program, package_of_frame, refuse

_SHOWS = re.compile(r"\w*print|device_assert|warn(ing)?(_once)?|debug|info|error|critical|log")
_VIEWERS = ("logging", "warnings", "bdb", "_pydevd_bundle")


def is_only_shown(asker: FrameType) -> bool:
    """Whether the text that this frame asks for is for a reader, and not for the program."""
    builder = active()
    if builder is None or builder.seeks_signature:
        return True
    stack = (frame for frame, _ in traceback.walk_stack(asker))
    frames = list(takewhile(lambda frame: frame.f_globals.get("__name__") != "tilelang.language.activation", stack))
    first = next(dropwhile(_passes_text_on, frames), None)
    return first is None or not is_program(first) or any(map(_shows, frames))


def require_only_shown(what: str, asker: FrameType) -> None:
    if not is_only_shown(asker):
        raise refuse(
            f"Python needs the text of {what} while the kernel is built, but got a run-time value",
            "Index a buffer with it. To show it, format it inside the T.print, print, assert or raise itself.",
        )


def _passes_text_on(frame: FrameType) -> bool:
    return package_of_frame(frame) in sys.stdlib_module_names or frame.f_code.co_name in (
        "__repr__",
        "__str__",
        "__format__",
    )


def _shows(frame: FrameType) -> bool:
    if package_of_frame(frame) in _VIEWERS:
        return True
    text = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)) if is_program(frame) else ""
    lines, conditions = _messages(text.removeprefix("\ufeff"))
    return frame.f_lineno in lines and not any(_is_running(frame, part) for part in conditions.get(frame.f_lineno, ()))


def _is_running(frame: FrameType, part: ast.expr) -> bool:
    if sys.version_info < (3, 11):  # It records no columns.
        return False
    line, end_line, column, end_column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    if line is None or end_line is None or column is None or end_column is None:
        return False
    end = part.end_lineno or 0, part.end_col_offset or 0
    return (part.lineno, part.col_offset) <= (line, column) and (end_line, end_column) <= end


@lru_cache(maxsize=16)
def _messages(text: str) -> tuple[set[int], dict[int, list[ast.expr]]]:
    """The lines on which every statement is a message, and by line the conditions of assertions, which are none."""
    try:
        statements = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt)]
    except SyntaxError:  # The file was edited, or is a cell with magics.
        return set(), {}
    lines: dict[bool, set[int]] = {False: set(), True: set()}
    conditions: dict[int, list[ast.expr]] = {}
    for stmt in statements:
        for line in _own_lines(stmt) if (parts := syntax.asserted(stmt)) else ():
            conditions.setdefault(line, []).extend(parts)
        lines[_is_message(stmt)].update(_own_lines(stmt))
    return lines[True] - lines[False], conditions


def _is_message(stmt: ast.stmt) -> bool:
    if isinstance(stmt, ast.Expr) and isinstance(stmt.value, ast.Call):
        return bool(_SHOWS.fullmatch(ast.unparse(stmt.value.func).rpartition(".")[2]))
    return isinstance(stmt, ast.Raise) or (isinstance(stmt, ast.Assert) and stmt.msg is not None)


def _own_lines(stmt: ast.stmt) -> Iterator[int]:
    yield stmt.lineno
    for part in ast.iter_child_nodes(stmt):
        if isinstance(part, ast.expr):
            yield from range(part.lineno, (part.end_lineno or 0) + 1)
