"""Scans and reductions with the program's own associative function, over one tile or several together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilelang.errors import DTypeError
from tilelang.ir import dtypes, limits, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.ir.region import Region
from tilelang.language import plain_calls, scalars, values, vectors
from tilelang.language.builder import current, refuse, user_location, user_span
from tilelang.language.rows import Rows, for_each, new_fragment, resized
from tilelang.language.scan_op import scan_operands

_MAX_TILES = 8
Combine = Callable[[Any, Any], Any]


def associative_scan(
    combine: Combine,
    identity: Any,
    src: Any,
    dst: Any = None,
    dim: int = 0,
    reverse: bool = False,
    exclusive: bool = False,
) -> None:
    """The running `combine(earlier, later)` of `src` along `dim`, stored in `dst` or in place.

    `combine` must be associative, and `identity` must change nothing on either side of it. To scan several tiles
    together, give tuples: `combine` then takes two tuples of scalars and returns one. A None in `dst` drops that
    result. With `exclusive`, each element's result leaves that element out.
    """
    what, flags = "T.associative_scan", (bool(reverse), bool(exclusive))
    if not isinstance(src, tuple | list):
        source, target, axis = scan_operands(src, dst, dim, what)
        monoid = _Monoid(combine, identity, [ops.running_dtype(source.dtype, target.dtype)], False)
        monoid.emit(what, ops.Scan(source, target, "custom", axis, *flags))
        return
    sources, axis = _sources(src, dim, what)
    shape = sources[0].shape
    targets = sources if dst is None else _targets(dst, shape, len(sources), what)
    monoid = _Monoid(combine, identity, _running_dtypes(sources, targets), True)
    packed = monoid.gathered(sources, shape, what)
    monoid.emit(what, ops.Scan(packed, packed, "custom", axis, *flags))
    monoid.scatter(packed, targets, shape)


def associative_reduce(combine: Combine, identity: Any, src: Any, dst: Any, dim: int = -1) -> None:
    """Combine `src` along `dim` into `dst`, in order. The other arguments are as in `associative_scan`."""
    what, is_tuple = "T.associative_reduce", isinstance(src, tuple | list)
    sources, axis = _sources(src if is_tuple else [src], dim, what)
    shape = sources[0].shape
    kept = shape[:axis] + shape[axis + 1 :]
    targets = _targets(dst if is_tuple else [dst], kept, len(sources), what)
    monoid = _Monoid(combine, identity, _running_dtypes(sources, targets), is_tuple)
    packed = monoid.gathered(sources, resized(shape, axis, max(1, shape[axis])), what)
    totals = new_fragment("totals", kept, packed.dtype, what)
    monoid.emit(what, ops.Reduce(packed, totals, "custom", axis))
    monoid.scatter(totals, targets, kept)


def _sources(operands: Sequence[Any], dim: Any, what: str) -> tuple[list[Rows], int]:
    if not 1 <= len(operands) <= _MAX_TILES:
        raise refuse(f"{what} takes 1 to {_MAX_TILES} tiles together, but got {len(operands)}")
    first, axis = Rows.along(operands[0], dim, what)
    return [first, *(Rows.shaped(operand, first.shape, what) for operand in operands[1:])], axis


def _targets(operands: Any, shape: Sequence[int], count: int, what: str) -> list[Rows | None]:
    if not isinstance(operands, tuple | list) or len(operands) != count:
        raise refuse(
            f"{what} needs a destination for each of its {count} sources", "Write None for one that is unwanted."
        )
    return [None if operand is None else Rows.shaped(operand, shape, what) for operand in operands]


def _running_dtypes(sources: Sequence[Rows], targets: Sequence[Rows | None]) -> list[str]:
    return [ops.running_dtype(src.dtype, (dst or src).dtype) for src, dst in zip(sources, targets, strict=True)]


class _Monoid:
    """The program's function and its identity, on elements that pack several values into one vector of words."""

    def __init__(self, combine: Combine, identity: Any, kinds: list[str], is_tuple: bool) -> None:
        self.kinds, self.is_tuple = kinds, is_tuple
        self.word = "uint64" if any(dtypes.bits(kind) > 32 for kind in kinds) else "uint32"
        self.lanes = 1 << (len(kinds) - 1).bit_length()
        self.identity = current().snapshot(self.pack(self.fields_of(identity, "The identity")), "identity")
        self.combine = self.traced(combine)

    def fields_of(self, item: Any, subject: str) -> list[Expr]:
        items = item if self.is_tuple else [item]
        if not isinstance(items, tuple | list) or len(items) != len(self.kinds):
            raise refuse(f"{subject} must be a tuple of {len(self.kinds)} values, one for each tile", error=DTypeError)
        return [values.convert(field, kind) for field, kind in zip(items, self.kinds, strict=True)]

    def pack(self, fields: Sequence[Expr]) -> Expr:
        if self.lanes == 1:
            return fields[0]
        bits = (_reinterpreted(x, f"uint{dtypes.bits(kind)}") for x, kind in zip(fields, self.kinds, strict=True))
        words = [ir.cast(word, self.word) for word in bits]
        return vectors.pack(words + [ir.const(0, self.word)] * (self.lanes - len(words)))

    def unpack(self, element: Expr) -> list[Expr]:
        if self.lanes == 1:
            return [element]
        words = (ir.pure("lane", [element, lane], self.word) for lane in range(len(self.kinds)))
        pairs = zip(words, self.kinds, strict=True)
        return [_reinterpreted(ir.cast(word, f"uint{dtypes.bits(kind)}"), kind) for word, kind in pairs]

    def traced(self, combine: Combine) -> Expr:
        """What `combine` returns, as one expression of `ops.combiner_operand`."""
        builder, dtype = current(), ir.dtype_of(self.identity)
        with builder.frame("parallel") as frame:
            sides = [[builder.define(name, kind) for kind in self.kinds] for name in ("earlier", "later")]
            arguments = [scalars.to_program(tuple(side) if self.is_tuple else side[0]) for side in sides]
            result = plain_calls.callee(builder, combine)(*arguments)
            result = self.pack(self.fields_of(scalars.from_program(result), "What the function returns"))
        known: dict[Expr, Expr] = {}
        for number, side in enumerate(sides):
            known |= zip(side, self.unpack(ops.combiner_operand(number, dtype)), strict=True)
        stmts = ir.statements(frame.statements)
        for stmt in stmts:
            if type(stmt) is ir.Bind:
                known[stmt.var] = walk.substitute(stmt.value, known)
                limits.require_small_expressions([known[stmt.var]], user_location)
        result = walk.substitute(result, known)
        if any(type(stmt) is not ir.Bind for stmt in stmts) or not walk.is_pure(result):
            hint = "Choose with `a if test else b`, and give what you load a name before the call."
            raise refuse("The function of a scan or a reduction may only compute a value from scalars", hint)
        return result

    def emit(self, what: str, op: ops.Scan | ops.Reduce) -> None:
        op = op.replace(combine=self.combine, identity=self.identity, field_types=tuple(self.kinds))
        current().emit_collective(what, lambda span: op.replace(span=span))

    def gathered(self, sources: Sequence[Rows], shape: Sequence[int], what: str) -> Region:
        """A fragment of the packed elements. Past the edge of a tensor it holds the identity."""
        packed = new_fragment("packed", shape, ir.dtype_of(self.identity), what)

        def gather(at: Sequence[Expr]) -> ir.Stmt:
            parts = zip(sources, self.kinds, self.unpack(self.identity), strict=True)
            fields = [
                neutral if 0 in src.shape else ir.choose(src.holds(at), ir.cast(src.load(at), kind), neutral)
                for src, kind, neutral in parts
            ]
            return ir.store(packed.buffer, at, self.pack(fields), user_span())

        for_each(shape, gather)
        return packed

    def scatter(self, packed: Region, targets: Sequence[Rows | None], shape: Sequence[int]) -> None:
        def scatter(at: Sequence[Expr]) -> list[ir.Stmt]:
            fields = self.unpack(ir.load(packed.buffer, at or [0]))
            return [dst.store(at, field) for dst, field in zip(targets, fields, strict=True) if dst is not None]

        for_each(shape, scatter)


def _reinterpreted(value: Expr, dtype: str) -> Expr:
    source = ir.dtype_of(value)
    is_float = dtypes.is_float(source) or dtypes.is_float(dtype)
    return ir.pure("reinterpret", [value], dtype) if is_float else ir.cast(value, dtype)
