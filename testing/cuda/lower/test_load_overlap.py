"""A thread starts several loads before it waits for the first, as the machine code shows."""

import re

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.jit.inspection import find_disassembler


def count_waits(program):
    """How often the SASS uses a register that a load from global memory has yet to fill."""
    waits, pending = 0, set()
    sass = tilelang.compile(program, target="cuda -arch=sm_90a").get_sass()
    for name, operands in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*) (.*);", sass):
        registers, is_load = [int(number) for number in re.findall(r"\bR(\d+)", operands)], name.startswith("LDG.")
        if pending.intersection(registers[is_load:]):
            waits, pending = waits + 1, set()
        if is_load:
            pending.update(range(registers[0], registers[0] + (4 if ".128" in name else 2 if ".64" in name else 1)))
    return waits


@pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")
def test_a_small_grid_loads_the_rows_that_it_updates_together(on):
    @T.prim_func
    def main(X: T.Tensor((16, 512), "float32"), Y: T.Tensor((16, 512), "float32")):
        with T.Kernel(2, threads=128) as b:
            for row in T.serial(16):
                for j in T.Parallel(256):
                    Y[row, b * 256 + j] += X[row, b * 256 + j]

    x, y = on.randn(16, 512), on.randn(16, 512)
    want = x + y
    on.compile(main)(x, y)
    assert torch.equal(y, want)
    assert count_waits(main) <= 2


def test_a_gathered_row_is_tested_once_for_all_its_loads(on):
    rows, tokens = T.dynamic("rows"), T.dynamic("tokens")

    @T.prim_func
    def main(
        X: T.Tensor((rows, 4096), "bfloat16"),
        Ids: T.Tensor((tokens, 8), "int32"),
        Y: T.Tensor((tokens, 4096), "float32"),
    ):
        with T.Kernel(tokens, threads=128) as b:
            total = T.alloc_fragment((4096,), "float32")
            T.clear(total)
            for k in T.unroll(8):
                row = Ids[b, k]
                if row >= 0:
                    for j in T.Parallel(4096):
                        total[j] += T.cast(X[row, j], "float32")
            T.copy(total, Y[b, 0])

    x, ids = on.randint(-9, 9, 3, 4096, dtype=torch.bfloat16), on.tensor([[0, 2, 3, -1, 1, 7, 2, 0]], torch.int32)
    assert torch.equal(on.compile(main, -1)(x, ids), x[[0, 2, 1, 2, 0]].float().sum(0, keepdim=True))
    assert re.search(r"tl::move<\d+>\(X_lanes \+ 0, X \+ [^,]*\);", tilelang.lower(main, "cuda").kernel_source)


def test_the_loop_that_runs_most_chooses_the_lanes_in_shared_memory(on):
    @T.prim_func
    def main(X: T.Tensor((2, 32, 32), "float32"), Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=256):
            both, turned = T.alloc_shared((2, 32, 32), "float32"), T.alloc_shared((32, 32), "float32")
            total = T.alloc_fragment((32, 32), "float32")
            T.copy(X, both)
            T.clear(total)
            for k in T.serial(32):
                for i, j in T.Parallel(32, 32):
                    total[i, j] += both[0, i, k] * both[1, k, j]
            for i, j in T.Parallel(32, 32):
                turned[j, i] = total[i, j]
            for i in T.Parallel(1024):
                Y[i // 32, i % 32] = turned[i // 32, i % 32] if X[0, 0, 0] < 99 else 0

    x = on.randint(-9, 9, 2, 32, 32, dtype=torch.float32)
    kernel = on.compile(main, -1)
    assert torch.equal(kernel(x), (x[0] @ x[1]).T)
    assert kernel.get_layouts()["total"].element(1, 0) == [0, 4]


def test_a_long_loop_with_many_branches_stays_rolled(on):
    @T.prim_func
    def main(X: T.Tensor((64, 100), "int32"), count: T.int32, Y: T.Tensor((64, 100), "int32")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(64, 100):
                Y[i, j] = 0
                for k in T.serial(count):
                    if X[i, j + k] > 0:
                        Y[i, j] += X[i, j + k]
                    elif k > 0:
                        Y[i, j] -= 1

    x, kernel = on.randint(-9, 9, 64, 100), on.compile(main, -1)
    right = torch.nn.functional.pad(x[:, 1:], (0, 1))
    assert torch.equal(kernel(x, 2), x.relu() + torch.where(right > 0, right, -1))
    assert "for (int round" in kernel.get_kernel_source()


@pytest.mark.parametrize("step, waits", [(64, 1), (32, 3)])
def test_copies_into_windows_that_lie_apart_share_one_wait(on, step, waits):
    @T.prim_func
    def main(X: T.Tensor((5, 64)), Y: T.Tensor((2, 192))):
        with T.Kernel(1):
            rows, halves = T.alloc_shared((192,), T.float32), T.alloc_shared((192,), T.float32)
            T.clear(rows)
            T.clear(halves)
            for k in T.serial(3):
                if X[k, 0] < 100:
                    T.copy(X[k, :], rows[k * step : k * step + 64])
            T.copy(X[3, :], halves[:64])
            T.copy(X[4, :], halves[step : step + 64])
            T.copy(rows, Y[0, :])
            T.copy(halves, Y[1, :])

    kernel, x, expected = on.compile(main, [1]), on.randn(5, 64), on.zeros(2, 192)
    for k in range(5):
        expected[k // 3, k % 3 * step :][:64] = x[k]
    assert torch.equal(kernel(x), expected)
    assert kernel.get_kernel_source().count("await_copies") == waits


@pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")
@pytest.mark.parametrize("padding", [0.0, 2.0])
def test_the_masked_rows_of_a_convolution_load_together(on, padding):
    @T.prim_func
    def main(X: T.Tensor((8, 512), "float16"), S: T.Tensor((8,), "float32"), Y: T.Tensor((8, 512), "float32")):
        with T.Kernel(8, threads=128) as b:
            total = T.alloc_fragment((512,), "float32")
            T.clear(total)
            for p in T.serial(4):
                for j in T.Parallel(512):
                    value = T.if_then_else(b >= p, T.cast(X[b - p, j], "float32"), padding)
                    scale = T.if_then_else(b >= p, S[b - p], 1.0)
                    total[j] += value * scale
            T.copy(total, Y[b, :])

    x, s = on.randint(-9, 9, 8, 512).half(), on.randint(-9, 9, 8).float()
    rows = torch.nn.functional.pad(x * s[:, None], (0, 0, 3, 0), value=padding)
    assert torch.equal(on.compile(main, -1)(x, s), sum(rows[p : p + 8] for p in range(4)))
    assert padding or count_waits(main) <= 2


def test_a_window_row_is_tested_once_and_its_end_proves_its_bounds(on):
    @T.prim_func
    def main(X: T.Tensor((55, 9), "float32"), Y: T.Tensor((7,), "float32")):
        with T.Kernel(7, threads=32) as b:
            total = T.alloc_var("float32")
            for row in T.serial(9):
                for column in T.serial(9):
                    if b * 55 // 7 + row < (b * 55 + 61) // 7:
                        total += X[b * 55 // 7 + row, column]
            Y[b] = total

    x, kernel = on.randint(-9, 9, 55, 9).float(), on.compile(main, -1)
    assert kernel(x).tolist() == [x[b * 55 // 7 : (b * 55 + 61) // 7].sum().item() for b in range(7)]
    assert re.search(r"if \(.*\+ row <[^?]*for \(int column[^?]*$", kernel.get_kernel_source())


@pytest.mark.parametrize("steps, stages, pragma", [(100, 0, "#pragma unroll 16"), (2, 2, "")])
def test_the_loads_of_a_recurrence_may_be_unrolled(on, steps, stages, pragma):
    @T.prim_func
    def main(X: T.Tensor((steps, 128), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            state = T.alloc_fragment((128,), "float32")
            T.clear(state)
            for step in T.Pipelined(steps, num_stages=stages) if stages else T.serial(steps):
                for j in T.Parallel(128):
                    if j < 100:
                        state[j] = X[step, j] - state[j]
            T.copy(state, Y)

    x, kernel = on.randint(-9, 9, steps, 128).float(), on.compile(main, -1)
    x[:, 100:] = 0
    assert torch.equal(kernel(x), x[1::2].sum(0) - x[::2].sum(0))
    assert re.search(r"(#pragma.*)?\s*for \(int step", kernel.get_kernel_source()).group(1) == (pragma or None)


def test_a_padded_window_is_unrolled_only_as_far_as_its_loads_can_overlap(on):
    @T.prim_func
    def main(X: T.Tensor((4, 4, 32), "float32"), Y: T.Tensor((4, 4, 32), "float32")):
        with T.Kernel(4, 4, threads=32) as (d, h):
            w, total = T.get_thread_binding(), T.alloc_var("float32")
            for kd in T.serial(3):
                for kh in T.serial(3):
                    for kw in T.serial(3):
                        if d >= kd and h >= kh and w >= kw:
                            total += X[d - kd, h - kh, w - kw]
            Y[d, h, w] = total

    x, kernel = on.randint(-9, 9, 4, 4, 32).float(), on.compile(main, -1)
    windows = torch.nn.functional.pad(x, (2, 0) * 3).unfold(0, 3, 1).unfold(1, 3, 1).unfold(2, 3, 1)
    assert torch.equal(kernel(x), windows.sum((3, 4, 5)))
    assert re.search(r"unroll 1\s*for \(int kd[^#]*#pragma unroll\s*for \(int kh", kernel.get_kernel_source())


def test_a_scattered_row_has_one_address_and_constant_offsets(on):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((2048,), "float32"), Rows: T.Tensor((1,), "int32"), Y: T.Tensor((n, 2048), "float32")):
        with T.Kernel(1, threads=128):
            for j in T.Parallel(2048):
                Y[Rows[0], j] = X[j]

    x, y, kernel = on.randn(2048), on.zeros(3, 2048), on.compile(main)
    kernel(x, on.randint(1, 2, 1).int(), y)
    assert torch.equal(y[1], x) and not y[::2].any()
    assert "int64_t(r) * int64_t(512)" in kernel.get_kernel_source()


@pytest.mark.parametrize("past", [0, 1])
def test_a_share_of_the_rows_is_tested_only_if_it_may_pass_the_end(on, past):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n, 32), "float32"), Y: T.Tensor((n, 32), "float32")):
        with T.Kernel(4, threads=32) as b:
            share = T.ceildiv(n, 4)
            for row in T.serial(T.min(share * b, n), T.min(share * (b + 1), n + past)):
                for j in T.Parallel(32):
                    Y[row, j] = X[row, j]

    x, kernel = on.randn(10, 32), on.compile(main, -1)
    assert torch.equal(kernel(x), x)
    assert ("if (" in kernel.get_kernel_source()) == bool(past)


@pytest.mark.parametrize(
    "threads, multiplies, is_static, bounds",
    [
        (128, False, True, "(128, 1)"),
        (128, False, False, "(128)"),
        (128, True, True, "(128)"),
        (32, True, False, "(32, 1)"),
    ],
)
def test_single_warps_and_static_grids_without_gemms_may_take_more_registers(threads, multiplies, is_static, bounds):
    blocks = 8192 if is_static else T.dynamic("blocks")

    @T.prim_func
    def main(X: T.Tensor((blocks, 32, 32), "float16"), Y: T.Tensor((blocks, 32, 32), "float32")):
        with T.Kernel(blocks, threads=threads) as b:
            rows, result = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(X[b, :, :], rows)
            for i, j in T.Parallel(32, 32):
                result[i, j] = rows[j, i]
            if multiplies:
                T.gemm(rows, rows, result, transpose_B=True)
            T.copy(result, Y[b, :, :])

    assert f"__launch_bounds__{bounds}" in tilelang.compile(main, target="cuda -arch=sm_90a").get_kernel_source()


def test_sums_of_many_columns_by_the_one_warp_that_the_layout_uses(on):
    @T.prim_func
    def main(X: T.Tensor((32, 24), "float32"), Y: T.Tensor((24,), "float32")):
        with T.Kernel(1, threads=128):
            x, sums = T.alloc_fragment((32, 24), "float32"), T.alloc_reducer(24, "float32", replication="all")
            T.annotate_layout({x: T.Fragment((32, 24), lambda i, j: (i, j))})
            T.clear(sums)
            T.copy(X, x)
            for i, j in T.Parallel(32, 24):
                sums[j] += x[i, j]
            T.finalize_reducer(sums)
            T.copy(sums, Y)

    x, kernel = on.randint(-99, 99, 32, 24, dtype=torch.float32), on.compile(main, -1)
    assert torch.equal(kernel(x), x.sum(0))
    built = tilelang.compile(main, target="cuda -arch=sm_90a")
    assert "threads: 32 a block" in built.explain() and "a stack of 0 bytes" in built.explain()


def test_a_hash_of_64_bits_modulo_a_size_of_32(on):
    @T.prim_func
    def main(A: T.Tensor((256,), "int64"), B: T.Tensor((128,), "int32"), Y: T.Tensor((256, 128), "int64")):
        with T.Kernel(4, threads=128) as b:
            for i, j in T.Parallel(64, 128):
                Y[b * 64 + i, j] = A[b * 64 + i] % B[j]

    edges = [sign * (2**bit - less) for bit in range(0, 63, 2) for less in (0, 1) for sign in (1, -1)]
    hashes = [*edges, -(2**63), 2**63 - 1, *torch.randint(-(2**63), 2**63 - 1, (126,)).tolist()]
    sizes = [*(n for n in edges if 0 < abs(n) < 2**31), 2**31 - 1, -(2**31), *torch.randint(2, 2**31, (64,)).tolist()]
    a, b, kernel = on.zeros(256, dtype=torch.int64), on.zeros(128, dtype=torch.int32), on.compile(main, -1)
    assert kernel(a.copy_(torch.tensor(hashes)), b.copy_(torch.tensor(sizes))).tolist() == [
        [x % n for n in sizes] for x in hashes
    ]
    assert "floor_mod_narrow" in kernel.get_kernel_source()


@pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_loads_of_a_ragged_masked_row_share_one_wait(on, dtype):
    @T.prim_func
    def main(X: T.Tensor((3000,), dtype), Y: T.Tensor((2,), "float32")):
        with T.Kernel(2, threads=256) as b:
            row, most = T.alloc_fragment((1, 1792), "float32"), T.alloc_fragment((1,), "float32")
            for _, j in T.Parallel(1, 1792):
                at = b * 1792 + j
                row[0, j] = T.if_then_else(at < 3000, T.cast(X[at], "float32"), -T.infinity("float32"))
            T.reduce_max(row, most, dim=1)
            Y[b] = most[0]

    x = -on.randn(3000).abs().to(getattr(torch, dtype))
    assert on.compile(main, -1)(x).tolist() == [x[:1792].max().item(), x[1792:].max().item()]
    assert count_waits(main) == 1


@pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")
def test_the_loads_of_a_padded_sum_share_one_wait(on):
    @T.prim_func
    def main(X: T.Tensor((4, 29), "bfloat16"), Y: T.Tensor((116,), "float32")):
        with T.Kernel(1, threads=128):
            for at in T.Parallel(116):
                total = T.alloc_var("float32", init=-0.0)
                for kh in T.serial(3):
                    for kw in T.serial(5):
                        h, w = at // 29 + kh - 1, at % 29 + kw - 2
                        if 0 <= h < 4 and 0 <= w < 29:
                            total += T.cast(X[h, w], "float32")
                Y[at] = total

    x = on.randint(-9, 9, 4, 29).bfloat16()
    x[:2, :3] = -0.0
    windows = torch.nn.functional.pad(x.float(), (2, 2, 1, 1)).unfold(0, 3, 1).unfold(1, 5, 1)
    y = on.compile(main, -1)(x)
    assert torch.equal(y, windows.sum((2, 3)).flatten()) and y[0].signbit()
    assert count_waits(main) == 1


@pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")
def test_a_column_that_may_lie_past_its_tensor_costs_no_branch(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Bias: T.Tensor((6,), "float32"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, total, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                total[i, j] += Bias[j % 8]
            T.copy(total, Y)

    a, bias = on.randint(-3, 3, 64, 64).half(), on.randint(-9, 9, 6).float()
    kernel = on.compile(main, -1)
    assert torch.equal(kernel(a, bias), a.float() @ a.float() + torch.nn.functional.pad(bias, (0, 2)).repeat(8))
    assert "else" not in kernel.get_kernel_source().partition("total[i, j] +=")[2]


def test_ragged_batches_of_loads_are_unrolled(on):
    @T.prim_func
    def main(X: T.Tensor((14, 32), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            lane, held, total = T.get_thread_binding(), T.alloc_local(4, "float32"), T.alloc_var("float32")
            for batch in T.serial(4):
                for k in T.unroll(4):
                    if batch * 4 + k < 14:
                        held[k] = X[batch * 4 + k, lane]
                for k in T.unroll(4):
                    if batch * 4 + k < 14:
                        total += T.shfl_xor(held[k], 1)
            Y[lane] = total

    x, kernel = on.randint(-9, 9, 14, 32).float(), on.compile(main, -1)
    assert torch.equal(kernel(x), x.sum(0).view(16, 2).flip(1).flatten())
    assert re.search(r"#pragma unroll\s*for \(int batch", kernel.get_kernel_source())


@pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")
@pytest.mark.parametrize("width", [1, 4])
def test_iterations_that_branch_load_in_batches(on, width):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(X: T.Tensor((rows, 32 * width)), Ids: T.Tensor((16,), "int32"), Y: T.Tensor((16, 32 * width))):
        with T.Kernel(1, threads=32):
            ids = T.alloc_local(16, "int32")
            T.copy(Ids, ids)
            for k in T.unroll(16):
                row = ids[k]
                if row >= 0:
                    for j in T.Parallel(32 * width):
                        value = X[row, j]
                        Y[k, j] = T.exp(value) * value

    x, ids, y = on.randn(5, 32 * width), on.tensor([0, 4, -1, 9] * 4, torch.int32), on.zeros(16, 32 * width) + 1
    on.compile(main)(x, ids, y)
    want = torch.stack([x[0] * x[0].exp(), x[4] * x[4].exp(), x[0] * 0 + 1, x[0] * 0]).repeat(4, 1)
    torch.testing.assert_close(y, want)
    assert count_waits(main) <= 6


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_batch_loads_nothing_that_an_earlier_iteration_stores(on, is_in_place):
    @T.prim_func
    def main(X: T.Tensor((9, 32)), Y: T.Tensor((9, 32))):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            for k in T.unroll(8):
                Y[k + 1, lane] = 64 / X[k, lane]

    x, kernel = on.zeros(9, 32) + 2, on.compile(main)
    y = x if is_in_place else x.clone()
    kernel(x, y)
    assert y[:, 0].tolist() == ([2, 32] * 4 + [2] if is_in_place else [2] + [32] * 8)
    assert "X_held" in kernel.get_kernel_source()


def test_a_strided_loop_of_one_length_in_all_threads_has_a_constant_end(on):
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            lane, total = T.get_thread_binding(), T.alloc_var("int32")
            for i in T.serial(lane, 256, 32):
                total += X[i]
            Y[lane] = total

    x, kernel = on.randint(-9, 9, 256), on.compile(main, -1)
    assert kernel(x).tolist() == x.view(8, 32).sum(0).tolist()
    assert re.search(r"for \(int \w+ = 0; \w+ < 8;", kernel.get_kernel_source())


def test_a_function_of_a_masked_load_holds_up_no_other_load(on):
    @T.prim_func
    def main(X: T.Tensor((58,)), Y: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            lane, total = T.get_thread_binding(), T.alloc_var("float32")
            for r in T.serial(2):
                total += T.if_then_else(r * 32 + lane < 58, T.exp(X[r * 32 + lane]), 0.0)
            Y[lane] = total

    x, kernel = on.randn(58), on.compile(main, -1)
    torch.testing.assert_close(kernel(x), torch.nn.functional.pad(x.exp(), (0, 6)).view(2, 32).sum(0))
    assert "tl::exp(X_held[r])" in kernel.get_kernel_source()


def test_a_row_and_its_scale_are_awaited_together(on):
    @T.prim_func
    def main(X: T.Tensor((8, 2048)), Scales: T.Tensor((8,)), Y: T.Tensor((2048,)), row: T.int32):
        with T.Kernel(1, threads=128):
            total, scale = T.alloc_fragment((2048,), "float32"), T.alloc_var("float32")
            scale = Scales[row] * 3
            for i in T.Parallel(2048):
                total[i] = X[row, i] * scale
            T.copy(total, Y)

    x, scales, kernel = on.randn(8, 2048), on.randn(8), on.compile(main, 2)
    assert torch.equal(kernel(x, scales, 5), x[5] * (scales[5] * 3)) and not kernel(x, scales, 8).any()
    assert kernel.get_kernel_source().count("? Scales[row]") == 2


@pytest.mark.parametrize("sums, is_batched", [(8, True), (48, False)])
def test_a_loop_that_holds_many_registers_loads_no_batch(on, sums, is_batched):
    @T.prim_func
    def main(X: T.Tensor((8, 32)), Y: T.Tensor((sums, 32))):
        with T.Kernel(1, threads=32):
            lane, held = T.get_thread_binding(), T.alloc_local(sums, "float32")
            T.clear(held)
            for k in T.unroll(8):
                share = 64 / X[k, lane]
                for j in T.unroll(sums):
                    held[j] += share * j
            for j in T.unroll(sums):
                Y[j, lane] = held[j]

    kernel = on.compile(main, -1)
    assert kernel(on.zeros(8, 32) + 2)[:, 0].tolist() == [256 * j for j in range(sums)]
    assert ("X_held" in kernel.get_kernel_source()) == is_batched
    assert "warm_element" not in kernel.get_kernel_source()


@pytest.mark.parametrize("jump", ["break", "continue"])
def test_a_batch_loads_nothing_that_an_inner_loop_jumps_over(on, jump):
    @T.prim_func
    def main(X: T.Tensor((5, 32)), Ids: T.Tensor((4, 2), "int32"), Y: T.Tensor((4, 2, 32))):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            for r in T.unroll(4):
                for k in T.unroll(2):
                    row = Ids[r, k]
                    if row < 0:
                        if jump == "break":
                            break
                        else:
                            continue
                    Y[r, k, lane] = 8 / X[row, lane]

    x, y = on.zeros(5, 32) + 2, on.zeros(4, 2, 32)
    kernel = on.compile(main, pass_configs={tilelang.PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True})
    kernel(x, on.tensor([[0, -9999], [-9999, 4]] * 2, torch.int32), y)
    assert y[:, :, 0].tolist() == [[4, 0], [0, 4 * (jump == "continue")]] * 2


def test_a_test_before_a_loop_makes_no_division_that_an_inner_loop_jumps_over(on):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,)), parts: T.int32, Y: T.Tensor((4, 2, 32, 4))):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            for r in T.unroll(4):
                for k in T.unroll(2):
                    if parts == 0:
                        break
                    for v in T.vectorized(4):
                        Y[r, k, lane, v] = X[(n // parts + r * 64 + k * 32 + lane) * 4 + v]

    x, y, kernel = on.randn(2048), on.zeros(4, 2, 32, 4), on.compile(main)
    kernel(x, 0, y)
    assert not y.any()
    kernel(x, 8, y)
    assert torch.equal(y.flatten(), x[1024:])


def test_a_loop_that_holds_many_registers_hints_at_its_gathered_rows(on):
    @T.prim_func
    def main(X: T.Tensor((16, 64)), Rows: T.Tensor((8,), "int32"), Y: T.Tensor((48, 32))):
        with T.Kernel(1, threads=32):
            lane, held = T.get_thread_binding(), T.alloc_local(48, "float32")
            rows, pair = T.alloc_local(8, "int32"), T.alloc_local(2, "float32")
            T.clear(held)
            for k in T.unroll(8):
                rows[k] = Rows[k]
            for k in T.unroll(8):
                row = rows[k]
                if row >= 0:
                    for j in T.vectorized(2):
                        pair[j] = X[row, lane * 2 + j]
                    pair[1] += 1
                    for j in T.unroll(48):
                        held[j] += pair[j % 2] * j
            for j in T.unroll(48):
                Y[j, lane] = held[j]

    x, rows = on.randint(0, 9, 16, 64).float(), on.tensor([3, -1, 15, 2**30, 0, 3, -7, 16], torch.int32)
    kernel, total = on.compile(main, -1), x[[3, 15, 0, 3]].sum(0).view(32, 2)
    assert torch.equal(kernel(x, rows), torch.stack([(total[:, j % 2] + j % 2 * 6) * j for j in range(48)]))
    assert "warm_element(X" in kernel.get_kernel_source()


@pytest.mark.parametrize("fills_registers", [False, True])
def test_long_batches_share_their_code_unless_each_has_its_own_registers(on, fills_registers):
    @T.prim_func
    def main(X: T.Tensor((32, 4, 32)), Y: T.Tensor((32, 32, 32))):
        with T.Kernel(1, threads=32):
            lane, held = T.get_thread_binding(), T.alloc_local(32, "float32")
            for k in T.unroll(32):
                at = k if fills_registers else 0
                held[at] = (X[k, 0, lane] + X[k, 1, lane]) / (X[k, 2, lane] + X[k, 3, lane])
                for j in tuple(range(32)):
                    Y[k, j, lane] = held[at] * j

    x, kernel = on.randint(1, 9, 32, 4, 32).float(), on.compile(main, -1)
    want = (x[:, :2].sum(1) / x[:, 2:].sum(1))[:, None] * on.tensor(range(32))[:, None]
    assert torch.equal(kernel(x), want)
    pragma = re.search(r"(#pragma .*)\s+for \(int batch ", kernel.get_kernel_source())[1]
    assert pragma == ("#pragma unroll" if fills_registers else "#pragma unroll 1")


def test_no_hint_names_shared_memory(on):
    @T.prim_func
    def main(X: T.Tensor((16, 64)), Rows: T.Tensor((8,), "int32"), Y: T.Tensor((48, 32))):
        with T.Kernel(1, threads=32):
            lane, held = T.get_thread_binding(), T.alloc_local(48, "float32")
            tile, pair = T.alloc_shared((16, 64), "float32"), T.alloc_local(2, "float32")
            T.clear(held)
            T.copy(X, tile)
            for k in T.unroll(8):
                for j in T.vectorized(2):
                    pair[j] = tile[Rows[k], lane * 2 + j]
                for j in T.unroll(48):
                    held[j] += j / pair[j % 2]
            for j in T.unroll(48):
                Y[j, lane] = held[j]

    x, rows = 2.0 ** on.randint(0, 4, 16, 64), on.randint(0, 16, 8)
    kernel, total = on.compile(main, -1), (1 / x[rows]).sum(0).view(32, 2)
    assert torch.equal(kernel(x, rows), torch.stack([total[:, j % 2] * j for j in range(48)]))
    assert "warm_element" not in kernel.get_kernel_source()
