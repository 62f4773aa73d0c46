"""Small calls of `tileops` operators, each with what torch gives for it.

A case is (family, operator, options, inputs, reference). References run in float32, on the CPU.
"""

import itertools
import math

import torch
import torch.nn.functional as F


def f32(*shape):
    return torch.randn(shape)


def f16(*shape):
    return torch.randn(shape).half()


def bf16(*shape):
    return torch.randn(shape).bfloat16()


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values).to(dtype)


def int8s(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def attention(q, k, v, is_causal=False):
    """Of (batch, sequence, heads, dim) tensors."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if is_causal:
        rows, columns = scores.shape[-2:]
        scores = scores.masked_fill(~torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows), -math.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def paged_attention(q, k, v, table, lengths):
    rows = [(pages[:, None] * 64 + torch.arange(64)).flatten()[:n] for pages, n in zip(table, lengths, strict=True)]
    return torch.cat([attention(q[b : b + 1], k[None, at], v[None, at]) for b, at in enumerate(rows)])


def latent_attention(q, q_pe, k, k_pe):
    return attention(torch.cat([q, q_pe], -1)[:, None], torch.cat([k, k_pe], -1), k)[:, 0]


def varlen_latent_attention(q, k, k_pe, v, bounds):
    return varlen_attention(q, torch.cat([k, k_pe[:, None].expand(-1, k.shape[1], -1)], -1), v, bounds)


def varlen_attention(q, k, v, bounds, _=None):
    spans = [slice(a, b) for a, b in itertools.pairwise(bounds)]
    return torch.cat([attention(q[None, at], k[None, at], v[None, at], True)[0] for at in spans])


def merged_states(a, log_a, b, log_b):
    total = torch.logaddexp(log_a, log_b)
    return a * (log_a - total).exp()[..., None] + b * (log_b - total).exp()[..., None], total


def gated_step(q, k, v, g, state):
    state = state * g.exp()[..., None] + k[..., None] * v[..., None, :]
    return (q[..., None] * state).sum(-2) / math.sqrt(q.shape[-1]), state


def delta_step(q, k, v, beta, state):
    update = beta[..., None] * (v - (k[..., None] * state).sum(-2))
    state = state + k[..., None] * update[..., None, :]
    return (q[..., None] * state).sum(-2), state


def over_time(step, time_dim, *sequences):
    q, v = sequences[0].select(time_dim, 0), sequences[2]
    state, outputs = torch.zeros(*q.shape, v.shape[-1]), []
    for items in zip(*(x.unbind(time_dim) for x in sequences), strict=True):
        output, state = step(*items, state)
        outputs.append(output)
    return torch.stack(outputs, time_dim)


def chunk_sums(dt, a):
    dt = dt.clamp(min=0).unflatten(1, (-1, 64)).permute(0, 3, 1, 2)
    return dt, (dt * a[:, None, None]).cumsum(-1)


def chunk_states(x, b, dt, sums):
    weights = (sums[..., -1:] - sums).exp() * dt
    return torch.einsum("bhcq,bcqhp,bcqn->bchpn", weights, x.unflatten(1, (-1, 64)), b[:, :, 0].unflatten(1, (-1, 64)))


def state_space_step(a, dt, x, b, c, state):
    state = state * (dt[..., None] * a).exp() + (dt * x)[..., None] * b[:, :, None]
    return (state * c[:, :, None]).sum(-1)


def rotated(x):
    half = x.shape[-1] // 2
    angles = torch.arange(len(x))[:, None] * 10000.0 ** (-torch.arange(half) / half)
    a, b = x[:, :half], x[:, half:]
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def hadamard(x):
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    return x @ matrix / math.sqrt(len(matrix))


def top_k_masked(logits, k):
    least = logits.sort(descending=True).values.gather(1, k[:, None].long() - 1)
    return logits.masked_fill(logits < least, -math.inf)


def min_p_masked(logits, p):
    return logits.masked_fill(logits < logits.amax(1, True) + p.log()[:, None], -math.inf)


def gated_mlp(x, up, down):
    gate, value = (x @ up.T).chunk(2, -1)
    return (F.silu(gate) * value) @ down.T


def added_rms_norm(x, residual, weight):
    return F.rms_norm(x + residual, weight.shape, weight, 1e-6), x + residual


def sparse_attention(q, kv, picks):
    rows = [kv[0, at[0].long()][None] for at in picks[0]]
    return torch.cat([attention(q[:, i : i + 1], k, k[..., :512]) for i, k in enumerate(rows)], 1)


def passed_states(states, sums):
    state, before = torch.zeros_like(states[:, 0]), []
    for chunk in range(states.shape[1]):
        before.append(state)
        state = state * sums[:, :, chunk, None].exp() + states[:, chunk]
    return torch.stack(before, 1), state


def state_space(x, dt, a, b, c):
    dt, state, outputs = F.softplus(dt), torch.zeros(*x[:, 0].shape, b.shape[-1]), []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = state * (step * a[:, None, None]).exp() + step * x[:, t, ..., None] * b[:, t, :, None]
        outputs.append((state * c[:, t, :, None]).sum(-1))
    return torch.stack(outputs, 1), state


def experts(x, up, down, weights, chosen):
    mix = [
        [w * gated_mlp(row, up[e], down[e]) for w, e in zip(ws, es, strict=True)]
        for row, ws, es in zip(x, weights, chosen, strict=True)
    ]
    return torch.stack([sum(terms) for terms in mix])


def unit(x):
    return F.normalize(x.float(), dim=-1).to(x.dtype)


def all_cases():
    torch.manual_seed(0)
    rows, image, mask = f16(24, 1000), f16(2, 16, 20, 20), f32(24, 1000) > 0
    gates, rates = -f32(1, 128, 2, 64).abs().half() / 8, -f32(1, 4, 2, 64).abs().cumsum(-1) / 16
    routes = ints(f32(24, 4).topk(2).indices)
    mixture = [bf16(4, 256, 128) / 12, bf16(4, 128, 128) / 12, f32(24, 2).abs(), routes]
    pooling = {"kernel_size": 3, "stride": 2, "padding": 1}
    # fmt: off
    return [
        ("elementwise", "Add", {}, [rows, f16(1000)], torch.add),
        ("elementwise", "Div", {}, [f32(24, 1000), f32(24, 1000)], torch.div),
        ("elementwise", "Maximum", {}, [rows, f16(24, 1000)], torch.maximum),
        ("elementwise", "GELU", {}, [rows], F.gelu),
        ("elementwise", "SiLUAndMul", {}, [f16(8, 2048)], lambda x: F.silu(x[:, :1024]) * x[:, 1024:]),
        ("elementwise", "Where", {}, [mask, rows, f16(24, 1000)], torch.where),
        ("elementwise", "MaskedFillScalar", {"value": 2.5}, [rows, mask], lambda x, m: x.masked_fill(m, 2.5)),
        ("elementwise", "ClampTensor", {}, [rows, -rows.abs() / 2, rows.flip(0).abs()], torch.clamp),
        ("elementwise", "PReLU", {}, [image, f16(16)], F.prelu),
        ("elementwise", "LerpTensor", {}, [f32(999), f32(999), f32(999)], torch.lerp),
        ("reduction", "Softmax", {"dim": -1}, [rows], lambda x: x.softmax(-1)),
        ("reduction", "Softmax", {"dim": -1}, [f32(2, 40000)], lambda x: x.softmax(-1)),
        ("reduction", "LogSumExp", {"dim": -1}, [rows], lambda x: x.logsumexp(-1)),
        ("reduction", "Sum", {"dim": 0}, [f32(300, 70)], lambda x: x.sum(0)),
        ("reduction", "Var", {"dim": -1}, [rows], lambda x: x.var(-1)),
        ("reduction", "Argmax", {"dim": -1}, [f32(24, 1000)], lambda x: x.argmax(-1)),
        ("reduction", "CountNonzero", {"dim": -1}, [rows * mask], lambda x: x.count_nonzero(-1)),
        ("reduction", "VectorNorm", {"dim": -1}, [rows], lambda x: x.norm(dim=-1)),
        ("reduction", "Cumsum", {"dim": -1}, [f32(24, 1000)], lambda x: x.cumsum(-1)),
        ("norm", "RMSNorm", {"normalized_shape": [1000]}, [rows, f16(1000)], lambda x, w: F.rms_norm(x, [1000], w)),
        ("norm", "LayerNorm", {"normalized_shape": [1000]}, [rows, f16(1000), f16(1000)],
         lambda x, w, b: F.layer_norm(x, [1000], w, b)),
        ("norm", "LayerNorm", {"normalized_shape": [8192]}, [f32(3, 8192)], lambda x: F.layer_norm(x, [8192])),
        ("norm", "AdaLayerNorm", {}, [f16(8, 1152), f16(8, 1152), f16(8, 1152)],
         lambda x, scale, shift: F.layer_norm(x, [1152]) * scale + shift),
        ("norm", "FusedAddRMSNorm", {}, [f16(8, 2048), f16(8, 2048), f16(2048)], added_rms_norm),
        ("norm", "GroupNorm", {"num_groups": 4}, [image, f16(16), f16(16)], lambda x, w, b: F.group_norm(x, 4, w, b)),
        ("norm", "InstanceNorm", {}, [image], F.instance_norm),
        ("norm", "BatchNorm", {}, [image, f32(16), f32(16).abs() + 1, f32(16), f32(16)], F.batch_norm),
        ("pool", "AvgPool1d", pooling, [f16(2, 8, 301)], lambda x: F.avg_pool1d(x, **pooling)),
        ("pool", "AvgPool2d", pooling, [image], lambda x: F.avg_pool2d(x, **pooling)),
        ("pool", "AvgPool3d", pooling, [f16(1, 4, 9, 9, 9)], lambda x: F.avg_pool3d(x, **pooling)),
        ("pool", "MaxPool1d", pooling, [f16(2, 8, 301)], lambda x: F.max_pool1d(x, **pooling)),
        ("pool", "MaxPool2d", pooling, [image], lambda x: F.max_pool2d(x, **pooling)),
        ("pool", "MaxPool3d", pooling, [f16(1, 4, 9, 9, 9)], lambda x: F.max_pool3d(x, **pooling)),
        ("pool", "AdaptiveAvgPool2d", {"output_size": (3, 7)}, [image], lambda x: F.adaptive_avg_pool2d(x, (3, 7))),
        ("pool", "AdaptiveMaxPool2d", {"output_size": (3, 7)}, [image], lambda x: F.adaptive_max_pool2d(x, (3, 7))),
        ("convolution", "Conv1d", {"padding": 1}, [f16(2, 32, 100), f16(48, 32, 3)],
         lambda x, w: F.conv1d(x, w, padding=1)),
        ("convolution", "Conv2d", {"padding": 1}, [image, f16(32, 16, 3, 3), f16(32)],
         lambda x, w, b: F.conv2d(x, w, b, padding=1)),
        ("convolution", "Conv3d", {}, [f16(1, 8, 6, 8, 8), f16(16, 8, 3, 3, 3)], F.conv3d),
        ("gemm", "GEMM", {}, [f16(200, 256), f16(136, 256)], lambda a, b: a @ b.T),
        ("gemm", "GEMM", {}, [f16(1, 512), f16(256, 512)], lambda a, b: a @ b.T),
        ("gemm", "BMM", {}, [f16(3, 100, 64), f16(3, 64, 72)], torch.bmm),
        ("gemm", "GEMMINT8W8A8", {}, [int8s(128, 256), int8s(128, 256), f32(128, 1).abs(), f32(1, 128).abs()],
         lambda a, b, row, column: a.float() @ b.float().T * row * column),
        ("gemm", "GroupedGEMM", {}, [f16(100, 64), f16(2, 72, 64), ints([30, 70]), ints([0, 30])],
         lambda a, b, *_: torch.cat([a[:30] @ b[0].T, a[30:] @ b[1].T])),
        ("attention", "GQAVarlen", {"is_causal": True},
         [f16(200, 4, 128), f16(200, 2, 128), f16(200, 2, 128), ints([0, 70, 200]), ints([0, 70, 200])],
         varlen_attention),
        ("attention", "GQADense", {}, [f16(2, 1, 8, 128), f16(2, 512, 2, 128), f16(2, 512, 2, 128)], attention),
        ("attention", "MHAPaged", {"page_size": 64},
         [f16(2, 1, 4, 64), f16(512, 4, 64), f16(512, 4, 64), ints([[5, 0, 3, 6], [1, 7, 2, 4]]), ints([200, 77])],
         paged_attention),
        ("attention", "MLADenseDecode", {}, [f16(1, 64, 512), f16(1, 64, 64), f16(1, 256, 1, 512), f16(1, 256, 1, 64)],
         latent_attention),
        ("attention", "MLAVarlen", {"is_causal": True},
         [f16(200, 2, 192), f16(200, 2, 128), f16(200, 64), f16(200, 2, 128), ints([0, 70, 200])],
         varlen_latent_attention),
        ("attention", "MergeAttentionStates", {}, [f16(9, 4, 64), f32(9, 4), f16(9, 4, 64), f32(9, 4)], merged_states),
        ("linear_attention", "GLARecurrent", {},
         [*(f32(2, 2, 64) for _ in "qkv"), -f32(2, 2, 64).abs(), f32(2, 2, 64, 64)],
         gated_step),
        ("linear_attention", "DeltaNetRecurrent", {}, [*(f32(2, 2, 64) for _ in "qkv"), f32(2, 2), f32(2, 2, 64, 64)],
         delta_step),
        ("linear_attention", "GLAChunk", {}, [*(f16(1, 128, 2, 64) for _ in "qkv"), gates],
         lambda *inputs: over_time(gated_step, 1, *inputs)),
        ("linear_attention", "GLA", {}, [*(bf16(1, 128, 2, 64) for _ in "qkv"), gates.bfloat16()],
         lambda *inputs: over_time(gated_step, 1, *inputs)),
        ("linear_attention", "DeltaNetChunk", {},
         [*(unit(f16(1, 2, 128, 64)) for _ in "qkv"), f16(1, 2, 128).sigmoid()],
         lambda *inputs: over_time(delta_step, 2, *inputs)),
        ("mamba", "SSDChunkCumsum", {"chunk_size": 64}, [f32(1, 128, 4), -f32(4).abs()], chunk_sums),
        ("mamba", "SSDChunkState", {}, [f16(1, 128, 4, 64), f16(1, 128, 1, 64), f16(1, 4, 2, 64).abs(), rates],
         chunk_states),
        ("mamba", "SSDRecurrent", {},
         [-f32(4, 64, 64).abs(), f32(2, 4, 64).abs(), f16(2, 4, 64), f16(2, 1, 64), f16(2, 1, 64), f32(2, 4, 64, 64)],
         state_space_step),
        ("mamba", "CausalConv1dUpdate", {}, [f16(2, 256), f16(256, 4), f16(2, 256, 3)],
         lambda x, w, past: F.silu((torch.cat([past, x[..., None]], -1) * w).sum(-1))),
        ("moe", "FusedTopK", {"top_k": 4}, [f32(10, 64)], lambda x: tuple(x.softmax(-1).topk(4))),
        ("moe", "SharedExpertMLP", {}, [bf16(40, 256), bf16(256, 256) / 16, bf16(256, 128) / 8], gated_mlp),
        ("quantization", "INT8DequantPerChannel", {"out_dtype": torch.float16}, [int8s(24, 512), f32(24).abs()],
         lambda q, scale: q * scale[:, None]),
        ("quantization", "INT8QuantPerChannel", {}, [f16(24, 512)], lambda w: (None, w.abs().amax(1) / 127)),
        ("attention", "GQADense", {"is_causal": True}, [f16(1, 200, 4, 64), f16(1, 200, 2, 64), f16(1, 200, 2, 64)],
         lambda *qkv: attention(*qkv, True)),
        ("attention", "GQADense", {"is_causal": True}, [f16(1, 300, 4, 128), f16(1, 420, 2, 128), f16(1, 420, 2, 128)],
         lambda *qkv: attention(*qkv, True)),
        ("attention", "GQADense", {}, [f16(1, 100, 1, 128), f16(1, 900, 1, 128), f16(1, 900, 1, 128)], attention),
        ("attention", "GQADense", {}, [f16(1, 1, 8, 128), f16(1, 1024, 2, 128), f16(1, 1024, 2, 128)], attention),
        ("attention", "DSADense", {"dim_tail": 64, "stride_kv": 1, "q_start_index_s": 510},
         [f16(1, 2, 64, 576), f16(1, 512, 1, 576), ints(torch.randperm(500)[:256].view(1, 2, 1, 128))],
         sparse_attention),
        ("linear_attention", "DeltaNet", {"scale": 1.0},
         [*(unit(bf16(1, 128, 2, 128)) for _ in "qkv"), bf16(1, 128, 2).sigmoid()],
         lambda *inputs: over_time(delta_step, 1, *inputs)),
        ("mamba", "SSDStatePassing", {}, [f32(1, 3, 2, 256), -f32(1, 2, 3).abs()], passed_states),
        ("mamba", "Mamba2", {"chunk_size": 64},
         [f16(1, 128, 2, 64), f32(1, 128, 2) - 2, -f32(2).abs(), f16(1, 128, 1, 64), f16(1, 128, 1, 64)], state_space),
        ("moe", "FusedMoEExperts", {}, [bf16(24, 128), *mixture], experts),
        ("moe", "IndexedExpertMLP", {}, [bf16(24, 128), *mixture], experts),
        ("norm", "FusedAddLayerNorm", {}, [f16(8, 2048), f16(8, 2048), f16(2048), f16(2048)],
         lambda x, residual, w, b: (F.layer_norm(x + residual, [2048], w, b, 1e-6), x + residual)),
        ("norm", "BatchNorm", {"training": True}, [image, f32(16), f32(16).abs(), f32(16), f32(16)],
         lambda *inputs: F.batch_norm(*(x.clone() for x in inputs), training=True)),
        ("quantization", "INT8QuantPerTensor", {}, [f16(24, 512)], lambda x: (None, x.abs().amax() / 127)),
        ("rope", "RoPE", {}, [f32(50, 64)], rotated),
        ("sampling", "TopKMask", {}, [f32(3, 4096), ints([1, 50, 700])], top_k_masked),
        ("sampling", "MinPMask", {}, [f32(3, 4096), torch.tensor([0.5, 0.1, 0.01])], min_p_masked),
        ("transform", "HadamardTransform", {}, [f16(8, 256)], hadamard),
        ("fft", "FFTC2C", {}, [torch.randn(4, 256, dtype=torch.complex64)], torch.fft.fft),
    ]
    # fmt: on
