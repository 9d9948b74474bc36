"""The summary of a run, for a terminal."""

import math
from collections.abc import Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from advfrontier.metrics.curves import wilson_interval
from advfrontier.report.radii import Radius
from advfrontier.report.text import duration, printable
from advfrontier.result import Run
from advfrontier.runs.status import Status


def print_summary(run: Run, radii: Sequence[Radius]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    manifest, samples = run.manifest, run.manifest.data.samples
    correct = int(run.correct.sum())
    console.print(printable(manifest.model.name), style="bold")
    console.print(
        f"{samples:,} samples; {printable(manifest.settings.ensemble)} with a budget of {manifest.budget:,} "
        "queries for each sample and norm"
    )
    console.print(f"Clean accuracy: {_share(correct, samples)}\n")
    console.print(_by_norm(run))
    if radii:
        console.print()
        console.print(_by_radius(run, radii))
    overhead = ", ".join(f"{purpose} {passes:,}" for purpose, passes in run.overhead.items())
    console.print(f"\nOverhead, outside the budget: {sum(run.overhead.values()):,} passes ({overhead}).")
    console.print("Brackets hold 95% intervals. Medians and queries are of the correctly classified samples.")
    console.print("Distances and robust accuracies are upper bounds, not certificates.")

    features = math.prod(manifest.data.shape)
    too_wide = [r.caution(norm, features) for norm in run.norms for r in radii if r.applies_to(norm)]
    for caution in filter(None, [*run.cautions(), *too_wide]):
        console.print(f"Warning: {printable(caution)}", style="yellow")
    for fault in run.faults():
        console.print(f"Inconclusive: {fault}", style="red")


def _share(count: int, samples: int) -> str:
    low, high = wilson_interval(count, samples)
    return f"{count / samples:.1%} [{low:.1%}, {high:.1%}]"


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(first)
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _by_norm(run: Run) -> Table:
    table = _table("norm", "median distance", "broken", "unbroken", "mean queries", "time")
    for norm in run.norms:
        status = run.column(norm, "status")
        distances = np.where(run.finished(norm), run.column(norm, "distance"), 0)[run.correct]
        table.add_row(
            norm,
            f"{np.median(distances):.4g}" if len(distances) else "-",
            f"{np.sum(status == Status.BROKEN):,}",
            f"{np.sum(status == Status.UNBROKEN):,}",
            f"{run.column(norm, 'queries').sum() / max(len(distances), 1):,.0f}",
            duration(run.table(norm).seconds),
        )
    return table


def _by_radius(run: Run, radii: Sequence[Radius]) -> Table:
    table = _table("norm", "eps", "robust accuracy")
    for norm in run.norms:
        curve = run.curve(norm)
        for radius in (radius for radius in radii if radius.applies_to(norm)):
            table.add_row(norm, radius.text, _share(curve.robust_count(radius.value), len(curve.distances)))
    return table
