"""Operands keep their values when they meet a narrower type."""

import pytest
import torch

import tilelang.language as T
from tilelang import tile
from tilelang.errors import ArgumentError
from tilelang.ir import nodes as ir

# Each is evaluated in a kernel on narrow integers, and in torch on the same numbers as int32.
AS_IN_C = [
    lambda a, b: a << 16,
    lambda a, b: (a << 4) + b,
    lambda a, b: (a << (b & 7)) >> 2,
    lambda a, b: (a << 8 | b) & 0x1234,
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: -a,
    lambda a, b: ~a >> 1,
    lambda a, b: (a + b) // (b | 1),
    lambda a, b: (a - b) % (b | 1),
    lambda a, b: (a + b > b) * 1,
]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_narrow_integers_are_promoted_until_named_or_converted(on, dtype):
    count = len(AS_IN_C)

    @T.prim_func
    def main(A: T.Tensor(64, dtype), B: T.Tensor(64, dtype), Y: T.Tensor((count + 4, 64), T.int32)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                for row, formula in enumerate(AS_IN_C):
                    Y[row, i] = formula(A[i], B[i])
                named = A[i] << 4
                Y[count, i] = named
                Y[count + 1, i] = T.cast(A[i] << 4, dtype) >> 4
                Y[count + 2, i] = T.reinterpret((A[i] << 5) >> 1, dtype)
                Y[count + 3, i] = T.float32(A[i] * B[i]) > 255

    narrow = getattr(torch, dtype)
    a, b = (on.randint(-(2**15), 2**15, 64).to(narrow) for _ in range(2))
    expected = [formula(a.int(), b.int()) for formula in AS_IN_C]
    expected += [a << 4, a << 4 >> 4, (a.int() << 5 >> 1).to(narrow), a.int() * b.int() > 255]
    assert torch.equal(on.compile(main, -1)(a, b), torch.stack([row.int() for row in expected]))


def test_integers_and_literals_keep_their_value_beside_a_narrow_float(on):
    @T.prim_func
    def main(X: T.Tensor(1, T.float16), D: T.Tensor(1, T.float64), n: T.int32, Y: T.Tensor(7, T.float64)):
        with T.Kernel(1, threads=1):
            weight = 0.1 if D[0] > 0 else 0.2
            Y[0], Y[1], Y[2], Y[3] = X[0] / n, X[0] < n // 2 + 10001, T.max(X[0], n), T.max(X[0], 70001)
            Y[4], Y[5], Y[6] = D[0] * (0.1 if D[0] > 0 else 0.2), D[0] * weight, (X[0] * (n & 1)).dtype == T.float16

    got = on.compile(main, -1)(on.tensor([60000], torch.float16), on.tensor([1], torch.float64), 100000)
    assert got.tolist() == [torch.tensor(0.6).half().item(), 1, 100000, 70001, 0.1, 0.1, 1]


def test_a_tile_widens_for_a_number_that_it_cannot_hold(on):
    @tile.kernel(target=on.target)
    def main(X, H, U, n: T.int32):
        Y = tile.empty((10,), "float64")
        for _ in tile.parallel(1):
            x, h, u = X[(0,), (1,)], H[(0,), (1,)], U[(0,), (1,)]
            assert [item.dtype for item in (x + 1, h * 0.5, tile.maximum(h, 0))] == ["uint8", "float16", "float16"]
            results = [tile.maximum(x, 300), tile.where(x > 50, x, -1), X((1,), (1,)).load(fallback=-1), x + 255]
            results += [tile.maximum(h, n), tile.where(h > 0, -1e9, h), tile.minimum(h, 2.0**-40), u > -1]
            for place, result in enumerate([*results, tile.where(u > 5, u, -1), H((1,), (1,)).load(fallback=70001)]):
                Y((place,), (1,)).store(result)
        return Y

    got = main(on.tensor([1], torch.uint8), on.tensor([1], torch.float16), on.tensor([1], torch.uint32), 100000)
    assert got.tolist() == [300, -1, -1, 0, 100000, -1e9, 2.0**-40, 1, -1, 70001]


def test_products_of_sizes_never_wrap(on):
    m, n, pitch, one = T.dynamic("m, n, pitch, one")

    @T.prim_func
    def converted(X: T.StridedTensor((m, n), (pitch, one)), Y: T.Tensor(3, T.int64)):
        with T.Kernel(1, threads=1):
            Y[0], Y[1], Y[2] = T.float32(m * n), m * n + 1, T.int64(1) + (m - 1) * n

    @T.prim_func
    def compared(X: T.StridedTensor((m, n), (pitch, one)), Y: T.Tensor(1, T.int32)):
        with T.Kernel(m, threads=1) as row:
            if row * n + 1 > 5:
                Y[0] = 1

    @T.prim_func
    def strided(X: T.StridedTensor((1, m, 1), (m * pitch, pitch, 1)), Y: T.Tensor(1, T.int64)):
        with T.Kernel(1, threads=1):
            Y[0] = X.strides[0]

    @T.prim_func
    def bounded(X: T.StridedTensor((m, n), (pitch, one)), group: T.int32, Y: T.Tensor(1, T.int32)):
        with T.Kernel(1, threads=1):
            for row in T.serial(m):
                Y[0] = row // group * n + (row - row // 8 * 8) * n + row % 4 * n

    rows, columns = 2**16 + 8, 2**15
    huge = on.zeros(1, 1).expand(rows, columns)
    assert on.compile(converted, -1)(huge).tolist() == [rows * columns, rows * columns + 1, (rows - 1) * columns + 1]
    assert on.compile(bounded, -1)(huge, 2**10).tolist() == [(64 + 7 + 3) * columns]
    kernel = on.compile(compared, -1)
    assert kernel(huge[:4]).tolist() == [1]
    with pytest.raises(ArgumentError, match=r"`row \* n \+ 1` may not fit in int32"):
        kernel(huge)
    assert ir.dtype_of(ir.strides_of(strided.params[0])[0]) == "int64"


@T.macro
def through_variable(m, n, Y):
    count = T.alloc_var(T.int32, m)
    count *= n
    return count


@T.macro
def summed(m, n, Y):
    offset = T.alloc_var(T.int32)
    for _ in T.serial(2):
        offset = 0
        for _ in T.serial(m):
            offset += n
    return offset


@T.macro
def branched(m, n, Y):
    rows = T.alloc_var(T.int32, 1)
    if Y[0] == 0:
        rows = m
    return rows * n


@T.macro
def through_shape(m, n, Y):
    shape, count = T.alloc_local(2, T.int32), T.alloc_var(T.int32, 1)
    shape[0], shape[1] = m, n
    for dim in T.serial(2):
        count *= shape[dim]
    return count


@T.macro
def through_array(m, n, Y):
    rows, copied = T.alloc_local(16, T.int32), T.alloc_local(16, T.int32)
    T.fill(rows, m - 15)
    for i in T.serial(16):
        rows[i] += i
    T.copy(rows, copied)
    return copied[Y[0] + 15] * n


@T.macro
def through_parts(m, n, Y):
    shape, middle, last = T.alloc_local(2, T.int32), T.alloc_local((2, 4), T.int32), T.alloc_local(40, T.int32)
    shape[0], shape[1] = m, n
    T.fill(middle, 2**10)
    T.copy(shape, middle[1, 1:3])
    T.copy(middle[1, :], last[30:34])
    T.fill(last[0:30], 0)
    return last[31] * last[32]


@T.macro
def through_a_moving_part(m, n, Y):
    rows, copied = T.alloc_local(2, T.int64), T.alloc_local(64, T.int32)
    T.fill(rows, m)
    T.copy(rows, copied[Y[0] : Y[0] + 2])
    return copied[1] * n


PRODUCTS = [
    lambda m, n, Y: T.if_then_else(Y[0] == 0, m, 1) * n,
    lambda m, n, Y: T.min(Y[0] + 2**20, m) * n,
    lambda m, n, Y: (m & ~7) * n,
    lambda m, n, Y: T.if_then_else(Y[0] == 0, (m >> 1) * 2 * n, 0),
    lambda m, n, Y: (m | 8) * n,
    lambda m, n, Y: ((m << 15) | 1) - 1,
    lambda m, n, Y: T.ceildiv(m * 2, n // 2**14) * n,
    lambda m, n, Y: T.abs(0 - m * n),
]
ROWS, COLUMNS = 2**16 + 8, 2**15


def test_a_product_is_widened_through_choices_and_bits(on):
    m, n, pitch, one = T.dynamic("m, n, pitch, one")

    @T.prim_func
    def main(X: T.StridedTensor((m, n), (pitch, one)), Y: T.Tensor(1, T.int32), Z: T.Tensor(len(PRODUCTS), T.int64)):
        with T.Kernel(1, threads=1):
            for place, product in enumerate(PRODUCTS):
                Z[place] = product(m, n, Y)

    got = on.compile(main, -1)(on.zeros(1, 1).expand(ROWS, COLUMNS), on.zeros(1, dtype=torch.int32))
    assert got.tolist() == [ROWS * COLUMNS] * len(PRODUCTS)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_product_that_stays_int32_is_checked_at_each_call(on, is_static):
    m, n, pitch, one, which = T.dynamic("m, n, pitch, one, which")
    m, n, products = (
        ROWS if is_static else m,
        COLUMNS if is_static else n,
        [
            *PRODUCTS,
            branched,
            through_variable,
            summed,
            through_shape,
            through_array,
            through_parts,
            through_a_moving_part,
        ],
    )

    @T.prim_func
    def main(X: T.StridedTensor((m, n), (pitch, one)), Y: T.Tensor(which, T.int32)):
        with T.Kernel(1, threads=1):
            for row in T.serial(m):
                for place, product in enumerate(products):
                    if which == place + 2:
                        if row == m - 1:
                            Y[1] = product(row + 1, n, Y)

    kernel, huge = on.compile(main), on.zeros(1, 1).expand(ROWS, COLUMNS)
    for place in range(len(products)):
        with pytest.raises(ArgumentError, match="may not fit in int32"):
            kernel(huge, y := on.zeros(place + 2, dtype=torch.int32))
        if not is_static:
            kernel(huge[: ROWS - 16], y)
            assert y[1] == (ROWS - 16) * COLUMNS


def test_the_shape_of_a_view_is_checked_too(on):
    m, n, pitch, one = T.dynamic("m, n, pitch, one")

    @T.prim_func
    def main(X: T.StridedTensor((m, n), (pitch, one)), Y: T.Tensor(1, T.float32)):
        with T.Kernel(1, threads=1):
            Y[0] = T.make_tensor(X.data, (m * n,), strides=(0,))[5]

    kernel, huge = on.compile(main, -1), on.tensor([[3.0]]).expand(ROWS, COLUMNS)
    assert kernel(huge[:4]).item() == 3
    with pytest.raises(ArgumentError, match="may not fit in int32"):
        kernel(huge)


def test_an_unused_view_of_a_tensor_that_is_left_out_is_not_checked(on):
    m, n = T.dynamic("m, n")

    @T.prim_func
    def main(Optional: T.Tensor((m, n), T.float32), Y: T.Tensor(1, T.float32)):
        with T.Kernel(1, threads=1):
            T.reshape(Optional, (m * n,))
            Y[0] = 2

    assert on.compile(main, -1)(None).item() == 2


def test_a_sentinel_and_a_hash_are_no_sizes(on):
    m, n, pitch, one = T.dynamic("m, n, pitch, one")

    @T.prim_func
    def main(X: T.StridedTensor((m, n), (pitch, one), T.int32), Y: T.Tensor(2, T.int32)):
        with T.Kernel(1, threads=1):
            first = T.alloc_var(T.int32, 2**31 - 1)
            for i in T.serial(4):
                if X[i, 0] > 0:
                    first = T.min(first, X[i, 0])
            Y[0], Y[1] = first * n + 1, m ^ (m << 15)

    got = on.compile(main, -1)(on.tensor([[2]], torch.int32).expand(2**17, 8))
    assert got.tolist() == [17, 2**17]


def test_a_long_index_is_wide_through_choices_and_bits_but_a_hash_wraps(on):
    @T.prim_func
    def main(X: T.StridedTensor((2**33,), (0,), T.int32), R: T.Tensor(1, T.int32), Y: T.Tensor(5, T.int32)):
        with T.Kernel(1, threads=1):
            r = R[0]
            chosen = r * 4096 if r > 0 else 0
            Y[0], Y[1], Y[2] = X[chosen], X[(r << 12) | 1], X[(r * 4096 >> 1) & ~3]
            Y[3], Y[4] = X[((r << 12) ^ r) - 2**20], X[(r << 12) >> 12]

    got = on.compile(main, -1)(on.tensor([7], torch.int32).expand(2**33), on.tensor([2**19], torch.int32))
    assert got.tolist() == [7, 7, 7, 0, 0]


def test_indices_are_wide_when_the_config_asks(on):
    @T.prim_func
    def main(X: T.Tensor(4, T.int32), step: T.int32, Y: T.Tensor(2, T.int32)):
        with T.Kernel(2, threads=1) as b:
            Y[b] = X[b * step * step + 1]

    kernel = on.compile(main, -1, pass_configs={"tl.config_index_bitwidth": 64})
    assert kernel(on.tensor([5, 6, 7, 8], torch.int32), 2**16).tolist() == [6, 0]
