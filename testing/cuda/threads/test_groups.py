"""Fragments that live in a thread group, or in several, each with a copy of its own."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import LanguageError


def test_a_condition_reads_the_group_s_own_copy(on):
    @T.prim_func
    def main(X: T.Tensor((2, 128), "int32"), Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=256):
            row, most = T.alloc_fragment((128,), "int32"), T.alloc_fragment((1,), "int32")
            for group in [0, 1]:
                with T.ws(group):
                    T.copy(X[group, :], row)
                    T.reduce_max(row, most, dim=0)
                    if most[0] > 3:
                        T.copy(row, Y[group, :])

    x, y = on.randint(1, 4, 2, 128), on.zeros(2, 128, dtype=torch.int32)
    x[1, 7] = 9
    on.compile(main)(x, y)
    assert not y[0].any() and torch.equal(y[1], x[1])


@pytest.mark.parametrize("is_written_first", [False, True])
def test_a_view_names_the_group_s_own_copy(on, is_written_first):
    @T.prim_func
    def main(X: T.Tensor((2, 128), "int32"), Y: T.Tensor((2, 4), "int32")):
        with T.Kernel(1, threads=256):
            owner = T.alloc_fragment((4, 32) if is_written_first else (128,), "int32")
            view = T.reshape(owner, (128,) if is_written_first else (4, 32))
            flat, rows = (view, owner) if is_written_first else (owner, view)
            sums = T.alloc_fragment((4,), "int32")
            for group in [0, 1]:
                with T.ws(group):
                    T.copy(X[group, :], flat)
                    T.reduce_sum(rows, sums, dim=1)
                    T.copy(sums, Y[group, :])

    x = on.randint(1, 9, 2, 128)
    assert torch.equal(on.compile(main, -1)(x), x.view(2, 4, 32).sum(2).int())


@pytest.mark.parametrize("writers", [1, 256])
def test_a_store_outside_the_groups_reaches_every_copy(on, writers):
    @T.prim_func
    def main(X: T.Tensor((2, 128), "int32"), Y: T.Tensor((2, 1), "int32")):
        with T.Kernel(1, threads=256):
            row, total = T.alloc_fragment((128,), "int32"), T.alloc_fragment((1,), "int32")
            if T.get_thread_binding() < writers:
                total[0] = 1000
            for group in [0, 1]:
                with T.ws(group):
                    T.copy(X[group, :], row)
                    T.reduce_sum(row, total, dim=0, clear=False)
                    T.copy(total, Y[group, :])

    x = on.randint(1, 9, 2, 128)
    assert torch.equal(on.compile(main, -1)(x), 1000 + x.sum(1, keepdim=True).int())


@pytest.mark.parametrize("is_one_loop", [False, True])
def test_every_group_sees_the_block_s_whole_sum_once(on, is_one_loop):
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((2, 256), "int32")):
        with T.Kernel(1, threads=256):
            row, total = T.alloc_fragment((256,), "int32"), T.alloc_reducer((1,), "int32", op="sum")
            T.clear(total)
            if not is_one_loop:
                T.copy(X, row)
            for i in T.Parallel(256):
                if is_one_loop:
                    row[i] = X[i]
                total[0] += row[i]
            T.finalize_reducer(total)
            for group in [0, 1]:
                with T.ws(group):
                    for i in T.Parallel(256):
                        Y[group, i] = total[0] - row[i]

    x = on.randint(1, 9, 256)
    assert torch.equal(on.compile(main, -1)(x), (x.sum() - x).expand(2, 256).int())


def test_groups_that_run_side_by_side_keep_their_sums_apart(on):
    @T.prim_func
    def main(X: T.Tensor((2, 4, 64), "int32"), Y: T.Tensor((2, 4), "int32")):
        with T.Kernel(1, threads=256):
            sums, both = T.alloc_reducer((4,), "int32", op="sum"), T.alloc_barrier(256)
            for group in [0, 1]:
                with T.ws(group):
                    T.clear(sums)
                    for i, j in T.Parallel(4, 64):
                        sums[i] += X[group, i, j]
                    T.barrier_arrive(both)
                    T.barrier_wait(both, 0)
                    T.finalize_reducer(sums)
                    T.copy(sums, Y[group, :])

    x = on.randint(1, 9, 2, 4, 64)
    assert torch.equal(on.compile(main, -1)(x), x.sum(2).int())


@pytest.mark.parametrize("writers", [1, 32])
def test_the_block_reads_a_sum_that_a_few_threads_store(on, writers):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((128,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            tx, row, total = T.get_thread_binding(), T.alloc_fragment((128,), "int32"), T.alloc_fragment((1,), "int32")
            T.copy(X, row)
            T.reduce_sum(row, total, dim=0)
            Y[tx] = total[0] - X[tx]
            if tx < writers:
                T.copy(total, Total)

    x = on.randint(1, 9, 128)
    y, total = on.compile(main, [1, 2])(x)
    assert torch.equal(y, (x.sum() - x).int()) and total.item() == x.sum()


def test_one_group_reads_as_a_tile_what_another_reads_by_elements(on):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=256):
            row, total = T.alloc_fragment((128,), "int32"), T.alloc_fragment((1,), "int32")
            T.copy(X, row)
            T.reduce_sum(row, total, dim=0)
            with T.ws(0):
                for i in T.Parallel(128):
                    Y[0, i] = total[0]
            with T.ws(1):
                T.fill(Y[1, :], total[0])

    x = on.randint(1, 9, 128)
    assert on.compile(main, -1)(x).eq(x.sum()).all()


@pytest.mark.parametrize("thread", [0, 200])
def test_a_group_sees_what_one_thread_has_stored(on, thread):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            first = T.alloc_fragment((1,), "int32")
            if T.get_thread_binding() == thread:
                first[0] = X[0]
            with T.ws(0):
                for i in T.Parallel(128):
                    Y[i] = X[i] + first[0]

    x = on.randint(1, 9, 128)
    assert torch.equal(on.compile(main, -1)(x), x + x[0])


def test_a_group_cannot_update_what_another_has_written(on):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            row = T.alloc_fragment((128,), "int32")
            with T.ws(0):
                T.copy(X, row)
            with T.ws(1):
                for i in T.Parallel(128):
                    row[i] += 1
                T.copy(row, Y)

    with pytest.raises(LanguageError, match="written by other threads"):
        on.compile(main)


@pytest.mark.parametrize("is_read_by_all", [False, True])
def test_the_block_updates_the_groups_copies_but_has_none_to_read(on, is_read_by_all):
    @T.prim_func
    def main(X: T.Tensor((2, 128), "int32"), Y: T.Tensor((2, 1), "int32")):
        with T.Kernel(1, threads=256):
            row, total = T.alloc_fragment((128,), "int32"), T.alloc_fragment((1,), "int32")
            T.fill(total, 1000)
            total[0] += 5
            if is_read_by_all:
                X[0, 0] = total[0]
            for group in [0, 1]:
                with T.ws(group):
                    T.copy(X[group, :], row)
                    T.reduce_sum(row, total, dim=0, clear=False)
                    T.copy(total, Y[group, :])

    if is_read_by_all:
        with pytest.raises(LanguageError, match="written by other threads"):
            on.compile(main)
    else:
        x = on.randint(1, 9, 2, 128)
        assert torch.equal(on.compile(main, -1)(x), 1005 + x.sum(1, keepdim=True).int())


def test_a_group_uses_by_elements_what_another_uses_as_a_tile(on):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=256):
            value = T.alloc_fragment((1,), "int32")
            with T.ws(0):
                T.copy(X[0:1], value)
                T.fill(Y[0, :], value[0])
            with T.ws(1):
                value[0] = X[1]
                T.fill(Y[1, :], value[0])

    x = on.randint(1, 999, 128)
    assert torch.equal(on.compile(main, -1)(x), x[:2, None].expand(2, 128))


def test_the_block_tests_a_maximum_that_each_group_has_a_copy_of(on):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=256):
            row, most = T.alloc_fragment((128,), "int32"), T.alloc_fragment((1,), "int32")
            T.copy(X, row)
            T.reduce_max(row, most, dim=0)
            if most[0] == 77:
                for group in [0, 1]:
                    with T.ws(group):
                        for i in T.Parallel(128):
                            Y[group, i] = most[0] - row[i]

    x, y = on.randint(1, 9, 128), on.zeros(2, 128, dtype=torch.int32)
    x[100] = 77
    on.compile(main)(x, y)
    assert torch.equal(y, (77 - x).expand(2, 128))


@pytest.mark.parametrize("first", [0, 1])
def test_roles_of_alternate_warps_pass_data_by_their_own_barriers(on, first):
    @T.prim_func
    def main(X: T.Tensor((4, 128), "int32"), Y: T.Tensor((4, 128), "int32")):
        with T.Kernel(1, threads=128):
            tx, full, empty = T.get_thread_binding(), T.alloc_barrier(64), T.alloc_barrier(64)
            slot, bias = T.alloc_shared((128,), "int32"), T.alloc_shared((128,), "int32")
            bias[127 - tx] = 1
            for parity in [first, 1 - first]:
                if tx // 32 % 2 == parity:
                    for k in range(4):
                        if parity:
                            T.barrier_wait(empty, (k & 1) ^ 1)
                            slot[tx] = X[k, tx]
                            T.barrier_arrive(full)
                        else:
                            T.barrier_wait(full, k & 1)
                            Y[k, tx] = slot[tx + 32] + bias[tx]
                            T.barrier_arrive(empty)

    x, y = on.randint(0, 99, 4, 2, 2, 32), on.zeros(4, 2, 2, 32, dtype=torch.int32)
    on.compile(main)(x.view(4, 128), y.view(4, 128))
    assert torch.equal(y[:, :, 0], x[:, :, 1] + 1) and not y[:, :, 1].any()


@pytest.mark.parametrize("shape", ["both arrive", "both wait", "share threads"])
def test_branches_that_cannot_order_each_other_keep_their_barrier(on, shape):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=128):
            tx, ready, unused = T.get_thread_binding(), T.alloc_barrier(128), T.alloc_barrier(128)
            slot = T.alloc_shared((4,), "int32")
            T.barrier_arrive(ready)
            for is_reader in [False, True]:
                if tx % 32 == (0 if shape == "share threads" else int(is_reader)):
                    if shape != "both arrive":
                        T.barrier_wait(ready, 0)
                    if is_reader:
                        Y[tx // 32] = slot[3 - tx // 32]
                    else:
                        slot[tx // 32] = X[tx]
                    if shape != "both wait":
                        T.barrier_arrive(unused)

    assert on.compile(main, -1)(on.tensor(range(128), torch.int32)).tolist() == [96, 64, 32, 0]


@pytest.mark.parametrize(("own_id", "blocks"), [(1, 21), (15, 4)])
def test_a_group_s_barrier_leaves_room_for_other_blocks(on, own_id, blocks):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=96):
            tile = T.alloc_shared((64,), "int32")
            if T.get_thread_binding() >= 32:
                T.copy(X, tile)
                for i in T.Parallel(64):
                    Y[i] = tile[63 - i]
            else:
                T.sync_threads(own_id, 32)

    x = on.randint(0, 99, 64)
    assert torch.equal(on.compile(main, -1)(x), x.flip(0))
    assert f"occupancy: {blocks} blocks" in tilelang.compile(main, target="cuda -arch=sm_90a").explain()
