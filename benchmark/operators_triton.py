"""Plain Triton kernels for the fused operators, and the configurations that operators.py tunes them over."""

import torch
import triton
import triton.language as tl


@triton.jit
def _glu(X, Y, size, D: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = X + at // D * (2 * D) + at % D
    value, gate = tl.load(source, at < size).to(tl.float32), tl.load(source + D, at < size).to(tl.float32)
    tl.store(Y + at, value * tl.sigmoid(gate), at < size)


GLU_CONFIGS = [
    {"block": 512, "warps": 4},
    {"block": 1024, "warps": 4},
    {"block": 1024, "warps": 8},
    {"block": 2048, "warps": 8},
]


def glu(x, block, warps):
    y = x.new_empty(x.shape[0], x.shape[1] // 2)
    _glu[(triton.cdiv(y.numel(), block),)](x, y, y.numel(), y.shape[1], block, num_warps=warps)
    return y


@triton.jit
def _depthwise_conv(
    X, Weight, Y, H, W: tl.constexpr, C: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    BH: tl.constexpr, BW: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """The last tiles step back and overlap their neighbours, so no load is masked and equal loads can merge."""
    i = tl.minimum(tl.program_id(1) * BH, H - KH + 1 - BH) + tl.arange(0, BH)[:, None, None]
    j = tl.minimum(tl.program_id(0) * BW, W - KW + 1 - BW) + tl.arange(0, BW)[None, :, None]
    c = tl.program_id(2) * BC + tl.arange(0, BC)[None, None, :]
    source = X + (i * W + j) * C + c
    acc = tl.zeros((BH, BW, BC), tl.float32)
    for b in tl.static_range(KW):
        for a in tl.static_range(KH):
            acc += tl.load(source + (a * W + b) * C).to(tl.float32) * tl.load(Weight + (a * KW + b) * C + c)
    tl.store(Y + (i * (W - KW + 1) + j) * C + c, acc)


DEPTHWISE_CONV_CONFIGS = [
    {"bh": 4, "bw": 4, "warps": 2},
    {"bh": 4, "bw": 8, "warps": 4},
    {"bh": 8, "bw": 8, "warps": 4},
    {"bh": 4, "bw": 16, "warps": 8},
    {"bh": 8, "bw": 2, "warps": 1},
    {"bh": 8, "bw": 16, "warps": 8},
]


def depthwise_conv(x, weight, bh, bw, warps):
    (H, W, C), (KH, KW, _) = x.shape, weight.shape
    y = x.new_empty(H - KH + 1, W - KW + 1, C)
    assert y.shape[0] >= bh and y.shape[1] >= bw and C % 64 == 0
    grid = triton.cdiv(y.shape[1], bw), triton.cdiv(y.shape[0], bh), triton.cdiv(C, 64)
    _depthwise_conv[grid](x, weight, y, H, W, C, KH, KW, bh, bw, 64, num_warps=warps)
    return y


@triton.jit
def _varlen_rows(X, Weight, Bias, Y, total, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Convolve each row as one sequence, with aligned wide stores."""
    c, t = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros((BLOCK,), tl.float32) + tl.load(Bias + c)
    for j in tl.static_range(WIDTH):
        at = t + j - (WIDTH - 1)
        y += tl.load(X + c * total + at, (at >= 0) & (t < total), 0.0).to(tl.float32) * tl.load(Weight + c * WIDTH + j)
    tl.store(Y + c * total + t, y * tl.sigmoid(y), t < total)


@triton.jit
def _varlen_sequences(
    X, Weight, Bias, States, Starts, Slots, HasHistory, Y, total,
    DIM: tl.constexpr, WIDTH: tl.constexpr, BC: tl.constexpr, BT: tl.constexpr, HEADS_ONLY: tl.constexpr,
):  # fmt: skip
    """One sequence of some channels, or only its first outputs; then its state."""
    s, c = tl.program_id(0), tl.program_id(1) * BC + tl.arange(0, BC)[:, None]
    start, slot, has_history = tl.load(Starts + s), tl.load(Slots + s), tl.load(HasHistory + s) != 0
    length = tl.load(Starts + s + 1) - start
    if (slot != -1) & (length > 0):
        row, state = c * total + start, States + (slot * DIM + c) * (WIDTH - 1)
        end = tl.minimum(length, WIDTH - 1) if HEADS_ONLY else length
        for first in range(0, end, BT):
            t = first + tl.arange(0, BT)[None, :]
            live = (c < DIM) & (t < end)
            y = tl.zeros((BC, BT), tl.float32) + tl.load(Bias + c, c < DIM)
            for j in tl.static_range(WIDTH):
                at = t + j - (WIDTH - 1)
                z = tl.load(X + row + at, live & (at >= 0), 0.0)
                if first == 0:
                    z = tl.where(at < 0, tl.load(state + t + j, live & (at < 0) & has_history, 0.0), z)
                y += z.to(tl.float32) * tl.load(Weight + c * WIDTH + j, c < DIM)
            tl.store(Y + row + t, y * tl.sigmoid(y), live)
        place = tl.arange(0, 4)[None, :]
        held, tail = (c < DIM) & (place < WIDTH - 1), length - (WIDTH - 1) + place
        old = tl.load(state + length + place, held & (tail < 0) & has_history, 0.0)
        new = tl.load(X + row + tail, held & (tail >= 0), 0.0)
        tl.debug_barrier()
        tl.store(state + place, tl.where(tail >= 0, new, old), held)


CONV1D_VARLEN_CONFIGS = [
    {"block": 1024, "bc": 64, "bt": 4},
    {"block": 2048, "bc": 32, "bt": 4},
    {"block": 0, "bc": 32, "bt": 32},
    {"block": 0, "bc": 8, "bt": 128},
]


def conv1d_varlen(x, weight, bias, states, starts, slots, has_history, block, bc, bt):
    """One launch over sequences or, with a `block`, one over whole rows and one over the sequences' heads."""
    (dim, total), width, y = x.shape, weight.shape[1], torch.empty_like(x)
    if block:
        _varlen_rows[(triton.cdiv(total, block), dim)](x, weight, bias, y, total, width, block)
    _varlen_sequences[(len(slots), triton.cdiv(dim, bc))](
        x, weight, bias, states, starts, slots, has_history, y, total, dim, width, bc, bt, block > 0
    )
    return y


@triton.jit
def _conv1d_update(X, States, Weight, Bias, Slots, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """For a width of 4 and one token."""
    b, c = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(Slots + b)
    if slot != -1:
        live, state = c < DIM, States + (slot * DIM + c) * 3
        z0, z1, z2 = tl.load(state, live), tl.load(state + 1, live), tl.load(state + 2, live)
        z3 = tl.load(X + b * DIM + c, live)
        weight = tl.load(Weight + c[:, None] * 4 + tl.arange(0, 4)[None, :], live[:, None]).to(tl.float32)
        even, odd = tl.split(tl.reshape(weight, (BLOCK, 2, 2)))
        w0, w2 = tl.split(even)
        w1, w3 = tl.split(odd)
        y = tl.load(Bias + c, live) + z0 * w0 + z1 * w1 + z2 * w2 + z3 * w3
        tl.debug_barrier()
        tl.store(X + b * DIM + c, y * tl.sigmoid(y), live)
        tl.store(state, z1, live)
        tl.store(state + 1, z2, live)
        tl.store(state + 2, z3, live)


CONV1D_UPDATE_CONFIGS = [
    {"block": 128, "warps": 4},
    {"block": 256, "warps": 4},
    {"block": 512, "warps": 4},
    {"block": 1024, "warps": 4},
]


def conv1d_update(x, states, weight, bias, slots, block, warps):
    batch, dim = x.shape
    _conv1d_update[(triton.cdiv(dim, block), batch)](x, states, weight, bias, slots, dim, block, num_warps=warps)
    return x


@triton.jit
def _rotate(X, Out, token, cos, sin, H: tl.constexpr, D: tl.constexpr, INTERLEAVED: tl.constexpr):
    row = (token * H + tl.arange(0, H)[:, None]) * D
    if INTERLEAVED:
        at = row + tl.arange(0, D)[None, :]
        u, v = tl.split(tl.reshape(tl.load(X + at), (H, D // 2, 2)))
        tl.store(Out + at, tl.reshape(tl.join(u * cos - v * sin, v * cos + u * sin), (H, D)))
    else:
        at = row + tl.arange(0, D // 2)[None, :]
        u, v = tl.load(X + at), tl.load(X + at + D // 2)
        tl.store(Out + at, u * cos - v * sin)
        tl.store(Out + at + D // 2, v * cos + u * sin)


@triton.jit
def _rope(
    Q, K, Cos, Sin, QOut, KOut, S, HQ: tl.constexpr, HK: tl.constexpr, D: tl.constexpr, INTERLEAVED: tl.constexpr
):
    token = tl.program_id(0)
    angle = token % S * (D // 2) + tl.arange(0, D // 2)[None, :]
    cos, sin = tl.load(Cos + angle), tl.load(Sin + angle)
    _rotate(Q, QOut, token, cos, sin, HQ, D, INTERLEAVED)
    _rotate(K, KOut, token, cos, sin, HK, D, INTERLEAVED)


ROPE_CONFIGS = [{"warps": warps} for warps in (2, 4, 8, 16, 32)]


def rope(q, k, cos, sin, interleaved, in_place, warps):
    (B, S, Hq, D), outputs = q.shape, (q, k) if in_place else (torch.empty_like(q), torch.empty_like(k))
    _rope[(B * S,)](q, k, cos, sin, *outputs, S, Hq, k.shape[2], D, interleaved, num_warps=warps)
    return outputs
