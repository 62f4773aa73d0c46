"""What is known about integer expressions at a point in a kernel."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from tvm import sym

from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region

INDEX_TYPES = ("int32", "int64")
ASSUME = "tl.assume"
"""Scope whose value is a condition that holds in its body."""
_UNANALYSED = (ir.TensorLoad, ir.Call)
_COMPARISONS = (ir.LT, ir.LE, ir.GT, ir.GE, ir.EQ, ir.NE)
_FLIPPED = {ir.GT: ir.LT, ir.GE: ir.LE}
_SHIFTS = (ir.LShift, ir.RShift)
_SAFE, _RISKY, _OPAQUE = range(3)
"""The analyser is right about an expression always, depending on its operands' values, or never."""
_LONG_SHIFT = 16  # A shorter one to the left scales an index, which is trusted to fit.


def is_index(expr: Expr) -> bool:
    """Whether TVM's analyser, which assumes that nothing wraps or rounds, may reason about it."""
    return type(expr) is int or _scrutiny(ir.as_expr(expr)) != _OPAQUE


def _scrutiny(expr: Expr) -> int:
    """The greatest that any of its nodes needs. Its object keeps the answer, as several steps of a proof ask."""
    if (found := expr.__dict__.get("_tl_scrutiny")) is None:
        found = _SAFE
        for node in walk.subexpressions(expr):
            if type(node) in _UNANALYSED or ir.dtype_of(node) not in ("int32", "int64", "bool"):
                found = _OPAQUE
                break
            if type(node) in _SHIFTS or type(node) is ir.Cast or walk.may_divide_by_zero(node):
                found = _RISKY
        expr.__dict__["_tl_scrutiny"] = found
    return found


def _plain(expr: Expr) -> Expr:
    """A Python int or bool for a constant of that kind."""
    return bool(expr.value) if type(expr) is ir.IntImm and ir.dtype_of(expr) == "bool" else ir.folded(expr)


def _linear_terms(expr: Expr, variables: Sequence[Expr]) -> list[Expr]:
    """Each variable's coefficient and then the rest, or nothing. TVM cannot see an int32 variable in a 64-bit sum."""
    narrow = [var for var in variables if ir.dtype_of(var) == "int32"] if ir.dtype_of(expr) == "int64" else []
    twins = {var: ir.variable(var.name, "int64") for var in narrow}

    def widened(node: Expr) -> Expr:
        if walk.variables(node).isdisjoint(twins):
            return ir.cast(node, "int64")
        if type(node) in (ir.Add, ir.Sub, ir.Mul):
            return type(node)(widened(node.a), widened(node.b))
        return widened(node.value) if type(node) is ir.Cast else ir.cast(twins.get(node, node), "int64")

    if twins and not walk.variables(expr := widened(expr)).isdisjoint(twins):
        return []
    return list(sym.detect_linear_equation(expr, [twins.get(var, var) for var in variables]))


@lru_cache(maxsize=1024)
def _range(start: int, extent: Expr, dtype: str) -> Any:
    return ir.Range.from_min_extent(ir.const(start, dtype), ir.cast(extent, dtype))


class Facts:
    """TVM's analyser, shielded from memory reads and from arithmetic that wraps."""

    def __init__(self, prepare: Callable[[Facts], None] = lambda facts: None) -> None:
        """`prepare` binds the first variables. It waits for the first use, which in many passes never comes."""
        self._prepare = prepare
        self._pinned: set[Expr] = set()
        self.multiples: Mapping[Buffer, int] = {}
        """What divides every element of these buffers."""

    @cached_property
    def _analyzer(self) -> Any:
        vars(self)["_analyzer"] = analyzer = sym.Analyzer()
        self._prepare(self)
        return analyzer

    def pin_range(self, var: Expr, extent: Expr, start: int = 0) -> None:
        """Give a variable a range that its value, were it analysed, would not reveal."""
        self.bind_range(var, extent, start)
        self._pinned.add(var)

    def bind_range(self, var: Expr, extent: Expr, start: int = 0) -> None:
        dtype = ir.dtype_of(var)
        if (count := ir.static(extent)) is None and not self._is_understood(extent):
            count = int(dtypes.limits(dtype)[1]) - start
        # Unit ranges are widened, or the analyser would replace the variable by its value.
        self._analyzer.bind(var, _range(start, 2 if count in (0, 1) else count or extent, dtype), True)

    def bind_size(self, var: Expr) -> None:
        """A tensor's extent: not negative, and up to the greatest int32, which no `Range` can reach."""
        most = 2 ** (31 if ir.dtype_of(var) == "int32" else 62) - 1
        self.bind_range(var, most)
        self._analyzer.update(var, sym.ConstIntBound(0, most), True)

    def bind_value(self, var: Expr, value: Expr) -> None:
        """Record the bounds and the divisibility of a variable's value."""
        analyzer = self._analyzer  # Preparing it may pin the variable.
        if ir.dtype_of(var) in INDEX_TYPES and var not in self._pinned:
            hidden, _ = self._hide_unknowns(value)
            analyzer.update(var, analyzer.const_int_bound(hidden), True)
            analyzer.update(var, analyzer.modular_set(hidden), True)

    def bind_multiple(self, var: Expr, factor: int) -> None:
        self._analyzer.update(var, sym.ModularSet(factor, 0), True)

    @contextlib.contextmanager
    def assuming(self, condition: Expr) -> Iterator[None]:
        usable = [term for term in conjuncts(condition) if self._is_understood(term)]
        with self._analyzer.constraint_scope(ir.all_of(usable)) if usable else contextlib.nullcontext():
            yield

    def simplify(self, expr: Expr) -> Expr:
        """The analyser moves terms across comparisons. That is undone where it adds to a limit such as INT_MAX."""
        result = self._simplified(expr)
        if isinstance(result, int) or not self._overflowing_sides(result):
            return result
        kept: dict[Expr, Expr] = {}

        def keep(test: Expr) -> Expr | None:
            if type(test) not in _COMPARISONS or ir.dtype_of(test.a) not in INDEX_TYPES:
                return None
            sides = [ir.cast(self.simplify(side), ir.dtype_of(side)) for side in (test.a, test.b)]
            moved = self._overflowing_sides(ir.as_expr(self._simplified(test)))
            if all(any(ir.same(new, old) for old in sides) for new in moved):
                return test
            flipped = _FLIPPED.get(type(test))
            kept[var := ir.variable("kept", "bool")] = flipped(*sides[::-1]) if flipped else type(test)(*sides)
            return var

        hidden = walk.rewrite_expression(expr, keep)
        return _plain(walk.substitute(ir.as_expr(self._simplified(hidden)), kept)) if kept else result

    def _simplified(self, expr: Expr) -> Expr:
        if isinstance(expr, int) or type(expr) in (ir.IntImm, ir.Var):
            return _plain(expr)
        hidden, unknowns = self._hide_unknowns(expr)
        try:
            return _plain(walk.substitute(self._analyzer.simplify(hidden), unknowns))
        except ValueError as error:
            if "Literal value" not in str(error):
                raise
            return expr  # Multiplied out, it has a factor beyond its type, as the offset of a far row has.

    def _overflowing_sides(self, expr: Expr) -> list[Expr]:
        """The compared sums that may leave their type, because one term may be as large as the type allows."""
        tests = (node for node in walk.subexpressions(expr) if type(node) in _COMPARISONS)
        sums = (side for test in tests for side in (test.a, test.b) if type(side) in (ir.Add, ir.Sub))
        return [side for side in sums if ir.dtype_of(side) in INDEX_TYPES and self._may_pass_limit(side)]

    def _may_pass_limit(self, total: Expr) -> bool:
        most = 2 ** (dtypes.bits(ir.dtype_of(total)) - 1) - 1
        terms = (term for _, term in summands(total) if type(term) in (ir.Var, *_UNANALYSED))
        # No size comes near the end of int64, where the analyser's bounds stop.
        if not any(high >= most and (most < 2**31 or low <= -most) for low, high in map(self.bounds, terms)):
            return False
        low, high = self.bounds(total)
        return most >= 2**31 or high > most or low < -most - 1

    def proves(self, condition: Expr) -> bool:
        if isinstance(condition, bool):
            return condition
        return ir.static(self._simplified(ir.as_expr(condition))) == 1

    def bounds(self, expr: Expr) -> tuple[int, int]:
        if isinstance(expr, int):
            return expr, expr
        bound = self._analyzer.const_int_bound(self._hide_unknowns(expr)[0])
        return int(bound.min_value), int(bound.max_value)

    def distance(self, a: Expr, b: Expr) -> int:
        """How far apart they may be."""
        (least_a, most_a), (least_b, most_b) = self.bounds(a), self.bounds(b)
        return max(most_b - least_a, most_a - least_b)

    def may_overflow(self, product: Expr) -> bool:
        """Whether a product, or a shift to the left, may leave its type."""
        (least, most), ends = dtypes.limits(ir.dtype_of(product)), self.bounds(product.b)
        factors = ends if type(product) is ir.Mul else [2 ** min(ends[1], 64)]
        return any(not least <= a * b <= most for a in self.bounds(product.a) for b in factors)

    def is_less(self, a: Expr, b: Expr) -> bool:
        if self.bounds(a)[1] < self.bounds(b)[0]:
            return True
        return self.proves(a < b)

    def is_nonnegative(self, expr: Expr) -> bool:
        return self.bounds(expr)[0] >= 0 or self.proves(expr >= 0)

    def inside(self, buffer: Buffer, indices: Sequence[Expr], count: int = 1) -> Expr:
        """Whether `count` elements of a row exist, from these indices on. Only what is not known is tested."""
        tests = []
        for dim, (index, extent) in enumerate(zip(indices, ir.shape_of(buffer), strict=True)):
            last = index + (count - 1) if count > 1 and dim == len(indices) - 1 else index
            tests += [] if self.is_nonnegative(index) else [index >= 0]
            tests += [] if self.is_less(last, extent) else [last < extent]
        return ir.all_of(tests)

    def speculated(self, expr: Expr, divisors: Sequence[Expr] = ()) -> Expr:
        """`expr` for where the program may not get to it: with no zero divisor, and no stray index on chip.

        `divisors` are those by which the program divides there anyway.
        """
        expr = walk.map_operands(ir.as_expr(expr), lambda operand: self.speculated(operand, divisors))
        if walk.may_divide_by_zero(expr) and not (self.proves(expr.b > 0) or any(ir.same(expr.b, b) for b in divisors)):
            return type(expr)(expr.a, ir.choose(ir.equals(expr.b, 0), ir.const(1, ir.dtype_of(expr.b)), expr.b))
        is_on_chip = type(expr) is ir.TensorLoad and ir.space_of(expr.source) != ir.GLOBAL
        if is_on_chip and ir.static(self.inside(expr.source, expr.indices)) != 1:
            dims = zip(expr.indices, ir.shape_of(expr.source), strict=True)
            return ir.load(expr.source, [ir.minimum(ir.maximum(index, 0), size - 1) for index, size in dims])
        return expr

    def may_cross(self, a: Region, b: Region) -> bool:
        """Whether two regions of one storage may share elements other than at equal positions."""
        if not a.buffer.same_as(b.buffer):
            return True
        if ir.same(a.starts, b.starts) and a.axes == b.axes and a.steps == b.steps:
            return False
        return not self.are_apart(a, b)

    def are_apart(self, a: Region, b: Region) -> bool:
        """Whether two regions of one storage provably share no element."""
        if not a.buffer.same_as(b.buffer) or a.steps or b.steps:
            return False
        bounds = zip(a.starts, a.extents, b.starts, b.extents, strict=True)
        return any(self.proves(x + n <= y) or self.proves(y + m <= x) for x, n, y, m in bounds)

    def divisor(self, expr: Expr) -> int:
        """The greatest known divisor; 0 when the value is 0."""
        if isinstance(expr, int):
            return abs(expr)
        modular = self._analyzer.modular_set(self._hide_unknowns(expr)[0])
        return math.gcd(int(modular.coeff), int(modular.base))

    def is_multiple(self, expr: Expr, factor: int) -> bool:
        return self.divisor(expr) % factor == 0

    def affine(self, expr: Expr, variables: Sequence[Expr]) -> tuple[Expr, list[int]] | None:
        """(base, coefficients) if `expr` is base plus a constant multiple of each variable."""
        used = walk.variables(expr)
        if not any(var in used for var in variables):
            return ir.folded(expr), [0] * len(variables)
        hidden, unknowns = self._hide_unknowns(expr)
        if any(var in walk.variables(*unknowns.values()) for var in variables):
            return None
        terms = _linear_terms(hidden, variables) or _linear_terms(self._analyzer.simplify(hidden), variables)
        coefficients = [self.simplify(term) for term in terms[:-1]]
        if not terms or not all(isinstance(term, int) for term in coefficients):
            return None
        return self.simplify(walk.substitute(terms[-1], unknowns)), coefficients

    def _is_understood(self, expr: Expr) -> bool:
        if _scrutiny(ir.as_expr(expr)) == _SAFE:
            return True
        risks = (node for node in walk.subexpressions(expr) if type(node) in _SHIFTS or walk.may_divide_by_zero(node))
        return is_index(expr) and not any(self._hide_unknowns(node)[1] for node in risks)

    def _may_lose_bits(self, shift: Expr) -> bool:
        """Whether the analyser, whose integers have no top bit, could be wrong about this shift."""
        width, count = dtypes.bits(ir.dtype_of(shift)), self._analyzer.const_int_bound(shift.b)
        if count.min_value < 0 or count.max_value >= width:
            return True
        if type(shift) is ir.RShift:  # `(word << 4) >> 28` takes a signed field.
            return type(shift.a) is ir.LShift and self._may_overflow(shift.a)
        return count.max_value >= _LONG_SHIFT and self._may_overflow(shift)

    def _may_overflow(self, shift: Expr) -> bool:
        value, count = map(self._analyzer.const_int_bound, (shift.a, shift.b))
        least, most = dtypes.limits(ir.dtype_of(shift))
        return not all(least <= int(end) << int(count.max_value) <= most for end in (value.min_value, value.max_value))

    def _bind_choice(self, var: Expr, condition: Expr, if_true: Expr, if_false: Expr) -> None:
        """What holds of both sides, each under its condition, holds of the result."""
        bounds, sets = [], []
        for test, side in ((condition, if_true), (ir.negate(condition), if_false)):
            with self.assuming(test):
                hidden = self._hide_unknowns(side)[0]
                bounds.append(self._analyzer.const_int_bound(hidden))
                sets.append(self._analyzer.modular_set(hidden))
        low, high = min(bound.min_value for bound in bounds), max(bound.max_value for bound in bounds)
        step = math.gcd(sets[0].coeff, sets[1].coeff, sets[0].base - sets[1].base)
        self._analyzer.update(var, sym.ConstIntBound(low, high), True)
        self._analyzer.update(var, sym.ModularSet(step, sets[0].base % step if step else sets[0].base), True)

    def _is_undefined(self, node: Expr) -> bool:
        """Whether it divides by what can only be 0, as code that never runs may. The analyser would raise."""
        if not walk.may_divide_by_zero(node):
            return False
        divisor = self._analyzer.const_int_bound(node.b)
        return divisor.min_value >= 0 >= divisor.max_value or divisor.min_value > divisor.max_value

    def _hide_unknowns(self, expr: Expr) -> tuple[Expr, dict[Expr, Expr]]:
        """Put a variable in the place of each part that the analyser must not look into."""
        unknowns: dict[Expr, Expr] = {}
        if _scrutiny(expr := ir.as_expr(expr)) == _SAFE:
            return expr, unknowns

        def transparent(node: Expr) -> bool:
            if type(node) in _UNANALYSED:
                return False
            if type(node) is ir.Cast:
                return (ir.dtype_of(node.value), ir.dtype_of(node)) == INDEX_TYPES
            return type(node) not in walk.BINARY or ir.dtype_of(node.a) in ("int32", "int64", "bool")

        def hide(node: Expr) -> Expr:
            if type(node) is ir.Var or type(node) is ir.IntImm:
                return node
            if transparent(node):
                hidden = walk.map_operands(node, hide)
                if not (self._may_lose_bits(hidden) if type(node) in _SHIFTS else self._is_undefined(hidden)):
                    return hidden
            for var, value in unknowns.items():
                if ir.same(value, node):
                    return var
            var = ir.variable("unknown", ir.dtype_of(node))
            unknowns[var] = node
            if ir.call_name(node) == "if_then_else" and ir.dtype_of(node) in INDEX_TYPES:
                self._bind_choice(var, *walk.operands(node))
            elif type(node) is ir.TensorLoad and self.multiples and node.source in self.multiples:
                self.bind_multiple(var, self.multiples[node.source])
            return var

        return hide(expr), unknowns


class FactsRewriter:
    """A statement rewriter whose `facts` follow the loops, bindings and branches around it."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    def rewrite(self, stmt: Stmt) -> Stmt:
        return self.descend(stmt)

    def descend(self, stmt: Stmt) -> Stmt:
        kind = type(stmt)
        if kind is ir.For:
            self.facts.bind_range(stmt.loop_var, stmt.extent)
        elif kind is ir.Bind:
            self.facts.bind_value(stmt.var, stmt.value)
        elif ir.is_scope(stmt, ASSUME):
            with self.facts.assuming(stmt.value):
                return walk.map_children(stmt, self.rewrite)
        elif kind is ir.IfThenElse:
            old, new = walk.children(stmt), list[Stmt]()
            for side in old:
                with self.facts.assuming(ir.negate(stmt.condition) if new else stmt.condition):
                    new.append(self.rewrite(side))
            is_same = all(map(operator.is_, old, new)) and ir.static(stmt.condition) is None
            return stmt if is_same else walk.rebuild(stmt, bodies=new)
        return walk.map_children(stmt, self.rewrite)


def conjuncts(condition: Expr) -> list[Expr]:
    if type(condition) is ir.And:
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [condition]


def summands(expr: Expr, factor: int = 1) -> list[tuple[int, Expr]]:
    """An index as a sum of terms, each with its constant factor."""
    kind = type(expr)
    if kind is ir.Add or kind is ir.Sub:
        return summands(expr.a, factor) + summands(expr.b, factor if kind is ir.Add else -factor)
    if kind is ir.Mul and (ir.static(expr.a) is not None or ir.static(expr.b) is not None):
        term, scale = (expr.a, expr.b) if ir.static(expr.b) is not None else (expr.b, expr.a)
        return summands(term, factor * int(scale.value))
    is_widened = kind is ir.Cast and (ir.dtype_of(expr.value), ir.dtype_of(expr)) == INDEX_TYPES
    return summands(expr.value, factor) if is_widened else [(factor, expr)]


def holds_throughout(condition: Expr, ranges: Mapping[Expr, Expr], facts: Facts) -> Expr | None:
    """A test, free of the variables in `ranges`, which implies `condition` for all their values."""
    variables = list(ranges)
    if not walk.variables(condition) & set(variables):
        return condition
    kind = type(condition)
    if kind is ir.And or kind is ir.Or:
        a, b = (holds_throughout(side, ranges, facts) for side in (condition.a, condition.b))
        if a is None or b is None:
            return None if kind is ir.And else a if b is None else facts.speculated(b)
        return kind(ir.as_expr(a), ir.as_expr(b))
    if kind is ir.Not:
        inner = condition.a
        opposite = _OPPOSITES.get(type(inner))
        if opposite is None or (opposite not in (ir.And, ir.Or) and ir.dtype_of(inner.a) not in INDEX_TYPES):
            return None
        sides = [ir.Not(side) if opposite in (ir.And, ir.Or) else side for side in (inner.a, inner.b)]
        return holds_throughout(opposite(*sides), ranges, facts)
    if kind not in (ir.LT, ir.LE, ir.GT, ir.GE) or ir.dtype_of(condition.a) not in INDEX_TYPES:
        return None
    small, large = (condition.a, condition.b) if kind in (ir.LT, ir.LE) else (condition.b, condition.a)
    form = facts.affine(small - large, variables)
    if form is None:
        return None
    worst = {var: ranges[var] - 1 if slope > 0 else 0 for var, slope in zip(variables, form[1], strict=True)}
    return facts.simplify(walk.substitute(condition, worst))


_OPPOSITES = {ir.LT: ir.GE, ir.LE: ir.GT, ir.GT: ir.LE, ir.GE: ir.LT, ir.And: ir.Or, ir.Or: ir.And}

_NUMPY: dict[type, Callable[..., Any]] = {
    ir.Add: operator.add, ir.Sub: operator.sub, ir.Mul: operator.mul, ir.FloorDiv: np.floor_divide,
    ir.FloorMod: np.mod, ir.Min: np.minimum, ir.Max: np.maximum, ir.LShift: operator.lshift,
    ir.RShift: operator.rshift, ir.BitwiseAnd: operator.and_, ir.BitwiseOr: operator.or_,
    ir.BitwiseXor: operator.xor, ir.EQ: operator.eq, ir.NE: operator.ne, ir.LT: operator.lt,
    ir.LE: operator.le, ir.GT: operator.gt, ir.GE: operator.ge, ir.And: np.logical_and,
    ir.Or: np.logical_or, ir.Not: np.logical_not, ir.Select: np.where, ir.Cast: lambda value: value * 1,
}  # fmt: skip


def evaluate(expr: Expr, values: Mapping[Expr, Any]) -> Any:
    """The value of an index expression over NumPy arrays, or None if it needs anything else."""
    if ir.static(expr) is not None:
        return ir.static(expr)
    if type(expr) is ir.Var:
        return values.get(expr)
    return apply_operator(expr, (evaluate(operand, values) for operand in walk.operands(expr)))


def apply_operator(expr: Expr, operands: Iterable[Any]) -> Any:
    """One step of `evaluate`, given the values of the expression's operands."""
    function = np.where if ir.call_name(expr) == "if_then_else" else _NUMPY.get(type(expr))
    if function is None or ir.dtype_of(expr) not in ("int32", "int64", "bool"):
        return None
    if type(expr) is ir.Cast and ir.dtype_of(expr) == "bool":
        return None
    arguments = list(operands)
    if any(argument is None for argument in arguments):
        return None
    with np.errstate(all="ignore"):
        value = function(*arguments)
    loses_bits = type(expr) is ir.LShift and ir.dtype_of(expr) == "int32"
    return (value + 2**31) % 2**32 - 2**31 if loses_bits else value
