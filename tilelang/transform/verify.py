"""Refuse programs that have no meaning, at the user's line."""

from __future__ import annotations

from typing import Any

from tilelang.config import PassConfigKey
from tilelang.errors import LanguageError, ShapeError
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Stmt
from tilelang.transform.empty_work import is_empty


def verify(kernel: Kernel, context: Any) -> None:
    owned = {*kernel.buffers, *kernel.views}
    check_races = not context.config.get(PassConfigKey.TL_DISABLE_DATA_RACE_CHECK)
    for stmt in walk.substatements(kernel.body):
        _check_accesses(stmt, owned)
        nest = Nest.match(stmt)
        if nest is not None and check_races:
            _check_independence(nest)


def _check_accesses(stmt: Stmt, owned: set[ir.Buffer]) -> None:
    for access in own_effects(stmt).accesses:
        buffer, region = access.buffer, access.region
        if ir.space_of(buffer) == ir.GLOBAL:
            continue
        if buffer not in owned:
            message = f"`{buffer.name}` belongs to another T.Kernel"
            raise LanguageError(message, ir.location_of(stmt), "Pass data between launches through T.alloc_global.")
        if is_empty(region.extents) if region else access.by_pointer or access.indices is None:
            continue
        if region is None:
            first = last = list(access.indices or ())
        else:
            first = list(region.starts)
            last = region.indices([extent - 1 for extent in region.extents], range(len(first)))
        for dim, extent in enumerate(ir.shape_of(buffer)):
            for index in (ir.static(first[dim]), ir.static(last[dim])):
                if index is not None and not 0 <= index < extent:
                    message = f"Index {index} is outside dim {dim} of `{buffer.name}`, which has {extent} elements"
                    raise ShapeError(message, ir.location_of(stmt), "Only accesses to global memory are clipped.")


def _check_independence(nest: Nest) -> None:
    """Refuse an unconditional update of one element by several iterations."""
    dependent = {var: {var} for var, extent in nest.ranges.items() if ir.static(extent) != 1}
    for stmt in ir.statements(nest.body):
        if type(stmt) is ir.Bind:
            for derived in dependent.values():
                derived |= {stmt.var} if walk.variables(stmt.value) & derived else set()
        if type(stmt) is not ir.BufferStore or ir.space_of(stmt.buffer) == ir.LOCAL:
            continue
        used = walk.variables(*stmt.indices)
        missing = [var for var, derived in dependent.items() if not derived & used]
        updates = any(
            not access.is_write
            and access.buffer.same_as(stmt.buffer)
            and ir.same(access.indices or (), tuple(stmt.indices))
            for access in effects_of(stmt).accesses
        )
        if (
            missing
            and updates
            and not effects_of(stmt).reads & {b for b in effects_of(nest.body).writes if ir.space_of(b) == ir.LOCAL}
        ):
            raise LanguageError(
                f"Every iteration of `{missing[0].name}` updates the same element of `{stmt.buffer.name}`, "
                "but the iterations of T.Parallel must be independent",
                ir.location_of(stmt),
                "Use T.reduce_sum or T.atomic_add, or make that loop a T.serial inside the T.Parallel.",
            )
