"""What to fix in a table: the columns that an audit's attacks use, and what making them immutable gains.

It comes after all that is gated, and no gate reads it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from advfrontier.engine.preparation import Request
from advfrontier.metrics.changes import Changes, column_named
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.metrics.gains import findings_on
from advfrontier.runs.audit import WhatToFix, stopped
from advfrontier.runs.findings import Finding, messages
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.hardening import Gain, HardenedDistances
from advfrontier.runs.run import Run
from advfrontier.tasks.audit.attacks import noting_failure, problems_in, search_norms
from advfrontier.tasks.audit.classes import Flags
from advfrontier.tasks.audit.gates import Survival, union_of
from advfrontier.tasks.audit.opening import OpenAudit
from advfrontier.tasks.hardening import Hardener

_MOST_COLUMNS = 100


def what_to_fix(audit: OpenAudit, threats: Mapping[str, Survival]) -> WhatToFix | None:
    """None unless a table was attacked in some norm, to the end."""
    plan, samples = audit.plan.hardening, audit.request.model.samples
    radii = {norm: spec.eps for norm, spec in audit.plan.threats.norms().items()}
    in_norms = {norm: threats[norm] for norm in radii}
    is_table = len(samples.shape) == 1 and (samples.columns or samples.schema or plan.columns)
    if not (is_table and radii) or stopped(union_of(in_norms.values()).problems):
        return None
    first = next(iter(in_norms.values()))
    runs = [run for run in (first.run, first.curves) if run is not None]
    usage, changes, gains, notes = {}, {}, list[Gain](), list[str]()
    failures: list[Finding] = []
    with noting_failure(failures, audit.deadline):
        for norm, eps in radii.items():
            found = Changes.of(runs, norm, eps)
            distances = np.fmin.reduce([run.column(norm, "distance") for run in runs])
            usage[norm] = tuple(found.usage()[:_MOST_COLUMNS])
            changes[norm] = tuple(found.nearest(runs[0].rows, distances, plan.rows))
        if audit.plan.attack.tier != "fast" and (hardened := _hardened(audit, runs, radii, failures)):
            gains = list(_gains(audit, runs[0], in_norms, hardened))
            notes = messages([one for norm in radii for one in findings_on(runs[0], norm, hardened)])
    notes += [f"The search for what to fix stopped. {one.message}" for one in failures]
    return WhatToFix(usage=usage, changes=changes, gains=tuple(gains), notes=tuple(notes))


def _hardened(
    audit: OpenAudit, runs: list[Run], radii: Mapping[str, float], failures: list[Finding]
) -> HardenedDistances | None:
    """Each search has the audit's stages and checks. `failures` gets the cause of one that never began."""
    plan, request = audit.plan.hardening, replace(audit.request, focus=radii)
    stopped_by = dict[Path, list[Finding]]()

    def search(request: Request, folder: RunFolder) -> None:
        with noting_failure(stopped_by.setdefault(folder.path, []), audit.deadline):
            search_norms(audit, request, folder)
        if folder.existing_manifest() is None:
            failures.extend(stopped_by[folder.path])

    def problems(run: Run, norm: str) -> tuple[Finding, ...]:
        return problems_in(audit, stopped_by.get(run.folder.path, ()), run, norm)

    hardener = Hardener(request, runs[0], runs[1:], problems)
    names = dict.fromkeys(column_named(runs[0].manifest, one) for one in plan.columns)
    if not (groups := [(name,) for name in names or hardener.most_used(radii, plan.top)]):
        return None
    return hardener.harden(groups, (), search).only(groups)


def _gains(
    audit: OpenAudit, run: Run, threats: Mapping[str, Survival], hardened: HardenedDistances
) -> Iterator[Gain]:
    """In each norm, and against all of them. The largest come first."""
    radii = {norm: spec.eps for norm, spec in audit.plan.threats.norms().items()}

    def survivors(place: int, norm: str) -> Flags:
        """A sample that only the search for the curve broke was not searched again, and so gains nothing."""
        edge = ON_THE_BALL * radii[norm]
        may_survive = threats[norm].survives | (run.correct & (run.column(norm, "distance") <= edge))
        if stopped(hardened.searches[place].problems[norm]):  # its later stages are still owed
            may_survive = threats[norm].survives
        return np.asarray(may_survive & (hardened.distances[place][norm] > edge))

    measures = {norm: [norm] for norm in radii} | ({" + ".join(radii): [*radii]} if len(radii) > 1 else {})
    for name, norms in measures.items():
        before, found = union_of(threats[norm] for norm in norms), []
        for place, search in enumerate(hardened.searches):
            is_trusted = not (before.problems or any(search.problems[norm] for norm in norms))
            gain = Gain(
                column=search.name,
                norm=name,
                eps=radii.get(name),
                samples=search.samples.get(name),
                before=audit.samples.share(before.survives),
                after=audit.samples.share(np.all([survivors(place, norm) for norm in norms], 0)),
                verdict="trusted" if is_trusted else "inconclusive",
            )
            found.append(gain)
        yield from sorted(found, key=lambda one: -(one.after.value if one.after else 0))
