"""Models ranked by their distance from the defence frontier or from a frozen pool, and two compared."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator

from advfrontier.config.documents import DocumentKind, Sealed, Strict, write_document
from advfrontier.errors import InputError
from advfrontier.metrics import areas, statistics
from advfrontier.metrics.band import Band
from advfrontier.metrics.curves import Curve, Floats
from advfrontier.runs.findings import Finding, inconclusive, messages, warning
from advfrontier.runs.manifest import DataMetadata, Manifest, NormName
from advfrontier.runs.run import Run
from advfrontier.runs.table import Status

_CROSSING_SHARE = 0.01
_Size = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
_CLEAN_GAP = 0.05


class SearchEffort(Strict):
    ensemble: str
    budget: PositiveInt
    by_need: bool = False
    norms: tuple[NormName, ...]
    """All that the run had, sorted."""
    definition: str
    """The hash of the ensemble's definition in those norms."""
    release: str

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(
            ensemble=manifest.settings.ensemble,
            budget=manifest.budget,
            by_need=manifest.by_need,
            norms=tuple(sorted(manifest.settings.norms)),
            definition=manifest.settings.ensemble_sha256,
            release=manifest.environment.get("advfrontier", ""),
        )

    @property
    def label(self) -> str:
        return f"{self.ensemble} " + ("by need" if self.by_need else f"at {self.budget:,} queries")


def _effort_difference(efforts: Sequence[SearchEffort]) -> str | None:
    if len(labels := dict.fromkeys(effort.label for effort in efforts)) > 1:
        return "; ".join(labels)
    ensemble, norm_sets = efforts[0].ensemble, dict.fromkeys(" ".join(effort.norms) for effort in efforts)
    if len({effort.definition for effort in efforts}) > len(norm_sets):
        return f"different ensembles, all called {ensemble}"
    if ensemble == "race" and len(releases := sorted({effort.release for effort in efforts})) > 1:
        return f"the races of releases {' and '.join(releases)}"
    if ensemble == "race" and len(norm_sets) > 1:
        return f"a race's norms help each other, and these runs had {'; '.join(norm_sets)}"
    return None


@dataclass(frozen=True)
class RankedModel:
    """One model's distances in one norm, and the effort behind them."""

    name: str
    distances: Floats
    effort: SearchEffort
    mean_queries: float
    run: Run | None
    """None for a member of a frozen pool."""
    clean_accuracy: float | None = None
    """Of all classes, where the distances are of one."""

    @classmethod
    def of(cls, run: Run, norm: str, name: str) -> "RankedModel":
        effort, counts = SearchEffort.of(run.manifest), run.manifest.all_classes
        accuracy = counts.correct / counts.samples if counts else None
        return cls(name, run.robust_distances(norm), effort, run.mean_queries(norm), run, accuracy)


def _names_of(runs: Sequence[Run]) -> list[str]:
    """Each run's model name, with its folder if another run in one of its norms has that name too."""
    names = [run.manifest.model.name for run in runs]
    for hints in ([run.folder.path.resolve().name for run in runs], [run.folder.path for run in runs]):
        uses = Counter((name, norm) for name, run in zip(names, runs, strict=True) for norm in run.norms)
        names = [
            f"{run.manifest.model.name} ({hint})" if any(uses[name, norm] > 1 for norm in run.norms) else name
            for name, run, hint in zip(names, runs, hints, strict=True)
        ]
    return names


def check_whole_curves(run: Run, norms: Sequence[str]) -> None:
    for norm in norms:
        if norm in run.threats and run.at_one_radius(norm):
            raise InputError(f"{norm} has no curve to rank by. Name the other norms and threats with --norm.")
        if (radius := run.focus(norm)) is not None:
            raise InputError(
                f"{run.folder.path} is focused on {norm} eps {radius:.6g}, and answers for that radius "
                "alone. Evaluate the model with the race, and without --focus."
            )
        if count := np.sum(run.column(norm, "status") == Status.UNFINISHED):
            raise InputError(
                f"{run.folder.path} is a partial run: {count} samples are unfinished in {norm}. Run the same "
                "evaluation again to finish it."
            )


def check_same_samples(run: Run, data: DataMetadata, other: object, labels: object = None) -> None:
    """`other` names where `data` comes from, and `labels` are its labels if they are known."""
    own = run.manifest.data
    if own == data:
        return
    if other_class := own.class_difference(data):
        difference = other_class
    elif own.samples != data.samples:
        difference = f"the number of samples ({own.samples:,} and {data.samples:,})"
    elif own.shape != data.shape:
        difference = f"the shape of a sample ({own.shape} and {data.shape})"
    elif threat := own.threat_difference(data):
        difference = threat
    elif labels is not None and len(differing := np.flatnonzero(run.clean.label != labels)):
        difference = f"their samples: the labels differ, first at sample {differing[0]}"
    elif own.differs_in_other_rows(data):
        difference = "the rows of their data that were not attacked"
    else:
        difference = f"their samples: the data has sha256 {own.sha256[:12]} and {data.sha256[:12]}"
    raise InputError(
        f"{run.folder.path} and {other} differ in {difference}. Evaluate all models on the same data, in the "
        "same order, and with the same --samples, domain and goal."
    )


class PoolMember(Strict):
    model: str
    effort: SearchEffort
    mean_queries: _Size
    distances: list[_Size | None]
    """None where the model was not broken."""
    clean_accuracy: Annotated[float, Field(ge=0, le=1)] | None = None

    @classmethod
    def of(cls, one: RankedModel) -> "PoolMember":
        distances = [None if size == np.inf else size for size in one.distances.tolist()]
        figures = {"mean_queries": one.mean_queries, "clean_accuracy": one.clean_accuracy}
        return cls.model_validate({"model": one.name, "effort": one.effort, "distances": distances} | figures)

    def ranked(self, name: str) -> RankedModel:
        distances = np.nan_to_num(np.array(self.distances, dtype=float), nan=np.inf)
        return RankedModel(name, distances, self.effort, self.mean_queries, None, self.clean_accuracy)


class Pool(Sealed):
    format: Literal["advfrontier-pool"]
    version: Literal[1]
    data: DataMetadata
    norms: Annotated[dict[NormName, Annotated[list[PoolMember], Field(min_length=1)]], Field(min_length=1)]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for norm, members in self.norms.items():
            if any(len(member.distances) != self.data.samples for member in members):
                raise ValueError(f"each model in {norm} needs {self.data.samples} distances")
            if len({member.model for member in members}) < len(members):
                raise ValueError(f"{norm} lists a model twice")
        return self


POOL_FILE = DocumentKind("pool", Pool, 1, 256, "Give a file that `rank --freeze` wrote.")


class NormRanking:
    """`models` are best first. The frontier is that of `pool`, which by default is all of them."""

    def __init__(self, norm: str, models: Sequence[RankedModel], pool: Sequence[RankedModel] = ()) -> None:
        basis = np.array([one.distances for one in pool or models])
        self.norm, self.frontier, self.limit = norm, basis.max(0), areas.defence_limit(basis)
        scores = {one.name: areas.doi(one.distances, self.frontier, self.limit) for one in models}
        self.models = sorted(models, key=lambda one: (-scores[one.name], one.name))
        self.names = [one.name for one in self.models]
        self.doi = np.array([scores[name] for name in self.names])
        self.places = statistics.places(self.doi)
        self.has_pool = bool(pool)
        self.runs = {one.name: one.run for one in self.models if one.run}
        self.searched = min((run.limit(norm) for run in self.runs.values()), default=np.inf)
        """The largest radius of which the runs say anything."""
        self.curves = [Curve(np.sort(one.distances), self.searched) for one in self.models]

    @property
    def attacked_class(self) -> str | None:
        return next((run.manifest.attacked_class for run in self.runs.values()), None)

    @property
    def cut(self) -> int:
        """How many of the frontier's distances lie beyond the end of the areas."""
        return int(np.sum(self.frontier > self.limit))

    @cached_property
    def resampled(self) -> Floats:
        parts = np.minimum([one.distances for one in self.models], self.limit)
        return statistics.resampled_ratios(parts, np.minimum(self.frontier, self.limit))

    @cached_property
    def tied(self) -> NDArray[np.bool_]:
        ahead = statistics.surely_ahead(self.resampled)
        return ~(ahead | ahead.T | np.eye(len(ahead), dtype=bool))

    @cached_property
    def crossing(self) -> NDArray[np.bool_]:
        by = max(1, int(_CROSSING_SHARE * len(self.frontier)))
        ahead = statistics.ahead_somewhere(np.array([curve.distances for curve in self.curves]), by)
        return ahead & ahead.T

    @cached_property
    def deciles(self) -> Floats:
        """Of all the models' finite distances above 0: the radii at which there is something to rank."""
        found = np.concatenate([curve.distances for curve in self.curves])
        found = np.minimum(found[(found > 0) & np.isfinite(found)], self.searched)
        return np.unique(np.quantile(found if len(found) else [0.0], np.arange(1, 10) / 10, method="lower"))

    def accuracies(self, radii: Floats | Sequence[float]) -> Floats:
        """Robust accuracy as `[models, radii]`."""
        return np.array([[curve.at(radius) for radius in radii] for curve in self.curves])

    @cached_property
    def bands(self) -> list[Band]:
        return [
            Band.of_run(one.run, self.norm) if one.run else Band.without_proofs(one.distances)
            for one in self.models
        ]

    @cached_property
    def has_certificates(self) -> bool:
        return any(band.certificates for band in self.bands)

    def certified_accuracies(self, radii: Floats | Sequence[float]) -> Floats:
        """As `[models, radii]`."""
        return np.array([[band.accuracy(radius) for radius in radii] for band in self.bands])

    @cached_property
    def doi_bounds(self) -> tuple[Floats, Floats]:
        """Of each model's DOI by its true distances. A pool's frontier is a fixed yardstick."""
        lower, upper = np.array([(band.lower, band.upper) for band in self.bands]).swapaxes(0, 1)
        if not self.has_pool:
            return areas.doi_bounds(lower, upper, self.limit)
        least, most = ([areas.doi(row, self.frontier, self.limit) for row in side] for side in (lower, upper))
        return np.array(least), np.array(most)

    def _proved_figures(self, k: int) -> dict[str, float]:
        if not self.has_certificates:
            return {}
        least, most = (float(side[k]) for side in self.doi_bounds)
        return {"doi_min": least, "doi_max": most, "certificates": self.bands[k].certificates}

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        lows, highs = statistics.interval(self.resampled)
        by_radius = statistics.places(self.accuracies(self.deciles))
        return [
            {
                "model": one.name,
                "doi": float(self.doi[k]),
                "rank": int(self.places[k]),
                "doi_low": float(lows[k]),
                "doi_high": float(highs[k]),
                **self._proved_figures(k),
                "tied_with": [self.names[other] for other in np.flatnonzero(self.tied[k])],
                "crosses": [self.names[other] for other in np.flatnonzero(self.crossing[k])],
                "best_rank_at_a_radius": int(by_radius[k].min()),
                "worst_rank_at_a_radius": int(by_radius[k].max()),
                **_clean_figures(one, self.curves[k]),
                "cut": self.curves[k].robust_count(self.limit),
                "ensemble": one.effort.ensemble,
                "budget": one.effort.budget,
                "by_need": one.effort.by_need,
                "mean_queries": one.mean_queries,
                "frozen": one.run is None,
                "inconclusive": bool(one.run and inconclusive(one.run.findings([self.norm]))),
                "verdict": one.run and one.run.verdict([self.norm]),
            }
            for k, one in enumerate(self.models)
        ]


def _clean_figures(model: RankedModel, curve: Curve) -> dict[str, float]:
    if model.clean_accuracy is None:
        return {"clean_accuracy": curve.at(0)}
    return {"clean_accuracy": model.clean_accuracy, "clean_recall": curve.at(0)}


@dataclass(frozen=True)
class Rankings:
    runs: list[Run]
    by_norm: dict[str, NormRanking]
    findings: list[Finding]

    @property
    def verdict(self) -> str:
        """Trusted if every run is. A pool takes no run with a finding."""
        is_trusted = not inconclusive(self.findings) and all(run.manifest.reviewed for run in self.runs)
        return "trusted" if is_trusted else "inconclusive"

    @property
    def model_names(self) -> list[str]:
        """Of all the norms, in one order for all their charts."""
        return list(dict.fromkeys(name for ranking in self.by_norm.values() for name in ranking.names))

    def as_json(self) -> dict[str, Any]:
        return {
            "rankings": {norm: ranking.rows for norm, ranking in self.by_norm.items()},
            "limits": {norm: {"radius": s.limit, "cut": s.cut} for norm, s in self.by_norm.items()},
            "samples": self.runs[0].manifest.data.samples,
            **({"attack_class": name} if (name := self.runs[0].manifest.attacked_class) else {}),
            "verdict": self.verdict,
            "warnings": messages(self.findings),
        }

    def freeze(self, path: Path) -> None:
        if reasons := inconclusive(self.findings):
            raise InputError(f"A pool may not hold an inconclusive run. {reasons[0]}")
        if threats := [norm for norm, ranking in self.by_norm.items() if ranking.searched < np.inf]:
            raise InputError(f"A pool holds norms alone, and not {threats[0]}. Name the norms with --norm.")
        if path.exists():
            raise InputError(f"{path} exists, and a pool is never overwritten. Name another, or delete it.")
        members = {norm: list(map(PoolMember.of, s.models)) for norm, s in self.by_norm.items()}
        pool = Pool(format="advfrontier-pool", version=1, data=self.runs[0].manifest.data, norms=members)
        write_document(path, pool, indent=None)


def rank_runs(
    runs: Sequence[Run], norms: Sequence[str] = (), pool_file: Path | None = None, whole: bool = True
) -> Rankings:
    """Unless `whole` is false, a run that is partial or focused is refused."""
    runs = list({run.folder.path.resolve(): run for run in runs}.values())
    if not runs:
        raise InputError("There is nothing to rank. Give at least one run.")
    pool = None if pool_file is None else POOL_FILE.read(pool_file)
    norms = _norms_to_rank(runs, norms, pool)
    named = [(run, name) for run, name in zip(runs, _names_of(runs), strict=True) if {*run.norms} & {*norms}]
    first, findings = named[0][0], []
    for run, name in named:
        own_norms = [norm for norm in norms if norm in run.norms]
        if whole:
            check_whole_curves(run, own_norms)
        check_same_samples(run, first.manifest.data, first.folder.path, first.clean.label)
        if pool is not None:
            check_same_samples(run, pool.data, f"the pool {pool_file}")
        findings += [finding.about(name) for finding in run.findings(own_norms)]

    by_norm = {}
    for norm in norms:
        if len(settings := {run.threats[norm].description for run, _ in named if norm in run.threats}) > 1:
            raise InputError(
                f"The runs differ in the threat {norm} ({'; '.join(sorted(settings))}). Evaluate all with "
                "the same settings."
            )
        own = [RankedModel.of(run, norm, name) for run, name in named if norm in run.norms]
        frozen = _members(pool, norm, {one.name for one in own})
        by_norm[norm] = NormRanking(norm, own + frozen, frozen)
        findings += (warning(f"{norm}: {text}") for text in _warnings(by_norm[norm], [n for _, n in named]))
    return Rankings([run for run, _ in named], by_norm, findings)


def _warnings(ranking: NormRanking, names: Sequence[str]) -> Iterator[str]:
    if absent := sorted(set(names) - set(ranking.names)):
        yield f"not ranked, for want of a run in this norm: {', '.join(absent)}."
    if difference := _effort_difference([one.effort for one in ranking.models]):
        yield (
            f"unequal effort ({difference}). A model that met a weaker search looks more robust than it is. "
            "Evaluate all in the same way."
        )
    clean = [one.clean_accuracy for one in ranking.models if one.clean_accuracy is not None]
    if clean and max(clean) - min(clean) > _CLEAN_GAP:
        yield (
            f"the order is by one class's recall alone, while clean accuracy runs from {min(clean):.1%} to "
            f"{max(clean):.1%}. A model gains recall by flagging more of the other classes, so compare both."
        )
    if ranking.cut:
        yield (
            f"areas end at radius {ranking.limit:.4g}. Some model is unbroken on {ranking.cut} samples, "
            "which were cut there."
        )


def _norms_to_rank(runs: Sequence[Run], asked: Sequence[str], pool: Pool | None) -> list[str]:
    present = list(dict.fromkeys(norm for run in runs for norm in run.norms))
    usable = [norm for norm in present if pool is None or norm in pool.norms]
    asked = list(dict.fromkeys(norm.lower() for norm in asked))
    if not usable or not set(asked) <= set(usable):
        in_pool = f", and the pool has {', '.join(pool.norms)}" if pool else ""
        raise InputError(
            f"Cannot rank in {', '.join(asked or present)}: the runs have {', '.join(present)}{in_pool}. "
            "Evaluate the models in that norm, or choose another."
        )
    return asked or usable


def _members(pool: Pool | None, norm: str, taken: set[str]) -> list[RankedModel]:
    members = []
    for member in pool.norms[norm] if pool else ():
        name = member.model
        while name in taken:
            name += " (pool)"
        taken.add(name)
        members.append(member.ranked(name))
    return members


@dataclass(frozen=True)
class CurveComparison:
    """A candidate beside a reference in one norm. The fields are the keys of `compare --json`."""

    norm: str
    budget: int
    curve: str
    """Where the candidate's lies: below, above, equal or crosses."""
    candidate_doi: float
    reference_doi: float
    lead_low: float
    lead_high: float
    """The 95% interval of the candidate's DOI less the reference's."""
    most_ahead: float
    ahead_at: float | None
    """The candidate's largest advantage in robust accuracy, and the least radius at which it has it."""
    most_behind: float
    behind_at: float | None


def compare_curves(candidate: Run, reference: Run, norm: str) -> CurveComparison:
    both = [RankedModel.of(candidate, norm, "candidate"), RankedModel.of(reference, norm, "reference")]
    ranking = NormRanking(norm, both)
    new, old = (ranking.names.index(one.name) for one in both)
    radii = np.unique([0.0, *both[0].distances, *both[1].distances])
    radii = radii[np.isfinite(radii)]
    accuracies = ranking.accuracies(radii)
    gap = accuracies[new] - accuracies[old]
    ahead, behind = bool(gap.max() > 0), bool(gap.min() < 0)
    low, high = statistics.interval(ranking.resampled[:, new] - ranking.resampled[:, old])
    return CurveComparison(
        norm=norm,
        budget=candidate.manifest.budget,
        curve="crosses" if ahead and behind else "above" if ahead else "below" if behind else "equal",
        candidate_doi=float(ranking.doi[new]),
        reference_doi=float(ranking.doi[old]),
        lead_low=float(low),
        lead_high=float(high),
        most_ahead=max(0.0, float(gap.max())),
        ahead_at=float(radii[gap.argmax()]) if ahead else None,
        most_behind=max(0.0, float(-gap.min())),
        behind_at=float(radii[gap.argmin()]) if behind else None,
    )
