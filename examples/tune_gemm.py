"""Let the autotuner choose a GEMM's tile sizes. A second run finds the choice on disk."""

import torch
from gemm_steps import pipelined

import tilelang

CONFIGS = [
    {"block_M": 64, "block_N": 64, "threads": 128},
    {"block_M": 128, "block_N": 128, "threads": 128},
    {"block_M": 128, "block_N": 256, "threads": 256},
]


def reference(a, b):
    return a @ b if a.is_cuda else a.float() @ b.float()


@tilelang.autotune(configs=CONFIGS, ref_prog=reference)
@tilelang.jit(out_idx=[-1])
def matmul(M, N, K, block_M, block_N, threads):
    return pipelined.get_tir(M, N, K, block_M, block_N, threads=threads, stages=3)


def main() -> None:
    size = 2048 if torch.cuda.is_available() else 128
    kernel = matmul(size, size, size)
    kernel.get_profiler().assert_allclose(reference)
    print(f"The choice is {kernel.config}, and it matches torch.")


if __name__ == "__main__":
    main()
