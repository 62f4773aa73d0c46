"""Split-K GEMM: when the output has too few tiles to fill the GPU, several blocks share each tile's sum."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def split_k_matmul(M, N, K, splits, block_M=128, block_N=128, block_K=64, stages=4, dtype="bfloat16"):
    """C = A @ B.T in float32. The partial sums meet in atomic adds, so their order varies."""
    steps = tilelang.cdiv(tilelang.cdiv(K, block_K), splits)

    @T.prim_func
    def split_k_matmul(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), T.float32)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M)) as (bx, by):
            T.clear(C[by * block_M : (by + 1) * block_M, bx * block_N : (bx + 1) * block_N])

        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), splits, threads=256) as (bx, by, split):
            A_shared = T.alloc_shared((block_M, block_K), dtype)
            B_shared = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(acc)
            for k in T.Pipelined(split * steps, (split + 1) * steps, num_stages=stages):
                T.copy(A[by * block_M, k * block_K], A_shared)
                T.copy(B[bx * block_N, k * block_K], B_shared)
                T.gemm(A_shared, B_shared, acc, transpose_B=True)
            T.atomic_add(C[by * block_M, bx * block_N], acc)

    return split_k_matmul


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randn(rows, 1000, device=device).bfloat16() for rows in (100, 200))
    torch.testing.assert_close(split_k_matmul(100, 200, 1000, 3)(a, b), a.float() @ b.float().T, rtol=1e-3, atol=1e-3)
    print("Split-K GEMM matches torch.")


if __name__ == "__main__":
    main()
