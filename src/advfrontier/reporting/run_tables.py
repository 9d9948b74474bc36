"""The tables that describe one run and its verdict."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np

from advfrontier.config.quantities import Radius
from advfrontier.metrics.curves import Curve
from advfrontier.metrics.statistics import share
from advfrontier.reporting.table import Rows, Table, columns, duration, printable, with_interval
from advfrontier.runs.certificates import EXACT_TREES
from advfrontier.runs.findings import Finding, facts_in, inconclusive, messages, warnings_in
from advfrontier.runs.manifest import Manifest
from advfrontier.runs.run import Run
from advfrontier.runs.table import Status
from advfrontier.runs.verdict import ALL_CHALLENGERS, CHECKS

UPPER_BOUNDS = "Distances and robust accuracies are upper bounds, not certificates."

_BRACKETS = "Each sample's least distance lies between its certified radius and the distance found."
_NOTE = "Rates are shares of the samples searched. A gain is how much a challenger took off the result."


def setting(manifest: Manifest) -> list[str]:
    steps = [f"Preprocessing: {'; '.join(manifest.preprocessing)}."] if manifest.preprocessing else []
    for name, threat in manifest.settings.threats.items():
        unit = f" Its distances are strengths, in this unit: {threat.unit}." if threat.unit else ""
        steps.append(f"Threat {name}: {threat.description}, searched at the {threat.tier} tier.{unit}")
    scope = f"Domain: {manifest.data.domain.describe()}. A success: {manifest.data.goal.describe()}."
    if attacked := manifest.attacked_class:
        scope += f" Only class {attacked} is attacked, so robust accuracy is its recall under attack."
    return [scope, *steps]


def summary(run: Run, radii: Sequence[Radius]) -> list[str | Table]:
    """The figures of a run, as the terminal and a notebook show them."""
    manifest, samples = run.manifest, run.manifest.data.samples
    overhead = ", ".join(f"{purpose} {passes:,}" for purpose, passes in run.overhead.items())
    effort = manifest.effort if manifest.by_need else f"a budget of {manifest.effort}"
    return [
        f"{samples:,} samples; {manifest.settings.ensemble} with {effort} for each sample and norm",
        *setting(manifest),
        *_clean_lines(run),
        "",
        *(table for table in (by_norm(run), by_radius(run, radii)) if table.rows),
        f"Overhead, outside the budget: {sum(run.overhead.values()):,} passes ({overhead}).",
        "Brackets hold 95% intervals. Medians and queries are of the correctly classified samples.",
        _BRACKETS if _proves(run) else UPPER_BOUNDS,
    ]


def _clean_lines(run: Run) -> list[str]:
    manifest, own = run.manifest, with_interval(share(int(run.correct.sum()), run.manifest.data.samples))
    if (counts := manifest.all_classes) is None:
        return [f"Clean accuracy: {own}"]
    accuracy = with_interval(share(counts.correct, counts.samples))
    return [
        f"Clean accuracy: {accuracy}, on {counts.samples:,} samples of all classes",
        f"Clean recall of class {manifest.attacked_class}: {own}",
    ]


def by_norm(run: Run) -> Table:
    rows: Rows = []
    for norm in run.norms:
        table, median = run.table(norm), _median_distance(run, norm)
        counts = [int(np.sum(table.columns["status"] == one)) for one in (Status.BROKEN, Status.UNBROKEN)]
        certified = [_median_certified(run, norm)] if _proves(run) else []
        rows.append([norm, median, *certified, *counts, run.mean_queries(norm), duration(table.seconds)])
    headings = columns("norm", "median distance:.4g", *(["median certified:.4g"] if _proves(run) else []))
    headings += columns("broken:,", "unbroken:,", "mean queries:,.0f", "time:s")
    return Table("summary", "", headings, rows)


def _proves(run: Run) -> bool:
    return run.manifest.settings.ensemble == EXACT_TREES


def _median_certified(run: Run, norm: str) -> float | None:
    if not run.correct.any() or norm in run.threats or run.focus(norm) is not None:
        return None
    return float(np.median(np.nan_to_num(run.certified(norm)[run.correct], posinf=np.inf)))


def _median_distance(run: Run, norm: str) -> float | str | None:
    if not run.correct.any() or run.at_one_radius(norm):
        return None
    median = float(np.median(np.where(run.finished(norm), run.column(norm, "distance"), 0.0)[run.correct]))
    return "beyond the limit" if median > run.limit(norm) else median


def by_radius(run: Run, radii: Sequence[Radius]) -> Table:
    """Without radii, at the run's focus or a threat's limit. A radius that was not searched has no figure."""
    rows: Rows = []
    for norm in run.norms:
        curve, focus = Curve.of_run(run, norm), run.focus(norm)
        asked = [(radius.value, radius.text) for radius in radii if radius.applies_to(norm)]
        usual = curve.limit if norm in run.threats else focus
        for value, text in asked or ([] if usual is None else [(usual, f"{usual:.4g}")]):
            accuracy = share(curve.robust_count(value), len(curve.distances))
            is_searched = value <= curve.limit and (focus is None or value in (0, focus))
            rows.append([norm, text, accuracy if is_searched else "not searched"])
    measure = "recall under attack" if run.manifest.attacked_class else "robust accuracy"
    return Table("radii", "", columns("norm", "eps:s", f"{measure}:s"), rows)


def verdict_line(verdict: str) -> str:
    if verdict == "trusted":
        return "Verdict: trusted (every check for a failed attack passed)."
    return f"Verdict: {verdict} (do not rely on these numbers)."


def notebook_html(parts: Sequence[Any], findings: Sequence[Finding], verdict: str | None) -> str:
    """Lines of text, tables and figures, below the findings and the verdict."""
    lines = [f"{one.severity.title()}: {one}" for one in inconclusive(findings) + warnings_in(findings)]
    lines += [verdict_line(verdict)] if verdict else []
    parts = [*lines, *parts, *facts_in(findings)]
    shown = (f"<p>{html.escape(printable(p))}</p>" if isinstance(p, str) else p.as_html() for p in parts)
    # MathJax would otherwise typeset a name with dollar signs in it.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(shown)}</div>'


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


def checks_table(run: Run, norm: str) -> Table:
    found, review = run.indicators(norm), run.reviews.get(norm)
    rows: Rows = []
    for key, one in found.items():
        rows.append([CHECKS[key].title, one.value, one.limit, one.samples, one.outcome])
    if review and review.diagnosis:
        rows += [[CHECKS[k].title, None, None, None, "not applicable"] for k in CHECKS if k not in found]
    headings = columns("check", "value:.3f", "limit:.3g", "samples:,", "outcome")
    return Table(f"checks-{norm}", f"Checks on {run.manifest.model.name} in {norm}", headings, rows, _NOTE)


def verdict_json(run: Run) -> dict[str, Any]:
    def checks(norm: str) -> dict[str, Any]:
        return {key: one.model_dump() | {"outcome": one.outcome} for key, one in run.indicators(norm).items()}

    found = run.findings()
    failed = [{"check": one.check, "norm": one.norm} | one.model_dump() for one in inconclusive(found)]
    return {
        "model": run.manifest.model.name,
        "verdict": run.verdict(),
        "findings": failed,
        "repairs": list(run.manifest.model.repairs),
        "remedies": {norm: review.remedies for norm, review in run.reviews.items()},
        "checks": {norm: checks(norm) for norm in run.norms},
        "warnings": messages(found),
        "facts": facts_in(found),
    }
