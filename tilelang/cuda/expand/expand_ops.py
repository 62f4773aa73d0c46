"""Reduce the tile operations to a small set.

Afterwards copies and fills are parallel loops. A reduction or a scan works on whole fragments. A
gemm has a matrix instruction, sums into a whole fragment, and takes B from shared memory.
"""

from __future__ import annotations

from typing import Any

from tilelang.cuda.expand.expand_collectives import expand_reduce, expand_scan
from tilelang.cuda.expand.expand_copies import expand_copy, expand_fill
from tilelang.cuda.expand.expand_gemms import expand_gemm
from tilelang.cuda.expand.expander import Expander
from tilelang.ir import ops
from tilelang.ir.kernel import Group, Kernel
from tilelang.transform.context import Context
from tilelang.transform.safe_values import apply_safe_values
from tilelang.transform.views import resolve_views

_EXPANSIONS: dict[type, Any] = {
    ops.Copy: expand_copy,
    ops.Fill: expand_fill,
    ops.Reduce: expand_reduce,
    ops.Scan: expand_scan,
    ops.Gemm: expand_gemm,
}


def expand_ops(kernel: Kernel, context: Context) -> None:
    facts = kernel.facts()

    def expand(op: ops.TileOp, group: Group) -> Any:
        return _EXPANSIONS[type(op)](Expander(kernel, context, facts, group, op.span), op)

    kernel.rewrite_ops(tuple(_EXPANSIONS), expand)
    apply_safe_values(kernel)
    resolve_views(kernel, context)
