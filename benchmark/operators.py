"""Time the operators of examples/values beside Triton and torch.compile, and print Markdown tables.

Worker processes compile and check every configuration of every contender. When all are done they
take the GPU in turns, pick each contender's best configuration, and time those side by side.
"""

from __future__ import annotations

import os

# The workers are the parallelism, and forking needs CUDA untouched.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import argparse
import importlib
import multiprocessing
import statistics
import sys
import time
import traceback
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
from operators_cases import OPERATORS, OURS, Case
from timing import Timing, interleaved

Job = tuple[str, tuple[Any, ...]]
CLONE = "clone"
FLUSH_BYTES = 640 << 20  # The flush must outlast the host's work for a call, which is long under torch.compile.


@dataclass(frozen=True)
class Result:
    dtype: str
    moved_bytes: int
    timings: dict[str, Timing]
    tuning: list[str]


def prepared(job: Job) -> Case:
    """The case, with the configurations that compile and match the reference. All of ours must."""
    torch.manual_seed(0)
    case = OPERATORS[job[0]].make(*job[1])
    expected = case.reference(*(tensor.clone() for tensor in case.inputs))
    for name, configurations in case.contenders.items():
        for run in list(configurations):
            try:
                actual = run(*(tensor.clone() for tensor in case.inputs))
                torch.testing.assert_close(actual, expected, rtol=case.tolerance, atol=case.tolerance)
            except Exception as error:
                if name == OURS:
                    raise
                print(f"{job}: {name} {run.keywords} is left out: {str(error)[:600]}", file=sys.stderr)
                configurations.remove(run)
    case.contenders = {name: configurations for name, configurations in case.contenders.items() if configurations}
    return case


def measured(case: Case) -> Result:
    if len(case.contenders) < 2:
        raise RuntimeError("No baseline works.")
    best, tuning = {}, []
    for name, configurations in case.contenders.items():
        runs = {str(run.keywords): partial(run, *case.inputs) for run in configurations}
        times = {config: timing.median for config, timing in interleaved(runs, 2, 0.4, FLUSH_BYTES).items()}
        best[name] = runs[min(times, key=times.__getitem__)]
        tuning += [f"{name} {config}: {median * 1e3:.1f} µs" for config, median in times.items()]
    if case.moved_bytes:
        best[CLONE] = torch.randn(case.moved_bytes // 8, device="cuda").clone
    timings = interleaved(best, 6, 2.0 if case.moved_bytes else 6.0, FLUSH_BYTES)
    return Result(str(case.inputs[0].dtype).removeprefix("torch."), case.moved_bytes, timings, tuning)


def work(jobs: list[Job], taken: Any, ready: Any, gpu: Any, results: Any) -> None:
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo").config.recompile_limit = len(jobs)
    cases = {}
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(jobs):
            break
        try:
            cases[jobs[number]] = prepared(jobs[number])
        except Exception:
            results.put((jobs[number], traceback.format_exc(limit=-4)))
    ready.wait()
    with gpu:
        for job, case in cases.items():
            try:
                results.put((job, measured(case)))
            except Exception:
                results.put((job, traceback.format_exc(limit=-4)))


def run_all(jobs: list[Job], workers: int) -> dict[Job, Result | str]:
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    shared = jobs, context.Value("i", 0), context.Barrier(workers), context.Lock(), results
    processes = [context.Process(target=work, args=shared, daemon=True) for _ in range(workers)]
    for process in processes:
        process.start()
    found: dict[Job, Result | str] = {}
    while len(found) < len(jobs):
        if not results.empty():
            found.update([results.get()])
        elif any(process.exitcode for process in processes):
            raise SystemExit("A worker died.")
        else:
            time.sleep(0.05)
    return found


def row(shape: tuple[Any, ...], result: Result, baselines: list[str]) -> list[str]:
    timings = result.timings
    ours = sorted(sample * 1e3 for sample in timings[OURS].samples)
    best = min(timings.keys() & baselines, key=lambda name: timings[name].median)
    is_slower = min(timings[OURS].medians) > max(timings[best].medians)
    return [
        ", ".join(map(str, shape)),
        result.dtype,
        f"{result.moved_bytes / 1e6:.0f}" if result.moved_bytes else "",
        *(f"{value:.1f}" for value in (statistics.mean(ours), timings[OURS].median * 1e3, ours[len(ours) * 9 // 10])),
        *(f"{timings[name].median * 1e3:.1f}" if name in timings else "failed" for name in baselines),
        f"{timings[best].median / timings[OURS].median:.2f}" + (" (slower)" if is_slower else ""),
        f"{timings[CLONE].median / timings[OURS].median:.2f}" if CLONE in timings else "",
    ]


def table(name: str, results: dict[tuple[Any, ...], Result]) -> str:
    operator = OPERATORS[name]
    timed = dict.fromkeys(other for result in results.values() for other in result.timings)
    baselines = [other for other in timed if other not in (OURS, CLONE)]
    head = [operator.dims, "dtype", "MB", "mean", "p50", "p90", *(f"`{other}` p50" for other in baselines)]
    head += ["speed-up", "of `clone`"]
    rows = [head, ["---"] * len(head), *(row(shape, result, baselines) for shape, result in results.items())]
    return "\n".join([f"### {operator.title}", "", *(f"| {' | '.join(cells)} |" for cells in rows), ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help=f"any of {', '.join(OPERATORS)}; all by default")
    parser.add_argument("--all-shapes", action="store_true")
    parser.add_argument("--show-tuning", action="store_true", help="also print each configuration's time")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    arguments = parser.parse_args()
    names = arguments.operators or list(OPERATORS)
    if set(names) - set(OPERATORS) or not torch.cuda.is_available():
        parser.error(f"this needs a GPU, and operators among {', '.join(OPERATORS)}")
    shapes = {name: sorted(OPERATORS[name].usual + OPERATORS[name].more * arguments.all_shapes) for name in names}
    # The convolutions take the longest to compile, so they start first.
    jobs = sorted(((name, shape) for name in names for shape in shapes[name]), key=lambda job: "conv" not in job[0])
    found = run_all(jobs, min(arguments.workers, len(jobs)))

    for job, result in found.items():
        if isinstance(result, str) or arguments.show_tuning:
            print(job, result if isinstance(result, str) else "; ".join(result.tuning), file=sys.stderr)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}. Times are in µs.\n")
    for name in names:
        results = {shape: result for shape in shapes[name] if isinstance(result := found[name, shape], Result)}
        if results:
            print(table(name, results))
    sys.exit(any(isinstance(result, str) for result in found.values()))


if __name__ == "__main__":
    main()
