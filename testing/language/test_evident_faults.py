"""Faults that show in a program's text are refused at their line, and the right programs that resemble them run."""

import pytest
import torch

import tilelang.language as T
from tilelang.errors import LanguageError, ShapeError


def kernel_of(body, blocks):
    @T.prim_func
    def main(X: T.Tensor(4, T.int32), Y: T.Tensor(4, T.int32)):
        with T.Kernel(blocks, threads=32) as b:
            T.macro(body)(X, Y, b)

    return main


def last_wins(X, Y, b):
    Y[0] = X[b]


def sums(X, Y, b):
    for i in T.Parallel(4):
        Y[i] += X[i]


@pytest.mark.parametrize("body", [last_wins, sums])
def test_blocks_that_change_one_element(on, body):
    with pytest.raises(LanguageError, match="blocks must be independent") as caught:
        on.compile(kernel_of(body, 4))
    assert "Y[" in caught.value.location.text


def guarded(X, Y, b):
    Y[0] = X[0]
    if b == 0:
        Y[1] += X[1 + b]


def left(X, Y, b):
    if b > 0:
        T.thread_return()
    Y[0] += X[0]
    Y[1] = X[1 + b]


def by_address(X, Y, b):
    own = T.make_tensor(T.int64(Y.data) + 4 * b, (1,), T.int32)
    own[0] += X[b]


@pytest.mark.parametrize("body", [guarded, left, by_address])
def test_blocks_that_only_seem_to(on, body):
    on.compile(kernel_of(body, 2))(on.tensor([1, 2, 3, 4], torch.int32), y := on.zeros(4, dtype=torch.int32))
    assert y.tolist() == [1, 2, 0, 0]


def test_an_output_holds_nothing_to_add_to(on):
    def late(X, Y, b):
        for i in T.serial(4):
            Y[i - 1] += X[i]
            Y[i] = X[i]

    with pytest.raises(LanguageError, match="allocated uninitialised") as caught:
        on.compile(kernel_of(sums, 1), -1)
    assert "Y[i] += X[i]" in caught.value.location.text
    assert on.compile(kernel_of(late, 1), -1)(on.tensor([1, 2, 3, 4], torch.int32)).tolist() == [3, 5, 7, 4]


def test_a_product_of_constants_fits_or_is_a_hash(on):
    def too_large(X, Y, b):
        Y[0] = T.int32(2**30) * 4

    def hashed(X, Y, b):
        T.fill(Y, T.int32(4) * 0x40000001)

    with pytest.raises(LanguageError, match="does not fit in int32"):
        kernel_of(too_large, 1)
    assert on.compile(kernel_of(hashed, 1), -1)(on.zeros(4, dtype=torch.int32)).tolist() == [4] * 4


@pytest.mark.parametrize(
    "value", [lambda: T.int32(2**31 - 1) + 1, lambda: -2 - T.int32(2**31 - 1), lambda: -T.int32(-(2**31))]
)
def test_a_sum_of_constants_that_overflows(value):
    def body(X, Y, b):
        Y[0] = value()

    with pytest.raises(LanguageError, match="does not fit in int32"):
        kernel_of(body, 1)


def test_sums_of_constants_that_wrap(on):
    def body(X, Y, b):
        mixed = T.int32(3) * 0x2545F491
        Y[0] = (mixed ^ (mixed >> 15)) + 0x7FFFFFFF
        Y[1] = T.uint32(2**32 - 1) + T.uint32(3)
        Y[2] = (T.int64(2**31 - 1) + 1) // 2
        Y[3] = T.ceildiv(T.int32(2**31 - 1), 4)

    mixed = 3 * 0x2545F491
    expected = [(mixed ^ (mixed >> 15)) + 0x7FFFFFFF - 2**32, 2, 2**30, 2**29]
    assert on.compile(kernel_of(body, 1), -1)(on.zeros(4, dtype=torch.int32)).tolist() == expected


def by_block(X, Y, b):
    Y[b] = X[b] // b


def by_a_named_counter(X, Y, b):
    for i in T.serial(40):
        distance = i - 20
        Y[b] += X[b] % distance


def by_an_iteration(X, Y, b):
    if b == 1:
        for i in T.Parallel(4):
            Y[i] = T.ceildiv(X[i], 3 - i)


@pytest.mark.parametrize("body", [by_block, by_a_named_counter, by_an_iteration])
def test_a_divisor_that_reaches_zero(on, body):
    with pytest.raises(LanguageError, match="division by zero") as caught:
        on.compile(kernel_of(body, 4))
    assert "X[" in caught.value.location.text


def test_a_division_by_the_counter_of_a_run_time_range(on):
    @T.prim_func
    def main(X: T.Tensor(T.dynamic("n"), T.int32)):
        with T.Kernel(X.shape[0], threads=32) as b:
            X[b] = X[b] // b

    with pytest.raises(LanguageError, match="division by zero"):
        on.compile(main)


def test_divisions_that_avoid_zero(on):
    def body(X, Y, b):
        total = T.alloc_var(T.int32, init=12 // b if b > 0 else 0)
        if b != 0 and 12 % b == 0:
            total += 100
        count = X[b]
        for _ in T.serial(count):
            total += 6 // b
        for i in T.serial(b):
            total += i // b
        for i in T.serial(40):
            if i == 2:
                break
            total += 2 // (2 - i)
        Y[b] = total

    assert on.compile(kernel_of(body, 4), -1)(on.tensor([0, 1, 1, 1], torch.int32)).tolist() == [3, 121, 112, 109]


@pytest.mark.parametrize("kept", [lambda count: count, lambda count: T.alloc_var(T.int32, init=count)])
def test_a_loop_that_is_empty_in_the_threads_that_would_overrun(on, kept):
    def body(X, Y, b):
        tile, tx = T.alloc_shared(4, T.int32), T.get_thread_binding()
        count = kept(T.if_then_else(tx < 4, 1, 0))
        for _ in T.serial(count):
            tile[tx] = X[tx]
        T.copy(tile, Y)

    assert on.compile(kernel_of(body, 1), -1)(on.tensor([1, 2, 3, 4], torch.int32)).tolist() == [1, 2, 3, 4]


def test_a_loop_whose_variable_extent_is_set_only_in_the_threads_that_fit(on):
    def body(X, Y, b):
        tile, tx, count = T.alloc_shared(4, T.int32), T.get_thread_binding(), T.alloc_var(T.int32)
        if tx < 4:
            count = 1
        for _ in T.serial(count):
            tile[tx] = X[tx]
        T.copy(tile, Y)

    assert on.compile(kernel_of(body, 1), -1)(on.tensor([1, 2, 3, 4], torch.int32)).tolist() == [1, 2, 3, 4]


def from_own_fragment(tx):
    own = T.alloc_fragment((1,), T.int32)
    own[0] = T.if_then_else(tx < 4, 1, 0)
    count = own[0]
    return T.alloc_var(T.int32, init=count)


def set_by_reference(tx):
    T.import_source("__device__ inline void set_count(int& count, int tx) { count = tx < 4; }")
    count = T.alloc_var(T.int32)
    T.evaluate(T.call_extern("void", "set_count", count, tx))
    return count


@pytest.mark.parametrize("count_in", [from_own_fragment, set_by_reference])
def test_a_loop_whose_variable_extent_follows_the_thread_by_a_hidden_way(on, count_in):
    def body(X, Y, b):
        tile, tx = T.alloc_shared(4, T.int32), T.get_thread_binding()
        for _ in T.serial(T.macro(count_in)(tx)):
            tile[tx] = X[tx]
        T.copy(tile, Y)

    assert on.compile(kernel_of(body, 1), -1)(on.tensor([1, 2, 3, 4], torch.int32)).tolist() == [1, 2, 3, 4]


def test_a_loop_whose_variable_extent_runs_out_before_an_outer_counter_overruns(on):
    def body(X, Y, b):
        tile, left = T.alloc_shared(4, T.int32), T.alloc_var(T.int32, init=4)
        for k in T.serial(8):
            for _ in T.serial(left):
                tile[k] = X[k]
            left -= 1
        T.copy(tile, Y)

    assert on.compile(kernel_of(body, 1), -1)(on.tensor([1, 2, 3, 4], torch.int32)).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("kept", [lambda count: count, lambda count: T.alloc_var(T.int32, init=count)])
def test_an_overrun_in_a_loop_whose_extent_is_loaded(on, kept):
    def body(X, Y, b):
        tile, count = T.alloc_shared(4, T.int32), kept(X[b])
        for _ in T.serial(count):
            tile[T.get_thread_binding()] = 1

    with pytest.raises(ShapeError, match="Index 31 is outside"):
        on.compile(kernel_of(body, 1))


def test_an_overrun_by_a_counter_inside_a_loop_whose_extent_is_a_variable(on):
    def body(X, Y, b):
        tile, count = T.alloc_shared(4, T.int32), T.alloc_var(T.int32, init=X[b])
        for _ in T.serial(count):
            for i in T.serial(8):
                tile[i] = 1

    with pytest.raises(ShapeError, match="Index 7 is outside"):
        on.compile(kernel_of(body, 1))


def test_a_loop_that_is_empty_in_the_parallel_iterations_that_would_overrun(on):
    def body(X, Y, b):
        tile = T.alloc_shared(4, T.int32)
        for i in T.Parallel(8):
            count = T.alloc_var(T.int32, init=T.if_then_else(i < 4, 1, 0))
            for _ in T.serial(count):
                tile[i] = X[i]
        T.copy(tile, Y)

    assert on.compile(kernel_of(body, 1), -1)(on.tensor([1, 2, 3, 4], torch.int32)).tolist() == [1, 2, 3, 4]
