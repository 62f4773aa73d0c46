"""Every example checks itself against torch. Here each one runs, and its kernels are compiled for real GPUs."""

import importlib.util
import sys
from pathlib import Path

import pytest

import tilelang
from tilelang.jit import JITKernel

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(path for path in FOLDER.rglob("*.py") if path.parent.name != "ascend")
LARGE_TILES = {"latent_decoding", "warp_pipeline"}  # Not every GPU has the shared memory.
CASES = [pytest.param(path, marks=[pytest.mark.hopper] * (path.stem in LARGE_TILES)) for path in EXAMPLES]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_example(path, monkeypatch):
    built = []
    construct = JITKernel.__init__

    def record(kernel, *args, **kwargs):
        construct(kernel, *args, **kwargs)
        built.append(kernel)

    monkeypatch.setattr(JITKernel, "__init__", record)
    monkeypatch.syspath_prepend(path.parent)
    # An example that another one imported earlier has its kernels already.
    for other in EXAMPLES:
        monkeypatch.delitem(sys.modules, other.stem, raising=False)
    monkeypatch.setattr(sys, "argv", [str(path)])
    spec = importlib.util.spec_from_file_location(f"example_{path.stem}", path)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    example.main()

    assert built
    distinct = {str(kernel.prim_func.attrs["global_symbol"]): kernel for kernel in built}
    for kernel in distinct.values():
        for arch in getattr(example, "ARCHITECTURES", ("sm_90a", "sm_80")):
            options = {"pass_configs": kernel.pass_configs, "compile_flags": kernel.flags}
            compiled = tilelang.compile(kernel.prim_func, target={"kind": "cuda", "arch": arch}, **options)
            assert compiled.program.image.startswith(b"\x7fELF")
