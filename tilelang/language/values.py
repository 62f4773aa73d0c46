"""Arithmetic on run-time values: promotion, constant folding and conversion.

Float operations are never folded away, since `x * 0` and `x + 0` are not `0` and `x` for every x.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm

from tilelang.errors import DTypeError
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.facts import INDEX_TYPES, summands
from tilelang.ir.nodes import Expr
from tilelang.language import vectors
from tilelang.language.builder import active, is_choice_of_literals, refuse
from tilelang.language.builder import as_read as as_read
from tilelang.language.builder import evaluated as evaluated
from tilelang.language.builder import once as once
from tilelang.language.types import ir_dtype

DEFERRED = (tvm.tirx.expr.EqualOp, tvm.tirx.expr.NotEqualOp)
"""What `==` and `!=` give on TVM's nodes."""


class Wrapper(tvm.runtime.ObjectConvertible):
    """What a program holds in the place of a node."""


_UNWRAPPED = (Wrapper, *DEFERRED)


def unwrap(value: Any) -> Any:
    """The node behind a program's value, and Python's number for NumPy's."""
    if issubclass(type(value), _UNWRAPPED):
        return value.asobject()
    return value.item() if isinstance(value, np.generic) else value


def is_constant(value: Any) -> bool:
    return type(value) in (ir.IntImm, ir.FloatImm)


def scalar(value: Any) -> Expr:
    """`value` as an IR expression."""
    value = vectors.as_vector(unwrap(value))
    if isinstance(value, numbers.Real) or ir.is_expr(value):
        return ir.as_expr(value)
    raise refuse(f"Expected a number or a run-time scalar, but got {describe(value)}", error=DTypeError)


def integer(value: Any, what: str) -> Expr:
    """An index or a size: a Python int, or an int32 or int64 expression."""
    value = once(scalar(value))
    kind = ir.dtype_of(value)
    if dtypes.is_float(kind):
        raise refuse(f"{what} must be an integer, but is {kind}", "Use // or T.cast(x, T.int32).", DTypeError)
    return ir.folded(ir.cast(promoted(value), "int32" if kind == "int32" or dtypes.bits(kind) < 32 else "int64"))


def constant(value: Any, what: str) -> int:
    known, builder = integer(value, what), active()
    if not isinstance(known, int):
        known = None if builder is None else builder.unrolled_value(known, may_unroll=True)
    if known is None:
        raise refuse(f"{what} must be known when the kernel is built, but is `{value}`")
    return int(known)


def describe(value: Any) -> str:
    return repr(value) if type(value).__module__.startswith("tilelang") else f"a {type(value).__name__}"


def symbol(name: str, kind: Any) -> Expr:
    return ir.variable(name, ir_dtype(kind))


def convert(value: Any, kind: Any) -> Expr:
    kind = ir_dtype(kind)
    if isinstance(value, str):
        value = float(value)
    value = _literal_in(kind, value)
    source, count = ir.dtype_of(value), max(dtypes.lanes(kind), vectors.lane_count(value))
    if source == "handle" and kind != source:
        return ir.cast(ir.pure("pointer_value", [value], "int64"), kind)
    if count > 1 and source != kind:
        return vectors.pack([convert(lane, dtypes.scalar(kind)) for lane in vectors.unpack(value, count)])
    value = wrapped(value) if source == kind else promoted(value)
    return _constant(value.value, kind) if is_constant(value) else _widened(value, kind)


def vector(lanes: Sequence[Any], kind: str) -> Expr:
    if len(lanes) != dtypes.lanes(kind):
        raise refuse(f"T.{kind} takes one value, or one for each lane, but got {len(lanes)}", error=DTypeError)
    return vectors.pack([convert(lane, dtypes.scalar(kind)) for lane in lanes])


def promoted(value: Expr) -> Expr:
    """The int32 that C's integer promotion gives for arithmetic on narrow integers. Anything else as it is."""
    builder = active()
    if builder is None or not builder.promotions:
        return value
    return builder.promotions.get(value.__chandle__(), (value, value))[1]


def wrapped(value: Expr) -> Expr:
    """`value` without the bits that promotion carries beyond its type."""
    if promoted(value) is value:
        return value
    is_constant = type(value) is ir.IntImm
    return ir.const(value.value, ir.dtype_of(value)) if is_constant else walk.with_operands(value, walk.operands(value))


def with_promotion(narrow: Expr, wide: Expr) -> Expr:
    if (builder := active()) is not None:
        builder.promotions[narrow.__chandle__()] = narrow, wide
    return narrow


def _literal_in(kind: str, value: Any) -> Expr:
    """`value` as an expression. A Python float on its way to float64 may be too large for float32."""
    value = unwrap(value)
    return (
        ir.const(value, "float64") if isinstance(value, float) and dtypes.scalar(kind) == "float64" else scalar(value)
    )


def _constant(number: float, kind: str) -> Expr:
    """The result of converting at run time: a float is rounded, and saturates on its way to an integer."""
    if dtypes.is_float(kind):
        return ir.const(dtypes.round_float(float(number), kind), kind)
    if isinstance(number, float) and math.isfinite(number) and dtypes.is_integer(kind):
        low, high = dtypes.limits(kind if dtypes.bits(kind) >= 32 else "int32")
        number = min(max(int(number), low), high)
    return ir.const(number, kind)


def truth(value: Any) -> Expr | bool:
    """A Python bool if the condition is decided at build time, else a bool expression."""
    value = unwrap(value)
    if not ir.is_expr(value):
        return bool(value)
    if type(value) in (ir.IntImm, ir.FloatImm):
        return bool(value.value)
    value = as_read(promoted(scalar(value)))
    kind, builder = ir.dtype_of(value), active()
    if builder is not None and (known := builder.unrolled_value(value)) is not None:
        return bool(known)
    return value if kind == "bool" else ir.NE(value, ir.const(0, kind))


def unify(*operands: Any) -> tuple[Expr, ...]:
    """The operands, converted to the type in which they combine."""
    operands = tuple(map(unwrap, operands))
    scalars = list(map(scalar, operands))
    kind = functools.reduce(dtypes.promote, map(ir.dtype_of, scalars))
    if dtypes.is_narrow_float(kind) and dtypes.lanes(kind) == 1 and not all(holds(kind, item) for item in scalars):
        kind = "float32"
    # A literal keeps its digits until the type is known.
    typed = (given if isinstance(given, float) else found for given, found in zip(operands, scalars, strict=True))
    return tuple(convert(item, kind) if dtypes.lanes(kind) > 1 else _widened(item, kind) for item in typed)


def holds(kind: str, operand: Expr) -> bool:
    """Whether a float type holds an integer operand exactly, whatever its value. Other operands count as held."""
    operand, builder = promoted(operand), active()
    if not dtypes.is_integer(own := ir.dtype_of(operand)):
        return True
    if (known := ir.static(operand)) is not None:
        return dtypes.round_float(float(known), kind) == known
    low, high = dtypes.limits(own)
    if builder is not None and type(operand) is ir.Cast and dtypes.is_integer(ir.dtype_of(operand.value)):
        return holds(kind, operand.value)
    if type(operand) is ir.BitwiseAnd and (mask := ir.static(operand.b)) is not None and mask >= 0:
        low, high = 0, mask
    elif builder is not None and own in INDEX_TYPES:
        low, high = builder.facts.bounds(operand)
    return max(-low, high) <= dtypes.greatest_run(kind)


def _widened(operand: Any, kind: str) -> Expr:
    if not ir.is_expr(operand) or ir.dtype_of(operand) == kind:
        return ir.cast(operand, kind)
    if kind == "float64" and is_choice_of_literals(operand):
        return evaluated(ir.choose(as_read(operand.args[0]), *(_widened(side, kind) for side in operand.args[1:])))
    return ir.cast(promoted(operand), kind)


def unify_as_floats(*operands: Any) -> tuple[Expr, ...]:
    """As `unify`, but integers alone become float32."""
    unified = unify(*operands)
    return unified if dtypes.is_float(ir.dtype_of(unified[0])) else tuple(convert(item, "float32") for item in unified)


_NODES: dict[str, Any] = {
    "add": ir.Add, "sub": ir.Sub, "mul": ir.Mul, "truediv": ir.Div, "floordiv": ir.FloorDiv, "mod": ir.FloorMod,
    "lshift": ir.LShift, "rshift": ir.RShift, "and_": ir.BitwiseAnd, "or_": ir.BitwiseOr, "xor": ir.BitwiseXor,
    "lt": ir.LT, "le": ir.LE, "gt": ir.GT, "ge": ir.GE, "eq": ir.EQ, "ne": ir.NE, "max": ir.Max, "min": ir.Min,
}  # fmt: skip
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BITWISE = ("lshift", "rshift", "and_", "or_", "xor")
_ROUNDED = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_PROMOTED_TYPES = ("int8", "uint8", "int16", "uint16")
_GROWING = ("add", "sub", "mul", "lshift")  # The result may need more bits than the operands have.
_MODULAR = ("add", "sub", "mul", "and_", "or_", "xor")  # The result's low bits depend only on the operands' low bits.
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "lshift": 0, "rshift": 0}


@vectors.lanewise
def binary(name: str, a: Any, b: Any) -> Expr:
    """The operation `operator.<name>` (or "max" or "min") on run-time values."""
    if name == "pow" and (builder := active()) is not None:
        base, exponent = (
            builder.unrolled_value(side, may_unroll=True) if ir.is_expr(side) else side for side in (a, b)
        )
        if base is not None and exponent is not None:
            return ir.as_expr(base**exponent)
    if name not in _NODES:
        raise refuse(f"Run-time values do not support `{'**' if name == 'pow' else '@'}`", "Use T.pow or T.gemm.")
    a, b = unwrap(a), unwrap(b)
    if name in _ROUNDED and (narrow := _too_narrow(a, b) or _too_narrow(b, a)):
        return convert(binary(name, convert(a, "float32"), convert(b, "float32")), narrow)
    a, b = _bitwise_operands(name, a, b) if name in _BITWISE else unify(a, b)
    if ir.dtype_of(a) in _PROMOTED_TYPES:
        return _promoting(name, a, b)
    if type(a) is type(b) is ir.IntImm and ir.dtype_of(a) in INDEX_TYPES:
        return _of_signed_constants(name, a, b)
    return _in_own_type(name, a, b)


def _of_signed_constants(name: str, a: Expr, b: Expr) -> Expr:
    """A product with a large odd factor is a hash, and wraps, as does what builds on it. Anything else must fit."""
    kind, result, builder = ir.dtype_of(a), _in_own_type(name, a, b), active()
    hashes = {} if builder is None else builder.hashes
    is_hash = name == "mul" and any(x.value % 2 and abs(x.value) >= 2 ** (dtypes.bits(kind) // 2) for x in (a, b))
    if is_hash or a.__chandle__() in hashes or b.__chandle__() in hashes:
        hashes[result.__chandle__()] = result
    elif name in _SIGNS and result.value != getattr(operator, name)(a.value, b.value):
        hint = "Convert an operand to a wider type, or to an unsigned one where it should wrap."
        raise refuse(f"{a.value} {_SIGNS[name]} {b.value} does not fit in {kind}", hint)
    return result


def _promoting(name: str, a: Expr, b: Expr) -> Expr:
    """As in C, arithmetic on narrow integers is done in int32, and wraps only when it is named or converted."""
    has_excess = promoted(a) is not a or promoted(b) is not b
    may_negate = name == "floordiv" and ir.static(b) in (None, -1) and not dtypes.is_unsigned(ir.dtype_of(a))
    if name not in _GROWING and not has_excess and not may_negate:
        return _in_own_type(name, a, b)
    wide = _in_own_type(name, ir.cast(promoted(a), "int32"), ir.cast(promoted(b), "int32"))
    if name in COMPARISONS:
        return wide
    if type(wide) is ir.IntImm:
        narrow = ir.cast(wide, ir.dtype_of(a))
        return narrow if narrow.value == wide.value else with_promotion(narrow, wide)
    # The narrow instruction is kept where it gives the same low bits, since it packs into vectors.
    is_same = name in _MODULAR or (name == "lshift" and 0 < (ir.static(b) or 0) < dtypes.bits(ir.dtype_of(a)))
    return with_promotion(_NODES[name](a, b) if is_same else ir.Cast(ir.dtype_of(a), wide), wide)


def _in_own_type(name: str, a: Expr, b: Expr) -> Expr:
    kind = ir.dtype_of(a)
    if dtypes.is_float(kind) and name in ("floordiv", "mod"):
        return ir.cast(_float_division(name, *(ir.cast(side, dtypes.accumulator(kind)) for side in (a, b))), kind)
    if dtypes.is_float(kind) and name in _BITWISE:
        raise refuse(f"This operator needs integers, but got {kind}", "See T.reinterpret.", DTypeError)
    if name == "truediv" and not dtypes.is_float(kind):
        raise refuse("`/` on two integers is ambiguous", "Use //, or convert one side to a float type.", DTypeError)
    if kind == "bool" and name not in ("eq", "ne"):
        if name in ("and_", "min", "or_", "max", "xor"):
            node = ir.NE if name == "xor" else ir.And if name in ("and_", "min") else ir.Or
            return node(a, b)
        a, b, kind = ir.cast(a, "int32"), ir.cast(b, "int32"), "int32"
    if name in ("floordiv", "mod") and ir.static(b) == 0:
        raise refuse("Integer division by zero")
    if name in ("lshift", "rshift") and (ir.static(b) or 0) < 0:
        raise refuse("A shift's count cannot be negative")
    if name in ("lshift", "rshift") and (ir.static(b) or 0) >= dtypes.bits(kind):  # TVM has no such shifts.
        return _in_own_type(name, _in_own_type(name, a, ir.const(dtypes.bits(kind) - 1, kind)), ir.const(1, kind))
    if type(a) is type(b) and type(a) in (ir.IntImm, ir.FloatImm) and (name != "truediv" or b.value != 0):
        return _fold(name, a.value, b.value, kind)
    if ir.static(b) is not None and ir.static(b) == _NEUTRAL.get(name):
        return a
    if name in ("add", "sub") and _is_zero(b) and not is_constant(a):
        return a
    if name == "add" and _is_zero(a) and not is_constant(b) and not is_written_negative(b):
        return b
    if name in ("add", "mul") and ir.static(a) == _NEUTRAL[name]:
        return b
    if name == "sub" and kind in INDEX_TYPES and (divisor := _rounded_down_by(a, b)):
        return ir.FloorMod(a, ir.const(divisor, kind))
    return _NODES[name](a, b)


def _rounded_down_by(value: Expr, rounded: Expr) -> int:
    """The `c` for which `rounded` is `value // c * c`, or 0. The analyser loses sight of a remainder written so."""
    (factor, term), *others = summands(rounded)
    is_quotient = not others and factor > 1 and type(term) is ir.FloorDiv and ir.static(term.b) == factor
    return factor if is_quotient and ir.same(term.a, value) and walk.is_pure(value) else 0


def _float_division(name: str, a: Expr, b: Expr) -> Expr:
    """`//` or `%` as in Python and torch, from the exact remainder: `1.0 // 0.1` is 9."""
    a, b, kind = once(a), once(b), ir.dtype_of(a)
    zero, rest = ir.const(0, kind), ir.pure("fmod", [a, b], kind)
    has_wrong_sign = ir.And(ir.NE(rest, zero), ir.NE(ir.LT(rest, zero), ir.LT(b, zero)))
    if name == "mod":
        return ir.choose(has_wrong_sign, ir.Add(rest, b), rest)
    whole = ir.pure("nearbyint", [ir.Div(ir.Sub(a, rest), b)], kind)
    return ir.choose(ir.EQ(b, zero), ir.Div(a, b), ir.Sub(whole, ir.cast(has_wrong_sign, kind)))


def _is_zero(term: Expr) -> bool:
    """Such as `i * 0` along a broadcast dim. It is not folded by itself, or `i * 0 - 1` would count from the end."""
    if type(term) is ir.Mul:
        return (0 in (ir.static(term.a), ir.static(term.b)) or _is_zero(term.a)) and walk.is_pure(term)
    return type(term) is ir.FloorMod and ir.static(term.b) == 1 and walk.is_pure(term)


def _too_narrow(value: Any, other: Any) -> str:
    """The type of `value`, if it is a float that cannot hold the other's: `half / 100000` is not `half / inf`."""
    kind = ir.dtype_of(value) if ir.is_expr(value) else ""
    return kind if dtypes.is_narrow_float(kind) and not holds(kind, scalar(other)) else ""


def _bitwise_operands(name: str, a: Any, b: Any) -> tuple[Expr, ...]:
    """A literal takes the other side's type if it fits."""

    def fits(literal: Any, other: Any) -> bool:
        if type(literal) is not int or not ir.is_expr(other) or not dtypes.is_integer(ir.dtype_of(other)):
            return False
        kind = ir.dtype_of(other)
        return dtypes.limits(kind)[0] <= literal <= dtypes.limits(kind)[1]

    if fits(b, a):
        return scalar(a), ir.const(b, ir.dtype_of(a))
    if fits(a, b) and name not in ("lshift", "rshift"):
        return ir.const(a, ir.dtype_of(b)), scalar(b)
    return unify(a, b)


def _fold(name: str, a: Any, b: Any, kind: str) -> Expr:
    if dtypes.is_float(kind):
        a, b = dtypes.round_float(a, kind), dtypes.round_float(b, kind)
    else:
        a, b = int(a), int(b)
    extremes: dict[str, Any] = {"max": np.fmax, "min": np.fmin} if dtypes.is_float(kind) else {"max": max, "min": min}
    function: Callable[..., Any] = extremes.get(name) or getattr(operator, name)
    return _constant(function(a, b), "bool" if name in COMPARISONS else kind)


@vectors.lanewise
def negative(value: Expr) -> Expr:
    kind = ir.dtype_of(value)
    if kind in ("int32", "int64"):  # Not `0 - value`, so that an index shows how it was written.
        return binary("mul", value, ir.const(-1, kind))
    if type(value) in (ir.IntImm, ir.FloatImm) and kind != "bool":
        return ir.const(-value.value, kind)
    return ir.pure("neg", [value], kind) if dtypes.is_float(kind) else binary("sub", ir.const(0, kind), value)


@vectors.lanewise
def inverted(value: Expr) -> Expr:
    kind = ir.dtype_of(value)
    if dtypes.is_float(kind):
        raise refuse(f"`~` needs an integer or a bool, but got {kind}", error=DTypeError)
    if kind in _PROMOTED_TYPES:
        return with_promotion(ir.BitwiseNot(value), ir.BitwiseNot(ir.cast(promoted(value), "int32")))
    return ir.negate(value) if kind == "bool" else ir.BitwiseNot(value)


@vectors.lanewise
def absolute(value: Expr) -> Expr:
    kind = ir.dtype_of(value)
    if promoted(value) is not value:
        return with_promotion(ir.Cast(kind, size := absolute(promoted(value))), size)
    if is_constant(value):
        return ir.const(abs(value.value), kind)
    return value if dtypes.is_unsigned(kind) else ir.pure("abs", [value], kind)


def python_extreme(name: str, a: Any, b: Any) -> Expr:
    """Python's `max` or `min`, which keeps its first operand unless the second wins, even if one is NaN."""
    a, b = unify(once(a), once(b))
    if not dtypes.is_float(ir.dtype_of(a)):
        return binary(name, a, b)
    return evaluated(ir.choose(binary("gt" if name == "max" else "lt", b, a), b, a))


def is_written_negative(value: Expr) -> bool:
    """Whether each term has a minus sign, as in `-1`, `-i - 1` and `~i`, but not in `p - d` or `-pad + i`."""
    kind = type(value)
    if (known := ir.static(value)) is not None:
        return known < 0
    if kind is ir.Cast:
        return not dtypes.is_float(ir.dtype_of(value.value)) and is_written_negative(value.value)
    if kind is ir.BitwiseNot:
        return ir.dtype_of(value) in INDEX_TYPES and not is_written_negative(value.a)
    if kind in (ir.Add, ir.Min, ir.Max, ir.Select) or ir.call_name(value) == "if_then_else":
        return all(map(is_written_negative, walk.operands(value)[-2:]))
    if kind is ir.Sub:
        return is_written_negative(value.a) and not is_written_negative(value.b)
    if kind in (ir.Mul, ir.FloorDiv, ir.LShift, ir.RShift):
        return is_written_negative(value.a) != is_written_negative(value.b)
    builder = active()
    return kind is ir.Var and builder is not None and value in builder.negative_names


def simplified(value: Expr) -> Expr:
    builder = active()
    return ir.folded(value) if builder is None else builder.facts.simplify(value)
