"""A row that is too long for one block's registers is spread over a cluster."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import ArgumentError

N = 40960
F32 = "float32"


def normalised(width=N):
    @T.prim_func
    def main(X: T.Tensor((2, width - 7), F32), Y: T.Tensor((2, width - 7), F32), Totals: T.Tensor((2,), F32)):
        with T.Kernel(2, threads=256) as row:
            v, r = T.alloc_fragment((1, width), F32), T.alloc_fragment((1,), F32)
            for i, j in T.Parallel(1, width):
                v[i, j] = T.if_then_else(j < width - 7, X[row, j], -T.infinity(F32))
            T.reduce_max(v, r, dim=1)
            for i, j in T.Parallel(1, width):
                v[i, j] = T.exp(v[i, j] - r[i])
            T.reduce_sum(v, r, dim=1)
            for i, j in T.Parallel(1, width):
                v[i, j] /= r[i]
            T.copy(v, Y[row, 0])
            T.atomic_add(Totals[row : row + 1], r)

    return main


def test_a_long_softmax(on):
    x, y, totals = on.randn(2, N - 7), on.zeros(2, N - 7), on.zeros(2)
    kernel = on.compile(normalised())
    kernel(x, y, totals)
    assert "`v`: spread over a cluster of 4 blocks" in kernel.explain()
    torch.testing.assert_close(y, x.softmax(1), rtol=1e-5, atol=0)
    torch.testing.assert_close(totals, (x - x.amax(1, True)).exp().sum(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_scan_rounds_once(on, reverse):
    @T.prim_func
    def main(X: T.Tensor((2, 2 * N), "float16"), Y: T.Tensor((2, 2 * N), "float16")):
        with T.Kernel(2, threads=1024) as row:
            v = T.alloc_fragment((2 * N,), "float16")
            T.copy(X[row, :], v)
            T.cumsum(v, reverse=reverse)
            T.copy(v, Y[row, :])

    x, kernel = on.randint(0, 2, 2, 2 * N, dtype=torch.float16), on.compile(main, [1])
    expected = x.flip(1).float().cumsum(1).flip(1) if reverse else x.float().cumsum(1)
    assert "spread over a cluster" in kernel.explain() and torch.equal(kernel(x), expected.half())


@pytest.mark.parametrize("hop", [N // 2, N])
def test_frames_that_overlap_in_a_tensor_stay_in_one_block(on, hop):
    @T.prim_func
    def main(X: T.Tensor((N,), F32), Y: T.Tensor((N + hop,), F32)):
        with T.Kernel(1, threads=256):
            v = T.alloc_fragment((N,), F32)
            T.copy(X, v)
            for frame in T.serial(2):
                T.copy(v, Y[frame * hop])

    x, kernel = on.randn(N), on.compile(main, [1])
    assert torch.equal(kernel(x), torch.cat([x[:hop], x]))
    assert ("spread over a cluster" in kernel.explain()) == (hop == N)


def test_a_scan_of_some_rows_leaves_the_others(on):
    @T.prim_func
    def main(X: T.Tensor((2, N // 2), F32), Y: T.Tensor((2, N // 2), F32), rows: T.int32):
        with T.Kernel(1, threads=256):
            v = T.alloc_fragment((2, N // 2), F32)
            T.copy(X, v)
            T.cumsum(v[0:rows, :], Y[0:rows, :], dim=1)

    x, y = on.randint(0, 2, 2, N // 2, dtype=torch.float32), on.zeros(2, N // 2)
    on.compile(main)(x, y, 1)
    assert torch.equal(y[0], x[0].cumsum(0)) and not y[1].any()


def test_totals_that_do_not_fit_are_not_exchanged():
    @T.prim_func
    def main(X: T.Tensor((16, 16, 16, 16), F32), Y: T.Tensor((4, 16, 16, 16), F32)):
        with T.Kernel(1, threads=1024):
            v = T.alloc_fragment((16, 16, 16, 16), F32)
            T.copy(X, v)
            for row, reduce in enumerate([T.reduce_sum, T.reduce_max, T.reduce_min, T.reduce_absmax]):
                reduce(v, Y[row, :, :, :], dim=0)

    assert "in one block, as shared memory is short" in str(tilelang.lower(main, "sim").decisions)


def test_the_switch_and_the_reason():
    def decisions(func, **configs):
        return str(tilelang.lower(func, "sim", pass_configs=configs).decisions)

    assert "a cluster" not in decisions(normalised(), **{"tl.disable_cluster_tiles": True})
    assert "`v`: in one block, as its long dim cannot be cut" in decisions(normalised(N + 1))


def test_a_scan_that_needs_its_cluster_is_exported_without_a_build_for_overlap(on, tmp_path):
    @T.prim_func
    def main(X: T.Tensor((2 * N,), F32), Y: T.Tensor((2 * N,), F32)):
        with T.Kernel(1):
            v = T.alloc_fragment((2 * N,), F32)
            T.copy(X, v)
            T.cumsum(v)
            T.copy(v, Y)

    tilelang.compile(main, target="cuda -arch=sm_90a").export(tmp_path / "scan.tlk")
    kernel, y = tilelang.load(tmp_path / "scan.tlk", target=on.target), on.zeros(2 * N)
    values = on.randint(0, 2, 2 * N + 1, dtype=torch.float32)
    for x in (values[:-1], values[1:]):
        kernel(x, y)
        assert torch.equal(y, x.cumsum(0))
    with pytest.raises(ArgumentError, match="no build for tensors that overlap"):
        kernel(y, y)
