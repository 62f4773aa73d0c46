"""How shared tiles are laid out and filled: views that keep a swizzle, `cp.async`, and stages."""

import re

import pytest
import torch

import tilelang.language as T


@pytest.mark.parametrize(
    ("group", "depth", "is_swizzled"), [(16, 64, True), (8, 32, True), (4, 64, False), (16, 128, False)]
)
def test_a_view_that_regroups_rows_keeps_the_swizzle(on, group, depth, is_swizzled):
    tokens = 64 // group

    @T.prim_func
    def main(
        A: T.Tensor((tokens, 2 * group, depth), "float16"),
        B: T.Tensor((64, depth), "float16"),
        C: T.Tensor((64, 64), "float32"),
        Back: T.Tensor((tokens, group, depth), "float16"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((2, 64, depth), "float16"), T.alloc_shared((64, depth), "float16")
            acc, full = T.alloc_fragment((64, 64), "float32"), T.alloc_barrier(128)
            by_token = T.view(a, (2, tokens, group, depth))
            T.tma_copy(A[:, group:, :], by_token[1, :, :, :], barrier=full)
            T.mbarrier_arrive(full)
            T.copy(B, b)
            T.mbarrier_wait_parity(full, 0)
            T.gemm(a[1, :, :], b, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, C)
            T.copy(by_token[1, :, :, :], Back)

    a, b = on.randint(-3, 3, tokens, 2 * group, depth).half(), on.randint(-3, 3, 64, depth).half()
    kernel = on.compile(main, out_idx=[2, 3])
    product, back = kernel(a, b)
    assert torch.equal(back, a[:, group:])
    assert torch.equal(product, back.reshape(64, depth).float() @ b.float().T)
    assert ("tl::wgmma_shared" in kernel.get_kernel_source()) == is_swizzled
    assert ("tl::elect_one" in kernel.get_kernel_source()) == ("tl::tma_fetch" in kernel.get_kernel_source())


@pytest.mark.hopper
def test_the_copies_of_a_role_with_few_registers_share_one_address(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=384):
            tile = T.alloc_shared((64, 64), "float16")
            if T.get_thread_binding() >= 256:
                T.set_max_nreg(40, 0)
                T.async_copy(A, tile)
                T.ptx_wait_group(0)
            else:
                T.set_max_nreg(232, 1)
            T.sync_threads()
            for i, j in T.Parallel(64, 64):
                B[i, j] = tile[63 - i, j]

    a, kernel = on.randint(-99, 99, 64, 64).half(), on.compile(main, out_idx=[1])
    assert torch.equal(kernel(a), a.flip(0))
    assert re.search(r"move_async<16>\(tile \+ .*tid.* \+ r \* 1024,", kernel.get_kernel_source())


def summed(trips, blocks, converts=False, threads=128, stages=2):
    """Block `bx` sums `A @ B` over its first `trips - bx` steps, through loads that are masked and clamped."""
    depth = trips * 64

    @T.prim_func
    def main(
        A: T.Tensor((64, depth), "float16"),
        B: T.Tensor((depth, 64), "float16"),
        C: T.Tensor((blocks, 64, 64), "float32"),
    ):
        with T.Kernel(blocks, threads=threads) as bx:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(trips - bx if blocks > 1 else trips, num_stages=stages):
                for i, j in T.Parallel(64, 64):
                    a[i, j] = A[i, k * 64 + j] * 2 if converts else A[i, k * 64 + j]
                for i, j in T.Parallel(64, 64):
                    b[i, j] = T.if_then_else(k * 64 + i < depth, B[T.min(k * 64 + i, depth - 1), T.min(j, 63)], 0)
                T.gemm(a, b, acc)
            T.copy(acc, C[bx, :, :])

    return main


def check_sums(on, trips, blocks, converts=False, threads=128, stages=2):
    kernel = on.compile(
        summed(trips, blocks, converts, threads, stages), out_idx=[2], pass_configs={"tl.disable_retiling": True}
    )
    a, b = on.randint(-2, 3, 64, trips * 64).half(), on.randint(-2, 3, trips * 64, 64).half()
    want = [a[:, : (trips - bx) * 64].float() @ b[: (trips - bx) * 64].float() for bx in range(blocks)]
    assert torch.equal(kernel(a, b), torch.stack(want) * (1 + converts))
    return kernel


@pytest.mark.hopper
def test_no_producer_works_for_threads_that_await_their_own_loads(on):
    assert "from a producer warp" in check_sums(on, 4, 2).explain()
    kernel = check_sums(on, 4, 2, converts=True)
    assert "no producer warp" in kernel.explain()
    assert re.search(r"for \(int k = .*move<16>\(A_lanes.*await_copies", kernel.get_kernel_source(), re.DOTALL)


@pytest.mark.hopper
def test_threads_that_await_loads_get_the_registers_that_shared_memory_leaves(on):
    assert "__launch_bounds__(128, 4)" in check_sums(on, 7, 2, converts=True, stages=5).get_kernel_source()


@pytest.mark.parametrize(("trips", "stages"), [(4, 2), (33, 4)])
def test_a_lone_block_starts_the_loads_of_a_long_loop_earlier(on, trips, stages):
    assert f"started ahead, in {stages} stages" in check_sums(on, trips, 1, converts=True, threads=64).explain()


def test_a_clamp_that_the_loop_never_reaches_leaves_a_load_asynchronous(on):
    @T.prim_func
    def main(A: T.Tensor((16, 256), "float16"), B: T.Tensor((4, 16, 64), "float32")):
        with T.Kernel(4, threads=128) as bx:
            tile, acc = T.alloc_shared((16, 64), "float16"), T.alloc_fragment((16, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(bx + 1, num_stages=3):
                for i, j in T.Parallel(16, 64):
                    tile[i, j] = T.if_then_else(k * 64 + j < 256, A[i, T.min(k * 64 + j, 255)], 0)
                for i, j in T.Parallel(16, 64):
                    acc[i, j] += tile[15 - i, j]
            T.copy(acc, B[bx, :, :])

    a = on.randint(-9, 9, 16, 256).half()
    kernel = on.compile(main, out_idx=[1], pass_configs={"tl.disable_tma_lower": True})
    assert torch.equal(kernel(a), a.float().flip(0).view(16, 4, 64).cumsum(1).transpose(0, 1))
    assert kernel.get_kernel_source().count("tl::move_async<16>") == 2


@pytest.mark.parametrize(("top", "left", "rows", "columns"), [(32, 0, 32, 32), (32, 32, 32, 32), (5, 3, 40, 17)])
def test_a_rectangle_of_an_accumulator_is_updated_where_it_lies(on, top, left, rows, columns):
    @T.prim_func
    def main(
        A: T.Tensor((64, 64), "float16"), D: T.Tensor((rows, columns), "float32"), C: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, clear_accum=True)
            for i, j in T.Parallel(rows, columns):
                acc[top + i, left + j] += D[i, j] * i
            T.copy(acc, C)

    a, d = on.randint(-3, 3, 64, 64).half(), on.randint(-9, 9, rows, columns).float()
    kernel, want = on.compile(main, out_idx=[2]), a.float() @ a.float()
    want[top : top + rows, left : left + columns] += d * torch.arange(rows, device=d.device)[:, None]
    assert torch.equal(kernel(a, d), want)
    assert "goes through shared memory" not in kernel.explain()


@pytest.mark.hopper
@pytest.mark.parametrize("width", [64, 40])
def test_a_mask_stays_only_if_the_grid_can_reach_it(on, width):
    @T.prim_func
    def main(A: T.Tensor((32, 64), "float32"), B: T.Tensor((16, 64), "float32")):
        with T.Kernel(T.ceildiv(width, 64), threads=128) as bx:
            tile, acc = T.alloc_shared((16, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                for i, j in T.Parallel(16, 64):
                    column = bx * 64 + j
                    tile[i, j] = T.if_then_else(i < 16 and column < width, A[k * 16 + i, T.min(column, width - 1)], 0)
                for i, j in T.Parallel(16, 64):
                    acc[i, j] += tile[15 - i, j]
            T.copy(acc, B)

    a, kernel = on.randint(-9, 9, 32, 64).float(), on.compile(main, out_idx=[1])
    want = (a[:16] + a[16:]).flip(0)
    want[:, width:] = 0
    assert torch.equal(kernel(a), want)
    assert ("tma_fetch" in kernel.get_kernel_source()) == (width == 64)


@pytest.mark.parametrize("is_read", [False, True])
def test_an_operand_keeps_its_tensors_order_unless_threads_read_it(on, is_read):
    @T.prim_func
    def main(A: T.Tensor((32, 64), "float16"), B: T.Tensor((96, 32), "float32"), C: T.Tensor((64, 96), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 96), "float16")
            acc = T.alloc_fragment((64, 96), "float32")
            for k, m in T.Parallel(32, 64):
                a[m, k] = A[k, m]
            for k, n in T.Parallel(32, 96):
                b[k, n] = B[n, k]
            T.gemm(a, b, acc, clear_accum=True)
            for m, n in T.Parallel(64, 96):
                C[m, n] = acc[m, n] + (b[0, n] if is_read else 0)

    a, b = on.randint(-3, 3, 32, 64).half(), on.randint(-3, 3, 96, 32).float()
    kernel = on.compile(main, out_idx=[2])
    assert torch.equal(kernel(a, b), a.float().T @ b.T + b[:, 0] * is_read)
    assert kernel.explain().count("kept in the tensor's order") == 2 - is_read


@pytest.mark.parametrize(("target", "waits"), [(1, 1), (0, 2)])
def test_a_copy_joins_an_earlier_one_unless_its_tile_is_in_use(on, target, waits):
    @T.prim_func
    def main(A: T.Tensor((2, 512), "float32"), B: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=128):
            tiles, acc = [T.alloc_shared((512,), "float32") for _ in range(2)], T.alloc_fragment((512,), "float32")
            T.copy(A[0, :], tiles[0])
            for i in T.Parallel(512):
                acc[i] = tiles[0][511 - i]
            T.copy(A[1, :], tiles[target])
            for i in T.Parallel(512):
                B[i] = acc[i] - tiles[target][(i + 4) % 512]

    a, kernel = on.randn(2, 512), on.compile(main, out_idx=[1])
    assert torch.equal(kernel(a), a[0].flip(0) - a[1].roll(-4))
    assert kernel.get_kernel_source().count("await_copies") == waits


def test_a_gather_warms_its_indices_and_refills_a_slot_after_its_last_use(on):
    @T.prim_func
    def main(Table: T.Tensor((9, 512), "float32"), Rows: T.Tensor((22,), "int32"), Y: T.Tensor((24, 512), "float32")):
        with T.Kernel(1, threads=128):
            rows, held = T.alloc_shared((4, 512), "float32"), T.alloc_fragment((4, 512), "float32")
            for k in T.Pipelined(6, num_stages=3):
                for i, j in T.Parallel(4, 512):
                    rows[i, j] = Table[Rows[k * 4 + i], j]
                for i, j in T.Parallel(4, 512):
                    held[i, j] = rows[i, 511 - j]
                T.copy(held, Y[k * 4, 0])

    table, rows, kernel = on.randn(9, 512), on.randint(0, 9, 24).int(), on.compile(main, -1)
    rows[22:] = 0
    assert torch.equal(kernel(table, rows[:22]), table[rows].flip(1))
    assert "warm_element" in kernel.get_kernel_source() and "await_copies<2>" in kernel.get_kernel_source()


@pytest.mark.parametrize("is_written", [False, True])
def test_a_tile_that_all_blocks_read_stays_in_l1_and_drains_no_stage(on, is_written):
    @T.prim_func
    def main(W: T.Tensor((2, 512), "float32"), X: T.Tensor((140, 3, 512), "float32"), Y: T.Tensor((140, 3, 512))):
        with T.Kernel(140, threads=128) as b:
            weights, row = T.alloc_shared((512,), "float32"), T.alloc_shared((512,), "float32")
            T.copy(W[0, :], weights, disable_tma=True)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(X[b, k, :], row, disable_tma=True)
                for i in T.Parallel(512):
                    Y[b, k, i] = row[511 - i] * weights[(i + 4) % 512]
            if is_written and b == 0 and T.get_thread_binding() == 0:
                W[1, 0] = 1

    w, x, kernel = on.randn(2, 512), on.randn(140, 3, 512), on.compile(main, -1)
    assert torch.equal(kernel(w, x), x.flip(2) * w[0].roll(-4))
    source = kernel.get_kernel_source()
    assert source.count("move_async<16, true>") == (not is_written) and "await_copies<0>" not in source


def test_a_common_tile_may_name_a_row_far_outside_its_tensor(on):
    blocks = T.dynamic("blocks")

    @T.prim_func
    def main(W: T.Tensor((3, 128), "float32"), Y: T.Tensor((blocks, 4, 128), "float32")):
        with T.Kernel(blocks, threads=128) as b:
            rows = T.alloc_shared((4, 128), "float32")
            for i, j in T.Parallel(4, 128):
                rows[i, j] = W[T.if_then_else(i < 3, i, 2**30 + blocks), j]
            for i, j in T.Parallel(4, 128):
                Y[b, i, j] = rows[3 - i, j]

    w, y, kernel = on.randn(3, 128), on.zeros(2, 4, 128), on.compile(main)
    kernel(w, y)
    assert "move_async<16, true>" in kernel.get_kernel_source()
    assert torch.equal(y, torch.cat([w, w[:1] * 0]).flip(0).expand(2, 4, 128))
