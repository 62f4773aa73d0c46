"""A digest of a tile program that is the same in every process, whatever was built before it."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import tvm_ffi

from tilelang import tvm
from tilelang.errors import Location
from tilelang.ir import nodes as ir
from tilelang.ir.ops import tile_op
from tilelang.ir.pickling import field_names

_ATOMS = (str, bytes, int, enum.Enum, tvm_ffi.dtype, np.integer)


class _Opaque(Exception):
    """The program holds something whose behaviour its data does not determine."""


def fingerprint(func: ir.PrimFunc, with_lines: bool = True) -> str | None:
    """None if the program cannot be identified, as when it uses a tile operation defined outside tilelang."""
    writer = _Writer(with_lines)
    try:
        writer.write(func)
    except (_Opaque, RecursionError):
        return None
    text = "\0".join(writer.words).encode(errors="backslashreplace")
    return hashlib.sha256(text).hexdigest()


@cache
def _is_node(kind: type) -> bool:
    return ir.derives(kind, tvm_ffi.Object) and {tvm.ir.Span, Mapping, Sequence}.isdisjoint(kind.__mro__)


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("tilelang.")


class _Writer:
    def __init__(self, with_lines: bool) -> None:
        self.with_lines = with_lines
        self.words: list[str] = []
        self.variables: dict[Any, int] = {}

    def write(self, value: Any) -> None:
        kind: Any = type(value)
        if _is_node(kind):
            self.node(value)
        elif value is None or isinstance(value, _ATOMS):
            self.words.append(repr(value))
        elif isinstance(value, float):
            self.words.append(f"float {struct.pack('<d', value).hex()}")
        elif kind in (tvm.ir.Span, Location):
            location: Any = value if isinstance(value, Location) else ir.location_of(value)
            # The generated source quotes the user's lines.
            self.words.append(repr(str(location)) if self.with_lines else "line")
        elif kind is tvm_ffi.Array:
            self.record("list", ir.items(value))
        elif isinstance(value, tuple | list):
            self.record("list", value)
        elif isinstance(value, tvm_ffi.Map) and all(isinstance(key, str) for key in value):
            self.record("map", sorted(value.items(), key=lambda item: str(item[0])))
        elif isinstance(value, Mapping):
            self.record("map", list(value.items()))
        elif isinstance(value, set | frozenset) and all(isinstance(item, str | int) for item in value):
            self.record("set", sorted(value, key=repr))
        elif isinstance(value, set | frozenset) and all(item in self.variables for item in value):
            self.record("variables", sorted(self.variables[item] for item in value))
        elif isinstance(value, np.ndarray) and value.dtype != object:
            self.record("array", [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()])
        elif _is_ours(value) and dataclasses.is_dataclass(value):
            self.record(type(value).__name__, [getattr(value, field.name) for field in dataclasses.fields(value)])
        else:
            raise _Opaque

    def record(self, name: str, items: Sequence[Any]) -> None:
        self.words.append(f"{name} {len(items)}")
        for item in items:
            self.write(item)

    def node(self, node: Any) -> None:
        kind: Any = type(node)
        if ir.derives(kind, ir.Var):
            node = ir.interned(node)
            is_new = node not in self.variables
            self.words.append(f"variable {self.variables.setdefault(node, len(self.variables))}")
            if not is_new:
                return
        if kind is tvm.ir.PrimType:
            self.words.append(f"type {ir.type_name(node)}")
        elif kind is tvm.ir.Op:
            self.record("op", [node.name])
        elif kind is tvm.ir.DictAttrs:
            self.record("attributes", sorted(node.items(), key=lambda item: str(item[0])))
        elif not field_names(kind) or (kind is ir.Evaluate and (op := tile_op(node)) is not None and not _is_ours(op)):
            raise _Opaque
        else:
            self.record(kind.__name__, [getattr(node, name) for name in field_names(kind)])
