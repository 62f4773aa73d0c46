"""The simulator's checks of what a program promises: the laws of a scan's function, and a CUDA function's accesses."""

import math

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import SimulationError


def combined(function, identity, *tensors, reduces=False, reverse=False):
    """The last field of a scan or a reduction of one or two tensors along their rows."""
    first, last = tensors[0], tensors[-1]
    shape, is_pair = tuple(first.shape), len(tensors) > 1

    @T.prim_func
    def main(A: T.Tensor(shape, first.dtype), B: T.Tensor(shape, last.dtype), Y: T.Tensor(shape, last.dtype)):
        with T.Kernel(1, threads=64):
            src = (A, B) if is_pair else B
            if reduces:
                T.associative_reduce(function, identity, src, (None, Y[:, 0]) if is_pair else Y[:, 0], dim=1)
            else:
                T.associative_scan(function, identity, src, (None, Y) if is_pair else Y, dim=1, reverse=reverse)

    tilelang.compile(main, target="sim")(first, last, y := torch.zeros_like(last))
    return y[:, 0] if reduces else y


def online_softmax(a, b):
    peak = T.max(a[0], b[0])
    return peak, a[1] * T.exp(a[0] - peak) + b[1] * T.exp(b[0] - peak)


def saturating(a, b):
    return T.max(T.min(a + b, 30), -30)


@pytest.mark.parametrize(
    ("function", "identity", "dtype", "reduces", "fault"),
    [
        (lambda a, b: a + b, 1, torch.float32, False, "identity"),
        (lambda a, b: T.max(a, b), 0, torch.int64, True, "identity"),
        (lambda a, b: a - b, 0, torch.int32, False, "identity"),
        (lambda a, b: a + b + a * b * b, 0, torch.float64, True, "associative"),
        (saturating, 0, torch.int32, False, "associative"),  # No three elements reach the bound, but a prefix does.
    ],
)
def test_a_function_that_breaks_a_law(function, identity, dtype, reduces, fault):
    with pytest.raises(SimulationError, match=f"(?s){fault}.*T.associative_"):
        combined(function, identity, torch.randint(-5, 8, (3, 101)).to(dtype), reduces=reduces)


def test_laws_of_pairs():
    a, b = torch.rand(2, 70), torch.randn(2, 70)
    with pytest.raises(SimulationError, match=r"associative, but for a = \(.*, .*\)"):
        combined(lambda x, y: (x[0] * y[0], y[0] * y[0] * x[1] + y[1] + x[1] * y[1]), (1, 0), a, b)
    with pytest.raises(SimulationError, match=r"combining \(-inf, 0\) and \(-inf, 0\) gives \(-inf, -?nan\)"):
        combined(online_softmax, (-math.inf, 0), b, torch.ones_like(b))


def test_lawful_functions_on_hard_data():
    x = torch.randn(4, 256) * 10.0 ** torch.randint(-6, 7, (4, 256))
    x[:, 1::4] = -x[:, ::4]
    assert combined(lambda a, b: a + b, 0, x).isfinite().all()
    assert combined(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (1, 0), x.roll(1, 0), x).shape == x.shape
    logs = combined(lambda a, b: T.max(a, b) + T.log(1 + T.exp(-T.abs(a - b))), -1e30, x)
    torch.testing.assert_close(logs, x.logcumsumexp(1), atol=1e-4, rtol=1e-5)
    sums = combined(online_softmax, (-math.inf, 0), x, torch.ones_like(x), reduces=True)
    torch.testing.assert_close(sums, (x - x.amax(1, True)).exp().sum(1))
    sums = combined(online_softmax, (-3e38, 0), x, torch.ones_like(x))
    torch.testing.assert_close(sums[:, -1], (x - x.amax(1, True)).exp().sum(1))


def test_lawful_functions_that_choose():
    x, places = torch.randint(-3, 3, (3, 70)).float(), torch.arange(70, dtype=torch.int32).repeat(3, 1)
    x[:, 5:9] = -math.inf
    best = combined(lambda a, b: b if b[0] > a[0] else a, (-math.inf, -1), x, places, reduces=True)
    assert torch.equal(best, x.argmax(1).int())
    flags, ones = places % 7 == 6, torch.ones_like(places)
    sums = combined(lambda a, b: (a[0] | b[0], b[1] if b[0] else a[1] + b[1]), (False, 0), flags, ones, reverse=True)
    assert torch.equal(sums, 7 - places % 7)


PRELUDE = """
__device__ const float table[] = {1, 2};
__device__ float get(const float* from, int at) { return from[at] * table[threadIdx.x % 2]; }
__device__ void put(float* to, int at) { to[at] = 5; }
__device__ void follow(const long* addresses, float* near) { near[0] = *(float*)addresses[0]; }
__device__ void reach(long address, const float* near) { *(float*)address = near[0]; }
"""


def test_a_cuda_function_stays_within_its_buffers():
    @T.prim_func
    def main(X: T.Tensor(8, "float32"), Y: T.Tensor(8, "float32"), P: T.Tensor(1, "int64"), case: T.int32, at: T.int32):
        with T.Kernel(1, threads=1, prelude=PRELUDE):
            tile, after = T.alloc_shared(8, "float32"), T.alloc_shared(8, "float32")
            T.copy(X, tile), T.copy(X, after)
            if case == 0:
                Y[0] = T.call_extern("float32", "get", T.access_ptr(X, "r"), at)
            elif case == 1:
                T.call_extern("handle", "put", T.access_ptr(tile, "w"), at)
            elif case == 2:
                T.call_extern("handle", "put", T.access_ptr(Y, "r"), at)
            elif case == 3:
                T.call_extern("handle", "follow", T.access_ptr(P, "r"), T.access_ptr(Y, "w"))
            else:
                T.call_extern("handle", "reach", P[0], T.access_ptr(X, "r"))
            Y[1] = tile[7] + after[0]

    kernel, x, y, other = tilelang.compile(main, target="sim"), torch.arange(8.0), torch.zeros(8), torch.full((1,), 9.0)
    tensors = x, y, torch.tensor([other.data_ptr()])
    for case, first, second in (0, 7, 7), (1, 7, 5), (3, 9, 7), (4, 9, 7):
        kernel(*tensors, case, 7)
        assert y[:2].tolist() == [first, second]
    assert other.item() == 0
    for case, at, report in [
        (0, 8, "Out-of-bounds read of a global tensor by a CUDA function: byte 32 of 32.*get"),
        (0, -1, "byte -4 of 32"),
        (1, 8, "Out-of-bounds write of `tile`.*put"),
        (2, 0, 'declared "r".*put'),
    ]:
        with pytest.raises(SimulationError, match="(?s)" + report):
            kernel(*tensors, case, at)
