"""Choose a layout for every fragment, shared buffer and loop that indexes a fragment.

Needs copies and fills expanded to parallel loops. Gemms and the program's annotations fix some layouts, and a work list
propagates them through loops and reductions. When it runs dry, the largest undecided loop seeds a default. If uses then
conflict, the most costly of them are tried as the first seed, and the cheapest outcome is kept. The conflicts that
remain are left for `stage_fragments`.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from tilelang.cuda.analysis.contiguity import Contiguity
from tilelang.cuda.analysis.ownership import Use, fragment_uses, misfits, static_loops
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.layouts.costs import collective_cost, loop_cost, staging_cost, trip_counts
from tilelang.cuda.layouts.gemm_plan import describe_plan, plan_gemm
from tilelang.cuda.layouts.requested_layouts import drop_idle_warps, requested_layout
from tilelang.cuda.layouts.shared_layouts import SharedLayouts
from tilelang.errors import ResourceError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.limits import MAX_ELEMENTS_PER_THREAD, require_fitting_block, too_many_elements
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.ir.sorting import Sort
from tilelang.layout import FragmentLayout
from tilelang.layout.digits import pull_back
from tilelang.layout.spread import spread
from tilelang.transform.context import Context

_CHEAP_REGISTERS = 32
_MAX_REPLICATED = 128  # Elements. Per-thread code writes a larger fragment through shared memory.
_MAX_PEERS = 32
_MAX_RETRIES = 4


@dataclass(eq=False)
class _Loop:
    stmt: Stmt
    nest: Nest
    group: Group
    uses: list[Use]


def infer_layouts(kernel: Kernel, context: Context) -> None:
    require_fitting_block(kernel, context.machine.shared_bytes)
    drop_idle_warps(kernel, context)
    _Inference(kernel, context).run()


class _Inference:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context, self.layouts = kernel, context, kernel.layouts
        self.contiguity = Contiguity(kernel, context, kernel.facts())
        self.own_vectors = cache(lambda loop: self.contiguity.vectors([loop.nest]))
        self.counters = static_loops(kernel.body)
        self.trips = trip_counts(kernel.body)
        self.loops: list[_Loop] = []
        self.settled: dict[_Loop, FragmentLayout] = {}
        self.operations: list[tuple[Stmt, Any, Group]] = []
        self.homes: dict[Buffer, Group] = {}
        self.scalar_writers: dict[Buffer, set[Group]] = defaultdict(set)
        """The groups that write each fragment outside parallel loops."""
        self.scalar_reads: Counter[Buffer] = Counter()
        self.producers: dict[Buffer, ops.Reduce] = {}
        self.combined: dict[tuple[int, ...], set[int]] = defaultdict(set)
        """The dims along which tiles of each shape are reduced or scanned."""
        self.loops_by_shape: dict[tuple[int, ...], deque[_Loop]] = defaultdict(deque)
        self.users: dict[Buffer, list[Any]] = defaultdict(list)
        self.work: deque[Buffer] = deque()
        self.shared = SharedLayouts(kernel)

    def run(self) -> None:
        self.kernel.rewrite_in_groups(self.collect)
        self.fix_roots()
        plans = {stmt: self.plan(op, group) for stmt, op, group in self.operations if isinstance(op, ops.Gemm)}
        for loop in self.loops:
            if (layout := requested_layout(loop.nest, loop.group, self.kernel, self.context)) is not None:
                self.settle(loop, layout)
        self.propagate()
        best = self.search()
        self.layouts |= best.layouts
        for loop in self.loops:
            self.shared.suit(loop.nest, best.settled.get(loop), partial(self.own_vectors, loop))
        self.shared.complete()
        plans |= {loop.stmt: loop.nest.with_attrs(layout=layout).to_stmt() for loop, layout in best.settled.items()}
        self.kernel.body = walk.rewrite_statements(self.kernel.body, plans.get)

    def search(self) -> _Inference:
        best, leaders = self.solved([]), list[Any]()
        conflicts: dict[Any, int] = {loop: best.staging_cost(loop) for loop in self.loops if loop not in self.settled}
        for buffer in self.scalar_reads:
            if not self.is_decided(buffer) and math.prod(ir.shape_of(buffer)) <= _CHEAP_REGISTERS:
                conflicts[buffer] = best.scalar_cost(buffer)
        for seed in sorted(filter(conflicts.get, conflicts), key=conflicts.__getitem__, reverse=True)[:_MAX_RETRIES]:
            with contextlib.suppress(ResourceError):
                if (trial := self.solved([*leaders, seed])).total_cost < best.total_cost:
                    best, leaders = trial, [*leaders, seed]
        return best

    def solved(self, leaders: list[Any]) -> _Inference:
        """A copy with all layouts. The leaders are loops that are seeded first, and fragments to be replicated."""
        trial = copy.copy(self)
        trial.kernel, trial.settled, trial.work = self.kernel.copy(), dict(self.settled), deque()
        trial.layouts = trial.kernel.layouts
        trial.loops_by_shape = {shape: loops.copy() for shape, loops in self.loops_by_shape.items()}
        for seed in [*leaders, *sorted(self.loops, key=_precedence)]:
            if not isinstance(seed, _Loop):
                trial.replicate(seed)
            elif seed.uses and seed not in trial.settled:
                trial.seed(seed)
            trial.propagate()
        for buffer in sorted(self.homes, key=lambda buffer: buffer in self.producers):
            if buffer not in trial.layouts:
                trial.assign(buffer, spread(ir.shape_of(buffer), self.homes[buffer].count, {}))
                trial.propagate()
        return trial

    def is_decided(self, fragment: Buffer) -> bool:
        """Whether it has a layout, or will get that of a reduction."""
        return fragment in self.layouts or fragment in self.producers

    def replicate(self, fragment: Buffer) -> None:
        self.assign(fragment, FragmentLayout.replicated(ir.shape_of(fragment), self.homes[fragment].count))

    def staging_cost(self, loop: _Loop) -> int:
        staged = misfits(loop.nest, loop.uses, self.settled[loop], self.kernel) if loop.uses else ()
        return self.trips[loop.stmt] * sum(staging_cost(self.layouts[buffer]) for buffer in staged)

    def scalar_cost(self, fragment: Buffer) -> int:
        """Of the reads outside parallel loops, where every thread may ask for any element."""
        layout = self.layouts[fragment]
        return self.scalar_reads[fragment] * staging_cost(layout) * (layout.replicas < layout.threads)

    @cached_property
    def total_cost(self) -> int:
        """Roughly the instructions that a thread runs, with each statement weighed by how often it runs."""
        total = sum(map(self.scalar_cost, self.scalar_reads))
        for loop, layout in self.settled.items():
            total += self.trips[loop.stmt] * loop_cost(layout, self.own_vectors(loop)) + self.staging_cost(loop)
        for stmt, op, _ in self.operations:
            if isinstance(op, ops.Combining | Sort):
                total += collective_cost(self.layouts[op.src.buffer], op.dim) * self.trips[stmt]
        return total

    def borrowed_vectors(self, loop: _Loop) -> dict[int, int]:
        """For a loop that touches no memory, the vectors of a loop that loads or stores one of its fragments."""
        for use in loop.uses:
            for other in self.users[use.buffer][:_MAX_PEERS]:
                if not isinstance(other, _Loop):
                    continue
                for theirs in (theirs for theirs in other.uses if theirs.buffer.same_as(use.buffer)):
                    ours = {dim: var for var, dim in _unit_steps(use).items()}
                    for var, width in self.own_vectors(other).items():
                        if (dim := _unit_steps(theirs).get(var)) in ours:
                            return {ours[dim]: width}
        return {}

    def collect(self, stmt: Stmt, group: Group) -> Stmt | None:
        nest, op = Nest.match(stmt), ops.tile_op(stmt)
        accesses = (own_effects(stmt) if nest is None else effects_of(stmt)).accesses
        for access in (access for access in accesses if ir.space_of(access.buffer) == ir.FRAGMENT):
            size = math.prod(ir.shape_of(access.buffer))
            if size > MAX_ELEMENTS_PER_THREAD * group.count:
                raise too_many_elements(self.kernel, access.buffer, size // group.count)
            if nest is not None or access.region is not None:
                self.homes[access.buffer] = group
            elif not access.by_pointer:
                self.homes.setdefault(access.buffer, group)
                if access.is_write:
                    self.scalar_writers[access.buffer].add(group)
                elif ir.is_tile_fragment(access.buffer):
                    self.scalar_reads[access.buffer] += self.trips[stmt]
        if nest is not None:
            self.loops.append(loop := _Loop(stmt, nest, group, fragment_uses(nest, self.counters)))
            self.loops_by_shape[nest.extents] += [loop] if loop.uses else []
            for use in loop.uses:
                self.users[use.buffer].append(loop)
            return stmt
        if op is not None:
            self.operations.append((stmt, op, group))
            if isinstance(op, ops.Reduce):
                self.users[op.src.buffer].append(op)
                self.producers[op.dst.buffer] = op
            if isinstance(op, ops.Combining | Sort):
                self.combined[op.src.extents].add(op.dim)
        return None

    def assign(self, buffer: Buffer, layout: FragmentLayout) -> None:
        if buffer not in self.layouts:
            if layout.registers > MAX_ELEMENTS_PER_THREAD:
                raise too_many_elements(self.kernel, buffer, layout.registers)
            self.layouts[buffer] = layout
            self.work.append(buffer)

    def fix_roots(self) -> None:
        """Fragments that per-thread code writes in its own registers are replicated. Others keep a layout that fits."""
        uniformity, replicated = cache(lambda: Uniformity(self.kernel)), dict[Buffer, None]()
        for buffer, groups in self.scalar_writers.items():
            is_small = buffer not in uniformity().scattered and math.prod(ir.shape_of(buffer)) <= _MAX_REPLICATED
            if is_small or buffer in uniformity().private or groups != {self.homes[buffer]}:
                replicated[buffer] = None
        for buffer in [buffer for buffer in self.layouts if ir.space_of(buffer) != ir.SHARED]:
            fits = buffer in self.homes and getattr(self.layouts[buffer], "threads", 0) == self.homes[buffer].count
            if fits and buffer not in replicated:
                self.work.append(buffer)
            else:
                del self.layouts[buffer]
        for buffer in replicated:
            self.replicate(buffer)

    def plan(self, gemm: ops.Gemm, group: Group) -> Stmt:
        self.shared.prefer_swizzle(gemm.a.buffer, is_operand=True)
        self.shared.prefer_swizzle(gemm.b.buffer, is_operand=True)
        plan = plan_gemm(gemm, self.kernel, group, self.context)
        for decision in describe_plan(gemm.replace(plan=plan), self.kernel):
            self.context.decide(gemm.span, decision)
        self.assign(gemm.c.buffer, plan.c_layout)
        if gemm.a.space == ir.FRAGMENT:
            self.assign(gemm.a.buffer, plan.a_layout)
        return gemm.replace(plan=plan).to_stmt()

    def propagate(self) -> None:
        while self.work:
            for user in self.users[self.work.popleft()]:
                if isinstance(user, ops.Reduce):
                    self.assign(user.dst.buffer, self.layouts[user.src.buffer].without_dim(user.dim))
                elif user not in self.settled:
                    if options := self.candidates(user, [use for use in user.uses if use.is_one_to_one]):
                        self.settle(user, options[0])

    def candidates(self, loop: _Loop, uses: list[Use]) -> list[FragmentLayout]:
        """Loop layouts that suit one of the uses, those of written fragments first."""
        options = []
        for use in sorted(uses, key=lambda use: not use.is_write):
            known = self.layouts.get(use.buffer)
            if known is None or use.links is None or (known.replicas == known.threads > 1 and not use.is_write):
                continue
            layout: Any = known if use.is_identity else pull_back(known, use.links, loop.nest.extents)
            is_new = layout is not None and layout not in options
            if is_new and (use.is_identity or _is_compact(layout)) and use.fits(layout, known):
                options.append(layout)
        return options

    def settle(self, loop: _Loop, layout: FragmentLayout) -> None:
        self.settled[loop] = layout
        for use in sorted(loop.uses, key=lambda use: not use.is_write):
            if not self.is_decided(use.buffer):
                pushed = use.pushed(layout)
                if pushed is not None and _is_compact(pushed) and use.fits(layout, pushed):
                    self.assign(use.buffer, pushed)

    def unsettled_peers(self, shape: tuple[int, ...]) -> list[_Loop]:
        """The first loops of this shape that have no layout. It drops the others, so that none is passed twice."""
        loops, peers = self.loops_by_shape[shape], list[_Loop]()
        while loops and len(peers) < _MAX_PEERS:
            peers += [] if (loop := loops.popleft()) in self.settled else [loop]
        loops.extendleft(reversed(peers))
        return peers

    def seed(self, loop: _Loop) -> None:
        extents, threads = loop.nest.extents, loop.group.count
        for use in loop.uses:
            source = self.producers.get(use.buffer)
            if source is not None and use.buffer not in self.layouts:
                self.assign(source.src.buffer, spread(source.src.extents, threads, {}, [source.dim]))
                self.propagate()
        if loop in self.settled:
            return
        peers = self.unsettled_peers(extents)
        vectors = self.contiguity.vectors([peer.nest for peer in peers], [self.trips[peer.stmt] for peer in peers])
        vectors = vectors or self.borrowed_vectors(loop)
        default = spread(extents, threads, vectors, self.combined[extents])
        known = [use for use in loop.uses if use.buffer in self.layouts]
        options = [default, *self.candidates(loop, known)]
        self.settle(loop, min(options, key=lambda layout: len(misfits(loop.nest, known, layout, self.kernel))))


def _unit_steps(use: Use) -> dict[int, int]:
    """For each variable of the loop, the fragment's dim along which it takes steps of one."""
    links = (link for link in use.links or () if link.var_weight == link.dim_weight == 1)
    return {link.var: link.dim for link in links if link.dim is not None}


def _precedence(loop: _Loop) -> tuple[int, int]:
    """Loops fed by sub-tiles lead, in program order, so that the sources are laid out to suit them. Then by size."""
    rank = loop.nest.attrs.get("leads", 0)
    return -rank, -math.prod(loop.nest.extents) if loop.uses and not rank else 0


def _is_compact(layout: FragmentLayout) -> bool:
    """Whether it spends few registers on replicas. Otherwise shared memory is the cheaper way."""
    fair_share = -(-math.prod(layout.shape) // layout.threads)
    return layout.registers <= max(2 * _CHEAP_REGISTERS, 4 * fair_share)
