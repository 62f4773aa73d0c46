"""Rotary position embedding of queries and keys: half-split or interleaved, in place or not."""

import subprocess
import sys
from pathlib import Path

import torch

from tilelang import tile


def rotated(X, Cos, Sin, b, position, tokens, interleaved):
    """(first column, values) for the parts of some tokens of X, with all their heads."""
    heads, dim = X.shape[2:]
    x = X[(b, position, 0, 0), (tokens, heads, dim)]
    cos, sin = (Table[(position, 0), (tokens, dim // 2)][:, None, :] for Table in (Cos, Sin))
    if interleaved:
        pairs = x.reshape(tokens, heads, dim // 2, 2)
        u, v = (tile.extract_tile(pairs, side, (tokens, heads, dim // 2, 1)) for side in (0, 1))
        cos, sin = cos[..., None], sin[..., None]
        pairs = tile.insert_tile(pairs, (u * cos - v * sin).astype(X.dtype), 0)
        pairs = tile.insert_tile(pairs, (v * cos + u * sin).astype(X.dtype), 1)
        return [(0, pairs.reshape(x.shape))]
    u, v = (tile.extract_tile(x, side, (tokens, heads, dim // 2)) for side in (0, 1))
    return [(0, u * cos - v * sin), (dim // 2, v * cos + u * sin)]


@tile.kernel
def rope_kernel(Q, K, Cos, Sin, interleaved, in_place, tokens, threads):
    outputs = (Q, K) if in_place else (tile.empty(Q.shape, Q.dtype), tile.empty(K.shape, K.dtype))
    for b, s in tile.parallel(Q.shape[0], tile.cdiv(Q.shape[1], tokens), threads=threads):
        results = [rotated(X, Cos, Sin, b, s * tokens, tokens, interleaved) for X in (Q, K)]
        for Out, parts in zip(outputs, results, strict=True):
            for column, part in parts:
                Out((b, s * tokens, 0, column), part.shape).store(part)
    return None if in_place else outputs


def rope(q, k, cos, sin, rotary_interleaved=False, in_place=False, tokens=1, threads=None):
    """q is [B, S, Hq, D] and k [B, S, Hk, D]; cos and sin are float32 [positions, D / 2]. Gives the new q and k."""
    return rope_kernel(q, k, cos, sin, rotary_interleaved, in_place, tokens, threads) or (q, k)


def tables(positions, dim, device):
    angles = torch.outer(torch.arange(positions), 10000 ** (-torch.arange(0, dim, 2, dtype=torch.float64) / dim))
    return angles.cos().float().to(device), angles.sin().float().to(device)


def reference(q, k, cos, sin, rotary_interleaved=False):
    cos, sin = cos[: q.shape[1], None], sin[: q.shape[1], None]

    def turn(x):
        u, v = (x[..., 0::2], x[..., 1::2]) if rotary_interleaved else x.chunk(2, dim=-1)
        parts = (u * cos - v * sin).to(x.dtype), (v * cos + u * sin).to(x.dtype)
        return torch.stack(parts, dim=-1).flatten(-2) if rotary_interleaved else torch.cat(parts, dim=-1)

    return turn(q), turn(k)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for interleaved, in_place, heads, dim in (
        (False, True, 8, 128),
        (False, False, 3, 20),
        (True, True, 3, 20),
        (True, False, 8, 128),
    ):
        q, k = (torch.randn(2, 5, count, dim, device=device).bfloat16() for count in (heads, 2))
        cos, sin = tables(7, dim, device)
        expected = reference(q, k, cos, sin, interleaved)
        result = rope(q, k, cos, sin, interleaved, in_place, tokens=2)
        torch.testing.assert_close(tuple(result), expected, rtol=1e-2, atol=1e-2)
        assert (result[0] is q) == in_place
    print("RoPE matches torch.")


if __name__ == "__main__":
    main()
    if "--benchmark" in sys.argv:
        subprocess.run(
            [sys.executable, Path(__file__).resolve().parents[2] / "benchmark/operators.py", "rope"], check=True
        )
