"""Certificates in a terminal: the band between them and the attack, or a smoothed classifier's radii."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from advfrontier.config.quantities import Radius
from advfrontier.metrics.curves import Curve, Floats
from advfrontier.reporting.run_tables import setting, share
from advfrontier.reporting.table import Cell, Column, Table, printable, too_wide
from advfrontier.reporting.terminal import print_tables, print_warnings
from advfrontier.runs.certificates import Smoothed, method_column
from advfrontier.runs.findings import inconclusive, messages, warning, warnings_in
from advfrontier.runs.manifest import GoalSpec
from advfrontier.runs.run import Run

_CLOSED = 0.01


@dataclass(frozen=True)
class Band:
    """The first `count` samples of a run, in one norm."""

    run: Run
    norm: str
    count: int

    @property
    def certified(self) -> Floats:
        return np.nan_to_num(self.run.certified(self.norm)[: self.count])

    @property
    def attacked(self) -> Floats:
        return self.run.robust_distances(self.norm)[: self.count]

    def summary(self) -> list[Cell]:
        correct = self.run.correct[: self.count]
        certified, attacked = self.certified[correct], self.attacked[correct]
        finished = self.run.finished(self.norm)[: self.count][correct]
        widths = 1 - certified[finished] / attacked[finished]
        widest = float(widths.max()) if len(widths) else math.nan
        closed = f"{np.sum((widths >= 0) & (widths <= _CLOSED)):,} of {len(certified):,}"
        return [self.norm, _median(certified), _median(attacked), _median(widths), widest, closed]

    def accuracies(self, radius: Radius) -> list[Cell]:
        sides = (_accuracy(radii, radius) for radii in (self.certified, self.attacked))
        return [self.norm, radius.text, *sides]

    def time_outs(self) -> list[str]:
        limits = method_column(self.run.folder, self.run.manifest, self.norm, "milp", "time_limit")
        count = np.sum(np.isfinite(limits[: self.count]) & (limits[: self.count] > 0))
        return [
            f"{self.norm}: milp did not finish on {count} samples, which keep what was proved. A larger "
            "--time-limit tries them again."
        ] * bool(count)


def print_bands(bands: Sequence[Band], radii: Sequence[Radius], method: str) -> list[str]:
    """Returns the contradictions between certificates and attacks."""
    run, count, norms = bands[0].run, bands[0].count, [band.norm for band in bands]
    manifest, goal = run.manifest, run.manifest.data.goal
    _print_heading(
        manifest.model.name, count, manifest.data.samples, [f"Method: {method}.", *setting(manifest)]
    )
    columns = [
        Column("norm"),
        *(Column(heading, ".4g") for heading in ("median certified", "median distance")),
        *(Column(heading, ".2%") for heading in ("median band", "widest band")),
        Column(f"within {_CLOSED:.0%}", "s"),
    ]
    note = (
        "The truth lies between each certified radius and the attack's distance. The band is their "
        "difference, as a share of the distance. All are of the correct samples, by the best method so far."
    )
    rows = [band.accuracies(radius) for band in bands for radius in radii if radius.applies_to(band.norm)]
    print_tables(
        [Table("band", "", columns, [band.summary() for band in bands], note), *_by_radius(rows, "attacked")]
    )
    findings = run.findings(norms)
    cautions = warnings_in(findings) + too_wide(radii, norms, manifest.data)
    cautions += [warning(text) for band in bands if method == "milp" for text in band.time_outs()]
    if goal != GoalSpec(own_labels=goal.own_labels):
        cautions.append(
            warning("The certificates rule out any misclassification, which is more than this goal needs.")
        )
    contradictions = [one for one in findings if one.check == "certificate"]
    others = [one for one in inconclusive(findings) if one.check != "certificate"]
    print_warnings(
        [*cautions, *(warning(f"The attack's side is in doubt. {one}") for one in others), *contradictions]
    )
    return messages(contradictions)


def print_smoothed(smoothed: Smoothed, norms: Sequence[str], count: int, radii: Sequence[Radius]) -> None:
    settings, statuses = smoothed.settings, smoothed.statuses[:count]
    _print_heading(f"{settings.model.name}, smoothed", count, settings.data.samples, [settings.describe()])
    kinds = ("certified", "abstained", "misclassified")
    columns = [
        Column("norm"),
        Column("median certified", ".4g"),
        Column("cap", ".4g"),
        *(Column(kind, ",") for kind in kinds),
    ]
    certified = {norm: np.nan_to_num(smoothed.radii(norm)[:count]) for norm in norms}
    counts = [int(np.sum(statuses == kind)) for kind in kinds]
    summary: list[list[Cell]] = [
        [norm, _median(certified[norm][statuses == "certified"]), settings.cap(norm), *counts]
        for norm in norms
    ]
    asked = [(norm, radius) for norm in norms for radius in radii if radius.applies_to(norm)]
    rows: list[list[Cell]] = [
        [norm, radius.text, _accuracy(certified[norm], radius)] for norm, radius in asked
    ]
    note = "The median is of the certified samples. The cap is the radius when every draw agrees."
    print_tables([Table("smoothed", "", columns, summary, note), *_by_radius(rows)])
    beyond = [
        f"eps {radius.text} is beyond the cap of {settings.cap(norm):.4g} in {norm}, so no sample can be "
        "certified there. Raise --sigma or --draws."
        for norm, radius in asked
        if radius.value >= settings.cap(norm)
    ]
    print_warnings(list(map(warning, beyond)))


def _print_heading(name: str, count: int, samples: int, lines: list[str]) -> None:
    which = f"{count:,} samples" if count == samples else f"the first {count:,} of {samples:,} samples"
    print("\n".join(map(printable, [f"{name}: {which}", *lines, ""])))


def _by_radius(rows: list[list[Cell]], *others: str) -> list[Table]:
    columns = [
        Column("norm"),
        Column("eps", "s"),
        *(Column(f"{side} accuracy", "s") for side in ("certified", *others)),
    ]
    return [Table("radii", "", columns, rows, "Brackets hold 95% intervals.")] * bool(rows)


def _accuracy(radii: Floats, radius: Radius) -> str:
    return share(Curve(np.sort(radii)).robust_count(radius.value), len(radii))


def _median(values: Floats) -> float:
    return float(np.median(values)) if len(values) else math.nan
