"""The vector core's work: bursts, parallel loops and row reductions. Registers hold float32."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilelang.ascend import tiles
from tilelang.ascend.functions import VECTOR_FUNCTIONS
from tilelang.ascend.hardware import LANES
from tilelang.ascend.ops import LoadUB, RowReduce, StoreUB
from tilelang.ascend.passes.vectorize import element_step, is_uniform
from tilelang.ascend.printer.scalars import FLOAT_TYPES, Scalars, float_constant
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access

STORE_BARRIER = "pto.mem_bar(pto.BarrierType.VST_VLD)"
_ALL_LANES = "pto.make_mask(pto.f32, pto.MaskPattern.ALL)"
_BINARY = {
    ir.Add: "pto.vadd", ir.Sub: "pto.vsub", ir.Mul: "pto.vmul", ir.Div: "pto.vdiv",
    ir.Max: "vmath.maximum", ir.Min: "vmath.minimum",
}  # fmt: skip
_EXACT = ("abs", "neg", "floor", "ceil", "trunc", "nearbyint", "copysign", "nanmax", "nanmin")
"""Their results need no rounding to a narrow type."""


class VectorPrinter:
    def __init__(self, scalars: Scalars) -> None:
        self.scalars, self.writer, self.kernel = scalars, scalars.writer, scalars.kernel
        self.lane: Expr = None
        self.mask = ""
        self.registers: dict[Expr, str] = {}
        self.known: dict[str, str] = {}
        """The register that holds the value of each piece of code, since the last store."""
        self.count = 0

    def burst(self, op: LoadUB) -> None:
        size, value = dtypes.size(op.src.dtype), self.scalars.operand
        pointers = [self.scalars.pointer(region.buffer, region.starts) for region in (op.src, op.dst)]
        length, far, near = (
            value(tiles.linear([(count, size)])) for count in (op.length, op.tensor_stride, op.tile_stride)
        )
        if isinstance(op, StoreUB):
            self.writer.call("pto.mte_ub_gm", [*pointers, length, f"nburst=({value(op.rows)}, {near}, {far})"])
        else:
            self.writer.call("pto.mte_gm_ub", [*pointers, "0", length, f"nburst=({value(op.rows)}, {far}, {near})"])

    def define(self, code: str, pair: bool = False) -> str:
        if code not in self.known:
            self.count += 1
            self.known[code] = self.scalars.names.fresh(f"{'mask' if 'make_mask' in code else 'v'}{self.count}")
            self.writer.line(f"{self.known[code]}{', _' if pair else ''} = {code}")
        return self.known[code]

    def apply(self, function: str, *operands: str) -> str:
        return self.define(f"{function}({', '.join(operands)}, {self.mask})")

    def first_lanes(self, count: Expr) -> str:
        return self.define(f"pto.make_mask(pto.f32, {self.scalars.operand(count)})", pair=True)

    @contextlib.contextmanager
    def loops(self, counters: Sequence[Expr], extents: Sequence[Expr], step: int = 1) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for counter, extent in zip(counters, extents, strict=True):
                header = f"pto.for_(0, {self.scalars.operand(extent)}, step={step}) as {self.scalars.name(counter)}"
                stack.enter_context(self.writer.within(header))
            self.known = {}
            yield
            self.known = {}

    @contextlib.contextmanager
    def lanes(self, lane: Expr, extent: Expr) -> Iterator[None]:
        """A loop over whole registers. In it `lane` prints as the position of lane 0."""
        with self.loops([lane], [extent], LANES):
            self.lane = lane
            is_full = self.scalars.facts.is_multiple(extent, LANES)
            self.mask = self.define(_ALL_LANES) if is_full else self.first_lanes(extent - lane)
            yield

    # Parallel loops

    def nest(self, nest: Nest) -> None:
        body = ir.statements(nest.body)
        self.registers = {}
        with self.loops(nest.vars[:-1], nest.extents[:-1]), self.lanes(nest.vars[-1], nest.extents[-1]):
            stored = self.stored_by_earlier_steps(nest)
            for stmt in body:
                found = effects_of(stmt)
                if stored & tiles.storages(self.kernel, found.reads):
                    self.writer.line(STORE_BARRIER)
                    stored = set()
                self.statement(stmt)
                stored |= tiles.storages(self.kernel, found.writes)

    def stored_by_earlier_steps(self, nest: Nest) -> set[Buffer]:
        """The tiles from which a step may load what an earlier step stored."""
        found, facts = effects_of(nest.body), self.scalars.facts

        def moves_forward(accesses: list[Access]) -> bool:
            first = accesses[0]
            if not all(
                other.buffer.same_as(first.buffer) and ir.same(other.indices, first.indices) for other in accesses
            ):
                return False
            steps: list[Any] = [element_step(self.kernel, facts, first.buffer, first.indices, var) for var in nest.vars]
            spans = (inner * facts.bounds(extent)[1] for inner, extent in zip(steps[1:], nest.extents[1:], strict=True))
            return None not in steps and all(outer >= span for outer, span in zip(steps, spans, strict=False))

        return {
            storage
            for storage in tiles.storages(self.kernel, found.writes)
            if not moves_forward(
                [item for item in found.accesses if tiles.share_memory(self.kernel, item.buffer, storage)]
            )
        }

    def statement(self, stmt: Stmt) -> None:
        if type(stmt) is ir.Bind:
            self.registers[stmt.var] = self.value(stmt.value)
            return
        dtype, options = ir.dtype_of(stmt.buffer), []
        if dtype == "float32":
            value = self.value(stmt.value)
        else:
            value = self.apply("vmath.narrow", self.unrounded(stmt.value), FLOAT_TYPES[dtype])
            options = ['dist="PK_B32"']
        self.writer.call("pto.vsts", [value, *self.scalars.place(stmt.buffer, list(stmt.indices)), self.mask, *options])
        self.known = {code: name for code, name in self.known.items() if not code.startswith("pto.vlds")}

    def is_uniform(self, expr: Expr) -> bool:
        return is_uniform(expr, {self.lane, *self.registers})

    def value(self, expr: Expr) -> str:
        register, kind, dtype = self.unrounded(expr), type(expr), ir.dtype_of(expr)
        may_round = kind in (ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Cast) or ir.call_name(expr) in VECTOR_FUNCTIONS
        if dtype == "float32" or not may_round or ir.call_name(expr) in _EXACT or self.is_uniform(expr):
            return register
        return self.define(f"vmath.widen({self.apply('vmath.narrow', register, FLOAT_TYPES[dtype])})")

    def unrounded(self, expr: Expr) -> str:
        kind, name = type(expr), ir.call_name(expr)
        if self.is_uniform(expr):
            return self.apply("pto.vdup", self.scalars.operand(expr))
        if kind is ir.Var:
            return self.registers[expr]
        if isinstance(expr, ir.TensorLoad):
            stride = element_step(self.kernel, self.scalars.facts, expr.source, expr.indices, self.lane)
            return self.load(expr.source, list(expr.indices), broadcast=stride == 0)
        if kind is ir.Cast:
            return self.value(expr.value)
        if name == "if_then_else":
            return self.select(expr.args[0], self.value(expr.args[1]), self.value(expr.args[2]))
        operands = walk.operands(expr)
        if kind in (ir.Add, ir.Mul) and any(map(self.is_uniform, operands)):
            varying, scalar = sorted(operands, key=self.is_uniform)
            return self.apply(f"{_BINARY[kind]}s", self.value(varying), self.scalars.operand(scalar))
        return self.apply(_BINARY.get(kind) or VECTOR_FUNCTIONS[name], *map(self.value, operands))

    def load(self, buffer: Buffer, indices: Sequence[Expr], broadcast: bool = False) -> str:
        bits = dtypes.bits(ir.dtype_of(buffer))
        option = f', dist="BRC_B{bits}"' if broadcast else ', dist="UNPK_B16"' if bits == 16 else ""
        register = self.define(f"pto.vlds({', '.join(self.scalars.place(buffer, indices))}{option})")
        return register if bits == 32 else self.define(f"vmath.widen({register})")

    def select(self, condition: Expr, if_true: str, if_false: str) -> str:
        kind = type(condition)
        if self.is_uniform(condition):
            mask = self.first_lanes(ir.choose(condition, LANES, 0))
        elif kind is ir.Not or kind is ir.NE:
            return self.select(condition.a if kind is ir.Not else ir.EQ(condition.a, condition.b), if_false, if_true)
        elif kind is ir.And:
            return self.select(condition.a, self.select(condition.b, if_true, if_false), if_false)
        elif kind is ir.Or:
            return self.select(condition.a, if_true, self.select(condition.b, if_true, if_false))
        elif dtypes.is_float(ir.dtype_of(condition.a)):
            a, b = self.value(condition.a), self.value(condition.b)
            mask = self.define(f'pto.vcmp({a}, {b}, {self.mask}, "{kind.__name__.lower()}")')
        elif kind is ir.EQ:
            return self.select(
                ir.And(*(bound(condition.a, condition.b) for bound in (ir.LE, ir.GE))), if_true, if_false
            )
        else:
            small, large = (condition.a, condition.b) if kind in (ir.LT, ir.LE) else (condition.b, condition.a)
            room = large - small + int(kind in (ir.LE, ir.GE))  # The condition is `room > 0`.
            form = self.scalars.facts.affine(room, [self.lane])
            if form is not None and form[1][0] > 0:
                room, if_true, if_false = 1 - room, if_false, if_true
            mask = self.first_lanes(ir.minimum(ir.maximum(self.scalars.facts.simplify(room), 0), LANES))
        return self.define(f"pto.vsel({if_true}, {if_false}, {mask})")

    # Reductions

    def row_reduce(self, op: RowReduce) -> None:
        """Lanes gather partial results over a row's registers, and are combined at its end."""
        src, kind = op.src, op.kind.removeprefix("abs")
        kept = [dim for dim in src.axes if dim != op.dim]
        rows, lane, length = [ir.variable("row") for _ in kept], ir.variable("column"), src.extents[op.dim]
        self.scalars.facts.bind_range(lane, length)
        better = {"sum": "", "max": "gt", "min": "lt"}[kind.removeprefix("nan")]
        starts = {"total": {"": 0.0, "gt": -math.inf, "lt": math.inf}[better]}
        starts |= {"nans": 0.0} if kind.startswith("nan") else {}
        with self.loops(rows, [src.extents[dim] for dim in kept]):
            every = self.mask = self.define(_ALL_LANES)
            first = [f"{name}={self.apply('pto.vdup', float_constant(start))}" for name, start in starts.items()]
            loop = self.scalars.names.fresh("partial")
            self.writer.line(f"{loop} = pto.for_(0, {length}, step={LANES}).carry({', '.join(first)})")
            with self.writer.within(loop):
                self.writer.line(f"{self.scalars.name(lane)} = {loop}.iv")
                self.mask = every if length % LANES == 0 else self.first_lanes(length - lane)
                value = self.load(src.buffer, src.indices([lane, *rows], [op.dim, *kept]))
                value = value if kind == op.kind else self.apply("pto.vabs", value)
                self.writer.line(f"{loop}.update({', '.join(self.partial_results(loop, value, better, starts))})")
            self.known, self.mask = {}, every
            total = self.apply(
                {"": "pto.vcadd", "gt": "pto.vcmax", "lt": "pto.vcmin"}[better], f'{loop}.final("total")'
            )
            if "nans" in starts:
                total = self.apply("pto.vadd", total, self.apply("pto.vcadd", f'{loop}.final("nans")'))
            place = self.scalars.place(op.dst.buffer, op.dst.indices(rows))
            self.writer.call("pto.vsts", [total, *place, every, 'dist="1PT_B32"'])

    def partial_results(self, loop: str, value: str, better: str, starts: dict[str, float]) -> list[str]:
        """A NaN never wins a comparison, so the extremes hold none; `nans` keeps it where that is wanted."""
        old = f"{loop}.total"
        if better:
            total = self.define(f'pto.vsel({value}, {old}, pto.vcmp({value}, {old}, {self.mask}, "{better}"))')
        else:
            total = self.define(f"pto.vsel({self.apply('pto.vadd', old, value)}, {old}, {self.mask})")
        if "nans" not in starts:
            return [f"total={total}"]
        noted = f'pto.vsel({loop}.nans, {value}, pto.vcmp({value}, {value}, {self.mask}, "eq"))'
        return [f"total={total}", f"nans={self.define(f'pto.vsel({noted}, {loop}.nans, {self.mask})')}"]
