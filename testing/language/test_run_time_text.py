"""A run-time value has no text while a function is built, except in a message."""

import json
import logging
import string
import sys
import warnings

import pytest
import torch

import tilelang.language as T
from tilelang import tile
from tilelang.errors import LanguageError

TABLE = {"k3": 1, "3": 1, "(3, 0)": 1}


def kernel_of(body):
    @T.prim_func
    def main(X: T.Tensor(4, T.int32), Y: T.Tensor(3, T.int32)):
        with T.Kernel(1, threads=1):
            T.macro(body)(X, Y)

    return main


def look_up(key):
    return TABLE.get(key, 0)


KEYS = [
    lambda x: f"k{x}",
    lambda x: f"k{x!r}",
    lambda x: "k" + str(x),
    lambda x: "k%s" % x,  # noqa: UP031
    lambda x: "k{}".format(x),  # noqa: UP032
    lambda x: "".join(map(str, ["k", x])).strip(),
    lambda x: str((x, 0)),
    lambda x: string.Template("k$x").substitute(x=x),
    lambda x: json.dumps(x, default=repr).strip('"'),
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_one_plain_function_spells_a_key_and_another_seeks_it(key, on):
    def loaded(X, Y):
        Y[0] = look_up(key(X[0]))

    with pytest.raises(LanguageError, match="got a run-time value") as caught:
        kernel_of(loaded)
    assert caught.value.location.file == __file__

    def counted(X, Y):
        for i in range(2, 5):
            Y[i - 2] = look_up(key(i))

    assert on.compile(kernel_of(counted), -1)(on.zeros(4, dtype=torch.int32)).tolist() == [0, 1, 0]


@pytest.mark.parametrize("form", range(5))
def test_a_kernel_spells_no_key(form):
    def body(X, Y):
        if form == 0:
            Y[0] = TABLE.get(f"k{X[0]}", 0)
        elif form == 1:
            Y[0] = "k%s" % X[0] in TABLE  # noqa: UP031
        elif form == 2:
            Y[0] = TABLE.get("k{}".format(X[0]), 0)  # noqa: UP032
        elif form == 3:
            assert str(X[0]) != "3"
        elif f"{X[0]}" in TABLE: print("found")  # noqa: E701  # fmt: skip

    with pytest.raises(LanguageError, match="got a run-time value") as caught:
        kernel_of(body)
    assert "X[0]" in caught.value.location.text


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs the columns of instructions")
@pytest.mark.parametrize("form", range(3))
def test_the_condition_of_an_assertion_is_no_message(form):
    def body(X, Y):
        T.device_assert(X[1] > 0, f"{X[1]}")
        if form == 0:
            assert X[1] < TABLE.get(f"k{X[0]}", 0), "too large"
        elif form == 1:
            T.device_assert(X[1] < look_up(str(X[0])), "too large")
        else:
            assert X[1] < KEYS[0](X[0]).count("3"), "too large"

    with pytest.raises(LanguageError, match=r"text of `X\[0\]`"):
        kernel_of(body)


def test_a_size_and_a_tile_are_no_keys():
    n = T.dynamic("n")
    assert f"{n}" == "n"
    with pytest.raises(LanguageError, match="text of `n`"):

        @T.prim_func
        def main(X: T.Tensor(n, T.int32)):
            look_up(str(n))

    @tile.kernel(target="sim")
    def first(X):
        for i in tile.parallel(1):
            print(X[(i,), (1,)])
            look_up(str(X[(i,), (1,)]))

    with pytest.raises(LanguageError, match="text of the") as caught:
        first(torch.zeros(4))
    assert "look_up" in caught.value.location.text


def described(value):
    return f"<{value}>"


def test_a_message_may_spell_a_run_time_value(capsys, caplog):
    def traced(value):
        print("value", value, [value], described(value))
        logging.getLogger("kernels").warning("logged %s", value)
        return value

    def body(X, Y):
        T.print(X[0], msg=f"first {X[0]!s:>{4}} of {len(TABLE)}")
        assert X[0] > 0, f"{X[0]} is negative"
        warnings.warn(
            f"{X[0]} is not known",
            stacklevel=1,
        )
        Y[0] = traced(X[0])

    with pytest.warns(UserWarning, match="is not known"):
        kernel_of(body)
    assert capsys.readouterr().out.count("X[0]") == 3 and "logged X[0]" in caplog.text

    def failing(X, Y):
        raise KeyError(f"no {X[0]}")

    with pytest.raises(KeyError, match="no X"):
        kernel_of(failing)
