"""Calls from a kernel to code that is not rewritten.

A plain function that tests a run-time value is run again for each outcome, under a run-time `if`:

    def weight(i):                        weight(k)  ->  T.if_then_else(k == 0, 2, 1)
        return 2 if i == 0 else 1
"""

from __future__ import annotations

import builtins
import functools
import itertools
from collections.abc import Callable
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.language import control, debug, python_state, staging, values
from tilelang.language.bindings import is_run_time
from tilelang.language.buffers import Variable
from tilelang.language.builder import Builder, needs_python_value, refuse, user_location
from tilelang.language.scalars import as_value, exposed, to_program

MAX_PATHS = 64
_WITHOUT_EFFECT = (len, range, isinstance, int, float, abs, divmod)


def callee(builder: Builder, function: Any) -> Any:
    """What a kernel calls in the place of `function`."""
    package = python_state.package_of(function)
    if package == "tilelang" or python_state.package_of(type(function)) == "tilelang":
        return function
    if package == "tvm":
        return exposed(function)
    if function is builtins.max or function is builtins.min:
        return functools.partial(_extreme, function)
    if function is builtins.any or function is builtins.all:
        return functools.partial(_quantified, function)
    if function is builtins.bool:
        return lambda value=False: as_value(values.truth(value))
    if package == "builtins":
        if function not in _WITHOUT_EFFECT:
            builder.side_effects.expect()
        return function
    builder.side_effects.note_test_for_none()
    builder.side_effects.expect()
    return functools.partial(_call, builder, function) if builder.open_kernel is not None else function


def _call(builder: Builder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tuple(map(_by_value, args)), {name: _by_value(item) for name, item in kwargs.items()}
    paths = itertools.count(1)

    def run(*answers: bool) -> Any:
        outer, builder.plain_call = builder.plain_call, (iter(answers), builder.progress)
        try:
            return function(*args, **kwargs)
        except staging.Undecided as test:
            condition = test.condition
        finally:
            builder.plain_call = outer
        operands = {"function": function, "arguments": (args, kwargs)}
        if python_state.State(operands.items()).has_iterators:  # A second run would find them used up.
            raise needs_python_value(user_location())
        if next(paths) > MAX_PATHS:
            message = f"This plain function takes over {MAX_PATHS} paths that depend on run-time values"
            raise refuse(message, "Make it a T.macro.")

        def side(answer: bool) -> Any:
            with builder.side_effects.names_from(lambda frame: operands.items()):
                builder.side_effects.expect()
            try:
                return run(*answers, answer)
            except AssertionError as error:
                debug.device_assert(False, str(error))
                return control.UNREACHED

        return to_program(control.conditional_value(condition, lambda: side(True), lambda: side(False)))

    return run()


def _by_value(argument: Any) -> Any:
    return argument.named() if isinstance(argument, Variable) else as_value(argument)


def _extreme(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    items = list(args[0] if len(args) == 1 else args)
    if options or not is_run_time(items) or isinstance(items[0], tuple | list):
        return function(items, **options)
    name = function.__name__
    return to_program(functools.reduce(lambda a, b: values.python_extreme(name, a, b), map(values.unwrap, items)))


def _quantified(function: Callable[..., bool], items: Any) -> Any:
    is_all, tests = function is builtins.all, []
    for test in map(values.truth, items):
        if test is (not is_all):
            return test
        tests += [] if test is is_all else [test]
    return to_program(functools.reduce(ir.And if is_all else ir.Or, tests)) if tests else is_all
