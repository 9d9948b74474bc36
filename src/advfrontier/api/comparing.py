"""The commands that compare models or attacks: rank, compare, report, benchmark, leaderboard, allocate and
strategies."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

from advfrontier.api.command import Report, command, folder_for, is_run_folder, requesting
from advfrontier.api.rankings import Allocation, Comparison, Leaderboard, Ranking
from advfrontier.api.result import Result
from advfrontier.config import commands as config
from advfrontier.config.fingerprint import fingerprint
from advfrontier.config.problem import Options
from advfrontier.config.quantities import ORDERS, Radii, Radius, listed, parse_budget, parse_radii
from advfrontier.config.settings import optional_path, path_of, paths_of, settings_of
from advfrontier.config.strategies import select
from advfrontier.errors import InputError, unknown_choice
from advfrontier.metrics.allocation import SCORES_FILE, SCORES_NAME
from advfrontier.metrics.attack_results import holds_attacks, read_attack_results
from advfrontier.metrics.leaderboard import Board
from advfrontier.metrics.ranking import compare_curves, rank_runs
from advfrontier.metrics.strategies import MEASURES, TimedThreat
from advfrontier.reporting.attackbench import write_attackbench
from advfrontier.reporting.catalogue import listing
from advfrontier.reporting.columns import findings_on_gains
from advfrontier.reporting.ranking_tables import comparison_table, fit_table
from advfrontier.reporting.table import Table, too_wide
from advfrontier.runs.findings import inconclusive, messages, warning
from advfrontier.runs.run import Run, open_run

_SWEPT_SAMPLES = 100
_OF_A_SWEEP = ("only", "where", "trials", "samples", "seed", "steps")


@command(config.RankConfig)
def rank(given: config.RankConfig) -> Ranking:
    """Rank models by their whole curves, without choosing a radius.

    A model's score is the area under its robustness curve, as a share of the area under the best of all the
    curves. It takes results or run folders, and needs neither the models nor torch.

    >>> import advfrontier as af
    >>> data = [[0.9, 0.1], [0.3, 0.7]], [0, 1]
    >>> right = af.evaluate(lambda x: x, data, "linf", budget=100, name="right")
    >>> wrong = af.evaluate(lambda x: x.flip(1), data, "linf", budget=100, name="wrong")
    >>> af.rank([wrong, right])
    <Ranking, best first. linf: right, wrong>

    Raises:
        InputError: A run is partial or focused, or the runs are on different samples.
    """
    norms, runs = listed(given.norms), listed(given.runs)
    opened = [open_run(path.absolute()) for path in paths_of(runs)]
    radii = _radii_for(opened, given.eps, norms)
    rankings = rank_runs(opened, norms, optional_path(given.pool))
    if given.freeze is not None:
        rankings.freeze(path_of(given.freeze))
    return Ranking(rankings, runs, radii)


@command(config.CompareConfig)
def compare(given: config.CompareConfig) -> Comparison:
    """Test a model against a reference run, and stop early if it is plainly worse.

    The candidate is attacked on the reference's samples with growing budgets. More queries can only lower its
    curve, so once that is below the reference's, the rest of the work is saved.

    >>> import advfrontier as af
    >>> data = [[0.9, 0.1], [0.7, 0.3]], [0, 0]
    >>> right = af.evaluate(lambda x: x, data, "linf", budget=100, name="right")
    >>> af.compare(lambda x: x - x.new_tensor([0.2, 0]), right).rejected
    True
    """
    reference, asked = open_run(path_of(given.reference)), listed(given.norms)
    norms = list(rank_runs([reference], asked).by_norm)
    tiers, is_finished = [parse_budget(tier) for tier in listed(given.tiers)], is_run_folder(given.candidate)
    folder = folder_for(given.candidate if is_finished else given.out)
    if is_finished:
        candidate = open_run(folder.path)
        shared = [norm for norm in norms if asked or norm in candidate.norms] or norms
        norms = list(rank_runs([candidate], shared).by_norm)
        rankings = rank_runs([candidate, reference], norms)
        found = [compare_curves(candidate, reference, norm) for norm in norms]
    else:
        may_be_a_typo = given.out is None and isinstance(given.candidate, str | os.PathLike)
        if may_be_a_typo or folder.path.resolve() == reference.folder.path.resolve():
            raise InputError(
                f"{given.candidate!s:.200} is no run folder. If it is a model, give it a run folder of its "
                "own as --out."
            )
        from advfrontier.tasks.compare import compare_in_tiers

        with requesting(given, model=given.candidate, data=None, norms=norms, reviewed=True) as request:
            found = compare_in_tiers(request, reference, tiers, folder)
        rankings = rank_runs([Run(folder), reference], norms)

    last = found[-len(norms) :]
    rejected = all(verdict.curve == "below" for verdict in last) and not inconclusive(rankings.findings)
    # A candidate that is below with less effort would only sink with more.
    moot = rejected and last[0].budget <= reference.manifest.budget
    findings = [one for one in rankings.findings if not (moot and "unequal effort" in one.message)]
    document = {
        "rejected": rejected,
        "verdict": rankings.verdict,
        "tiers": list(map(asdict, found)),
        "warnings": messages(findings),
    }
    tables, result = [comparison_table(found, rejected)], Result(Run(folder))
    return Comparison(tables, document, findings, rankings.verdict, rejected=rejected, result=result)


@command(config.ReportConfig)
def report(given: config.ReportConfig) -> Report:
    """Write one interactive HTML file that needs no network.

    It takes results as well as folders, and returns the page's tables, warnings and verdict::

        af.report([result, "runs/other"], out="report.html", eps={"linf": 8 / 255})
    """
    norms, out, pool = listed(given.norms), path_of(given.out), optional_path(given.pool)
    folders = paths_of(given.folders)
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"{out} is not the name of an HTML file. Give --out FILE.html.")
    fits = [folder for folder in dict.fromkeys(folders) if (folder / SCORES_NAME).exists()]
    benches = [folder for folder in folders if folder not in fits and holds_attacks(folder)]
    runs = [open_run(folder) for folder in folders if folder not in fits + benches]
    radii = _radii_for(runs, given.eps, norms)
    if len(fits) > 1:
        raise InputError(f"{fits[0]} and {fits[1]} are both folders of `allocate`. Give each its own report.")
    if not runs and (pool or radii):
        raise InputError("--pool and --eps apply to run folders, and none was given. Add one, or drop them.")

    def is_wanted(name: str) -> bool:
        return not norms or name in map(str.lower, norms)

    from advfrontier.reporting import page

    content, findings, verdict = list[page.PageSection](), [], None
    if runs:  # one run alone is not ranked, so it may be partial or focused
        rankings = rank_runs(runs, norms, pool, whole=len(runs) > 1 or bool(pool))
        content += page.model_sections(rankings, radii)
        findings = rankings.findings + too_wide(radii, rankings.by_norm, runs[0].manifest.data)
        for run in runs:
            findings += findings_on_gains(run, [norm for norm in rankings.by_norm if norm in run.norms])
        verdict = rankings.verdict
    if benches:
        wanted = [result for result in read_attack_results(benches) if is_wanted(result.norm)]
        board = Board(wanted, given.trapezoid)
        content += page.attack_sections(board)
        findings += board.findings
    for folder in fits:
        scores = SCORES_FILE.read(folder / SCORES_NAME)
        content += [page.fit_section(scores, name) for name in scores.norms if is_wanted(name)]
    if not content:
        raise InputError(f"These folders have no results in {', '.join(norms)}. Leave out --norm.")
    verdict = "inconclusive" if inconclusive(findings) else verdict
    files = page.PageFiles(out, optional_path(given.figures), "report")
    files.write("Robustness report", content, findings, verdict)
    tables = [item for section in content for item in section.contents if isinstance(item, Table)]
    return Report(tables, {table.name: table.records() for table in tables}, findings, verdict)


@command(config.BenchmarkConfig)
def benchmark(given: config.BenchmarkConfig) -> Leaderboard:
    """Run attacks under one query cap, and rank them.

    Each is scored against the best that any of them found, as in AttackBench
    (https://arxiv.org/abs/2404.19460). An attack may also be a function `attack(model, x, y)`, which may take
    `norm`, `budget` and `eps` too, and a mapping names the attacks. One that raises is shown as crashed, with
    a warning. The model and the data are as for `evaluate`.

    >>> import advfrontier as af
    >>> data = [[0.9, 0.1], [0.3, 0.7]], [0, 1]
    >>> attacks = {"swap": lambda model, x, y: x.flip(1), "FMN": "fmn"}
    >>> af.benchmark(lambda x: x, data, attacks, "l2", budget=100)
    <Leaderboard, best first. l2: FMN, swap>
    """
    from advfrontier.tasks.bench.running import run_attacks

    folder = folder_for(given.out)
    with requesting(given) as request:
        run_attacks(request, given.attacks, folder.path)
    return Leaderboard(Board(read_attack_results([folder.path]), given.trapezoid))


@command(config.LeaderboardConfig)
def leaderboard(given: config.LeaderboardConfig) -> Leaderboard:
    """Rank attacks that have been run already.

    It takes results as well as folders, and needs neither the models nor torch.

    >>> import advfrontier as af
    >>> data = [[0.9, 0.1], [0.3, 0.7]], [0, 1]
    >>> result = af.evaluate(lambda x: x, data, "linf", budget=100, solver="fmn")
    >>> af.leaderboard([result]).to_dataframe()[["attack", "aoi"]].values.tolist()
    [['fmn', 1.0]]
    """
    board = Board(read_attack_results(paths_of(given.folders)), given.trapezoid)
    if given.to_attackbench is not None:
        write_attackbench(board, path_of(given.to_attackbench), given.dataset)
    return Leaderboard(board)


@command(config.AllocateConfig)
def allocate(given: config.AllocateConfig) -> Allocation:
    """Fit an ensemble with nested tiers to your own models.

    It runs a pool of solvers on each model, and shares each tier's queries among the runs that lower the
    curves most. A model may be an object, or a pair of a model and its data. A mapping names the models::

        fit = af.allocate(fit={"a": a, "b": b}, hold_out={"c": c}, data=(x, y), norms="l2", out="fit")
        af.evaluate(model, (x, y), "l2", ensemble=fit.ensemble)
    """
    tiers = sorted(set(map(parse_budget, listed(given.tiers) or ["4k", "8k", "12k"])))
    out, groups = path_of(given.out), [_subjects(one, given.data) for one in (given.fit, given.hold_out)]
    if not groups[0]:
        raise InputError("There is no model to fit on. Give one as --fit.")

    from advfrontier.tasks.allocate import ENSEMBLE_NAME, TierFitting

    with requesting(given, model=None) as request:
        fitting, held_out = ([replace(request, **subject) for subject in group] for group in groups)
        fit = TierFitting(fitting, held_out, tiers, given.targets, given.restarts, out, listed(given.solvers))
        scores = fit.run()
    flattered = warning("No model was held out, so these scores flatter the fit. Add --hold-out.")
    tables, findings = [fit_table(scores, norm) for norm in scores.norms], [] if held_out else [flattered]
    return Allocation(tables, scores.model_dump(), findings, ensemble=out / ENSEMBLE_NAME)


def _subjects(models: Sequence[Any] | Mapping[str, Any], shared_data: object) -> list[dict[str, Any]]:
    """The name, the model and the data of each."""
    several = models if isinstance(models, list | tuple) else [models]
    subjects = []
    for name, entry in models.items() if isinstance(models, Mapping) else ((None, one) for one in several):
        model, data = entry if isinstance(entry, tuple) else (entry, shared_data)
        before, _, after = entry.rpartition("@") if isinstance(entry, str) else ("", "", "")
        if before and not Path(str(entry)).exists() and (shared_data is None or path_of(after).exists()):
            model, data = before, after
        if data is None:
            raise InputError(f"The model {model!s:.200} has no data. Give --data, or write MODEL@DATA.")
        subjects.append({"name": name, "model": model, "data": data})
    return subjects


@command(config.StrategiesConfig)
def strategies(given: config.StrategiesConfig) -> Report:
    """Run the 576 attacks that a dozen parts make, and find which parts do the work.

    The attacks are those of "The Space of Adversarial Strategies" (https://arxiv.org/abs/2209.04521). The
    results and their page go into `out`. With `out` alone, it reports on what is there.

    >>> import advfrontier as af
    >>> [len(table.rows) for table in af.strategies(only_list=True, where="loss=ce").tables]
    [144]
    """
    digest = "" if given.parts is None else _add_parts(given.parts)
    numbers = select(*([str(text) for text in listed(texts)] for texts in (given.only, given.where)))
    threats = _threats(listed(given.norms) or list(MEASURES), listed(given.theta) or [0.0])
    if given.only_list:
        return Report([table := listing(numbers)], table.records())
    if given.out is None:
        raise InputError("There is no --out. Name a folder for the results, or give --list.")
    if (given.model is None) != (given.data is None) or (given.study and given.model is not None):
        raise InputError("Give a MODEL with its DATA, or --study, or neither to report on --out.")
    needs_a_model = {"dataset", "robust", *settings_of(Options), *(() if given.study else _OF_A_SWEEP)}
    if given.model is None and needs_a_model & given.stated().keys():
        raise InputError("Some of these options have no effect without a MODEL and its DATA. Leave them out.")

    from advfrontier.models.loading import default_name
    from advfrontier.tasks.strategies.results import read_results
    from advfrontier.tasks.strategies.study import check_report, run_study, write_report
    from advfrontier.tasks.strategies.sweep import Sweep

    out, steps, trials = path_of(given.out), given.steps, given.trials
    check_report(out, figures := optional_path(given.figures))
    with requesting(given, norms=None, samples=given.samples or _SWEPT_SAMPLES) as request:
        name = given.dataset or ("" if given.model is None else default_name(given.model))
        sweep = Sweep(request, name, given.robust, numbers, steps, trials or 1, digest)
        if given.study is not None:
            run_study(sweep, path_of(given.study), given.samples, trials, out)
        elif given.model is not None:
            sweep.run(out)
    results = read_results(out)
    tables = write_report(results, threats, out, figures)
    faults = messages(inconclusive(results.findings))
    return Report(
        tables, {table.name: table.records() for table in tables} | {"faults": faults}, results.findings
    )


def _threats(norms: list[str], thetas: list[float]) -> list[TimedThreat]:
    if unknown := [norm for norm in norms if str(norm).lower() not in MEASURES]:
        raise unknown_choice("norm", unknown[0], MEASURES)
    if wrong := [theta for theta in thetas if not (isinstance(theta, Real) and 0 <= float(theta) < math.inf)]:
        raise InputError(f"theta is {wrong[0]}. Give a number from 0 up, such as 0.5.")
    return list(dict.fromkeys(TimedThreat(norm.lower(), theta) for norm in norms for theta in thetas))


def _add_parts(text: str) -> str:
    """Returns the digest of the file, and then that of all that its function refers to."""
    from advfrontier.models.loaders.torch_files import as_if_run, function_in, names_a_function

    if not names_a_function(text):
        raise InputError(f"--parts is {text}. Name the function that adds the parts, as in parts.py:add.")
    path, add = path_of(text.rpartition(":")[0]), function_in(text)
    with as_if_run(path, f"{text} raised {{}}. Mend the file."):
        add()
        return f"{hashlib.sha256(path.read_bytes()).hexdigest()} {fingerprint(add)}"


def _radii_for(runs: Sequence[Run], eps: Radii, norms: Sequence[str]) -> list[Radius]:
    """Each must lie within what was searched under the threats that it applies to."""
    threats = [(name, threat) for run in runs for name, threat in run.threats.items()]
    names = [str(norm).lower() for norm in norms] or [*ORDERS, *dict(threats)]
    radii = parse_radii(eps, names)
    for (name, threat), radius in product(threats, radii):
        if name in names and radius.applies_to(name):
            threat.check_radius(name, radius.value)
    return radii
