"""8-bit gemms whose operands do not have K as their last dim. Small integers keep every product exact."""

import pytest
import torch

import tilelang.language as T

FP8 = "float8_e4m3fn"
FAST = {"tl.enable_fp8_fast_accum": True}
RELAYED, IN_PLACE = "beside the producer", "transposed by ldmatrix"


def total_of(dtype):
    return "int32" if dtype == "int8" else "float32"


def small(on, dtype, *shape):
    return on.randint(-2, 3, *shape, dtype=T.dtype(dtype).as_torch())


def matmul(N, K, tile, dtype, threads=128, stages=2, ta=False, tb=False, skips=False):
    bm, bn, bk = tile
    M = T.dynamic("M")

    @T.prim_func
    def main(
        A: T.Tensor((K, M) if ta else (M, K), dtype),
        B: T.Tensor((N, K) if tb else (K, N), dtype),
        C: T.Tensor((M, N), total_of(dtype)),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (bx, by):
            a = T.alloc_shared((bk, bm) if ta else (bm, bk), dtype)
            b = T.alloc_shared((bn, bk) if tb else (bk, bn), dtype)
            c = T.alloc_fragment((bm, bn), total_of(dtype))
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[(k * bk, by * bm) if ta else (by * bm, k * bk)], a)
                T.copy(B[(bx * bn, k * bk) if tb else (k * bk, bx * bn)], b)
                if skips and k == 1:
                    continue
                T.gemm(a, b, c, transpose_A=ta, transpose_B=tb)
            T.copy(c, C[by * bm, bx * bn])

    return main


def check_matmul(on, M, N, K, tile, dtype, configs=None, **options):
    kernel = on.compile(matmul(N, K, tile, dtype, **options), -1, pass_configs=configs or {})
    a, b = small(on, dtype, M, K), small(on, dtype, K, N)
    stored = [x.T.contiguous() if options.get(flag) else x for x, flag in ((a, "ta"), (b, "tb"))]
    a = a.double()
    if options.get("skips"):
        a[:, tile[2] : 2 * tile[2]] = 0
    assert torch.equal(kernel(*stored).double(), a @ b.double())
    return kernel.explain()


@pytest.mark.parametrize(
    ("tile", "dtype", "options"),
    [
        ((128, 128, 128), FP8, {"threads": 256, "stages": 3}),
        ((64, 64, 64), "int8", {"ta": True}),
        ((64, 32, 32), "float8_e5m2", {"ta": True, "tb": True}),
        ((64, 48, 96), "int8", {"skips": True}),
    ],
)
def test_spare_warps_transpose_a_fetched_tile(on, tile, dtype, options):
    """The grid is odd and larger than the simulator, so that blocks take several tiles, or none."""
    text = check_matmul(on, 3 * tile[0] - 16, 3 * tile[1] - 16, 400, tile, dtype, **options)
    assert RELAYED in text and "gemm: wgmma" in text


@pytest.mark.parametrize(
    ("configs", "stages", "wanted"),
    [
        ({"tl.disable_relay": True}, 2, IN_PLACE),
        ({"tl.disable_tma_lower": True}, 3, IN_PLACE),
        ({}, 0, IN_PLACE),
        ({"tl.disable_stmatrix": True}, 2, "gemm: wgmma"),
        ({"tl.disable_operand_transpose": True}, 2, "no transposed copy, as it is turned off"),
    ],
)
def test_other_ways(on, configs, stages, wanted):
    text = check_matmul(on, 64, 128, 320, (64, 128, 64), "int8", configs, stages=stages)
    assert wanted in text and RELAYED not in text


def chained(S, dtype, bn, threads, sums_weights=False, keys_are_values=False, k_last=False):
    """`(Q @ K.T % 3) @ V`, which has the dependences of attention."""
    bm, D, total = threads // 2, 128, total_of(dtype)

    @T.prim_func
    def main(
        Q: T.Tensor((2 * bm, D), dtype),
        K: T.Tensor((S, D), dtype),
        V: T.Tensor((D, S) if k_last else (S, D), dtype),
        O: T.Tensor((2 * bm, D), total),
    ):
        with T.Kernel(2, threads=threads) as x:
            q, keys = T.alloc_shared((bm, D), dtype), T.alloc_shared((bn, D), dtype)
            values = keys if keys_are_values else T.alloc_shared((D, bn) if k_last else (bn, D), dtype)
            s, p = T.alloc_fragment((bm, bn), total), T.alloc_fragment((bm, bn), dtype)
            o, top = T.alloc_fragment((bm, D), total), T.alloc_fragment((bm,), total)
            T.copy(Q[x * bm, 0], q)
            T.clear(o)
            T.clear(top)
            for k in T.Pipelined(S // bn, num_stages=2):
                T.copy(K[k * bn, 0], keys)
                if not keys_are_values:
                    T.copy(V[(0, k * bn) if k_last else (k * bn, 0)], values)
                T.gemm(q, keys, s, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
                for i, j in T.Parallel(bm, bn):
                    p[i, j] = T.cast(s[i, j], "int32") % 3
                if sums_weights:
                    T.reduce_sum(p, top, dim=1, clear=False)
                T.gemm(p, values, o, transpose_B=k_last)
            for i, j in T.Parallel(bm, D):
                O[x * bm + i, j] = o[i, j] + top[i]

    return main


@pytest.mark.parametrize(
    ("dtype", "bn", "threads", "configs", "options", "wanted"),
    [
        (FP8, 128, 256, FAST, {}, "the last gemm runs after"),
        (FP8, 64, 128, {}, {}, "promoted"),
        ("int8", 32, 128, {}, {"sums_weights": True}, RELAYED),
        ("int8", 64, 256, {}, {"keys_are_values": True}, "has other uses"),
        (FP8, 64, 256, FAST, {"k_last": True}, "the last gemm runs after"),
        ("int8", 64, 128, {"tl.disable_wgmma": True}, {}, "by shuffles"),
    ],
)
def test_an_accumulator_becomes_an_operand_in_registers(on, dtype, bn, threads, configs, options, wanted):
    kernel = on.compile(chained(384, dtype, bn, threads, **options), -1, pass_configs=configs)
    q, k, v = (small(on, dtype, rows, 128) for rows in (threads, 384, 384))
    p = q.double() @ k.double().T % 3
    expected = p @ (k if options.get("keys_are_values") else v).double()
    v = v.T.contiguous() if options.get("k_last") else v
    assert torch.equal(kernel(q, k, v).double(), expected + p.sum(1, True) * options.get("sums_weights", 0))
    text = kernel.explain()
    assert wanted in text and "through shared memory" not in text


def test_a_slice_of_a_tile_that_changes(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "int8"), B: T.Tensor((2, 96, 128), "int8"), C: T.Tensor((64, 64), "int32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "int8"), T.alloc_shared((2, 96, 128), "int8")
            c = T.alloc_fragment((64, 64), "int32")
            T.copy(A, a)
            T.copy(B, b)
            T.clear(c)
            for k in T.serial(2):
                T.gemm(a, b[k, 8:72, 48:112], c)
                for i, j in T.Parallel(96, 128):
                    b[1, i, j] += 1
            T.copy(c, C)

    kernel, a, b = on.compile(main, -1), small(on, "int8", 64, 64), small(on, "int8", 2, 96, 128)
    assert torch.equal(kernel(a, b).double(), a.double() @ (b.double().sum(0) + 1)[8:72, 48:112])
    assert IN_PLACE in kernel.explain()


def test_a_jump_between_a_fetch_and_its_gemm_passes_the_relayed_tile_on(on):
    @T.prim_func
    def main(
        A: T.Tensor((64, 512), "int8"), B: T.Tensor((512, 64), "int8"), C: T.Tensor((64, 64), "int32"), n: T.int32
    ):
        with T.Kernel(1, threads=128):
            a, b, c = (
                T.alloc_shared((64, 64), "int8"),
                T.alloc_shared((64, 64), "int8"),
                T.alloc_fragment((64, 64), "int32"),
            )
            T.clear(c)
            for _ in T.serial(3):
                for k in T.Pipelined(8, num_stages=2):
                    T.copy(A[0, k * 64], a)
                    T.copy(B[k * 64, 0], b)
                    if k == n:
                        break
                    T.gemm(a, b, c)
            T.copy(c, C)

    kernel, a, b = on.compile(main, 2), small(on, "int8", 64, 512), small(on, "int8", 512, 64)
    assert torch.equal(kernel(a, b, 5).double(), 3 * a[:, :320].double() @ b[:320].double())
    assert RELAYED in kernel.explain()


def test_the_relay_follows_a_program_that_transposes_in_another_order(on):
    @T.prim_func
    def main(A: T.Tensor((512, 64), "int8"), B: T.Tensor((512, 64), "int8"), C: T.Tensor((64, 64), "int32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "int8"), T.alloc_shared((64, 64), "int8")
            left, right = T.alloc_shared((64, 64), "int8"), T.alloc_shared((64, 64), "int8")
            c = T.alloc_fragment((64, 64), "int32")
            T.clear(c)
            for _ in T.serial(3):
                for k in T.Pipelined(8, num_stages=2):
                    T.copy(A[k * 64, 0], a)
                    T.copy(B[k * 64, 0], b)
                    for i, j in T.Parallel(64, 64):
                        right[i, j] = b[j, i]
                    for i, j in T.Parallel(64, 64):
                        left[i, j] = a[j, i]
                    T.gemm(left, right, c, transpose_B=True)
            T.copy(c, C)

    kernel, a, b = on.compile(main, 2), small(on, "int8", 512, 64), small(on, "int8", 512, 64)
    assert torch.equal(kernel(a, b).double(), 3 * a.double().T @ b.double())
    assert kernel.explain().count(RELAYED) == 2
