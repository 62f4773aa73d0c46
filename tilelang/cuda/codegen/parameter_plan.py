"""The part of a launch plan that describes the parameters. It is the same for every target."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

from tilelang.cuda.codegen.host_formulas import Formulas
from tilelang.ir import dtypes, ops, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import own_effects
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel, kernels_of
from tilelang.ir.nodes import Expr

Plan = dict[str, Any]


def _uses(kernel: Kernel) -> Iterator[tuple[Expr, Any]]:
    """Each parameter with a way in which it is used: "read", "atomic", "store", or "lent" to code that might write.

    An atomic that ignores the old value also counts as "set". A loan comes with its borrower, from `_loans`.
    """
    bindings = walk.calls(kernel.body, "bind_tensor")
    sources = {stmt.value.args[0].args[0].source: stmt.value.args[1] for stmt in bindings}
    sources |= {stmt.var: stmt.value for stmt in walk.find(kernel.body, ir.Bind)}

    @functools.cache
    def origins(expr: Expr) -> frozenset[Expr]:
        if type(expr) is ir.Var:
            expr = kernel.views.get(expr, expr)
            return frozenset([expr, *(origins(sources[expr]) if expr in sources else ())])
        parts = [expr.args[0].source] if ir.call_name(expr) == "address" else walk.operands(expr)
        return frozenset().union(*map(origins, () if type(expr) is ir.TensorLoad else parts))

    for stmt in (stmt for stmt in walk.substatements(kernel.body) if ir.call_name(stmt) != "bind_tensor"):
        loans = [loan for root in walk.own_expressions(stmt) for loan in _loans(root)]
        for pointer, borrower in loans:
            use = "store" if borrower == "declared" else "lent"
            yield from itertools.product(origins(pointer), (use, borrower))
        lent = {pointer.args[0].source for pointer, _ in loans if ir.call_name(pointer) == "address"}
        for access in own_effects(stmt).accesses:
            use = "read" if not access.is_write else "atomic" if access.atomic else "store"
            uses = (use, "set") if access.atomic and _has_atomic_store(stmt) else (use,)
            if not (use == "store" and access.by_pointer and access.buffer in lent):
                yield from itertools.product(origins(access.buffer), uses)


def _loans(expr: Expr, borrower: tuple[str, int] = ("", 0)) -> Iterator[tuple[Expr, Any]]:
    """Each address that may be written through, with the external function and the position at which it gets it."""
    if ir.call_name(expr) == "address" and (attrs := ir.call_attrs(expr))["mode"] in ("w", "rw"):
        yield expr, "declared" if attrs.get("is_declared") or attrs["mode"] == "w" else borrower
    elif borrower[0] and ir.call_name(expr) != "address" and ir.dtype_of(expr) in ("int64", "uint64"):  # A T.ptr
        yield expr, borrower
    function = str(expr.args[0].value) if ir.call_name(expr) == "call_extern" else ""
    for position, operand in enumerate(walk.operands(expr)):
        yield from _loans(operand, (function, position - 1))


def _has_atomic_store(stmt: ir.Stmt) -> bool:
    calls = [expr for expr in walk.expressions(stmt) if ir.call_name(expr) in ("atomic", "ordered_atomic")]
    operators = [ir.call_attrs(call)["operator"] for call in calls] + [getattr(ops.tile_op(stmt), "atomic", None)]
    return "store" in operators


class ParameterPlanner(Formulas):
    """The passes turn tensors into descriptors, so `source`, the program as written, tells what `func` touches."""

    def __init__(self, func: ir.PrimFunc, source: ir.PrimFunc) -> None:
        super().__init__()
        self.func = func
        self.uses = {use for kernel in kernels_of(source) for use in _uses(kernel)}
        self.params = set(func.params)

    def positions(self, key: str) -> list[int]:
        return [int(position) for position in self.func.attrs.get(key, ())]

    def size(self, expr: Expr) -> dict[str, Any]:
        """A shape or stride. If it is `scale * symbol + offset`, an argument can give the symbol its value."""
        entry: dict[str, Any] = {"value": self.fitting(expr), "text": f"{expr}"}
        symbols = list(walk.variables(expr))
        form = Facts().affine(expr, symbols) if len(symbols) == 1 and symbols[0] not in self.params else None
        if form is not None and form[1][0] > 0 and isinstance(form[0], int):
            entry["binds"] = [self.slot(symbols[0]), form[1][0], form[0], dtypes.bits(ir.dtype_of(symbols[0]))]
        return entry

    def parameter(self, position: int, param: Expr) -> dict[str, Any]:
        uses = [use for use in ("store", "atomic", "set", "lent", "read") if (param, use) in self.uses]
        change = next((use for use in uses if use in ("store", "atomic")), "foreign" if "lent" in uses else None)
        entry = {"name": str(param.name), "dtype": ir.dtype_of(param), "slot": self.slot(param)}
        touched: Plan = {"is_written": any(use != "read" for use in uses), "change": change}
        if change == "foreign":
            touched["lent_to"] = sorted(use for user, use in self.uses if user.same_as(param) and type(use) is tuple)
        if position in self.positions("tl.pointers"):
            return entry | {"kind": "pointer", **touched}
        if not ir.is_buffer(param):
            return entry | {"kind": "scalar", "change": None}
        return entry | {
            "kind": "tensor",
            "shape": [self.size(extent) for extent in ir.shape_of(param)],
            "strides": [self.size(stride) for stride in ir.strides_of(param)] if len(param.ty.strides) else None,
            "is_used": bool(uses),
            "is_only_updated": "atomic" in uses and not {"store", "set", "lent"} & {*uses},
            **touched,
            "alignment": 1,
            "multiples": [],
        }

    def plan(self) -> Plan:
        """The round trip leaves nothing of TVM's in it, not even its kind of string."""
        return json.loads(json.dumps(self.fields()))  # type: ignore[no-any-return]

    def fields(self) -> Plan:
        return {
            "name": str(self.func.attrs["global_symbol"]),
            "slots": self.slot_names,
            "parameters": [self.parameter(position, param) for position, param in enumerate(self.func.params)],
            "outputs": self.positions("tl.outputs"),
            "workspaces": self.positions("tl.workspaces"),
        }
