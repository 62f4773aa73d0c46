"""Rescheduled loops must equal their sequential reading at every trip count and depth."""

import itertools
import re
import shutil
import subprocess

import pytest
import torch

import tilelang
import tilelang.language as T


def chained(rows, stages, threads, order):
    """O = sum over k of (masked(Q K_k^T + bias_k) mod 4) V_k, with O halved in between. All values stay exact."""
    length = T.dynamic("length")

    @T.prim_func
    def main(
        Q: T.Tensor((rows * 2, 64), "float16"),
        K: T.Tensor((length, 64), "float16"),
        V: T.Tensor((length, 64), "float16"),
        Bias: T.Tensor((length,), "float32"),
        trips: T.int32,
        O: T.Tensor((rows * 2, 64), "float32"),
        Sums: T.Tensor((rows * 2,), "float32"),
    ):
        with T.Kernel(2, threads=threads) as bx:
            q = T.alloc_shared((rows, 64), "float16")
            k = T.alloc_shared((64, 64), "float16")
            v = T.alloc_shared((64, 64), "float16")
            bias = T.alloc_shared((64,), "float32")
            s = T.alloc_fragment((rows, 64), "float32")
            p = T.alloc_fragment((rows, 64), "float16")
            o = T.alloc_fragment((rows, 64), "float32")
            sums = T.alloc_fragment((rows,), "float32")
            T.copy(Q[bx * rows, 0], q)
            T.clear(o)
            T.clear(sums)
            for step in T.Pipelined(trips, num_stages=stages):
                T.copy(K[step * 64, 0], k)
                if order == "loads first":
                    T.copy(V[step * 64, 0], v)
                T.copy(Bias[step * 64], bias)
                T.clear(s)
                T.gemm(q, k, s, transpose_B=True)
                for i, j in T.Parallel(rows, 64):
                    s[i, j] = T.int32(s[i, j] + bias[j]) % 4
                for i, j in T.Parallel(rows, 64):
                    s[i, j] = T.if_then_else(step * 64 + j <= bx * rows + i + 100, s[i, j], 0)
                T.copy(s, p)
                if order != "sum last":
                    T.reduce_sum(s, sums, clear=False)
                for i, j in T.Parallel(rows, 64):
                    o[i, j] *= 0.5
                if order != "loads first":
                    T.copy(V[step * 64, 0], v)
                T.gemm(p, v, o)
                if order == "sum last":
                    T.reduce_sum(s, sums, clear=False)
            T.copy(o, O[bx * rows, 0])
            T.copy(sums, Sums[bx * rows])

    return main


def check_chained(on, rows, stages, threads, order, configs=None):
    kernel = on.compile(chained(rows, stages, threads, order), [-2, -1], pass_configs=configs or {})
    q, k, v = (on.randint(-2, 3, count, 64, dtype=torch.float16) for count in (rows * 2, 400, 400))
    bias = on.randint(0, 4, 400, dtype=torch.float32)
    padded_k, padded_v = (torch.nn.functional.pad(x.double(), (0, 0, 0, 48)) for x in (k, v))
    weights = (q.double() @ padded_k.T + torch.nn.functional.pad(bias, (0, 48))).remainder(4).tril(100)
    for trips in (0, 1, 2, 7):
        expected = torch.zeros_like(q).double()
        for part in (slice(step * 64, step * 64 + 64) for step in range(trips)):
            expected = expected / 2 + weights[:, part] @ padded_v[part]
        out, sums = kernel(q, k, v, bias, trips)
        assert torch.equal(out.double(), expected)
        assert torch.equal(sums.double(), weights[:, : trips * 64].sum(1))
    return [text for _, text in kernel.lowered.decisions]


@pytest.mark.parametrize(
    ("rows", "stages", "threads", "order"),
    [(64, 1, 128, "plain"), (128, 1, 256, "loads first"), (128, 4, 256, "sum last"), (192, 2, 384, "plain")],
)
def test_the_last_gemm_overlaps_the_next_iteration(on, rows, stages, threads, order):
    assert any("next iteration" in text for text in check_chained(on, rows, stages, threads, order))


@pytest.mark.parametrize("switch", ["ping_pong", "gemm_overlap", "mask_specialization", "warp_specialized"])
def test_chained_gemms_under_each_switch(on, switch):
    decisions = check_chained(on, 128, 3, 256, "plain", {f"tl.disable_{switch}": True})
    assert any("next iteration" in text for text in decisions) == (switch in ("ping_pong", "mask_specialization"))
    assert any(text.startswith("mask") for text in decisions) == (switch != "mask_specialization")


@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_skipped_steps_and_two_loops_on_one_buffer(on, arch):
    @T.prim_func
    def main(A: T.Tensor((64, 512), "float16"), Keep: T.Tensor((8,), "int32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=3):
                if Keep[k] != 0:
                    T.copy(A[0, k * 64], a)
                    T.gemm(a, a, c, transpose_B=True)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, c)
            T.copy(c, C)

    kernel = on.compile(main, -1, arch)
    a = on.randint(-2, 3, 64, 512, dtype=torch.float16)
    tiles = a.float().split(64, 1)
    for keep in ([0] * 8, [1, 0, 0, 1, 1, 1, 0, 1]):
        expected = sum(x @ x.T for x in itertools.compress(tiles, keep)) + sum(x @ x for x in tiles[:3])
        assert torch.equal(kernel(a, on.tensor(keep, torch.int32)), expected)


@pytest.mark.parametrize(("panel", "order"), [(3, "row"), (2, "column"), (16, "row")])
def test_every_block_runs_once_in_any_order(on, panel, order):
    n = T.dynamic("n")

    @T.prim_func
    def main(Visits: T.Tensor((2, n, 5), "int32")):
        with T.Kernel(5, n, 2, threads=1) as (bx, by, bz):
            T.use_swizzle(panel, order)
            T.atomic_add(Visits[bz, by, bx], 1)

    kernel = on.compile(main)
    for rows in (1, 7):
        visits = on.zeros(2, rows, 5, dtype=torch.int32)
        kernel(visits)
        assert visits.eq(1).all()


@pytest.mark.parametrize(("tile", "threads"), [((128, 256), 256), ((64, 128), 128), ((192, 192), 384)])
def test_the_plain_gemm_compiles_to_hopper_instructions_without_spills(tile, threads, tmp_path):
    from examples.gemm import matmul

    func = matmul.get_tir(4096, 4096, 4096, *tile, 64, 2, threads)
    binary = tilelang.compile(func, -1, target={"kind": "cuda", "arch": "sm_90a"}).build().binary
    assert re.findall(r"(\d+) bytes spill", binary.log) == ["0", "0"]
    assert "wgmma.mma_async" in binary.ptx and "cp.async.bulk.tensor" in binary.ptx
    if shutil.which("cuobjdump") and shutil.which("nvdisasm"):
        (tmp_path / "gemm.cubin").write_bytes(binary.cubin)
        sass = subprocess.check_output(["cuobjdump", "-sass", tmp_path / "gemm.cubin"], text=True)
        assert "HGMMA" in sass and "UTMALDG" in sass


def tile_of(x, step):
    return x[step * 64 : step * 64 + 64].float()


@pytest.mark.parametrize(("stages", "threads"), [(1, 128), (1, 256), (2, 256)])
def test_the_last_gemms_tile_may_be_fetched_first(on, stages, threads):
    rows = threads // 2

    @T.prim_func
    def main(Q: T.Tensor((rows, 64), "float16"), K: T.Tensor((256, 64), "float16"), O: T.Tensor((rows, 64), "float32")):
        with T.Kernel(1, threads=threads):
            q = T.alloc_shared((rows, 64), "float16")
            k, v = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            s, o = (T.alloc_fragment((rows, 64), "float32") for _ in range(2))
            p = T.alloc_fragment((rows, 64), "float16")
            T.copy(Q, q)
            T.clear(o)
            for step in T.Pipelined(4, num_stages=stages):
                T.copy(K[192 - step * 64, 0], v)
                T.copy(K[step * 64, 0], k)
                T.gemm(q, k, s, clear_accum=True)
                T.copy(s, p)
                T.gemm(p, v, o)
            T.copy(o, O)

    q, k = (on.randint(-2, 3, count, 64, dtype=torch.float16) for count in (rows, 256))
    expected = sum(q.float() @ tile_of(k, step) @ tile_of(k, 3 - step) for step in range(4))
    assert torch.equal(on.compile(main, -1)(q, k), expected)


@pytest.mark.parametrize(("stages", "fills"), [(1, 2), (2, 3), (2, 2)])
def test_a_buffer_refilled_between_the_gemms_of_one_step(on, stages, fills):
    @T.prim_func
    def main(Q: T.Tensor((128, 64), "float16"), K: T.Tensor((384, 64), "float16"), O: T.Tensor((128, 64), "float32")):
        with T.Kernel(1, threads=256):
            q = T.alloc_shared((128, 64), "float16")
            k, v = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            s, o = (T.alloc_fragment((128, 64), "float32") for _ in range(2))
            p = T.alloc_fragment((128, 64), "float16")
            T.copy(Q, q)
            T.clear(o)
            for step in T.Pipelined(3, num_stages=stages):
                T.copy(K[step * 64, 0], k)
                T.gemm(q, k, s, clear_accum=True)
                T.copy(K[step * 64 + 64, 0], k)
                T.gemm(q, k, s)
                if fills == 3:
                    T.copy(K[step * 64 + 128, 0], k)
                    T.gemm(q, k, s)
                T.copy(s, p)
                T.copy(K[step * 64, 0], v)
                T.gemm(p, v, o)
            T.copy(o, O)

    q, k = (on.randint(-2, 3, count, 64, dtype=torch.float16) for count in (128, 384))
    expected = sum(q.float() @ tile_of(k, step + fill) @ tile_of(k, step) for step in range(3) for fill in range(fills))
    assert torch.equal(on.compile(main, -1)(q, k), expected)


def test_a_buffer_refilled_in_the_arithmetic_between_gemms(on):
    @T.prim_func
    def main(K: T.Tensor((256, 64), "float16"), O: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            k, v, b, c = (T.alloc_shared((64, 64), "float16") for _ in range(4))
            s, o, t = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
            p = T.alloc_fragment((64, 64), "float16")
            T.clear(o)
            for step in T.Pipelined(3, num_stages=1):
                T.copy(K[step * 64, 0], k)
                T.gemm(k, k, s, clear_accum=True)
                T.copy(K[0, 0], b)
                for i, j in T.Parallel(64, 64):
                    p[i, j] = s[i, j] + b[i, j]
                T.copy(K[64, 0], b)
                T.copy(K[128, 0], c)
                T.copy(c, t)
                for i, j in T.Parallel(64, 64):
                    p[i, j] += t[i, j] + b[i, j]
                T.copy(K[step * 64, 0], v)
                T.gemm(p, v, o)
            T.copy(o, O)

    k = on.randint(-2, 3, 256, 64, dtype=torch.float16)
    tiles = k.float().split(64)[:3]
    assert torch.equal(on.compile(main, -1)(k), sum((x @ x + sum(tiles)) @ x for x in tiles))


@pytest.mark.parametrize("arch", [None, "sm_80"])
@pytest.mark.parametrize("gemms", [1, 2])
def test_a_trip_count_is_read_once(on, gemms, arch):
    @T.prim_func
    def main(K: T.Tensor((512, 64), "float16"), trips: T.int32, O: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            k, v = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            s, o = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            p = T.alloc_fragment((64, 64), "float16")
            left = T.alloc_var("int32")
            T.clear(o)
            for _ in T.serial(3):
                left = trips
                for step in T.Pipelined(left, num_stages=2):
                    left -= 1
                    T.copy(K[step * 64, 0], k)
                    if gemms == 1:
                        T.gemm(k, k, o)
                    else:
                        T.gemm(k, k, s, clear_accum=True)
                        T.copy(s, p)
                        T.copy(K[step * 64, 0], v)
                        T.gemm(p, v, o)
            T.copy(o, O)

    k = on.randint(-2, 3, 512, 64, dtype=torch.float16)
    expected = 3 * sum(x.matrix_power(gemms + 1) for x in k.float().split(64)[:5])
    assert torch.equal(on.compile(main, -1, arch)(k, 5), expected)


@pytest.mark.parametrize("case", ["part", "view"])
def test_a_clear_is_kept_if_more_than_the_gemm_sees_it(on, case):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 128), "float32"), D: T.Tensor((8192,), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((64, 128), "float16")
            c = T.alloc_fragment((64, 128), "float32")
            T.copy(A, a)
            T.copy(A[0, 0], b)
            T.fill(c, 7)
            T.clear(c)
            if case == "part":
                T.gemm(a, a, c[:, 0:64])
            else:
                T.copy(T.reshape(c, (8192,)), D)
                T.gemm(a, b, c)
            T.copy(c, C)

    a, c, d = on.randint(-2, 3, 64, 64, dtype=torch.float16), on.zeros(64, 128), on.zeros(8192)
    on.compile(main)(a, c, d)
    assert torch.equal(c, torch.nn.functional.pad(a.float() @ a.float(), (0, 64)))
    assert not d.any()


def test_a_mask_that_follows_the_thread_does_not_become_the_gemms_clear(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            thread = T.alloc_var("int32")
            thread = T.get_thread_binding()
            odd = thread % 2
            T.copy(A, a)
            T.fill(c, 7)
            as_in_wgmma = T.Fragment(
                (64, 64), lambda i, j: (i // 16 * 32 + i % 8 * 4 + j % 8 // 2, j // 8 * 4 + i % 16 // 8 * 2 + j % 2)
            )
            for i, j in T.Parallel(64, 64, loop_layout=as_in_wgmma):
                c[i, j] = T.if_then_else(odd == 1, 0, c[i, j] + 1)
            T.gemm(a, a, c)
            T.copy(c, C)

    kernel, a = on.compile(main, -1), on.randint(-2, 3, 64, 64, dtype=torch.float16)
    kept = kernel(a) - a.float() @ a.float()
    assert kept.eq(0).sum() == kept.eq(8).sum() == 2048
    # All lanes must give a `wgmma` the same operands.
    assert not any("odd" in line for line in kernel.get_kernel_source().splitlines() if "wgmma" in line)


def test_a_stage_is_not_refilled_under_slow_loads(on):
    """Bank conflicts keep the loads queued for longer than the next copy takes to arrive."""

    @T.prim_func
    def main(X: T.Tensor((128 * 24, 64), "float32"), Y: T.Tensor((128, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((128, 64), "float32")
            row = T.alloc_local((64,), "float32")
            sums = T.alloc_local((64,), "float32")
            thread = T.get_thread_binding()
            T.clear(sums)
            for k in T.Pipelined(24, num_stages=1):
                T.copy(X[k * 128, 0], tile)
                for j in T.unroll(64):
                    row[j] = tile[thread, j]
                for j in T.unroll(64):
                    sums[j] += row[j]
            T.copy(sums, Y[thread, 0])

    kernel = on.compile(main, -1)
    x = on.randint(-9, 10, 128 * 24, 64, dtype=torch.float32)
    assert torch.equal(kernel(x), x.view(24, 128, 64).sum(0))
    assert re.search(r"fence_proxy_async\(\);\s*tl::sync_warp\(\);[^;]*mbarrier_arrive", kernel.get_kernel_source())


def test_blocks_that_wait_for_earlier_ones_keep_their_order(on):
    @T.prim_func
    def main(X: T.Tensor((6, 4), "int32"), Totals: T.Tensor((6,), "int32")):
        with T.Kernel(6, threads=1) as bx:
            total = T.alloc_var("int32", init=T.if_then_else(bx == 0, 1, 0))
            while total == 0:
                total = T.atomic_load(Totals[bx - 1], memory_order="relaxed")
            for k in T.Pipelined(bx + 1, num_stages=2):
                total += X[k, 0]
            T.atomic_store(Totals[bx], total, memory_order="relaxed")

    kernel = on.compile(main)
    x, totals = on.randint(1, 9, 6, 4), on.zeros(6, dtype=torch.int32)
    kernel(x, totals)
    assert torch.equal(totals.long(), x[:, 0].cumsum(0).cumsum(0) + 1)
    assert not any("longest first" in text for _, text in kernel.lowered.decisions)


def test_blocks_that_wait_for_earlier_ones_are_not_paired(on):
    @T.prim_func
    def main(A: T.Tensor((64, 128), "float16"), Done: T.Tensor((135,), "int32"), O: T.Tensor((134, 64, 64), "float32")):
        with T.Kernel(134) as bx:
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            while T.atomic_add(Done[bx], 0, return_prev=True) < 128:
                pass
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, c)
            T.copy(c, O[bx, :, :])
            T.atomic_add(Done[bx + 1], 1)

    a, done = on.randint(-2, 3, 64, 128, dtype=torch.float16), on.tensor([128] + [0] * 134, torch.int32)
    expected = sum(x @ x for x in a.float().split(64, 1))
    assert torch.equal(on.compile(main, -1)(a, done), expected.expand(134, 64, 64))


@pytest.mark.parametrize(("switch", "blocks"), [(None, 1), (None, 133), ("alternate_stages", 1), ("stmatrix", 1)])
def test_a_computed_operand_takes_two_stages_in_turn(on, switch, blocks):
    """One warp group multiplies rows that the other one wrote."""

    @T.prim_func
    def main(K: T.Tensor((300, 64), "float16"), trips: T.int32, O: T.Tensor((blocks, 128, 64), "float32")):
        with T.Kernel(blocks, threads=256) as bx:
            k, computed = (T.alloc_shared((128, 64), "float16") for _ in range(2))
            s, o = (T.alloc_fragment((128, 64), "float32") for _ in range(2))
            T.clear(o)
            for step in T.Pipelined(trips, num_stages=2):
                T.copy(K[step * 64, 0], k)
                T.gemm(k, k[0:64, :], s, clear_accum=True)
                T.copy(s, computed)
                T.gemm(k, computed[64:128, :], o)
            T.copy(o, O[bx, :, :])

    kernel = on.compile(main, -1, pass_configs={f"tl.disable_{switch}": True} if switch else {})
    k = on.randint(-2, 3, 300, 64, dtype=torch.float16)
    tiles = torch.nn.functional.pad(k.float(), (0, 0, 0, 84)).unfold(0, 128, 64).mT
    for trips in (0, 1, 2, 5) if blocks == 1 else (1,):
        expected = (tiles[:trips] @ tiles[:trips, 64:] @ tiles[:trips, :64]).sum(0)
        assert torch.equal(kernel(k, trips), expected.expand(blocks, 128, 64))
    assert ("two stages in turn" in kernel.explain()) == (switch != "alternate_stages")
    assert ("stmatrix" in kernel.explain()) == (switch != "stmatrix")


@pytest.mark.parametrize("is_on", [True, False])
def test_a_load_started_before_a_barrier_is_not_read_only(on, is_on):
    @T.prim_func
    def main(X: T.Tensor((1000,), "float32"), W: T.Tensor((1000,), "float32"), Y: T.Tensor((1000,), "float32")):
        with T.Kernel(1):
            x, w = (T.alloc_fragment((1024,), "float32") for _ in range(2))
            total = T.alloc_fragment((1,), "float32")
            T.copy(X[0], x)
            T.copy(W[0], w)
            T.reduce_sum(x, total)
            for i in T.Parallel(1024):
                Y[i] = w[i] * total[0]

    kernel = on.compile(main, -1, pass_configs={"tl.disable_early_loads": not is_on})
    x, w = on.randint(-9, 10, 2, 1000, dtype=torch.float32)
    assert torch.equal(kernel(x, w), w * x.sum())
    assert re.findall(r"TL_RESTRICT (\w)", kernel.get_kernel_source()) == (["X"] if is_on else ["X", "W"])


def test_a_thread_that_copies_from_several_rows_copies_asynchronously(on):
    @T.prim_func
    def main(X: T.Tensor((4, 512), "float32"), Y: T.Tensor((4, 512), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((4, 512), "float32")
            T.copy(X, tile)
            for i, j in T.Parallel(4, 512):
                Y[i, j] = tile[3 - i, 511 - j]

    kernel, x = on.compile(main, -1), on.randn(4, 512)
    assert torch.equal(kernel(x), x.flip(0, 1))
    assert "move_async<16>" in kernel.get_kernel_source()


@pytest.mark.parametrize(("staged", "trips"), [("float16", 1), ("float16", 5), ("float32", 5)])
def test_both_of_two_slots_are_in_flight_and_hold_the_tensors_type(on, staged, trips):
    @T.prim_func
    def main(X: T.Tensor((trips, 1024), "float16"), Y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            tile, row = T.alloc_shared((1024,), staged), T.alloc_fragment((1024,), "float32")
            total = T.alloc_fragment((1024,), "float32")
            T.clear(total)
            for k in T.Pipelined(trips, num_stages=2):
                T.copy(X[k, 0], tile, disable_tma=True)
                T.copy(tile, row)
                for i in T.Parallel(1024):
                    total[i] = total[i] * 2 + row[i]
            T.copy(total, Y)

    x, kernel = on.randint(-9, 9, trips, 1024, dtype=torch.float16), on.compile(main, [1])
    assert torch.equal(kernel(x), sum(x[k].float() * 2 ** (trips - 1 - k) for k in range(trips)))
    source = kernel.get_kernel_source()
    assert "await_copies<1>" in source and "tl::shared<float>" not in source


def test_turns_and_the_consumers_barrier_have_different_ids(on):
    @T.prim_func
    def main(X: T.Tensor((128, 64), "float16"), Y: T.Tensor((128, 64), "float32")):
        with T.Kernel(1, threads=256):
            q, keys, values = (T.alloc_shared((rows, 64), "float16") for rows in (128, 64, 64))
            scores, acc = T.alloc_fragment((128, 64), "float32"), T.alloc_fragment((128, 64), "float32")
            weights, staged = T.alloc_fragment((128, 64), "float16"), T.alloc_shared((128, 64), "float32")
            T.copy(X, q)
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(X[k * 64, 0], keys)
                T.gemm(q, keys, scores, transpose_B=True, clear_accum=True)
                T.copy(scores, weights)
                T.copy(X[k * 64, 0], values)
                T.gemm(weights, values, acc)
            T.copy(acc, staged)
            for i, j in T.Parallel(128, 64):
                Y[i, j] = staged[127 - i, j]

    x, kernel = on.randint(-1, 2, 128, 64, dtype=torch.float16), on.compile(main, [1])
    source = kernel.get_kernel_source()
    assert "named_barrier_arrive" in source and "named_barrier_sync(3, 256)" in source
    assert torch.equal(kernel(x), (x.float() @ x.float().T @ x.float()).flip(0))


@pytest.mark.parametrize("arch", ["sm_80", None])
def test_looking_past_a_guard_neither_divides_by_zero_nor_leaves_a_table(on, arch):
    @T.prim_func
    def main(X: T.Tensor((16, 256), "float32"), G: T.Tensor(16, "int32"), zero: T.int32, Y: T.Tensor(256, "float32")):
        with T.Kernel(1, threads=64):
            row, table = T.alloc_shared(256, "float32"), T.alloc_shared(4, "int32")
            sums = T.alloc_fragment(256, "float32")
            T.clear(sums)
            T.copy(G[0], table)
            for k in T.Pipelined(16, num_stages=3):
                divisor = G[k]
                if divisor == 0:
                    break
                shift = G[k // zero] if zero > 0 else 1
                T.copy(X[12 // divisor + table[k] + shift, :], row)
                for i in T.Parallel(256):
                    sums[i] += row[255 - i]
            T.copy(sums, Y)

    x, steps = on.randint(-3, 3, 16, 256).float(), on.tensor([3, 1, 2, 4] + [0] * 12, torch.int32)
    kernel = on.compile(main, -1, arch=arch)
    assert "started ahead" in kernel.explain()
    assert torch.equal(kernel(x, steps, 0), x[[8, 14, 9, 8]].sum(0).flip(0))


@pytest.mark.parametrize("is_off, stages", [(False, 6), (True, 2)])
def test_idle_shared_memory_gives_a_short_loop_more_stages(on, is_off, stages):
    @T.prim_func
    def main(A: T.Tensor((128, 256), T.float16), B: T.Tensor((256, 256), T.float16), C: T.Tensor((128, 256))):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 32), T.float16), T.alloc_shared((256, 32), T.float16)
            acc = T.alloc_fragment((128, 256), T.float32)
            T.clear(acc)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C)

    kernel = on.compile(main, [2], pass_configs={"tl.disable_extra_stages": is_off})
    a, b = (on.randint(-2, 3, rows, 256, dtype=torch.float16) for rows in (128, 256))
    assert torch.equal(kernel(a, b), a.float() @ b.float().T)
    assert f"producer warp, {stages} stages" in kernel.explain()


@pytest.mark.parametrize(("blocks", "is_overlapped"), [(2, True), (1000, False)])
def test_many_short_blocks_await_each_gemm(blocks, is_overlapped):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((blocks, 2, 64, 64), "float32")):
        with T.Kernel(blocks, threads=128) as bx:
            a, (c, d) = T.alloc_shared((64, 64), "float16"), [T.alloc_fragment((64, 64), "float32") for _ in "cd"]
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.gemm(a, a, d, transpose_B=True, clear_accum=True)
            T.copy(c, C[bx, 0, :, :])
            T.copy(d, C[bx, 1, :, :])

    source = tilelang.compile(main, target="cuda -arch=sm_90a").get_kernel_source()
    assert ("wgmma_wait<1>" in source) == is_overlapped


@pytest.mark.parametrize(("stride", "is_streamed"), [(512, True), (128, False)])
def test_only_tiles_that_no_other_block_reads_are_evicted_first(stride, is_streamed):
    @T.prim_func
    def main(X: T.Tensor((1 << 19, 64), "float16"), Y: T.Tensor((1 << 16, 64), "float32")):
        with T.Kernel(1024) as bx:
            tile, sums = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(X[bx * stride + k * 64, 0], tile)
                T.gemm(tile, tile, sums)
            T.copy(sums, Y[bx * 64, 0])

    source = tilelang.lower(main, target="cuda -arch=sm_90a").kernel_source
    assert set(re.findall(r"tma_fetch<0, (\d)>", source)) == {"1" if is_streamed else "0"}
