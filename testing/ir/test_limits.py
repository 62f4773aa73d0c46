"""Past a limit, a refusal at the user's line comes quickly. Within them, compile time grows with the body."""

import functools
import sys
import time

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import ResourceError
from tilelang.ir import limits

HOPPER = {"kind": "cuda", "arch": "sm_90a"}


def refused(build, message, line):
    began = time.process_time()
    with pytest.raises(ResourceError, match=message) as caught:
        tilelang.lower(build(), HOPPER)
    assert caught.value.location.file == __file__ and line in caught.value.location.text
    assert time.process_time() - began < 20


@pytest.mark.parametrize(
    ("allocate", "shape", "message"),
    [
        (T.alloc_shared, (256, 256), "262144 bytes of shared memory"),
        (T.alloc_shared, (10**6, 10**6), "bytes of shared memory"),
        (T.alloc_fragment, (1024, 1024), "8192 elements"),
        (T.alloc_fragment, (10**6, 10**6), "elements of the fragment"),
        (T.alloc_local, (10**8,), "local arrays"),
        (T.alloc_fragment, (2,) * 13, "13 dims"),
    ],
)
def test_a_buffer_that_is_too_large(allocate, shape, message):
    def build():
        @T.prim_func
        def main(X: T.Tensor(shape, "float32")):
            with T.Kernel(1, threads=128):
                tile = allocate(shape, "float32")
                T.copy(X, tile)
                T.fill(tile[(slice(0, 1),) * len(shape)], 0)
                T.copy(tile, X)

        return main

    refused(build, message, "allocate(shape")


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("spare", [0, 20 << 10, 48 << 10])
def test_a_pipeline_gives_way_to_the_programs_own_buffers(on, stages, spare):
    """`a` and one of the right operands are live at once; overlapped gemms would keep both."""
    words = (232448 - spare - 2 * 64 * 64 * 2) // 4

    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), B: T.Tensor((256, 67), "float16"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            table, c = T.alloc_shared((words,), "float32"), T.alloc_fragment((64, 64), "float32")
            a, first, second = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            T.fill(table, 5)
            T.clear(c)
            for k in T.Pipelined(4, num_stages=stages):
                T.copy(A[0, k * 64], a)
                T.copy(B[k * 64, 0], first)
                T.gemm(a, first, c)
                T.copy(B[k * 64, 3], second)
                T.gemm(a, second, c)
            for i, j in T.Parallel(64, 64):
                Y[i, j] = c[i, j] + table[words - 1 - i]

    a, b = on.randint(-3, 4, 64, 256, dtype=torch.float64), on.randint(-3, 4, 256, 67, dtype=torch.float64)
    kernel = on.compile(main, -1)
    assert torch.equal(kernel(a.half(), b.half()).double(), a @ (b[:, :64] + b[:, 3:]) + 5)
    assert spare or "to fit shared memory" in kernel.explain()


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_padding_gives_way_to_the_programs_own_buffers(on, is_asked_for):
    words = (232448 - 9 * 64 * 2 - 4 * 144) // 4

    @T.prim_func
    def main(A: T.Tensor((9, 64), "float16"), Y: T.Tensor((9, 9), "float32")):
        with T.Kernel(1, threads=128):
            tables = [T.alloc_shared((size,), "float32") for size in (words, 36, 36, 36, 36)]
            a, c = T.alloc_shared((9, 64), "float16"), T.alloc_fragment((9, 9), "float32")
            if is_asked_for:
                T.annotate_layout({a: tilelang.layout.make_swizzled_layout(a)})
            for table in tables:
                T.fill(table, 1)
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(9, 9):
                Y[i, j] = c[i, j] + sum(table[i + j] for table in tables)

    a = on.randint(-3, 4, 9, 64, dtype=torch.float64)
    assert torch.equal(on.compile(main, -1)(a.half()).double(), a @ a.T + 5)


def test_staging_and_scratch_borrow_from_a_full_shared_memory(on):
    words = (232448 - 96 * 4) // 4

    @T.prim_func
    def main(X: T.Tensor((96, 96), "int32"), Y: T.Tensor((96, 96), "int32"), Table: T.Tensor((words,), "int32")):
        with T.Kernel(1, threads=128):
            table, row = T.alloc_shared((words,), "int32"), T.alloc_shared((96,), "int32")
            f, g, top = (T.alloc_fragment(shape, "int32") for shape in ((96, 96), (96, 96), (96,)))
            T.copy(Table[1000:], table[1000:])
            T.copy(X, f)
            T.copy(X[0, :], row)
            for _ in T.serial(2):
                for i, j in T.Parallel(96, 96):
                    g[i, j] = f[j, i] - f[i, j] + row[j]
                T.cumsum(g, f, dim=0)
                T.reduce_max(f, top, dim=0)
                T.copy(top, row)
            T.copy(f, Y)
            for i in T.Parallel(words - 1000):
                Table[1000 + i] = table[words - 1 - i]

    x, table = on.randint(-3, 4, 96, 96), on.randint(0, 999, words)
    want, row, turned = x, x[0], table[1000:].flip(0)
    for _ in range(2):
        want = (want.T - want + row).cumsum(0).int()
        row = want.amax(0)
    kernel = on.compile(main, 1)
    assert torch.equal(kernel(x, table), want) and torch.equal(table[1000:], turned)
    assert "borrow" in kernel.explain()


@pytest.mark.parametrize("dtype", ["int8", "float16", "int32", "int64"])
def test_a_partly_written_fragment_is_staged_in_borrowed_bytes(on, dtype):
    words = 232448 // 4

    @T.prim_func
    def main(X: T.Tensor((64,), dtype), Y: T.Tensor((33,), dtype), Table: T.Tensor((words,), "int32")):
        with T.Kernel(1, threads=64):
            table, f = T.alloc_shared((words,), "int32"), T.alloc_fragment((64,), dtype)
            T.copy(Table, table)
            for i in T.Parallel(64):
                if i < 33:
                    f[i] = X[i]
            for i in T.Parallel(33):
                Y[i] = f[32 - i]
            for i in T.Parallel(words):
                Table[i] = table[words - 1 - i]

    x, table = on.randint(-99, 99, 64, dtype=getattr(torch, dtype)), on.randint(0, 999, words)
    kernel, turned = on.compile(main, 1), table.flip(0)
    assert torch.equal(kernel(x, table), x[:33].flip(0)) and torch.equal(table, turned)
    assert "borrow" in kernel.explain()


@pytest.mark.parametrize("first, count", [(0, 128), (64, 64), (32, 8)])
def test_a_full_shared_memory_leaves_room_for_reducers_and_votes(on, first, count):
    """The reducer's sums outlive uses of the table, and threads with different trip counts iterate in step."""
    words = 232448 // 4 - 128

    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Sums: T.Tensor((200,), "int32"), Table: T.Tensor((words,), "int32")):
        with T.Kernel(1, threads=128):
            table, row = T.alloc_shared((words,), "int32"), T.alloc_shared((128,), "int32")
            sums, own = T.alloc_reducer((200,), "int32", "sum"), T.get_thread_binding() - first
            T.pdl_sync()
            T.copy(Table, table)
            T.copy(X, row)
            T.fill(sums, 0)
            for _ in T.serial(2):
                if own >= 0 and own < count:
                    for _step in T.serial(own % 3):
                        neighbour = row[(own + 1) % count]
                        row[own] = neighbour + 1
                for i in T.Parallel(128):
                    sums[row[i] % 200] += i
                for i in T.Parallel(words):
                    table[i] += 1
            T.finalize_reducer(sums)
            T.copy(sums, Sums)
            T.copy(table, Table)

    x, table = on.randint(0, 999, 128), on.randint(0, 999, words)
    row, want, raised = x.tolist(), [0] * 200, table + 2
    for _ in range(2):
        for step in range(2):
            row[:count] = [row[(own + 1) % count] + 1 if step < own % 3 else row[own] for own in range(count)]
        for i, value in enumerate(row):
            want[value % 200] += i
    kernel = on.compile(main, 1)
    assert kernel(x, table).tolist() == want and torch.equal(table, raised)
    assert "borrow" in kernel.explain()


def test_the_programs_own_buffers_are_too_large_together():
    def build():
        @T.prim_func
        def main(X: T.Tensor((4, 32768), "float32")):
            with T.Kernel(1):
                a, b = (T.alloc_shared((32768,), "float32") for _ in range(2))
                for k in T.Pipelined(3, num_stages=3):
                    T.copy(X[k, :], a)
                    T.copy(X[3, :], b)
                    for i in T.Parallel(32768):
                        X[k, i] = a[32767 - i] + b[32767 - i]

        return main

    refused(build, "needs 262144 bytes", "T.alloc_shared")


def test_a_reduction_that_is_too_large():
    def build():
        @T.prim_func
        def main(X: T.Tensor((10**9,), "float32"), Y: T.Tensor((1,), "float32")):
            with T.Kernel(1):
                T.reduce_sum(X, Y)

        return main

    refused(build, "elements of the fragment", "T.reduce_sum")


@pytest.mark.parametrize("grid", [(2**31,), (70000, 70000)])
def test_too_many_blocks(grid):
    def build():
        @T.prim_func
        def main(X: T.Tensor((1,), "float32")):
            with T.Kernel(*grid):
                X[0] = 0

        return main

    refused(build, "blocks; the limit", "T.Kernel")


def test_a_grid_taller_than_the_hardware_allows(on):
    @T.prim_func
    def main(X: T.Tensor((66000,), "int32")):
        with T.Kernel(1, 66000, threads=1) as (_, row):
            X[row] = row

    assert on.compile(main, -1)().tolist() == list(range(66000))


def test_too_many_statements(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STATEMENTS", 500)

    def build():
        @T.prim_func
        def main(X: T.Tensor((1,), "float32")):
            with T.Kernel(1):
                for _ in iter(int, 1):
                    X[0] += 1

        return main

    refused(build, "500 statements", "X[0] += 1")


def folded(step, count):
    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                Y[i] = functools.reduce(step, [X[i]] * count)

    return main


def test_expressions_that_are_too_large(on):
    refused(lambda: folded(lambda total, _: total * total, 60), "An expression has over", "Y[i] =")
    refused(lambda: folded(lambda total, term: total + term, 5000), "An expression has over", "Y[i] =")
    x, count = on.randint(0, 9, 256, dtype=torch.float32), limits.MAX_EXPRESSION_DEPTH - 2
    assert torch.equal(on.compile(folded(lambda total, term: total + term, count), -1)(x), x * count)


def test_a_huge_unrolled_loop_stays_a_loop(on):
    @T.prim_func
    def main(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            total = T.alloc_var("int32")
            for i in T.unroll(1000):
                for j in T.unroll(1000):
                    total += (i + j) % 2
            Y[0] = total

    kernel = on.compile(main, -1)
    assert kernel().item() == 500_000 and kernel.get_kernel_source().count("#pragma unroll") == 1


@pytest.mark.parametrize("rows", [T.dynamic("rows"), 3000])
def test_a_long_parallel_loop_reads_a_fragment(on, rows):
    @T.prim_func
    def main(X: T.Tensor((rows, 48), "int32"), Scale: T.Tensor((48,), "int32")):
        with T.Kernel(1, threads=32):
            scale = T.alloc_fragment((48,), "int32")
            T.copy(Scale, scale)
            for i, j in T.Parallel(rows, 48):
                X[i, j] *= scale[j]

    x, scale = on.randint(0, 99, 3000, 48), on.randint(0, 99, 48)
    want = x * scale
    on.compile(main)(x, scale)
    assert torch.equal(x, want)


def test_a_parallel_loop_of_more_iterations_than_int32_counts():
    @T.prim_func
    def main(X: T.Tensor((200_000, 200_001), "int8")):
        with T.Kernel(1):
            T.clear(X)

    assert "for (int64_t round" in tilelang.lower(main, HOPPER).kernel_source


def tile_chain(count):
    @T.prim_func
    def main(X: T.Tensor((count, 64, 64), "float16"), Y: T.Tensor((count, 64, 64), "float32")):
        with T.Kernel(1, threads=128):
            for k in list(range(count)):
                a = T.alloc_shared((64, 64), "float16")
                c = T.alloc_fragment((64, 64), "float32")
                top = T.alloc_fragment((64,), "float32")
                T.copy(X[k, 0, 0], a)
                T.gemm(a, a, c, clear_accum=True)
                T.reduce_max(c, top)
                for i, j in T.Parallel(64, 64):
                    Y[k, i, j] = c[i, j] - top[i]

    return main


def long_loop_body(count):
    @T.prim_func
    def main(X: T.Tensor((count * 2, 1024), "float32"), Y: T.Tensor((count * 2, 1024), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                for k in list(range(count * 2)):
                    x = X[k, i]
                    Y[k, i] = x * x

    return main


def nested_loops(count):
    @T.macro
    def nest(depth, cells, Y, tx):
        if depth == 0:
            cells[tx] = Y[tx]
            Y[tx] = cells[127 - tx]
        else:
            for _ in T.serial(2):
                nest(depth - 1, cells, Y, tx)

    @T.prim_func
    def main(Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            nest(count // 3, T.alloc_shared((128,), "float32"), Y, T.get_thread_binding())

    return main


@pytest.mark.parametrize("program", [tile_chain, long_loop_body, nested_loops])
def test_ten_times_the_body_is_about_ten_times_the_work(program):
    def calls(count):
        """Function calls measure the work, whatever else the machine is doing."""
        func, counted = program(count), [0]

        def count_call(frame, event, arg):
            counted[0] += 1

        sys.settrace(count_call)
        try:
            tilelang.lower(func, HOPPER)
        finally:
            sys.settrace(None)
        return counted[0]

    assert calls(40) < 13 * calls(4)
