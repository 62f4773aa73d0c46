"""Seeing what the compiler did."""

import inspect
import re
import shutil
import subprocess
import sys

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.__main__ import main
from tilelang.cuda.passes import PASSES
from tilelang.errors import ToolchainError
from tilelang.jit.inspection import find_disassembler
from tilelang.tools import plot_layout

HOPPER = {"kind": "cuda", "arch": "sm_90a"}
needs_disassembler = pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")


def gemm(K=256):
    @T.prim_func
    def main(A: T.Tensor((64, K), T.float16), B: T.Tensor((K, 16), T.float16), C: T.Tensor((64, 16))):
        with T.Kernel(1):
            a = T.alloc_shared((64, 32), T.float16)
            b = T.alloc_shared((32, 16), T.float16)
            acc = T.alloc_fragment((64, 16), T.float32)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C)

    return main


def line_of(text):
    lines, first = inspect.getsourcelines(gemm)
    return first + next(number for number, line in enumerate(lines) if text in line)


def test_explain_gives_each_lines_choice_and_the_resources():
    kernel = tilelang.compile(gemm(), target=HOPPER)
    text = kernel.explain()
    assert re.search(rf"test_inspection.py:{line_of('T.gemm')}  T.gemm\(a, b, acc\)\n.*wgmma m64n16", text)
    assert re.search(r"T.copy\(A\[0, k \* 32\], a\)\n +copy: TMA", text)
    registers = re.search(r"Used (\d+) registers", kernel.build().binary.log)[1]
    assert f"registers: {registers} a thread" in text and "spills: 0 bytes" in text
    assert f"shared memory: {kernel.program.plan['launches'][0]['shared_bytes']} of 232448" in text
    assert re.search(r"occupancy: [1-9]\d* blocks", text)


def test_explain_says_why_a_fast_path_was_declined_even_without_nvrtc(monkeypatch):
    def missing(*args):
        raise ToolchainError("no NVRTC")

    monkeypatch.setattr(tilelang.jit.builds, "compile_for_gpu", missing)
    text = tilelang.compile(gemm(K=250), target="sim").explain()
    assert re.search(r"T.copy\(A\[0, k \* 32\], a\)\n(    .*\n)*?    .*no TMA, as \w+", text)
    assert "unknown without NVRTC" in text


def test_explain_says_that_the_driver_decides_the_registers_of_ptx():
    assert "unknown until a GPU's driver" in tilelang.compile(gemm(), target="cuda -arch=compute_80").explain()


def test_a_dump_has_the_ir_after_each_pass(tmp_path):
    tilelang.jit(gemm, target=HOPPER, debug_root_path=tmp_path)()
    files = {path.name: path.read_text() for path in (tmp_path / "gemm_0").iterdir()}
    stages = sorted(name for name in files if name.endswith(".tir"))
    edits = filter(callable, (getattr(entry, "rewrite", entry) for entry in PASSES))
    assert [name[3:-4] for name in stages] == ["source", *(edit.__name__ for edit in edits)]
    assert "tl.gemm(" in files[stages[0]] and "tl.gemm(" not in files[stages[-1]]
    scheduled = next(files[name] for name in stages if name.endswith("_schedule.tir"))
    assert re.search(r"a: shared float16\[64, 32\] .*swizzle=64.*stage=\d, offset=\d+", scheduled)
    assert "Role(name='producer'" in scheduled and "tl.acquire(channel=Ring(buffers=(a, b)" in scheduled
    assert not any("Opaque" in files[name] or " at 0x" in files[name] for name in stages)
    assert "wgmma.mma_async" in files["kernel.ptx"] and "__global__" in files["kernel.cu"]


@needs_disassembler
def test_sass_points_at_python_lines_and_is_otherwise_unchanged(monkeypatch):
    plain = tilelang.compile(gemm(), target=HOPPER).get_sass()
    monkeypatch.setenv("TILELANG_LINE_INFO", "1")
    kernel = tilelang.compile(gemm(), target=HOPPER)
    assert re.search(rf'test_inspection.py", line {line_of("T.gemm")}\b', kernel.get_sass())
    assert "HGMMA" in plain and "test_inspection.py" not in plain
    assert plain.count("HGMMA") == kernel.get_sass().count("HGMMA")


def test_a_picture_labels_each_element_with_its_holder(tmp_path):
    pytest.importorskip("matplotlib")
    layouts = tilelang.compile(gemm(), target=HOPPER).get_layouts()

    def labels(layout):
        figure = plot_layout(layout, None)
        return {text.get_position()[::-1]: text.get_text() for axes in figure.axes for text in axes.texts}

    # In wgmma's accumulator, a thread holds pairs of columns in rows 8 apart, and a warp 16 rows.
    acc = labels(layouts["acc"])
    assert [acc[place].split()[0] for place in ((0, 1), (0, 2), (1, 0), (8, 0), (16, 0))] == [
        "T0",
        "T1",
        "T4",
        "T0",
        "T32",
    ]
    assert labels(layouts["a"])[2, 0] == "72"  # The 64-byte swizzle swaps chunks in every second pair of rows.
    assert labels(T.Fragment((2, 4), forward_thread_fn=lambda i, j: j * 2 + i))[1, 3].startswith("T7")
    corner = labels(T.Layout((128, 128), lambda i, j: j * 128 + i))
    assert len(corner) == 16 * 32 and corner[15, 31] == str(31 * 128 + 15)
    plot_layout(T.Layout((4, 4), lambda i, j: j * 4 + i), tmp_path, "columns", formats="png,svg")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["columns.png", "columns.svg"]


def test_the_command_reports_what_is_missing_and_clears_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tilelang.jit.inspection, "find_disassembler", lambda: None)
    tilelang.cache.store("key", {"data": b""}, even_if_disabled=True)
    tilelang.cache.write_or_warn(result := tilelang.cache.tuning_folder() / f"{'a' * 64}.json", b"{}")
    assert main([]) == 0
    report = capsys.readouterr().out
    assert tilelang.__version__ in report and "pip install nvidia-cuda-nvdisasm" in report and ": 1 entries" in report
    assert main(["cache", "clear"]) == 0 and ": 0 entries" in capsys.readouterr().out and result.exists()
    assert main(["cache", "clear", "--tuning"]) == 0 and not result.exists()


def test_the_command_names_a_gpu_that_is_not_supported(monkeypatch, capsys):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "T4", "get_device_capability": (7, 5)}
    for name, answer in answers.items():
        monkeypatch.setattr(f"torch.cuda.{name}", lambda *index, answer=answer: answer)
    main([])
    assert "T4 (sm_75, which is not supported" in capsys.readouterr().out


def test_the_command_explains_a_clone_that_is_not_built(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tilelang.runtime._launcher", None)
    assert main([]) == 1 and "hides any installed copy" in capsys.readouterr().out


def store_past_the_end():
    @T.prim_func
    def main(address: T.ptr, n: T.int32):
        with T.Kernel(1, threads=1):
            X = T.make_tensor(address, (n,), T.float32)
            X[n - 1] = 1.0

    x = torch.zeros(64, device="cuda")
    tilelang.compile(main)(x, 80)
    torch.cuda.synchronize()


@pytest.mark.skipif(
    not (torch.cuda.is_available() and shutil.which("compute-sanitizer")), reason="needs a GPU's sanitizer"
)
def test_the_sanitizer_shows_the_python_line(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(filter(None, sys.path)))
    for switch in ("TILELANG_LINE_INFO", "PYTORCH_NO_CUDA_MEMORY_CACHING"):
        monkeypatch.setenv(switch, "1")
    command = ["compute-sanitizer", "--report-api-errors", "no", sys.executable, __file__]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    lines, first = inspect.getsourcelines(store_past_the_end)
    line = next(number for number, text in enumerate(lines, first) if "X[n - 1]" in text)
    assert "Invalid __global__ write" in report and f"test_inspection.py:{line}" in report


if __name__ == "__main__":
    store_past_the_end()
