"""Reductions and scans of fragments: in registers, then by shuffles, then through shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tilelang.cuda.arch import WARP
from tilelang.cuda.lower.digit_levels import is_first_thread, levels_of, shuffle
from tilelang.cuda.lower.partition import is_inside, over_modes, register_modes
from tilelang.cuda.lower.sorting import scratch_size
from tilelang.cuda.lowering import Lowering, device, fill, unrolled
from tilelang.cuda.memory.barriers import can_synchronise
from tilelang.cuda.memory.lock_step import group_barrier
from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region
from tilelang.ir.sorting import Sort
from tilelang.layout import FragmentLayout, Mode, SharedLayout
from tilelang.transform.context import Context

_WARP_REDUCTIONS = ("sum", "max", "min")
_MANY_SUMS, _MANY_STEPS = 8, 3


def _compact(index: Expr, dropped: Sequence[Mode]) -> Expr:
    """A thread's or a register's index without the dropped digits."""
    for mode in sorted(dropped, key=lambda mode: -mode.stride):
        index = index // (mode.stride * mode.size) * mode.stride + index % mode.stride
    return index


def _table_size(op: ops.Combining, layout: FragmentLayout, group: Group) -> int:
    """Each level in shared memory has a table of what is left of the tile. If the terms commute, one table does."""
    levels, commutes = levels_of(layout, op.dim, group), isinstance(op, ops.Reduce) and op.combine is None
    sizes, left = [], layout.registers * layout.threads
    for kind, mode in sorted(levels, key=lambda level: commutes and level[0] == "shared"):
        sizes += [left] if kind == "shared" else []
        left //= mode.size
    return sum(sizes[:1] if commutes else sizes)


def allocate_scratch(kernel: Kernel, context: Context) -> None:
    def visit(op: Any, group: Group) -> Stmt | None:
        if getattr(op, "is_per_thread", False):
            return None
        source, dtype = kernel.layouts[op.src.buffer], (op.src if isinstance(op, Sort) else op.dst).dtype
        size = scratch_size(op, source, group) if isinstance(op, Sort) else _table_size(op, source, group)
        way = "across warps through shared memory" if size else "in registers and shuffles"
        context.decide(op.span, f"{op.name}: {way}")
        if not size:
            return None
        if group != kernel.all_threads and not can_synchronise(group):
            last = group.start + group.count - 1
            message = f"Threads {group.start} to {last} cannot reduce, scan or sort on their own"
            hint = "Select whole warps, or the whole block: here, and wherever a tile operation uses these fragments."
            raise UnsupportedError(message, ir.location_of(op.span), hint)
        layout = SharedLayout((size,), dtypes.bits(dtype))
        return op.replace(scratch=Region.whole(kernel.allocate("scratch", (size,), dtype, ir.SHARED, layout))).to_stmt()

    kernel.rewrite_ops(ops.Combining | Sort, visit)


def _result_register(op: ops.Scan | ops.Reduce, at: Lowering, register: Expr) -> Expr:
    """Of the element to which a register of the source is reduced."""
    kept = [index for dim, index in enumerate(at.kernel.layouts[op.src.buffer].element(0, register)) if dim != op.dim]
    return at.kernel.layouts[op.dst.buffer].register_of(kept or [0])


def lower_reduce(op: ops.Reduce, at: Lowering) -> list[Stmt]:
    if op.combine is not None:
        return _Scan(op, at).reduce()
    source, values, sums = at.kernel.layouts[op.src.buffer], at.registers[op.src.buffer], at.registers[op.dst.buffer]
    kind, dtype, span, thread = op.kind.removeprefix("abs"), op.dst.dtype, op.span, at.thread
    neutral, levels = ops.identity(kind, dtype), levels_of(source, op.dim, at.group)
    shuffled, distant = ([mode for crossing, mode in levels if crossing == how] for how in ("shuffle", "shared"))

    def add(register: Expr, value: Expr) -> Stmt:
        return ir.store(sums, [register], ops.accumulate(kind, ir.load(sums, [register]), value), span)

    def each(body: Any) -> Stmt:
        return unrolled(ir.shape_of(sums)[0], body, span)

    def gather(register: Expr) -> Stmt:
        value = op.term(ir.load(values, [register]))
        exists = is_inside(source, source.element(thread, register))
        return add(_result_register(op, at, register), ir.choose(exists, value, neutral))

    stmts = [fill(sums, lambda _: neutral, span), over_modes(register_modes(source), gather, span)]
    if op.is_per_thread:
        return stmts
    if kind in _WARP_REDUCTIONS and dtype in ("int32", "uint32") and math.prod(mode.size for mode in shuffled) == WARP:
        stmts.append(fill(sums, lambda r: ir.call(f"warp_{kind}", [ir.load(sums, [r])], dtype), span))
    else:
        distances = [mode.stride << bit for mode in shuffled for bit in range(mode.size.bit_length() - 1)]
        stmts += _across_lanes(kind, sums, distances, at, span)
    if op.scratch is None:
        return stmts
    table, width = op.scratch.buffer, source.threads // math.prod(mode.size for mode in shuffled)
    first = thread - sum(mode.digit(thread, source.threads) * mode.stride for mode in distant)

    def cell(register: Expr, owner: Expr) -> list[Expr]:
        return [register * width + _compact(owner, shuffled)]

    def collect(register: Expr) -> list[Stmt]:
        parts = over_modes(distant, lambda other: add(register, ir.load(table, cell(register, first + other))), span)
        return [ir.store(sums, [register], neutral, span), parts]

    publish = each(lambda register: ir.store(table, cell(register, thread), ir.load(sums, [register]), span))
    stmts.append(ir.when(is_first_thread(thread, shuffled, source.threads), publish, span=span))
    return [*stmts, group_barrier(span), each(collect)]


def _across_lanes(kind: str, sums: Buffer, distances: list[int], at: Lowering, span: ir.Span) -> list[Stmt]:
    """A butterfly. Of many sums, a lane keeps only half at each step, and fetches the finished ones at the end."""
    stmts, dtype = [], ir.dtype_of(sums)
    total = count = ir.shape_of(sums)[0]
    halved: list[int] = []

    def step(distance: int, gap: int, register: Expr) -> Stmt:
        sides, is_upper = [ir.load(sums, [register + gap]), ir.load(sums, [register])], at.lane // distance % 2 > 0
        kept, sent = (ir.pure("pick", [is_upper, *pair], dtype) if gap else pair[0] for pair in (sides, sides[::-1]))
        return ir.store(sums, [register], ops.accumulate(kind, kept, shuffle("shuffle_xor", sent, distance)), span)

    def fetch(number: Expr) -> Stmt:
        register = total - 1 - number  # The lowest registers are the sources, so they come last.
        moves = (
            (register // (total >> bit) % 2 - at.lane // distance % 2) * distance
            for bit, distance in enumerate(halved, 1)
        )
        finished = shuffle("shuffle", ir.load(sums, [register % count]), at.lane + sum(moves))
        return ir.store(sums, [register], finished, span)

    for distance in distances:
        gap = count // 2 if count % 2 == 0 and total >= _MANY_SUMS and len(distances) >= _MANY_STEPS else 0
        count -= gap
        halved += [distance] if gap else []
        stmts.append(unrolled(count, partial(step, distance, gap), span))
    return [*stmts, unrolled(total, fetch, span)] if halved else stmts


def lower_scan(op: ops.Scan, at: Lowering) -> list[Stmt]:
    up, down = _Scan(op, at, op.reverse).sweeps(op.exclusive)
    return up + down[::-1]


class _Scan:
    """Going up the digits, each level finds what precedes a part within its group, and the group's total.

    Going down, these prefixes are combined, and finally added to the elements. A reduction by a function that need
    not commute is the way up alone.
    """

    def __init__(self, op: ops.Scan | ops.Reduce, at: Lowering, reverse: bool = False) -> None:
        self.op, self.at, self.span, self.reverse = op, at, op.span, reverse
        self.layout: FragmentLayout = at.kernel.layouts[op.src.buffer]
        self.neutral = op.neutral(op.dst.dtype)
        self.totals = self.array("totals")
        self.free = register_modes(self.layout)
        """The register digits that have not been crossed yet."""
        self.crossed: list[Mode] = []
        self.table_start = 0

    def array(self, name: str) -> Buffer:
        return self.at.kernel.allocate(name, (self.layout.registers,), self.op.dst.dtype, ir.LOCAL)

    def set(self, array: Buffer, register: Expr, value: Expr) -> Stmt:
        return ir.store(array, [register], value, self.span)

    def append(self, array: Buffer, register: Expr, value: Expr) -> Stmt:
        return self.set(array, register, self.op.combined(ir.load(array, [register]), value))

    def rank(self, digit: Expr, mode: Mode) -> Expr:
        """A digit's place in the scan's direction. This is its own inverse."""
        return mode.size - 1 - digit if self.reverse else digit

    def reduce(self) -> list[Stmt]:
        def keep(register: Expr) -> Stmt:
            place = _result_register(self.op, self.at, register)
            return self.set(self.at.registers[self.op.dst.buffer], place, ir.load(self.totals, [register]))

        return [*self.sweeps(False)[0], over_modes(self.free, keep, self.span)]

    def sweeps(self, is_exclusive: bool) -> tuple[list[Stmt], list[Stmt]]:
        values, span, layout = self.at.registers[self.op.src.buffer], self.span, self.layout

        def start(register: Expr) -> Stmt:
            inside = is_inside(layout, layout.element(self.at.thread, register))
            return self.set(self.totals, register, ir.choose(inside, ir.load(values, [register]), self.neutral))

        up = [over_modes(self.free, start, span)]
        up += [over_modes(self.free, self.check_laws, span)] if self.op.field_types else []
        down: list[Stmt] = []
        below, below_free, below_mode = values, list(self.free), None
        for kind, mode in levels_of(layout, self.op.dim, self.at.group):
            prefix, free = self.array("prefix"), list(self.free)
            # A lowest prefix that includes its element frees that element's register.
            is_inclusive = kind == "register" and not down and not is_exclusive
            if kind == "register":
                up += self.across_register(mode, prefix, is_inclusive)
            else:
                up += getattr(self, f"across_{kind}")(mode, prefix)
            replaces = is_inclusive or (is_exclusive and not down)
            down.append(self.add_prefix(below, below_free, below_mode, prefix, replaces))
            below, below_free, below_mode = prefix, free, mode if kind == "register" else None
        return up, down

    def check_laws(self, register: Expr) -> Stmt:
        """Shows an element to the simulator, which tries the program's function on each row."""
        op, layout, shape = self.op, self.layout, self.layout.shape
        at = list(layout.element(self.at.thread, register))
        place = shape[op.dim] - 1 - at[op.dim] if self.reverse else at[op.dim]
        place = ir.choose(is_inside(layout, at), ir.as_expr(place), ir.as_expr(-1))
        row = ir.flatten([0 if dim == op.dim else index for dim, index in enumerate(at)], shape)
        fields = "".join(f"{'f' if dtypes.is_float(kind) else kind[0]}{dtypes.size(kind)}" for kind in op.field_types)
        combines_identities = isinstance(op, ops.Scan) and len(levels_of(layout, op.dim, self.at.group)) > 1
        monoid = op.combine, op.identity, ir.load(self.totals, [register]), ir.StringImm(fields), combines_identities
        count = math.prod(mode.size for mode in self.free)
        return device("check_monoid", *monoid, count, row, place, shape[op.dim], span=self.span)

    def add_prefix(
        self, target: Buffer, free: list[Mode], spanned: Mode | None, prefix: Buffer, replaces: bool
    ) -> Stmt:
        def add(register: Expr, offset: Expr) -> Stmt:
            before = ir.load(prefix, [register])
            value = before if replaces else self.op.combined(before, ir.load(target, [register + offset]))
            return ir.store(target, [register + offset], value, self.span)

        inner, outer = [spanned] if spanned else [], [mode for mode in free if mode != spanned]
        return over_modes(outer, lambda register: over_modes(inner, partial(add, register), self.span), self.span)

    def across_register(self, mode: Mode, prefix: Buffer, is_inclusive: bool) -> list[Stmt]:
        self.free.remove(mode)
        running = self.at.kernel.allocate("running", (1,), self.op.dst.dtype, ir.LOCAL)
        so_far = ir.load(running, [0])

        def group(first: Expr) -> list[Stmt]:
            def step(place: Expr) -> list[Stmt]:
                register = first + self.rank(place, mode) * mode.stride
                keep = self.set(prefix, register, so_far)
                advance = self.append(running, 0, ir.load(self.totals, [register]))
                return [advance, keep] if is_inclusive else [keep, advance]

            steps = unrolled(mode.size, step, self.span)
            return [self.set(running, 0, self.neutral), steps, self.set(self.totals, first, so_far)]

        return [over_modes(self.free, group, self.span)]

    def across_shuffle(self, mode: Mode, prefix: Buffer) -> list[Stmt]:
        self.crossed.append(mode)
        digit = mode.digit(self.at.thread, self.layout.threads)
        place, toward = self.rank(digit, mode), "shuffle_down" if self.reverse else "shuffle_up"
        last = self.at.lane + (self.rank(mode.size - 1, mode) - digit) * mode.stride

        def group(register: Expr) -> Iterator[Stmt]:
            total = ir.load(self.totals, [register])
            for distance in (1 << bit for bit in range(mode.size.bit_length() - 1)):
                other = ir.variable("other", self.op.dst.dtype)
                yield ir.Bind(other, shuffle(toward, total, distance * mode.stride), self.span)
                joined = self.op.combined(other, total)
                yield self.set(self.totals, register, ir.choose(place >= distance, joined, total))
            previous = ir.variable("previous", self.op.dst.dtype)
            yield ir.Bind(previous, shuffle(toward, total, mode.stride), self.span)
            yield self.set(prefix, register, ir.choose(place > 0, previous, self.neutral))
            yield self.set(self.totals, register, shuffle("shuffle", total, last))

        return [over_modes(self.free, group, self.span)]

    def across_shared(self, mode: Mode, prefix: Buffer) -> list[Stmt]:
        assert self.op.scratch is not None
        table, span, thread = self.op.scratch.buffer, self.span, self.at.thread
        width = self.layout.threads // math.prod(done.size for done in self.crossed)
        done = [register for register in register_modes(self.layout) if register not in self.free]
        digit = mode.digit(thread, self.layout.threads)

        def cell(register: Expr, owner: Expr) -> Expr:
            return self.table_start + _compact(register, done) * width + _compact(owner, self.crossed)

        def publish(register: Expr) -> Stmt:
            return self.set(table, cell(register, thread), ir.load(self.totals, [register]))

        def group(register: Expr) -> list[Stmt]:
            def step(place: Expr) -> list[Stmt]:
                other = self.rank(place, mode)
                kept = ir.choose(ir.equals(digit, other), ir.load(self.totals, [register]), ir.load(prefix, [register]))
                theirs = ir.load(table, [cell(register, thread + (other - digit) * mode.stride)])
                return [self.set(prefix, register, kept), self.append(self.totals, register, theirs)]

            starts = [self.set(array, register, self.neutral) for array in (prefix, self.totals)]
            return [*starts, unrolled(mode.size, step, span)]

        is_first = is_first_thread(thread, self.crossed, self.layout.threads)
        writes, reads = (over_modes(self.free, body, span) for body in (publish, group))
        self.crossed.append(mode)
        self.table_start += width * math.prod(register.size for register in self.free)
        return [ir.when(is_first, writes, span=span), group_barrier(span), reads]
