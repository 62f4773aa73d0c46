"""Index a reshaped on-chip buffer through its owner, so that one layout serves all its shapes."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.limits import declared_at
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt


def resolve_views(kernel: Kernel) -> None:
    if all(ir.space_of(view) == ir.GLOBAL for view in kernel.views):
        return
    _promote_operands(kernel)
    facts = kernel.facts()

    def redirect(buffer: Buffer, indices: list[Expr]) -> Any:
        owner = kernel.views.get(buffer)
        if owner is None or ir.space_of(buffer) == ir.GLOBAL:
            return None
        if ir.dtype_of(owner) != ir.dtype_of(buffer):
            if ir.space_of(buffer) == ir.FRAGMENT:
                message = f"The fragment `{owner.name}` cannot be viewed as {ir.dtype_of(buffer)}"
                hint = "Use T.reinterpret on its elements, or view a shared copy."
                raise UnsupportedError(message, declared_at(kernel, owner), hint)
            return None
        offset = sum(index * stride for index, stride in zip(indices, ir.strides_of(buffer), strict=True))
        return owner, [facts.simplify(index) for index in ir.unflatten(offset, ir.shape_of(owner))]

    counters = {stmt.loop_var for stmt in walk.substatements(kernel.body) if is_parallel(stmt)}

    def clipped(stmt: Stmt) -> Stmt | None:
        """A parallel loop may count past the end of a view, which the owner's indices would no longer show."""
        is_on_view = type(stmt) is ir.BufferStore and stmt.buffer in kernel.views
        if not is_on_view or ir.space_of(stmt.buffer) != ir.FRAGMENT:
            return None
        dims = zip(stmt.indices, ir.shape_of(stmt.buffer), strict=True)
        tests = [index < extent for index, extent in dims if index in counters and not facts.is_less(index, extent)]
        return ir.when(ir.all_of(tests), stmt, span=stmt.span)

    kernel.body = walk.redirect_elements(walk.rewrite_statements(kernel.body, clipped), redirect)
    used = effects_of(kernel.body).touched
    kernel.views = {
        view: owner for view, owner in kernel.views.items() if view in used or ir.space_of(view) == ir.GLOBAL
    }


def _promote_operands(kernel: Kernel) -> None:
    """If tile operations take shared storage in one shape only, that shape owns it and so can be swizzled."""
    operands: dict[Buffer, set[Buffer]] = defaultdict(set)
    for access in effects_of(kernel.body).accesses:
        if ir.space_of(access.buffer) == ir.SHARED and access.region is not None:
            operands[kernel.storage(access.buffer)].add(access.buffer)
    for owner, (view, *others) in operands.items():
        if others or view.same_as(owner) or len(view.ty.strides) or _bits(view) != _bits(owner):
            continue
        kernel.buffers = [view if buffer.same_as(owner) else buffer for buffer in kernel.buffers]
        kernel.views = {alias: view if old.same_as(owner) else old for alias, old in kernel.views.items()} | {
            owner: view
        }
        del kernel.views[view]
        kernel.layouts.pop(owner, None)


def _bits(buffer: Buffer) -> int:
    return math.prod(ir.shape_of(buffer)) * dtypes.bits(ir.dtype_of(buffer))
