"""Accesses become vectors wherever that keeps the values, and `explain()` says why where they do not."""

import re

import pytest
import torch

import tilelang.language as T
from tilelang.errors import UnsupportedError

HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def test_interleaved_reversed_and_conditional_accesses(on):
    @T.prim_func
    def main(
        Pairs: T.Tensor((8, 512), "float16"),
        Rows: T.Tensor((8, 256), "float16"),
        Plain: T.Tensor((8, 256), "float32"),
        Skipped: T.Tensor((8, 512), "float16"),
        Swapped: T.Tensor((8, 512), "float16"),
        Halves: T.Tensor((8, 512), "float16"),
        Mirror: T.Tensor((8, 256), "float16"),
        Either: T.Tensor((8, 256), "float32"),
    ):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(8, 256):
                Swapped[i, 2 * j] = Pairs[i, 2 * j + 1]
                Swapped[i, 2 * j + 1] = Pairs[i, 2 * j] * Pairs[i, 2 * j + 1]
            for i, j in T.Parallel(8, 256):
                Halves[i, j] = Rows[i, 255 - j]
                Halves[i, 256 + j] = Skipped[i, 2 * j]
            for i, j in T.Parallel(8, 256):
                Mirror[i, 255 - j] = T.if_then_else(Rows[i, j] > 0, Rows[i, j], 0)
            for i, j in T.Parallel(8, 256):
                if Plain[i, j] > 0:
                    Either[i, j] = T.call_extern("float32", "tanhf", Plain[i, j])
                else:
                    Either[i, j] = -Plain[i, j]

    pairs, rows, skipped = (on.randn(8, size, dtype=torch.float16) for size in (512, 256, 512))
    plain, kernel = on.randn(8, 256), on.compile(main, [4, 5, 6, 7])
    swapped, halves, mirror, either = kernel(pairs, rows, plain, skipped)
    assert torch.equal(swapped, torch.stack((pairs[:, 1::2], pairs[:, ::2] * pairs[:, 1::2]), -1).flatten(1))
    assert torch.equal(halves, torch.cat((rows.flip(1), skipped[:, ::2]), 1))
    assert torch.equal(mirror, rows.relu().flip(1))
    torch.testing.assert_close(either, torch.where(plain > 0, plain.tanh(), -plain))
    for name in ("Pairs", "Rows", "Plain", "Swapped", "Halves", "Mirror", "Either"):
        assert f"`{name}`: 16-byte accesses" in kernel.explain() and f"`{name}`: no vector" not in kernel.explain()
    assert "`Skipped`: no vector accesses, as it skips elements" in kernel.explain()


def test_offsets_and_pointers_are_tested_at_run_time(on):
    length = T.dynamic("length")

    @T.prim_func
    def main(
        X: T.Tensor((4, 1024), "float16"),
        Line: T.Tensor((length,), "float16"),
        Where: T.Tensor((1,), T.ptr),
        offset: T.int32,
        pitch: T.int32,
        Y: T.Tensor((3, 4, 512), "float16"),
    ):
        with T.Kernel(1, threads=64):
            pointed = T.make_tensor(Where[0], (4, 512), "float16", strides=(pitch, 1))
            for i, j in T.Parallel(4, 512):
                Y[0, i, j] = X[i, offset + j] + 1
            for i, j in T.Parallel(4, 512):
                Y[1, i, j] = Line[i * pitch + j]
            T.copy(pointed, Y[2, :, :])

    kernel, x, line = on.compile(main, -1), on.randn(4, 1024, dtype=torch.float16), on.randn(4096, dtype=torch.float16)
    for offset, pitch, first, size in [(8, 512, 0, 4096), (3, 520, 1, 1900), (-8, 513, 8, 1601), (600, 512, 16, 2001)]:
        y = kernel(x, line[:size], on.tensor([line[first:].data_ptr()]), offset, pitch)
        assert torch.equal(y[0], torch.nn.functional.pad(x, (8, 512))[:, offset + 8 : offset + 520] + 1)
        assert torch.equal(y[1], torch.nn.functional.pad(line[:size], (0, 4096)).as_strided((4, 512), (pitch, 1)))
        assert torch.equal(y[2], line[first:].as_strided((4, 512), (pitch, 1)))
    for name in ("X", "Line", "pointed"):
        assert f"`{name}`: 16-byte accesses, where a run-time test" in kernel.explain()


def test_indices_with_divisions(on):
    @T.prim_func
    def main(
        Codes: T.Tensor((768,), "int16"),
        X: T.Tensor((16, 96), "float16"),
        Odd: T.Tensor((256, 6), "float16"),
        Y: T.Tensor((2, 16, 96), "float16"),
    ):
        with T.Kernel(3, threads=64) as b:
            for t in T.Parallel(512):
                j = b * 512 + t
                Y[0, j // 96, j % 96] = T.if_then_else(Codes[j // 2] >> j % 2 & 1 > 0, X[j // 96, j % 96], 0)
                Y[1, j // 96, j % 96] = Odd[j // 6, j % 6] + X[(j + 1) // 96 % 16, 0]

    codes, kernel = on.randint(0, 4, 768, dtype=torch.int16), on.compile(main, -1)
    x, odd = on.randn(16, 96, dtype=torch.float16), on.randn(256, 6, dtype=torch.float16)
    y, j = kernel(codes, x, odd).flatten(1), torch.arange(1536, device=on.device)
    assert torch.equal(y[0], x.flatten() * (codes[j // 2] >> j % 2 & 1))
    assert torch.equal(y[1], odd.flatten() + x[(j + 1) // 96 % 16, 0])
    assert all(width in kernel.explain() for width in ("`Codes`: 8-byte", "`X`: 16-byte", "`Y`: 16-byte"))


def test_branches_inside_a_vector(on):
    @T.prim_func
    def main(
        X: T.Tensor((64, 64), "float32"),
        rows: T.int32,
        Lower: T.Tensor((64, 64), "float32"),
        Top: T.Tensor((64, 64), "float32"),
        Some: T.Tensor((64, 64), "float32"),
        Sums: T.Tensor((60, 64), "float32"),
    ):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(64, 64):
                if i < rows and j <= i:
                    Lower[i, j] = X[i, j]
                else:
                    Lower[i, j] = -1
                if i < rows:
                    Top[i, j] = 2
                if j < i:
                    Some[i, j] = 3
                for _ in T.serial(3):
                    Sums[i, j] += 1

    x, outputs, kernel = on.randn(64, 64), [on.zeros(rows, 64) for rows in (64, 64, 64, 60)], on.compile(main)
    kernel(x, 50, *outputs)
    i, j = torch.arange(64, device=on.device)[:, None], torch.arange(64, device=on.device)
    want = torch.where((i < 50) & (j <= i), x, -1), (i < 50) * 2 + 0 * j, (j < i) * 3, (3 + 0 * x)[:60]
    assert all(torch.equal(got, expected.float()) for got, expected in zip(outputs, want, strict=True))
    assert all(f"`{name}`: 16-byte accesses" in kernel.explain() for name in ("X", "Lower", "Top", "Sums"))
    assert "`Some`: no vector accesses, as it is accessed under a condition" in kernel.explain()


def test_stores_that_may_meet_keep_their_order(on):
    @T.prim_func
    def main(Y: T.Tensor((64, 16), "float32"), gap: T.int32):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            for j in T.vectorized(4):
                Y[t, j] = 1
                Y[t, gap * 4 + j] += 2

    kernel = on.compile(main)
    for gap, row in [(0, [3] * 4 + [0] * 12), (2, [1] * 4 + [0] * 4 + [2] * 4 + [0] * 4)]:
        kernel(y := on.zeros(64, 16), gap)
        assert y.tolist() == [row] * 64


@pytest.mark.parametrize("dtype", HALVES)
def test_packed_arithmetic_rounds_each_step(on, dtype):
    @T.prim_func
    def main(A: T.Tensor((65536,), dtype), B: T.Tensor((65536,), dtype), Y: T.Tensor((3, 65536), dtype)):
        with T.Kernel(16, threads=128) as b:
            for j in T.Parallel(4096):
                product = A[b * 4096 + j] * B[b * 4096 + j]
                Y[0, b * 4096 + j] = product + A[b * 4096 + j] - T.cast(T.cast(product, "float32") * 0.3, dtype)
                Y[1, b * 4096 + j] = T.min(T.max(-A[b * 4096 + j], T.abs(B[b * 4096 + j])), 3)
            for j in T.serial(32):
                at = b * 4096 + j * 128 + T.get_thread_binding()
                Y[2, at] = T.max(T.abs(A[at] * B[at] - A[at]), -B[at])

    a = torch.arange(65536).short().view(HALVES[dtype])
    a[a.isnan()] = torch.nan  # C libraries disagree about signalling ones.
    b, kernel = a[torch.randperm(65536)], on.compile(main, -1)
    want = [
        a * b + a - ((a * b).float() * 0.3).to(a.dtype),
        (-a).fmax(b.abs()).fmin(a.new_tensor(3)),
        (a * b - a).abs().fmax(-b),
    ]
    got = kernel(a.to(on.device), b.to(on.device)).cpu()
    torch.testing.assert_close(got, torch.stack(want), rtol=0, atol=0, equal_nan=True)
    assert "pair_mul" in kernel.get_kernel_source()


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_vector_atomics(on, dtype):
    rows, columns = T.dynamic("rows"), T.dynamic("columns")

    @T.prim_func
    def main(
        X: T.Tensor((16, 64), dtype),
        Ids: T.Tensor((16,), "int32"),
        Fours: T.Tensor((rows, 64), dtype),
        Line: T.Tensor((columns,), dtype),
    ):
        with T.Kernel(2, threads=32):
            tile = T.alloc_fragment((64,), dtype)
            for i, j in T.Parallel(16, 16):
                T.atomic_addx4(Fours[Ids[i], j * 4], X[i, j * 4])
            T.copy(X[0, :], tile)
            T.atomic_add(Line[0:64], tile)

    x, ids = on.randint(-4, 4, 16, 64, dtype=getattr(torch, dtype)), on.randint(-1, 5, 16)
    fours, line, kernel = x.new_zeros(4, 64), x.new_zeros(64), on.compile(main)
    kernel(x, ids, fours, line[:61])
    assert torch.equal(fours, 2 * x.new_zeros(6, 64).index_add_(0, ids + 1, x)[1:5])
    assert torch.equal(line[:61], 2 * x[0, :61]) and not line[61:].any()
    assert f"`Fours`: {4 * x.itemsize}-byte atomics" in kernel.explain()
    assert f"`Line`: {2 * x.itemsize}-byte atomics" in kernel.explain()


def test_4_bit_values_move_in_whole_words(on):
    length = T.dynamic("length")

    @T.prim_func
    def main(X: T.Tensor((length,), "int4"), Y: T.Tensor((length,), "int4")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2048,), "int4")
            T.copy(X[0], tile)
            for j in T.Parallel(2048):
                Y[j] = tile[2047 - j] + tile[j]

    x, y, kernel = on.randint(0, 256, 1024, dtype=torch.uint8), on.zeros(1024, dtype=torch.uint8), on.compile(main)
    kernel(x[:1001], y[:1001])
    x[1001:] = 0
    codes = torch.stack((x & 15, x >> 4), -1).flatten()
    sums = codes + codes.flip(0) & 15
    assert torch.equal(y[:1001], (sums[::2] | sums[1::2] << 4)[:1001]) and not y[1001:].any()
    assert "`X`: 16-byte accesses" in kernel.explain() and "`Y`: 16-byte accesses" in kernel.explain()


def test_an_async_scope_makes_copies_asynchronous(on):
    @T.prim_func
    def main(X: T.Tensor((2, 256), "float16"), Y: T.Tensor((256,), "float16")):
        with T.Kernel(1, threads=32):
            t, a, b = T.get_thread_binding(), T.alloc_shared((256,), "float16"), T.alloc_shared((256,), "float16")
            with T.attr("default", "async_scope", 1):
                for v in T.vectorized(8):
                    a[t * 8 + v] = X[0, t * 8 + v]
                    b[t * 8 + v] = X[1, t * 8 + v]
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            for j in T.Parallel(256):
                Y[j] = a[j] - b[255 - j]

    x, kernel = on.randn(2, 256, dtype=torch.float16), on.compile(main, -1)
    assert torch.equal(kernel(x), x[0] - x[1].flip(0))
    assert kernel.get_kernel_source().count("move_async<16>") == 2


def test_the_grid_proves_bounds(on):
    height, width = T.dynamic("height"), T.dynamic("width")

    @T.prim_func
    def main(X: T.Tensor((1, height, width), "int32"), Y: T.Tensor((height, width), "int32")):
        with T.Kernel(width // 128, height // 4, 1, threads=32) as (bx, by, bz):
            t, patch = T.get_thread_binding(), T.alloc_local((4, 4), "int32")
            for i in T.unroll(4):
                for j in T.vectorized(4):
                    patch[i, j] = X[bz, by * 4 + i, bx * 128 + t * 4 + j]
            for i in T.unroll(4):
                for j in T.vectorized(4):
                    Y[height - 1 - by * 4 - (i + t) % 4, bx * 128 + t * 4 + j] = patch[(i + t) % 4, j]

    x, y, kernel = on.randint(1, 99, 1, 9, 260), on.zeros(9, 260, dtype=torch.int32), on.compile(main)
    kernel(x, y)
    assert torch.equal(y[1:, :256], x[0, :8, :256].flip(0)) and not y[0].any() and not y[:, 256:].any()
    assert "< height" not in kernel.get_kernel_source() and "< width" not in kernel.get_kernel_source()
    assert on.target == "sim" or "a stack of 0 bytes" in kernel.explain()


def test_the_loop_that_runs_most_chooses_the_layouts(on):
    @T.prim_func
    def main(X: T.Tensor((4, 256), "float16"), Mix: T.Tensor((4, 4), "float32"), Y: T.Tensor((4, 256), "float32")):
        with T.Kernel(1, threads=64):
            dry, wet = T.alloc_fragment((4, 256), "float32"), T.alloc_fragment((4, 256), "float32")
            T.copy(X, dry)
            T.clear(wet)
            for to, source in T.grid(4, 4):
                for t in T.Parallel(256):
                    wet[to, t] += Mix[to, source] * dry[source, t]
            T.copy(wet, Y)

    x, mix, kernel = on.randn(4, 256, dtype=torch.float16), on.randn(4, 4), on.compile(main, -1)
    torch.testing.assert_close(kernel(x, mix), (mix[..., None] * x).sum(1))
    assert "through shared memory" not in kernel.explain() and "`Y`: 16-byte accesses" in kernel.explain()


def test_a_small_fragment_that_all_threads_read_is_held_by_all(on):
    @T.prim_func
    def main(
        X: T.Tensor((8, 256), "float8_e4m3fn"), Gains: T.Tensor((8,), "float32"), Y: T.Tensor((8, 256), "float32")
    ):
        with T.Kernel(1, threads=64):
            gains = T.alloc_fragment((8,), "float32")
            T.copy(Gains, gains)
            for i in T.unroll(8):
                gain = gains[i]
                for j in T.Parallel(256):
                    Y[i, j] = X[i, j] * gain

    x = torch.arange(2048, device=on.device).byte().view(8, 256).view(torch.float8_e4m3fn)
    gains, kernel = on.randn(8), on.compile(main, -1)
    torch.testing.assert_close(kernel(x, gains), x.float() * gains[:, None], rtol=0, atol=0, equal_nan=True)
    assert "through shared memory" not in kernel.explain() and "widen_pair" in kernel.get_kernel_source()


def test_a_loop_layout_that_results_depend_on_is_followed_or_refused(on):
    @T.prim_func
    def main(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(32, loop_layout=T.Fragment((32,), forward_fn=lambda j: (j * 5 % 32, 0))):
                Y[j] = T.get_thread_binding()

    with pytest.raises(UnsupportedError, match="`loop_layout` cannot be followed"):
        on.compile(main)


def test_what_a_condition_guards_is_harmless_before_the_vector(on):
    @T.prim_func
    def main(X: T.Tensor(256, "float32"), Valid: T.Tensor(256, "int32"), zero: T.int32, Y: T.Tensor(256, "float32")):
        with T.Kernel(1, threads=64):
            starts, far = T.alloc_shared(4, "int32"), zero + 100000
            T.clear(starts)
            for i in T.Parallel(256):
                Y[i] = T.if_then_else(zero > 0, X[i + 8 // zero], 1)
            for i in T.Parallel(256):
                Y[i] += T.if_then_else(zero > 0, T.if_then_else(i < 200 // zero, X[i], 0), 1)
            for i in T.Parallel(256):
                Y[i] += T.if_then_else(Valid[i] > 0, X[i + starts[far] * 4], 1)
            for i in T.Parallel(256):
                Y[i] += T.if_then_else(Valid[i] > 0, T.if_then_else(starts[far] > 0, X[i], 0), 1)
            for i in T.Parallel(256):
                if Valid[i] == 0 or i < 200 // zero:
                    Y[i] += X[i]

    x = on.randint(0, 9, 256).float()
    assert torch.equal(on.compile(main, -1)(x, on.zeros(256, dtype=torch.int32), 0), x + 4)


def test_a_fragments_safe_value_does_not_reach_back_through_shared_memory(on):
    @T.prim_func
    def main(X: T.Tensor(50, "float32"), Y: T.Tensor(64, "float32")):
        with T.Kernel(1, threads=32):
            staged, held = T.alloc_shared(64, "float32"), T.alloc_fragment(64, "float32")
            T.annotate_safe_value({held: 7})
            T.copy(X[0], staged)
            T.copy(staged, held)
            T.copy(held, Y)

    assert on.compile(main, -1)(on.zeros(50) + 1).tolist() == [1] * 50 + [0] * 14


@pytest.mark.parametrize("fields", [1, 3])
def test_a_small_access_does_not_widen_a_loop_of_single_ones(on, fields):
    @T.prim_func
    def main(X: T.Tensor((64, 8, 5), "float16"), Bias: T.Tensor((8,), "float16"), rows: T.int32):
        with T.Kernel(1, threads=128):
            for item in T.Parallel(rows * 8):
                for field in list(range(fields)):
                    X[item // 8, item % 8, field] = Bias[item % 8]

    x, bias = torch.zeros(64, 8, 5, dtype=torch.float16, device=on.device), on.randint(0, 9, 8).half()
    kernel = on.compile(main)
    kernel(x, bias, 16)
    assert torch.equal(x[:16, :, :fields], bias[:, None].expand(16, 8, fields)) and not x[16:].any()
    assert "Bias[tid & 7]" in kernel.get_kernel_source()


@pytest.mark.parametrize(("gathers", "is_wide"), [(2, True), (12, False)])
def test_a_loop_is_widened_if_a_fair_part_of_its_accesses_gain(on, gathers, is_wide):
    @T.prim_func
    def main(X: T.Tensor((1024, 13), "float32"), Y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                Y[i] = sum(X[i, k] for k in range(gathers))

    kernel, x = on.compile(main, -1), on.randint(0, 9, 1024, 13).float()
    assert torch.equal(kernel(x), x[:, :gathers].sum(1))
    assert ("`Y`: 16-byte" in kernel.explain()) == is_wide


def test_a_vector_store_that_outlives_its_branch_is_flattened_once(on):
    @T.prim_func
    def main(X: T.Tensor((64, 4)), Y: T.Tensor((64, 4))):
        with T.Kernel(2, threads=32) as b:
            place, row = b * 32 + T.get_thread_binding(), T.alloc_local(4, "float32")
            for j in T.unroll(4):
                row[j] = X[place, j]
            if place < 64:
                for j in T.vectorized(4):
                    Y[place, j] = row[j]

    x = on.randn(64, 4)
    assert torch.equal(on.compile(main, -1)(x), x)


def test_long_steps_through_shared_memory_narrow_a_loop(on):
    @T.prim_func
    def main(X: T.Tensor((2048,), "float16"), Y: T.Tensor((512,), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((2048,), "float16")
            T.copy(X, tile)
            for i in T.Parallel(512):
                Y[i] = tile[i * 4] + tile[i * 4 + 3]

    x, kernel = on.randint(-9, 9, 2048).half(), on.compile(main, -1)
    assert torch.equal(kernel(x), x[::4] + x[3::4])
    assert "`Y`: 4-byte accesses" in kernel.explain()


def test_a_masked_value_that_a_vector_shares_is_loaded_once(on):
    @T.prim_func
    def main(X: T.Tensor((512,)), Y: T.Tensor((512,))):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(512):
                before = T.if_then_else(i >= 4, X[T.max(i // 4 - 1, 0)], 0.0)
                Y[i] = X[i] + before

    x, kernel = on.randn(512), on.compile(main, -1)
    assert torch.equal(kernel(x), x + torch.nn.functional.pad(x[:127], (1, 0)).repeat_interleave(4))
    assert "for (" not in kernel.get_kernel_source().partition("const float before")[0]


@pytest.mark.parametrize("is_read_back", [False, True])
def test_a_tile_that_is_updated_in_place_is_narrowed_in_pairs(on, is_read_back):
    @T.prim_func
    def main(X: T.Tensor((1024,), "bfloat16"), Gain: T.Tensor((4, 1024)), Y: T.Tensor((1024,))):
        with T.Kernel(1, threads=128):
            tile, last = T.alloc_shared((1024,), "bfloat16"), T.alloc_fragment((1024,), "float32")
            T.copy(X, tile)
            for k in T.serial(4):
                for i in T.Parallel(1024):
                    tile[i] = tile[i] * Gain[k, i]
                    if is_read_back:
                        last[i] = tile[i]
            T.copy(last if is_read_back else tile, Y)

    x, gain, kernel = on.randn(1024).bfloat16(), on.randn(4, 1024), on.compile(main, -1)
    want = x
    for row in gain:
        want = (want * row).bfloat16()
    assert torch.equal(kernel(x, gain), want.float())
    source = kernel.get_kernel_source()
    assert ("convert_pair" in source) != is_read_back and re.search(r"#pragma unroll\s+for \(int k ", source)


@pytest.mark.parametrize("is_carried", [False, True])
def test_a_serial_loop_narrows_in_pairs_unless_it_reads_its_results(on, is_carried):
    @T.prim_func
    def main(X: T.Tensor((32, 8)), Y: T.Tensor((32, 8), "bfloat16")):
        with T.Kernel(1, threads=32):
            lane, total, held = T.get_thread_binding(), T.alloc_var("float32"), T.alloc_local(8, "bfloat16")
            T.clear(held)
            for j in T.serial(8):
                total = (T.cast(held[(j + 7) % 8], "float32") if is_carried else total) + X[lane, j]
                held[j] = total
            for j in T.vectorized(8):
                Y[lane, j] = held[j]

    x, kernel = on.randn(32, 8), on.compile(main, -1)
    total, want = on.zeros(32), []
    for column in x.T:
        want.append((total := total + column).bfloat16())
        total = want[-1].float() if is_carried else total
    assert torch.equal(kernel(x), torch.stack(want, 1))
    assert ("convert_pair" in kernel.get_kernel_source()) != is_carried
