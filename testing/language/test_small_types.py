"""Vectors, 4-bit types, e8m0, and chosen roundings."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import tilelang.language as T

MODES = ("rn", "rz", "ru", "rd")


def test_vectors(on):
    @T.prim_func
    def main(X: T.Tensor(16, T.bfloat16), Y: T.Tensor((4, 16), T.bfloat16), Words: T.Tensor(8, T.int32)):
        with T.Kernel(1, threads=8):
            t = T.get_thread_binding()
            pair = X[T.Ramp(2 * t, 1, 2)]
            Y[0, T.Ramp(2 * t, 1, 2)] = T.max2(T.abs2(pair), T.Broadcast(T.bfloat16(0.5), 2))
            Y[1, 2 * t : 2 * t + 2] = X[2 * t : 2 * t + 2] * 3 - pair
            wide = T.alloc_local(1, "float32x2")
            wide[0] = T.shfl_xor(T.cast(pair, T.float32x2), 1, mask=0xFF)
            Y[2, 2 * t : 2 * t + 2] = wide[0]
            Words[t] = T.reinterpret(pair, T.int32)
            T.view(Y, (4, 8), T.bfloat16x2)[3, t] = -T.reinterpret(Words[t], T.bfloat16x2)

    x = on.randn(16, dtype=torch.bfloat16)
    y, words = on.compile(main, [1, 2])(x)
    assert torch.equal(y, torch.stack([x.abs().clamp(min=0.5), x * 3 - x, x.view(4, 2, 2).flip(1).flatten(), -x]))
    assert torch.equal(words, x.view(torch.int32))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_packed_types(on, dtype):
    @T.prim_func
    def main(X: T.Tensor((4, 64)), Packed: T.Tensor((5, 64), dtype), Y: T.Tensor((4, 64))):
        with T.Kernel(1, threads=64):
            tile, own = T.alloc_shared((4, 64), dtype), T.alloc_fragment((4, 64), dtype)
            T.copy(X, tile)
            T.copy(tile, own)
            T.copy(own, Packed[0:4, :])
            T.fill(Packed[4, :], 3)
        with T.Kernel(1):
            for i, j in T.Parallel(4, 64):
                Y[i, j] = Packed[i, j]

    x = (torch.arange(256.0).view(4, 64) - 128) / 16
    if dtype == "float4_e2m1fn":
        rounded = x.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn)
        codes, values, three = torch.from_numpy(rounded.view(np.uint8)), torch.from_numpy(rounded.astype("f4")), 5
    else:
        codes, three = (x.int() & 15).to(torch.uint8), 3
        values = (x.int() if dtype == "int4" else codes).float()
    packed, y = on.compile(main, [1, 2])(x.to(on.device))
    packed = packed.view(torch.uint8).cpu()
    assert torch.equal(packed[:4], codes[:, ::2] | codes[:, 1::2] << 4) and packed[4].eq(three * 17).all()
    assert torch.equal(y.cpu(), values)


def test_e8m0(on):
    numbers = [1.0, 1.4, 1.5, 3.0, 0.3, 2.0**-127, 0.0, 2.0**127, math.nan]

    @T.prim_func
    def main(X: T.Tensor(9), E: T.Tensor((3, 9), T.float8_e8m0fnu), Y: T.Tensor(9, T.bfloat16)):
        with T.Kernel(1, threads=1):
            for i, number in enumerate(numbers):
                E[0, i], E[1, i], E[2, i] = X[i], number, T.cast(X[i], T.float8_e8m0fnu, round="ru")
                Y[i] = E[0, i]

    e, y = (result.cpu() for result in on.compile(main, [1, 2])(on.tensor(numbers)))
    expected = torch.tensor(numbers).to(torch.float8_e8m0fnu)
    assert e.view(torch.uint8).tolist() == [expected.view(torch.uint8).tolist()] * 2 + [
        [127, 128, 128, 129, 126, 0, 0, 254, 255]
    ]
    torch.testing.assert_close(y, expected.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_directed_casts(on, dtype):
    @T.prim_func
    def main(X: T.Tensor(1024), Y: T.Tensor((3, 1024), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                for row, mode in enumerate(MODES[1:]):
                    Y[row, i] = T.cast(X[i], dtype, round=mode)

    target = T.dtype(dtype).as_torch()
    every = torch.arange(2 ** T.dtype(dtype).bits).to(torch.uint8 if "8" in dtype else torch.int16).view(target).float()
    every = every[every.isfinite() if "8" in dtype else ~every.isnan()].unique()
    x = torch.randn(1024) * 2.0 ** torch.randint(-30, 20, (1024,))
    x[:4] = torch.tensor([0, 1, 3.4e38, -3.4e38])
    up = every[torch.searchsorted(every, x).clamp(max=len(every) - 1)]
    down = every[(torch.searchsorted(every, x, right=True) - 1).clamp(min=0)]
    result = on.compile(main, -1)(x.to(on.device)).cpu().float()
    assert torch.equal(result, torch.stack([torch.where(x > 0, down, up), up, down]))


def test_other_roundings(on):
    @T.prim_func
    def main(X: T.Tensor(6), Y: T.Tensor((7, 6))):
        with T.Kernel(1):
            for i in T.Parallel(6):
                for row, mode in enumerate(MODES):
                    Y[row, i] = T.cast(X[i], T.int32, round=mode)
                Y[4, i] = T.round(X[i], "ties-away-from-zero")
                Y[5, i] = T.cast(X[i], T.float8_e4m3fn, sat=False)
                Y[6, i] = T.cast(X[i], T.float8_e5m2, sat=False)

    x = on.tensor([2.5, -2.5, 0.75, 464, 465, -61440])
    away = on.tensor([3.0, -3, 1, 464, 465, -61440])
    unsaturated = [
        on.tensor([2.5, -2.5, 0.75, 448, math.nan, math.nan]),
        on.tensor([2.5, -2.5, 0.75, 448, 448, -math.inf]),
    ]
    expected = torch.stack([x.round(), x.trunc(), x.ceil(), x.floor(), away, *unsaturated])
    torch.testing.assert_close(on.compile(main, -1)(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ieee_operations(on, dtype):
    @T.prim_func
    def main(X: T.Tensor((32, 3), dtype), Y: T.Tensor((32, 4, 7), dtype)):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            a, b, c = X[t, 0], X[t, 1], X[t, 2]
            for row, mode in enumerate(MODES):
                pairs = [function(a, b, mode) for function in (T.ieee_add, T.ieee_sub, T.ieee_mul, T.ieee_fdiv)]
                others = [T.ieee_fmaf(a, b, c, mode), T.ieee_frcp(a, mode), T.ieee_fsqrt(T.abs(a), mode)]
                for column, value in enumerate(pairs + others):
                    Y[t, row, column] = value

    def roundings(exact):
        near = np.dtype(dtype).type(float(exact))
        error = Fraction(float(near)) - exact
        up = np.nextafter(near, near.dtype.type(np.inf)) if error < 0 else near
        down = np.nextafter(near, near.dtype.type(-np.inf)) if error > 0 else near
        return [float(value) for value in (near, down if exact > 0 else up, up, down)]

    x = on.randn(32, 3, dtype=torch.float64).to(T.dtype(dtype).as_torch())
    for row, result in zip(x.tolist(), on.compile(main, -1)(x), strict=True):
        a, b, c = map(Fraction, row)
        root = Fraction(math.isqrt(int(abs(a) * 4**200)), 2**200)
        assert result.T.tolist() == [roundings(exact) for exact in (a + b, a - b, a * b, a / b, a * b + c, 1 / a, root)]
