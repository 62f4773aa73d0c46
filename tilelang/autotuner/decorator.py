"""`@tilelang.autotune`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

from tilelang.autotuner.memory import outline
from tilelang.autotuner.options import given_inputs, listed_configs
from tilelang.autotuner.tuner import AutoTuner, Choice
from tilelang.errors import TuningError
from tilelang.jit.function import JITFunction
from tilelang.jit.kernel import JITKernel
from tilelang.runtime._launcher import call_key
from tilelang.runtime.untraced import untraced

_REMEMBERED_CALLS = 4096


@dataclass(eq=False, repr=False)
class TunedFunction:
    """A `tilelang.jit` function whose tuned parameters are chosen on the first call with each problem."""

    jit_function: JITFunction
    configs: Any
    do_not_specialize: Sequence[str]
    profile_options: dict[str, Any]

    def __post_init__(self) -> None:
        function, do_not_specialize = self.jit_function, self.do_not_specialize
        functools.update_wrapper(self, function.func)
        self.tuner = AutoTuner(function, self.configs).set_profile_args(**self.profile_options)
        self.ignored = {do_not_specialize} if isinstance(do_not_specialize, str) else set(do_not_specialize)
        self._names = tuple(function.signature.parameters)
        for name in self.ignored - set(self._names):
            raise ValueError(
                f"do_not_specialize names `{name}`, which is not a parameter of `{function.func.__name__}`"
            )
        self._results: dict[str, Choice] = {}
        self._calls: dict[Any, tuple[JITFunction, dict[str, Any]]] = {}
        self._with_pass_configs: dict[str, JITFunction] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, config = self._choice(args, kwargs)
        return function(*args, **kwargs, **config)

    def __deepcopy__(self, memo: dict[int, Any]) -> TunedFunction:
        return self

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The tuned kernel for these arguments, not run."""
        function, config = self._choice(args, kwargs)
        return function.compile(*args, **kwargs, **config)

    def get_tir(self, *args: Any, **kwargs: Any) -> Any:
        """The tuned kernel's program."""
        return self.compile(*args, **kwargs).prim_func

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        """The tuned kernel's generated source."""
        return self.compile(*args, **kwargs).get_kernel_source()

    def _choice(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[JITFunction, dict[str, Any]]:
        """The function to call, and the keyword arguments to add."""
        function = self.jit_function
        key = call_key(args, kwargs, self._names, function.run_time_parameters, function.is_eager)
        key = key if given_inputs.get() is None else None
        choice = self._calls.get(key)
        if choice is None:
            choice = self._choose(args, kwargs)
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            if key is not None:
                self._calls[key] = choice
        return choice

    @untraced
    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[JITFunction, dict[str, Any]]:
        function = self.jit_function
        configs = listed_configs(self.configs(*args, **kwargs) if callable(self.configs) else self.configs)
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if any(name in config for config in configs for name in given):
            parameters = function.signature.parameters
            lacking = {
                name: value
                for name, value in configs[0].items()
                if name not in given and name in parameters and parameters[name].default is parameters[name].empty
            }
            return function, lacking
        problem = {
            name: value
            for name, value in given.items()
            if name not in self.ignored
            and not (name in function.run_time_parameters and isinstance(value, int | float))
        }
        problem["*"] = args[len(self._names) - 1 :] if len(args) > len(self._names) else ()
        key = repr((outline(problem), outline(given_inputs.get()), outline(configs)))
        if key not in self._results:
            self._results[key] = self.tuner.tune_call(configs, args, kwargs, problem)
        result = self._results[key]
        config, options = self.tuner.split(result.config)
        if options != function.options:
            function = self._with_pass_configs.setdefault(repr(options), function.with_options(options))
        result.label(function.compile(*args, **kwargs, **config))
        return function, config


def autotune(
    func: Callable[..., Any] | None = None,
    *,
    configs: Any = None,
    do_not_specialize: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Decorate a `tilelang.jit` function, so that a call tunes the parameters that `configs` names.

    `configs` is a list of dicts of keyword arguments, a dict of lists that stands for every combination, or a
    function of the call's arguments that gives either. A call that passes any tuned parameter is not tuned.
    Calls that differ only in the parameters named by `do_not_specialize` share one search. The other options are
    the fields of `tilelang.autotuner.options.ProfileOptions`.
    """
    if configs is None:
        raise TuningError("autotune needs `configs`, as in @tilelang.autotune(configs=[{'block': 64}, {'block': 128}])")

    def decorate(function: Any) -> TunedFunction:
        if not isinstance(function, JITFunction):
            raise TuningError("@tilelang.autotune goes directly above @tilelang.jit")
        return TunedFunction(function, configs, do_not_specialize or (), options)

    return decorate if func is None else decorate(func)
