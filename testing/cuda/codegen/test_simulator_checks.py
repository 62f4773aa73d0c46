"""The simulator's checks, shown by taking synchronisation out of kernels that are right with it."""

import os
import re
import signal
import subprocess

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import SimulationError


def without(*calls):
    """A prelude that turns these device functions into no-ops."""
    stub = "namespace tl { template <int..., class... Operands> void skipped(Operands...) {} }\n"
    return stub + "".join(f"#define {name} skipped\n" for name in calls)


def run(func, *tensors, arch=None, **options):
    tilelang.compile(func, target={"kind": "sim", "arch": arch}, **options)(*tensors)


def report(func, *tensors, **options):
    with pytest.raises(SimulationError) as caught:
        run(func, *tensors, **options)
    return str(caught.value)


def assert_says(text, *patterns):
    """Every pattern occurs, in this order."""
    assert re.search(".*".join(patterns), text, re.DOTALL), text


def reverse(prelude):
    @T.prim_func
    def main(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64, prelude=prelude):
            tile = T.alloc_shared((64,), "float32")
            tx = T.get_thread_binding()
            tile[tx] = A[tx]
            B[tx] = tile[63 - tx]

    return main


def test_a_missing_barrier_between_a_write_and_a_read():
    a, b = torch.randn(64), torch.zeros(64)
    run(reverse(""), a, b)
    assert torch.equal(b, a.flip(0))
    text = report(reverse(without("sync_threads")), a, b)
    assert_says(
        text, "Race on `tile`", "a read by thread 31", r"B\[tx\] = tile", "a write by thread 32", r"tile\[tx\] = "
    )
    assert text.count(f'File "{__file__}", line') == 2


def test_a_missing_barrier_between_a_read_and_the_next_write():
    @T.prim_func
    def main(A: T.Tensor((2, 64), "float32"), B: T.Tensor((2, 64), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64,), "float32")
            tx = T.get_thread_binding()
            for k in T.serial(2):
                tile[tx] = A[k, tx]
                T.sync_threads()
                B[k, tx] = tile[(tx + T.int32(A[0, 0] * 0)) // 2]

    a, b = torch.randn(2, 64), torch.zeros(2, 64)
    run(main, a, b)
    assert torch.equal(b, a[:, :32].repeat_interleave(2, 1))
    text = report(main, a, b, pass_configs={"tl.disable_thread_storage_sync": True})
    assert_says(text, "Race on `tile`", r"by thread \d+", r"tile\[tx\] = A")
    assert "B[k, tx] = tile[" in text


def test_all_threads_may_store_the_same_values():
    @T.prim_func
    def main(A: T.Tensor((4,), "int32"), B: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            sums = T.alloc_shared((5,), "int32")
            sums[0] = 0
            for k in T.serial(4):
                sums[k + 1] = sums[k] + A[k]
            B[T.get_thread_binding()] = sums[4]

    b = torch.zeros(64).int()
    run(main, torch.arange(4).int(), b, pass_configs={"tl.disable_thread_storage_sync": True})
    assert b.tolist() == [6] * 64


def matmul(prelude, stages):
    @T.prim_func
    def main(A: T.Tensor((64, 128), "float16"), B: T.Tensor((128, 64), "float16"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128, prelude=prelude):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for k in T.Pipelined(4, num_stages=stages):
                T.copy(A[0, k * 32], left)
                T.copy(B[k * 32, 0], right)
                T.gemm(left, right, sums)
            for i, j in T.Parallel(64, 64):
                C[i, j] = sums[i, j] + 1

    return main


TILE, COPY, GEMM = "`(left|right)`", r"T\.copy\([AB]", r"T\.gemm\("
REMOVALS = {
    "barrier": ("sync_threads", 2, "sm_80", (TILE, "thread")),
    "copy_wait": ("await_copies", 2, "sm_80", (TILE, "a wait is missing", "thread", COPY, "thread", GEMM)),
    "proxy_fence": ("fence_proxy_async", 0, None, (TILE, "a proxy fence is missing", "thread", COPY, "thread", GEMM)),
    "gemm_wait": ("wgmma_wait", 2, None, ("a wait is missing", GEMM, r"sums\[i, j\] \+ 1")),
    "tma_wait": ("mbarrier_wait", 2, None, ("mbarrier|`left`|`right`", COPY)),
    "setup": ("sync_threads", 2, None, ("mbarrier", "initialis", "thread", COPY)),
    "release": ("mbarrier_arrive", 2, None, ("Deadlock", "thread 0 .* an mbarrier", "thread 128 .* an mbarrier", COPY)),
}


@pytest.mark.parametrize("case", REMOVALS)
def test_synchronisation_taken_out_of_a_compiled_gemm(case):
    call, stages, arch, patterns = REMOVALS[case]
    a, b, c = torch.randn(64, 128).half(), torch.randn(128, 64).half(), torch.zeros(64, 64).half()
    assert_says(
        report(matmul(without(call), stages), a, b, c, arch=arch, pass_configs={"tl.disable_extra_stages": True}),
        *patterns,
    )
    run(matmul("", stages), a, b, c, arch=arch)
    torch.testing.assert_close(c.float(), a.float() @ b.float() + 1, rtol=1e-2, atol=1e-2)


def column_sums(prelude):
    @T.prim_func
    def main(A: T.Tensor((32, 128), "float32"), B: T.Tensor((8, 128), "float32")):
        with T.Kernel(1, threads=128, prelude=prelude):
            tile = T.alloc_shared((8, 128), "float32")
            held, sums = (T.alloc_fragment((8, 128), "float32") for _ in range(2))
            T.clear(sums)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[k * 8, 0], tile)
                T.copy(tile, held)
                for i, j in T.Parallel(8, 128):
                    sums[i, j] += held[i, j]
            T.copy(sums, B)

    return main


def test_a_stage_released_before_its_loads_have_ended():
    a, b = torch.randint(9, (32, 128)).float(), torch.zeros(8, 128)
    text = report(column_sums(without("fence_proxy_async")), a, b)
    assert_says(text, "Race on `tile`", "a proxy fence", "a read by thread", "tile, held", "the copy engine", COPY)
    run(column_sums(""), a, b)
    assert torch.equal(b, a.view(4, 8, 128).sum(0))


def test_a_hand_written_pipeline_may_count_on_having_used_its_loads():
    @T.prim_func
    def main(A: T.Tensor((3, 32), "float32"), B: T.Tensor((3, 32), "float32")):
        with T.Kernel(1, threads=64, prelude=without("fence_proxy_async")):
            row, full, empty = T.alloc_shared((32,), "float32"), T.alloc_barrier(32), T.alloc_barrier(32)
            for k in T.serial(3):
                if T.get_warp_idx() == 0:
                    T.barrier_wait(empty, k % 2 ^ 1)
                    T.tma_copy(A[k, :], row, barrier=full)
                    T.barrier_arrive(full)
                else:
                    T.barrier_wait(full, k % 2)
                    B[k, T.get_lane_idx()] = row[T.get_lane_idx()]
                    T.barrier_arrive(empty)

    a, b = torch.randn(3, 32), torch.zeros(3, 32)
    run(main, a, b)
    assert torch.equal(b, a)


def test_a_hand_written_pipeline_that_releases_a_tile_before_using_its_loads():
    @T.prim_func
    def main(A: T.Tensor((3, 128), "float32"), B: T.Tensor((3, 128), "float32")):
        with T.Kernel(1, threads=64, prelude=without("fence_proxy_async")):
            row, full, empty = T.alloc_shared((128,), "float32"), T.alloc_barrier(32), T.alloc_barrier(32)
            held = T.alloc_fragment((128,), "float32")
            for k in T.serial(3):
                if T.get_warp_idx() == 0:
                    T.barrier_wait(empty, k % 2 ^ 1)
                    T.tma_copy(A[k, :], row, barrier=full)
                    T.barrier_arrive(full)
                else:
                    T.barrier_wait(full, k % 2)
                    T.copy(row, held)
                    T.barrier_arrive(empty)
                    T.copy(held, B[k, :])

    text = report(main, torch.randn(3, 128), torch.zeros(3, 128))
    assert_says(text, "Race on `row`", "a proxy fence", r"T\.copy\(row", "the copy engine", r"tma_copy\(A")


def relay(fault):
    """One warp loads rows by TMA. Another doubles them into a second tile, which it stores by TMA."""

    @T.prim_func
    def main(A: T.Tensor((3, 32), "float32"), B: T.Tensor((3, 32), "float32")):
        with T.Kernel(1, threads=64):
            loaded, doubled = T.alloc_shared((32,), "float32"), T.alloc_shared((32,), "float32")
            full, empty = T.alloc_barrier(33 if fault == "count" else 32), T.alloc_barrier(32)
            lane = T.get_lane_idx()
            if T.get_warp_idx() == 0:
                for k in T.serial(3):
                    if fault != "empty":
                        T.barrier_wait(empty, k % 2 ^ 1)
                    elif k > 0:
                        T.barrier_wait(full, k % 2 ^ 1)
                    T.tma_copy(A[k, :], loaded, barrier=full)
                    T.barrier_arrive(full)
            else:
                for k in T.serial(3):
                    if fault != "full":
                        T.barrier_wait(full, k % 2)
                    doubled[lane] = loaded[lane] * 2
                    T.barrier_arrive(empty)
                    T.tma_copy(doubled, B[k, :])
                    if fault != "store":
                        T.tma_store_wait()

    return main


RELAY_FAULTS = {
    "full": ("Race on `loaded`", "the copy engine", r"tma_copy\(A", r"thread \d+", r"loaded\[lane\] \* 2"),
    "empty": ("Race on `loaded`", r"thread \d+", r"loaded\[lane\] \* 2", "the copy engine", r"tma_copy\(A"),
    "store": ("Race on `doubled`", r"thread \d+", r"doubled\[lane\] =", r"thread 32", r"tma_copy\(doubled"),
    "count": ("Deadlock", "thread 0 ", r"barrier_wait\(empty", "thread 32 ", r"barrier_wait\(full"),
}


def test_the_hand_written_pipeline_is_right():
    a, b = torch.randn(3, 32), torch.zeros(3, 32)
    run(relay(None), a, b)
    assert torch.equal(b, a * 2)


@pytest.mark.parametrize("fault", RELAY_FAULTS)
def test_faults_of_a_hand_written_pipeline(fault):
    assert_says(report(relay(fault), torch.randn(3, 32), torch.zeros(3, 32)), *RELAY_FAULTS[fault])


def test_a_read_of_a_neighbours_write_needs_the_clusters_barrier():
    @T.prim_func
    def main(B: T.Tensor((2, 32), "float32")):
        with T.Kernel(2, cluster_dims=2, threads=32) as bx:
            mine, theirs = T.alloc_shared((32,), "float32"), T.alloc_shared((32,), "float32")
            T.fill(mine, 1)
            T.copy_cluster(mine, theirs, dst_block=1 - bx)
            T.cluster_arrive_relaxed()
            T.cluster_wait()
            T.copy(theirs, B[bx, :])

    assert_says(report(main, torch.zeros(2, 32)), "Race on `theirs`", "T.copy_cluster", r"T.copy\(theirs")


def test_a_read_of_uninitialised_shared_memory():
    @T.prim_func
    def main(B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64,), "float32")
            T.fill(tile[:63], 1)
            B[T.get_thread_binding()] = tile[T.get_thread_binding()]

    assert_says(report(main, torch.zeros(64)), "Read of `tile`", "before anything was written", "thread 63", r"B\[")


def test_a_divergent_barrier():
    @T.prim_func
    def main(A: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            if A[T.get_thread_binding()] > 0:
                T.sync_threads()  # first
            A[T.get_thread_binding()] = 0
            T.sync_threads()  # second

    run(main, torch.ones(64, dtype=torch.int32))
    assert_says(
        report(main, (torch.arange(64) < 32).int()), "Divergent barrier", "thread 0", "first", "thread 32", "second"
    )


@pytest.mark.parametrize("index", [8, -1, 2**30])
def test_accesses_out_of_bounds(index):
    @T.prim_func
    def main(A: T.Tensor((8,), "float32"), place: T.int32, space: T.int32):
        with T.Kernel(1, threads=1):
            tile, own = T.alloc_shared((32,), "float32"), T.alloc_local((8,), "float32")
            if space == 0:
                tile[place * 4] = 1
            elif space == 1:
                own[place] = 1
            else:
                A[place] = 1

    kernel = tilelang.compile(main, target="sim", pass_configs={"tl.disable_safe_memory_legalize": True})
    expected = (("write of `tile`", "thread 0", r"tile\["), ("8 registers", r"own\["), ("global tensor", r"A\[place"))
    for space, patterns in enumerate(expected):
        with pytest.raises(SimulationError) as caught:
            kernel(torch.zeros(8), min(index, 2**26), space)
        assert_says(str(caught.value), *patterns)


def test_a_stray_pointer_or_a_division_by_zero_ends_only_the_launch():
    @T.prim_func
    def main(A: T.Tensor((1,), "int32"), address: T.int64, divisor: T.int32):
        with T.Kernel(1, threads=1):
            A[0] = T.make_tensor(address, (1,), "int32")[0] // divisor

    kernel, a, b = tilelang.compile(main, target="sim"), torch.zeros(1).int(), torch.full((1,), 6).int()
    with pytest.raises(SimulationError, match=r"(?s)Invalid memory access.*make_tensor"):
        kernel(a, 8192, 1)
    with pytest.raises(SimulationError, match=r"(?s)division by zero.*make_tensor"):
        kernel(a, b.data_ptr(), 0)
    kernel(a, b.data_ptr(), 2)
    assert a.item() == 3


@T.prim_func
def spin(flag: T.Tensor((2,), "int32"), step: T.int32):
    with T.Kernel(1, threads=1):
        while flag[0] == 0:
            flag[1] += step


def test_a_loop_that_nothing_will_end():
    assert_says(report(spin, torch.zeros(2).int(), 0), "Deadlock", "a loop to end", "while flag")


@T.prim_func
def count(total: T.Tensor((2,), "int32"), step: T.int32):
    with T.Kernel(1, threads=1):
        value = T.alloc_var("int32")
        for i in T.serial(T.int64(step) << 50):
            value = value ^ T.int32(i)
        total[0] = value


@pytest.mark.parametrize("func", [spin, count], ids=["polling", "in_registers"])
def test_ctrl_c_ends_a_loop_that_keeps_busy(func):
    kernel = tilelang.compile(func, target="sim")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with subprocess.Popen(["sh", "-c", f"sleep 0.2; kill -INT {os.getpid()}"]), pytest.raises(KeyboardInterrupt):
            kernel(torch.zeros(2).int(), 1)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_local])
@pytest.mark.parametrize("is_loop", [False, True])
def test_only_a_look_ahead_may_read_what_nothing_wrote(allocate, is_loop):
    @T.prim_func
    def main(X: T.Tensor((8, 64)), written: T.int32, used: T.int32, Y: T.Tensor(64)):
        with T.Kernel(1, threads=32):
            table, tile, total = allocate(8, T.int32), T.alloc_shared(64, T.float32), T.alloc_fragment(64, T.float32)
            for i in T.serial(written):
                table[i] = 7 - i
            T.clear(total)
            for k in T.Pipelined(8, num_stages=3):
                if k >= used:
                    break
                if is_loop:
                    for j in T.Parallel(64):
                        tile[j] = X[table[k], j]
                else:
                    T.copy(X[table[k], :], tile)
                for j in T.Parallel(64):
                    total[j] += tile[63 - j]
            T.copy(total, Y)

    kernel = tilelang.compile(main, -1, target="sim", pass_configs={"tl.disable_warp_specialized": True})
    x = torch.randn(8, 64)
    assert "look_ahead" in kernel.get_kernel_source()
    torch.testing.assert_close(kernel(x, 3, 3), x[5:].sum(0).flip(0))
    with pytest.raises(SimulationError, match="before anything was written"):
        kernel(x, 3, 4)
