"""The gated linear unit: one load, and two sub-tiles of it that are only renamed registers."""

import subprocess
import sys
from pathlib import Path

import torch

from tilelang import PassConfigKey, tile


@tile.kernel(pass_configs={PassConfigKey.TL_ENABLE_FAST_MATH: True})
def glu_kernel(X, elements, threads):
    N, _, D = X.shape
    columns = min(D, elements)
    rows = elements // columns
    Y = tile.empty((N, D), X.dtype)
    for i, j in tile.parallel(tile.cdiv(N, rows), tile.cdiv(D, columns), threads=threads):
        x = X[(i * rows, 0, j * columns), (rows, 2, columns)]
        value, gate = (tile.extract_tile(x, half, (rows, 1, columns)).astype("float32") for half in (0, 1))
        Y((i * rows, j * columns), (rows, columns)).store((value * tile.sigmoid(gate)).reshape(rows, columns))
    return Y


def glu(x, elements=512, threads=None):
    """x is [N, 2D]. Gives x[:, :D] * sigmoid(x[:, D:])."""
    return glu_kernel(x.unflatten(1, (2, -1)), elements, threads)


def reference(x):
    value, gate = x.float().chunk(2, dim=1)
    return (value * torch.sigmoid(gate)).to(x.dtype)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for N, D, dtype, rtol, atol in ((9, 256, torch.float32, 1e-4, 1e-4), (3, 1100, torch.float16, 1e-3, 1e-2)):
        x = torch.randn(N, 2 * D, device=device, dtype=dtype)
        torch.testing.assert_close(glu(x), reference(x), rtol=rtol, atol=atol)
    print("GLU matches torch.")


if __name__ == "__main__":
    main()
    if "--benchmark" in sys.argv:
        subprocess.run(
            [sys.executable, Path(__file__).resolve().parents[2] / "benchmark/operators.py", "glu"], check=True
        )
