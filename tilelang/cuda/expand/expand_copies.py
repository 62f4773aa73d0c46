"""Copies and fills become parallel loops, or sequential ones where each thread does the whole of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilelang.cuda.expand.expander import Chunks, Expander, chunk_shape, loops_over, serial_loops, within
from tilelang.errors import UnsupportedError
from tilelang.ir import nodes as ir
from tilelang.ir import ops
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region
from tilelang.transform.forward_tiles import SCAN_REGISTERS
from tilelang.transform.safe_values import in_bounds

_MAX_HELD = 1024  # Elements per thread.
_HINTS = ("disable_tma", "eviction_policy", "coalesced_width", "is_async")


def expand_copy(expander: Expander, op: ops.Copy) -> Any:
    op = op.replace(per_thread=True) if op.dst.space == ir.LOCAL else op
    if op.shape and expander.may_overlap(op.src, op.dst) and (staged := _overlapping_copy(expander, op)) is not None:
        return staged

    def move(*at: Expr) -> Stmt:
        return move_element(op, at, expander.kernel, expander.facts)

    if op.per_thread:
        return serial_loops(op.shape, move, op.span)
    hints = {name: getattr(op, name) or None for name in _HINTS}
    return parallel(op.shape, move, op.span, preferred_layout=op.loop_layout, **hints)


def safe_value(src: Region, dst: Region, kernel: Kernel) -> Expr | None:
    """What a copy reads outside its source, if the program has set that for either side."""
    return kernel.safe_values.get(src.buffer, kernel.safe_values.get(dst.buffer))


def move_element(op: ops.Copy, at: Sequence[Expr], kernel: Kernel, facts: Facts) -> Stmt:
    """Copy one element of the tile. Past a shorter side, a load gives zero and a store does nothing."""
    value = _get(op, at, within(at, op.shape, op.src, facts), kernel, facts)
    return ir.when(within(at, op.shape, op.dst, facts), _put(op, at, value), span=op.span)


def expand_fill(expander: Expander, op: ops.Fill) -> Stmt:
    return expander.assign(op.dst, lambda *_: op.value)


def _overlapping_copy(expander: Expander, op: ops.Copy) -> Any:
    """Read each part into registers before it can be overwritten. None if no order is known to be safe."""
    kernel, facts, span = expander.kernel, expander.facts, op.span
    threads = 1 if op.per_thread else expander.group.count
    whole = op.src if op.tile == "src" else op.dst
    tile = _bounding_tile(whole, facts)
    is_shift = (op.src.axes, op.src.steps, len(op.src.starts)) == (op.dst.axes, op.dst.steps, len(op.dst.starts))
    if not op.src.buffer.same_as(op.dst.buffer):
        if kernel.storage(op.src.buffer) is ir.GLOBAL and math.prod(tile) > _MAX_HELD * threads:
            # Two arguments. If they are one tensor, the windows tell which way the elements move.
            expander.context.assume_no_overlap(kernel, op.src.buffer, op.dst.buffer, may_coincide=is_shift)
            if not is_shift or ir.same(op.src.starts, op.dst.starts):
                return None
        else:
            is_shift = False
    is_chunked = is_shift and math.prod(tile) > SCAN_REGISTERS * threads
    if not is_chunked and math.prod(tile) > _MAX_HELD * threads:
        message = "The two sides of this copy may overlap, and it is too large to be held in registers"
        raise UnsupportedError(message, ir.location_of(span), "Copy through another buffer.")

    def moves_ahead(axis: int) -> Expr:
        """As in memmove, start at the end toward which the elements move."""
        dim = op.src.axes[axis]
        distance = (op.dst.starts[dim] - op.src.starts[dim]) * (op.src.steps[dim] if op.src.steps else 1)
        return facts.simplify(ir.as_expr(distance > 0))

    tile = chunk_shape(op.shape, threads) if is_chunked else tile
    chunks = Chunks(op.shape if is_chunked else tile, tile, facts, moves_ahead)
    held = expander.temporary(op.src, "moved", tile, op.dst.dtype, ir.LOCAL if op.per_thread else ir.FRAGMENT)
    read = expander.define(held, lambda *at: _get(op, chunks.place(at), chunks.within(at, op.src), kernel, facts))

    def write(*at: Expr) -> Stmt:
        exists = ir.all_of([chunks.within(at, whole), chunks.within(at, op.dst)])
        return ir.when(exists, _put(op, chunks.place(at), ir.load(held.buffer, at)), span=span)

    return chunks.loops(chunks.steps, [read, loops_over(held.space)(tile, write, span)], span)


def _bounding_tile(region: Region, facts: Facts) -> list[int]:
    """The greatest extents that the region can have."""
    sizes = ir.shape_of(region.buffer)
    bounds = [facts.bounds(extent)[1] for extent in region.shape]
    if region.space != ir.GLOBAL:
        bounds = [min(bound, sizes[dim]) for bound, dim in zip(bounds, region.axes, strict=True)]
    return [max(bound, 1) for bound in bounds]


def _get(op: ops.Copy, at: Sequence[Expr], exists: Expr, kernel: Kernel, facts: Facts) -> Expr:
    if (outside := safe_value(op.src, op.dst, kernel)) is None:
        return ir.choose(exists, op.src.load(at), ir.const(0, op.src.dtype))
    exists = ir.all_of([exists, in_bounds(op.src.buffer, op.src.indices(at), facts)])
    return ir.choose(exists, ir.cast(op.src.load(at), op.dst.dtype), ir.cast(outside, op.dst.dtype))


def _put(op: ops.Copy, at: Sequence[Expr], value: Expr) -> Stmt:
    if op.atomic:
        return ir.Evaluate(ops.atomic(op.atomic, op.dst.load(at), value, op.memory_order), op.span)
    return op.dst.store(at, value, op.span)
