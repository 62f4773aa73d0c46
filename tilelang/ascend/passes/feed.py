"""Give each operand of a gemm a tile in L1, and fill it.

The cube loads an operand itself if the program only copies it from tensors. There is then one such tile for each way
that gemms slice or transpose it. Any other operand lives in UB, and the vector cores send it after each change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tilelang.ascend import hardware, tiles
from tilelang.ascend.context import Context, refusal
from tilelang.ascend.ops import AscendCopy, CubeGemm, Send
from tilelang.ascend.passes.control import body_of, is_control, leaves, with_body
from tilelang.ascend.passes.cube import can_load, within_reach
from tilelang.ascend.passes.operands import check_types, is_slice_along_k
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import parallel
from tilelang.ir.nodes import Buffer, Expr, Span, Stmt
from tilelang.ir.region import Region
from tilelang.transform.allocation import round_up
from tilelang.transform.forward_tiles import forward_copies

_Pending = tuple[Region, list[Stmt]]
"""An operand in UB, and the statements that send it."""


def feed_operands(kernel: Kernel, context: Context) -> None:
    if not _gemms(kernel):
        return
    kernel.body = walk.rewrite_statements(kernel.body, lambda stmt: _with_tiles(kernel, stmt))
    gemms = _gemms(kernel)
    operands = {region.buffer for op in gemms for region in (op.a, op.b, *op.scales)}
    accumulators = {op.c.buffer for op in gemms}
    copies = (op for op in map(ops.tile_op, leaves(kernel.body)) if isinstance(op, AscendCopy))
    # A joined copy keeps only the options of its second half.
    if not any(op.transpose or op.pad is not None for op in copies):
        forward_copies(
            kernel,
            lambda copy, _: copy.to_stmt() if copy.src.buffer in accumulators or copy.dst.buffer in operands else None,
        )
    feeder = _Feeder(kernel, context)
    body, pending = feeder.block(ir.statements(kernel.body))
    kernel.body = feeder.with_loads(ir.seq([statements for _, statements in pending], body))


def _gemms(kernel: Kernel) -> list[CubeGemm]:
    return [op for op in map(ops.tile_op, leaves(kernel.body)) if isinstance(op, CubeGemm)]


def _with_tiles(kernel: Kernel, stmt: Stmt) -> Any:
    """A gemm whose operands are tensors, with a tile for each."""
    op, loads = ops.tile_op(stmt), []
    if not isinstance(op, CubeGemm):
        return None
    check_types(op)
    for name in ("a", "b", "sfa", "sfb"):
        region = getattr(op, name)
        if region is not None and region.space == ir.GLOBAL:
            shape = op.matrix_shape(region)
            tile = Region.whole(kernel.allocate(f"{region.buffer.name}_tile", shape, region.dtype, ir.SHARED))
            pad = tiles.safe_value(kernel, region, tile)
            loads.append(AscendCopy(region, tile, "dst", pad=pad, span=op.span).to_stmt())
            op = op.replace(**{name: tile})
    return [*loads, op.to_stmt()]


class _Feeder:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context, self.facts = kernel, context, kernel.facts()
        self.writers: dict[Buffer, list[Stmt]] = defaultdict(list)
        for leaf in leaves(kernel.body):
            for buffer in effects_of(leaf).writes:
                self.writers[buffer].append(leaf)
        self.twins: dict[Buffer, dict[Any, tuple[Region, Buffer]]] = defaultdict(dict)
        """For each tile that the cube loads, the parts of it that gemms take, and their tiles in L1."""
        self.pinned, self.can_reach = self.pinned_tiles(), within_reach(kernel)

    def pinned_tiles(self) -> set[Buffer]:
        """Those that only the cube can hold: scales, FP4, and the tiles of L0 with their sources."""
        pinned: set[Buffer] = set()
        for op in _gemms(self.kernel):
            pinned.update(region.buffer for region in op.scales)
            for region in (op.a, op.b):
                space = hardware.CUBE_SCOPES.get(ir.scope_of(region.buffer))
                if space in (hardware.L0A, hardware.L0B):
                    copies = (ops.tile_op(stmt) for stmt in self.writers[region.buffer])
                    pinned.update(
                        op.src.buffer for op in copies if isinstance(op, AscendCopy) and op.src.space != ir.GLOBAL
                    )
                if space in (hardware.L0A, hardware.L0B) or region.dtype == hardware.FP4:
                    pinned.add(region.buffer)
        for leaf in leaves(self.kernel.body):
            copy = ops.tile_op(leaf)
            is_load = (
                isinstance(copy, AscendCopy)
                and copy.dst.buffer in pinned
                and not copy.atomic
                and (copy.src.space == ir.GLOBAL or copy.src.buffer in pinned)
            )
            for buffer in self.kernel.storages(effects_of(leaf).touched) & self.kernel.storages(pinned):
                if self.kernel.has_views(buffer) or not (is_load or isinstance(copy, CubeGemm)):
                    message = (
                        f"Only the cube can hold `{buffer.name}`, so only T.copy from a tensor or from L1 can fill it"
                    )
                    raise refusal(message, leaf, "Store it in a T.alloc_global workspace from an earlier T.Kernel.")
        return pinned

    def block(self, items: list[Stmt]) -> tuple[list[Stmt], list[_Pending]]:
        """The new statements, and the sends that could stand before all of them."""
        result: list[Stmt] = []
        early: list[_Pending] = []
        for item in items:
            op, pending = ops.tile_op(item), list[_Pending]()
            if is_control(item):
                body, inner = self.block(body_of(item))
                stays = [self.must_follow(item, region) or bool(_variables(region)) for region, _ in inner]
                pending = [entry for entry, is_inside in zip(inner, stays, strict=True) if not is_inside]
                item = with_body(
                    item, [[entry[1] for entry, is_inside in zip(inner, stays, strict=True) if is_inside], body]
                )
            elif isinstance(op, CubeGemm):
                a, transpose_a = self.operand(op.a, op.transpose_a, pending, item)
                b, k_first = self.operand(op.b, not op.transpose_b, pending, item)
                item = op.replace(a=a, b=b, transpose_a=transpose_a, transpose_b=not k_first).to_stmt()
            for region, statements in pending:
                places = (place for place in reversed(range(len(result))) if self.must_follow(result[place], region))
                if (place := next(places, None)) is None:
                    early.append((region, statements))
                else:
                    result[place + 1 : place + 1] = statements
            result.append(item)
        return result, early

    def must_follow(self, stmt: Stmt, region: Region) -> bool:
        if type(stmt) is ir.Bind:
            return stmt.var in _variables(region)
        is_computed = not all(walk.is_pure(ir.as_expr(start)) for start in region.starts)
        return is_computed or self.kernel.storage(region.buffer) in self.kernel.storages(effects_of(stmt).writes)

    def operand(self, region: Region, k_first: bool, pending: list[_Pending], gemm: Stmt) -> tuple[Region, bool]:
        """The region of L1 that stands for an operand, and whether K is its first dim."""
        buffer, span, can_follow = region.buffer, gemm.span, self.can_reach(gemm)
        if buffer in self.pinned:
            return region, k_first
        copies = [ops.tile_op(stmt) if self.can_reach(stmt) else None for stmt in self.writers[buffer]]
        loads = [op for op in copies if isinstance(op, AscendCopy) and can_load(op, self.facts, k_first)]
        if len(loads) == len(copies) and can_follow and not self.kernel.has_views(buffer):
            if is_slice_along_k(self.facts, region, k_first):
                return Region(self.twin(Region.whole(buffer), k_first), region.starts, region.extents), k_first
            is_fixed = len(region.extents) == len(region.axes) == 2 and not (region.steps or _variables(region))
            if is_fixed and all(ir.same(op.src.shape, op.dst.shape[:: -1 if op.transpose else 1]) for op in loads):
                return Region.whole(self.twin(region, k_first)), k_first
        return self.sent(region, k_first, pending, span), False

    def twin(self, part: Region, k_first: bool) -> Buffer:
        buffer, key = part.buffer, (k_first, *part.starts, *part.extents)
        if key not in self.twins[buffer]:
            twin = self.kernel.allocate(buffer.name, part.extents, part.dtype, ir.SHARED)
            self.kernel.declared_at[twin] = self.kernel.declared_at.get(buffer)
            self.twins[buffer][key] = part, twin
        return self.twins[buffer][key][1]

    def with_loads(self, body: Stmt) -> Stmt:
        """Each load fills the twins, and the tile itself if the vector cores read that."""
        read = effects_of(body).reads

        def visit(stmt: Stmt) -> Any:
            op = ops.tile_op(stmt)
            if not isinstance(op, AscendCopy) or not self.twins.get(op.dst.buffer):
                return None
            loads = [_load_of(op, part, twin).to_stmt() for part, twin in self.twins[op.dst.buffer].values()]
            return [*loads, stmt] if op.dst.buffer in read else loads

        return walk.rewrite_statements(body, visit)

    def sent(self, region: Region, k_first: bool, pending: list[_Pending], span: Span) -> Region:
        """An L1 tile with K last, which a send fills. Its source has whole fractals, padded with zeros."""
        kernel, name, order = self.kernel, region.buffer.name, -1 if k_first else 1
        rows, depth = ops.Gemm.matrix_shape(region, k_first)
        padded = (
            round_up(rows, hardware.FRACTAL_ROWS),
            round_up(depth, hardware.per_block(region.dtype)),
        )
        source, statements = region, []
        if k_first or not region.is_whole or region.extents != padded or kernel.has_views(region.buffer):
            source = tiles.temporary(kernel, f"{name}_rows", padded, region.dtype)

            def arrange(*at: Expr) -> Stmt:
                exists = ir.all_of(
                    index < size for index, size, whole in zip(at, (rows, depth), padded, strict=True) if size < whole
                )
                value = region.load(at[::order], ops.Gemm.matrix_axes(region))
                return ir.store(source.buffer, at, ir.choose(exists, value, ir.const(0, region.dtype)), span)

            statements.append(parallel(padded, arrange, span))
        target = Region.whole(kernel.allocate(f"{name}_l1", padded, region.dtype, ir.SHARED))
        pending.append((region, [*statements, Send(source, target, span=span).to_stmt()]))
        self.context.decide(span, f"`{name}` is made in UB, and the vector cores send it to L1")
        return target


def _variables(region: Region) -> set[Expr]:
    return walk.variables(*map(ir.as_expr, region.starts))


def _load_of(op: AscendCopy, part: Region, twin: Buffer) -> AscendCopy:
    if part.is_whole:
        return op.replace(dst=Region(twin, op.dst.starts, op.dst.extents))
    order, extents = -1 if op.transpose else 1, list(op.src.extents)
    sizes: Sequence[Expr] = part.extents[::order]
    for dim, size in zip(op.src.axes, sizes, strict=True):
        extents[dim] = size
    source = Region(op.src.buffer, tuple(op.src.indices(part.starts[::order])), tuple(extents))
    return op.replace(src=source, dst=Region.whole(twin))
