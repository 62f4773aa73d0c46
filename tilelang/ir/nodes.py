"""TVM's node classes, and constructors and accessors for them.

Everything that depends on the spelling of TVM's API is here or in `walk` and `facts`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, reduce
from itertools import repeat
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, DictAttrs, Range, StringImm, TensorLoad, TensorRegion, Var
from tvm.ir import Expr as _Expression
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import (
    EQ,
    GE,
    GT,
    LE,
    LT,
    NE,
    Add,
    AllocBuffer,
    And,
    AttrStmt,
    Bind,
    BitwiseAnd,
    BitwiseNot,
    BitwiseOr,
    BitwiseXor,
    Break,
    BufferStore,
    Cast,
    Continue,
    Div,
    Evaluate,
    FloatImm,
    FloorDiv,
    FloorMod,
    For,
    ForKind,
    IfThenElse,
    IntImm,
    LShift,
    Max,
    Min,
    Mod,
    Mul,
    Not,
    Or,
    PrimFunc,
    RShift,
    Select,
    SeqStmt,
    Sub,
    While,
)  # fmt: skip

from tilelang.errors import Location
from tilelang.ir import dtypes
from tilelang.ir.intrinsics import EFFECTS, ORDERS, UNKNOWN, Effect

Expr: TypeAlias = Any
"""A TVM expression; a Python int where a constant is allowed."""
Stmt: TypeAlias = Any
Buffer: TypeAlias = Any
"""A `Var` of buffer type."""
Span: TypeAlias = Any

GLOBAL, SHARED, FRAGMENT, LOCAL, BARRIER = "global", "shared", "fragment", "local", "barrier"
PARTIAL = "local.partial"
"""Scope of a reducer's partial results: a fragment of which each thread touches only its own registers."""
_SPACES = {"local.fragment": FRAGMENT, PARTIAL: FRAGMENT, "shared.barrier": BARRIER, "": GLOBAL}
_MAX_INTERNED = 32768
_interned: dict[int, Any] = {}
"""By a node's address, which holding the node keeps valid."""


def interned(node: Any) -> Any:
    """The Python object that stands for this node. Each read of a field makes a new one.

    Sets and dicts then find it without TVM's slow `==`, and it keeps what has been found out about the node.
    """
    if len(_interned) > _MAX_INTERNED:
        _interned.clear()
    return _interned.setdefault(node.__chandle__(), node)


@cache
def op(name: str, is_pure: bool, /) -> Any:
    """The registered TVM op `tl.<name>`."""
    kind = (tirx.CallEffectKind.Pure if is_pure else tirx.CallEffectKind.Opaque).value
    tvm.ir.register_op_attr(f"tl.{name}", "TCallEffectKind", kind)
    tvm.ir.register_op_attr(f"tl.{name}", "TScriptPrinterName", name)
    return tvm.ir.Op.get(f"tl.{name}")


make_node = tvm_ffi.get_global_func("ffi.MakeObjectFromPackedArgs")
"""(type key, then each field's name and value)."""
new_call = tvm_ffi.get_global_func("ir.Call")
"""(type, op, operands, attributes, types, span). The Python constructor runs three imports each time."""


@cache
def _type_named(dtype: str) -> Any:
    return tvm.ir.PointerType(tvm.ir.PrimType("void")) if dtype == "handle" else tvm.ir.PrimType(dtype)


def _call(operation: Any, args: Iterable[Any], dtype: str, attrs: dict[str, Any]) -> Expr:
    operands = [StringImm(arg) if isinstance(arg, str) else as_expr(arg) for arg in args]
    attrs = {key: value for key, value in attrs.items() if value is not None}
    return new_call(_type_named(dtype), operation, operands, DictAttrs(attrs) if attrs else None, (), None)


def call(name: str, args: Iterable[Any] = (), dtype: str = "void", **attrs: Any) -> Expr:
    """A call with the effects that `intrinsics.EFFECTS` gives it."""
    return _call(op(name, False), args, dtype, attrs)


def pure(name: str, args: Iterable[Any], dtype: str, **attrs: Any) -> Expr:
    """A call whose value follows from its arguments alone."""
    return _call(op(name, True), args, dtype, attrs)


def invoke(name: str, *args: Any, span: Span = None, **attrs: Any) -> Stmt:
    """A statement that calls an intrinsic for its effect. The attribute `template` gives its template arguments."""
    return Evaluate(call(name, args, **attrs), span)


def call_name(node: Any) -> str:
    """The op's name without its namespace, for a call or a statement that is one; otherwise ""."""
    if type(node) is not Evaluate and type(node) is not Call:
        return ""
    if (name := node.__dict__.get("_tl_name")) is None:
        name = call_name(node.value) if type(node) is Evaluate else node.op.name.rpartition(".")[2]
        node.__dict__["_tl_name"] = name  # Every pass asks, and reading a field is slow.
    return name


@cache
def _effect_of(name: str) -> Effect:
    if name.startswith("tl.") and name[3:] in EFFECTS:
        return EFFECTS[name[3:]]
    return Effect.NONE if int(tvm.ir.Op.get(name).get_attr("TCallEffectKind")) <= 1 else UNKNOWN


def call_effect(node: Any) -> Effect:
    """The effects of a call, or of a statement that is one, without those of its arguments."""
    if type(node) is Evaluate:
        node = node.value
    if type(node) is not Call:
        return Effect.NONE
    name = node.op.name
    return Effect.MEMORY | ORDERS[str(node.attrs["order"])] if name == "tl.ordered_atomic" else _effect_of(name)


def is_impure_call(node: Expr) -> bool:
    return type(node) is Call and bool(call_effect(node))


def call_attrs(node: Expr) -> dict[str, Any]:
    if (found := node.__dict__.get("_tl_attrs")) is None:
        found = node.__dict__["_tl_attrs"] = {} if node.attrs is None else _plain_entries(node.attrs)
    return found.copy()


derives: Callable[[type, type], bool] = cache(lambda kind, base: base in kind.__mro__)
"""`issubclass`. TVM's classes are abstract, so that is slow, and asks every subclass about each new type."""
_array_item, _array_size = (tvm_ffi.get_global_func(f"ffi.Array{name}") for name in ("GetItem", "Size"))
_variable = tvm_ffi.get_global_func("ir.Var")
_sequence = tvm_ffi.get_global_func("tirx.SeqStmt")  # Its Python constructor inspects each statement, slowly.


def items(array: Any) -> tuple[Any, ...]:
    """The elements of a TVM array, several times faster than iterating over it."""
    return tuple(map(_array_item, repeat(array), range(_array_size(array))))


def plain(value: Any) -> Any:
    """An attribute's value with TVM's containers turned back into Python's."""
    if type(value) is tvm_ffi.Array:
        return tuple(map(plain, items(value)))
    return str(value) if isinstance(value, str) else value


def attrs_of(loop: Stmt) -> dict[str, Any]:
    """A loop's annotations, which `well_formed.LOOP_ATTRS` lists."""
    return _attrs(loop).copy()


_attrs = lru_cache(maxsize=4096)(lambda loop: _plain_entries(loop.annotations))


def _plain_entries(table: Any) -> dict[str, Any]:
    return {str(key): plain(value) for key, value in table.items()}


# Expressions


def is_expr(value: Any) -> bool:
    return type(value) is Call or (derives(type(value), _Expression) and type(value.ty) is tvm.ir.PrimType)


_MAX_TYPES = 1024
_type_names: dict[int, tuple[str, Any]] = {}
"""By a type's address, which holding the type keeps valid. TVM shares the nodes, but is slow to name or hash them."""


def dtype_of(value: Expr) -> str:
    """The type of an expression, or the element type of a buffer."""
    expr = value if derives(type(value), _Expression) else as_expr(value)
    if (name := expr.__dict__.get("_tl_dtype")) is None:
        name = expr.__dict__["_tl_dtype"] = type_name(expr.ty)
    return name


def type_name(ty: Any) -> str:
    """The `dtype_of` an expression or a buffer of this type."""
    if type(ty) is tirx.BufferType:
        ty = ty.dtype
    if type(ty) is not tvm.ir.PrimType:
        return "handle"
    if (entry := _type_names.get(ty.__chandle__())) is None:
        if len(_type_names) > _MAX_TYPES:
            _type_names.clear()
        entry = _type_names[ty.__chandle__()] = str(ty.dtype), ty
    return entry[0]


_integer: Callable[[str, int], Expr] = lru_cache(maxsize=1024)(IntImm)


def const(value: float, dtype: str) -> Expr:
    if type(value) is int and dtype == "int32" and -(2**31) <= value < 2**31:
        return _integer(dtype, value)
    if dtypes.lanes(dtype) > 1:
        return pure("pack", [const(value, dtypes.scalar(dtype))] * dtypes.lanes(dtype), dtype)
    if dtype == "bool":
        return _integer("bool", int(bool(value)))
    if dtypes.is_integer(dtype):
        if not math.isfinite(value):
            value = 0 if math.isnan(value) else dtypes.limits(dtype)[value > 0]
        return _integer(dtype, dtypes.wrap_integer(int(value), dtype))
    # A float32 literal keeps its digits, so that widening it to float64 loses nothing.
    in_range = dtype == "float32" and abs(value) < 3e38
    return FloatImm(dtype, float(value) if in_range else dtypes.round_float(float(value), dtype))


def as_expr(value: Any) -> Expr:
    if derives(type(value), _Expression):
        return value
    if isinstance(value, bool):
        return _integer("bool", int(value))
    if isinstance(value, int):
        return _integer("int32" if -(2**31) <= value < 2**31 else "int64" if value < 2**63 else "uint64", int(value))
    if isinstance(value, float):
        return const(value, "float32")
    return value.asobject() if derives(type(value), tvm.runtime.ObjectConvertible) else value


def static(value: Expr) -> int | None:
    """The value of an integer constant, or None."""
    if isinstance(value, int):
        return value
    return int(value.value) if type(value) is IntImm else None


def folded(value: Expr) -> Expr:
    """A Python int for an integer constant; anything else as it is."""
    return int(value.value) if type(value) is IntImm else value


def cast(value: Expr, dtype: str) -> Expr:
    if isinstance(value, int | float):
        return const(value, dtype)
    value = as_expr(value)
    if dtype_of(value) == dtype:
        return value
    if type(value) in (IntImm, FloatImm):
        return const(value.value, dtype)
    return Cast(dtype, value)


def wrapping(operation: Expr) -> Expr:
    """A binary operation done unsigned. The analyser and the C++ compiler assume that signed ones never wrap."""
    dtype = dtype_of(operation)
    return Cast(dtype, type(operation)(cast(operation.a, f"u{dtype}"), cast(operation.b, f"u{dtype}")))


def choose(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """A conditional expression that evaluates only the chosen side."""
    known = static(condition)
    if known is not None:
        return if_true if known else if_false
    return pure("if_then_else", [condition, if_true, if_false], dtype_of(if_true))


def is_choice(expr: Expr) -> bool:
    """Whether its operands are a condition and the two values that it chooses between."""
    return type(expr) is Select or call_name(expr) == "if_then_else"


def all_of(conditions: Iterable[Expr]) -> Expr:
    terms = [as_expr(term) for term in conditions if static(term) != 1]
    if any(static(term) == 0 for term in terms):
        return as_expr(False)
    return reduce(And, terms) if terms else as_expr(True)


def negate(condition: Expr) -> Expr:
    known = static(condition)
    return Not(as_expr(condition)) if known is None else as_expr(not known)


def equals(a: Expr, b: Expr) -> Expr:
    return as_expr(a == b)


def minimum(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)


def maximum(a: Expr, b: Expr) -> Expr:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.max(a, b)


def ceildiv(a: Expr, b: Expr) -> Expr:
    """The quotient rounded up, for a positive divisor."""
    return (a + (b - 1)) // b


def same(a: Any, b: Any) -> bool:
    """Whether two expressions, or two sequences of them, are written alike."""
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    if static(a) is not None or static(b) is not None:
        return static(a) == static(b)
    return bool(tvm_ffi.structural_equal(a, b))


def fingerprint(*exprs: Expr) -> tuple[int, ...]:
    """A key that is equal for expressions that are written alike, and nearly always differs for others."""
    return tuple(int(expr.value) if type(expr) is IntImm else tvm_ffi.structural_hash(expr) for expr in exprs)


class Syntax:
    """Expressions as a key, which equals another if they are written alike."""

    def __init__(self, *exprs: Expr) -> None:
        self.exprs = exprs

    def __hash__(self) -> int:
        return hash(fingerprint(*self.exprs))

    def __eq__(self, other: Any) -> bool:
        return same(self.exprs, other.exprs)


def distinct(exprs: Iterable[Expr]) -> list[Expr]:
    """One of each set of expressions that are written alike, in order."""
    return list({Syntax(expr): expr for expr in exprs}.values())


def variable(name: str, dtype: str = "int32") -> Expr:
    return interned(_variable(name, _type_named(dtype), None))


def unflatten(index: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """Row-major coordinates of `index`; the first is not wrapped."""
    coordinates = []
    for extent in reversed(shape[1:]):
        coordinates.append(index % extent)
        index = index // extent
    return [index, *reversed(coordinates)] if shape else []


def flatten(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    offset: Expr = 0
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return offset


# Buffers


def new_buffer(
    name: str, shape: Sequence[Expr], dtype: str, scope: str, strides: Sequence[Expr] | None = None
) -> Buffer:
    scope = "local.fragment" if scope == FRAGMENT else "shared.barrier" if scope == BARRIER else scope
    strides = strides and [as_expr(stride) for stride in strides]
    extents = [as_expr(extent) for extent in shape]
    return interned(tirx.decl_buffer(extents, dtype, name, strides=strides, scope=scope, layout=None))


def rename(buffer: Buffer, name: str) -> None:
    with IRBuilder():
        IRBuilder.name(name, buffer)


def is_buffer(value: Any) -> bool:
    return type(value) is Var and type(value.ty) is tirx.BufferType


def scope_of(buffer: Buffer) -> str:
    """The scope as written, such as "shared.dyn"."""
    return str(buffer.ty.storage_scope)


def space_of(buffer: Buffer) -> str:
    """GLOBAL, SHARED, FRAGMENT, LOCAL or BARRIER."""
    scope = buffer.ty.storage_scope
    return _SPACES.get(scope) or scope.partition(".")[0]


def in_space(buffers: Iterable[Buffer], *spaces: str) -> set[Buffer]:
    return {buffer for buffer in buffers if space_of(buffer) in spaces}


def is_tile_fragment(buffer: Buffer) -> bool:
    """Whether this is a fragment whose elements mean the same in every thread that holds them."""
    return space_of(buffer) == FRAGMENT and scope_of(buffer) != PARTIAL


@lru_cache(maxsize=1024)
def shape_of(buffer: Buffer) -> tuple[Expr, ...]:
    return tuple(map(folded, items(buffer.ty.shape)))


def bits_of(buffer: Buffer) -> Expr:
    """Of all its elements, without padding."""
    return math.prod(shape_of(buffer)) * dtypes.bits(dtype_of(buffer))


def bytes_in(space: str, buffers: Iterable[Buffer]) -> Expr:
    """Of those of the buffers that are in this space, without padding."""
    return sum(bits_of(buffer) for buffer in buffers if space_of(buffer) == space) // 8


@lru_cache(maxsize=1024)
def strides_of(buffer: Buffer) -> tuple[Expr, ...]:
    """Element strides. Products of run-time extents are 64-bit."""
    if len(buffer.ty.strides):
        return tuple(folded(stride) for stride in buffer.ty.strides)
    strides: list[Expr] = []
    stride: Expr = 1
    for extent in reversed(shape_of(buffer)):
        strides.append(stride)
        stride = stride * (extent if isinstance(extent, int) else cast(extent, "int64"))
    return tuple(reversed(strides))


def load(buffer: Buffer, indices: Iterable[Expr]) -> Expr:
    return tirx.BufferLoad(buffer, [as_expr(index) for index in indices])


def address(element: Expr, mode: str, count: int | None = None, is_declared: bool = False) -> Expr:
    """A pointer to the element that `element` loads.

    `mode` says how it is used: "r", "w", "rw" or "atomic". `count` bounds the elements
    reached through it; without one the whole buffer counts as touched. `is_declared` says
    that the program gave the mode, so that "rw" is no mere assumption.
    """
    return call("address", [element], "handle", mode=mode, count=count, is_declared=is_declared or None)


# Statements


def store(buffer: Buffer, indices: Iterable[Expr], value: Expr, span: Span = None) -> Stmt:
    return BufferStore(buffer, cast(value, dtype_of(buffer)), [as_expr(index) for index in indices], span)


def assign(element: Expr, value: Expr, span: Span = None) -> Stmt:
    """A store to the element that `element` loads."""
    return store(element.source, element.indices, value, span)


def statements(stmt: Any) -> list[Stmt]:
    """The flat list of statements in `stmt`, without no-ops."""
    if type(stmt) is SeqStmt:
        return list(_flattened(stmt))
    found: list[Stmt] = []
    _gather((stmt,), found)
    return found


def _gather(parts: Iterable[Any], found: list[Stmt]) -> None:
    for part in parts:
        kind = type(part)
        if kind is SeqStmt:
            found += _flattened(part)
        elif not derives(kind, tirx.Stmt):
            _gather(() if part is None else part, found)
        elif kind is not Evaluate or type(part.value) is not IntImm:
            found.append(part)


@lru_cache(maxsize=4096)
def _flattened(block: Stmt) -> tuple[Stmt, ...]:
    return tuple(statements(block_items(block)))


@lru_cache(maxsize=4096)
def block_items(block: Stmt) -> tuple[Stmt, ...]:
    return items(block.seq)


def seq(*parts: Stmt | Iterable[Stmt] | None) -> Stmt:
    flat: list[Stmt] = []
    _gather(parts, flat)
    return _sequence(flat, None) if len(flat) > 1 else flat[0] if flat else Evaluate(0)


def when(condition: Expr, then: Any, otherwise: Any = None, span: Span = None) -> Stmt:
    known = static(condition)
    if known is not None:
        return seq(then if known else otherwise)
    if not statements(otherwise):
        return IfThenElse(as_expr(condition), seq(then), None, span) if statements(then) else seq()
    return IfThenElse(as_expr(condition), seq(then), seq(otherwise), span)


def loop(var: Expr, extent: Expr, body: Any, kind: int = ForKind.SERIAL, span: Span = None, **attrs: Any) -> Stmt:
    """A loop from 0 to `extent`. Every loop in this IR starts at 0 and has step 1."""
    dtype = dtype_of(var)
    attrs = {key: value for key, value in attrs.items() if value is not None}
    return For(var, const(0, dtype), cast(extent, dtype), kind, seq(body), None, attrs, span=span)


def with_attrs(old: Stmt, **attrs: Any) -> Stmt:
    """A loop with more annotations."""
    return loop(old.loop_var, old.extent, old.body, old.kind, old.span, **attrs_of(old) | attrs)


def scoped(key: str, node: Any, body: Any, value: Expr = 0, span: Span = None) -> Stmt:
    return AttrStmt(node, key, as_expr(value), seq(body), span)


def with_body(func: PrimFunc, body: Stmt) -> PrimFunc:
    """TVM's own method walks the whole body, to infer the function's type anew."""
    kept = (part for name in ("params", "ret_type", "attrs", "ty") for part in (name, getattr(func, name)))
    return make_node("tirx.PrimFunc", "body", body, "span", None, *kept)


def is_loop(stmt: Stmt) -> bool:
    return type(stmt) is For or type(stmt) is While


def is_scope(stmt: Stmt, key: str) -> bool:
    return type(stmt) is AttrStmt and stmt.attr_key == key


def span_at(location: Location | None) -> Span:
    return location and tvm.ir.Span(tvm.ir.SourceName(location.file), location.line, location.line, 0, 0)


def location_of(node: Stmt | Span) -> Location | None:
    span = node if node is None or type(node) is tvm.ir.Span else node.span
    return None if span is None else Location(str(span.source_name.name), int(span.line))
