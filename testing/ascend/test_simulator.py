"""The simulator must catch faults. Each test breaks working source in one place."""

import dataclasses
import re
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import tilelang.ascend.language as T
from tilelang.ascend import backend, sim
from tilelang.errors import SimulationError


class Case:
    def __init__(self, func, arguments, expected):
        self.func, self.lowered, self.arguments, self.expected = func, backend.lower(func), arguments, expected
        self.source = self.lowered.kernel_source
        torch.testing.assert_close(self.run(self.source), expected)

    def run(self, source):
        lowered = dataclasses.replace(self.lowered, kernel_source=source)
        return backend.make_callable(self.func, lowered, -1)(*self.arguments)

    def run_with(self, old, new):
        assert old in self.source
        return self.run(self.source.replace(old, new))

    def without_each(self, pattern):
        lines = self.source.splitlines()
        places = [place for place, line in enumerate(lines) if re.search(pattern, line)]
        assert places
        return ["\n".join(lines[:place] + lines[place + 1 :]) for place in places]


@pytest.fixture(scope="module")
def gemm():
    @T.prim_func
    def main(A: T.Tensor((60, 128), "float16"), B: T.Tensor((128, 32), "float16"), C: T.Tensor((60, 32), "float32")):
        with T.Kernel(1):
            a = T.alloc_l1((32, 32), "float16")
            b = T.alloc_l1((32, 32), "float16")
            c = T.alloc_l0c((32, 32), "float32")
            for row in T.serial(2):
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(A[row * 32, k * 32], a)
                    T.copy(B[k * 32, 0], b)
                    T.gemm(a, b, c, clear_accum=k == 0)
                T.copy(c, C[row * 32, 0])

    a, b = torch.randn(60, 128).half(), torch.randn(128, 32).half()
    return Case(main, (a, b), a.float() @ b.float())


@pytest.fixture(scope="module")
def scaled():
    @T.prim_func
    def main(A: T.Tensor((16, 128), "float8_e4m3fn"), S: T.Tensor((16, 4), "uint8"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            a = T.alloc_l1((16, 64), "float8_e4m3fn")
            s = T.alloc_l1((16, 4), "uint8")
            c = T.alloc_l0c((16, 16), "float32")
            T.copy(S, s)
            for k in T.serial(2):
                T.copy(A[0, k * 64], a)
                T.gemm_blockscaled(a, a, c, s[0, 2 * k], s[0, 2 * k], transpose_B=True, clear_accum=k == 0)
            T.copy(c, C)

    a, s = torch.randint(-4, 5, (16, 128)).to(torch.float8_e4m3fn), torch.randint(125, 130, (16, 4), dtype=torch.uint8)
    values = a.float() * torch.exp2(s - 127.0).repeat_interleave(32, 1)
    return Case(main, (a, s), values @ values.T)


@pytest.fixture(scope="module")
def vector():
    @T.prim_func
    def main(X: T.Tensor((4, 64), "float32"), Y: T.Tensor((4, 64), "float32")):
        with T.Kernel(2) as bx:
            x = T.alloc_shared((64,), "float32")
            y = T.alloc_shared((64,), "float32")
            for row in T.serial(2):
                T.copy(X[bx * 2 + row, :], x)
                for j in T.Parallel(64):
                    y[j] = x[j] * 2
                for j in T.Parallel(64):
                    y[j] += 1
                T.cumsum(y)
                T.copy(y, Y[bx * 2 + row, :])

    x = torch.randint(-9, 9, (4, 64)).float()
    return Case(main, (x,), (x * 2 + 1).cumsum(1))


@pytest.mark.parametrize("name", ["gemm", "scaled", "vector"])
def test_every_dropped_flag_is_caught(request, name):
    case = request.getfixturevalue(name)
    for source in case.without_each(r"pto\.wait_flag"):
        with pytest.raises(SimulationError, match=r"Hazard|Double set|still set"):
            case.run(source)
    for source in case.without_each(r"pto\.set_flag"):
        with pytest.raises(SimulationError, match=r"Deadlock|Hazard"):
            case.run(source)


@pytest.mark.parametrize("source, target", [("MTE2", "MTE1"), ("MTE1", "MTE2"), ("M", "FIX"), ("FIX", "M")])
def test_a_dropped_wait_is_a_hazard_even_with_its_set_gone(gemm, source, target):
    broken = re.sub(rf'pto\.\w+_flag\("{source}", "{target}".*', "pass", gemm.source)
    with pytest.raises(SimulationError, match=f"Hazard: {target} "):
        gemm.run(broken)


def test_a_double_set(gemm):
    line = 'pto.set_flag("M", "FIX", event_id=0)'
    with pytest.raises(SimulationError, match="Double set: flag M->FIX 0"):
        gemm.run_with(line, f"{line}; {line}")


def test_an_overflowed_l0(gemm):
    pointer = 'pto.const({}, dtype=pto.i64), pto.ptr(pto.f16, "right")'
    with pytest.raises(SimulationError, match=r"Out of bounds: bytes 64000\.\.66048 of L0B"):
        gemm.run_with(pointer.format(0), pointer.format(64000))


def test_a_missing_transpose(gemm):
    assert not torch.allclose(gemm.run_with("DN2NZ", "ND2NZ"), gemm.expected, atol=1)


def test_a_wrong_scale_offset(scaled):
    assert not torch.allclose(scaled.run_with("sf_k_offset=k", "sf_k_offset=0"), scaled.expected, atol=1)
    with pytest.raises(SimulationError, match="Scale pairs"):
        scaled.run_with("sf_k_offset=k", "sf_k_offset=2 * k")


def test_missing_barriers_within_a_pipe(gemm, vector):
    with pytest.raises(SimulationError, match="MTE2 writes bytes of L1 with no pipe_barrier"):
        gemm.run_with('pto.pipe_barrier("MTE2")', "pass")
    with pytest.raises(SimulationError, match="no mem_bar"):
        vector.run_with("pto.mem_bar(pto.BarrierType.VST_VLD)", "pass")


def test_unit_flags_on_one_side_only(scaled):
    with pytest.raises(SimulationError, match="Deadlock: FIX waits for the unit flags"):
        scaled.run_with("pto.const(3)", "pto.const(2)")
    with pytest.raises(SimulationError, match="Unit flags of L0C are still set"):
        scaled.run_with("CHECK_AND_CLEAR", "CHECK_ONLY")


def test_stale_data_and_blocks_that_race(gemm, vector):
    with pytest.raises(SimulationError, match="L0C that nothing has written"):
        gemm.run_with("clear_accum=k == 0", "clear_accum=False")
    with pytest.raises(SimulationError, match="Race between blocks"):
        vector.run_with("pto.addptr(Y, (bx * 2 + row) * 64)", "pto.addptr(Y, row * 64)")


def run(body, kind="cube"):
    source = f"""
from ptodsl import pto

def at(address, dtype, space):
    return pto.castptr(pto.const(address, dtype=pto.i64), pto.ptr(dtype, space))

@pto.jit(kernel_kind="{kind}", mode="explicit", insert_sync=False, ast_rewrite=False)
def kernel(X: pto.ptr(pto.f32, "gm")):
{textwrap.indent(textwrap.dedent(body), "    ")}
"""
    data = np.arange(256, dtype=np.float32)
    sim.load(source).kernel.launch(1, data)
    return data


LOAD = (
    "pto.mte_gm_l1_frac(X, at({}, pto.f32, 'mat'), 'nd2nz', shape=(16, {}), "
    "src_layout=(64,), dst_group=(1, 1, 16, 0){})"
)
HINT = ", ctrl=(0, False)"
PAIR = "pto.set_flag('M', 'FIX'); pto.wait_flag('M', 'FIX')\n"


@pytest.mark.parametrize(
    "body, message",
    [
        (LOAD.format(0, 16, ""), "missing a required argument: 'ctrl'"),
        (LOAD.format(0, 17, HINT), "Out of bounds: bytes 0..1028 of `X`"),
        (LOAD.format(16, 16, HINT), "not a multiple of 32"),
        (LOAD.format(0, 0, HINT), "d must be in 1"),
        (PAIR * 2, "nothing orders this set"),
        ("pto.set_flag('M', 'FIX', event_id=8)", "event_id must be in 0..7"),
        ("pto.set_flag('M', 'FIX', 0)", "too many positional"),
        ("pto.set_flag('V', 'MTE2')", "no pipe V"),
        ("pto.castptr(0, pto.ptr(pto.f16, 'mat'))", "must be a traced scalar"),
        ("pto.ptr(pto.f16, 'l1')", "not a memory space"),
        ("pto.mte_l1_l0a(at(0, pto.f16, 'mat'), at(0, pto.f16, 'right'), 16, 16)", 'must point into "left"'),
        (
            "pto.mte_l1_l0a(at(0, pto.f16, 'mat'), at(0, pto.f16, 'left'), 16, 16, transpose=True)",
            "not model `transpose`",
        ),
        ("pto.vcpadd", "does not model pto.vcpadd"),
        ("pto.matmul", "There is no pto.matmul"),
        ("pto.const(1) + pto.get_block_idx()", "share one traced type"),
        ("pto.const(-1) // 2", "modelled for a >= 0"),
        ("if pto.const(1) > 0: pass", "no truth"),
        ("with pto.for_(0, 2, step=1) as i: pass\ni + 1", "has ended"),
    ],
)
def test_what_is_refused(body, message):
    with pytest.raises(SimulationError, match=re.escape(message)):
        run(body)


MAD = """
a, left, right, acc = (at(0, pto.f32, space) for space in ("mat", "left", "right", "acc"))
pto.mte_gm_l1_frac(X, a, "nd2nz", shape=(16, 16), src_layout=(64,), dst_group=(1, 1, 16, 0), ctrl=(0, False))
pto.set_flag("MTE2", "MTE1"); pto.wait_flag("MTE2", "MTE1")
pto.mte_l1_l0a(a, left, 16, 8, start_col=1)
pto.mte_l1_l0b(a, right, 8, 16)
pto.set_flag("MTE1", "M"); pto.wait_flag("MTE1", "M")
pto.mad(left, right, acc, 16, 16, 8)
{}
pto.mad_acc(left, right, acc, 16, 16, 8)
pto.set_flag("M", "FIX"); pto.wait_flag("M", "FIX")
pto.mte_l0c_gm(acc, X, 16, 16, 16, 16, 0, 0, layout="nz2nd")
"""


def test_short_mads_need_a_barrier():
    x = np.arange(256, dtype=np.float32).reshape(16, 16)
    assert (run(MAD.format('pto.pipe_barrier("M")')).reshape(16, 16) == 2 * x[:, 8:] @ x[:, :8].T).all()
    with pytest.raises(SimulationError, match=r"(?s)no pipe_barrier.*pto\.mad_acc"):
        run(MAD.format(""))


def test_a_wait_may_be_issued_before_its_set():
    body = """
    tile = at(0, pto.f32, "ub")
    pto.wait_flag("MTE2", "MTE3")
    pto.mte_ub_gm(tile, pto.addptr(X, 8), 32, nburst=(1, 0, 0))
    pto.mte_gm_ub(X, tile, 0, 20, nburst=(1, 0, 0))
    pto.set_flag("MTE2", "MTE3")
    """
    np.testing.assert_equal(run(body, "vector")[8:16], [0, 1, 2, 3, 4, np.nan, np.nan, np.nan])


def test_an_installed_ptodsl_is_neither_used_nor_shadowed(gemm, monkeypatch):
    installed = types.ModuleType("ptodsl")
    monkeypatch.setitem(sys.modules, "ptodsl", installed)
    torch.testing.assert_close(gemm.run(gemm.source), gemm.expected)
    assert sys.modules["ptodsl"] is installed and not hasattr(installed, "pto")


def test_the_simulator_imports_nothing_of_the_compiler():
    text = "".join(path.read_text() for path in Path(sim.__file__).parent.glob("*.py"))
    assert set(re.findall(r"(?:from|import) (tilelang(?:\.ascend)?\.\w+)", text)) == {
        "tilelang.ascend.sim",
        "tilelang.errors",
    }
