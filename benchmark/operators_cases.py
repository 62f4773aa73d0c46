"""The shapes, inputs and contenders of the operator benchmark."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import operators_triton as plain
import torch

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
sys.path[:0] = [str(EXAMPLES), str(EXAMPLES / "values")]

import causal_conv1d  # noqa: E402
import depthwise_conv  # noqa: E402
import flash_attention  # noqa: E402
import gemm  # noqa: E402
import glu  # noqa: E402
import rope  # noqa: E402
import softmax  # noqa: E402
import value_attention  # noqa: E402
import value_gemm  # noqa: E402
import value_softmax  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OURS = "tilelang"


@dataclass
class Case:
    """One problem. Every contender takes `inputs`, and returns all that it computes or updates."""

    inputs: tuple[torch.Tensor, ...]
    reference: Callable[..., Any]
    tolerance: float
    moved_bytes: int
    """Each input read once and each output written once; 0 if arithmetic is the limit."""
    contenders: dict[str, list[partial[Any]]] = field(default_factory=dict)
    """The configurations of each contender."""

    def add(self, name: str, function: Callable[..., Any], configs: list[dict[str, Any]] | None = None) -> Case:
        self.contenders[name] = [partial(function, **config) for config in configs or [{}]]
        return self

    def add_compiled(self, function: Callable[..., Any]) -> Case:
        return self.add("torch.compile", torch.compile(function, dynamic=False, fullgraph=True))


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def _configs(names: str, *rows: tuple[int, ...]) -> list[dict[str, Any]]:
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def glu_case(N: int, D: int) -> Case:
    x = randn(N, 2 * D, dtype=torch.float32)
    case = Case((x,), glu.reference, 1e-4, x.nbytes * 3 // 2)
    case.add(
        OURS,
        glu.glu,
        _configs("elements threads", (256, 128), (512, 128), (1024, 128), (1024, 256), (2048, 256), (2048, 512)),
    )
    return case.add("Triton", plain.glu, plain.GLU_CONFIGS).add_compiled(glu.reference)


def depthwise_conv_case(H: int, W: int, C: int) -> Case:
    x, weight = randn(H, W, C, dtype=torch.float32), randn(5, 5, C, dtype=torch.float32)
    case = Case((x, weight), depthwise_conv.reference, 1e-3, x.nbytes + weight.nbytes + (H - 4) * (W - 4) * C * 4)
    rows = [
        (4, 8, 64, 1, 1, 128), (4, 8, 32, 1, 1, 64), (8, 8, 64, 1, 1, 128), (8, 16, 32, 1, 1, 128),
        (4, 8, 64, 1, 2, 128), (8, 8, 64, 1, 2, 128), (8, 8, 64, 4, 2, 128), (8, 16, 32, 2, 3, 128),
    ]  # fmt: skip
    case.add(OURS, depthwise_conv.depthwise_conv, _configs("bh bw bc steps stages threads", *rows))
    case.add("Triton", plain.depthwise_conv, plain.DEPTHWISE_CONV_CONFIGS)
    return case.add_compiled(depthwise_conv.reference)


def _varlen_in_torch(x, weight, bias, states, starts, slots, has_history):
    """Without a loop over the sequences, so that it compiles to one graph. There are no pad slots."""
    width, token = weight.shape[1], torch.arange(x.shape[1], device=x.device)
    sequence = torch.bucketize(token, starts[1:].long(), right=True)
    history = states[slots] * has_history[:, None, None]
    flat, y = history.transpose(0, 1).flatten(1), bias[:, None].float()
    for back in range(width):
        at = token - starts[sequence] - back
        earlier = flat[:, sequence * (width - 1) + (at + width - 1).clamp(max=width - 2)]
        shifted = torch.nn.functional.pad(x, (back, -back))
        y = y + torch.where(at >= 0, shifted, earlier).float() * weight[:, width - 1 - back, None]
    tail = starts[1:, None] + torch.arange(1 - width, 0, device=x.device)
    kept = (tail - starts[:-1, None] + width - 1).clamp(max=width - 2)[:, None].expand(history.shape)
    new = x[:, tail.clamp(min=0)].transpose(0, 1)
    states[slots] = torch.where((tail >= starts[:-1, None])[:, None], new, history.gather(2, kept))
    return torch.nn.functional.silu(y).to(x.dtype)


def _with_states(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    return lambda *inputs, **config: (function(*inputs, **config), inputs[position])


def conv1d_varlen_case(dim: int, batch: int, total: int) -> Case:
    cuts = (torch.randperm(total - 1)[: batch - 1] + 1).sort().values
    starts = torch.tensor([0, *cuts.tolist(), total], dtype=torch.int32, device=DEVICE)
    slots, has_history = torch.randperm(batch, device=DEVICE).int(), torch.rand(batch, device=DEVICE) < 0.5
    x, states = randn(dim, total), randn(batch, dim, 3)
    inputs = x, randn(dim, 4), randn(dim), states, starts, slots, has_history
    case = Case(inputs, causal_conv1d.varlen_reference, 1e-2, 2 * (x.nbytes + states.nbytes))
    rows = [
        (4096, 128, 8, 1152), (4096, 128, 8, 1024), (2048, 128, 8, 1536), (2048, 128, 8, 1280),
        (8192, 256, 8, 1024), (8192, 128, 8, 896), (4096, 128, 16, 1152), (4096, 256, 16, 1280),
    ]  # fmt: skip
    configs = _configs("elements threads channels resident_threads", *rows)
    case.add(OURS, _with_states(causal_conv1d.causal_conv1d_fn, 3), configs)
    case.add("Triton", _with_states(plain.conv1d_varlen, 3), plain.CONV1D_VARLEN_CONFIGS)
    return case.add("torch.compile", _with_states(torch.compile(_varlen_in_torch, dynamic=False, fullgraph=True), 3))


def _update_in_torch(x, states, weight, bias, slots):
    y, states[slots] = causal_conv1d.reference(x[..., None], states[slots], weight, bias, True)
    return x.copy_(y[..., 0]), states


def conv1d_update_case(batch: int, dim: int) -> Case:
    def ours(x, states, weight, bias, slots, **config):
        return causal_conv1d.causal_conv1d_update(x, states, weight, bias, "silu", slots, **config), states

    x, states = randn(batch, dim), randn(batch, dim, 3)
    # Outputs are fed back while timing. Small weights keep them finite.
    inputs = x, states, randn(dim, 4) / 8, randn(dim), torch.randperm(batch, device=DEVICE).int()
    case = Case(inputs, _update_in_torch, 1e-2, 2 * (x.nbytes + states.nbytes))
    configs = _configs("channels threads", (256, 128), (512, 128), (512, 64), (1024, 128), (2048, 256))
    case.add(OURS, ours, configs).add("Triton", _with_states(plain.conv1d_update, 1), plain.CONV1D_UPDATE_CONFIGS)
    return case.add_compiled(_update_in_torch)


def rope_case(B: int, S: int, Hq: int, Hk: int, D: int, pairs: str, result: str) -> Case:
    interleaved, in_place = pairs == "interleaved", result == "in place"

    def in_torch(q, k, cos, sin):
        new_q, new_k = rope.reference(q, k, cos, sin, interleaved)
        return (q.copy_(new_q), k.copy_(new_k)) if in_place else (new_q, new_k)

    q, k, (cos, sin) = randn(B, S, Hq, D), randn(B, S, Hk, D), rope.tables(S, D, DEVICE)
    case = Case((q, k, cos, sin), in_torch, 1e-2, 2 * (q.nbytes + k.nbytes + cos.nbytes))
    ours = partial(rope.rope, rotary_interleaved=interleaved, in_place=in_place)
    case.add(OURS, ours, _configs("tokens threads", (1, 64), (1, 128), (1, 256), (1, 512), (1, 1024)))
    case.add("Triton", partial(plain.rope, interleaved=interleaved, in_place=in_place), plain.ROPE_CONFIGS)
    return case.add_compiled(in_torch)


def twin_case(kernel: str, *sizes: Any) -> Case:
    """A kernel in the value style beside the same one written with `T.*`."""
    if kernel == "GEMM":
        M, N, K = sizes

        def ours(a, b):
            value_gemm.matmul(a, b, c := a.new_empty(M, N), transpose_B=True)
            return c

        case = Case((randn(M, K) / K**0.5, randn(N, K)), lambda a, b: a @ b.T, 1e-2, 0)
        return case.add(OURS, ours).add("T.*", gemm.matmul(M, N, K))
    if kernel == "softmax":
        x = randn(*sizes)
        case = Case((x,), lambda x: x.softmax(1), 1e-2, 2 * x.nbytes)
        return case.add(OURS, value_softmax.softmax).add("T.*", softmax.softmax(*sizes))
    (batch, heads, length, dim), causal = sizes, kernel == "causal attention"
    twin = flash_attention.attention(batch, heads, heads, length, dim, causal)
    reference = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
    case = Case(tuple(randn(*sizes) for _ in "qkv"), reference, 1e-2, 0)
    case.add(OURS, lambda *qkv: value_attention.attention(*qkv, causal)[0])
    return case.add("T.*", lambda *qkv: twin(*qkv)[0])


@dataclass(frozen=True)
class Operator:
    title: str
    make: Callable[..., Case]
    dims: str
    usual: list[tuple[Any, ...]]
    more: list[tuple[Any, ...]] = field(default_factory=list)


def _in_every_mode(*shapes: tuple[int, ...]) -> list[tuple[Any, ...]]:
    modes = list(itertools.product(("half", "interleaved"), ("out of place", "in place")))
    return [(*shape, *mode) for shape in shapes for mode in modes]


OPERATORS = {
    "glu": Operator("GLU", glu_case, "N, D", [(4096, 256), (4096, 1024), (4096, 4096)], [(4096, 512), (4096, 2048)]),
    "depthwise_conv": Operator(
        "Depthwise 5x5 convolution", depthwise_conv_case, "H, W, C",
        [(size, size, 64) for size in (128, 256, 512)], [(112, 112, 64)],
    ),
    "conv1d_varlen": Operator(
        "Causal conv1d, varlen", conv1d_varlen_case, "dim, batch, total",
        [(*shape, total) for shape in ((4096, 32), (8192, 128)) for total in (2048, 16384)],
        [(*shape, total) for shape in ((4096, 32), (8192, 128)) for total in (4096, 8192)],
    ),
    "conv1d_update": Operator(
        "Causal conv1d, update", conv1d_update_case, "batch, dim",
        [(256, 1024), (1024, 8192)], [(256, 2048), (256, 4096), (256, 8192), (1024, 1024), (1024, 2048), (1024, 4096)],
    ),
    "rope": Operator(
        "RoPE", rope_case, "B, S, Hq, Hk, D",
        _in_every_mode((1, 128, 32, 8, 128), (8, 1024, 32, 8, 128)),
        _in_every_mode(
            (1, 1024, 32, 8, 128), (8, 128, 32, 8, 128), (32, 128, 32, 8, 128), (32, 1024, 32, 8, 128),
            (8, 1024, 16, 16, 128), (32, 1024, 16, 16, 128), (1, 128, 32, 8, 256), (8, 128, 32, 8, 256),
            (32, 128, 32, 8, 256), (32, 1024, 16, 16, 256),
        ),
    ),
    "twins": Operator(
        "The value style beside `T.*`", twin_case, "kernel, sizes",
        [
            ("GEMM", 4096, 4096, 4096), ("attention", 4, 16, 4096, 128), ("causal attention", 4, 16, 4096, 128),
            ("softmax", 16384, 4096),
        ],
    ),
}  # fmt: skip
