"""A function's builds, grouped by the state of the Python program that they read."""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tilelang.config import DEFAULTS_VARIABLE
from tilelang.ir.collector import without_cycle_collection
from tilelang.jit.state import Place, guards_on, variable_guard
from tilelang.runtime._launcher import Guard, Guards, weakly

_REMEMBERED_BUILDS = 4096
_REMEMBERED_STATES = 8
_ABOUT_TENSORS = frozenset(
    "__get__ __len__ size stride dim numel nelement element_size is_contiguous is_floating_point storage_offset".split()
)


class Recent(OrderedDict[Any, Any]):
    """A table that forgets the entries used least recently."""

    def find(self, key: Any) -> Any:
        with contextlib.suppress(KeyError):
            self.move_to_end(key)
        return self.get(key)

    def keep(self, key: Any, value: Any) -> Any:
        self[key] = value
        if len(self) > _REMEMBERED_BUILDS:
            self.popitem(last=False)
        return value


class _TensorWatch(torch.overrides.TorchFunctionMode):
    """Notes whether anything looks at what a tensor holds."""

    has_seen_a_read = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") not in _ABOUT_TENSORS:
            self.has_seen_a_read |= any(isinstance(item, torch.Tensor) for item in args)
        return function(*args, **kwargs or {})


class Generation:
    """The builds that are right for as long as `guards` hold."""

    def __init__(self, function: Any, objects: Sequence[tuple[str, Any]], scratch: set[Place], cause: str) -> None:
        self.interfaces, self.kernels = Recent(), Recent()
        self.cause = cause
        """What had changed since the generation before, if there was one."""
        self.guards = Guards([])
        self._function, self._scratch = function, scratch
        self._objects = [(name, weakly(value)) for name, value in objects]
        self._settings: dict[Callable[[], Any], Guard] = {}
        self._reads_tensors = False
        self._take_stock()

    @without_cycle_collection()
    def _take_stock(self) -> None:
        objects = [(name, held() if type(held) is weakref.ref else held) for name, held in self._objects]
        self._places = guards_on(self._function, objects, self._reads_tensors)
        own = (guard for place, guard in self._places.items() if place not in self._scratch)
        self.guards.guards = [*own, *self._settings.values(), variable_guard(DEFAULTS_VARIABLE)]

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Around the user's function. What it changes itself outdates none of its builds."""
        try:
            with _TensorWatch() as watch:
                yield
        finally:
            self._reads_tensors |= watch.has_seen_a_read
            if self.cause and not self.kernels:
                # Or two functions that share a counter would outdate each other for ever.
                changed = (place for place, guard in self._places.items() if not guard.holds())
                self._scratch.update(place for place in changed if self._places[place].name == self.cause)
            self._take_stock()

    def depend_on(self, setting: Callable[[], Any]) -> None:
        if setting not in self._settings:
            self._settings[setting] = Guard(setting.__name__, setting)
            self.guards.guards.append(self._settings[setting])


class Generations:
    """Of one function. Several are kept, so that going back and forth between two states builds nothing."""

    def __init__(self, function: Any) -> None:
        self._function, self._by_objects = function, Recent()
        self._scratch: set[Place] = set()

    def current(self, key: Any, objects: Sequence[tuple[str, Any]]) -> Generation:
        """`objects` are what has state in the arguments, and `key` tells them from others."""
        known = self._by_objects.find(key)
        if known is None:
            known = self._by_objects.keep(key, [])
            for _, value in objects:
                if weakly(value) is not value:
                    weakref.finalize(value, _forget, weakref.ref(self), key)
        for generation in known:
            if generation.guards.hold():
                return generation  # type: ignore[no-any-return]
        cause = next((guard.name for guard in known[0].guards.guards if not guard.holds()), "") if known else ""
        generation = Generation(self._function, objects, self._scratch, cause)
        known[:] = [generation, *known[: _REMEMBERED_STATES - 1]]
        return generation


def _forget(reference: weakref.ref[Generations], key: Any) -> None:
    """An argument is gone. Its guards may hold its parts, such as a model's layers."""
    if (generations := reference()) is not None:
        for generation in generations._by_objects.pop(key, ()):
            generation.guards.guards = [Guard("an argument", object)]  # It never holds.
