"""Per-token fp8 quantisation: each row is scaled so that its largest magnitude becomes fp8's largest."""

import torch

import tilelang
import tilelang.language as T

FP8_MAX = 448.0
SMALLEST_PEAK = 1e-4  # Keeps the scale of a row of zeros finite.


@tilelang.jit
def quantize(X, rows=1):
    M = T.dynamic("M")
    N = T.const("N")
    X: T.Tensor((M, N), T.bfloat16)
    Y, scales = T.empty((M, N), T.float8_e4m3fn), T.empty((M,), T.float32)

    with T.Kernel(T.ceildiv(M, rows), threads=128) as bx:
        x = T.alloc_fragment((rows, N), T.float32)
        scale = T.alloc_fragment((rows,), T.float32)

        T.copy(X[bx * rows, 0], x)
        T.reduce_absmax(x, scale, dim=1)
        for i in T.Parallel(rows):
            scale[i] = T.max(scale[i], SMALLEST_PEAK) / FP8_MAX
        for i, j in T.Parallel(rows, N):
            Y[bx * rows + i, j] = x[i, j] / scale[i]
        T.copy(scale, scales[bx * rows])
    return Y, scales


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for M, N, rows in ((16, 4096, 1), (37, 200, 4)):
        x = (torch.randn(M, N) * torch.rand(M, 1) * 100).bfloat16()
        x[3] = 0
        codes, scales = (result.cpu() for result in quantize(x.to(device), rows))
        torch.testing.assert_close(
            scales, x.float().abs().amax(1).clamp(min=SMALLEST_PEAK) / FP8_MAX, rtol=1e-6, atol=0
        )
        assert torch.equal(codes.float(), (x.float() / scales[:, None]).to(torch.float8_e4m3fn).float())
    print("The fp8 quantisation matches torch.")


if __name__ == "__main__":
    main()
