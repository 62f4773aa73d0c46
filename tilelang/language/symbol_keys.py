"""A run-time value as a key: a size outside a kernel, or a tile.

It hashes as a symbol, so a table of numbers would never hold it, whatever its value at a call. Python does not tell
`__hash__` which table is asking, so that is read from the bytecode of the frame that asks.
"""

from __future__ import annotations

import dis
import inspect
import numbers
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from types import BuiltinMethodType, FrameType
from typing import Any

from tilelang.language.builder import is_program, refuse

_LOOKUPS = ("get", "pop", "__getitem__", "__contains__", "isdisjoint", "issuperset", "intersection", "difference")
_NAMES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_OPERATORS = ("BINARY_OP", "COMPARE_OP", "BINARY_AND", "BINARY_SUBTRACT", "BINARY_XOR")
_SET_MAKERS = (set, frozenset, set.add, set.update, set.union, vars(dict)["fromkeys"])
_NEW_SET = object()
"""Among an operand's parts, the set that the key is being put in."""


class Symbol:
    """A run-time value that hashes by its identity."""


@dataclass(frozen=True)
class _Operand:
    """A place on Python's stack."""

    parts: tuple[Any, ...] = ()
    """Its value if `is_known`, and otherwise those that it was computed from."""
    is_known: bool = False
    is_lookup: bool = False
    """Whether it is a method such as `get`, and the rest describes its owner."""


def require_table_of_symbols(symbol: Symbol, frame: FrameType, is_same: Callable[[Any], bool] | None = None) -> None:
    """Refuse if `frame` is searching a dict or a set whose keys may be numbers.

    `is_same` is given for a size in the function that is built. There another size may be equal to it at a call, so
    a search that finds only others has no answer, and a set has no length.
    """
    if not is_program(frame):
        return
    searched, filled, makes_set = _tables(frame)
    is_open = is_same is not None and (makes_set or frame.f_code is Counter.update.__code__)
    for operand in searched:
        # A cache makes the entry that it lacks.
        tables = [table for table in _tables_in(operand) if not any(table is other for other in filled)]
        has_numbers = any(_holds(key, numbers.Number) and not _holds_symbol(key) for table in tables for key in table)
        is_seen = operand.is_known or any(not table or any(map(_holds_symbol, table)) for table in _tables_in(operand))
        others = [item for table in tables for key in table for item in _items(key, Symbol)]
        is_open |= has_numbers or not is_seen or bool(is_same and others and not any(map(is_same, others)))
    if is_open:
        raise refuse(
            f"Whether `{symbol!r}` is among these keys is known only at each call, but Python needs it now",
            "Look up a Python int or a T.const, or compare with `==` in the kernel's function.",
        )


def _items(key: Any, kind: type) -> list[Any]:
    if isinstance(key, tuple):
        return [item for part in key for item in _items(part, kind)]
    return [key] if issubclass(type(key), kind) else []


def _holds(key: Any, kind: type) -> bool:
    return bool(_items(key, kind))


def _holds_symbol(key: Any) -> bool:
    return _holds(key, Symbol)


def _tables_in(operand: _Operand) -> Iterator[Any]:
    for table in (part for part in operand.parts if isinstance(part, Mapping | Set)):
        yield table
        if not operand.is_known and isinstance(table, Mapping):
            yield from (item for item in table.values() if isinstance(item, Mapping | Set))


def _tables(frame: FrameType) -> tuple[list[_Operand], list[Any], bool]:
    """What the current instruction searches, what the function stores to under a symbol, and whether it fills a set."""
    scope = ChainMap(dict(frame.f_locals), frame.f_globals, frame.f_builtins)
    stack: list[_Operand] = []
    searched: list[_Operand] = []
    filled: list[Any] = []
    makes_set = False
    for step in dis.get_instructions(frame.f_code):
        name = step.opname
        is_call = name == "PRECALL" or (name.startswith("CALL") and "INTRINSIC" not in name)
        growth = (
            -step.argval - 1 if name in ("CALL", "PRECALL") else dis.stack_effect(step.opcode, step.arg, jump=False)
        )
        stack[:0] = [_Operand()] * (3 - min(growth, 0) - len(stack))
        stack[-1] = _Operand(stack[-1].parts, False, stack[-1].is_lookup) if step.is_jump_target else stack[-1]
        operands = stack[min(growth, 0) - 1 :]
        if step.offset <= frame.f_lasti:
            is_item = name == "BINARY_SUBSCR" or (name == "BINARY_OP" and step.argrepr == "[]")
            searched = operands[:1] if is_item else operands[1:] if name == "CONTAINS_OP" else []
            searched += [item for item in operands if item.is_lookup and (is_call or name == "UNPACK_SEQUENCE")]
            called = [part for item in operands for part in item.parts] if is_call else []
            makes_set = "SET" in name.split("_") or any(part is maker for part in called for maker in _SET_MAKERS)
        elif name in _OPERATORS and step.argrepr not in ("|", "[]") and any(map(_is_new_set, operands)):
            searched += [item for item in operands if not _is_new_set(item)]
        if name == "STORE_SUBSCR" and any(map(_holds_symbol, stack[-1].parts)):
            filled += stack[-2].parts
        if name != "PRECALL":
            stack[-len(operands) :] = _results(step, growth, operands, scope, is_call)
        if name == "BUILD_SET" and step.offset == frame.f_lasti:
            stack[-1] = _Operand((_NEW_SET,))
    return searched, filled, makes_set


def _is_new_set(operand: _Operand) -> bool:
    return len(operand.parts) == 1 and operand.parts[0] is _NEW_SET


def _results(
    step: dis.Instruction, growth: int, operands: list[_Operand], scope: Mapping[str, Any], is_call: bool
) -> list[_Operand]:
    """What an instruction leaves in the place of its operands."""
    name, first = step.opname, operands[0]
    if name.startswith(_NAMES):
        names = step.argval if isinstance(step.argval, tuple) else [step.argval]
        found = [_known(scope[item]) if item in scope else _Operand() for item in names]
        return [first, *[_Operand()] * (growth - len(found)), *found]
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return [first, _known(step.argval)]
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        if step.argval in _LOOKUPS:
            return [*[_Operand()] * growth, _Operand(first.parts, first.is_known, is_lookup=True)]
        parts = [inspect.getattr_static(part, step.argval, None) for part in first.parts]
        is_known = first.is_known and not hasattr(type(parts[0]), "__get__") and parts[0] is not None
        return [*[_Operand()] * growth, _known(parts[0]) if is_known else _Operand((*first.parts, *parts))]
    if name == "JUMP_FORWARD":  # The other side of a conditional expression takes this one's place.
        return []
    if growth > 0 or name.startswith(("POP_", "STORE_", "JUMP_", "RETURN_VALUE")):
        return [first, *[_Operand()] * growth]
    if growth == 0 and not is_call:
        return operands
    given = [item for item in operands if item.parts or item.is_lookup]
    # A method that is called is used up. One that is passed on, as to `map`, is not.
    is_lookup = any(item.is_lookup for item in (given[1:] if is_call else given))
    return [_Operand(tuple({id(part): part for item in given for part in item.parts}.values()), False, is_lookup)]


def _known(value: Any) -> _Operand:
    is_lookup = type(value) is BuiltinMethodType and value.__name__ in _LOOKUPS
    return _Operand((value.__self__ if is_lookup else value,), True, is_lookup)
