"""Idioms of hand-written kernels: helper objects, backward loops over a sequence, and unsigned offsets."""

import gc
import warnings

import pytest
import torch

import tilelang.language as T
from tilelang import tile
from tilelang.errors import DTypeError, LanguageError, TileLangWarning

INPUT = [3, 1, 4, -1, 5, 9, 2, 6]


def kernel_of(body, results=1, threads=1):
    @T.prim_func
    def main(X: T.Tensor(len(INPUT), T.int32), Y: T.Tensor(results, T.int32)):
        with T.Kernel(1, threads=threads):
            T.macro(body)(X, Y)

    return main


def run(on, body, results, threads=1):
    with warnings.catch_warnings():
        warnings.simplefilter("error", TileLangWarning)
        kernel = kernel_of(body, results, threads)
    return on.compile(kernel, -1)(on.tensor(INPUT, torch.int32)).tolist()


class Tally:
    def __init__(self):
        self.count = T.alloc_var(T.int32)
        self.totals = [T.alloc_var(T.int32)]

    def add(self, value):
        self.count += 1
        self.totals[0] += value * self.count


def successor(value):
    value += 1
    return value


def test_a_plain_function_updates_the_variables_that_it_does_not_own(on):
    def body(X, Y):
        tally, mask = Tally(), T.alloc_var(T.int32)

        def mark(bit):
            nonlocal mask
            mask |= 1 << bit

        for i in range(8):
            if X[i] > 3:
                tally.add(X[i])
                mark(i)
        Y[0] = successor(mask)
        Y[1], Y[2], Y[3] = mask, tally.count, tally.totals[0]

    assert run(on, body, 4) == [0b10110101, 0b10110100, 4, 4 + 2 * 5 + 3 * 9 + 4 * 6]


def test_reversed_loops_with_run_time_bounds(on):
    def body(X, Y):
        T.clear(Y)
        for i in reversed(range(X[2])):
            Y[0] = Y[0] * 10 + i
        for i in reversed(T.Pipelined(X[1], X[2], num_stages=2)):
            Y[1] = Y[1] * 10 + i
        for i in reversed(range(X[5], X[1], -3)):
            Y[2] = Y[2] * 10 + i
        for i in reversed(range(X[3])):
            Y[3] = i + 100
        for i in reversed(range(2)):
            Y[4] = Y[4] * 10 + [7, 8][i]

    assert run(on, body, 5) == [3210, 321, 369, 0, 87]


def test_a_reversed_nest_carries_its_values(on):
    @tile.kernel(target=on.target)
    def digits(X, Y):
        for _ in tile.parallel(1):
            total = tile.zeros((1,), "int32")
            for i in reversed(range(X[1], X[2])):
                total = total * 10 + i
            Y((0,), (1,)).store(total)

    y = on.zeros(1, dtype=torch.int32)
    digits(on.tensor(INPUT, torch.int32), y)
    assert y.tolist() == [321]


def test_divmod_and_a_choice_of_tuples(on):
    def body(X, Y):
        Y[0], Y[1] = divmod(X[3], 4)
        Y[2], Y[3] = divmod(14, X[0])
        X[0], X[1] = (X[0], X[1]) if X[0] < X[1] else (X[1], X[0])
        Y[4], Y[5] = X[0], X[1]

    def uneven(X, Y):
        Y[0] = (1, 2) if X[0] else 3

    assert run(on, body, 6) == [-1, 3, 4, 2, 1, 3]
    with pytest.raises(DTypeError, match="two tuples of one length"):
        kernel_of(uneven)


@pytest.mark.parametrize("threads", [32, 8])
def test_a_warp_sum_of_conditions_counts_them(on, threads):
    def body(X, Y):
        Y[T.get_thread_binding()] = T.warp_reduce_sum(X[T.get_thread_binding()] > 3)

    assert run(on, body, 1, threads) == [4]


@pytest.mark.parametrize("dtype", [torch.uint32, torch.uint64])
def test_a_slice_at_an_unsigned_offset_has_a_static_shape(on, dtype):
    @T.prim_func
    def main(X: T.Tensor((32, 8)), Starts: T.Tensor(2, dtype), Y: T.Tensor((2, 8))):
        with T.Kernel(2) as b:
            start = Starts[b]
            T.reduce_sum(X[start + b * 4 : start + (b + 1) * 4, :], Y[b, :], dim=0)
            T.reduce_sum(X[start * 4 : (start + 1) * 4, :], Y[b, :], dim=0, clear=False)

    x = on.randn(32, 8)
    y = on.compile(main, -1)(x, on.tensor([3, 5], dtype))
    torch.testing.assert_close(y, torch.stack([x[3:7] + x[12:16], x[9:13] + x[20:24]]).sum(1))


def test_a_plain_function_changes_its_own_list_and_not_the_callers_variable(on):
    def shifted(row, column):
        place = [row, column]
        place[0] += 2
        return place[0] * 10 + place[1]

    def body(X, Y):
        row = T.alloc_var(T.int32, X[0])
        Y[0] = shifted(row, 1)
        Y[1] = row

    assert run(on, body, 2) == [51, 3]


def test_a_comprehension_goes_over_every_index_of_a_loop(on):
    def body(X, Y):
        Y[0], Y[1] = sum(X[i] for i in T.serial(8)), sum([X[i] for i in T.unroll(1, 8, 2) if i != 3])
        Y[2] = sum(X[i] * j for i, j in T.grid(2, 3))

    assert run(on, body, 3) == [29, 16, 12]
    with pytest.raises(LanguageError, match="comprehension cannot go over a run-time loop"):
        kernel_of(_sums_a_run_time_count)


def _sums_a_run_time_count(X, Y):
    Y[0] = sum(1 for _ in T.serial(X[0]))


def test_no_collection_interrupts_a_kernels_body():
    states = []

    @T.prim_func
    def main(X: T.Tensor((1,))):
        states.append(gc.isenabled())
        with T.Kernel(1):
            X[0] = 1

    assert states == [False] and gc.isenabled()
