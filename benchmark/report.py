"""Turn measurements into Markdown tables and a plot."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    family: str
    name: str
    baseline: str
    flops: float
    kernel_ms: list[float]
    """The median of each round."""
    baseline_ms: list[float]

    @property
    def speed(self) -> float:
        """The baseline's time over the kernel's."""
        return statistics.median(self.baseline_ms) / statistics.median(self.kernel_ms)

    @property
    def spread(self) -> tuple[float, float]:
        ratios = [base / own for base, own in zip(self.baseline_ms, self.kernel_ms, strict=True)]
        return min(ratios), max(ratios)


@dataclass(frozen=True)
class Run:
    card: str
    ours: list[Result]
    original: list[Result]
    left_out: list[str]
    """A line for each workload that a compiler failed at."""

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> Run:
        saved = json.loads(path.read_text())
        return cls(**saved | {side: [Result(**row) for row in saved[side]] for side in ("ours", "original")})


def by_family(results: list[Result]) -> dict[str, list[Result]]:
    families = dict.fromkeys(result.family for result in results)
    return {family: [result for result in results if result.family == family] for family in families}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]) + "\n"


def _figures(results: list[Result]) -> list[str]:
    speeds = [result.speed for result in results]
    if not speeds:
        return ["0", "", ""]
    return [str(len(speeds)), f"{statistics.geometric_mean(speeds):.3f}", f"{min(speeds):.3f}"]


def _summary(run: Run) -> str:
    header, rows, theirs = ["Workloads", "Baseline", "Cases", "Geometric mean", "Lowest"], [], by_family(run.original)
    if theirs:
        header += ["The original's cases", "Its geometric mean", "Its lowest"]
    for family, ours in by_family(run.ours).items():
        rows.append([family, ours[0].baseline, *_figures(ours), *_figures(theirs.get(family, []))][: len(header)])
    return table(header, rows)


def _cases(ours: list[Result], original: list[Result]) -> str:
    first, theirs = ours[0], {(result.family, result.name): f"{result.speed:.3f}" for result in original}
    columns = {
        first.family: [row.name for row in ours],
        f"{first.baseline} ms": [f"{statistics.median(row.baseline_ms):.4f}" for row in ours],
        "Ours ms": [f"{statistics.median(row.kernel_ms):.4f}" for row in ours],
        "Speed": [f"{row.speed:.3f}" for row in ours],
        "Spread": ["{:.2f} to {:.2f}".format(*row.spread) for row in ours],
    }
    if first.flops:
        columns["TFLOP/s"] = [f"{row.flops / statistics.median(row.kernel_ms) / 1e9:.0f}" for row in ours]
    if theirs:
        columns["The original's speed"] = [theirs.get((row.family, row.name), "") for row in ours]
    return table(list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)])


def kernel_tables(run: Run) -> str:
    details = [_cases(ours, run.original) for ours in by_family(run.ours).values()]
    return "\n".join([_summary(run), *details, *(f"Left out: {line}" for line in run.left_out)])


def plot(run: Run, path: Path) -> None:
    """A row for each family, with a dot for each case and compiler."""
    from matplotlib.figure import Figure

    baselines = {result.family: result.baseline for result in [*run.ours, *run.original]}
    places = {family: place for place, family in enumerate(baselines)}
    figure = Figure(figsize=(8, 1.1 + 0.28 * len(places)), layout="constrained")
    axes, gap = figure.subplots(), 0.16 if run.original else 0
    for results, shift, marker, label in (
        (run.ours, -gap, "o", "This compiler"),
        (run.original, gap, "D", "The original"),
    ):
        if results:
            speeds, heights = [row.speed for row in results], [places[row.family] + shift for row in results]
            axes.plot(speeds, heights, marker, markersize=4.5, alpha=0.65, label=label)
    labels = [family if name in family else f"{family} ({name})" for family, name in baselines.items()]
    axes.set_yticks(range(len(places)), labels, fontsize=8)
    axes.set_ylim(len(places), -1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.axvline(1, color="black", linewidth=0.8, label="The baseline")
    axes.grid(alpha=0.25)
    axes.set_xlabel(f"Speed relative to the baseline, on one {run.card}")
    figure.legend(loc="outside upper right", ncols=3, fontsize=8, frameon=False)
    figure.savefig(path, dpi=100)
