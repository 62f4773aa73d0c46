"""The atomics of a parallel loop land in program order wherever that shows."""

import re

import pytest
import torch

import tilelang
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


@pytest.mark.parametrize("space", ["global", "shared"])
def test_one_thread_sees_all_of_an_earlier_loop_and_none_of_a_later_one(on, space):
    @T.prim_func
    def main(Count: T.Tensor((1,), "int32"), Seen: T.Tensor((2,), "int32")):
        with T.Kernel(1):
            count = Count if space == "global" else T.alloc_shared((1,), "int32")
            T.clear(count)
            if T.get_thread_binding() == 127:
                Seen[0] = T.atomic_max(count[0], 0, return_prev=True)
            for _ in T.Parallel(128):
                T.atomic_add(count[0], 1)
            if T.get_thread_binding() == 0:
                Seen[1] = T.atomic_max(count[0], 0, return_prev=True)

    assert on.compile(main, -1)(on.zeros(1, dtype=torch.int32)).tolist() == [0, 128]


def test_a_warp_may_poll_for_a_later_loop_of_other_warps(on):
    @T.prim_func
    def main(Count: T.Tensor((1,), "int32"), Seen: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256):
            if T.get_thread_binding() < 32:
                seen = T.alloc_var("int32")
                while seen < 128:
                    seen = T.atomic_add(Count[0], 0, return_prev=True)
                T.atomic_max(Seen[0], seen)
            if T.get_thread_binding() >= 128:
                for _ in T.Parallel(128):
                    T.atomic_add(Count[0], 1)

    count, seen = on.zeros(2, 1, dtype=torch.int32)
    on.compile(main)(count, seen)
    assert seen.item() == 128


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("acquire", "atom fence.acq_rel"),
        ("release", "fence.acq_rel atom"),
        ("acq_rel", "fence.acq_rel atom fence.acq_rel"),
        ("seq_cst", "membar atom fence.acq_rel"),
    ],
)
def test_a_memory_order_gets_its_fences_and_no_stronger_ones(order, expected):
    @T.prim_func
    def main(A: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=1):
            A[1] = T.atomic_add(A[0], 1, memory_order=order, return_prev=True)

    ptx = tilelang.compile(main, target="cuda -arch=sm_80").get_ptx()
    found = re.findall(r"^\s*(atom|membar|fence\.\w+)", ptx, re.MULTILINE)
    assert " ".join(found).replace("fence.sc", "membar") == expected
