"""Flash attention forward in the value style: the twin of examples/flash_attention.py."""

import math

import torch

from tilelang import PassConfigKey, tile


@tile.kernel(pass_configs={PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention(Q, K, V, causal, bm=128, bn=128, stages=2):
    """Gives softmax(Q K^T / sqrt(dim)) V, and each row's base-2 log-sum-exp."""
    batch, heads, length, dim = Q.shape
    scale = math.log2(math.e) / math.sqrt(dim)
    O, LSE = tile.empty(Q.shape, Q.dtype), tile.empty((batch, heads, length), "float32")

    for b, head, m in tile.parallel(batch, heads, tile.cdiv(length, bm)):
        kv_head = head // (heads // K.shape[1])
        q = Q[(b, head, m * bm, 0), (bm, dim)]
        acc = tile.zeros((bm, dim))
        row_sum = tile.zeros((bm,))
        row_max = tile.full((bm,), -math.inf)

        visible = tile.minimum((m + 1) * bm, length) if causal else length
        for n in tile.pipeline(tile.cdiv(visible, bn), num_stages=stages):
            k = K[(b, kv_head, n * bn, 0), (bn, dim)]
            key = n * bn + tile.iota(bn)
            is_seen = key <= m * bm + tile.iota(bm)[:, None] if causal else key < length
            scores = tile.mma(q, k.T, tile.where(is_seen, 0.0, -math.inf))

            previous_max, row_max = row_max, tile.maximum(row_max, tile.max(scores, axis=1))
            rescale = tile.exp2(previous_max * scale - row_max * scale)
            scores = tile.exp2(scores * scale - row_max[:, None] * scale)
            row_sum = row_sum * rescale + tile.sum(scores, axis=1)
            weights = scores.astype(V.dtype)

            acc = acc * rescale[:, None]
            acc = tile.mma(weights, V[(b, kv_head, n * bn, 0), (bn, dim)], acc)

        O((b, head, m * bm, 0), (bm, dim)).store(acc / row_sum[:, None])
        LSE((b, head, m * bm), (bm,)).store(row_max * scale + tile.log2(row_sum))
    return O, LSE


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for heads, kv_heads, length, dim, causal in ((1, 1, 300, 128, True), (2, 1, 200, 64, False)):
        q, k, v = (
            torch.randn(1, count, length, dim, device=device).bfloat16() for count in (heads, kv_heads, kv_heads)
        )
        out, _ = attention(q, k, v, causal)
        expected = torch.nn.functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), is_causal=causal, enable_gqa=True
        )
        torch.testing.assert_close(out.float(), expected, rtol=1e-2, atol=1e-2)
    print("Attention matches torch.")


if __name__ == "__main__":
    main()
