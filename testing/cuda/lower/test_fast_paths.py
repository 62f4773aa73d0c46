"""Fast paths keep their preconditions and every option, and addresses do not wrap."""

import pytest
import torch

import tilelang
import tilelang.language as T

# Preconditions


def test_a_length_that_no_vector_divides(on):
    @T.prim_func
    def main(X: T.Tensor((63,), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((63,), "float32")
            T.copy(X, tile)
            T.copy(tile, Y[0:63])

    x, y = on.randn(63), on.zeros(64)
    on.compile(main)(x, y)
    assert torch.equal(y[:63], x) and y[63] == 0


@pytest.mark.parametrize("how", ["slice", "argument", "pointer"])
def test_a_start_four_bytes_off_a_line(on, how):
    @T.prim_func
    def main(X: T.Tensor((1028,), "float32"), Where: T.Tensor((1,), T.ptr), Y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((256,), "float32")
            source = T.make_tensor(Where[0], (1024,), "float32") if how == "pointer" else X
            for k in T.Pipelined(4, num_stages=2):
                T.copy(source[k * 256 + (how == "slice")], tile)
                T.copy(tile, Y[k * 256])

    x = on.randn(1032)
    y = on.compile(main, -1)(x[1:1029] if how == "argument" else x[:1028], on.tensor([x.data_ptr() + 4]))
    assert torch.equal(y, x[1:1025])


@pytest.mark.parametrize(("source", "target"), [(1, 0), (0, 1), (1, 1), (4, 8), ("given", 0), (0, "given")])
def test_a_cluster_copy_four_bytes_off_a_line(on, source, target):
    @T.prim_func
    def main(X: T.Tensor((2, 272), "float32"), Y: T.Tensor((2, 272), "float32"), given: T.int32):
        with T.ClusterKernel(2, threads=64, cluster_dims=2) as b:
            mine, theirs = T.alloc_shared((272,), "float32"), T.alloc_shared((272,), "float32")
            landed = T.alloc_barrier(1)
            first, place = (given if start == "given" else start for start in (source, target))
            T.copy(X[b, :], mine)
            T.clear(theirs)
            T.cluster_sync()
            windows = mine[first : first + 256], theirs[place : place + 256]
            T.copy_cluster(*windows, dst_block=1 - b, remote_barrier=landed)
            T.barrier_wait(landed, 0)
            T.copy(theirs, Y[b, :])

    x, want = on.randn(2, 272), on.zeros(2, 272)
    first, place = (1 if start == "given" else start for start in (source, target))
    want[:, place : place + 256] = x.flip(0)[:, first : first + 256]
    assert torch.equal(on.compile(main, 1)(x, 1), want)


def test_a_swizzled_tile_after_a_small_buffer(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Bias: T.Tensor((32,), "float32"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            bias = T.alloc_shared((32,), "float32")
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(Bias, bias)
            for _ in T.Pipelined(1, num_stages=1):
                T.copy(A, a)
                T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                Y[i, j] = c[i, j] + bias[j % 32]

    a, bias = on.randint(-3, 4, 64, 64, dtype=torch.float64), on.randint(-9, 9, 32, dtype=torch.float32)
    assert torch.equal(on.compile(main, -1)(a.half(), bias).double(), a @ a + bias.repeat(2))


def test_neighbouring_atomics_on_one_slot(on):
    @T.prim_func
    def main(X: T.Tensor((256,), "float16"), Y: T.Tensor((128,), "float16")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                T.atomic_add(Y[i // 2], X[i])

    y = on.zeros(128, dtype=torch.float16)
    on.compile(main)(on.zeros(256, dtype=torch.float16) + 1, y)
    assert y.eq(2).all()


# Gemm coverage


@pytest.mark.parametrize(
    ("m", "n", "k", "threads", "policy", "dtype", "total"),
    [
        (16, 104, 32, 384, T.GemmWarpPolicy.Square, "float16", "float32"),
        (64, 64, 24, 128, T.GemmWarpPolicy.Square, "float16", "float32"),
        (64, 192, 32, 256, T.GemmWarpPolicy.FullCol, "float16", "float32"),
        (64, 64, 32, 128, T.GemmWarpPolicy.Square, "bfloat16", "float16"),
        (9, 5, 7, 32, T.GemmWarpPolicy.FullRow, "float64", "float64"),
    ],
)
def test_every_term_of_a_product(on, m, n, k, threads, policy, dtype, total):
    @T.prim_func
    def main(A: T.Tensor((m, k), dtype), B: T.Tensor((k, n), dtype), Y: T.Tensor((m, n), total)):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((m, k), dtype), T.alloc_shared((k, n), dtype)
            c = T.alloc_fragment((m, n), total)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, policy=policy, clear_accum=True)
            T.copy(c, Y)

    a, b = (on.randint(1, 4, *shape, dtype=T.dtype(dtype).as_torch()) for shape in ((m, k), (k, n)))
    assert torch.equal(on.compile(main, -1)(a, b).double(), a.double() @ b.double())


@pytest.mark.parametrize("rows", ["none", "int64"])
def test_a_grid_of_any_size_can_be_reordered(on, rows):
    m = 0 if rows == "none" else T.dynamic("m", dtype="int64")

    @T.prim_func
    def main(A: T.Tensor((m, 64), "float16"), B: T.Tensor((128, 64), "float16"), Y: T.Tensor((m, 128), "float32")):
        with T.Kernel(2, T.ceildiv(m, 64)) as (bx, by):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.use_swizzle(4)
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[by * 64, k * 32], a)
                T.copy(B[bx * 64, k * 32], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, Y[by * 64, bx * 64])

    a, b = (on.randint(-2, 3, count, 64, dtype=torch.float16) for count in (0 if rows == "none" else 150, 128))
    assert torch.equal(on.compile(main, -1)(a, b), a.float() @ b.float().T)


# Options


@pytest.mark.parametrize("side", ["tensor", "tile"])
@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_a_safe_value(on, side, arch):
    @T.prim_func
    def main(X: T.Tensor((60, 60), "float32"), Y: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float32")
            T.annotate_safe_value({X if side == "tensor" else tile: -5})
            for _ in T.Pipelined(2, num_stages=2):
                T.copy(X[0, 0], tile)
                T.copy(tile, Y[0, 0, 0])
            for i, j in T.Parallel(64, 64):
                Y[1, i, j] = X[i, j]

    x = on.randn(60, 60)
    want = [torch.nn.functional.pad(x, (0, 4, 0, 4), value=value) for value in (-5, -5 * (side == "tensor"))]
    assert torch.equal(on.compile(main, -1, arch)(x), torch.stack(want))


def test_a_memory_order_survives_in_a_tile_atomic(on):
    @T.prim_func
    def main(X: T.Tensor((512,), "float32"), Y: T.Tensor((512,), "float32")):
        with T.Kernel(2, threads=128):
            tile = T.alloc_shared((512,), "float32")
            T.copy(X, tile)
            T.atomic_add(Y, tile, memory_order="release")

    x, y, kernel = on.randn(512), on.zeros(512), on.compile(main)
    kernel(x, y)
    assert torch.equal(y, 2 * x) and "atomic_add<2>" in kernel.get_kernel_source()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_to_zero_survives_in_vectors(on, dtype):
    @T.prim_func
    def main(X: T.Tensor((1024,), "float32"), Y: T.Tensor((4, 1024), dtype)):
        with T.Kernel(1, threads=128):
            wide, narrow = T.alloc_fragment((1024,), "float32"), T.alloc_fragment((1024,), dtype)
            first = T.get_thread_binding() * 8
            T.copy(X, wide)
            for i in T.Parallel(1024):
                narrow[i] = T.cast(wide[i], dtype, round="rz")
            T.copy(narrow, Y[0, :])
            for i in T.Parallel(1024):
                Y[1, i] = T.cast(X[i], dtype, round="rz")
            for v in T.vectorized(8):
                Y[2, first + v] = T.cast(X[first + v], dtype, round="rz")
            for at in (first, first + 4):
                Y[3, at : at + 4] = T.cast(X[T.Ramp(at, 1, 4)], f"{dtype}x4", round="rz")

    x, kernel = on.randn(1024).sign() * (1 + on.randn(1024).abs()), on.compile(main, -1)
    want = (x.view(torch.int32) & -(1 << (13 if dtype == "float16" else 16))).view(torch.float32)
    assert torch.equal(kernel(x).float(), want.expand(4, 1024)) and "move<16>" in kernel.get_kernel_source()


def test_a_coalescing_hint_that_does_not_divide(on):
    @T.prim_func
    def main(X: T.Tensor((8, 33), "float16"), Y: T.Tensor((8, 33), "float16")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((8, 33), "float16")
            T.copy(X, tile, coalesced_width=2)
            for i, j in T.Parallel(8, 33, coalesced_width=3):
                Y[i, j] = tile[i, j]

    x = on.randn(8, 33, dtype=torch.float16)
    assert torch.equal(on.compile(main, -1)(x), x)


# Index width. The large tensors are never filled, so only the pages that are touched take memory.


def test_indices_past_32_bits(on):
    rows, pitch = 16385, 131072

    @T.prim_func
    def main(
        Flat: T.Tensor((rows * pitch,), "int8"),
        Table: T.Tensor((rows, pitch), "int8"),
        Strided: T.StridedTensor((4,), (600_000_000,), "int8"),
        Row: T.Tensor((1,), "int32"),
        Place: T.Tensor((1,), "int64"),
        Y: T.Tensor((6, 4), "int8"),
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Y[0, i] = Flat[2**31 + 5]
                Y[1, i] = Table[Row[0], i + 4]
                Y[2, i] = Flat[Row[0] * pitch + i + 4]
                Y[3, i] = Flat[Place[0] + i]
                Y[4, i] = Strided[i] + Flat[i * 600_000_000]
            T.copy(Flat[Row[0] * pitch + 4], Y[5, :])

    flat = torch.empty(rows * pitch, dtype=torch.int8, device=on.device)
    flat[2**31 + 4 : 2**31 + 8], flat[::600_000_000] = on.tensor([4, 5, 6, 7]), on.tensor([1, 2, 3, 4])
    where = on.tensor([16384], torch.int32), on.tensor([2**31 + 4])
    y = on.compile(main, -1)(flat, flat.view(rows, pitch), flat[::600_000_000], *where)
    assert y.tolist() == [[5] * 4, *[[4, 5, 6, 7]] * 3, [2, 4, 6, 8], [4, 5, 6, 7]]


def test_run_time_shapes_past_32_bits(on):
    rows, pitch = T.dynamic("rows, pitch")

    @T.prim_func
    def main(Table: T.Tensor((rows, pitch), "int8"), Y: T.Tensor((64,), "int8")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((64,), "int8")
            T.copy(Table[rows - 1, 0], tile)
            T.copy(tile, Y)

    table = torch.empty(16385, 131072, dtype=torch.int8, device=on.device)
    table[-1, :64] = on.tensor(range(64))
    assert on.compile(main, -1)(table).tolist() == list(range(64))


def test_a_row_whose_offset_would_leave_int32_is_clipped(on):
    @T.prim_func
    def main(W: T.Tensor((3, 128), "float32"), Y: T.Tensor((8, 128), "float32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(8, 128):
                Y[i, j] = W[i + i // 3 * 2**26, j]

    w = on.randn(3, 128)
    assert torch.equal(on.compile(main, -1)(w), torch.cat([w, on.zeros(5, 128)]))


def test_an_index_of_64_bits_is_clipped_whole(on):
    @T.prim_func
    def main(X: T.Tensor((8,), "int32"), Place: T.Tensor((3,), "int64"), Y: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(3):
                Y[i] = X[Place[i]]

    assert on.compile(main, -1)(on.tensor(range(1, 9), torch.int32), on.tensor([2, 2**32 + 2, 2 - 2**32])).tolist() == [
        3,
        0,
        0,
    ]


def test_four_lanes_at_an_offset_that_may_be_negative(on):
    @T.prim_func
    def main(X: T.Tensor((16,), "float32"), Y: T.Tensor((3, 4), "float32"), offset: T.int32):
        with T.Kernel(1, threads=1):
            Y[0, 0:4] = X[T.Ramp(offset, 1, 4)]
            Y[1, 0:4] = X[offset : offset + 4]
            for v in T.vectorized(4):
                Y[2, v] = X[offset * 4 + v]

    x, kernel = on.tensor(range(1, 17), torch.float32), on.compile(main, 1)
    for offset in (-4, -2, -1, 0, 3, 14):
        want = [[(at + 1) * (0 <= at < 16) for at in range(start, start + 4)] for start in (offset, offset, offset * 4)]
        assert kernel(x, offset).tolist() == want


@pytest.mark.parametrize("first", [0, 3, 512])
def test_a_guarded_store_after_other_statements_stays_wide(on, first):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((2, n), "float32"), first: T.int32, Y: T.Tensor((2, n), "float32")):
        with T.Kernel(2) as row:
            for step in T.serial(T.ceildiv(n, 512)):
                for i in T.Parallel(512):
                    doubled = X[row, step * 512 + i] * 2
                    if step * 512 + i >= first:
                        Y[row, step * 512 + i] = doubled

    x, y = on.randn(2, 1000), on.zeros(2, 1000)
    on.compile(main)(x, first, y)
    assert torch.equal(y[:, first:], x[:, first:] * 2) and not y[:, :first].any()
    assert "st.global.v4" in tilelang.compile(main, target={"kind": "cuda", "arch": "sm_90a"}).get_ptx()


@pytest.mark.parametrize("is_explicit", [False, True])
def test_a_64_bit_table_gathers_tiles_by_tma_and_never_wraps(on, is_explicit):
    @T.prim_func
    def main(
        Pages: T.Tensor((3, 16, 64), "float16"), Table: T.Tensor((9, 3), "int64"), Y: T.Tensor((8, 16, 64), "float16")
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 64), "float16")
            full = T.alloc_barrier(128) if is_explicit else None
            for k in T.Pipelined(Table[8, 0], num_stages=0 if is_explicit else 2):
                window = Pages[Table[k, 0], Table[k, 1], Table[k, 2] * 8]
                if is_explicit:
                    T.tma_copy(window, tile, barrier=full)
                    T.barrier_arrive(full)
                    T.barrier_wait(full, T.int32(k) & 1)
                else:
                    T.copy(window, tile)
                T.copy(tile, Y[k, :, :])
                if is_explicit:
                    T.sync_threads()

    outside = [[2**32, 0, 0], [1, 2**32 + 1, 0], [1, 0, 2**29], [-(2**32), 0, 0], [1, 2**31 - 2, 0]]
    table = on.tensor([[2, 0, 0], [0, -4, 0], [1, 0, 1], *outside, [8, 0, 0]])
    pages, kernel = on.randn(3, 16, 64, dtype=torch.float16), on.compile(main, -1)
    want = on.zeros(8, 16, 64, dtype=torch.float16)
    want[0], want[1, 4:], want[2, :, :56] = pages[2], pages[0, :12], pages[1, :, 8:]
    assert "tma_fetch" in kernel.get_kernel_source() and torch.equal(kernel(pages, table), want)


@pytest.mark.parametrize(
    "wait",
    [
        lambda _: T.pdl_sync(),
        lambda flag: T.atomic_load(flag[0], "acquire"),
        lambda _: T.evaluate(T.call_extern("handle", "__threadfence")),
    ],
)
def test_no_load_runs_ahead_of_a_wait_for_another_launch(on, wait):
    @T.prim_func
    def main(X: T.Tensor((256, 64), "float16"), Flag: T.Tensor((1,), "int32"), Y: T.Tensor((256, 64), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 64), "float16")
            for k in T.Pipelined(16, num_stages=2):
                if k == 0:
                    wait(Flag)
                T.copy(X[k * 16, 0], tile)
                T.copy(tile, Y[k * 16, 0])

    x, kernel = on.randn(256, 64, dtype=torch.float16), on.compile(main, -1)
    source = kernel.get_kernel_source()
    assert "copy: started ahead" not in kernel.explain()
    assert "tma_fetch" not in source or "tl::await_previous_grid" in source.partition("tl::elect_one")[0]
    assert torch.equal(kernel(x, on.zeros(1, dtype=torch.int32)), x)


def test_rows_that_share_a_divisor_get_the_exact_quotients(on):
    @T.prim_func
    def main(X: T.Tensor((256, 32), "float32"), D: T.Tensor((256,), "float32"), Y: T.Tensor((256, 32), "float32")):
        with T.Kernel(2, threads=128) as b:
            x, d = T.alloc_fragment((128, 32), "float32"), T.alloc_fragment((128,), "float32")
            T.annotate_layout({x: T.Fragment((128, 32), lambda i, j: (i, j))})
            T.copy(X[b * 128, 0], x)
            T.copy(D[b * 128], d)
            for i, j in T.Parallel(128, 32):
                x[i, j] /= d[i]
            T.copy(x, Y[b * 128, 0])

    scales = 2.0 ** torch.linspace(-149, 126, 16)
    x, d = torch.randn(256, 32) * scales.repeat(16)[:, None], torch.randn(256) * scales.repeat_interleave(16)
    x[:, 0], x[:, 1], x[136, 2], d[137], d[138] = 0.0, -0.0, torch.inf, 0.0, -torch.inf
    kernel = on.compile(main, -1)
    got, wanted = kernel(on.zeros(256, 32).copy_(x), on.zeros(256).copy_(d)).cpu(), x / d[:, None]
    assert torch.equal(*(y.nan_to_num(1, torch.inf, -torch.inf).view(torch.int32) for y in (got, wanted)))
    assert "plain_quotient" in kernel.get_kernel_source()
