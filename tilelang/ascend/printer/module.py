"""Whole kernels, and the module that holds them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tilelang.ascend import hardware, tiles
from tilelang.ascend.context import refusal
from tilelang.ascend.ops import PIPE_BARRIER, SET_FLAG, STORE_BARRIER, WAIT_FLAG, CubeGemm, LoadUB, RowReduce
from tilelang.ascend.printer import vector
from tilelang.ascend.printer.cube import CubePrinter, pointer_at
from tilelang.ascend.printer.scalars import Scalars, passed_type, stored_type
from tilelang.ascend.printer.writer import Names, Writer
from tilelang.errors import Location
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel, kernels_of
from tilelang.ir.nest import Nest, is_parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt

_IMPORTS = {
    "from tilelang.contrib.ptodsl import": ("arith.", "vmath."),
    "from tilelang.contrib.ptodsl.gemm import": ("PTOBlockscaledGemmL1Template(", "PTOGemmL1Template("),
}


@dataclass(frozen=True, eq=False)
class Entry:
    """How to call one emitted kernel."""

    name: str
    parameters: tuple[Expr, ...]
    takes_first_block: bool
    """The grid may exceed one launch, so a last parameter says where this part of it starts."""


def print_module(func: ir.PrimFunc) -> tuple[str, list[Entry]]:
    """The source, and an entry for each of the function's kernels."""
    writer, names, entries = Writer(), Names(), []
    for kernel in kernels_of(func):
        writer.lines += ["", ""]
        entries.append(_KernelPrinter(kernel, writer).print(names.fresh(kernel.name), list(func.params)))
    body = "\n".join(writer.lines)
    imports = ["from ptodsl import pto"]
    for start, uses in _IMPORTS.items():
        used = [use[:-1] for use in uses if use in body]
        imports += [f"{start} {', '.join(used)}"] if used else []
    return "\n".join([*imports, body, ""]), entries


def _is_vector_work(stmt: Stmt) -> bool:
    return is_parallel(stmt) or isinstance(ops.tile_op(stmt), RowReduce) or ir.call_name(stmt) == STORE_BARRIER


class _KernelPrinter:
    def __init__(self, kernel: Kernel, writer: Writer) -> None:
        self.kernel, self.writer = kernel, writer
        self.scalars = Scalars(kernel, writer)
        self.cube, self.vector = CubePrinter(self.scalars), vector.VectorPrinter(self.scalars)
        self.touched = list(dict.fromkeys(access.buffer for access in effects_of(kernel.body).accesses))
        self.commented_line: Location | None = None

    def element(self, buffer: Buffer) -> str:
        return self.cube.element(buffer) if tiles.is_cube(self.kernel) else stored_type(ir.dtype_of(buffer))

    def parameters(self, params: list[Expr]) -> list[Expr]:
        """The tensors in the function's order, then every scalar that comes from the host."""
        kernel, used = self.kernel, {self.kernel.views.get(buffer, buffer) for buffer in self.touched}
        sizes = [size for buffer in self.touched if tiles.is_global(buffer) for size in ir.strides_of(buffer)]
        read = [*walk.expressions(kernel.body), *walk.subexpressions(*map(ir.as_expr, (*sizes, *kernel.grid[:-1])))]
        local = walk.defined_variables(kernel.body) | set(kernel.block_vars)
        free = dict.fromkeys(node for node in read if type(node) is ir.Var and node not in local)
        return [param for param in params if param in used] + sorted(free, key=lambda var: var.name)

    def print(self, name: str, params: list[Expr]) -> Entry:
        kernel, writer, scalars, start = self.kernel, self.writer, self.scalars, len(self.writer.lines)
        parameters = self.parameters(params)
        declared = [
            f'{scalars.name(param)}: pto.ptr({self.element(param)}, "gm")'
            if ir.is_buffer(param)
            else f"{scalars.name(param)}: {passed_type(ir.dtype_of(param))}"
            for param in parameters
        ]
        most_blocks = 1
        for extent in kernel.grid:
            most_blocks *= max(1, scalars.facts.bounds(extent)[1])
        first_block = scalars.names.fresh("first_block") if most_blocks > hardware.MAX_BLOCKS else ""
        kind = "cube" if tiles.is_cube(kernel) else "vector"
        options = ['target="a5"', f'kernel_kind="{kind}"', 'mode="explicit"', "insert_sync=False", "ast_rewrite=False"]
        writer.call("@pto.jit", [f'name="{name}"', *options])
        writer.call(f"def {name}", declared + ([f"{first_block}: pto.i64"] if first_block else []), ":")
        with writer.indented():
            writer.line("pto.init_core()")
            for param in parameters:
                if not ir.is_buffer(param) and scalars.received(param) != scalars.name(param):
                    writer.line(f"{scalars.name(param)} = {scalars.received(param)}")
            self.block_indices(first_block)
            self.pointers()
            self.block(kernel.body)
        self.check_nesting(writer.lines[start:])
        return Entry(name, tuple(parameters), bool(first_block))

    def block_indices(self, first_block: str) -> None:
        kernel, scalars = self.kernel, self.scalars
        position = f"pto.cast(pto.get_block_idx(){f' + {first_block}' if first_block else ''}, pto.index)"
        if len(kernel.grid) > 1:
            block = scalars.names.fresh("block")
            self.writer.line(f"{block} = {position}")
            position = block
        # No block runs unless every extent is positive.
        for var, extent in zip(kernel.block_vars[:-1], kernel.grid, strict=False):
            size = scalars.operand(extent) if isinstance(extent, int) else f"({scalars.traced(extent)})"
            self.writer.line(f"{scalars.name(var)} = {position} % {size}")
            position = f"{position} // {size}"
        self.writer.line(f"{scalars.name(kernel.block_vars[-1])} = {position}")

    def pointers(self) -> None:
        kernel, name = self.kernel, self.scalars.name
        for buffer in self.touched:
            owner, element = kernel.views.get(buffer, buffer), self.element(buffer)
            if not tiles.is_global(buffer):
                stages = f"  # {kernel.stages[buffer]} stages" if kernel.stages.get(buffer, 1) > 1 else ""
                pointer = pointer_at(kernel.offsets[owner], element, tiles.space_of(kernel, buffer))
                self.writer.line(f"{name(buffer)} = {pointer}{stages}")
            elif buffer in kernel.views:
                self.writer.line(f'{name(buffer)} = pto.castptr({name(owner)}, pto.ptr({element}, "gm"))')
        for op in map(ops.tile_op, walk.substatements(kernel.body)):
            if isinstance(op, CubeGemm) and op.base_k:
                self.cube.declare_template(op)

    def block(self, body: Stmt) -> None:
        for is_vector, group in itertools.groupby(ir.statements(body), _is_vector_work):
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
        writer, scalars, op, name = self.writer, self.scalars, ops.tile_op(stmt), ir.call_name(stmt)
        self.quote(stmt)
        if (nest := Nest.match(stmt)) is not None:
            self.vector.nest(nest)
        elif isinstance(op, RowReduce):
            self.vector.row_reduce(op)
        elif isinstance(op, LoadUB):
            self.vector.burst(op)
        elif op is not None:
            self.cube.instruction(op)
        elif name in (SET_FLAG, WAIT_FLAG):
            ends, event = ir.call_attrs(stmt.value), scalars.operand(stmt.value.args[0])
            writer.line(f'pto.{name}("{ends["source"]}", "{ends["target"]}", event_id={event})')
        elif name == PIPE_BARRIER:
            writer.line(f"pto.pipe_barrier(pto.Pipe.{ir.call_attrs(stmt.value)['pipe']})")
        elif name == STORE_BARRIER:
            writer.line(vector.STORE_BARRIER)
        elif type(stmt) is ir.For:
            self.loop(stmt)
        elif type(stmt) is ir.IfThenElse:
            self.branch(stmt)
        elif type(stmt) is ir.Bind:
            writer.line(f"{scalars.name(stmt.var)} = {scalars.traced(stmt.value)}")
        elif type(stmt) is ir.BufferStore:
            scalars.store(stmt.buffer, list(stmt.indices), stmt.value)
        elif type(stmt) is not ir.Evaluate or not walk.is_pure(stmt.value):
            raise refusal(f"This statement has no meaning on Ascend ({name or type(stmt).__name__})", scalars.span)

    def loop(self, loop: Stmt) -> None:
        reason = ir.notes_of(loop).get("scalar_because")
        if reason:
            self.writer.line(f"# On the scalar unit, because {reason}.")
        extent = self.scalars.operand(loop.extent)
        with self.writer.within(f"pto.for_(0, {extent}, step=1) as {self.scalars.name(loop.loop_var)}"):
            self.block(loop.body)

    def branch(self, branch: Stmt) -> None:
        test = f"pto.if_({self.scalars.traced(branch.condition)})"
        if branch.else_case is None:
            with self.writer.within(f"{test} as branch, branch.then_"):
                self.block(branch.then_case)
            return
        name = self.scalars.names.fresh("branch")
        with self.writer.within(f"{test} as {name}"):
            for side, body in (("then_", branch.then_case), ("else_", branch.else_case)):
                with self.writer.within(f"{name}.{side}"):
                    self.block(body)

    def check_nesting(self, lines: list[str]) -> None:
        try:
            compile("\n".join(lines), "<ptodsl>", "exec")
        except SyntaxError as error:
            if "nested" not in str(error):
                raise
            message = "The loops and branches of this kernel nest more deeply than Python, and so PTODSL, allows"
            raise refusal(message, self.kernel.span, "Join nested conditions with `and`.") from None
