"""What the launcher computes, and what CUDA text reads of the grid, must agree with the program."""

import pytest
import torch

import tilelang.language as T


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


def test_cuda_text_sees_the_programs_grid(on):
    n = T.dynamic("n")

    @T.prim_func
    def main(Rows: T.Tensor((n, 2), "int32")):
        with T.Kernel(2, n, threads=32, prelude="__device__ int row() { return blockIdx.y; }") as (x, y):
            Rows[y, x] = T.call_extern("int32", "row")

    rows = on.zeros(3, 2, dtype=torch.int32)
    on.compile(main)(rows)
    assert rows.tolist() == [[0, 0], [1, 1], [2, 2]]
