"""One launch of a grid of blocks, and its form in TIR."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import lru_cache
from typing import Any

from tvm import tirx

from tilelang.errors import ResourceError
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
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


@dataclass(frozen=True)
class Role:
    """Threads that run their own copy of the control flow, and reach the other roles through channels."""

    name: str
    group: Group
    registers: int = 0
    """What each thread has after the roles have traded; 0 without a trade."""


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

    # What the program states
    thread_shape: tuple[int, ...] = ()
    prelude: tuple[str, ...] = ()
    """CUDA text that goes before the kernel."""
    functions_by_thread: frozenset[str] = frozenset()
    """The CUDA functions that read the thread's index or meet other threads."""
    functions_read_grid: bool = False
    postprocess: Callable[..., str] | None = None
    declared_at: dict[Buffer, Span] = field(default_factory=dict)
    safe_values: dict[Buffer, Expr] = field(default_factory=dict)
    tensor_layouts: dict[Buffer, tuple[tuple[Expr, ...], Expr]] = field(default_factory=dict)
    """Variables for a tensor's indices, and the offset of that element."""
    preconditions: tuple[tuple[Expr, str], ...] = ()
    """Conditions on the sizes that the launcher checks, each with its message."""
    reducers: dict[Buffer, str] = field(default_factory=dict)
    """Each reducer's operator."""
    arrive_counts: dict[Buffer, tuple[int, ...]] = field(default_factory=dict)
    """For each array of mbarriers, the arrivals that end a phase of each."""
    panel: tuple[int, bool] | None = None
    """From T.use_swizzle: the size, and whether a panel spans y."""
    keeps_registers: bool = False

    # What is known of the values
    sizes: tuple[Expr, ...] = ()
    """The variables that are a tensor's extent."""
    ranges: dict[Expr, tuple[int, Expr]] = field(default_factory=dict)
    """(start, extent) of variables whose values do not reveal them."""
    tensors_may_overlap: bool = False

    # How it is launched
    cluster: tuple[int, ...] | None = None
    is_cooperative: bool = False
    is_persistent: bool = False
    is_dependent: bool = False
    """Whether it may start while the stream's previous launch ends."""
    min_blocks: int | None = None
    entry_registers: int = 0
    """What each thread must start with, if its warps trade registers."""
    shared_bytes: int = 0

    # What passes decide
    stagings: tuple[Buffer, ...] = ()
    """Shared buffers that the front end made."""
    own_buffers: frozenset[Buffer] = frozenset()
    """Those that the program declared."""
    pinned: frozenset[Buffer] = frozenset()
    """Shared buffers that the copy engine or another block may use at any time."""
    alignments: dict[Buffer, int] = field(default_factory=dict)
    """In bytes, of the shared buffers that the program swizzles by its own descriptors."""
    roles: tuple[Role, ...] = ()
    """Each has one scope at the top of the body."""
    handed: tuple[Buffer, ...] = ()
    """Shared buffers that the warp groups fill in turn, and that a channel orders."""
    named_barriers: frozenset[int] = frozenset()
    """The ids that the scheduler's own operations will use."""
    awaits_gemms: bool = False
    """Whether the program leaves gemms in flight itself."""
    alternating: tuple[Buffer, ...] = ()
    """Buffers whose every write goes to a stage that no thread still uses."""
    early_loads: frozenset[Buffer] = frozenset()
    """Tensors whose loads must stay where they are."""
    multiples: dict[Buffer, int] = field(default_factory=dict)
    """What divides every value of these local buffers."""
    flags: frozenset[Buffer] = frozenset()
    """Scalars by which a thread may skip its share of a parallel loop."""
    ascend: Any = None
    """The `Plan` of `ascend/tiles.py`."""

    @staticmethod
    def match(stmt: Stmt) -> Kernel | None:
        return _opened(stmt).copy() if ir.is_scope(stmt, KERNEL) else None

    def copy(self) -> Kernel:
        twin, own = object.__new__(Kernel), vars(self)
        twin.__dict__ = own | {name: own[name].copy() for name in _TABLES}
        return twin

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
        record = copy.copy(self)
        record.body = None
        return ir.scoped(KERNEL, record, stmt, span=self.span)

    @property
    def all_threads(self) -> Group:
        return Group(0, self.threads)

    @property
    def has_groups(self) -> bool:
        return any(map(Group.match, walk.substatements(self.body)))

    def outer_statements(self) -> list[Stmt]:
        """Those that no parallel loop holds."""
        return [stmt for stmt, _ in statements_by_group(self.body, self.all_threads)]

    def allocate(self, name: str, shape: Sequence[Expr], dtype: str, space: str, layout: Any = None) -> Buffer:
        buffer = ir.new_buffer(name, shape, dtype, space)
        self.buffers.append(buffer)
        if layout is not None:
            self.layouts[buffer] = layout
        return buffer

    def scalar(self, name: str, dtype: str = "int32") -> Expr:
        """The load of a new mutable scalar, of which each thread has its own."""
        return ir.load(self.allocate(name, (1,), dtype, ir.LOCAL), [0])

    def replace_by_fragment(self, buffer: Buffer, shape: Sequence[Expr] = ()) -> Buffer:
        """Send all accesses of a buffer to a new fragment, by default of the same shape."""
        fragment = self.allocate(buffer.name, shape or ir.shape_of(buffer), ir.dtype_of(buffer), ir.FRAGMENT)
        self.body = walk.replace_buffers(self.body, {buffer: fragment})
        return fragment

    def storage(self, buffer: Buffer) -> Any:
        """A key that is equal for buffers that may share memory."""
        owner = self.views.get(buffer, buffer)
        return ir.GLOBAL if self.tensors_may_overlap and ir.space_of(owner) == ir.GLOBAL else owner

    def storages(self, buffers: Iterable[Buffer]) -> set[Any]:
        return {self.storage(buffer) for buffer in buffers}

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        return self.storage(a) in {self.storage(b)}

    def may_change(self, buffer: Buffer) -> bool:
        """Whether the kernel writes this buffer, or one that may share memory with it."""
        return self.storage(buffer) in self.storages(effects_of(self.body).writes)

    def has_views(self, buffer: Buffer) -> bool:
        return buffer in self.views or buffer in set(self.views.values())

    def facts(self) -> Facts:
        """What holds everywhere: the ranges of indices and of loop variables, and bound values."""
        facts = Facts(self.copy()._bind_variables)
        facts.multiples = self.multiples
        return facts

    def _bind_variables(self, facts: Facts) -> None:
        for symbol in self.sizes:
            facts.bind_size(symbol)
        for var, extent in zip(self.block_vars, self.grid, strict=True):
            facts.bind_range(var, extent)
        facts.bind_range(self.thread_var, self.threads)
        for var, (start, extent) in self.ranges.items():
            facts.pin_range(var, extent, start)
        for stmt in walk.find(self.body, ir.For, ir.Bind):
            if type(stmt) is ir.For:
                facts.bind_range(stmt.loop_var, stmt.extent)
            else:
                facts.bind_value(stmt.var, stmt.value)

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

    def rewrite_ops(self, kind: Any, rewrite: Callable[[Any, Group], Any]) -> None:
        """The same on the tile operations of this kind."""
        self.rewrite_in_groups(
            lambda stmt, group: rewrite(op, group) if isinstance(op := ops.tile_op(stmt), kind) else None
        )

    def rewrite_roles(self, rewrite: Callable[[Stmt, Role | None], Any]) -> None:
        """Replace each role's body, or the whole body if there are no roles."""
        roles = {role.group: role for role in self.roles}

        def visit(stmt: Stmt) -> Stmt:
            role = roles.get(Group.match(stmt))  # type: ignore[arg-type]
            return stmt if role is None else role.group.run(rewrite(stmt.body, role), stmt.span)

        self.body = ir.seq(map(visit, ir.statements(self.body)) if roles else rewrite(self.body, None))

    def drop_unused_buffers(self) -> None:
        used = set(effects_of(self.body).touched)
        used |= {self.views[buffer] for buffer in used if buffer in self.views}
        self.buffers = [buffer for buffer in self.buffers if buffer in used]


_TABLES = tuple(item.name for item in fields(Kernel) if item.default_factory is not MISSING)
"""The fields that are lists or dicts, which passes edit in place."""


@lru_cache(maxsize=16)
def _opened(launch: Stmt) -> Kernel:
    """Passes that change nothing then see one and the same body, whose effects are in the cache."""
    kernel: Kernel = copy.copy(launch.node)
    body, loops = launch.body, []
    for _ in range(len(kernel.block_vars) + 1):
        loops.append(body)
        body = body.body
    kernel.grid = tuple(ir.folded(loop.extent) for loop in loops[:-1])
    kernel.body = ir.seq(ir.statements(body)[len(kernel.buffers) :])
    return kernel


def _contents(kernel: Kernel) -> list[Any]:
    """The objects in its fields, with each table opened."""
    others, found = dict(vars(kernel)), list[Any]()
    for table in map(others.pop, _TABLES):
        found += (*table, *(() if type(table) is list else table.values()), None)
    return [*found, *others.values()]


@lru_cache(maxsize=16)
def _stored_contents(launch: Stmt) -> list[Any]:
    return _contents(_opened(launch))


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
        new, old = _contents(kernel), _stored_contents(stmt)
        return stmt if len(new) == len(old) and all(map(operator.is_, new, old)) else kernel.to_stmt()

    body = walk.rewrite_statements(func.body, visit)
    return func if body.same_as(func.body) else ir.with_body(func, body)
