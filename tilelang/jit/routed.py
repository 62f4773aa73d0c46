"""What plain and tuned `jit` functions have in common: a call follows a remembered route to its kernel."""

from __future__ import annotations

import itertools
import pkgutil
import weakref
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from tilelang.runtime._launcher import Calls, Guards, NativeFunction, Route, call_natively
from tilelang.runtime.untraced import is_traced

functions: weakref.WeakValueDictionary[str, RoutedFunction] = weakref.WeakValueDictionary()
"""By the names that graphs of `torch.compile` give them. A number there could become a symbol."""
_numbers = itertools.count()
Part = tuple[str, bool, int] | tuple[str]
"""(parameter, whether a stride, dim) for one size of a tensor, or (parameter,) for all of an argument."""


class RoutedFunction(NativeFunction):
    __module__: str
    __qualname__: str

    def __init_subclass__(cls) -> None:
        if cls.__call__ is RoutedFunction.__call__:
            call_natively(cls, NativeFunction)

    def _start(self, names: tuple[str, ...], run_time: frozenset[str], is_eager: bool) -> None:
        self.is_eager = is_eager
        """Whether the function is the kernel itself, and a call runs it."""
        self.run_time_parameters, self.parameter_names = run_time, names
        self._calls = Calls(names, run_time, is_eager)
        self._name = f"function {next(_numbers)}"
        self.traced: list[Guards] = []
        """The guards of the builds that graphs of `torch.compile` hold."""
        functions[self._name] = self

    def route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Route:
        """The kernel for a call, built if need be, and where its arguments are."""
        raise NotImplementedError

    def build_time_parts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Part]:
        """The parts of an eager call's arguments that choose its kernel."""
        raise NotImplementedError

    def read_state(self) -> str:
        """Which of the traced builds are out of date. A graph is used only while this is what it was."""
        return str([place for place, guards in enumerate(self.traced) if not guards.hold()])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced() and (self.is_eager or is_dynamo_compiling()):
            from tilelang.jit.tracing import call_function

            return call_function(self._name, self.is_eager, self.state, args, kwargs)
        return self._calls.call(args, kwargs, self)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        # Dynamo cannot trace the making of a method.
        return partial(self, instance) if is_dynamo_compiling() else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> RoutedFunction:
        return self

    def _published(self) -> Any:
        """What its module has under its name."""
        try:
            return pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}")
        except (AttributeError, ImportError, ValueError):
            return None
