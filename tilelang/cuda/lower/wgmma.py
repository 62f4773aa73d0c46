"""A gemm on `wgmma`, which reads swizzled tiles through descriptors and runs in the background."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from tilelang.cuda.layouts.gemm_plan import PROMOTION_DEPTH, PTX_TYPES, STEP_BYTES, GemmPlan, swapped
from tilelang.cuda.lower.flatten import panel_address
from tilelang.cuda.lowering import Lowering, device, fill, pointer, unrolled
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.ops import Gemm
from tilelang.ir.region import Access, Region
from tilelang.layout import SharedLayout

_FEW_RESULTS = 96


def lower_wgmma(op: Gemm, at: Lowering) -> list[Stmt]:
    gemm = _Wgmma(swapped(op) if op.plan.is_swapped else op, at)
    descriptors = [descriptor.bind(op.span) for descriptor in (gemm.a, gemm.b) if descriptor]
    return [*descriptors, *(gemm.promoted() if op.plan.partials else gemm.in_place())]


class _Wgmma:
    """A warp group's share of the output is cut into slices of 64 rows by `wgmma_n` columns, one instruction each."""

    def __init__(self, op: Gemm, at: Lowering) -> None:
        plan: GemmPlan = op.plan
        self.op, self.at, self.plan, self.span = op, at, plan, op.span
        m, n, k = op.mnk
        self.step = STEP_BYTES // dtypes.size(op.a.dtype)
        self.steps, self.groups_m, columns = k // self.step, plan.warps_m // 4, n // plan.warps_n
        self.slices_across = columns // plan.wgmma_n
        self.slices = m // (16 * plan.warps_m) * self.slices_across
        self.slice_registers = plan.wgmma_n // 2
        self.sums = at.registers[op.c.buffer]
        first_row = at.warp_group % self.groups_m * 64
        first_column = at.warp_group // self.groups_m % plan.warps_n * columns
        self.b = _Descriptor(op.b, op.b_indices(0, first_column), op.transpose_b, at)
        in_shared = op.a.space == ir.SHARED
        self.a = _Descriptor(op.a, op.a_indices(first_row, 0), not op.transpose_a, at) if in_shared else None

    def multiply(self, into: Buffer, first: Expr, part: Expr, depth: Expr, accumulate: Expr) -> Stmt:
        """One step along K of slice `part`, into the registers from `into[first]` on."""
        op, a, row, column = self.op, self.a, part // self.slices_across, part % self.slices_across
        if a is None:
            left = pointer(self.at.registers[op.a.buffer], (row * self.steps + depth) * (self.step // 2), "r")
        else:
            left = a.at(op.a_indices(row * 64 * self.groups_m, depth * self.step))
        right = self.b.at(op.b_indices(depth * self.step, column * self.plan.wgmma_n))
        template = self.plan.wgmma_n, op.a.dtype, op.b.dtype, bool(a and op.transpose_a), not op.transpose_b
        name, target = "wgmma_shared" if a else "wgmma_registers", pointer(into, first, "rw")
        return device(name, target, left, right, accumulate, template=template, span=self.span)

    def batch(self, steps: int, one_step: Callable[[Expr], Stmt]) -> list[Stmt]:
        fence, commit = (device(name, span=self.span) for name in ("wgmma_fence", "wgmma_commit"))
        return [fence, unrolled(steps, one_step, self.span, "k"), commit]

    def in_place(self) -> list[Stmt]:
        op, span, size = self.op, self.span, self.slice_registers

        def one_step(depth: Expr) -> Stmt:
            keeps = ir.as_expr(True) if ir.static(op.clear) == 0 else ir.Or(ir.as_expr(depth > 0), ir.negate(op.clear))
            return unrolled(self.slices, lambda part: self.multiply(self.sums, part * size, part, depth, keeps), span)

        issue = [*_pin_registers(op.accesses(), self.at, span), *self.batch(self.steps, one_step)]
        if not op.is_async:
            return [*issue, *await_gemms(0, op.accesses(), self.at, span)]
        # NVRTC takes a time cubic in `size` for an instruction whose results leave a loop as they are.
        return [*issue, *_pin_registers([op.c.write()] if size > _FEW_RESULTS else [], self.at, span)]

    def promoted(self) -> list[Stmt]:
        """Each job sums `PROMOTION_DEPTH` of K for one slice from zero, and the threads add that to the accumulator.

        With two sets of partial sums, the next job runs during the addition.
        """
        span, size, ahead = self.span, self.slice_registers, self.plan.partials - 1
        interval = min(self.steps, PROMOTION_DEPTH // self.step)
        jobs = -(-self.steps // interval) * self.slices
        partial = ir.new_buffer("partial_sums", [self.plan.partials * size], "float32", ir.LOCAL)

        def first(job: Expr) -> Expr:
            return job % self.plan.partials * size

        def issue(job: Expr) -> list[Stmt]:
            def one_step(offset: Expr) -> Stmt:
                depth = job // self.slices * interval + offset
                multiply = self.multiply(partial, first(job), job % self.slices, depth, ir.as_expr(offset > 0))
                return ir.when(self.steps % interval == 0 or depth < self.steps, multiply, span=span)

            return [_pin(partial, first(job), size, span), *self.batch(interval, one_step)]

        def promote(job: Expr, pending: int) -> list[Stmt]:
            def total(register: Expr) -> Expr:
                return ir.Add(ir.load(self.sums, [start + register]), ir.load(partial, [first(job) + register]))

            start, wait = job % self.slices * size, device("wgmma_wait", template=(pending,), span=span)
            return [wait, _pin(partial, first(job), size, span), fill(self.sums, total, span, size, start)]

        return [
            ir.AllocBuffer(partial),
            ir.when(self.op.clear, fill(self.sums, lambda _: 0, span), span=span),
            *_pin_registers([self.op.a.read()], self.at, span),
            *(issue(0) if ahead else ()),
            unrolled(jobs - ahead, lambda job: [*issue(job + ahead), *promote(job, ahead)], span, "job"),
            *(promote(jobs - 1, 0) if ahead else ()),
            *_pin_registers([self.op.a.read()], self.at, span),
        ]


def await_gemms(pending: int, finished: Iterable[Access], at: Lowering, span: ir.Span) -> list[Stmt]:
    return [device("wgmma_wait", template=(pending,), span=span), *_pin_registers(finished, at, span)]


def _pin(array: Buffer, first: Expr, count: int, span: ir.Span) -> Stmt:
    """Keep the CUDA compiler from moving uses of these registers across this point."""
    start = ir.address(ir.load(array, ir.unflatten(first, ir.shape_of(array))), "rw")
    return device("pin_registers", start, template=(count,), span=span)


def _pin_registers(accesses: Iterable[Access], at: Lowering, span: ir.Span) -> list[Stmt]:
    buffers = dict.fromkeys(access.buffer for access in accesses)
    arrays = [at.registers[buffer] if ir.space_of(buffer) == ir.FRAGMENT else buffer for buffer in buffers]
    return [_pin(array, 0, math.prod(ir.shape_of(array)), span) for array in arrays if ir.space_of(array) == ir.LOCAL]


class _Descriptor:
    """The descriptor of the warp group's first block of an operand. Other blocks are offsets from it."""

    def __init__(self, region: Region, origin: list[Expr], is_k_major: bool, lowering: Lowering) -> None:
        self.region, self.origin, self.is_k_major = region, origin, is_k_major
        self.layout: SharedLayout = lowering.kernel.layouts[region.buffer]
        self.var = ir.variable(f"{region.buffer.name}_descriptor", "uint64")

    def bind(self, span: ir.Span) -> Stmt:
        shape = self.layout.swizzle, 16 if self.is_k_major else self.layout.rows * self.layout.swizzle
        start = panel_address(self.region.buffer, self.origin, "r")
        return ir.Bind(self.var, ir.pure("matrix_descriptor", [start], "uint64", template=shape), span)

    def at(self, indices: list[Expr]) -> Expr:
        elements = self.layout.unswizzled_offset(indices) - self.layout.unswizzled_offset(self.region.starts)
        distance = ir.cast(elements * dtypes.size(self.region.dtype), "int32")
        return ir.pure("advance_descriptor", [self.var, distance], "uint64")


def instruction_source(name: str, template: tuple[int, str, str, bool, bool], signature: str) -> str:
    """The inline assembly for one shape, whose operand list no C++ template can spell."""
    width, a, b, transpose_a, transpose_b = template
    count, is_integer, size = width // 2, dtypes.is_integer(a), dtypes.size(a)
    from_registers = name == "wgmma_registers"
    left = "{" + ", ".join(f"%{count + index}" for index in range(4)) + "}" if from_registers else f"%{count}"
    right = count + (4 if from_registers else 1)
    flags = [] if is_integer else [1, 1]
    flags += [] if size != 2 else [int(transpose_b)] if from_registers else [int(transpose_a), int(transpose_b)]
    kind, constraint = ("s32", "r") if is_integer else ("f32", "f")
    accumulators = [
        ",".join(f"%{index}" for index in range(first, min(first + 24, count))) for first in range(0, count, 24)
    ]
    outputs = [f'TL_OPERANDS_16("+{constraint}", d, {first})' for first in range(0, count - 15, 16)]
    outputs += [f'TL_OPERANDS_4("+{constraint}", d, {first})' for first in range(count - count % 16, count, 4)]
    a_type, a_inputs = (
        ("const void*", 'TL_OPERANDS_4("r", ((const uint32_t*)a), 0)') if from_registers else ("uint64_t", '"l"(a)')
    )
    return "\n".join([
        f"template <> TL_DEVICE void tl::{name}<{signature}>(",
        f"    {'int' if is_integer else 'float'}* d, {a_type} a, uint64_t b, bool accumulate) {{",
        f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{right + 1}, 0;"',
        f'    "wgmma.mma_async.sync.aligned.m64n{width}k{STEP_BYTES // size}.{kind}.{PTX_TYPES[a]}.{PTX_TYPES[b]} {{"',
        '    "' + ',"\n    "'.join(accumulators) + '"',
        f'    "}}, {left}, %{right}, {", ".join(["p", *map(str, flags)])};}}"',
        "    : " + ",\n      ".join(", ".join(outputs[first : first + 3]) for first in range(0, len(outputs), 3)),
        f'    : {a_inputs}, "l"(b), "r"(int(accumulate)));',
        "}",
    ])  # fmt: skip
