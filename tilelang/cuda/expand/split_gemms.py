"""A float32 gemm as six bfloat16 gemms, for `wgmma`.

Each operand is exactly the sum of three bfloat16 parts. A's stay in registers, and B's go to shared memory:

    c += a @ b   becomes   p = a2 @ b0 + a0 @ b2 + a1 @ b1 + a1 @ b0 + a0 @ b1 + a0 @ b0;  c += p

The other three products lie below a float's last bit. The tensor cores round toward zero, so `p` starts afresh each
time. Where this does not fit, `mma.sync` does the same with both operands split in registers.
"""

from __future__ import annotations

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.occupancy import gemm_registers
from tilelang.cuda.arch import WARP, WARP_GROUP
from tilelang.cuda.expand.expander import Expander
from tilelang.cuda.layouts.gemm_plan import SPLIT_PARTS
from tilelang.ir import dtypes, ops
from tilelang.ir import nodes as ir
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.ir.region import Region
from tilelang.layout.matrix import matrix_layout

_PRODUCTS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))
_PART = "bfloat16"
_MAX_DEPTH = 128
_LARGEST = dtypes.limits("float32")[1]


def splitting_obstacle(expander: Expander, op: ops.Gemm) -> str:
    (m, n, k), group = op.mnk, expander.group
    if expander.context.on(PassConfigKey.TL_DISABLE_WGMMA):
        return "it is turned off"
    if group.start % WARP_GROUP or group.count % WARP_GROUP or m % (group.count // 2):
        return "each group of 128 threads needs 64 rows of float32 operands"
    if k % 16 or k > _MAX_DEPTH or n % (8 if op.transpose_b else 16):
        return f"float32 operands need a K of at most {_MAX_DEPTH}, and K and N must be multiples of 16"
    if not _band_height(expander, op):
        return "the parts of float32 operands do not fit in registers"
    taken = ir.bytes_in(ir.SHARED, expander.kernel.buffers)
    # Leave room for a second stage of everything.
    if 2 * (taken + SPLIT_PARTS * n * k * dtypes.size(_PART)) > expander.context.machine.shared_bytes:
        return "the parts of float32 operands do not fit in shared memory"
    return ""


def _band_height(expander: Expander, op: ops.Gemm) -> int:
    """The most rows whose parts and product fit in registers beside the operands, or 0."""
    (m, n, k), group, least = op.mnk, expander.group, expander.group.count // 2
    registers = gemm_registers(expander.kernel, expander.context.machine, group)
    room = registers * group.count - m * n - m * k * (op.a.space == ir.FRAGMENT)
    # A later band must not read what an earlier one has written.
    may_overlap = expander.kernel.may_alias(op.a.buffer, op.c.buffer)
    heights = (rows for rows in range(m if may_overlap else least, m + 1, least) if m % rows == 0)
    return max((rows for rows in heights if rows * (n + SPLIT_PARTS * k // 2) <= room), default=0)


def split_gemm(expander: Expander, op: ops.Gemm) -> list[Stmt]:
    """The operands may be any regions. Where registers are short, bands of rows take turns."""
    span, (m, n, k), rows = op.span, op.mnk, _band_height(expander, op)
    b_axes, b_shape, threads = op.matrix_axes(op.b), op.matrix_shape(op.b), expander.group.count
    a = [expander.temporary(op.a, f"part{part}", (rows, k), _PART) for part in range(SPLIT_PARTS)]
    b = [expander.temporary(op.b, f"part{part}", b_shape, _PART, ir.SHARED) for part in range(SPLIT_PARTS)]
    product = expander.temporary(op.c, "product", (rows, n), "float32")

    def band(first: int) -> list[Stmt]:
        def split_a(i: Expr, depth: Expr) -> list[Stmt]:
            return _split(ir.load(op.a.buffer, op.a_indices(first + i, depth)), a, (i, depth), span)

        gemms = (
            ops.Gemm(a[i], b[j], product, ir.as_expr(place == 0), False, op.transpose_b, span=span).to_stmt()
            for place, (i, j) in enumerate(_PRODUCTS)
        )
        return [parallel((rows, k), split_a, span), *gemms, add_product(expander, op, product, first)]

    if rows < m and op.c.space == ir.FRAGMENT and op.c.is_whole and op.c.extents == (m, n):
        expander.kernel.layouts.setdefault(op.c.buffer, matrix_layout(m, n, threads // WARP, 1, threads))
    expander.context.decide(span, "gemm: float32 as six bfloat16 products")
    split_b = parallel(b_shape, lambda *at: _split(op.b.load(at, b_axes), b, at, span), span)
    return [split_b, *(stmt for first in range(0, m, rows) for stmt in band(first))]


def add_product(expander: Expander, op: ops.Gemm, product: Region, first: int = 0) -> Stmt:
    """Finish the gemm's rows from `first` on, in float32, given their product."""
    axes = op.matrix_axes(op.c)
    band = op.c.part([first, 0], product.extents, axes)

    def total(*at: Expr) -> Expr:
        value = ir.cast(ir.load(product.buffer, at), "float32")
        return ir.choose(op.clear, value, ir.Add(ir.cast(band.load(at, axes), "float32"), value))

    return expander.assign(band, total, axes)


def _split(element: Expr, parts: list[Region], at: tuple[Expr, ...], span: Span) -> list[Stmt]:
    """An infinity or a NaN goes into the last part. That meets only the other operand's first, which is no false 0."""
    value, finite, first, second = (ir.variable(name, "float32") for name in ("value", "finite", "first", "second"))
    clamped = ir.Min(ir.Max(value, ir.const(-_LARGEST, "float32")), ir.const(_LARGEST, "float32"))
    names = {value: element, finite: clamped, first: _upper_half(finite), second: _upper_half(ir.Sub(finite, first))}
    values = first, second, ir.Sub(ir.Sub(value, first), second)
    return [
        *(ir.Bind(name, expr, span) for name, expr in names.items()),
        *(ir.store(part.buffer, at, expr, span) for part, expr in zip(parts, values, strict=True)),
    ]


def _upper_half(value: Expr) -> Expr:
    bits = ir.BitwiseAnd(ir.pure("reinterpret", [value], "uint32"), ir.const(0xFFFF0000, "uint32"))
    return ir.pure("reinterpret", [bits], "float32")
