"""A plain Triton GEMM, as the yardstick for compile time."""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl


@triton.jit
def _matmul(A, B, C, size: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(1) * BM + tl.arange(0, BM)
    columns = tl.program_id(0) * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, size, BK):
        depth = start + tl.arange(0, BK)
        a = tl.load(A + rows[:, None] * size + depth[None, :])
        b = tl.load(B + columns[None, :] * size + depth[:, None])
        acc = tl.dot(a, b, acc)
    tl.store(C + rows[:, None] * size + columns[None, :], acc.to(tl.bfloat16))


@triton.jit
def _touch(X):
    tl.store(X, 0)


def compiler(size: int) -> Callable[[], object]:
    """A function that compiles the GEMM. Triton's one-time set-up is done first, and so is not timed."""
    x = torch.empty(size, size, dtype=torch.bfloat16, device="cuda")
    _touch[(1,)](x)
    return lambda: _matmul.warmup(x, x, x, size, 128, 256, 64, num_warps=8, num_stages=4, grid=(1,))
