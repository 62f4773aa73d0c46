"""Roles that trade registers, and then share code."""

import pytest
import torch

import tilelang
import tilelang.language as T


@pytest.mark.parametrize("may_leave", [False, True])
def test_each_warp_group_gets_its_own_copy_of_a_shared_loop(on, may_leave):
    @T.prim_func
    def main(A: T.Tensor((3, 128, 64), "float16"), C: T.Tensor((128, 128), "float32"), Sums: T.Tensor((3, 128))):
        with T.Kernel(1, threads=384) as b:
            a, c = T.alloc_shared((128, 64), "float16"), T.alloc_fragment((128, 128), "float32")
            rows, sums = T.alloc_fragment((128, 64), "float32"), T.alloc_fragment((128,), "float32")
            t = T.get_thread_binding()
            if t < 256:
                T.set_max_nreg(232, 1)
                T.clear(c)
            else:
                T.set_max_nreg(40, 0)
            for k in T.serial(3):
                if may_leave and A[k, b, 0] > 8:
                    T.thread_return()
                if t >= 256:
                    T.copy(A[k, :, :], a)
                T.sync_threads()
                if t < 256:
                    T.gemm(a, a, c, transpose_B=True)
                T.copy(a, rows)
                T.reduce_sum(rows, sums, dim=1)
                T.copy(sums, Sums[k, :])
                T.sync_threads()
            if t < 256:
                T.copy(c, C)

    a, kernel = on.randint(-2, 3, 3, 128, 64, dtype=torch.float16), on.compile(main, [1, 2])
    c, sums = kernel(a)
    assert torch.equal(c, (a.float() @ a.float().mT).sum(0)) and torch.equal(sums, a.float().sum(2))
    assert kernel.get_kernel_source().count("wgmma_commit") == (1 if may_leave else 2)
    assert ("set_max_nreg: dropped" in kernel.explain()) == may_leave


@pytest.mark.parametrize("form", ["loop in a branch", "no loop"])
def test_ptxas_keeps_a_trade_wherever_the_roles_meet(on, form):
    """With fewer registers at launch than its warps trade, a kernel cannot be loaded."""

    @T.macro
    def step(A, k, a, c):
        if T.get_thread_binding() >= 256:
            T.copy(A[k, :, :], a)
        T.sync_threads()
        if T.get_thread_binding() < 256:
            T.gemm(a, a, c, transpose_B=True)
        T.sync_threads()

    @T.prim_func
    def main(A: T.Tensor((2, 128, 64), "float16"), count: T.int32, C: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=384) as b:
            a, c = T.alloc_shared((128, 64), "float16"), T.alloc_fragment((128, 128), "float32")
            t = T.get_thread_binding()
            if t < 256:
                T.set_max_nreg(232, 1)
                T.clear(c)
            else:
                T.set_max_nreg(40, 0)
            if form == "no loop":
                step(A, 0, a, c)
                step(A, 1, a, c)
            elif A[0, b, 0] < 8:
                for k in T.serial(count):
                    step(A, k, a, c)
            if t < 256:
                T.copy(c, C)

    a = on.randint(-2, 3, 2, 128, 64, dtype=torch.float16)
    assert torch.equal(on.compile(main, -1)(a, 2), (a.float() @ a.float().mT).sum(0))
    assert "registers: 168 a thread at launch" in tilelang.compile(main, -1, target="cuda -arch=sm_90a").explain()
