"""Accumulators that leave by `stmatrix` or TMA must land where plain stores would put them."""

import pytest
import torch

import tilelang
import tilelang.language as T


@pytest.mark.parametrize("forwards", [True, False])
def test_an_epilogue_through_the_programs_own_shared_tile(on, forwards):
    @T.prim_func
    def main(A: T.Tensor((200, 64), "float16"), C: T.Tensor((200, 200), "float16")):
        with T.Kernel(4, 4) as (bx, by):
            a, b, out = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A[by * 64, 0], a)
            T.copy(A[bx * 64, 0], b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, out)
            T.copy(out, C[by * 64, bx * 64])

    kernel = on.compile(main, -1, pass_configs={"tl.disable_tile_forwarding": not forwards})
    a = on.randint(-2, 3, 200, 64, dtype=torch.float16)
    assert torch.equal(kernel(a).float(), a.float() @ a.float().T)
    assert ("tl::tma_store<" in kernel.get_kernel_source()) == forwards


@pytest.mark.parametrize("reads_back", [False, True])
def test_an_accumulator_is_added_by_tma_and_awaited_if_something_looks_at_the_sum(on, reads_back):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32"), Seen: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for _ in range(3):
                T.atomic_add(C, c)
            if reads_back:
                T.sync_threads()
                for i in T.Parallel(64):
                    Seen[i] = T.atomic_max(C[i, i], -1e9, return_prev=True)

    kernel = on.compile(main)
    a, c, seen = on.randint(-2, 3, 64, 64, dtype=torch.float16), on.zeros(64, 64), on.zeros(64)
    kernel(a, c, seen)
    assert torch.equal(c, 3 * a.float() @ a.float())
    assert torch.equal(seen, c.diagonal() * reads_back)
    assert "tl::tma_store<true>" in kernel.get_kernel_source()
    assert ("tl::tma_store_wait<0>" in kernel.get_kernel_source()) == reads_back


@pytest.mark.parametrize("case", ["narrow", "short", "run-time", "half sum", "offset"])
def test_part_of_an_accumulator_is_stored(on, case):
    dtype = "float16" if case == "half sum" else "float32"

    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), n: T.int32, C: T.Tensor((64, 64), dtype)):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            if case == "half sum":
                for i, j in T.Parallel(64, 64):
                    T.atomic_add(C[i, j], c[i, j])
            elif case == "offset":
                T.copy(c, C[n - 64, 0])
            else:
                for i, j in T.Parallel({"short": 40, "run-time": n}.get(case, 64), 32 if case == "narrow" else 64):
                    C[i, j] = c[i, j]

    a, c = on.randint(-2, 3, 64, 64, dtype=torch.float16), on.zeros(64, 64, dtype=getattr(torch, dtype))
    on.compile(main)(a, 40, c)
    expected = (a.float() @ a.float()).roll(-24 if case == "offset" else 0, 0)
    expected[64 if case in ("narrow", "half sum") else 40 :] = 0
    expected[:, 32 if case == "narrow" else 64 :] = 0
    assert torch.equal(c.float(), expected)


@pytest.mark.parametrize("form", ["condition", "named", "slice", "band", "else", "sum", "repeated", "own"])
def test_a_guarded_store_uses_tma_in_the_tiles_that_are_whole(on, form):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Spans: T.Tensor((5, 2), "int32"), C: T.Tensor((330, 64), "float32")):
        with T.Kernel(5) as bx:
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            first, end = Spans[bx, 0], Spans[bx, 1]
            for _ in T.serial(2) if form == "repeated" else [0]:
                if form == "slice":
                    T.copy(c, C[first:end, :])
                    continue
                for i, j in T.Parallel(64, 64):
                    if form == "named":
                        row = Spans[bx, 0] + i
                        is_mine = row < Spans[bx, 1]
                        if is_mine:
                            C[row, j] = c[i, j]
                    elif form == "band":
                        if first + i < end:
                            if j <= first + i:
                                C[first + i, j] = c[i, j]
                    elif form == "own":
                        if first + i < end and c[i, j] > 0:
                            C[first + i, j] = c[i, j]
                    elif first + i < end:
                        if form == "sum":
                            T.atomic_add(C[first + i, j], c[i, j])
                        else:
                            C[first + i, j] = c[i, j]
                    elif form == "else":
                        c[i, j] = 0

    # Before the tensor, a row short, whole, empty, and past the tensor.
    spans = [[-30, 34], [34, 97], [100, 164], [200, 200], [290, 354]]
    kernel, a, c = on.compile(main), on.randint(-2, 3, 64, 64, dtype=torch.float16), on.zeros(330, 64)
    kernel(a, on.tensor(spans, torch.int32), c)
    product, expected = a.float() @ a.float(), torch.zeros_like(c)
    for first, end in spans:
        expected[max(first, 0) : end] = product[max(-first, 0) : min(end, 330) - first]
    assert torch.equal(c, expected.tril() if form == "band" else expected.relu() if form == "own" else expected)
    assert ("in tiles that are whole" in kernel.explain()) == (form != "own")


@pytest.mark.parametrize(("offset", "trips"), [(64, 1), (32, 1), (0, 1), (64, 2)])
def test_two_stores_to_one_tensor_use_tma_and_wait_if_they_may_meet(on, offset, trips):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 192), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.clear(c)
            for step in T.serial(trips) if trips > 1 else [0]:
                for first in (0, offset):
                    T.gemm(a, a, c)
                    T.copy(c, C[0, step * 64 + first])

    kernel, a, c = on.compile(main), on.randint(-2, 3, 64, 64, dtype=torch.float16), on.zeros(64, 192)
    kernel(a, c)
    expected = torch.zeros_like(c)
    for count, first in enumerate([step * 64 + first for step in range(trips) for first in (0, offset)], 1):
        expected[:, first : first + 64] = count * a.float() @ a.float()
    assert torch.equal(c, expected)
    assert kernel.get_kernel_source().count("tl::tma_store<") == 2
    assert ("tl::tma_store_wait<0>" in kernel.get_kernel_source()) == ((offset, trips) != (64, 1))


def test_a_staged_tile_that_says_where_it_goes(on):
    @T.prim_func
    def main(A: T.Tensor((64,), "int32"), B: T.Tensor((128,), "int32")):
        with T.Kernel(1):
            values = T.alloc_fragment((64,), "int32")
            staged = T.alloc_shared((64,), "int32")
            T.copy(A, values)
            T.copy(values, staged)
            T.copy(staged, B[staged[0]])

    a, b = on.tensor(range(8, 72), torch.int32), on.zeros(128, dtype=torch.int32)
    on.compile(main)(a, b)
    assert torch.equal(b, torch.nn.functional.pad(a, (8, 56)))


@pytest.mark.parametrize("source", ["scalar", "fragment", "shared"])
def test_rows_of_an_accumulator_go_to_places_of_their_own(on, source):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Gaps: T.Tensor((64,), "int32"), C: T.Tensor((128, 64), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            gaps = (T.alloc_fragment if source == "fragment" else T.alloc_shared)((64,), "int32")
            gap = T.alloc_var("int32")
            T.copy(A, a)
            T.copy(Gaps, gaps)
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                if source == "scalar":
                    gap = Gaps[i]
                    C[T.max(gap, 0) + i, j] = c[i, j]
                else:
                    C[T.max(gaps[5], 0) + i, j] = c[i, j]

    a, c = on.randint(-2, 3, 64, 64, dtype=torch.float16), on.zeros(128, 64)
    on.compile(main)(a, on.tensor(range(64), torch.int32), c)
    expected = torch.zeros_like(c)
    expected[slice(0, 128, 2) if source == "scalar" else slice(5, 69)] = a.float() @ a.float()
    assert torch.equal(c, expected)


def test_a_store_whose_place_follows_the_thread(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            half = T.get_thread_binding() % 2
            for i, j in T.Parallel(64, 64):
                T.atomic_add(C[half, i, j], c[i, j])

    a, c = on.randint(1, 3, 64, 64, dtype=torch.float16), on.zeros(2, 64, 64)
    on.compile(main)(a, c)
    assert torch.equal(c.sum(0), a.float() @ a.float())
    assert c[0].any() and c[1].any()


@pytest.mark.parametrize(
    ("dtype", "columns"),
    [("float32", 8), ("float32", 48), ("float32", 256), ("int32", 32), ("float16", 16), ("float16", 96), ("int8", 64)],
)
def test_every_width_of_panel_is_staged(on, dtype, columns):
    @T.prim_func
    def main(A: T.Tensor((256, 64), "float16"), C: T.Tensor((100, columns), dtype)):
        with T.Kernel(1):
            a = T.alloc_shared((256, 64), "float16")
            c = T.alloc_fragment((128, columns), "float32")
            T.copy(A, a)
            T.gemm(a[0:128, :], a[0:columns, :], c, transpose_B=True, clear_accum=True)
            T.copy(c, C[0, 0])

    kernel, a = on.compile(main, -1), on.randint(-1, 2, 256, 64, dtype=torch.float16)
    assert torch.equal(kernel(a).float(), a[:100].float() @ a[:columns].float().T)
    assert "store: TMA" in kernel.explain()


@pytest.mark.parametrize("space", ["global", "shared"])
def test_skipped_elements_are_not_stored(on, space):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1):
            a, staged = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            c = T.alloc_fragment((64, 64), "float32")
            target = C if space == "global" else staged
            T.copy(A, a)
            T.clear(staged)
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                if j > i:
                    continue
                target[i, j] = c[i, j]
            if space == "shared":
                T.copy(staged, C)

    a, c = on.randint(-2, 3, 64, 64, dtype=torch.float16), on.zeros(64, 64, dtype=torch.float16)
    on.compile(main)(a, c)
    assert torch.equal(c.float(), (a.float() @ a.float()).tril())


@pytest.mark.parametrize(("policy", "row", "column"), [("FullRow", 0, 0), ("FullCol", 3, 24), ("FullRow", 8, 4)])
def test_an_accumulator_goes_to_a_window_of_shared_memory(on, policy, row, column):
    @T.prim_func
    def main(A: T.Tensor((128, 64), "float16"), C: T.Tensor((2, 136, 128), "float16")):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((128, 64), "float16")
            staged = T.alloc_shared((2, 136, 128), "float16")
            c = T.alloc_fragment((128, 96), "float32")
            T.copy(A, a)
            T.clear(staged)
            T.gemm(a, a[0:96, :], c, transpose_B=True, clear_accum=True, policy=getattr(T.GemmWarpPolicy, policy))
            T.copy(c, staged[1, row : row + 128, column : column + 96])
            T.copy(staged, C)

    kernel, a = on.compile(main, -1), on.randint(-2, 3, 128, 64, dtype=torch.float16)
    expected = on.zeros(2, 136, 128)
    expected[1, row : row + 128, column : column + 96] = a.float() @ a[:96].float().T
    assert torch.equal(kernel(a).float(), expected)
    assert ("stmatrix" in kernel.explain()) == (column % 8 == 0)


def test_an_accumulator_goes_to_shared_memory_of_another_type(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 32), "int32")):
        with T.Kernel(1):
            a, words = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 32), "int32")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, T.view(words, (64, 64), "float16"))
            T.copy(words, C)

    a = on.randint(-2, 3, 64, 64, dtype=torch.float16)
    assert torch.equal(on.compile(main, -1)(a).view(torch.float16).float(), a.float() @ a.float())


@pytest.mark.parametrize("scans", [False, True])
def test_a_forwarded_tile_keeps_its_value_for_the_edge(on, scans):
    @T.prim_func
    def main(A: T.Tensor((50,), "float32"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            staged = T.alloc_shared((64,), "float32")
            held = T.alloc_fragment((64,), "float32")
            T.annotate_safe_value({staged: 7})
            T.copy(A[0], staged)
            if scans:
                T.cumsum(staged)
            T.copy(staged, held)
            T.copy(held, B)

    a = on.randint(-9, 10, 50, dtype=torch.float32)
    padded = torch.nn.functional.pad(a, (0, 14), value=7)
    assert torch.equal(on.compile(main, -1)(a), padded.cumsum(0) if scans else padded)


def test_a_lone_row_that_ends_inside_a_chunk_is_not_stored_by_tma(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((1, 50), "float16")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C[0, 0])

    kernel, a = on.compile(main), on.randint(-2, 3, 64, 64, dtype=torch.float16)
    memory = on.zeros(64, dtype=torch.float16)
    kernel(a, memory[None, :50])
    assert torch.equal(memory.float(), torch.nn.functional.pad((a.float() @ a.float())[0, :50], (0, 14)))
    assert "store: TMA" not in kernel.explain()


def test_a_64_bit_row_is_stored_by_tma_and_never_wraps(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((100, 64), "float16"), row: T.int64):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C[row, 0])

    kernel, a = on.compile(main), on.randint(-2, 3, 64, 64, dtype=torch.float16)
    assert "store: TMA" in kernel.explain()
    for row in (3, 70, -5, 2**31 - 70, 2**31 - 8, 2**32 + 3, 3 - 2**32):
        got, want = on.zeros(2, 100, 64, dtype=torch.float16)
        kernel(a, got, row)
        for i, values in enumerate(a.float() @ a.float()):
            if 0 <= row + i < 100:
                want[row + i] = values
        assert torch.equal(got, want)


def test_a_tensor_that_the_engine_stores_is_not_read_through_the_read_only_cache(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32"), D: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)
            for i, j in T.Parallel(64, 64):
                D[i, j] = C[63 - i, j]

    kernel, a, (c, d) = on.compile(main), on.randint(-2, 3, 64, 64, dtype=torch.float16), on.zeros(2, 64, 64)
    kernel(a, c, d)
    assert torch.equal(d, (a.float() @ a.float()).flip(0))
    assert "store: TMA" in kernel.explain() and "TL_RESTRICT C" not in kernel.get_kernel_source()


def test_a_16_bit_tile_reaches_an_accumulator_in_wide_loads(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((50, 56), "float16")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                C[i, j] += c[i, j]

    kernel, a = on.compile(main), on.randint(-2, 3, 64, 64, dtype=torch.float16)
    c = on.randint(-99, 99, 50, 56, dtype=torch.float16)
    expected = c + (a.float() @ a.float())[:50, :56].half()
    kernel(a, c)
    assert torch.equal(c, expected) and "`C`: 16-byte accesses" in kernel.explain()


@pytest.mark.parametrize(("policy", "column"), [("FullRow", 8), ("FullCol", 4)])
def test_a_window_of_shared_memory_and_its_transpose_are_added_to_an_accumulator(on, policy, column):
    @T.prim_func
    def main(A: T.Tensor((80, 128), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((80, 128), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(
                a[:64, :], a[:64, :], c, transpose_B=True, clear_accum=True, policy=getattr(T.GemmWarpPolicy, policy)
            )
            for i, j in T.Parallel(64, 64):
                c[i, j] += a[i + 3, j + column] - 4 * a[j + 5, i + column]
            T.copy(c, C)

    kernel, a = on.compile(main, -1), on.randint(-2, 3, 80, 128, dtype=torch.float16)
    rows, window = a[:64].float(), a[:, column : column + 64].float()
    assert torch.equal(kernel(a), rows @ rows.T + window[3:67] - 4 * window[5:69].T)
    assert kernel.get_kernel_source().count("load_matrices<4, true>(a_tile") == (column % 8 == 0)


@pytest.mark.parametrize(("depth", "is_staged"), [(128, True), (288, False)])
def test_a_block_without_a_loop_gives_no_resident_block_for_staging(depth, is_staged):
    @T.prim_func
    def main(A: T.Tensor((65536, depth), "float16"), C: T.Tensor((65536, 64), "float16")):
        with T.Kernel(512, threads=128) as block:
            a, b = T.alloc_shared((64, depth), "float16"), T.alloc_shared((64, depth), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A[block * 128, 0], a)
            T.copy(A[block * 128 + 64, 0], b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C[block * 128, 0])

    assert ("tma_store" in tilelang.compile(main, target="cuda -arch=sm_90a").get_kernel_source()) == is_staged
