"""How many neighbouring elements one instruction can move."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tilelang.config import PassConfigKey
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.facts import INDEX_TYPES, Facts, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Expr, Span
from tilelang.ir.region import Access
from tilelang.layout import SharedLayout
from tilelang.transform.context import Context

VECTOR_BYTES = 16
MAX_STEP = 8
"""Of interleaved accesses, such as the two halves of a complex number."""
_SUMMABLE = ("float32", *dtypes.HALVES)


class _Sweep(NamedTuple):
    """An access whose last index follows one dim of a nest."""

    dim: int
    width: int
    """The iterations that fill a vector."""
    most: int
    """The most that one thread should take in a row. More would leave gaps between the accesses of a warp."""
    volume: int
    access: Access
    is_tested: bool
    conflicts: bool
    """Whether it takes long steps through shared memory, where those gaps would leave few banks in use."""


class Contiguity:
    def __init__(self, kernel: Kernel, context: Context, facts: Facts) -> None:
        self.kernel = kernel
        self.context = context
        self.facts = facts

    @cached_property
    def counters(self) -> set[Expr]:
        """The variables that take consecutive values."""
        kernel = self.kernel
        loops = (loop.loop_var for loop in walk.find(kernel.body, ir.For))
        return {*loops, *kernel.block_vars, *kernel.ranges, kernel.thread_var}

    def step(self, indices: Sequence[Expr], var: Expr) -> tuple[Expr, int] | None:
        """The last index at `var` = 0 and its step, if `var` moves that index linearly and no other."""
        if not indices or var not in walk.variables(indices[-1]):
            return None
        moving = (self.facts.simplify(index) for index in indices[:-1] if var in walk.variables(index))
        if var in walk.variables(*moving):
            return None
        form = self.facts.affine(indices[-1], [var])
        return (form[0], form[1][0]) if form is not None and form[1][0] else None

    def with_lane_outside_divisions(self, expr: Expr, lane: Expr, extent: int) -> Expr:
        """For `a` and 64 that are multiples of the lane count, `(a + lane) % 64` is `a % 64 + lane`, and so on."""
        expr = walk.map_operands(expr, lambda operand: self.with_lane_outside_divisions(operand, lane, extent))
        divisor = ir.static(expr.b) if type(expr) in (ir.FloorDiv, ir.FloorMod) else None
        if not divisor or divisor < 0 or ir.dtype_of(expr) not in INDEX_TYPES or lane not in walk.variables(expr.a):
            return expr
        base, slopes = self.facts.affine(expr.a, [lane]) or (0, [0])
        if slopes != [1] or not self.facts.is_multiple(base, min(divisor, extent)):
            return expr
        base, own = (ir.cast(part, ir.dtype_of(expr)) for part in (base, lane))
        if divisor % extent == 0:
            return base // divisor if type(expr) is ir.FloorDiv else base % divisor + own
        if extent % divisor == 0:
            return base // divisor + ir.FloorDiv(own, expr.b) if type(expr) is ir.FloorDiv else ir.FloorMod(own, expr.b)
        return expr

    def widths(self, buffer: Buffer, extent: int) -> list[int]:
        """The vector widths that divide `extent`, widest first."""
        if self.context.on(PassConfigKey.TIR_DISABLE_VECTORIZE):
            return []
        most = math.gcd(extent, max(1, VECTOR_BYTES * 8 // dtypes.bits(ir.dtype_of(buffer))))
        return [most >> shift for shift in range(most.bit_length() - 1)]

    def width(self, buffer: Buffer, start: Expr, extent: int) -> int:
        """Elements per access for a run of `extent` elements from the last index `start`, if provably aligned."""
        for width in self.widths(buffer, extent):
            if self.facts.is_multiple(start, width) and self._rows_align(buffer, width):
                return width
        return 1

    def tested_width(self, buffer: Buffer, start: Expr, extent: int) -> tuple[int, Expr]:
        """The same, with a run-time test of the alignment where no vector is provably aligned."""
        proved = self.width(buffer, start, extent)
        is_pointer = ir.space_of(buffer) == ir.GLOBAL and not self.context.is_argument(self.kernel, buffer)
        for width in self.widths(buffer, extent) if proved == 1 else ():
            *strides, last = ir.strides_of(buffer)
            if not (ir.static(last) == 1 if is_pointer else self._rows_align(buffer, width)):
                continue
            tests = [self._test_of_multiple(value, width) for value in (start, *(strides if is_pointer else ()))]
            if all(test is not None for test in tests):
                return width, ir.all_of([*tests, _is_aligned(buffer, width) if is_pointer else True])
        return proved, ir.as_expr(True)

    def _test_of_multiple(self, value: Expr, factor: int) -> Expr | None:
        """A test of the fewest run-time values that makes `value` a multiple. It is the same for all loop counters."""

        def suffice(parts: list[Expr]) -> bool:
            def scaled(node: Expr) -> Expr | None:
                is_tested = any(ir.same(node, part) for part in parts)
                return ir.variable("multiple", ir.dtype_of(node)) * factor if is_tested else None

            return self.facts.is_multiple(walk.rewrite_expression(ir.as_expr(value), scaled), factor)

        needed = [part for part in _summands_and_factors(value) if not self._is_counted(part)]
        if not suffice(needed):
            return None
        # Of `table[i] * size`, the size is likelier to be a multiple.
        for part in sorted(needed, key=lambda part: type(part) is ir.Var):
            others = [other for other in needed if other is not part]
            needed = others if suffice(others) else needed
        return ir.all_of(ir.equals(part % factor, 0) for part in needed)

    def _is_counted(self, value: Expr) -> bool:
        used = walk.variables(value)
        return is_index(value) and (not used or not used.isdisjoint(self.counters))

    def _rows_align(self, buffer: Buffer, width: int) -> bool:
        if ir.space_of(buffer) == ir.GLOBAL:
            return self.context.can_align(self.kernel, buffer, width, self.facts)
        layout = self.kernel.layouts.get(buffer)
        strides = ir.strides_of(buffer)
        if isinstance(layout, SharedLayout) and len(strides) > 1:
            return layout.pitch % width == 0
        return strides[-1] == 1 and all(stride % width == 0 for stride in strides[:-1])

    def may_speculate(self, buffer: Buffer) -> bool:
        """Whether loading elements that the program does not read can neither fault nor race."""
        is_clipped = not self.context.on(PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS)
        return is_clipped and not self.kernel.may_change(buffer) and self.context.is_argument(self.kernel, buffer)

    def decline(self, span: Span, buffer: Buffer, reason: str) -> None:
        if ir.space_of(buffer) == ir.GLOBAL and self.widths(buffer, 2):
            self.context.decline(span, f"`{buffer.name}`: no vector accesses", reason)

    def decline_unaligned(self, span: Span, buffer: Buffer, extent: int) -> None:
        if extent % 2:
            self.decline(span, buffer, f"no vector divides its {extent} elements")
        elif self.tested_width(buffer, 0, 2)[0] == 1:
            self.decline(span, buffer, "its rows are strided or not aligned")
        else:
            self.decline(span, buffer, "its first index is not aligned")

    def vectors(self, nests: Sequence[Nest], trips: Sequence[int] = ()) -> dict[int, int]:
        """For nests of one shape that run so often, the dims along which memory is contiguous and the best widths."""
        counted = zip(nests, trips or [1] * len(nests), strict=True)
        found = [(sweep, count) for nest, count in counted for sweep in self._sweeps(nest)]
        # A value for each row must not turn the lanes away from the tile's own rows.
        most = max((sweep.volume for sweep, _ in found), default=0)
        sweeps = [
            sweep for sweep, _ in found if 4 * sweep.volume >= most and ir.space_of(sweep.access.buffer) == ir.GLOBAL
        ]
        sweeps = sweeps or [sweep for sweep, count in found if 4 * sweep.volume * count >= most]
        limit = min((nest.attrs.get("coalesced_width", math.inf) for nest in nests), default=math.inf)
        vectors = {}
        for dim in list(dict.fromkeys(sweep.dim for sweep in sweeps))[:2]:
            along = [sweep for sweep in sweeps if sweep.dim == dim]
            # If the test fails, a thread's stores each reach L2 apart. Such loads are merged by L1.
            is_risky = any(sweep.is_tested and sweep.access.is_write for sweep in along)
            best = max(1 if is_risky and sweep.is_tested else sweep.width for sweep in along)
            strided = (sweep.most for sweep, _ in found if sweep.dim == dim and sweep.conflicts)
            width = int(min(best, *(sweep.most for sweep in along), *strided, limit))
            if not _is_worth_widening(nests, dim, [sweep for sweep, _ in found if sweep.dim == dim]):
                width = 1
            vectors[dim] = 1 << (width.bit_length() - 1)
        return vectors

    def _piecewise_step(self, access: Access, var: Expr, extent: int) -> tuple[Expr, int, int] | None:
        """`step`, and for how many iterations it holds. Through a division, that is one vector."""
        indices = access.indices or ()
        if (found := self.step(indices, var)) is not None:
            return *found, extent
        divides = any(type(node) is ir.FloorMod for node in walk.subexpressions(indices[-1]))
        for width in self.widths(access.buffer, extent) if divides and var in walk.variables(indices[-1]) else ():
            vector, lane = (ir.variable(name, ir.dtype_of(var)) for name in ("vector", "lane"))
            self.counters.add(vector)
            split = (walk.substitute(index, {var: vector * width + lane}) for index in indices)
            if found := self.step([self.with_lane_outside_divisions(index, lane, width) for index in split], lane):
                return *found, width
        return None

    def _sweeps(self, nest: Nest) -> Iterator[_Sweep]:
        computed, written = walk.defined_variables(nest.body), effects_of(nest.body).writes
        extents = _usual_extents(nest)
        for access in sorted(effects_of(nest.body).accesses, key=lambda access: not access.is_write):
            if ir.space_of(access.buffer) not in (ir.GLOBAL, ir.SHARED) or not access.indices:
                continue
            volume, bits = _volume(access.indices, extents), dtypes.bits(ir.dtype_of(access.buffer))
            if walk.variables(*access.indices) & computed or expression_effects(*access.indices).reads & written:
                volume = math.prod(extents.values())  # Such as a gathered row's number.
            for dim, var in enumerate(nest.vars):
                found = self._piecewise_step(access, var, extents[var])
                if found is None or abs(found[1]) > MAX_STEP:
                    continue
                base, step, extent = found
                size, length = abs(step), abs(step) * extent
                start = base + size - length if step < 0 else base
                width, test = self.tested_width(access.buffer, start, length)
                if access.atomic and not can_add_vectors(access.buffer):
                    width = 1
                elif width == 1 and size == 1 and length > 1:
                    self.decline_unaligned(nest.span, access.buffer, length)
                # Interleaved accesses merge only within a loop over lanes.
                lanes = max(width // size, 1 + (width > 1 and not access.atomic))
                is_tested = ir.static(test) is None and self.context.is_argument(self.kernel, access.buffer)
                # Stores and atomics go through to L2, where part of a sector costs as much as all of it.
                is_stored = access.is_write and ir.space_of(access.buffer) == ir.GLOBAL
                conflicts = size > 2 and ir.space_of(access.buffer) == ir.SHARED
                span = VECTOR_BYTES * (8 if is_stored or conflicts else 16)
                most = lanes if access.atomic else max(lanes, span // (bits * size))
                yield _Sweep(dim, lanes, most, volume, access, is_tested, conflicts)


def _usual_extents(nest: Nest) -> dict[Expr, int]:
    return {var: ir.static(extent) or 1024 for var, extent in zip(nest.vars, nest.extents, strict=True)}


def _volume(indices: Sequence[Expr], extents: Mapping[Expr, int]) -> int:
    """About how many elements these indices reach, as the variables run over their extents."""

    def values(expr: Expr) -> int:
        if type(expr) in (ir.FloorDiv, ir.FloorMod) and (divisor := ir.static(expr.b)) and divisor > 0:
            return min(values(expr.a), divisor) if type(expr) is ir.FloorMod else -(-values(expr.a) // divisor)
        return extents.get(expr, 1) if type(expr) is ir.Var else math.prod(map(values, walk.operands(expr)))

    iterations = math.prod(extents.get(var, 1) for var in walk.variables(*indices))
    return min(iterations, math.prod(map(values, indices)))


def _is_worth_widening(nests: Sequence[Nest], dim: int, sweeps: Sequence[_Sweep]) -> bool:
    """Whether the sweeps are a fair part of what moves along `dim`.

    The other accesses stay single. In a wider loop they lie further apart in a warp, and may occupy fewer threads.
    """
    swept = {(sweep.access.buffer, *sweep.access.indices) for sweep in sweeps if sweep.access.indices}
    single = sum(
        _volume(access.indices, _usual_extents(nest))
        for nest in nests
        for access in effects_of(nest.body).accesses
        if ir.space_of(access.buffer) == ir.GLOBAL and access.indices and (access.buffer, *access.indices) not in swept
        if nest.vars[dim] in walk.variables(*access.indices)
    )
    return 4 * sum(sweep.volume for sweep in sweeps) >= single


def can_add_vectors(buffer: Buffer) -> bool:
    return ir.space_of(buffer) == ir.GLOBAL and ir.dtype_of(buffer) in _SUMMABLE


def _is_aligned(tensor: Buffer, elements: int) -> Expr:
    first = ir.address(ir.load(tensor, [0] * len(ir.shape_of(tensor))), "r", 1)
    return ir.equals(ir.pure("pointer_value", [first], "int64") % (elements * dtypes.bits(ir.dtype_of(tensor)) // 8), 0)


def _summands_and_factors(value: Expr) -> list[Expr]:
    if type(value) in (ir.Add, ir.Sub, ir.Mul) or (type(value) is ir.Cast and is_index(value)):
        return [part for operand in walk.operands(value) for part in _summands_and_factors(operand)]
    return [ir.as_expr(value)]
