"""Choose between rows and a swizzle for each shared buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer
from tilelang.layout import FragmentLayout, SharedLayout
from tilelang.layout.matrix import warp_grid
from tilelang.layout.shared import SWIZZLE_ROWS


def in_rows(buffer: Buffer) -> SharedLayout:
    return SharedLayout(ir.shape_of(buffer), dtypes.bits(ir.dtype_of(buffer)))


def swizzled(buffer: Buffer) -> SharedLayout:
    return SharedLayout.swizzled(ir.shape_of(buffer), dtypes.bits(ir.dtype_of(buffer)))


def swizzle(kernel: Kernel, buffer: Buffer) -> None:
    """Settle on a swizzle before layouts are inferred, for a shared buffer without views."""
    if ir.space_of(buffer) == ir.SHARED and not kernel.has_views(buffer):
        kernel.layouts.setdefault(buffer, swizzled(buffer))


def _swizzle_alike(owner: Buffer, view: Buffer) -> bool:
    """Whether the view only regroups the owner's rows, so that both swizzles put each element in the same place."""
    if len(view.ty.strides) or not all(isinstance(size, int) for size in (*ir.shape_of(owner), *ir.shape_of(view))):
        return False
    a, b = swizzled(owner), swizzled(view)
    if not (a.swizzle and b.swizzle) or (a.element_bits, a.shape[-1]) != (b.element_bits, b.shape[-1]):
        return False
    is_one_panel = a.pitch == a.shape[-1]
    return (a.rows, b.rows) == (a.shape[-2], b.shape[-2]) and (is_one_panel or a.rows == b.rows)


class SharedLayouts:
    """The first choice for a buffer stands, and the program's own comes first.

    A buffer and its views are swizzled together if they agree on the swizzle. Otherwise they keep their rows.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        accesses = effects_of(kernel.body).accesses
        self.addressed = {access.buffer for access in accesses if access.by_pointer and access.indices is None}
        self.views: dict[Buffer, list[Buffer]] = defaultdict(list)
        for buffer in dict.fromkeys(access.buffer for access in accesses if access.buffer in kernel.views):
            self.views[kernel.views[buffer]].append(buffer)
        for buffer, layout in list(kernel.layouts.items()):
            is_aliased = buffer in kernel.views or self.views[buffer]
            if ir.space_of(buffer) == ir.SHARED and (is_aliased or not isinstance(layout, SharedLayout)):
                del kernel.layouts[buffer]

    def prefer_swizzle(self, buffer: Buffer, is_operand: bool = False) -> None:
        owner = self.kernel.views.get(buffer, buffer)
        names = [owner, *self.views[owner]]
        # CUDA code that is given a pointer expects rows, except in a gemm's operand, which is always swizzled.
        is_free = self.addressed.isdisjoint(names) or (is_operand and len(names) == 1)
        if ir.space_of(buffer) == ir.SHARED and is_free and all(_swizzle_alike(owner, view) for view in names[1:]):
            for name in names:
                self.kernel.layouts.setdefault(name, swizzled(name))

    def suit(self, nest: Nest, layout: FragmentLayout | None, contiguous_dims: Callable[[], Iterable[int]]) -> None:
        """Swizzle a buffer if a warp's threads reach down its columns in this loop."""
        for access in effects_of(nest.body).accesses:
            # A swizzle pads a matrix to 8 rows, which a tile of a few rows would pay for in memory.
            if ir.space_of(access.buffer) == ir.SHARED and (1, *ir.shape_of(access.buffer))[-2] >= SWIZZLE_ROWS:
                lane = nest.vars[next(iter(contiguous_dims()), -1)]
                down_columns = lane in walk.variables(*(access.indices or (0,))[:-1])
                if down_columns or (layout is not None and warp_grid(layout) is not None):
                    self.prefer_swizzle(access.buffer)

    def complete(self) -> None:
        for buffer in self.kernel.buffers:
            if ir.space_of(buffer) == ir.SHARED:
                self.kernel.layouts.setdefault(buffer, in_rows(buffer))
