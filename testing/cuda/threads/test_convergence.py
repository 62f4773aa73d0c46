"""Tile operations under control flow that depends on shuffles, votes, external calls and exits."""

import functools

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import LanguageError, SimulationError

AT_RUN_TIME = "check at run time"
SOURCE = "__device__ int same(int x) { return x; }"


@T.macro
def flip(X, Y, tile):
    T.copy(X, tile)
    for i in T.Parallel(256):
        Y[i] += tile[255 - i]


@pytest.mark.parametrize(
    "is_chosen",
    [
        lambda tx: T.shfl_sync(tx // 32, 0) == 0,
        lambda tx: T.shfl_sync(tx // 32, 0) // 2 == 1,
        lambda tx: T.shfl_sync(tx, 5) == 69,
        lambda tx: T.shfl_sync(T.shfl_sync(tx, 0) // 32, 0) % 2 == 1,
    ],
)
def test_a_broadcast_warp_index_selects_a_group(on, is_chosen):
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((256,), "int32")
            if is_chosen(T.get_thread_binding()):
                flip(X, Y, tile)

    x, y, kernel = on.randint(1, 99, 256), on.zeros(256, dtype=torch.int32), on.compile(main)
    kernel(x, y)
    assert torch.equal(y, x.flip(0)) and AT_RUN_TIME not in kernel.explain()


def test_a_broadcast_warp_index_selects_who_issues_a_copy(on):
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=96):
            tile, full = T.alloc_shared((256,), "int32"), T.alloc_barrier(32)
            warp = T.shfl_sync(T.get_warp_idx(), 0)
            if warp == 2:
                T.tma_copy(X, tile, barrier=full)
                T.barrier_arrive(full)
            else:
                T.barrier_wait(full, 0)
                T.copy(tile, Y)

    x = on.randint(1, 99, 256)
    assert torch.equal(on.compile(main, -1)(x), x)


def test_a_broadcast_warp_index_selects_roles_that_wait_for_each_other(on):
    @T.prim_func
    def main(X: T.Tensor((4, 32), "int32"), Y: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=64):
            tile, full, empty = T.alloc_shared((32,), "int32"), T.alloc_barrier(32), T.alloc_barrier(32)
            warp, lane = T.shfl_sync(T.get_warp_idx(), 0), T.get_lane_idx()
            if warp == 0:
                for turn in T.serial(4):
                    T.barrier_wait(empty, turn & 1 ^ 1)
                    tile[lane] = X[turn, lane]
                    T.barrier_arrive(full)
            if warp == 1:
                for turn in T.serial(4):
                    T.barrier_wait(full, turn & 1)
                    T.copy(tile, Y[turn, :])
                    T.barrier_arrive(empty)

    x = on.randint(1, 99, 4, 32)
    assert torch.equal(on.compile(main, -1)(x), x)


EXCHANGES = {
    "shuffle": lambda count: T.shfl_sync(count, 3),
    "vote": lambda count: T.any_sync(count > 0) + T.all_sync(count > 1),
    "warp maximum": T.warp_reduce_max,
    "extern": lambda count: T.call_extern("int32", "same", count),
}


def repeated(form, exchange, threads):
    """Adds the flipped X to Y as often as `Counts` says, up to twice."""

    @T.prim_func
    def main(Counts: T.Tensor((threads,), "int32"), X: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=threads, prelude=SOURCE):
            tile, done = T.alloc_shared((256,), "int32"), T.alloc_var("int32")
            count = EXCHANGES[exchange](Counts[T.get_thread_binding()])
            if form == "if":
                for turn in T.serial(2):
                    if turn < count:
                        flip(X, Y, tile)
            elif form == "for":
                for _ in T.Pipelined(count, num_stages=2):
                    flip(X, Y, tile)
            elif form == "while":
                while done < count:
                    done += 1
                    flip(X, Y, tile)
            elif form == "parallel":
                for i in T.Parallel(256 * count):
                    T.atomic_add(Y[i % 256], X[255 - i % 256])
            else:
                for turn in T.serial(5):
                    if turn >= count:
                        if form == "break":
                            break
                        else:
                            T.thread_return()
                    flip(X, Y, tile)

    return main


@pytest.mark.parametrize(
    ("form", "exchange", "threads"),
    [
        *(("if", exchange, 96) for exchange in EXCHANGES),
        *((form, "shuffle", 96) for form in ("for", "while", "break", "parallel", "return")),
        ("while", "extern", 32),
        ("for", "extern", 20),
    ],
)
def test_threads_that_agree_go_on_and_others_are_stopped(on, form, exchange, threads):
    kernel, x = on.compile(repeated(form, exchange, threads)), on.randint(1, 99, 256)
    for count in (0, 1, 2):
        counts, y = on.zeros(threads, dtype=torch.int32) + count, on.zeros(256, dtype=torch.int32)
        kernel(counts, x, y)
        assert torch.equal(y, count * x.flip(0))
    assert AT_RUN_TIME in kernel.explain()
    if on.target == "sim":  # A trap would leave a GPU's context unusable.
        counts[-32 if threads > 32 else -1 :] = 1
        with pytest.raises(SimulationError, match=r"threads disagree.*test_convergence\.py"):
            kernel(counts, x, y)


def test_a_producers_shuffle_says_nothing_of_the_consumers_copy_of_a_variable(on):
    @T.prim_func
    def main(Count: T.Tensor((1,), "int32"), X: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=96):
            tile, slot = T.alloc_shared((256,), "int32"), T.alloc_shared((1,), "int32")
            tx, count, ready = T.get_thread_binding(), T.alloc_var("int32", init=1), T.alloc_barrier(1)
            if tx >= 64:
                if tx == 64:
                    count += Count[0]
                count = T.shfl_sync(count, 0)
                if tx == 95:
                    slot[0] = count
                    T.barrier_arrive(ready)
            else:
                T.barrier_wait(ready, 0)
                count += slot[0]
                for _ in T.serial(count):
                    flip(X, Y, tile)

    x, y, kernel = on.randint(1, 99, 256), on.zeros(256, dtype=torch.int32), on.compile(main)
    kernel(on.tensor([2], torch.int32), x, y)
    assert torch.equal(y, 4 * x.flip(0)) and AT_RUN_TIME not in kernel.explain()


def leaving(first_user):
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            if tx < 64:
                T.thread_return()
            if tx >= first_user:
                T.copy(X, Y)

    return main


def test_threads_that_have_left_do_no_share_of_a_tile_operation(on):
    x = on.randint(1, 99, 256)
    assert torch.equal(on.compile(leaving(64), -1)(x), x)
    with pytest.raises(LanguageError, match="Only some threads") as caught:
        tilelang.lower(leaving(0), "sim")
    assert "T.copy" in caught.value.location.text


def test_a_shuffle_does_not_excuse_a_test_of_the_threads_own_data():
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=64):
            own = X[T.get_thread_binding()]
            for _ in T.serial(T.shfl_sync(own, 0)):
                if own > 3:
                    break
                T.copy(X, Y)

    with pytest.raises(LanguageError, match="Only some threads"):
        tilelang.lower(main, "sim")


def copy_of_row(row_of, threads=64):
    @T.prim_func
    def main(Rows: T.Tensor((threads,), "int32"), X: T.Tensor((4, 256), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=threads) as block:
            row = block + row_of(Rows, T.get_thread_binding())
            T.copy(X[row, 0 : 256 - row], Y[0 : 256 - row])

    return main


def test_all_threads_must_name_the_same_window(on):
    rows, x, y = on.zeros(64, dtype=torch.int32) + 2, on.randint(1, 99, 4, 256), on.zeros(256, dtype=torch.int32)
    loaded = on.compile(copy_of_row(lambda Rows, tx: Rows[tx]))
    loaded(rows, x, y)
    assert y.tolist() == [*x[2, :254].tolist(), 0, 0]
    computed = on.compile(copy_of_row(lambda _, tx: tx // 64))
    computed(rows, x, y)
    assert torch.equal(y, x[0]) and AT_RUN_TIME not in computed.explain()
    with pytest.raises(LanguageError, match="operand of this tile operation differs"):
        on.compile(copy_of_row(lambda _, tx: tx // 32))
    if on.target == "sim":
        rows[40] = 3
        with pytest.raises(SimulationError, match="threads disagree"):
            loaded(rows, x, y)


@pytest.mark.parametrize("share", [1, 32])
def test_a_window_that_follows_the_thread_is_its_own(on, share):
    @T.prim_func
    def main(X: T.Tensor((64, 4), "int32"), Y: T.Tensor((2, 64, 4), "int32")):
        with T.Kernel(1, threads=64):
            tx, tile = T.get_thread_binding(), T.alloc_shared((64, 4), "int32")
            rows = slice(tx // share * share, tx // share * share + share)
            T.copy(X[rows, :], tile[rows, :])
            T.fill(tile[rows, 1], 7)
            T.copy(tile[::-1, :], Y[0, :, :])
            for row in T.serial(tx, 50, 32):
                T.atomic_add(Y[1, row, :], tile[row, :])

    x, y = on.randint(1, 99, 64, 4), on.zeros(2, 64, 4, dtype=torch.int32)
    on.compile(main)(x, y)
    x[:, 1], times = 7, on.tensor([1] * 32 + [2] * 18 + [0] * 14)
    assert torch.equal(y[0], x.flip(0)) and y[1].tolist() == (x * times[:, None]).tolist()


@pytest.mark.parametrize("form", ["loaded offset", "run-time stride", "variable", "scatter"])
def test_a_window_follows_the_thread_beside_run_time_values(on, form):
    @T.prim_func
    def main(Rows: T.Tensor((32,), "int32"), X: T.Tensor((32, 4), "int32"), Y: T.Tensor((2, 32, 4), "int32")):
        with T.Kernel(1, threads=32):
            tx, moving = T.get_thread_binding(), T.alloc_var("int32")
            moving = tx
            moving += Rows[0]
            rows = {"loaded offset": Rows[0] + tx, "run-time stride": tx * Rows[1], "variable": moving}
            source, target = (tx, Rows[tx]) if form == "scatter" else (rows[form], rows[form])
            T.copy(X[source, :], Y[0, target, :])
            T.atomic_add(Y[1, target, :], X[source, :])

    x, y = on.randint(1, 99, 32, 4), on.zeros(2, 32, 4, dtype=torch.int32)
    on.compile(main)(on.tensor(range(32), torch.int32), x, y)
    assert torch.equal(y[0], x) and torch.equal(y[1], x)


def test_a_gemm_clears_in_all_threads_or_in_none(on):
    def gemm(clears):
        @T.prim_func
        def main(Flags: T.Tensor((32,), "int32"), Y: T.Tensor((16, 16), "float32")):
            with T.Kernel(1, threads=32):
                a, c = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
                T.fill(a, 1)
                T.fill(c, 1)
                T.gemm(a, a, c, clear_accum=clears(Flags, T.get_thread_binding()))
                T.copy(c, Y)

        return on.compile(main, -1)

    kernel, flags = gemm(lambda Flags, tx: Flags[tx] > 0), on.zeros(32, dtype=torch.int32)
    assert kernel(flags).eq(17).all() and kernel(flags + 1).eq(16).all()
    with pytest.raises(LanguageError, match="differs between threads"):
        gemm(lambda _, tx: tx < 16)


def test_an_outer_extent_that_differs_between_threads_is_refused_though_an_inner_one_repeats_it(on):
    @T.prim_func
    def main(Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            count = T.get_thread_binding()
            for i, j in T.Parallel(count, count):
                Y[i, j] = 1

    with pytest.raises(LanguageError, match="differs between threads"):
        on.compile(main)


def test_a_group_that_leaves_a_loop_takes_no_part_in_its_other_tile_operations(on):
    def looping(users):
        @T.prim_func
        def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((256,), "int32")):
            with T.Kernel(1, threads=128):
                tx = T.get_thread_binding()
                for k in T.serial(5):
                    if tx < users:
                        T.atomic_add(Y, X)
                    if tx < 64:
                        T.atomic_add(Y, X)
                        if k == 1:
                            break
                T.atomic_add(Y, X)

        return on.compile(main)

    x, y = on.randint(1, 99, 256), on.zeros(256, dtype=torch.int32)
    looping(32)(x, y)
    assert torch.equal(y, 5 * x)
    with pytest.raises(LanguageError, match="Only some threads"):
        looping(128)


def test_the_threads_must_agree_on_an_inner_parallel_extent(on):
    @T.prim_func
    def main(Counts: T.Tensor((64,), "int32"), Y: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=64):
            count = Counts[T.get_thread_binding()]
            for i, j in T.Parallel(4, count):
                Y[i, j] = 1

    counts, y, kernel = on.tensor([21] * 64, torch.int32), on.zeros(4, 32, dtype=torch.int32), on.compile(main)
    kernel(counts, y)
    assert y.tolist() == [[1] * 21 + [0] * 11] * 4
    if on.target == "sim":
        counts[40] = 3
        with pytest.raises(SimulationError, match="threads disagree"):
            kernel(counts, y)


@pytest.mark.parametrize("form", ["shuffled", "loaded"])
def test_a_window_on_which_the_threads_come_to_agree_is_added_once(on, form):
    @T.prim_func
    def main(Rows: T.Tensor((32,), "int32"), X: T.Tensor((64,), "int32"), Y: T.Tensor((2, 64), "int32")):
        with T.Kernel(1, threads=32):
            tx, row = T.get_thread_binding(), T.alloc_var("int32")
            row = tx if form == "shuffled" else Rows[tx] - tx
            for step in T.serial(5 if form == "shuffled" else 0):
                row = T.max(row, T.shfl_xor(row, 1 << step))
            T.atomic_add(Y[row - 30, :], X)

    x, y = on.randint(1, 99, 64), on.zeros(2, 64, dtype=torch.int32)
    on.compile(main)(on.tensor(range(31, 63), torch.int32), x, y)
    assert torch.equal(y[1], x) and not y[0].any()


def test_a_threads_own_copy_may_follow_shifts_and_hashes_of_loaded_values(on):
    @T.prim_func
    def main(X: T.Tensor((32, 4), "int64"), Y: T.Tensor((32, 4), "int64")):
        with T.Kernel(1, threads=32):
            tx, mixed = T.get_thread_binding(), T.alloc_var("int64")
            half = 1 << (X[0, 2] - 1)
            mixed = X[0, 0] * 6364136223846793005
            mixed = mixed * 6364136223846793005 + tx
            T.copy(X[tx, :], Y[tx, :])
            Y[tx, 0] = half + mixed

    y = on.compile(main, -1)(on.tensor([[0, 1, 2, 3]] * 32))
    assert y.tolist() == [[2 + row, 1, 2, 3] for row in range(32)]


def test_many_copies_of_each_threads_own_window(on):
    @T.prim_func
    def main(X: T.Tensor((40, 32, 4), "int32"), Order: T.Tensor((40,), "int32"), Y: T.Tensor((40, 32, 4), "int32")):
        with T.Kernel(1, threads=32):
            for row in list(range(40)):
                T.copy(X[Order[row], T.get_thread_binding(), :], Y[row, T.get_thread_binding(), :])

    x, order = on.randint(0, 99, 40, 32, 4), on.tensor(torch.randperm(40), torch.int32)
    assert torch.equal(on.compile(main, -1)(x, order), x[order])


def test_many_scattered_warps_form_a_group(on):
    @T.prim_func
    def main(X: T.Tensor((700,), "int32"), Y: T.Tensor((700,), "int32")):
        with T.Kernel(1, threads=512):
            w = T.get_thread_binding() // 32
            if functools.reduce(T.Or, [w == warp for warp in (1, 3, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15)]):
                T.copy(X, Y)

    x = on.randint(0, 99, 700)
    assert torch.equal(on.compile(main, [1])(x), x)


@pytest.mark.parametrize("form", ["other group", "wider group"])
def test_a_group_that_checks_agreement_still_gets_its_barriers(on, form):
    @T.prim_func
    def main(Rows: T.Tensor((256,), "int32"), X: T.Tensor((4, 256), "int32"), Y: T.Tensor((4, 256), "int32")):
        with T.Kernel(1, threads=256):
            tx, tile = T.get_thread_binding(), T.alloc_shared((256,), "int32")
            if form == "other group":
                if tx < 128:
                    T.copy(X[Rows[tx], :], tile)
                if tx >= 128:
                    T.copy(tile, Y[Rows[tx], :])
            elif tx < 200:
                if tx < 128:
                    T.copy(X[Rows[tx], :], tile)
                T.copy(tile, Y[2, :])

    x, y, kernel = on.randint(1, 99, 4, 256), on.zeros(4, 256, dtype=torch.int32), on.compile(main)
    kernel(on.tensor([2] * 256, torch.int32), x, y)
    assert torch.equal(y[2], x[2]) and AT_RUN_TIME in kernel.explain()
