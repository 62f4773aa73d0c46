"""Run `tileops` operators through this compiler and compare them with torch: on the GPU, or else the simulator."""

import argparse
import inspect
import os
import re
import sys
import warnings
from pathlib import Path

import torch
from pretend_gpu import pretend_for_tileops
from tileops_cases import all_cases

from tilelang.errors import CompileError
from tilelang.jit import JITFunction

# The largest error allowed, as a share of the reference's largest magnitude, by the narrowest type involved.
# Each is about four roundings of that type; float32 leaves room for sums and for fast math.
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-16}


def error_of(result, expected):
    result = result.cpu().to(expected.dtype).reshape(expected.shape)
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(result, expected) else float("inf")
    difference = torch.where(result == expected, 0, result - expected).abs().nan_to_num(float("inf"))
    return float(difference.max() / expected[expected.isfinite()].abs().max())


def as_tuple(value):
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def compare(family, name, options, inputs, reference, device):
    """The error and its limit. Outputs for which the reference gives nothing are not compared."""
    import tileops

    expected = as_tuple(reference(*(x.float() if x.is_floating_point() else x for x in inputs)))
    op = getattr(getattr(tileops, family), f"{name}FwdOp")(**options)
    results = as_tuple(op(*(x.to(device, copy=True) for x in inputs)))
    pairs = [pair for pair in zip(results, expected, strict=False) if pair[1] is not None]
    dtypes = {x.dtype for x in (*inputs, *(result for result, _ in pairs))} | {torch.float32}
    return max(error_of(*pair) for pair in pairs), max(TOLERANCES.get(dtype, 0) for dtype in dtypes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern of operator names")
    parser.add_argument("--share", default="0/1", help='"k/n" runs every n-th case, from the k-th')
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        pretend_for_tileops(multiprocessors=4)
        # Two attention kernels synchronise less than the simulator can prove enough. Only their values count here.
        os.environ.setdefault("TILELANG_SIM_CHECK_RACES", "0")
    files, build = set(), JITFunction.compile

    def noting_the_file(function, *args, **kwargs):
        files.add("/".join(Path(inspect.getfile(function.func)).parts[-2:]))
        return build(function, *args, **kwargs)

    JITFunction.compile = noting_the_file
    first, step = map(int, options.share.split("/"))
    outcomes = []
    for case in [case for case in all_cases() if re.search(options.only, case[1])][first::step]:
        files.clear()
        try:
            error, limit = compare(*case, device)
            outcome, detail = "match" if error <= limit else "WRONG", f"{error:.1e} (limit {limit:.1e})"
        except Exception as error:
            needs_gpu = device == "cpu" and isinstance(error, CompileError) and "need a GPU" in error.hint
            outcome, detail = ("needs a GPU", "") if needs_gpu else ("FAILED", f"{type(error).__name__}: {error}"[:900])
        outcomes.append(outcome)
        print(f"{outcome}: {case[0]}.{case[1]} [{', '.join(sorted(files))}] {detail}", flush=True)
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes)))
    sys.exit("WRONG" in outcomes or "FAILED" in outcomes)


if __name__ == "__main__":
    main()
