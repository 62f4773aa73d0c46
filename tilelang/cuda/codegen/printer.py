"""Print per-thread TIR as CUDA C++ that a person can read, and that a host compiler accepts too."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tilelang.cuda.codegen.foreign import EXTERN_CALLS, ForeignCode
from tilelang.cuda.codegen.spelling import Names, c_string, c_type
from tilelang.cuda.lower import wgmma
from tilelang.cuda.lower.tma import TensorMap
from tilelang.cuda.memory.shared_memory import total_bytes
from tilelang.errors import Location, UnsupportedError
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel, kernels_of
from tilelang.ir.nodes import Buffer, Expr, Stmt

# Operator and C's precedence; a higher number binds tighter.
_INFIX = {
    ir.Mul: ("*", 10), ir.Div: ("/", 10), ir.Mod: ("%", 10), ir.Add: ("+", 9), ir.Sub: ("-", 9),
    ir.LShift: ("<<", 8), ir.RShift: (">>", 8), ir.LT: ("<", 7), ir.LE: ("<=", 7), ir.GT: (">", 7), ir.GE: (">=", 7),
    ir.EQ: ("==", 6), ir.NE: ("!=", 6), ir.BitwiseAnd: ("&", 5), ir.BitwiseXor: ("^", 4), ir.BitwiseOr: ("|", 3),
    ir.And: ("&&", 2), ir.Or: ("||", 1),
}  # fmt: skip
_FUNCTIONS = {ir.Min: "min", ir.Max: "max", ir.FloorDiv: "floor_div", ir.FloorMod: "floor_mod"}
_OTHER_SPELLINGS = {"round": "nearbyint", "fabs": "abs", "max_nan": "nanmax", "min_nan": "nanmin"}
_TESTS = (ir.LT, ir.LE, ir.GT, ir.GE, ir.EQ, ir.NE, ir.And, ir.Or, ir.Not)
_BLOCK_INDICES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
_WGMMA = ("wgmma_shared", "wgmma_registers")
_ATOM, _UNARY = 12, 11
_ORDERS = {"relaxed": 0, "consume": 1, "acquire": 1, "release": 2, "acq_rel": 3, "seq_cst": 7}


def print_module(func: ir.PrimFunc) -> tuple[str, tuple[Location | None, ...], dict[Expr, KernelPrinter]]:
    """The source, the user's line for each of its lines, and each kernel's printer by the kernel's `thread_var`."""
    kernels = list(kernels_of(func))
    foreign = ForeignCode(kernels)
    names = Names(foreign.names)
    printers = [KernelPrinter(kernel, func, names, foreign.thread_index) for kernel in kernels]
    bodies = [line for printer in printers for line in printer.definition()]
    called = {key: template for printer in printers for key, template in printer.called.items()}
    instructions = [wgmma.instruction_source(name, called[name, text], text) for name, text in called if name in _WGMMA]
    reports = any(effects_of(kernel.body).has(ir.Effect.PRINTS | ir.Effect.TRAPS) for kernel in kernels)
    head = ["#define TL_REPORTS_TO_HOST"] * bool(instructions and reports)
    head += ["#define TL_MANY_PHASES"] * (("afresh", "") in called) + foreign.head
    head += ["", "#ifndef TL_SIMULATOR", *instructions, "#endif"] if instructions else []
    texts, origins = zip(*((line, None) for line in "\n".join(head).split("\n")), *bodies, strict=True)
    source = "\n".join(texts) + "\n"
    for callback in dict.fromkeys(kernel.postprocess for kernel in kernels if kernel.postprocess):
        source = str(callback(source, "cuda"))
    return source, origins, {printer.kernel.thread_var: printer for printer in printers}


class KernelPrinter:
    def __init__(self, kernel: Kernel, func: ir.PrimFunc, outer: Names, thread_index: str) -> None:
        self.kernel, self.params, self.thread_index = kernel, ir.items(func.params), thread_index
        self.name, self.names = outer.fresh(kernel.name), Names(outer.taken)
        self.lines: list[tuple[str, Location | None]] = []
        self.depth = 1
        self.location: Location | None = None
        self.maps: dict[Any, tuple[TensorMap, str]] = {}
        self.called: dict[tuple[str, str], tuple[Any, ...]] = {}
        """Each device function with its template arguments as text, and those as values."""
        self.arguments: tuple[Any, ...] = ()
        """Tensors, scalar variables and `TensorMap`s, in the order of the parameters."""

    def definition(self) -> list[tuple[str, Location | None]]:
        kernel, effects = self.kernel, effects_of(self.kernel.body)
        used = dict.fromkeys(kernel.views.get(access.buffer, access.buffer) for access in effects.accesses)
        written = {kernel.views.get(buffer, buffer) for buffer in effects.writes}
        stored = (ir.call_attrs(stmt.value.args[0])["map"].tensor for stmt in walk.calls(kernel.body, "tma_store"))
        written |= {kernel.views.get(tensor, tensor) for tensor in stored}
        tensors = [param for param in self.params if param in used]
        read = dict.fromkeys(expr for expr in walk.expressions(kernel.body) if type(expr) is ir.Var)
        indices = dict(zip((kernel.thread_var, *kernel.block_vars), (self.thread_index, *_BLOCK_INDICES), strict=False))
        defined = walk.defined_variables(kernel.body) | indices.keys()
        scalars = [var for var in read if var not in defined and not ir.is_buffer(var)]
        pointed = [buffer for buffer in used if ir.space_of(buffer) == ir.GLOBAL and buffer not in set(tensors)]
        # `__restrict__` lets loads use the read-only cache, which never sees this launch's stores.
        # Such loads may also be moved above the wait for the previous grid.
        is_exclusive = not (kernel.tensors_may_overlap or kernel.is_dependent or pointed)
        in_order = written | kernel.early_loads
        parameters = [
            f"tl::tensor<{'' if tensor in written else 'const '}{c_type(ir.dtype_of(tensor))}>"
            f"{' TL_RESTRICT' if is_exclusive and tensor not in in_order else ''} {self.names.define(tensor)}"
            for tensor in tensors
        ]
        parameters += [f"{c_type(ir.dtype_of(var))} {self.names.define(var)}" for var in scalars]
        for var, source in indices.items():
            if var in read:
                self.line(f"const int {self.names.define(var)} = {source};")
        for buffer in [*(buffer for buffer in kernel.buffers if buffer in used), *pointed]:
            self.declare(buffer)
        self.statement(kernel.body)
        parameters += [f"const __grid_constant__ tl::TensorMap {name}" for _, name in self.maps.values()]
        self.arguments = (*tensors, *scalars, *(item for item, _ in self.maps.values()))
        bounds = f"{kernel.threads}, {kernel.min_blocks}" if kernel.min_blocks else str(kernel.threads)
        cluster = f" __cluster_dims__{kernel.cluster}" if kernel.cluster else ""
        head = f'extern "C" __global__ void __launch_bounds__({bounds}){cluster} {self.name}('
        head += ",".join(f"\n    {parameter}" for parameter in parameters) + ") {"
        return [*((text, None) for text in f"\n{head}".split("\n")), *self.lines, ("}", None)]

    def declare(self, buffer: Buffer) -> None:
        element, name, space = c_type(ir.dtype_of(buffer)), self.names.define(buffer), ir.space_of(buffer)
        if space == ir.LOCAL:
            count = math.prod(ir.shape_of(buffer))
            self.line(f"{'alignas(16) ' if count > 1 else ''}tl::array<{element}, {count}> {name};")
        elif space == ir.GLOBAL:
            self.line(f"tl::tensor<{element}> {name};")
        else:
            place = f"{self.kernel.offsets[buffer]}, {total_bytes(self.kernel, buffer)}"
            self.line(f"auto {name} = tl::shared<{element}>({place}, {c_string(buffer.name)});")

    def buffer(self, buffer: Buffer) -> str:
        """A pointer to its elements, or to its bytes if it packs two in each."""
        owner, dtype = self.kernel.views.get(buffer, buffer), "uint8" if _is_packed(buffer) else ir.dtype_of(buffer)
        return self.names[owner] if ir.dtype_of(owner) == dtype else f"tl::view<{c_type(dtype)}>({self.names[owner]})"

    # Statements

    def line(self, text: str) -> None:
        self.lines.append(("  " * self.depth + text, self.location))

    @contextlib.contextmanager
    def braces(self, head: str, continues: bool = False) -> Iterator[None]:
        if continues:
            self.lines.pop()
        with self.names.scope():
            self.line(f"{'} ' * continues}{head} {{")
            self.depth += 1
            yield
            self.depth -= 1
        self.line("}")

    def statement(self, stmt: Stmt) -> None:
        kind, location = type(stmt), None if type(stmt) is ir.SeqStmt else ir.location_of(stmt)
        if location is not None and location != self.location:
            self.location = location
            excerpt = re.sub(r"[\\\s]+$|[\x00-\x1f]|\?(?=\?)", "", location.text[:100])
            self.line(f"// {Path(location.file).name}:{location.line}: {excerpt}")
        if kind is ir.BufferStore:
            self.line(self.store(stmt.buffer, stmt.indices[0], self.expr(stmt.value)))
        elif kind is ir.Bind:
            value, dtype = self.expr(stmt.value), ir.dtype_of(stmt.var)
            spelled = "auto" if dtype == "handle" else c_type(dtype)
            self.line(f"const {spelled} {self.names.define(stmt.var)} = {value};")
        elif kind is ir.For:
            self.loop(stmt)
        elif kind is ir.While:
            with self.braces(f"while (tl::keep_looping({self.expr(stmt.condition)}))"):
                self.statement(stmt.body)
        elif kind is ir.IfThenElse:
            self.branch(stmt, False)
        elif kind is ir.AllocBuffer:
            self.declare(stmt.buffer)
        elif kind in (ir.Break, ir.Continue) or ir.call_name(stmt) == "thread_return":
            self.line({ir.Break: "break;", ir.Continue: "continue;"}.get(kind, "return;"))
        elif ir.call_name(stmt) == "check_monoid":
            self.check_monoid(*walk.operands(stmt.value))
        elif kind is ir.Evaluate and type(stmt.value) is not ir.IntImm:
            self.line(f"{self.expr(stmt.value)};")
        for child in walk.children(stmt) if kind in (ir.SeqStmt, ir.AttrStmt) else ():
            self.statement(child)

    def store(self, buffer: Buffer, index: Expr, value: str) -> str:
        is_local = ir.space_of(buffer) == ir.LOCAL
        if _is_packed(buffer):
            return f"tl::store{'_own' * is_local}_nibble({self.buffer(buffer)}, {self.expr(index)}, {value});"
        if is_local:
            return f"{self.buffer(buffer)}[{self.expr(index)}] = {value};"
        return f"tl::store({self.buffer(buffer)} + {self.expr(index, 10)}, {value});"

    def check_monoid(self, combine: Expr, *operands: Expr) -> None:
        element = c_type(ir.dtype_of(combine))
        function = f"[&](const {element}* tl_operands) {{ return {self.expr(combine)}; }}"
        self.line("#ifdef TL_SIMULATOR")
        self.line(f"tl::sim::check_monoid<{element}>({function}, {', '.join(map(self.expr, operands))});")
        self.line("#endif")

    def loop(self, stmt: Stmt) -> None:
        attrs = ir.attrs_of(stmt)
        if stmt.kind != ir.ForKind.SERIAL:
            self.line(f"#pragma unroll {attrs.get('unroll_factor', '')}".rstrip())
        elif attrs.get("keep_rolled") or (attrs.get("num_stages") and _uses_shared_memory(stmt)):
            self.line("#pragma unroll 1")
        with self.names.scope():
            extent, name = self.expr(stmt.extent, 8), self.names.define(stmt.loop_var)
            with self.braces(f"for ({c_type(ir.dtype_of(stmt.loop_var))} {name} = 0; {name} < {extent}; ++{name})"):
                if attrs.get("may_race"):  # The simulator reads this comment.
                    self.line(f"// Independent {attrs['may_race']} for each {name}")
                self.statement(stmt.body)

    def branch(self, stmt: Stmt, continues: bool) -> None:
        with self.braces(f"{'else ' * continues}if ({self.expr(stmt.condition)})", continues):
            self.statement(stmt.then_case)
        if type(stmt.else_case) is ir.IfThenElse:
            self.branch(stmt.else_case, True)
        elif stmt.else_case is not None:
            with self.braces("else", True):
                self.statement(stmt.else_case)

    # Expressions

    def expr(self, expr: Expr, context: int = 0) -> str:
        text, precedence = self.spell(expr)
        return f"({text})" if precedence < context else text

    def spell(self, expr: Expr) -> tuple[str, int]:
        kind = type(expr)
        if kind is ir.Var:
            return self.names[expr], _ATOM
        if kind is ir.StringImm:
            return c_string(expr.value), _ATOM
        if kind is ir.TensorLoad and _is_packed(expr.source):
            element = c_type(ir.dtype_of(expr))
            return f"tl::load_nibble<{element}>({self.buffer(expr.source)}, {self.expr(expr.indices[0])})", _ATOM
        if kind is ir.TensorLoad:
            return f"{self.buffer(expr.source)}[{self.expr(expr.indices[0])}]", _ATOM
        dtype = ir.dtype_of(expr)
        if kind in (ir.IntImm, ir.FloatImm):
            return _literal(expr.value, dtype), _UNARY
        if kind is ir.Cast:
            is_plain = not dtypes.is_narrow_float(dtype) and dtypes.lanes(dtype) == 1
            is_exact = is_plain and not dtypes.is_float(ir.dtype_of(expr.value))
            return f"{c_type(dtype) if is_exact else f'tl::cast<{c_type(dtype)}>'}({self.expr(expr.value)})", _ATOM
        if ir.is_choice(expr):
            return "{} ? {} : {}".format(*(self.expr(operand, 1) for operand in walk.operands(expr))), 0
        if kind is ir.Call:
            return self.call(expr, dtype)
        text, precedence = self.operator(expr, dtype)
        # C computes narrow integers in int.
        is_narrow = dtypes.bits(dtype) < 32 and not dtypes.is_float(dtype) and kind not in _TESTS
        return (f"{c_type(dtype)}({text})", _ATOM) if is_narrow else (text, precedence)

    def operator(self, expr: Expr, dtype: str) -> tuple[str, int]:
        kind = type(expr)
        if kind in (ir.Not, ir.BitwiseNot):
            return ("!" if dtype == "bool" else "~") + self.expr(expr.a, _UNARY), _UNARY
        if kind not in walk.BINARY:
            raise UnsupportedError(f"TVM's {kind.__name__} expressions are not supported in kernels", self.location)
        divisor = ir.static(expr.b) if kind in (ir.FloorDiv, ir.FloorMod) else None
        if divisor is not None and divisor > 0 and divisor & (divisor - 1) == 0:
            a, shift, mask = self.expr(expr.a, _UNARY), divisor.bit_length() - 1, _literal(divisor - 1, dtype)
            return (f"{a} >> {shift}", 8) if kind is ir.FloorDiv else (f"{a} & {mask}", 5)
        if kind in _FUNCTIONS:
            return f"tl::{_FUNCTIONS[kind]}({self.expr(expr.a)}, {self.expr(expr.b)})", _ATOM
        symbol, precedence = _INFIX[kind]
        if symbol in ("&", "|", "^", "<<", ">>"):
            return f"{self.expr(expr.a, _UNARY)} {symbol} {self.expr(expr.b, _UNARY)}", precedence
        return f"{self.expr(expr.a, precedence)} {symbol} {self.expr(expr.b, precedence + 1)}", precedence

    def call(self, expr: Expr, dtype: str) -> tuple[str, int]:
        name, attrs, args = ir.call_name(expr), ir.call_attrs(expr), walk.operands(expr)
        template = list(attrs.get("template", ()))
        if name == "address" and _is_packed(args[0].source):
            return f"{self.buffer(args[0].source)} + ({self.expr(args[0].indices[0], _UNARY)} >> 1)", 9
        if name == "address":
            steps = walk.operands(args[0].indices[0]) if attrs.get("in_two_steps") else args[0].indices
            return " + ".join([self.buffer(args[0].source), *(self.expr(step, 10) for step in steps)]), 9
        if name in EXTERN_CALLS:
            text = f"{args[0].value}({', '.join(map(self.foreign_argument, args[1:]))})"
            return text if dtype in ("", "void", "handle") else f"tl::from_foreign<{c_type(dtype)}>({text})", _ATOM
        if name == "combiner_operand":
            return f"tl_operands[{int(args[0])}]", _ATOM
        if name == "pointer_value":
            return f"{c_type(dtype)}(tl::plain_pointer({self.expr(args[0])}))", _ATOM
        if name == "tensor_map":
            item = attrs["map"]
            if item.key not in self.maps:
                self.maps[item.key] = item, self.names.fresh(f"{item.tensor.name}_map")
            return self.maps[item.key][1], _ATOM
        if name == "bind_tensor":
            tensor = self.kernel.views.get(target := args[0].args[0].source, target)
            return f"{self.names[tensor]} = tl::tensor_at<{c_type(ir.dtype_of(tensor))}>({self.expr(args[1])})", 0
        if name in ("atomic", "ordered_atomic"):
            name, template = f"atomic_{attrs['operator']}", [_ORDERS[attrs["order"]]]
        elif name == "move":
            template = [attrs["count"] * dtypes.bits(ir.dtype_of(args[0].args[0].source)) // 8]
            args = args[: 2 if ir.static(args[2]) == 1 else 3]
            if attrs.get("adds"):
                name, template = "add_vector", [attrs["count"]]
            elif attrs.get("in_ptx"):
                name = "store_words"
            elif attrs.get("is_async"):
                name, template = "move_async", [*template, True] if attrs.get("in_l1") else template
        elif name == "reinterpret":
            template = [dtype]
        name = _OTHER_SPELLINGS.get(name, name)
        signature = ", ".join(c_type(item) if isinstance(item, str) else str(item).lower() for item in template)
        if "rounding" in attrs:
            template = [*template, attrs["rounding"]]
            signature += f"{', ' if signature else ''}tl::Rounding::{attrs['rounding']}"
        self.called[name, signature] = tuple(template)
        return f"tl::{name}{f'<{signature}>' if template else ''}({', '.join(map(self.expr, args))})", _ATOM

    def foreign_argument(self, expr: Expr) -> str:
        text = self.expr(expr)
        if ir.call_name(expr) == "address":
            may_write = ir.call_attrs(expr)["mode"] != "r"
            return f"tl::to_foreign(tl::plain_pointer({f'tl::hand_over({text})' if may_write else text}))"
        dtype = "handle" if type(expr) is ir.StringImm else ir.dtype_of(expr)
        # The simulator must see an integer that may be an address.
        return f"tl::to_foreign({text})" if dtypes.is_narrow_float(dtype) or dtype in ("int64", "uint64") else text


def _uses_shared_memory(stmt: Stmt) -> bool:
    effects = effects_of(stmt)
    return effects.has(ir.Effect.MBARRIER) or any(ir.space_of(item.buffer) == ir.SHARED for item in effects.accesses)


def _is_packed(buffer: Buffer) -> bool:
    return dtypes.bits(ir.dtype_of(buffer)) == 4


def _literal(value: Any, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if dtypes.is_integer(dtype):
        value = int(value)
        if dtype == "int32" and value > -(2**31):
            return str(value)
        digits = f"{value + 1}ll - 1" if value == -(2**63) else f"{value}{'ull' if value >= 2**63 else ''}"
        return f"{value}u" if dtype == "uint32" else f"{c_type(dtype)}({digits})"
    if dtype in ("float32", "float64") and math.isfinite(value):
        return repr(float(value)) if dtype == "float64" else f"{np.float32(value)!s}f"
    bits = np.array(value).astype(dtypes.numpy_type(dtype)).view(f"uint{8 * dtypes.size(dtype)}")
    return f"tl::from_bits<{c_type(dtype)}>({int(bits):#x} /* {value:g} */)"
