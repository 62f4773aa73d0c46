"""GEMM with 4-bit weights, which are unpacked and scaled in registers on their way to the tensor cores."""

import torch

import tilelang
import tilelang.language as T

GROUP = 128  # Weights along K that share a scale.


@tilelang.jit
def int4_gemm(X, packed, scales, block_M=32, block_N=64):
    """`X @ W.T`. A byte holds two weights, the even one in its low half, each as its value plus 8."""
    M = T.dynamic("M")
    N, K = T.const("N, K")
    X: T.Tensor((M, K), T.float16)
    packed: T.Tensor((N, K // 2), T.uint8)
    scales: T.Tensor((N, K // GROUP), T.float16)
    Y = T.empty((M, N), T.float16)
    assert K % GROUP == 0

    with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
        x = T.alloc_shared((block_M, GROUP), T.float16)
        codes = T.alloc_shared((block_N, GROUP // 2), T.uint8)
        weights = T.alloc_fragment((block_N, GROUP), T.float16)
        # The product is built transposed, because only a gemm's left operand can stay in registers.
        sums = T.alloc_fragment((block_N, block_M), T.float32)

        T.clear(sums)
        for k in T.Pipelined(K // GROUP, num_stages=4):
            T.copy(X[by * block_M, k * GROUP], x)
            T.copy(packed[bx * block_N, k * (GROUP // 2)], codes)
            for i, j in T.Parallel(block_N, GROUP):
                code = (codes[i, j // 2] >> (j % 2 * 4)) & 15
                weights[i, j] = T.float16(code - 8) * scales[bx * block_N + i, k]
            T.gemm(weights, x, sums, transpose_B=True)
        for i, j in T.Parallel(block_N, block_M):
            Y[by * block_M + j, bx * block_N + i] = sums[i, j]
    return Y


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    M, N, K = 37, 100, 640
    x = torch.randn(M, K, device=device).half()
    codes = torch.randint(0, 16, (N, K), device=device, dtype=torch.uint8)
    scales = (torch.rand(N, K // GROUP, device=device) / 8).half()
    weights = (codes.half() - 8) * scales.repeat_interleave(GROUP, 1)
    result = int4_gemm(x, codes[:, 0::2] | codes[:, 1::2] << 4, scales)
    torch.testing.assert_close(result.float(), x.float() @ weights.float().T, rtol=1e-3, atol=1e-3)
    print("The int4 GEMM matches torch.")


if __name__ == "__main__":
    main()
