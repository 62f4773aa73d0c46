"""Convolutions by `T.im2col`, of which TMA can fetch some and must leave others."""

from __future__ import annotations

import math

from . import steps
from .pipelines import loaded
from .program import Program, Window


def convolution(p: Program) -> None:
    m, n, depth, dtype = p.pick(64, 128), p.pick(32, 64), p.pick(32, 64, 64, 128), p.pick("float16", "bfloat16")
    choices = (1, 2, 3), (1, 1, 2, 3, 8), (1, 1, 2), (0, 1, 2)
    taps, strides, dilations, pads = ((p.pick(*sizes), p.pick(*sizes)) for sizes in choices)
    image = p.tensor([p.pick(1, 2, 3), p.rng.randint(5, 12), p.rng.randint(5, 12), p.pick(64, 64, 128, 32, 24)], dtype)
    outputs = [(image.shape[1 + d] + 2 * pads[d] - dilations[d] * (taps[d] - 1) - 1) // strides[d] + 1 for d in (0, 1)]
    pixels, columns = image.shape[0] * math.prod(outputs), math.prod(taps) * image.shape[3]
    p.blocks, trips = -(-pixels // m) + p.pick(0, 0, 1), -(-columns // depth)
    p.launch = f"with T.Kernel({p.blocks}, threads={p.threads}) as b:"
    a, c = p.allocate((m, depth), dtype, "shared"), p.allocate((m, n), "float32", "fragment")
    p.emit(f"T.clear({c.name})", f"{c.name}[...] = 0")
    with p.block(f"for k in T.Pipelined({trips}, num_stages={p.pick(1, 2, 3)}):", f"for k in range({trips}):"):
        place = ", ".join(f"pixel[{1 + d}] * {strides[d]} + tap[{d}] * {dilations[d]} - {pads[d]}" for d in (0, 1))
        p.emit(
            f"T.im2col({image.name}, {a.name}, b, k, {taps}, {strides}, {dilations}, {pads})",
            [
                f"i, j = np.indices({a.shape})",
                f"pixel = np.unravel_index(b * {m} + i, {(2**20, *outputs)})",
                f"tap = np.unravel_index(k * {depth} + j, {2**20, taps[1], image.shape[3]})",
                f"{a.name}[...] = get({image.name}, pixel[0], {place}, tap[2]) * (tap[0] < {taps[0]})",
            ],
        )
        weights = loaded(p, dtype, [("k", depth, trips * depth), ("0", n, n)], True, 1)
        steps.multiply(p, Window.whole(a), weights, c, (False, True))
    out = p.tensor([p.blocks * m, n], "float32")
    steps.move(p, Window.whole(c), Window(out, ((f"b * {m}", m, 1), (0, n, 1)), True))
