"""Collects the statements that a kernel's Python body emits while it runs."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

import tvm

from tilelang.errors import LanguageError, Location, TileLangError, UnsupportedError
from tilelang.ir import dtypes, limits, walk
from tilelang.ir import nodes as ir
from tilelang.ir.collector import without_cycle_collection
from tilelang.ir.facts import Facts, evaluate, is_index
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.language.foreign import adopted
from tilelang.language.frames import Frame
from tilelang.language.readings import Readings
from tilelang.language.side_effects import SideEffects

_LIBRARY_FILES = (str(Path(__file__).parent.parent) + "/", contextlib.__file__, functools.__file__)
_AGENTS = ("tilelang.language.plain_calls", "tilelang.language.expressions")
_INLINE_LIMIT = 32  # Nodes. Larger index expressions get a name, so that chains cannot grow exponentially.
_EXPRESSION_CLASSES = "|".join(kind.__name__ for kind in (*walk.BINARY, ir.Var, ir.TensorLoad, ir.Cast, ir.Call))
_NEEDS_PYTHON_VALUE = re.compile(rf"operator to Expr|(not |'|not ')({_EXPRESSION_CLASSES}|Value|Variable)('|$)")


def _raised_at(error: Exception) -> Location | None:
    foreign = (*_LIBRARY_FILES, str(Path(tvm.__file__).parent) + "/")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(foreign)]
    return Location(frames[-1].filename, frames[-1].lineno or 0) if frames else None


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARY_FILES)


def is_program(frame: FrameType) -> bool:
    """Whether the frame is the user's, or makes a call or applies an operator for a rewritten function."""
    return not is_library(frame) or frame.f_globals["__name__"] in _AGENTS


def package_of_frame(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def user_location() -> Location | None:
    """The innermost line on the Python stack that is neither tilelang's nor Python's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (is_library(frame) or package_of_frame(frame) in sys.stdlib_module_names):
        frame = frame.f_back
    return frame and Location(frame.f_code.co_filename, frame.f_lineno)


def user_span() -> Span:
    return ir.span_at(user_location())


def refuse(message: str, hint: str = "", error: type[Any] = LanguageError) -> Exception:
    return error(message, user_location(), hint)


def needs_python_value(location: Location | None) -> Exception:
    return LanguageError(
        "Python needs a value that is known while the kernel is built, but got a run-time value",
        location,
        "Index a buffer, not a list or a dict; use T's functions; and make a function that branches a T.macro.",
    )


class Builder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.frames = [Frame("function")]
        self.facts = Facts()
        self.params: list[Expr] = []
        self.pointers: list[Expr] = []
        self.outputs: list[Buffer] = []
        self.workspaces: list[Buffer] = []
        self.views: dict[Buffer, Buffer] = {}
        self.kernel_prologue: list[Stmt] = []
        """Statements written outside any kernel that every later kernel needs."""
        self.seeks_signature = False
        """Whether this run of an eager function only finds its signature, with a symbol for each `T.const`."""
        self.kernel_count = 0
        self.unrolled_iterations = 0
        self.attrs: dict[str, Any] = {}
        self.name_hints: list[str] = []
        self.unassigned: set[Buffer] = set()
        """The buffers that the program has not given a name yet."""
        self.origins: dict[Expr, Expr] = {}
        """The element that each snapshot was loaded from, which can still serve as a tile's origin."""
        self.promotions: dict[int, tuple[Expr, Expr]] = {}
        """Arithmetic on narrow integers, and the same in int32. The key is an address, as constants hash by value."""
        self.hashes: dict[int, Expr] = {}
        """By address too, the constants that were folded from a product with a large odd one. Their sums wrap."""
        self.negative_names: set[Expr] = set()
        """The names of integers that were written with a minus sign."""
        self.preludes: list[str] = []
        self.loosely_laid_out: set[Buffer] = set()
        """Buffers whose annotated layout was taken as a hint only."""
        self.described: set[Buffer] = set()
        """Shared storage that the program's own instructions point into."""
        self.thread_reducers: list[Any] = []
        self.random_state: Any = None
        self.explicit_branches: list[Any] = []
        self.open_kernel: Kernel | None = None
        self.emitted: list[Stmt] = []
        self.readings = Readings(self)
        self.lists: dict[int, list[Any]] = {}
        """The Python lists that have a name already, by their identity."""
        self.plain_call: tuple[Iterator[bool], tuple[int, Frame]] | None = None
        """In a plain function: the answers to its tests, and the `progress` at the call."""
        self.activations: list[Any] = []
        """The kernel and the macros that are running."""
        self.definers: dict[Any, Any] = {}
        """For the code of a macro, the activation whose `def` made it."""
        self.counters: dict[Expr, int] = {}
        """The counters of loops that can be unrolled, with their values in the iteration that made them."""
        self._homes: dict[Expr, Frame] = {}
        self.side_effects = SideEffects(self.frames, self._homes, user_location)

    @contextlib.contextmanager
    def activate(self) -> Iterator[Builder]:
        token = _current.set(self)
        try:
            with without_cycle_collection():
                yield self
        except (TypeError, ValueError) as error:
            if isinstance(error, TileLangError) or not _NEEDS_PYTHON_VALUE.search(str(error)):
                raise
            raise needs_python_value(_raised_at(error)) from error
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def frame(self, kind: str) -> Iterator[Frame]:
        frame = Frame(kind, self.frames[-1])
        self.frames.append(frame)
        try:
            with frame.entered:
                yield frame
            self.side_effects.check(frame)
        finally:
            self.frames.pop().is_closed = True

    @property
    def progress(self) -> tuple[int, Frame]:
        return len(self.emitted), self.frames[-1]

    def unrolled_value(self, value: Expr, may_unroll: bool = False) -> int | None:
        """The number that `value` is in this iteration, if it follows from the counters of unrolled loops."""
        used = walk.variables(value) if self.counters else None
        if not used or not used <= self.counters.keys():
            return None
        loops = [self._homes[var] for var in used]
        if not all(loop.kind == "unrolled" or (may_unroll and loop.can_unroll and loop.is_open) for loop in loops):
            return None
        number = evaluate(value, self.counters)
        for loop in loops if number is not None else ():
            loop.unroll()
        return None if number is None else int(number)

    def kernel(self, what: str) -> Kernel:
        if self.open_kernel is None:
            raise refuse(f"{what} must be inside `with T.Kernel(...)`")
        return self.open_kernel

    def take_name(self, default: str) -> str:
        """The name that the user is about to give to the next thing made."""
        return self.name_hints.pop(0) if self.name_hints else default

    def define(self, name: str, dtype: str, frame: Frame | None = None) -> Expr:
        """A variable that lives as long as the frame, by default the innermost."""
        var = ir.variable(name, dtype)
        self._homes[var] = frame or self.frames[-1]
        return var

    def defines(self, var: Expr) -> bool:
        return var in self._homes

    def never_follows(self, then: Frame, side: bool, loops: list[Frame]) -> bool:
        """Whether this side of an `if` cannot run in a later iteration of these loops than its other side."""
        if then.guard is None or not walk.is_pure(then.guard):
            return False
        test = then.guard if side else ir.negate(then.guard)
        changing = {var for var in walk.variables(test) if var in self._homes and loops[-1] in self._homes[var].path()}
        if not changing or changing != set(loops[-1].counters[:1]):
            return not changing
        (counter,) = changing
        if type(then.guard) in (ir.LT, ir.LE, ir.GT, ir.GE) and is_index(then.guard):
            _, (slope,) = self.facts.affine(then.guard.a - then.guard.b, [counter]) or (0, [0])
            return slope != 0 and ((slope > 0) == (type(then.guard) in (ir.LT, ir.LE))) == side
        return (
            ir.static(self.facts.simplify(ir.Or(test, ir.negate(walk.substitute(test, {counter: counter + 1}))))) == 1
        )

    def emit(self, stmt: Stmt) -> None:
        limits.require_few_statements(len(self.emitted) + 1, user_location)
        stmt = self._checked(stmt)
        if not walk.children(stmt):  # A condition or an extent was read before the body.
            stmt = walk.map_own_expressions(stmt, self.readings.as_read)
        self.emitted.append(stmt)
        self.frames[-1].statements.append(stmt)

    def binding(self, var: Expr, value: Expr) -> Stmt:
        """The statement that names a value, for a place before the end of a frame."""
        return self._checked(ir.Bind(var, value, user_span()))

    def _checked(self, stmt: Stmt) -> Stmt:
        limits.require_small_expressions(walk.own_expressions(stmt), user_location)
        stmt = walk.map_own_expressions(stmt, adopted)
        self.require_in_scope(*walk.own_expressions(stmt))
        return stmt

    def require_in_scope(self, *exprs: Expr) -> None:
        for var in walk.variables(*exprs):
            if var in self._homes and not self._homes[var].is_open:
                raise out_of_scope(var.name)

    def evaluate(self, call: Expr, what: str) -> None:
        """Emit a call for its effect."""
        self.kernel(what)
        self.emit(ir.Evaluate(call, user_span()))

    def emit_collective(self, what: str, make: Callable[[Span], Any]) -> Expr:
        self.require_collective(what)
        return self.emit_tile_op(what, make)

    def emit_tile_op(self, what: str, make: Callable[[Span], Any]) -> Expr:
        """Emit the tile operation `make(span)` and return its call."""
        self.kernel(what)
        stmt = make(user_span()).to_stmt()
        self.emit(stmt)
        return stmt.value

    def require_exact_layouts(self) -> None:
        """Of the storage that single instructions address, whether the layout or the instruction comes first."""
        views = self.kernel("A layout").views
        for buffer in self.loosely_laid_out:
            if views.get(buffer, buffer) in self.described:
                message = f"An instruction gets a pointer into `{buffer.name}`, whose layout cannot be kept exactly"
                raise refuse(message, "Use a row-major layout, or make_swizzled_layout.", UnsupportedError)

    def require_collective(self, what: str) -> None:
        self.kernel(what)
        if any(frame.kind == "parallel" for frame in self.frames):
            raise refuse(
                f"{what} cannot be inside T.Parallel", "It needs all threads at once: move it out of the loop."
            )

    def snapshot(self, value: Expr, name: str = "value") -> Expr:
        """An expression that keeps the value that `value` has now."""
        if not ir.is_expr(value) or type(value) in (ir.IntImm, ir.FloatImm, ir.Var):
            return value
        limits.require_small_expressions([value], user_location)
        value = self.readings.as_read(adopted(value))
        if ir.call_name(value) == "address":
            return walk.with_operands(value, [walk.map_operands(value.args[0], self.snapshot)])
        if ir.call_name(value) == "pack":
            return walk.map_operands(value, lambda lane: self.snapshot(lane, name))
        if is_choice_of_literals(value):
            return walk.map_operands(value, lambda part: self.snapshot(part, name))
        if ir.dtype_of(value) in ("", "void"):
            return value
        if self.open_kernel is None:
            if not walk.is_pure(value):
                raise refuse("A tensor's elements can only be read inside `with T.Kernel(...)`")
            return value
        if is_index(value) and sum(1 for _ in walk.subexpressions(value)) <= _INLINE_LIMIT:
            return value
        var = self.define(name, ir.dtype_of(value))
        self.emit(ir.Bind(var, value, user_span()))
        self.facts.bind_value(var, value)
        self.readings.note_origin(var, value)
        return var

    def finish(self) -> ir.PrimFunc:
        self.frames[0].entered.close()
        params = [*self.params, *self.outputs, *self.workspaces]
        positions = {param: position for position, param in enumerate(params)}
        attrs = {
            "global_symbol": self.name,
            "tl.pointers": [positions[param] for param in self.pointers],
            "tl.outputs": [positions[param] for param in self.outputs],
            "tl.workspaces": [positions[param] for param in self.workspaces],
        }
        body = ir.seq(self.frames[0].statements)
        if any(self._homes[var].kind == "unrolled" for var in self.counters):
            body = walk.map_expressions(body, self._without_unrolled_counters)
        return ir.PrimFunc(params, body, attrs=ir.DictAttrs(self.attrs | attrs))

    def _without_unrolled_counters(self, expr: Expr) -> Expr:
        number = self.unrolled_value(expr) if ir.is_expr(expr) else None
        if number is None:
            return walk.map_operands(expr, self._without_unrolled_counters)
        return ir.const(number, ir.dtype_of(expr))


def out_of_scope(name: str) -> Exception:
    return refuse(
        f"`{name}` was bound inside a run-time `if` or loop, and cannot be read after it",
        f"Declare it first with `{name} = T.alloc_var(dtype)`; assignments then store to it.",
    )


_current: ContextVar[Builder | None] = ContextVar("tilelang_builder", default=None)


def active() -> Builder | None:
    return _current.get()


def current() -> Builder:
    builder = active()
    if builder is None:
        raise refuse(
            "This can only be used while a kernel is built", "Call it from a @T.prim_func or @tilelang.jit function."
        )
    return builder


def evaluated(expr: Expr) -> Expr:
    """`expr` as of now: no later store changes it."""
    builder = active()
    return expr if builder is None else builder.readings.note(expr)


def as_read(value: Any) -> Any:
    """An expression that gives, here, what `value` was when it was evaluated."""
    builder = active()
    return builder.readings.as_read(value) if builder is not None and ir.is_expr(value) else value


def once(value: Any) -> Any:
    """`value` in a form that can be repeated without repeating a call that has effects."""
    builder = active()
    if builder is None or builder.open_kernel is None or not ir.is_expr(value):
        return value
    return builder.snapshot(value) if any(map(is_extern, walk.subexpressions(value))) else value


def is_extern(node: Any) -> bool:
    return ir.call_name(node) == "call_extern"


def is_choice_of_literals(value: Expr) -> bool:
    """Whether this chooses among float literals with more digits than float32 has, which a float64 would use."""

    def literals(side: Expr) -> list[Expr]:
        return [*literals(side.args[1]), *literals(side.args[2])] if ir.call_name(side) == "if_then_else" else [side]

    if ir.call_name(value) != "if_then_else" or ir.dtype_of(value) != "float32":
        return False
    sides = literals(value)
    is_literal = all(type(side) is ir.FloatImm for side in sides)
    return is_literal and any(abs(dtypes.round_float(side.value, "float32") - side.value) > 0 for side in sides)
