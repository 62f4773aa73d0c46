"""Loops, branches, flags and barriers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tilelang.ascend.sim.core import CUBE_PIPES, VECTOR_PIPES, Core
from tilelang.ascend.sim.signatures import member, operation
from tilelang.ascend.sim.trace import (
    Branch,
    Loop,
    Step,
    Value,
    VectorScope,
    caller,
    current,
    describe,
    integer,
    integers,
    not_modelled,
    record,
    require,
    require_core,
    typed,
)
from tilelang.ascend.sim.types import I1, I64, INDEX, ScalarType


def _assign(target: Value, value: Any) -> None:
    trace = current()
    require(isinstance(value, Value) and value.type == target.type, f"Expected {target.type}, not {describe(value)}")
    trace.append(Step(lambda core, given: given, [trace.slot_of(value)], target.slot, None, caller()))


def _copy_of(value: Any) -> Value:
    require(isinstance(value, Value), f"Only traced values can be carried, not {value!r}")
    copy = current().value(value.type)
    _assign(copy, value)
    return copy


class _LoopHandle:
    def __init__(self, bounds: list[Value]) -> None:
        self._manager = self._loop([current().slot_of(bound) for bound in bounds])
        self._carried: dict[str, Value] = {}
        self._next: dict[str, Value] = {}

    @contextlib.contextmanager
    def _loop(self, bounds: list[int]) -> Iterator[Any]:
        trace = current()
        with trace.block() as body:
            self.iv = trace.value(INDEX)
            for name, value in self._carried.items():
                setattr(self, name, _copy_of(value))
            yield self if self._carried else self.iv
            require(set(self._next) == set(self._carried), "A loop must update each value that it carries")
            for name, value in self._next.items():
                _assign(self._carried[name], value)
        trace.append(Loop(bounds, self.iv.slot, body))

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, *exception: Any) -> Any:
        return self._manager.__exit__(*exception)

    def carry(self, **values: Any) -> _LoopHandle:
        self._carried = {name: _copy_of(value) for name, value in values.items()}
        return self

    def update(self, **values: Any) -> None:
        self._next = values

    def final(self, name: str) -> Value:
        require(name in self._next and not self.iv.home.is_open, f"`{name}` is not the result of a finished loop")
        return self._carried[name]


class _BranchHandle:
    def __init__(self, condition: Value) -> None:
        self._branch = Branch(current().slot_of(condition))
        self._results: dict[str, Value] = {}
        self._assigned: list[set[str]] = []
        self.then_, self.else_ = self._side("then"), self._side("otherwise")

    @contextlib.contextmanager
    def _side(self, name: str) -> Iterator[None]:
        with current().block() as body:
            yield
        setattr(self._branch, name, body)

    @contextlib.contextmanager
    def _whole(self) -> Iterator[_BranchHandle]:
        trace = current()
        with trace.block() as between:
            yield self
        require(self._branch.then and not between.nodes, "pto.if_ must hold `then_`, and at most `else_` too")
        require(self._assigned in ([], [set(self._results)] * 2), "Both sides must assign the same names, once")
        trace.append(self._branch)
        for name, result in self._results.items():
            setattr(self, name, Value(result.type, result.slot, trace.open_block))

    def assign(self, **values: Any) -> None:
        trace = current()
        self._assigned.append(set(values))
        for name, value in values.items():
            _assign(self._results.setdefault(name, trace.value(typed(value, ScalarType, f"`{name}`"))), value)


@operation
def for_(start: Any, stop: Any, *, step: Any) -> Any:
    return _LoopHandle(integers(start=start, stop=stop, step=step))


@operation
def if_(cond: Any) -> Any:
    require(typed(cond, ScalarType, "A condition") == I1, "A condition must be an i1")
    if current().in_vector_scope:
        raise not_modelled("a branch inside a vecscope")
    return _BranchHandle(cond)._whole()


@operation
@contextlib.contextmanager
def vecscope() -> Iterator[None]:
    trace, where = current(), caller()
    require_core(False, "pto.vecscope")
    require(not trace.in_vector_scope, "A vecscope cannot be inside another")
    trace.in_vector_scope = True
    with trace.block() as body:
        yield
    trace.in_vector_scope = False
    trace.append(VectorScope(body, where))


def _pipe(pipe: Any, *others: str) -> str:
    name = member("Pipe", pipe)
    pipes = CUBE_PIPES if current().is_cube else VECTOR_PIPES
    require(name in pipes + others, f"This core has no pipe {name}; its pipes are {pipes}")
    return name


def _ends(src: Any, dst: Any) -> tuple[str, str]:
    source, target = _pipe(src), _pipe(dst)
    require(source != target, "A flag joins two different pipes; use pipe_barrier within one")
    return source, target


@operation
def set_flag(src: Any, dst: Any, *, event_id: Any = 0) -> None:
    source, target = _ends(src, dst)
    record(lambda core, event: core.set_flag(target, event), [integer(event_id, "event_id")], pipe=source)


@operation
def wait_flag(src: Any, dst: Any, *, event_id: Any = 0) -> None:
    source, target = _ends(src, dst)
    record(lambda core, event: core.wait_flag(source, event), [integer(event_id, "event_id")], pipe=target)


@operation
def pipe_barrier(pipe: Any) -> None:
    name = _pipe(pipe, "ALL")
    if name == "ALL":
        record(Core.drain, [], pipe=None)
        require(not current().in_vector_scope, "pipe_barrier cannot be inside a vecscope")
    else:
        record(Core.barrier, [], pipe=name)


@operation
def mem_bar(barrier_type: Any) -> None:
    require(current().in_vector_scope, "mem_bar must be inside a vecscope")
    if member("BarrierType", barrier_type) != "VST_VLD":
        raise not_modelled(f"mem_bar({barrier_type})")
    record(Core.barrier, [])


@operation
def init_core() -> None:
    require(not current().body.nodes, "init_core must come first in a kernel")
    record(lambda core: setattr(core, "is_initialised", True), [])


@operation
def get_block_idx() -> Value:
    return record(lambda core: core.block, [], I64)


@operation
def get_block_num() -> Value:
    return record(lambda core: core.blocks, [], I64)
