"""MXFP8 and MXFP4: each 32 values along K share a power-of-two scale. All of a tile's scales stay in L1."""

import sys

import torch

import tilelang
import tilelang.ascend.language as T

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@tilelang.jit(out_idx=[-1], target="pto")
def mx_matmul(M, N, K, dtype, tile_M=128, tile_N=128, tile_K=256):
    """C = A @ W.T. K is a multiple of 64."""
    steps, groups = tilelang.cdiv(K, tile_K), tile_K // 32

    @T.prim_func
    def mx_matmul(
        A: T.Tensor((M, K), dtype),
        W: T.Tensor((N, K), dtype),
        A_scales: T.Tensor((M, K // 32), T.uint8),
        W_scales: T.Tensor((N, K // 32), T.uint8),
        C: T.Tensor((M, N), T.float32),
    ):
        with T.Kernel(T.ceildiv(N, tile_N), T.ceildiv(M, tile_M)) as (bx, by):
            a = T.alloc_l1((tile_M, tile_K), dtype)
            w = T.alloc_l1((tile_N, tile_K), dtype)
            a_scales = T.alloc_l1((tile_M, steps * groups), T.uint8)
            w_scales = T.alloc_l1((tile_N, steps * groups), T.uint8)
            acc = T.alloc_l0c((tile_M, tile_N), T.float32)

            T.copy(A_scales[by * tile_M, 0], a_scales)
            T.copy(W_scales[bx * tile_N, 0], w_scales)
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[by * tile_M, k * tile_K], a)
                T.copy(W[bx * tile_N, k * tile_K], w)
                T.gemm_blockscaled(a, w, acc, a_scales[0, k * groups], w_scales[0, k * groups], transpose_B=True)
            T.copy(acc, C[by * tile_M, bx * tile_N])

    return mx_matmul


def random_operand(rows: int, K: int, dtype: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The data, its scales, and the values that the two stand for."""
    codes = torch.randint(0, 16, (rows, K), dtype=torch.uint8)
    values = E2M1[codes.long()]
    data = codes[:, ::2] | codes[:, 1::2] << 4 if dtype == T.float4_e2m1fn else values.to(torch.float8_e4m3fn)
    scales = torch.randint(126, 129, (rows, K // 32), dtype=torch.uint8)
    return data, scales, values * torch.exp2(scales - 127.0).repeat_interleave(32, dim=1)


def main(device: str = "cpu") -> None:
    M, N, K = 150, 128, 576
    for dtype in (T.float8_e4m3fn, T.float4_e2m1fn):
        (a, a_scales, left), (w, w_scales, right) = random_operand(M, K, dtype), random_operand(N, K, dtype)
        c = mx_matmul(M, N, K, dtype)(*(tensor.to(device) for tensor in (a, w, a_scales, w_scales)))
        torch.testing.assert_close(c.cpu(), left @ right.T)
    print(f"MXFP8 and MXFP4 match torch on {'the simulator' if device == 'cpu' else device}.")


if __name__ == "__main__":
    main("npu" if "--npu" in sys.argv else "cpu")
