"""A program as text, with all that the passes have decided: launch, layouts, slots, addresses and plans."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import Nest
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Access, Region

_INFIX = {
    ir.Add: "+", ir.Sub: "-", ir.Mul: "*", ir.Div: "/", ir.FloorDiv: "//", ir.FloorMod: "%", ir.LShift: "<<",
    ir.RShift: ">>", ir.BitwiseAnd: "&", ir.BitwiseOr: "|", ir.BitwiseXor: "^", ir.EQ: "==", ir.NE: "!=", ir.LT: "<",
    ir.LE: "<=", ir.GT: ">", ir.GE: ">=", ir.And: "and", ir.Or: "or",
}  # fmt: skip
_SHOWN_ELSEWHERE = {"name", "block_vars", "grid", "thread_var", "threads", "body", "span", "declared_at", "own_buffers"}
_PER_BUFFER = ("views", "layouts", "stages", "offsets")


def to_text(func: ir.PrimFunc) -> str:
    writer = _Writer()
    parameters = (writer.declaration(item) if ir.is_buffer(item) else writer.value(item) for item in func.params)
    head = f"def {func.attrs['global_symbol']}({', '.join(parameters)}):"
    return "\n".join([head, *writer.indented(func.body)]) + "\n"


class _Writer:
    def __init__(self) -> None:
        self.names: dict[Expr, str] = {}
        self.counts: dict[str, int] = {}

    def name(self, var: Expr) -> str:
        if var not in self.names:
            count = self.counts[var.name] = self.counts.get(var.name, -1) + 1
            self.names[var] = f"{var.name}#{count}" if count else str(var.name)
        return self.names[var]

    def declaration(self, buffer: Buffer) -> str:
        return f"{self.name(buffer)}: {ir.space_of(buffer)} {ir.dtype_of(buffer)}[{self.list(ir.shape_of(buffer))}]"

    def list(self, values: Any = (), named: Mapping[str, Any] = {}) -> str:
        return ", ".join([*map(self.value, values), *(f"{key}={self.value(item)}" for key, item in named.items())])

    def value(self, value: Any) -> str:
        if isinstance(value, Region):
            bounds = zip(value.starts, value.extents, strict=True)
            window = ", ".join(f"{self.value(start)} +: {self.value(extent)}" for start, extent in bounds)
            return f"{self.name(value.buffer)}[{window}]" + (f" by {value.steps}" if value.steps else "")
        if isinstance(value, Access):
            return f"{'write' if value.is_write else 'read'} {self.name(value.buffer)}"
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
        if isinstance(value, tuple | list | frozenset):
            items = map(self.value, value)
            return f"({', '.join(sorted(items) if isinstance(value, frozenset) else items)})"
        if dataclasses.is_dataclass(value):
            return f"{type(value).__name__}({self.list(named=_changed_fields(value))})"
        return self.expression(value) if ir.is_expr(value) or type(value) is ir.Var else repr(value)

    def expression(self, expr: Expr) -> str:
        kind, operands = type(expr), walk.operands(expr)
        if kind is ir.Var:
            return self.name(expr)
        if kind in (ir.IntImm, ir.FloatImm, ir.StringImm):
            return repr(expr.value)
        if kind is ir.TensorLoad:
            return f"{self.name(expr.source)}[{self.list(operands)}]"
        if kind in _INFIX:
            sides = (f"({self.value(side)})" if type(side) in _INFIX else self.value(side) for side in operands)
            return f" {_INFIX[kind]} ".join(sides)
        if kind is ir.Call:
            return f"{expr.op.name}({self.list(operands, ir.call_attrs(expr))})"
        return f"{ir.dtype_of(expr) if kind is ir.Cast else kind.__name__.lower()}({self.list(operands)})"

    def indented(self, body: Stmt) -> Iterator[str]:
        yield from [f"    {line}" for stmt in ir.statements(body) for line in self.statement(stmt)] or ["    pass"]

    def statement(self, stmt: Stmt) -> Iterator[str]:
        kernel, nest, op = Kernel.match(stmt), Nest.match(stmt), ops.tile_op(stmt)
        if kernel is not None:
            yield from self.kernel(kernel)
        elif op is not None:
            yield f"tl.{op.name}({self.list(named=_changed_fields(op))})"
        elif nest is not None:
            yield f"for {self.list(nest.vars)} in parallel({self.list(nest.extents, nest.attrs)}):"
            yield from self.indented(nest.body)
        elif not walk.children(stmt):
            yield self.simple(stmt)
        else:
            for head, body in zip((self.head(stmt), "else"), walk.children(stmt), strict=False):
                yield f"{head}:"
                yield from self.indented(body)

    def simple(self, stmt: Stmt) -> str:
        if type(stmt) is ir.BufferStore:
            return f"{self.name(stmt.buffer)}[{self.list(stmt.indices)}] = {self.value(stmt.value)}"
        if type(stmt) is ir.Bind:
            return f"{self.name(stmt.var)} = {self.value(stmt.value)}"
        if type(stmt) is ir.AllocBuffer:
            return self.declaration(stmt.buffer)
        return self.value(stmt.value) if type(stmt) is ir.Evaluate else type(stmt).__name__.lower()

    def head(self, stmt: Stmt) -> str:
        if type(stmt) is ir.For:
            how = ir.ForKind(stmt.kind).name.lower()
            return f"for {self.name(stmt.loop_var)} in {how}({self.list([stmt.extent], ir.attrs_of(stmt))})"
        if type(stmt) is ir.AttrStmt:
            return f"with {stmt.attr_key}({self.list([ir.plain(stmt.node), stmt.value])})"
        return f"{'while' if type(stmt) is ir.While else 'if'} {self.value(stmt.condition)}"

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        indices = self.list([*kernel.block_vars, kernel.thread_var])
        yield f"with kernel({kernel.name!r}, grid={self.value(kernel.grid)}, threads={kernel.threads}) as {indices}:"
        for key, value in _changed_fields(kernel).items():
            if key not in (*_SHOWN_ELSEWHERE, *_PER_BUFFER, "buffers"):
                yield f"    # {key}: {self.value(value)}"
        for buffer in (*kernel.buffers, *kernel.views):
            facts = {key[:-1]: getattr(kernel, key)[buffer] for key in _PER_BUFFER if buffer in getattr(kernel, key)}
            yield f"    {self.declaration(buffer)}" + (f"  # {self.list(named=facts)}" if facts else "")
        yield from self.indented(kernel.body)


def _changed_fields(record: Any) -> dict[str, Any]:
    """Those that differ from their defaults."""
    found = {}
    for item in dataclasses.fields(record):
        value = getattr(record, item.name)
        is_empty = isinstance(value, tuple | list | dict | frozenset | str) and not value
        if item.name != "span" and value is not item.default and not is_empty:
            found[item.name] = value
    return found
