"""Float32 register maths that the vector core has no single instruction for.

Each function takes registers and then the mask of active lanes. None passes a NaN to `vmax`, `vmin` or
the comparison "ne", whose results for one are not documented.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

_NO_FRACTION_FROM = 2.0**23


def _pto() -> Any:
    from ptodsl import pto

    return pto


def _splat(value: float, mask: Any) -> Any:
    pto = _pto()
    return pto.vdup(pto.f32(value), mask)


def _add(x: Any, constant: float, mask: Any) -> Any:
    pto = _pto()
    return pto.vadds(x, pto.f32(constant), mask)


def _scale(x: Any, constant: float, mask: Any) -> Any:
    pto = _pto()
    return pto.vmuls(x, pto.f32(constant), mask)


def _below(x: Any, limit: float, mask: Any) -> Any:
    return _pto().vcmp(x, _splat(limit, mask), mask, "lt")


def _polynomial(x: Any, coefficients: Sequence[float], mask: Any) -> Any:
    """The constant term comes first."""
    result = _splat(coefficients[-1], mask)
    for coefficient in reversed(coefficients[:-1]):
        result = _add(_pto().vmul(result, x, mask), coefficient, mask)
    return result


def _odd_near_zero(x: Any, series: Sequence[float], limit: float, magnitude: Any, mask: Any) -> Any:
    """An odd function: its series below `limit`, where the closed form of its `magnitude` would cancel."""
    pto = _pto()
    near = pto.vmul(x, _polynomial(pto.vmul(x, x, mask), series, mask), mask)
    far = pto.vsel(pto.vneg(magnitude, mask), magnitude, _below(x, 0.0, mask))
    return pto.vsel(near, far, _below(pto.vabs(x, mask), limit, mask))


def narrow(x: Any, dtype: Any, mask: Any) -> Any:
    """A 16-bit register whose even lanes hold `x`, rounded to nearest even."""
    return _pto().vcvt(x, dtype, mask, rnd="R", sat="NOSAT", part="EVEN")


def widen(x: Any) -> Any:
    """The even lanes of a 16-bit register as float32."""
    pto = _pto()
    return pto.vcvt(x, pto.f32, pto.make_mask(pto.f16, pto.MaskPattern.ALL), part="EVEN")


def _best(a: Any, b: Any, better: str, keep_nan: bool, mask: Any) -> Any:
    pto = _pto()
    best = pto.vsel(b, a, pto.vcmp(b, a, mask, better))  # `a` if either is NaN.
    tested = b if keep_nan else a
    return pto.vsel(best, b, pto.vcmp(tested, tested, mask, "eq"))


def maximum(a: Any, b: Any, mask: Any) -> Any:
    """Skips a NaN."""
    return _best(a, b, "gt", False, mask)


def minimum(a: Any, b: Any, mask: Any) -> Any:
    return _best(a, b, "lt", False, mask)


def nanmax(a: Any, b: Any, mask: Any) -> Any:
    """Keeps a NaN."""
    return _best(a, b, "gt", True, mask)


def nanmin(a: Any, b: Any, mask: Any) -> Any:
    return _best(a, b, "lt", True, mask)


def copysign(magnitude: Any, sign: Any, mask: Any) -> Any:
    pto = _pto()
    # The reciprocal tells -0 from 0.
    signed = pto.vadd(sign, pto.vdiv(_splat(1.0, mask), sign, mask), mask)
    positive = pto.vabs(magnitude, mask)
    return pto.vsel(pto.vneg(positive, mask), positive, _below(signed, 0.0, mask))


def nearbyint(x: Any, mask: Any) -> Any:
    pto = _pto()
    size = pto.vabs(x, mask)
    rounded = _add(_add(size, _NO_FRACTION_FROM, mask), -_NO_FRACTION_FROM, mask)
    return pto.vsel(copysign(rounded, x, mask), x, _below(size, _NO_FRACTION_FROM, mask))


def floor(x: Any, mask: Any) -> Any:
    pto, nearest = _pto(), nearbyint(x, mask)
    return pto.vsel(_add(nearest, -1.0, mask), nearest, pto.vcmp(nearest, x, mask, "gt"))


def ceil(x: Any, mask: Any) -> Any:
    pto = _pto()
    return pto.vneg(floor(pto.vneg(x, mask), mask), mask)


def trunc(x: Any, mask: Any) -> Any:
    return copysign(floor(_pto().vabs(x, mask), mask), x, mask)


def exp2(x: Any, mask: Any) -> Any:
    return _pto().vexp(_scale(x, math.log(2), mask), mask)


def exp10(x: Any, mask: Any) -> Any:
    return _pto().vexp(_scale(x, math.log(10), mask), mask)


def log2(x: Any, mask: Any) -> Any:
    pto = _pto()
    return pto.vdiv(pto.vln(x, mask), _splat(math.log(2), mask), mask)


def log10(x: Any, mask: Any) -> Any:
    pto = _pto()
    return pto.vdiv(pto.vln(x, mask), _splat(math.log(10), mask), mask)


def log1p(x: Any, mask: Any) -> Any:
    pto = _pto()
    total = _add(x, 1.0, mask)
    kept, logarithm = _add(total, -1.0, mask), pto.vln(total, mask)
    # The ratio makes up for the digits of x that the addition dropped.
    corrected = pto.vmul(logarithm, pto.vdiv(x, kept, mask), mask)
    small = pto.vsel(x, corrected, pto.vcmp(kept, _splat(0.0, mask), mask, "eq"))
    return pto.vsel(small, logarithm, _below(pto.vabs(x, mask), 1.0, mask))


def rsqrt(x: Any, mask: Any) -> Any:
    pto = _pto()
    return pto.vdiv(_splat(1.0, mask), pto.vsqrt(x, mask), mask)


def sigmoid(x: Any, mask: Any) -> Any:
    pto = _pto()
    return pto.vdiv(_splat(1.0, mask), _add(pto.vexp(pto.vneg(x, mask), mask), 1.0, mask), mask)


def tanh(x: Any, mask: Any) -> Any:
    pto = _pto()
    decay = pto.vexp(_scale(pto.vabs(x, mask), -2.0, mask), mask)
    magnitude = pto.vdiv(_add(pto.vneg(decay, mask), 1.0, mask), _add(decay, 1.0, mask), mask)
    return _odd_near_zero(x, (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835), 0.25, magnitude, mask)


def erf(x: Any, mask: Any) -> Any:
    """Away from zero, formula 7.1.26 of Abramowitz and Stegun."""
    pto = _pto()
    t = pto.vdiv(_splat(1.0, mask), _add(_scale(pto.vabs(x, mask), 0.3275911, mask), 1.0, mask), mask)
    factor = _polynomial(t, (0.0, -0.254829592, 0.284496736, -1.421413741, 1.453152027, -1.061405429), mask)
    magnitude = _add(pto.vmul(factor, pto.vexp(pto.vneg(pto.vmul(x, x, mask), mask), mask), mask), 1.0, mask)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    return _odd_near_zero(x, series, 0.5, magnitude, mask)
