"""The matrix that a convolution multiplies: a row for each output pixel, and a column for each tap and channel."""

from __future__ import annotations

from dataclasses import dataclass

from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Buffer, Expr


@dataclass(frozen=True)
class Unfolding:
    """How an NHWC image becomes that matrix. Each field is a pair for height and width."""

    taps: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    dilations: tuple[Expr, ...]
    pads: tuple[Expr, ...]

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in (*self.taps, *self.strides, *self.dilations, *self.pads))

    @property
    def reaches(self) -> list[Expr]:
        """From the first tap to the last."""
        return [dilation * (taps - 1) for dilation, taps in zip(self.dilations, self.taps, strict=True)]

    def pixel(self, image: Buffer, row: Expr) -> list[Expr]:
        """The (n, y, x) of a row's output pixel."""
        sizes = ir.shape_of(image)[1:3]
        outputs = [(sizes[d] + 2 * self.pads[d] - self.reaches[d] - 1) // self.strides[d] + 1 for d in range(2)]
        return ir.unflatten(row, [0, *outputs])

    def element(self, image: Buffer, row: Expr, number: Expr, offset: Expr, run: int) -> Expr:
        """The element in column `number * run + offset`, where `run` divides the channels."""
        n, *pixel = self.pixel(image, row)
        *tap, first = ir.unflatten(number, [*self.taps, ir.shape_of(image)[3] // run])
        place = [pixel[d] * self.strides[d] + tap[d] * self.dilations[d] - self.pads[d] for d in range(2)]
        value = ir.load(image, [n, *place, first * run + offset])
        return ir.choose(tap[0] < self.taps[0], value, ir.const(0, ir.dtype_of(value)))
