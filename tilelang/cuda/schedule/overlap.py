"""Keep the tensor cores busy from one iteration to the next, by giving the end of a loop's body a later stage.

What is delayed follows from the dependences. If nothing in the loop reads the gemms' results, only the releases of
their tiles are, as in a GEMM. Otherwise the last gemm is, with the waits for its tiles, as in attention:

    for k in range(n):            s = q @ K[0]; p = f(s)
        s = q @ K[k]              for k in range(1, n):
        p = f(s)                      s = q @ K[k]; o += p @ V[k - 1]      both run during the first part of f
        o += p @ V[k]                 p = f(s)
                                  o += p @ V[n - 1]

If a condition or a jump can skip the gemms, a scalar remembers the last iteration that ran them. Where it can, the
search for the next one goes between the two gemms, as all else in a step holds up the tensor cores.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import OVERHEAD_REGISTERS, RegisterFile, fragment_registers
from tilelang.cuda.arch import WARP_GROUP
from tilelang.cuda.expand.masks import split_where_unmasked
from tilelang.cuda.memory.shared_memory import dependences_of
from tilelang.cuda.schedule.loop_body import LoopBody
from tilelang.cuda.schedule.operand_waits import operand_fills, with_operand_waits
from tilelang.cuda.schedule.turns import FIRST_TURN_BARRIER, Turn
from tilelang.cuda.schedule.waits import are_chained, async_gemm, async_gemms, holds, overlaps_gemms, started
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel, Role
from tilelang.ir.nest import is_parallel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.channels import Acquire, ChannelOp, Release
from tilelang.transform.context import Context


def overlap_gemms(kernel: Kernel, context: Context) -> None:
    """Needs roles, channels and addresses. It awaits the gemms that cross a back edge; `place_waits` does the rest."""
    # Groups that take turns at a chain already hide each other's waits.
    if not (async_gemms(kernel.body) and overlaps_gemms(kernel, context)) or kernel.handed:
        return

    def visit(body: Stmt, role: Role | None) -> Any:
        stager = _Stager(kernel, context, role)
        body = stager.block(body)
        return [Turn("open").to_stmt(), body, Turn("close").to_stmt()] if stager.takes_turns else body

    kernel.rewrite_roles(visit)


def _is(stmt: Stmt, kind: Any) -> bool:
    return isinstance(ops.tile_op(stmt), kind)


def _leaves(stmt: Stmt) -> list[Stmt]:
    """The statements in it that are not control flow, and one for each condition."""
    if is_parallel(stmt) or not walk.children(stmt):
        return [stmt]
    return [*map(ir.Evaluate, walk.own_expressions(stmt)), *itertools.chain(*map(_leaves, walk.children(stmt)))]


class _Stager:
    def __init__(self, kernel: Kernel, context: Context, role: Role | None) -> None:
        self.kernel, self.context, self.role = kernel, context, role
        self.facts, self.dependences = kernel.facts(), dependences_of(kernel)
        self.groups, self.takes_turns = role.group.count // WARP_GROUP if role else 0, False

    def block(self, body: Stmt) -> Stmt:
        return ir.seq(self.hoisted(ir.statements(map(self.statement, ir.statements(body)))))

    def statement(self, stmt: Stmt) -> Any:
        if not holds(stmt, ops.Gemm):
            return stmt
        if type(stmt) is ir.For and async_gemms(stmt):
            body = LoopBody(stmt)
            staged = self.delay_releases(body) if self.is_recurrence(body) else self.delay_last_gemm(body)
            if not isinstance(staged, str):
                return ir.scoped("tl.staged", 0, staged)
            if ir.attrs_of(stmt).get("num_stages"):
                self.context.decline(stmt.span, "no gemm runs across iterations", staged)
        return walk.map_children(stmt, self.block)

    def hoisted(self, items: list[Stmt]) -> list[Stmt]:
        """Move each gemm, with the waits for its tiles, up over the arithmetic that it does not depend on."""
        result: list[Stmt] = []
        for stmt in items:
            moved = [stmt]
            while async_gemm(stmt) and result and _is(result[-1], Acquire):
                moved.insert(0, result.pop())
            place = len(result)
            while async_gemm(stmt) and place and not holds(result[place - 1], (ChannelOp, ops.Gemm)):
                if not all(self.dependences.commute(result[place - 1], item) for item in moved):
                    break
                place -= 1
            result[place:place] = moved
        return result

    def slots(self, op: ChannelOp) -> int:
        return self.kernel.stages[op.channel.buffers[0]]

    def runs(self, loop: Stmt) -> Expr:
        return ir.as_expr(self.facts.proves(loop.extent > 0) or loop.extent > 0)

    def is_recurrence(self, body: LoopBody) -> bool:
        """Whether no edge leaves or reaches the loop's gemms, but those of their channels, operands and sums."""
        gemms, fills = async_gemms(body.items), operand_fills(body.items, self.kernel)
        for gemm, other in itertools.product(gemms, (leaf for leaf in _leaves(body.loop.body) if leaf not in fills)):
            a, b = async_gemm(gemm), async_gemm(other)
            if not (_is(other, ChannelOp) or (a and b and are_chained(a, b))) and self.dependences.depends(other, gemm):
                if type(other) is not ir.Bind:  # A gemm has read its scalars once it is issued.
                    return False
        return True

    def delay_releases(self, body: LoopBody) -> list[Stmt] | str:
        loop, items, gemms = body.loop, with_operand_waits(body.items, self.kernel), async_gemms(body.items)
        read = effects_of(ir.seq(gemms)).reads
        own = [op for op in ops.find(loop, Release) if not read.isdisjoint(op.channel.buffers)]
        releases = [stmt for stmt in items if _is(stmt, Release) and ops.tile_op(stmt) in own]
        end = 1 + max(place for place, stmt in enumerate(items) if async_gemms(stmt) or stmt in set(releases))
        start = min(place for place, stmt in enumerate(items) if async_gemms(stmt))
        if len({op.channel for op in own}) != len(own) or len(releases) != len(own):
            return "a tile is filled twice in an iteration, or in an inner block"
        if any(map(walk.leaves_early, items[start:end])):
            return "the loop may end between its gemms"
        if any(self.slots(op) < 2 for op in own):
            return "their tiles have one stage"
        issue, groups = self.issued(ir.seq(stmt for stmt in items[:end] if stmt not in set(releases)))
        if groups is None:
            return "an inner loop has a run-time number of gemms"
        self.context.decide(loop.span, "gemms stay in flight across iterations")
        wait = ops.Await("gemm", groups, span=loop.span).to_stmt()
        finished = tuple(access for gemm in gemms for access in effects_of(gemm).accesses if access.region)
        # ptxas serialises the loop if it finds the sums' first values being computed on the way in.
        sums = tuple(access for access in finished if access.is_write)
        settle = ops.Await("gemm", 0, sums, span=loop.span).to_stmt()
        # In 13.0 it may also do so if they are read in the basic block of their last wait.
        drain = [ops.Await("gemm", 0, finished, span=loop.span).to_stmt(), ir.invoke("keep_order")]
        if body.always_runs or not releases:
            steady = body.with_items([issue, wait, ir.when(loop.loop_var > 0, releases), items[end:]])
            return [settle, steady, drain, ir.when(self.runs(loop), releases)]
        previous = self.kernel.scalar("previous", ir.dtype_of(loop.loop_var))
        owed = ir.when(previous >= 0, releases)
        steady = body.with_items([issue, wait, owed, ir.assign(previous, loop.loop_var), items[end:]])
        return [settle, ir.assign(previous, -1), steady, drain, owed]

    def issued(self, stmt: Stmt) -> tuple[Stmt, int | None]:
        """`stmt` with its gemms only started, and a count of groups that leaves all earlier gemms before them."""
        if async_gemm(stmt) or not async_gemms(stmt):
            return (started(stmt), 1) if async_gemm(stmt) else (stmt, 0)
        parts, counts = map(list, zip(*map(self.issued, walk.children(stmt)), strict=True))
        trips = ir.static(stmt.extent) if type(stmt) is ir.For else None if type(stmt) is ir.While else 1
        if None in counts or not trips or walk.leaves_early(getattr(stmt, "body", None)):
            return stmt, None
        if type(stmt) is not ir.IfThenElse:
            return walk.rebuild(stmt, bodies=parts), min(sum(counts) * trips, 7)
        # A side without gemms waits for all, after which any count is right.
        drain = ops.Await("gemm", 0, span=stmt.span).to_stmt()
        sides = itertools.zip_longest(parts, [*counts, 0][:2])
        bodies = [part if count else [part, drain] for part, count in sides]
        return walk.rebuild(stmt, bodies=bodies), min(filter(None, counts))

    def delay_last_gemm(self, body: LoopBody) -> list[Stmt] | str:
        loop, items = body.loop, body.items
        places = [place for place, stmt in enumerate(items) if async_gemm(stmt)]
        if len(places) < 2 or self.role is None:
            return "the threads refill or read its tiles in the same iteration"
        if any(holds(stmt, (ops.Gemm, ChannelOp)) and walk.children(stmt) for stmt in items):
            return "some of the gemms or tiles are in inner blocks"

        def past(place: int, step: int, kind: type) -> int:
            while 0 <= place + step < len(items) and _is(items[place + step], kind):
                place += step
            return place

        jumps = [place for place, stmt in enumerate(items) if walk.leaves_early(stmt)]
        start = max((place + 1 for place in jumps if place < places[0]), default=0)
        end = min((place for place in jumps if place > places[0]), default=len(items))
        head_end, tail_start = past(places[-2], 1, Release) + 1, past(places[-1], -1, Acquire)
        tail_end = past(places[-1], 1, Release) + 1
        head, tail, trailing = items[start:head_end], items[tail_start:tail_end], items[tail_end:end]
        middle, around = items[head_end:tail_start] + trailing, [*body.around, *items[:start], *items[end:]]
        if end < tail_end or ops.find(ir.seq(around), ChannelOp):
            return "the loop may end between its gemms"
        if not middle or not all(async_gemm(stmt) or _is(stmt, ChannelOp) for stmt in items[places[0] : head_end]):
            return "the arithmetic is not all between the last two gemms"
        # The late gemm must find its tiles in the slots that were current in its own iteration.
        passed = [*head, *trailing, *around, *(stmt for stmt in middle if _is(stmt, ChannelOp))]
        if walk.variables(*tail) & walk.defined_variables(loop.body) or any(
            self.dependences.depends(a, b) for a, b in itertools.product(tail, passed)
        ):
            return "the next iteration needs the last gemm's result or operands"
        if self.could_starve(head, middle, tail):
            return "a tile has one stage, or is filled twice in an iteration"
        registers = RegisterFile(self.context.machine, self.role.group.count)
        if fragment_registers(self.kernel, loop) + OVERHEAD_REGISTERS // 2 > registers.most():
            return "both gemms' fragments would not fit in the registers"
        early, late = self.dependences.partition(tail, middle)
        how = "after the next iteration's first, and warp groups take turns to issue them"
        how = how if self.may_take_turns(middle) else "during the next iteration's arithmetic"
        self.context.decide(loop.span, f"the last gemm runs {how}")

        def at(iteration: Expr, stmts: list[Stmt]) -> Stmt:
            return walk.substitute(walk.with_fresh_variables(ir.seq(stmts)), {loop.loop_var: iteration})

        def step(previous: Expr | None, hidden: Sequence[Stmt] = ()) -> list[Stmt]:
            delayed = [] if previous is None else ir.statements(at(previous, tail))
            return [*self.in_turn([*head, *hidden, *delayed], middle), *early, *late]

        var = loop.loop_var
        if body.always_runs:
            rest = walk.rebuild(loop, [loop.extent - 1], [at(var + 1, step(var - 1))])
            if not self.context.on(PassConfigKey.TL_DISABLE_MASK_SPECIALIZATION):
                rest = split_where_unmasked(rest, self.facts)
            stages = [at(0, step(None)), rest if ir.static(loop.extent) != 1 else None, at(loop.extent - 1, tail)]
            return [ir.when(self.runs(loop), stages, span=loop.span)]
        previous = self.kernel.scalar("previous", ir.dtype_of(loop.loop_var))

        def noted(is_first: bool, search: Sequence[Stmt] = ()) -> list[Stmt]:
            return [*step(None if is_first else previous, search), ir.assign(previous, var)]

        control = body.with_items(items[:start])
        only_steers = not (effects_of(control).writes or effects_of(control).kinds or items[end:]) and body.is_last
        if only_steers and not self.dependences.depends(control, ir.seq(items[start:])):
            loops = body.searching(self.kernel, items[:start], noted)
        else:
            loops = body.peeled(self.kernel, previous, lambda is_first: [items[:start], noted(is_first), items[end:]])
        return [ir.assign(previous, -1), *loops, ir.when(previous >= 0, at(previous, tail))]

    def could_starve(self, head: list[Stmt], middle: list[Stmt], tail: list[Stmt]) -> bool:
        """Whether a tile could be awaited while the producer is stuck on a slot that is released later."""
        early, between, late = (ops.find(ir.seq(part), Acquire) for part in (head, middle, tail))
        channels = [op.channel for op in (*early, *between, *late)]
        # A refill needs a release from the same iteration, which turns and late arithmetic put off.
        is_stuck = any(self.slots(op) == 1 and op.order < awaited.order for op in late for awaited in early)
        return is_stuck or len(set(channels)) != len(channels)

    def may_take_turns(self, arithmetic: list[Stmt]) -> bool:
        is_private = all(ir.space_of(item) in (ir.FRAGMENT, ir.LOCAL) for item in effects_of(ir.seq(arithmetic)).writes)
        return self.groups > 1 and is_private and not self.context.on(PassConfigKey.TL_DISABLE_PING_PONG)

    def in_turn(self, issue: list[Stmt], arithmetic: list[Stmt]) -> list[Stmt]:
        if not self.may_take_turns(arithmetic):
            return issue
        self.takes_turns = True
        self.kernel.named_barriers |= {FIRST_TURN_BARRIER + group for group in range(self.groups)}
        places = [place for place, stmt in enumerate(issue) if async_gemm(stmt)]
        first, last = places[0], places[-1] + 1
        guarded = tuple(access for access in effects_of(ir.seq(async_gemms(issue))).accesses if access.asynchronous)
        take, give = Turn("take", guarded).to_stmt(), Turn("pass").to_stmt()
        return [*issue[:first], take, *issue[first:last], give, *issue[last:]]
