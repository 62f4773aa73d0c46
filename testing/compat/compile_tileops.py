"""Compile the kernels of `tileops` for sm_90a, without a GPU, and count the files in which all of them compile.

Each kernel class is built for the smallest workload of the package's own manifest that it accepts. Nothing
is launched. Results are kept in a JSON file, so a second run tries only the classes that failed.
"""

import argparse
import gc
import importlib
import inspect
import itertools
import json
import math
import re
import signal
import time
import traceback
import warnings
from pathlib import Path

import torch
from pretend_gpu import pretend_for_tileops

import tilelang
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.facts import evaluate
from tilelang.jit import JITFunction

TARGET = {"kind": "cuda", "arch": "sm_90a"}
MAX_WORKLOAD_BYTES = 20 << 30
PRIVATE_HEADER = re.compile(r"#include <(tl_templates|cute|cutlass)/")
PRIVATE_NAME = re.compile(r"TensorCoreIntrinEmitter|tl::wait_wgmma")
# Kernels that no workload of the manifest leads to.
EXTRA_WORKLOADS = {
    "GQADenseFwdOp": [
        {"B": 1, "S_q": 1, "S_kv": 4096, "H": 8, "H_kv": 2, "D": 128, "out_dtype": "float16", "some": ["q_scale"]}
        | {"dtype_cases": [{"T": "float8_e4m3fn"}]}
    ],
    "GroupNormFwdOp": [{"B": 1, "C": 64, "L": [256, 256], "num_groups": 2, "dtype_cases": [{"T": "float16"}]}],
}
DIRECT_BUILDS = {
    "attention/gqa/paged_rope_prepare.py:_gqa_paged_rope_prepare_kernel": lambda make: make(
        2, 8, 2, 128, 64, 16, 16, 132, 4096, 128, "neox", "float16"
    ),
    "attention/varlen_rope.py:_varlen_rope_keys_kernel": lambda make: make(
        2, 2, 128, 4096, 128, "neox", "float16", "float16", 64, 128
    )(),
    "attention/paged_cache_gather.py:_paged_cache_gather_kernel": lambda make: make(
        64, 576, "float16", "float16", True
    )(8, 64, 128),
    "moe/moe_grouped_gemm.py:_moe_grouped_gemm_mma_kernel": lambda make: make(
        "m_grouped_masked", 8, 512, 512, 128, 256, "none", "bfloat16", "bfloat16", True
    )(64, 128, 64, 2, 128),
    "gemm/w4a16_repack.py:_w4a16_repack_kernel": lambda make: make(4096, 2048)(),
    "gemm/w4a8_repack.py:_w4a8_repack_kernel": lambda make: make(4096, 4096)(),
    "linear_attention/deltanet/partition_scan.py:_partition_scan_kernel": lambda make: make(
        4, 128, 32, 2, True, "float32", "bfloat16"
    ),
}


class NothingNew(Exception):
    """No kernel class that is still to be tried accepts this workload."""


class Unlaunched:
    """Stands for a compiled kernel: a call only allocates the outputs."""

    def __init__(self, func, out_idx):
        self.params = list(func.params)[: len(func.params) - len(func.attrs["tl.workspaces"])]
        chosen = [out_idx] if isinstance(out_idx, int) else out_idx or map(int, func.attrs["tl.outputs"])
        self.outputs = [self.params[position] for position in chosen]

    def __call__(self, *args):
        sizes = {}
        for param, arg in zip((param for param in self.params if param not in set(self.outputs)), args, strict=True):
            if not ir.is_buffer(param):
                sizes[param] = arg
            elif arg is not None:
                sizes |= {var: n for var, n in zip(ir.shape_of(param), arg.shape, strict=True) if type(var) is ir.Var}
        results = [
            torch.empty(
                [int(evaluate(extent, sizes)) for extent in ir.shape_of(param)],
                dtype=tilelang.language.dtype(ir.dtype_of(param)).as_torch(),
            )
            for param in self.outputs
        ]
        return results[0] if len(results) == 1 else results or None


class Census:
    def __init__(self, root, store, pattern, one_per_file):
        self.root, self.store, self.pattern, self.one_per_file = root, store, re.compile(pattern), one_per_file
        self.files = {self.name(path): path.read_text() for path in sorted(root.rglob("*.py"))}
        self.kernel_files = [name for name, text in self.files.items() if re.search(r"T\.(Cluster)?Kernel\(", text)]
        self.results = json.loads(store.read_text()) if store.exists() else {}
        """For each kernel class, the outcome for each file: "" or the error."""
        self.tried = {name for name, outcome in self.results.items() if outcome and not any(outcome.values())}
        self.current = []
        """The new classes that the running call has chosen."""

    def name(self, path):
        return str(Path(path).resolve().relative_to(self.root)) if str(path).startswith(str(self.root)) else None

    def private_needs(self, name):
        headers = [path.name for path in self.root.parent.glob("csrc/*.h") if PRIVATE_HEADER.search(path.read_text())]
        text = self.files[name]
        return sorted({*PRIVATE_NAME.findall(text), *(header for header in headers if header in text)})

    def label(self, kernel_class):
        return f"{self.name(inspect.getfile(kernel_class))}:{kernel_class.__name__}"

    def wants(self, kernel_class):
        label = self.label(kernel_class)
        if self.one_per_file and any(other.split(":")[0] == label.split(":")[0] for other in self.tried):
            return False
        return label not in self.tried and bool(self.pattern.search(label))

    def note(self, files, outcome):
        for label, name in itertools.product(self.current, files):
            self.results[label][name] = self.results[label].get(name) or outcome

    def compile(self, function, *args, **kwargs):
        files, is_new = {self.name(inspect.getfile(function.func))}, bool(self.current)
        try:
            func = function.get_tir(*args, **kwargs)
            locations = (ir.location_of(stmt) for stmt in walk.substatements(func.body))
            files |= {self.name(location.file) for location in locations if location} & set(self.kernel_files)
            if is_new:
                tilelang.compile(func, **function.options | {"target": TARGET})
        except Exception as error:
            if is_new:
                self.note(files, describe(error))
            raise NothingNew from None
        if is_new:
            self.note(files, "")
        return Unlaunched(func, function.options["out_idx"])

    def choose(self, op, interface, call, usual):
        """The key of a class that is still to be tried and accepts the call."""
        classes = {key: op._installed_kernel_types[key] for key in op._keys_by_interface[interface]}
        for key, kernel_class in classes.items():
            if self.wants(kernel_class) and not kernel_class.refusal(call):
                kernel_class.supported_archs = [90]  # Those meant for older GPUs count too.
                self.begin(self.label(kernel_class))
                return key
        others = (other for other in op.kernel_types.values() if other not in classes.values())
        if not self.current and not any(map(self.wants, others)):
            raise NothingNew
        return usual(op, interface, call)

    def begin(self, label):
        self.current.append(label)
        self.tried.add(label)
        self.results[label] = {}

    def run(self):
        import tileops
        from tileops import manifest
        from tileops._ops.op_base import Op

        usual = Op.key_for
        Op.key_for = lambda op, interface, call: self.choose(op, interface, call, usual)
        JITFunction.compile = lambda function, *args, **kwargs: self.compile(function, *args, **kwargs)
        JITFunction.__call__ = JITFunction.compile  # A call does not go through `compile`.
        for name, entry in manifest.load_manifest().items():
            op_class = getattr(getattr(tileops, entry["family"]), name, None)
            if op_class is None or not any(map(self.wants, op_class.kernel_types.values())):
                continue
            for call in calls_of(manifest, name, entry):
                self.attempt(call_op, op_class, call)
                while self.current:  # Another class may accept the same call.
                    self.attempt(call_op, op_class, call)
                if not any(map(self.wants, op_class.kernel_types.values())):
                    break

        for label, build in DIRECT_BUILDS.items():
            if label not in self.tried and self.pattern.search(label):
                self.attempt(self.build_directly, label, build)

    def build_directly(self, label, build):
        self.begin(label)
        file, name = label.split(":")
        module = importlib.import_module("tileops._kernels." + file.removesuffix(".py").replace("/", "."))
        build(getattr(module, name))

    def attempt(self, action, *args):
        self.current, start = [], time.monotonic()
        try:
            action(*args)
        except NothingNew:
            pass
        except Exception as error:
            self.note([label.split(":")[0] for label in self.current], f"outside the compiler: {describe(error)}")
        for label in self.current:
            outcome = next(filter(None, self.results[label].values()), "ok" if self.results[label] else "built nothing")
            print(f"{time.monotonic() - start:5.1f} s  {label}: {outcome.splitlines()[0]}", flush=True)
            self.store.write_text(json.dumps(self.results, indent=1))

    def report(self):
        outcomes = {
            name: [found[name] for found in self.results.values() if name in found] for name in self.kernel_files
        }
        left_out = [name for name in outcomes if self.private_needs(name)]
        counted = {name: found for name, found in outcomes.items() if name not in left_out}
        for name in left_out:
            tally = f"{outcomes[name].count('')} of {len(outcomes[name])} classes compile"
            print(f"left out: {name} ({', '.join(self.private_needs(name))}); {tally}")
        for name, found in counted.items():
            if any(found) or not found:
                print(f"{'failed' if found else 'not reached'}: {name} {next(filter(None, found), '')[:160]!r}")
        good = sum(bool(found) and not any(found) for found in counted.values())
        classes = sum(bool(found) and not any(found.values()) for found in self.results.values())
        print(f"{good} of {len(counted)} files compile, and {len(left_out)} are left out.")
        print(f"{classes} of {len(self.results)} kernel classes compile, those of left-out files included.")


def call_op(op_class, call):
    tensors = [tensor_of(spec) for name, spec in call.specs.items() if name in call.signature.inputs]
    op_class(**call.arguments({name: tensor_of(call.specs[name]) for name in call.signature.ctor_tensors}))(*tensors)


def describe(error):
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    return f"{type(error).__name__}: {error}\n" + "\n".join(f"{frame.filename}:{frame.lineno}" for frame in frames)


def size_of(value):
    """A rough measure of a workload, which is cheaper than building it."""
    if isinstance(value, dict | list):
        return math.prod(map(size_of, value.values())) if isinstance(value, dict) else sum(map(size_of, value)) or 1
    return math.prod(max(int(digits), 1) for digits in re.findall(r"\d+", str(value)))


def calls_of(manifest, name, entry):
    plan = manifest.entry_plan(name, entry, manifest.load_adts())
    for row in sorted(
        entry["workloads"] + EXTRA_WORKLOADS.get(name, []),
        key=lambda row: size_of(row | {"label": 1, "dtype_cases": 1}),
    ):
        for dtypes in row.get("dtype_cases", [{}]):
            call = instantiated(manifest, plan, row, dtypes)
            if call is not None and sum(map(call.bytes, call.tensors)) < MAX_WORKLOAD_BYTES:
                yield call


def instantiated(manifest, plan, row, dtypes):
    """None for a workload whose index tables take the package more than a moment to generate."""

    def give_up(*_):
        raise TimeoutError

    gc.disable()  # A collection could use up the time.
    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, 3)
    try:
        return manifest.instantiate(plan, row, dtypes)
    except (TimeoutError, ValueError):
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        gc.enable()


def tensor_of(spec):
    if spec is None:
        return None
    dtype = getattr(torch, spec.dtype)
    if spec.values is not None:
        return torch.tensor(spec.values, dtype=dtype).reshape(spec.shape)
    return (torch.ones if math.prod(spec.shape) < 4096 else torch.empty)(spec.shape, dtype=dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file of results")
    parser.add_argument("--only", default="", help='a pattern of "file:class" to try')
    parser.add_argument("--one-per-file", action="store_true", help="try one class of each file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    pretend_for_tileops()
    import tileops

    census = Census(
        Path(tileops.__file__).parent.resolve() / "_kernels", options.results, options.only, options.one_per_file
    )
    census.run()
    census.report()


if __name__ == "__main__":
    main()
