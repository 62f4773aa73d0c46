"""Names, containers and operators mean in a kernel what they mean in Python, or the kernel is refused."""

import pytest
import torch

import tilelang.language as T
from tilelang.errors import LanguageError, TileLangWarning

INPUT = [3, -7, 0, 12]


def kernel_of(body, results=1):
    """`body(X, Y)` in one thread."""

    @T.prim_func
    def main(X: T.Tensor(len(INPUT), T.int32), Y: T.Tensor(results, T.int32)):
        with T.Kernel(1, threads=1):
            T.macro(body)(X, Y)

    return main


def run(on, body, results):
    return on.compile(kernel_of(body, results), -1)(on.tensor(INPUT, torch.int32)).tolist()


def on_both_sides(X, Y):
    if X[0] > 0:  # noqa: SIM108
        sign = 1
    else:
        sign = -1
    Y[0] = sign


def buffers_on_both_sides(X, Y):
    if X[0] > 0:  # noqa: SIM108
        target = X
    else:
        target = Y
    target[0] = 1


def set_and_reset(X, Y):
    flag = 0
    if X[0] > 0:
        flag = 1
    if X[1] > 0:
        flag = 0
    Y[0] = flag


def set_again_further_in(X, Y):
    flag = 0
    if X[1] > 0:
        flag = 1
        if X[0] > 0:
            flag = 1
    Y[0] = flag


def read_on_a_later_else_side(X, Y):
    flag = 0
    if X[0] > 0:
        flag = 1
    if X[1] > 0:
        flag = 2
    else:
        Y[0] = flag


def set_in_a_loop_that_may_be_empty(X, Y):
    for _ in range(2):
        width = 1
    for _ in range(X[2]):
        width = 2
    Y[0] = width


@pytest.mark.parametrize(
    "body",
    [
        on_both_sides,
        buffers_on_both_sides,
        set_and_reset,
        set_again_further_in,
        read_on_a_later_else_side,
        set_in_a_loop_that_may_be_empty,
    ],
)
def test_a_python_value_that_depends_on_the_path_is_refused(body):
    with pytest.raises(LanguageError, match="was bound inside a run-time"):
        kernel_of(body)


def test_a_python_value_that_is_the_same_on_all_paths_can_be_read(on):
    def body(X, Y):
        if X[0] > 0:  # noqa: SIM108
            shape = (len(X), 2)
        else:
            shape = (len(X), 2)
        for _ in range(2):
            width = 8
        for _ in range(2):
            width = 16
        side = 5
        if X[0] < 0:
            side = 6
        else:
            Y[2] = side
        Y[0], Y[1] = shape[0], width

    assert run(on, body, 3) == [4, 16, 5]


def test_a_lost_carry_is_diagnosed_when_an_inner_loop_read_it():
    def body(X, Y):
        previous = 0
        for i in range(3):
            for _ in range(2):
                Y[0] += previous
            previous = X[i]

    with pytest.warns(TileLangWarning, match="next iteration will not see"):
        kernel_of(body)
