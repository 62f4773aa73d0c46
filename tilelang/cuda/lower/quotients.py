"""Divide many registers by a few, with one test for all of them.

A float32 division is a reciprocal, three products, and a call in case an operand is zero or extreme. That branch keeps
the CUDA compiler from sharing the reciprocal or overlapping two divisions. The quotients stay exactly the same.

    for r in unrolled(64):              if no x[r] is extreme, and no sum[r % 2] is extreme or zero:
        x[r] = x[r] / sum[r % 2]  ->        for r in unrolled(64): x[r] = plain_quotient(x[r], sum[r % 2])
                                        else: the loop as it was
"""

from __future__ import annotations

import math

import numpy as np

from tilelang.cuda.lower.unrolling import is_unrolled, unrolled_loops
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import evaluate
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Stmt

_MANY, _SHARED = 32, 4
_EXTREME = 120


def share_divisors(kernel: Kernel, loop: Stmt) -> Stmt | None:
    store, extents = loop, {}
    while is_unrolled(store):
        extents[store.loop_var], store = int(store.extent.value), store.body
    count = math.prod(extents.values())
    if count < _MANY or type(store) is not ir.BufferStore or len(store.indices) > 1:
        return None
    quotient, effects = store.value.value if type(store.value) is ir.Cast else store.value, effects_of(store)
    if type(quotient) is not ir.Div or ir.dtype_of(quotient) != "float32" or type(quotient.a) is not ir.TensorLoad:
        return None
    if effects.kinds or any(ir.space_of(buffer) != ir.LOCAL for buffer in effects.touched):
        return None
    # The test sees the values before the loop, so no iteration may read what another writes.
    places = evaluate(store.indices[0], dict(zip(extents, np.indices(list(extents.values())), strict=True)))
    own = (item for item in effects.accesses if kernel.storage(item.buffer) is kernel.storage(store.buffer))
    if places is None or len(np.unique(places)) < count:
        return None
    if not all(item.buffer.same_as(store.buffer) and ir.same(item.indices, tuple(store.indices)) for item in own):
        return None
    rows = {var: extent for var, extent in extents.items() if var in walk.variables(quotient.b)}
    if math.prod(rows.values()) * _SHARED > count:
        return None
    worst = ir.load(kernel.allocate("worst", (1,), "uint32", ir.LOCAL), [0])
    divisors = kernel.allocate("divisors", (math.prod(rows.values()),), "float32", ir.LOCAL)
    divisor, span = ir.load(divisors, [ir.flatten(list(rows), list(rows.values()))]), loop.span

    def each(counts: dict[Expr, int], target: Expr, value: Expr) -> Stmt:
        assignment = ir.store(target.source, target.indices, ir.cast(value, ir.dtype_of(target)), span)
        return walk.with_fresh_variables(unrolled_loops(counts, assignment, span))

    def note(counts: dict[Expr, int], value: Expr, may_be_zero: bool) -> Stmt:
        # By its address: either way is right, so the simulator need not report an unwritten register here.
        return each(
            counts, worst, ir.Max(worst, ir.call("extremeness", [ir.address(value, "r"), may_be_zero], "uint32"))
        )

    fast = each(
        extents, ir.load(store.buffer, store.indices), ir.pure("plain_quotient", [quotient.a, divisor], "float32")
    )
    tests = each({}, worst, 0), note(rows, divisor, False), note(extents, quotient.a, True)
    return ir.seq(each(rows, divisor, quotient.b), tests, ir.when(worst >> 24 < _EXTREME, fast, loop, span))
