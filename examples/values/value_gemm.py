"""GEMM in the value style. It compiles to the same pipeline as examples/gemm.py."""

import torch

from tilelang import tile


@tile.kernel
def matmul(A, B, C, bm=128, bn=256, bk=64, stages=4, transpose_B=False):
    """C = A @ B, or A @ B.T with `transpose_B`."""
    (M, K), N = A.shape, C.shape[1]
    for i, j in tile.parallel(tile.cdiv(M, bm), tile.cdiv(N, bn)):
        acc = tile.zeros((bm, bn), "float32")
        for k in tile.pipeline(tile.cdiv(K, bk), num_stages=stages):
            a = A[(i * bm, k * bk), (bm, bk)]
            b = B[(j * bn, k * bk), (bn, bk)].T if transpose_B else B[(k * bk, j * bn), (bk, bn)]
            acc = tile.mma(a, b, acc)
        C((i * bm, j * bn), (bm, bn)).store(acc)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randn(shape, device=device).bfloat16() for shape in ((200, 136), (136, 264)))
    c = torch.empty(200, 264, device=device, dtype=torch.bfloat16)
    matmul(a, b, c)
    torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=1e-2, atol=1e-2)
    print("GEMM matches torch.")


if __name__ == "__main__":
    main()
