"""The cube: mads, the write-back of L0C, and the unit flags between the two."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from tilelang.ascend.sim.core import Blocked, Core
from tilelang.ascend.sim.memory import Fault, Pointer, check_range
from tilelang.ascend.sim.signatures import member, operation
from tilelang.ascend.sim.trace import Value, element_in, integers, not_modelled, record, require
from tilelang.ascend.sim.transfer_ops import BLOCK, FRACTAL, scales_of
from tilelang.ascend.sim.types import BF16, F16, F32, ScalarType

_UNIT = 1024
"""Bytes of one 16 x 16 fractal of L0C."""
_FP8 = {"f8e4m3", "f8e5m2"}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _up16(count: int) -> int:
    return -(-count // 16) * 16


def _operand(core: Core, tile: Pointer, element: ScalarType, rows: int, k: int) -> np.ndarray:
    """The [rows, k] matrix that lies at `tile` in NZ form."""
    is_fp4 = element.name == "f4e2m1x2"
    length = -(-k // 2) if is_fp4 else k * element.size
    blocks, pitch = -(-length // BLOCK), _up16(rows)
    data = core.read_defined(tile.memory, tile.aligned(FRACTAL).span(blocks * pitch * BLOCK))
    data = np.ascontiguousarray(data.reshape(blocks, pitch, BLOCK).transpose(1, 0, 2)).reshape(pitch, -1)
    if is_fp4:
        return _E2M1[np.stack([data & 15, data >> 4], -1).reshape(pitch, -1)][:rows, :k]
    return data.view(element.numpy)[:rows, :k].astype(np.float32 if element.kind != "int" else np.float64)


def _scales(core: Core, space: str, tile: Pointer, rows: int, k: int) -> np.ndarray:
    """The factor of each of [rows, k] values."""
    start, pairs, groups = scales_of(core, space, tile), k // 64, _up16(rows) // 16
    data = core.read_defined(start.memory, start.span(groups * pairs * BLOCK))
    codes = data.reshape(groups, pairs, 16, 2).transpose(0, 2, 1, 3).reshape(groups * 16, -1)[:rows]
    if (codes == 255).any():
        raise Fault("The simulator does not model a scale of 255")
    return np.repeat(np.exp2(codes - 127.0), 32, axis=1)


def _to_tf32(values: np.ndarray, mode: str) -> np.ndarray:
    bits = np.ascontiguousarray(values).view(np.uint32)
    half = np.uint32(0x1000) if mode == "ROUND_AWAY" else 0xFFF + (bits >> 13 & 1)
    return np.where(np.isfinite(values), (bits + half & np.uint32(0xFFFFE000)).view(np.float32), values)


def _saturated(values: np.ndarray, dtype: Any) -> np.ndarray:
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(np.nan_to_num(values, nan=0.0), -largest, largest)


def _units(acc: Pointer, m: int, n: int, pitch: int) -> list[int]:
    first = acc.aligned(_UNIT).address // _UNIT
    return [first + column * pitch // 16 + row for column in range(-(-n // 16)) for row in range(-(-m // 16))]


def _check_mad_types(a: ScalarType, b: ScalarType, acc: ScalarType, scaled: bool) -> None:
    if {a.name, b.name} <= _FP8 or (a == b and a.name in (("f4e2m1x2",) if scaled else ("f16", "bf16", "f32"))):
        require(acc == F32, f"Products of {a} and {b} are summed in f32, not {acc}")
    else:
        is_int8 = not scaled and a == b and a.name in ("i8", "si8") and acc.name in ("i32", "si32")
        require(is_int8, f"The cube cannot sum products of {a} and {b} in {acc}")


def _mad(accumulate: bool, scaled: bool) -> Any:
    def mad(
        lhs: Any, rhs: Any, dst: Any, m: Any, n: Any, k: Any, *, unit_flag: Any = None, disable_gemv: Any = False,
        sat: Any = None, tf32_mode: Any = None,
    ) -> None:  # fmt: skip
        a_type, b_type = element_in(lhs, "left", "lhs"), element_in(rhs, "right", "rhs")
        acc_type = element_in(dst, "acc", "dst")
        _check_mad_types(a_type, b_type, acc_type, scaled)
        require(sat is None or (sat in ("sat", "nosat") and acc_type == F32), 'sat is "sat" or "nosat", for floats')
        require(tf32_mode is None or a_type == F32, "tf32_mode needs f32 inputs")
        rounding = None if tf32_mode is None else member("Tf32Mode", tf32_mode)
        flag = None if unit_flag is None else member("MadUnitFlagMode", unit_flag)

        def factors(core: Core, space: str, tile: Pointer, element: ScalarType, rows: int, k: int) -> np.ndarray:
            values = _operand(core, tile, element, rows, k)
            if sat == "sat" and element.name != "f4e2m1x2":
                values = _saturated(values, element.numpy)
            elif sat is None and not core.is_initialised and not np.isfinite(values).all():
                raise Fault("The result of this mad depends on the core's saturation mode, which init_core sets")
            if rounding:
                values = _to_tf32(values, rounding)
            return values * _scales(core, space, tile, rows, k) if scaled else values.astype(np.float64)

        def run(core: Core, a: Pointer, b: Pointer, acc: Pointer, m: int, n: int, k: int) -> None:
            check_range(1, 4095, m=m, n=n, k=k)
            if m == 1 and not disable_gemv:
                raise Fault("The simulator does not model the GEMV layout that m = 1 selects")
            if scaled and k % 64:
                raise Fault(f"k of an MX mad must be a multiple of 64, but is {k}")
            pitch, units = _up16(m), _units(acc, m, n, _up16(m))
            where = acc.span(len(units) * _UNIT)
            if any(unit in core.full_units for unit in units):
                if flag:
                    raise Blocked("the unit flags of L0C to be empty")
                raise Fault("A mad without unit flags meets L0C blocks that are marked full")
            total = np.zeros((pitch, _up16(n)))
            total[:m, :n] = factors(core, "left", a, a_type, m, k) @ factors(core, "right", b, b_type, n, k).T
            emptied = {"FIX": max(core.emptied_units.get(unit, 0) for unit in units)} if flag else None
            order = {"in_order": (m // 16) * (n // 16) >= 10, "after": emptied}
            fractals = total.reshape(pitch, -1, 16).transpose(1, 0, 2).ravel()
            if accumulate:
                fractals = fractals + core.read_defined(acc.memory, where, **order).view(acc_type.numpy)
            if acc_type != F32:
                fractals = fractals.astype(np.int64)
            elif sat == "sat":
                fractals = _saturated(fractals, np.float32)
            # The read above has been checked against the pipe's earlier work, and must not count as such itself.
            order["in_order"] = accumulate or order["in_order"]
            core.write(acc.memory, where, fractals.astype(acc_type.numpy).view(np.uint8), **order)
            if flag == "CHECK_AND_SET":
                core.full_units.update(dict.fromkeys(units, core.time))

        record(run, [lhs, rhs, dst, *integers(m=m, n=n, k=k)], pipe="M")

    return mad


operation(_mad(accumulate=False, scaled=False), "mad")
operation(_mad(accumulate=True, scaled=False), "mad_acc")
operation(_mad(accumulate=False, scaled=True), "mad_mx")
operation(_mad(accumulate=True, scaled=True), "mad_mx_acc")


def _check_conversion(source: ScalarType, target: ScalarType, pre_quant: Any) -> None:
    require(source.name in ("f32", "i32", "si32"), f"L0C holds f32 or i32, not {source}")
    if pre_quant is None:
        require(source == target, f"Storing {source} as {target} needs pre_quant")
        return
    payload, mode = pre_quant
    if source != F32 or target not in (F16, BF16) or mode not in ("f32_f16", "f32_bf16"):
        raise not_modelled(f"pre_quant {mode!r} from {source} to {target}")
    matches = mode == f"f32_{target}" and isinstance(payload, Value) and payload.type == target
    require(matches, f'Storing {target} needs pre_quant=(pto.{target}(1.0), "f32_{target}")')


@operation
def mte_l0c_gm(
    source: Any, destination: Any, m: Any, n: Any, src_stride: Any, dst_stride: Any, sid: Any, l2_cache_ctrl: Any, *,
    unit_flag: Any = None, pre_quant: Any = None, layout: Any = None, sat: Any = None,
) -> None:  # fmt: skip
    acc_type, out_type = element_in(source, "acc", "The source"), element_in(destination, "gm", "The destination")
    _check_conversion(acc_type, out_type, pre_quant)
    if layout != "nz2nd" or sat not in (None, "nosat", "sat"):
        raise not_modelled(f"a write-back with layout={layout!r} and sat={sat!r}")
    flag = None if unit_flag is None else member("AccStoreUnitFlagCtrl", unit_flag)
    size = out_type.size

    def run(core: Core, acc: Pointer, out: Pointer, m: int, n: int, pitch: int, stride: int, *hints: int) -> None:
        check_range(1, 65535, m=m, n=n)
        check_range(m, 65535, src_stride=pitch)
        check_range(n if m > 1 else 0, 2**32 - 1, dst_stride=stride)
        check_range(0, 0, sid=hints[0], l2_cache_ctrl=hints[1])
        units = _units(acc, m, n, pitch)
        if flag and not all(unit in core.full_units for unit in units):
            raise Blocked("the unit flags of L0C to be full")
        filled = {"M": max(core.full_units[unit] for unit in units)} if flag else None
        where = acc.grid([(m, 64), (-(-n // 16), pitch * 64), (64, 1)]).reshape(m, -1)[:, : n * 4]
        values = np.ascontiguousarray(core.read_defined(acc.memory, where, after=filled)).view(acc_type.numpy)
        if sat == "sat" and acc_type == F32:
            values = _saturated(values, out_type.numpy)
        stored = values.astype(out_type.numpy).view(np.uint8)
        core.write(out.memory, out.aligned(size).grid([(m, stride * size), (n * size, 1)]), stored)
        if flag == "CHECK_AND_CLEAR":
            for unit in units:
                del core.full_units[unit]
                core.emptied_units[unit] = core.time

    fields = integers(m=m, n=n, src_stride=src_stride, dst_stride=dst_stride, sid=sid, l2_cache_ctrl=l2_cache_ctrl)
    record(run, [source, destination, *fields], pipe="FIX")
