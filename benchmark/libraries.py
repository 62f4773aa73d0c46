"""Time the kernels of libraries that are written in TileLang, under this compiler and the original. Worst first.

The cases are those of `testing/compat`, at their large size, and their values are checked under both compilers.
Where a case of `fla-core`, `sglang` or `tileops` has no reference, a sample of each result is compared between them.
"""

from __future__ import annotations

import argparse
import fcntl
import importlib
import json
import os
import re
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.append(str(Path(__file__).parents[1] / "testing" / "compat"))

from compare_libraries import FAMILIES, load_cases
from library_cases import CASES, Case, Tolerance, differences, tensors_in
from workers import Failure, run_isolated

ALL_FAMILIES = (*FAMILIES, "idioms", "fla", "sglang", "tileops")
ORIGINAL_NUMERICS = {"tl.enable_tf32": True, "tl.enable_fp8_fast_accum": True}
ROUNDS, TURNS, FLUSH_BYTES, SAMPLES = 3, 9, 256 << 20, 256
PAUSE_CYCLES, ROUND_GAP_SECONDS = 400_000, 0.1
BETWEEN_COMPILERS = Case(list, None, Tolerance(0, 2**-5))


def prepare(original: str | None) -> None:
    if original:
        sys.path.insert(0, original)
        # `tile-kernels` imports this module by the name that it had before 0.1.16.
        sys.modules["tilelang.utils.target"] = importlib.import_module("tilelang.backend.target")
    else:
        os.environ["TILELANG_PASS_CONFIGS"] = json.dumps(ORIGINAL_NUMERICS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The original logs each compile.


@contextmanager
def on_gpu(lock: str, mode: int) -> Iterator[None]:
    """Processes compile side by side, but while one times, no other makes inputs or references."""
    with open(lock) as file:
        fcntl.flock(file, mode)
        yield
        torch.cuda.synchronize()


def kernel_times(case: Case, lock: str) -> dict[str, float]:
    """Microseconds of each compiled kernel in a run, in launch order: the lowest of the rounds' medians.

    A first run holds no lock, as it compiles. So another process's may slow a whole round.
    """
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(ROUNDS):
            with on_gpu(lock, fcntl.LOCK_EX):
                for _ in range(TURNS):
                    flush.zero_()
                    torch.cuda._sleep(PAUSE_CYCLES)  # Or only the quicker launch would meet the end of the flush.
                    case.run()
            time.sleep(ROUND_GAP_SECONDS)
    times = defaultdict(list)
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if re.fullmatch(r"\w+_kernel(_\d+)?", event.name()):
            times[event.name()].append(event.duration_ns() / 1000)
    # A kernel that is launched several times in a run counts with its sum.
    launches = {name: -(-len(found) // (ROUNDS * TURNS)) for name, found in times.items()}
    return {name: sum(lowest_median(times[name][n::count]) for n in range(count)) for name, count in launches.items()}


def lowest_median(times: list[float]) -> float:
    return min(float(np.median(part)) for part in np.array_split(times, ROUNDS))


def samples_of(results: Any) -> list[list[float]]:
    """Some elements of each result, for a case that has no reference but the other compiler."""
    flat = [(torch.view_as_real(x) if x.is_complex() else x).flatten() for x in tensors_in(results) if x.numel()]
    return [x[:: len(x) // SAMPLES | 1][:SAMPLES].float().nan_to_num(0, 1e30, -1e30).tolist() for x in flat]


def measure(name: str, lock: str) -> dict[str, Any]:
    load_cases([name.partition(".")[0]])
    torch.manual_seed(0)
    with on_gpu(lock, fcntl.LOCK_SH):
        torch.cuda.empty_cache()
        case = CASES["large"][name]()
    got = case.run()
    with on_gpu(lock, fcntl.LOCK_SH):
        problem = "; ".join(differences(case, got, case.reference())) if case.reference else ""
        sample = [] if case.reference else samples_of(got)
        del got
        torch.cuda.empty_cache()
    return {"problem": problem, "sample": sample, "kernels": kernel_times(case, lock)}


def by_priority(names: list[str]) -> list[str]:
    """The first case of each operator, with the families taking turns, and then the second.

    Those of `flash-qla` go before all, as the original takes minutes to compile some.
    """
    variants, turns, keys = Counter(), Counter(), {}
    for name in names:
        operator, family = name.partition("(")[0], name.partition(".")[0]
        keys[name] = family != "qla", variants[operator], turns[family, variants[operator]]
        turns[family, variants[operator]] += 1
        variants[operator] += 1
    return sorted(names, key=keys.__getitem__)


class Results:
    """Saved after each case, as a run takes minutes and may be stopped."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.lock = path, threading.Lock()
        self.found: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "ours": {}, "original": {}}

    def add(self, side: str, cases: dict[str, Any]) -> None:
        with self.lock:
            self.found[side] |= cases
            if self.path:
                # Not `archive.write_whole`: the original's workers import this module, and must not get our package.
                draft = self.path.with_name(f"{self.path.name}.part")
                draft.write_text(json.dumps(self.found, separators=(",", ":")))
                draft.replace(self.path)


def measure_all(original: str | None, jobs: int, lock: str, options: argparse.Namespace, results: Results) -> None:
    names = by_priority([name for name in CASES["large"] if re.search(options.only, name)])
    work = [(name, partial(measure, name, lock)) for name in names]
    for name, result in run_isolated(work, partial(prepare, original), jobs, options.timeout, options.time_limit):
        found = {"problem": result.reason, "kernels": {}} if isinstance(result, Failure) else result
        results.add("original" if original else "ours", {name: found})


def report(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    rows, problems = [], []
    for name in sorted(ours.keys() & theirs.keys()):
        both = {"ours": ours[name], "original": theirs[name]}
        samples = [list(map(torch.tensor, found.get("sample", ()))) for found in both.values()]
        if all(samples):
            problems += [f"the compilers differ, {name}: {text}" for text in differences(BETWEEN_COMPILERS, *samples)]
        problems += [f"{side}, {name}: {found['problem'][:400]}" for side, found in both.items() if found["problem"]]
        mine, other = (found["kernels"] for found in both.values())
        if mine and other and not ours[name]["problem"]:
            if len(mine) != len(other):
                mine, other = ({"all kernels": sum(times.values())} for times in (mine, other))
            pairs = zip(mine.items(), other.values(), strict=True)
            rows += [(theirs_us / us, us, theirs_us, name, kernel) for (kernel, us), theirs_us in pairs]
    print("speed  ours us  original us")
    for speed, us, theirs_us, name, kernel in sorted(rows):
        print(f"{speed:5.2f} {us:8.1f} {theirs_us:8.1f}  {name} {re.sub('(_kernel)+$', '', kernel)}")
    print(*problems, sep="\n")
    for family in ("", *ALL_FAMILIES):
        speeds = [row[0] for row in rows if row[3].startswith(family) and (family or not row[3].startswith("idioms"))]
        if speeds:
            figures = f"geometric mean {statistics.geometric_mean(speeds):.2f}, worst {min(speeds):.2f}"
            slow = sum(speed < 0.95 for speed in speeds)
            print(f"{family or 'all libraries'}: {len(speeds)} kernels, {figures}, {slow} below 0.95")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", help="a folder that holds the original, or the results of an earlier run")
    parser.add_argument("--families", nargs="+", choices=ALL_FAMILIES, default=ALL_FAMILIES)
    parser.add_argument("--only", default="", help="a pattern of case names")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--our-jobs", type=int, help="how many of the jobs are this compiler's; a third by default")
    parser.add_argument("--timeout", type=float, default=480, help="seconds for a case")
    parser.add_argument("--time-limit", type=float, help="seconds after which the unfinished cases are left out")
    parser.add_argument("--results", type=Path, help="a JSON file to write, after each case")
    options = parser.parse_args()
    load_cases(options.families)
    results = Results(options.results)
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor() as pool:
        if Path(options.original).is_file():
            results.add("original", json.loads(Path(options.original).read_text())["original"])
            measure_all(None, options.jobs, lock.name, options, results)
        else:
            share = options.our_jobs or max(1, options.jobs // 3)  # The original takes longer to compile.
            pending = pool.submit(measure_all, None, share, lock.name, options, results)
            measure_all(options.original, max(1, options.jobs - share), lock.name, options, results)
            pending.result()
    gpu, ours, theirs = results.found.values()
    report(ours, theirs)
    print(f"{len(ours.keys() & theirs.keys())} cases on {gpu}")


if __name__ == "__main__":
    main()
