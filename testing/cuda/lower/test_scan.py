"""T.cumsum and T.cummax: every operand kind, rank, extent and thread count."""

import pytest
import torch

import tilelang.language as T
from tilelang.ir import walk
from tilelang.language import scan_op

SCANS = {"sum": T.cumsum, "max": T.cummax}


def expected(kind, x, dim, reverse=False):
    x = x.flip(dim) if reverse else x
    y = x.cumsum(dim).to(x.dtype) if kind == "sum" else x.cummax(dim).values
    return y.flip(dim) if reverse else y


def tile_scan(kind, shape, dim, reverse, threads, source, target=None, dtype="float32", out_dtype=None):
    """Scan a tile in the scope `source`, in place or into one in the scope `target`."""
    allocate = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, out_dtype or dtype)):
        with T.Kernel(1, threads=threads):
            src = X if source == "global" else allocate[source](shape, dtype)
            if source != "global":
                T.copy(X, src)
            if target is None:
                SCANS[kind](src, dim=dim, reverse=reverse)
                T.copy(src, Y)
            elif target == "global":
                SCANS[kind](src, Y, dim, reverse)
            else:
                dst = allocate[target](shape, out_dtype or dtype)
                SCANS[kind](src, dst, dim, reverse)
                T.copy(dst, Y)

    return main


@pytest.mark.parametrize(
    ("kind", "shape", "dim", "reverse", "threads", "source", "target"),
    [
        ("sum", (1024,), 0, False, 128, "shared", None),
        ("max", (1024,), 0, True, 128, "fragment", None),
        ("sum", (1,), 0, False, 32, "shared", None),
        ("sum", (97,), -1, True, 96, "fragment", "shared"),
        ("max", (200,), 0, False, 96, "shared", "fragment"),
        ("sum", (48,), 0, False, 20, "global", "global"),
        ("sum", (33,), 0, True, 1, "shared", "shared"),
        ("sum", (64, 64), 0, False, 256, "fragment", "fragment"),
        ("max", (13, 70), 1, True, 48, "shared", "global"),
        ("sum", (13, 70), -2, True, 160, "global", "shared"),
        ("sum", (1, 40), 0, False, 64, "fragment", None),
        ("max", (3, 5, 7), 1, False, 64, "fragment", None),
        ("sum", (2, 3, 1, 9), -4, True, 32, "shared", None),
        ("sum", (3, 5000), 1, True, 64, "global", "global"),
        ("max", (700, 9), 0, False, 32, "shared", None),
    ],
)
def test_tiles(on, kind, shape, dim, reverse, threads, source, target):
    x = on.randint(-9, 10, *shape, dtype=torch.float32)
    y = on.compile(tile_scan(kind, shape, dim, reverse, threads, source, target), -1)(x.clone())
    assert torch.equal(y, expected(kind, x, dim, reverse))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("sum", "int64"), ("max", "int8"), ("max", "bfloat16"), ("sum", "float64")]
)
def test_types(on, kind, dtype):
    x = on.randint(-100, 100, 4, 75, dtype=T.dtype(dtype).as_torch())
    y = on.compile(tile_scan(kind, (4, 75), 1, False, 128, "shared", dtype=dtype), -1)(x)
    assert torch.equal(y, expected(kind, x, 1))


def test_a_half_sum_is_rounded_once(on):
    x = on.zeros(4096, dtype=torch.float16) + 1
    y = on.compile(tile_scan("sum", (4096,), 0, False, 128, "shared", dtype="float16"), -1)(x)
    assert torch.equal(y, x.float().cumsum(0).half())


@pytest.mark.parametrize("source", ["shared", "fragment"])
def test_bools_are_counted_in_the_type_of_the_result(on, source):
    kernel = on.compile(tile_scan("sum", (4,), 0, False, 32, source, source, "bool", "int32"), -1)
    assert kernel(on.tensor([True] * 4)).tolist() == [1, 2, 3, 4]


def test_a_nan_stays_in_a_running_maximum(on):
    x = on.randn(100)
    x[40] = torch.nan
    y = on.compile(tile_scan("max", (100,), 0, False, 64, "shared"), -1)(x)
    torch.testing.assert_close(y, x.cummax(0).values, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "reverse"), [("sum", False), ("sum", True), ("max", True)])
def test_run_time_regions_of_a_tensor(on, kind, reverse):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), chunk: T.int32):
        with T.Kernel(T.ceildiv(n, chunk), threads=64) as i:
            SCANS[kind](X[i * chunk : (i + 1) * chunk], dim=0, reverse=reverse)

    kernel = on.compile(main)
    for size, chunk in ((10, 1), (1000, 250), (2100, 700), (100, 33)):
        x = on.randint(-9, 0, size, dtype=torch.float32)
        want = torch.cat([expected(kind, part, 0, reverse) for part in x.split(chunk)])
        kernel(x, chunk)
        assert torch.equal(x, want), (size, chunk)


def test_windows_and_origins(on):
    @T.prim_func
    def main(X: T.Tensor((6, 40), "int32"), Y: T.Tensor((6, 40), "int32"), Z: T.Tensor((6, 40), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((6, 40), "int32")
            held = T.alloc_fragment((6, 40), "int32")
            row = T.alloc_shared((20,), "int32")
            T.copy(X, tile)
            T.copy(X, held)
            T.cumsum(tile[1:4, 5:25], dim=0)
            T.cummax(held[2, ::2], dim=1)
            T.cumsum(X[5, 3], row)
            T.copy(row, tile[5, 0:20])
            T.cumsum(row, held[0, 10], reverse=True)
            T.cumsum(held[5, 5])
            T.copy(tile, Y)
            T.copy(held, Z)

    x = on.randint(-9, 10, 6, 40)
    y, z = x.clone(), x.clone()
    y[1:4, 5:25] = x[1:4, 5:25].cumsum(0)
    z[2, ::2] = x[2, ::2].cummax(0).values
    y[5, :20] = x[5, 3:23].cumsum(0)
    z[0, 10:30] = expected("sum", y[5, :20], 0, True)
    got = on.compile(main, [1, 2])(x)
    assert torch.equal(got[0], y) and torch.equal(got[1], z)


@pytest.mark.parametrize("shift", [-3, 3])
def test_a_destination_that_overlaps_the_source(on, shift):
    @T.prim_func
    def main(X: T.Tensor((3000,), "int32"), count: T.int32):
        with T.Kernel(1, threads=32):
            T.cumsum(X[5 : 5 + count], X[5 + shift : 5 + shift + count])

    x = on.randint(-9, 10, 3000)
    want = x.clone()
    want[5 + shift : 2005 + shift] = x[5:2005].cumsum(0)
    on.compile(main)(x, 2000)
    assert torch.equal(x, want)


@pytest.mark.parametrize("kind", SCANS)
@pytest.mark.parametrize("source", ["shared", "fragment"])
@pytest.mark.parametrize("dim", [2, -3])
def test_a_dim_out_of_range(kind, source, dim):
    with pytest.raises(ValueError, match="out of range"):
        tile_scan(kind, (4, 8), dim, False, 32, source)


@pytest.mark.parametrize("kind", SCANS)
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_the_call_is_emitted_and_returned(kind, allocate):
    calls = []

    @T.prim_func
    def main():
        with T.Kernel(1):
            calls.append(SCANS[kind](allocate((8,), "float32")))

    assert calls[0].op.name == f"tl.cum{kind}"
    assert sum(expr.same_as(calls[0]) for expr in walk.expressions(main.body)) == 1


@pytest.mark.parametrize("kind", SCANS)
def test_a_fragment_goes_to_the_macro(on, kind, monkeypatch):
    macro, seen = getattr(scan_op, f"cum{kind}_fragment"), []
    monkeypatch.setattr(scan_op, f"cum{kind}_fragment", lambda *args: seen.append(args[2:]) or macro(*args))
    x = on.randint(-9, 10, 8, 24)
    y = on.compile(tile_scan(kind, (8, 24), 1, True, 64, "fragment", dtype="int32"), -1)(x)
    assert seen == [(1, True)] and torch.equal(y, expected(kind, x, 1, True))


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_shared, T.alloc_local])
def test_a_scan_into_a_narrower_float_rounds_once(on, allocate):
    @T.prim_func
    def main(X: T.Tensor((64,), T.float32), Y: T.Tensor((2, 64), T.float16), Z: T.Tensor((64,), T.float32)):
        with T.Kernel(1, threads=32):
            x, y, wide = allocate((64,), T.float32), allocate((64,), T.float16), allocate((64,), T.float64)
            T.copy(X, x)
            T.cumsum(x, y)
            T.copy(y, Y[0, :])
            T.reduce_sum(x, y[:1], 0)
            T.copy(y, Y[1, :])
            for i in T.serial(64) if allocate is T.alloc_local else T.Parallel(64):
                wide[i] = T.float64(X[i]) + 2.0**30 * (1 - i % 2 * 2)
            T.cumsum(wide, x)
            T.copy(x, Z)

    x = on.tensor([2049.0, -2048.0] * 32)
    y, z = on.compile(main, [1, 2])(x)
    assert torch.equal(y[0], x.cumsum(0).half()) and y[1, 0] == 32 and z[-1] == 32


def test_dim_skips_the_dims_that_a_slice_indexes(on):
    @T.prim_func
    def main(X: T.Tensor((2, 4, 8), "int32"), Y: T.Tensor((9, 8), "int32"), Z: T.Tensor((4, 8), "int32")):
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment((4, 8), "int32")
            T.copy(X[0, :, :], held)
            T.clear(Y)
            T.cumsum(X[1, 2, :], Y[0, :])
            T.cummax(held[1, :], Y[1, :])
            T.cummin(X[1, 0, 0], Y[2, :])
            T.sort(X[1, :, 3], Y[3, :4])
            T.reduce_sum(X[1, :, :], Y[4, :], dim=0)
            T.reduce_sum(X[1, :, :], Y[5, :4], dim=1)
            T.reduce_sum(X[1, :, :], Y[6, :], dim=1)
            T.reduce_sum(X[1, 2, :], Y[7, :], dim=0)
            T.cumsum(X[1:2, 2, :], Y[8, :])
            T.cumsum(X[1, :, :], Z)

    x, y = on.randint(-9, 10, 2, 4, 8), on.randint(0, 1, 9, 8)
    y[0], y[1], y[2] = x[1, 2].cumsum(0), x[0, 1].cummax(0).values, x[1, 0].cummin(0).values
    y[3, :4], y[5, :4] = x[1, :, 3].sort().values, x[1].sum(1)
    y[4], y[6], y[7], y[8] = x[1].sum(0), x[1].sum(0), x[1, 2], x[1, 2]
    got = on.compile(main, [1, 2])(x)
    assert torch.equal(got[0], y) and torch.equal(got[1], x[1].cumsum(0).int())


def test_a_dim_that_could_name_two_ranges_is_refused():
    with pytest.raises(ValueError, match="dim 1 or dim 2 of `X`"):

        @T.prim_func
        def main(X: T.Tensor((2, 4, 8), "int32")):
            with T.Kernel(1):
                T.cumsum(X[1, :, :], dim=1)


def test_a_branch_on_the_thread_leaves_a_scan_in_registers(on):
    @T.prim_func
    def main(X: T.Tensor((1024,), T.float32), Flag: T.Tensor((1,), T.int32), Y: T.Tensor((1024,), T.float32)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((1024,), T.float32)
            if T.get_thread_binding() < 32:
                T.atomic_add(Flag[0], 1)
            T.copy(X, x)
            T.cumsum(x)
            T.copy(x, Y)

    kernel = on.compile(main, -1)
    x, flag = torch.arange(1024.0, device=on.device), torch.zeros(1, dtype=torch.int32, device=on.device)
    assert torch.equal(kernel(x, flag), x.cumsum(0))
    assert '"x_scan")' not in kernel.get_kernel_source()
