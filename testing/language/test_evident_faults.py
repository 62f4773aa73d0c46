"""Faults that show in a program's text are refused at their line, and the right programs that resemble them run."""

import pytest
import torch

import tilelang.language as T
from tilelang.errors import LanguageError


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
