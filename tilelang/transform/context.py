"""What the passes of one compilation share."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tilelang.config import Config, PassConfigKey
from tilelang.errors import Location
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Buffer, Expr, Span


@dataclass(frozen=True)
class Variant:
    """What a build may not assume of its arguments. The launcher picks the variant that fits a call."""

    unaligned: frozenset[int] = frozenset()
    """Positions of the tensors whose address or strides do not suit wide accesses."""
    overlapping: bool = False
    """Whether a written tensor may share memory with another."""


@dataclass(eq=False)
class Assumption:
    """What the code assumes of one tensor argument."""

    alignment: int = 1
    multiples: list[tuple[Expr, int]] = field(default_factory=list)


@dataclass(eq=False)
class Context:
    func: ir.PrimFunc
    machine: Any
    """The back end's table of features and limits."""
    config: Config
    variant: Variant = Variant()
    assumptions: dict[int, Assumption] = field(default_factory=dict)
    apart: dict[tuple[int, int], bool] = field(default_factory=dict)
    """Positions of tensors that must share no memory, and whether they may be one tensor instead."""
    decisions: list[tuple[Location | None, str]] = field(default_factory=list)
    """What was chosen for each source line, and why."""

    def __post_init__(self) -> None:
        self.positions = {param: position for position, param in enumerate(self.func.params)}
        self.may_add_workspace = self.variant == Variant()
        """Only the usual build may add one, as the launcher hands its arguments on to the other variants."""

    def add_workspace(self, tensor: Buffer, body: ir.Stmt, source: ir.Stmt = None) -> ir.PrimFunc:
        """The function with this body, and a last parameter that the launcher allocates at each call.

        Needs `may_add_workspace`. A body whose tensors have become descriptors needs a `source` that shows their uses.
        """
        self.positions[tensor] = len(self.func.params)
        workspaces = [*self.func.attrs["tl.workspaces"], self.positions[tensor]]
        func = ir.PrimFunc([*self.func.params, tensor], body, attrs=self.func.attrs, span=self.func.span)
        func = func.with_attr("tl.workspaces", workspaces)
        self.func, self.may_add_workspace = func if source is None else func.with_body(source), False
        return func

    @property
    def launches_early(self) -> bool:
        """Whether a launch may start while the stream's previous one ends."""
        return self.machine.has_dependent_launch and not self.on(PassConfigKey.TL_DISABLE_DEPENDENT_LAUNCH)

    def on(self, key: PassConfigKey, default: bool = False) -> bool:
        return bool(self.config.get(key, default))

    def decide(self, span: Span, text: str) -> None:
        entry = (ir.location_of(span), text)
        if entry not in self.decisions:
            self.decisions.append(entry)

    def is_argument(self, kernel: Kernel, tensor: Buffer) -> bool:
        """Whether the launcher sees this tensor, which it does not if the kernel makes it from a pointer."""
        return kernel.views.get(tensor, tensor) in self.positions

    def decline(self, span: Span, what: str, reason: str) -> None:
        """Record a fast path that was not taken, as in `decline(span, "copy: no TMA", "its rows are not aligned")`."""
        self.decide(span, f"{what}, as {reason}")

    def can_align(self, kernel: Kernel, tensor: Buffer, elements: int, facts: Facts) -> bool:
        """Whether each row of `tensor` starts at a multiple of `elements`, or may be assumed to."""
        position = self.positions.get(kernel.views.get(tensor, tensor))
        *strides, last = ir.strides_of(tensor)
        if position is None or position in self.variant.unaligned or ir.static(last) != 1:
            return False
        rows = [stride for stride, extent in zip(strides, ir.shape_of(tensor), strict=False) if ir.static(extent) != 1]
        unproved = [stride for stride in rows if not facts.is_multiple(stride, elements)]
        if not unproved or any(isinstance(stride, int) for stride in unproved):
            return not unproved
        used = walk.variables(*unproved)
        return used.isdisjoint(_bound_in(kernel.body)) and used.isdisjoint((*kernel.block_vars, kernel.thread_var))

    def assume_alignment(self, kernel: Kernel, tensor: Buffer, elements: int) -> Assumption:
        """Have the launcher check what `can_align` assumed."""
        assumption = self.assumptions.setdefault(self.positions[kernel.views.get(tensor, tensor)], Assumption())
        assumption.alignment = max(assumption.alignment, elements * dtypes.bits(ir.dtype_of(tensor)) // 8)
        for stride, extent in zip(ir.strides_of(tensor)[:-1], ir.shape_of(tensor), strict=False):
            known = any(ir.same(stride, other) and factor % elements == 0 for other, factor in assumption.multiples)
            if not isinstance(stride, int) and ir.static(extent) != 1 and not known:
                assumption.multiples.append((stride, elements))
        return assumption

    def assume_no_overlap(self, kernel: Kernel, source: Buffer, target: Buffer, may_coincide: bool) -> None:
        """Have the launcher refuse two arguments that overlap, unless `may_coincide` and they are the same."""
        a, b = (self.positions.get(kernel.views.get(tensor, tensor)) for tensor in (source, target))
        if a is not None and b is not None and a != b:
            is_direct = source not in kernel.views and target not in kernel.views
            self.apart[a, b] = may_coincide and is_direct and self.apart.get((a, b), True)


_bound_in = lru_cache(maxsize=1)(walk.defined_variables)


def record_arguments(kernel: Kernel, context: Context) -> None:
    """Note what is known of the arguments: sizes are not negative, and whether tensors may overlap."""
    shapes = (extent for param in context.func.params if ir.is_buffer(param) for extent in ir.shape_of(param))
    kernel.sizes = tuple(dict.fromkeys(extent for extent in shapes if type(extent) is ir.Var))
    kernel.tensors_may_overlap = context.variant.overlapping
    kernel.own_buffers = frozenset(kernel.buffers) - set(kernel.stagings)
