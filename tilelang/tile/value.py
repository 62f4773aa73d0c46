"""Immutable tiles.

A tile is a formula for its elements until something needs it in a buffer, so elementwise chains
fuse. Formulas read only buffers that no longer change, which makes evaluating one late safe.
"""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tilelang.errors import DTypeError, ShapeError
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr, Stmt
from tilelang.language import gemm_op, math_op, scalars, values
from tilelang.language.buffers import Buffer
from tilelang.language.builder import current, refuse, user_span
from tilelang.language.run_time_text import require_only_shown
from tilelang.language.subtile import Elements, Window, require_same_dtype
from tilelang.language.symbol_keys import Symbol, require_table_of_symbols
from tilelang.tile import arithmetic
from tilelang.tile.arithmetic import COMPARISONS
from tilelang.tile.shapes import broadcast_shape, reshaped_indices, selection, static_shape
from tilelang.tile.storage import Place, temporaries

_MAX_TERMS = 192  # A longer formula is cut, which bounds the depth of the IR.


def _forward(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: binary(name, self, other)


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: binary(name, other, self)


class Tile(Symbol):
    """A block-wide array of static shape. No operation changes it."""

    __array_ufunc__ = None

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        formula: Elements,
        operands: Sequence[Tile] = (),
        *,
        work: int = 0,
        is_part: bool = False,
    ) -> None:
        builder = current()
        temporaries()
        self.shape = tuple(shape)
        self.dtype = scalars.dtype(dtype)
        self.place: Place | None = None
        self.home = builder.frames[-1]
        self._name = ""
        self._formula = formula
        self._operands = [operand.use() for operand in operands]
        self._work = work
        self.is_from_parts: bool = is_part or any(operand.is_from_parts for operand in operands)
        """Whether it is computed from sub-tiles, so that its layout should decide that of their sources."""
        self.is_from_product: bool = any(operand.is_from_product for operand in operands)
        """Whether it is computed from a product or a shift, as a hash is, so that its integers may wrap."""
        self._reads_memory: bool = any(operand._reads_memory for operand in operands)
        self._is_used = False
        self.factors: tuple[Tile, Tile] | None = None
        """For `a @ b`, the two."""
        self._span = user_span()
        # If the tile is ever stored, that happens here, where the program defined it.
        self._definition: list[Stmt] = []
        self.home.statements.append(self._definition)

    @staticmethod
    def held_in(place: Place, dtype: Any) -> Tile:
        tile = Tile(place.shape, dtype, place.load)
        tile.place, tile._reads_memory = place, True
        return tile

    @staticmethod
    def read(shape: Sequence[int], dtype: Any, formula: Elements, operands: Sequence[Tile] = ()) -> Tile:
        """A snapshot of memory that may change later."""
        tile = Tile(shape, dtype, formula, operands)
        tile.stored()
        return tile

    # Evaluation

    def element(self, at: Sequence[Expr]) -> Expr:
        return self._formula(at) if self.place is None else self.place.load(at)

    def broadcast_element(self, at: Sequence[Expr]) -> Expr:
        own = at[len(at) - self.ndim :]
        return self.element([0 if extent == 1 else index for index, extent in zip(own, self.shape, strict=True)])

    @property
    def operations(self) -> int:
        """How much arithmetic it takes to get one element."""
        return 0 if self.place is not None else self._work + sum(operand.operations for operand in self._operands)

    @property
    def terms(self) -> int:
        """The size of the formula."""
        return 0 if self.place is not None else 1 + sum(operand.terms for operand in self._operands)

    def use(self, repeatedly: bool = False) -> Tile:
        """Note a reader. What would otherwise be computed twice is stored."""
        self.require_in_scope()
        is_shared = repeatedly or self._is_used or self.home is not current().frames[-1]
        if (is_shared and self._reads_memory and self.operations) or self.terms > _MAX_TERMS:
            self.stored()
        self._is_used = True
        return self

    def require_in_scope(self) -> None:
        if not self.home.is_open:
            hint = "Assign it to a plain variable that is set before the nest, which then carries it."
            raise refuse(f"{self!r} was made inside a nest or a run-time `if` that has ended", hint)

    def stored(self) -> Place:
        """The buffer that holds the tile."""
        self.require_in_scope()
        if self.place is None:
            place = Place.temporary(self.shape, self.dtype, self._name)
            self._definition.append(self.written_to(place, self._span))
            self.place, self._reads_memory = place, True
        return self.place

    def written_to(self, place: Place, span: ir.Span = None) -> Stmt:
        return place.fill(self.element, span or user_span(), leads=1 if self.is_from_parts else None)

    def named(self, name: str) -> None:
        """Let the generated code use the program's name."""
        self._name = self._name or name
        if self.place is not None and self.home.is_open:
            self.place.suggest_name(name)

    # Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def axis(self, axis: Any) -> int:
        axis = values.constant(axis, "An axis")
        if not -self.ndim <= axis < self.ndim:
            raise refuse(f"{self!r} has no axis {axis}", error=ShapeError)
        return axis % self.ndim

    def _rearranged(self, sources: Sequence[int | None]) -> Tile:
        """The tile whose axes are these of `self`. None adds a unit axis; unit axes may be left out."""
        shape = [1 if source is None else self.shape[source] for source in sources]
        if self.place is not None:
            self.require_in_scope()
            view = Tile.held_in(self.place.rearranged(sources), self.dtype)
            view.is_from_parts, view.is_from_product = self.is_from_parts, self.is_from_product
            return view

        def formula(at: Sequence[Expr]) -> Expr:
            return self.element([at[sources.index(axis)] if axis in sources else 0 for axis in range(self.ndim)])

        return Tile(shape, self.dtype, formula, [self])

    def transpose(self, *axes: Any) -> Tile:
        """Permute the axes; by default, reverse them."""
        order = [self.axis(axis) for axis in _spread(axes)] or list(reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise refuse(f"{tuple(order)} is not an order of the axes of {self!r}", error=ShapeError)
        return self._rearranged(order)

    @property
    def T(self) -> Tile:
        return self.transpose()

    def reshape(self, *shape: Any) -> Tile:
        """The same elements in row-major order. One extent may be -1."""
        extents, size = [values.constant(item, "A tile's shape") for item in _spread(shape)], math.prod(self.shape)
        if extents.count(-1) == 1 and 0 not in extents:
            extents[extents.index(-1)] = size // -math.prod(extents)
        if math.prod(extents) != size or min(extents, default=1) < 1:
            raise refuse(f"{self!r} cannot be reshaped to {tuple(_spread(shape))}", error=ShapeError)
        long_axes = [axis for axis, extent in enumerate(self.shape) if extent != 1]
        if [self.shape[axis] for axis in long_axes] == [extent for extent in extents if extent != 1]:
            return self._rearranged([None if extent == 1 else long_axes.pop(0) for extent in extents])
        return Tile(extents, self.dtype, lambda at: self.element(reshaped_indices(at, extents, self.shape)), [self])

    def broadcast_to(self, shape: Any) -> Tile:
        shape = static_shape(shape)
        if shape == self.shape:
            return self
        if broadcast_shape([self.shape, shape]) != shape:
            raise refuse(f"{self!r} cannot be broadcast to {shape}", error=ShapeError)
        if math.prod(shape) == math.prod(self.shape):
            return self.reshape(shape)
        return Tile(shape, self.dtype, self.broadcast_element, [self.use(repeatedly=True)])

    def __getitem__(self, key: Any) -> Tile:
        """NumPy's basic indexing, with static positions: ints, slices, None and `...`."""
        ranges, sources = selection(key, self.shape, repr(self))
        if ranges == [range(extent) for extent in self.shape]:
            return self._rearranged(sources)

        def formula(at: Sequence[Expr]) -> Expr:
            return self.element([index * line.step + line.start for index, line in zip(at, ranges, strict=True)])

        return Tile([len(line) for line in ranges], self.dtype, formula, [self], is_part=True)._rearranged(sources)

    def extract_tile(self, index: Any, tile_shape: Any, strides: Any = None) -> Tile:
        window = Window.at(self.shape, _scalars(index), tile_shape, strides, "extract_tile")
        return Tile(window.shape, self.dtype, lambda at: window.extracted(self.element, at), [self], is_part=True)

    def insert_tile(self, tile: Tile, index: Any, strides: Any = None) -> Tile:
        require_same_dtype(self.dtype, as_tile(tile, "insert_tile").dtype)
        window = Window.at(self.shape, _scalars(index), tile.shape, strides, "insert_tile")
        return Tile(self.shape, self.dtype, lambda at: window.inserted(self.element, tile.element, at), [self, tile])

    # Elements

    def astype(self, dtype: Any) -> Tile:
        dtype = scalars.dtype(dtype)
        if dtype == self.dtype:
            return self
        return Tile(self.shape, dtype, lambda at: values.convert(self.element(at), dtype), [self], work=1)

    def item(self) -> scalars.Value:
        """The only element, as a run-time scalar."""
        if math.prod(self.shape) != 1:
            raise refuse(f"A single value is needed here, but got {self!r}", "Reduce or index it.", ShapeError)
        return scalars.Value(current().snapshot(self.stored().load([0] * self.ndim), self._name or "item"))

    __add__, __sub__, __mul__, __truediv__ = map(_forward, ("add", "sub", "mul", "truediv"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_reflected, ("add", "sub", "mul", "truediv"))
    __floordiv__, __mod__, __pow__, __matmul__ = map(_forward, ("floordiv", "mod", "pow", "matmul"))
    __rfloordiv__, __rmod__, __rpow__ = map(_reflected, ("floordiv", "mod", "pow"))
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_forward, ("and_", "or_", "xor", "lshift", "rshift"))
    __rand__, __ror__, __rxor__, __rlshift__, __rrshift__ = map(_reflected, ("and_", "or_", "xor", "lshift", "rshift"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_forward, COMPARISONS)  # type: ignore[assignment]

    def __hash__(self) -> int:
        require_table_of_symbols(self, sys._getframe(1))
        return object.__hash__(self)

    def __neg__(self) -> Tile:
        return elementwise(values.negative, self)

    def __pos__(self) -> Tile:
        return self

    def __invert__(self) -> Tile:
        return elementwise(values.inverted, self)

    def __abs__(self) -> Tile:
        return elementwise(math_op.abs, self)

    def __bool__(self) -> bool:
        hint = "Use tile.where, `&`, `|` and `~`. A helper that branches on one element needs @tile.function."
        raise refuse(f"{self!r} is not a condition", hint)

    def __iter__(self) -> Any:
        raise refuse(f"{self!r} cannot be iterated or unpacked", "Index it.")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise refuse("A tile cannot be changed", "tile.insert_tile and tile.where make a new one.")

    def __repr__(self) -> str:
        text = f"the {self.shape} {self.dtype} tile" + (f" `{self._name}`" if self._name else "")
        require_only_shown(text, sys._getframe(1))
        return text


def _spread(arguments: tuple[Any, ...]) -> Sequence[Any]:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


def _scalars(index: Any) -> Any:
    return [as_scalar(item) for item in index] if isinstance(index, Sequence) else as_scalar(index)


def as_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, Tile) else value


def as_condition(value: Any) -> Any:
    """A tile of one element as a scalar. Anything else is left to fail, or not, as it would."""
    return value.item() if isinstance(value, Tile) and math.prod(value.shape) == 1 else value


def as_tile(value: Any, what: str) -> Tile:
    if not isinstance(value, Tile):
        hint = "Load one with `A[origin, shape]` or tile.local_load, or make one with tile.full."
        raise refuse(f"{what} needs a tile, but got {values.describe(value)}", hint, DTypeError)
    return value


def full(shape: Any, value: Any, dtype: Any = None) -> Tile:
    """A tile of one value. A Python float is float32 and an int is int32, unless `dtype` says otherwise."""
    if isinstance(value, Tile):
        return value.astype(dtype or value.dtype).broadcast_to(shape)
    filler = current().snapshot(values.convert(value, dtype or ir.dtype_of(values.scalar(value))))
    return Tile(static_shape(shape), dtype or ir.dtype_of(filler), lambda at: filler)


def elementwise(function: Callable[..., Expr], *operands: Any, keeps_dtype: bool = False) -> Any:
    """Apply a scalar function with broadcasting. With `keeps_dtype`, Python numbers do not widen the result."""
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    operands = tuple(map(values.unwrap, operands))
    if not tiles:
        return scalars.as_value(function(*operands))
    builder = current()
    held = [
        item if isinstance(item, Tile | numbers.Real) else builder.snapshot(values.scalar(item)) for item in operands
    ]
    shape = broadcast_shape([tile.shape for tile in tiles])
    for tile in tiles:
        if math.prod(tile.shape) < math.prod(shape):
            tile.use(repeatedly=True)
    samples = [ir.variable("sample", item.dtype.stored_as) if isinstance(item, Tile) else item for item in held]
    dtype = ir.dtype_of(function(*samples))
    if keeps_dtype:
        dtype = arithmetic.without_literals(dtype, samples)

    def formula(at: Sequence[Expr]) -> Expr:
        result = function(*(x.broadcast_element(at) if isinstance(x, Tile) else x for x in held))
        return values.wrapped(ir.cast(result, dtype))

    return Tile(shape, dtype, formula, tiles, work=1)


def binary(name: str, a: Any, b: Any) -> Any:
    """`operator.<name>`, or "max" or "min", where either side may be a tile."""
    if name == "matmul":
        product = mma(a, b)
        product.factors = a, b
        return product
    if name == "add" and (total := _accumulated(b, a) or _accumulated(a, b)):
        return total[0]
    if (
        name == "pow"
        and isinstance(a, Tile)
        and type(b) is int
        and (b == 2 or (b >= 0 and not dtypes.is_float(a.dtype)))
    ):
        return _power(a, b)
    if name in (*COMPARISONS, "max", "min", "floordiv", "mod"):
        a, b = beside(a, b), beside(b, a)
    is_from_product = name in ("mul", "lshift") or any(
        side.is_from_product for side in (a, b) if isinstance(side, Tile)
    )
    result = elementwise(lambda x, y: arithmetic.operate(name, x, y, is_from_product), a, b, keeps_dtype=True)
    if isinstance(result, Tile):
        result.is_from_product = is_from_product
    return result


def _accumulated(product: Any, other: Any) -> list[Tile]:
    """`other + a @ b` as one gemm, if it can be. The product alone is then dead code."""
    if not (isinstance(product, Tile) and isinstance(other, Tile) and product.factors) or product is other:
        return []
    is_alike = dtypes.promote(other.dtype, product.dtype) == product.dtype
    is_alike = is_alike and broadcast_shape([product.shape, other.shape]) == product.shape
    # Tensor cores lose bits in long sums of 8-bit floats, which is why a program adds those itself.
    is_lossy = any(factor.dtype in dtypes.FLOAT8 for factor in product.factors)
    if not is_alike or is_lossy or product._is_used or product.home is not current().frames[-1]:
        return []
    return [mma(*product.factors, other.astype(product.dtype))]


def beside(x: Any, other: Any) -> Any:
    """`x` in a type that has the sign of `other`."""
    return x.astype(arithmetic.type_for(other, x.dtype)) if isinstance(x, Tile) else x


def _power(x: Tile, exponent: int) -> Any:
    """By multiplication, which keeps integers exact."""
    if exponent < 2:
        return x if exponent else full(x.shape, 1, x.dtype)
    root = _power(x, exponent // 2).use(repeatedly=True)
    square = root * root
    return square * x if exponent % 2 else square


def _matrix(x: Tile) -> tuple[Buffer, bool]:
    """A buffer of two dims that holds `x`, and whether it holds the transpose."""
    place = x.place if 1 in x.shape else x.stored()
    x.use()
    if place is None or set(place.axes) != {0, 1}:
        place = Place.temporary(x.shape, x.dtype, axes=(0, 1))
        current().emit(x.written_to(place))
    return Buffer(place.buffer, x.dtype), place.axes == (1, 0)


def mma(a: Tile, b: Tile, acc: Tile | None = None) -> Tile:
    """`acc + a @ b` for matrices. Without `acc` the result is float32, float64 or int32.

    float32 operands keep float32's accuracy; convert them to "tfloat32" for speed.
    """
    a, b = as_tile(a, "tile.mma"), as_tile(b, "tile.mma")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        hint = "The shapes must be (M, K) and (K, N). `b.T` costs nothing."
        raise refuse(f"tile.mma cannot multiply {a.shape} by {b.shape}", hint, ShapeError)
    shape = (a.shape[0], b.shape[1])
    if acc is None:
        widest = dtypes.promote(a.dtype.stored_as, b.dtype.stored_as)
        acc = full(shape, 0, dtypes.promote(widest, "float32" if dtypes.is_float(widest) else "int32"))
    acc = as_tile(acc, "The accumulator of tile.mma").broadcast_to(shape).use()
    (left, is_left_transposed), (right, is_right_transposed) = _matrix(a), _matrix(b)
    result = Place.temporary(shape, acc.dtype, axes=(0, 1))
    current().emit(acc.written_to(result))
    gemm_op.gemm(left, right, Buffer(result.buffer), is_left_transposed, is_right_transposed)
    return Tile.held_in(result, acc.dtype)
