"""GEMM that skips the blocks of A that a mask marks as zero: it neither loads nor multiplies them."""

import torch

import tilelang
import tilelang.language as T

BLOCK_M, BLOCK_K = 128, 64


@tilelang.jit
def block_sparse_gemm(A, B, mask, block_N=128):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float16)
    B: T.Tensor((K, N), T.float16)
    mask: T.Tensor((T.ceildiv(M, BLOCK_M), T.ceildiv(K, BLOCK_K)), T.bool)
    C = T.empty((M, N), T.float16)

    with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, BLOCK_M), threads=256) as (bx, by):
        a = T.alloc_shared((BLOCK_M, BLOCK_K), T.float16)
        b = T.alloc_shared((BLOCK_K, block_N), T.float16)
        sums = T.alloc_fragment((BLOCK_M, block_N), T.float32)

        T.clear(sums)
        for k in T.Pipelined(T.ceildiv(K, BLOCK_K), num_stages=3):
            if mask[by, k]:
                T.copy(A[by * BLOCK_M, k * BLOCK_K], a)
                T.copy(B[k * BLOCK_K, bx * block_N], b)
                T.gemm(a, b, sums)
        T.copy(sums, C[by * BLOCK_M, bx * block_N])
    return C


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    M, N, K = 300, 200, 424
    a, b = (torch.randn(shape, device=device).half() for shape in ((M, K), (K, N)))
    mask = torch.rand(tilelang.cdiv(M, BLOCK_M), tilelang.cdiv(K, BLOCK_K), device=device) < 0.6
    mask[1] = False
    kept = mask.repeat_interleave(BLOCK_M, 0).repeat_interleave(BLOCK_K, 1)[:M, :K]
    expected = (a * kept).float() @ b.float()
    torch.testing.assert_close(block_sparse_gemm(a, b, mask).float(), expected, rtol=1e-3, atol=1e-3)
    print("Block-sparse GEMM matches torch.")


if __name__ == "__main__":
    main()
