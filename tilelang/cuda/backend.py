"""From a tile program to CUDA source and the plan for launching it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tilelang.config import Config
from tilelang.cuda.arch import Arch
from tilelang.cuda.codegen.launch_plan import LaunchPlanner, Plan
from tilelang.cuda.codegen.printer import print_module
from tilelang.cuda.passes import PASSES
from tilelang.errors import Location
from tilelang.ir import nodes as ir
from tilelang.transform.context import Context, Variant
from tilelang.transform.pass_manager import Observer, run_passes


@dataclass(frozen=True, eq=False)
class Lowered:
    kernel_source: str
    plan: Plan
    origins: tuple[Location | None, ...]
    """The user's line for each line of the source."""
    decisions: tuple[tuple[Location | None, str], ...]
    get_device_func: Callable[[], ir.PrimFunc]

    @cached_property
    def device_func(self) -> ir.PrimFunc:
        """The program after the last pass. The cache does not hold it, so after a hit the passes run again."""
        return self.get_device_func()


def lower(
    func: ir.PrimFunc, arch: Arch, config: Config, variant: Variant = Variant(), observer: Observer | None = None
) -> Lowered:
    context = Context(func, arch, config, variant)
    lowered = run_passes(func, PASSES, context, observer)
    source, origins, printers = print_module(lowered)
    plan = LaunchPlanner(lowered, printers, context).plan()
    return Lowered(source, plan, origins, tuple(context.decisions), lambda: lowered)
