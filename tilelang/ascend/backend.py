"""The two entry points for `target="pto"`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilelang.ascend.context import Context
from tilelang.ascend.host import HostProgram
from tilelang.ascend.passes.admit import admit
from tilelang.ascend.passes.clears import fold_clears
from tilelang.ascend.passes.control import drop_unused_values, straighten_control
from tilelang.ascend.passes.cube import lower_cube_copies
from tilelang.ascend.passes.expand import expand_tile_ops
from tilelang.ascend.passes.flags import insert_flags
from tilelang.ascend.passes.fragments import clip_to_fragments
from tilelang.ascend.passes.memory import plan_memory
from tilelang.ascend.passes.operands import place_tiles, plan_gemms
from tilelang.ascend.passes.scalars import lower_scalars
from tilelang.ascend.passes.split import connect_cube, split_launches
from tilelang.ascend.passes.stage_tensors import stage_tensors
from tilelang.ascend.passes.stages import add_stages
from tilelang.ascend.passes.transfers import lower_transfers
from tilelang.ascend.passes.unit_flags import choose_unit_flags
from tilelang.ascend.passes.vectorize import vectorize
from tilelang.ascend.printer.module import print_module
from tilelang.config import Config, parse_config
from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Buffer
from tilelang.transform.empty_work import drop_empty_work
from tilelang.transform.pipeline import Observer, run_pass, run_passes
from tilelang.transform.verify import verify

PASSES: tuple[Callable[..., Any], ...] = (
    verify,
    drop_empty_work,
    admit,
    clip_to_fragments,
    straighten_control,
    connect_cube,
    split_launches,
    place_tiles,
    plan_gemms,
    fold_clears,
    expand_tile_ops,
    stage_tensors,
    add_stages,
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
"""Each edits one kernel, but for `split_launches`, which may add kernels and workspaces to the function."""


@dataclass(frozen=True, eq=False)
class Lowered:
    kernel_source: str
    func: ir.PrimFunc
    """After the passes. Its parameters are the program's, then any workspaces that the compiler added."""
    host: HostProgram
    config: Config


def lower(
    func: ir.PrimFunc,
    pass_configs: Mapping[Any, Any] | None = None,
    observer: Observer | None = None,
    aliases: Mapping[Buffer, Buffer] | None = None,
) -> Lowered:
    """Compile to PTODSL. `observer` sees each pass's name and result. `aliases` are as in `Context`."""
    context = Context(func, parse_config(pass_configs), dict(aliases or {}))
    for edit in PASSES:
        if edit is split_launches:
            func = run_pass(edit.__name__, lambda whole: split_launches(whole, context), func)
        else:
            func = run_passes(func, [edit], context)
        if observer is not None:
            observer(edit.__name__, func)
    source, entries = print_module(func)
    return Lowered(source, func, HostProgram(func, entries), context.config)


def make_callable(
    func: ir.PrimFunc, lowered: Lowered, out_idx: int | Sequence[int] | None = None
) -> Callable[..., Any]:
    """A function of torch tensors. NPU tensors go to the device, and CPU tensors to the simulator."""
    from tilelang.ascend.callable import PtoKernel

    return PtoKernel(lowered, out_idx, lambda aliases: lower(func, lowered.config, aliases=aliases))
