"""C = A @ B in three steps, from one thread for each element to the tensor cores. docs/tutorial.md follows them."""

import sys

import torch

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def naive(M, N, K, block=16):
    @T.prim_func
    def naive(A: T.Tensor((M, K), T.float16), B: T.Tensor((K, N), T.float16), C: T.Tensor((M, N), T.float16)):
        with T.Kernel(T.ceildiv(N, block), T.ceildiv(M, block), threads=block * block) as (bx, by):
            acc = T.alloc_fragment((block, block), T.float32)
            T.clear(acc)
            for i, j in T.Parallel(block, block):
                for k in T.serial(K):
                    acc[i, j] += T.float32(A[by * block + i, k]) * B[k, bx * block + j]
            T.copy(acc, C[by * block, bx * block])

    return naive


@tilelang.jit(out_idx=[-1])
def tiled(M, N, K, block_M=64, block_N=64, block_K=32):
    @T.prim_func
    def tiled(A: T.Tensor((M, K), T.float16), B: T.Tensor((K, N), T.float16), C: T.Tensor((M, N), T.float16)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
            A_shared = T.alloc_shared((block_M, block_K), T.float16)
            B_shared = T.alloc_shared((block_K, block_N), T.float16)
            acc = T.alloc_fragment((block_M, block_N), T.float32)
            T.clear(acc)
            for k in T.serial(T.ceildiv(K, block_K)):
                T.copy(A[by * block_M, k * block_K], A_shared)
                T.copy(B[k * block_K, bx * block_N], B_shared)
                T.gemm(A_shared, B_shared, acc)
            T.copy(acc, C[by * block_M, bx * block_N])

    return tiled


@tilelang.jit(out_idx=[-1])
def pipelined(M, N, K, block_M=128, block_N=256, block_K=64, stages=4, threads=256):
    @T.prim_func
    def pipelined(A: T.Tensor((M, K), T.float16), B: T.Tensor((K, N), T.float16), C: T.Tensor((M, N), T.float16)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_shared = T.alloc_shared((block_M, block_K), T.float16)
            B_shared = T.alloc_shared((block_K, block_N), T.float16)
            acc = T.alloc_fragment((block_M, block_N), T.float32)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], A_shared)
                T.copy(B[k * block_K, bx * block_N], B_shared)
                T.gemm(A_shared, B_shared, acc)
            T.copy(acc, C[by * block_M, bx * block_N])

    return pipelined


def main() -> None:
    is_timed = "--benchmark" in sys.argv and torch.cuda.is_available()
    M, N, K = (4096, 4096, 4096) if is_timed else (100, 136, 200)
    for step in (naive, tiled, pipelined):
        profiler = step(M, N, K).get_profiler()
        profiler.assert_allclose(lambda a, b: a.float() @ b.float(), max_mismatched_ratio=0)
        speed = f" and takes {profiler.do_bench():.3f} ms on {torch.cuda.get_device_name()}" if is_timed else ""
        print(f"{step.__name__} matches torch{speed}.")


if __name__ == "__main__":
    main()
