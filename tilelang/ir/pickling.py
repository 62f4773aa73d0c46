"""Pickles TIR by its reflected fields. TVM's own serialiser crashes the process on any typed expression."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Iterator
from functools import cache
from typing import Any

import tvm
import tvm_ffi

from tilelang.ir import nodes as ir


@cache
def field_names(kind: type) -> tuple[str, ...]:
    names: list[str] = []
    info = kind.__tvm_ffi_type_info__  # type: ignore[attr-defined]
    while info is not None:
        names += [field.name for field in info.fields]
        info = info.parent_type_info
    return tuple(names)


def register() -> None:
    """Make `pickle` and `copy` use this for TIR."""
    for kind in _node_classes():
        copyreg.pickle(kind, reduce_node)
    copyreg.pickle(tvm.IRModule, _reduce_module)
    copyreg.pickle(tvm_ffi.Array, _reduce_array)


def _node_classes(*roots: type) -> Iterator[type]:
    """TIR's classes of expressions, statements and functions, and those that hold expressions."""
    for kind in roots or (tvm.ir.Expr, tvm.tirx.Stmt, ir.Range, tvm.ir.Type):
        if kind.__module__.startswith(("tvm.ir.expr", "tvm.ir.prim", "tvm.ir.type", "tvm.tirx")):
            yield kind
        if type.__subclasses__(kind):
            yield from _node_classes(*type.__subclasses__(kind))


def reduce_node(node: Any) -> tuple[Any, ...]:
    """What `__reduce__` gives for a node. Nodes never change, so a copy is the node itself."""
    return _opened, (_Sealed(node),)


def _reduce_array(array: Any) -> Any:
    """Other libraries use this class too, so only an array of nodes, such as a function's parameters, is ours."""
    has_nodes = any(isinstance(item, tvm.ir.Expr | tvm.tirx.Stmt | ir.Range) for item in array)
    return reduce_node(array) if has_nodes else array.__reduce_ex__(2)


def _reduce_module(module: Any) -> Any:
    functions = {str(name.name_hint): func for name, func in module.functions.items()}
    if not all(isinstance(func, ir.PrimFunc) for func in functions.values()):
        return module.__reduce_ex__(2)
    return tvm.IRModule, (functions, dict(module.attrs or {}) or None)


class _Sealed:
    def __init__(self, node: Any) -> None:
        self.node = node

    def __deepcopy__(self, memo: Any) -> _Sealed:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        data = io.BytesIO()
        _Pickler(data).dump(self.node)
        return _loaded, (data.getvalue(),)


def _opened(sealed: _Sealed) -> Any:
    return sealed.node


def _loaded(data: bytes) -> _Sealed:
    return _Sealed(pickle.loads(data))


def _same(node: Any) -> Any:
    return node


def _node(type_key: str, *names_and_values: Any) -> Any:
    return ir.make_node(type_key, *names_and_values)


def _op(name: str, is_pure: bool) -> Any:
    return ir.op(name.removeprefix("tl."), is_pure) if name.startswith("tl.") else tvm.ir.Op.get(name)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._first: dict[int, Any] = {}
        """Each read of a field makes a new Python object, but a variable must stay one node."""

    def reducer_override(self, item: Any) -> Any:
        kind: Any = type(item)
        if kind is tvm_ffi.core.String:
            return str, (item[:],)
        if not issubclass(kind, tvm_ffi.core.CObject):
            return NotImplemented
        if (first := self._first.setdefault(item.__chandle__(), item)) is not item:
            return _same, (first,)
        if kind is tvm_ffi.Array:
            return kind, (ir.items(item),)
        if kind in (tvm_ffi.Map, tvm.ir.DictAttrs):
            return kind, (dict(item.items()),)
        if kind is tvm.ir.SourceName:
            return kind, (item.name,)
        if kind is tvm.ir.Op:
            return _op, (item.name, int(item.get_attr("TCallEffectKind")) == tvm.tirx.CallEffectKind.Pure.value)
        fields = (part for name in field_names(kind) for part in (name, getattr(item, name)))
        return _node, (kind.__tvm_ffi_type_info__.type_key, *fields)
