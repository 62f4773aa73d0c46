"""Gives operators in plain helper functions, which are not rewritten, the meaning that they have in a kernel.

TVM's own fold `x * 0.0`, narrow the literal in `1 << byte`, and refuse `-x` or `x & 0xFFFF0000` on uint32.
They stay as they are for TVM and tilelang themselves, and whenever no kernel is being built.
"""

from __future__ import annotations

import dis
import numbers
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import tvm

from tilelang.errors import warn
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import INDEX_TYPES
from tilelang.language import values
from tilelang.language.buffers import Variable, store
from tilelang.language.builder import active, current, user_location

_LIBRARIES = tuple(str(Path(file).parent) + "/" for file in (tvm.__file__, Path(__file__).parent))
_EXPRESSION = tvm.ir.expr.ExprWithOp
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_BITWISE = ("lshift", "rshift", "and_", "or_", "xor")


def _is_used_by_program() -> bool:
    """Whether the method that asks was called by the user's code, while a kernel is built."""
    return active() is not None and not sys._getframe(2).f_code.co_filename.startswith(_LIBRARIES)


def _needs_kernel_meaning(name: str, own: Any, other: Any) -> bool:
    if not ir.is_expr(own) or not (ir.is_expr(other) or isinstance(other, numbers.Real)):
        return False
    if name in _BITWISE:  # TVM takes a mask such as 0x80000000 as an int32, which programs then reinterpret.
        return not (ir.dtype_of(own) == "int32" and isinstance(other, int) and 2**31 <= other < 2**32)
    is_plain_index = all(ir.dtype_of(side) in INDEX_TYPES for side in (own, other))
    return not is_plain_index or values.is_variable(own) or values.is_variable(other)


def _redefine_binary(name: str, is_reflected: bool = False) -> None:
    attribute = f"__{'r' * is_reflected}{name.rstrip('_')}__"
    usual = getattr(_EXPRESSION, attribute)

    def method(own: Any, other: Any) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:  # As in NumPy, such an operand answers itself.
            return NotImplemented
        if (
            name in ("eq", "ne")
            or not _is_used_by_program()
            or not _needs_kernel_meaning(name, own, values.unwrap(other))
        ):
            return usual(own, other)
        return values.binary(name, *((other, own) if is_reflected else (own, other)))

    setattr(_EXPRESSION, attribute, method)


def _updates_outer_state(variable: Variable, frame: FrameType) -> bool:
    """Whether the running `target += ...` is on a nonlocal name, or on the attribute or item that owns the variable."""
    later = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    target = next((step for step in later if step.opname.startswith("STORE_")), None)
    if target is None or target.opname == "STORE_DEREF":
        return target is not None and target.argval in frame.f_code.co_freevars
    return target.opname in ("STORE_ATTR", "STORE_SUBSCR") and not variable.is_named


def _define_update(name: str) -> None:
    """`self.count += 1` stores to the variable. A local name may be a parameter, which passes by value."""

    def method(own: Variable, other: Any) -> Any:
        if not _is_used_by_program() or not _updates_outer_state(own, sys._getframe(1)):
            return NotImplemented
        store(own, values.binary(name, own, other))
        return own

    setattr(Variable, f"__i{name.rstrip('_')}__", method)


def _redefine_unary(attribute: str, function: Any) -> None:
    usual = getattr(_EXPRESSION, attribute)

    def method(own: Any) -> Any:
        return function(values.scalar(own)) if _is_used_by_program() and ir.is_expr(own) else usual(own)

    setattr(_EXPRESSION, attribute, method)


def _divide(a: Any, b: Any) -> tuple[Any, Any]:
    a, b = values.once(a), values.once(b)
    return values.binary("floordiv", a, b), values.binary("mod", a, b)


def _redefine_astype() -> None:
    usual = _EXPRESSION.astype

    def astype(own: Any, dtype: Any, span: Any = None) -> Any:
        return values.convert(own, dtype) if _is_used_by_program() and ir.is_expr(own) else usual(own, dtype, span)

    _EXPRESSION.astype = astype


def _diagnose_truth(comparison: Any) -> None:
    """TVM answers `if a == b` by identity. That serves to skip work on a known 0, so it is not refused."""
    usual = comparison.__bool__

    def method(test: Any) -> Any:
        if _is_used_by_program() and not test.a.same_as(test.b) and any(map(_varies, (test.a, test.b))):
            warn(
                "A plain Python function cannot branch on run-time values, and takes them to differ; make it a T.macro",
                user_location(),
            )
        return usual(test)

    comparison.__bool__ = method


def _varies(value: Any) -> bool:
    """Whether this is more than a formula of tensors' sizes."""
    builder = current()
    if not ir.is_expr(value) or builder.open_kernel is None:
        return False
    own = {*builder.params, *builder.open_kernel.block_vars, builder.open_kernel.thread_var}
    return (
        values.is_variable(value)
        or not walk.is_pure(value)
        or any(var in own or builder.defines(var) for var in walk.variables(value))
    )


def redefine_operators() -> None:
    for name in (*_ARITHMETIC, *_BITWISE):
        _redefine_binary(name)
        _redefine_binary(name, is_reflected=True)
        _define_update(name)
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        _redefine_binary(name)
    _redefine_unary("__neg__", values.negative)
    _redefine_unary("__invert__", values.inverted)
    _EXPRESSION.__divmod__ = _divide
    _EXPRESSION.__rdivmod__ = lambda own, other: _divide(other, own)
    _redefine_astype()
    _diagnose_truth(tvm.tirx.expr.EqualOp)
    _diagnose_truth(tvm.tirx.expr.NotEqualOp)
