"""Causal depthwise conv1d with a state per sequence: over packed sequences (varlen), and token by token (update).

For one sequence and channel let z be the state's W - 1 values followed by the inputs. Then
y[t] = activation(bias + sum_j weight[j] * z[t + j]), and the new state is the last W - 1 values of z.
"""

import itertools
import subprocess
import sys
from pathlib import Path

import torch

import tilelang
import tilelang.language as T
from tilelang import PassConfigKey, tile

FAST_MATH = {PassConfigKey.TL_ENABLE_FAST_MATH: True}
GROUP = 8  # Tokens in one 16-byte access.


def joined(first, second):
    """Two tiles end to end along their last axis."""
    *leading, length = first.shape
    ones, origin = (1,) * first.ndim, (0,) * len(leading)
    both = tile.zeros((*leading, length + second.shape[-1]), first.dtype)
    both = tile.insert_tile(both, first, (*origin, 0), ones)
    return tile.insert_tile(both, second.astype(first.dtype), (*origin, length), ones)


def convolved(z, weight, bias, length, silu):
    """The outputs for the last `length` positions of z."""
    width, ones, origin = weight.shape[-1], (1,) * z.ndim, (0,) * (z.ndim - 1)
    first = z.shape[-1] - length - (width - 1)
    y = bias
    for j in range(width):
        tap = tile.extract_tile(z, (*origin, first + j), (*z.shape[:-1], length), ones)
        y = y + tap.astype("float32") * weight[..., j : j + 1]
    return y * tile.sigmoid(y) if silu else y


def load_bias(Bias, first, channels):
    return tile.zeros(channels) if Bias is None else Bias[(first,), (channels,)]


def activated(half, silu):
    """From half the sum: SiLU through tanh takes one special function, where a sigmoid takes two."""
    return half + half * T.tanh(half) if silu else half * 2


@tilelang.jit(out_idx=[-1], pass_configs=FAST_MATH)
def varlen_conv1d(
    state_shape, state_strides, biases, dtypes, silu, pad_slot, channels, tokens, threads, resident_threads
):
    """A block convolves its tile as if it were one sequence, so that every access is wide and aligned.

    Then it redoes the heads: the outputs that reach back into a state. It owns the heads and states of the sequences
    that start in its tile, so no other block reads a state that it renews. Tile values cannot scatter the heads into
    shared memory, so this is written with `T`.
    """
    (_, dim, history), (dtype, weight_dtype, bias_dtype) = state_shape, dtypes
    total, batch = T.dynamic("total, batch")
    width, lanes = history + 1, threads // channels

    @T.prim_func
    def varlen_conv1d(
        X: T.Tensor((dim, total), dtype),
        Weight: T.Tensor((dim, width), weight_dtype),
        Bias: T.Tensor((biases,), bias_dtype),
        States: T.StridedTensor(tuple(state_shape), state_strides, dtype),
        Starts: T.Tensor((batch + 1,), T.int32),
        Slots: T.Tensor((batch,), T.int32),
        HasHistory: T.Tensor((batch,), T.bool),
        Y: T.Tensor((dim, total), dtype),
    ):
        with T.Kernel(T.ceildiv(total, tokens), T.ceildiv(dim, channels), threads=threads) as (bx, by):
            t, first = bx * tokens, by * channels
            y = T.alloc_shared((channels, tokens + GROUP), dtype)
            owned = T.alloc_shared((3,), T.int32)
            halves = T.alloc_fragment((channels, width + 1), T.float32)  # Of the weights, and last of the bias.
            window = T.alloc_fragment((channels, lanes, 2 * GROUP), dtype)
            T.annotate_min_blocks_per_sm(resident_threads // threads)

            def half(c, j):
                return T.float32(Weight[first + c, j] if j < width else Bias[first + c]) * 0.5

            for c in T.Parallel(channels):
                for j in list(range(width + 1)):
                    halves[c, j] = half(c, j)
            for b in T.Parallel(batch + 1, coalesced_width=1):
                previous, own = T.if_then_else(b == 0, -1, Starts[b - 1]), Starts[b]
                if previous < t and (b == batch or t <= own):
                    owned[0], owned[2] = b, T.min(previous + history, own)
                if previous < t + tokens and (b == batch or t + tokens <= own):
                    owned[1] = b

            for step in T.unroll(tokens // (lanes * GROUP)):
                for c, lane, v in T.Parallel(channels, lanes, 2 * GROUP):
                    window[c, lane, v] = X[first + c, t + (step * lanes + lane - 1) * GROUP + v]
                origins = [(0, 0, GROUP - history + j) for j in range(width)]
                taps = [T.extract_tile(window, origin, (channels, lanes, GROUP), (1, 1, 1)) for origin in origins]
                for c, lane, v in T.Parallel(channels, lanes, GROUP):
                    terms = [tap[c, lane, v] * halves[c, j] for j, tap in enumerate(taps)]
                    y[c, (step * lanes + lane) * GROUP + v] = activated(sum(terms, halves[c, width]), silu)

            # Sequences `low` to `high` - 1 start in this tile, and the heads of earlier ones end at `foreign`.
            low, high, foreign = owned[0], owned[1], owned[2]
            for item in T.Parallel((high - low) * channels):
                b, c = low + item // channels, item % channels
                start, end, slot = Starts[b], Starts[b + 1], Slots[b]
                source = T.if_then_else(HasHistory[b], slot, -1)  # A load from row -1 gives zero.
                if slot != pad_slot and end > start:
                    z = [T.alloc_var(dtype, States[source, first + c, p]) for p in range(history)]
                    z += [T.alloc_var(dtype, X[first + c, start + p]) for p in range(history)]
                    state = [T.alloc_var(dtype, X[first + c, end - history + p]) for p in range(history)]
                    for p in list(range(history)):
                        terms = [z[p + j] * half(c, j) for j in range(width)]
                        head = T.cast(activated(sum(terms, half(c, width)), silu), dtype)
                        if start + p < end:
                            y[c, start - t + p] = head
                            if start + p >= t + tokens:
                                Y[first + c, start + p] = head
                        for length in list(range(1, history - p)):
                            state[p] = T.if_then_else(end - start == length, z[p + length], state[p])
                        States[slot, first + c, p] = state[p]

            for c, j in T.Parallel(channels, tokens):
                if t + j >= foreign:
                    Y[first + c, t + j] = y[c, j]

    return varlen_conv1d


def window(Tensor, row, first, channels, length):
    """Some channels of one row of a [rows, dim, length] tensor, whose last two dims may have been flattened."""
    if Tensor.ndim == 3:
        return Tensor((row, first, 0), (channels, length))
    return Tensor((row, first * length), (channels * length,))


@tile.kernel(pass_configs=FAST_MATH)
def update_kernel(X, States, Weight, Bias, Slots, shape, silu, pad_slot, channels, threads):
    dim, length, width = shape
    for b, block in tile.parallel(X.shape[0], tile.cdiv(dim, channels), threads=threads):
        first, slot = block * channels, b if Slots is None else Slots[b]
        if Slots is None or slot != pad_slot:
            x, state = window(X, b, first, channels, length), window(States, slot, first, channels, width - 1)
            weight = window(Weight, 0, first, channels, width).load().reshape(channels, width)
            z = joined(state.load().reshape(channels, -1), x.load().reshape(channels, -1))
            y = convolved(z, weight, load_bias(Bias, first, channels)[:, None], length, silu)
            x.store(y.reshape(x.shape))
            state.store(z[:, length:].reshape(state.shape))


def is_silu(activation):
    if activation not in (None, False, True, "silu", "swish"):
        raise ValueError(f"Unknown activation {activation!r}")
    return bool(activation)


def causal_conv1d_fn(
    x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, activation="silu", pad_slot_id=-1,
    elements=4096, threads=128, channels=8, resident_threads=1152,
):  # fmt: skip
    """x is [dim, total]; sequence b spans query_start_loc[b : b + 2] and has the state conv_states[cache_indices[b]].

    Gives a new y, which is unspecified for sequences whose slot is `pad_slot_id`. A block takes `elements` of
    `channels` rows, and has few enough registers for `resident_threads` to share a multiprocessor.
    """
    if not 2 <= weight.shape[1] <= GROUP + 1:
        raise ValueError(f"The width must be 2 to {GROUP + 1}")
    tokens = tilelang.cdiv(elements, threads * GROUP) * (threads // channels) * GROUP
    bias = weight.new_empty(0) if bias is None else bias.contiguous()  # A load outside a tensor gives zero.
    kernel = varlen_conv1d(
        conv_states.shape, conv_states.stride(), len(bias), (conv_states.dtype, weight.dtype, bias.dtype),
        is_silu(activation), pad_slot_id, channels, tokens, threads, resident_threads,
    )  # fmt: skip
    tables = query_start_loc.int(), cache_indices.int(), has_initial_state.bool()
    x_rows, weight, *tables = (item.contiguous() for item in (x.to(conv_states.dtype), weight, *tables))
    y = kernel(x_rows, weight, bias, conv_states, *tables)
    return y.to(x.dtype)


def causal_conv1d_update(
    x,
    conv_state,
    weight,
    bias=None,
    activation=None,
    conv_state_indices=None,
    pad_slot_id=-1,
    channels=1024,
    threads=128,
):
    """x is [batch, dim] or [batch, dim, L], and y overwrites it. Rows whose slot is `pad_slot_id` are left alone."""
    rows = x if x.ndim == 3 else x[..., None]
    # Flattened, a channel's few values and its neighbours' move in one wide access.
    tensors = (item.flatten(1) if item.is_contiguous() else item for item in (rows, conv_state, weight[None]))
    shape = (*rows.shape[1:], weight.shape[1])
    channels = max(8, channels // rows.shape[2] // 8 * 8)
    update_kernel(*tensors, bias, conv_state_indices, shape, is_silu(activation), pad_slot_id, channels, threads)
    return x


def reference(x, history, weight, bias, silu):
    """(y, new state) for x of [..., dim, L] after a history of [..., dim, W - 1]."""
    z, length = torch.cat([history, x.to(history.dtype)], dim=-1), x.shape[-1]
    y = sum(z[..., j : j + length].float() * weight[:, j, None] for j in range(weight.shape[1]))
    y = y if bias is None else y + bias[:, None]
    return (torch.nn.functional.silu(y) if silu else y).to(x.dtype), z[..., length:]


def varlen_reference(x, weight, bias, states, starts, slots, has_history, silu=True):
    """y, which is NaN where it is unspecified, and the new states."""
    y, states = torch.full_like(x, torch.nan), states.clone()
    for (start, end), slot, has in zip(
        itertools.pairwise(starts.tolist()), slots.tolist(), has_history.tolist(), strict=True
    ):
        if slot != -1 and end > start:
            y[:, start:end], states[slot] = reference(x[:, start:end], states[slot] * has, weight, bias, silu)
    return y, states


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def randn(*shape):
        return torch.randn(shape, device=device).bfloat16()

    def ints(*items):
        return torch.tensor(items, dtype=torch.int32, device=device)

    for width, total, bias, activation in ((4, 600, randn(10), "silu"), (2, 517, None, None)):
        x, weight, states = randn(total, 10).T, randn(10, width), randn(10, width - 1, 10).mT
        # Short, empty and padding sequences, and some that start at the edges of tiles of 256 tokens.
        starts = ints(0, 1, 3, 3, 20, 22, 254, 255, 256, 511, total)
        batch = starts, ints(5, 0, 7, -1, 2, 1, 3, 9, 8, 4), ints(1, 1, 1, 1, 0, 1, 0, 1, 1, 1).bool()
        expected, expected_states = varlen_reference(x, weight, bias, states, *batch, activation)
        y = causal_conv1d_fn(x, weight, bias, states, *batch, activation, elements=1024, threads=64, channels=4)
        torch.testing.assert_close(y[~expected.isnan()], expected[~expected.isnan()], rtol=1e-2, atol=1e-2)
        assert torch.equal(states, expected_states)

    for width, x, states in ((4, randn(3, 1032), randn(5, 1032, 3)), (6, randn(3, 20, 2), randn(5, 5, 20).mT)):
        dim, live, slots = x.shape[1], [0, 2], [4, 1]
        weight, bias, expected, expected_states = (
            randn(dim, width),
            randn(dim),
            x.reshape(3, dim, -1).clone(),
            states.clone(),
        )
        expected[live], expected_states[slots] = reference(expected[live], states[slots], weight, bias, True)
        causal_conv1d_update(x, states, weight, bias, "silu", ints(4, -1, 1))
        torch.testing.assert_close(x, expected.reshape(x.shape), rtol=1e-2, atol=1e-2)
        assert torch.equal(states, expected_states)
    print("Causal conv1d matches torch, states included.")


if __name__ == "__main__":
    main()
    if "--benchmark" in sys.argv:
        subprocess.run(
            [
                sys.executable,
                Path(__file__).resolve().parents[2] / "benchmark/operators.py",
                "conv1d_varlen",
                "conv1d_update",
            ],
            check=True,
        )
