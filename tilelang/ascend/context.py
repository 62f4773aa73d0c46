"""What the passes of one compilation share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tilelang.config import Config
from tilelang.errors import CompileError, UnsupportedError
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Buffer, Span, Stmt


@dataclass(eq=False)
class Context:
    func: ir.PrimFunc
    config: Config
    aliases: dict[Buffer, Buffer] = field(default_factory=dict)
    """Tensor arguments that share memory, each mapped to one of its group."""


def refusal(message: str, at: Stmt | Span, hint: str = "", error: type[Any] = UnsupportedError) -> CompileError:
    return error(message, ir.location_of(at), hint)
