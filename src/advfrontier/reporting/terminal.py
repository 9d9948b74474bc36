"""Results in a terminal: a run's summary, its certificates, tables and findings."""

import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from advfrontier.config.quantities import Radius
from advfrontier.metrics.band import Band, aims
from advfrontier.metrics.curves import Curve, Floats
from advfrontier.metrics.statistics import share
from advfrontier.reporting.run_tables import gain_lines, setting, summary, verdict_line
from advfrontier.reporting.table import Rows, Table, columns, printable, too_wide
from advfrontier.runs.certificates import OPTIMISED, Smoothed, method_column
from advfrontier.runs.findings import Finding, fact, facts_in, inconclusive, warning, warnings_in
from advfrontier.runs.manifest import GoalSpec
from advfrontier.runs.run import Run

if TYPE_CHECKING:  # rich is imported on demand, so that a search does not wait for it
    from rich.console import Console

_CLOSED = 0.01
_UNLIMITED = 10_000
_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}


def print_summary(run: Run, radii: Sequence[Radius], console: "Console | None" = None) -> None:
    console = console or plain_console()
    console.print(printable(run.manifest.model.name), style="bold")
    print_tables(summary(run, radii), console)
    findings = run.findings() + too_wide(radii, run.norms, run.manifest.data)
    print_warnings(findings, run.verdict(), console)
    print_tables(gain_lines(run), console)


def summary_text(run: Run, radii: Sequence[Radius]) -> str:
    from rich.console import Console

    text = io.StringIO()
    console = Console(file=text, width=_UNLIMITED, color_system=None, force_jupyter=False, **_PLAIN)
    print_summary(run, radii, console)
    return text.getvalue().rstrip()


def print_tables(parts: Sequence[Table | str], console: "Console | None" = None) -> None:
    """Tables, and lines of text among them. A note that tables share is printed after the last of them."""
    import rich.box
    import rich.table

    console = console or plain_console()
    last_with = {part.note: part for part in parts if isinstance(part, Table)}
    for part in parts:
        if isinstance(part, str):
            console.print(printable(part))
            continue
        shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        headings, *body = part.texts()
        for heading, column in zip(headings, part.columns, strict=True):
            shown.add_column(heading, justify="right" if column.number else "left", overflow="fold")
        for row in body:
            shown.add_row(*row)
        if part.title:
            console.print(printable(part.title), style="bold")
        console.print(shown)
        if part.note and last_with[part.note] is part:
            console.print(f"\n{printable(part.note)}")
        console.print()


def print_warnings(found: Sequence[Finding], verdict: str | None = None, to: "Console | None" = None) -> None:
    console = to or plain_console()
    for text in facts_in(found):
        console.print(printable(text))
    for finding in warnings_in(found):
        console.print(f"Warning: {printable(str(finding))}", style="yellow")
    for finding in inconclusive(found):
        console.print(f"Inconclusive: {printable(str(finding))}", style="red")
    if verdict is not None:
        console.print(verdict_line(verdict), style="bold green" if verdict == "trusted" else "bold red")


def plain_console(stderr: bool = False) -> "Console":
    from rich.console import Console

    console = Console(stderr=stderr, **_PLAIN)
    if isinstance(console.file, io.TextIOWrapper):  # a log's encoding may lack a character of a name
        console.file.reconfigure(errors="backslashreplace")
    if not console.is_terminal:  # a log has no edge to fold at
        console.width = _UNLIMITED
    return console


def print_bands(
    run: Run, norms: Sequence[str], asked: list[int], radii: Sequence[Radius], method: str
) -> None:
    """The band between the certificates and the attack, on the samples that were `asked` for."""
    manifest, correct, rows = run.manifest, run.correct[asked], Rows()
    sides = {
        n: [np.nan_to_num(run.certified(n)[asked], posinf=np.inf), run.robust_distances(n)[asked]]
        for n in norms
    }
    for norm, (certified, attacked) in sides.items():
        done = correct & run.finished(norm)[asked]
        is_open = certified[done] != attacked[done]  # both may be infinite
        widths = 1 - np.divide(certified[done], attacked[done], np.ones(done.sum()), where=is_open)
        medians = map(_median, (certified[correct], attacked[correct], widths))
        closed = f"{np.sum((widths >= 0) & (widths <= _CLOSED)):,} of {correct.sum():,}"
        rows.append([norm, *medians, max(widths.tolist(), default=None), closed])
    headings = columns("norm", "median certified:.4g", "median distance:.4g")
    headings += columns("median band:.2%", "widest band:.2%", f"within {_CLOSED:.0%}:s")
    note = (
        "The truth lies between each certified radius and the attack's distance. The band is their "
        "difference, as a share of the distance. All are of the correct samples, by the best method so far."
    )
    heading = _heading(manifest.model.name, len(asked), manifest.data.samples)
    tables = [
        Table("band", "", headings, rows, note),
        *_by_radius({norm: sides[norm][0] for norm in norms}, radii, asked, run),
    ]
    print_tables([heading, f"Method: {method}.", *setting(manifest), "", *tables])
    print_warnings(
        [*_band_findings(run, norms, asked, radii, method), *too_wide(radii, norms, manifest.data)]
    )


def _band_findings(
    run: Run, norms: Sequence[str], asked: list[int], radii: Sequence[Radius], method: str
) -> Iterator[Finding]:
    """Only a contradiction makes the certificates inconclusive. A failed attack does not."""
    for one in run.findings(norms):
        is_on_attack = one.severity == "inconclusive" and one.check != "certificate"
        yield warning(f"The attack's side is unreliable. {one}") if is_on_attack else one
    for norm in norms:
        is_late = run.correct & ~np.isinf(method_column(run.folder, run.manifest, norm, method, "time_limit"))
        if method in OPTIMISED:
            band, own = Band.of_run(run, norm), [one.value for one in radii if one.applies_to(norm)]
            is_late &= ~np.isnan(aims(band.lower, band.upper, own))
        if late := np.sum(is_late[asked]):
            text = f"{method} did not finish on {late} of the samples, which keep what was proved."
            yield warning(f"{text} A larger --time-limit or --total-time tries them again.", norm)
    if (goal := run.manifest.data.goal) != GoalSpec(own_labels=goal.own_labels):
        yield fact("The certificates rule out any misclassification, which is more than this goal needs.")


def print_smoothed(
    smoothed: Smoothed, norms: Sequence[str], asked: list[int], radii: Sequence[Radius]
) -> None:
    settings, statuses = smoothed.settings, smoothed.statuses[asked]
    kinds = ("certified", "abstained", "misclassified")
    headings = columns("norm", "median certified:.4g", "cap:.4g", *(f"{kind}:," for kind in kinds))
    certified = {norm: np.nan_to_num(smoothed.radii(norm)[asked]) for norm in norms}
    counts = [int(np.sum(statuses == kind)) for kind in kinds]
    proved = statuses == "certified"
    rows: Rows = [[norm, _median(certified[norm][proved]), settings.cap(norm), *counts] for norm in norms]
    note = "The median is of the certified samples. The cap is the radius when every draw agrees."
    heading = _heading(f"{settings.model.name}, smoothed", len(asked), settings.data.samples)
    print_tables([heading, settings.describe(), "", Table("smoothed", "", headings, rows, note)])
    print_tables(_by_radius({norm: certified[norm] for norm in norms}, radii, asked))
    beyond = [
        f"eps {radius.text} is beyond the cap of {settings.cap(norm):.4g} in {norm}, so no sample can be "
        "certified there. Raise --sigma or --draws."
        for norm in norms
        for radius in radii
        if radius.applies_to(norm) and radius.value >= settings.cap(norm)
    ]
    print_warnings(list(map(warning, beyond)))


def _heading(name: str, count: int, samples: int) -> str:
    which = f"{count:,}" if count == samples else f"{count:,} of {samples:,}"
    return f"{name}: {which} samples"


def _by_radius(
    certified: dict[str, Floats], radii: Sequence[Radius], asked: list[int], run: Run | None = None
) -> list[Table]:
    """With a `run`, the accuracy under its attack stands beside the certified one."""
    rows: Rows = []
    for norm, proved in certified.items():
        band, own = (Band.of_run(run, norm), asked) if run else (Band.without_attack(proved), slice(None))
        for radius in (radius for radius in radii if radius.applies_to(norm)):
            count = int(band.certified(radius.value)[own].sum())
            row: list[Any] = [norm, radius.text, share(count, len(proved))]
            if run is None:
                rows.append(row)
            elif run.focus(norm) in (None, radius.value):
                attacked = Curve.of(run.robust_distances(norm)[asked])
                rows.append([*row, share(attacked.robust_count(radius.value), len(proved))])
            else:
                rows.append([*row, "not searched"])
    headings = columns("norm", "eps:s", "certified accuracy:s", *(["attacked accuracy:s"] if run else []))
    return [Table("radii", "", headings, rows, "Brackets hold 95% intervals.")] if rows else []


def _median(values: Floats) -> float | None:
    return float(np.median(values)) if len(values) else None
