"""Attacks scored against the best distances that any of them found, and how that grows with the queries."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from advfrontier.errors import InputError
from advfrontier.metrics import areas
from advfrontier.metrics.allocation import SCORES_NAME, FitScores
from advfrontier.metrics.attackbench import read_attackbench, result_folders
from advfrontier.metrics.curves import Floats
from advfrontier.metrics.entries import BenchFolder, Entry, entries_of, failures_infinite
from advfrontier.metrics.ranking import Standing, check_same_samples
from advfrontier.runs.findings import Finding, messages, warning
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run

Growth = dict[str, dict[int, float]]
"""For each line, its AOI after so many queries."""


@dataclass(frozen=True)
class Field:
    """The attacks on one model in one norm, on the samples that they share."""

    model: str
    norm: str
    entries: list[Entry]

    @cached_property
    def frontier(self) -> Floats:
        frontier: Floats = np.min([entry.distances for entry in self.entries], axis=0)
        return frontier

    @property
    def can_be_scored(self) -> bool:
        return areas.upper_limit(self.frontier) > 0


class Board:
    def __init__(self, entries: Sequence[Entry], trapezoid: bool = False) -> None:
        self.trapezoid, self.findings = trapezoid, list[Finding]()
        groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in entries:
            groups[entry.model, entry.norm].append(entry)
        self.fields = [Field(*key, self._aligned(group)) for key, group in sorted(groups.items())]
        self.rows = {norm: self._rows(norm) for norm in sorted({field.norm for field in self.fields})}
        failed = [f"{e.attack} on {e.model} in {e.norm}: {e.failure}." for e in entries if e.failure]
        failed += [
            f"{field.model} in {field.norm}: no attack broke a correctly classified sample, so none is "
            "scored there. Check the labels, and add --attack race."
            for field in self.fields
            if not field.can_be_scored
        ]
        self.findings += (Finding.from_text("unscored", text) for text in failed)
        if len(caps := sorted({entry.budget for entry in entries if entry.budget})) > 1:
            self.findings.append(
                warning(f"Unequal effort: the caps are {', '.join(map(str, caps))} queries.")
            )

    def as_json(self) -> dict[str, Any]:
        area = "trapezoid" if self.trapezoid else "exact"
        return {"leaderboards": self.rows, "area": area, "warnings": messages(self.findings)}

    def _rows(self, norm: str) -> list[dict[str, Any]]:
        fields = [field for field in self.fields if field.norm == norm]
        by_attack: dict[str, list[tuple[Entry, Field]]] = defaultdict(list)
        for field in fields:
            for entry in field.entries:
                by_attack[entry.attack].append((entry, field))
        models = [field.model for field in fields if field.can_be_scored]
        rows = [self._row(results, models) for results in by_attack.values()]
        rows.sort(key=lambda row: (row["aoi"] is None, -(row["aoi"] or 0), row["excess"] or 0, row["attack"]))
        scores = [row["aoi"] for row in rows if row["aoi"] is not None]
        for row in rows[: len(scores)]:
            row["rank"] = 1 + sum(score > row["aoi"] for score in scores)
        return rows

    def _row(self, results: list[tuple[Entry, Field]], models: list[str]) -> dict[str, Any]:
        """An attack that lacks a model has no global score, since the models differ in difficulty."""
        scored = [(entry, field) for entry, field in results if field.can_be_scored and not entry.failure]
        aoi = areas.trapezoid_aoi if self.trapezoid else areas.aoi
        local = {entry.model: aoi(entry.distances, field.frontier) for entry, field in scored}
        excesses = [areas.excess(entry.distances, field.frontier) for entry, field in scored]
        absent = ", ".join(model for model in models if model not in local)
        failure = next((entry.failure for entry, _ in results if entry.failure), None)
        lack = (
            failure or (absent and f"not run on {absent}") or (None if local else "nothing to score against")
        )
        return {
            "attack": results[0][0].attack,
            "rank": None,
            "aoi": None if lack else float(np.mean(list(local.values()))),
            "excess": None if lack else float(np.mean(excesses)),
            "local_aoi": {model: local.get(model) for model in models},
            "unbroken": sum(int(np.isinf(entry.distances).sum()) for entry, _ in results),
            "mean_queries": float(np.mean([entry.mean_queries for entry, _ in results])),
            "seconds": sum(entry.seconds for entry, _ in results),
            "status": lack or "done",
        }

    def _aligned(self, group: list[Entry]) -> list[Entry]:
        model, norm = group[0].model, group[0].norm
        if repeated := [name for name, uses in Counter(entry.attack for entry in group).items() if uses > 1]:
            raise InputError(f"There are two results of {repeated[0]} on {model} in {norm}. Leave one out.")
        runs = [entry.source for entry in group if isinstance(entry.source, Run)]
        for run in runs:
            check_same_samples(run, runs[0].manifest.data, runs[0].folder.path, runs[0].clean.label)
            if not runs[0].manifest.is_of(run.manifest.model):
                raise InputError(
                    f"{run.folder.path} and {runs[0].folder.path} are of different models, both called "
                    f"{model}. Give each its own --name."
                )
        if len(runs) == len(group):
            return group
        hashes = [entry.hashes() for entry in group]
        known = [set(own) for own in hashes if own]  # a crash may have left no samples at all
        shared = sorted(set.intersection(*known)) if known else []
        if known and not shared:
            raise InputError(f"The results on {model} in {norm} have no sample in common. Use the same data.")
        if any(len(set(own)) > len(shared) for own in hashes):
            self.findings.append(
                warning(f"{model} in {norm}: scored on the {len(shared):,} samples that all attacks had.")
            )
        positions = [{digest: k for k, digest in enumerate(own)} for own in hashes]
        return [
            replace(
                entry, distances=np.append(entry.distances, np.inf)[[position.get(d, -1) for d in shared]]
            )
            for entry, position in zip(group, positions, strict=True)
        ]


def holds_attacks(path: Path) -> bool:
    """Whether this is a benchmark folder, of ours or of AttackBench's."""
    return not (path / "manifest.json").exists() and bool(BenchFolder(path).runs() or result_folders(path))


def read_entries(paths: Sequence[Path]) -> list[Entry]:
    """Each path is a benchmark folder, a run folder, or a folder of AttackBench's results."""
    runs: dict[Path, RunFolder] = {}
    foreign = []
    for path in dict.fromkeys(path.expanduser() for path in paths):
        if (path / SCORES_NAME).exists():
            raise InputError(f"{path} is a folder of `allocate`, not of `bench`. Give it to `report`.")
        own = [RunFolder(path)] if (path / "manifest.json").exists() else BenchFolder(path).runs()
        found = [] if own or not path.is_dir() else read_attackbench(path)
        if not own and not found:
            raise InputError(
                f"{path} {'holds no results' if path.exists() else 'does not exist'}. Name the folder that "
                "`bench` was given as --out, a run folder, or a folder of AttackBench's results."
            )
        runs |= {folder.path.resolve(): folder for folder in own}
        foreign += found
    return [entry for folder in runs.values() for entry in entries_of(Run(folder))] + foreign


def growth_of_runs(standing: Standing) -> Growth:
    """Each run against the best that any of these runs found on its model."""
    growth = {}
    for name, run in standing.runs.items():
        alike = [other for other in standing.runs.values() if other.manifest.is_of(run.manifest.model)]
        frontier = failures_infinite(np.array([one.column(standing.norm, "distance") for one in alike])).min(
            0
        )
        growth[name] = _growth(run, standing.norm, frontier)
    return growth


def growth_of_attacks(board: Board, norm: str) -> Growth:
    """Global AOI, for the ranked attacks whose runs are our own."""
    by_attack: dict[str, list[dict[int, float]]] = defaultdict(list)
    fields = [field for field in board.fields if field.norm == norm and field.can_be_scored]
    for field in fields:
        if all(isinstance(entry.source, Run) for entry in field.entries):
            for entry in field.entries:
                assert isinstance(entry.source, Run)
                by_attack[entry.attack].append(_growth(entry.source, norm, field.frontier))
    ranked = [row["attack"] for row in board.rows[norm] if row["rank"]]
    return {attack: _mean(by_attack[attack]) for attack in ranked if len(by_attack[attack]) == len(fields)}


def growth_of_tiers(scores: FitScores, norm: str) -> Growth:
    growth: Growth = defaultdict(dict)
    for (method, queries), (value, _) in (scores.means(norm, True) or scores.means(norm, False)).items():
        growth[method][queries] = value
    return dict(growth)


def _growth(run: Run, norm: str, frontier: Floats) -> dict[int, float]:
    return {
        queries: areas.aoi(failures_infinite(found), frontier)
        for queries, found in run.by_queries(norm).items()
    }


def _mean(lines: Sequence[dict[int, float]]) -> dict[int, float]:
    return {q: fmean(line[q] for line in lines) for q in lines[0] if all(q in line for line in lines)}
