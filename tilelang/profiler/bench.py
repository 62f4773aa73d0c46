"""Timing a function on the GPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilelang.errors import ToolchainError, warn

_SUMMARIES: dict[str, Any] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
    "all": list,
}
_MOST_RUNS = 10_000
Timer = Callable[[int], list[float]]
"""Runs the function so many times, and gives each run's milliseconds."""


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    backend: str = "event",
    return_mode: str = "mean",
    device: Any = None,
    cache_size: int = 256,
    fast_flush: bool = True,
) -> Any:
    """The milliseconds that `fn()` takes, with the L2 cache flushed before each run.

    `warmup` and `rep` are milliseconds to spend, unless `_n_warmup` and `_n_repeat` give counts.
    `backend` is "event" (CUDA events around each call), "cudagraph" (the same around a replay, without the
    host's share) or "cupti" (the sum of the kernels' own times). The result is the "mean", "median", "min",
    "max" or "all" of the runs, or their `quantiles`. The flush writes `cache_size` MiB; `fast_flush` has no effect.

    Without a GPU, or with `device="cpu"`, this gives wall-clock time and warns that it is the simulator's.
    """
    if backend not in ("event", "cudagraph", "cupti") or return_mode not in _SUMMARIES:
        raise ValueError(
            f"backend must be event, cudagraph or cupti, and return_mode one of {', '.join(_SUMMARIES)}; "
            f"got {backend!r} and {return_mode!r}"
        )
    if not torch.cuda.is_available() or str(device) == "cpu":
        warn("This is the CPU simulator's time. It says nothing about speed on a GPU.", None)
        times = _measure(_wall_clock(fn), _wall_clock(fn), warmup, rep, _n_warmup, _n_repeat)
    else:
        with torch.cuda.device(device):
            fn()
            # A complex fill has a kernel of its own, by whose name the CUPTI mode finds the flushes.
            scratch = torch.empty(max(cache_size * 2**20 // 8, 1), dtype=torch.complex64, device="cuda")
            run = _captured(fn) if backend == "cudagraph" else fn
            events = _events(run, scratch)
            timer = _cupti(run, scratch) if backend == "cupti" else events
            times = _measure(events, timer, warmup, rep, _n_warmup, _n_repeat)
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values


def _measure(warm: Timer, timer: Timer, warmup: float, rep: float, warmups: int, repeats: int) -> list[float]:
    warm(1)
    start = time.perf_counter()
    warm(3)
    each = max((time.perf_counter() - start) * 1e3 / 3, 1e-3)
    warm(warmups or min(int(warmup / each), _MOST_RUNS))
    return timer(repeats or min(max(int(rep / each), 1), _MOST_RUNS))


def _wall_clock(fn: Callable[[], Any]) -> Timer:
    def once() -> float:
        start = time.perf_counter()
        fn()
        return (time.perf_counter() - start) * 1e3

    return lambda count: [once() for _ in range(count)]


def _events(fn: Callable[[], Any], scratch: torch.Tensor) -> Timer:
    def run(count: int) -> list[float]:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in pairs:
            scratch.fill_(1)
            start.record()
            fn()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in pairs]

    return run


def _captured(fn: Callable[[], Any]) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn()
    return graph.replay


def _cupti(fn: Callable[[], Any], scratch: torch.Tensor) -> Timer:
    def run(count: int) -> list[float]:
        # There is one cycle, so `acc_events` only spares the user a warning.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
            for _ in range(count):
                scratch.fill_(1)
                # Otherwise a dependent launch starts during the flush, and its wait counts as its time.
                torch.cuda.synchronize()
                fn()
            torch.cuda.synchronize()
        on_gpu = (event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA)
        times: list[float] = []
        for event in sorted(on_gpu, key=lambda event: event.time_range.start):
            if "FillFunctor<c10::complex<float>" in event.name:
                times.append(0.0)
            elif times:
                times[-1] += event.time_range.elapsed_us() / 1e3
        if not times:
            raise ToolchainError('CUPTI recorded no kernels on this machine. Use backend="cudagraph".')
        return times

    return run
