"""Check each workload against torch, time it beside its baseline, and print Markdown tables."""

from __future__ import annotations

import argparse
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import report
import torch
from timing import interleaved

sys.path.append(str(Path(__file__).parents[1] / "testing" / "compat"))

from workers import Failure, run_isolated

if TYPE_CHECKING:
    from workloads import Workload

ORIGINAL_ROUNDS, COMPILE_SECONDS, MEASURE_SECONDS = 4, 60, 45


@cache
def all_workloads() -> list[Workload]:
    """Imported late, because each worker loads this file before it is told which compiler to use."""
    import inference
    import workloads

    return [*workloads.WORKLOADS, *inference.WORKLOADS]


def choose_compiler(original: str | None) -> None:
    if original:
        sys.path.insert(0, original)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The original logs each compile.


def fill_cache(number: int) -> None:
    all_workloads()[number].compile()


def measure(number: int, rounds: int) -> report.Result | Failure:
    workload = all_workloads()[number]
    kernel, problem = workload.compile(), workload.prepare()
    run = partial(kernel, *problem.arguments)
    outputs = run()
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    for got, expected in zip(outputs, problem.expected, strict=False):
        error = float(((got - expected).norm() / expected.norm()).detach())
        if not error <= problem.tolerance:
            return Failure(f"the relative error is {error:.2g}, above {problem.tolerance:g}")
    medians = [
        timing.medians for timing in interleaved({"kernel": run, "baseline": problem.baseline}, rounds, 20).values()
    ]
    return report.Result(workload.family, workload.name, workload.baseline, workload.flops, *medians)


def compile_all(chosen: list[int], original: str | None, processes: int) -> dict[int, Failure]:
    jobs = [(number, partial(fill_cache, number)) for number in chosen]
    outcomes = run_isolated(jobs, partial(choose_compiler, original), max(1, processes), COMPILE_SECONDS)
    return {number: failure for number, failure in outcomes if failure}


def measure_all(
    chosen: list[int], original: str | None, failures: dict[int, Failure], rounds: int
) -> tuple[list[report.Result], list[str]]:
    """The results of the workloads that compiled, and a line for each that has none."""
    jobs = [(number, partial(measure, number, rounds)) for number in chosen if number not in failures]
    outcomes = failures | dict(run_isolated(jobs, partial(choose_compiler, original), 1, MEASURE_SECONDS))
    results, left_out = [], []
    for number in chosen:
        outcome, workload = outcomes[number], all_workloads()[number]
        if isinstance(outcome, Failure):
            side, reason = "the original" if original else "ours", outcome.reason.partition("\n")[0][:200]
            left_out.append(f"{side}, {workload.family}, {workload.name}: {reason}")
        else:
            results.append(outcome)
    return results, left_out


def benchmark(options: argparse.Namespace) -> report.Run:
    named = enumerate(f"{workload.family} {workload.name}" for workload in all_workloads())
    chosen = [number for number, name in named if re.search(options.only, name)]
    compared, cores = chosen if options.original else [], min(16, os.cpu_count() or 1)
    with ThreadPoolExecutor() as pool:
        # The original takes much longer to compile, so it gets every core once we are done.
        pending = pool.submit(compile_all, chosen, None, cores // 3 if compared else cores)
        their_failures = compile_all(compared, options.original, cores)
    ours, left_out = measure_all(chosen, None, pending.result(), options.rounds)
    card = torch.cuda.get_device_name()
    if options.results:
        report.Run(card, ours, [], left_out).save(options.results)  # In case the rest is interrupted.
    theirs, their_left_out = measure_all(compared, options.original, their_failures, ORIGINAL_ROUNDS)
    return report.Run(card, ours, theirs, left_out + their_left_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the workloads whose family or name matches this pattern")
    parser.add_argument("--rounds", type=int, default=8, help="turns that each contender takes")
    parser.add_argument("--original", metavar="FOLDER", help="also time the original TileLang, which this folder holds")
    parser.add_argument("--results", type=Path, metavar="FILE", help="write the timings to this JSON file")
    parser.add_argument("--redraw", type=Path, metavar="FILE", help="report such a file's timings; needs no GPU")
    parser.add_argument("--plot", type=Path, help="draw the results to this image file (needs matplotlib)")
    options = parser.parse_args()
    if options.original and not Path(options.original, "tilelang").is_dir():
        parser.error(f"{options.original} holds no tilelang package")
    if options.redraw:
        run = report.Run.load(options.redraw)
    elif torch.cuda.device_count():
        run = benchmark(options)
        print(f"{run.card}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n")
    else:
        raise SystemExit("The benchmark needs a Hopper GPU.")
    if options.results:
        run.save(options.results)
    print(report.kernel_tables(run), flush=True)
    if options.plot:
        report.plot(run, options.plot)
    if not options.only and not options.redraw:
        print_overheads()
    raise SystemExit(any(line.startswith("ours") for line in run.left_out))


def print_overheads() -> None:
    import overheads

    launches = overheads.launch_times()
    yardstick = next(iter(launches.values()))
    rows = [[name, f"{value:.2f}", f"{value / yardstick:.2f}"] for name, value in launches.items()]
    print(report.table(["Launch", "Host µs", "Relative"], rows))
    rows = [[name, f"{value:.2f}"] for name, value in overheads.compile_times().items()]
    print(report.table(["Cold compile", "Seconds"], rows))


if __name__ == "__main__":
    main()
