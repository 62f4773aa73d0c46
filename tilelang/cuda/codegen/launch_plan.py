"""Describe a function's arguments and launches as plain data, which drives the launcher."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tilelang.cuda.codegen.parameter_plan import ParameterPlanner, Plan
from tilelang.cuda.codegen.printer import KernelPrinter
from tilelang.cuda.lower.tma import TensorMap
from tilelang.errors import LanguageError, ResourceError, UnsupportedError
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Kernel
from tilelang.ir.nodes import Expr, Stmt
from tilelang.transform.context import Assumption, Context

_MAX_HOST_LOOP = 4096


class LaunchPlanner(ParameterPlanner):
    def __init__(self, lowered: ir.PrimFunc, printed: Mapping[Expr, KernelPrinter], context: Context) -> None:
        super().__init__(lowered, context.func)
        self.printed, self.context = printed, context
        self.checks: list[dict[str, Any]] = []
        self.iterations: list[dict[Expr, int]] = []
        """For each launch, the values of the loops around it."""

    def multiples(self, assumption: Assumption) -> list[list[Any]]:
        """The launcher checks these once for all launches, also for those that it will skip."""
        counters = {var for values in self.iterations for var in values}
        found = {}
        for expr, factor in assumption.multiples:
            used = walk.variables(expr) & counters
            for values in (values for values in self.iterations if used <= values.keys()) if used else [{}]:
                entry = [self.postfix(Facts().speculated(walk.substitute(expr, values))), factor]
                found[repr(entry)] = entry
        return list(found.values())

    def require(self, holds: Expr, message: str, values: dict[Expr, int]) -> None:
        self.checks.append({"holds": self.postfix(walk.substitute(holds, values)), "message": message})

    def launches(self, stmt: Stmt, condition: Expr, values: dict[Expr, int]) -> Iterator[dict[str, Any]]:
        kernel, self.location = Kernel.match(stmt), ir.location_of(stmt)
        trips = ir.static(Facts().simplify(walk.substitute(stmt.extent, values))) if type(stmt) is ir.For else None
        if kernel is not None:
            self.iterations.append(values)
            for holds, message in kernel.preconditions:
                self.require(ir.Or(ir.negate(condition), holds), message, values)
            yield self.launch(kernel, condition, values)
        elif ir.call_name(stmt) == "check":
            self.require(ir.Or(ir.negate(condition), stmt.value.args[0]), str(stmt.value.args[1].value), values)
        elif type(stmt) is ir.IfThenElse:
            self.postfix(walk.substitute(stmt.condition, values))  # So that a refusal names this line.
            for side, test in zip(walk.children(stmt), (stmt.condition, ir.negate(stmt.condition)), strict=False):
                yield from self.launches(side, ir.all_of([condition, test]), values)
        elif trips is not None and trips <= _MAX_HOST_LOOP:
            for iteration in range(trips):
                yield from self.launches(stmt.body, condition, values | {stmt.loop_var: iteration})
        elif type(stmt) is ir.SeqStmt:
            for child in stmt.seq:
                yield from self.launches(child, condition, values)
        elif ir.statements(stmt):
            raise UnsupportedError(
                "Outside T.Kernel, only `if`, `assert` and loops with static bounds can run",
                ir.location_of(stmt),
                "Move this into the kernel, or into Python.",
            )

    def launch(self, kernel: Kernel, condition: Expr, values: dict[Expr, int]) -> dict[str, Any]:
        printed = self.printed[kernel.thread_var]
        grid, cluster = (*kernel.grid, 1, 1)[:3], kernel.cluster or (1, 1, 1)
        if any(isinstance(extent, int) and extent % size for extent, size in zip(grid, cluster, strict=True)):
            raise ResourceError(
                f"The grid {grid} is not a whole number of {cluster} clusters", ir.location_of(kernel.span)
            )
        return {
            "name": printed.name,
            "condition": self.postfix(walk.substitute(condition, values)),
            "constants": [[self.slot(var), value] for var, value in values.items()],
            "grid": [self.postfix(extent) for extent in grid],
            "threads": kernel.threads,
            "shared_bytes": kernel.shared_bytes,
            "cluster": list(cluster),
            "persistent": kernel.is_persistent,
            "dependent": kernel.is_dependent,
            "cooperative": kernel.is_cooperative,
            "entry_registers": kernel.entry_registers,
            "arguments": [
                self.tensor_map(item, kernel) if isinstance(item, TensorMap) else self.slot(item)
                for item in printed.arguments
            ],
        }

    def tensor_map(self, item: TensorMap, kernel: Kernel) -> dict[str, Any]:
        dtype, shape = ir.dtype_of(item.tensor), ir.shape_of(item.tensor)
        strides = [
            16 if ir.static(extent) == 1 else stride * dtypes.size(dtype)
            for stride, extent in zip(ir.strides_of(item.tensor), shape, strict=True)
        ]
        entry = {
            "parameter": self.context.positions[kernel.views.get(item.tensor, item.tensor)],
            "dtype": dtype if item.is_summed and dtypes.is_float(dtype) else f"uint{dtypes.bits(dtype)}",
            "shape": [self.postfix(extent) for extent in reversed(shape)],
            "strides": [self.postfix(stride) for stride in reversed(strides[:-1])],
            "box": list(reversed(item.box)),
            "swizzle": item.swizzle,
        }
        if walked := item.traversal:
            steps = [1, *reversed(walked.strides), 1]
            entry["im2col"] = {"lower": [*reversed(walked.lower)], "upper": [*reversed(walked.upper)], "steps": steps}
        return entry

    def fields(self) -> Plan:
        plan = super().fields()
        parameters = plan["parameters"]
        launches = list(self.launches(self.func.body, ir.as_expr(True), {}))
        # These come last, as one build hands its slots to another that relies on less.
        for position, assumption in self.context.assumptions.items():
            parameters[position] |= {"alignment": assumption.alignment, "multiples": self.multiples(assumption)}
        given = {
            size["binds"][0]
            for entry in parameters
            for size in entry.get("shape", []) + (entry.get("strides") or [])
            if "binds" in size
        }
        given |= {slot for launch in launches for slot, _ in launch["constants"]}
        for var, slot in self.slots.items():
            if var not in self.context.positions and slot not in given:
                raise LanguageError(
                    f"No argument gives the size `{var.name}` a value",
                    hint="Use it in a tensor parameter's shape or strides, or make it a scalar parameter.",
                )
        return plan | {
            "checks": self.checks,
            "allows_overlap": self.context.variant.overlapping,
            "apart": [[*pair, may_coincide] for pair, may_coincide in self.context.apart.items()],
            "launches": launches,
        }
