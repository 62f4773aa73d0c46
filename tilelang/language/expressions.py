"""What the operators and calls of a rewritten function mean."""

from __future__ import annotations

import operator
from collections.abc import Callable, MutableMapping, MutableSequence, MutableSet, Set
from dataclasses import dataclass
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir.facts import is_index
from tilelang.language import control, math_op, plain_calls, values, vectors
from tilelang.language.bindings import is_run_time
from tilelang.language.buffers import Buffer, Slice, Variable
from tilelang.language.builder import Builder, refuse
from tilelang.language.scalars import Value, as_value, to_program


@dataclass(frozen=True)
class _Marked:
    """A mutable scalar that is an operand, and its value before the next operand was evaluated."""

    variable: Variable
    value: Value


def _has_symbols(table: Any) -> bool:
    return isinstance(table, dict | Set) and is_run_time(list(table))


class Expressions:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._keywords: dict[str, Any] = {}

    def callee(self, function: Any) -> Any:
        return plain_calls.callee(self.builder, function)

    # Order of evaluation

    def mark(self, operand: Any) -> Any:
        """An operand that is followed by a call, which might store to it."""
        return _Marked(operand, operand[0]) if isinstance(operand, Variable) else operand

    def in_order(self, *operands: Any) -> list[Any]:
        """The operands as they were when each was evaluated."""
        return [self._unmarked(operand) if type(operand) is _Marked else operand for operand in operands]

    def positional(self, names: tuple[str, ...], *arguments: Any) -> tuple[Any, ...]:
        """The arguments before those that have these names, which `keywords` gives next."""
        self._keywords = dict(zip(names, arguments[-len(names) :], strict=True))
        return arguments[: -len(names)]

    def keywords(self) -> dict[str, Any]:
        return self._keywords

    def _unmarked(self, marked: _Marked) -> Any:
        node = values.as_read(marked.value.asobject())
        return marked.variable if node is marked.value.asobject() else Value(node)

    # Operators

    def update(self, name: str, a: Any, b: Any) -> Any:
        if isinstance(a, MutableSequence | MutableSet | MutableMapping):
            self.builder.side_effects.expect()
            return getattr(operator, "i" + name.rstrip("_"))(a, b)
        return self.binary(name, a, b)

    def binary(self, name: str, a: Any, b: Any) -> Any:
        if name in ("is_", "is_not"):
            if type(a) is Value:
                self.builder.require_in_scope(a.asobject())
            if isinstance(a, Value) and a.dtype == "bool" and type(b) is bool:
                return self.binary("eq" if name == "is_" else "ne", a, b)
            return getattr(operator, name)(a, b)
        return as_value(self._binary(name, values.unwrap(a), values.unwrap(b)))

    def _binary(self, name: str, a: Any, b: Any) -> Any:
        if name in ("in", "not in") and (is_run_time(a) or self._holds_run_time_values(b) or _has_symbols(b)):
            a, found = values.once(a), False
            for item in b:
                found = self.logical(False, found, lambda item=item: self._equal(a, item))  # type: ignore[misc]
            return found if name == "in" else self.unary("not_", found)
        if name in ("in", "not in"):
            return (ir.folded(a) in b) == (name == "in")
        if name in ("eq", "ne") and (self._holds_run_time_values(a) or self._holds_run_time_values(b)):
            return self._equal(a, b) if name == "eq" else self.unary("not_", self._equal(a, b))
        if name not in ("eq", "ne"):
            a, b = vectors.as_vector(a), vectors.as_vector(b)
        if ir.is_expr(a) or ir.is_expr(b):
            if all(ir.is_expr(side) or isinstance(side, int | float) for side in (a, b)):
                return values.binary(name, a, b)
            a, b = as_value(ir.folded(a)), as_value(ir.folded(b))
        if name not in ("eq", "ne") and (isinstance(a, Buffer | Slice) or isinstance(b, Buffer | Slice)):
            raise refuse(
                "Arithmetic works on elements, not on whole buffers or slices", "Index them in a T.Parallel loop."
            )
        return getattr(operator, name)(a, b)

    def _holds_run_time_values(self, value: Any) -> bool:
        return isinstance(value, tuple | list) and is_run_time(value)

    def _equal(self, a: Any, b: Any) -> Any:
        """`a == b`, where Python would compare the items of tuples and lists by their identity."""
        if not isinstance(a, tuple | list) and not isinstance(b, tuple | list):
            a, b = values.unwrap(a), values.unwrap(b)
            is_same = ir.is_expr(a) and ir.is_expr(b) and is_index(a) and ir.same(a, b)
            return is_same or self.truth(self.binary("eq", a, b))
        if not any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list)) or len(a) != len(b):
            return False
        return values.truth(ir.all_of(map(self._equal, a, b)))

    def slot(self, value: Any) -> Any:
        """An item or an attribute that is read."""
        if value is None:
            self.builder.side_effects.note_test_for_none()
        return value

    def truth(self, value: Any) -> Any:
        return values.truth(value)

    def unary(self, name: str, value: Any) -> Any:
        value = values.unwrap(value)
        if not ir.is_expr(value):
            return getattr(operator, name)(value)
        if name != "not_":
            return getattr(operator, name)(Value(value))
        condition = values.truth(value)
        return not condition if isinstance(condition, bool) else Value(ir.negate(condition))

    def logical(self, is_and: bool, a: Any, rest: Callable[[], Any]) -> Any:
        """`a and rest()` or `a or rest()`, which give one of their operands, as in Python."""
        return as_value(self._logical(is_and, values.once(values.unwrap(a)), rest))

    def _logical(self, is_and: bool, a: Any, rest: Callable[[], Any]) -> Any:
        condition = values.truth(a)
        if isinstance(condition, bool):
            return rest() if condition is is_and else a
        is_test = ir.dtype_of(a) == "bool"

        def first() -> Any:
            return not is_and if is_test else a

        def second() -> Any:
            b = values.unwrap(rest())
            is_number = ir.is_expr(b) or (isinstance(b, int | float) and not (is_test and b in (0, 1)))
            return b if is_number else bool(b)

        result = control.conditional_value(condition, *((second, first) if is_and else (first, second)))
        if not is_test or ir.call_name(result) != "if_then_else" or ir.dtype_of(result) != "bool":
            return result
        other = result.args[1 if is_and else 2]
        if ir.static(other) is not None:  # A Python flag either decides, or leaves it to the condition.
            return condition if bool(other.value) is is_and else not is_and
        return values.evaluated((ir.And if is_and else ir.Or)(condition, other))

    def compare(self, names: tuple[str, ...], left: Any, *rights: Callable[[], Any]) -> Any:
        left, right = self.in_order(self.mark(left), rights[0]())
        right = right if len(names) == 1 else as_value(values.once(values.unwrap(right)))
        result = self.binary(names[0], left, right)
        return (
            result
            if len(names) == 1
            else self.logical(True, result, lambda: self.compare(names[1:], right, *rights[1:]))
        )

    def choose(self, test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        condition = values.truth(test)
        if isinstance(condition, bool):
            return if_true() if condition else if_false()
        return to_program(control.conditional_value(condition, if_true, if_false))

    def call_choice(self, function: Any, test: Any, *sides: Callable[[], Any]) -> Any:
        is_ours = getattr(function, "__wrapped__", None) is math_op.if_then_else
        if not is_ours or vectors.lane_count(values.unwrap(test)) > 1:
            return self.callee(function)(as_value(test), *(side() for side in sides))
        return to_program(control.conditional_value(ir.as_expr(values.truth(test)), *sides))
