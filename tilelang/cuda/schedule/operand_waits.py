"""Where a loop's gemms take their left operands from several fragments in turn, wait for each only to refill it.

fill(a); gemm(a); fill(b); gemm(b)    ->    await all but 1; fill(a); gemm(a); await all but 1; fill(b); gemm(b)

ptxas serialises all of the gemms if a branch stands between such a wait and its fill.
"""

from __future__ import annotations

from tilelang.cuda.schedule.waits import async_gemm, holds
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.transform.channels import Release

_MAX_PENDING = 7


def operand_fills(items: list[Stmt], kernel: Kernel) -> dict[Stmt, Stmt]:
    """Of a loop's body, the statements that only fill a left operand, each with the wait that must precede it.

    There are none, unless another gemm can run during every one of them.
    """
    gemms = {place: gemm for place, stmt in enumerate(items) if (gemm := async_gemm(stmt))}
    if any(holds(stmt, ops.Gemm) for place, stmt in enumerate(items) if place not in gemms):
        return {}
    sums, found = {gemm.c.buffer for gemm in gemms.values()}, {}
    for place, stmt in enumerate(items):
        effects, is_compound = effects_of(stmt), walk.children(stmt) and not is_parallel(stmt)
        if effects.opaque or is_compound or kernel.storages(effects.touched) & sums:
            continue
        latest_first = sorted(gemms, key=lambda other: (place - other) % len(items))
        for pending, gemm in enumerate(map(gemms.__getitem__, latest_first)):
            if gemm.a.space == ir.FRAGMENT and effects.writes == {gemm.a.buffer}:
                if not pending:
                    return {}
                found[stmt] = ops.Await("gemm", min(pending, _MAX_PENDING), (gemm.a.read(),), span=gemm.span).to_stmt()
                break
    return found


def with_operand_waits(items: list[Stmt], kernel: Kernel) -> list[Stmt]:
    """The release of a tile that an operand is computed from takes a fence, so it is put off until the gemm runs."""
    waits, result, releases = operand_fills(items, kernel), list[Stmt](), list[Stmt]()
    filled: frozenset[Buffer] = frozenset()
    for stmt in items:
        if stmt in waits:
            result += [stmt] if effects_of(stmt).writes == filled else [waits[stmt], stmt]
            filled = effects_of(stmt).writes
        elif filled and isinstance(ops.tile_op(stmt), Release):
            releases.append(stmt)
        else:
            result += [stmt, *releases] if async_gemm(stmt) else [*releases, stmt]
            filled, releases = frozenset(), []
    return result + releases
