"""Reductions along a dim: every kind, scope, shape and thread count."""

import functools

import pytest
import torch

import tilelang.language as T
from tilelang.errors import DTypeError, ShapeError

ALLOCATE = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}
FOLDS = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "bitand": torch.bitwise_and,
    "bitor": torch.bitwise_or,
    "bitxor": torch.bitwise_xor,
}


def reduction(kind, shape, dim, threads, source="fragment", target="fragment", dtype="float32", out=None, **options):
    kept = tuple(extent for axis, extent in enumerate(shape) if axis != dim % len(shape)) or (1,)

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor(kept, out or dtype)):
        with T.Kernel(1, threads=threads):
            src = ALLOCATE[source](shape, dtype)
            dst = ALLOCATE[target](kept, out or dtype)
            T.copy(X, src)
            T.copy(Y, dst)
            getattr(T, f"reduce_{kind}")(src, dst, dim=dim, **options)
            T.copy(dst, Y)

    return main


@pytest.mark.parametrize(
    ("kind", "shape", "dim", "threads", "source", "target", "clear", "dtype"),
    [
        ("sum", (128, 64), 1, 256, "fragment", "fragment", True, "float32"),
        ("sum", (13, 70), 0, 96, "shared", "fragment", False, "int32"),
        ("max", (13, 70), -1, 48, "fragment", "shared", False, "float16"),
        ("min", (1000,), 0, 160, "shared", "shared", True, "int64"),
        ("absmax", (3, 5, 7), 1, 64, "fragment", "fragment", False, "int8"),
        ("abssum", (2, 1, 33), -1, 20, "fragment", "fragment", True, "float64"),
        ("sum", (7, 1), 1, 32, "fragment", "fragment", False, "float32"),
        ("max", (9, 11), 0, 1, "shared", "fragment", True, "bfloat16"),
        ("bitand", (4, 3), 1, 128, "fragment", "fragment", True, "int32"),
        ("bitor", (3, 50), 0, 96, "shared", "fragment", False, "int16"),
        ("bitxor", (5, 300), 1, 128, "fragment", "shared", False, "int64"),
    ],
)
def test_reductions(on, kind, shape, dim, threads, source, target, clear, dtype):
    x = on.randint(-50, 50, *shape, dtype=T.dtype(dtype).as_torch())
    parts = list((x.abs() if kind.startswith("abs") else x).unbind(dim))
    y = on.randint(-50, 50, *(parts[0].shape or (1,)), dtype=x.dtype)
    want = functools.reduce(FOLDS[kind.removeprefix("abs")], parts if clear else [y.clone(), *parts])
    on.compile(reduction(kind, shape, dim, threads, source, target, dtype, clear=clear))(x, y)
    assert torch.equal(y, want.reshape(y.shape))


def reduced(on, kind, values, threads=32, dtype="float32", out=None, old=0, **options):
    y = on.tensor([old], T.dtype(out or dtype).as_torch())
    kernel = on.compile(reduction(kind, (len(values),), 0, threads, dtype=dtype, out=out, **options))
    kernel(on.tensor(values, T.dtype(dtype).as_torch()), y)
    return y.item()


def test_no_whole_warp_is_assumed(on):
    assert reduced(on, "sum", list(range(1, 49)), threads=48) == 1176


def test_identities_follow_the_type(on):
    assert reduced(on, "absmax", [3, 9], dtype="uint32") == 9
    assert reduced(on, "max", [False, True, False], dtype="bool") is True
    assert reduced(on, "min", [True, True, True], dtype="bool") is True
    assert reduced(on, "max", [-torch.inf] * 3) == -torch.inf


def test_sums_are_kept_in_the_wider_type(on):
    assert reduced(on, "sum", [100] * 5, dtype="int8", out="int32") == 500
    assert reduced(on, "sum", [1] * 1024, dtype="bfloat16") == 1024
    assert reduced(on, "absmax", [-128, 5], dtype="int8", out="int32") == 128


@pytest.mark.parametrize("kind", ["max", "min", "absmax"])
def test_nans_are_skipped_unless_asked_for(on, kind):
    assert reduced(on, kind, [2, torch.nan, 2]) == 2
    assert str(reduced(on, kind, [2, torch.nan, 2], nan_propagate=True, clear=False)) == "nan"


def test_batches_change_nothing(on):
    x, y = on.randint(-9, 10, 128, 64, dtype=torch.float32), on.zeros(128)
    on.compile(reduction("sum", (128, 64), 1, 256, batch=4))(x, y)
    assert torch.equal(y, x.sum(1))


def test_windows_and_a_kept_dim(on):
    @T.prim_func
    def main(X: T.Tensor((8, 40), "int32"), Y: T.Tensor((8, 3), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((8, 40), "int32")
            sums = T.alloc_fragment((8, 1), "int32")
            T.copy(X, tile)
            T.reduce_sum(tile[:, 1::3], sums, dim=1)
            T.copy(sums, Y[:, 0:1])
            T.reduce_max(X[:, 30:2:-2], Y[:, 1], dim=1)
            T.reduce_min(tile[0:5, 4:12], Y[::-1, 2], dim=0)

    x = on.randint(-99, 99, 8, 40)
    want = torch.stack([x[:, 1::3].sum(1), x[:, 4:31:2].amax(1), x[:5, 4:12].amin(0).flip(0)], 1)
    assert torch.equal(on.compile(main, -1)(x), want.int())


@pytest.mark.parametrize(
    ("kind", "shape", "dim", "threads", "dtype"),
    [
        ("argmax", (16, 200), 1, 128, "float32"),
        ("argmin", (37, 5), 0, 48, "float16"),
        ("argmax", (3, 9, 4), -2, 32, "int64"),
        ("argmin", (1000,), 0, 96, "uint8"),
    ],
)
def test_the_first_position_of_the_extreme(on, kind, shape, dim, threads, dtype):
    x = on.randint(0, 20, *shape, dtype=T.dtype(dtype).as_torch())
    want = getattr(x.cpu(), kind)(dim)
    y = on.zeros(*(want.shape or (1,)), dtype=torch.int32)
    on.compile(reduction(kind, shape, dim, threads, "shared", dtype=dtype, out="int32"))(x, y)
    assert y.flatten().tolist() == want.flatten().tolist()


def test_a_nan_is_the_extreme_as_in_torch(on):
    assert reduced(on, "argmax", [1, 9, torch.nan, torch.nan], out="int64") == 2
    assert reduced(on, "argmax", [-torch.inf] * 3, out="int32") == 0


def test_refusals():
    with pytest.raises(ShapeError, match="out of range"):
        reduction("sum", (4, 4), 2, 32)
    with pytest.raises(DTypeError, match="needs integers"):
        reduction("bitor", (4, 4), 1, 32, out="int32")
    with pytest.raises(DTypeError, match="positions"):
        reduction("argmax", (4, 400), 1, 32, out="int8")


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
@pytest.mark.parametrize("kind", ["sum", "max", "min"])
def test_a_warp_reduces_integers_in_one_instruction(on, kind, dtype):
    reduce = getattr(T, f"reduce_{kind}")

    @T.prim_func
    def main(X: T.Tensor((192,), dtype), Y: T.Tensor((1,), dtype)):
        with T.Kernel(1, threads=64):
            values, result = T.alloc_fragment((192,), dtype), T.alloc_fragment((1,), dtype)
            T.copy(X, values)
            reduce(values, result, dim=0)
            T.copy(result, Y)

    x, kernel = on.randint(-99, 99, 192).int().view(getattr(torch, dtype)), on.compile(main, -1)
    expected = {"sum": sum, "max": max, "min": min}[kind](x.tolist())
    assert kernel(x).item() % 2**32 == expected % 2**32
    assert "shuffle_xor" not in kernel.get_kernel_source()
    assert "3> values" in kernel.get_kernel_source()
