"""Softmax in the value style, over rows that fit in a block's registers."""

import torch

from tilelang import PassConfigKey, tile


@tile.kernel(pass_configs={PassConfigKey.TL_ENABLE_FAST_MATH: True})
def softmax(X, rows=1):
    M, N = X.shape
    Y = tile.empty(X.shape, X.dtype)
    for i in tile.parallel(tile.cdiv(M, rows)):
        x = X[(i * rows, 0), (rows, N)].astype("float32")
        weights = tile.exp(x - tile.max(x, axis=1, keepdims=True))
        Y((i * rows, 0), (rows, N)).store(weights / tile.sum(weights, axis=1, keepdims=True))
    return Y


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for M, N, rows in ((8, 4096, 1), (20, 1000, 3)):
        x = torch.randn(M, N, device=device).bfloat16()
        torch.testing.assert_close(softmax(x, rows).float(), x.float().softmax(1), rtol=1e-2, atol=1e-6)
    print("Softmax matches torch.")


if __name__ == "__main__":
    main()
