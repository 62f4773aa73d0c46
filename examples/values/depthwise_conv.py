"""Depthwise 2D convolution: a block loads one halo, and each tap is an overlapping sub-tile of it."""

import subprocess
import sys
from pathlib import Path

import torch

from tilelang import tile


@tile.kernel
def depthwise_conv(X, Weight, bh=8, bw=8, bc=64, steps=1, stages=2, threads=None):
    """X is [H, W, C] and Weight [KH, KW, C]. No padding, and a stride of 1.

    A block computes `steps` tiles, one below the other, with up to `stages` halos in flight.
    """
    (H, W, C), (KH, KW, _) = X.shape, Weight.shape
    rows, columns = H - KH + 1, W - KW + 1
    Y = tile.empty((rows, columns, C), X.dtype)
    for i, j, c in tile.parallel(
        tile.cdiv(rows, bh * steps), tile.cdiv(columns, bw), tile.cdiv(C, bc), threads=threads
    ):
        weight = Weight[(0, 0, c * bc), (KH, KW, bc)]
        for step in tile.pipeline(steps, num_stages=stages):
            origin = ((i * steps + step) * bh, j * bw, c * bc)
            halo = X[origin, (bh + KH - 1, bw + KW - 1, bc)]
            acc = tile.zeros((bh, bw, bc))
            for b in range(KW):
                for a in range(KH):
                    tap = tile.extract_tile(halo, (a, b, 0), (bh, bw, bc), strides=(1, 1, 1))
                    acc += tap.astype("float32") * weight[a, b]
            Y(origin, (bh, bw, bc)).store(acc)
    return Y


def reference(x, weight):
    (H, W, _), (KH, KW, _) = x.shape, weight.shape
    taps = (x[a : H - KH + 1 + a, b : W - KW + 1 + b].float() * weight[a, b] for a in range(KH) for b in range(KW))
    return sum(taps).to(x.dtype)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for shape, window, dtype, tolerance, config in (
        ((21, 14, 64), (5, 5), torch.float32, 1e-3, {"steps": 2, "stages": 2}),
        ((9, 12, 20), (3, 2), torch.float16, 1e-2, {"bh": 4, "bc": 16, "stages": 1}),
    ):
        x, weight = (torch.randn(size, device=device, dtype=dtype) for size in (shape, (*window, shape[2])))
        torch.testing.assert_close(
            depthwise_conv(x, weight, **config), reference(x, weight), rtol=tolerance, atol=tolerance
        )
    print("The depthwise convolution matches torch.")


if __name__ == "__main__":
    main()
    if "--benchmark" in sys.argv:
        subprocess.run(
            [sys.executable, Path(__file__).resolve().parents[2] / "benchmark/operators.py", "depthwise_conv"],
            check=True,
        )
