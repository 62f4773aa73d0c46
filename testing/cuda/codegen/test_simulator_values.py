"""The simulator's checks of global memory, registers and arithmetic. A run-time `case` chooses the fault."""

import re

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import SimulationError


def assert_reports(kernel, arguments, *patterns):
    with pytest.raises(SimulationError) as caught:
        kernel(*arguments)
    assert re.search(".*".join(patterns), str(caught.value), re.DOTALL), caught.value


def test_races_between_blocks():
    @T.prim_func
    def main(X: T.Tensor((100,), "float16"), Y: T.Tensor((100,), "float16"), rows: T.int32, case: T.int32):
        with T.Kernel(2, threads=32) as b:
            if case == 0:
                for i in T.Parallel(64):
                    if i < rows:
                        Y[b * 50 + i] = X[i] + b
            elif case == 1:
                Y[rows + b] = Y[rows + 1 - b] + X[0]
            elif case == 2:
                Y[rows] = X[0]
                T.sync_threads()
                Y[b] = Y[rows]
            else:
                if b == 0:
                    Y[rows] = 0
                T.atomic_add(Y[rows], X[0])

    kernel, x = tilelang.compile(main, target="sim"), torch.ones(100).half()
    kernel(x, y := torch.zeros(100).half(), 50, 0)
    assert y.tolist() == [1] * 50 + [2] * 50
    blocks = r"block \(0, 0, 0\)", r"Parallel\(64", r"block \(1, 0, 0\)", r"Parallel\(64"
    assert_reports(kernel, (x, y * 0, 64, 0), "Race on global memory", "a mask", *blocks)
    assert_reports(kernel, (x, y * 0, 8, 1), r"block \(0,", r"Y\[rows \+ b", r"block \(1,", r"Y\[rows \+ b")
    kernel(x, y := y * 0, 8, 2)  # All store one value.
    assert y[:2].tolist() == [1, 1]
    assert_reports(kernel, (x, y * 0, 8, 3), r"Y\[rows\] = 0", "an atomic by", "T.atomic_add")


def test_a_scatter_with_a_repeated_index():
    @T.prim_func
    def main(Places: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Y[Places[i]] = i + 1

    kernel, places = tilelang.compile(main, target="sim"), torch.randperm(64).int()
    kernel(places, y := torch.zeros(64).int())
    assert y[places.long()].tolist() == list(range(1, 65))
    places[40] = places[3]
    assert_reports(kernel, (places, y * 0), "Race on global memory", "thread 3 ", r"Y\[Places", "thread 40 ")


@pytest.mark.parametrize("order", ["acq_rel", "release", "relaxed"])
def test_the_last_block_needs_a_release_and_an_acquire(order):
    @T.prim_func
    def main(Parts: T.Tensor((3, 32), "int32"), Count: T.Tensor((1,), "int32"), Y: T.Tensor((32,), "int32")):
        with T.Kernel(3, threads=32) as b:
            place = T.alloc_shared((1,), "int32")
            tx = T.get_thread_binding()
            Parts[b, tx] = b + tx + 1
            T.sync_threads()
            if tx == 0:
                place[0] = T.atomic_add(Count[0], 1, memory_order=order, return_prev=True)
            T.sync_threads()
            if place[0] == 2:
                Count[0] = 0
                Y[tx] = Parts[0, 31 - tx] + Parts[1, tx]

    kernel = tilelang.compile(main, target="sim")
    arguments = [torch.zeros(shape).int() for shape in ((3, 32), 1, 32)]
    if order == "acq_rel":
        kernel(*arguments)
        assert arguments[2].tolist() == [34] * 32
    else:
        assert_reports(kernel, arguments, "a release and an acquire", r"Parts\[b, tx\] =", r"Y\[tx\] = Parts")


def test_a_flag_in_shared_memory_orders_two_warps():
    @T.prim_func
    def main(Passed: T.Tensor((1,), "int32"), Y: T.Tensor((1,), "int32"), releases: T.int32):
        with T.Kernel(1, threads=64):
            flag, held = T.alloc_shared((1,), "int32"), T.alloc_shared((1,), "int32")
            T.clear(flag)
            tx = T.get_thread_binding()
            if tx == 32:
                Passed[0], held[0] = 3, 4
                if releases == 1:
                    T.atomic_store(flag[0], 1, "release")
                else:
                    T.atomic_store(flag[0], 1, "relaxed")
            elif tx == 0:
                while T.atomic_load(flag[0], "acquire") == 0:
                    pass
                Y[0] = Passed[0] + held[0]

    kernel, y = tilelang.compile(main, target="sim"), torch.zeros(1).int()
    kernel(y * 0, y, 1)
    assert y.item() == 7
    assert_reports(kernel, (y * 0, y, 0), "Race on", "thread 32", "thread 0")


def test_a_tensor_from_an_address_that_has_another_name():
    @T.prim_func
    def main(X: T.Tensor((32,), "int32"), address: T.int64):
        with T.Kernel(1, threads=32):
            other = T.make_tensor(address, (32,), "int32")
            for i in T.Parallel(32):
                other[i] = X[i] + 1

    kernel, x, y = tilelang.compile(main, target="sim"), torch.zeros(32).int(), torch.zeros(32).int()
    kernel(x, y.data_ptr())
    assert y.tolist() == [1] * 32
    assert_reports(kernel, (x, x.data_ptr()), "T.make_tensor", "a read", r"X\[i\]", "a write", r"other\[i\]")


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
def test_unwritten_registers_are_reported_where_they_matter(dtype):
    @T.prim_func
    def main(X: T.Tensor((256,), dtype), Y: T.Tensor((256,), dtype), written: T.int32, used: T.int32, case: T.int32):
        with T.Kernel(1, threads=32):
            x, y = T.alloc_fragment((256,), dtype), T.alloc_fragment((256,), dtype)
            passed, own = T.alloc_shared((256,), dtype), T.alloc_local((2,), dtype)
            for i in T.Parallel(256):
                if i < written:
                    x[i] = X[i]
            for i in T.Parallel(256):
                y[i] = x[i] * 2
            T.copy(y, passed)
            tx = T.get_thread_binding()
            if case == 0:
                for i in T.Parallel(256):
                    if i < used:
                        Y[i] = passed[i]
            elif case == 1:
                if tx == written:
                    own[0] = X[0]
                Y[tx] = T.shfl_sync(own[0], used)
            else:
                own[written] = X[0]
                if own[used] > 0:
                    Y[tx] = 1

    kernel, x = tilelang.compile(main, target="sim"), torch.ones(256, dtype=getattr(torch, dtype))
    kernel(x, y := x * 0, 101, 101, 0)
    assert y.tolist() == [2] * 101 + [0] * 155
    first_read = r"x\[i\] \* 2" if dtype != "float16" else ""  # Halves are read in pairs, through a pointer.
    assert_reports(kernel, (x, y, 101, 102, 0), "before anything was written", first_read, "reaches", "passed")
    kernel(x, y, 5, 5, 1)
    assert y[:32].tolist() == [1] * 32
    assert_reports(kernel, (x, y, 5, 6, 1), "before anything was written", "shfl_sync")
    kernel(x, y, 1, 1, 2)
    assert_reports(kernel, (x, y, 1, 0, 2), "before anything was written", r"if own\[used", "steers")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_a_gemm_that_adds_to_an_unwritten_accumulator(arch):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float16"), clears: T.int32):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=clears == 1)
            T.copy(c, C)

    kernel, a = tilelang.compile(main, target=f"sim -arch={arch}"), torch.ones(64, 64).half()
    kernel(a, c := a * 0, 1)
    assert torch.equal(c, a * 64)
    assert_reports(kernel, (a, c, 0), "before anything was written", r"T\.gemm", "reaches", r"T\.copy\(c")


def test_an_index_that_lands_on_another_row():
    @T.prim_func
    def main(Y: T.Tensor((32,), "int32"), column: T.int32, space: T.int32):
        with T.Kernel(1, threads=32):
            tile, own = T.alloc_shared((32, 4), "int32"), T.alloc_local((2, 4), "int32")
            held = T.alloc_fragment((2, 4), "int32")
            T.fill(tile, 1)
            T.fill(own, 2)
            for row in T.unroll(2):
                for place in T.unroll(4):
                    held[row, place] = 3
            for i in T.Parallel(32):
                Y[i] = tile[i // 2, column] if space == 0 else own[0, column] if space == 1 else held[0, column]

    kernel, y = tilelang.compile(main, target="sim"), torch.zeros(32).int()
    for space, name in enumerate(("tile", "own", "held")):
        kernel(y, 3, space)
        assert y.tolist() == [space + 1] * 32
        assert_reports(kernel, (y, 4, space), f"outside `{name}", r"Y\[i\] = tile")


def test_sums_of_a_tile_wrap(on):
    @T.prim_func
    def main(X: T.Tensor((4, 4), "int32"), Y: T.Tensor((3, 4, 4), "int32")):
        with T.Kernel(1, threads=32):
            T.gemm(X, X, Y[0, :, :])
            T.cumsum(X, Y[1, :, :])
            T.reduce_sum(X, Y[2, 0, :], 0)

    x = on.randint(2**30, 2**31, 4, 4)
    on.compile(main)(x, y := on.zeros(3, 4, 4, dtype=torch.int32))
    x, y = x.cpu().long(), y.cpu()
    assert torch.equal(y[0], (x @ x).int()) and torch.equal(y[1], x.cumsum(0).int()) and torch.equal(y[2, 0], y[1, -1])


def test_the_active_mask_follows_branches():
    @T.prim_func
    def main(Y: T.Tensor((2, 32), "uint32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            if tx % 3 == 1:
                Y[0, tx] = T.activemask()
            Y[1, tx] = T.activemask()

    tilelang.compile(main, target="sim")(y := torch.zeros(2, 32, dtype=torch.uint32))
    assert y[0, 1::3].tolist() == [0x92492492] * 11 and y[1].tolist() == [2**32 - 1] * 32


def test_signed_overflow():
    @T.prim_func
    def main(X: T.Tensor((2,), "int32"), Y: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=1):
            Y[0] = X[0] * 0x7FEB352D  # A hash wraps, and so does an atomic.
            T.atomic_add(Y[1], X[0])
            Y[2] = X[0] * X[1]

    kernel, y = tilelang.compile(main, target="sim"), torch.full((3,), 2**31 - 1).int()
    kernel(torch.tensor([2**16, 2**14]).int(), y)
    assert y.tolist() == [0x352D << 16, 2**16 - 1 - 2**31, 2**30]
    assert_reports(kernel, (torch.tensor([2**16, 2**15]).int(), y), "Signed overflow in a product", r"X\[0\] \* X")


def test_arithmetic_without_a_meaning():
    @T.prim_func
    def main(X: T.Tensor((1,), "int32"), Y: T.Tensor((4,), "int32"), count: T.int32, stride: T.int32, divisor: T.int32):
        with T.Kernel(1, threads=1):
            Y[0] = X[0] << T.min(count, 5)
            Y[1] = X[X[0] * stride]
            Y[2] = X[0] // divisor
            Y[3] = T.abs(X[0])

    kernel, y = tilelang.compile(main, target="sim"), torch.zeros(4).int()
    four, least = torch.tensor([4]).int(), torch.tensor([-(2**31)]).int()
    kernel(least, y, 0, 0, 2)
    assert y.tolist() == [-(2**31), -(2**31), -(2**30), -(2**31)]
    assert_reports(kernel, (four, y, -30, 0, 1), "count is negative", "T.min")
    assert_reports(kernel, (four, y, 0, 2**30, 1), "Signed overflow in a product", "stride")
    assert_reports(kernel, (four, y, 0, 0, 0), "division by zero", "divisor")
    assert_reports(kernel, (least, y, 0, 0, -1), "least integer by -1", "divisor")


def test_a_product_of_data_is_exact_in_the_index_of_a_long_dim():
    @T.prim_func
    def main(
        X: T.Tensor((2**31 + 8,), "uint8"),
        Rows: T.Tensor((1,), "int32"),
        Y: T.Tensor((3, 4), "int32"),
        stride: T.int32,
        case: T.int32,
    ):
        with T.Kernel(1, threads=32):
            start, kept = Rows[0] * stride, T.alloc_var("int32")
            for j in T.Parallel(4):
                Y[0, j] = X[Rows[0] * stride + j]
                Y[1, j] = X[start + j]
            T.copy(X[start : start + 4], Y[2, :])
            if case == 1:
                kept = Rows[0] * stride
                Y[0, 0] = X[kept]

    x, rows, y = torch.empty(2**31 + 8, dtype=torch.uint8), torch.tensor([2**19]).int(), torch.zeros(3, 4).int()
    x[2**31 :] = torch.arange(1, 9)
    kernel = tilelang.compile(main, target="sim")
    kernel(x, rows, y, 4096, 0)
    assert y.tolist() == [[1, 2, 3, 4]] * 3
    assert_reports(kernel, (x, rows, y, 4096, 1), "Signed overflow in a product", "kept = ")


def test_a_store_that_all_threads_make_races_with_another_blocks_read():
    @T.prim_func
    def main(Y: T.Tensor((8,), "int32"), step: T.int32):
        with T.Kernel(4, threads=32) as b:
            Y[b + step] = Y[b] + 1

    kernel = tilelang.compile(main, target="sim")
    kernel(y := torch.zeros(8, dtype=torch.int32), 4)
    assert y.tolist() == [0] * 4 + [1] * 4
    assert_reports(kernel, (torch.zeros_like(y), 1), "Race on global memory", "block \\(0", "block \\(1")


@pytest.mark.parametrize("dtype", ["float32", "int32", "float16"])
def test_an_unwritten_part_of_a_workspace(dtype):
    @tilelang.jit(target="sim")
    def main(written: T.int32, used: T.int32):
        Y, Work = T.empty((128,), dtype), T.alloc_global((128,), dtype)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(128):
                if i < written:
                    Work[i] = -11  # Its low bytes are those of garbage.
        with T.Kernel(1, threads=32):
            part = T.alloc_fragment(128, dtype)
            T.copy(Work, part)
            for i in T.Parallel(128):
                Y[i] = 0
                if i < used:
                    Y[i] = part[i]
        return Y

    assert main(64, 64).tolist() == [-11] * 64 + [0] * 64
    assert_reports(main, (64, 65), "before anything was written", "T.copy\\(Work, part", "reaches global memory")


@pytest.mark.parametrize("dtype", ["int8", "int16", "float8_e4m3"])
@pytest.mark.parametrize("is_staged", [False, True])
def test_one_unwritten_narrow_element_among_real_ones_that_look_like_it(dtype, is_staged):
    @T.prim_func
    def main(X: T.Tensor((512,), dtype), Y: T.Tensor((512,), dtype), skipped: T.int32, unread: T.int32):
        with T.Kernel(1, threads=32):
            first, second, tile = (alloc(512, dtype) for alloc in (T.alloc_fragment, T.alloc_fragment, T.alloc_shared))
            for i in T.Parallel(512):
                if i != skipped:
                    first[i] = X[i]
            if is_staged:
                T.copy(first, tile), T.copy(tile, second)
            if unread < 0:
                T.copy(second if is_staged else first, Y)
            else:
                for i in T.Parallel(512):
                    if i != unread:
                        Y[i] = (second if is_staged else first)[i]

    kernel, kind = tilelang.compile(main, target="sim"), T.dtype(dtype).as_torch()
    x = torch.tensor([0xF5, 0xFF], dtype=torch.uint8).repeat(256 * kind.itemsize).view(kind)
    for skipped in -1, 37:
        kernel(x, y := torch.zeros_like(x), skipped, skipped)
        assert (y.view(torch.uint8) != x.view(torch.uint8)).sum() == (skipped > 0) * kind.itemsize
    assert_reports(kernel, (x, y, 37, -1), "before anything was written", "reaches global memory")
    assert_reports(kernel, (x, y, 37, 36), "before anything was written", "reaches global memory")


@pytest.mark.parametrize(("dtype", "total"), [("float16", "float32"), ("int8", "int32")])
@pytest.mark.parametrize(("arch", "load"), [("sm_90a", "tma_fetch"), ("sm_80", "move_async")])
def test_an_unwritten_element_that_is_loaded_asynchronously(dtype, total, arch, load):
    @T.prim_func
    def main(B: T.Tensor((64, 256), dtype), Y: T.Tensor((64, 64), total), skipped: T.int32, rows: T.int32):
        W = T.alloc_global((64, 256), dtype)
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(64, 256):
                if i * 256 + j != skipped:
                    W[i, j] = -1
        with T.Kernel(1, threads=128):
            a, b, c = (
                T.alloc_shared((64, 64), dtype),
                T.alloc_shared((64, 64), dtype),
                T.alloc_fragment((64, 64), total),
            )
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(W[0, k * 64], a), T.copy(B[0, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                if i < rows:
                    Y[i, j] = c[i, j]

    kernel, b = tilelang.compile(main, target=f"sim -arch={arch}"), torch.ones(64, 256, dtype=getattr(torch, dtype))
    assert load in kernel.get_kernel_source()
    kernel(b, y := torch.zeros(64, 64, dtype=getattr(torch, total)), 63 * 256 + 5, 63)
    assert (y[:63] == -256).all()
    assert_reports(kernel, (b, y, 63 * 256 + 5, 64), "before anything was written", r"T.copy\(W", "reaches global")
