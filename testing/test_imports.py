"""Imports run one way, and importing tilelang needs little and disturbs nothing."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tilelang

PACKAGE = Path(tilelang.__file__).parent
BASE = {"errors", "config", "math", "tvm"}
# What each part may import, beside itself and BASE.
LAYERS = {
    "errors": set(),
    "config": set(),
    "math": set(),
    "layout": set(),
    "ir": set(),
    "runtime": set(),
    "cache": {"runtime"},
    "language": {"ir", "layout"},
    "tile": {"ir", "layout", "language", "jit"},
    "transform": {"ir", "layout"},
    "cuda": {"ir", "layout", "transform", "runtime", "cache"},
    "ascend": {"ir", "layout", "transform", "language", "contrib"},
    "profiler": {"runtime"},
    "jit": {"ir", "language", "transform", "cuda", "ascend", "runtime", "cache", "profiler"},
    "autotuner": {"ir", "transform", "cuda", "runtime", "cache", "profiler", "jit"},
}
# An import path for TileLang programs, and a property that makes a dtype object only when asked.
EXCEPTIONS = {("cuda/intrinsics/__init__.py", "intrinsics"), ("runtime/signature.py", "language")}


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "tilelang" and len(name) > 1)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *(PACKAGE / layer).rglob("*.py")]
    allowed = {layer, *BASE, *LAYERS[layer]}
    strays = {(str(file.relative_to(PACKAGE)), part) for file in files for part in parts_imported_by(file)}
    assert files and not {(file, part) for file, part in strays - EXCEPTIONS if part not in allowed}


def run(program):
    prologue = f"import sys\nsys.path[:0] = {sys.path!r}\n"
    done = subprocess.run([sys.executable, "-c", prologue + program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_package_alone_loads_nothing_heavy():
    assert run("import tilelang; print([name for name in ('torch', 'tvm', 'cuda') if name in sys.modules])") == "[]"


def test_the_compiler_imports_without_cuda_and_leaves_the_process_alone():
    program = """
import os, torch
sys.modules["cuda"] = None
before = sys.excepthook, sys.getrecursionlimit(), torch.get_rng_state().tolist()
import tilelang.language, tilelang.autotuner
print(before == (sys.excepthook, sys.getrecursionlimit(), torch.get_rng_state().tolist()), torch.cuda.is_initialized())
"""
    assert run(program) == "True False"


def test_a_tvm_that_does_not_load_is_explained():
    program = """
sys.modules["tvm_ffi"] = None
try:
    import tilelang.language
except ImportError as error:
    print(error)
"""
    assert "Reinstall them with" in run(program)


def test_every_public_name_exists():
    assert all(getattr(tilelang, name) is not None for name in tilelang.__all__)
    with pytest.raises(AttributeError, match="tilelang has no `complie`"):
        _ = tilelang.complie
