"""`T.copy`, `T.fill` and `T.clear`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilelang.errors import ShapeError, warn
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr
from tilelang.ir.region import Region
from tilelang.language import values, vectors
from tilelang.language.allocate import alloc_fragment
from tilelang.language.buffers import Buffer, Slice, as_point, as_region, frozen, store_lanes, tile_at
from tilelang.language.builder import current, refuse, user_location, user_span

_DEPTH = {ir.GLOBAL: 0, ir.SHARED: 1, ir.FRAGMENT: 2, ir.LOCAL: 2}
_EVICTION_POLICIES = (None, "evict_normal", "evict_first", "evict_last")


def _unit_where_other_is(region: Region, other: Region) -> Region:
    """A whole tensor's run-time dim pairs with a unit dim in the same place, if it has no other partner."""
    if not region.is_whole or len(region.shape) <= len(other.shape) or len(region.extents) != len(other.extents):
        return region
    pairs = zip(region.extents, other.extents, strict=True)
    extents = tuple(1 if ir.static(own) is None and ir.static(theirs) == 1 else own for own, theirs in pairs)
    return Region(region.buffer, region.starts, extents)


def paired_regions(src: Any, dst: Any, what: str) -> tuple[Region, Region, str]:
    """The two regions of a tile move, and which of them ("src" or "dst") gives the tile's shape."""
    source, target = as_region(src, f"The source of {what}"), as_region(dst, f"The destination of {what}")
    if as_point(src) is not None:
        source = tile_at(source, target.extents)
    elif as_point(dst) is not None:
        target = tile_at(target, source.extents)
    source, target = _unit_where_other_is(source, target), _unit_where_other_is(target, source)
    mismatch = f"{what} from {source.shape} of `{source.buffer.name}` to {target.shape} of `{target.buffer.name}`"
    if len(source.shape) != len(target.shape):
        raise refuse(
            f"{mismatch}: the ranks differ", "Dims of extent 1 are skipped; the rest pair up in order.", ShapeError
        )
    tile = "dst" if _DEPTH[target.space] > _DEPTH[source.space] else "src"
    for have, room in zip(source.shape, target.shape, strict=True):
        if not (isinstance(have, int) and isinstance(room, int)) or have == room:
            continue
        if isinstance(src, Buffer) and isinstance(dst, Buffer):
            raise refuse(
                f"{mismatch}: the shapes differ", "Slice one side, or give the tile's origin as `A[i, j]`.", ShapeError
            )
        masks_store = tile == "src" and target.space == ir.GLOBAL and source.space != ir.GLOBAL
        if have > room and not masks_store:
            raise refuse(f"{mismatch}: the source is longer", "Make the two slices the same length.", ShapeError)
        if have > room or tile == "dst":
            outcome = "the rest of the tile is not stored" if have > room else "the rest of the tile becomes zero"
            warn(f"{mismatch}: the slice is shorter than the tile, so {outcome}", user_location())
    return frozen(source), frozen(target), tile


def copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> Expr:
    """Copy a tile, converting its elements. An element as operand is the tile's origin."""
    hints = annotations or {}
    if eviction_policy not in _EVICTION_POLICIES:
        raise refuse(f"Unknown eviction_policy {eviction_policy!r}", f"Use one of {_EVICTION_POLICIES[1:]}.")
    return emit_copy(
        "T.copy",
        src,
        dst,
        coalesced_width=int(coalesced_width or hints.get("coalesced_width", 0)),
        disable_tma=bool(disable_tma or hints.get("disable_tma") or prefer_instruction in ("sync", "cp_async")),
        eviction_policy=eviction_policy or "",
        loop_layout=loop_layout,
    )


def emit_copy(what: str, src: Any, dst: Any, **options: Any) -> Expr:
    source, target, tile = paired_regions(src, dst, what)
    builder = current()
    per_thread = ir.LOCAL in (source.space, target.space) or (as_point(src) is not None and as_point(dst) is not None)
    if not per_thread:
        builder.require_collective(what)
    return builder.emit_tile_op(
        what, lambda span: ops.Copy(source, target, tile, per_thread=per_thread, span=span, **options)
    )


def fill(buffer: Any, value: Any, annotations: Any = None) -> Expr:
    """Set every element of a buffer or a slice."""
    builder = current()
    region = frozen(as_region(buffer, "The operand of T.fill"))
    filler = builder.snapshot(values.convert(value, region.dtype), "filler")
    if region.space != ir.LOCAL:
        builder.require_collective("T.fill")
    return builder.emit_tile_op("T.fill", lambda span: ops.Fill(region, filler, span=span))


def clear(buffer: Any, annotations: Any = None) -> Expr:
    """Set every element of a buffer or a slice to zero."""
    return fill(buffer, 0)


def assign_slice(target: Slice, value: Any) -> None:
    """`A[a:b] = value` is a vector move in each thread that runs it."""
    from tilelang.language.loop import LoopSpec

    builder = current()
    region = frozen(target.window)
    if isinstance(value, Buffer | Slice):
        source, region, tile = paired_regions(value, target, "An assignment")
        builder.emit_tile_op("An assignment", lambda span: ops.Copy(source, region, tile, per_thread=True, span=span))
        return
    if vectors.lane_count(value) > 1 and dtypes.lanes(region.dtype) == 1:
        if region.shape != (vectors.lane_count(value),):
            raise refuse(f"A {ir.dtype_of(value)} does not fit in {target!r}", error=ShapeError)
        store_lanes([region.load([lane]) for lane in range(region.shape[0])], value)
        return
    filler = builder.snapshot(values.scalar(value))
    with LoopSpec(region.shape or [1], indices=lambda *offsets: offsets[: len(region.shape)]).open() as offsets:
        target.buffer[region.indices(offsets)] = filler


def transpose(src: Any, dst: Any) -> None:
    """Copy a matrix with its two dims swapped."""
    source, target = frozen(as_region(src, "The source of T.transpose")), frozen(as_region(dst, "Its destination"))
    if len(source.shape) > 2 or not ir.same(source.shape, target.shape[::-1]):
        raise refuse(f"T.transpose cannot turn {source.shape} into {target.shape}", error=ShapeError)
    builder, span = current(), user_span()
    builder.require_collective("T.transpose")

    def move(to: Region, element: Callable[[Sequence[Expr]], Expr]) -> None:
        builder.emit(parallel(to.shape, lambda *at: ir.store(to.buffer, to.indices(at), element(at), span), span))

    if not _may_overlap(source, target):
        move(target, lambda at: source.load(at[::-1]))
        return
    builder.name_hints = [f"{source.buffer.name}_transposed"]
    staging = Region.whole(alloc_fragment(target.shape, source.dtype).var)
    move(staging, lambda at: source.load(at[::-1]))
    move(target, staging.load)


def _may_overlap(source: Region, target: Region) -> bool:
    """Windows of run-time shape fit in no registers, and are trusted to be apart unless they start together."""
    builder = current()
    views = builder.views | builder.kernel("T.transpose").views
    if len({views.get(region.buffer, region.buffer) for region in (source, target)}) > 1:
        return False
    if not all(isinstance(extent, int) for extent in target.shape):
        return ir.same(source.starts, target.starts)
    return not builder.facts.are_apart(source, target)
