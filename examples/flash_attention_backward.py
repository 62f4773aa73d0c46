"""Flash attention backward: three launches in one function."""

import math

import torch
from flash_attention import attention

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-3, -2, -1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attention_backward(
    batch, heads, length, dim, causal, block_M=64, block_N=128, stages=2, threads=256, dtype="bfloat16"
):
    """Gives dQ, dK and dV from the forward pass's inputs and outputs. A block owns `block_N` keys."""
    softmax_scale = 1 / math.sqrt(dim)
    scale = softmax_scale * math.log2(math.e)
    shape, rows = (batch, heads, length, dim), 32
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attention_backward(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        O: T.Tensor(shape, dtype),
        LSE: T.Tensor(shape[:3], T.float32),
        dO: T.Tensor(shape, dtype),
        dQ: T.Tensor(shape, dtype),
        dK: T.Tensor(shape, dtype),
        dV: T.Tensor(shape, dtype),
    ):
        Delta = T.alloc_global(shape[:3], T.float32)
        dQ_sum = T.alloc_global(shape, T.float32)

        with T.Kernel(T.ceildiv(length, rows), heads, batch) as (bx, head, b):
            products = T.alloc_fragment((rows, dim), T.float32)
            sums = T.alloc_fragment((rows,), T.float32)
            for i, j in T.Parallel(rows, dim):
                products[i, j] = T.float32(O[b, head, bx * rows + i, j]) * dO[b, head, bx * rows + i, j]
            T.reduce_sum(products, sums, dim=1)
            T.copy(sums, Delta[b, head, bx * rows])
            T.clear(dQ_sum[b, head, bx * rows : (bx + 1) * rows, :])

        with T.Kernel(T.ceildiv(length, block_N), heads, batch, threads=threads) as (bx, head, b):
            K_shared = T.alloc_shared((block_N, dim), dtype)
            V_shared = T.alloc_shared((block_N, dim), dtype)
            Q_shared = T.alloc_shared((block_M, dim), dtype)
            dO_shared = T.alloc_shared((block_M, dim), dtype)
            lse = T.alloc_shared((block_M,), T.float32)
            delta = T.alloc_shared((block_M,), T.float32)
            dS_shared = T.alloc_shared((block_N, block_M), dtype)
            # Scores are held transposed, keys by queries, so that they feed the gemms from registers.
            scores = T.alloc_fragment((block_N, block_M), T.float32)
            dP = T.alloc_fragment((block_N, block_M), T.float32)
            P = T.alloc_fragment((block_N, block_M), dtype)
            dS = T.alloc_fragment((block_N, block_M), dtype)
            dq = T.alloc_fragment((block_M, dim), T.float32)
            dk = T.alloc_fragment((block_N, dim), T.float32)
            dv = T.alloc_fragment((block_N, dim), T.float32)

            T.copy(K[b, head, bx * block_N, 0], K_shared)
            T.copy(V[b, head, bx * block_N, 0], V_shared)
            T.clear(dk)
            T.clear(dv)
            # Each block starts at its diagonal and wraps round, so that their atomics seldom meet.
            first, tiles = bx * block_N // block_M, T.ceildiv(length, block_M)
            for step in T.Pipelined(tiles - first if causal else tiles, num_stages=stages):
                k = first + step if causal else (first + step) % tiles
                T.copy(Q[b, head, k * block_M, 0], Q_shared)
                T.copy(LSE[b, head, k * block_M], lse)
                T.copy(dO[b, head, k * block_M, 0], dO_shared)
                T.copy(Delta[b, head, k * block_M], delta)

                T.gemm(K_shared, Q_shared, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                T.gemm(V_shared, dO_shared, dP, transpose_B=True, policy=by_rows, clear_accum=True)
                for i, j in T.Parallel(block_N, block_M):
                    scores[i, j] = T.exp2(scores[i, j] * scale - lse[j])
                for i, j in T.Parallel(block_N, block_M):
                    is_seen = bx * block_N + i <= k * block_M + j if causal else bx * block_N + i < length
                    scores[i, j] = T.if_then_else(is_seen, scores[i, j], 0)
                T.copy(scores, P)
                T.gemm(P, dO_shared, dv, policy=by_rows)

                for i, j in T.Parallel(block_N, block_M):
                    dS[i, j] = scores[i, j] * (dP[i, j] - delta[j])
                T.copy(dS, dS_shared)
                T.gemm(dS_shared, K_shared, dq, transpose_A=True, clear_accum=True)
                T.gemm(dS, Q_shared, dk, policy=by_rows)
                T.atomic_add(dQ_sum[b, head, k * block_M, 0], dq)

            for i, j in T.Parallel(block_N, dim):
                dK[b, head, bx * block_N + i, j] = dk[i, j] * softmax_scale
            T.copy(dv, dV[b, head, bx * block_N, 0])

        with T.Kernel(T.ceildiv(length, rows), heads, batch) as (bx, head, b):
            for i, j in T.Parallel(rows, dim):
                dQ[b, head, bx * rows + i, j] = dQ_sum[b, head, bx * rows + i, j] * softmax_scale

    return attention_backward


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for length, dim, causal in ((250, 128, False), (384, 64, True)):
        q, k, v, grad = (torch.randn(1, 2, length, dim, device=device).bfloat16() for _ in range(4))
        out, lse = attention(1, 2, 2, length, dim, causal)(q, k, v)
        grads = attention_backward(1, 2, length, dim, causal)(q, k, v, out, lse, grad)

        inputs = [x.float().requires_grad_() for x in (q, k, v)]
        torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal).backward(grad.float())
        for ours, x in zip(grads, inputs, strict=True):
            torch.testing.assert_close(ours.float(), x.grad, rtol=2e-2, atol=2e-2)
    print("The attention gradients match torch.")


if __name__ == "__main__":
    main()
