"""Votes, reductions over threads, atomics and random numbers."""

import itertools

import pytest
import torch

import tilelang.language as T


def test_votes_and_bit_counts(on):
    @T.prim_func
    def main(X: T.Tensor(64, T.int32), Y: T.Tensor((64, 6), T.int64)):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            x = X[t]
            results = [T.ballot(x > 40), T.any_sync(x == 3), T.all_sync(x > 0), T.clz(x), T.__ffs(x), T.popcount(x)]
            for column, value in enumerate(results):
                Y[t, column] = value

    expected = [
        [0 if x < 32 else 2**32 - 2**9, x < 32, x >= 32, 32 - x.bit_length(), (x & -x).bit_length(), x.bit_count()]
        for x in range(64)
    ]
    assert on.compile(main, -1)(on.tensor(range(64), torch.int32)).tolist() == expected


@pytest.mark.parametrize(("threads", "dim"), [((8, 4), 0), ((48, 2), 0), ((5, 3), 1)])
def test_allreduce_along_a_bound_axis(on, threads, dim):
    @T.prim_func
    def main(X: T.Tensor(threads, T.int32), Y: T.Tensor(threads, T.int32)):
        with T.Kernel(1, threads=threads):
            total = T.alloc_local(1, T.int32)
            for x in T.thread_binding(threads[0], thread="threadIdx.x"):
                for y in T.thread_binding(0, threads[1], "threadIdx.y"):
                    with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", T.reinterpret(0, "handle")):
                        T.evaluate(T.tvm_thread_allreduce(1, X[x, y], True, total[0], (x, y)[dim], dtype="handle"))
                    Y[x, y] = total[0]

    x = on.randint(-99, 99, *threads)
    assert on.compile(main, -1)(x).tolist() == x.sum(dim, keepdim=True).expand(threads).tolist()


def test_dp4a(on):
    @T.prim_func
    def main(A: T.Tensor((8, 4), T.int8), B: T.Tensor((8, 4), T.int8), C: T.Tensor(8, T.int32)):
        with T.Kernel(8, threads=1) as row:
            T.dp4a(A[row, 0], B[row, 0], C[row])

    a, b = (on.randint(-128, 128, 8, 4, dtype=torch.int8) for _ in range(2))
    c = on.randint(0, 9, 8)
    expected = (c + (a.int() * b.int()).sum(1)).tolist()
    on.compile(main)(a, b, c)
    assert c.tolist() == expected


def test_atomics(on):
    @T.prim_func
    def main(X: T.Tensor(4, T.float16), Sums: T.Tensor(6, T.float16), Flags: T.Tensor(3, T.int64)):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            T.atomic_addx4(Sums[0], X[0])
            T.atomic_addx2(Sums[4], X[1:3])
            T.atomic_or(Flags[2], T.int64(1) << t // 2)
            if t == 32:
                T.atomic_store(Flags[0], 2**40, memory_order="release")
            if t == 0:
                seen = T.alloc_var(T.int64)
                while seen == 0:
                    seen = T.atomic_load(Flags[0], memory_order="acquire")
                Flags[1] = seen + 1

    sums, flags = on.zeros(6, dtype=torch.float16), on.zeros(3, dtype=torch.int64)
    on.compile(main)(on.tensor([1, 2, 3, 4], torch.float16), sums, flags)
    assert sums.tolist() == [64, 128, 192, 256, 128, 192] and flags.tolist() == [2**40, 2**40 + 1, 2**32 - 1]


def test_random_numbers(on):
    @T.prim_func
    def main(Words: T.Tensor(6, T.int64), Y: T.Tensor((4, 4096), T.float64)):
        with T.Kernel(4) as block:
            if block == 0 and T.get_thread_binding() == 0:
                T.rng_init(0, 0)
                for i in T.serial(4):
                    Words[i] = T.rng_rand()
                T.rng_init(0, 0, off=2)
                Words[4], Words[5] = T.rng_rand(), T.rng_rand()
            T.rng_init(7)
            for i in T.Parallel(1024):
                for row, options in enumerate([(32, "uniform"), (64, "uniform"), (32, "normal"), (64, "normal")]):
                    Y[row, block * 1024 + i] = T.rng_rand_float(*options)

    words, y = on.compile(main, [0, 1])()
    known = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's answer for a zero key and counter.
    assert words.tolist() == known + known[2:]
    assert y[:2].min() > 0 and y[:2].max() <= 1 and len(y[1].unique()) == 4096
    moments = on.tensor([[0.5, 0.5, 0, 0], [12**-0.5, 12**-0.5, 1, 1]], torch.float64)
    assert ((torch.stack([y.mean(1), y.std(1)]) - moments).abs() < 4 * moments[1] / 64).all()  # Four standard errors.


def test_tile_operations_under_a_broadcast_value(on):
    @T.prim_func
    def main(Next: T.Tensor(1, T.int32), X: T.Tensor((5, 64)), Y: T.Tensor((5, 64))):
        with T.Kernel(2, threads=32):
            tile = T.alloc_shared(64, T.float32)
            row = T.alloc_var(T.int32)
            while row < 5:
                if T.get_thread_binding() == 0:
                    row = T.atomic_add(Next[0], 1, return_prev=True)
                row = T.shfl_sync(row, 0)
                T.copy(X[row, :], tile)
                for j in T.Parallel(64):
                    Y[row, j] = tile[63 - j]

    x = on.randn(5, 64)
    assert torch.equal(on.compile(main, -1)(on.zeros(1, dtype=torch.int32), x), x.flip(1))


def test_a_stream_is_the_same_from_any_offset(on):
    @T.prim_func
    def main(Y: T.Tensor((6, 11), "uint32")):
        with T.Kernel(1, threads=6):
            offset = T.get_thread_binding()
            T.rng_init(7, 3, off=offset)
            for k in T.serial(11):
                Y[offset, k] = T.rng_rand()

    words = on.compile(main, -1)().view(torch.int32).tolist()
    assert len(set(words[0])) == 11
    assert all(later[:-1] == earlier[1:] for earlier, later in itertools.pairwise(words))
