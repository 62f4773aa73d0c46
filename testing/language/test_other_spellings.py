"""What programs take from TVM and from TileLang's other modules."""

import pytest
import torch

import tilelang.language as T
from tilelang.errors import UnsupportedError


def test_expressions_made_with_older_tvm(on):
    from tvm import DataType, tir

    def with_name(value, body):
        var = tir.Var("held", value.dtype)
        return tir.Let(var, value, body(var))

    @T.prim_func
    def main(X: T.Tensor(4), Y: T.Tensor((4, 5))):
        with T.Kernel(4, threads=1) as b:
            assert isinstance(X[b], tir.PrimExpr) and DataType(X.dtype).bits == 32
            square = with_name(X[b], lambda x: tir.Select(tir.all(x > 0, b < 3), x * x, tir.abs(x)))
            word = tir.reinterpret("uint32", X[b]) & tir.const(0x7FFFFFFF, "uint32")
            latest = T.meta_var(X[b])
            Y[b, 0] = tir.call_intrin("float32", tir.op.Op.get("tl.max_nan"), X[b], T.float32("nan"))
            Y[b, 1] = tir.call_extern("float32", "__fdividef", X[b], tir.const(2, "float32"))
            X[b] = 9
            Y[b, 2], Y[b, 3], Y[b, 4] = square, T.reinterpret("float32", word), latest

    y = on.compile(main, -1)(on.tensor([2.0, -3.0, 4.0, 5.0]))
    assert y[:, 0].isnan().all()
    assert y[:, 1:].tolist() == [[1, 4, 2, 9], [-1.5, 3, 3, 9], [2, 16, 4, 9], [2.5, 5, 5, 9]]


def test_transpose(on):
    @T.prim_func
    def main(X: T.Tensor((5, 24)), Y: T.Tensor((24, 5))):
        with T.Kernel(1), T.sblock("tile"):
            tile = T.alloc_shared((24, 5), T.float32)
            T.transpose(X, tile)
            T.copy(tile, Y)

    x = on.randn(5, 24)
    assert torch.equal(on.compile(main, -1)(x), x.T)


@pytest.mark.parametrize(
    ("name", "reason"), [("alloc_tmem", "Blackwell"), ("tcgen05_gemm", "Blackwell"), ("tvm_mfma", "AMD")]
)
def test_other_hardware_is_refused_at_the_call(name, reason):
    operation = getattr(T, name)
    with pytest.raises(UnsupportedError, match=rf"(?s){reason}.*operation\(1\)"):
        operation(1)


def test_a_program_rewrites_its_own_tir(on):
    from tvm import tir
    from tvm.tir.stmt_functor import ir_transform, post_order_visit

    @T.prim_func
    def main(X: T.Tensor(4), Y: T.Tensor(4)):
        with T.Kernel(1), T.Parallel(4) as i:
            Y[i] = X[i] + 2.0

    stores = []
    post_order_visit(main.body, lambda node: isinstance(node, tir.BufferStore) and stores.append(node.buffer.name))
    doubling = main.with_body(ir_transform(main.body, None, lambda add: add.a * add.b, ["tir.Add"]))
    assert stores == ["Y"] and on.compile(doubling, -1)(on.tensor([1.0, 2, 3, 4])).tolist() == [2, 4, 6, 8]
