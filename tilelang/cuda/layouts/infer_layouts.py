"""Choose a layout for every fragment, shared buffer and loop that indexes a fragment.

Needs copies and fills expanded to parallel loops. Gemms and the program's annotations fix some layouts, and a work list
propagates them through loops and reductions. When it runs dry, the largest undecided loop seeds a default. If uses then
conflict, the most costly of them are tried as the first seed, and the cheapest outcome is kept. The conflicts that
remain are left for `stage_fragments`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from functools import partial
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
_Snapshot = tuple[dict[Buffer, Any], list[FragmentLayout | None]]


@dataclass(eq=False)
class _Loop:
    stmt: Stmt
    nest: Nest
    group: Group
    uses: list[Use]
    layout: FragmentLayout | None = None
    vectors: dict[int, int] | None = None


def infer_layouts(kernel: Kernel, context: Context) -> None:
    require_fitting_block(kernel, context.machine.shared_bytes)
    drop_idle_warps(kernel, context)
    _Inference(kernel, context).run()


class _Inference:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel = kernel
        self.context = context
        self.layouts = kernel.layouts
        self.contiguity = Contiguity(kernel, context, kernel.facts())
        self.counters = static_loops(kernel.body)
        self.trips = trip_counts(kernel.body)
        self.loops: dict[Stmt, _Loop] = {}
        self.operations: list[tuple[Stmt, Any, Group]] = []
        self.homes: dict[Buffer, Group] = {}
        self.scalar_writers: dict[Buffer, set[Group]] = defaultdict(set)
        """The groups that write each fragment outside parallel loops."""
        self.scalar_reads: Counter[Buffer] = Counter()
        self.producers: dict[Buffer, ops.Reduce] = {}
        self.combined: dict[tuple[int, ...], set[int]] = defaultdict(set)
        """The dims along which tiles of each shape are reduced or scanned."""
        self.undecided: dict[tuple[int, ...], dict[_Loop, None]] = defaultdict(dict)
        self.users: dict[Buffer, list[Any]] = defaultdict(list)
        self.work: deque[Buffer] = deque()
        self.shared = SharedLayouts(kernel)

    def run(self) -> None:
        self.kernel.rewrite_in_groups(self.collect)
        self.fix_roots()
        plans = {stmt: self.plan(op, group) for stmt, op, group in self.operations if isinstance(op, ops.Gemm)}
        for loop in self.loops.values():
            if (layout := requested_layout(loop.nest, loop.group, self.kernel, self.context)) is not None:
                self.settle(loop, layout)
        self.propagate()
        self.search()
        for loop in self.loops.values():
            self.shared.suit(loop.nest, loop.layout, partial(self.own_vectors, loop))
        self.shared.complete()
        for loop in self.loops.values():
            plans[loop.stmt] = loop.nest.with_notes(layout=loop.layout).to_stmt() if loop.layout else loop.stmt
        self.kernel.body = walk.rewrite_statements(self.kernel.body, plans.get)

    def search(self) -> None:
        fixed, loops = self.snapshot(), [loop for loop in self.loops.values() if loop.layout is None]
        fragments = [buffer for buffer in self.scalar_reads if not self.is_decided(buffer)]
        self.solve([])
        conflicts: dict[Any, int] = {loop: self.staging_cost(loop) for loop in loops}
        for buffer in fragments:
            conflicts[buffer] = self.scalar_cost(buffer) * (math.prod(ir.shape_of(buffer)) <= _CHEAP_REGISTERS)
        seeds = sorted(filter(conflicts.get, conflicts), key=conflicts.__getitem__, reverse=True)[:_MAX_RETRIES]
        if not seeds:
            return
        leaders: list[Any] = []
        least, best = self.total_cost(), self.snapshot()
        for seed in seeds:
            self.restore(fixed)
            with contextlib.suppress(ResourceError):
                self.solve([*leaders, seed])
                if (cost := self.total_cost()) < least:
                    least, best, leaders = cost, self.snapshot(), [*leaders, seed]
        self.restore(best)

    def solve(self, leaders: list[Any]) -> None:
        """The leaders are loops that are seeded first, and fragments that every thread is to hold whole."""
        for seed in [*leaders, *sorted(self.loops.values(), key=_precedence)]:
            if not isinstance(seed, _Loop):
                self.replicate(seed)
            elif seed.uses and seed.layout is None:
                self.seed(seed)
            self.propagate()
        for buffer in sorted(self.homes, key=lambda buffer: buffer in self.producers):
            if buffer not in self.layouts:
                self.assign(buffer, spread(ir.shape_of(buffer), self.homes[buffer].count, {}))
                self.propagate()

    def is_decided(self, fragment: Buffer) -> bool:
        """Whether it has a layout, or will get that of a reduction."""
        return fragment in self.layouts or fragment in self.producers

    def replicate(self, fragment: Buffer) -> None:
        self.assign(fragment, FragmentLayout.replicated(ir.shape_of(fragment), self.homes[fragment].count))

    def snapshot(self) -> _Snapshot:
        return dict(self.layouts), [loop.layout for loop in self.loops.values()]

    def restore(self, snapshot: _Snapshot) -> None:
        self.work.clear()
        self.layouts.clear()
        self.layouts.update(snapshot[0])
        for loop, layout in zip(self.loops.values(), snapshot[1], strict=True):
            loop.layout = layout
            if layout is None and loop.uses:
                self.undecided[loop.nest.extents][loop] = None

    def staging_cost(self, loop: _Loop) -> int:
        staged = misfits(loop.nest, loop.uses, loop.layout, self.kernel) if loop.layout else ()
        return self.trips[loop.stmt] * sum(staging_cost(self.layouts[buffer]) for buffer in staged)

    def scalar_cost(self, fragment: Buffer) -> int:
        """Of the reads outside parallel loops, where every thread may ask for any element."""
        layout = self.layouts[fragment]
        return self.scalar_reads[fragment] * staging_cost(layout) * (layout.replicas < layout.threads)

    def total_cost(self) -> int:
        """Roughly the instructions that a thread runs, with each statement weighed by how often it runs."""
        total = sum(map(self.scalar_cost, self.scalar_reads))
        for loop in self.loops.values():
            if loop.layout is not None:
                total += self.trips[loop.stmt] * loop_cost(loop.layout, self.own_vectors(loop))
                total += self.staging_cost(loop)
        for stmt, op, _ in self.operations:
            if isinstance(op, ops.Combining | Sort):
                total += collective_cost(self.layouts[op.src.buffer], op.dim) * self.trips[stmt]
        return total

    def own_vectors(self, loop: _Loop) -> dict[int, int]:
        if loop.vectors is None:
            loop.vectors = self.contiguity.vectors([loop.nest])
        return loop.vectors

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
            self.loops[stmt] = loop = _Loop(stmt, nest, group, fragment_uses(nest, self.counters))
            for use in loop.uses:
                self.users[use.buffer].append(loop)
                self.undecided[nest.extents][loop] = None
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
        uniformity, replicated = Uniformity(self.kernel) if self.scalar_writers else None, dict[Buffer, None]()
        for buffer, groups in self.scalar_writers.items():
            assert uniformity is not None
            is_small = buffer not in uniformity.scattered and math.prod(ir.shape_of(buffer)) <= _MAX_REPLICATED
            if is_small or buffer in uniformity.private or groups != {self.homes[buffer]}:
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
        plan = plan_gemm(self.context.machine, gemm, self.kernel, group, self.context.config)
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
                elif user.layout is None:
                    options = self.candidates(user, [use for use in user.uses if use.is_one_to_one])
                    if options:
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
        loop.layout = layout
        self.undecided[loop.nest.extents].pop(loop, None)
        for use in sorted(loop.uses, key=lambda use: not use.is_write):
            if not self.is_decided(use.buffer):
                pushed = use.pushed(layout)
                if pushed is not None and _is_compact(pushed) and use.fits(layout, pushed):
                    self.assign(use.buffer, pushed)

    def seed(self, loop: _Loop) -> None:
        extents, threads = loop.nest.extents, loop.group.count
        for use in loop.uses:
            source = self.producers.get(use.buffer)
            if source is not None and use.buffer not in self.layouts:
                self.assign(source.src.buffer, spread(source.src.extents, threads, {}, [source.dim]))
                self.propagate()
        if loop.layout is not None:
            return
        peers = list(itertools.islice(self.undecided[extents], _MAX_PEERS))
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
    rank = loop.nest.notes.get("leads", 0)
    return -rank, -math.prod(loop.nest.extents) if loop.uses and not rank else 0


def _is_compact(layout: FragmentLayout) -> bool:
    """Whether it spends few registers on replicas. Otherwise shared memory is the cheaper way."""
    fair_share = -(-math.prod(layout.shape) // layout.threads)
    return layout.registers <= max(2 * _CHEAP_REGISTERS, 4 * fair_share)
