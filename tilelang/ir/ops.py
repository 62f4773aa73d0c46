"""Tile operations: typed views of `tl.*` calls, each declaring what it reads and writes.

Fields that hold a `Region` or that are named in `scalars` become the call's arguments; the
rest become its attributes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.intrinsics import EFFECTS, Effect
from tilelang.ir.nodes import Expr, Span, Stmt
from tilelang.ir.region import Access, Region

_Op = TypeVar("_Op", bound="TileOp")
_registry: dict[str, type[TileOp]] = {}
_COMBINER_OPERAND = "combiner_operand"


@dataclass(frozen=True, eq=False)
class TileOp:
    """An operation that all threads of a group do together."""

    names: ClassVar[tuple[str, ...]] = ()
    scalars: ClassVar[tuple[str, ...]] = ()
    effect: ClassVar[Effect] = Effect.MEMORY
    starts_accesses: ClassVar[bool] = True
    """Whether earlier accesses by other threads must be over before this runs."""
    ends_accesses: ClassVar[bool] = True
    """Whether its accesses are complete, in the threads that made them, once it has run."""
    span: Span = field(default=None, kw_only=True)

    def __init_subclass__(cls) -> None:
        _registry.update(dict.fromkeys(cls.names, cls))
        EFFECTS.update(dict.fromkeys(cls.names, cls.effect))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_collective(self) -> bool:
        return True

    def accesses(self) -> list[Access]:
        raise NotImplementedError

    def lower(self, at: Any) -> list[Stmt]:
        """Per-thread code. An operation that belongs to a back end defines this itself."""
        raise NotImplementedError

    def replace(self: _Op, **changes: Any) -> _Op:
        return dataclasses.replace(self, **changes)

    def to_call(self) -> Expr:
        operands: dict[str, Any] = {}
        attrs: dict[str, Any] = {}
        for item in dataclasses.fields(self):
            value = getattr(self, item.name)
            if isinstance(value, Region):
                operands[item.name] = value.to_node()
                attrs[f"{item.name}_steps"] = value.steps or None
            elif item.name in self.scalars and value is not None:
                operands[item.name] = value
            elif item.name != "span" and value is not item.default:
                attrs[item.name] = value
        return ir.call(self.name, operands.values(), "void", operands=tuple(operands), **attrs)

    def to_stmt(self) -> Stmt:
        return ir.Evaluate(self.to_call(), self.span)


@lru_cache(maxsize=16384)
def tile_op(stmt: Stmt) -> TileOp | None:
    """The tile operation that `stmt` performs, if it is one."""
    return _decode(stmt) if type(stmt) is ir.Evaluate and ir.call_name(stmt) in _registry else None


def find(root: Stmt, kind: type[_Op]) -> list[_Op]:
    """The tile operations of this kind, in program order."""
    return [op for op in map(tile_op, walk.substatements(root)) if isinstance(op, kind)]


def rewrite(root: Stmt, kind: type[_Op], change: Callable[[_Op], Any]) -> Stmt:
    """`walk.rewrite_statements` on the tile operations of this kind."""
    return walk.rewrite_statements(root, lambda stmt: change(op) if isinstance(op := tile_op(stmt), kind) else None)


def _decode(stmt: Stmt) -> TileOp:
    fields = ir.call_attrs(stmt.value)
    for name, arg in zip(fields.pop("operands"), ir.items(stmt.value.args), strict=True):
        steps = fields.pop(f"{name}_steps", ())
        fields[name] = Region.from_node(arg, steps) if type(arg) is ir.TensorRegion else arg
    return _registry[ir.call_name(stmt)](**fields, span=stmt.span)


@dataclass(frozen=True, eq=False)
class Copy(TileOp):
    """`dst = src` with conversion, or an atomic update of `dst` when `atomic` names an operator.

    The regions' non-unit dims pair up in order. `tile` says whose extents are iterated; where
    the other side is shorter, it reads as zero or is not written.
    """

    names = ("copy",)
    src: Region
    dst: Region
    tile: str = "src"
    per_thread: bool = False
    """Each thread does the whole copy, as it does when a side is its own local array."""
    atomic: str = ""
    memory_order: str = ""
    disable_tma: bool = False
    eviction_policy: str = ""
    coalesced_width: int = 0
    loop_layout: Any = None
    is_async: bool = False
    """The program waits for the copy itself (`T.async_copy`)."""

    @property
    def shape(self) -> tuple[Expr, ...]:
        return (self.src if self.tile == "src" else self.dst).shape

    @property
    def is_collective(self) -> bool:
        return not self.per_thread

    def accesses(self) -> list[Access]:
        return [self.src.read(), self.dst.write(atomic=bool(self.atomic))]


@dataclass(frozen=True, eq=False)
class Fill(TileOp):
    names = ("fill",)
    scalars = ("value",)
    dst: Region
    value: Expr

    @property
    def is_collective(self) -> bool:
        return self.dst.space != ir.LOCAL

    def accesses(self) -> list[Access]:
        return [self.dst.write()]


@dataclass(frozen=True, eq=False)
class Gemm(TileOp):
    """`c += a @ b`, or `c = a @ b` when `clear` holds. Each operand's matrix spans its `*_axes`."""

    names = ("gemm",)
    scalars = ("clear",)
    a: Region
    b: Region
    c: Region
    clear: Expr
    transpose_a: bool = False
    transpose_b: bool = False
    policy: int = 0
    tf32: bool = False
    promotion: int = 0
    """If not 0, the tensor cores' partial sums are added to `c` in float32, and may take this many registers."""
    is_async: bool = False
    """Something else waits for the result: the program (`T.wgmma_gemm`) or the scheduler."""
    plan: Any = None
    """The back end's choice of instructions."""

    @staticmethod
    def matrix_axes(region: Region) -> tuple[int, ...]:
        """The two dims that hold the matrix: the non-unit ones, completed from the last dim."""
        axes = set(region.axes)
        for dim in reversed(range(len(region.extents))):
            if len(axes) < 2:
                axes.add(dim)
        return tuple(sorted(axes))

    @staticmethod
    def matrix_shape(region: Region, transposed: bool = False) -> tuple[Expr, ...]:
        shape = tuple(region.extents[dim] for dim in Gemm.matrix_axes(region))
        return shape[::-1] if transposed else shape

    @property
    def mnk(self) -> tuple[int, int, int]:
        m, n = self.matrix_shape(self.c)
        return m, n, self.matrix_shape(self.a, self.transpose_a)[1]

    @property
    def operands(self) -> tuple[tuple[Region, bool], ...]:
        """A and B, each with whether K is its last dim."""
        return (self.a, not self.transpose_a), (self.b, self.transpose_b)

    def a_indices(self, m: Expr, k: Expr) -> list[Expr]:
        return self.a.indices((k, m) if self.transpose_a else (m, k), self.matrix_axes(self.a))

    def b_indices(self, k: Expr, n: Expr) -> list[Expr]:
        return self.b.indices((n, k) if self.transpose_b else (k, n), self.matrix_axes(self.b))

    def accesses(self) -> list[Access]:
        asynchronous = self.plan is not None and self.plan.wgmma_n > 0
        old = [] if ir.static(self.clear) == 1 else [self.c.read()]
        return [self.a.read(asynchronous), self.b.read(asynchronous), *old, self.c.write()]


@dataclass(frozen=True, eq=False)
class Combining(TileOp):
    """An operation that combines the elements along a dim, by a `kind` of `combine` or by the program's function."""

    scalars = ("combine", "identity")
    src: Region
    dst: Region
    kind: str
    dim: int
    combine: Expr = field(default=None, kw_only=True)
    """For the kind "custom", an expression of `combiner_operand`s. It is associative, but need not commute."""
    identity: Expr = field(default=None, kw_only=True)
    field_types: tuple[str, ...] = field(default=(), kw_only=True)
    """If the function is the program's own, the types that an element packs. The simulator then tests its laws."""

    @property
    def combiner(self) -> str:
        return self.kind.removeprefix("abs")

    def combined(self, earlier: Expr, later: Expr) -> Expr:
        def filled(expr: Expr) -> Expr:
            is_operand = ir.call_name(expr) == _COMBINER_OPERAND
            return (earlier, later)[int(expr.args[0])] if is_operand else walk.map_operands(expr, filled)

        return accumulate(self.combiner, earlier, later) if self.combine is None else filled(self.combine)

    def neutral(self, dtype: str) -> Expr:
        return identity(self.combiner, dtype) if self.identity is None else self.identity


@dataclass(frozen=True, eq=False)
class Reduce(Combining):
    """Combine `src` along `dim` into `dst`; unless `clear`, the old `dst` is combined in once.

    `kind` is a key of `combine`, or one with "abs" before it, or "argmax", "argmin" or "custom".
    """

    names = ("reduce",)
    clear: bool = True
    scratch: Region | None = None
    is_per_thread: bool = False
    """Whether each thread combines only the elements that it holds."""

    @property
    def dtype(self) -> str:
        """What it combines in. Only a sum or an absolute value can leave the source's type."""
        widens = self.kind.endswith("sum") or self.kind.startswith("abs")
        return dtypes.accumulator(dtypes.promote(self.src.dtype, self.dst.dtype) if widens else self.src.dtype)

    def term(self, element: Expr) -> Expr:
        """What an element of `src` contributes, in the type of `dst`."""
        value, dtype = ir.cast(element, self.dst.dtype), self.dst.dtype
        needs_abs = self.kind.startswith("abs") and not dtypes.is_unsigned(dtype)
        return ir.pure("abs", [value], dtype) if needs_abs else value

    def accesses(self) -> list[Access]:
        old = [] if self.clear else [self.dst.read()]
        return [self.src.read(), *old, self.dst.write(), *scratch_accesses(self.scratch)]


@dataclass(frozen=True, eq=False)
class Scan(Combining):
    """The running "sum", "max" or "custom" value of `src` along `dim`, into `dst` of the same extents."""

    names = ("cumsum", "cummax", "scan")
    reverse: bool = False
    exclusive: bool = False
    """Whether each result leaves its own element out. Only a "custom" scan does."""
    scratch: Region | None = None

    @property
    def name(self) -> str:
        return "scan" if self.kind == "custom" else f"cum{self.kind}"

    @property
    def dtype(self) -> str:
        return running_dtype(self.src.dtype, self.dst.dtype)

    @property
    def combiner(self) -> str:
        # As in torch, a NaN stays in a running maximum.
        return "nanmax" if self.kind == "max" else self.kind

    def total(self, dst: Region) -> Reduce:
        """The reduction that gives its last value."""
        combine = self.combine
        if combine is not None and self.reverse:
            combine = self.combined(combiner_operand(1, self.src.dtype), combiner_operand(0, self.src.dtype))
        return Reduce(self.src, dst, self.combiner, self.dim, combine=combine, identity=self.identity, span=self.span)

    def accesses(self) -> list[Access]:
        return [self.src.read(), self.dst.write(), *scratch_accesses(self.scratch)]


def running_dtype(src: str, dst: str) -> str:
    """What a scan keeps its running value in, so that each result is rounded once. Integer results add integers."""
    if dtypes.is_float(src) and not dtypes.is_float(dst):
        return dst
    return dtypes.promote(dtypes.accumulator(src), dtypes.accumulator(dst))


def combiner_operand(side: int, dtype: str) -> Expr:
    """Stands for the earlier (0) or the later (1) value in `Combining.combine`."""
    return ir.pure(_COMBINER_OPERAND, [side], dtype)


@dataclass(frozen=True, eq=False)
class Await(TileOp):
    """Wait until at most `pending` groups of asynchronous "copy" or "gemm" work are unfinished.

    Statements that touch none of its accesses may pass it. For "store" work it follows the call that does the waiting.
    """

    names = ("await",)
    is_collective = False
    starts_accesses = False
    work: str
    pending: int
    finished: tuple[Access, ...] = ()
    """The accesses that this may bring to an end."""

    def accesses(self) -> list[Access]:
        return list(self.finished)


def scratch_accesses(scratch: Region | None) -> list[Access]:
    return [] if scratch is None else [scratch.write(), scratch.read()]


def atomic(operator: str, element: Expr, value: Expr, order: str = "relaxed") -> Expr:
    """An atomic "add", "max" or "min" on the element that `element` loads. It yields the old value."""
    dtype = ir.dtype_of(element)
    operands = [ir.address(element, "atomic", 1), ir.cast(value, dtype)]
    # An order stronger than relaxed also orders the accesses around it.
    if order == "relaxed":
        return ir.call("atomic", operands, dtype, operator=operator, order=order)
    return ir.call("ordered_atomic", operands, dtype, operator=operator, order=order)


def added_element(stmt: Stmt) -> Expr | None:
    """The element to which this statement adds atomically, in no order and with no result."""
    is_addition = ir.call_name(stmt) == "atomic" and ir.call_attrs(stmt.value)["operator"] == "add"
    return stmt.value.args[0].args[0] if is_addition else None


def combine(kind: str, a: Expr, b: Expr) -> Expr:
    """One step of a reduction. "max" and "min" skip NaNs; "nanmax" and "nanmin" keep them."""
    dtype = ir.dtype_of(a)
    if dtype == "bool":
        # `b` goes first because it may be a shuffle, which no lane may skip.
        return ir.And(b, a) if kind in ("min", "nanmin", "bitand") else ir.NE(a, b) if kind == "bitxor" else ir.Or(b, a)
    if kind in ("nanmax", "nanmin") and dtypes.is_float(dtype):
        return ir.pure(kind, [a, b], dtype)
    return _COMBINERS[kind.removeprefix("nan")](a, b)


def accumulate(kind: str, a: Expr, b: Expr) -> Expr:
    """`combine` for terms that come in no fixed order. An integer sum wraps, so that only its total need fit."""
    result = combine(kind, a, b)
    return ir.wrapping(result) if kind == "sum" and ir.dtype_of(a) in ("int32", "int64") else result


_COMBINERS = {
    "sum": ir.Add, "max": ir.Max, "min": ir.Min,
    "bitand": ir.BitwiseAnd, "bitor": ir.BitwiseOr, "bitxor": ir.BitwiseXor,
}  # fmt: skip


def identity(kind: str, dtype: str) -> Expr:
    kind = kind.removeprefix("nan")
    if kind in ("max", "min"):
        low, high = (-math.inf, math.inf) if dtypes.is_float(dtype) else dtypes.limits(dtype)
        return ir.const(low if kind == "max" else high, dtype)
    return ir.const(-1 if kind == "bitand" else 0, dtype)
