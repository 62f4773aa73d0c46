"""The timed workloads: a kernel from `examples/`, its inputs, its baseline and its expected result."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilelang
import tilelang.language as T

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from flash_attention import attention
from flash_attention_backward import attention_backward
from fp8_block_gemm import BLOCK, fp8_block_gemm
from gemm import matmul
from grouped_gemm import grouped_gemm
from recurrence import recurrence, step_by_step
from rms_norm import rms_norm
from scan import column_cumsum, row_scan
from softmax import softmax
from sort_rows import greatest_of_rows, sort_rows
from transpose import transpose
from vector_scan import vector_cumsum


@dataclass(frozen=True)
class Problem:
    arguments: tuple[Any, ...]
    baseline: Callable[[], Any]
    expected: list[torch.Tensor]
    """The kernel's leading outputs, computed by torch in float32 or better."""
    tolerance: float
    """On the norm of the error over the norm of the result."""


@dataclass(frozen=True)
class Workload:
    family: str
    name: str
    baseline: str
    compile: Callable[[], Any]
    prepare: Callable[[], Problem]
    flops: float = 0


BFLOAT16_TOLERANCE = 5e-3  # Rounding the result alone gives 1.7e-3.


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def _gemm(M: int, N: int, K: int, transposed: bool, dtype: torch.dtype, fast_accum: bool) -> Problem:
    a, stored = normal(M, K, dtype=dtype), normal(*((N, K) if transposed else (K, N)), dtype=dtype)
    b, one = stored.T if transposed else stored, torch.ones((), device="cuda")
    scaled = partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)
    baseline = scaled if dtype.itemsize == 1 else partial(torch.mm, a, b)
    if dtype == torch.float32:
        return Problem((a, stored), baseline, [a.double() @ b.double()], 1e-6)
    # Fast accumulation keeps fp8 sums in fewer bits than float32 has, for the baseline too.
    return Problem((a, stored), baseline, [a.float() @ b.float()], 1e-2 if fast_accum else BFLOAT16_TOLERANCE)


def _fast_accum_matmul(*arguments: Any) -> Any:
    # The original has no such switch: it always accumulates this way.
    switches = {key: True for key in tilelang.PassConfigKey if key == "tl.enable_fp8_fast_accum"}
    return tilelang.compile(matmul.get_tir(*arguments), out_idx=[-1], pass_configs=switches)


def gemm_workload(
    family: str,
    shape: tuple[int, int, int],
    tile: tuple[int, ...],
    transposed: bool,
    is_dynamic: bool = False,
    dtype: str = "bfloat16",
    fast_accum: bool = False,
    note: str = "",
) -> Workload:
    M, N, K = shape
    name = f"{M}x{N}x{K} {'NT' if transposed else 'NN'}{', dynamic M' * is_dynamic}"
    name += ", fast accumulation" * fast_accum + note
    out_dtype = "float32" if dtype == "float32" else "bfloat16"
    build = _fast_accum_matmul if fast_accum else matmul
    return Workload(
        family,
        name,
        "torch._scaled_mm" if dtype.startswith("float8") else "cuBLAS",
        lambda: build(T.dynamic("M") if is_dynamic else M, N, K, *tile, transposed, dtype, out_dtype),
        partial(_gemm, *shape, transposed, getattr(torch, dtype), fast_accum),
        2.0 * M * N * K,
    )


def _gemms() -> Iterator[Workload]:
    large = 128, 256, 64, 4, 256
    tiles = {
        (8192, 8192, 8192): large,
        (4096, 4096, 4096): large,
        (2048, 2048, 2048): large,
        (1024, 1024, 1024): (64, 128, 64, 8, 128),
        (8192, 8192, 1024): large,
        (128, 8192, 8192): (128, 64, 64, 8, 256),
    }
    for transposed in (True, False):
        yield from (gemm_workload("GEMM bf16", shape, tile, transposed) for shape, tile in tiles.items())
    for fast_accum, tile in ((False, (192, 128, 128, 5, 384)), (True, (128, 256, 128, 4, 256))):
        yield gemm_workload("GEMM fp8", (8192,) * 3, tile, True, False, "float8_e4m3fn", fast_accum)
    yield gemm_workload("GEMM fp32", (4096, 4096, 4096), (128, 128, 32, 3, 256), True, dtype="float32")
    yield gemm_workload("GEMM, ragged or dynamic", (4000, 4104, 4040), (128, 208, 64, 5, 256), True)
    yield gemm_workload("GEMM, ragged or dynamic", (4000, 4104, 4040), (192, 192, 64, 4, 384), False)
    yield gemm_workload("GEMM, ragged or dynamic", (4000, 4096, 4096), large, True, is_dynamic=True)


def _block_scaled(M: int, N: int, K: int) -> Problem:
    a, b = (normal(rows, K, dtype=torch.float8_e4m3fn) for rows in (M, N))
    scale_a, scale_b = (torch.rand(rows, K // BLOCK, device="cuda") for rows in (M, N // BLOCK))
    wide_a = a.float() * scale_a.repeat_interleave(BLOCK, 1)
    wide_b = b.float() * scale_b.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    baseline = partial(torch._scaled_mm, a, b.T, scale_a.T.contiguous().T, scale_b.T, out_dtype=torch.bfloat16)
    return Problem((a, b, scale_a, scale_b), baseline, [wide_a @ wide_b.T], BFLOAT16_TOLERANCE)


def _grouped(G: int, M: int, N: int, K: int) -> Problem:
    shares = torch.linspace(0.5, 1.5, G, device="cuda").cumsum(0)
    offsets = F.pad((shares / shares[-1] * M).round(), (1, 0)).int()
    a, w = normal(M, K), normal(G, N, K)
    groups = zip(a.split(offsets.diff().tolist()), w, strict=True)
    expected = torch.cat([rows.float() @ matrix.float().T for rows, matrix in groups])
    baseline = partial(torch._grouped_mm, a, w.transpose(1, 2), offsets[1:].clone())
    return Problem((a, w, offsets), baseline, [expected], BFLOAT16_TOLERANCE)


def _gemm_variants() -> Iterator[Workload]:
    for M, N, K in ((4096, 7168, 7168), (4096, 7168, 2048)):
        build, prepare = partial(fp8_block_gemm.compile, N=N, K=K), partial(_block_scaled, M, N, K)
        yield Workload("GEMM fp8, block scales", f"{M}x{N}x{K} NT", "torch._scaled_mm", build, prepare, 2.0 * M * N * K)
    for G, M, N, K in ((8, 16384, 4096, 4096), (32, 16384, 4096, 1024)):
        build, prepare = partial(grouped_gemm.compile, G=G, N=N, K=K), partial(_grouped, G, M, N, K)
        name = f"{M}x{N}x{K} NT in {G} uneven groups"
        yield Workload("Grouped GEMM bf16", name, "torch._grouped_mm", build, prepare, 2.0 * M * N * K)


def _cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape != k.shape)


def _exact_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _forward(batch: int, heads: int, kv_heads: int, length: int, dim: int, causal: bool) -> Problem:
    q, k, v = (normal(batch, count, length, dim) for count in (heads, kv_heads, kv_heads))
    expected = _exact_attention(q.float(), k.float(), v.float(), causal)
    return Problem((q, k, v), partial(_cudnn, q, k, v, causal), [expected], BFLOAT16_TOLERANCE)


def _backward(batch: int, heads: int, length: int, dim: int, causal: bool) -> Problem:
    q, k, v, grad = (normal(batch, heads, length, dim).requires_grad_() for _ in range(4))
    wide = [x.detach().float().requires_grad_() for x in (q, k, v)]
    expected = torch.autograd.grad(_exact_attention(*wide, causal), wide, grad.detach().float())
    baseline = partial(torch.autograd.grad, _cudnn(q, k, v, causal), (q, k, v), grad.detach(), retain_graph=True)
    out, lse = attention(batch, heads, heads, length, dim, causal)(q, k, v)
    return Problem((q, k, v, out, lse, grad), baseline, list(expected), BFLOAT16_TOLERANCE)


def _backward_kernel(batch: int, heads: int, length: int, dim: int, causal: bool) -> Any:
    kernel = attention_backward(batch, heads, length, dim, causal)  # First, as `scripts/diff-cuda` sees only that.
    attention(batch, heads, heads, length, dim, causal)  # It makes the inputs, so it is compiled ahead too.
    return kernel


def _forward_tile(length: int, dim: int, causal: bool) -> tuple[int, int, int, int]:
    """(block_M, block_N, stages, threads). Long sequences afford wider tiles, which waste more at the diagonal."""
    if dim == 128:
        return 128, 176 if length >= (8192 if causal else 4096) else 128, 2, 256
    return 192, 96, 3, 384


def _attentions() -> Iterator[Workload]:
    shapes = [(16384 // length, 32, 32, length, dim) for dim in (128, 64) for length in (2048, 4096, 8192, 16384)]
    for shape in [*shapes, (4, 32, 8, 4096, 128)]:
        batch, heads, kv_heads, length, dim = shape
        for causal in (False, True):
            name = (
                f"B{batch} H{heads} S{length} D{dim}"
                + f", {kv_heads} KV heads" * (kv_heads != heads)
                + ", causal" * causal
            )
            build = partial(attention, *shape, causal, *_forward_tile(length, dim, causal))
            flops = 4.0 * batch * heads * length**2 * dim / (1 + causal)
            yield Workload("Attention forward", name, "cuDNN", build, partial(_forward, *shape, causal), flops)
    for causal in (False, True):
        build, prepare = (partial(make, 4, 32, 4096, 128, causal) for make in (_backward_kernel, _backward))
        flops = 10.0 * 4 * 32 * 4096**2 * 128 / (1 + causal)
        yield Workload("Attention backward", "B4 H32 S4096 D128" + ", causal" * causal, "cuDNN", build, prepare, flops)


def _streamed(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    reference: Callable[..., torch.Tensor],
    extra: Callable[[], tuple[Any, ...]] = tuple,
) -> Problem:
    x, others = normal(*shape, dtype=dtype), extra()
    tolerance = BFLOAT16_TOLERANCE if dtype == torch.bfloat16 else 1e-4
    return Problem((x, *others), x.clone, [reference(x.double(), *others)], tolerance)


def streamed_workload(name: str, build: Callable[[], Any], *problem: Any, family: str = "Memory-bound") -> Workload:
    return Workload(family, name, "clone", build, partial(_streamed, *problem))


def _memory_bound() -> Iterator[Workload]:
    M, N = shape = 16384, 4096
    workload = streamed_workload
    yield workload("softmax bf16 16384x4096", partial(softmax, M, N), shape, torch.bfloat16, lambda x: x.softmax(1))
    yield workload(
        "RMSNorm bf16 16384x4096",
        partial(rms_norm.compile, N=N),
        shape,
        torch.bfloat16,
        lambda x, weight, eps: F.rms_norm(x, (N,), weight.double(), eps),
        lambda: (normal(N), 1e-6),
    )
    for scan, exact in ((T.cumsum, lambda x: x.cumsum(1)), (T.cummax, lambda x: x.cummax(1).values)):
        for reverse in (False, True):
            name = f"row {scan.__name__} fp32 16384x4096" + ", reversed" * reverse
            reference = (lambda x, exact=exact: exact(x.flip(1)).flip(1)) if reverse else exact
            yield workload(name, partial(row_scan, M, N, scan, reverse), shape, torch.float32, reference)
    for sides in (shape, (8192, 8192)):
        yield workload("transpose fp32 {}x{}".format(*sides), partial(transpose, *sides), sides, torch.float32, torch.t)
    long_scan = partial(workload, family="Long scans")
    down = partial(torch.cumsum, dim=0)
    yield long_scan("column cumsum fp32 16384x4096", partial(column_cumsum, M, N), shape, torch.float32, down)
    yield long_scan("cumsum fp32 of 2^28 elements", partial(vector_cumsum, 2**28), (2**28,), torch.float32, down)


def _recurrence(M: int, N: int) -> Problem:
    a, b = torch.rand(M, N, device="cuda"), normal(M, N, dtype=torch.float32)
    as_many_bytes = torch.empty(M, N * 3 // 2, device="cuda")
    return Problem((a, b), as_many_bytes.clone, [step_by_step(a.double(), b.double())], 1e-6)


def _sorting(M: int, N: int, k: int, baseline: str) -> Problem:
    """A whole sort if `k` is 0."""
    x, library = normal(M, N, dtype=torch.float32), torch if baseline == "torch" else import_module("triton_sorts")
    run = partial(library.topk, x, k) if k else partial(library.sort, x)
    return Problem((x,), run, [(x.topk(k) if k else x.sort()).values], 0)


def _orderings() -> Iterator[Workload]:
    build, prepare = partial(recurrence.compile, N=4096), partial(_recurrence, 16384, 4096)
    yield Workload("Memory-bound", "row recurrence fp32 16384x4096", "clone", build, prepare)
    for baseline in ("torch", "Triton"):
        family, problem = f"Sorts beside {baseline}", partial(_sorting, baseline=baseline)
        build = partial(sort_rows.compile, N=1024)
        yield Workload(family, "row sort fp32 16384x1024", baseline, build, partial(problem, 16384, 1024, 0))
        build = partial(greatest_of_rows.compile, k=8, N=256)
        yield Workload(family, "top-8 fp32 65536x256", baseline, build, partial(problem, 65536, 256, 8))


WORKLOADS = [*_gemms(), *_gemm_variants(), *_attentions(), *_memory_bound(), *_orderings()]
