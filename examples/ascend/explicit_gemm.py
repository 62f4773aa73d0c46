"""A GEMM in the Ascend dialect, which names the cube's memories and sets the unit flags itself."""

import sys

import torch

import tilelang
import tilelang.ascend.language as T


@tilelang.jit(out_idx=[-1], target="pto")
def matmul(M, N, K, tile_M=128, tile_N=128, tile_K=256):
    """C = A @ B, for M and N that are whole tiles."""
    steps = tilelang.cdiv(K, tile_K)

    @T.prim_func
    def matmul(A: T.Tensor((M, K), T.bfloat16), B: T.Tensor((K, N), T.bfloat16), C: T.Tensor((M, N), T.float32)):
        with T.Kernel(M // tile_M) as row:
            a = T.alloc_l1((tile_M, tile_K), T.bfloat16)
            w = T.alloc_l1((tile_N, tile_K), T.bfloat16)
            acc = T.alloc_l0c((tile_M, tile_N), T.float32)

            for column in T.serial(N // tile_N):
                for k in T.Pipelined(steps, num_stages=2):
                    T.copy(A[row * tile_M, k * tile_K], a)
                    T.copy(B[k * tile_K, column * tile_N], w, transpose=True)
                    T.gemm(a, w, acc, transpose_B=True, clear_accum=k == 0, unit_flag_ctrl=3 if k == steps - 1 else 2)
                T.copy(acc, C[row * tile_M, column * tile_N], unit_flag_ctrl=3)

    return matmul


def main(device: str = "cpu") -> None:
    a, b = torch.randn(256, 600).bfloat16(), torch.randn(600, 256).bfloat16()
    c = matmul(256, 256, 600)(a.to(device), b.to(device))
    torch.testing.assert_close(c.cpu(), a.float() @ b.float(), rtol=1e-4, atol=1e-4)
    print(f"The GEMM matches torch on {'the simulator' if device == 'cpu' else device}.")


if __name__ == "__main__":
    main("npu" if "--npu" in sys.argv else "cpu")
