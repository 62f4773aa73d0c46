"""The lazy and the eager style, and the parameters of both."""

import pytest
import torch
import tvm

import tilelang
import tilelang.language as T
from tilelang.errors import ArgumentError, CompileError


def test_lazy_functions_are_cached_on_their_arguments(on):
    @tilelang.jit(out_idx=[1, -1], target=on.target)
    def split(n, dtype=T.float32):
        @T.prim_func
        def main(X: T.Tensor(n, dtype), Twice: T.Tensor[(n,), dtype], Half: T.Tensor((n,), dtype)):
            with T.Kernel(n, threads=1) as (b,):
                Twice[b] = X[b] * 2
                Half[b] = X[b] / 2

        return main

    x = on.randn(5)
    twice, half = split(5)(x)
    assert torch.equal(twice, x * 2) and torch.equal(half, x / 2)
    assert split(5) is split(5)
    assert isinstance(split.get_tir(7), tvm.tirx.PrimFunc)


def test_eager_functions_rebuild_for_constants_only(on):
    builds = []

    @tilelang.jit(target=on.target)
    def scale(X, s: T.float32, tile: int = 32):
        rows, n = T.dynamic("rows"), T.const("n")
        X: T.Tensor((rows, n), T.float16)
        Y = T.empty((rows, n), T.float16)
        builds.append(n)
        with T.Kernel(T.ceildiv(n, tile), rows) as (b, row):
            for i in T.Parallel(tile):
                Y[row, b * tile + i] = X[row, b * tile + i] * s
        return Y

    for shape, s in (((2, 40), 0.5), ((3, 40), 3.0), ((1, 7), 2)):
        x = on.randn(*shape, dtype=torch.float16)
        assert torch.equal(scale(x, s), (x.float() * s).half())
    assert builds == [40, 7]
    assert torch.equal(scale.compile(n=7)(x, 4.0), x * 4)
    with pytest.raises(ArgumentError, match="X"):
        scale(x.float(), 1.0)


def test_an_untouched_tensor_may_be_none(on):
    @tilelang.jit(target=on.target)
    def shift(X, Bias, has_bias):
        n = T.dynamic("n")
        Bias: T.Tensor((n,), T.float32)
        X: T.Tensor((n,), T.float32)
        Y = T.empty(n)
        Z = T.empty(n, dtype=T.int32)
        with T.Kernel(n, threads=1) as b:
            Y[b] = X[b] + (Bias[b] if has_bias else 1)
            Z[b] = b
        return Z, Y

    x = on.randn(3)
    assert torch.equal(shift(x, None, False)[1], x + 1)
    positions, y = shift(x, x, True)
    assert torch.equal(y, x + x) and positions.tolist() == [0, 1, 2]


def test_eager_outputs_are_returned():
    @tilelang.jit(target="sim")
    def forgets(X: T.Tensor(4)):
        Y = T.empty(4)
        with T.Kernel(1):
            T.copy(X, Y)

    with pytest.raises(CompileError, match=r"must return every tensor made by T\.empty"):
        forgets(torch.zeros(4))
    with pytest.raises(CompileError, match="no out_idx"):
        tilelang.jit(out_idx=-1)(forgets.func)


def test_strides_pointers_workspaces_and_several_launches(on):
    rows, pitch = T.dynamic("rows pitch")

    @T.prim_func
    def main(X: T.StridedTensor((rows, 8), (pitch, 1)), Table: T.Tensor(1, T.ptr), Y: T.Tensor((rows, 8))):
        doubled = T.alloc_global((rows, 8), T.float32)
        with T.Kernel(rows, threads=(4, 2)) as row:
            column = T.get_thread_binding(1) * 4 + T.get_thread_binding(0)
            doubled[row, column] = X[row, column] * 2
        with T.Kernel(rows, threads=8) as row:
            Bias = T.make_tensor(Table[0], (8,), T.float32)
            for j in T.Parallel(8):
                Y[row, j] = doubled[rows - 1 - row, j] + Bias[j]

    x, bias = on.randn(3, 11)[:, 2:10], on.randn(8)
    result = on.compile(main, -1)(x, on.tensor([bias.data_ptr()], torch.int64))
    assert torch.equal(result, x.flip(0) * 2 + bias)


def test_points_slices_and_guards(on):
    @T.prim_func
    def main(A: T.Tensor((2, 5, 3, 8)), Picks: T.Tensor(4, T.int32), Y: T.Tensor((5, 4, 8))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((4, 8), T.float32)
            T.copy(A[1, 2, 0, 0], tile)
            T.copy(tile, Y[0, 0, 0])
            T.copy(A[1, 3:7, 2, :], tile)
            T.copy(tile, Y[1, :, :])
            for i, j in T.Parallel(4, 8):
                Y[2, i, j] = A[0, Picks[i], -1, j]
            T.fill(tile, 2)
            T.clear(tile[1:3, 0:4])
            T.copy(A[0, 0, 0, ::2], tile[3, 4:])
            T.copy(tile, Y[3, :, :])
            T.clear(Y[4, :, :])
            T.sync_threads()
            if T.get_thread_binding() == 0:
                Y[4, 0, 0:4] = A[0, 0, 1, 4:8]

    a = on.randn(2, 5, 3, 8)
    expected = on.zeros(5, 4, 8)
    expected[0, :3], expected[1, :2] = a[1, 2], a[1, 3:, 2]
    expected[2, 0], expected[2, 3] = a[0, 4, 2], a[0, 0, 2]
    expected[3] = 2
    expected[3, 1:3, :4], expected[3, 3, 4:], expected[4, 0, :4] = 0, a[0, 0, 0, ::2], a[0, 0, 1, 4:]
    assert torch.equal(on.compile(main, -1)(a, on.tensor([4, 5, -1, 0], torch.int32)), expected)


def test_persistent_visits_each_tile_once(on):
    @T.prim_func
    def main(Visits: T.Tensor((3, 11), T.int32)):
        with T.Kernel(4, threads=1) as block:
            for i, j in T.Persistent([3, 11], 4, block, group_size=4):
                T.atomic_add(Visits[i, j], 1)

    visits = on.zeros(3, 11, dtype=torch.int32)
    on.compile(main)(visits)
    assert visits.eq(1).all()
