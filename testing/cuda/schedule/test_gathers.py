"""A producer warp group gathers the operands that TMA cannot load."""

import re

import pytest
import torch
import torch.nn.functional as F

import tilelang.language as T

H = "float16"


def routed(rows, threads, stages):
    @T.prim_func
    def main(
        X: T.Tensor((50, 320), H),
        Picks: T.Tensor((rows,), "int32"),
        W: T.Tensor((128, 320), H),
        Y: T.Tensor((rows, 128), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, threads // 2), threads=threads) as y:
            a, b = T.alloc_shared((threads // 2, 64), H), T.alloc_shared((128, 64), H)
            acc = T.alloc_fragment((threads // 2, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(5, num_stages=stages):
                for i, j in T.Parallel(threads // 2, 64):
                    a[i, j] = X[Picks[y * (threads // 2) + i], k * 64 + j]
                T.copy(W[0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, Y[y * (threads // 2), 0])

    return main


@pytest.mark.parametrize(("rows", "threads", "stages"), [(T.dynamic("rows"), 128, 2), (500, 256, 4)])
def test_rows_by_a_table(on, rows, threads, stages):
    x, w = (on.randint(-2, 3, count, 320, dtype=torch.float16) for count in (50, 128))
    picks, kernel = on.randint(-1, 51, 500), on.compile(routed(rows, threads, stages), [3])
    text, expected = kernel.explain(), F.pad(x, (0, 0, 0, 1))[picks].float() @ w.float().T
    stages = 5 if isinstance(rows, int) else stages  # A block that is alone gets a stage for each step.
    assert f"gathered by a producer warp group, {stages} stages" in text and "in flight across iterations" in text
    assert ("multicast to a pair" in text and "on persistent blocks" in text) == (threads == 128)
    assert torch.equal(kernel(x, picks, w), expected)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    assert torch.equal(kernel(shifted, picks, w), expected)


def test_the_greatest_integer_marks_no_row(on):
    x, w = (on.randint(-2, 3, count, 320, dtype=torch.float16) for count in (50, 128))
    result = on.compile(routed(64, 128, 2), [3])(x, on.tensor([2**31 - 1] * 63 + [7], torch.int32), w)
    assert not result[:63].any() and torch.equal(result[63], w.float() @ x[7].float())


def test_the_switch(on):
    kernel = on.compile(routed(500, 128, 3), pass_configs={"tl.disable_gathering_producer": True})
    assert "gathered" not in kernel.explain() and "started ahead, in 3 stages" in kernel.explain()


def test_two_gathered_operands_whose_rows_end_within_a_vector(on):
    @T.prim_func
    def main(
        X: T.StridedTensor((40, 100), (104, 1), H), Picks: T.Tensor((2, 64), "int32"), Y: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), H), T.alloc_shared((64, 32), H)
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                for side, tile in ((0, a), (1, b)):
                    for i, j in T.Parallel(64, 32):
                        tile[i, j] = X[Picks[side, i], k * 32 + j]
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, Y)

    x, picks = on.randint(-2, 3, 40, 104, dtype=torch.float16)[:, :100], on.randint(0, 40, 2, 64)
    kernel = on.compile(main, [2])
    assert kernel.explain().count("gathered by") and torch.equal(
        kernel(x, picks), x[picks[0]].float() @ x[picks[1]].float().T
    )


def test_only_the_warp_that_fetches_waits_for_a_ring_of_tma(on):
    """Nothing waits for the other warps there, so one that fell two phases behind would wait for ever."""

    @T.prim_func
    def main(X: T.Tensor((64, 256), H), Picks: T.Tensor((64,), "int32"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), H), T.alloc_shared((64, 32), H)
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                for i, j in T.Parallel(64, 32):
                    a[i, j] = X[Picks[i], k * 32 + j]
                T.gemm(a, a, acc, transpose_B=True)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(X[0, k * 32], b)
                T.gemm(b, b, acc, transpose_B=True)
            T.copy(acc, Y)

    x, picks, kernel = on.randint(-2, 3, 64, 256, dtype=torch.float16), on.randint(0, 64, 64), on.compile(main, [2])
    some = x[picks, :64].float()
    assert re.search(r"if \(warp < 5\) {\s+tl::mbarrier_wait\(b_empty", kernel.get_kernel_source())
    assert "gathered by" in kernel.explain() and "TMA from a producer" in kernel.explain()
    assert torch.equal(kernel(x, picks), some @ some.T + x.float() @ x.float().T)
