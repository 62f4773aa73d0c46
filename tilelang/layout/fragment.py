"""Register layouts: mixed-radix maps from (thread, register) to the element held there.

A coordinate is written in digits, called modes. Each digit is also a digit of either the thread
index or the register index. Thread digits that no coordinate uses make replicas. Digits may count
past the shape; those positions are padding and hold nothing.

The arithmetic works alike on ints, NumPy arrays and IR expressions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Mode:
    """A digit with `size` values, worth `stride` in the thread index or the register index."""

    size: int
    stride: int
    is_thread: bool

    def split(self, low: int) -> tuple[Mode, Mode]:
        return Mode(low, self.stride, self.is_thread), Mode(self.size // low, self.stride * low, self.is_thread)

    def digit(self, index: Any, total: int) -> Any:
        """This digit of an index that is below `total`."""
        value = index // self.stride if self.stride > 1 else index
        return value if self.stride * self.size >= total else value % self.size

    def __repr__(self) -> str:
        return f"{'t' if self.is_thread else 'r'}{self.size}:{self.stride}"


def thread_mode(size: int, stride: int) -> Mode:
    return Mode(size, stride, True)


def register_mode(size: int, stride: int) -> Mode:
    return Mode(size, stride, False)


Modes = tuple[Mode, ...]


@dataclass(frozen=True)
class FragmentLayout:
    shape: tuple[int, ...]
    dims: tuple[Modes, ...]
    """For each dim its digits, the least significant first."""
    threads: int

    @staticmethod
    def of(shape: Sequence[int], dims: Iterable[Iterable[Mode]], threads: int) -> FragmentLayout:
        """The canonical form. Register strides only give an order, and are made dense."""
        kept = [[mode for mode in modes if mode.size > 1] for modes in dims]
        order = sorted(
            (mode.stride, -dim, place)
            for dim, modes in enumerate(kept)
            for place, mode in enumerate(modes)
            if not mode.is_thread
        )
        stride = 1
        for _, dim, place in order:
            kept[-dim][place] = register_mode(kept[-dim][place].size, stride)
            stride *= kept[-dim][place].size
        return FragmentLayout(tuple(shape), tuple(map(_merged, kept)), threads)

    @staticmethod
    def replicated(shape: Sequence[int], threads: int) -> FragmentLayout:
        """Every thread holds every element."""
        return FragmentLayout.of(shape, [[register_mode(extent, 1)] for extent in shape], threads)

    @cached_property
    def registers(self) -> int:
        return math.prod(mode.size for modes in self.dims for mode in modes if not mode.is_thread)

    @cached_property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(math.prod(mode.size for mode in modes) for modes in self.dims)

    @cached_property
    def replica_modes(self) -> Modes:
        used = sorted((mode for modes in self.dims for mode in modes if mode.is_thread), key=lambda mode: mode.stride)
        gaps, stride = [], 1
        for mode in [*used, thread_mode(1, self.threads)]:
            if mode.stride > stride:
                gaps.append(thread_mode(mode.stride // stride, stride))
            stride = mode.stride * mode.size
        return tuple(gaps)

    @property
    def is_valid(self) -> bool:
        """Whether the thread digits are distinct digits of one index, and every element has a place."""
        stride = 1
        used = sorted((mode for modes in self.dims for mode in modes if mode.is_thread), key=lambda mode: mode.stride)
        for mode in [*used, thread_mode(1, self.threads)]:
            if mode.stride % stride or mode.stride < stride:
                return False
            stride = mode.stride * mode.size
        return all(padded >= extent for padded, extent in zip(self.padded_shape, self.shape, strict=True))

    @property
    def replicas(self) -> int:
        return math.prod(mode.size for mode in self.replica_modes)

    def element(self, thread: Any, register: Any) -> list[Any]:
        """The coordinates held by a thread's register. They may lie in the padding."""
        coordinates = []
        for modes in self.dims:
            value, weight = 0, 1
            for mode in modes:
                digit = mode.digit(thread, self.threads) if mode.is_thread else mode.digit(register, self.registers)
                value = digit * weight + value
                weight *= mode.size
            coordinates.append(value)
        return coordinates

    def register_of(self, element: Sequence[Any]) -> Any:
        return self._position(element, False)

    def first_owner(self, element: Sequence[Any]) -> Any:
        """The lowest thread that holds the element."""
        return self._position(element, True)

    def replica_offset(self, thread: Any) -> Any:
        """How far `thread` is from the lowest thread that holds the same elements."""
        return sum(mode.digit(thread, self.threads) * mode.stride for mode in self.replica_modes)

    def is_thread_local(self, dim: int) -> bool:
        return not any(mode.is_thread for mode in self.dims[dim])

    def transposed(self) -> FragmentLayout:
        """The same registers, holding the tile with its dims reversed."""
        return FragmentLayout(self.shape[::-1], self.dims[::-1], self.threads)

    def without_dim(self, dim: int) -> FragmentLayout:
        """The layout of a reduction along `dim`: each thread that held a part holds the result."""
        shape, dims = self.shape[:dim] + self.shape[dim + 1 :], self.dims[:dim] + self.dims[dim + 1 :]
        return FragmentLayout.of(shape or (1,), dims or ((),), self.threads)

    def with_dim(self, modes: Sequence[Mode]) -> FragmentLayout:
        """With a last dim that tells apart the replicas which differ in these thread digits."""
        size = math.prod(mode.size for mode in modes)
        return FragmentLayout.of((*self.shape, size), (*self.dims, modes), self.threads)

    def _position(self, element: Sequence[Any], of_thread: bool) -> Any:
        position = 0
        for coordinate, modes, padded in zip(element, self.dims, self.padded_shape, strict=True):
            weight = 1
            for mode in modes:
                if mode.is_thread == of_thread:
                    position = Mode(mode.size, weight, False).digit(coordinate, padded) * mode.stride + position
                weight *= mode.size
        return position


def _merged(modes: Sequence[Mode]) -> Modes:
    result: list[Mode] = []
    for mode in modes:
        last = result[-1] if result else None
        if last and last.is_thread == mode.is_thread and last.stride * last.size == mode.stride:
            result[-1] = Mode(last.size * mode.size, last.stride, last.is_thread)
        else:
            result.append(mode)
    return tuple(result)
