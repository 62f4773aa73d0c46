"""A plain gemm gets the tile that suits its sizes, wherever its values cannot tell."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.cuda.tiling import retile
from tilelang.cuda.tiling.gemm_costs import Tiling
from tilelang.transform.context import Variant

BF = "bfloat16"
LARGE, SMALL = (128, 256, 64, 4, 256), (64, 64, 64, 2, 128)


def gemm(M, N, K, tile=LARGE, epilogue=None, rows=None, store=None):
    m, n, depth, stages, threads = tile

    @T.prim_func
    def main(A: T.Tensor((M, K), BF), B: T.Tensor((N, K), BF), C: T.Tensor((rows or M, N), "float32")):
        with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=threads) as (x, y):
            a, b = T.alloc_shared((m, depth), BF), T.alloc_shared((n, depth), BF)
            acc = T.alloc_fragment((m, n), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                T.copy(A[y * m, k * depth], a)
                T.copy(B[x * n, k * depth], b)
                T.gemm(a, b, acc, transpose_B=True)
            if epilogue is not None:
                for i, j in T.Parallel(m, n):
                    acc[i, j] += epilogue(C, y * m + i, x * n + j, i, x)
            if store is None:
                T.copy(acc, C[y * m, x * n])
            else:
                store(C, acc, y * m, x * n)

    return main


def decisions(func, target="sim", **switches):
    lowered = tilelang.lower(func, target, pass_configs={f"tl.disable_{name}": True for name in switches})
    return "\n".join(text for _, text in lowered.decisions)


def operands(on, M, N, K):
    return on.randint(-2, 3, M, K, dtype=torch.bfloat16), on.randint(-2, 3, N, K, dtype=torch.bfloat16)


@pytest.mark.parametrize("tile", [(128, 128, 64, 3, 256), (128, 128, 32, 3, 128), (64, 64, 32, 2, 128)])
def test_a_small_tile_grows_in_a_large_product(tile):
    found = decisions(gemm(4096, 4096, 4096, tile))
    assert "tiles of 128x256x64 with 256 threads and 4 stages" in found and "wgmma m64n256" in found


def test_a_tile_is_chosen_for_whole_waves():
    assert "tiles of 192x192x64" in decisions(gemm(3072, 3072, 8192))


@pytest.mark.parametrize(
    "func",
    [lambda: gemm(4096, 4096, 4096), lambda: gemm(1024, 1024, 1024, (64, 128, 64, 8, 128)), lambda: gemm(*LARGE[:3])],
)
def test_a_good_tile_and_a_small_product_stay_as_written(func):
    assert "tiles of" not in decisions(func())


def test_the_switches_and_the_reasons():
    func = gemm(512, 1536, 32768)
    assert "blocks share each sum" in decisions(func)
    assert "share each sum" not in (whole := decisions(func, split_k=True)) and "tiles of" in whole
    assert "tiles of" not in decisions(func, retiling=True) + decisions(func, "sim -arch=sm_80")
    assert "tiles as written, as its sizes are not known" in decisions(gemm(T.dynamic("M"), 1536, 32768))
    by_thread = gemm(512, 1536, 32768, epilogue=lambda *_: T.call_extern("float32", "f", 1.0))
    assert "tiles as written, as the program prints, asserts, synchronises or calls" in decisions(by_thread)


@pytest.mark.parametrize("shape", [(3, 200, 8200), (70, 72, 4096), (1, 1000, 1024)])
def test_a_product_with_few_tiles(on, shape):
    a, b = operands(on, *shape)
    kernel = on.compile(gemm(*shape, epilogue=lambda C, row, column, *_: C[row, column] * 2 + row - column % 7))
    assert "tiles of" in kernel.explain() and ("share each sum" in kernel.explain()) == (shape[2] > 1024)
    c = on.randint(-9, 9, *shape[:2], dtype=torch.float32)
    rows, columns = (on.tensor(range(extent)) for extent in shape[:2])
    expected = a.float() @ b.float().T + c * 2 + rows[:, None] - columns % 7
    kernel(a, b, c)
    assert torch.equal(c, expected)


def test_an_axis_whose_tiles_the_values_show_keeps_its_size(on):
    (a, b), rows = operands(on, 200, 128, 2048), on.tensor(range(200))
    kernel = on.compile(gemm(200, 128, 2048, epilogue=lambda C, row, column, i, x: i), [2])
    assert "tiles of 128x" in kernel.explain() and "share each sum" not in kernel.explain()
    assert torch.equal(kernel(a, b), a.float() @ b.float().T + rows[:, None] % 128)


@pytest.fixture
def tall_tiles(monkeypatch):
    """128 rows, and as few columns as the program allows, whatever the estimate says."""

    def choose(product, written, context):
        rows = 128 if 128 in product.rows.sizes and product.rows.takes(128) else written.rows
        return Tiling(rows, min(product.columns.sizes), 64, 256, 4)

    monkeypatch.setattr(retile, "choose_tiling", choose)


def test_an_atomic_in_each_thread_keeps_the_threads(on, tall_tiles):
    @T.macro
    def store(C, acc, top, left):
        T.atomic_add(C[0, 0], 1)

    c = on.zeros(128, 64)
    on.compile(gemm(128, 64, 64, SMALL, store=store))(*operands(on, 128, 64, 64), c)
    assert c[0, 0] == 2 * 128


def test_a_copy_in_a_parallel_loop(on, tall_tiles):
    @T.macro
    def store(C, acc, top, left):
        staged = T.alloc_shared((64, 64), "float32")
        T.copy(acc, staged)
        for i in T.Parallel(64):
            C[top + i, left : left + 64] = staged[i, :]

    a, b = operands(on, 128, 64, 64)
    assert torch.equal(on.compile(gemm(128, 64, 64, SMALL, store=store), [2])(a, b), a.float() @ b.float().T)


def test_an_extent_that_follows_the_row_in_its_tile_keeps_the_rows(on, tall_tiles):
    @T.macro
    def store(C, acc, top, left):
        for i in T.Parallel(64):
            for j in T.Parallel(i + 1):
                C[top + i, left + j] = 1

    c = on.zeros(128, 64)
    on.compile(gemm(128, 64, 64, SMALL, store=store))(*operands(on, 128, 64, 64), c)
    assert torch.equal(c.cpu(), torch.ones(64, 64).tril().repeat(2, 1))


def test_rows_that_wrap_onto_one_tile_are_all_added(on, tall_tiles):
    @T.macro
    def store(C, acc, top, left):
        for i, j in T.Parallel(64, 64):
            T.atomic_add(C[(top + i) % 64, left + j], acc[i, j])

    (a, b), c = operands(on, 256, 64, 64), on.zeros(64, 64)
    on.compile(gemm(256, 64, 64, SMALL, rows=64, store=store))(a, b, c)
    assert torch.equal(c, (a.float() @ b.float().T).view(4, 64, 64).sum(0))


def test_a_side_that_looks_free_once_the_other_is_resized_keeps_its_blocks(on, tall_tiles):
    @T.macro
    def store(C, acc, top, left):
        T.copy(acc, C[top + left // 128 * 128, left])

    a, b = operands(on, 128, 128, 64)
    c = on.zeros(128, 128)
    on.compile(gemm(128, 128, 64, SMALL, store=store))(a, b, c)
    assert torch.equal(c, a.float() @ b.float().T)


def test_a_sum_of_row_and_column_leaves_both_sides_free():
    for tile in (128, 128, 64, 3, 256), (64, 128, 64, 3, 128):
        found = decisions(gemm(4096, 4096, 4096, tile, lambda C, row, column, *_: row - column))
        assert "tiles of 128x256x64" in found and "wgmma m64n256" in found


def test_a_loop_that_zeros_would_never_leave_gets_no_extra_rows(tall_tiles):
    @T.macro
    def store(C, acc, top, left):
        for i, j in T.Parallel(64, 64):
            while acc[i, j] < 100:
                acc[i, j] *= 2
        T.copy(acc, C[top, left])

    assert "tiles of 64x32" in decisions(gemm(192, 64, 64, SMALL, store=store))


def test_an_epilogues_table_still_fits_when_the_sum_is_split():
    @T.prim_func
    def main(
        A: T.Tensor((8, 8192), BF), B: T.Tensor((256, 8192), BF), Table: T.Tensor((512, 256)), C: T.Tensor((8, 256))
    ):
        with T.Kernel(4, 1, threads=128) as (x, y):
            a, b, table = (
                T.alloc_shared((64, 64), BF),
                T.alloc_shared((64, 64), BF),
                T.alloc_shared((512, 64), "float32"),
            )
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(128, num_stages=2):
                T.copy(A[y * 64, k * 64], a)
                T.copy(B[x * 64, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(Table[0, x * 64], table)
            for i, j in T.Parallel(64, 64):
                acc[i, j] += table[511, j]
            T.copy(acc, C[y * 64, x * 64])

    assert "share each sum" in decisions(main)


def test_a_split_sum_obeys_the_switch_for_dependent_launches():
    lowered = tilelang.lower(gemm(8, 64, 4096), "sim", pass_configs={"tl.disable_dependent_launch": True})
    assert [launch["dependent"] for launch in lowered.plan["launches"]] == [False, False]


def test_rows_past_the_grid_are_left_alone(on):
    (a, b), c = operands(on, 100, 64, 2048), on.zeros(300, 64) + 5
    kernel = on.compile(gemm(100, 64, 2048, rows=300))
    kernel(a, b, c)
    assert "tiles of" in kernel.explain()
    assert torch.equal(c[:100], a.float() @ b.float().T) and (c[100:128] == 0).all() and (c[128:] == 5).all()


@pytest.mark.hopper
def test_a_split_sum_is_the_same_at_each_call_and_serves_any_arguments(on):
    a, b = on.randn(8, 4096, dtype=torch.bfloat16), on.randn(64, 4096, dtype=torch.bfloat16)
    kernel = on.compile(gemm(8, 64, 4096), [-1])
    first = kernel(a, b)
    assert len(kernel.program.plan["launches"]) == 2 and torch.equal(first, kernel(a, b))
    torch.testing.assert_close(first, a.float() @ b.float().T, rtol=1e-4, atol=1e-3)
    shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    torch.testing.assert_close(kernel(shifted, b), first, rtol=1e-4, atol=1e-3)
    assert not kernel.build(Variant(frozenset({0}))).program.plan["workspaces"]


@pytest.mark.hopper
def test_a_split_sum_is_exported(on, tmp_path):
    (a, b), path = operands(on, 8, 64, 4096), tmp_path / "gemm.tl"
    on.compile(gemm(8, 64, 4096, SMALL), [-1]).export(path)
    loaded = tilelang.load(path, on.target)
    assert loaded.program.plan["workspaces"] and torch.equal(loaded(a, b), a.float() @ b.float().T)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_split_sum_in_a_graph_and_on_two_streams():
    kernel, graph = tilelang.compile(gemm(64, 512, 16384), [-1]), torch.cuda.CUDAGraph()
    inputs = [[torch.randint(-2, 3, (rows, 16384), device="cuda").bfloat16() for rows in (64, 512)] for _ in range(3)]
    kernel(*inputs[0])
    with torch.cuda.graph(graph):
        results = [kernel(*inputs[0])]
    for arguments in inputs[1:]:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append([kernel(*arguments) for _ in range(20)][-1])
        graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(c, (a.double() @ b.double().T).float()) for c, (a, b) in zip(results, inputs, strict=True))


def test_a_sum_of_computed_operands_is_split_at_its_own_tile(on):
    @T.prim_func
    def main(X: T.Tensor((16, 4096), BF), Q: T.Tensor((128, 2048), "uint8"), Y: T.Tensor((16, 128), "float32")):
        with T.Kernel(2, 1, threads=128) as (x, y):
            a, q, w = T.alloc_shared((16, 256), BF), T.alloc_shared((64, 128), "uint8"), T.alloc_shared((64, 256), BF)
            acc = T.alloc_fragment((16, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(16, num_stages=3):
                T.copy(X[y * 16, k * 256], a)
                T.copy(Q[x * 64, k * 128], q)
                for i, j in T.Parallel(64, 256):
                    w[i, j] = (T.cast(q[i, j // 2], "int32") >> (j % 2 * 4) & 15) - k
                T.gemm(a, w, acc, transpose_B=True)
            T.copy(acc, Y[y * 16, x * 64])

    x, q, kernel = operands(on, 16, 1, 4096)[0], on.randint(0, 256, 128, 2048, dtype=torch.uint8), on.compile(main, [2])
    weights = torch.stack([q & 15, q >> 4], -1).view(128, 4096).float() - on.tensor(range(4096)) // 256
    assert "2 blocks share each sum" in kernel.explain() and "tiles of" not in kernel.explain()
    assert torch.equal(kernel(x, q), x.float() @ weights.T)
