"""Index a reshaped on-chip buffer through its owner, so that one layout serves all its shapes."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.limits import declared_at
from tilelang.ir.nest import Nest, is_parallel, window_of
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access, Region
from tilelang.transform.check_bounds import clip_stores
from tilelang.transform.context import Context


def resolve_views(kernel: Kernel, context: Context) -> None:
    if all(ir.space_of(view) == ir.GLOBAL for view in kernel.views):
        return
    _retype_loads(kernel, context)
    _promote_views(kernel)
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

    def may_overrun(buffer: Buffer, index: Expr, extent: int) -> bool:
        """A parallel loop may count past the end of a view, which the owner's indices would no longer show."""
        return buffer in kernel.views and index in counters and not facts.is_less(index, extent)

    kernel.body = walk.redirect_elements(clip_stores(kernel.body, may_overrun), redirect)
    used = effects_of(kernel.body).touched
    kernel.views = {
        view: owner for view, owner in kernel.views.items() if view in used or ir.space_of(view) == ir.GLOBAL
    }


def _shared_accesses(kernel: Kernel) -> dict[Buffer, list[Access]]:
    found: dict[Buffer, list[Access]] = defaultdict(list)
    for access in effects_of(kernel.body).accesses:
        if ir.space_of(access.buffer) == ir.SHARED:
            found[kernel.storage(access.buffer)].append(access)
    return found


def _retype_loads(kernel: Kernel, context: Context) -> None:
    """A tile that is loaded in one type, such as bytes, and only read in another is loaded in that other type.

    With one type left, the tile can be swizzled and loaded ahead.
    """
    facts, accesses = kernel.facts(), _shared_accesses(kernel)

    def visit(stmt: Stmt) -> Stmt | None:
        nest = Nest.match(stmt)
        if nest is None or type(nest.body) is not ir.BufferStore or type(nest.body.value) is not ir.TensorLoad:
            return None
        store, tensor = nest.body, nest.body.value.source
        readers = {access.buffer for access in accesses[kernel.storage(store.buffer)] if not access.is_write}
        if len(readers) != 1 or ir.space_of(tensor) != ir.GLOBAL or tensor in kernel.tensor_layouts:
            return stmt
        (tile,), (*rows, length) = readers, ir.shape_of(tensor) or [1]
        types, is_same_size = (ir.dtype_of(tensor), ir.dtype_of(tile)), ir.bits_of(tile) == ir.bits_of(store.buffer)
        old, new = map(dtypes.bits, types)
        if types[0] == types[1] or "bool" in types or old % 8 or new % 8 or not is_same_size:
            return stmt
        filled = window_of(store.buffer, store.indices, nest, facts)
        window = window_of(tensor, store.value.indices, nest, facts)
        if filled is None or not filled.is_whole or window is None or window.axes[-1:] != (len(rows),):
            return stmt
        ends, group = (length, window.starts[-1], window.extents[-1]), max(1, new // old)
        if any(len(buffer.ty.strides) for buffer in (tensor, tile, store.buffer)) or nest.attrs.get("preferred_layout"):
            return stmt
        if not all(facts.is_multiple(end, group) for end in ends) or not context.can_align(
            kernel, tensor, group, facts
        ):
            return stmt
        context.assume_alignment(kernel, tensor, group)
        length, start, extent = (ir.folded(facts.simplify(end // group * max(1, old // new))) for end in ends)
        view = ir.new_buffer(tensor.name, [*rows, length], types[1], ir.scope_of(tensor))
        kernel.views[view] = kernel.views.get(tensor, tensor)
        retyped = Nest.build(ir.shape_of(tile), lambda *_: None, nest.span, **nest.attrs)
        for var, count in retyped.ranges.items():
            facts.bind_range(var, count)
        offsets = ir.unflatten(ir.flatten(retyped.vars, retyped.extents), [*window.shape[:-1], extent])
        source = Region(view, (*window.starts[:-1], start), (*window.extents[:-1], extent))
        value = source.load([facts.simplify(offset) for offset in offsets], window.axes)
        return retyped.with_body(ir.store(tile, retyped.vars, value, store.span)).to_stmt()

    kernel.body = walk.rewrite_statements(kernel.body, visit)


def _promote_views(kernel: Kernel) -> None:
    """If tile operations take shared storage in one shape only, that shape owns it and so can be swizzled.

    So does a view of another type through which all accesses go.
    """
    for owner, accesses in _shared_accesses(kernel).items():
        operands = {access.buffer for access in accesses if access.region is not None}
        view, *others = operands or {access.buffer for access in accesses}
        if not operands and ir.dtype_of(view) == ir.dtype_of(owner):
            continue
        if others or view.same_as(owner) or len(view.ty.strides) or ir.bits_of(view) != ir.bits_of(owner):
            continue
        kernel.buffers = [view if buffer.same_as(owner) else buffer for buffer in kernel.buffers]
        kernel.views = {alias: view if old.same_as(owner) else old for alias, old in kernel.views.items()}
        kernel.views[owner] = view
        del kernel.views[view]
        kernel.own_buffers |= {view}
        kernel.layouts.pop(owner, None)
