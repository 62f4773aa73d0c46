"""A small edit to the plain GEMM or attention keeps its values right and its fast paths."""

import itertools
import re
import subprocess
import sys
from functools import cache

import pytest
import torch

import tilelang
from benchmark.edited_kernels import ATTENTION_EDITS, CAUSAL_EDITS, GEMM_EDITS, attention, gemm
from tilelang.jit.inspection import find_disassembler

HOPPER = {"kind": "cuda", "arch": "sm_90a"}
FAST_PATHS = "wgmma m64n", "copy: TMA", "multicast to", "on persistent blocks", "store: TMA", "mask: skipped"
FAST_PATHS += ("in flight across iterations", "the last gemm runs", "in panels", "from a counter")
FAST_PATHS += ("store: made during",)
# Blocks that take different steps cannot share tiles, and a release awaits the store.
EXCUSED = {("attention", "block sparse"): {"multicast to"}, ("gemm", "release atomic"): {"store: made during"}}
EDITS = [("gemm", edit) for edit in GEMM_EDITS] + [("attention", edit) for edit in ATTENTION_EDITS]
EDITS += [("causal", edit) for edit in CAUSAL_EDITS]


def case_of(family, edit, is_large):
    is_odd = edit == "odd grid"
    if family == "gemm":
        return gemm(edit, *((14 + is_odd, 12 + is_odd, 16) if is_large else (1, 2, 6)))
    return attention(edit, *((18 + is_odd, 16 + is_odd) if is_large else (1, 4 - is_odd)), family == "causal")


@cache
def fast_paths(family, edit):
    case = case_of(family, edit, True)
    texts = [text for _, text in tilelang.lower(case.program, HOPPER, pass_configs=case.pass_configs).decisions]
    assert not [text for text in texts if "no TMA" in text or "no producer" in text]
    return {path for path in FAST_PATHS if any(path in text for text in texts)}


def check_values(on, case):
    arguments = case.arguments(on.device)
    expected = case.expected(*arguments)
    on.compile(case.program, pass_configs=case.pass_configs)(*arguments)
    assert (arguments[-1] - expected).norm() / expected.norm() < 5e-3


@pytest.mark.parametrize(("family", "edit"), EDITS)
def test_an_edit_keeps_the_values_and_the_decisions(on, family, edit):
    assert len(fast_paths(family, "")) == {"gemm": 8, "attention": 6, "causal": 7}[family]
    assert fast_paths(family, "") - fast_paths(family, edit) == EXCUSED.get((family, edit), set())
    check_values(on, case_of(family, edit, on.target == "cuda"))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 1), (3, 2), (2, 3), (3, 3)])
def test_pairs_of_blocks_cover_any_grid(on, rows, columns):
    case = gemm("dynamic sizes", rows, columns, 2)
    check_values(on, case)


@pytest.mark.skipif(find_disassembler() is None, reason="needs nvdisasm")
@pytest.mark.parametrize(("family", "edit"), [("causal", "varlen"), ("causal", "soft cap"), ("attention", "assert")])
def test_the_machine_code_keeps_the_schedule(family, edit):
    case = case_of(family, edit, True)

    def steps(pattern, **config):
        sass = tilelang.compile(case.program, target=HOPPER, pass_configs=case.pass_configs | config).get_sass()
        return [(step, len(list(run))) for step, run in itertools.groupby(re.findall(pattern, sass))]

    # In a turn, a warp group issues both gemms and waits for neither.
    turns = steps(r"BAR.SYNC|BAR.ARV|gsb0, 0x|MUFU.EX2|HGMMA")
    held = [turns[place + 1 : place + 3] for place, (step, _) in enumerate(turns) if step == "BAR.SYNC"]
    assert [("HGMMA", 16), ("BAR.ARV", 1)] in held
    # Without turns, its own softmax runs between the two waits.
    alone = steps(r"gsb0, 0x\d|MUFU.EX2|HGMMA", **{"tl.disable_ping_pong": True})
    overlapped = [alone[place + 1] for place, (step, _) in enumerate(alone) if step == "gsb0, 0x1"]
    assert overlapped and all(step == "MUFU.EX2" and count >= 64 for step, count in overlapped)


@pytest.mark.parametrize("edit", ["print", "accumulate", "gemm under if"])
def test_ptxas_leaves_the_gemms_in_flight(edit):
    log = tilelang.compile(case_of("gemm", edit, True).program, target=HOPPER).build().binary.log
    assert "serialized" not in log and set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


REPORTING = """
import torch, tilelang
from benchmark.edited_kernels import gemm
for edit in ("print", "assert"):
    case = gemm(edit, 1, 1, 1)
    arguments = case.arguments("cuda")
    arguments[2][0] = -1
    tilelang.compile(case.program, target="cuda")(*arguments)
    torch.cuda.synchronize()
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_kernel_with_wgmma_prints_and_stops():
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}{REPORTING}"], capture_output=True
    )
    assert done.stdout.count(b"block (0, 0, 0), thread (") == 256 and b"thread (255, 0, 0): 0\n" in done.stdout, (
        done.stderr
    )
    assert b"Assertion failed" in done.stdout and done.returncode
