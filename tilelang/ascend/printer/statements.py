"""Control flow and flags. Mutable scalars become values that PTODSL's loops carry and its branches yield."""

from __future__ import annotations

import itertools

from tilelang.ascend import hardware
from tilelang.ascend.context import refusal
from tilelang.ascend.ops import (
    PIPE_BARRIER,
    SET_CROSS_FLAG,
    SET_FLAG,
    SYNCHRONISATION,
    VECTOR_BARRIER,
    WAIT_FLAG,
    LoadUB,
    Send,
    ToFractals,
)
from tilelang.ascend.printer.bursts import print_burst, print_send
from tilelang.ascend.printer.cube import CubePrinter
from tilelang.ascend.printer.registers import BARRIER
from tilelang.ascend.printer.scalars import Scalars
from tilelang.ascend.printer.vector import VectorPrinter
from tilelang.errors import Location
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Buffer, Stmt


def _is_vector_work(stmt: Stmt) -> bool:
    return is_parallel(stmt) or isinstance(ops.tile_op(stmt), ToFractals) or ir.call_name(stmt) == VECTOR_BARRIER


def _with_branches_joined(items: list[Stmt]) -> list[Stmt]:
    """Neighbours with one condition, which reads nothing that they could change, share a branch."""
    groups: list[list[Stmt]] = []
    for stmt in items:
        is_plain = groups and all(
            type(item) is ir.IfThenElse and item.else_case is None for item in (groups[-1][0], stmt)
        )
        if is_plain and walk.is_pure(stmt.condition) and ir.same(groups[-1][0].condition, stmt.condition):
            groups[-1].append(stmt)
        else:
            groups.append([stmt])
    return [
        walk.rebuild(group[0], bodies=[[item.then_case for item in group]]) if group[1:] else group[0]
        for group in groups
    ]


class StatementPrinter:
    def __init__(self, scalars: Scalars, core: str) -> None:
        self.scalars, self.writer, self.core = scalars, scalars.writer, core
        self.cube, self.vector = CubePrinter(scalars), VectorPrinter(scalars)
        self.commented_line: Location | None = None

    def block(self, body: Stmt) -> None:
        for is_vector, group in itertools.groupby(_with_branches_joined(ir.statements(body)), _is_vector_work):
            if not is_vector:
                for stmt in group:
                    self.statement(stmt)
                continue
            self.scalars.may_branch = False
            with self.writer.within("pto.vecscope()"):
                for stmt in group:
                    self.statement(stmt)
            self.scalars.may_branch = True

    def quote(self, stmt: Stmt) -> None:
        """Show the user's line that the next code comes from."""
        location = ir.location_of(stmt)
        if location is not None:
            self.scalars.span = stmt.span
            if location != self.commented_line and location.text:
                self.writer.line(f"# {location.text}")
            self.commented_line = location

    def statement(self, stmt: Stmt) -> None:
        scalars, op, name = self.scalars, ops.tile_op(stmt), ir.call_name(stmt)
        self.quote(stmt)
        if (nest := Nest.match(stmt)) is not None:
            self.vector.nest(nest)
        elif isinstance(op, ToFractals):
            self.vector.to_fractals(op)
        elif isinstance(op, LoadUB):
            print_burst(scalars, op)
        elif isinstance(op, Send):
            print_send(self.cube, op)
        elif op is not None:
            self.cube.instruction(op)
        elif name in SYNCHRONISATION:
            self.synchronise(stmt)
        elif type(stmt) in (ir.For, ir.While):
            self.loop(stmt)
        elif type(stmt) is ir.IfThenElse:
            self.branch(stmt)
        elif type(stmt) is ir.Bind:
            self.writer.line(f"{scalars.name(stmt.var)} = {scalars.traced(stmt.value)}")
        elif type(stmt) is ir.BufferStore:
            scalars.store(stmt.buffer, list(stmt.indices), stmt.value)
        elif type(stmt) is not ir.Evaluate or effects_of(stmt).kinds:
            raise refusal(f"This statement has no meaning on Ascend ({name or type(stmt).__name__})", scalars.span)

    def synchronise(self, stmt: Stmt) -> None:
        name, attrs, line = ir.call_name(stmt), ir.call_attrs(stmt.value), self.writer.line
        if name in (VECTOR_BARRIER, PIPE_BARRIER):
            line(BARRIER if name == VECTOR_BARRIER else f"pto.pipe_barrier(pto.Pipe.{attrs['pipe']})")
            return
        event = stmt.value.args[0]
        if name in (SET_FLAG, WAIT_FLAG):
            line(f'pto.{name}("{attrs["source"]}", "{attrs["target"]}", event_id={self.scalars.operand(event)})')
            return
        # Nothing is broadcast: the cube has a flag for each vector core.
        has_two = self.core == hardware.CUBE and self.scalars.plan.core_index is not None
        for own in (event, event + hardware.SECOND_CORE)[: 1 + has_two]:
            line(
                f'pto.{name}("{attrs["source" if name == SET_CROSS_FLAG else "target"]}", {self.scalars.operand(own)})'
            )

    def assigned(self, stmt: Stmt) -> dict[str, Buffer]:
        """The variables that `stmt` may change, by names that no method of PTODSL's handles has."""
        written = dict.fromkeys(access.buffer for access in effects_of(stmt).accesses if access.is_write)
        return {
            f"var_{self.scalars.name(buffer)}": buffer for buffer in written if buffer in self.scalars.plan.variables
        }

    def values(self, variables: dict[str, Buffer]) -> list[str]:
        return [f"{key}={self.scalars.variable(buffer)}" for key, buffer in variables.items()]

    def loop(self, loop: Stmt) -> None:
        writer, scalars, carried = self.writer, self.scalars, self.assigned(loop)
        if type(loop) is ir.While:
            name, flag = scalars.names.fresh("loop"), loop.condition.source
            carried[f"var_{scalars.name(flag)}"] = flag
            writer.call(
                f"{name} = pto.while_", [f"lambda state: state.var_{scalars.name(flag)}", *self.values(carried)]
            )
        else:
            if reason := ir.attrs_of(loop).get("scalar_because"):
                writer.line(f"# On the scalar unit, because {reason}.")
            header = f"pto.for_(0, {scalars.operand(loop.extent)}, step=1)"
            if not carried:
                with writer.within(f"{header} as {scalars.name(loop.loop_var)}"):
                    return self.block(loop.body)
            name = scalars.names.fresh("loop")
            writer.call(f"{name} = {header}.carry", self.values(carried))
        with writer.within(name):
            if type(loop) is ir.For:
                writer.line(f"{scalars.name(loop.loop_var)} = {name}.iv")
            scalars.current |= {buffer: f"{name}.{key}" for key, buffer in carried.items()}
            self.block(loop.body)
            writer.call(f"{name}.update", self.values(carried))
        scalars.current |= {buffer: f'{name}.final("{key}")' for key, buffer in carried.items()}

    def branch(self, branch: Stmt) -> None:
        scalars, test, assigned = (
            self.scalars,
            self.scalars.traced(branch.condition),
            self.assigned(branch),
        )
        if branch.else_case is None and not assigned:
            with self.writer.within(f"control.when({test})"):
                return self.block(branch.then_case)
        name, before = scalars.names.fresh("branch"), {buffer: scalars.variable(buffer) for buffer in assigned.values()}
        with self.writer.within(f"pto.if_({test}) as {name}"):
            for side, body in (("then_", branch.then_case), ("else_", branch.else_case)):
                with self.writer.within(f"{name}.{side}"):
                    scalars.current |= before
                    self.block(body)
                    if assigned:
                        self.writer.call(f"{name}.assign", self.values(assigned))
        scalars.current |= {buffer: f"{name}.{key}" for key, buffer in assigned.items()}
