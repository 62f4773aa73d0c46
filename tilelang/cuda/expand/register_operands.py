"""Compute a gemm's operand in the registers from which `wgmma` takes it, where the program passes it through a tile.

    w[n, k] = f(q[n, k])              w0 = f(q[:, :half]);  c_transposed += w0 @ a[:, :half].T
    c += a @ w.T               ->     w1 = f(q[:, half:]);  c_transposed += w1 @ a[:, half:].T

Only the left operand can be in registers, so a right one makes the product transposed. One part of K is computed
while the tensor cores work on the other.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import OVERHEAD_REGISTERS, RegisterFile
from tilelang.cuda.arch import WARP
from tilelang.cuda.expand.operand_scales import hold_scales, steady_run
from tilelang.cuda.layouts.costs import trip_counts
from tilelang.cuda.layouts.gemm_plan import FULL_ROW, SWAP_DEPTH, depth_per_step, plan_gemm
from tilelang.cuda.layouts.shared_layouts import swizzle
from tilelang.cuda.lower.nibbles import UnpackNibbles, match_nibbles, paired_row, with_float_difference
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region
from tilelang.layout.matrix import TILE_ROWS, matrix_layout
from tilelang.transform.context import Context
from tilelang.transform.dependences import Dependences
from tilelang.transform.liveness import lifetimes

_PART_REGISTERS = 32
_MAX_TERMS = 256  # Writing out a chain of names that are each used twice would double it at every link.


@dataclass(frozen=True, eq=False)
class _Site:
    """A gemm in a loop, and the parallel loop that computes one of its operands from shared tiles."""

    stmt: Stmt
    gemm: ops.Gemm
    swaps: bool
    fill: Stmt
    nest: Nest
    loop: Stmt
    depth: int
    """Of K, over all iterations."""

    @property
    def operand(self) -> Region:
        return self.gemm.b if self.swaps else self.gemm.a


def forward_operands(kernel: Kernel, context: Context) -> None:
    """Needs copies as parallel loops, and the promotion of fp8 sums decided."""
    if not context.machine.has_wgmma or context.on(PassConfigKey.TL_DISABLE_WGMMA):
        return
    fills = (stmt for stmt in walk.substatements(kernel.body) if is_parallel(stmt) and _reads_tiles(stmt))
    operands = (region.buffer for op in ops.find(kernel.body, ops.Gemm) for region in (op.a, op.b))
    if not effects_of(ir.seq(fills)).writes.isdisjoint(operands) and not kernel.awaits_gemms and not kernel.has_groups:
        _Forwarder(kernel, context).run()


def _reads_tiles(stmt: Stmt) -> bool:
    spaces = set(map(ir.space_of, effects_of(stmt).reads))
    return ir.SHARED in spaces and spaces <= {ir.SHARED, ir.GLOBAL}


def _stored_value(nest: Nest) -> Expr | None:
    """With the loop's names written out."""
    *bindings, store = ir.statements(nest.body)
    value = store.value
    for binding in reversed(bindings):
        value = walk.substitute(value, {binding.var: binding.value})
        if any(True for _ in itertools.islice(walk.subexpressions(value), _MAX_TERMS, None)):
            return None
    return value


def _unpaired_row(row: Expr) -> Expr:
    return row // TILE_ROWS * TILE_ROWS + row % 2 * 8 + row // 2 % 8


class _Forwarder:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context, self.facts = kernel, context, kernel.facts()
        self.lives = lifetimes(kernel, self.facts, {ir.SHARED, ir.FRAGMENT})
        self.dependences = Dependences(kernel)
        self.transposes: dict[Buffer, Buffer] = {}

    def run(self) -> None:
        kernel, context = self.kernel, self.context
        loops = walk.find(kernel.body, ir.For, ir.While)  # An inner one comes later, and so wins.
        gemms = {stmt: loop for loop in loops for stmt in walk.calls(loop, "gemm")}
        trips = trip_counts(kernel.body, SWAP_DEPTH)
        sites = [site for stmt, loop in gemms.items() if (site := self.site(stmt, loop, trips[stmt]))]
        obstacles = {site: self.obstacle(site) for site in sites}
        possible = [site for site in sites if not obstacles[site]]
        obstacles |= {site: self.joint_obstacle(site, possible) for site in possible}
        replacements: dict[Stmt, Any] = {}
        for site, obstacle in obstacles.items():
            name = site.operand.buffer.name
            if not obstacle:
                replacements |= {site.fill: [], site.stmt: self.forwarded(site)}
            elif site.operand.space == ir.SHARED:
                context.decline(site.fill.span, f"`{name}`: not computed in registers", obstacle)

        def transposed(buffer: Buffer, at: list[Expr]) -> Any:
            return (self.transposes[buffer], [_unpaired_row(at[1]), at[0]]) if buffer in self.transposes else None

        kernel.body = walk.rewrite_statements(kernel.body, replacements.get)
        kernel.body = walk.redirect_elements(kernel.body, transposed)
        kernel.drop_unused_buffers()

    def site(self, stmt: Stmt, loop: Stmt, trips: int) -> _Site | None:
        (gemm,), found = ops.find(stmt, ops.Gemm), []
        if gemm.a.buffer.same_as(gemm.b.buffer):  # The right operand still needs the tile.
            return None
        for swaps, region in ((False, gemm.a), (True, gemm.b)):
            for life in self.lives.get(region.buffer, ()):
                (fill, *others), nest = life.fills, Nest.match(next(iter(life.fills)))
                is_plain = nest and region.is_whole and nest.extents == region.extents and len(nest.vars) == 2
                if nest and is_plain and not others and life.users == [stmt] and _reads_tiles(fill):
                    found.append(_Site(stmt, gemm, swaps, fill, nest, loop, gemm.mnk[2] * trips))
        return max(found, key=lambda site: math.prod(site.nest.extents), default=None)

    def parts(self, site: _Site) -> int:
        """Into how many K is cut. Two fragments hold them in turn."""
        steps, count = site.gemm.mnk[2] // depth_per_step(site.gemm), 1
        while steps % (2 * count) == 0 and (count == 1 or self.registers(site.operand) > count * _PART_REGISTERS):
            count *= 2
        return count

    def registers(self, region: Region) -> int:
        return math.prod(region.extents) * dtypes.size(region.dtype) // (4 * self.kernel.threads)

    def obstacle(self, site: _Site) -> str:
        kernel, gemm, nest, value = self.kernel, site.gemm, site.nest, _stored_value(site.nest)
        if self.context.on(PassConfigKey.TL_DISABLE_OPERAND_FORWARDING):
            return "it is turned off"
        if dtypes.size(site.operand.dtype) > 2 or gemm.promotion:
            return "its gemm needs the spare registers to keep float32's precision"
        if not gemm.transpose_b if site.swaps else gemm.transpose_a:
            return "K is not its last dim"
        if nest.extents[0] % (kernel.threads // 2 or 1):
            return f"{kernel.threads} threads need a multiple of {kernel.threads // 2} rows"
        if value is None or effects_of(site.fill).kinds or "preferred_layout" in nest.attrs:
            return "its loop is more than a short formula"
        if not self.reads_along_rows(value, nest):
            return "its loop reads down a tile's columns, or a tensor for each element"
        blocks = (ir.statements(stmt) for stmt in walk.substatements(site.loop) if type(stmt) is ir.SeqStmt)
        items = next((items for items in blocks if site.fill in set(items)), [])
        between = items[items.index(site.fill) + 1 : items.index(site.stmt)] if items else []
        if not items or not all(self.dependences.commute(site.fill, stmt) for stmt in between):
            return "its loop cannot be put off until the gemm"
        if site.swaps and site.depth < SWAP_DEPTH:
            return "K is too short to pay for storing a transposed result"
        return self.plan_obstacle(site)

    def reads_along_rows(self, value: Expr, nest: Nest) -> bool:
        def without_scales(expr: Expr) -> Expr | None:
            is_steady = type(expr) is ir.TensorLoad and steady_run(expr, nest, self.facts)
            return ir.variable("scale", ir.dtype_of(expr)) if is_steady else None

        return all(
            ir.space_of(access.buffer) == ir.SHARED and nest.vars[1] not in walk.variables(*(access.indices or ())[:-1])
            for access in expression_effects(walk.rewrite_unconditional(value, without_scales)).accesses
        )

    def plan_obstacle(self, site: _Site) -> str:
        trial, gemm, group = self.kernel.copy(), site.gemm, self.kernel.all_threads
        other = gemm.a if site.swaps else gemm.b
        if other.space != ir.SHARED or trial.has_views(other.buffer):
            return "the other operand is no plain shared tile"
        swizzle(trial, other.buffer)
        (rows, depth), count = site.nest.extents, self.parts(site)
        part = trial.allocate("part", (rows, depth // count), site.operand.dtype, ir.FRAGMENT)
        sums = trial.allocate("sums", gemm.c.extents[::-1], gemm.c.dtype, ir.FRAGMENT) if site.swaps else gemm.c.buffer
        plan = plan_gemm(_partial_gemm(site, part, sums, count - 1), trial, group, self.context)
        return plan.declined or ("" if plan.warps_m * WARP == group.count else "its gemm's warps go across the columns")

    def joint_obstacle(self, site: _Site, possible: list[_Site]) -> str:
        kernel, neighbours = self.kernel, [other for other in possible if other.loop.same_as(site.loop)]
        if set(walk.calls(site.loop, "gemm")) != {other.stmt for other in neighbours}:
            return "the loop has gemms of another kind"
        touched = effects_of(site.loop).touched - {other.operand.buffer for other in neighbours}
        held = sum(self.registers(Region.whole(buffer)) for buffer in touched if ir.space_of(buffer) == ir.FRAGMENT)
        held += sum(self.registers(other.operand) * 2 // max(2, self.parts(other)) for other in neighbours)
        if held + OVERHEAD_REGISTERS > RegisterFile(self.context.machine, kernel.threads).most():
            return "registers are short"
        if not site.swaps:
            return ""
        # Results that meet in elementwise loops must be laid out alike.
        sums = {other.gemm.c.buffer for other in possible}
        swapped = {other.stmt for other in possible if other.swaps and other.loop.same_as(site.loop)}
        others = walk.rewrite_statements(kernel.body, lambda stmt: [] if stmt in swapped else None)
        in_tiles = {access.buffer for access in effects_of(others).accesses if access.indices is None}
        is_fixed = any(item in in_tiles or item in kernel.layouts or kernel.has_views(item) for item in sums)
        if is_fixed or walk.calls(others, "gemm"):
            return "that transposes the result, which other tile operations use as it is"
        return ""

    def forwarded(self, site: _Site) -> list[Stmt]:
        kernel, nest, span, name = self.kernel, site.nest, site.fill.span, site.operand.buffer.name
        (rows, depth), count, dtype, sums = nest.extents, self.parts(site), site.operand.dtype, site.gemm.c.buffer
        if site.swaps and sums not in self.transposes:
            shape = ir.shape_of(sums)[::-1]
            self.transposes[sums] = kernel.allocate(f"{sums.name}_transposed", shape, ir.dtype_of(sums), ir.FRAGMENT)
        how = ", with the gemm's operands swapped" * site.swaps + f", in {count} parts of K" * (count > 1)
        self.context.decide(span, f"`{name}`: computed in registers{how}")
        layout = matrix_layout(rows, depth // count, kernel.threads // WARP, 1, kernel.threads, 4 // dtypes.size(dtype))
        parts = [
            kernel.allocate(f"{name}_part", layout.shape, dtype, ir.FRAGMENT, layout) for _ in range(min(2, count))
        ]
        (row, column), place = nest.vars, ir.variable("i")
        # In a transposed result, a lane's two rows should be neighbours in memory.
        order = paired_row(place) if site.swaps else place
        stmts, value = hold_scales(_stored_value(nest), nest, (place, order), layout, kernel, self.facts)
        for number in range(count):
            part, own = parts[number % 2], ir.variable("j")
            self.facts.bind_range(own, layout.shape[1])
            element, loop = ir.load(part, [place, own]), Nest((row, own), layout.shape, nest.body, span)
            share = walk.substitute(value, {column: own + number * layout.shape[1]})
            unpack, rest = self.unpacked(share, loop, element, site.swaps)
            store = ir.store(part, [place, own], walk.substitute(rest, {row: order}), span)
            compute = walk.with_fresh_variables(Nest((place, own), layout.shape, store, span).to_stmt())
            gemm = _partial_gemm(site, part, self.transposes.get(sums, sums), number)
            stmts += [unpack, None if ir.same(rest, element) else compute, gemm.to_stmt()]
        return stmts

    def unpacked(self, value: Expr, nest: Nest, element: Expr, pairs_rows: bool) -> tuple[Stmt | None, Expr]:
        """What puts the 4-bit integers that `value` converts in the operand's registers, and `value` reading those."""
        kernel, context, part = self.kernel, self.context, element.source
        value = walk.rewrite_unconditional(
            value, lambda expr: with_float_difference(expr) if _converts_integer(expr) else None
        )
        casts: list[Expr] = []
        walk.rewrite_unconditional(value, lambda expr: casts.append(expr) if _converts_integer(expr) else None)
        if not casts or ir.dtype_of(part) not in dtypes.HALVES:
            return None, value
        is_off = context.on(PassConfigKey.TL_DISABLE_PACKED_UNPACKING)
        for cast in () if is_off else casts:
            if (found := match_nibbles(cast.value, nest, kernel, self.facts)) is not None:
                window, flip, offset = found
                context.decide(nest.span, f"`{window.buffer.name}`: unpacked in pairs, by bit operations")
                if not any(access.by_pointer for access in effects_of(kernel.body).accesses):
                    swizzle(kernel, window.buffer)
                op = UnpackNibbles(window, Region.whole(part), flip, offset, pairs_rows, span=nest.span)
                return op.to_stmt(), walk.replace(value, cast, ir.cast(element, ir.dtype_of(cast)))
        reason = "it is turned off" if is_off else "they are not a row's 4-bit fields in order, less a constant"
        context.decline(nest.span, "integers are converted one by one", reason)
        return None, value


def _converts_integer(expr: Expr) -> bool:
    is_float = type(expr) is ir.Cast and ir.dtype_of(expr) in (*dtypes.HALVES, "float32")
    return is_float and dtypes.is_integer(ir.dtype_of(expr.value)) and not walk.is_pure(expr)


def _partial_gemm(site: _Site, part: Buffer, sums: Buffer, number: int) -> ops.Gemm:
    """The product over one part of K, with `part` on the left."""
    gemm, depth = site.gemm, ir.shape_of(part)[1]
    other, is_k_last = (gemm.a, not gemm.transpose_a) if site.swaps else (gemm.b, gemm.transpose_b)
    axis = gemm.matrix_axes(other)[is_k_last]
    return gemm.replace(
        a=Region.whole(part),
        b=other.part([number * depth], [depth], [axis]),
        c=Region.whole(sums),
        clear=ir.as_expr(False) if number else gemm.clear,
        transpose_a=False,
        transpose_b=is_k_last,
        policy=FULL_ROW if site.swaps else gemm.policy,
    )
