"""Take the exchange between threads out of a loop that only accumulates a reduction's results.

Needs every layout. Within such a loop, the threads that hold an element of `total` each hold a share of it:

    for k in range(n):                        total = total if first thread of its row else 0
        part = sum(tile)             ->       for k in range(n):
        total = total * c + part                  total = total * c + sum(this thread's part of tile)
                                              total = sum(total over the row's threads)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from tilelang.config import PassConfigKey, has_fast_math
from tilelang.cuda.analysis.uniformity import Uniformity
from tilelang.cuda.lower.digit_levels import is_first_thread
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, expression_effects
from tilelang.ir.kernel import Group, Kernel, statements_by_group
from tilelang.ir.nest import Nest, direct_effects, is_parallel, parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region
from tilelang.transform.context import Context

_COMBINERS = {"sum": (ir.Add, ir.Sub), "max": (ir.Max,), "min": (ir.Min,)}


def hoist_reductions(kernel: Kernel, context: Context) -> None:
    if context.on(PassConfigKey.TL_DISABLE_REDUCTION_HOISTING) or kernel.flags:
        return
    uniformity = cache(lambda: Uniformity(kernel))

    def visit(stmt: Stmt, group: Group) -> Any:
        if type(stmt) is not ir.For or is_parallel(stmt):
            return stmt if is_parallel(stmt) else None
        loop, before, after, taken = stmt, list[Stmt](), list[Stmt](), set[Buffer]()
        for inner, own in statements_by_group(stmt.body, group):
            op = ops.tile_op(inner)
            if own != group or not isinstance(op, ops.Reduce) or ir.static(stmt.extent) in (0, 1):
                continue
            shares = _Shares(kernel, op, group, has_fast_math(context.config), uniformity)
            is_linear = shares.modes and shares.follow(stmt, inner) and taken.isdisjoint(shares.buffers)
            if is_linear and not uniformity().diverges(stmt):
                taken.update(shares.buffers)
                context.decide(op.span, "reduce: each thread keeps its share until the loop ends")
                loop = walk.rewrite_statements(loop, {inner: op.replace(is_per_thread=True).to_stmt()}.get)
                for buffer in shares.used_outside(stmt):
                    before += shares.divided(buffer)
                    after += shares.joined(buffer)
        return None if loop is stmt else [*before, loop, *after]

    kernel.rewrite_in_groups(visit)


class _Shares:
    """The fragments that a reduction's result flows into."""

    def __init__(
        self, kernel: Kernel, op: ops.Reduce, group: Group, may_scale: bool, uniformity: Callable[[], Uniformity]
    ) -> None:
        self.kernel, self.op, self.group, self.may_scale, self.uniformity = kernel, op, group, may_scale, uniformity
        self.layout, self.buffers = kernel.layouts[op.dst.buffer], [op.dst.buffer]
        self.neutral = op.neutral(op.dst.dtype)
        is_known = op.combiner in _COMBINERS and op.dst.dtype in ("float32", "float64")
        self.modes = [mode for mode in kernel.layouts[op.src.buffer].dims[op.dim] if mode.is_thread and is_known]

    def follow(self, loop: Stmt, reduction: Stmt) -> bool:
        """Find the fragments. False if the loop does anything with one that needs its whole value."""
        for buffer in self.buffers:
            if self.kernel.has_views(buffer) or not ir.is_tile_fragment(buffer) or buffer in self.kernel.reducers:
                return False
            if self.kernel.layouts[buffer] != self.layout or ir.dtype_of(buffer) != self.op.dst.dtype:
                return False
            if buffer.same_as(self.op.src.buffer):
                return False
            for _, store in self._uses(loop, {buffer}, reduction):
                if type(store) is not ir.BufferStore:
                    return False
                self.buffers += [] if store.buffer in set(self.buffers) else [store.buffer]
        return all(
            nest is not None
            and nest.attrs["layout"] == self.layout
            and self._is_own(ir.load(store.buffer, store.indices), nest)
            and self._distributes(store.value, nest)
            for nest, store in self._uses(loop, set(self.buffers), reduction)
        )

    def _uses(self, loop: Stmt, buffers: set[Buffer], reduction: Stmt) -> Iterator[tuple[Nest | None, Stmt]]:
        for stmt, group in statements_by_group(loop, self.group):
            if not stmt.same_as(reduction) and buffers & direct_effects(stmt).touched:
                nest = Nest.match(stmt) if group == self.group else None
                items = [stmt] if nest is None else ir.statements(nest.body)
                yield from ((nest, item) for item in items if buffers & effects_of(item).touched)

    def _is_own(self, value: Expr, nest: Nest) -> bool:
        if type(value) is not ir.TensorLoad or value.source not in set(self.buffers):
            return False
        units = {var: 0 for var, extent in nest.ranges.items() if extent == 1}
        indices = [[walk.substitute(index, units) for index in side] for side in (value.indices, nest.vars)]
        return ir.same(nest.extents, self.layout.shape) and ir.same(*indices)

    def _distributes(self, value: Expr, nest: Nest) -> bool:
        """Whether its results for the shares combine to its result for the whole."""
        if type(value) in _COMBINERS[self.op.combiner]:
            return self._distributes(value.a, nest) and self._distributes(value.b, nest)
        # With an infinite factor, a share of 0 would give NaN.
        if type(value) is ir.Mul and self.op.combiner == "sum" and self.may_scale:
            sides = (value.a, value.b), (value.b, value.a)
            return any(self._distributes(share, nest) and self._is_common(factor, nest) for share, factor in sides)
        return self._is_own(value, nest) or ir.same(value, self.neutral)

    def _is_common(self, factor: Expr, nest: Nest) -> bool:
        effects = expression_effects(factor)
        is_plain = not effects.kinds and all(ir.space_of(buffer) != ir.LOCAL for buffer in effects.reads)
        is_apart = effects.reads.isdisjoint(self.buffers)
        return is_plain and is_apart and not self.uniformity().varies(0, *walk.variables(factor) - set(nest.vars))

    def used_outside(self, loop: Stmt) -> list[Buffer]:
        rest = walk.rewrite_statements(self.kernel.body, {loop: ir.seq()}.get)
        return [buffer for buffer in self.buffers if buffer in effects_of(rest).touched]

    def divided(self, buffer: Buffer) -> list[Stmt]:
        """Each thread may start from the whole of an extreme, but only one from the whole of a sum."""
        thread, span = self.kernel.thread_var - self.group.start, self.op.span
        is_first = is_first_thread(thread, self.modes, self.group.count)

        def keep(*at: Expr) -> Stmt:
            return ir.store(buffer, at, ir.choose(is_first, ir.load(buffer, at), self.neutral), span)

        return [parallel(self.layout.shape, keep, span, layout=self.layout)] if self.op.combiner == "sum" else []

    def joined(self, buffer: Buffer) -> list[Stmt]:
        """A last dim tells apart the threads that hold shares of one element."""
        apart = self.layout.with_dim(self.modes)
        shape, span = apart.shape, self.op.span
        shares = self.kernel.allocate(f"{buffer.name}_shares", shape, self.op.dst.dtype, ir.FRAGMENT, apart)
        copy = parallel(shape, lambda *at: ir.store(shares, at, ir.load(buffer, at[:-1]), span), span, layout=apart)
        join = ops.Reduce(Region.whole(shares), Region.whole(buffer), self.op.combiner, len(shape) - 1, span=span)
        return [copy, join.to_stmt()]
