"""NVRTC reads only the parts of the headers that a source needs."""

import pytest

from tilelang.cuda.codegen import nvrtc
from tilelang.errors import CompileError

USES = [
    "x[0] = tl::exp(x[1])",
    "tl::atomic_max<0>(x, 1.0f)",
    "tl::add_vector<4>(x, x + 4)",
    "tl::mma(x, x + 4, x + 8)",
    "tl::mma_split(x, (uint32_t*)x + 4, (uint32_t*)x + 16)",
    "tl::split_floats<1>((uint32_t*)x, x + 4, x + 5)",
    "x[0] = tl::ieee_add<tl::Rounding::rz>(x[1], x[2])",
    "x[0] = tl::extremeness(x, true)",
    "x[0] = tl::plain_quotient(x[1], x[2])",
    "x[0] = tl::cast_toward<float, tl::Rounding::rd>(x[1])",
    "x[0] = tl::philox(tl::philox_block(1, 2, x[1]), 3)",
    "x[0] = tl::floor_mod_narrow(x[1], x[2])",
    "x[0] = tl::cast<float>(tl::cast<tl::float4_e2m1>(x[1]))",
    "x[0] = tl::cast<float>(tl::cast<tl::float8_e8m0>(x[1]))",
    "x[0] = tl::unsigned4(x[1])",
    "tl::convert_nibbles((uint8_t*)x, x + 2)",
    "tl::store_nibble((uint8_t*)x, 3, tl::signed4(1))",
]


def _ptx(statement):
    source = f'#include <tl/tilelang.h>\nextern "C" __global__ void kernel(float* x) {{ {statement}; }}'
    return nvrtc.compile_source(source, "compute_90", []).ptx


@pytest.mark.parametrize("use", USES)
def test_what_is_left_out_changes_no_code(use, monkeypatch):
    lean = _ptx(use)
    monkeypatch.setattr(nvrtc, "_OPTIONAL", {})
    assert lean == _ptx(use)


def test_a_part_that_the_source_does_not_name_is_left_out():
    with pytest.raises(CompileError, match="fence_before"):
        _ptx("tl::fence_before<0>()")
