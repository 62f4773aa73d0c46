"""Work out which accesses each of the program's waits brings to an end.

Barriers, the reuse of shared memory and the pinning of accumulators all follow from that.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from tilelang.cuda.analysis.hazards import is_async_copy
from tilelang.cuda.arch import WARP_GROUP
from tilelang.cuda.lower.descriptors import BoxCopy, MatrixInstruction
from tilelang.cuda.lowering import device
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.explicit import BulkCopy
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.ir.region import Access, Region

_WAITS = {"wait_gemms": "gemm", "wait_copies": "copy", "wait_stores": "store"}
_COMMITS = {"commit_gemms": "gemm", "commit_copy_group": "copy", "commit_stores": "store"}
InFlight = frozenset[tuple[str, Stmt, int]]
"""(kind of work, the statement that started it, groups closed since) for all that may be unfinished."""


def gemm_operands(op: ops.Gemm) -> tuple[Buffer, ...]:
    return op.a.buffer, op.b.buffer, op.c.buffer


def settle_gemms(items: list[Stmt]) -> list[Stmt]:
    """A gemm runs in the background only on the program's own buffers; otherwise its group is empty."""
    result: list[Stmt] = []
    for stmt in items:
        op = ops.tile_op(result[-1]) if result else None
        if ir.call_name(stmt) != "gemm_started":
            result.append(stmt)
        elif not (isinstance(op, ops.Gemm) and op.is_async and op.plan.asynchronous):
            result.append(device("commit_gemms", span=stmt.span))
        elif set(gemm_operands(op)) != set(ir.call_attrs(stmt.value)["operands"]):
            result[-1] = op.replace(is_async=False).to_stmt()
    return result


def _started(stmt: Stmt) -> tuple[str, bool] | None:
    """The kind of work that `stmt` starts, and whether it closes a group as well."""
    op = ops.tile_op(stmt)
    if isinstance(op, ops.Gemm) and op.is_async and op.plan.asynchronous:
        return "gemm", True
    if isinstance(op, MatrixInstruction):
        return "gemm", False
    if isinstance(op, BulkCopy | BoxCopy) and not op.is_load:
        return "store", isinstance(op, BulkCopy)
    loops = walk.substatements(stmt) if is_parallel(stmt) else [stmt]
    return ("copy", False) if any(map(is_async_copy, loops)) else None


class WaitResolver:
    def __init__(self, kernel: Kernel, has_engines: bool) -> None:
        self.kernel, self.has_engines = kernel, has_engines
        self.order = {stmt: place for place, stmt in enumerate(walk.substatements(kernel.body))}
        counts = (ir.call_attrs(stmt.value)["pending"] for stmt in self.order if ir.call_name(stmt) in _WAITS)
        self.oldest = max(counts, default=0) + 1
        self.finished: dict[Stmt, set[Stmt]] = defaultdict(set)
        self.jumps: set[tuple[str, Stmt, int]] = set()

    def run(self) -> None:
        self.flow(self.kernel.body, frozenset())
        self.kernel.body = self.rewrite(self.kernel.body, self.kernel.all_threads)

    def after_commit(self, in_flight: InFlight, work: str) -> InFlight:
        return frozenset((kind, stmt, min(age + (kind == work), self.oldest)) for kind, stmt, age in in_flight)

    def flow(self, stmt: Stmt, in_flight: InFlight) -> InFlight:
        kind, name, started = type(stmt), ir.call_name(stmt), _started(stmt)
        if started is not None:
            in_flight |= {(started[0], stmt, 0)}
            return self.after_commit(in_flight, started[0]) if started[1] else in_flight
        if name in _COMMITS:
            return self.after_commit(in_flight, _COMMITS[name])
        if name in _WAITS:
            attrs = ir.call_attrs(stmt.value)
            ended = {item for item in in_flight if item[0] == _WAITS[name] and item[2] > attrs["pending"]}
            self.finished[stmt] |= {item[1] for item in ended}
            return in_flight if attrs.get("only_reads") else in_flight - ended
        if kind in (ir.Break, ir.Continue):
            self.jumps |= in_flight
        if kind is ir.IfThenElse:
            otherwise = in_flight if stmt.else_case is None else self.flow(stmt.else_case, in_flight)
            return self.flow(stmt.then_case, in_flight) | otherwise
        if kind in (ir.For, ir.While):
            return in_flight if is_parallel(stmt) else self.loop(stmt, in_flight)
        before = in_flight
        for child in walk.children(stmt):
            in_flight = self.flow(child, in_flight)
        return in_flight | before if Group.match(stmt) else in_flight

    def loop(self, loop: Stmt, in_flight: InFlight) -> InFlight:
        outer, self.jumps = self.jumps, set()
        is_pipelined = type(loop) is ir.For and ir.attrs_of(loop).get("num_stages")
        nests = filter(is_parallel, walk.substatements(loop.body)) if is_pipelined else ()
        filled = {buffer for nest in nests for buffer in effects_of(nest).writes if ir.space_of(buffer) == ir.SHARED}
        while True:
            after = self.flow(loop.body, in_flight) | self.jumps
            gemms = {item for item in after if item[0] == "gemm"}
            # The compiler refills a pipelined loop's tiles, so their readers must end within the iteration.
            if any(effects_of(item[1]).reads & filled for item in gemms):
                self.finished[loop] |= {item[1] for item in gemms}
                after -= gemms
            if after <= in_flight:
                self.jumps = outer
                return in_flight
            in_flight |= after

    def ended_by(self, stmt: Stmt, work: str) -> tuple[Access, ...]:
        """Widened to whole buffers, as the indices may have changed since the work started."""
        found = {}
        for start in sorted(self.finished[stmt], key=self.order.__getitem__):
            for access in op.accesses() if (op := ops.tile_op(start)) else effects_of(start).accesses:
                if work != "copy" or (access.is_write and ir.space_of(access.buffer) == ir.SHARED):
                    whole = replace(access, region=Region.whole(access.buffer), indices=None, by_pointer=False)
                    found[access.buffer, access.is_write] = whole
        return tuple(found.values())

    def rewrite(self, root: Stmt, group: Group) -> Stmt:
        has_gemms = self.has_engines and group.start % WARP_GROUP == 0 and group.count % WARP_GROUP == 0
        # Only the program knows which of these threads run its own instructions.
        has_gemms = has_gemms or bool(ops.find(root, MatrixInstruction))

        def visit(stmt: Stmt) -> Any:
            name, span, inner = ir.call_name(stmt), stmt.span, Group.match(stmt)
            if inner is not None:
                return inner.run(self.rewrite(stmt.body, inner), span)
            if type(stmt) is ir.For and stmt in self.finished:
                drain = ops.Await("gemm", 0, self.ended_by(stmt, "gemm"), span=span).to_stmt()
                return walk.rebuild(stmt, bodies=[walk.ending_with(self.rewrite(stmt.body, group), [drain], True)])
            if name in ("commit_gemms", "open_gemms"):
                instruction = "wgmma_commit" if name == "commit_gemms" else "wgmma_fence"
                return device(instruction, span=span) if has_gemms else []
            if name == "commit_stores":
                return device("tma_store_commit", span=span) if self.has_engines else []
            if name not in _WAITS:
                return None
            work, attrs = _WAITS[name], ir.call_attrs(stmt.value)
            pending, only_reads = attrs["pending"], attrs.get("only_reads")
            finished = tuple(access for access in self.ended_by(stmt, work) if not (access.is_write and only_reads))
            wait = ops.Await(work, pending, finished, span=span).to_stmt()
            if work == "store" and self.has_engines:
                return [
                    device("tma_store_wait_read" if only_reads else "tma_store_wait", template=(pending,), span=span),
                    wait,
                ]
            return wait if work != "gemm" or has_gemms or finished else []

        return walk.rewrite_statements(root, visit)
