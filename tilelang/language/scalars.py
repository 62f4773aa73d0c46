"""The run-time scalars that a program holds, and the dtypes that convert them.

The compiler works on TVM's nodes. A program sees each through a `Value`, whose operators are the language's.
"""

from __future__ import annotations

import functools
import numbers
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.ir.pickling import reduce_node
from tilelang.language import staging, symbol_keys, values, vectors
from tilelang.language.builder import active
from tilelang.language.run_time_text import is_only_shown, require_only_shown
from tilelang.language.types import ir_dtype, type_name

_Function = TypeVar("_Function", bound=Callable[..., Any])
_TORCH_NAMES = {
    "float8_e4m3": "float8_e4m3fn",
    "tfloat32": "float32",
    "float4_e2m1fn": "float4_e2m1fn_x2",
    "int4": "int8",
    "uint4": "uint8",
}


class dtype(str):
    """An element type. It equals its name, and calling it converts a value, or one for each lane."""

    __slots__ = ()

    def __new__(cls, value: Any) -> dtype:
        return super().__new__(cls, type_name(value))

    @property
    def bits(self) -> int:
        return dtypes.bits(dtypes.scalar(self))

    @property
    def lanes(self) -> int:
        return dtypes.lanes(self)

    @property
    def bytes(self) -> int:
        return dtypes.size(self)

    @property
    def itemsize(self) -> int:
        return self.bytes

    @property
    def stored_as(self) -> str:
        return ir_dtype(self)

    def as_torch(self) -> Any:
        import torch

        return getattr(torch, _TORCH_NAMES.get(self, self))

    def __call__(self, value: Any = None, *lanes: Any) -> Any:
        if lanes:
            return Value(values.vector([value, *lanes], self))
        return Value(values.symbol("size", self) if value is None else values.convert(value, self))


def _operator(name: str, is_reflected: bool = False) -> Callable[[Value, Any], Any]:
    def method(own: Value, other: Any) -> Any:
        node, other = own.asobject(), vectors.as_vector(values.unwrap(other))
        if not (isinstance(other, numbers.Real) or ir.is_expr(other)):
            return NotImplemented
        return Value(values.binary(name, *((other, node) if is_reflected else (node, other))))

    return method


def _both_ways(name: str) -> tuple[Callable[[Value, Any], Any], ...]:
    return _operator(name), _operator(name, is_reflected=True)


class Value(values.Wrapper, symbol_keys.Symbol):
    """A scalar or a vector that is known at run time. TVM's functions take it for the node that it wraps."""

    __array_ufunc__ = None
    __iter__ = None

    def __init__(self, node: Expr) -> None:
        self._node = node

    def asobject(self) -> Expr:
        return self._node

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance(value, tir.Var)` answer for the node."""
        return type(self._node)

    def __getattr__(self, name: str) -> Any:
        if name == "_node" or (name.startswith("__") and name != "__chandle__"):
            raise AttributeError(name)
        return getattr(self._node, name)

    def astype(self, dtype: Any, span: Any = None) -> Value:
        return Value(values.convert(self, dtype))

    def same_as(self, other: Any) -> bool:
        return bool(self._node.same_as(values.unwrap(other)))

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __lshift__, __rlshift__ = _both_ways("lshift")
    __rshift__, __rrshift__ = _both_ways("rshift")
    __and__, __rand__ = _both_ways("and_")
    __or__, __ror__ = _both_ways("or_")
    __xor__, __rxor__ = _both_ways("xor")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, values.COMPARISONS)  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return Value(values.negative(self.asobject()))

    def __pos__(self) -> Value:
        return Value(self.asobject())

    def __invert__(self) -> Value:
        return Value(values.inverted(self.asobject()))

    def __abs__(self) -> Value:
        return Value(values.absolute(self.asobject()))

    def __divmod__(self, other: Any) -> Any:
        return _divided(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _divided(other, self)

    # What Python needs at once

    def __bool__(self) -> bool:
        return staging.decide(values.truth(self))

    def __int__(self) -> int:
        return int(staging.number(self.asobject()))

    def __float__(self) -> float:
        return float(staging.number(self.asobject()))

    def __index__(self) -> int:
        return operator.index(staging.number(self.asobject()))  # type: ignore[arg-type]

    def __hash__(self) -> int:
        """In a kernel a key stands for its number. Outside, a size is a symbol, and a key by its identity."""
        builder = active()
        if values.is_constant(self._node) or (builder is not None and builder.open_kernel is not None):
            return hash(staging.number(self.asobject()))
        if builder is not None and (known := builder.unrolled_value(self._node, may_unroll=True)) is not None:
            return hash(known)
        if builder is None or not builder.seeks_signature:
            symbol_keys.require_table_of_symbols(self, sys._getframe(1), None if builder is None else self.same_as)
        return hash(self._node)

    def __repr__(self) -> str:
        asker = sys._getframe(1)
        return str(self._node) if is_only_shown(asker) else self._text("", asker)

    def __str__(self) -> str:
        return self._text("", sys._getframe(1))

    def __format__(self, spec: str) -> str:
        return self._text(spec, sys._getframe(1))

    def _text(self, spec: str, asker: FrameType) -> str:
        """The text may be a key or a piece of code, so the index of a short loop gives its number."""
        if values.is_constant(self._node):
            return format(self._node.value, spec)
        builder = active()
        if builder is not None and (known := builder.unrolled_value(self._node, may_unroll=True)) is not None:
            return format(bool(known) if self.dtype == "bool" else known, spec)
        require_only_shown(f"`{self._node}`", asker)
        return format(str(self._node), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _reopened, reduce_node(self.asobject())

    @property
    def dtype(self) -> dtype:
        return dtype(ir.dtype_of(self._node))


def _reopened(opener: Callable[..., Expr], arguments: tuple[Any, ...]) -> Value:
    return Value(opener(*arguments))


def _divided(a: Any, b: Any) -> Any:
    a, b = values.once(values.unwrap(a)), values.once(values.unwrap(b))
    return to_program((values.binary("floordiv", a, b), values.binary("mod", a, b)))


def to_program(item: Any) -> Any:
    """A result as the program sees it: each node, also in a tuple or a list, becomes a `Value`."""
    if type(item) in (tuple, list):
        return type(item)(map(to_program, item))
    return as_value(item)


def as_value(item: Any) -> Any:
    if type(item) in values.DEFERRED:
        return Value(item.asobject())
    # The call that a tile operation returns has no value, and stays the node that was emitted.
    return Value(item) if ir.is_expr(item) and ir.dtype_of(item) not in ("", "void") else item


def from_program(item: Any) -> Any:
    return type(item)(map(from_program, item)) if type(item) in (tuple, list) else values.unwrap(item)


def exposed(function: _Function) -> _Function:
    """A function on nodes, as one on the values of a program."""

    @functools.wraps(function)
    def on_values(*args: Any, **kwargs: Any) -> Any:
        named = {name: from_program(item) for name, item in kwargs.items()}
        return to_program(function(*map(from_program, args), **named))

    return on_values  # type: ignore[return-value]
