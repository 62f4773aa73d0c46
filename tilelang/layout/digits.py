"""Carrying a register layout across an index expression, in either direction.

The results are proposals. Whoever uses one checks it by enumeration.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilelang.layout.fragment import FragmentLayout, Mode, Modes, register_mode

_OUTERMOST = 1 << 30


@dataclass(frozen=True)
class Link:
    """A digit of loop variable `var`, and the digit of the index along `dim` that it sets."""

    var: int
    var_weight: int
    size: int
    dim: int | None
    """None when the index does not depend on this digit."""
    dim_weight: int


def links_of(var: int, samples: np.ndarray) -> list[Link] | None:
    """Split a variable into digits that each move one index linearly.

    `samples[value, dim]` is the index while only this variable changes.
    """
    links, weight = [], 1
    offsets = samples - samples[0]
    while len(offsets) > 1:
        step = offsets[1]
        linear = (offsets == np.arange(len(offsets))[:, None] * step).all(axis=1)
        size = len(offsets) if linear.all() else int(np.argmin(linear))
        moved = np.flatnonzero(step)
        if len(moved) > 1 or (step < 0).any():
            return None
        dim = int(moved[0]) if len(moved) else None
        links.append(Link(var, weight, size, dim, int(step.sum())))
        offsets, weight = offsets[::size], weight * size
    return links


def digits_between(modes: Modes, low: int, high: int | None) -> list[Mode] | None:
    """The digits of a coordinate with weights from `low` up to `high`, or None if they do not split there."""
    taken, weight = [], 1
    for mode in modes:
        top = weight * mode.size
        if top > low and (high is None or weight < high):
            if weight < low:
                if low % weight or mode.size % (low // weight):
                    return None
                mode, weight = mode.split(low // weight)[1], low
            if high is not None and top > high:
                if high % weight or mode.size % (high // weight):
                    return None
                mode = mode.split(high // weight)[0]
            taken.append(mode)
        weight = top
    return taken


def push_forward(loop: FragmentLayout, links: Sequence[Link], shape: Sequence[int]) -> FragmentLayout | None:
    """A fragment layout that puts each element in the threads whose iterations index it."""
    dims = []
    for dim, extent in enumerate(shape):
        modes: list[Mode] = []
        weight = 1
        for link in sorted((link for link in links if link.dim == dim), key=lambda link: link.dim_weight):
            is_top = link.var_weight * link.size >= loop.shape[link.var]
            digits = digits_between(
                loop.dims[link.var], link.var_weight, None if is_top else link.var_weight * link.size
            )
            if digits is None or link.dim_weight % weight:
                return None
            modes += [register_mode(link.dim_weight // weight, 0), *digits]
            weight = link.dim_weight * int(np.prod([mode.size for mode in digits]))
        dims.append([*modes, register_mode(-(-extent // weight), _OUTERMOST)])
    layout = FragmentLayout.of(shape, dims, loop.threads)
    return layout if layout.is_valid else None


def pull_back(fragment: FragmentLayout, links: Sequence[Link], extents: Sequence[int]) -> FragmentLayout | None:
    """A loop layout that runs each iteration in a thread that holds the element it indexes.

    Digits that do not move the index are spread over the fragment's replicas.
    """
    spare = list(fragment.replica_modes)
    dims: list[list[Mode]] = [[] for _ in extents]
    for var in reversed(range(len(extents))):
        for link in (link for link in links if link.var == var):
            is_top = link.var_weight * link.size >= extents[var]
            may_pad = is_top and not any(
                other.dim == link.dim and other.dim_weight > link.dim_weight for other in links
            )
            digits = (
                _spread(link.size, spare) if link.dim is None else _covering(fragment.dims[link.dim], link, may_pad)
            )
            if digits is None or (not is_top and np.prod([mode.size for mode in digits]) != link.size):
                return None
            dims[var] += digits
    layout = FragmentLayout.of(extents, dims, fragment.threads)
    return layout if layout.is_valid else None


def _covering(modes: Modes, link: Link, may_pad: bool) -> list[Mode] | None:
    exact = digits_between(modes, link.dim_weight, link.dim_weight * link.size)
    above = digits_between(modes, link.dim_weight, None)
    if not may_pad or above is None:
        return exact
    if exact is not None and _thread_count(exact) == _thread_count(above):
        return exact
    # The loop covers part of the dim: keep its threads, and only as many registers as are needed.
    digits, covered = [], 1
    for mode in above:
        size = mode.size if mode.is_thread else min(mode.size, -(-link.size // covered))
        digits.append(Mode(size, mode.stride, mode.is_thread))
        covered *= size
    return digits


def _thread_count(modes: Sequence[Mode]) -> int:
    return int(np.prod([mode.size for mode in modes if mode.is_thread]))


def _spread(size: int, spare: list[Mode]) -> list[Mode]:
    """Cover `size` values, taking threads from `spare` where they divide it."""
    digits = []
    while spare and (taken := int(np.gcd(size, spare[0].size))) > 1:
        low, rest = spare.pop(0).split(taken)
        digits.append(low)
        spare[:0] = [rest] if rest.size > 1 else []
        size //= taken
    return [*digits, register_mode(size, _OUTERMOST)]
