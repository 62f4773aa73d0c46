"""What the autotuner shows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

_ROWS = 10


def progress(items: Iterable[Any], total: int, title: str, is_quiet: bool) -> Iterable[Any]:
    try:
        from tqdm.auto import tqdm
    except ImportError:  # An offline install without dependencies can still tune.
        return items
    # With None, the bar shows only on a terminal or in a notebook.
    return tqdm(items, title, total, leave=False, disable=is_quiet or None, unit="config")


def _spelled(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in config.items())


def table(
    name: str,
    configs: Sequence[Mapping[str, Any]],
    outcomes: Mapping[int, Any],
    winner: int,
    reference: float | None,
    device: torch.device,
) -> str:
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU simulator (not GPU times)"
    failed = sorted(number for number, outcome in outcomes.items() if isinstance(outcome, str))
    timed = sorted(outcomes.keys() - set(failed), key=lambda number: (number != winner, outcomes[number]))
    lines = [
        f"Tuned {name} on {place}: {len(timed)} of {len(configs)} configurations work.",
        f"{'ms':>12}  configuration",
    ]
    lines += [f"{outcomes[n]:12.4f}  {_spelled(configs[n])}{'  <- chosen' * (n == winner)}" for n in timed[:_ROWS]]
    lines += [f"{'':12}  and {len(timed) - _ROWS} slower"] * (len(timed) > _ROWS)
    lines += [] if reference is None else [f"{reference:12.4f}  the reference"]
    lines += [f"{'failed':>12}  {_spelled(configs[n])}: {outcomes[n].splitlines()[0]}" for n in failed[:_ROWS]]
    lines += [f"{'':12}  and {len(failed) - _ROWS} more failures"] * (len(failed) > _ROWS)
    return "\n".join(lines)


def failures(name: str, configs: Sequence[Mapping[str, Any]], outcomes: Mapping[int, Any]) -> str:
    reasons = [f"{_spelled(configs[number])}: {outcomes[number]}" for number in sorted(outcomes)[:_ROWS]]
    return "\n".join([f"None of the {len(configs)} configurations of `{name}` works.", *reasons])
