"""A GEMM scheduled by hand, in the explicit tier: one warp loads by TMA while two warp groups multiply.

The compiler builds such a pipeline by itself from `gemm.py`. Start from this one for a schedule that it does not find.
"""

import torch

import tilelang
import tilelang.language as T

CONSUMERS, LOADERS = 256, 32


@tilelang.jit
def hand_scheduled_gemm(A, B, block_M=128, block_N=256, block_K=64, stages=3):
    """`A @ B.T`."""
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.bfloat16)
    B: T.Tensor((N, K), T.bfloat16)
    C = T.empty((M, N), T.bfloat16)
    steps = T.ceildiv(K, block_K)

    with T.Kernel(T.ceildiv(M, block_M), T.ceildiv(N, block_N), threads=CONSUMERS + 128) as (bx, by):
        a = T.alloc_shared((stages, block_M, block_K), T.bfloat16)
        b = T.alloc_shared((stages, block_N, block_K), T.bfloat16)
        c = T.alloc_shared((block_M, block_N), T.bfloat16)
        sums = T.alloc_fragment((block_M, block_N), T.float32)
        full, empty = T.alloc_barrier([LOADERS] * stages), T.alloc_barrier([CONSUMERS] * stages)

        with T.ws(2):
            T.dec_max_nreg(40)
            if T.get_thread_binding() < CONSUMERS + LOADERS:
                for k in T.serial(steps):
                    stage, lap = k % stages, k // stages
                    # A new barrier counts as having ended a phase of parity 1, so the first lap does not wait.
                    T.barrier_wait(empty[stage], (lap + 1) % 2)
                    T.tma_copy(A[bx * block_M, k * block_K], a[stage, :, :], barrier=full[stage])
                    T.tma_copy(B[by * block_N, k * block_K], b[stage, :, :], barrier=full[stage])
                    T.barrier_arrive(full[stage])

        with T.ws(0, 1):
            T.inc_max_nreg(232)
            T.clear(sums)
            for k in T.serial(steps):
                stage, lap = k % stages, k // stages
                T.barrier_wait(full[stage], lap % 2)
                T.wgmma_gemm(a[stage, :, :], b[stage, :, :], sums, transpose_B=True)
                # This step's gemm runs on while the previous step's stage is handed back.
                T.wait_wgmma(1)
                if k > 0:
                    T.barrier_arrive(empty[(k - 1) % stages])
            T.wait_wgmma(0)
            T.copy(sums, c)
            T.tma_copy(c, C[bx * block_M, by * block_N])
    return C


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    M, N, K = 150, 264, 456
    a, b = (torch.randn(rows, K, device=device).bfloat16() for rows in (M, N))
    torch.testing.assert_close(hand_scheduled_gemm(a, b).float(), a.float() @ b.float().T, rtol=1e-2, atol=1e-2)
    print("The hand-scheduled GEMM matches torch.")


ARCHITECTURES = ("sm_90a",)  # The tiles need more shared memory than sm_80 has.

if __name__ == "__main__":
    main()
