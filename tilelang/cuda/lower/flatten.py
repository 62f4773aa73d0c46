"""Turn indices into offsets. This is the one place where an element gets its address."""

from __future__ import annotations

from tilelang.cuda.arch import WARP
from tilelang.cuda.codegen.c_arithmetic import CArithmetic
from tilelang.cuda.lower.index_checks import with_check, without_check
from tilelang.cuda.lower.vectorize import MOVE
from tilelang.cuda.memory.shared_memory import stage_bytes
from tilelang.ir import dtypes, walk
from tilelang.ir import nodes as ir
from tilelang.ir.effects import effects_of
from tilelang.ir.facts import FactsRewriter, is_index
from tilelang.ir.kernel import SLOT, Kernel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.layout import SharedLayout
from tilelang.transform.context import Context

_MAX_CHOICES = 8


def flatten_buffers(kernel: Kernel, context: Context) -> None:
    """Afterwards every access goes through a one-dim view, and index arithmetic is simplified."""
    kernel.body = _Flattener(kernel).rewrite(kernel.body)


def panel_address(buffer: Buffer, indices: list[Expr], mode: str) -> Expr:
    """The address that the copy engine and the tensor cores take: they apply the swizzle themselves."""
    return ir.call("address", [ir.load(buffer, indices)], "handle", mode=mode, unswizzled=True)


class _Flattener(FactsRewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.facts())
        self.kernel = kernel
        self.arithmetic = CArithmetic(self.facts)
        self.flat: dict[Buffer, Buffer] = {}
        self.slots: dict[Buffer, Expr] = {}
        self.unrolled: set[Expr] = set()
        stores = (stmt.buffer for stmt in walk.find(kernel.body, ir.BufferStore))
        self.updated = kernel.storages(effects_of(kernel.body).reads) - kernel.storages(stores)
        """What is read, and is stored only by whole vectors if at all."""

    def rewrite(self, stmt: Stmt) -> Stmt:
        if ir.is_scope(stmt, SLOT):
            outer, self.slots = self.slots, self.slots | {stmt.node: stmt.value}
            body = self.rewrite(stmt.body)
            self.slots = outer
            return body
        if type(stmt) is ir.BufferStore:
            target = self.element(stmt.buffer, list(stmt.indices))
            return ir.store(target.source, target.indices, self.expression(stmt.value), stmt.span)
        if type(stmt) is ir.For and stmt.kind == ir.ForKind.UNROLLED:
            self.unrolled.add(stmt.loop_var)
        if ir.call_name(stmt) == MOVE:
            return self.chosen(self.spelled(walk.map_own_expressions(stmt, self.expression)))
        # A block may shrink to one statement, which is flat by then.
        inner = self.descend(stmt)
        return inner if type(stmt) is ir.SeqStmt else walk.map_own_expressions(inner, self.expression)

    def spelled(self, move: Stmt) -> Stmt:
        """The CUDA compiler may split a plain vector store, but no load of the tensor can pass one in PTX."""
        to, source = (pointer.args[0].source for pointer in move.value.args[:2])
        attrs, is_masked = ir.call_attrs(move.value), ir.static(move.value.args[2]) != 1
        is_store = (ir.space_of(to), ir.space_of(source)) == (ir.GLOBAL, ir.LOCAL) and not is_masked
        is_wide = attrs["count"] * dtypes.bits(ir.dtype_of(to)) >= 64
        if not (is_store and is_wide) or self.kernel.storage(to) in self.updated:
            return move
        return ir.invoke(MOVE, *move.value.args, span=move.span, **attrs, in_ptx=True)

    def chosen(self, move: Stmt) -> Stmt:
        """A move from a run-time place in a small array chooses among values, so the array can stay in registers."""
        to, source, condition = move.value.args[:3]
        array, offset, attrs = source.args[0].source, source.args[0].indices[0], ir.call_attrs(move.value)
        is_constant = walk.is_pure(offset) and walk.variables(offset) <= self.unrolled
        if ir.space_of(array) != ir.LOCAL or is_constant or ir.static(condition) != 1 or attrs.get("adds"):
            return move
        size, owner = attrs["count"] * dtypes.bits(ir.dtype_of(array)) // 8, self.kernel.views.get(array, array)
        choices, rest = divmod(ir.bits_of(owner) // 8, size)
        if rest or choices > _MAX_CHOICES:
            return move
        operands = [to, ir.address(ir.load(array, [0]), "r"), ir.cast(offset // attrs["count"], "int32")]
        return ir.invoke("move_chosen", *operands, template=(size, choices), span=move.span)

    def chosen_element(self, load: Expr) -> Expr:
        """The same for the register that each thread takes of a result which all hold."""
        array, offset = load.source, load.indices[0]
        if ir.space_of(array) != ir.LOCAL or array in self.kernel.views or not is_index(offset):
            return load
        count = ir.shape_of(array)[0]
        is_word = dtypes.bits(ir.dtype_of(array)) in (16, 32, 64) and dtypes.lanes(ir.dtype_of(array)) == 1
        if walk.variables(offset) != {self.kernel.thread_var} or count > WARP or not is_word:
            return load
        return ir.call("chosen", [ir.address(ir.load(array, [0]), "r"), offset], ir.dtype_of(array), template=(count,))

    def expression(self, expr: Expr) -> Expr:
        if type(expr) is ir.TensorLoad:
            return self.chosen_element(self.element(expr.source, list(expr.indices)))
        if ir.call_name(expr) == "address":
            load, is_swizzled = expr.args[0], not ir.call_attrs(expr).get("unswizzled")
            return walk.with_operands(expr, [self.element(load.source, list(load.indices), is_swizzled)])
        return self.arithmetic.rewritten(expr, self.expression)

    def element(self, buffer: Buffer, indices: list[Expr], swizzled: bool = True) -> Expr:
        indices, check = without_check(indices)
        layout, shape, strides = self.kernel.layouts.get(buffer), ir.shape_of(buffer), ir.strides_of(buffer)
        if isinstance(layout, SharedLayout):
            indices = [ir.cast(index, "int32") for index in indices]
            offset = layout.offset(indices) if swizzled else layout.unswizzled_offset(indices)
        else:
            terms, bounds = zip(shape, strides, strict=True), self.facts.bounds
            reach = sum(bounds(extent)[1] * max(map(abs, bounds(stride))) for extent, stride in terms)
            is_one_row = len(shape) == 1 and ir.static(strides[0]) == 1 and ir.dtype_of(shape[0]) == "int32"
            dtype = "int32" if reach < 2**31 or is_one_row else "int64"
            indices = [ir.cast(at, dtype) for at in indices]
            if dtype == "int64" and not all(is_index(ir.as_expr(at)) for at in indices):
                # Widened term by term, an unrolled loop's constants become part of the instruction.
                indices = [self.facts.simplify(at) if is_index(ir.as_expr(at)) else at for at in indices]
            offset = sum(ir.cast(at, dtype) * ir.cast(step, dtype) for at, step in zip(indices, strides, strict=True))
        if buffer in self.slots:
            offset += self.slots[buffer] * (stage_bytes(self.kernel, buffer) * 8 // dtypes.bits(ir.dtype_of(buffer)))
        if len(shape) != 1 and buffer not in self.flat:
            self.flat[buffer] = ir.new_buffer(buffer.name, [1], ir.dtype_of(buffer), ir.scope_of(buffer))
            self.kernel.views[self.flat[buffer]] = self.kernel.views.get(buffer, buffer)
        offset = with_check(self.expression(ir.as_expr(offset)), [*map(self.expression, check)])
        return ir.load(self.flat.get(buffer, buffer), [offset])
