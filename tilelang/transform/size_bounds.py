"""How far an integer reaches, as an int64 formula of the sizes. A loose bound would refuse right calls."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce

from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import INDEX_TYPES, evaluate, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.transform.wide_indices import ARITHMETIC, BITWISE

_MAX_NODES = 256  # Variables that are computed from each other could double a formula at each line.
_MAX_UNROLLED = 8
_MAX_CELLS = 16
Visitor = Callable[[Stmt, Expr], Stmt]
Cell = tuple[Buffer, tuple[int, ...]]
"""An element of an on-chip buffer of integers. Without indices, it stands for those at run-time indices."""


def _cell(buffer: Buffer, indices: Iterable[Expr]) -> Cell:
    known = [evaluate(index, {}) for index in indices]
    return buffer, () if None in known else tuple(map(int, known))


def _all_cells(buffer: Buffer) -> set[Cell]:
    shape = [ir.static(size) or 0 for size in ir.shape_of(buffer)]
    places = itertools.product(*map(range, shape)) if math.prod(shape) <= _MAX_CELLS else ()
    return {(buffer, place) for place in ((), *places)}


def with_array_loops_unrolled(body: Stmt) -> Stmt:
    """For bounding only. A short array may hold a shape, whose elements have unlike bounds."""

    def visit(loop: Stmt) -> list[Stmt] | None:
        if type(loop) is not ir.For or not 0 < (ir.static(loop.extent) or 0) <= _MAX_UNROLLED:
            return None
        own = (item for item in effects_of(loop).accesses if loop.loop_var in walk.variables(*item.indices or ()))
        is_wanted = any(ir.space_of(item.buffer) != ir.GLOBAL and ir.dtype_of(item.buffer) == "int32" for item in own)
        if not is_wanted or walk.find(loop.body, ir.For) or walk.leaves_early(loop.body):
            return None
        return [walk.substitute(loop.body, {loop.loop_var: place}) for place in range(int(loop.extent.value))]

    return walk.rewrite_statements(body, visit)


def _is_sentinel(bound: Expr) -> bool:
    """Such a literal is left unfolded until something is computed from it."""
    return type(bound) is ir.Cast and ir.static(bound.value) is not None


class SizeBounds:
    def __init__(self, kernel: Kernel, func: ir.PrimFunc) -> None:
        self.facts = kernel.facts()
        tensors = list(filter(ir.is_buffer, func.params))
        self.longest = max((ir.static(size) or 0 for tensor in tensors for size in tensor.ty.shape), default=0)
        self.sizes = walk.variables(*(size for tensor in tensors for size in (*tensor.ty.shape, *tensor.ty.strides)))
        self.extents = dict(zip((*kernel.block_vars, kernel.thread_var), (*kernel.grid, kernel.threads), strict=True))
        self.cells: dict[Buffer, set[Cell]] = defaultdict(set)
        self.reached: dict[Expr | Cell, Expr | None] = {}
        """The bounds of names, and those of cells at the statement that is being visited."""

    def follow(self, body: Stmt, visit: Visitor) -> Stmt:
        """Rewrite each statement in turn. `visit` also gets what the sizes satisfy whenever it runs."""
        for access in effects_of(body).accesses:
            if ir.dtype_of(buffer := access.buffer) in INDEX_TYPES and ir.space_of(buffer) != ir.GLOBAL:
                self.cells[buffer] |= {_cell(buffer, access.indices)} if access.indices else _all_cells(buffer)
        self.reached = {}
        return self._follow(body, visit, True)

    def is_exact(self, expr: Expr) -> bool:
        """Whether the launcher can always compute it."""
        kinds = {type(node) for node in walk.subexpressions(expr) if ir.static(getattr(node, "b", 0)) is None}
        is_partial = kinds & {ir.FloorDiv, ir.FloorMod, ir.Div, ir.Mod, ir.LShift, ir.RShift}
        return is_index(expr) and walk.variables(expr) <= self.sizes and not is_partial

    def guarded(self, guard: Expr, condition: Expr) -> Expr:
        return ir.all_of([guard, condition]) if self.is_exact(condition) else guard

    def _follow(self, stmt: Stmt, visit: Visitor, guard: Expr) -> Stmt:
        kind = type(stmt)
        if kind is ir.For:
            self.extents[stmt.loop_var] = stmt.extent
            self.reached[stmt.loop_var] = self.of(stmt.extent - 1)
        written = self.cells.keys() & effects_of(stmt).writes if self.cells and kind is not ir.SeqStmt else ()
        cells = {cell for buffer in written for cell in self.cells[buffer]}
        before = {cell: self.reached.get(cell) for cell in cells}
        if kind in (ir.For, ir.While) and cells:
            # Iterations that store at run-time indices most likely do so in different elements.
            cells = {cell for cell in cells if cell[1]}
            self._enter_loop(stmt, {cell: before[cell] for cell in cells})
            self.reached |= {cell: before[cell] for cell in before.keys() - cells}
        new, ends, bodies = visit(stmt, guard), [before] if kind in (ir.For, ir.While) else [], walk.children(stmt)
        if kind is ir.IfThenElse:
            sides = []
            for body, test in zip((*bodies, ir.seq()), (stmt.condition, ir.negate(stmt.condition)), strict=False):
                self.reached |= before
                sides.append(self._follow(body, visit, self.guarded(guard, test)))
                ends.append({cell: self.reached.get(cell) for cell in cells})
            self.reached |= {cell: self._either(stmt.condition, *(end[cell] for end in ends)) for cell in cells}
            is_same = all(side is body for side, body in zip(sides, bodies, strict=False))
            return new if is_same else walk.rebuild(new, bodies=sides)
        new = walk.map_children(new, lambda child: self._follow(child, visit, guard))
        if kind is ir.Bind:
            self.reached[stmt.var] = self._kept(stmt.value)
        elif kind is ir.BufferStore and stmt.buffer in written:
            cell = _cell(stmt.buffer, stmt.indices)
            self.reached |= dict.fromkeys([cell] if cell[1] else cells, self._kept(stmt.value))
        elif ends:
            self.reached |= {cell: self._greatest(before[cell], self.reached.get(cell)) for cell in cells}
        elif not bodies:
            self.reached |= {cell: self._after(ops.tile_op(stmt), cell) for cell in cells}
        return new

    def _after(self, op: ops.TileOp | None, cell: Cell) -> Expr | None:
        if not isinstance(op, ops.Fill | ops.Copy) or (isinstance(op, ops.Copy) and op.atomic):
            return None
        dst, old = op.dst, self.reached.get(cell)
        starts, extents = ([evaluate(item, {}) for item in items] for items in (dst.starts, dst.extents))
        is_placed = bool(cell[1]) and None not in starts + extents
        if isinstance(op, ops.Fill):
            new = self._kept(op.value)
        else:
            new = self._greatest(*map(self.reached.get, self.cells.get(op.src.buffer, ())))
        if not is_placed:
            return new if dst.is_whole else self._greatest(old, new)
        places = zip(cell[1], starts, dst.steps or itertools.repeat(1), strict=False)
        offsets = [divmod(index - start, step) for index, start, step in places]
        if any(rest or not 0 <= offset < extent for (offset, rest), extent in zip(offsets, extents, strict=True)):
            return old
        if isinstance(op, ops.Copy) and len(op.src.axes) == len(dst.axes):
            return self.reached.get(_cell(op.src.buffer, op.src.indices([offsets[dim][0] for dim in dst.axes])), new)
        return new

    def _enter_loop(self, loop: Stmt, before: dict[Cell, Expr | None]) -> None:
        """Bound the cells where the last iteration starts, from what one iteration does to them."""
        starts = {cell: ir.variable("start", "int64") for cell in before}
        self.reached |= starts
        self._follow(loop.body, lambda stmt, guard: stmt, True)
        last = self.reached[loop.loop_var] if type(loop) is ir.For else None
        for cell, start in starts.items():
            end, first = self.reached[cell], before[cell]
            if end is not None and start in walk.variables(end):
                step = self._simplified(end - start)
                end = None if last is None or first is None or ir.static(step) == 0 else first + last * step
            is_known = end is not None and walk.variables(end).isdisjoint(starts.values())
            self.reached[cell] = self._greatest(first, end if is_known else None)

    def _kept(self, value: Expr) -> Expr | None:
        bound = self.of(value) if ir.dtype_of(value) in (*INDEX_TYPES, "bool") else None
        return None if bound is None or sum(1 for _ in walk.subexpressions(bound)) > _MAX_NODES else bound

    def _simplified(self, bound: Expr) -> Expr:
        known = evaluate(bound, {})  # The analyser folds no bitwise operator.
        return ir.cast(self.facts.simplify(bound) if known is None else int(min(max(known, -(2**62)), 2**62)), "int64")

    def _greatest(self, *bounds: Expr | None) -> Expr | None:
        """A literal beyond every dim, such as the start of a search for a minimum, stands for no size."""
        known = [bound for bound in bounds if bound is not None and not _is_sentinel(bound)]
        return self._simplified(reduce(ir.Max, known)) if known else None

    def _either(self, condition: Expr, a: Expr | None, b: Expr | None) -> Expr | None:
        if a is None or b is None or not self.is_exact(condition):
            return self._greatest(a, b)
        return ir.Select(condition, a, b)

    def of(self, expr: Expr) -> Expr | None:
        kind = type(expr)
        if (ir.static(expr) or 0) > max(self.longest, 1024):
            return ir.Cast("int64", ir.as_expr(expr))
        if ir.static(expr) is not None or (kind is ir.Var and expr in self.sizes):
            return ir.cast(expr, "int64")
        if ir.dtype_of(expr) == "bool":
            return self._either(expr, ir.const(1, "int64"), ir.const(0, "int64"))
        if kind is ir.Var and expr in self.extents and expr not in self.reached:
            self.reached[expr] = self.of(self.extents[expr] - 1)
        if kind in (ir.Var, ir.TensorLoad):
            return self.reached.get(expr if kind is ir.Var else _cell(expr.source, expr.indices))
        if ir.dtype_of(expr) not in INDEX_TYPES:
            return None
        operands = walk.operands(expr)
        if ir.is_choice(expr):
            return self._either(operands[0], *map(self.of, operands[1:]))
        if kind is ir.Cast or (ir.call_name(expr) == "abs" and not self.is_exact(operands[0])):
            return self.of(operands[0])
        if kind is ir.BitwiseNot or ir.call_name(expr) == "abs":
            a = self.of(operands[0])
            return a if a is None else -1 - a if kind is ir.BitwiseNot else ir.Max(a, 0 - a)
        return self._of_operation(expr) if kind in (*ARITHMETIC, *BITWISE) else None

    def _of_operation(self, expr: Expr) -> Expr | None:
        kind, a, b = type(expr), self.of(expr.a), self.of(expr.b)
        if a is None or b is None:  # What is clamped to a size may well reach it.
            return self._greatest(a, b) if kind in (ir.Min, ir.Max) else None
        if kind is ir.FloorMod:
            return ir.minimum(a, b - 1)
        if kind in (ir.FloorDiv, ir.Sub, ir.RShift) and not self._is_fixed(expr.b):
            is_counter = kind is ir.Sub and type(expr.b) is ir.Var and expr.b in self.extents
            return a if is_counter and expr.b not in walk.variables(expr.a) else None
        if kind is ir.FloorDiv:
            return a // ir.maximum(b, 1)
        if kind in (ir.LShift, ir.RShift):
            b = self._simplified(ir.maximum(ir.minimum(b, 31), 0))
        elif kind is ir.BitwiseAnd and not (self._is_fixed(expr) or self.facts.bounds(b)[1] < 0):
            kind = ir.Min
        elif kind is ir.BitwiseXor and not self._is_fixed(expr):
            kind = ir.BitwiseOr
        return self._simplified(kind(a, b))

    def _is_fixed(self, expr: Expr) -> bool:
        return walk.is_pure(expr) and walk.variables(expr) <= self.sizes
