"""The gemm templates, run as they are by hand-written PTODSL on the simulator."""

import subprocess
import sys

import numpy as np
import pytest

from tilelang.ascend import sim
from tilelang.contrib.ptodsl.gemm import PTOBlockscaledGemmL1Template, PTOGemmL1Template

PLAIN = dict(
    tile_m=32, tile_n=64, tile_k=128, base_k=64, sub_k_tiles=2, input_c0=16, sub_k_c0_blocks=4,
    a_l0_stage_elems=2048, b_l0_stage_elems=4096,
)  # fmt: skip
FP4 = PLAIN | dict(
    input_c0=64, sub_k_c0_blocks=1, a_l0_stage_elems=1024, b_l0_stage_elems=2048, sf_nz_stride=8, input_pack_factor=2
)


def test_arguments_and_derived_sizes_are_attributes():
    plain, scaled = PTOGemmL1Template(*PLAIN.values()), PTOBlockscaledGemmL1Template(*FP4.values())
    assert vars(plain) == PLAIN | {"input_pack_factor": 1, "sub_k_storage_cols": 4}
    assert vars(scaled) == FP4 | {"sub_k_storage_cols": 2, "sf_pairs_per_inner": 1}
    assert isinstance(scaled, PTOGemmL1Template)


@pytest.mark.parametrize("name", FP4)
def test_every_argument_is_a_positive_int(name):
    for value, error in [(True, TypeError), (2.0, TypeError), (0, ValueError)]:
        with pytest.raises(error, match=name):
            PTOBlockscaledGemmL1Template(**FP4 | {name: value})


@pytest.mark.parametrize("name", PLAIN)
def test_sizes_must_agree(name):
    with pytest.raises(ValueError, match="must be"):
        PTOGemmL1Template(**PLAIN | {name: PLAIN[name] + 1})


def test_a_scaled_mad_takes_whole_pairs():
    with pytest.raises(ValueError, match="multiple of 64"):
        PTOBlockscaledGemmL1Template(16, 16, 32, 32, 1, 32, 1, 512, 512, 1)


@pytest.mark.parametrize("control, error", [(True, TypeError), (1, ValueError), ("3", TypeError)])
def test_controls_are_checked_before_ptodsl_is_needed(control, error):
    with pytest.raises(error, match="unit_flag_ctrl"):
        PTOGemmL1Template(**PLAIN).run_l1_tile(*[None] * 5, clear_accum=True, unit_flag_ctrl=control)


def test_the_module_needs_only_python():
    code = "import runpy, sys; runpy.run_path(sys.argv[1]); assert not {'ptodsl', 'tilelang'} & set(sys.modules)"
    subprocess.run([sys.executable, "-S", "-c", code, sys.modules[PTOGemmL1Template.__module__].__file__], check=True)


KERNEL = """
from ptodsl import pto
from tilelang.contrib.ptodsl.gemm import PTOGemmL1Template

def at(address, dtype, space):
    return pto.castptr(pto.const(address, dtype=pto.i64), pto.ptr(dtype, space))

@pto.jit(kernel_kind="cube", mode="explicit", insert_sync=False, ast_rewrite=False)
def kernel(A: pto.ptr(pto.f16, "gm"), W: pto.ptr(pto.f16, "gm"), C: pto.ptr(pto.f32, "gm")):
    pto.init_core()
    k, flagged, traced_clear, traced_control = 16 * {count}, {flagged}, {traced_clear}, {traced_control}
    template = PTOGemmL1Template(16, 32, k, 16, {count}, 16, 1, 256, 512)
    a, w, acc = at(0, pto.f16, "mat"), at(65536, pto.f16, "mat"), at(0, pto.f32, "acc")
    for source, target, rows in ((A, a, 16), (W, w, 32)):
        pto.mte_gm_l1_frac(source, target, pto.FractalMode.ND2NZ, shape=(rows, 3 * k), src_layout=(6 * k,),
                           dst_group=(1, 1, rows, 0), ctrl=(0, False))
    pto.set_flag("MTE2", "MTE1")
    pto.wait_flag("MTE2", "MTE1")
    for result in range(2):
        for step in range(3):
            control = (3 if step == 2 else 2) if flagged else 0
            template.run_l1_tile(
                pto.addptr(a, step * k * 16), pto.addptr(w, step * k * 32),
                at(0, pto.f16, "left"), at(0, pto.f16, "right"), acc,
                clear_accum=(pto.const(step) if traced_clear else step) == 0,
                unit_flag_ctrl=pto.const(control) if traced_control else control,
            )
        if not flagged:
            pto.set_flag("M", "FIX")
            pto.wait_flag("M", "FIX")
        pto.mte_l0c_gm(acc, pto.addptr(C, result * 512), 16, 32, 16, 32, 0, 0, layout="nz2nd",
                       unit_flag=pto.AccStoreUnitFlagCtrl.CHECK_AND_CLEAR if flagged else None)
        if not flagged:
            pto.set_flag("FIX", "M")
            pto.wait_flag("FIX", "M")
"""


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize("traced_clear", [False, True])
@pytest.mark.parametrize("traced_control", [False, True])
def test_two_accumulations_of_three_tiles(count, flagged, traced_clear, traced_control):
    source = KERNEL.format(count=count, flagged=flagged, traced_clear=traced_clear, traced_control=traced_control)
    a, w = (np.random.default_rng(rows).integers(-4, 5, (rows, 48 * count)).astype(np.float16) for rows in (16, 32))
    c = np.empty((2, 16, 32), np.float32)
    sim.load(source).kernel.launch(1, a, w, c)
    assert (c == a.astype(np.float32) @ w.astype(np.float32).T).all()
