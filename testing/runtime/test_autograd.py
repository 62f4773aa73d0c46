"""Autograd learns of a kernel's writes, and never silently loses a gradient through one."""

import functools

import pytest
import torch
from torch.autograd import forward_ad

import tilelang
import tilelang.language as T
from tilelang.errors import ArgumentError, GradientError


@functools.cache
def double(target, out_idx=None):
    @T.prim_func
    def double(X: T.Tensor((64,), T.float32), Y: T.Tensor((64,), T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(64):
                Y[i] = X[i] * 2

    return tilelang.compile(double, out_idx, target=target)


@pytest.fixture(params=["sim", "pto", *["cuda"] * torch.cuda.is_available()])
def target(request):
    return request.param


def ones(target, **options):
    return torch.ones(64, device="cuda" if target == "cuda" else "cpu", **options)


def test_a_write_to_a_saved_tensor_is_noticed(target):
    w, x, y = ones(target, requires_grad=True), ones(target), ones(target)
    of_the_read, of_the_written = (w * x).sum(), (w * y).sum()
    double(target)(x, y)
    of_the_read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_the_written.backward()
    with torch.inference_mode():
        double(target)(x, y := ones(target))
    assert y[0] == 2


def test_backward_through_a_kernel_raises(target):
    x, y = ones(target, requires_grad=True), ones(target)
    double(target)(x, y[:])
    for result in (double(target, 1)(x), y):
        assert result[0] == 2
        with pytest.raises(GradientError, match="through the kernel `double`"):
            (result + x).sum().backward()
    with forward_ad.dual_level(), pytest.raises(GradientError):
        double(target, 1)(forward_ad.make_dual(ones(target), ones(target)))


def test_a_kernel_that_needs_no_gradient_leaves_no_history(target):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: double(target, 1)(x))
        backward = staticmethod(lambda ctx, gradient: double(target, 1)(gradient.contiguous()))

    x = ones(target, requires_grad=True)
    Double.apply(x).sum().backward()
    assert x.grad.tolist() == [2] * 64
    with torch.no_grad():
        assert not double(target, 1)(x).requires_grad
    double(target)(x.grad, x)  # As an optimiser does.
    assert x.is_leaf and x[0] == 4
    with pytest.raises(ArgumentError, match="leaf that requires grad"):
        double(target)(ones(target, requires_grad=True), x)


def test_writes_through_pointers_count_and_pointers_to_const_do_not(on):
    @T.prim_func
    def main(source: T.ptr, destination: T.ptr, Lent: T.Tensor((1,), T.float32)):
        with T.Kernel(1, threads=1):
            T.import_source("__device__ inline float first(const float* p) { return *p; }")
            X, Y = T.make_tensor(source, (1,), T.float32), T.make_tensor(destination, (1,), T.float32)
            Y[0] = X[0] + T.call_extern("float32", "first", T.address_of(Lent[0]))

    tensors = [on.tensor([value]) for value in (1.0, 0.0, 2.0)]
    before = [tensor._version for tensor in tensors]
    on.compile(main)(*tensors)
    assert tensors[1].item() == 3
    assert [tensor._version > version for tensor, version in zip(tensors, before, strict=True)] == [False, True, False]


def test_a_store_through_a_pointer_to_const_counts(on):
    @T.prim_func
    def main(X: T.Tensor((1,), T.float32)):
        with T.Kernel(1, threads=1, prelude="__device__ inline void bump(const float* p) { *(float*)p += 1; }"):
            T.call_extern("handle", "bump", X)

    x = on.zeros(1)
    before = x._version
    on.compile(main)(x)
    assert x.item() == 1 and x._version > before


def test_a_pointer_that_is_declared_written_counts(on):
    one = T.Tensor((1,), T.float32)

    @T.prim_func
    def main(Read: one, Updated: one, Both: one):
        with T.Kernel(1, threads=1):
            T.import_source("__device__ inline void add(const float* p, float* q) { *q += *p; }")
            T.call_extern("handle", "add", Read.data, T.access_ptr(Updated, "rw"))
            T.call_extern("handle", "add", Both.access_ptr("r"), Both.access_ptr("w"))

    tensors = [on.tensor([value]) for value in (1.0, 2.0, 4.0)]
    before = [tensor._version for tensor in tensors]
    on.compile(main)(*tensors)
    assert [tensor.item() for tensor in tensors] == [1, 3, 8]
    assert [tensor._version > version for tensor, version in zip(tensors, before, strict=True)] == [False, True, True]


def test_a_lent_address_counts_unless_the_prototype_says_const(on, tmp_path):
    (tmp_path / "inner.h").write_text("template <int N, class T> __device__ T peek(int, T const* p) { return *p; }")
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    prelude = """
    // void bump(const float* p);
    __device__ inline void bump(float* const p) { *p += 1; }
    __device__ inline void bump_at(long long address) { bump((float*)address); }
    namespace lib { __device__ inline float get(const float p[]) { return peek<1>(0, p); } }
    __device__ inline float mixed(const int* p) { return *p; }
    __device__ inline float mixed(float* p) { return *p += 1; }
    #define PEEK(p) (*(p) += 1)
    """
    one = T.Tensor((1,), T.float32)

    @T.prim_func
    def main(Read: one, A: one, B: one, C: one, D: one, E: one, F: one, G: one, H: one, p: T.ptr):
        with T.Kernel(1, threads=1, prelude=prelude):
            for pointer in (T.address_of(A[0]), B.data, C, D.access_ptr(), T.access_ptr(E)):
                T.call_extern("handle", "bump", pointer)
            T.call_extern("handle", "bump_at", p)
            T.call_extern("float32", "mixed", F)
            T.call_extern("float32", "PEEK", G)
            read = T.call_extern("float32", "lib::get", Read) + T.call_extern("float32", "peek<2>", 0, Read.data)
            T.make_tensor(T.int64(H.data), (1,))[0] = read + 1

    tensors = [on.zeros(1) for _ in range(10)]
    before = [tensor._version for tensor in tensors]
    on.compile(main, compile_flags=["-include", str(tmp_path / "outer.h")])(*tensors)
    assert [tensor.item() for tensor in tensors] == [0] + [1] * 9
    assert [tensor._version > old for tensor, old in zip(tensors, before, strict=True)] == [False] + [True] * 9
