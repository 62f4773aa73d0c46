"""An exported C file checks and launches as the launcher does."""

import ctypes
import itertools
import subprocess
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.__main__ import main
from tilelang.cuda.codegen import simulator
from tilelang.jit import export
from tilelang.runtime._launcher import Launcher
from tilelang.runtime.gpu import GpuModule

CALLER = r"""
#include <cstdio>
#include <vector>
#include "product.h"

extern "C" {
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void**, int), cuCtxSetCurrent(void*), cuStreamCreate(void**, unsigned);
int cuMemAlloc_v2(void**, size_t), cuMemcpy(void*, const void*, size_t), cuCtxSynchronize();
}

int main() {
  const int rows = 20000, k = 192;
  void *context, *stream, *a, *b, *c;
  cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context), cuStreamCreate(&stream, 0);
  const uint16_t halves[] = {0x0000, 0x3c00, 0x4000, 0x4200};  // 0, 1, 2 and 3.
  std::vector<uint16_t> left(rows * k + 1), right(k * 64);
  std::vector<float> result(rows * 64);
  for (size_t i = 0; i < left.size(); ++i) left[i] = halves[i % 7 % 4];
  for (size_t i = 0; i < right.size(); ++i) right[i] = halves[i % 5 % 4];
  cuMemAlloc_v2(&a, 2 * left.size()), cuMemAlloc_v2(&b, 2 * right.size()), cuMemAlloc_v2(&c, 4 * result.size());
  cuMemcpy(a, left.data(), 2 * left.size()), cuMemcpy(b, right.data(), 2 * right.size());
  for (int skipped = 0; skipped < 2; ++skipped) {  // The second is misaligned.
    const int code = product((uint16_t*)a + skipped, b, 0.5f, c, rows, k, stream);
    cuCtxSynchronize(), cuMemcpy(result.data(), c, 4 * result.size());
    int wrong = 0;
    for (int i = 0; i < rows * 64; ++i) {
      int sum = 0;
      for (int j = 0; j < k; ++j) sum += (skipped + i / 64 * k + j) % 7 % 4 * ((j * 64 + i % 64) % 5 % 4);
      wrong += result[i] != sum * 0.5f;
    }
    printf("%s, %d wrong\n", product_error(code), wrong);
  }
  puts(product_error(product(left.data(), b, 0.5f, c, rows, k, stream)));
}
"""


def product():
    rows, k = T.dynamic("rows, k")

    @T.prim_func
    def main(
        A: T.Tensor((rows, k), T.float16), B: T.Tensor((k, 64), T.float16), scale: T.float32, C: T.Tensor((rows, 64))
    ):
        assert k % 8 == 0, 'k is no "multiple" of 8 */'
        sums = T.alloc_global((rows, 64), T.float32)
        with T.Kernel(T.ceildiv(rows, 64)) as bx:
            a, b = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
            c = T.alloc_fragment((64, 64), T.float32)
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=2):
                T.copy(A[bx * 64, step * 64], a)
                T.copy(B[step * 64, 0], b)
                T.gemm(a, b, c)
            T.copy(c, sums[bx * 64, 0])
        with T.Kernel(rows, threads=32) as row:
            for j in T.Parallel(64):
                C[row, j] = sums[row, j] * scale

    return main


def build(*arguments):
    done = subprocess.run([simulator.host_compiler(), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def with_stand_in_driver(tmp_path):
    """product.c as a library that runs on the simulator, and the variants in product.tlk."""
    files = tmp_path / "product.c", Path(__file__).with_name("stand_in_driver.c")
    build("-shared", "-fPIC", "-Wl,-Bsymbolic", "-xc", files[0], "-xc", files[1], "-o", tmp_path / "product.so")
    library, modules = ctypes.CDLL(str(tmp_path / "product.so")), []
    variants = export.read((tmp_path / "product.tlk").read_bytes(), "").variants

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
    def find_kernel(image, name):
        variant = next(item for item in variants if ctypes.string_at(image, len(item.image)) == item.image)
        modules.append(
            simulator.SimulatedModule(simulator.compile_source(variant.source, variant.plan), variant.plan, ())
        )
        for symbol, address in zip(("launch", "encode", "encode_im2col"), modules[-1].entry_points(), strict=True):
            ctypes.c_void_p.in_dll(library, symbol).value = address
        return modules[-1].load(0)[2][[launch["name"] for launch in variant.plan["launches"]].index(name.decode())]

    ctypes.c_void_p.in_dll(library, "find_kernel").value = ctypes.cast(find_kernel, ctypes.c_void_p).value
    find_kernel(variants[0].image, variants[0].plan["launches"][0]["name"].encode())
    library.callback = find_kernel  # Keeps it alive.
    return library, variants


def test_the_c_file_drives_the_simulator_through_a_stand_in_driver(tmp_path):
    tilelang.compile(product(), target="sim").export(tmp_path / "product.tlk")
    assert main(["export-c", str(tmp_path / "product.tlk"), str(tmp_path / "product")]) == 0
    strict = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only", tmp_path / "product.c"]
    build("-xc", "-std=c99", *strict), build("-xc++", *strict)
    library, variants = with_stand_in_driver(tmp_path)
    assert any(isinstance(item, dict) for item in variants[0].plan["launches"][0]["arguments"])
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    library.product.argtypes = [pointer, pointer, ctypes.c_float, pointer, size, size, pointer]
    library.product_error.restype = ctypes.c_char_p
    memory, b, c = (
        torch.randint(-2, 3, (70 * 72 + 1,)).half(),
        torch.randint(-2, 3, (72, 64)).half(),
        torch.zeros(70, 64),
    )

    def call(a, rows=70, k=72):
        return library.product_error(library.product(a, b.data_ptr(), 0.5, c.data_ptr(), rows, k, None)).decode()

    for a in (memory[:-1], memory[1:]):
        assert call(a.data_ptr()) == "no error"
        assert torch.equal(c, a.view(70, 72).float() @ b.float() * 0.5)
    c.zero_()
    assert call(None, rows=0) == "no error"
    assert call(None) == "`A` must be memory of the current context's GPU"
    assert call(memory.data_ptr() + 1) == "`A` must be aligned for its type"
    assert call(memory.data_ptr(), rows=-1) == "`A` must have no negative extent or stride"
    assert call(memory.data_ptr(), rows=2**31) == "The size `rows` must fit in int32"
    assert call(memory.data_ptr(), k=4) == 'The arguments fail an assertion: k is no "multiple" of 8 */'
    ctypes.c_int.in_dll(library, "capability").value = 86
    assert call(memory.data_ptr()) == "The kernel was not exported for this GPU's architecture"
    assert not c.any() and ctypes.c_int.in_dll(library, "allocations").value == 0


@pytest.mark.parametrize(("arch", "capability"), [("sm_90a", 90), ("sm_100", 100), ("sm_121", 121)])
def test_the_descriptors_of_small_tensors_are_mended_on_blackwell(tmp_path, arch, capability):
    kernel = tilelang.compile(product(), target=f"sim -arch={arch}")
    kernel.export(tmp_path / "product.tlk"), kernel.export_c(tmp_path / "product")
    library, (variant, *_) = with_stand_in_driver(tmp_path)
    for name, value in ("capability", capability), ("marks_maps", 1):
        ctypes.c_int.in_dll(library, name).value = value
    module = simulator.SimulatedModule(simulator.compile_source(variant.source, variant.plan), variant.plan, ())
    module.has_faulty_tensor_maps = GpuModule(variant.image, variant.plan, variant.arch).has_faulty_tensor_maps
    entries = library.cuLaunchKernelEx, library.cuTensorMapEncodeTiled, library.cuTensorMapEncodeIm2col
    module.entry_points = lambda: [ctypes.cast(entry, ctypes.c_void_p).value for entry in entries]
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    library.product.argtypes = [pointer, pointer, ctypes.c_float, pointer, size, size, pointer]

    def from_c(a, b, scale, c):
        assert library.product(a.data_ptr(), b.data_ptr(), scale, c.data_ptr(), *a.shape, None) == 0

    def from_python(*arguments):
        Launcher(variant.plan, [], module, None)(*arguments)  # A used one might keep a descriptor.

    # With k = 1024, B has exactly 128 KiB.
    for call, (k, large) in itertools.product([from_c, from_python], [(1016, 0), (1024, 1)]):
        a, b, c = torch.randint(-2, 3, (8, k)).half(), torch.randint(-2, 3, (k, 64)).half(), torch.zeros(8, 64)
        (marked := ctypes.c_int.in_dll(library, "marked_maps")).value = 0
        call(a, b, 0.5, c)
        maps = sum(isinstance(item, dict) for item in variant.plan["launches"][0]["arguments"])
        assert maps >= 2 and marked.value == (maps if capability == 90 else large)
        assert torch.equal(c, a.float() @ b.float() * 0.5)


def test_a_sum_that_the_compiler_splits_gets_its_workspace(tmp_path):
    from examples.gemm import matmul

    kernel = tilelang.compile(matmul.get_tir(16, 64, 4096, out_dtype="float32"), target="sim -arch=sm_90a")
    kernel.export(tmp_path / "product.tlk"), kernel.export_c(tmp_path / "product")
    library, variants = with_stand_in_driver(tmp_path)
    assert [(len(item.plan["workspaces"]), len(item.plan["launches"])) for item in variants] == [(1, 2), (0, 1), (0, 1)]
    memory, b = torch.randint(-2, 3, (16 * 4096 + 1,)).bfloat16(), torch.randint(-2, 3, (64, 4096)).bfloat16()
    for a in (memory[:-1], memory[1:]):
        c = torch.zeros(16, 64)
        assert library.product(*(ctypes.c_void_p(item.data_ptr()) for item in (a, b, c)), None) == 0
        assert torch.equal(c, a.view(16, 4096).float() @ b.float().T)
        assert ctypes.c_int.in_dll(library, "allocations").value == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("target", ["cuda", "cuda -arch=compute_80"])
def test_a_cpp_program_needs_only_the_driver(tmp_path, target):
    tilelang.compile(product(), target=target).export_c(tmp_path / "product")
    (tmp_path / "caller.cpp").write_text(CALLER)
    ctypes.CDLL("libcuda.so.1")
    driver = next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libcuda.so" in line)
    build("-O2", tmp_path / "caller.cpp", tmp_path / "product.c", driver, "-o", tmp_path / "caller")
    lines = subprocess.run([tmp_path / "caller"], capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines == ["no error, 0 wrong"] * 2 + ["`A` must be memory of the current context's GPU"]


@pytest.mark.parametrize("name", ["my-kernel", "tl_load", "main", "größe"])
def test_the_name_must_suit_c(tmp_path, name, capsys):
    with pytest.raises(SystemExit):
        main(["export-c", str(Path(__file__).parents[1] / "fixtures" / "scale-version-1.tlk"), str(tmp_path / name)])
    assert "cannot be the name of a C function" in capsys.readouterr().err and not list(tmp_path.iterdir())
