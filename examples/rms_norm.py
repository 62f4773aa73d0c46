"""RMSNorm, written in the eager style: the call builds, caches and runs the kernel."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit
def rms_norm(X, weight, eps: T.float32, rows=1, threads=256):
    M, N = T.dynamic("M"), T.const("N")
    X: T.Tensor((M, N), T.bfloat16)
    weight: T.Tensor((N,), T.bfloat16)
    Y = T.empty((M, N), T.bfloat16)

    with T.Kernel(T.ceildiv(M, rows), threads=threads) as bx:
        x = T.alloc_fragment((rows, N), T.float32)
        squares = T.alloc_fragment((rows, N), T.float32)
        row_sum = T.alloc_fragment((rows,), T.float32)
        scales = T.alloc_fragment((N,), T.bfloat16)

        T.copy(X[bx * rows, 0], x)
        T.copy(weight, scales)
        for i, j in T.Parallel(rows, N):
            squares[i, j] = x[i, j] * x[i, j]
        T.reduce_sum(squares, row_sum, dim=1)
        for i, j in T.Parallel(rows, N):
            x[i, j] *= T.rsqrt(row_sum[i] / N + eps) * scales[j]
        T.copy(x, Y[bx * rows, 0])
    return Y


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for M, N, rows in ((64, 4096, 1), (1000, 1000, 3)):
        x, weight = (torch.randn(shape, device=device).bfloat16() for shape in ((M, N), (N,)))
        expected = torch.nn.functional.rms_norm(x.float(), (N,), weight.float(), 1e-6)
        torch.testing.assert_close(rms_norm(x, weight, 1e-6, rows).float(), expected, rtol=1e-2, atol=1e-3)
    print("RMSNorm matches torch.")


if __name__ == "__main__":
    main()
