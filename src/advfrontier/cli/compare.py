"""advfrontier compare"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from advfrontier.cli import options
from advfrontier.cli.options import MODEL, taking
from advfrontier.cli.output import Format, Json, Style, conclude, searching
from advfrontier.config.problem import Options
from advfrontier.config.quantities import parse_budget
from advfrontier.errors import InputError
from advfrontier.metrics.comparison import verdicts
from advfrontier.metrics.ranking import rank_runs
from advfrontier.reporting.ranking_tables import comparison_table
from advfrontier.runs.findings import inconclusive, messages
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import open_run


@taking(MODEL)
def compare(
    candidate: Annotated[str, typer.Argument(help="A model, as for `evaluate`, or a finished run folder.")],
    reference: Annotated[Path, typer.Argument(help="A run folder. Its samples and settings are used.")],
    out: Annotated[Path | None, typer.Option(help="The run folder for a candidate that is a model.")] = None,
    norm: options.Norms = None,
    tier: Annotated[
        list[str] | None,
        typer.Option(help="A budget to stop at and look. Repeatable. [default: by the ensemble]"),
    ] = None,
    ensemble: Annotated[str | None, typer.Option(help="[default: the reference's]")] = None,
    name: options.Name = None,
    style: Format = Style.TABLE,
    as_json: Json = False,
    *,
    given: Options,
) -> None:
    """Test a model against a reference run, and stop early if it is plainly worse."""
    known, tiers = open_run(reference), [parse_budget(text) for text in tier or []]
    norms = list(rank_runs([known], norm or []).standings)
    if (Path(candidate).expanduser() / "manifest.json").exists():
        new = open_run(candidate)
        norms = list(
            rank_runs([new], norms if norm else [n for n in norms if n in new.norms] or norms).standings
        )
        rankings = rank_runs([new, known], norms)
        found = verdicts(new, known, norms)
    else:
        if out is None or out.expanduser().resolve() == known.folder.path.resolve():
            raise InputError(
                f"{candidate} is no run folder. If it is a model, give it a run folder of its own as --out."
            )
        from advfrontier.engine.evaluation import Request
        from advfrontier.tasks.compare import compare_in_tiers

        request = Request(candidate, None, norms, ensemble=ensemble, name=name, options=given, reviewed=True)
        with searching():
            found = compare_in_tiers(request, known, tiers, RunFolder(out.expanduser()))
        rankings = rank_runs([open_run(out), known], norms)

    last = found[-len(norms) :]
    rejected = all(verdict.curve == "below" for verdict in last) and not inconclusive(rankings.findings)
    # A candidate that is below with less effort would only sink with more.
    moot = rejected and last[0].budget <= known.manifest.budget
    findings = [one for one in rankings.findings if not (moot and "unequal effort" in one.message)]
    document = {
        "rejected": rejected,
        "verdict": rankings.verdict,
        "tiers": list(map(asdict, found)),
        "warnings": messages(findings),
    }
    conclude(
        Style.JSON if as_json else style,
        [comparison_table(found, rejected)],
        document,
        findings,
        rankings.verdict,
    )
