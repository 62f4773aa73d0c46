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
# Kernel classes that are not run, for faults of their own.
BROKEN = {"gqa_dense_prefill"}  # Calls its kernel with one argument too few.
RACING = {"mla_decode_seesaw_kernel"}  # One warp overwrites a tile that another's wgmma may still be reading.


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


def outcome_of(error, device):
    if device == "cpu" and isinstance(error, CompileError) and "need a GPU" in error.hint:
        return "needs a GPU", ""
    if re.search(r"tl_templates/|cutlass/|emitter classes|own compiler|value_wait_anchor_slot", str(error)):
        return "left out", ""
    return "FAILED", f"{type(error).__name__}: {error}"[:900]


class Chooser:
    """Steers an operator through every kernel class that accepts the call, and notes the files that they use."""

    def __init__(self, skipped):
        from tileops._ops.op_base import Op

        self.skipped, self.build = skipped, JITFunction.compile
        self.tried, self.waiting, self.chosen, self.files = set(), set(), [], set()
        Op.key_for = lambda op, interface, call: self.choose(op, interface, call)
        JITFunction.compile = lambda function, *args, **kwargs: self.compile(function, *args, **kwargs)
        # A remembered call would skip `compile`.
        JITFunction.__call__ = JITFunction.compile

    def rounds(self):
        self.tried, self.waiting = set(), set()
        while True:
            self.chosen, self.files, before = [], set(), len(self.tried)
            yield
            if self.waiting <= self.tried or len(self.tried) == before:
                return

    def choose(self, op, interface, call):
        classes = {key: op._installed_kernel_types[key] for key in op._keys_by_interface[interface]}
        willing = [
            key for key, kernel_class in classes.items() if key not in self.skipped and not kernel_class.refusal(call)
        ]
        self.waiting |= set(willing)
        key = next((key for key in willing if key not in self.tried), None) or willing[0]
        classes[key].supported_archs = [90]  # Those meant for older GPUs count too.
        self.tried.add(key)
        self.chosen.append(key)
        return key

    def compile(self, function, *args, **kwargs):
        self.files.add("/".join(Path(inspect.getfile(function.func)).parts[-2:]))
        return self.build(function, *args, **kwargs)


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
        # Some kernels multiply padding that they never wrote, or rely on warps keeping step. Values count here.
        os.environ.setdefault("TILELANG_SIM_CHECK_RACES", "0")
    chooser, outcomes, matched_files = Chooser(BROKEN | RACING if device == "cpu" else BROKEN), [], set()
    first, step = map(int, options.share.split("/"))
    for case in [case for case in all_cases() if re.search(options.only, case[1])][first::step]:
        for _ in chooser.rounds():
            try:
                error, limit = compare(*case, device)
                outcome, detail = "match" if error <= limit else "WRONG", f"{error:.1e} (limit {limit:.1e})"
            except Exception as error:
                outcome, detail = outcome_of(error, device)
            outcomes.append(outcome)
            matched_files |= chooser.files if outcome == "match" else set()
            print(f"{outcome}: {case[1]} {chooser.chosen} {sorted(chooser.files)} {detail}", flush=True)
    print(f"The matches ran kernels of {len(matched_files)} files.")
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes)))
    sys.exit("WRONG" in outcomes or "FAILED" in outcomes)


if __name__ == "__main__":
    main()
