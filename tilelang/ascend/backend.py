"""The two entry points for `target="pto"`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilelang.ascend.callable import PtoKernel
from tilelang.ascend.context import Context
from tilelang.ascend.host import HostProgram, Lowered
from tilelang.ascend.passes.accumulators import divide_accumulators
from tilelang.ascend.passes.admit import admit
from tilelang.ascend.passes.clears import fold_clears
from tilelang.ascend.passes.control import drop_unused_values, straighten_control
from tilelang.ascend.passes.cube import lower_cube_copies
from tilelang.ascend.passes.expand import expand_tile_ops
from tilelang.ascend.passes.exponentials import rebase_exponentials
from tilelang.ascend.passes.feed import feed_operands
from tilelang.ascend.passes.flags import insert_flags
from tilelang.ascend.passes.fragments import clip_to_fragments
from tilelang.ascend.passes.fuse import fuse_loops
from tilelang.ascend.passes.halves import halve_vector_work
from tilelang.ascend.passes.jumps import lower_jumps
from tilelang.ascend.passes.masks import fold_masks, skip_masks
from tilelang.ascend.passes.memory import plan_memory
from tilelang.ascend.passes.operands import place_tiles, plan_gemms
from tilelang.ascend.passes.rotate import rotate_loops
from tilelang.ascend.passes.row_terms import hoist_row_terms
from tilelang.ascend.passes.scalars import lower_scalars
from tilelang.ascend.passes.speculate import speculate_gemms
from tilelang.ascend.passes.stage_tensors import stage_tensors
from tilelang.ascend.passes.stages import add_stages
from tilelang.ascend.passes.starts import defer_starts
from tilelang.ascend.passes.tables import bypass_tables
from tilelang.ascend.passes.transfers import lower_transfers
from tilelang.ascend.passes.unit_flags import choose_unit_flags
from tilelang.ascend.passes.updates import lower_updates
from tilelang.ascend.passes.vectorize import vectorize
from tilelang.ascend.printer.module import print_module
from tilelang.config import parse_config
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Buffer
from tilelang.transform.accumulators import promote_accumulators
from tilelang.transform.empty_work import drop_empty_work
from tilelang.transform.pass_manager import KernelPass, Observer, run_passes
from tilelang.transform.size_products import widen_products
from tilelang.transform.verify import verify
from tilelang.transform.wrapping import wrap_hashes

PASSES: tuple[KernelPass, ...] = (
    drop_empty_work,
    admit,
    wrap_hashes,
    promote_accumulators,
    widen_products,
    lower_updates,
    verify,
    clip_to_fragments,
    bypass_tables,
    fold_masks,
    lower_jumps,
    straighten_control,
    # Between the cube and the vector cores
    speculate_gemms,
    feed_operands,
    defer_starts,
    divide_accumulators,
    place_tiles,
    plan_gemms,
    fold_clears,
    expand_tile_ops,
    halve_vector_work,
    stage_tensors,
    rebase_exponentials,
    hoist_row_terms,
    add_stages,
    rotate_loops,
    fuse_loops,
    skip_masks,
    # To instructions
    lower_cube_copies,
    choose_unit_flags,
    vectorize,
    lower_scalars,
    lower_transfers,
    drop_unused_values,
    straighten_control,
    plan_memory,
    insert_flags,
)


def lower(
    func: ir.PrimFunc,
    pass_configs: Mapping[Any, Any] | None = None,
    observer: Observer | None = None,
    aliases: Mapping[Buffer, Buffer] | None = None,
) -> Lowered:
    """Compile to PTODSL. `observer` sees each pass's name and result. `aliases` are as in `Context`."""
    context = Context(func, parse_config(pass_configs), dict(aliases or {}))
    func = run_passes(func, PASSES, context, observer)
    source, entries = print_module(func)
    return Lowered(source, func, HostProgram(func, entries), context.config, entries, list(context.decisions))


def make_callable(
    func: ir.PrimFunc, lowered: Lowered, out_idx: int | Sequence[int] | None = None
) -> Callable[..., Any]:
    """A function of torch tensors. NPU tensors go to the device, and CPU tensors to the simulator."""
    return PtoKernel(lowered, out_idx, lambda aliases: lower(func, lowered.config, aliases=aliases))
