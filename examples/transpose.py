"""A matrix transpose through shared memory, so that both sides are read and written along rows."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def transpose(M, N, block_M=64, block_N=64, threads=512, dtype="float32"):
    @T.prim_func
    def transpose(X: T.Tensor((M, N), dtype), Y: T.Tensor((N, M), dtype)):
        with T.Kernel(T.ceildiv(M, block_M), T.ceildiv(N, block_N), threads=threads) as (bx, by):
            tile = T.alloc_shared((block_M, block_N), dtype)
            T.copy(X[bx * block_M, by * block_N], tile)
            # One element per thread keeps a warp on consecutive rows, which the swizzle spreads over the banks.
            for i, j in T.Parallel(block_M, block_N, coalesced_width=1):
                Y[by * block_N + j, bx * block_M + i] = tile[i, j]

    return transpose


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for M, N in ((256, 128), (1000, 333)):
        x = torch.randn(M, N, device=device)
        assert torch.equal(transpose(M, N)(x), x.T)
    print("The transpose matches torch.")


if __name__ == "__main__":
    main()
