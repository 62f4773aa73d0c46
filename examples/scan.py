"""Running sums and maxima: along rows, down columns, and over chunks of a run-time length."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def row_scan(M, N, scan=T.cumsum, reverse=False, rows=1, threads=128, dtype="float32"):
    @T.prim_func
    def row_scan(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as bx:
            x = T.alloc_fragment((rows, N), dtype)
            T.copy(X[bx * rows, 0], x)
            scan(x, dim=1, reverse=reverse)
            T.copy(x, Y[bx * rows, 0])

    return row_scan


@tilelang.jit(out_idx=[-1])
def column_cumsum(M, N, block_M=128, block_N=32, stages=8, threads=128):
    @T.prim_func
    def column_cumsum(X: T.Tensor((M, N), T.float32), Y: T.Tensor((M, N), T.float32)):
        with T.Kernel(T.ceildiv(N, block_N), threads=threads) as bx:
            tile = T.alloc_shared((block_M, block_N), T.float32)
            x = T.alloc_fragment((block_M, block_N), T.float32)
            total = T.alloc_fragment((block_N,), T.float32)
            carry = T.alloc_fragment((block_N,), T.float32)

            T.clear(carry)
            for k in T.Pipelined(T.ceildiv(M, block_M), num_stages=stages):
                T.copy(X[k * block_M, bx * block_N], tile)
                T.copy(tile, x)
                T.reduce_sum(x, total, dim=0)
                T.cumsum(x, dim=0)
                for i, j in T.Parallel(block_M, block_N):
                    Y[k * block_M + i, bx * block_N + j] = carry[j] + x[i, j]
                for j in T.Parallel(block_N):
                    carry[j] += total[j]

    return column_cumsum


@tilelang.jit
def chunk_cumsum(X, chunk: T.int32):
    """In place, starting again every `chunk` elements."""
    n = T.dynamic("n")
    X: T.Tensor((n,), T.float32)
    with T.Kernel(T.ceildiv(n, chunk)) as i:
        T.cumsum(X[i * chunk : (i + 1) * chunk], dim=0)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(1000, 1000, device=device)
    torch.testing.assert_close(row_scan(1000, 1000, rows=3)(x), x.cumsum(1), rtol=1e-4, atol=1e-4)
    assert torch.equal(row_scan(1000, 1000, T.cummax, True, rows=3)(x), x.flip(1).cummax(1).values.flip(1))
    torch.testing.assert_close(column_cumsum(1000, 1000)(x), x.cumsum(0), rtol=1e-4, atol=1e-4)

    vector = torch.randn(5000, device=device)
    expected = torch.cat([part.cumsum(0) for part in vector.split(1500)])
    chunk_cumsum(vector, 1500)
    torch.testing.assert_close(vector, expected, rtol=1e-4, atol=1e-4)
    print("The scans match torch.")


if __name__ == "__main__":
    main()
