"""Run many generated kernels, in worker processes that may crash or hang without ending the run."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait

Verdict = tuple[int, str, str, list[str]]
"""(seed, "right", "wrong", "error", "crash" or "hang", what happened, the features reached)."""


def _serve(pipe: Connection, target: str) -> None:

    from .cases import check

    os.setpgrp()  # So that a compiler that this worker started ends with it.
    while True:
        seed = pipe.recv()
        try:
            pipe.send((seed, "right", "", check(seed, target)))
        except Exception as error:
            is_wrong = isinstance(error, AssertionError) and " wrong in " in str(error)
            pipe.send((seed, *(("wrong", str(error)) if is_wrong else ("error", traceback.format_exc(-4))), []))


class _Worker:
    def __init__(self, target: str) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, target), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, seed: int) -> None:
        self.seed, self.began = seed, time.monotonic()
        self.pipe.send(seed)

    def verdict(self, timeout: float) -> Verdict | None:
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            return self.seed, "crash", f"exit code {self.process.exitcode}", []
        return (self.seed, "hang", f"over {timeout:g} s", []) if time.monotonic() - self.began > timeout else None

    def stop(self) -> None:
        if self.process.is_alive():
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


def run(seeds: Sequence[int], target: str, jobs: int, timeout: float) -> Iterator[Verdict]:
    waiting, busy = list(reversed(seeds)), []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(_Worker(target))
                busy[-1].begin(waiting.pop())
            wait([worker.pipe for worker in busy], 1)
            for worker in list(busy):
                verdict = worker.verdict(timeout)
                if verdict is None:
                    continue
                # After an error a GPU context may be unusable.
                if waiting and (verdict[1] in ("right", "wrong") or (verdict[1] == "error" and target != "cuda")):
                    worker.begin(waiting.pop())
                else:
                    worker.stop()
                    busy.remove(worker)
                yield verdict
    finally:
        for worker in busy:
            worker.stop()


def main() -> int:
    parser = argparse.ArgumentParser("python -m testing.fuzz", description=__doc__)
    parser.add_argument("--target", choices=("sim", "cuda", "nvrtc", "pto"), default="sim", help="nvrtc only compiles")
    parser.add_argument("--count", type=int, default=100, help="how many kernels")
    parser.add_argument("--seed", type=int, default=0, help="of the first kernel; the others count on from it")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="run just these")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a case counts as hung")
    parser.add_argument("--time-limit", type=float, default=float("inf"), help="stop the run after this many seconds")
    parser.add_argument("--show", type=int, metavar="SEED", help="print a kernel and its NumPy twin")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the workers would outlive the run.
    os.environ["TILELANG_CHECK_PASSES"] = "1"
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Importing TVM asks torch whether there is a GPU. Asked through CUDA, forked workers could not use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    from . import cases

    if options.show is not None:
        program, _ = cases.generate(options.show, options.target == "pto")
        print(program.source(), f"# {program.arch} {program.configs}", "# For each block b:", *program.twin, sep="\n")
        return 0
    began, outcomes, features = time.monotonic(), Counter(), Counter()
    seeds = options.only or range(options.seed, options.seed + options.count)
    cases.prepare(options.target)
    for seed, outcome, text, reached in run(seeds, options.target, options.jobs, options.timeout):
        outcomes[outcome] += 1
        features.update(reached)
        if outcome != "right":
            print(f"seed {seed}: {outcome}: {text}", flush=True)
        if time.monotonic() - began > options.time_limit:
            break
    print(f"{outcomes.total()} kernels on {options.target} in {time.monotonic() - began:.0f} s: {dict(outcomes)}")
    print(f"Reached: {dict(features.most_common())}")
    return int(bool(set(outcomes) - {"right"}))


if __name__ == "__main__":
    sys.exit(main())
