"""The layout for a tile that nothing else constrains."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache

from tilelang.layout.fragment import FragmentLayout, register_mode, thread_mode

WARP = 32
_FULL_LINE_THREADS = 8  # This many 16-byte vectors fill a cache line.


def spread(
    shape: Sequence[int], threads: int, vectors: Mapping[int, int], combined: Collection[int] = ()
) -> FragmentLayout:
    """Spread a tile over `threads`.

    `vectors` maps each dim that is contiguous in memory to the elements per access that it
    would like; neighbouring threads go along the first of them. Dims in `combined` are reduced
    or scanned, which is cheaper within a warp.
    """
    return _spread(tuple(shape), threads, tuple(vectors.items()), frozenset(combined))


@lru_cache(maxsize=1024)
def _spread(
    shape: tuple[int, ...], threads: int, wanted: tuple[tuple[int, int], ...], combined: frozenset[int]
) -> FragmentLayout:
    vectors = dict(wanted)
    order = [*vectors, *(dim for dim in reversed(range(len(shape))) if dim not in vectors)]
    widths = [1] * len(shape)
    for dim, width in vectors.items():
        while width > 1 and (shape[dim] % width or math.prod(shape) < math.prod(widths) * width * threads):
            width //= 2
        # One and a half vectors each would put a branch in every step of a reduction.
        is_uneven = bool(combined) and 2 * math.prod(shape) == 3 * math.prod(widths) * width * threads
        widths[dim] = width // 2 if is_uneven and width > 1 else width
    chunks = [shape[dim] // widths[dim] for dim in order]

    def cost(counts: tuple[int, ...]) -> tuple[int, ...]:
        registers = math.prod(-(-chunk // count) for chunk, count in zip(chunks, counts, strict=True))
        scattered = counts[0] < min(_FULL_LINE_THREADS, chunks[0]) if counts else False
        spans = [
            math.prod(counts[: place + 1]) for place, dim in enumerate(order) if dim in combined and counts[place] > 1
        ]
        crossings = sum(WARP % span != 0 for span in spans)
        padding = math.prod(-(-chunk // count) * count for chunk, count in zip(chunks, counts, strict=True))
        # With two contiguous dims, a warp must cover whole sectors along both.
        lopsided = len(vectors) > 1 and counts[0] > _FULL_LINE_THREADS
        return registers, padding, scattered, crossings, lopsided, *(-count for count in counts)

    counts = min(_shares(threads, tuple(chunks)), key=cost)
    dims: list[list] = [[] for _ in shape]
    stride = 1
    for place, (dim, count) in enumerate(zip(order, counts, strict=True)):
        repeats = register_mode(-(-chunks[place] // count), len(order) + place)
        dims[dim] = [register_mode(widths[dim], place), thread_mode(count, stride), repeats]
        stride *= count
    return FragmentLayout.of(shape, dims, threads)


def _shares(threads: int, chunks: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Ways to give each dim a divisor of the threads; what is left over makes replicas."""
    if not chunks:
        yield ()
        return
    for count in _divisors(threads):
        for rest in _shares(threads // count, chunks[1:]):
            yield count, *rest
        if count >= chunks[0]:
            break


@cache
def _divisors(value: int) -> list[int]:
    return [divisor for divisor in range(1, value + 1) if value % divisor == 0]
