"""Programs that build their own TMA and `wgmma` descriptors."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang import tvm
from tilelang.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError

pytestmark = pytest.mark.hopper
HALF_CODE, FLOAT_CODE = 6, 7
MAP_SWIZZLES, MATRIX_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}, {0: 0, 128: 1, 64: 2, 32: 3}


def matrix_map(tensor, rows, columns, swizzle=0, code=HALF_CODE):
    height, width = tensor.shape
    size = 2 if code == HALF_CODE else 4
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
        ({"coordinates": (0,)}, Exception, "a coordinate for each"),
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
