"""The explicit dialect: L1 and L0 tiles, unit flags, HF32 and block scaling."""

import pytest
import torch

import tilelang.ascend.language as T
from tilelang.errors import TileLangWarning

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def exact(rows, columns, dtype=torch.float16):
    return (torch.randint(-6, 7, (rows, columns)) / 4).to(dtype)


def flagged(M, N, K, traced, tile=32):
    steps = K // tile

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(1):
            a, w = T.alloc_l1((tile, tile), "float16"), T.alloc_l1((N, tile), "float16")
            c = T.alloc_l0c((tile, N), "float32")
            for row in T.serial(T.ceildiv(M, tile)):
                for k in T.Pipelined(steps, num_stages=2) if traced else list(range(steps)):
                    T.copy(A[row * tile, k * tile], a, l2_cache_ctrl=1)
                    T.copy(B[k * tile, 0], w, transpose=True)
                    T.gemm(a, w, c, transpose_B=True, clear_accum=k == 0, unit_flag_ctrl=3 if k == steps - 1 else 2)
                T.copy(c, C[row * tile, 0], unit_flag_ctrl=3)

    return main


@pytest.mark.parametrize("traced", [False, True])
def test_unit_flags_replace_the_events_of_l0c(build, traced):
    a, b = exact(64, 96), exact(96, 48)
    kernel = build(flagged(64, 48, 96, traced))
    assert torch.equal(kernel(a, b), a.float() @ b.float())
    assert '"FIX"' not in kernel.source


def test_a_tail_falls_back_to_events(build):
    a, b = exact(50, 64), exact(64, 48)
    with pytest.warns(TileLangWarning, match="only part of the tile"):
        kernel = build(flagged(50, 48, 64, True))
    assert torch.equal(kernel(a, b), a.float() @ b.float())
    assert "unit_flag" not in "".join(line for line in kernel.source.splitlines() if "#" not in line)


def test_operands_in_l0(build):
    @T.prim_func
    def main(A: T.Tensor((32, 128), "bfloat16"), W: T.Tensor((48, 128), "bfloat16"), C: T.Tensor((32, 48), "float32")):
        with T.Kernel(1):
            a, w = T.alloc_l1((32, 128), "bfloat16"), T.alloc_l1((48, 128), "bfloat16")
            left, right = T.alloc_l0a((32, 32), "bfloat16"), T.alloc_l0b((48, 32), "bfloat16")
            c = T.alloc_l0c((32, 48), "float32")
            T.copy(A, a)
            T.copy(W, w)
            T.clear(c)
            for k in T.serial(3):
                T.copy(a[0, k * 32], left)
                T.copy(w[0, k * 32], right)
                T.gemm(left, right, c, transpose_B=True)
            T.gemm(a[:, 96:], w[:, 96:], c, transpose_B=True)
            T.copy(c, C)

    a, w = exact(32, 128, torch.bfloat16), exact(48, 128, torch.bfloat16)
    assert torch.equal(build(main)(a, w), a.float() @ w.float().T)


def test_stages_that_the_program_indexes(build):
    @T.prim_func
    def main(A: T.Tensor((16, 96), "float16"), W: T.Tensor((16, 96), "float16"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            a, w = T.alloc_l1((2, 16, 32), "float16"), T.alloc_l1((2, 16, 32), "float16")
            c = T.alloc_l0c((2, 16, 16), "float32")
            T.clear(c)
            for k in T.serial(3):
                T.copy(A[0, k * 32], a[k % 2, :, :])
                T.copy(W[0, k * 32], w[k % 2, :, :])
                T.gemm(a[k % 2, :, :], w[k % 2, :, :], c[1, :, :], transpose_B=True)
            T.copy(c[1, :, :], C)

    a, w = exact(16, 96), exact(16, 96)
    assert torch.equal(build(main)(a, w), a.float() @ w.float().T)


@pytest.mark.parametrize("mode, tie", [(None, 1 + 2**-11), ("nearest_even", 1), ("nearest_zero", 1 + 2**-10)])
def test_hf32_modes(build, mode, tie):
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float32"), W: T.Tensor((16, 16), "float32"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            c = T.alloc_l0c((16, 16), "float32")
            T.set_hf32_mode(mode)
            T.gemm(A, W, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    assert torch.equal(build(main)(torch.full((16, 16), 1 + 2**-11), torch.eye(16)), torch.full((16, 16), float(tie)))


def test_padding_and_transposing_into_ub(build):
    @T.prim_func
    def main(X: T.Tensor((5, 12), "float32"), Y: T.Tensor((8, 16), "float32"), Z: T.Tensor((12, 5), "float32")):
        with T.Kernel(1):
            padded, turned = T.alloc_shared((8, 16), "float32"), T.alloc_shared((12, 5), "float32")
            T.copy(X[0, 0], padded, pad_value=-5)
            T.copy(padded, Y)
            T.copy(X, turned, transpose=True)
            T.copy(turned, Z)

    x = torch.randn(5, 12)
    padded, turned = build(main, [1, 2])(x)
    assert torch.equal(padded, torch.nn.functional.pad(x, (0, 4, 0, 3), value=-5))
    assert torch.equal(turned, x.T)


def blockscaled(M, N, K, dtype, scale_type, block=(32, 48, 128), resident=False):
    bm, bn, bk = block
    group = 64 if scale_type == "uint16" else 32
    steps = -(-K // bk)
    held = steps * bk if resident else bk

    @T.prim_func
    def main(
        A: T.Tensor((M, K), dtype),
        W: T.Tensor((N, K), dtype),
        SA: T.Tensor((M, K // group), scale_type),
        SW: T.Tensor((N, K // group), scale_type),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm)) as (bx, by):
            a, w = T.alloc_l1((bm, bk), dtype), T.alloc_l1((bn, bk), dtype)
            sa, sw = T.alloc_l1((bm, held // group), scale_type), T.alloc_l1((bn, held // group), scale_type)
            c = T.alloc_l0c((bm, bn), "float32")
            if resident:
                T.copy(SA[by * bm, 0], sa)
                T.copy(SW[bx * bn, 0], sw)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[by * bm, k * bk], a)
                T.copy(W[bx * bn, k * bk], w)
                if not resident:
                    T.copy(SA[by * bm, k * (bk // group)], sa)
                    T.copy(SW[bx * bn, k * (bk // group)], sw)
                first = k * (bk // group) if resident else 0
                window = slice(first, first + bk // group)
                T.gemm_blockscaled(a, w, c, sa[:, window], sw[:, window], transpose_B=True, clear_accum=k == 0)
            T.copy(c, C[by * bm, bx * bn])

    return main


def mx_operand(rows, K, dtype, scale_type):
    """The data, the scales, and the values that they stand for."""
    if dtype == "float4_e2m1fn":
        codes = torch.randint(0, 16, (rows, K), dtype=torch.uint8)
        data, values = codes[:, ::2] | codes[:, 1::2] << 4, E2M1[codes.long()]
    else:
        data = exact(rows, K, torch.float8_e4m3fn)
        values = data.float()
    scales = torch.randint(126, 129, (rows, K // 32), dtype=torch.uint8)
    values = values * torch.exp2(scales - 127.0).repeat_interleave(32, 1)
    return data, scales.view(T.dtype(scale_type).as_torch()), values


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float4_e2m1fn"])
@pytest.mark.parametrize(
    "shape, scale_type, options",
    [
        ((64, 48, 256), "uint16", {}),
        ((41, 50, 320), "uint8", {}),
        ((41, 50, 320), "uint16", {"resident": True}),
        ((16, 512, 768), "uint8", {"resident": True, "block": (16, 512, 384)}),
    ],
)
def test_blockscaled(build, dtype, shape, scale_type, options):
    M, N, K = shape
    (a, sa, left), (w, sw, right) = (mx_operand(rows, K, dtype, scale_type) for rows in (M, N))
    assert torch.equal(build(blockscaled(M, N, K, dtype, scale_type, **options))(a, w, sa, sw), left @ right.T)
