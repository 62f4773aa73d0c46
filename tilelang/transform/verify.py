"""Refuse programs that have no meaning, at the user's line."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.errors import LanguageError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Stmt
from tilelang.ir.region import Access
from tilelang.transform.check_bounds import check_bounds
from tilelang.transform.check_divisions import check_divisions
from tilelang.transform.check_races import check_blocks, check_races
from tilelang.transform.empty_work import is_empty
from tilelang.transform.witnesses import Scope, Site, sites_in


def verify(kernel: Kernel, context: Any) -> None:
    accesses, owned = list(sites_in(kernel.body)), {*kernel.buffers, *kernel.views}
    for stmt, access, _ in accesses:
        if ir.space_of(access.buffer) != ir.GLOBAL and access.buffer not in owned:
            message = f"`{access.buffer.name}` belongs to another T.Kernel"
            raise LanguageError(message, ir.location_of(stmt), "Pass data between launches through T.alloc_global.")
    check_bounds(kernel, accesses)
    check_divisions(kernel)
    if not context.config.get(PassConfigKey.TL_DISABLE_DATA_RACE_CHECK):
        check_races(kernel, accesses)
        check_blocks(kernel, accesses)
    _check_initialised(kernel, accesses)


def _check_initialised(kernel: Kernel, accesses: Sequence[Site]) -> None:
    """Refuse a use of an on-chip buffer that no write can precede, such as an accumulator that was not cleared."""
    # Threads that signal each other may fill shared memory in statements that come later in the text.
    has_roles = effects_of(kernel.body).has(Effect.MBARRIER | Effect.NAMED_BARRIER | Effect.CLUSTER | Effect.FOREIGN)
    spaces, written = {ir.FRAGMENT, ir.LOCAL} | (set() if has_roles else {ir.SHARED}), set()
    for stmt, access, scope in accesses:
        buffer, storage = access.buffer, kernel.storage(access.buffer)
        if (access.by_pointer and not access.atomic) or (access.is_write and not access.atomic):
            written.add(storage)
        if storage in written or ir.space_of(buffer) not in spaces or not _is_use(stmt, access):
            continue
        if not _may_follow_write(kernel, storage, scope):
            message = f"This reads `{buffer.name}`, but nothing has written it"
            raise LanguageError(message, ir.location_of(stmt), f"Start with T.clear({buffer.name}) or T.fill.")


def _is_use(stmt: Stmt, access: Access) -> bool:
    """A move between registers is none: a loop may keep its previous value from the first iteration on."""
    op = ops.tile_op(stmt)
    regions = [item.region for item in op.accesses() if item.region] if op else []
    if is_empty(ir.shape_of(access.buffer)) or any(is_empty(region.extents) for region in regions):
        return False
    if isinstance(op, ops.Gemm) and access.region is op.c:
        return ir.static(op.clear) == 0
    is_move = isinstance(op, ops.Copy) or (type(stmt) is ir.BufferStore and type(stmt.value) is ir.TensorLoad)
    return not is_move or any(ir.space_of(buffer) in (ir.GLOBAL, ir.SHARED) for buffer in effects_of(stmt).writes)


def _may_follow_write(kernel: Kernel, storage: ir.Buffer, scope: Scope) -> bool:
    """Whether an access may be skipped until a loop around it has written the buffer."""
    if not scope.loops or storage not in kernel.storages(effects_of(scope.loops[0]).writes):
        return False
    changing = walk.defined_variables(scope.loops[0])
    tests = [*scope.conditions, *(loop.extent for loop in scope.loops[1:] if type(loop) is ir.For)]
    return any(test is None or not walk.is_pure(test) or walk.variables(test) & changing for test in tests)
