"""Plan a launch written with tile values: where each temporary lives, which share a buffer, and the thread count."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region
from tilelang.language.builder import current
from tilelang.language.gemm_op import GemmWarpPolicy
from tilelang.math import next_power_of_2
from tilelang.tile.storage import Temporaries

Live = frozenset[Buffer]

_ELEMENTS_PER_THREAD = 32
_VECTOR_BYTES = 16
_LARGE_TILE = 32 * 32
_LARGE_ACCUMULATOR = 128 * 128


def plan_storage(kernel: Kernel, body: Stmt, known: Temporaries) -> Stmt:
    liveness = _Liveness(set(known.names))
    liveness.before(body, frozenset())
    body = walk.rewrite_statements(body, lambda stmt: ir.seq() if liveness.is_dead(stmt) else None)
    in_shared = _in_shared_memory(body, known)
    replacements: dict[Buffer, Buffer] = {}
    for group in _coalesced(body, liveness, known, in_shared):
        first = next((buffer for buffer in group if buffer in known.explicit), group[0])
        if first not in known.explicit:
            name = next(filter(None, (known.names[buffer] for buffer in group)), "tile")
            scope = "shared.dyn" if first in in_shared else ir.FRAGMENT
            declared = kernel.declared_at[first]
            first = kernel.allocate(name, ir.shape_of(first), ir.dtype_of(first), scope)
            kernel.declared_at[first] = declared
        replacements |= dict.fromkeys(group, first)
    kernel.buffers = [buffer for buffer in kernel.buffers if buffer not in known.names or buffer in known.explicit]
    body = walk.replace_buffers(body, {old: new for old, new in replacements.items() if not old.same_as(new)})
    body = walk.rewrite_statements(body, _without_self_copy)
    return _with_policies(walk.rewrite_statements(body, _as_tile_operation))


def _as_tile_operation(stmt: Stmt) -> Stmt | None:
    """A loop that is a fill, or a copy to or from a tensor, as that operation: targets have engines for those."""
    nest = Nest.match(stmt)
    if nest is None or type(nest.body) is not ir.BufferStore or nest.attrs.get("leads"):
        return nest and stmt
    store = nest.body
    value = store.value.value if type(store.value) is ir.Cast else store.value
    target = _swept(store.buffer, store.indices, nest)
    if target is not None and target.space != ir.GLOBAL and type(store.value) in (ir.IntImm, ir.FloatImm):
        return ops.Fill(target, store.value, span=nest.span).to_stmt()
    source = _swept(value.source, value.indices, nest) if isinstance(value, ir.TensorLoad) else None
    if source is None or target is None or (source.space == ir.GLOBAL) == (target.space == ir.GLOBAL):
        return stmt
    return ops.Copy(source, target, "dst" if source.space == ir.GLOBAL else "src", span=nest.span).to_stmt()


def _swept(buffer: Buffer, indices: Sequence[Expr], nest: Nest) -> Region | None:
    """The region that the indices cover, if each of the loop's variables steps one dim by one, in order."""
    starts, extents, order = [], [], []
    for index in indices:
        form = current().facts.affine(index, nest.vars) if walk.is_pure(index) else None
        if form is None or not set(form[1]) <= {0, 1} or sum(form[1]) > 1:
            return None
        starts.append(form[0])
        order += [form[1].index(1)] if 1 in form[1] else []
        extents.append(nest.extents[order[-1]] if 1 in form[1] else 1)
    return Region(buffer, tuple(starts), tuple(extents)) if order == list(range(len(nest.vars))) else None


def _in_shared_memory(body: Stmt, known: Temporaries) -> set[Buffer]:
    """Tensor cores read their operands there, and only there can a load land ahead of its iteration."""
    gemms = ops.find(body, ops.Gemm)
    left = {gemm.a.buffer for gemm in gemms if gemm.a.buffer in known.loaded or gemm.transpose_a}
    operands = (left | {gemm.b.buffer for gemm in gemms}) - {gemm.c.buffer for gemm in gemms}
    return operands | known.prefetched | known.explicit


def _with_policies(body: Stmt) -> Stmt:
    """If products feed reductions or other products, each warp keeps whole rows, so that they stay in registers."""
    if not ops.find(body, ops.Reduce) and all(op.a.space != ir.FRAGMENT for op in ops.find(body, ops.Gemm)):
        return body

    def by_rows(stmt: Stmt) -> Stmt | None:
        op = ops.tile_op(stmt)
        return op.replace(policy=int(GemmWarpPolicy.FullRow)).to_stmt() if isinstance(op, ops.Gemm) else None

    return walk.rewrite_statements(body, by_rows)


def choose_threads(body: Stmt) -> int:
    accumulators = [gemm.mnk[:2] for gemm in ops.find(body, ops.Gemm)]
    if accumulators:
        return 256 if any(m >= 128 and m * n >= _LARGE_ACCUMULATOR for m, n in accumulators) else 128
    tiles = [buffer for buffer in effects_of(body).touched if ir.space_of(buffer) in (ir.FRAGMENT, ir.SHARED)]
    sizes = [math.prod(ir.shape_of(buffer)) for buffer in tiles]
    vectors = [size * dtypes.size(ir.dtype_of(tile)) // _VECTOR_BYTES for size, tile in zip(sizes, tiles, strict=True)]
    wanted = max(min(128, max(vectors, default=0)), max(sizes, default=0) // _ELEMENTS_PER_THREAD)
    return min(1024, int(next_power_of_2(max(32, wanted))))


class _Liveness:
    """Which temporaries hold a value that is still needed after each statement."""

    def __init__(self, tracked: set[Buffer]) -> None:
        self.tracked = tracked
        self.after: dict[Stmt, Live] = {}
        self._jumps: list[tuple[Live, Live]] = []

    def is_dead(self, stmt: Stmt) -> bool:
        if stmt not in self.after:
            return False
        effects = effects_of(stmt)
        is_private = bool(effects.writes) and effects.writes <= self.tracked and not effects.opaque
        return is_private and not effects.writes & self.after[stmt]

    def before(self, stmt: Stmt, live: Live) -> Live:
        kind = type(stmt)
        if kind is ir.Break or kind is ir.Continue:
            return self._jumps[-1][kind is ir.Continue]
        if is_parallel(stmt) or not walk.children(stmt):
            self.after[stmt] = self.after.get(stmt, frozenset()) | live
            effects = effects_of(stmt)
            return live if self.is_dead(stmt) else (live - effects.writes) | (effects.reads & self.tracked)
        own = own_effects(stmt).reads & self.tracked
        if kind is ir.For or kind is ir.While:
            return self._at_loop_head(stmt.body, live, live | own)
        if kind is ir.IfThenElse:
            otherwise = live if stmt.else_case is None else self.before(stmt.else_case, live)
            return own | otherwise | self.before(stmt.then_case, live)
        for child in reversed(walk.children(stmt)):
            live = self.before(child, live)
        return own | live

    def _at_loop_head(self, body: Stmt, at_exit: Live, head: Live) -> Live:
        while True:
            self._jumps.append((at_exit, head))
            grown = head | self.before(body, head)
            self._jumps.pop()
            if grown == head:
                return head
            head = grown


def _in_place_sources(stmt: Stmt) -> tuple[list[Buffer], bool]:
    """The buffers that a loop reads only at the index that it writes, and whether it is a plain copy."""
    nest = Nest.match(stmt)
    if nest is None or type(nest.body) is not ir.BufferStore:
        return [], False
    store = nest.body
    reads = [access for access in effects_of(store).accesses if not access.is_write]
    elsewhere = {access.buffer for access in reads if not ir.same(access.indices or (), tuple(store.indices))}
    alike = [
        access.buffer
        for access in reads
        if access.buffer not in elsewhere
        and ir.dtype_of(access.buffer) == ir.dtype_of(store.buffer)
        and ir.same(ir.shape_of(access.buffer), ir.shape_of(store.buffer))
    ]
    return alike, isinstance(store.value, ir.TensorLoad) and any(map(store.value.source.same_as, alike))


def _without_self_copy(stmt: Stmt) -> Stmt | None:
    sources, is_copy = _in_place_sources(stmt)
    is_on_chip = is_copy and ir.space_of(sources[0]) != ir.GLOBAL
    return ir.seq() if is_on_chip and sources[0] in effects_of(stmt).writes else None


def _coalesced(body: Stmt, liveness: _Liveness, known: Temporaries, in_shared: set[Buffer]) -> list[list[Buffer]]:
    """Groups of temporaries that can be one buffer, as in a register allocator. That updates tiles in place."""
    interferences: dict[Buffer, set[Buffer]] = defaultdict(set)
    affinities: list[tuple[bool, Buffer, Buffer]] = []
    for stmt in (stmt for stmt in walk.substatements(body) if stmt in liveness.after):
        effects = effects_of(stmt)
        sources, is_copy = _in_place_sources(stmt)
        for target in effects.writes & liveness.tracked:
            needed = liveness.after[stmt] - set(sources if is_copy else ())
            for other in (needed | (effects.reads - set(sources))) - {target}:
                interferences[target].add(other)
                interferences[other].add(target)
            for source in (source for source in sources if source in liveness.tracked):
                # Small values that the program names apart stay apart, so that later passes may reorder them.
                names = {known.names[source], known.names[target]} - {""}
                is_large = math.prod(ir.shape_of(target)) >= _LARGE_TILE
                affinities += [(is_copy, source, target)] if is_copy or is_large or len(names) < 2 else []
    groups = {buffer: [buffer] for buffer in known.names}
    for is_copy, source, target in sorted(affinities, key=lambda pair: not pair[0]):
        a, b = groups[source], groups[target]
        if a is b or (source in in_shared) != (target in in_shared) or any(interferences[item] & set(b) for item in a):
            continue
        # A loaded buffer is left alone, so that it can be filled ahead, unless it only stands for an explicit one.
        if source not in in_shared or (is_copy and source in known.explicit and len(b) == 1 and target in known.loaded):
            if not known.explicit & set(b):
                a += b
                groups |= dict.fromkeys(b, a)
    return list({id(group): group for group in groups.values()}.values())
