"""A matrix transpose. Each thread turns a small square in its registers, so both sides use wide accesses."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def transpose(M, N, block_M=64, block_N=64, threads=128, dtype="float32"):
    @T.prim_func
    def transpose(X: T.Tensor((M, N), dtype), Y: T.Tensor((N, M), dtype)):
        with T.Kernel(T.ceildiv(M, block_M), T.ceildiv(N, block_N), threads=threads) as (bx, by):
            for i, j in T.Parallel(block_M, block_N):
                Y[by * block_N + j, bx * block_M + i] = X[bx * block_M + i, by * block_N + j]

    return transpose


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for M, N in ((256, 128), (1000, 333)):
        x = torch.randn(M, N, device=device)
        assert torch.equal(transpose(M, N)(x), x.T)
    print("The transpose matches torch.")


if __name__ == "__main__":
    main()
