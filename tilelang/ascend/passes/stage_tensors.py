"""Move the tensor accesses of parallel loops to UB tiles, which transfers fill and empty.

What no transfer can do stays in the loop, and is later done one element at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tilelang.ascend import hardware, tiles
from tilelang.ascend.context import Context
from tilelang.ascend.ops import AscendCopy
from tilelang.ascend.passes.control import is_tile_work, serial
from tilelang.ascend.passes.transfers import moves_runs, sides
from tilelang.ascend.passes.windows import decided
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import FactsRewriter, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access, Region

_BUDGET = 32 * hardware.KIB
"""A loop whose tiles would take more is cut into strips."""


@dataclass(eq=False)
class _Staged:
    """The elements of a tensor that one index pattern reaches. Each of `vars` walks along a dim of its own."""

    region: Region
    indices: tuple[Expr, ...]
    vars: list[Expr]
    is_read: bool
    is_written: bool

    @property
    def width(self) -> list[int]:
        """A further dim for a tile whose elements arrive one by one, as each then takes a block."""
        is_run = ir.static(ir.strides_of(self.region.buffer)[self.region.axes[-1]]) == 1
        return [] if is_run else [hardware.per_block(self.region.dtype)]


def stage_tensors(kernel: Kernel, context: Context) -> None:
    if not tiles.is_cube(kernel):
        kernel.body = _Stager(kernel).rewrite(kernel.body)


def _peeled(nest: Nest) -> Stmt:
    """The nest with its first dim as a sequential loop."""
    rest = Nest(nest.vars[1:], nest.extents[1:], nest.body, nest.span).to_stmt()
    return ir.loop(nest.vars[0], nest.extents[0], rest, span=nest.span)


def _without_unit_dims(nest: Nest) -> Nest:
    kept = {var: extent for var, extent in nest.ranges.items() if ir.static(extent) != 1}
    body = walk.substitute(nest.body, {var: 0 for var in nest.vars if var not in kept})
    return Nest(tuple(kept), tuple(kept.values()), body, nest.span)


class _Stager(FactsRewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.facts())
        self.kernel = kernel

    def rewrite(self, stmt: Stmt) -> Stmt:
        op, nest = ops.tile_op(stmt), Nest.match(stmt)
        if isinstance(op, ops.Copy):
            return self.transfer(op)
        if nest is None:
            return self.descend(stmt)
        nest = _without_unit_dims(nest)
        if not nest.vars or any(map(is_tile_work, walk.substatements(nest.body))):
            return self.rewrite(_peeled(nest) if nest.vars else nest.body)
        for var, extent in nest.ranges.items():
            self.facts.bind_range(var, extent)
        before, nest = self.hoist_scalars(nest)
        return ir.seq(before, self.stage(nest.with_body(self.without_edge_tests(nest.body))))

    def transfer(self, copy: ops.Copy) -> Stmt:
        """A run that starts before its tensor would land between two blocks of UB, so it moves element by element."""
        tensor, span = sides(copy)[0], copy.span
        if not moves_runs(self.kernel, copy) or self.facts.is_nonnegative(tensor.starts[tensor.axes[-1]]):
            return copy.to_stmt()

        def move(*at: Expr) -> Stmt:
            in_src, in_dst = (
                ir.all_of(index < limit for index, limit in zip(at, region.shape, strict=True))
                for region in (copy.src, copy.dst)
            )
            value = ir.choose(in_src, copy.src.load(at), ir.const(0, copy.src.dtype))
            return ir.when(in_dst, ir.store(copy.dst.buffer, copy.dst.indices(at), value, span), span=span)

        is_inside = decided(self.facts, tensor.starts[tensor.axes[-1]] >= 0)
        return ir.when(is_inside, copy.to_stmt(), serial(copy.shape, move, span), span)

    def is_scalar_load(self, expr: Expr, varying: set[Expr], written: set[Buffer]) -> bool:
        """Whether a load that the vector unit cannot do gives one value throughout, and is safe to do early."""
        if not isinstance(expr, ir.TensorLoad) or not all(map(walk.is_pure, expr.indices)):
            return False
        if walk.variables(*expr.indices) & varying or tiles.storage(self.kernel, expr.source) in written:
            return False
        is_safe = ir.static(self.facts.inside(expr.source, expr.indices)) == 1
        return tiles.is_global(expr.source) or (is_safe and ir.dtype_of(expr) not in hardware.VECTOR_FLOATS)

    def hoist_scalars(self, nest: Nest) -> tuple[list[Stmt], Nest]:
        """Load before the loop what is the same in all iterations, and put index variables' values in their place."""
        before: list[Stmt] = []
        written = tiles.storages(self.kernel, effects_of(nest.body).writes)
        varying = walk.defined_variables(nest.to_stmt())
        known: dict[Expr, Expr] = {}

        def hoist(expr: Expr) -> Expr:
            expr = known.get(expr, expr) if type(expr) is ir.Var else walk.map_operands(expr, hoist)
            if not self.is_scalar_load(expr, varying, written):
                return expr
            for earlier in before:
                if ir.same(earlier.value, expr):
                    return earlier.var
            before.append(ir.Bind(ir.variable(f"{expr.source.name}_value", ir.dtype_of(expr)), expr, nest.span))
            return before[-1].var

        def visit(stmt: Stmt) -> Any:
            stmt = walk.map_own_expressions(stmt, hoist)
            if type(stmt) is ir.Bind and (type(stmt.value) is ir.Var or is_index(stmt.value)):
                known[stmt.var] = stmt.value
                return []
            return walk.map_children(stmt, lambda child: walk.rewrite_statements(child, visit))

        return before, nest.with_body(walk.rewrite_statements(nest.body, visit))

    def without_edge_tests(self, body: Stmt) -> list[Stmt]:
        """Drop the tests that only keep stores inside their tensors, as transfers are clipped anyway."""
        result = []
        for stmt in ir.statements(body):
            is_test = type(stmt) is ir.IfThenElse and stmt.else_case is None and is_index(stmt.condition)
            inner = self.without_edge_tests(stmt.then_case) if is_test else []
            result += inner if is_test and all(self.needs_no_test(item, stmt.condition) for item in inner) else [stmt]
        return result

    def needs_no_test(self, stmt: Stmt, condition: Expr) -> bool:
        if type(stmt) not in (ir.Bind, ir.BufferStore):
            return False
        for access in effects_of(stmt).accesses:
            exists = self.facts.inside(access.buffer, access.indices or ())
            if not tiles.is_global(access.buffer) and (access.is_write or ir.static(exists) != 1):
                return False
            with self.facts.assuming(exists):
                if access.is_write and not self.facts.proves(condition):
                    return False
        return True

    def pattern(self, nest: Nest, access: Access) -> _Staged | None:
        starts, extents, used = [], [], []
        local = walk.defined_variables(nest.body)
        for index in access.indices or ():
            form = self.facts.affine(index, nest.vars) if walk.is_pure(index) else None
            if form is None or walk.variables(index) & local or set(form[1]) - {0, 1} or sum(form[1]) > 1:
                return None
            walking = [var for var, slope in zip(nest.vars, form[1], strict=True) if slope]
            starts.append(form[0])
            extents.append(nest.ranges[walking[0]] if walking else 1)
            used += walking
        if not used or len(set(used)) != len(used):
            return None
        return _Staged(Region(access.buffer, tuple(starts), tuple(extents)), access.indices or (), used, False, False)

    def patterns(self, nest: Nest) -> list[_Staged]:
        accesses = [access for access in effects_of(nest.body).accesses if tiles.is_global(access.buffer)]
        written = tiles.storages(self.kernel, effects_of(nest.body).writes)
        always = [stmt for stmt in ir.statements(nest.body) if type(stmt) is ir.BufferStore]
        found: list[_Staged] = []
        for access in accesses:
            same = [other for other in accesses if _same_element(other, access.buffer, access.indices)]
            staged = self.pattern(nest, access) if same[0] is access else None
            if staged is None:
                continue
            staged.is_read = not all(other.is_write for other in same)
            staged.is_written = any(other.is_write for other in same)
            storage = tiles.storage(self.kernel, access.buffer)
            if storage in written and self.may_interfere(nest, storage, same):
                continue
            is_total = len(staged.vars) == len(nest.vars) and any(
                _same_element(access, stmt.buffer, tuple(stmt.indices)) for stmt in always
            )
            if is_total or not staged.is_written:
                found.append(staged)
        return found

    def may_interfere(self, nest: Nest, storage: Buffer, group: list[Access]) -> bool:
        """Whether a tile for `group` could hide a store from a later load of the same iteration."""
        accesses = effects_of(nest.body).accesses
        sharing = [access for access in accesses if tiles.share_memory(self.kernel, access.buffer, storage)]
        last = ir.statements(nest.body)[-1]
        stores_last = type(last) is ir.BufferStore and tiles.share_memory(self.kernel, last.buffer, storage)
        stores = sum(access.is_write for access in sharing)
        if stores_last and stores == 1:
            return False
        # Beyond the tensor's edge a tile would keep a store that the tensor drops.
        return len(sharing) != len(group) or stores != len(sharing)

    def tile_shape(self, staged: _Staged) -> list[int]:
        return [max(2, self.facts.bounds(extent)[1]) for extent in staged.region.shape] + staged.width

    def tile(self, staged: _Staged) -> Region:
        tensor = staged.region
        whole = tiles.temporary(self.kernel, f"{tensor.buffer.name}_tile", self.tile_shape(staged), tensor.dtype)
        return Region(whole.buffer, whole.starts, tensor.shape + (1,) * len(staged.width))

    def stage(self, nest: Nest) -> Any:
        found = self.patterns(nest)
        needed = sum(math.prod(self.tile_shape(staged)) * dtypes.size(staged.region.dtype) for staged in found)
        if needed > _BUDGET and (len(nest.vars) > 1 or self.facts.bounds(nest.extents[0])[1] > hardware.LANES):
            return self.rewrite(self.in_strips(nest, needed))
        if _only_moves(nest, found):
            source, target = found
            tile = self.tile(source)
            load = AscendCopy(source.region, tile, "dst", span=nest.span)
            return [self.transfer(load), self.transfer(AscendCopy(tile, target.region, span=nest.span))]
        loads, stores, targets = [], [], []
        for staged in found:
            tensor, tile = staged.region, self.tile(staged)
            targets.append((staged, tile))
            if staged.is_read:
                loads.append(self.transfer(AscendCopy(tensor, tile, "dst", span=nest.span)))
            if staged.is_written:
                stores.append(self.transfer(AscendCopy(tile, tensor, span=nest.span)))

        def redirect(buffer: Buffer, indices: list[Expr]) -> Any:
            for staged, tile in targets:
                if buffer.same_as(staged.region.buffer) and ir.same(indices, staged.indices):
                    return tile.buffer, tile.indices(staged.vars)
            return None

        nest = nest.with_body(walk.redirect_elements(nest.body, redirect))
        return [loads, self.rewrite(_peeled(nest)) if self.gains_by_peeling(nest) else nest.to_stmt(), stores]

    def gains_by_peeling(self, nest: Nest) -> bool:
        """Whether the inner dims alone may still reach a tensor by transfers, or a scalar before the loop."""
        return len(nest.vars) > 1 and any(
            tiles.is_global(access.buffer)
            or (
                ir.dtype_of(access.buffer) not in hardware.VECTOR_FLOATS
                and nest.vars[-1] not in walk.variables(*(access.indices or ()))
            )
            for access in effects_of(nest.body).accesses
        )

    def in_strips(self, nest: Nest, needed: int) -> Stmt:
        var, extent = nest.vars[0], nest.extents[0]
        bound = max(2, self.facts.bounds(extent)[1])
        fitting = min(_BUDGET * bound // needed, bound - 1)
        if len(nest.vars) > 1 and fitting < 2:
            return _peeled(nest)
        step = 1 if len(nest.vars) > 1 else hardware.LANES
        size = max(step, fitting // step * step)
        if isinstance(extent, int):
            size = next((even for even in range(size, size // 2, -step) if extent % even == 0), size)
        strip, inner = ir.variable("strip", ir.dtype_of(var)), ir.variable(var.name, ir.dtype_of(var))
        is_even = isinstance(extent, int) and extent % size == 0
        extents = size if is_even else ir.minimum(extent - strip * size, size), *nest.extents[1:]
        body = walk.substitute(nest.body, {var: strip * size + inner})
        part = Nest((inner, *nest.vars[1:]), extents, body, nest.span)
        return ir.loop(strip, ir.ceildiv(extent, size), part.to_stmt(), span=nest.span)


def _only_moves(nest: Nest, found: list[_Staged]) -> bool:
    """Whether the loop copies one tensor to another unchanged, so that one tile can serve both."""
    if type(nest.body) is not ir.BufferStore or type(nest.body.value) is not ir.TensorLoad or len(found) != 2:
        return False
    source, target = found
    is_pair = ir.same(source.indices, tuple(nest.body.value.indices)) and not source.is_written and target.is_written
    return is_pair and ir.same(source.vars, target.vars) and source.width == target.width


def _same_element(access: Access, buffer: Buffer, indices: Any) -> bool:
    return access.buffer.same_as(buffer) and ir.same(access.indices, indices)
