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


@pytest.mark.parametrize("forwards", [True, False])
def test_an_epilogue_through_the_programs_own_shared_tile(on, forwards):
    @T.prim_func
    def main(A: T.Tensor((200, 64), "float16"), C: T.Tensor((200, 200), "float16")):
        with T.Kernel(4, 4) as (bx, by):
            a, b, out = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A[by * 64, 0], a)
            T.copy(A[bx * 64, 0], b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, out)
            T.copy(out, C[by * 64, bx * 64])

    kernel = on.compile(main, -1, pass_configs={"tl.disable_tile_forwarding": not forwards})
    a = on.randint(-2, 3, 200, 64, dtype=torch.float16)
    assert torch.equal(kernel(a).float(), a.float() @ a.float().T)
    assert ("tl::tma_store<" in kernel.get_kernel_source()) == forwards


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
    from test_gemm import matmul

    func = matmul(4096, 4096, 4096, (*tile, 64), threads, stages=2, tb=True, dtype="bfloat16")
    binary = tilelang.compile(func, -1, target={"kind": "cuda", "arch": "sm_90a"}).build().binary
    assert re.findall(r"(\d+) bytes spill", binary.log) == ["0", "0"]
    assert "wgmma.mma_async" in binary.ptx and "cp.async.bulk.tensor" in binary.ptx
    if shutil.which("cuobjdump") and shutil.which("nvdisasm"):
        (tmp_path / "gemm.cubin").write_bytes(binary.cubin)
        sass = subprocess.check_output(["cuobjdump", "-sass", tmp_path / "gemm.cubin"], text=True)
        assert "HGMMA" in sass and "UTMALDG" in sass


@pytest.mark.parametrize("reads_back", [False, True])
def test_an_accumulator_is_added_by_tma_only_if_nothing_looks_at_the_sum(on, reads_back):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32"), Seen: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for _ in range(3):
                T.atomic_add(C, c)
            if reads_back:
                T.sync_threads()
                for i in T.Parallel(64):
                    Seen[i] = T.atomic_max(C[i, i], -1e9, return_prev=True)

    kernel = on.compile(main)
    a, c, seen = on.randint(-2, 3, 64, 64, dtype=torch.float16), on.zeros(64, 64), on.zeros(64)
    kernel(a, c, seen)
    assert torch.equal(c, 3 * a.float() @ a.float())
    assert torch.equal(seen, c.diagonal() * reads_back)
    assert ("tl::tma_store<true>" in kernel.get_kernel_source()) != reads_back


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
