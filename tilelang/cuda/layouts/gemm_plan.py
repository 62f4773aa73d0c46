"""Choose a gemm's tensor-core instruction, and how the warps share its output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from tilelang.config import PassConfigKey
from tilelang.cuda.analysis.producer import most_threads
from tilelang.cuda.arch import REGISTERS_PER_SM, WARP, WARP_GROUP, Arch
from tilelang.cuda.layouts.costs import trip_counts
from tilelang.ir import dtypes
from tilelang.ir import nodes as ir
from tilelang.ir.facts import Facts
from tilelang.ir.kernel import Group, Kernel
from tilelang.ir.ops import Gemm, tile_op
from tilelang.ir.region import Region
from tilelang.layout import FragmentLayout, SharedLayout
from tilelang.layout.matrix import matrix_layout, warp_grid
from tilelang.layout.shared import CHUNK_BYTES
from tilelang.transform.allocation import round_up
from tilelang.transform.context import Context

STEP_BYTES = 32
"""Every instruction consumes this many bytes along K."""
PROMOTION_DEPTH = 128
"""How many fp8 products the tensor cores may sum before the sum moves to float32."""
SPLIT_PARTS = 3
"""Of bfloat16, which together hold a float32 exactly."""
PTX_TYPES = {
    "float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8", "uint8": "u8",
    "float8_e4m3fn": "e4m3", "float8_e4m3": "e4m3", "float8_e5m2": "e5m2",
}  # fmt: skip
_FAMILIES = (("float16",), ("bfloat16",), ("float32",), ("int8", "uint8"), dtypes.FLOAT8)
"""The operand types that one instruction may mix."""
WGMMA_SPARE_REGISTERS = 32
"""What ptxas needs beside a wgmma's accumulators."""
FULL_ROW, FULL_COLUMN = 1, 2
_NARROW = 32
SWAP_DEPTH = 512

Grid = tuple[int, int]
"""How many warps go down the rows, and across the columns."""


@dataclass(frozen=True)
class GemmPlan:
    warps_m: int
    warps_n: int
    c_layout: FragmentLayout
    a_layout: FragmentLayout
    wgmma_n: int = 0
    """Columns per `wgmma`, or 0 for `mma.sync`."""
    partials: int = 0
    """How many instructions' results are held apart from the accumulator at a time, to be promoted."""
    scratch_registers: int = 0
    """What a thread needs for those, or for the parts of split operands."""
    is_swapped: bool = False
    """Whether the instructions compute the transposed product, to which the other fields but `c_layout` refer."""
    declined: str = ""
    """Why `wgmma` is not used on a GPU that has it."""

    @property
    def asynchronous(self) -> bool:
        """Whether the gemm may be left in flight. One that promotes waits for itself."""
        return self.wgmma_n > 0 and not self.partials

    def __str__(self) -> str:
        instruction = f"wgmma m64n{self.wgmma_n}" if self.wgmma_n else "mma.sync m16n8"
        instruction += " with swapped operands" * self.is_swapped
        declined = f" (no wgmma: {self.declined})" if self.declined else ""
        return f"{instruction}, {self.warps_m}x{self.warps_n} warps{declined}"


def is_split(gemm: Gemm) -> bool:
    """Whether the operands keep float32's precision, as three bfloat16 parts each."""
    return gemm.a.dtype == "float32" and not gemm.tf32


def depth_per_step(gemm: Gemm) -> int:
    """How much of K one instruction consumes."""
    return STEP_BYTES // (2 if is_split(gemm) else dtypes.size(gemm.a.dtype))


def tensor_core_obstacle(arch: Arch, gemm: Gemm, group: Group) -> str:
    a, b = gemm.a.dtype, gemm.b.dtype
    if group.start % WARP or group.count % WARP:
        return "the threads are not whole warps"
    if dtypes.bits(gemm.c.dtype) > 32:
        return f"the tensor cores do not sum in {gemm.c.dtype}"
    if not any(a in family and b in family for family in _FAMILIES) or (a in dtypes.FLOAT8 and not arch.has_fp8_mma):
        return f"no tensor-core instruction of {arch.name} takes {a} x {b}"
    return ""


def swapped(gemm: Gemm) -> Gemm:
    """The same product written as `C.T += B.T @ A.T`. Only the extents of its `c` mean anything."""
    c = Region(gemm.c.buffer, (0, 0), gemm.mnk[1::-1])
    return gemm.replace(a=gemm.b, b=gemm.a, c=c, transpose_a=not gemm.transpose_b, transpose_b=not gemm.transpose_a)


def plan_gemm(gemm: Gemm, kernel: Kernel, group: Group, context: Context) -> GemmPlan:
    """The fastest plan that keeps the accumulator's layout, if an earlier gemm has chosen one."""
    arch, known, declined = context.machine, kernel.layouts.get(gemm.c.buffer), ""
    if known is not None and not (warp_grid(known) or warp_grid(known.transposed())):
        known = None
    if arch.has_wgmma and not is_split(gemm) and not context.on(PassConfigKey.TL_DISABLE_WGMMA):
        declined = _wgmma_obstacle(gemm, group)
        plans = [] if declined else list(_wgmma_plans(gemm, kernel, group))
        for plan in plans:
            if known in (None, plan.c_layout):
                return plan
        declined = declined or _operand_obstacle(gemm, kernel) or _shape_obstacle(gemm, kernel, group, bool(plans))
    m, n, _ = gemm.mnk

    def cost(grid: Grid) -> tuple[int, int]:
        rows, columns = -(-m // (16 * grid[0])) * 16, -(-n // (8 * grid[1])) * 8
        by_rows = gemm.policy == FULL_ROW or gemm.a.space == ir.FRAGMENT
        return rows * columns, rows if by_rows else columns if gemm.policy == FULL_COLUMN else rows + columns

    grid = (known and warp_grid(known)) or min(_grids(group), key=cost)
    promotes = gemm.promotion > 0 and not arch.promotes_fp8_mma
    return replace(_plan(gemm, group, grid, 0, int(promotes)), declined=declined)


def _grids(group: Group) -> list[Grid]:
    """Warps that a grid leaves out repeat the work of others."""
    warps = range(1, group.count // WARP + 1)
    return [(rows, columns) for rows in warps for columns in warps if len(warps) % (rows * columns) == 0]


def _plan(gemm: Gemm, group: Group, grid: Grid, wgmma_n: int, partials: int) -> GemmPlan:
    (m, n, k), step = gemm.mnk, depth_per_step(gemm)
    a_layout = matrix_layout(m, -(-k // step) * step, grid[0], 1, group.count, 4 // dtypes.size(gemm.a.dtype))
    c_layout = matrix_layout(m, n, *grid, group.count)
    lines = sum(extent // warps for extent, warps in zip(c_layout.padded_shape, grid, strict=True))
    scratch = SPLIT_PARTS * lines * STEP_BYTES // (4 * WARP) if is_split(gemm) else partials * wgmma_n // 2
    return GemmPlan(*grid, c_layout, FragmentLayout((m, k), a_layout.dims, group.count), wgmma_n, partials, scratch)


def _wgmma_plans(gemm: Gemm, kernel: Kernel, group: Group) -> Iterator[GemmPlan]:
    """Best first: with all warps; with swapped operands; and for a narrow tile, with warp groups that repeat it."""
    grids = sorted(_grids(group), reverse=gemm.policy != FULL_COLUMN)
    full = [grid for grid in grids if grid[0] * grid[1] * WARP == group.count]

    def plans(form: Gemm, choices: list[Grid]) -> Iterator[GemmPlan]:
        for grid in () if _operand_obstacle(form, kernel) else choices:
            if widths := _wgmma_widths(form, kernel, *grid):
                yield _plan(form, group, grid, *_slicing(form, grid, widths))

    yield from plans(gemm, full)
    if gemm.mnk[0] not in _swap_obstacles(kernel.body):
        for plan in plans(swapped(gemm), sorted(full, reverse=True)):
            yield replace(plan, c_layout=plan.c_layout.transposed(), is_swapped=True)
    if gemm.mnk[1] <= _NARROW:
        yield from plans(gemm, sorted(set(grids) - set(full), key=lambda grid: (-grid[0] * grid[1], grid[1])))


@lru_cache(maxsize=1)
def _facts_of(kernel: Kernel, body: ir.Stmt) -> Facts:
    """Gathered once for all the gemms of a body."""
    return kernel.facts()


@lru_cache(maxsize=1)
def _entry_registers(kernel: Kernel, body: ir.Stmt) -> int:
    """ptxas wants one instruction's registers to fit before any are traded."""
    return REGISTERS_PER_SM // round_up(most_threads(kernel), WARP_GROUP) // 8 * 8


@lru_cache(maxsize=1)
def _swap_obstacles(body: ir.Stmt) -> dict[int, str]:
    """By M. Gemms of one height swap all or none, as their results tend to meet in elementwise loops."""
    obstacles: dict[int, str] = {}
    depths: dict[int, int] = defaultdict(int)
    for stmt, trips in trip_counts(body, SWAP_DEPTH).items():
        if not isinstance(gemm := tile_op(stmt), Gemm):
            continue
        m, n, k = gemm.mnk
        depths[m] += k * trips
        if gemm.a.space == ir.FRAGMENT or is_split(gemm) or n % 64:
            obstacles[m] = f"a gemm of {m} rows cannot swap its operands"
    shallow = (m for m, depth in depths.items() if depth < SWAP_DEPTH)
    return dict.fromkeys(shallow, "K is too short to pay for storing a transposed result") | obstacles


def _wgmma_obstacle(gemm: Gemm, group: Group) -> str:
    step = depth_per_step(gemm)
    if group.start % WARP_GROUP or group.count % WARP_GROUP:
        return "the threads are not whole groups of 128"
    return f"K is not a multiple of {step}" if gemm.mnk[2] % step else ""


def _shape_obstacle(gemm: Gemm, kernel: Kernel, group: Group, has_plans: bool) -> str:
    if has_plans:
        return f"`{gemm.c.buffer.name}` already has another layout"
    m, n, _ = gemm.mnk
    if m in _swap_obstacles(kernel.body):
        return f"{group.count} threads cannot tile {m}x{n} in rows of 64, and {_swap_obstacles(kernel.body)[m]}"
    return _operand_obstacle(swapped(gemm), kernel) or f"{group.count} threads cannot tile {m}x{n} in 64s either way"


def _operand_obstacle(gemm: Gemm, kernel: Kernel) -> str:
    facts = _facts_of(kernel, kernel.body)
    for region, is_k_major in gemm.operands:
        if region.space == ir.FRAGMENT:
            continue
        if not is_k_major and dtypes.size(region.dtype) != 2:
            return f"{region.dtype} operands must have K as their last dim"
        if not _is_in_panels(region, kernel, is_k_major, facts):
            return f"`{region.buffer.name}` is not a swizzled tile, or the slice cuts its swizzle"
    return ""


def _is_in_panels(region: Region, kernel: Kernel, is_k_major: bool, facts: Facts) -> bool:
    layout, rank = kernel.layouts.get(region.buffer), len(region.starts)
    if not isinstance(layout, SharedLayout) or not layout.swizzle or Gemm.matrix_axes(region) != (rank - 2, rank - 1):
        return False
    column_step = STEP_BYTES // dtypes.size(region.dtype) if is_k_major else _panel_unit(layout, region.extents[-1])
    return facts.is_multiple(region.starts[-2], 8) and facts.is_multiple(region.starts[-1], column_step)


def _panel_unit(layout: SharedLayout, columns: int) -> int:
    """An instruction reads whole panels of a tile whose last dim is M or N, or an equal part of one."""
    return columns if layout.pitch % columns == 0 and columns % 8 == 0 else layout.pitch


def _wgmma_widths(gemm: Gemm, kernel: Kernel, warps_m: int, warps_n: int) -> list[int]:
    """The instructions' widths that tile each warp group's columns, in rising order."""
    m, n, _ = gemm.mnk
    if warps_m % 4 or m % (16 * warps_m) or n % warps_n:
        return []
    columns = n // warps_n
    unit = 8 if gemm.transpose_b else _panel_unit(kernel.layouts[gemm.b.buffer], columns)
    is_integer = dtypes.is_integer(gemm.a.dtype)
    registers = _entry_registers(kernel, kernel.body)
    return [
        width
        for width in range(unit, min(256, 2 * (registers - WGMMA_SPARE_REGISTERS)) + 1, unit)
        if columns % width == 0 and not (is_integer and width > 32 and width % 16)
    ]


def _slicing(gemm: Gemm, grid: Grid, widths: list[int]) -> tuple[int, int]:
    """The width of one instruction, and how many partial sums of that width are held at a time."""
    if not gemm.promotion:
        return widths[-1], 0
    (m, n, k), room = gemm.mnk, 2 * gemm.promotion
    width = max((width for width in widths if width <= room), default=widths[0])
    slices = m // (16 * grid[0]) * (n // grid[1] // width) * -(-k // PROMOTION_DEPTH)
    return width, 2 if slices > 1 and 2 * width <= room else 1


def ldmatrix_obstacle(region: Region, is_k_major: bool, kernel: Kernel, facts: Facts) -> str:
    """Why `mma.sync` must load this shared operand element by element."""
    size, axis = dtypes.size(region.dtype), Gemm.matrix_axes(region)[1]
    layout, chunk = kernel.layouts.get(region.buffer), CHUNK_BYTES // size
    pitch = layout.pitch if isinstance(layout, SharedLayout) else ir.shape_of(region.buffer)[-1]
    if not is_k_major and size != 2:
        return f"it transposes only 16-bit elements, and K is not the last dim of `{region.buffer.name}`"
    if axis != len(region.starts) - 1 or len(region.buffer.ty.strides):
        return f"the rows of `{region.buffer.name}` are not contiguous"
    if pitch % chunk or region.extents[axis] % chunk or not facts.is_multiple(region.starts[-1], chunk):
        return f"the rows of `{region.buffer.name}` do not start and end at multiples of {CHUNK_BYTES} bytes"
    return ""


def describe_plan(gemm: Gemm, kernel: Kernel) -> list[str]:
    """What was chosen for a planned gemm, and why each faster way was declined."""
    lines = [f"gemm: {gemm.plan}"]
    if gemm.a.dtype == "float32":
        lines.append("gemm: float32 as six bfloat16 products" if is_split(gemm) else "gemm: operands cut to TF32")
    if gemm.plan.partials:
        depth = PROMOTION_DEPTH if gemm.plan.wgmma_n else depth_per_step(gemm)
        lines.append(f"gemm: fp8 sums are promoted to float32 every {depth} of K, and awaited at once")
    for region, is_k_major in gemm.operands:
        if not gemm.plan.wgmma_n and region.space == ir.SHARED:
            obstacle = ldmatrix_obstacle(region, is_k_major, kernel, _facts_of(kernel, kernel.body))
            lines += [f"gemm: no ldmatrix, as {obstacle}"] if obstacle else []
    return lines
