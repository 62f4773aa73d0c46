"""One memory under two names: an argument that is passed twice, or a view."""

import pytest
import torch

import tilelang
import tilelang.language as T


def test_replicas_do_not_read_what_the_first_has_stored(on):
    @T.prim_func
    def main(Old: T.Tensor((8,), "int32"), New: T.Tensor((8,), "int32"), Z: T.Tensor((8, 64), "int32")):
        with T.Kernel(1, threads=128):
            sums, tile = T.alloc_fragment((8,), "int32"), T.alloc_fragment((8, 64), "int32")
            T.copy(Z, tile)
            T.reduce_sum(tile, sums, dim=1)
            for i in T.Parallel(8):
                sums[i] += Old[i]
                New[i] = sums[i]
            for i, j in T.Parallel(8, 64):
                Z[i, j] = tile[i, j] + sums[i]

    state, z = on.randint(-9, 9, 8), on.randint(-9, 9, 8, 64)
    sums = state + z.sum(1).int()
    want = z + sums[:, None]
    on.compile(main)(state, state, z)
    assert torch.equal(state, sums)
    assert torch.equal(z, want)


def test_a_row_keeps_the_value_that_it_read_before_its_inner_loop(on):
    @T.prim_func
    def main(X: T.Tensor((4, 256), "int32"), Y: T.Tensor((4, 256), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(4):
                first = X[i, 0]
                for j in T.Parallel(256):
                    Y[i, j] = X[i, j] - first

    x = on.randint(1, 9, 4, 256)
    want = x - x[:, :1]
    on.compile(main)(x, x)
    assert torch.equal(x, want)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_copy_pads_with_its_target_s_safe_value_also_in_place(on, is_in_place):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=32):
            T.annotate_safe_value({Y: -1})
            T.copy(X[4], Y)

    x = on.tensor(range(64), torch.int32)
    y = x if is_in_place else torch.zeros_like(x)
    on.compile(main)(x, y)
    assert y.tolist() == [*range(4, 64), -1, -1, -1, -1]


def test_a_vector_loop_tests_what_it_stores_through_a_view(on):
    @T.prim_func
    def main(Y: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=1):
            words = T.alloc_shared((4,), "int32")
            unsigned = T.view(words, (4,), "uint32")
            T.clear(words)
            for v in T.vectorized(4):
                if words[1] == 0:
                    unsigned[v] = 7
            T.copy(words, Y)

    assert on.compile(main, -1)().tolist() == [7, 7, 0, 0]


def test_a_loop_counts_past_the_end_of_a_view(on):
    @T.prim_func
    def main(X: T.Tensor((4, 16), "int32"), Y: T.Tensor((48,), "int32")):
        with T.Kernel(1, threads=32):
            flat = T.alloc_fragment((48,), "int32")
            rows = T.reshape(flat, (4, 12))
            for i, j in T.Parallel(4, 16):
                rows[i, j] = X[i, j]
            T.copy(flat, Y)

    x = on.randint(1, 99, 4, 16)
    assert torch.equal(on.compile(main, -1)(x), x[:, :12].flatten())


def test_tiles_that_are_loaded_as_bytes_are_swizzled_and_loaded_ahead(on):
    @T.prim_func
    def main(
        Pages: T.Tensor((3, 8448), "uint8"), Q: T.Tensor((64, 64), "float16"), Y: T.Tensor((4, 64, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            key_bytes, scale_bytes = T.alloc_shared((8192,), "uint8"), T.alloc_shared((256,), "uint8")
            keys, scales = T.view(key_bytes, (64, 64), "float16"), T.view(scale_bytes, (64,), "float32")
            q, scores = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(Q, q)
            for page in T.Pipelined(4, num_stages=2):
                T.copy(Pages[page, 0], key_bytes)
                T.copy(Pages[page, 8192], scale_bytes, disable_tma=True)
                T.gemm(keys, q, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    Y[page, i, j] = scores[i, j] * scales[i]

    keys, q = (on.randint(-3, 4, *shape, dtype=torch.float16) for shape in ((3, 64, 64), (64, 64)))
    scales = on.randn(3, 64)
    pages = torch.cat([keys.flatten(1).view(torch.uint8), scales.view(torch.uint8)], 1)
    want = torch.cat([(keys.float() @ q.float().T) * scales[..., None], on.zeros(1, 64, 64)])
    kernel = on.compile(main, -1)
    assert torch.equal(kernel(pages, q), want)
    misaligned = torch.cat([pages[0, :1], pages.flatten()])[1:].view(pages.shape)
    assert torch.equal(kernel(misaligned, q), want)
    source = tilelang.lower(main, "cuda -arch=sm_90a").kernel_source
    assert "wgmma" in source and source.count("move_async<16>(scales") == 2


@pytest.mark.parametrize(
    ("loaded", "used", "start"), [("int32", "int8", 3), ("int8", "int32", 4), ("int8", "int32", 3)]
)
def test_a_tile_that_is_read_in_another_type_is_clipped_by_the_tensor_s_elements(on, loaded, used, start):
    count = 32 * T.dtype(loaded).bits // T.dtype(used).bits

    @T.prim_func
    def main(X: T.Tensor((3, 16), loaded), Y: T.Tensor((count,), used)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 16), loaded)
            T.copy(X[1, start], tile)
            T.copy(T.view(tile, (count,), used), Y)

    x = on.randint(-99, 99, 3, 16, dtype=getattr(torch, loaded))
    want = torch.nn.functional.pad(x[1:, start:], (0, start)).flatten().view(getattr(torch, used))
    assert torch.equal(on.compile(main, -1)(x), want)
