"""Flash attention forward, causal or not, with grouped key and value heads."""

import math

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-2, -1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention(
    batch, heads, kv_heads, length, dim, causal, block_M=128, block_N=128, stages=2, threads=256, dtype="bfloat16"
):
    """Gives softmax(Q K^T / sqrt(dim)) V, and each row's base-2 log-sum-exp for the backward pass."""
    scale = math.log2(math.e) / math.sqrt(dim)
    q_shape, kv_shape = (batch, heads, length, dim), (batch, kv_heads, length, dim)

    @T.prim_func
    def attention(
        Q: T.Tensor(q_shape, dtype),
        K: T.Tensor(kv_shape, dtype),
        V: T.Tensor(kv_shape, dtype),
        O: T.Tensor(q_shape, dtype),
        LSE: T.Tensor((batch, heads, length), T.float32),
    ):
        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=threads) as (bx, head, b):
            Q_shared = T.alloc_shared((block_M, dim), dtype)
            K_shared = T.alloc_shared((block_N, dim), dtype)
            V_shared = T.alloc_shared((block_N, dim), dtype)
            scores = T.alloc_fragment((block_M, block_N), T.float32)
            weights = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), T.float32)
            row_max = T.alloc_fragment((block_M,), T.float32)
            previous_max = T.alloc_fragment((block_M,), T.float32)
            rescale = T.alloc_fragment((block_M,), T.float32)
            row_sum = T.alloc_fragment((block_M,), T.float32)
            kv_head = head // (heads // kv_heads)

            T.copy(Q[b, head, bx * block_M, 0], Q_shared)
            T.clear(acc)
            T.clear(row_sum)
            T.fill(row_max, -T.infinity(T.float32))

            visible = T.min((bx + 1) * block_M, length) if causal else length
            for k in T.Pipelined(T.ceildiv(visible, block_N), num_stages=stages):
                T.copy(K[b, kv_head, k * block_N, 0], K_shared)
                for i, j in T.Parallel(block_M, block_N):
                    is_seen = k * block_N + j <= bx * block_M + i if causal else k * block_N + j < length
                    scores[i, j] = T.if_then_else(is_seen, 0, -T.infinity(T.float32))
                T.gemm(Q_shared, K_shared, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)

                T.copy(row_max, previous_max)
                T.reduce_max(scores, row_max, dim=1, clear=False)
                for i in T.Parallel(block_M):
                    rescale[i] = T.exp2(previous_max[i] * scale - row_max[i] * scale)
                    row_sum[i] *= rescale[i]
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - row_max[i] * scale)
                T.reduce_sum(scores, row_sum, dim=1, clear=False)
                T.copy(scores, weights)

                for i, j in T.Parallel(block_M, dim):
                    acc[i, j] *= rescale[i]
                T.copy(V[b, kv_head, k * block_N, 0], V_shared)
                T.gemm(weights, V_shared, acc, policy=T.GemmWarpPolicy.FullRow)

            for i, j in T.Parallel(block_M, dim):
                acc[i, j] /= row_sum[i]
            T.copy(acc, O[b, head, bx * block_M, 0])
            for i in T.Parallel(block_M):
                LSE[b, head, bx * block_M + i] = row_max[i] * scale + T.log2(row_sum[i])

    return attention


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for heads, kv_heads, length, dim, causal in ((1, 1, 1000, 128, True), (4, 2, 200, 64, False)):
        q, k, v = (
            torch.randn(1, count, length, dim, device=device).bfloat16() for count in (heads, kv_heads, kv_heads)
        )
        out, _ = attention(1, heads, kv_heads, length, dim, causal)(q, k, v)
        expected = torch.nn.functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), is_causal=causal, enable_gqa=True
        )
        torch.testing.assert_close(out.float(), expected, rtol=1e-2, atol=1e-2)
    print("Attention matches torch.")


if __name__ == "__main__":
    main()
