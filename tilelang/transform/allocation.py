"""Give buffers their addresses in one memory. Those that are never live together may share them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilelang.ir.nodes import Buffer

Interval = tuple[float, float]
"""The first and the last position in the program at which a buffer holds something."""
ALWAYS: Interval = (0, math.inf)


class Request(NamedTuple):
    size: int
    alignment: int
    live: Interval = ALWAYS


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def first_fit(size: int, alignment: int, taken: Iterable[tuple[int, int]]) -> int:
    """The lowest aligned offset at which `size` bytes miss each of these (start, end)."""
    offset = 0
    for start, end in sorted(taken):
        if start < offset + size and offset < end:
            offset = round_up(end, alignment)
    return offset


def place(requests: Mapping[Buffer, Request]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the bytes needed in all. It is first fit, in the order given."""
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int, Interval]] = []
    for buffer, (size, alignment, (first, last)) in requests.items():
        busy = ((start, end) for start, end, live in taken if live[0] <= last and first <= live[1])
        offsets[buffer] = offset = first_fit(size, alignment, busy)
        taken.append((offset, offset + size, (first, last)))
    return offsets, max((end for _, end, _ in taken), default=0)
