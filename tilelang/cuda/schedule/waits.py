"""Start gemms and loads asynchronously, and wait for each only where a dependence leaves it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import fragment_registers
from tilelang.cuda.memory.shared_memory import dependences_of
from tilelang.cuda.schedule.load_batches import LoadBatches
from tilelang.cuda.schedule.turns import Turn
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Stmt
from tilelang.ir.region import Access, Region
from tilelang.transform.channels import Acquire, Channel, Release
from tilelang.transform.context import Context

_WORTH_HIDING = 16  # Registers that the arithmetic during a gemm touches.


@dataclass(frozen=True, eq=False)
class Commit(ops.TileOp):
    """Close a group of asynchronous copies. It declares their writes, so that it stays between them and their wait."""

    names = ("commit",)
    is_collective = starts_accesses = ends_accesses = False
    issued: tuple[Access, ...]

    def accesses(self) -> list[Access]:
        return list(self.issued)

    def lower(self, at: Any) -> list[Stmt]:
        return [ir.invoke("commit_copies")]


def _written(loads: list[Stmt]) -> tuple[Access, ...]:
    return tuple(Region.whole(buffer).write() for load in loads for buffer in effects_of(load).writes)


def commit_copies(loads: list[Stmt]) -> Stmt:
    return Commit(_written(loads)).to_stmt()


def await_copies(pending: int, loads: list[Stmt]) -> Stmt:
    return ops.Await("copy", pending, _written(loads), span=loads[0].span).to_stmt()


def _commits_in(stmt: Stmt) -> int:
    """How many groups of copies it is sure to close."""
    if type(stmt) is ir.For and not walk.leaves_early(stmt.body):
        return max(ir.static(stmt.extent) or 0, 0) * sum(map(_commits_in, ir.statements(stmt.body)))
    return int(isinstance(ops.tile_op(stmt), Commit))


def started(stmt: Stmt) -> Stmt:
    """A load or a gemm that something else waits for."""
    nest, gemm = Nest.match(stmt), async_gemm(stmt)
    return nest.with_attrs(is_async=True).to_stmt() if nest else gemm and gemm.replace(is_async=True).to_stmt()


def async_gemm(stmt: Stmt) -> ops.Gemm | None:
    op = ops.tile_op(stmt)
    return op if isinstance(op, ops.Gemm) and op.plan.asynchronous else None


def async_gemms(body: Any) -> list[Stmt]:
    return [stmt for item in ir.statements(body) for stmt in walk.substatements(item) if async_gemm(stmt)]


def holds(stmt: Stmt, kind: Any) -> bool:
    return not is_parallel(stmt) and bool(ops.find(stmt, kind))


def are_chained(a: ops.Gemm, b: ops.Gemm) -> bool:
    """The hardware orders instructions of one shape that sum into the same registers."""
    return a.c.buffer.same_as(b.c.buffer) and (a.plan.wgmma_n, a.a.dtype) == (b.plan.wgmma_n, b.a.dtype)


def keeps_gemms_in_flight(loop: Stmt) -> bool:
    """Whether the loop starts gemms, and none of its waits is for all of them."""
    return bool(async_gemms(loop)) and all(wait.pending for wait in ops.find(loop, ops.Await) if wait.work == "gemm")


def overlaps_gemms(kernel: Kernel, context: Context) -> bool:
    """A program that awaits gemms itself counts their groups, so the compiler must leave none in flight."""
    # Many short blocks hide one another's gemms, and more of them fit without the registers that overlap takes.
    is_many = (ir.static(math.prod(kernel.grid)) or math.inf) > context.machine.multiprocessors
    is_short = not any(holds(loop, ops.Gemm) for loop in walk.find(kernel.body, ir.For, ir.While))
    is_hidden = is_many and is_short and context.machine.blocks_by_shared_memory(kernel.shared_bytes) > 2
    return not (kernel.awaits_gemms or is_hidden or context.on(PassConfigKey.TL_DISABLE_GEMM_OVERLAP))


@dataclass(eq=False)
class _Flight:
    gemm: ops.Gemm
    stmt: Stmt
    releases: dict[Stmt, Channel] = field(default_factory=dict)
    """Put off until it has finished."""


def since_last_gemm(stmts: list[Stmt]) -> Iterator[Stmt]:
    """The statements at the end of the list that follow the last gemm, wait and release."""
    return itertools.takewhile(
        lambda stmt: not isinstance(ops.tile_op(stmt), ops.Gemm | ops.Await | Release), reversed(stmts)
    )


def place_waits(kernel: Kernel, context: Context) -> None:
    """Needs addresses. Afterwards no gemm or load that it started is in flight at the end of its block.

        load(a); load(b); gemm(c, d); Release(c); x = 1; use(a); use(d)
    becomes
        start load(a); start load(b); start gemm; x = 1; await copies; use(a); await gemm; Release(c); use(d)
    """
    dependences, has_gemms = dependences_of(kernel), overlaps_gemms(kernel, context)
    has_copies, batches = context.on(PassConfigKey.TL_ENABLE_ASYNC_COPY, True), LoadBatches(kernel, dependences)

    def must_wait(flight: _Flight, stmt: Stmt) -> bool:
        gemm = async_gemm(stmt)
        if gemm is not None and are_chained(flight.gemm, gemm):
            return False
        if gemm is None and holds(stmt, (ops.Gemm, ops.Await)):
            return True
        return not dependences.commute(flight.stmt, stmt)

    def starves(flights: list[_Flight], stmt: Stmt) -> bool:
        """Whether the producer could be stuck on a slot that is still held, and never reach the awaited tile."""
        owed = [channel.buffers[0] for flight in flights for channel in flight.releases.values()]
        return any(owed.count(buffer) >= kernel.stages[buffer] for buffer in owed) and holds(stmt, Acquire)

    def block(body: Stmt) -> Stmt:
        items, result = ir.statements(body), list[Stmt]()
        flights: list[_Flight] = []
        loads: list[Stmt] = []
        commits = 0
        # There the other groups' arithmetic hides a gemm, and ptxas does better with all of this one's in one block.
        takes_turns = any(isinstance(ops.tile_op(stmt), Turn) for stmt in items)

        def land(count: int) -> None:
            landed, flights[:] = flights[:count], flights[count:]
            if landed:
                # ptxas moves no wait above a store to memory.
                work = ir.seq(since_last_gemm(result))
                is_loose = all(ir.space_of(buffer) in (ir.FRAGMENT, ir.LOCAL) for buffer in effects_of(work).writes)
                hides_work = is_loose and fragment_registers(kernel, work) >= _WORTH_HIDING
                result.extend([ir.invoke("keep_order")] if hides_work and not takes_turns else [])
                finished = tuple(access for flight in landed for access in flight.gemm.accesses())
                result.append(ops.Await("gemm", len(flights), finished, span=landed[-1].gemm.span).to_stmt())
                result.extend(release for flight in landed for release in flight.releases)

        def land_loads() -> None:
            # They are in the first group that was closed after them, and a pipeline's later stages need not land.
            result.extend([commit_copies(loads)] if loads and not commits else [])
            result.extend([await_copies(max(commits - 1, 0), loads)] if loads else [])
            loads.clear()

        for stmt in items:
            op, batch = ops.tile_op(stmt), batches.loads_of(stmt) if has_copies else []
            stmt = stmt if batch or is_parallel(stmt) else walk.map_children(stmt, block)
            blocking = max((place + 1 for place, flight in enumerate(flights) if must_wait(flight, stmt)), default=0)
            if blocking and isinstance(op, Release):
                flights[blocking - 1].releases[stmt] = op.channel
                continue
            land(blocking)
            while starves(flights, stmt):
                land(1)
            if not all(batches.may_pass(load, stmt) for load in loads):
                land_loads()
            if has_gemms and (gemm := async_gemm(stmt)) and not gemm.is_async:
                flights.append(_Flight(gemm, stmt))
                stmt = started(stmt)
            elif batch:
                loads.append(stmt)
                stmt, commits = walk.rewrite_statements(stmt, {load: started(load) for load in batch}.get), 0
            elif loads:
                commits += _commits_in(stmt)
            result.append(stmt)
        land(len(flights))
        land_loads()
        return body if result == items else ir.seq(result)

    kernel.body = block(kernel.body)
