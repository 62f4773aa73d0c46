"""Programs that build their own TMA and `wgmma` descriptors."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang import tvm
from tilelang.errors import ArgumentError, DTypeError, LanguageError, ShapeError, UnsupportedError

pytestmark = pytest.mark.hopper
HALF_CODE, FLOAT_CODE = 6, 7
MAP_SWIZZLES, MATRIX_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}, {0: 0, 128: 1, 64: 2, 32: 3}


def matrix_map(tensor, rows, columns, swizzle=0, code=HALF_CODE):
    height, width = tensor.shape
    size = {0: 1, HALF_CODE: 2, 5: 8, 8: 8}.get(code, 4)
    fields = width, height, size, width * size, columns, rows, 1, 1
    return T.create_tma_descriptor(code, 2, tensor.data, *fields, 0, MAP_SWIZZLES[swizzle], 2, 0)


@T.macro
def store_sums(sums, C, first_row, tx):
    for r in T.unroll(sums.shape[0]):
        C[first_row + tx // 32 * 16 + r % 4 // 2 * 8 + tx % 32 // 4, r // 4 * 8 + tx % 4 * 2 + r % 2] = sums[r]


def small_integers(on, *shape):
    return on.randint(-3, 4, *shape, dtype=torch.float16)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_boxes_feed_a_wgmma(on, swizzle):
    M, depth = T.dynamic("M"), swizzle // 2

    @T.prim_func
    def main(A: T.Tensor((M, 128), "float16"), B: T.Tensor((32, 128), "float16"), C: T.Tensor((M, 32), "float32")):
        with T.Kernel(T.ceildiv(M, 64), threads=128) as block:
            before = T.alloc_shared(32, "float32")  # Without its own alignment, the tiles would follow this.
            tiles = T.alloc_shared(96 * depth, "float16")
            landed, tx = T.alloc_barrier(1), T.get_thread_binding()
            sums, left, right = T.alloc_local(16, "float32"), T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
            T.fill(before, 1)
            for step in T.serial(128 // depth):
                if tx == 0:
                    T.mbarrier_arrive_expect_tx(landed, 96 * swizzle)
                    T.tma_load(
                        matrix_map(A, 64, depth, swizzle), landed, T.address_of(tiles[0]), step * depth, block * 64, 1
                    )
                    T.tma_load(
                        matrix_map(B, 32, depth, swizzle), landed, T.address_of(tiles[64 * depth]), step * depth, 0, 0
                    )
                T.mbarrier_wait_parity(landed, step % 2)
                for descriptor in (left, right):
                    T.initialize_wgmma_descriptor(descriptor, tiles.data, MATRIX_SWIZZLES[swizzle], 1, swizzle // 2)
                T.increase_descriptor_offset(right, 64 * swizzle)
                T.warpgroup_arrive()
                for k in T.unroll(depth // 16):
                    operands = left.data, 2 * k, right.data, 2 * k, sums.data, 0, step + k > 0
                    T.ptx_wgmma_ss("float32", "m64n32k16", True, True, "fp16", "fp16", "fp32", *operands, 1, 1)
                T.warpgroup_commit_batch()
                T.wait_wgmma(0)
            sums[0] *= before[tx % 32]
            store_sums(sums, C, block * 64, tx)

    a, b = small_integers(on, 100, 128), small_integers(on, 32, 128)
    assert torch.equal(on.compile(main, [2])(a, b), a.float() @ b.float().T)


@pytest.mark.parametrize("is_k_major", [True, False])
def test_threads_fill_an_unswizzled_operand_again_and_again(on, is_k_major):
    """The program has no barrier and no fence."""

    @T.prim_func
    def main(A: T.Tensor((64, 48), "float16"), B: T.Tensor((48, 24), "float16"), C: T.Tensor((64, 24), "float32")):
        with T.Kernel(1, threads=128):
            cores, tx = T.alloc_shared((3, 2, 8, 8), "float16"), T.get_thread_binding()
            left, sums, right = T.alloc_local(8, "float16"), T.alloc_local(12, "float32"), T.alloc_wgmma_desc()
            T.initialize_wgmma_descriptor(right, cores.data, 0, 8, 16)
            for step in T.serial(3):
                for n, k, i, j in T.Parallel(3, 2, 8, 8):
                    cores[n, k, i, j] = B[
                        step * 16 + k * 8 + (j if is_k_major else i), n * 8 + (i if is_k_major else j)
                    ]
                for r in T.unroll(8):
                    row = tx // 32 * 16 + r % 4 // 2 * 8 + tx % 32 // 4
                    left[r] = A[row, step * 16 + r // 4 * 8 + tx % 4 * 2 + r % 2]
                T.warpgroup_arrive()
                operands = left.data, 0, right.data, 0, sums.data, 0, step > 0
                T.ptx_wgmma_rs("float32", "m64n24k16", is_k_major, "fp16", "fp16", "fp32", *operands, 1, 1)
                T.warpgroup_commit_batch()
                T.wait_wgmma(0)
            store_sums(sums, C, 0, tx)

    a, b = small_integers(on, 64, 48), small_integers(on, 48, 24)
    assert torch.equal(on.compile(main, [2])(a, b), a.float() @ b.float())


def test_a_tile_that_a_descriptor_reads_is_not_passed_by(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32"), D: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile, held = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            sums, both = T.alloc_local(32, "float32"), T.alloc_wgmma_desc()
            T.annotate_layout({tile: tilelang.layout.make_swizzled_layout(tile)})
            T.initialize_wgmma_descriptor(both, T.access_ptr(tile, "r"), 1, 1, 64)
            T.copy(A, tile)
            T.copy(tile, held)
            T.warpgroup_arrive()
            for k in T.unroll(4):
                operands = both.data, 2 * k, both.data, 2 * k, sums.data, 0, k > 0
                T.ptx_wgmma_ss("float32", "m64n64k16", True, True, "fp16", "fp16", "fp32", *operands, 1, 1)
            T.warpgroup_commit_batch()
            T.wait_wgmma(0)
            store_sums(sums, C, 0, T.get_thread_binding())
            T.copy(held, D)

    a = small_integers(on, 64, 64)
    product, copy = on.compile(main, [1, 2])(a)
    assert torch.equal(product, a.float() @ a.float().T) and torch.equal(copy, a)


@pytest.mark.parametrize("adds", [0, 1])
def test_matrices_leave_by_a_box(on, adds):
    stmatrix, pack, store = (tvm.ir.Op.get(f"tl.{name}") for name in ("ptx_stmatrix", "pack_b16", "tma_store"))

    @T.prim_func
    def main(X: T.Tensor((16, 16), "float16"), Y: T.Tensor((20, 24), "float16")):
        with T.Kernel(1, threads=32):
            tile, lane = T.alloc_shared((16, 16), "float16"), T.get_thread_binding()
            places = [(lane // 4 + word % 2 * 8, lane % 4 * 2 + word // 2 * 8) for word in range(4)]
            words = [T.call_intrin("uint32", pack, X[row, column], X[row, column + 1]) for row, column in places]
            T.call_intrin("handle", stmatrix, 0, 4, T.access_ptr(tile[lane % 16, lane // 16 * 8], "w"), *words, "m8n8")
            if lane == 0:
                T.call_intrin("handle", store, matrix_map(Y, 16, 16), tile.data, 8, 8, adds, 0)
                T.tma_store_arrive()
                T.tma_store_wait(0)

    x, y = small_integers(on, 16, 16), small_integers(on, 20, 24)
    expected = y.clone()
    expected[8:, 8:] = x[:12] + adds * y[8:, 8:]
    on.compile(main)(x, y)
    assert torch.equal(y, expected)


def copying(describe=lambda X: matrix_map(X, 8, 8, code=FLOAT_CODE), coordinates=(0, 0), place=lambda tile, X: tile):
    @T.prim_func
    def main(X: T.Tensor((8, 8), "float32"), Y: T.Tensor((8, 8), "float32")):
        with T.Kernel(1, threads=32):
            tile, landed = T.alloc_shared((8, 8), "float32"), T.alloc_barrier(1)
            if T.shuffle_elect(0):
                T.mbarrier_arrive_expect_tx(landed, 256)
                T.tma_load(describe(X), landed, place(tile, X).data, *coordinates, 0)
            T.mbarrier_wait_parity(landed, 0)
            T.copy(tile, Y)

    return main


def test_a_misaligned_tensor_is_refused_at_the_call(on):
    kernel, x = on.compile(copying(), [1]), on.randn(65)
    assert torch.equal(kernel(x[:64].view(8, 8)), x[:64].view(8, 8))
    with pytest.raises(ArgumentError, match="address or strides of `X`"):
        kernel(x[1:].view(8, 8))


def by_fields(*fields):
    return {"describe": lambda X: T.create_tma_descriptor(FLOAT_CODE, 2, X.data, *fields)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"coordinates": (0,)}, LanguageError, "a coordinate for each"),
        ({"place": lambda tile, X: X}, DTypeError, "pointer to shared memory"),
        (by_fields(8, 8, 4, 32, 2, 8, 1, 1, 0, 0, 0, 0), ShapeError, "16-byte units"),
        (by_fields(8, 8, 4, 33, 8, 8, 1, 1, 0, 0, 0, 0), ShapeError, "whole elements"),
        (by_fields(8, 8, 4, 32, 8, 8, 1, 2, 0, 0, 0, 0), UnsupportedError, "skip elements"),
        (by_fields(8, 8, 4, 32, 8, 8, 1, 1, 0, 4, 0, 0), UnsupportedError, "swizzle must be from 0 to 3"),
    ],
)
def test_a_bad_tensor_map_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        copying(**change)


def test_descriptors_need_hopper():
    with pytest.raises(UnsupportedError, match="needs sm_90a"):
        tilelang.compile(copying(), target="cuda -arch=sm_80")


@T.macro
def load_box(descriptor, landed, pointer, size, row=0, parity=0):
    if T.get_thread_binding() == 0:
        T.mbarrier_arrive_expect_tx(landed, size)
        T.tma_load(descriptor, landed, pointer, 0, row, 0)
    T.mbarrier_wait_parity(landed, parity)


@T.macro
def add_square(both, sums):
    T.warpgroup_arrive()
    for k in T.unroll(4):
        operands = both.data, 2 * k, both.data, 2 * k, sums.data, 0, True
        T.ptx_wgmma_ss("float32", "m64n64k16", True, True, "fp16", "fp16", "fp32", *operands, 1, 1)
    T.warpgroup_commit_batch()
    T.wait_wgmma(0)


def squaring(place=lambda tile: tile, registers=32):
    @T.prim_func
    def main(A: T.Tensor((64, 192), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            sums, both = T.alloc_local(registers, "float32"), T.alloc_wgmma_desc()
            T.annotate_layout({tile: tilelang.layout.make_swizzled_layout(tile)})
            T.clear(sums)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(A[0, step * 64], tile)
                if step == 0:
                    T.initialize_wgmma_descriptor(both, place(tile).data, 1, 1, 64)
                add_square(both, sums)
            store_sums(sums, C, 0, T.get_thread_binding())

    return main


@pytest.mark.parametrize("place", [lambda tile: tile, lambda tile: T.view(tile, (4096,))], ids=["tile", "view"])
def test_a_descriptor_outlives_its_iteration(on, place):
    a = small_integers(on, 64, 192)
    assert torch.equal(on.compile(squaring(place), [1])(a), a.float() @ a.float().T)


def test_a_layout_that_a_view_would_drop_is_refused():
    with pytest.raises(UnsupportedError, match="cannot keep the layout"):
        tilelang.compile(squaring(lambda tile: T.view(tile, (64, 32), "uint32")), target="sim")


def test_sums_must_fit_their_array():
    with pytest.raises(ShapeError, match="32 registers of `sums`"):
        squaring(registers=16)


def test_a_warp_group_that_is_chosen_at_run_time_keeps_its_fences(on):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((128, 64), "float32")):
        with T.Kernel(2, threads=288) as block:
            tile, tx = T.alloc_shared((64, 64), "float16"), T.get_thread_binding()
            sums, both = T.alloc_local(32, "float32"), T.alloc_wgmma_desc()
            T.annotate_layout({tile: tilelang.layout.make_swizzled_layout(tile)})
            T.copy(A, tile)
            if tx // 128 == block:
                T.clear(sums)
                T.initialize_wgmma_descriptor(both, tile.data, 1, 1, 64)
                add_square(both, sums)
                store_sums(sums, C, block * 64, tx % 128)

    a = small_integers(on, 64, 64)
    assert torch.equal(on.compile(main, [1])(a), (a.float() @ a.float().T).repeat(2, 1))


@pytest.mark.parametrize(
    ("dtype", "code", "shape", "swizzle"),
    [("float16", HALF_CODE, (64, 64), 0), ("float16", HALF_CODE, (4096,), 128), ("float8_e4m3fn", 0, (128, 128), 128)],
)
def test_a_gemm_reads_a_box_as_it_landed(on, dtype, code, shape, swizzle):
    width = 64 if dtype == "float16" else 128

    @T.prim_func
    def main(A: T.Tensor((64, width), dtype), B: T.Tensor((width, width), dtype), C: T.Tensor((64, width), "float32")):
        with T.Kernel(1, threads=128):
            left, storage = T.alloc_shared((64, width), dtype), T.alloc_shared(shape, dtype)
            right = storage if len(shape) == 2 else T.view(storage, (width, width))
            sums, landed = T.alloc_fragment((64, width), "float32"), T.alloc_barrier(1)
            T.copy(A, left)
            load_box(matrix_map(B, width, width, swizzle, code), landed, storage.data, width * 128)
            T.gemm(left, right, sums, clear_accum=True)
            T.copy(sums, C)

    a, b = (small_integers(on, rows, width).to(getattr(torch, dtype)) for rows in (64, width))
    assert torch.equal(on.compile(main, [2])(a, b), a.float() @ b.float())


def test_a_tile_is_refilled_after_its_values_are_used(on):
    @T.prim_func
    def main(X: T.Tensor((16, 8), "float32"), Y: T.Tensor((16, 8), "float32")):
        with T.Kernel(1, threads=64):
            tile, landed = T.alloc_shared((8, 8), "float32"), T.alloc_barrier(1)
            for step in T.serial(2):
                load_box(matrix_map(X, 8, 8, code=FLOAT_CODE), landed, tile.data, 256, step * 8, step)
                T.copy(tile, Y[step * 8, 0])

    x = on.randn(16, 8)
    assert torch.equal(on.compile(main, [1])(x), x)


@pytest.mark.parametrize("is_written", [False, True])
def test_a_box_is_fenced_from_the_kernel_s_own_stores(on, is_written):
    @T.prim_func
    def main(X: T.Tensor((8, 8), "float32"), Y: T.Tensor((8, 8), "float32")):
        with T.Kernel(1, threads=64):
            tile, landed = T.alloc_shared((8, 8), "float32"), T.alloc_barrier(1)
            if is_written:
                T.fill(X, 3)
            load_box(matrix_map(X, 8, 8, code=FLOAT_CODE), landed, tile.data, 256)
            T.copy(tile, Y)

    kernel = on.compile(main, [1])
    assert torch.equal(kernel(on.zeros(8, 8)), on.zeros(8, 8) + 3 * is_written)
    assert ("fence_global_proxy_async" in kernel.get_kernel_source()) == is_written


def adding(dtype, code, loop=T.serial):
    @T.prim_func
    def main(X: T.Tensor((8, 16), dtype), Y: T.Tensor((8, 16), dtype)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 16), dtype)
            T.copy(X, tile)
            if T.get_thread_binding() == 0:
                for _ in loop(2):
                    T.tma_store(matrix_map(Y, 8, 16, code=code), tile.data, 0, 0, 1, 0)
                T.tma_store_arrive()
                T.tma_store_wait(0)

    return main


@pytest.mark.parametrize(("dtype", "code"), [("int32", 2), ("int32", 3), ("int64", 5)])
def test_a_box_adds_integers(on, dtype, code):
    x, y = (on.randint(-(2**28), 2**28, 8, 16, dtype=getattr(torch, dtype)) for _ in range(2))
    expected = y + 2 * x
    on.compile(adding(dtype, code))(x, y)
    assert torch.equal(y, expected)


def test_a_store_that_the_engine_cannot_make_is_refused():
    with pytest.raises(UnsupportedError, match="cannot add float64"):
        adding("float64", 8)
    with pytest.raises(LanguageError, match=r"inside T\.Parallel"):
        adding("float32", FLOAT_CODE, T.Parallel)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("address", "not an address"), ("size", "computed in the kernel"), ("layout", "cannot be kept exactly")],
)
def test_what_a_box_cannot_follow_is_refused(fault, message):
    with pytest.raises(UnsupportedError, match=message):

        @T.prim_func
        def main(X: T.Tensor((8, 8), "float32"), numbers: T.Tensor((1,), "int64"), Y: T.Tensor((8, 8), "float32")):
            with T.Kernel(1, threads=32):
                tile, landed = T.alloc_shared((8, 8), "float32"), T.alloc_barrier(1)
                source = T.make_tensor(numbers[0], (8, 8), "float32") if fault == "address" else X
                rows = numbers[0] if fault == "size" else 8
                fields = 8, rows, 4, 32, 8, 8, 1, 1, 0, 0, 0, 0
                load_box(T.create_tma_descriptor(FLOAT_CODE, 2, source.data, *fields), landed, tile.data, 256)
                if fault == "layout":
                    T.annotate_layout({tile: lambda i, j: (j, i)})
                T.copy(tile, Y)

        tilelang.compile(main, target="sim")
