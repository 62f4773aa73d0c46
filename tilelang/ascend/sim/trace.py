"""Traced values, and the program that tracing a kernel's body records."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from tilelang.ascend.sim.types import INDEX, MaskType, PointerType, RegisterType, ScalarType
from tilelang.errors import Location, SimulationError

_OWN_FILES = (str(Path(__file__).parent), contextlib.__file__)


def caller() -> Location | None:
    """The line of PTODSL that is being traced."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    return frame and Location(frame.f_code.co_filename, frame.f_lineno)


def rejected(message: str) -> SimulationError:
    return SimulationError(f"{message}\n{caller() or ''}")


def not_modelled(what: str) -> SimulationError:
    return rejected(f"The simulator does not model {what}")


def require(condition: Any, message: str) -> None:
    if not condition:
        raise rejected(message)


@dataclass(eq=False)
class Block:
    nodes: list[Any] = field(default_factory=list)
    is_open: bool = True


@dataclass(eq=False)
class Step:
    """`slots[result] = run(core, *slots[operands])`, done on the spot or, if it names a `pipe`, queued there."""

    run: Callable[..., Any]
    operands: list[int]
    result: int
    pipe: str | None
    where: Location | None


@dataclass(eq=False)
class Loop:
    bounds: list[int]
    counter: int
    body: Block


@dataclass(eq=False)
class Branch:
    condition: int
    then: Block | None = None
    otherwise: Block | None = None


@dataclass(eq=False)
class VectorScope:
    body: Block
    where: Location | None


class Value:
    """A run-time value. `scalar_ops` gives it its operators."""

    def __init__(self, type: Any, slot: int, home: Block) -> None:
        self.type = type
        self.slot = slot
        self.home = home

    def __bool__(self) -> bool:
        raise rejected("A traced value has no truth while tracing; use pto.if_")

    def __index__(self) -> int:
        raise rejected("A traced value is not a Python int; use pto.for_")


class Trace:
    def __init__(self, is_cube: bool) -> None:
        self.is_cube = is_cube
        self.body = Block()
        self.slots: list[Any] = [None]
        """The values at the kernel's start. Slot 0 takes the results that nothing reads."""
        self.in_vector_scope = False
        self._blocks = [self.body]

    @contextlib.contextmanager
    def activate(self) -> Iterator[Trace]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def block(self) -> Iterator[Block]:
        self._blocks.append(Block())
        try:
            yield self._blocks[-1]
        finally:
            self._blocks.pop().is_open = False

    @property
    def open_block(self) -> Block:
        return self._blocks[-1]

    def value(self, type: Any, initial: Any = None) -> Value:
        self.slots.append(initial)
        return Value(type, len(self.slots) - 1, self.open_block)

    def slot_of(self, value: Value) -> int:
        require(value.home.is_open, "This value was made inside a `with` body that has ended")
        return value.slot

    def append(self, node: Any) -> None:
        self.open_block.nodes.append(node)


_current: ContextVar[Trace | None] = ContextVar("pto_trace", default=None)


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise rejected("This can only be used while a kernel is traced")
    return trace


def record(run: Callable[..., Any], operands: Sequence[Value], type: Any = None, pipe: str | None = None) -> Any:
    """Add a step to the trace, and return its result if it has a `type`."""
    trace = current()
    require(not (pipe and trace.in_vector_scope), f"Work for pipe {pipe} cannot be inside a vecscope")
    result = type and trace.value(type)
    slots = [trace.slot_of(operand) for operand in operands]
    trace.append(Step(run, slots, 0 if result is None else result.slot, pipe, caller()))
    return result


def require_core(cube: bool, what: str) -> None:
    require(current().is_cube == cube, f'{what} needs kernel_kind="{"cube" if cube else "vector"}"')


def describe(value: Any) -> str:
    return str(value.type) if isinstance(value, Value) else repr(value)


def integer(value: Any, what: str) -> Value:
    """A Python int or a traced integer, as a value."""
    if type(value) is int:
        return current().value(INDEX, value)
    is_integer = isinstance(value, Value) and isinstance(value.type, ScalarType) and value.type.kind == "int"
    require(is_integer and value.type.name != "i1", f"{what} must be an integer, but is {describe(value)}")
    return value


def integers(**named: Any) -> list[Value]:
    return [integer(value, name) for name, value in named.items()]


def typed(value: Any, kind: type[PointerType | RegisterType | MaskType | ScalarType], what: str) -> Any:
    """The type of a traced value, which must be of the given kind."""
    if not (isinstance(value, Value) and isinstance(value.type, kind)):
        raise rejected(f"{what} must be a traced {kind.__name__.removesuffix('Type').lower()}, not {describe(value)}")
    return value.type


def element_in(pointer: Any, space: str, what: str) -> ScalarType:
    """The element type of a pointer, which must point into `space`."""
    type = typed(pointer, PointerType, what)
    require(type.space == space, f'{what} must point into "{space}", but is {type}')
    return type.element
