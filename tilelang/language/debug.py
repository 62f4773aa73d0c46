"""Run-time checks."""

from __future__ import annotations

from typing import Any

from tilelang.ir import nodes as ir
from tilelang.language import values
from tilelang.language.builder import current, user_location, user_span


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stop the kernel unless `condition` holds. Outside `T.Kernel` it is checked before the launch."""
    location = user_location()
    where = "" if no_stack_info or location is None else f" ({location.file}:{location.line})"
    check = ir.call("check", [ir.as_expr(values.truth(condition)), f"{msg}{where}"])
    current().emit(ir.Evaluate(check, user_span()))
