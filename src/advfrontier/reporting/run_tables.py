"""The tables that describe one run, its verdict, and what `check` found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from advfrontier.config.quantities import Radius
from advfrontier.metrics.curves import Curve
from advfrontier.metrics.statistics import clopper_pearson
from advfrontier.reporting.table import Cell, Column, Table, duration
from advfrontier.runs.findings import Finding, inconclusive, messages, warning
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.run import Run, near_chance
from advfrontier.runs.table import Status
from advfrontier.runs.verdict import ALL_CHALLENGERS, CHECKS, Indicator

UPPER_BOUNDS = "Distances and robust accuracies are upper bounds, not certificates."


def effort(run: Run) -> str:
    manifest = run.manifest
    return (
        f"{manifest.data.samples:,} samples; {manifest.settings.ensemble} with a budget of "
        f"{manifest.budget:,} queries for each sample and norm"
    )


def setting(manifest: Manifest) -> list[str]:
    steps = [f"Preprocessing: {'; '.join(manifest.preprocessing)}."] if manifest.preprocessing else []
    return [f"Domain: {manifest.data.domain.describe()}. A success: {manifest.data.goal.describe()}.", *steps]


def share(count: int, samples: int) -> str:
    low, high = clopper_pearson(count, samples)
    return f"{count / samples:.1%} [{low:.1%}, {high:.1%}]"


def by_norm(run: Run) -> Table:
    columns = [
        ("median distance", ".4g"),
        ("broken", ","),
        ("unbroken", ","),
        ("mean queries", ",.0f"),
        ("time", "s"),
    ]
    has_median = run.correct.any() and not run.manifest.settings.fixed_radius
    rows: list[list[Cell]] = [
        [
            norm,
            float(np.median(run.robust_distances(norm)[run.correct])) if has_median else math.nan,
            int(np.sum(run.column(norm, "status") == Status.BROKEN)),
            int(np.sum(run.column(norm, "status") == Status.UNBROKEN)),
            run.mean_queries(norm),
            duration(run.table(norm).seconds),
        ]
        for norm in run.norms
    ]
    return Table("summary", "", [Column("norm"), *(Column(*column) for column in columns)], rows)


def by_radius(run: Run, radii: Sequence[Radius]) -> Table:
    """Without radii, at the run's focus."""
    focus = run.manifest.settings.focus or {}
    radii = radii or [Radius(value, f"{value:.4g}", norm) for norm, value in focus.items()]
    rows = [
        [
            norm,
            radius.text,
            share(Curve.of_run(run, norm).robust_count(radius.value), run.manifest.data.samples),
        ]
        for norm in run.norms
        for radius in radii
        if radius.applies_to(norm)
    ]
    return Table("radii", "", [Column("norm"), Column("eps", "s"), Column("robust accuracy", "s")], rows)


_NOTE = "Rates are shares of the samples searched. A gain is how much a challenger took off the result."


def verdict_line(verdict: str) -> str:
    meaning = (
        "every check for a failed attack passed" if verdict == "trusted" else "do not rely on these numbers"
    )
    return f"Verdict: {verdict} ({meaning})."


def gain_lines(run: Run) -> list[str]:
    """What the challengers took off the results in each norm, to stand beside the verdict."""
    lines = []
    for norm in run.norms:
        if (gain := run.indicators(norm).get(ALL_CHALLENGERS)) and gain.interval:
            low, high = (f"{100 * end:.1f}" for end in gain.interval)
            what = " points off robust accuracy" if run.focus(norm) is not None else "% off the distances"
            lines.append(
                f"{norm}: the challengers took {100 * gain.value:.1f}{what} (95% interval {low} to {high}; "
                f"{gain.samples} samples tried)."
            )
    return lines


def _outcome(indicator: Indicator) -> str:
    return "shown" if indicator.limit is None else "FAILED" if indicator.fires else "passed"


def checks_table(run: Run, norm: str, name: str | None = None) -> Table:
    found = run.indicators(norm)
    rows: list[list[Cell]] = [
        [CHECKS[check].title, one.value, one.limit, one.samples, _outcome(one)]
        for check, one in found.items()
    ]
    if (review := run.reviews.get(norm)) and review.diagnosis:
        rows += [
            [one.title, None, None, None, "not applicable"] for key, one in CHECKS.items() if key not in found
        ]
    columns = [Column("check"), Column("value", ".3f"), Column("limit", ".3g"), Column("samples", ",")]
    title = f"Checks on {run.manifest.model.name} in {norm}"
    return Table(name or f"checks-{norm}", title, [*columns, Column("outcome")], rows, _NOTE)


def verdict_json(run: Run) -> dict[str, Any]:
    return {
        "model": run.manifest.model.name,
        "verdict": run.verdict(),
        "findings": [
            {"check": one.check, "norm": one.norm} | one.model_dump() for one in inconclusive(run.findings())
        ],
        "repairs": list(run.manifest.model.repairs),
        "remedies": {norm: review.remedies for norm, review in run.reviews.items()},
        "checks": {
            norm: {
                check: one.model_dump() | {"outcome": _outcome(one)}
                for check, one in run.indicators(norm).items()
            }
            for norm in run.norms
        },
        "warnings": messages(run.findings()),
    }


@dataclass(frozen=True)
class Understanding:
    manifest: Manifest
    output: str
    gradients: bool
    correct: int
    classified: int
    seconds: float

    @property
    def findings(self) -> list[Finding]:
        chance = near_chance(self.correct, self.classified, self.manifest.model.classes)
        return self.manifest.findings() + ([warning(chance)] if chance else [])

    def as_json(self) -> dict[str, Any]:
        manifest, data = self.manifest, self.manifest.data
        return {
            "model": manifest.model.name,
            "samples": data.samples,
            "shape": list(data.shape),
            "domain": data.domain.describe(),
            "preprocessing": list(manifest.preprocessing),
            "classes": manifest.model.classes,
            "output": self.output,
            "gradients": self.gradients,
            "random": manifest.model.draws > 1,
            "repairs": list(manifest.model.repairs),
            "success": data.goal.describe(),
            "clean_accuracy": self.correct / self.classified,
            "search": manifest.settings.ensemble,
            "budget": manifest.budget,
            "norms": list(manifest.settings.norms),
            "estimated_seconds": self.seconds,
            "warnings": messages(self.findings),
        }

    def table(self) -> Table:
        found = self.as_json()
        rows = {
            "data": f"{found['samples']:,} samples of shape {self.manifest.data.shape}",
            "domain": found["domain"],
            "preprocessing": "; ".join(found["preprocessing"]) or "none",
            "output": self.output + f", for {found['classes']} classes" * (self.output != "labels"),
            "gradients": "yes" if self.gradients else "no",
            "randomness": "yes" if found["random"] else "none: repeated passes and other batch sizes agree",
            "clean accuracy": f"{share(self.correct, self.classified)} on the first {self.classified:,}",
            "a success": found["success"],
            "search": f"{found['search']}, {found['budget']:,} queries in {', '.join(found['norms'])}",
            "time": f"about {duration(self.seconds)}",
        }
        return Table("check", found["model"], [Column("what"), Column("understood as")], list(rows.items()))
