"""Attention for one new token per sequence, over a paged cache with grouped query heads.

Each sequence's pages are split among several blocks, and a second launch merges their results.
"""

import math

import torch

import tilelang
import tilelang.language as T


@tilelang.jit
def paged_decoding(Q, K, V, page_table, lengths, splits=4):
    """Every length is at least 1, and the unused rows of a last page hold finite values."""
    batch, pool, max_pages = T.dynamic("batch, pool, max_pages")
    kv_heads, group, page, dim = T.const("kv_heads, group, page, dim")
    Q: T.Tensor((batch, kv_heads, group, dim), T.float16)
    K: T.Tensor((pool, kv_heads, page, dim), T.float16)
    V: T.Tensor((pool, kv_heads, page, dim), T.float16)
    page_table: T.Tensor((batch, max_pages), T.int32)
    lengths: T.Tensor((batch,), T.int32)
    Out = T.empty((batch, kv_heads, group, dim), T.float16)
    partial = T.alloc_global((batch, kv_heads, splits, group, dim), T.float32)
    log_sums = T.alloc_global((batch, kv_heads, splits, group), T.float32)
    rows = T.ceildiv(group, 64) * 64
    scale = math.log2(math.e) / math.sqrt(dim)

    with T.Kernel(splits, kv_heads, batch, threads=128) as (split, head, b):
        q = T.alloc_shared((rows, dim), T.float16)
        k, v = T.alloc_shared((page, dim), T.float16), T.alloc_shared((page, dim), T.float16)
        scores, weights = T.alloc_fragment((rows, page), T.float32), T.alloc_fragment((rows, page), T.float16)
        out = T.alloc_fragment((rows, dim), T.float32)
        peak, old_peak = T.alloc_fragment((rows,), T.float32), T.alloc_fragment((rows,), T.float32)
        total, added = T.alloc_fragment((rows,), T.float32), T.alloc_fragment((rows,), T.float32)

        length = lengths[b]
        pages = T.ceildiv(length, page)
        first, end = pages * split // splits, pages * (split + 1) // splits
        T.copy(Q[b, head, 0, 0], q)
        T.fill(peak, -T.infinity(T.float32))
        T.clear(total)
        T.clear(out)
        for step in T.Pipelined(end - first, num_stages=2):
            slot = page_table[b, first + step]
            T.copy(K[slot, head, 0, 0], k)
            T.copy(V[slot, head, 0, 0], v)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(rows, page):
                is_cached = (first + step) * page + j < length
                scores[i, j] = scores[i, j] * scale if is_cached else -T.infinity(T.float32)
            T.copy(peak, old_peak)
            T.reduce_max(scores, peak, dim=1, clear=False)
            for i, j in T.Parallel(rows, page):
                scores[i, j] = T.exp2(scores[i, j] - peak[i])
            T.reduce_sum(scores, added, dim=1)
            for i in T.Parallel(rows):
                old_peak[i] = T.exp2(old_peak[i] - peak[i])
                total[i] = total[i] * old_peak[i] + added[i]
            for i, j in T.Parallel(rows, dim):
                out[i, j] *= old_peak[i]
            T.copy(scores, weights)
            T.gemm(weights, v, out)
        for i, j in T.Parallel(rows, dim):
            partial[b, head, split, i, j] = out[i, j] / total[i] if end > first else 0.0
        for i in T.Parallel(rows):
            log_sums[b, head, split, i] = peak[i] + T.log2(total[i])

    with T.Kernel(kv_heads, batch, threads=128) as (head, b):
        for i, j in T.Parallel(group, dim):
            highest = T.alloc_var(T.float32, init=-T.infinity(T.float32))
            weighted, norm = T.alloc_var(T.float32), T.alloc_var(T.float32)
            for s in T.unroll(splits):
                highest = T.max(highest, log_sums[b, head, s, i])
            for s in T.unroll(splits):
                share = T.exp2(log_sums[b, head, s, i] - highest)
                weighted += share * partial[b, head, s, i, j]
                norm += share
            Out[b, head, i, j] = weighted / norm
    return Out


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lengths, kv_heads, group, page, dim, max_pages = [1, 130, 570], 2, 4, 64, 64, 9
    pool = len(lengths) * max_pages
    q = torch.randn(len(lengths), kv_heads, group, dim, device=device).half()
    k, v = (torch.randn(pool, kv_heads, page, dim, device=device).half() for _ in range(2))
    page_table = torch.randperm(pool, device=device).view(-1, max_pages)
    result = paged_decoding(q, k, v, page_table.int(), torch.tensor(lengths, device=device).int())
    for b, length in enumerate(lengths):
        keys, values = (cache[page_table[b]].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (k, v))
        expected = (q[b].float() @ keys.mT / math.sqrt(dim)).softmax(-1) @ values
        torch.testing.assert_close(result[b].float(), expected, rtol=2e-3, atol=2e-3)
    print("Paged decoding matches torch.")


if __name__ == "__main__":
    main()
