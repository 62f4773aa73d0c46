"""Copies and fills become parallel loops, or sequential ones where each thread does the whole of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import add, lt

from tilelang.cuda.expand.expander import Expander, chunk_loops, chunk_shape, loops_over, serial_loops, within
from tilelang.errors import UnsupportedError
from tilelang.ir import nodes as ir
from tilelang.ir import ops
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region
from tilelang.transform.forward_tiles import SCAN_REGISTERS
from tilelang.transform.safe_values import in_bounds

_MAX_HELD = 1024  # Elements per thread.
_HINTS = ("disable_tma", "eviction_policy", "coalesced_width", "unawaited")


def expand_copy(expander: Expander, op: ops.Copy, group: Group) -> list[Stmt]:
    op = op.replace(per_thread=True) if op.dst.space == ir.LOCAL else op
    shape, span = op.shape, op.span
    if shape and expander.may_overlap(op.src, op.dst) and (staged := _overlapping_copy(expander, op, group)):
        return staged

    def move(*at: Expr) -> Stmt:
        return move_element(op, at, expander.kernel, expander.facts)

    if op.per_thread:
        return [serial_loops(shape, move, span)]
    hints = {name: getattr(op, name) or None for name in _HINTS}
    return [parallel(shape, move, span, preferred_layout=op.loop_layout, **hints)]


def safe_value(src: Region, dst: Region, kernel: Kernel) -> Expr | None:
    """What a copy reads outside its source, if the program has set that for either side."""
    return kernel.safe_values.get(src.buffer, kernel.safe_values.get(dst.buffer))


def move_element(op: ops.Copy, at: Sequence[Expr], kernel: Kernel, facts: Facts) -> Stmt:
    """Copy one element of the tile. Past a shorter side, a load gives zero and a store does nothing."""
    value = _get(op, at, within(at, op.shape, op.src, facts), kernel, facts)
    return ir.when(within(at, op.shape, op.dst, facts), _put(op, at, value), span=op.span)


def expand_fill(expander: Expander, op: ops.Fill, group: Group) -> Stmt:
    loops = loops_over(op.dst.space)
    return loops(op.dst.shape, lambda *at: ir.store(op.dst.buffer, op.dst.indices(at), op.value, op.span), op.span)


def _overlapping_copy(expander: Expander, op: ops.Copy, group: Group) -> list[Stmt] | None:
    """Read each part into registers before it can be overwritten. None if no order is known to be safe."""
    shape, span, threads = op.shape, op.span, 1 if op.per_thread else group.count
    tile = _bounding_tile(expander, op.src if op.tile == "src" else op.dst)
    is_shift = (op.src.axes, op.src.steps, len(op.src.starts)) == (op.dst.axes, op.dst.steps, len(op.dst.starts))
    if not op.src.buffer.same_as(op.dst.buffer):
        is_global = expander.kernel.storage(op.src.buffer) is ir.GLOBAL
        if is_global and math.prod(tile) > _MAX_HELD * threads:
            # Two arguments. If they are one tensor, the windows tell which way the elements move.
            expander.context.rely_on_distance(expander.kernel, op.src.buffer, op.dst.buffer, may_coincide=is_shift)
            if not is_shift or ir.same(op.src.starts, op.dst.starts):
                return None
        else:
            is_shift = False
    is_chunked = is_shift and math.prod(tile) > SCAN_REGISTERS * threads
    if not is_chunked and math.prod(tile) > _MAX_HELD * threads:
        message = "The two sides of this copy may overlap, and it is too large to be held in registers"
        raise UnsupportedError(message, ir.location_of(span), "Copy through another buffer.")
    tile = chunk_shape(shape, threads) if is_chunked else tile
    steps, counts = expander.chunks(shape if is_chunked else tile, tile)
    held = expander.temporary(op.src, "moved", tile, op.dst.dtype, ir.LOCAL if op.per_thread else ir.FRAGMENT)
    origin = []
    for dim, step, count, size in zip(op.src.axes, steps, counts, tile, strict=True):
        if not isinstance(step, int):
            # As in memmove, start at the end toward which the elements move.
            ahead = (op.dst.starts[dim] - op.src.starts[dim]) * (op.src.steps[dim] if op.src.steps else 1)
            step = ir.choose(expander.facts.simplify(ir.as_expr(ahead > 0)), count - 1 - step, step)
        origin.append(step * size)

    def read(*at: Expr) -> Stmt:
        place = list(map(add, origin, at))
        value = _get(op, place, ir.all_of(map(lt, place, op.src.shape)), expander.kernel, expander.facts)
        return ir.store(held.buffer, at, value, span)

    def write(*at: Expr) -> Stmt:
        place = list(map(add, origin, at))
        exists = ir.all_of([*map(lt, place, shape), *map(lt, place, op.dst.shape)])
        return ir.when(exists, _put(op, place, ir.load(held.buffer, at)), span=span)

    loops = loops_over(held.space)
    return chunk_loops(steps, counts, [loops(tile, read, span), loops(tile, write, span)], span)


def _bounding_tile(expander: Expander, region: Region) -> list[int]:
    """The greatest extents that the region can have."""
    sizes = ir.shape_of(region.buffer)
    bounds = [expander.facts.bounds(extent)[1] for extent in region.shape]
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
    return ir.store(op.dst.buffer, op.dst.indices(at), value, op.span)
