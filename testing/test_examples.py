"""Every example checks itself against torch. Here each one runs, and its kernels are compiled for real GPUs."""

import importlib.util
import sys
from pathlib import Path

import pytest

from tilelang.cuda import nvrtc
from tilelang.jit import JITKernel, lower

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(path for path in FOLDER.rglob("*.py") if path.parent.name != "ascend")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, monkeypatch):
    built = []
    construct = JITKernel.__init__

    def record(kernel, *args, **kwargs):
        construct(kernel, *args, **kwargs)
        built.append(kernel)

    monkeypatch.setattr(JITKernel, "__init__", record)
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [str(path)])
    spec = importlib.util.spec_from_file_location(f"example_{path.stem}", path)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    example.main()

    assert built
    distinct = {str(kernel.prim_func.attrs["global_symbol"]): kernel for kernel in built}
    for kernel in distinct.values():
        for arch in getattr(example, "ARCHITECTURES", ("sm_90a", "sm_80")):
            lowered = lower(kernel.prim_func, {"kind": "cuda", "arch": arch}, pass_configs=kernel.pass_configs)
            assert nvrtc.compile_source(lowered.kernel_source, arch, kernel.flags).cubin.startswith(b"\x7fELF")
