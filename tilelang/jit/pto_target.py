"""The target of the Ascend back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilelang.ascend import backend
from tilelang.ascend.estimates import describe_estimates
from tilelang.config import Config
from tilelang.cuda.codegen.parameter_plan import ParameterPlanner
from tilelang.ir import nodes as ir
from tilelang.jit.inspection import describe_decisions
from tilelang.jit.program import Program
from tilelang.jit.targets import Target
from tilelang.runtime.autograd import forbid_gradient
from tilelang.runtime.overlap import require_own_elements
from tilelang.runtime.signature import Signature
from tilelang.transform.context import Variant
from tilelang.transform.pass_manager import Observer


@dataclass(frozen=True, eq=False)
class _Lowered:
    """The back end's result, with the program as written."""

    source_func: ir.PrimFunc
    result: backend.Lowered

    def __getattr__(self, name: str) -> Any:
        return getattr(self.result, name)


class PtoTarget(Target):
    kind = "pto"
    source_file = "kernel.py"

    def lower(
        self,
        func: ir.PrimFunc,
        config: Config,
        flags: Sequence[str],
        variant: Variant = Variant(),
        observer: Observer | None = None,
    ) -> _Lowered:
        return _Lowered(func, backend.lower(func, config, observer))

    def compile(self, lowered: _Lowered, flags: Sequence[str]) -> tuple[Program, None]:
        plan = ParameterPlanner(lowered.source_func, lowered.source_func).plan()
        return _PtoProgram(self.kind, "", plan, lowered.kernel_source.encode(), (), lowered), None

    def explain(self, lowered: _Lowered, get_binary: Any) -> str:
        title = f"{lowered.func.attrs['global_symbol']} for Ascend dav-3510"
        return "\n".join([title, "", *describe_decisions(lowered.decisions), *describe_estimates(lowered.result)])


@dataclass(frozen=True, eq=False)
class _PtoProgram(Program):
    lowered: Any = None

    def launcher(self, outputs: list[int], other_variant: Any) -> Any:
        run = backend.make_callable(self.lowered.source_func, self.lowered.result, outputs)
        return _PtoLauncher(run, self.signature(outputs))

    def launcher_into(self, program_for: Any) -> None:
        """There is none. Its simulator poisons the outputs itself."""


@dataclass(eq=False)
class _PtoLauncher:
    """The back end checks the arguments and launches. This keeps torch's books, as the CUDA launcher does."""

    run: Callable[..., Any]
    signature: Signature

    def __call__(self, *args: Any) -> Any:
        return self.call(args)

    def call(self, args: tuple[Any, ...]) -> Any:
        pairs = zip(self.signature.inputs, args, strict=False)
        tensors = [(param, value) for param, value in pairs if isinstance(value, torch.Tensor)]
        for param, value in tensors:
            if param.entry["change"] == "store" and value.layout == torch.strided:
                require_own_elements(param.name, value)
        sources = [value for param, value in tensors if param.entry.get("is_used")]
        changed = [value for param, value in tensors if param.is_changed]
        forbid_gradient(self.signature.name, sources, changed, ())
        with torch.no_grad():
            result = self.run(*args)
        torch.autograd.graph.increment_version(changed)
        outputs = [] if result is None else result if isinstance(result, list) else [result]
        forbid_gradient(self.signature.name, sources, (), outputs)
        return result
