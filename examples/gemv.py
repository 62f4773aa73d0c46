"""Matrix times vector. Each thread keeps running sums of its own columns, and the rows are reduced once."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit
def gemv(A, x, rows=4, columns=1024):
    M = T.dynamic("M")
    K = T.const("K")
    A: T.Tensor((M, K), T.float16)
    x: T.Tensor((K,), T.float16)
    y = T.empty((M,), T.float16)

    with T.Kernel(T.ceildiv(M, rows), threads=128) as bx:
        partial = T.alloc_fragment((rows, columns), T.float32)
        total = T.alloc_fragment((rows,), T.float32)

        T.clear(partial)
        for k in T.serial(T.ceildiv(K, columns)):
            for i, j in T.Parallel(rows, columns):
                partial[i, j] += T.float32(A[bx * rows + i, k * columns + j]) * x[k * columns + j]
        T.reduce_sum(partial, total, dim=1)
        T.copy(total, y[bx * rows])
    return y


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for M, K in ((64, 4096), (37, 1001)):
        a, x = torch.randn(M, K, device=device).half(), torch.randn(K, device=device).half()
        torch.testing.assert_close(gemv(a, x).float(), a.float() @ x.float(), rtol=1e-3, atol=1e-3)
    print("GEMV matches torch.")


if __name__ == "__main__":
    main()
