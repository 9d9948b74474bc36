"""A run's verdict and its checks, as a sentence, a table and JSON."""

from dataclasses import asdict
from typing import Any

from advfrontier.report.table import Cell, Column, Table
from advfrontier.run import Run
from advfrontier.runs.review import Indicator
from advfrontier.verdict import ALL_CHALLENGERS, CHECKS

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
        "findings": list(map(asdict, run.findings())),
        "repairs": list(run.manifest.model.repairs),
        "remedies": {norm: review.remedies for norm, review in run.reviews.items()},
        "checks": {
            norm: {
                check: one.model_dump() | {"outcome": _outcome(one)}
                for check, one in run.indicators(norm).items()
            }
            for norm in run.norms
        },
        "warnings": run.faults() + run.cautions(),
    }
