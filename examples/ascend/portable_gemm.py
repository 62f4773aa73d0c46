"""The program written for the H100, with only its target changed. Pass --source to see the PTODSL."""

import sys

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1], target="pto")
def linear_relu(M, N, K, block_M=128, block_N=128, block_K=64):
    @T.prim_func
    def linear_relu(
        X: T.Tensor((M, K), T.float16),
        W: T.Tensor((K, N), T.float16),
        bias: T.Tensor((N,), T.float16),
        Y: T.Tensor((M, N), T.float16),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
            X_shared = T.alloc_shared((block_M, block_K), T.float16)
            W_shared = T.alloc_shared((block_K, block_N), T.float16)
            acc = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                T.copy(X[by * block_M, k * block_K], X_shared)
                T.copy(W[k * block_K, bx * block_N], W_shared)
                T.gemm(X_shared, W_shared, acc)

            # From here on the work is the vector core's, in a second launch.
            for i, j in T.Parallel(block_M, block_N):
                acc[i, j] = T.max(acc[i, j] + bias[bx * block_N + j], 0)
            T.copy(acc, Y[by * block_M, bx * block_N])

    return linear_relu


def main(device: str = "cpu") -> None:
    kernel = linear_relu(T.dynamic("M"), 200, 328)
    if "--source" in sys.argv:
        print(kernel.get_kernel_source())
    x, w, bias = (torch.randn(shape).half() for shape in ((150, 328), (328, 200), (200,)))
    y = kernel(x.to(device), w.to(device), bias.to(device))
    torch.testing.assert_close(y.cpu(), torch.relu(x.float() @ w.float() + bias).half(), rtol=1e-3, atol=1e-3)
    print(f"relu(X @ W + bias) matches torch on {'the simulator' if device == 'cpu' else device}.")


if __name__ == "__main__":
    main("npu" if "--npu" in sys.argv else "cpu")
