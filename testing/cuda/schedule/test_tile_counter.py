"""Persistent blocks draw tiles from a counter where tiles differ in length."""

import pytest
import torch

import tilelang
import tilelang.language as T

DRAWN = "draw them from a counter"


def ragged_product(uneven, dtype="float16", triggers=False):
    """Row tile x sums the first `Steps[x]` tiles of K. Four stages leave room for one block."""
    rows, depth = T.dynamic("rows"), 512

    @T.prim_func
    def main(
        A: T.Tensor((rows, 64, depth), dtype),
        B: T.Tensor((rows, depth, 128), dtype),
        Steps: T.Tensor((rows,), T.int32),
        C: T.Tensor((rows, 64, 128)),
    ):
        with T.Kernel(rows) as x:
            a, b = T.alloc_shared((64, 128), dtype), T.alloc_shared((128, 128), dtype)
            acc = T.alloc_fragment((64, 128), T.int32 if dtype == "int8" else T.float32)
            steps = Steps[x]
            T.clear(acc)
            for k in T.Pipelined(
                steps if uneven == "peeled" else Steps[x] if uneven == "trips" else 4,
                num_stages=5 if dtype == "int8" else 3,
            ):
                if uneven == "break" and k == Steps[x]:
                    break
                if uneven != "if" or k < Steps[x]:
                    T.copy(A[x, 0, k * 128], a)
                    T.copy(B[x, k * 128, 0], b)
                    T.gemm(a, b, acc)
            if uneven == "peeled":  # A gemm outside the loop, which adds nothing.
                zeros = T.alloc_shared((64, 64), dtype)
                T.clear(zeros)
                T.gemm(zeros, zeros, T.alloc_fragment((64, 64), T.float32), clear_accum=True)
            T.copy(acc, C[x, 0, 0])
            if triggers:
                T.pdl_trigger()

    return main


def problem(on, rows, dtype="float16"):
    a, b = (on.randint(-2, 3, rows, *shape, dtype=getattr(torch, dtype)) for shape in ((64, 512), (512, 128)))
    steps = on.randint(0, 5, rows, dtype=torch.int32)
    is_seen = torch.arange(512, device=on.device) // 128 < steps[:, None, None]
    return (a, b, steps), (a * is_seen).float() @ b.float()


@pytest.mark.parametrize(
    ("uneven", "dtype", "triggers"),
    [
        ("trips", "float16", False),
        ("if", "float16", True),
        ("break", "float16", False),
        ("trips", "int8", False),
        ("peeled", "float16", False),
    ],
)
def test_each_tile_is_drawn_once(on, uneven, dtype, triggers):
    kernel = on.compile(ragged_product(uneven, dtype, triggers), [-1])
    assert DRAWN in kernel.explain() and ("beside the producer" in kernel.explain()) == (dtype == "int8")
    for rows in (2, 500, 133) if on.target == "cuda" else (2, 9):
        arguments, expected = problem(on, rows, dtype)
        assert torch.equal(kernel(*arguments), expected)


def test_the_switch_leaves_the_order_to_the_hardware():
    lowered = tilelang.lower(ragged_product("trips"), "sim", pass_configs={"tl.disable_tile_counter": True})
    assert not lowered.plan["workspaces"] and [item["persistent"] for item in lowered.plan["launches"]] == [False]


def test_unaligned_arguments_need_no_counter(on):
    kernel, ((a, b, steps), expected) = on.compile(ragged_product("trips"), [-1]), problem(on, 7)
    shifted = torch.empty(a.numel() + 1, dtype=a.dtype, device=on.device)[1:].view(a.shape).copy_(a)
    assert torch.equal(kernel(shifted, b, steps), expected)


def test_graphs_and_streams_share_no_counter(on):
    if on.target != "cuda":
        pytest.skip("needs a GPU")
    kernel, (arguments, expected) = on.compile(ragged_product("trips"), [-1]), problem(on, 700)
    kernel(*arguments)
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        replayed = kernel(*arguments)
    for stream in [torch.cuda.Stream() for _ in range(4)] * 3:
        with torch.cuda.stream(stream):
            results.append(kernel(*arguments))
        replayed.zero_()
        graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in [replayed, *results])


@pytest.mark.parametrize("grows", [True, False])
def test_a_triangular_product_is_drawn_longest_first(on, grows):
    heads, n = T.dynamic("heads"), 320

    @T.prim_func
    def main(
        A: T.Tensor((heads, n, n), T.float16), B: T.Tensor((heads, 64, n), T.float16), C: T.Tensor((heads, n, 64))
    ):
        with T.Kernel(T.ceildiv(n, 64), heads) as (x, h):
            a, b = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
            acc = T.alloc_fragment((64, 64), T.float32)
            T.clear(acc)
            for k in T.Pipelined(0 if grows else x, x + 1 if grows else T.ceildiv(n, 64), num_stages=8):
                T.copy(A[h, x * 64, k * 64], a)
                T.copy(B[h, 0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[h, x * 64, 0])

    kernel = on.compile(main, [-1])
    for count in (1, 700 if on.target == "cuda" else 5):
        a, b = (on.randint(-2, 3, count, rows, n, dtype=torch.float16) for rows in (n, 64))
        tile = torch.arange(n, device=on.device) // 64
        is_seen = tile <= tile[:, None] if grows else tile >= tile[:, None]
        assert torch.equal(kernel(a, b), (a * is_seen).float() @ b.float().mT)
    assert f"longest first, on persistent blocks that {DRAWN}" in kernel.explain()
