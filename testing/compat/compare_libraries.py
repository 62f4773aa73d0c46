"""Run every operator of `tile-kernels` and `flash-qla` and compare it with torch: on the GPU, or else the simulator."""

import argparse
import importlib
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from library_cases import CASES, DEVICE, differences
from pretend_gpu import pretend
from workers import Failure, run_isolated

FAMILIES = ("qla", "layers", "quant", "moe")  # The slowest to compile come first.
# The simulator reports what these rely on: a warp's lanes keeping step, or an unwritten register that does not matter.
NEEDS_GPU = ("moe.get_fused_mapping", "moe.inplace_unique_group_indices(topk=8", "moe.top2_sum_gate(scoring=softmax")
# These copy unwritten registers to the rows of padding in their output, so the simulator runs them without its checks.
UNCHECKED = re.compile(r"quant\.swiglu_per_token\(.*routed")


def load_cases(families: Sequence[str] = FAMILIES) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Some references use torch.compile, which only costs time here.
    if DEVICE == "cpu" and not torch.empty(0).is_cuda:
        pretend(multiprocessors=4)
    for family in families:
        importlib.import_module(f"cases_{family}")


def poisoned(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """New tensors hold NaNs, so an element that is never written cannot pass by luck."""

    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = allocate(*args, **kwargs)
        tensor.untyped_storage().fill_(255)
        return tensor

    return call


def compare(name: str, size: str) -> list[str]:
    torch.manual_seed(0)
    case = CASES[size][name]()
    checks = patch.dict(os.environ, {"TILELANG_SIM_CHECK_RACES": "0"} if UNCHECKED.match(name) else {})
    with checks, patch("torch.empty", poisoned(torch.empty)), patch("torch.empty_like", poisoned(torch.empty_like)):
        got = case.run()
    return list(differences(case, got, case.reference()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern of case names")
    parser.add_argument("--sizes", nargs="+", choices=CASES, default=["small", "medium"][: 1 + (DEVICE == "cuda")])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=90 if DEVICE == "cuda" else 600, help="seconds for a case")
    parser.add_argument("--verbose", action="store_true", help="print each case as it ends")
    options = parser.parse_args()
    load_cases()
    chosen = [(name, size) for name in CASES["small"] if re.search(options.only, name) for size in options.sizes]
    chosen = [(name, size) for name, size in chosen if DEVICE == "cuda" or not name.startswith(NEEDS_GPU)]
    jobs = [(f"{name} {size}", partial(compare, name, size)) for name, size in chosen]
    start, failures = time.monotonic(), []
    for label, result in run_isolated(jobs, load_cases, options.jobs, options.timeout):
        lines = result.reason.splitlines() if isinstance(result, Failure) else result
        report = "\n    ".join([f"{'FAILED' if isinstance(result, Failure) else 'WRONG'}: {label}", *lines])
        failures += [report] * bool(lines)
        if options.verbose:
            print(f"{time.monotonic() - start:5.0f} s", report if lines else f"match: {label}", flush=True)
    print(*sorted(failures), sep="\n")
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "the simulator"
    print(f"{len(jobs) - len(failures)} of {len(jobs)} cases match on {where}, in {time.monotonic() - start:.0f} s.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
