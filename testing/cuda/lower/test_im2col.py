"""TMA's im2col mode gives the tiles that `T.im2col` means, and leaves the others to the general loop."""

import ctypes

import pytest
import torch
import torch.nn.functional as F

import tilelang
import tilelang.language as T
from examples.convolution import conv2d
from tilelang.runtime import archive

FETCHED = "in im2col mode"


@pytest.fixture(autouse=True)
def _no_general_build(monkeypatch):
    """If the driver refused a map, the launcher would get the right values from a build without TMA."""
    monkeypatch.setattr(tilelang.JITKernel, "_other_variant", lambda *_: pytest.fail("A tensor map was refused"))


def unfolded(image, taps, stride, dilation, pad):
    columns = F.unfold(image.cpu().float().permute(0, 3, 1, 2), taps, dilation, pad, stride)
    return columns.unflatten(1, (image.shape[3], -1)).permute(0, 3, 2, 1).flatten(2).flatten(0, 1)


def unfold(shape, matrix, options, tile=(64, 64), dtype="float16", tile_dtype=None, safe_value=None):
    """Writes out every tile, with one more block than the pixels need."""
    blocks, steps = -(-matrix[0] // tile[0]) + 1, -(-matrix[1] // tile[1])

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor((blocks * tile[0], steps * tile[1]), tile_dtype or dtype)):
        with T.Kernel(blocks, threads=128) as b:
            S = T.alloc_shared(tile, tile_dtype or dtype)
            if safe_value is not None:
                T.annotate_safe_value({X: safe_value})
            for k in T.Pipelined(steps, num_stages=2):
                T.im2col(X, S, b, k, *options)
                for i, j in T.Parallel(*tile):
                    Y[b * tile[0] + i, k * tile[1] + j] = S[i, j]

    return main


def padded(matrix, like):
    return F.pad(matrix, (0, like.shape[1] - matrix.shape[1], 0, like.shape[0] - matrix.shape[0]))


def check(on, shape, options, declared=None, configs=None, **more):
    image = on.randint(1, 100, *shape, dtype=getattr(torch, more.get("dtype", "float16")))
    expected = unfolded(image, *options)
    kernel = on.compile(unfold(declared or shape, expected.shape, options, **more), -1, pass_configs=configs)
    result = kernel(image).cpu().float()
    assert torch.equal(result, padded(expected, result))
    return str(kernel.explain())


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 11, 9, 64), (3, 1, 1, 1)),
        ((3, 10, 13, 64), (3, 2, 1, 1)),
        ((2, 9, 12, 128), (3, 1, 2, 2)),
        ((2, 7, 10, 64), (3, 1, 1, 0)),
        ((2, 5, 7, 64), (3, 2, 1, 2)),
        ((3, 6, 7, 128), (1, 1, 1, 0)),
        ((2, 7, 6, 64), (1, 2, 1, 0)),
        ((1, 1, 1, 64), (3, 1, 1, 1)),
        ((40, 2, 1, 64), (2, 1, 1, 1)),
        ((2, 12, 17, 64), ((2, 3), (3, 2), (1, 2), (0, 3))),
        ((1, 1, 300, 64), ((1, 2), (1, 8), (1, 255), (0, 127))),
        ((2, 30, 29, 64), (2, 3, 1, 0)),
    ],
    ids=str,
)
def test_taps_strides_dilations_and_padding(on, shape, options):
    assert FETCHED in check(on, shape, options)


@pytest.mark.parametrize(
    ("channels", "tile", "dtype"),
    [(32, (24, 32), "float16"), (128, (32, 128), "int8"), (32, (32, 16), "float32"), (16, (512, 16), "bfloat16")],
)
def test_tiles_and_types(on, channels, tile, dtype):
    assert FETCHED in check(on, (3, 9, 11, channels), (2, 1, 1, 1), tile=tile, dtype=dtype)


def test_the_batch_and_the_image_have_run_time_sizes(on):
    assert FETCHED in check(on, (2, 7, 9, 64), (3, 2, 1, 1), declared=(*T.dynamic("n, h, w"), 64))


@pytest.mark.parametrize(
    ("shape", "options", "more", "reason"),
    [
        ((2, 5, 6, 24), (3, 1, 1, 1), {}, "may straddle two taps"),
        ((1, 20, 20, 64), (2, 9, 1, 0), {}, "beyond the im2col mode"),
        ((1, 1, 140, 64), ((1, 2), 1, (1, 129), 0), {}, "beyond the im2col mode"),
        ((2, 5, 6, 64), (2, 1, 1, 1), {"tile_dtype": "float32"}, "converts its elements"),
        ((2, 5, 6, 64), (2, 1, 1, 1), {"configs": {"tl.disable_tma_im2col": True}}, "the im2col mode is off"),
    ],
)
def test_other_tiles_keep_the_loop(on, shape, options, more, reason):
    text = check(on, shape, options, **more)
    assert reason in text and FETCHED not in text


def test_a_safe_value_fills_the_padding(on):
    image = on.randint(1, 100, 1, 4, 4, 64, dtype=torch.float16)
    expected = unfolded(image, 3, 1, 1, 1)
    kernel = on.compile(unfold(image.shape, expected.shape, (3, 1, 1, 1), safe_value=-1), -1)
    assert torch.equal(kernel(image)[:16].cpu().float(), expected.where(expected > 0, -1))
    assert "safe value" in str(kernel.explain())


@pytest.mark.parametrize(
    ("step", "index_type", "reason"),
    [("constant", "int32", FETCHED), ("clamped", "int64", FETCHED), ("given", "int32", "a step may be negative")],
)
def test_steps_and_a_tile_in_two_parts(on, step, index_type, reason):
    @T.prim_func
    def main(X: T.Tensor((2, 6, 7, 64), "float16"), given: T.dtype(index_type), Y: T.Tensor((2, 32, 64), "float16")):
        with T.Kernel(1, threads=128):
            S = T.alloc_shared((32, 64), "float16")
            for k in T.Pipelined(2, num_stages=2):
                first = {"constant": 3, "clamped": T.max(given, 0), "given": given}[step]
                T.im2col(X, S[:16, :], first, first, 3, 1, 1, 1)
                T.im2col(X, S[16:, :], k, k // 2, 3, 1, 1, 1)
                T.copy(S, Y[k, :, :])

    image, kernel = on.randint(1, 100, 2, 6, 7, 64, dtype=torch.float16), on.compile(main, -1)
    matrix = unfolded(image, 3, 1, 1, 1)
    expected = [torch.cat([matrix[48:64, 192:256], matrix[16 * k : 16 * k + 16, :64]]) for k in range(2)]
    assert torch.equal(kernel(image, 3).cpu().float(), torch.stack(expected)) and reason in str(kernel.explain())


def test_a_run_time_stride_keeps_the_loop(on):
    @T.prim_func
    def main(X: T.Tensor((2, 9, 9, 64), "float16"), stride: T.int32, Y: T.Tensor((32, 256), "float16")):
        with T.Kernel(1, threads=128):
            S = T.alloc_shared((32, 64), "float16")
            for k in T.Pipelined(4, num_stages=2):
                T.im2col(X, S, 0, k, 2, stride, 1, 0)
                T.copy(S, Y[0, k * 64])

    image, kernel = on.randint(1, 100, 2, 9, 9, 64, dtype=torch.float16), on.compile(main, -1)
    assert torch.equal(kernel(image, 2).cpu().float(), unfolded(image, 2, 2, 1, 0))
    assert "not known until the call" in str(kernel.explain())


def operands(on, shape, filters, *options):
    x = on.randint(-2, 3, *shape, dtype=torch.float16)
    w = on.randint(-1, 2, filters, options[0] ** 2 * shape[3], dtype=torch.float16)
    return x, w, unfolded(x, *options) @ w.cpu().float().T


@pytest.mark.parametrize(("channels", "block_K"), [(64, 64), (32, 32), (16, 16), (64, 128)])
def test_a_convolution_reads_swizzled_tiles(on, channels, block_K):
    """With 128 columns a tile has two taps, and the last has one."""
    x, w, expected = operands(on, (2, 11, 9, channels), 72, 3, 1, 1, 1)
    kernel = on.compile(conv2d.get_tir(x.shape, 72, block_N=64, block_K=block_K, stages=2, dtype="float16"), -1)
    assert torch.equal(kernel(x, w).cpu().float(), expected) and FETCHED in str(kernel.explain())


@pytest.mark.parametrize(
    ("shape", "filters", "tile", "mark"),
    [((4, 46, 47, 64), 64, (64, 64), "tl::tma_fetch<3"), ((1, 65, 66, 64), 64, (128, 16), "tl::tma_fetch_im2col<3")],
)
def test_a_pair_of_blocks_shares_the_weights_or_the_pixels(on, shape, filters, tile, mark):
    x, w, expected = operands(on, shape, filters, 2, 1, 1, 1)
    func = conv2d.get_tir(shape, filters, 2, block_M=tile[0], block_N=tile[1], threads=128, dtype="float16")
    kernel = on.compile(func, -1, pass_configs={"tl.disable_retiling": True})
    assert mark in kernel.get_kernel_source() and FETCHED in str(kernel.explain())
    assert torch.equal(kernel(x, w).cpu().float(), expected)


@pytest.mark.hopper
def test_an_exported_kernel_encodes_the_same_map(on, tmp_path):
    memory, options = on.randint(1, 100, 2 * 9 * 7 * 64 + 1, dtype=torch.float16), ((2, 3), (1, 2), (2, 1), (0, 2))
    images = [part.view(2, 9, 7, 64) for part in (memory[:-1], memory[1:])]
    on.compile(unfold(images[0].shape, unfolded(images[0], *options).shape, options), -1).export(tmp_path / "a.tlk")
    kernel = tilelang.load(tmp_path / "a.tlk", on.target)
    assert "tma_fetch_im2col" in kernel.get_kernel_source()
    for builds, image in enumerate(images, 1):
        result = kernel(image).cpu().float()
        assert torch.equal(result, padded(unfolded(image, *options), result))
        assert len(kernel._built) == builds
    with pytest.raises(tilelang.errors.FormatError, match="has format version 3, and this tilelang reads up to 2"):
        archive.unpack((tmp_path / "a.tlk").read_bytes(), "", newest=2)


def test_the_c_file_encodes_the_same_map(on, tmp_path):
    from jit.test_c_source import build, with_stand_in_driver

    image, options = on.randint(1, 100, 2, 9, 7, 64, dtype=torch.float16), ((2, 3), (1, 2), (2, 1), (0, 2))
    expected = unfolded(image, *options)
    kernel = on.compile(unfold(image.shape, expected.shape, options), -1)
    kernel.export(tmp_path / "product.tlk"), kernel.export_c(tmp_path / "product")
    result = torch.zeros_like(kernel(image))
    if on.target == "sim":
        library, _ = with_stand_in_driver(tmp_path)
    else:
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        build("-shared", "-fPIC", tmp_path / "product.c", "-o", tmp_path / "product.so")
        library = ctypes.CDLL(str(tmp_path / "product.so"))
    assert library.product(ctypes.c_void_p(image.data_ptr()), ctypes.c_void_p(result.data_ptr()), None) == 0
    assert torch.equal(result.cpu().float(), padded(expected, result))


@pytest.mark.parametrize(("name", "space"), [("sm_90a", "cluster"), ("sm_100", "cluster"), ("sm_120", "cta")])
def test_every_gpu_with_tma_uses_the_mode(name, space):
    program = unfold((2, 11, 9, 64), (198, 576), (3, 1, 1, 1))
    assert f".shared::{space}.global.im2col" in tilelang.compile(program, target=f"cuda -arch={name}").get_ptx()
