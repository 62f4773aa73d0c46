"""Shared-memory layouts: row-major, padded, or swizzled in panels as TMA and wgmma want."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

CHUNK_BYTES = 16
SWIZZLE_ROWS = 8


@dataclass(frozen=True)
class SharedLayout:
    """The last two dims form a matrix; leading dims count whole matrices.

    With a swizzle, the matrix is cut into panels `swizzle` bytes wide, each stored row after
    row. In a panel, the index of a 16-byte chunk is XORed with the low bits of its 128-byte line's.
    """

    shape: tuple[int, ...]
    element_bits: int
    swizzle: int = 0
    """0, 32, 64 or 128."""
    padding: int = 0
    """Unused elements after each row of an unswizzled matrix."""

    @staticmethod
    def swizzled(shape: Sequence[int], element_bits: int) -> SharedLayout:
        """The widest swizzle that divides a row, or row-major if there is none."""
        fits = len(shape) > 1 and element_bits >= 8
        widths = [width for width in (128, 64, 32) if fits and shape[-1] * element_bits % (8 * width) == 0]
        return SharedLayout(tuple(shape), element_bits, widths[0] if widths else 0)

    @property
    def pitch(self) -> int:
        """Elements from one row of a panel to the next."""
        return self.swizzle * 8 // self.element_bits if self.swizzle else self.shape[-1] + self.padding

    @property
    def rows(self) -> int:
        rows = self.shape[-2] if len(self.shape) > 1 else 1
        return -(-rows // SWIZZLE_ROWS) * SWIZZLE_ROWS if self.swizzle else rows

    @property
    def matrix_size(self) -> int:
        return self.rows * (self.shape[-1] + self.padding)

    @property
    def size(self) -> int:
        """Elements of storage."""
        return math.prod(self.shape[:-2]) * self.matrix_size

    @property
    def alignment(self) -> int:
        """Bytes to which the start must be aligned."""
        return self.swizzle * SWIZZLE_ROWS or CHUNK_BYTES

    def unswizzled_offset(self, indices: Sequence[Any]) -> Any:
        """The offset before the XOR, which is the address that TMA and wgmma take."""
        matrix = 0
        for index, extent in zip(indices[:-2], self.shape[:-2], strict=True):
            matrix = matrix * extent + index
        row, column = indices[-2] if len(indices) > 1 else 0, indices[-1]
        if self.swizzle and self.shape[-1] > self.pitch:
            column = column // self.pitch * (self.rows * self.pitch) + column % self.pitch
        return matrix * self.matrix_size + row * self.pitch + column

    def offset(self, indices: Sequence[Any]) -> Any:
        if not self.swizzle:
            return self.unswizzled_offset(indices)
        *leading, row, column = indices
        chunk = CHUNK_BYTES * 8 // self.element_bits
        phase = row // (128 // self.swizzle) % (self.swizzle // CHUNK_BYTES)
        panel_start = self.unswizzled_offset([*leading, row, column // self.pitch * self.pitch])
        return panel_start + (column % self.pitch // chunk ^ phase) * chunk + column % chunk


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> SharedLayout:
    """A layout of a shared buffer in which both rows and columns are read without bank conflicts."""
    return SharedLayout.swizzled([int(extent) for extent in buffer.shape], buffer.dtype.bits)
