"""The register layout that tensor cores use for accumulators and for their left operand."""

from __future__ import annotations

from tilelang.layout.fragment import FragmentLayout, register_mode, thread_mode

TILE_ROWS = 16


def matrix_layout(rows: int, columns: int, warps_m: int, warps_n: int, threads: int, run: int = 2) -> FragmentLayout:
    """Each warp holds 16-row strips; a lane holds `run` adjacent columns of two rows, 8 apart.

    Warps go down the rows first, then across. Warps that neither uses hold replicas.
    """
    column_tiles = -(-columns // (4 * run * warps_n))
    row_tiles = -(-rows // (TILE_ROWS * warps_m))
    row_modes = [register_mode(2, 2), thread_mode(warps_m, 32), register_mode(row_tiles, 4)]
    column_modes = [thread_mode(4, 1), register_mode(column_tiles, 3), thread_mode(warps_n, 32 * warps_m)]
    dims = [[thread_mode(8, 4), *row_modes], [register_mode(run, 1), *column_modes]]
    return FragmentLayout.of((rows, columns), dims, threads)


def warp_grid(layout: FragmentLayout) -> tuple[int, int] | None:
    """(warps_m, warps_n) if `layout` is an accumulator's."""
    if len(layout.shape) != 2 or layout.threads % 32:
        return None
    warps = layout.threads // 32
    rows, columns = layout.shape
    for warps_m in (count for count in range(1, warps + 1) if warps % count == 0):
        for warps_n in (count for count in range(1, warps + 1) if warps // warps_m % count == 0):
            if matrix_layout(rows, columns, warps_m, warps_n, layout.threads) == layout:
                return warps_m, warps_n
    return None


def whole_warp_grid(layout: FragmentLayout) -> tuple[int, int] | None:
    """The same, if each register of each thread holds an element of its own."""
    return warp_grid(layout) if layout.replicas == 1 and layout.padded_shape == layout.shape else None
