"""Causal depthwise conv1d with a state per sequence: over packed sequences (varlen), and token by token (update).

For one sequence and channel let z be the state's W - 1 values followed by the inputs. Then
y[t] = activation(bias + sum_j weight[j] * z[t + j]), and the new state is the last W - 1 values of z.
"""

import itertools
import subprocess
import sys
from pathlib import Path

import torch

import tilelang.language as T
from tilelang import PassConfigKey, next_power_of_2, tile

FAST_MATH = {PassConfigKey.TL_ENABLE_FAST_MATH: True}
TOKENS, BATCH, BOUNDS = T.dynamic("tokens, batch, bounds")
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


@tile.kernel(pass_configs=FAST_MATH)
def varlen_kernel(
    X: T.Tensor((None, TOKENS), None),
    Weight,
    Bias,
    States,
    Starts: T.Tensor((BOUNDS,), None),
    Slots: T.Tensor((BATCH,), None),
    HasHistory: T.Tensor((BATCH,), None),
    silu,
    pad_slot,
    channels,
    tokens,
    sequences,
    threads,
):
    dim, width = Weight.shape
    Y = tile.empty(X.shape, X.dtype)
    for block in tile.parallel(tile.cdiv(dim, channels), threads=threads):
        first = block * channels
        # Convolve whole rows as one sequence, so that every access is wide and aligned.
        for t in tile.serial(0, TOKENS, tokens):
            weight, bias = Weight[(first, 0), (channels, width)], load_bias(Bias, first, channels)
            before, own = (X[(first, at), (channels, tokens)].reshape(channels, -1, GROUP) for at in (t - GROUP, t))
            y = convolved(joined(before, own), weight[:, None], bias[:, None, None], GROUP, silu)
            Y((first, t), (channels, tokens)).store(y.reshape(channels, tokens))

        # Then, while the rows are in cache, redo the outputs that reach back into a state, and renew the states.
        for s in tile.serial(0, BATCH, sequences):
            start, end = (Starts[(at,), (sequences,)][:, None, None] for at in (s, s + 1))
            slot, has_history = (Table[(s,), (sequences,)][:, None, None] for Table in (Slots, HasHistory))
            channel, place = first + tile.iota(channels)[:, None], tile.iota(width - 1)
            source = tile.where(has_history != 0, slot, -1)  # A load from row -1 gives zero.
            weight, bias = Weight[(first, 0), (channels, width)], load_bias(Bias, first, channels)
            z = joined(States[source, channel, place], X[channel, start + place])
            tail = end - (width - 1) + place
            old, new = States[source, channel, end - start + place], X[channel, tail]
            is_live = (slot != pad_slot) & (end > start)
            y = convolved(z, weight, bias[:, None], width - 1, silu)
            Y.at(channel, start + place).store(y, where=is_live & (start + place < end))
            States.at(slot, channel, place).store(tile.where(tail >= start, new, old), where=is_live)
    return Y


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
    elements=8192, threads=256,
):  # fmt: skip
    """x is [dim, total]; sequence b spans query_start_loc[b : b + 2] and has the state conv_states[cache_indices[b]].

    Gives a new y, which is unspecified for sequences whose slot is `pad_slot_id`.
    """
    if not 2 <= weight.shape[1] <= GROUP + 1:
        raise ValueError(f"The width must be 2 to {GROUP + 1}")
    tokens = min(elements, max(256, next_power_of_2(x.shape[1])))
    channels = elements // tokens
    y = varlen_kernel(
        x.to(conv_states.dtype).contiguous(), weight, bias, conv_states, query_start_loc, cache_indices,
        has_initial_state, is_silu(activation), pad_slot_id, channels, tokens, max(1, threads // channels), threads,
    )  # fmt: skip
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

    for width, total, bias, activation in ((4, 304, randn(10), "silu"), (2, 77, None, None)):
        x, weight, states = randn(total, 10).T, randn(10, width), randn(8, 10, width - 1)
        batch = ints(0, 1, 3, 3, 20, 22, 45, total), ints(5, 0, 7, -1, 2, 1, 3), ints(1, 1, 1, 1, 0, 1, 0).bool()
        expected, expected_states = varlen_reference(x, weight, bias, states, *batch, activation)
        y = causal_conv1d_fn(x, weight, bias, states, *batch, activation, elements=1024, threads=64)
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
