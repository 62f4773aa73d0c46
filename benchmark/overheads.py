"""What a kernel costs the host: the time of a launch, and of a cold compile."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from subprocess import PIPE

import cuda.bindings.nvrtc  # noqa: F401  (A compile would import it, and imports are not timed.)
import torch
import workloads

import tilelang
import tilelang.language as T

_LAUNCHES = 200  # Few enough that the driver's queue never fills.


def _negate(n: int) -> tilelang.JITKernel:
    @T.prim_func
    def negate(X: T.Tensor((n,)), Y: T.Tensor((n,))):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = -X[i]

    return tilelang.compile(negate)


def launch_times() -> dict[str, float]:
    """Median microseconds of host time per call."""
    x, y = torch.randn(2, 128, device="cuda")
    matmul = tilelang.compile(workloads.matmul.get_tir(64, 64, 64, 64, 64, 64, 2, 128))
    # Two sets of tensors in turn, so that every call has to encode its descriptors.
    first, second = (tuple(torch.randn(3, 64, 64, device="cuda").bfloat16()) for _ in range(2))
    calls: dict[str, list[Callable[[], object]]] = {
        "torch.neg(x, out=y)": [partial(torch.neg, x, out=y)] * 2,
        "plain kernel": [partial(_negate(128), x, y)] * 2,
        "GEMM with three TMA descriptors": [partial(matmul, *first), partial(matmul, *second)],
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(40):
        for name, (one, other) in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_LAUNCHES // 2):
                one()
                other()
            samples[name].append((time.perf_counter() - start) / _LAUNCHES * 1e6)
    return {name: statistics.median(values) for name, values in samples.items()}


def _long_body(repeats: int) -> tilelang.JITKernel:
    @T.prim_func
    def normalise(X: T.Tensor((1024, 512)), Y: T.Tensor((1024, 512))):
        with T.Kernel(256) as bx:
            x = T.alloc_fragment((4, 512), T.float32)
            tile = T.alloc_shared((4, 512), T.float32)
            largest = T.alloc_fragment((4,), T.float32)
            T.copy(X[bx * 4, 0], x)
            for shift in list(range(1, repeats + 1)):
                T.reduce_max(x, largest)
                T.copy(x, tile)
                for i, j in T.Parallel(4, 512):
                    x[i, j] = T.exp(tile[i, (j + shift) % 512] - largest[i])
            T.copy(x, Y[bx * 4, 0])

    return tilelang.compile(normalise)


def _triton_gemm() -> Callable[[], object]:
    import triton_gemm

    return triton_gemm.compiler(4096)


COMPILES: dict[str, Callable[[], Callable[[], object]]] = {
    "Triton GEMM": _triton_gemm,
    "GEMM": lambda: partial(workloads.matmul, 4096, 4096, 4096),
    "attention": lambda: partial(workloads.attention, 4, 32, 32, 4096, 128, False),
    "causal attention": lambda: partial(workloads.attention, 4, 32, 32, 4096, 128, True),
    "softmax": lambda: partial(workloads.softmax, 16384, 4096),
    "a body of 4 steps": lambda: partial(_long_body, 4),
    "the same with 40 steps": lambda: partial(_long_body, 40),
}


def compile_times() -> dict[str, float]:
    """Seconds for the first compile in a fresh process with empty caches, after imports and CUDA's start.

    The processes start together, and then compile one at a time.
    """
    with ExitStack() as stack:

        def start(name: str) -> subprocess.Popen[str]:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            empty = {"TILELANG_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            command = [sys.executable, __file__, name]
            return stack.enter_context(
                subprocess.Popen(command, env=os.environ | empty, stdin=PIPE, stdout=PIPE, text=True)
            )

        processes = {name: start(name) for name in COMPILES}
        for process in processes.values():
            process.stdout.readline()
        return {name: float(process.communicate("\n")[0].split()[-1]) for name, process in processes.items()}


if __name__ == "__main__":
    torch.zeros(1, device="cuda")
    build = COMPILES[sys.argv[1]]()
    input("ready\n")
    began = time.perf_counter()
    build()
    print(time.perf_counter() - began)
