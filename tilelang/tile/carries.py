"""Variables whose value depends on the path taken at run time: loop carries and the results of an `if`."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Stmt
from tilelang.language import values
from tilelang.language.builder import current, refuse, user_span
from tilelang.tile.storage import Place
from tilelang.tile.value import Tile


def is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Real) or ir.is_expr(value)


def describe(value: Any) -> str:
    if isinstance(value, Tile):
        return f"a {value.shape} {value.dtype} tile"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe, value))})"
    return f"a scalar of {ir.dtype_of(value)}" if is_scalar(value) else values.describe(value)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


class Cell:
    """Storage for values like `example`: a tile, a scalar, or tuples and lists of them. Other objects cannot vary."""

    def __init__(self, name: str, example: Any) -> None:
        self.name = name
        self.example = example
        self.parts = [Cell(name, item) for item in example] if type(example) in (tuple, list) else None
        if isinstance(example, Tile):
            self.place = Place.temporary(example.shape, example.dtype, name)
        elif is_scalar(example):
            self.scalar = current().kernel("A run-time variable").allocate(name, (1,), ir.dtype_of(example), ir.LOCAL)

    def accepts(self, value: Any) -> bool:
        example = self.example
        if self.parts is not None:
            is_alike = type(value) is type(example) and len(value) == len(self.parts)
            return is_alike and all(map(Cell.accepts, self.parts, value))
        if isinstance(example, Tile):
            return isinstance(value, Tile) and (value.shape, value.dtype) == (example.shape, example.dtype)
        if is_scalar(example) and is_scalar(value):
            dtype = ir.dtype_of(example)
            is_literal = isinstance(value, int | float) and dtypes.is_float(dtype)
            return is_literal or dtypes.promote(dtype, ir.dtype_of(value)) == dtype == _kind_of(value, dtype)
        return value is example or (isinstance(value, str) and value == example)

    def write(self, value: Any) -> list[Stmt]:
        if self.parts is not None:
            return [stmt for part, item in zip(self.parts, value, strict=True) for stmt in part.write(item)]
        if isinstance(value, Tile):
            return [value.written_to(self.place)]
        return [ir.store(self.scalar, [0], values.scalar(value), user_span())] if is_scalar(value) else []

    def read(self) -> Any:
        """The contents. A tile stays valid until the cell is next written."""
        if self.parts is not None:
            return type(self.example)(part.read() for part in self.parts)
        if isinstance(self.example, Tile):
            return Tile.held_in(self.place, self.example.dtype)
        return current().snapshot(ir.load(self.scalar, [0]), self.name) if is_scalar(self.example) else self.example


def _kind_of(value: Any, dtype: str) -> str:
    """`dtype`, if the value is of the same family: a float for a float, an integer for an integer."""
    own = ir.dtype_of(value)
    return dtype if dtypes.is_float(own) == dtypes.is_float(dtype) else own


def _contents(value: Any, seen: set[int]) -> list[Any]:
    """Everything inside lists, dicts and the program's own objects."""
    if id(value) in seen:
        return []
    seen.add(id(value))
    is_record = hasattr(value, "__dict__") and not (callable(value) or is_scalar(value) or inspect.ismodule(value))
    if is_record and not type(value).__module__.startswith(("tilelang.", "tvm")):
        value = vars(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list | set) else ()
    return [inner for item in items for inner in (item, *_contents(item, seen))]


@contextlib.contextmanager
def unchanged(variables: Mapping[str, Any]) -> Iterator[None]:
    """Around run-time control. Its body runs once in Python, so changing a list there would not follow the control."""
    before = {name: _contents(value, set()) for name, value in variables.items()}
    yield
    for name, old in before.items():
        new = _contents(variables[name], set())
        if len(old) != len(new) or not all(map(operator.is_, old, new)):
            message = f"`{name}` is changed in place inside this nest or run-time `if`"
            raise refuse(message, "Only variables are carried. Assign a new tuple or list to the variable.")


def settled(value: Any) -> Any:
    """An equal value that reads no cell, so that all the carries of a loop can be updated at once."""
    if type(value) in (tuple, list):
        return type(value)(map(settled, value))
    if not isinstance(value, Tile):
        return value
    if value.operations:
        value.stored()
    return Tile.read(value.shape, value.dtype, value.element, [value])
