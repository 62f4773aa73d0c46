"""A mask is right for any run-time limit, also for the greatest number, which programs use for "none"."""

import pytest
import torch

import tilelang.language as T


@pytest.mark.parametrize(("dtype", "looks_back"), [("int32", True), ("int32", False), ("int64", True)])
def test_a_window_of_any_width(on, dtype, looks_back):
    rows = T.Tensor((256, 64), T.float16)

    @T.prim_func
    def main(Q: rows, K: rows, width: T.dtype(dtype), O: T.Tensor((256, 64), T.float32)):
        with T.Kernel(4) as x:
            q, keys, values = (T.alloc_shared((64, 64), T.float16) for _ in range(3))
            s, o = (T.alloc_fragment((64, 64), T.float32) for _ in range(2))
            p = T.alloc_fragment((64, 64), T.float16)
            T.copy(Q[x * 64, 0], q)
            T.clear(o)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(K[k * 64, 0], keys)
                T.gemm(q, keys, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    back = x * 64 + i - k * 64 - j
                    s[i, j] = T.if_then_else((back >= 0 and back < width) if looks_back else -back <= width, s[i, j], 0)
                T.copy(s, p)
                T.copy(K[k * 64, 0], values)
                T.gemm(p, values, o)
            T.copy(o, O[x * 64, 0])

    kernel, limits = on.compile(main, [-1]), torch.iinfo(getattr(torch, dtype))
    q, keys = (on.randint(-1, 2, 256, 64, dtype=torch.float16) for _ in range(2))
    back = torch.arange(256, device=on.device)[:, None] - torch.arange(256, device=on.device)
    for width in (150, 0, -5, 64, limits.max, limits.min):
        is_seen = (back >= 0) & (back < width) if looks_back else -back <= width
        assert torch.equal(kernel(q, keys, width), (q.float() @ keys.float().T * is_seen) @ keys.float())
