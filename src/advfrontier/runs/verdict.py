"""Whether a run's numbers can be trusted: the indicators of attack failure, and the findings that follow.

The indicators I1 to I6 are those of Pintor et al. (2022), https://arxiv.org/abs/2106.09947. docs/verdict.md
defines them all, and review.json stores those that the checks measured.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Final, Literal, NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from advfrontier.config.documents import Sealed, Strict
from advfrontier.errors import InputError
from advfrontier.runs import upgrade
from advfrontier.runs.certificates import BRANCHING, EXACT_TREES
from advfrontier.runs.findings import Finding, fact, warning
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import CROSS_CHECK, Settings, ThreatMetadata
from advfrontier.runs.store import StoredDocument
from advfrontier.runs.table import Status

if TYPE_CHECKING:
    from advfrontier.runs.run import Run

_VERSION: Final = 3
CHALLENGERS: Final = 2
"""Numbers the set of challengers that this release uses."""
ALL_CHALLENGERS = "challengers"
_MORE_SEARCH = "Raise --budget, or use the default search"
_OR_SURROGATE = f"{_MORE_SEARCH}; or give a --surrogate."
_DEAD_SHARE = 0.5
_WIDEST_BRACKET, _MOST_UNDECIDED = 0.03, 0.01
_EXACT, _FLOAT32_STEP = 0.998, 1.2e-7
_SQUARE_HELPS = 0.002
_LARGE_GAIN_BY_BRANCHING = 0.1
_LEAST_TELLING_GAIN = 3
"""The fewest samples that a threat's random search must add before that counts against the gradients."""


class Indicator(Strict):
    """One measurement of a check. Above its limit, it makes the run inconclusive."""

    value: Annotated[FiniteFloat, Field(gt=-1e100, lt=1e100)]
    limit: FiniteFloat | None
    """None if it is only shown."""
    samples: NonNegativeInt
    interval: tuple[FiniteFloat, FiniteFloat] | None = None
    """At 95%, if the value is a mean over the probes."""
    largest: FiniteFloat | None = None
    """On any one probe."""

    @property
    def fires(self) -> bool:
        return self.limit is not None and self.value > self.limit

    @property
    def outcome(self) -> str:
        return "shown" if self.limit is None else "FAILED" if self.fires else "passed"


class NormReview(Strict):
    """The state of the checks in one norm."""

    budget: PositiveInt
    """Of the results that were checked."""
    rounds: tuple[tuple[str, ...], ...] = ()
    """The remedies, in the order in which they were decided on."""
    challengers: PositiveInt = CHALLENGERS
    """The set that was used."""
    done: bool = False
    indicators: dict[str, Indicator] = {}  # noqa: RUF012
    """As measured after the last remedy."""
    diagnosis: dict[str, Indicator] = {}  # noqa: RUF012
    """What `diagnose` measured besides."""
    passes: NonNegativeInt = 0

    @property
    def remedies(self) -> list[str]:
        return [remedy for round_ in self.rounds for remedy in round_]


class Review(Sealed):
    format: Literal["advfrontier-review"] = "advfrontier-review"
    version: Literal[3] = _VERSION
    stamp_key: str = ""
    """That of its run."""
    norms: dict[str, NormReview] = {}  # noqa: RUF012


_FILE = StoredDocument(
    "review", Review, _VERSION, 1, "Delete it, and run the same evaluation again.", name="review.json"
)


def read_review(folder: RunFolder, budget: int) -> dict[str, NormReview]:
    """By norm. Of a review of the results at another budget, only its cost is left."""
    upgraded = partial(upgrade.review, has_steps=lambda: folder.manifest().model.has_steps)
    if (stored := folder.read(replace(_FILE, upgrade=upgraded))) is None:
        return {}
    if stored.stamp_key != folder.manifest().stamp_key:
        raise InputError(f"{folder.path / _FILE.name} is damaged, or is that of another run. {_FILE.fix}")
    return {
        norm: review if review.budget == budget else NormReview(budget=budget, passes=review.passes)
        for norm, review in stored.norms.items()
    }


def write_review(folder: RunFolder, norm: str, review: NormReview) -> None:
    norms = read_review(folder, review.budget) | {norm: review}
    folder.write(_FILE, Review(stamp_key=folder.manifest().stamp_key, norms=norms))


class Wording(NamedTuple):
    """How a check is named, and what is said if it fails."""

    title: str
    message: str = ""
    """May use the indicator's `value`, its `samples`, and their product `count`."""
    next_step: str = f"{_MORE_SEARCH}."


CHECKS = {
    "dead-gradients": Wording(
        "I1 unavailable gradients",
        "most gradients were zero or not finite for {count} of {samples} samples, so their distances may be "
        "far too large.",
        "Give the model a backward pass that does not vanish, or a --surrogate.",
    ),
    "instability": Wording(
        "I2 unstable predictions",
        "the margin jumps by {value:.0%} when a point barely moves, so no gradient describes the model.",
        "Give a smooth version of the model as --surrogate.",
    ),
    "rejected": Wording("I3 successes that did not verify"),
    "more-steps": Wording("I4 gain from more steps", "a further search {gain}."),
    "stretched": Wording(
        "I5 points that did not transfer",
        "{count} of {samples} points fooled the searched variant, but the real model only farther out.",
        "Give the model itself in a differentiable form.",
    ),
    "unbroken": Wording(
        "I6 unbroken at any radius",
        "{count} samples were not broken at any radius, and count as robust at all.",
        "Unless the model has one answer everywhere, the attack fell short: raise the budget, use the race, "
        "or check that the model returns logits.",
    ),
    "bracket": Wording(
        "width of the bracket",
        "the proved lower bounds lie {value:.1%} below the distances on average, so those may be too large.",
        "Raise --budget, or give the one radius that matters as --focus.",
    ),
    "undecided": Wording(
        "samples neither broken nor proved",
        "{count} of {samples} samples count as robust, but that has not been proved.",
        "Raise --budget.",
    ),
    "gradient-free": Wording(
        "gain from a gradient-free search",
        "a search without gradients {gain}, so the attack is weak or the gradients are masked.",
        _OR_SURROGATE,
    ),
    "averaged-gradients": Wording("gain from averaged gradients", "averaged gradients {gain}."),
    "other-views": Wording("gain from other views", "other views of the model {gain}."),
    "smaller-radius": Wording(
        "gain from a search at a smaller radius", "a search at one smaller radius {gain}."
    ),
    "nearest-class": Wording(
        "gain from the nearest other class", "a search from samples of other classes {gain}."
    ),
    "decisions": Wording(
        "gain from a walk by labels alone",
        "a search by labels alone {gain}, so the attack is weak or the scores mislead it.",
        _OR_SURROGATE,
    ),
    "rounding": Wording(
        "share of the margin kept against rounding",
        "the model's scores round so coarsely that a point needs a further {value:.0%} of its margin to "
        "count, so distances are about that much too large.",
        "Evaluate the model in a higher precision, or without a large offset in its scores.",
    ),
    "restart": Wording(
        "disagreement of a restart",
        "a search from scratch ended {value:.0%} away from these distances on {samples} samples tried, so "
        "neither is likely to be near the least.",
        "Raise --budget, or give a smooth version of the model as --surrogate.",
    ),
    "control": Wording(
        "excess on a substitute with known distances",
        "on a substitute for the model, the search without gradients ended {value:.0%} farther out than one "
        "with them, so it is too weak for this input and norm.",
        "Raise --budget, or give the model in a differentiable form or a stand-in as --surrogate.",
    ),
    ALL_CHALLENGERS: Wording("gain from all challengers", "the challengers together {gain}."),
    "steps": Wording("gain from stopping at each step", "moving features only to the next step {gain}."),
    "transfer": Wording(
        "gain from transfer", "points from another model {gain}.", "Give a model like that as --surrogate."
    ),
    "binarisation": Wording(
        "planted points missed",
        "the attack missed {count} of {samples} adversarial points that were planted for it.",
        _OR_SURROGATE,
    ),
    "binarisation-by-chance": Wording("planted points found by noise"),
    "fosc": Wording("FOSC, scale-free"),
    "gradient-norm": Wording("mean input-gradient norm"),
    "rdi": Wording("RDI"),
}


def tallied(run: "Run", norm: str) -> dict[str, Indicator]:
    """The indicators that every search keeps count of."""
    columns, manifest = run.table(norm).columns, run.manifest
    status = columns["status"]
    searched = int(np.isin(status, (Status.BROKEN, Status.UNBROKEN, Status.ERROR)).sum())

    def rate(happened: np.ndarray, limit: float | None) -> Indicator:
        return Indicator(value=np.count_nonzero(happened) / max(searched, 1), limit=limit, samples=searched)

    is_dead = columns["detours"] > _DEAD_SHARE * (columns["detours"] + columns["live_gradients"])
    found = {
        "dead-gradients": rate(is_dead & (status != Status.ERROR), 0),
        "rejected": rate(columns["rejected"], None),  # each is an error, and is reported as one
        "stretched": rate(columns["stretched"], 0.05),
    }
    if threat := manifest.settings.threats.get(norm):
        found["dead-gradients"] = rate(is_dead & _rests_on_gradients(threat, status), 0)
    elif manifest.settings.ensemble == EXACT_TREES:
        is_searched = np.isin(status, (Status.BROKEN, Status.UNBROKEN))
        distances, proved = columns["distance"][is_searched], run.certified(norm)[is_searched]
        if (focus := run.focus(norm)) is not None:
            return found | {
                "undecided": rate((distances > focus * (1 + 1e-9)) & ~(proved >= focus), _MOST_UNDECIDED)
            }
        proved += _FLOAT32_STEP * min(manifest.data.domain.unit, 1)  # which no budget could close
        with np.errstate(invalid="ignore"):
            widths = np.where(proved >= distances, 0, np.nan_to_num(1 - proved / distances, nan=1))
        mean, largest = widths.sum() / max(searched, 1), widths.max(initial=0)
        found["bracket"] = Indicator(value=mean, limit=_WIDEST_BRACKET, samples=searched, largest=largest)
    elif not manifest.settings.fixed_radius:
        # One fixed column can leave a sample truly unbreakable. A mask over less than half an image cannot.
        shape, fixed = manifest.data.shape, len(manifest.data.domain.immutable)
        decides = manifest.reviewed and (not fixed or (len(shape) > 1 and 2 * fixed < math.prod(shape)))
        found["unbroken"] = rate(status == Status.UNBROKEN, 0.01 if decides else None)
    return found


def _rests_on_gradients(threat: ThreatMetadata, status: np.ndarray) -> np.ndarray:
    """Which samples' results do, since queries cannot cover the parameters. A strength is a result too."""
    reported = [Status.UNBROKEN] if threat.is_universal else [Status.UNBROKEN, Status.BROKEN]
    return np.isin(status, reported) & (threat.usual_gain is not None)


def _finding_of(name: str, indicator: Indicator, norm: str | None, settings: Settings) -> Finding:
    value, samples, (_, template, next_step) = indicator.value, indicator.samples, CHECKS[name]
    on_accuracy = f"lowered robust accuracy by about {100 * value:.0f} points"
    change = on_accuracy if settings.focus else f"shortened the distances by {value:.0%}"
    gain = f"{change} on {samples} samples tried"
    message = template.format(value=value, samples=samples, count=round(value * samples), gain=gain)
    if settings.fixed_radius and next_step.startswith(_MORE_SEARCH):
        next_step = "Use the default search, with --focus."
    return Finding(check=name, message=message, next_step=next_step, norm=norm)


def findings_in(run: "Run", norm: str) -> Iterator[Finding]:
    """All that is wrong with the results in one norm, or worth knowing about them."""
    yield from _missing_work(run, norm)
    if norm in run.threats:
        yield from _findings_on_threat(run, norm)
    fired = {name: one for name, one in run.indicators(norm).items() if one.fires}
    for name, indicator in fired.items():
        if name != ALL_CHALLENGERS or len(fired) == 1:
            yield _finding_of(name, indicator, norm, run.manifest.settings)
    if len(wrong := np.flatnonzero(run.certified(norm) > run.column(norm, "distance"))):
        message = (
            f"{len(wrong)} certified radii (first: sample {wrong[0]}) exceed a verified distance, so the "
            "certified network is not the model that was attacked."
        )
        next_step = "Trust no certificate in this folder, and report the fault."
        yield Finding(check="certificate", message=message, next_step=next_step, norm=norm)
    yield from (warning(text, norm) for text in _warnings(run, norm))
    yield from _facts_on_proofs(run, norm)
    yield from _findings_on_branching(run, norm)


def _findings_on_branching(run: "Run", norm: str) -> Iterator[Finding]:
    if not (is_found := run.column(norm, "solver") == BRANCHING).any():
        return
    gain = float(np.max(1 - run.column(norm, "distance")[is_found] / run.within_budget(norm)[is_found]))
    text = f"Branch and bound lowered {is_found.sum():,} of the distances in {norm}, by up to {gain:.1%}."
    if gain > _LARGE_GAIN_BY_BRANCHING:
        yield warning(f"{text} The search may have missed as much elsewhere, so certify those samples too.")
    else:
        yield fact(text)


def _facts_on_proofs(run: "Run", norm: str) -> Iterator[Finding]:
    if (bracket := run.indicators(norm).get("bracket")) is None or not bracket.samples:
        return
    proved, distances = run.certified(norm)[run.correct], run.column(norm, "distance")[run.correct]
    exact, safe = np.sum(proved >= _EXACT * distances), np.isinf(proved).sum()
    text = f"In {norm}, {exact:,} of {len(proved):,} distances are proved to be the least, within 0.2%."
    yield fact(f"{text} No allowed change breaks {safe:,} of them." if safe else text)


def _missing_work(run: "Run", norm: str) -> Iterator[Finding]:
    status, manifest, review = run.column(norm, "status"), run.manifest, run.reviews.get(norm)
    of_all, again = f"of {manifest.data.samples} samples", "Run the same evaluation again to finish them."
    if manifest.settings.part is not None:
        again = "This is one part of a run. Finish every part, and join them with `advfrontier merge`."
    if count := np.sum(status == Status.UNFINISHED):
        message = f"{count} {of_all} are unfinished, and do not count as robust."
        yield Finding(check="unfinished", message=message, next_step=again, norm=norm)
    elif manifest.reviewed and norm not in manifest.settings.threats and not (review and review.done):
        message = "the checks on the results are unfinished."
        yield Finding(check="unfinished", message=message, next_step=again, norm=norm)
    if len(failed := np.flatnonzero(status == Status.ERROR)):
        message = (
            f"{len(failed)} {of_all} (first: sample {failed[0]}) ended in an error, and do not count as "
            "robust. The model gave them non-finite outputs, no gradient, or another answer on verification."
        )
        retry = "Check it on those samples. The same evaluation tries them again."
        yield Finding(check="error", message=message, next_step=retry, norm=norm)


def _findings_on_threat(run: "Run", name: str) -> Iterator[Finding]:
    """What a threat beyond norms has in place of the challengers."""
    threat, table = run.manifest.settings.threats[name], run.table(name)
    status = table.columns["status"]
    if threat.tier == "fast" and run.manifest.reviewed:
        message = "the budget covers only a coarse search, which cannot show that a model is robust."
        yield Finding(check="tier", message=message, next_step="Leave out --budget.", norm=name)
    if not _rests_on_gradients(threat, status).any():
        return
    for check, texts in threat.doubts.items():
        yield from (Finding.from_text(check, text, name) for text in texts)
    gain = table.stages[CROSS_CHECK].broke if CROSS_CHECK in table.stages else 0
    attacked = np.isin(status, (Status.BROKEN, Status.UNBROKEN)).sum()
    had_gradients = any(stage.access == "gradients" for stage in table.stages.values())
    if had_gradients and gain >= max(threat.usual_gain * attacked, _LEAST_TELLING_GAIN):
        message = (
            f"a search without gradients broke {gain} of {attacked} samples that gradients had not, which "
            "points to masked gradients."
        )
        next_step = "Raise --budget or an audit's tier, or give a smooth version of the model as --surrogate."
        yield Finding(check="gradient-free", message=message, next_step=next_step, norm=name)


def _warnings(run: "Run", norm: str) -> Iterator[str]:
    radius, settings = run.focus(norm), run.manifest.settings
    if norm in run.threats and radius is not None:
        yield "it was fitted on these very samples, and answers for its own radius alone."
    elif settings.fixed_radius and radius is not None:
        yield f"{settings.ensemble} searched at eps {radius:.6g}, and answers for that radius alone."
        squared = np.mean((run.column(norm, "solver") == "square") & (run.robust_distances(norm) <= radius))
        if squared > _SQUARE_HELPS:
            yield f"Square broke {squared:.1%} of the samples where gradients failed, as if masked."
    elif radius is not None:
        yield (
            f"this run is focused on eps {radius:.6g}. The curve below that is loose, and overstates "
            "robustness, as does the median. Above it the curve is less tight than usual."
        )
    if (unbroken := run.indicators(norm).get("unbroken")) and unbroken.value and not unbroken.fires:
        yield str(_finding_of("unbroken", unbroken, None, settings))
    if count := np.count_nonzero(run.column(norm, "non_finite")):
        yield f"the model gave non-finite outputs near {count} samples; none counted."
    if (review := run.reviews.get(norm)) and review.done and review.challengers < CHALLENGERS:
        yield "an earlier release gave the verdict, by weaker checks. Run the same evaluation again."
    if review and review.remedies:
        remedies = ", ".join(review.remedies)
        yield f"the checks called for remedies outside the budget: {remedies}. --no-remedies leaves them out."
