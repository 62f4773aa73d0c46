"""Record tile programs once, and then write the CUDA that this tree makes of them."""

from __future__ import annotations

import argparse
import json
import pickle
import re
import runpy
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tilelang
from tilelang.cuda import backend
from tilelang.cuda.arch import arch_named
from tilelang.ir.text import to_text
from tilelang.jit import JITKernel
from tilelang.language import extern

FUZZ_SEEDS = range(60)
UNRECORDED = ("tune_gemm", "new_operation")  # One compiles in other processes, and one needs its own module.


class Recorded(Exception):
    """Ends a program at its first compile."""


class Recorder:
    """Takes the place of compiling, so recording is quick and needs no GPU."""

    def __init__(self, corpus: Path) -> None:
        corpus.mkdir(parents=True, exist_ok=True)
        self.corpus, self.group, self.seen = corpus, "", set[str]()
        JITKernel.__init__ = self.record
        extern.postprocessor = lambda: None  # A library's callback on the source may not pickle.

    def record(self, func: Any, out_idx: Any, target: Any, config: Any, flags: Any) -> None:
        key = f"{to_text(func)} {target.arch.name} {config}"
        if target.kind != "pto" and key not in self.seen:
            self.seen.add(key)
            name = f"{self.group}-{len(self.seen):04}-{func.attrs['global_symbol']}.pickle"
            (self.corpus / name).write_bytes(pickle.dumps((func, target.arch.name, config)))
        raise Recorded

    def run(self, group: str, action: Callable[[], object]) -> None:
        self.group = group
        with suppress(Recorded):
            action()

    def run_file(self, path: Path, *arguments: str) -> None:
        sys.argv, sys.path[:0] = [str(path), *arguments], [str(path.parent.resolve())]
        self.run(path.stem.removeprefix("compile_"), partial(runpy.run_path, str(path), run_name="__main__"))

    def run_own_programs(self) -> None:
        sys.path[:0] = [".", "benchmark"]
        import edits
        import run

        from testing.fuzz import cases

        for path in sorted(Path("examples").rglob("*.py")):
            if path.parent.name != "ascend" and path.stem not in UNRECORDED:
                self.run_file(path)
        for workload in run.all_workloads():
            self.run("benchmark", workload.compile)
        for family, (_, own) in edits.FAMILIES.items():
            for edit in ("", *own):
                self.run("edit", partial(edits._compile, family, edit))
        for seed in FUZZ_SEEDS:
            self.run("fuzz", partial(cases.check, seed, "nvrtc"))


def output_of(path: Path) -> str:
    """The source without its comments, the decisions and the plan, or else the error."""
    func, arch, config = pickle.loads(path.read_bytes())
    try:
        lowered = backend.lower(func, arch_named(arch), config)
    except Exception as error:
        return f"{type(error).__name__}: {error}\n"
    decisions = "".join(f"// {text}\n" for _, text in lowered.decisions)
    return re.sub(r"(?m)^ *//.*\n", "", lowered.kernel_source) + decisions + json.dumps(lowered.plan, indent=1) + "\n"


def write_cuda(corpus: Path, folder: Path, pattern: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [path for path in sorted(corpus.glob("*.pickle")) if re.search(pattern, path.stem)]
    began = time.process_time()
    for path in paths:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            output = output_of(path)
        (folder / f"{path.stem}.cu").write_text(output + "".join(f"{item.message}\n" for item in caught))
    print(f"{len(paths)} programs in {time.process_time() - began:.0f} s of CPU time, by {tilelang.__path__[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", help="add the programs of the examples, the benchmark and the fuzzer")
    record.add_argument("corpus", type=Path)
    record.add_argument("program", nargs=argparse.REMAINDER, help="a Python file to run instead, with its arguments")
    lower = commands.add_parser("lower", help="write the CUDA of each recorded program into a folder")
    lower.add_argument("corpus", type=Path)
    lower.add_argument("folder", type=Path)
    lower.add_argument("--only", default="", help="a pattern of the programs' names")
    options = parser.parse_args()
    if options.command == "lower":
        write_cuda(options.corpus, options.folder, options.only)
    elif options.program:
        Recorder(options.corpus).run_file(Path(options.program[0]), *options.program[1:])
    else:
        Recorder(options.corpus).run_own_programs()


if __name__ == "__main__":
    main()
