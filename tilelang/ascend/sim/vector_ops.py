"""Register operations of the vector core. Arithmetic is modelled for f32 only."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilelang.ascend.sim.core import Core
from tilelang.ascend.sim.memory import Fault, Pointer, check_range
from tilelang.ascend.sim.scalar_ops import const
from tilelang.ascend.sim.signatures import ENUMS, member, operation
from tilelang.ascend.sim.trace import Value, current, element_in, integer, not_modelled, record, require, typed
from tilelang.ascend.sim.types import BF16, F16, F32, I32, REGISTER_BYTES, MaskType, RegisterType, ScalarType

_LANES = REGISTER_BYTES // 4
_FLOATS, _MASK = RegisterType(F32), MaskType(_LANES)
_ZERO = np.float32(0)


def _step(run: Callable[..., Any], operands: Sequence[Value], type: Any = None) -> Any:
    require(current().in_vector_scope, "A register operation must be inside `with pto.vecscope()`")
    return record(run, operands, type)


def _floats(value: Any) -> Value:
    if typed(value, RegisterType, "An operand") != _FLOATS:
        raise not_modelled(f"arithmetic on {value.type}")
    return value


def _mask(value: Any, lanes: int = _LANES) -> Value:
    require(typed(value, MaskType, "The mask").lanes == lanes, f"This needs a mask of {lanes} lanes, not {value.type}")
    return value


def _scalar(value: Any) -> Value:
    value = value if isinstance(value, Value) else const(value, dtype=F32)
    require(typed(value, ScalarType, "The scalar") == F32, f"The scalar must be f32, but is {value.type}")
    return value


def _refuse_nan(name: str, *values: np.ndarray) -> None:
    if any(np.isnan(value).any() for value in values):
        raise Fault(f"The simulator does not model {name} of a NaN")


@operation
def make_mask(dtype: Any, value: Any) -> Any:
    require(isinstance(dtype, ScalarType) and dtype.size <= 4, f"There are no masks for {dtype}")
    lanes = np.arange(REGISTER_BYTES // dtype.size)
    if isinstance(value, ENUMS["MaskPattern"]):
        if value.name != "ALL":
            raise not_modelled(str(value))
        return _step(lambda core: lanes >= 0, [], MaskType(lanes.size))

    def first(core: Core, count: int) -> np.ndarray:
        check_range(0, 2**31 - 1, count=count)
        return lanes < count

    count = [integer(value, "A mask's count")]
    return _step(first, count, MaskType(lanes.size)), _step(lambda core, n: max(n - lanes.size, 0), count, I32)


@operation
def vlds(src_ptr: Any, offset: Any = None, *, dist: Any = None) -> Value:
    element = element_in(src_ptr, "ub", "The source")
    size, lanes = element.size, REGISTER_BYTES // element.size
    if dist not in (None, "NORM", f"BRC_B{size * 8}", f"UNPK_B{size * 8}") or dist in ("UNPK_B8", "UNPK_B32"):
        raise not_modelled(f"a load of {element} with dist={dist!r}")
    count, alignment = {"BRC": (size, size), "UNP": (REGISTER_BYTES // 2, 32)}.get(str(dist)[:3], (REGISTER_BYTES, 32))

    def run(core: Core, base: Pointer, index: int) -> np.ndarray:
        values = core.read(base.memory, base.moved(index * size).aligned(alignment).span(count)).view(element.numpy)
        if dist == "UNPK_B16":
            return values.view("<u2").astype("<u4").view(element.numpy)
        return values if values.size == lanes else np.repeat(values, lanes)

    return _step(run, [src_ptr, integer(offset, "offset")], RegisterType(element))


@operation
def vsts(val: Any, dst_ptr: Any, offset: Any, mask: Any = None, *, dist: Any = None) -> None:
    element = element_in(dst_ptr, "ub", "The destination")
    require(typed(val, RegisterType, "The value").element == element, f"{val.type} cannot be stored as {element}")
    size = element.size
    dist = f"NORM_B{size * 8}" if dist is None else member("VStoreDist", dist).lstrip("_")
    if dist not in (f"NORM_B{size * 8}", {4: "1PT_B32", 2: "PK_B32"}.get(size)):
        raise not_modelled(f"a store of {element} with dist={dist!r}")

    def run(core: Core, values: np.ndarray, base: Pointer, index: int, active: np.ndarray) -> None:
        start = base.moved(index * size).aligned(size if dist == "1PT_B32" else 32)
        if dist == "1PT_B32":
            active = np.arange(active.size) == 0
        lanes = np.flatnonzero(active)
        if lanes.size:
            start.span((int(lanes[-1]) + 1) * size)
            stored = (values[::2] if dist == "PK_B32" else values)[lanes].view(np.uint8)
            where = (start.address + lanes[:, None] * size + np.arange(size)).ravel()
            core.write(base.memory, where, stored, in_order=True)

    lanes = _LANES if dist == "PK_B32" else REGISTER_BYTES // size
    _step(run, [val, dst_ptr, integer(offset, "offset"), _mask(mask, lanes)])


def _lanewise(name: str, function: Callable[..., np.ndarray], operands: Sequence[Value], mask: Any) -> Value:
    def run(core: Core, active: np.ndarray, *values: Any) -> np.ndarray:
        if function in (np.maximum, np.minimum):
            _refuse_nan(name, *(np.where(active, value, _ZERO) for value in values))
        return np.where(active, function(*values), _ZERO)

    return _step(run, [_mask(mask), *operands], _FLOATS)


def _define_lanewise(name: str, function: Any) -> None:
    if function.nin == 1:
        operation(lambda inp, mask: _lanewise(name, function, [_floats(inp)], mask), name)
        return
    operation(lambda lhs, rhs, mask: _lanewise(name, function, [_floats(lhs), _floats(rhs)], mask), name)
    if name not in ("vsub", "vdiv"):
        with_scalar = f"{name}s"
        operation(
            lambda inp, scalar, mask: _lanewise(with_scalar, function, [_floats(inp), _scalar(scalar)], mask),
            with_scalar,
        )


for _name, _function in {
    "vadd": np.add, "vsub": np.subtract, "vmul": np.multiply, "vdiv": np.divide, "vmax": np.maximum,
    "vmin": np.minimum, "vabs": np.abs, "vneg": np.negative, "vexp": np.exp, "vln": np.log, "vsqrt": np.sqrt,
}.items():  # fmt: skip
    _define_lanewise(_name, _function)


@operation
def vdup(input_value: Any, mask: Any) -> Value:
    if isinstance(input_value, Value) and isinstance(input_value.type, RegisterType):
        return _lanewise("vdup", lambda values: values[0], [_floats(input_value)], mask)
    return _lanewise("vdup", lambda value: value, [_scalar(input_value)], mask)


@operation
def vcmp(src0: Any, src1: Any, seed_mask: Any, cmp_mode: Any) -> Value:
    mode = member("CmpMode", cmp_mode).lower()
    compare = getattr(operator, mode)

    def run(core: Core, a: np.ndarray, b: np.ndarray, active: np.ndarray) -> np.ndarray:
        if mode == "ne":
            _refuse_nan('the comparison "ne"', a[active], b[active])
        return compare(a, b) & active

    return _step(run, [_floats(src0), _floats(src1), _mask(seed_mask)], _MASK)


@operation
def vsel(true_v: Any, false_v: Any, mask: Any) -> Value:
    operands = [_mask(mask), _floats(true_v), _floats(false_v)]
    return _step(lambda core, chosen, a, b: np.where(chosen, a, b), operands, _FLOATS)


@operation
def vcvt(src: Any, to_dtype: Any, mask: Any, *, rnd: Any = None, sat: Any = None, part: Any = None) -> Value:
    source = typed(src, RegisterType, "The operand").element
    options = tuple(
        None if value is None else member(enum, value)
        for enum, value in (("VcvtRoundMode", rnd), ("VcvtSatMode", sat), ("VcvtPartMode", part))
    )

    def widen(core: Core, values: np.ndarray, active: np.ndarray) -> np.ndarray:
        return np.where(active[::2], values[::2].astype(np.float32), _ZERO)

    def narrow(core: Core, values: np.ndarray, active: np.ndarray) -> np.ndarray:
        result = np.zeros(2 * _LANES, to_dtype.numpy)
        result[::2] = np.where(active, values, _ZERO).astype(to_dtype.numpy)
        return result

    if source in (F16, BF16) and to_dtype == F32 and options == (None, None, "EVEN"):
        return _step(widen, [src, _mask(mask, 2 * _LANES)], _FLOATS)
    if source == F32 and to_dtype in (F16, BF16) and options == ("R", "NOSAT", "EVEN"):
        return _step(narrow, [src, _mask(mask)], RegisterType(to_dtype))
    raise not_modelled(f"vcvt from {source} to {to_dtype} with (rnd, sat, part) = {options}")


def _define_reduction(name: str, position: Callable[[np.ndarray], Any] | None) -> None:
    def run(core: Core, values: np.ndarray, active: np.ndarray) -> np.ndarray:
        result, lanes = np.zeros(_LANES, np.float32), np.flatnonzero(active)
        if not lanes.size:
            raise Fault(f"The simulator does not model {name} of no lanes")
        if position is None:
            result[0] = values[lanes].sum()
        else:
            _refuse_nan(name, values[lanes])
            lane = lanes[position(values[lanes])]
            result[0], result.view(np.int32)[1] = values[lane], lane
        return result

    operation(lambda v, mask: _step(run, [_floats(v), _mask(mask)], _FLOATS), name)


_define_reduction("vcadd", None)
_define_reduction("vcmax", np.argmax)
_define_reduction("vcmin", np.argmin)
