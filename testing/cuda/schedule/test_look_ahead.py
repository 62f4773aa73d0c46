"""A loop's scales and masks are loaded ahead. In a stream of gemms, lanes load them for later iterations."""

import pytest
import torch

import tilelang.language as T


@pytest.mark.parametrize("steps", [0, 1, 5, 33, 70])
def test_each_iteration_gets_its_own_scales_and_mask(on, steps):
    n = T.dynamic("n")

    @T.prim_func
    def main(
        A: T.Tensor((60, 16), T.float16),
        Rows: T.Tensor((60, n), T.float16),
        Whole: T.Tensor((n,), T.float32),
        Taken: T.Tensor((n,), T.bool),
        C: T.Tensor((60, 64), T.float32),
    ):
        with T.Kernel(1):
            a = T.alloc_shared((64, 16), T.float16)
            product, total = (T.alloc_fragment((64, 64), T.float32) for _ in range(2))
            scale = T.alloc_fragment((64,), T.float32)
            T.copy(A[0, 0], a)
            T.clear(total)
            for k in T.Pipelined(n, num_stages=2):
                for i in T.Parallel(64):
                    scale[i] = Rows[i, k] * Whole[n - 1 - k]
                if Taken[k]:
                    T.gemm(a, a, product, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += product[i, j] * scale[i]
            T.copy(total, C[0, 0])

    kernel = on.compile(main, [-1])
    a, rows = (on.randint(-2, 3, 60, columns, dtype=torch.float16) for columns in (16, steps))
    whole, taken = on.randint(-2, 3, steps, dtype=torch.float32), on.randint(0, 3, steps) > 0
    expected = (a.float() @ a.float().T) * (rows * whole.flip(0) * taken).sum(1, keepdim=True)
    assert torch.equal(kernel(a, rows, whole, taken)[:, :60], expected)
    assert "`Rows`: loaded an iteration early" in kernel.explain()
    assert "tl::shuffle(" not in kernel.get_kernel_source()


@pytest.mark.parametrize("steps", [0, 5, 33, 70])
def test_lanes_load_the_mask_of_a_stream_of_gemms(on, steps):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor((n, 64, 16), T.float16), Taken: T.Tensor((n,), T.bool), C: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 16), T.float16), T.alloc_fragment((64, 64), T.float32)
            T.clear(total)
            for k in T.Pipelined(n, num_stages=3):
                if Taken[k] and k % 8 != 7:
                    T.copy(A[k, :, :], a)
                    T.gemm(a, a, total, transpose_B=True)
            T.copy(total, C)

    kernel, a, taken = (
        on.compile(main, [-1]),
        on.randint(-2, 3, steps, 64, 16, dtype=torch.float16),
        on.randint(0, 3, steps) > 0,
    )
    chosen = a[taken & (torch.arange(steps, device=on.device) % 8 != 7)].float()
    assert torch.equal(kernel(a, taken), (chosen @ chosen.mT).sum(0))
    assert "tl::shuffle(" in kernel.get_kernel_source()
