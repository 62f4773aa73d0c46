"""One launch of a grid of blocks, and its form in TIR."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from tilelang.errors import ResourceError
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import Facts
from tilelang.ir.nest import holds_collective, is_collective
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt

MAX_BLOCKS = 2**31 - 1
KERNEL = "tl.kernel"
THREAD_GROUP = "tl.thread_group"
"""Scope whose node is (first thread, thread count): only those threads run its body."""
SLOT = "tl.slot"
"""Scope whose node is a multi-stage buffer and whose value selects the stage at each access."""


@dataclass(frozen=True)
class Group:
    """Consecutive threads that run tile operations together."""

    start: int
    count: int

    @staticmethod
    def match(stmt: Stmt) -> Group | None:
        return Group(*map(int, stmt.node)) if ir.is_scope(stmt, THREAD_GROUP) else None

    def run(self, body: Any, span: Span = None) -> Stmt:
        return ir.scoped(THREAD_GROUP, [self.start, self.count], body, span=span)

    def meets(self, other: Group) -> bool:
        return self.start < other.start + other.count and other.start < self.start + self.count

    def contains(self, other: Group) -> bool:
        return self.start <= other.start and other.start + other.count <= self.start + self.count


def statements_by_group(root: Stmt, group: Group) -> Iterator[tuple[Stmt, Group]]:
    """`root` and the statements in it, but not those inside parallel loops, each with the threads that run it."""
    yield root, group
    for child in () if is_collective(root) else walk.children(root):
        yield from statements_by_group(child, Group.match(root) or group)


@dataclass(eq=False)
class Kernel:
    """A mutable record of a launch. Passes edit a copy, which `to_stmt` turns back into TIR."""

    name: str
    block_vars: tuple[Expr, ...]
    grid: tuple[Expr, ...]
    thread_var: Expr
    """The thread's row-major index in its block."""
    threads: int
    body: Stmt = None
    span: Span = None
    buffers: list[Buffer] = field(default_factory=list)
    """On-chip allocations. Each lives as long as the block."""
    views: dict[Buffer, Buffer] = field(default_factory=dict)
    """Aliases, each mapped to the buffer that owns the storage."""
    layouts: dict[Buffer, Any] = field(default_factory=dict)
    stages: dict[Buffer, int] = field(default_factory=dict)
    """How many copies of a pipelined buffer exist."""
    offsets: dict[Buffer, int] = field(default_factory=dict)
    """Byte addresses in shared memory."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Hints from the program and decisions of passes, such as "cluster" or "prelude"."""

    @staticmethod
    def match(stmt: Stmt) -> Kernel | None:
        if not ir.is_scope(stmt, KERNEL):
            return None
        record: Kernel = stmt.node
        body, loops = stmt.body, []
        for _ in range(len(record.block_vars) + 1):
            loops.append(body)
            body = body.body
        items = ir.statements(body)
        kernel = record.copy()
        kernel.grid = tuple(ir.folded(loop.extent) for loop in loops[:-1])
        kernel.body = ir.seq(items[len(record.buffers) :])
        return kernel

    def copy(self) -> Kernel:
        tables = ("buffers", "views", "layouts", "stages", "offsets", "notes")
        return dataclasses.replace(self, **{name: getattr(self, name).copy() for name in tables})

    def to_stmt(self) -> Stmt:
        blocks = math.prod(extent for extent in self.grid if isinstance(extent, int))
        if blocks > MAX_BLOCKS:
            message = f"The grid has {blocks} blocks; the limit is {MAX_BLOCKS}"
            raise ResourceError(message, ir.location_of(self.span), "Give each block more of the work.")
        stmt = ir.seq([ir.AllocBuffer(buffer) for buffer in self.buffers], self.body)
        tags = [f"blockIdx.{axis}" for axis in "xyz"[: len(self.grid)]] + ["threadIdx.x"]
        axes = zip((*self.block_vars, self.thread_var), (*self.grid, self.threads), tags, strict=True)
        for var, extent, tag in reversed(list(axes)):
            binding = tirx.IterVar(None, var, tirx.IterVar.ThreadIndex, tag)
            stmt = ir.For(var, ir.as_expr(0), ir.cast(extent, "int32"), ir.ForKind.THREAD_BINDING, stmt, binding)
        return ir.scoped(KERNEL, dataclasses.replace(self, body=None), stmt, span=self.span)

    @property
    def all_threads(self) -> Group:
        return Group(0, self.threads)

    def allocate(self, name: str, shape: Sequence[Expr], dtype: str, space: str, layout: Any = None) -> Buffer:
        buffer = ir.new_buffer(name, shape, dtype, space)
        self.buffers.append(buffer)
        if layout is not None:
            self.layouts[buffer] = layout
        return buffer

    def storage(self, buffer: Buffer) -> Any:
        """A key that is equal for buffers that may share memory."""
        owner = self.views.get(buffer, buffer)
        return ir.GLOBAL if self.notes.get("tensors_may_overlap") and ir.space_of(owner) == ir.GLOBAL else owner

    def storages(self, buffers: Iterable[Buffer]) -> set[Any]:
        return {self.storage(buffer) for buffer in buffers}

    def has_views(self, buffer: Buffer) -> bool:
        return buffer in self.views or buffer in set(self.views.values())

    def commute(self, first: Stmt, second: Stmt) -> bool:
        """Whether two statements may run in either order."""
        a, b = effects_of(first), effects_of(second)
        if a.opaque or b.opaque or walk.leaves_early(first) or walk.leaves_early(second):
            return False
        if type(first) is ir.Bind and first.var in walk.variables(second):
            return False
        clash = self.storages(a.writes) & self.storages(b.touched) or self.storages(b.writes) & self.storages(a.reads)
        return not clash

    def facts(self) -> Facts:
        """What holds everywhere: the ranges of indices and of loop variables, and bound values."""
        facts = Facts()
        for symbol, multiple in self.notes.get("sizes", {}).items():
            facts.bind_size(symbol)
            facts.bind_multiple(symbol, multiple)
        for var, extent in zip(self.block_vars, self.grid, strict=True):
            facts.bind_range(var, extent)
        facts.bind_range(self.thread_var, self.threads)
        for var, bounds in self.notes.get("ranges", {}).items():
            facts.pin_range(var, *(bounds[::-1] if isinstance(bounds, tuple) else [bounds]))
        for stmt in walk.substatements(self.body):
            if type(stmt) is ir.For:
                facts.bind_range(stmt.loop_var, stmt.extent)
            elif type(stmt) is ir.Bind:
                facts.bind_value(stmt.var, stmt.value)
        return facts

    def rewrite_in_groups(self, rewrite: Callable[[Stmt, Group], Any]) -> None:
        """`walk.rewrite_statements` on the body, telling `rewrite` which threads run its tile operations."""

        def within(root: Stmt, group: Group) -> Stmt:
            def visit(stmt: Stmt) -> Any:
                inner = Group.match(stmt)
                if inner is None or not holds_collective(stmt):
                    return rewrite(stmt, group)
                return inner.run(within(stmt.body, inner), stmt.span)

            return walk.rewrite_statements(root, visit)

        self.body = within(self.body, self.all_threads)

    def drop_unused_buffers(self) -> None:
        used = {*effects_of(self.body).touched, *self.notes.get("reserved", ())}
        used |= {self.views[buffer] for buffer in used if buffer in self.views}
        self.buffers = [buffer for buffer in self.buffers if buffer in used]


def kernels_of(func: ir.PrimFunc) -> Iterator[Kernel]:
    def within(stmt: Stmt) -> Iterator[Kernel]:
        kernel = Kernel.match(stmt)
        if kernel is not None:
            yield kernel
        else:
            for child in walk.children(stmt):
                yield from within(child)

    return within(func.body)


def map_kernels(func: ir.PrimFunc, edit: Callable[[Kernel], None]) -> ir.PrimFunc:
    """`func` after `edit` has changed each of its kernels."""

    def visit(stmt: Stmt) -> Stmt | None:
        kernel = Kernel.match(stmt)
        if kernel is None:
            return None
        edit(kernel)
        return kernel.to_stmt()

    return func.with_body(walk.rewrite_statements(func.body, visit))
