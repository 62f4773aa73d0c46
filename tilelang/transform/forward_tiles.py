"""Keep a tile in registers when the program only passes it through shared memory."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable

from tilelang.config import PassConfigKey
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.effects import effects_of, own_effects
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.nodes import Buffer, Stmt
from tilelang.transform.context import Context

SCAN_REGISTERS = 64


def keep_scans_in_registers(kernel: Kernel, context: Context) -> None:
    """A shared buffer that is only copied whole and scanned becomes a fragment."""
    if context.on(PassConfigKey.TL_DISABLE_TILE_FORWARDING):
        return
    scanned: set[Buffer] = set()
    others = set(effects_of(ir.seq(filter(Group.match, walk.substatements(kernel.body)))).touched)
    for stmt in walk.substatements(kernel.body):
        op = ops.tile_op(stmt)
        for access in own_effects(stmt).accesses:
            if not (isinstance(op, ops.Scan) or _plain_copy(stmt)) or not (access.region and access.region.is_whole):
                others.add(access.buffer)
            elif isinstance(op, ops.Scan) and ir.space_of(access.buffer) == ir.SHARED:
                scanned.add(access.buffer)
    for buffer in [buffer for buffer in kernel.buffers if buffer in scanned - others]:
        if not _is_special(kernel, buffer) and math.prod(ir.shape_of(buffer)) <= SCAN_REGISTERS * kernel.threads:
            kernel.replace_by_fragment(buffer)


def _plain_copy(stmt: Stmt) -> ops.Copy | None:
    op = ops.tile_op(stmt)
    return op if isinstance(op, ops.Copy) and not (op.per_thread or op.atomic or op.is_async) else None


def _is_special(kernel: Kernel, buffer: Buffer) -> bool:
    """Whether the buffer has a second name, or a value of its own for what lies outside a tensor."""
    return kernel.has_views(buffer) or buffer in kernel.safe_values


def forward_copies(kernel: Kernel, replacement: Callable[[ops.Copy, Buffer], Stmt | None]) -> None:
    """Join `a -> shared; shared -> b` into `a -> b` where nothing else reads what shared memory held.

    `replacement` is given the joined copy and the shared buffer, and returns what takes the place of both copies.
    """

    def joined(first: Stmt, second: Stmt) -> tuple[Buffer, Stmt] | None:
        """The shared buffer, and the copy that passes it by."""
        a, b = _plain_copy(first), _plain_copy(second)
        if a is None or b is None or not a.dst.buffer.same_as(b.src.buffer):
            return None
        if a.dst.space != ir.SHARED or not (a.dst.is_whole and b.src.is_whole) or _is_special(kernel, a.dst.buffer):
            return None
        if a.dst.dtype not in (a.src.dtype, b.dst.dtype) or not ir.same((a.shape, b.shape), (a.dst.shape, b.src.shape)):
            return None
        tile = "src" if a.src.space == ir.FRAGMENT else "dst"
        merged = b.replace(src=a.src, tile=tile, disable_tma=a.disable_tma or b.disable_tma)
        is_padded = tile == "dst" and b.dst.buffer in kernel.safe_values  # Only a load straight into it would be.
        is_direct = {a.src.space, b.dst.space} == {ir.FRAGMENT, ir.GLOBAL} and not is_padded
        new = replacement(merged, a.dst.buffer) if is_direct else None
        return new and (a.dst.buffer, new)

    pairs = (pair for block in walk.find(kernel.body, ir.SeqStmt) for pair in itertools.pairwise(walk.children(block)))
    paired = Counter(staging for staging, _ in filter(None, itertools.starmap(joined, pairs)))
    if not paired:
        return
    reads = Counter(access.buffer for access in effects_of(kernel.body).accesses if not access.is_write)

    def join(items: list[Stmt], is_top: bool = False) -> list[Stmt]:
        result: list[Stmt] = []
        for place, stmt in enumerate(items):
            staging, merged = (result and joined(result[-1], stmt)) or (None, None)
            is_dead = merged and is_top and staging not in effects_of(ir.seq(items[place + 1 :])).reads
            if merged and (is_dead or paired[staging] == reads[staging]):
                result[-1] = merged
            else:
                result.append(stmt)
        return result

    kernel.body = ir.seq(join(ir.statements(walk.rewrite_blocks(kernel.body, join)), True))
