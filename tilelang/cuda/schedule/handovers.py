"""Stages for a pipelined loop in which one group of threads hands tiles to another through the program's own barriers.

    for k in T.Pipelined(n, num_stages=2):
        with T.ws(1):  wait(free, (k + 1) % 2);  tma_copy(..., tile, full);  arrive(full)
        with T.ws(0):  wait(full, k % 2);  use(tile);  arrive(free)

The tiles and both barriers get slots. Iteration k takes slot `k % slots`, in its phase `k // slots`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilelang.config import PassConfigKey
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.explicit import BulkCopy, mbarrier_of
from tilelang.ir.facts import Facts
from tilelang.ir.intrinsics import Effect
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.transform.channels import in_slot
from tilelang.transform.context import Context

_ENDS = ["mbarrier_wait", "mbarrier_arrive"]


@dataclass(frozen=True, eq=False)
class _Side:
    """A group's part of an iteration: a wait, its work, and an arrival."""

    group: Group
    wait: Stmt
    work: list[Stmt]
    arrival: Stmt

    @staticmethod
    def match(stmt: Stmt) -> _Side | None:
        group = Group.match(stmt)
        items = ir.statements(stmt.body) if group else []
        if group is None or [ir.call_name(item) for item in items[:1] + items[-1:]] != _ENDS:
            return None
        return _Side(group, items[0], items[1:-1], items[-1])

    def lags(self, loop: Stmt, facts: Facts) -> int | None:
        """1 if it waits for the other side's last iteration, and 0 if for the same one."""
        parity = self.wait.value.args[1]
        return next((lag for lag in (0, 1) if facts.proves(ir.equals(parity, (loop.loop_var + lag) % 2))), None)


@dataclass(frozen=True, eq=False)
class Handover:
    loop: Stmt
    buffers: tuple[Buffer, ...]
    """The tiles and the two barriers."""
    lags: dict[Stmt, int]

    @property
    def stages(self) -> int:
        return int(ir.attrs_of(self.loop)["num_stages"])

    def apply(self, kernel: Kernel, context: Context) -> None:
        """Needs the slots that the budget gave."""
        var, slots = self.loop.loop_var, kernel.stages[self.buffers[0]]
        context.decide(self.loop.span, f"tiles and barriers: {slots} stages")

        def visit(stmt: Stmt) -> Stmt | None:
            if stmt not in self.lags:
                return None
            parity = ir.cast((var // slots + self.lags[stmt]) % 2, ir.dtype_of(stmt.value.args[1]))
            return ir.Evaluate(walk.with_operands(stmt.value, [stmt.value.args[0], parity]), stmt.span)

        def side(stmt: Stmt) -> Stmt:
            return walk.rebuild(
                stmt, bodies=[in_slot(self.buffers, var % slots, walk.rewrite_statements(stmt.body, visit))]
            )

        staged = walk.rebuild(self.loop, bodies=[[side(stmt) for stmt in ir.statements(self.loop.body)]])
        kernel.body = walk.rewrite_statements(kernel.body, {self.loop: staged}.get)


def handovers(kernel: Kernel, context: Context) -> Iterator[Handover]:
    """The loops whose loading group may run ahead without anything else in the program seeing it."""
    items = ir.statements(kernel.body)
    for place, loop in enumerate(items):
        if type(loop) is not ir.For or ir.attrs_of(loop).get("num_stages", 0) < 2 or walk.leaves_early(loop.body):
            continue
        sides = [_Side.match(stmt) for stmt in ir.statements(loop.body)]
        if len(sides) != 2 or None in sides or context.on(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC):
            continue
        found = _handover(kernel, loop, [side for side in sides if side], items[:place], items[place + 1 :])
        if found is None:
            context.decline(loop.span, "one stage", "the groups do more than pass whole tiles through two barriers")
        else:
            yield found


def _handover(kernel: Kernel, loop: Stmt, sides: list[_Side], before: list[Stmt], after: list[Stmt]) -> Handover | None:
    facts = kernel.facts()
    by_lag = {side.lags(loop, facts): side for side in sides}
    if by_lag.keys() != {0, 1}:
        return None
    user, loader = by_lag[0], by_lag[1]
    full, free = (mbarrier_of(side.arrival).source for side in (loader, user))
    loads = [ops.tile_op(stmt) for stmt in loader.work if type(stmt) is not ir.Bind]
    copies = [op for op in loads if isinstance(op, BulkCopy) and op.is_load and not op.cluster_mask]
    tiles = {op.tile.buffer for op in copies if op.tile.is_whole and op.barrier.args[0].source.same_as(full)}
    buffers, using = (*(op.tile.buffer for op in copies), full, free), effects_of(ir.seq(user.work))
    written = kernel.storages(effects_of(kernel.body).writes)
    others = {item for item in effects_of(loop).touched - set(buffers) if kernel.storage(item) in written}
    later_groups = (Group.match(stmt) for stmt in walk.substatements(ir.seq(after)))
    is_closed = (
        all(mbarrier_of(side.wait).source.same_as(own) for side, own in ((user, full), (loader, free)))
        and [kernel.arrive_counts[item] for item in (full, free)] == [(loader.group.count,), (user.group.count,)]
        and len(tiles) == len(loads)
        and not any(map(kernel.has_views, buffers))
        and effects_of(ir.seq(before, after)).touched.isdisjoint(buffers)
        and using.writes.isdisjoint(buffers)
        and not using.has(~Effect.MEMORY)
    )
    # The waits order nothing else: the groups share no other data, and the loading one does nothing more by itself.
    is_alone = (
        all(ir.space_of(item) in (ir.FRAGMENT, ir.LOCAL) for item in others)
        and others.isdisjoint(effects_of(ir.seq(loader.work)).touched)
        and not any(group and group.meets(loader.group) for group in later_groups)
        and not effects_of(ir.seq(after)).has(Effect.FOREIGN | Effect.MBARRIER | Effect.NAMED_BARRIER)
    )
    is_apart = not full.same_as(free) and not user.group.meets(loader.group)
    return Handover(loop, buffers, {user.wait: 0, loader.wait: 1}) if is_closed and is_alone and is_apart else None
