import pytest

import tilelang
import tilelang.language as T
from tilelang.errors import ShapeError
from tilelang.transform.pass_manager import BrokenContract, Contract, run_passes


def test_an_error_in_a_pass_keeps_its_class_and_its_line():
    @T.prim_func
    def main(X: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64,), "float32")
            T.fill(tile[60:70], 0)

    with pytest.raises(ShapeError) as caught:
        tilelang.lower(main, "cuda")
    assert caught.value.location.text == "T.fill(tile[60:70], 0)"


def test_a_broken_contract_names_the_pass_that_broke_it(monkeypatch):
    @T.prim_func
    def main(X: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            T.clear(X)

    def harmless(kernel, context):
        pass

    def add_threads(kernel, context):
        kernel.threads += 1

    def whole_warps(kernel):
        return ["a warp is not whole"] if kernel.threads % 32 else []

    monkeypatch.setenv("TILELANG_CHECK_PASSES", "1")
    with pytest.raises(BrokenContract, match=r"After add_threads, .* is not in warps: a warp is not whole"):
        run_passes(main, [Contract("in warps", (whole_warps,)), harmless, add_threads, harmless], None)
