"""The textbook GEMM, plain and with a fused bias and ReLU."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def matmul(
    M,
    N,
    K,
    block_M=128,
    block_N=256,
    block_K=64,
    stages=4,
    threads=256,
    transpose_B=True,
    dtype="bfloat16",
    out_dtype="bfloat16",
):
    """C = A @ B, or A @ B.T with `transpose_B`. M may be `T.dynamic`."""
    B_shape, B_tile = ((N, K), (block_N, block_K)) if transpose_B else ((K, N), (block_K, block_N))

    @T.prim_func
    def matmul(A: T.Tensor((M, K), dtype), B: T.Tensor(B_shape, dtype), C: T.Tensor((M, N), out_dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_shared = T.alloc_shared((block_M, block_K), dtype)
            B_shared = T.alloc_shared(B_tile, dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], A_shared)
                if transpose_B:
                    T.copy(B[bx * block_N, k * block_K], B_shared)
                else:
                    T.copy(B[k * block_K, bx * block_N], B_shared)
                T.gemm(A_shared, B_shared, acc, transpose_B=transpose_B)
            T.copy(acc, C[by * block_M, bx * block_N])

    return matmul


@tilelang.jit(out_idx=[-1])
def linear_relu(M, N, K, block_M=128, block_N=256, block_K=64, stages=4, threads=256, dtype="bfloat16"):
    """Y = relu(X @ W.T + bias)."""

    @T.prim_func
    def linear_relu(
        X: T.Tensor((M, K), dtype), W: T.Tensor((N, K), dtype), bias: T.Tensor((N,), dtype), Y: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            X_shared = T.alloc_shared((block_M, block_K), dtype)
            W_shared = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(X[by * block_M, k * block_K], X_shared)
                T.copy(W[bx * block_N, k * block_K], W_shared)
                T.gemm(X_shared, W_shared, acc, transpose_B=True)

            for i, j in T.Parallel(block_M, block_N):
                acc[i, j] = T.max(acc[i, j] + bias[bx * block_N + j], 0)
            T.copy(acc, Y[by * block_M, bx * block_N])

    return linear_relu


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for M, N, K in ((256, 512, 256), (1000, 1000, 1000)):
        x, w, bias = (torch.randn(shape, device=device).bfloat16() for shape in ((M, K), (N, K), (N,)))
        expected = torch.relu(x.float() @ w.float().T + bias)
        torch.testing.assert_close(linear_relu(M, N, K)(x, w, bias).float(), expected, rtol=1e-2, atol=1e-2)

    any_rows = matmul(T.dynamic("M"), 520, 328, transpose_B=False)
    for M in (1, 300):
        a, b = (torch.randn(shape, device=device).bfloat16() for shape in ((M, 328), (328, 520)))
        torch.testing.assert_close(any_rows(a, b).float(), a.float() @ b.float(), rtol=1e-2, atol=1e-2)
    print("GEMM matches torch.")


if __name__ == "__main__":
    main()
