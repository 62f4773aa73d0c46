"""What a program tells the compiler about layouts, launches and options."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tilelang.errors import ShapeError
from tilelang.ir import nodes as ir
from tilelang.language import values
from tilelang.language.buffers import Buffer
from tilelang.language.builder import current, refuse
from tilelang.language.layouts import Layout


def annotate_layout(layout_map: Mapping[Buffer, Any]) -> None:
    """Choose buffers' layouts. A value is a `T.Layout`, a `T.Fragment` or an index function.

    That of a tensor in global memory is no hint: it says where the kernel keeps each element.
    """
    kernel = current().kernel("T.annotate_layout")
    for buffer, layout in layout_map.items():
        if callable(layout) and not isinstance(layout, Layout):
            layout = Layout(buffer.shape, layout)
        if ir.space_of(buffer.var) == ir.GLOBAL:
            if type(layout) is not Layout:
                raise refuse(f"The layout of the tensor `{buffer.name}` must be a T.Layout or an index function")
            kernel.tensor_layouts[buffer.var] = layout.of_tensor(buffer)
            current().loosely_laid_out.add(buffer.var)
            continue
        if isinstance(layout, Layout):
            written, layout = layout, layout.resolve(buffer, kernel.threads)
            if layout is None or tuple(layout.shape) != written.shape or not written.equals(layout):
                current().loosely_laid_out.add(buffer.var)
        if layout is None or ir.space_of(buffer.var) not in (ir.SHARED, ir.FRAGMENT):
            continue
        if tuple(layout.shape) != buffer.shape:
            raise refuse(f"A layout of shape {tuple(layout.shape)} does not fit {buffer!r}", error=ShapeError)
        kernel.layouts[buffer.var] = layout
    current().require_exact_layouts()


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Start blocks in panels of `panel_size` rows (or columns), so that neighbours share data in L2."""
    if order not in ("row", "column", "col"):
        raise refuse(f"Unknown order {order!r}", 'Use "row" or "column".')
    kernel = current().kernel("T.use_swizzle")
    kernel.panel = (values.constant(panel_size, "`panel_size`") if enable else 0, order == "row")


def disable_warp_group_reg_alloc() -> None:
    """Do not move registers from the warps that load to the warps that compute."""
    current().kernel("T.disable_warp_group_reg_alloc").keeps_registers = True


def annotate_min_blocks_per_sm(count: int) -> None:
    """Limit the registers so that this many blocks fit on a multiprocessor."""
    current().kernel("T.annotate_min_blocks_per_sm").min_blocks = values.constant(count, "`count`")


def assume(cond: Any) -> None:
    """State a fact. The compiler proves or checks what it relies on, so this has no effect."""
    values.truth(cond)


def unused_hint(*args: Any, **kwargs: Any) -> None:
    """A hint for something that this compiler works out itself."""


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Config keys for this function. Those given to `jit` or `compile` override them."""
    attrs = current().attrs
    stated = {str(getattr(key, "value", key)): value for key, value in configs.items()}
    attrs["tl.pass_configs"] = json.dumps(json.loads(attrs.get("tl.pass_configs", "{}")) | stated)


def annotate_compile_flags(flags: Sequence[str] | str) -> None:
    """Flags for this function, before those given to `jit` or `compile`."""
    attrs = current().attrs
    attrs["tl.compile_flags"] = [*attrs.get("tl.compile_flags", ()), *([flags] if isinstance(flags, str) else flags)]
