"""What the launcher computes, and what CUDA text reads of the grid, must agree with the program."""

import itertools
import math

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.cuda.codegen import nvrtc
from tilelang.errors import ArgumentError, UnsupportedError


@pytest.mark.parametrize(
    ("dtype", "n", "blocks"), [("bool", 6, 1), ("uint8", 259, 3), ("int8", 130, 0), ("int8", 261, 5)]
)
def test_a_cast_in_the_grid(on, dtype, n, blocks):
    @T.prim_func
    def main(Count: T.Tensor((1,), "int32"), n: T.int32):
        with T.Kernel(T.int32(T.cast(n, dtype)), threads=1):
            T.atomic_add(Count[0], 1)

    count = on.zeros(1, dtype=torch.int32)
    on.compile(main)(count, n)
    assert count.item() == blocks


@pytest.mark.parametrize(("n", "blocks"), [(0, 3), (2, 1004), (8, 1)])
def test_a_guarded_division_before_the_launch(on, n, blocks):
    @T.prim_func
    def main(Count: T.Tensor((1,), "int32"), n: T.int32):
        if n != 0 and 8 // n > 1:
            with T.Kernel(1, threads=1):
                Count[0] = 1000
        with T.Kernel(T.if_then_else(n == 0, 3, 8 // n), threads=1):
            T.atomic_add(Count[0], 1)

    count = on.zeros(1, dtype=torch.int32)
    on.compile(main)(count, n)
    assert count.item() == blocks


def test_a_header_sees_the_programs_grid(on, tmp_path):
    (tmp_path / "row.h").write_text("__device__ int row() { return blockIdx.y; }")

    @T.prim_func
    def main(Rows: T.Tensor((8, 8), "int32")):
        with T.Kernel(8, 8, threads=32, prelude='#include "row.h"') as (x, y):
            T.use_swizzle(2)
            Rows[y, x] = T.call_extern("int32", "row")

    assert on.compile(main, -1, compile_flags=[f"-I{tmp_path}"])().tolist() == [[y] * 8 for y in range(8)]


def test_cuda_text_sees_the_programs_grid(on):
    n = T.dynamic("n")

    @T.prim_func
    def main(Rows: T.Tensor((n, 2), "int32")):
        with T.Kernel(2, n, threads=32, prelude="__device__ int row() { return blockIdx.y; }") as (x, y):
            Rows[y, x] = T.call_extern("int32", "row")

    rows = on.zeros(3, 2, dtype=torch.int32)
    on.compile(main)(rows)
    assert rows.tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("extent", "blocks"),
    [
        (lambda n: (T.uint32(n) - 6) >> 28, 15),
        (lambda n: T.uint8(T.uint8(n) * T.uint8(60)), 44),
        (lambda n: T.uint8(~T.uint8(n)) >> 4, 15),
        (lambda n: 20 + ~n, 14),
        (lambda n: T.abs(n - 9), 4),
        (lambda n: T.if_then_else(T.uint64(n) - 6 > T.uint64(n), 2, 1), 2),
    ],
)
def test_the_launchers_integers_are_the_kernels(on, extent, blocks):
    @T.prim_func
    def main(Count: T.Tensor((2,), "int32"), n: T.int32):
        with T.Kernel(T.int32(extent(n)), threads=1):
            T.atomic_add(Count[0], 1)
            T.atomic_max(Count[1], T.int32(extent(n)))

    count = on.zeros(2, dtype=torch.int32)
    on.compile(main)(count, 5)
    assert count.tolist() == [blocks, blocks]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_parameters_choose_launches(on, dtype):
    @T.prim_func
    def main(Ran: T.Tensor((4,), "int32"), a: T.dtype(dtype), b: T.dtype(dtype)):
        assert a != 7
        for place, test in enumerate([a < b, a == b, a != 0, a >= -1.5]):
            if test:
                with T.Kernel(1, threads=1):
                    Ran[place] = 1

    kernel = on.compile(main)
    for a, b in itertools.product([0.0, -0.0, 1.0, -1.5, -2.0, math.inf, -math.inf, math.nan], repeat=2):
        ran = on.zeros(4, dtype=torch.int32)
        kernel(ran, a, b)
        assert ran.tolist() == [a < b, a == b, a != 0, a >= -1.5]
    with pytest.raises(ArgumentError, match="fail its assertion"):
        kernel(ran, 7.0, 0.0)


def test_what_the_launcher_cannot_compute_is_refused_at_its_line(on):
    @T.prim_func
    def main(Y: T.Tensor((1,), "float32"), a: T.float32):
        if a * a > 2:
            with T.Kernel(1):
                Y[0] = a

    with pytest.raises(UnsupportedError, match=r"(?s)cannot be computed before the launch.*if a \* a > 2"):
        on.compile(main)


def test_a_loop_of_launches_may_count_to_an_outer_one(on):
    @T.prim_func
    def main(Count: T.Tensor((4,), "int32")):
        for outer in range(4):
            for inner in range(outer):
                with T.Kernel(1, threads=1):
                    Count[outer] += inner + 1

    count = on.zeros(4, dtype=torch.int32)
    on.compile(main)(count)
    assert count.tolist() == [0, 1, 3, 6]


def test_the_general_build_gets_the_same_arguments(on):
    size = T.dynamic("size")

    @T.prim_func
    def main(X: T.Tensor((size,), "float32"), Y: T.Tensor((2, 512), "float32"), rows: T.int32, columns: T.int32):
        with T.Kernel(1):
            T.copy(T.view(X, (rows, columns))[0, 0], Y)

    kernel = on.compile(main, [1])
    for columns in (512, 515):
        x = on.randn(2 * columns)
        assert torch.equal(kernel(x, 2, columns), x.view(2, -1)[:, :512])


def test_a_descriptor_follows_the_loop_of_launches(on):
    @T.prim_func
    def main(X: T.Tensor((12, 64), "float32"), Y: T.Tensor((3, 12, 64), "float32")):
        for step in range(3):
            with T.Kernel(1):
                top, tile = T.view(X, (4 * step + 2, 64), strides=(64, 1)), T.alloc_shared((4, 64), "float32")
                for k in T.Pipelined(3, num_stages=2):
                    T.copy(top[4 * k, 0], tile)
                    T.copy(tile, Y[step, 4 * k, 0])

    x, kernel = on.randn(12, 64), on.compile(main, [1])
    assert "tma_fetch" in kernel.get_kernel_source()
    for step, got in enumerate(kernel(x)):
        assert torch.equal(got[: 4 * step + 2], x[: 4 * step + 2]) and not got[4 * step + 2 :].any()


def test_a_stride_is_checked_for_each_launch_of_a_loop(on):
    @T.prim_func
    def main(X: T.Tensor((2048,), "float32"), Y: T.Tensor((3, 2, 512), "float32")):
        for step in range(3):
            with T.Kernel(1):
                T.copy(T.view(X, (2, 512), strides=(512 + step, 1)), Y[step, :, :])

    x = on.randn(2048)
    want = torch.stack([x.as_strided((2, 512), (512 + step, 1)) for step in range(3)])
    assert torch.equal(on.compile(main, [1])(x), want)


def test_the_sizes_of_a_skipped_launch_may_divide_by_zero(on):
    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), Y: T.Tensor((4, 64), "float32"), rows: T.int32):
        if rows > 0:
            with T.Kernel(1):
                matrix, tile = T.view(X, (rows, 256 // rows)), T.alloc_shared((2, 64), "float32")
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(matrix[2 * k, 0], tile)
                    T.copy(tile, Y[2 * k, 0])

    x, y, kernel = on.randn(256), on.zeros(4, 64), on.compile(main)
    kernel(x, y, 0)
    assert not y.any()
    kernel(x, y, 4)
    assert torch.equal(y, x.view(4, 64))


def test_the_launcher_refuses_what_would_wrap(on):
    @T.prim_func
    def main(Y: T.Tensor((1,), "int32"), a: T.int64, b: T.int64, c: T.uint64):
        if a * b > 5 or a // (b + 1) > 5 or c // 3 > 5:
            with T.Kernel(1, threads=1):
                Y[0] = 1

    kernel, y = on.compile(main), on.zeros(1, dtype=torch.int32)
    for arguments in ((2**32, 2**32, 0), (-(2**63), -2, 0), (1, 1, 2**63)):
        with pytest.raises(ArgumentError, match="overflows its type"):
            kernel(y, *arguments)
    kernel(y, 2**31, 2**31, 0)
    assert y.item() == 1


def test_a_derived_size_must_fit_its_type(on):
    n, stride = T.dynamic("n, stride")

    @T.prim_func
    def main(X: T.StridedTensor((n + 8,), (stride,), "int32"), Y: T.Tensor((1,), "int64")):
        with T.Kernel(1, threads=1):
            Y[0] = X.shape[0] + X[0]

    kernel, x = on.compile(main, 1), on.zeros(1, dtype=torch.int32)
    assert kernel(x.expand(2**31 - 1)).item() == 2**31 - 1
    with pytest.raises(ArgumentError, match="overflows its type"):
        kernel(x.expand(2**31 + 1))


def test_the_headers_add_no_device_variables():
    @T.prim_func
    def main(X: T.Tensor((64,), "bfloat16"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                T.atomic_add(Y[i], T.cast(T.exp(T.max(X[i], 0)), "int32"))

    source = tilelang.lower(main, "cuda -arch=sm_90a").kernel_source
    assert b".nv.global" not in nvrtc.compile_source(source, "sm_90a", []).cubin
