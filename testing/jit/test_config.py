"""`pass_configs`, and their defaults from the environment."""

import numpy as np
import pytest

import tilelang
import tilelang.language as T
from tilelang import PassConfigKey
from tilelang.config import parse_config
from tilelang.errors import CompileError


@T.prim_func
def affine(X: T.Tensor((1024,), T.float32), Y: T.Tensor((1024,), T.float32)):
    with T.Kernel(1):
        for i in T.Parallel(1024):
            Y[i] = X[i] * X[i] + 3


@pytest.mark.parametrize(
    "config",
    [
        {"tl.enable_tf32": "False"},
        {"tl.enable_tf32": None},
        {"tl.enable_tf32": 2},
        {"tl.device_compile_flags": [3]},
        {"tl.ptxas_register_usage_level": True},
        {"tl.config_index_bitwidth": 48},
        {"tl.disable_vectorize_256": "yes"},
        ["tl.enable_tf32"],
    ],
    ids=str,
)
def test_a_value_of_the_wrong_type_is_refused(config):
    with pytest.raises(CompileError, match="must"):
        tilelang.lower(affine, "sim", pass_configs=config)


def test_equal_configs_are_one_config():
    config = {PassConfigKey.TL_DISABLE_VECTORIZE_256: True, "tir.disable_vectorize": np.int32(1) > 0}
    assert repr(parse_config(config)) == repr(parse_config({PassConfigKey.TIR_DISABLE_VECTORIZE: 1}))
    assert not hasattr(PassConfigKey, "TL_NO_SUCH_KEY")


def test_the_environment_gives_defaults_that_the_cache_tells_apart(monkeypatch):
    def source(**options):
        return tilelang.compile(affine, target="cuda", **options).get_kernel_source()

    usual, scalar = source(), source(pass_configs={"tirx.disable_vectorize": True})
    monkeypatch.setenv("TILELANG_PASS_CONFIGS", '{"tirx.disable_vectorize": true}')
    assert source() == scalar != usual
    assert source(pass_configs={"tirx.disable_vectorize": False}) == usual


@pytest.mark.parametrize(
    "text", ["{'tl.enable_tf32': True}", "[]", '{"tl.enable_tf23": true}', '{"tl.enable_tf32": "1"}']
)
def test_bad_defaults_name_the_variable(monkeypatch, text):
    monkeypatch.setenv("TILELANG_PASS_CONFIGS", text)
    with pytest.raises(CompileError, match="TILELANG_PASS_CONFIGS"):
        tilelang.lower(affine, "sim")


@pytest.mark.hopper
def test_options_reach_ptxas():
    flags = ["-Xptxas", "-dlcm=cg", "--ptxas-options=-v,--register-usage-level=10"]
    kernel = tilelang.compile(
        affine, target="cuda", compile_flags=flags, pass_configs={"tl.ptxas_register_usage_level": 10}
    )
    assert kernel.program.image != tilelang.compile(affine, target="cuda").program.image
    with pytest.raises(CompileError, match="no-such-option"):
        tilelang.compile(affine, target="cuda", compile_flags="-Xptxas --no-such-option")


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn"])
def test_disabling_fast_math_restores_the_precision_of_a_gemm(dtype):
    from examples.gemm import matmul

    func = matmul.get_tir(64, 64, 256, 64, 64, 64, 2, 128, dtype=dtype)
    fast = {"tl.enable_fast_math": True}
    plain, enabled, disabled = (
        tilelang.compile(func, target="sim", pass_configs=keys).get_kernel_source()
        for keys in ({}, fast, fast | {"tl.disable_fast_math": True})
    )
    assert disabled == plain != enabled
