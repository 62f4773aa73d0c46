"""Timing several contenders side by side on one GPU."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

_FLUSH_BYTES = 256 << 20


@dataclass(frozen=True)
class Timing:
    rounds: list[list[float]]
    """Milliseconds of every launch, round by round."""

    @property
    def samples(self) -> list[float]:
        return [sample for samples in self.rounds for sample in samples]

    @property
    def medians(self) -> list[float]:
        return [statistics.median(samples) for samples in self.rounds]

    @property
    def median(self) -> float:
        return statistics.median(self.medians)


def _time_launches(run: Callable[[], object], count: int, flush: torch.Tensor) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    for start, end in events:
        flush.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    round_ms: float = 15.0,
    flush_bytes: int = _FLUSH_BYTES,
) -> dict[str, Timing]:
    """Time each launch with CUDA events after flushing L2.

    Contenders take turns of about `round_ms`, in an order that rotates, because a power-limited
    GPU's clock drifts with what ran before.
    """
    flush = torch.empty(flush_bytes, dtype=torch.uint8, device="cuda")
    names = list(contenders)
    estimates = {name: min(_time_launches(contenders[name], 3, flush)) for name in names}
    counts = {name: max(3, min(60, round(round_ms / (estimates[name] + 0.1)))) for name in names}
    timings = {name: Timing([]) for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            timings[name].rounds.append(_time_launches(contenders[name], counts[name], flush))
    return timings
