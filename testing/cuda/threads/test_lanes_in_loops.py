"""Inside T.Parallel, code that sees the thread needs iterations whose threads the program knows."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import LanguageError, UnsupportedError

PRELUDE = """
namespace own {
__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int plus_lane(int x) { if (x < 0) { return 0; } return x + lane(); }
// Does not use threadIdx.
__device__ inline int twice(int x) { return 2 * x; }
__device__ inline int meet(int x) { __syncthreads(); return x; }
}
#define SWAPPED(x) \\
  __shfl_xor_sync(~0u, x, 1)
struct Lane { __device__ int operator()() const { return own::lane(); } };
template <int N> __device__ inline int times_lane(int x) { return x * Lane{}(); }
"""


def mapped(function, count, layout=None, prelude=PRELUDE):
    @T.prim_func
    def main(X: T.Tensor(count, T.int32), Y: T.Tensor(count, T.int32)):
        with T.Kernel(1, threads=32, prelude=prelude):
            tx = T.get_thread_binding()
            first = T.shfl_sync(X[tx], 0)
            for i in T.Parallel(count, loop_layout=layout):
                Y[i] = function(X[i], tx, first)

    return main


BY_THREAD = [
    lambda x, tx, first: T.shfl_xor(x, 1),
    lambda x, tx, first: T.warp_reduce_sum(x),
    lambda x, tx, first: T.any_sync(x > 3),
    lambda x, tx, first: x + T.shfl_xor(tx, 1),
    lambda x, tx, first: x + tx + first,
    lambda x, tx, first: T.call_extern("int32", "__shfl_xor_sync", T.uint32(0xFFFFFFFF), x, 1),
    lambda x, tx, first: T.call_extern("int32", "own::twice", x + tx),
    lambda x, tx, first: T.call_extern("int32", "own::twice", x) + tx,
    lambda x, tx, first: T.call_extern("int32", "own::plus_lane", x),
    lambda x, tx, first: x + T.call_extern("int32", "own::lane"),
    lambda x, tx, first: T.call_extern("int32", "own::meet", x),
    lambda x, tx, first: T.call_extern("int32", "SWAPPED", x),
    lambda x, tx, first: T.call_extern("int32", "times_lane<2>", x),
]


@pytest.mark.parametrize("function", BY_THREAD, ids=range(len(BY_THREAD)))
def test_refused_where_the_compiler_would_choose_the_threads(function):
    with pytest.raises(LanguageError, match="which thread gets which element") as caught:
        tilelang.lower(mapped(function, 128), "sim")
    assert caught.value.location.file == __file__


def test_a_layout_that_a_shuffle_relies_on_is_no_hint():
    too_short = T.Fragment((64,), forward_fn=lambda i: (i % 32, i // 32))
    with pytest.raises(UnsupportedError, match="cannot be followed"):
        tilelang.lower(mapped(BY_THREAD[0], 128, too_short), "sim")


def test_right_where_the_threads_are_known(on):
    def run(function, count, layout=None):
        return on.compile(mapped(function, count, layout), -1)(on.tensor(range(count), torch.int32)).tolist()

    assert run(BY_THREAD[0], 32) == [i ^ 1 for i in range(32)]
    by_fours = T.Fragment((128,), forward_fn=lambda i: (i // 4, i % 4))
    assert run(BY_THREAD[0], 128, by_fours) == [i ^ 4 for i in range(128)]
    assert run(lambda x, tx, first: T.call_extern("int32", "own::twice", x + first), 128) == list(range(0, 256, 2))


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_header_is_read_as_the_prelude_is(on, tmp_path, is_forced):
    (tmp_path / "inner.h").write_text(PRELUDE)
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    flags = ["-include", str(tmp_path / "outer.h")] if is_forced else [f"-I{tmp_path}"]

    def run(name, count):
        func = mapped(
            lambda x, *_: T.call_extern("int32", name, x), count, None, "" if is_forced else "#include <outer.h>"
        )
        return on.compile(func, -1, compile_flags=flags)(on.tensor(range(count), torch.int32)).tolist()

    assert run("own::twice", 128) == list(range(0, 256, 2))
    assert run("SWAPPED", 32) == [i ^ 1 for i in range(32)]
    for name in ("own::plus_lane", "own::meet", "SWAPPED"):
        with pytest.raises(LanguageError, match="which thread gets which element") as caught:
            run(name, 128)
        assert caught.value.location.file == __file__
