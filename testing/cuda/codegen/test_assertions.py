"""An assertion stops a kernel, so the code after it may rely on it."""

import subprocess
import sys

import pytest
import torch

import tilelang
import tilelang.language as T


def checked_copy():
    @T.prim_func
    def main(X: T.Tensor(32, "int32"), Y: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            T.device_assert(X[lane] < 64, "too large")
            Y[lane] = T.if_then_else(X[lane] < 64, X[lane], 987654)

    return main


def test_what_was_asserted_is_not_tested_again():
    ptx = tilelang.compile(checked_copy(), -1, target="cuda -arch=sm_90a").get_ptx()
    assert "trap;" in ptx and "987654" not in ptx


FAILING = """
import runpy, torch, tilelang
kernel = tilelang.compile(runpy.run_path({path!r})["checked_copy"](), -1)
x = torch.arange(32, dtype=torch.int32, device="cuda")
print(int(kernel(x).sum()), flush=True)
kernel(x + 33)
torch.cuda.synchronize()
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_failed_assertion_stops_the_kernel():
    program = f"import sys; sys.path[:0] = {sys.path!r}{FAILING.format(path=__file__)}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.startswith("496\n") and done.returncode, done.stderr
    assert "too large" in done.stdout
