"""Kernels whose tiles the compiler may resize, split or spread over a cluster, and near misses that it must not."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from unittest import mock

from tilelang.cuda.schedule import block_order, gemm_chains, scheduler
from tilelang.cuda.tiling import cluster_tiles, gemm_costs, retile

from . import steps
from .pipelines import each, loaded, ragged
from .program import Array, Program, Window


@contextlib.contextmanager
def at_any_size(seed: int) -> Iterator[None]:
    """The compiler does this only where it pays, at sizes that take the simulator long. Here it picks at random."""

    def choose(product, written, context):
        found = list(gemm_costs.tilings(product, context.machine))
        split, rng = [tiling for tiling in found if tiling.parts > 1], random.Random(seed)
        return rng.choice(split if split and rng.random() < 0.5 else found or [written])

    with (
        mock.patch.object(retile, "choose_tiling", choose),
        mock.patch.object(retile, "_LEAST_PART", 32),
        mock.patch.object(gemm_costs, "_LEAST_PART", 64),
        mock.patch.multiple(cluster_tiles, _TOO_LARGE=256, _BLOCK_WORDS=512, _WORDS_PER_THREAD=4),
        mock.patch.object(gemm_chains, "_MOST_BLOCKS", 32),
        mock.patch.object(scheduler, "_DRAWING_BLOCKS", 32),
        mock.patch.object(block_order, "_WAVES_TO_DRAW", 1),
    ):
        yield


def _element(tensor: Array, *indices: str) -> tuple[str, str]:
    return f"{tensor.name}[{', '.join(indices)}]", f"get({tensor.name}, {', '.join(indices)})"


def _add(p: Program, tile: Array, value: tuple[str, str], names: tuple[str, ...] = ()) -> None:
    own = f"{tile.name}[i, j]"
    p.emit(
        [f"for i, j in T.Parallel{tile.shape}:", *(f"    {line}" for line in (*names, f"{own} += {value[0]}"))],
        [f"i, j = np.indices({tile.shape})", *names, f"put({tile.name}, (i, j), {own} + {value[1]}, {tile.dtype!r})"],
    )


def plain_gemm(p: Program) -> None:
    m, n, depth = p.pick(64, 64, 128), p.pick(32, 64, 64, 128), p.pick(32, 64, 64)
    rows, columns, batch, trips = p.pick(1, 1, 2, 3), p.pick(1, 2, 3), p.pick(1, 1, 2), p.pick(2, 4, 6, 8, 9)
    M, N, K = (ragged(p, *pair) // 8 * 8 for pair in ((rows, m), (columns, n), (trips, depth)))
    M, dtype, flips = p.pick(M, M, M, 1, 9), p.pick("float16", "bfloat16"), (p.chance(0.2), p.chance(0.6))
    order = p.rng.sample([("bx", columns), ("by", rows), ("bz", batch)], 3)
    names, counts = zip(*order, strict=True)
    p.blocks, p.launch = rows * columns * batch, f"with T.Kernel{(*counts,)} as ({', '.join(names)}):"
    p.launch = p.launch.replace(") as", f", threads={p.threads}) as")
    p.emit([], f"bz, by, bx = np.unravel_index(b, {batch, rows, columns})")
    # A tensor may go on past the grid, where nothing must be stored.
    out = p.tensor([batch, M + p.pick(0, 0, 0, 70), N + p.pick(0, 0, 0, 72)], "float32")
    target = Window(out, (("bz", 1, 1), (f"by * {m}", m, 1), (f"bx * {n}", n, 1)), True)
    sums = [p.allocate((m, n), "float32", "fragment") for _ in range(p.pick(1, 1, 1, 2))]
    for c in sums:
        p.emit(f"T.fill({c.name}, {(start := p.pick(0, 0, 3))})", f"{c.name}[...] = {start}")
    if p.chance(0.2):
        steps.move(p, target, Window.whole(sums[0]))
    p.emit(f"first = {p.tensor([batch], 'int32', 0, 1).name}[bz]")
    with p.block(f"for k in T.Pipelined({trips}, num_stages={p.pick(1, 2, 3)}):", f"for k in range({trips}):"):
        a = loaded(p, dtype, [(p.pick("by", "by", "by", "by + first"), m, M), ("k", depth, K)], flips[0], 1)
        if p.chance(0.3):
            computed = p.allocate(a.array.shape, dtype, p.pick("shared", "fragment"))
            each(p, computed, f"T.cast({a.array.name}[i, j] + {p.pick('k', '1', 'j')}, 'int32') % 3 - 1")
            a = Window.whole(computed)
        for c in sums:
            b = loaded(p, dtype, [("k", depth, K + p.pick(0, 0, 0, 128)), ("bx", n, N)], flips[1], 1)
            steps.multiply(p, a, b, c, flips)
    c, row, column = sums[0], f"by * {m} + i", f"bx * {n} + j"
    for other in sums[1:]:
        _add(p, c, (f"{other.name}[i, j]",) * 2)
    for _ in range(p.pick(0, 1, 1, 2)):
        bias = p.tensor([N], "float32")
        by_position = [_element(bias, column), _element(bias, "column"), (f"({row}) % 5",) * 2, ("first + bz",) * 2]
        by_tile = [(text, text) for text in ("i % 3", "bx", f"({row} + j) % 2")] + [_element(bias, "bx * 16 + j")]
        _add(p, c, p.pick(*by_position, *by_position, *by_tile), (f"column = {column}",))
    if p.chance(0.15):
        top = p.allocate((m,), "float32", "fragment")
        p.emit(f"T.reduce_max({c.name}, {top.name}, dim=1)", f"{top.name} = {c.name}.max(1)")
        _add(p, c, (f"{top.name}[i]",) * 2)
    if p.chance(0.2):
        p.emit(f"T.atomic_add({target.text}, {c.name})", target.assigned(Window.whole(c).values, "add"))
    else:
        steps.move(p, Window.whole(c), target)
    p.dynamic.clear()


def long_rows(p: Program) -> None:
    shape = p.pick(1, 1, 2, 3), p.pick(512, 1024, 2048, 1000, 770)
    p.blocks, dtype = p.pick(1, 2, 3), p.pick("float32", "float32", "int32")
    p.launch = f"with T.Kernel({p.blocks}, threads={p.threads}) as b:"
    source = p.tensor([p.blocks * shape[0], shape[1] - p.pick(0, 0, 5, 300)], dtype, -1, 1)
    v = p.allocate(shape, dtype, "fragment")
    steps.move(p, Window(source, ((f"b * {shape[0]}", shape[0], 1), (0, shape[1], 1)), True), Window.whole(v))
    for _ in range(p.pick(1, 2, 3)):
        p.tiles = [v]
        p.pick(steps.reduce, steps.reduce, steps.scan)(p)
        for result in p.tiles[1:]:
            steps.store(p, result)
            if result.shape == shape[:1] and result.dtype == dtype:
                _add(p, v, (f"{result.name}[i]",) * 2)
        each(p, v, f"T.cast({v.name}[i, j] + {p.pick('j', 'i', 'b')}, 'int32') % 3 - 1")
    steps.store(p, v)
