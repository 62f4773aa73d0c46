"""Atomics of successive parallel loops land in program order wherever that shows."""

import pytest
import torch

import tilelang.language as T


@pytest.mark.parametrize("first", ["max", "add"])
def test_only_one_operator_may_land_in_any_order(on, first):
    @T.prim_func
    def main(A: T.Tensor((128,), "int32"), B: T.Tensor((128,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(128):
                getattr(T, f"atomic_{first}")(B[i], A[i])
            for i in T.Parallel(128):
                T.atomic_add(B[127 - i], 100)

    kernel, a, b = on.compile(main), on.randint(1, 9, 128), on.zeros(128, dtype=torch.int32)
    kernel(a, b)
    assert torch.equal(b, a + 100)
    assert ("sync_threads" in kernel.get_kernel_source()) == (first == "max")


def test_an_old_value_includes_every_earlier_loop(on):
    @T.prim_func
    def main(Tickets: T.Tensor((128,), "int32")):
        with T.Kernel(1):
            count = T.alloc_shared((1,), "int32")
            T.clear(count)
            for _ in T.Parallel(128):
                T.atomic_add(count[0], 1)
            for i in T.Parallel(128):
                Tickets[i] = T.atomic_add(count[0], 1, return_prev=True)

    assert on.compile(main, -1)().sort().values.tolist() == list(range(128, 256))
