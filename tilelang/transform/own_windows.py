"""Whether a window follows the thread index, through named values and beside values known only at run time."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np

from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import evaluate
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.ir.region import Region

_TRIED = (0, 1)  # For every value that is not known. A factor of 0 hides the thread index.


def count_windows(region: Region, at: Stmt, kernel: Kernel, group: Group) -> int:
    """At how many places the group's threads start `region` in the statement `at`, going by their indices alone."""
    return max(_count(region, at, kernel, group, unknown) for unknown in _TRIED)


def _count(region: Region, at: Stmt, kernel: Kernel, group: Group, unknown: int) -> int:
    values: dict[Expr, Any] = {kernel.thread_var: np.arange(group.start, group.start + group.count)}
    scalars: dict[ir.Buffer, Expr] = defaultdict(lambda: ir.variable("scalar"))

    def known(expr: Expr) -> Expr:
        if type(expr) is ir.TensorLoad and expr.source in scalars:
            return ir.cast(scalars[expr.source], ir.dtype_of(expr))
        if type(expr) is ir.TensorLoad or ir.is_impure_call(expr) or (type(expr) is ir.Var and expr not in values):
            return ir.const(unknown, ir.dtype_of(expr))
        return walk.map_operands(expr, known)

    def value_of(expr: Expr) -> Any:
        is_integer = ir.dtype_of(expr) in ("int32", "int64", "bool")
        found = evaluate(known(ir.as_expr(expr)), values) if is_integer else None
        return unknown if found is None else found

    for stmt in itertools.takewhile(lambda stmt: not stmt.same_as(at), walk.substatements(kernel.body)):
        if type(stmt) is ir.Bind:
            values[stmt.var] = value_of(stmt.value)
        elif type(stmt) is ir.BufferStore and _is_scalar(stmt.buffer):
            values[scalars[stmt.buffer]] = value_of(stmt.value)
    starts = (np.broadcast_to(value_of(start), group.count).tolist() for start in region.starts)
    return len(set(zip(*starts, strict=True)))


def _is_scalar(buffer: ir.Buffer) -> bool:
    return ir.space_of(buffer) == ir.LOCAL and math.prod(ir.shape_of(buffer)) == 1
