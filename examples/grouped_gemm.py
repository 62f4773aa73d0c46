"""Grouped GEMM, as in a mixture of experts: each run of rows of A is multiplied by a matrix of its own."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit
def grouped_gemm(A, W, offsets, block_M=128, block_N=256, block_K=64):
    """Rows `offsets[g]` to `offsets[g + 1]` of A are multiplied by the transpose of `W[g]`."""
    M = T.dynamic("M")
    G, N, K = T.const("G, N, K")
    A: T.Tensor((M, K), T.bfloat16)
    W: T.Tensor((G, N, K), T.bfloat16)
    offsets: T.Tensor((G + 1,), T.int32)
    C = T.empty((M, N), T.bfloat16)

    # Each group may end in a partial tile. The sizes stay on the device, so the grid allows for the worst case.
    with T.Kernel(T.ceildiv(N, block_N), M // block_M + G, threads=2 * block_M) as (bx, by):
        a = T.alloc_shared((block_M, block_K), T.bfloat16)
        w = T.alloc_shared((block_N, block_K), T.bfloat16)
        sums = T.alloc_fragment((block_M, block_N), T.float32)
        group, tiles_before = T.alloc_var(T.int32), T.alloc_var(T.int32)
        first, end = T.alloc_var(T.int32), T.alloc_var(T.int32)

        for g in T.serial(G):
            if by >= tiles_before:
                group, first, end = g, offsets[g] + (by - tiles_before) * block_M, offsets[g + 1]
            tiles_before += T.ceildiv(offsets[g + 1] - offsets[g], block_M)

        if first < end:
            T.clear(sums)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=4):
                T.copy(A[first, k * block_K], a)
                T.copy(W[group, bx * block_N, k * block_K], w)
                T.gemm(a, w, sums, transpose_B=True)
            for i, j in T.Parallel(block_M, block_N):
                if first + i < end:
                    C[first + i, bx * block_N + j] = sums[i, j]
    return C


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes, N, K = [130, 0, 5, 128], 264, 200
    a, w = (torch.randn(shape, device=device).bfloat16() for shape in ((sum(sizes), K), (len(sizes), N, K)))
    offsets = torch.tensor([0, *sizes], device=device).cumsum(0).int()
    expected = torch.cat([rows.float() @ matrix.float().T for rows, matrix in zip(a.split(sizes), w, strict=True)])
    torch.testing.assert_close(grouped_gemm(a, w, offsets).float(), expected, rtol=1e-2, atol=1e-2)
    print("Grouped GEMM matches torch.")


if __name__ == "__main__":
    main()
