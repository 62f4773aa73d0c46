"""CUDA text that a program brings, pointers, and printing."""

import ctypes

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import CompileError, UnsupportedError

HELPERS = """
#include <cstdint>
__device__ int take_ticket(int* counter) { return atomicAdd(counter, 1); }
__device__ void fill_row(float* row, const half_t* from, int count) {
  for (int i = 0; i < count; ++i) row[i] = float(from[i]) * 2;
}
template <int By> __device__ half_t scaled(half_t x) { return x * By; }
"""


def test_calls_happen_once_and_only_when_chosen(on):
    @T.prim_func
    def main(Counter: T.Tensor(1, T.int32), Y: T.Tensor(8, T.int32)):
        with T.Kernel(1, threads=1, prelude=HELPERS):
            take_ticket = T.call_extern("int32", "take_ticket", T.address_of(Counter[0]))
            Y[0] = take_ticket + take_ticket
            Y[T.call_extern("int32", "take_ticket", Counter.data)] = 7
            T.call_extern("handle", "take_ticket", Counter)
            T.evaluate(T.call_extern("int32", "take_ticket", T.access_ptr(Counter, "rw")))
            Y[1] = T.if_then_else(Y[0] < 0, T.call_extern("int32", "take_ticket", Counter), -1)

    counter, y = on.tensor([3], torch.int32), on.zeros(8, dtype=torch.int32)
    on.compile(main)(counter, y)
    assert counter.item() == 7 and y.tolist() == [6, -1, 0, 0, 7, 0, 0, 0]


def test_pointers_to_every_space(on):
    @T.prim_func
    def main(X: T.Tensor((4, 8), T.float16), Y: T.Tensor((4, 8)), Z: T.Tensor((4, 2))):
        with T.Kernel(1, threads=4):
            T.import_source(HELPERS)
            t = T.get_thread_binding()
            tile, own = T.alloc_shared((4, 8), T.float32), T.alloc_local(8, T.float32)
            T.call_extern("handle", "fill_row", T.access_ptr(tile[t, 0], "w"), T.access_ptr(X, "r", offset=t * 8), 8)
            source = T.tvm_access_ptr(T.type_annotation(T.float16), X.data, t * 8 + 3, 1, 1)
            T.call_extern("handle", "fill_row", T.address_of(own[2]), source, 1)
            Z[t, 0] = own[2]
            Z[t, 1] = T.call_extern(T.float16, "scaled<4>", X[t, 0])
            for i, j in T.Parallel(4, 8):
                Y[i, j] = tile[3 - i, j]

    x = on.randn(4, 8, dtype=torch.float16)
    y, z = on.compile(main, [1, 2])(x)
    assert torch.equal(y, x.float().flip(0) * 2) and torch.equal(z, torch.stack([x[:, 3] * 2, x[:, 0] * 4], 1).float())
    assert "fill_row" in tilelang.compile(main, target={"kind": "cuda", "arch": "sm_90a"}).get_kernel_source()


def test_included_files_see_the_dims_of_the_block(on, tmp_path):
    @T.prim_func
    def main(Y: T.Tensor((2, 3, 4), T.int32)):
        with T.Kernel(1, threads=(4, 3, 2)):
            x, y, z = T.get_thread_bindings()
            Y[z, y, x] = T.call_extern("int32", "place")

    header = tmp_path / "my helpers.h"
    for bias in (0, 100):
        body = f"(threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x + {bias}"
        header.write_text(f"__device__ int place() {{ return {body}; }}")
        kernel = on.compile(main, -1, compile_flags=["-O3", "-include", str(header)])
        assert kernel().flatten().tolist() == list(range(bias, bias + 24))


def test_inline_ptx_on_the_simulator_is_explained():
    @T.prim_func
    def main(Y: T.Tensor(1)):
        with T.Kernel(1, prelude='__device__ float f(float x) { asm("ex2.approx.f32 %0, %0;" : "+f"(x)); return x; }'):
            Y[0] = T.call_extern("float32", "f", 1.0)

    with pytest.raises(CompileError, match="Inline PTX"):
        tilelang.compile(main, target="sim")


def test_a_pointer_into_an_inexact_layout_is_refused():
    with pytest.raises(UnsupportedError, match="cannot be kept exactly"):

        @T.prim_func
        def main():
            with T.Kernel(1):
                tile = T.alloc_shared((8, 8), T.float32)
                T.annotate_layout({tile: lambda i, j: (j, i)})
                T.call_extern("handle", "use", T.address_of(tile[0, 0]))


def test_print(on, capfd):
    @T.prim_func
    def main(X: T.Tensor(3, T.float16)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment(3, T.float16)
            T.copy(X, tile)
            T.print(tile, msg='100%s "sure"')
            if T.get_thread_binding() == 5:
                T.print(T.int64(-(2**40)))

    on.compile(main)(on.tensor([1.5, -2, 3], torch.float16))
    if on.target == "cuda":
        torch.cuda.synchronize()
        ctypes.CDLL(None).fflush(None)
    lines = [f'100%s "sure": block (0, 0, 0), thread (0, 0, 0): tile[{i}] = {x}' for i, x in enumerate((1.5, -2, 3))]
    assert sorted(capfd.readouterr().out.splitlines()) == [*lines, f"block (0, 0, 0), thread (5, 0, 0): {-(2**40)}"]


def test_ptx_mma(on):
    @T.prim_func
    def main(A: T.Tensor((16, 16), T.float16), B: T.Tensor((8, 16), T.float16), C: T.Tensor((16, 8))):
        with T.Kernel(1, threads=32):
            row, column = T.get_lane_idx() // 4, T.get_lane_idx() % 4 * 2
            a, b, c = T.alloc_local(4, T.uint32), T.alloc_local(8, T.float16), T.alloc_local(4, T.float32)
            for i in T.unroll(4):
                first = column + i // 2 * 8
                a[i] = T.reinterpret(A[row + i % 2 * 8, first : first + 2], T.uint32)
                b[4 + i], c[i] = B[row, first + i % 2], 1
            T.ptx_mma("float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32", a.data, 0, b.data, 4, c.data, 0)
            for i in T.unroll(4):
                C[row + i // 2 * 8, column + i % 2] = c[i]

    a, b = on.randint(-4, 5, 16, 16, dtype=torch.float16), on.randint(-4, 5, 8, 16, dtype=torch.float16)
    assert torch.equal(on.compile(main, -1)(a, b), a.float() @ b.float().T + 1)
