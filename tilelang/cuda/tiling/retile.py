"""Give a gemm the tile, threads and stages that suit its sizes, and split its sum if there are too few tiles.

Needs tile operations as the program wrote them. A split sum takes two launches, with a workspace between them. The
second adds the parts in a fixed order, so that the result is the same at each call:

    block x:  acc = 0                   block (x, part):  acc = 0
              for k: acc += ...   ->                      for k in its part: acc += ...
              C[x] = f(acc)                               parts[part, x] = acc
                                        block x:  C[x] = f(0 + parts[0, x] + parts[1, x])
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

from tilelang.config import PassConfigKey
from tilelang.cuda.arch import WARP_GROUP
from tilelang.cuda.lowering import device
from tilelang.cuda.tiling.gemm_costs import Product, Tiling, cycles, tilings
from tilelang.cuda.tiling.gemm_loop import GemmLoop
from tilelang.ir import nodes as ir
from tilelang.ir import ops, walk
from tilelang.ir.kernel import Kernel
from tilelang.ir.nest import is_parallel, parallel
from tilelang.ir.nodes import Buffer, Expr, Stmt
from tilelang.ir.region import Region
from tilelang.transform.allocation import round_up
from tilelang.transform.context import Context
from tilelang.transform.tile_axes import Axis, TileAxes, resize, resizing_obstacle, with_indices_inlined

# The estimate is rough, so the program's own choice stays unless another is clearly better.
_CLEAR_RATIO, _CLEAR_CYCLES = 0.93, 1500
_LEAST_DEPTH = 512  # With less, the epilogue decides, of which the estimate knows little.
_SUMMING_TILE = 4, 128
_SMALL_TILE, _SMALL_BLOCKS = 64 * 64, 3
_MOST_PARTS, _LEAST_PART = 8, 2048
_SWITCHES = (
    PassConfigKey.TL_DISABLE_RETILING, PassConfigKey.TL_DISABLE_WGMMA, PassConfigKey.TL_DISABLE_TMA_LOWER,
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED, PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC,
)  # fmt: skip


def retile(func: ir.PrimFunc, context: Context) -> ir.PrimFunc:
    if not context.machine.has_wgmma or any(map(context.on, _SWITCHES)):
        return func
    is_usual = context.may_add_workspace and Kernel.match(func.body) is not None
    may_split = is_usual and not context.on(PassConfigKey.TL_DISABLE_SPLIT_K)
    workspaces: list[Buffer] = []

    def visit(stmt: Stmt) -> Any:
        kernel = Kernel.match(stmt)
        if kernel is None:
            return None
        return [item.to_stmt() for item in _retiled(kernel, context, may_split, workspaces)] or stmt

    body = walk.rewrite_statements(func.body, visit)
    return context.add_workspace(workspaces[0], body) if workspaces else func.with_body(body)


def choose_tiling(product: Product, written: Tiling, context: Context) -> Tiling:
    def cost(tiling: Tiling) -> float:
        return cycles(product, tiling, context.machine)

    best = min(tilings(product, context.machine), key=cost, default=written)
    is_clear = cost(best) < min(_CLEAR_RATIO * cost(written), cost(written) - _CLEAR_CYCLES)
    return best if is_clear and product.depth.length >= _LEAST_DEPTH else written


def choose_parts(found: GemmLoop, product: Product, context: Context) -> int:
    """For a loop that the estimate does not describe: enough blocks for every multiprocessor, if the sum is long.

    One warp group that also computes its operands leaves most issue slots idle, so several should be resident.
    """
    written, computes = found.tiling, any(map(is_parallel, found.fills.values()))
    is_small = computes and written.threads <= WARP_GROUP and written.rows * written.columns <= _SMALL_TILE
    wanted = context.machine.multiprocessors * (_SMALL_BLOCKS if is_small else 1) // product.tiles(written)
    most = min(wanted, _MOST_PARTS, product.depth.length // _LEAST_PART)
    return max((parts for parts in range(2, most + 1) if product.steps(written) % parts == 0), default=1)


def _retiled(kernel: Kernel, context: Context, may_split: bool, workspaces: list[Buffer]) -> list[Kernel]:
    """The launches that take the kernel's place; none if it stays."""
    if not ops.find(kernel.body, ops.Gemm):
        return []
    kernel.body = with_indices_inlined(kernel.body)
    found = GemmLoop.match(kernel)
    if found is None:
        return []
    if obstacle := resizing_obstacle(kernel) or found.obstacle():
        context.decline(found.loop.span, "tiles as written", obstacle)
        return []
    written, is_plain = found.tiling, found.is_plain(context)
    product = found.product(not context.on(PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS), may_split, is_plain)
    if is_plain:
        tiling = choose_tiling(product, written, context)
    else:
        tiling = dataclasses.replace(written, parts=choose_parts(found, product, context) if product.may_split else 1)
    if tiling == written:
        return []
    if dataclasses.replace(tiling, parts=1) != written:
        context.decide(found.loop.span, f"tiles of {tiling}, for the program's {written}")
    if tiling.parts == 1:
        return [_with_tiling(kernel, product, tiling, 0)]
    context.decide(found.loop.span, f"{tiling.parts} blocks share each sum, and a second launch adds their parts")
    # Its rows are whole vectors, and its planes are by gemm, part and batch.
    shape = product.gemms * tiling.parts * product.batch, product.rows.length, round_up(product.columns.length, 8)
    workspaces.append(ir.new_buffer("parts", shape, "float32", ir.GLOBAL))
    splitter = _Splitter(found, product, tiling, workspaces[0])
    multiplying, summing = splitter.multiplying(), splitter.summing()
    if not context.on(PassConfigKey.TL_DISABLE_DEPENDENT_LAUNCH):
        summing.body = ir.seq(device("await_previous_grid", span=found.loop.span), summing.body)
    return [multiplying, summing]


def _resize_grid(kernel: Kernel, axes: TileAxes, axis: Axis, size: int, count: int) -> dict[Buffer, Buffer]:
    kernel.grid = tuple((dict(zip(kernel.block_vars, kernel.grid, strict=True)) | {axis.step: count}).values())
    return resize(axes, axis, size, axis.step)


def _matched(kernel: Kernel) -> GemmLoop:
    found = GemmLoop.match(kernel)
    assert found is not None
    return found


def _with_tiling(kernel: Kernel, product: Product, tiling: Tiling, part: Expr) -> Kernel:
    is_new = dataclasses.replace(tiling, parts=1) != _matched(kernel).tiling
    for dim, (extent, size) in enumerate([(product.rows, tiling.rows), (product.columns, tiling.columns)]):
        # Resizing one side simplifies indices, after which the other may look free though it was not planned as such.
        if size != (found := _matched(kernel)).gemms[0].mnk[dim] and (axis := found.result_axis(dim)):
            _resize_grid(kernel, found.axes, axis, size, extent.count(size))
    steps = product.steps(tiling)
    if tiling.depth != (found := _matched(kernel)).gemms[0].mnk[2] and (axis := found.depth_axis()):
        resize(found.axes, axis, tiling.depth, axis.step)
    loop = _matched(kernel).loop
    body = walk.substitute(loop.body, {loop.loop_var: part * steps + loop.loop_var} if tiling.parts > 1 else {})
    body = ops.rewrite(body, ops.Gemm, lambda gemm: gemm.replace(policy=0).to_stmt()) if is_new else body
    new = ir.loop(loop.loop_var, steps, body, loop.kind, loop.span, **ir.attrs_of(loop) | {"num_stages": tiling.stages})
    kernel.body = walk.rewrite_statements(kernel.body, {loop: new}.get)
    kernel.threads, kernel.keeps_registers = tiling.threads, False
    return kernel


class _Splitter:
    def __init__(self, found: GemmLoop, product: Product, tiling: Tiling, workspace: Buffer) -> None:
        self.found, self.product, self.tiling, self.workspace = found, product, tiling, workspace
        self.steps: list[Expr] = [axis.step for axis in map(found.result_axis, (0, 1)) if axis]
        grid = zip(found.kernel.block_vars, found.kernel.grid, strict=True)
        self.others = {var: count for var, count in grid if var not in set(self.steps)}

    def window(self, number: int, part: Expr) -> Region:
        """Where a block's part of its gemm `number` goes."""
        indices, counts = [number, part, *self.others], [self.product.gemms, self.tiling.parts, *self.others.values()]
        shape = self.found.gemms[0].mnk[:2]
        origin = (step * size for step, size in zip(self.steps, shape, strict=True))
        return Region(self.workspace, (ir.flatten(indices, counts), *origin), (1, *shape))

    def multiplying(self) -> Kernel:
        found, part, span = self.found, ir.variable("part"), self.found.loop.span
        kernel, sums = found.kernel.copy(), [gemm.c for gemm in found.gemms]
        clears = [ops.Fill(c, ir.const(0, c.dtype), span=span).to_stmt() for c in sums]
        stores = [ops.Copy(c, self.window(number, part), span=span).to_stmt() for number, c in enumerate(sums)]
        kernel.body = ir.seq(found.scalars(), clears, found.loop, stores)
        kernel.drop_unused_buffers()
        _with_tiling(kernel, self.product, self.tiling, part)
        # The third axis of the grid counts the parts, and then whatever it counted before.
        grid, last = dict(zip(kernel.block_vars, kernel.grid, strict=True)), ir.variable("plane")
        first = [var for var in grid if var not in self.others]
        rest = ir.unflatten(last, [*self.others.values(), self.tiling.parts])
        kernel.body = walk.substitute(kernel.body, dict(zip([*self.others, part], rest, strict=True)))
        kernel.block_vars = (*first, last)
        kernel.grid = (*(grid[var] for var in first), self.product.batch * self.tiling.parts)
        return _with_own_variables(kernel)

    def summing(self) -> Kernel:
        found, span = self.found, self.found.loop.span
        kernel = dataclasses.replace(found.kernel.copy(), threads=WARP_GROUP, panel=None, keeps_registers=False)

        def adding(number: int, c: Region) -> Stmt:
            def add(*at: Expr) -> Stmt:
                parts = (self.window(number, part).load(at) for part in range(self.tiling.parts))
                return ir.store(c.buffer, at, functools.reduce(ir.Add, parts, c.load(at)), span)

            return parallel(c.shape, add, span)

        adds = [adding(number, gemm.c) for number, gemm in enumerate(found.gemms)]
        kernel.body = walk.rewrite_statements(kernel.body, {found.loop: adds}.get)
        kernel.drop_unused_buffers()
        sums = found.gemms[0].c.buffer
        # Shared tiles are only known to fit at the size that the program gave them.
        has_shared = any(ir.space_of(buffer) == ir.SHARED for buffer in kernel.buffers)
        sizes = list(map(min, _SUMMING_TILE, ir.shape_of(sums)) if has_shared else _SUMMING_TILE)
        for dim, extent in enumerate((self.product.rows, self.product.columns)):
            size = sizes[dim] if extent.takes(sizes[dim]) else math.gcd(sizes[dim], extent.length)
            axes = TileAxes(kernel)
            if size > 1 and (axis := axes.along(sums, dim, self.steps[dim])):
                sums = _resize_grid(kernel, axes, axis, size, extent.count(size))[sums]
        return kernel


def _with_own_variables(kernel: Kernel) -> Kernel:
    """So that it can stand beside the kernel that it was copied from."""
    fresh = {var: ir.variable(var.name, ir.dtype_of(var)) for var in (*kernel.block_vars, kernel.thread_var)}
    kernel.body = walk.substitute(walk.with_fresh_variables(kernel.body), fresh)
    *block_vars, kernel.thread_var = fresh.values()
    kernel.block_vars = tuple(block_vars)
    return kernel
