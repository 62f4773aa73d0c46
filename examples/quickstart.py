"""A first kernel: C = relu(A @ B). It runs on the GPU if there is one, and otherwise on the simulator."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def matmul_relu(M: int, N: int, K: int, block_M: int = 128, block_N: int = 128, block_K: int = 64):
    @T.prim_func
    def main(A: T.Tensor((M, K), T.float16), B: T.Tensor((K, N), T.float16), C: T.Tensor((M, N), T.float16)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
            A_shared = T.alloc_shared((block_M, block_K), T.float16)
            B_shared = T.alloc_shared((block_K, block_N), T.float16)
            acc = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                T.copy(A[by * block_M, k * block_K], A_shared)
                T.copy(B[k * block_K, bx * block_N], B_shared)
                T.gemm(A_shared, B_shared, acc)

            for i, j in T.Parallel(block_M, block_N):
                acc[i, j] = T.max(acc[i, j], 0)
            T.copy(acc, C[by * block_M, bx * block_N])

    return main


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a = torch.randn(512, 512, dtype=torch.float16, device=device)
    b = torch.randn(512, 512, dtype=torch.float16, device=device)

    kernel = matmul_relu(512, 512, 512)
    c = kernel(a, b)

    torch.testing.assert_close(c.float(), torch.relu(a.float() @ b.float()), rtol=1e-2, atol=1e-2)
    print(f"relu(A @ B) matches torch on {device}.")


if __name__ == "__main__":
    main()
