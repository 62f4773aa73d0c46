"""fp8 GEMM with a scale for each 1x128 strip of A and each 128x128 block of B."""

import torch

import tilelang
import tilelang.language as T

BLOCK = 128


@tilelang.jit
def fp8_block_gemm(A, B, scale_A, scale_B, block_M=128, blocks_N=2):
    """`A @ B.T`. A tile spans `blocks_N` blocks of B, which take turns at one accumulator to save registers."""
    M = T.dynamic("M")
    N, K = T.const("N, K")
    A: T.Tensor((M, K), T.float8_e4m3fn)
    B: T.Tensor((N, K), T.float8_e4m3fn)
    scale_A: T.Tensor((M, T.ceildiv(K, BLOCK)), T.float32)
    scale_B: T.Tensor((T.ceildiv(N, BLOCK), T.ceildiv(K, BLOCK)), T.float32)
    C = T.empty((M, N), T.bfloat16)

    with T.Kernel(T.ceildiv(N, blocks_N * BLOCK), T.ceildiv(M, block_M), threads=2 * block_M) as (bx, by):
        a = T.alloc_shared((block_M, BLOCK), T.float8_e4m3fn)
        b = T.alloc_shared((blocks_N * BLOCK, BLOCK), T.float8_e4m3fn)
        product = T.alloc_fragment((block_M, BLOCK), T.float32)
        scales = [T.alloc_fragment((block_M,), T.float32) for _ in range(blocks_N)]
        totals = [T.alloc_fragment((block_M, BLOCK), T.float32) for _ in range(blocks_N)]

        for sums in totals:
            T.clear(sums)
        for k in T.Pipelined(T.ceildiv(K, BLOCK), num_stages=4):
            T.copy(A[by * block_M, k * BLOCK], a)
            T.copy(B[bx * blocks_N * BLOCK, k * BLOCK], b)
            for n, scale in enumerate(scales):
                for i in T.Parallel(block_M):
                    scale[i] = scale_A[by * block_M + i, k] * scale_B[bx * blocks_N + n, k]
            for n, sums in enumerate(totals):
                # The tensor cores sum fp8 products with fewer bits than float32, so each block starts afresh.
                T.gemm(a, b[n * BLOCK : (n + 1) * BLOCK, :], product, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, BLOCK):
                    sums[i, j] += product[i, j] * scales[n][i]
        for n, sums in enumerate(totals):
            T.copy(sums, C[by * block_M, (bx * blocks_N + n) * BLOCK])
    return C


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    M, N, K = 150, 328, 400
    a, b = (torch.randn(rows, K, device=device).to(torch.float8_e4m3fn) for rows in (M, N))
    steps = tilelang.cdiv(K, BLOCK)
    scale_a, scale_b = (torch.rand(rows, steps, device=device) / 2 for rows in (M, tilelang.cdiv(N, BLOCK)))
    wide_a = a.float() * scale_a.repeat_interleave(BLOCK, 1)[:, :K]
    wide_b = b.float() * scale_b.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:N, :K]
    result = fp8_block_gemm(a, b, scale_a, scale_b)
    torch.testing.assert_close(result.float(), wide_a @ wide_b.T, rtol=1e-2, atol=1e-2)
    print("The fp8 GEMM matches torch.")


if __name__ == "__main__":
    main()
