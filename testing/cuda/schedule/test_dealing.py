"""Persistent blocks take tiles of graded lengths: each tile once, and in even shares."""

import itertools

import pytest
import torch

import tilelang.language as T
from tilelang.cuda.schedule.dealing import Dealer
from tilelang.ir import nodes as ir
from tilelang.ir.facts import evaluate


def shares(rows, length, workers):
    names = [ir.variable(name) for name in ("wave", "worker", "workers")]
    dealer = Dealer(*names)
    place, found = dealer.deal(rows, length), [[] for _ in range(workers)]
    for tile in range(rows * length):
        values = dict(zip(names, (*divmod(tile, workers), workers), strict=True))
        for binding in dealer.bindings:
            values[binding.var] = evaluate(binding.value, values)
        found[tile % workers].append(tuple(int(evaluate(part, values)) for part in place))
    return found


@pytest.mark.parametrize(("rows", "length", "workers"), [*itertools.product((1, 2, 7), (1, 4, 9), (1, 3, 6))])
def test_each_tile_is_dealt_once(rows, length, workers):
    dealt = sorted(itertools.chain(*shares(rows, length, workers)))
    assert dealt == list(itertools.product(range(rows), range(length)))


@pytest.mark.parametrize(("rows", "length"), [(32, 16), (23, 31)])
def test_the_shares_are_even(rows, length):
    work = [sum(length - rank for _, rank in share) for share in shares(rows, length, 24)]
    assert max(work) < 1.04 * sum(work) / len(work)


@pytest.mark.parametrize("grows", [True, False])
def test_a_triangular_product_runs_on_persistent_blocks(on, grows):
    heads, n = T.dynamic("heads"), 320

    @T.prim_func
    def main(
        A: T.Tensor((heads, n, n), T.float16), B: T.Tensor((heads, 64, n), T.float16), C: T.Tensor((heads, n, 64))
    ):
        with T.Kernel(T.ceildiv(n, 64), heads) as (x, h):
            a, b = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
            acc = T.alloc_fragment((64, 64), T.float32)
            T.clear(acc)
            for k in T.Pipelined(0 if grows else x, x + 1 if grows else T.ceildiv(n, 64), num_stages=3):
                T.copy(A[h, x * 64, k * 64], a)
                T.copy(B[h, 0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[h, x * 64, 0])

    kernel = on.compile(main, [-1])
    for count, size in ((1, n), (700 if on.target == "cuda" else 9, n)):
        a, b = (on.randint(-2, 3, count, rows, size, dtype=torch.float16) for rows in (size, 64))
        tile = torch.arange(size, device=on.device) // 64
        is_seen = tile <= tile[:, None] if grows else tile >= tile[:, None]
        assert torch.equal(kernel(a, b), (a * is_seen).float() @ b.float().mT)
    assert "long with short, on persistent blocks" in kernel.explain()
