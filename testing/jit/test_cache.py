"""The disk cache: a key covers all that shapes a binary, entries appear whole, and a hit acts like a miss."""

import errno
import importlib.util
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang import cache
from tilelang.cuda import backend
from tilelang.cuda.codegen import nvrtc
from tilelang.errors import TileLangWarning, warn
from tilelang.jit import builds
from tilelang.jit.fingerprint import fingerprint
from tilelang.layout import SharedLayout

HOPPER = {"kind": "cuda", "arch": "sm_90a"}
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_is_enabled", True)
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def work(monkeypatch):
    """The expensive steps that ran."""
    steps = []
    for module, name in ((backend, "lower"), (nvrtc, "compile_source")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, name=name: steps.append(name) or real(*a))
    return steps


def stage(n=64, value=1.0, dtype="float32", threads=32, padding=0, swap=False, prelude=None):
    @T.prim_func
    def main(X: T.Tensor((8, n), dtype), Y: T.Tensor((8, n), dtype)):
        with T.Kernel(1, threads=threads, prelude=prelude):
            tile = T.alloc_shared((8, n), dtype)
            T.annotate_layout({tile: SharedLayout((8, n), 32, padding=padding)})
            T.copy(Y if swap else X, tile)
            for i, j in T.Parallel(8, n):
                Y[i, j] = tile[i, j] * value

    return main


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_every_difference_between_programs_changes_the_fingerprint():
    changes = [{}, {"n": 32}, {"value": 0.0}, {"value": -0.0}, {"value": 1 + 1e-7}, {"dtype": "int32"}, {"threads": 64}]
    changes += [{"padding": 4}, {"swap": True}, {"prelude": "// text"}]
    first, again = ([fingerprint(stage(**change)) for change in changes] for _ in range(2))
    assert first == again and len(set(first)) == len(changes)


def test_a_hit_acts_like_a_miss(work, tmp_path):
    miss, hit = (tilelang.compile(stage(), [1], target=HOPPER) for _ in range(2))
    assert work == ["lower", "compile_source"]
    assert (hit.explain(), hit.get_ptx(), hit.program.image) == (miss.explain(), miss.get_ptx(), miss.program.image)
    assert (hit.lowered.origins, hit.lowered.plan) == (miss.lowered.origins, miss.lowered.plan)
    assert hit.lowered.device_func.script() == miss.lowered.device_func.script()
    hit.export(tmp_path / "hit"), miss.export(tmp_path / "miss")
    assert (tmp_path / "hit").read_bytes() == (tmp_path / "miss").read_bytes()


def test_a_hit_repeats_the_warnings(monkeypatch):
    lower = backend.lower
    monkeypatch.setattr(backend, "lower", lambda *args: warn("Odd", None) or lower(*args))
    for _ in range(2):
        with pytest.warns(TileLangWarning, match="Odd"):
            tilelang.compile(stage(), target=HOPPER)


def test_options_and_the_compilers_own_code_are_in_the_key(work, monkeypatch):
    tilelang.compile(stage(), target=HOPPER)
    for options, expected in (
        ({"out_idx": [1]}, []),
        ({"target": "cuda -arch=sm_80"}, ["lower", "compile_source"]),
        ({"pass_configs": {"tirx.disable_vectorize": True}}, ["lower", "compile_source"]),
        ({"compile_flags": "-DUNUSED"}, ["compile_source"]),
    ):
        work.clear()
        tilelang.compile(stage(), **{"target": HOPPER} | options)
        assert work == expected, options
    work.clear()
    monkeypatch.setattr(builds, "_COMPILER", "edited")
    monkeypatch.setattr(cache, "native_digest", lambda *folders: "edited")
    tilelang.compile(stage(), target=HOPPER)
    assert work == ["lower", "compile_source"]


def test_an_edited_header_of_the_users_is_seen(tmp_path):
    texts = []
    for body in ("1", "2"):
        (tmp_path / "mine.h").write_text(f"__device__ int mine_{body};")
        func = stage(prelude='#include "mine.h"')
        texts.append(tilelang.compile(func, target=HOPPER, compile_flags=f"-I{tmp_path}").get_ptx())
    assert "mine_1" in texts[0] and "mine_2" in texts[1]


def test_a_hit_is_ten_times_faster_than_compiling_a_gemm():
    factory, seconds = imported(EXAMPLES / "quickstart.py").matmul_relu, []
    for _ in range(3):
        func = factory.get_tir(4096, 4096, 4096)
        start = time.thread_time()
        tilelang.compile(func, target=HOPPER)
        seconds.append(time.thread_time() - start)
    assert min(seconds[1:]) < 0.1 * seconds[0]


def test_a_moved_kernel_keeps_its_binary_and_reports_its_new_lines(work, tmp_path):
    lines = []
    for name, padding in (("first", ""), ("second", "\n\n\n")):
        (tmp_path / f"{name}.py").write_text(padding + Path(__file__).read_text())
        decisions = tilelang.compile(imported(tmp_path / f"{name}.py").stage(), target=HOPPER).lowered.decisions
        assert {Path(place.file).stem for place, _ in decisions if place} == {name}
        lines.append([place.line for place, _ in decisions if place])
    assert lines[1] == [line + 3 for line in lines[0]]
    assert work == ["lower", "compile_source", "lower"]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_rebuilt(work, folder, damage):
    image = tilelang.compile(stage(), target=HOPPER).program.image
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [tilelang.compile(stage(), target=HOPPER).program.image for _ in range(2)] == [image, image]
    assert len(work) == 4


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_one_warning(folder, monkeypatch, code):
    def write_half(path, data):
        path.write_text("half")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert tilelang.compile(stage(), target=HOPPER).program.image
    assert [os.strerror(code) in str(warning.message) for warning in caught] == [True]
    assert not list(folder.iterdir())


def test_the_entries_used_least_recently_go(folder, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_MAX_MB", "0.1")
    for number in range(30):
        cache.store(f"key{number}", {"data": os.urandom(8000)})
        os.utime(folder / f"key{number}.tlcache", (number, number))
        assert cache.fetch("key0") and cache.cache_usage()[1] <= 0.1 * 2**20
    assert cache.fetch("key29") and not cache.fetch("key1")
    (folder / "notes.txt").write_text("not ours")
    tilelang.clear_cache()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_disabled_cache_is_neither_read_nor_written(work, folder):
    tilelang.compile(stage(), target=HOPPER)
    tilelang.disable_cache()
    tilelang.compile(stage(), target=HOPPER), tilelang.compile(stage(32), target=HOPPER)
    assert len(work) == 6 and len(list(folder.iterdir())) == 2


# The forks come before TVM is imported: beside a GPU, that starts the CUDA driver, which a child cannot use.
RACE = """
import os, runpy, sys, torch
children = []
for number in range(8):
    if not (child := os.fork()):
        runpy.run_path(sys.argv[1])["race"](is_killed=number == 0)
        os._exit(0)
    children.append(child)
print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))
"""


def race(is_killed):
    """One of eight processes that build the same kernel. The first is killed halfway through writing its entry."""

    def die_writing(path, data):
        path.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    stage(32)
    if is_killed:
        cache.fetch, Path.write_bytes = lambda *key: None, die_writing
    tilelang.compile(stage(), target=HOPPER)


def test_racing_processes_leave_an_entry_that_another_process_hits(work):
    environment = os.environ | {"PYTHONPATH": ":".join(filter(None, sys.path)), "PYTHONHASHSEED": "7"}
    environment |= {"TILELANG_DISABLE_CACHE": "0"}
    done = subprocess.run(
        [sys.executable, "-c", RACE, __file__], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["-9"] + ["0"] * 7
    kernel = tilelang.compile(stage(value=1.0), [1], target=HOPPER)
    assert not work
    if torch.cuda.is_available() and kernel.target.fits(torch.cuda.get_device_capability()):
        assert torch.equal(kernel(x := torch.randn(8, 64).cuda()), x)


def test_a_user_without_a_home_can_compile(monkeypatch, tmp_path):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    for name in ("HOME", "XDG_CACHE_HOME", "TILELANG_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    with pytest.warns(TileLangWarning, match="Nothing is cached"):
        cache.store("key", {"data": b""}, even_if_disabled=True)
    assert cache.fetch("key") is None and cache.cache_usage() == (0, 0)
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))
    assert cache.cache_directory() == tmp_path
