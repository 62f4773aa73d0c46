"""The layouts that a program asks for. A `loop_layout` is followed, or else refused unless it is only a hint."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.foreign_threads import sees_threads
from tilelang.cuda.arch import WARP
from tilelang.errors import UnsupportedError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import Nest
from tilelang.layout import FragmentLayout
from tilelang.transform.context import Context


def drop_idle_warps(kernel: Kernel, context: Context) -> None:
    """If the program lays out its largest tiles over the first warps only, the others would repeat their work."""
    given = {buffer: layout for buffer, layout in kernel.layouts.items() if isinstance(layout, FragmentLayout)}
    modes = [mode for layout in given.values() for dim in layout.dims for mode in dim if mode.is_thread]
    threads = max((mode.stride * mode.size for mode in modes), default=kernel.threads)
    if (
        threads % WARP
        or threads == kernel.threads
        or any(layout.threads != kernel.threads for layout in given.values())
    ):
        return
    effects, stmts = effects_of(kernel.body), kernel.outer_statements()
    if effects.has(~Effect.MEMORY) or kernel.thread_var in walk.variables(kernel.body) or kernel.has_groups:
        return
    nests = [nest for nest in map(Nest.match, stmts) if nest]
    shapes = [nest.extents for nest in nests] + [ir.shape_of(b) for b in effects.touched if ir.space_of(b) != ir.GLOBAL]
    most = max(math.prod(layout.shape) for layout in given.values() if layout.replicas < layout.threads)
    is_small = all((ir.static(math.prod(shape)) or most + 1) <= most for shape in shapes)
    is_free = not ops.find(kernel.body, ops.Gemm) and all(nest.attrs.get("preferred_layout") is None for nest in nests)
    if is_small and is_free and not any(access.atomic for access in effects.accesses):
        context.decide(kernel.span, f"{threads} threads, as the program's layouts use no more")
        kernel.layouts |= {buffer: dataclasses.replace(layout, threads=threads) for buffer, layout in given.items()}
        kernel.threads = threads


def requested_layout(nest: Nest, group: Group, kernel: Kernel, context: Context) -> FragmentLayout | None:
    wish = nest.attrs.get("preferred_layout")
    if wish is None:
        return None
    layout = wish.over(group.count) if hasattr(wish, "over") else wish
    if isinstance(layout, FragmentLayout) and layout.threads == group.count and layout.is_valid:
        dims = [(extent, modes) for extent, modes in zip(layout.shape, layout.dims, strict=True) if extent > 1]
        if nest.is_static and tuple(extent for extent, _ in dims) == nest.extents:
            return FragmentLayout.of(nest.extents, [modes for _, modes in dims], layout.threads)
    if _depends_on_mapping(nest, kernel, context):
        message = "This `loop_layout` cannot be followed, and the loop's results depend on which thread runs what"
        hint = "Give it the loop's shape, and a thread and a register index that are made of whole digits."
        raise UnsupportedError(message, ir.location_of(nest.span), hint)
    context.decline(nest.span, "`loop_layout` is not followed", "it does not fit the loop or its threads")
    return None


def _depends_on_mapping(nest: Nest, kernel: Kernel, context: Context) -> bool:
    inside, everywhere = (effects_of(stmt).accesses for stmt in (nest.body, kernel.body))
    has_no_barriers = context.on(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC)
    if has_no_barriers and any(ir.space_of(access.buffer) == ir.SHARED for access in inside):
        return True
    outside = Counter(access.buffer for access in everywhere) - Counter(access.buffer for access in inside)
    own = (access for access in inside if ir.space_of(access.buffer) == ir.LOCAL and access.buffer in outside)
    if any(access.is_write or ir.shape_of(access.buffer) != (1,) for access in own):
        return True
    has_exchange = any(sees_threads(node, kernel) for node in walk.expressions(nest.body))
    return has_exchange or kernel.thread_var in walk.variables(nest.body)
