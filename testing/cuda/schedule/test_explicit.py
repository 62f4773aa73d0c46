"""Programs that schedule their own copies, gemms and barriers."""

import contextlib

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.cuda.codegen import nvrtc
from tilelang.errors import CompileError, UnsupportedError
from tilelang.utils.sparse import compress


@pytest.fixture(autouse=True)
def _every_kernel_also_assembles(monkeypatch):
    """The simulator runs twins of the instructions, so without a GPU nothing else would check the real ones."""
    build = tilelang.compile

    def build_and_assemble(func, *args, **options):
        for arch in ("sm_90a", "sm_80"):
            with contextlib.suppress(UnsupportedError) if arch == "sm_80" else contextlib.nullcontext():
                source = tilelang.lower(func, {"kind": "cuda", "arch": arch}).kernel_source
                assert nvrtc.compile_source(source, arch, []).cubin.startswith(b"\x7fELF")
        return build(func, *args, **options)

    monkeypatch.setattr(tilelang, "compile", build_and_assemble)


def decisions(kernel):
    return "\n".join(text for _, text in kernel.lowered.decisions)


def round_trip(shape, tile, start, dtype="float16", tile_dtype=None, swizzled=False, scope=None, first_row=0):
    """Load a window into stage 1 of a shared buffer, and store it again with every element one greater."""
    rows, columns = tile

    @T.prim_func
    def main(A: T.Tensor(shape, dtype), B: T.Tensor(shape, dtype), shift: T.int32):
        with T.Kernel(1, threads=128):
            S = T.alloc_shared((2, rows + first_row, columns), tile_dtype or dtype)
            if swizzled:
                T.annotate_layout({S: tilelang.layout.make_swizzled_layout(S)})
            full = T.alloc_barrier(128)
            row, column = start[0], shift if start[1] is None else start[1]
            window = (slice(row, row + rows), slice(column, column + columns))
            T.tma_copy(A[window], S[1, first_row:, :], barrier=full, leader_scope_threads=scope)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            for i, j in T.Parallel(rows, columns):
                S[1, first_row + i, j] += 1
            T.tma_copy(S[1, first_row:, :], B[window], leader_scope_threads=scope)

    return main


ROUND_TRIPS = {
    "plain": (dict(shape=(64, 128), tile=(32, 64), start=(8, 16)), True),
    "panels": (dict(shape=(64, 256), tile=(16, 128), start=(8, 64), swizzled=True), True),
    "inside_a_swizzle": (dict(shape=(64, 64), tile=(13, 64), start=(8, 0), swizzled=True, first_row=3), True),
    "ragged": (dict(shape=(20, 40), tile=(32, 64), start=(4, 8), swizzled=True), True),
    "tall_and_wide": (dict(shape=(3, 1024), tile=(3, 640), start=(0, 128), dtype="float32"), True),
    "run_time_start": (dict(shape=(16, 128), tile=(16, 64), start=(0, None)), True),
    "misaligned_start": (dict(shape=(16, 128), tile=(16, 64), start=(0, 2)), False),
    "odd_rows": (dict(shape=(9, 63), tile=(9, 63), start=(0, 0), dtype="float32"), False),
    "odd_rows_by_a_leader": (dict(shape=(9, 63), tile=(9, 63), start=(0, 0), dtype="float32", scope=128), False),
    "converting": (dict(shape=(16, 64), tile=(16, 64), start=(0, 0), tile_dtype="float32"), False),
}


@pytest.mark.parametrize("case", ROUND_TRIPS)
def test_tma_copy_moves_exactly_its_window(on, case):
    options, by_engine = ROUND_TRIPS[case]
    kernel = on.compile(round_trip(**options))
    assert ("no TMA" not in decisions(kernel)) == by_engine
    (row, column), (rows, columns) = options["start"], options["tile"]
    a = on.randint(0, 999, *options["shape"], dtype=getattr(torch, options.get("dtype", "float16")))
    for shift in (8, 3) if column is None else (column,):
        b, expected = torch.zeros_like(a), torch.zeros_like(a)
        kernel(a, b, shift)
        expected[row : row + rows, shift : shift + columns] = a[row : row + rows, shift : shift + columns] + 1
        assert torch.equal(b, expected)


def test_tma_copy_of_a_misaligned_tensor(on):
    kernel = on.compile(round_trip((16, 64), (16, 64), (0, 0)))
    a, b = on.randint(0, 999, 1026, dtype=torch.float16)[2:].view(16, 64), on.zeros(16, 64, dtype=torch.float16)
    kernel(a, b, 0)
    assert torch.equal(b, a + 1)


def test_each_warp_leads_its_own_copy(on):
    @T.prim_func
    def main(A: T.Tensor((4, 64), "float32"), B: T.Tensor((4, 64), "float32")):
        with T.Kernel(1, threads=128):
            S = T.alloc_shared((4, 64), "float32")
            full = T.alloc_barrier([32] * 4)
            warp, lane = T.get_warp_idx(), T.get_lane_idx()
            own = full[warp]
            T.tma_copy(A[3 - warp, :], S[warp, :], barrier=own, leader_scope_threads=32)
            T.mbarrier_arrive(own)
            T.mbarrier_wait_parity(own, 0)
            for half in T.unroll(2):
                B[warp, half * 32 + lane] = S[warp, half * 32 + lane]

    a = on.randn(4, 64)
    assert torch.equal(on.compile(main, [1])(a), a.flip(0))


@pytest.mark.parametrize("columns", [32, 31])
def test_a_copy_under_conditions_that_differ_between_threads_is_issued_once(on, columns):
    @T.prim_func
    def main(
        A: T.Tensor((6, columns), "float32"), counter: T.Tensor((1,), "int32"), B: T.Tensor((6, columns), "float32")
    ):
        with T.Kernel(2, threads=64):
            S = T.alloc_shared((columns,), "float32")
            full = T.alloc_barrier(1)
            tx, row, lap = T.get_thread_binding(), T.alloc_var("int32"), T.alloc_var("int32")
            if tx % 2 == 1 and tx >= 32:
                while row < 6:
                    if tx == 33:
                        row = T.atomic_add(counter[0], 1, return_prev=True)
                    row = T.shfl_sync(row, 1, mask=0xAAAAAAAA)
                    T.tma_copy(A[row, :], S, barrier=full)
                    if tx == 33:
                        T.barrier_arrive(full)
                    T.barrier_wait(full, lap % 2)
                    T.tma_copy(S, B[row, :])
                    T.tma_store_wait()
                    lap += 1

    a = on.randn(6, columns)
    assert torch.equal(on.compile(main, [2])(a, on.zeros(1, dtype=torch.int32)), a)


@pytest.mark.parametrize(
    "form", ["return", "continue", "trips", "scalar", "named", "else", "unsigned", "in turn", "loaded"]
)
def test_a_copy_is_issued_by_a_thread_that_gets_there(on, form):
    @T.prim_func
    def main(A: T.Tensor((2, 64), "float32"), Warps: T.Tensor((2,), "int32"), B: T.Tensor((2, 64), "float32")):
        with T.Kernel(1, threads=128):
            S = T.alloc_shared((2, 64), "float32")
            full = T.alloc_barrier([1, 1])
            tx = T.get_thread_binding()
            warp = T.alloc_var("int32", tx // 32)
            if form == "return":
                if tx < 32:
                    T.thread_return()
            for k in T.serial(T.min(warp, 1) * 2 if form == "trips" else 2):
                if form == "continue":
                    if warp != 1:
                        continue
                is_mine = tx >= 32 and Warps[k] > 0
                test = {
                    "scalar": warp == 1,
                    "named": is_mine,
                    "else": not (tx < 32 or Warps[k] < 0),
                    "unsigned": T.uint32(tx) // 32 == 1,
                    "in turn": tx >= 32 and tx % 2 == k,
                    "loaded": warp == Warps[k],
                }.get(form, True)
                if test:
                    T.tma_copy(A[k, :], S[k, :], barrier=full[k])
                    if tx == {"in turn": 32 + k, "loaded": Warps[k] * 32}.get(form, 32):
                        T.barrier_arrive(full[k])
                    T.barrier_wait(full[k], 0)
                    T.tma_copy(S[k, :], B[k, :])

    a, b = on.randn(2, 64), on.zeros(2, 64)
    on.compile(main)(a, on.tensor([3, 1], torch.int32), b)
    assert torch.equal(b, a)


@pytest.mark.parametrize("columns", [64, 63])
def test_a_window_that_follows_the_thread_is_the_leaders(on, columns):
    @T.prim_func
    def main(A: T.Tensor((4, columns), "float32"), B: T.Tensor((4, columns), "float32")):
        with T.Kernel(1, threads=128):
            S = T.alloc_shared((4, columns), "float32")
            T.copy(A, S)
            T.tma_copy(S[3 - T.get_warp_idx(), :], B[T.get_warp_idx(), :])

    a, b = on.randn(4, columns), on.zeros(4, columns)
    on.compile(main)(a, b)
    assert torch.equal(b[0], a[3]) and not b[1:].any()


@pytest.mark.parametrize("side", ["tensor", "tile"])
def test_tma_copy_reads_the_safe_value_outside_its_tensor(on, side):
    @T.prim_func
    def main(A: T.Tensor((12, 64), "float32"), B: T.Tensor((3, 8, 64), "float32")):
        with T.Kernel(3, threads=128) as bx:
            S = T.alloc_shared((8, 64), "float32")
            full = T.alloc_barrier(128)
            T.annotate_safe_value({A if side == "tensor" else S: 7})
            T.tma_copy(A[bx * 8 - 6, 0], S, barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(S, B[bx, :, :])

    kernel, a = on.compile(main, -1), on.randn(12, 64)
    assert torch.equal(kernel(a).view(24, 64), torch.nn.functional.pad(a, (0, 0, 6, 6), value=7))
    assert "tma_copy: TMA, when" in decisions(kernel)


def pipeline(steps=5, stages=2, registers=(40, 232), consumers=2):
    rows, threads = 64 * consumers, 128 * consumers

    @T.prim_func
    def main(
        A: T.Tensor((rows, 32 * steps), "float16"),
        B: T.Tensor((32 * steps, 64), "float16"),
        bias: T.Tensor((64,), "float32"),
        C: T.Tensor((rows, 64), "float32"),
    ):
        with T.Kernel(1, threads=threads + 128):
            a, b = T.alloc_shared((stages, rows, 32), "float16"), T.alloc_shared((stages, 32, 64), "float16")
            offsets = T.alloc_shared((64,), "float32")
            sums = T.alloc_fragment((rows, 64), "float32")
            full, empty = T.alloc_barrier([128] * stages), T.alloc_barrier([threads] * stages)
            T.copy(bias, offsets)
            with T.ws(consumers):
                T.dec_max_nreg(registers[0])
                for k in T.serial(steps):
                    T.barrier_wait(empty[k % stages], k // stages % 2 ^ 1)
                    T.tma_copy(A[0, k * 32], a[k % stages, :, :], barrier=full[k % stages])
                    T.tma_copy(B[k * 32, 0], b[k % stages, :, :], barrier=full[k % stages])
                    T.barrier_arrive(full[k % stages])
            with T.ws(*range(consumers)):
                T.inc_max_nreg(registers[1])
                for k in T.serial(steps):
                    T.barrier_wait(full[k % stages], k // stages % 2)
                    T.wgmma_gemm(a[k % stages, :, :], b[k % stages, :, :], sums, clear_accum=k == 0)
                    T.wait_wgmma(1)
                    if k > 0:
                        T.barrier_arrive(empty[(k - 1) % stages])
                T.wait_wgmma(0)
                T.warpgroup_fence_operand(sums, num_regs=32)
                for i, j in T.Parallel(rows, 64):
                    C[i, j] = sums[i, j] + offsets[j]

    return main


@pytest.mark.parametrize(
    ("options", "arch", "trades"),
    [({}, None, True), ({"consumers": 1}, None, False), ({"registers": (96, 240)}, None, False), ({}, "sm_80", False)],
    ids=["three_groups", "two_groups", "too_many_registers", "sm_80"],
)
def test_producer_and_consumers(on, options, arch, trades):
    kernel = on.compile(pipeline(**options), [3], arch=arch)
    a, b = on.randn(64 * options.get("consumers", 2), 160).half(), on.randn(160, 64).half()
    bias = on.randn(64)
    torch.testing.assert_close(kernel(a, b, bias), a.float() @ b.float() + bias, rtol=1e-3, atol=1e-3)
    assert arch or bool(kernel.lowered.plan["launches"][0]["entry_registers"]) == trades


def test_a_gemm_that_cannot_run_in_the_background_still_counts_as_a_group(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32"), D: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            c, d = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            T.copy(A, a)
            T.wgmma_gemm(a, a, c, clear_accum=True)
            T.wgmma_gemm(a[:16, :], a, d, clear_accum=True)
            T.wait_wgmma(1)
            T.copy(c, C)
            T.wait_wgmma(0)
            T.copy(d, D)

    a = on.randn(64, 64).half()
    c, d = on.compile(main, [1, 2])(a)
    torch.testing.assert_close(c, a.float() @ a.float(), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(d, c[:16], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("pending", "skips"), [(0, False), (1, False), (1, True)])
def test_wgmma_gemm_in_a_pipelined_loop(on, pending, skips):
    @T.prim_func
    def main(A: T.Tensor((64, 192), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(6, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.wgmma_gemm(a, a, c, transpose_B=True)
                T.wait_wgmma(pending)
                if skips and k % 2 == 0:
                    continue
            T.wait_wgmma(0)
            T.copy(c, C)

    a = on.randn(64, 192).half()
    torch.testing.assert_close(on.compile(main, [1])(a), a.float() @ a.float().T, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("columns", [64, 33])
def test_async_copy_double_buffers(on, columns):
    @T.prim_func
    def main(A: T.Tensor((5, 8, columns), "float16"), B: T.Tensor((5, columns, 8), "float16")):
        with T.Kernel(1, threads=64):
            S = T.alloc_shared((2, 8, columns), "float16")
            T.async_copy(A[0, :, :], S[0, :, :])
            for k in T.serial(5):
                T.async_copy(A[k + 1, :, :], S[(k + 1) % 2, :, :])
                T.ptx_wait_group(1)
                for i, j in T.Parallel(columns, 8):
                    B[k, i, j] = S[k % 2, j, i]
            T.ptx_wait_group(0)

    a = on.randn(5, 8, columns).half()
    assert torch.equal(on.compile(main, [1])(a), a.transpose(1, 2))


def test_cp_async_in_a_parallel_loop_runs_on_into_the_next_row(on):
    @T.prim_func
    def main(A: T.Tensor((256, 2), "float32"), B: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=64):
            S = T.alloc_shared((512,), "float32")
            for i in T.Parallel(128):
                T.ptx_cp_async(T.access_ptr(S[i * 4], "w"), T.access_ptr(A[i * 2, 0], "r"), 4)
            T.ptx_commit_group()
            T.sync_threads()
            T.ptx_wait_group(0)
            for i in T.Parallel(512):
                B[i] = S[511 - i]

    a = on.randn(256, 2)
    assert torch.equal(on.compile(main, [1])(a), a.flatten().flip(0))


@pytest.mark.parametrize("shift", [0, 2])
def test_gathering_with_cp_async_feeds_the_tensor_cores(on, shift):
    @T.prim_func
    def main(A: T.Tensor((100, 72), "float16"), rows: T.Tensor((64,), "int32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=288):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            landed, relayed = T.alloc_barrier(128), T.alloc_barrier(32)
            tx = T.get_thread_binding()
            if tx >= 256:
                T.barrier_wait(landed, 0)
                T.barrier_arrive(relayed)
            elif tx >= 128:
                for step in T.unroll(4):
                    i, j = step * 16 + (tx - 128) // 8, tx % 8 * 8
                    source = A.access_ptr("r", offset=T.max(rows[i], 0) * 72 + j + shift)
                    T.ptx_cp_async(a.access_ptr("w", offset=i * 64 + j), source, 8, rows[i] >= 0)
                T.cp_async_barrier_noinc(landed)
            else:
                T.barrier_wait(landed if shift else relayed, 0)
                T.gemm(a, a, c, transpose_B=True, clear_accum=True)
                T.copy(c, C)

    a, rows = on.randn(100, 72).half(), on.randint(-20, 100, 64)
    gathered = a[rows.clamp(min=0).long(), shift : shift + 64].float() * (rows >= 0)[:, None]
    torch.testing.assert_close(on.compile(main, [2])(a, rows), gathered @ gathered.T, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("mask", "columns"), [(0b1111, 64), (0b0110, 64), (0b1111, 63)])
def test_multicast(on, mask, columns):
    @T.prim_func
    def main(A: T.Tensor((2, 16, columns), "float32"), B: T.Tensor((2, 4, 16, columns), "float32")):
        with T.ClusterKernel(2, 4, cluster_dims=(2, 2), threads=64) as (_, by):
            S = T.alloc_shared((16, columns), "float32")
            full = T.alloc_barrier(64)
            T.tma_copy(A[by // 2, :, :], S, barrier=full, cluster_mask=mask)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(S, B[by // 2, T.block_rank_in_cluster(), :, :])

    a = on.randn(2, 16, columns)
    assert torch.equal(on.compile(main, [1])(a), a[:, None].expand(2, 4, 16, columns))


@pytest.mark.parametrize("signal", ["barrier", "sync", "split"])
def test_blocks_of_a_cluster_pass_tiles_round(on, signal):
    columns = 33 if signal == "sync" else 32

    @T.prim_func
    def main(A: T.Tensor((8, 4, columns), "float32"), B: T.Tensor((8, 4, columns), "float32")):
        with T.Kernel(8, cluster_dims=4, threads=64) as bx:
            mine, theirs = T.alloc_shared((4, columns), "float32"), T.alloc_shared((4, columns), "float32")
            received = T.alloc_barrier(1)
            T.copy(A[bx, :, :], mine)
            neighbour = (T.block_rank_in_cluster() + 1) % 4
            T.copy_cluster(mine, theirs, dst_block=neighbour, remote_barrier=received if signal == "barrier" else None)
            if signal == "barrier":
                T.barrier_wait(received, 0)
            elif signal == "sync":
                T.cluster_sync()
            else:
                T.cluster_arrive()
                T.cluster_wait()
            T.copy(theirs, B[bx, :, :])

    a = on.randn(8, 4, columns)
    assert torch.equal(on.compile(main, [1])(a), a.view(2, 4, 4, columns).roll(1, 1).view_as(a))


def test_the_largest_cluster(on):
    @T.prim_func
    def main(B: T.Tensor((16,), "int32")):
        with T.Kernel(16, cluster_dims=16, threads=32) as bx:
            mine, theirs = T.alloc_shared((1,), "int32"), T.alloc_shared((1,), "int32")
            mine[0] = bx
            T.copy_cluster(mine, theirs, dst_block=15 - bx)
            T.cluster_sync()
            B[bx] = theirs[0]

    b = on.zeros(16, dtype=torch.int32)
    on.compile(main)(b)
    assert b.tolist() == list(range(16))[::-1]


def test_sync_grid(on):
    @T.prim_func
    def main(A: T.Tensor((12, 64), "int32")):
        with T.Kernel(4, 3, threads=64) as (bx, by):
            block, tx = by * 4 + bx, T.get_thread_binding()
            for _ in T.serial(3):
                value = A[(block + 1) % 12, 63 - tx]
                T.sync_grid()
                A[block, tx] = value + 1
                T.sync_grid()

    a = on.randint(0, 1000, 12, 64)
    expected = a.roll(-3, 0).flip(1) + 3
    on.compile(main)(a)
    assert torch.equal(a, expected)


def test_dependent_launches_see_the_previous_result(on):
    @T.prim_func
    def main(A: T.Tensor((512,), "int32"), B: T.Tensor((512,), "int32")):
        with T.Kernel(4) as bx:
            T.pdl_trigger()
            T.pdl_sync()
            for i in T.Parallel(128):
                B[bx * 128 + i] = A[511 - bx * 128 - i] + 1

    kernel, a, b = on.compile(main), on.randint(0, 1000, 512), on.zeros(512, dtype=torch.int32)
    expected = a + 20
    for _ in range(10):
        kernel(a, b)
        kernel(b, a)
    assert kernel.lowered.plan["launches"][0]["dependent"]
    assert torch.equal(a, expected)


@pytest.mark.parametrize(("channels", "stride", "dilation", "pad"), [(32, 1, 1, 1), (24, 2, 1, 0), (3, 1, 2, 2)])
def test_im2col_equals_unfold(on, channels, stride, dilation, pad):
    image = on.randn(2, 7, 9, channels).half()
    unfolded = torch.nn.functional.unfold(image.float().permute(0, 3, 1, 2), 3, dilation, pad, stride)
    expected = unfolded.view(2, channels, 9, -1).permute(0, 3, 2, 1).reshape(-1, 9 * channels).half()
    tiles = [-(-extent // 32) for extent in expected.shape]

    @T.prim_func
    def main(X: T.Tensor(image.shape, "float16"), Y: T.Tensor((tiles[0] * 32, tiles[1] * 32), "float16")):
        with T.Kernel(*tiles, threads=64) as (bx, by):
            S = T.alloc_shared((32, 32), "float16")
            T.im2col(X, S, bx, by, 3, stride, dilation, pad)
            T.copy(S, Y[bx * 32, by * 32])

    padding = (0, -expected.shape[1] % 32, 0, -expected.shape[0] % 32)
    assert torch.equal(on.compile(main, [1])(image), torch.nn.functional.pad(expected, padding))


@pytest.mark.parametrize(
    ("dtype", "meta", "transposed"),
    [("float16", "int16", False), ("int8", "int32", False), ("bfloat16", "uint8", True)],
)
def test_gemm_sp(on, dtype, meta, transposed):
    a = torch.randint(-9, 10, (64, 16, 4)) * (torch.rand(64, 16, 4).argsort() < 2)
    a, b = a.flatten(1).to(getattr(torch, dtype)), torch.randint(-9, 10, (32, 64)).to(getattr(torch, dtype))
    kept, places = (part.T.contiguous() if transposed else part for part in compress(a, getattr(torch, meta)))
    total = "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def main(
        A: T.Tensor(kept.shape, dtype),
        E: T.Tensor(places.shape, meta),
        B: T.Tensor(b.shape, dtype),
        C: T.Tensor((64, 32), total),
    ):
        with T.Kernel(1, threads=128):
            tiles = [T.alloc_shared(tensor.shape, tensor.dtype) for tensor in (A, E, B)]
            sums = T.alloc_fragment((64, 32), total)
            for tensor, tile in zip((A, E, B), tiles, strict=True):
                T.copy(tensor, tile)
            T.gemm_sp(*tiles, sums, transposed, transposed, True, clear_accum=True)
            T.copy(sums, C)

    result = on.compile(main, [3])(*map(on.tensor, (kept, places, b)))
    assert torch.equal(result.cpu().double(), a.double() @ b.double().T)


def test_compress_gives_the_documented_bits():
    kept, places = compress(torch.tensor([[0, 7, 0, 3, 1, 5, 0, 0]]).half(), torch.uint8)
    assert (kept.tolist(), places.tolist()) == ([[7, 3, 1, 5]], [[0b0100_1101]])
    with pytest.raises(ValueError, match="more than two"):
        compress(torch.ones(1, 16).half())


MISUSES = {
    "needs a `barrier`": lambda A, S, bars: T.tma_copy(A, S),
    "needs one barrier": lambda A, S, bars: T.barrier_arrive(bars),
    "needs a barrier from T.alloc_barrier": lambda A, S, bars: T.barrier_wait(S[0], 0),
    "must pick blocks": lambda A, S, bars: T.tma_copy(A, S, barrier=bars[0], cluster_mask=3),
    "blocks are 0 to 0": lambda A, S, bars: T.mbarrier_arrive(bars[0], 1),
    "from global to shared": lambda A, S, bars: T.async_copy(S, A),
    "must be from 1": lambda A, S, bars: T.alloc_barrier(0),
    "cannot be negative": lambda A, S, bars: T.wait_wgmma(-1),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused_at_its_line(message):
    with pytest.raises(CompileError, match=message) as caught:

        @T.prim_func
        def main(A: T.Tensor((64,), "float32")):
            with T.Kernel(1):
                MISUSES[message](A, T.alloc_shared((64,), "float32"), T.alloc_barrier([1, 1]))

    assert message in caught.value.location.text


def test_clusters_are_refused_before_hopper():
    @T.prim_func
    def main(A: T.Tensor((2,), "float32")):
        with T.Kernel(2, cluster_dims=2) as bx:
            A[bx] = 0

    with pytest.raises(UnsupportedError, match="Clusters need sm_90a"):
        tilelang.lower(main, {"kind": "cuda", "arch": "sm_80"})


def test_a_register_request_that_changes_nothing_still_sets_its_role_s_budget(on):
    @T.prim_func
    def main(Y: T.Tensor((384,), "int32")):
        with T.Kernel(1, threads=384):
            t = T.get_thread_binding()
            for role, (count, grows) in enumerate([(232, 1), (168, 0), (104, 0)]):
                with T.ws(role):
                    T.set_max_nreg(count, grows)
                    Y[t] = count

    kernel = on.compile(main, -1)
    assert kernel().tolist() == [232] * 128 + [168] * 128 + [104] * 128
    assert "release_registers<168>" in kernel.get_kernel_source()


def test_roles_of_many_phases_stay_one_chain_of_branches(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=384):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            turn = T.alloc_barrier(256)
            if T.get_thread_binding() < 128:
                T.set_max_nreg(104, 0)
                T.copy(A, a)
                for phase in range(6):
                    T.barrier_arrive(turn)
                    T.barrier_wait(turn, phase % 2)
            elif T.get_thread_binding() < 256:
                T.set_max_nreg(232, 1)
                for phase in (0, 1, 0, 1, 0, 1):
                    T.barrier_arrive(turn)
                    T.barrier_wait(turn, phase)
                T.gemm(a, a, c, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    C[i, j] = c[i, j] + a[i, j]
            else:
                T.set_max_nreg(168, 0)

    a, kernel = on.randint(-2, 3, 64, 64, dtype=torch.float16), on.compile(main, -1)
    assert torch.equal(kernel(a), a.float() @ a.float() + a)
    assert "afresh" in kernel.get_kernel_source() and "if (4 <= warp)" not in kernel.get_kernel_source()


@pytest.mark.parametrize("first", [0, -3])
def test_a_role_of_one_warp_stores_through_the_engine(on, first):
    @T.prim_func
    def main(X: T.Tensor((192, 64), "float16"), Y: T.Tensor((120, 64), "float16"), start: T.int32):
        with T.Kernel(1, threads=160):
            tile, turn = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(160)
            for k in T.serial(3):
                if T.get_thread_binding() < 128:
                    for i, j in T.Parallel(64, 64):
                        tile[i, j] = X[k * 64 + i, j] * 2
                T.barrier_arrive(turn)
                T.barrier_wait(turn, 0)
                if T.get_thread_binding() >= 128:
                    T.copy(tile, Y[start + k * 32, 0])
                T.barrier_arrive(turn)
                T.barrier_wait(turn, 1)

    x, y, kernel = on.randn(192, 64, dtype=torch.float16), on.zeros(120, 64, dtype=torch.float16), on.compile(main)
    kernel(x, y, first)
    assert torch.equal(y, 2 * torch.cat([x[:32], x[64:96], x[128:]])[-first : 120 - first])
    assert "tma_store<" in kernel.get_kernel_source()
