"""The evidence for a verdict: what searches that fail in other ways take off the probes' results."""

from dataclasses import replace

from advfrontier.engine.diagnostics import remedies
from advfrontier.engine.diagnostics.black_box import black_box_checks
from advfrontier.engine.diagnostics.probes import Probes
from advfrontier.engine.diagnostics.remedies import LEAST_DESCENT, more_steps, remedy, restart
from advfrontier.engine.ensembles.by_need import MOST_QUERIES, search_by_need
from advfrontier.engine.ensembles.race_plan import FULL_BRACKET
from advfrontier.engine.unit import FAITHFUL, Job
from advfrontier.runs.verdict import ALL_CHALLENGERS, Indicator
from advfrontier.threats.norms import DenseNorm, Norm

_MOST_DISAGREEMENT = 0.15
_MOST_BOUNDARY_GAP = 0.1
_MOST_ROUNDING = 0.05
_LEAST_QUERIES = 300
_QUERIES_PER_VIEW = 100
_LEAST_BLACK_BOX_QUERIES = 2000


def most_gain(job: Job, norm: Norm) -> float:
    """Sparse norms have many local optima of about one size, and a vote places a boundary only roughly."""
    return 0.08 if job.classifier.is_random else 0.03 if isinstance(norm, DenseNorm) else 0.05


def probe_count(job: Job, has_failed: bool) -> int:
    samples = job.manifest.own_samples
    if has_failed or not job.is_plain:
        return min(max(samples // 4, 16), 48)
    return min(max(samples // 32, min(samples // 5, 6), 3), 32)


def _least_queries(job: Job) -> int:
    """Of a further search, whatever the run's budget."""
    if not job.classifier.has_gradients:
        return _LEAST_BLACK_BOX_QUERIES
    for_views = 0 if job.is_plain else _QUERIES_PER_VIEW * len(job.classifier.views)
    return min(_LEAST_QUERIES + for_views, FULL_BRACKET)


def challenges(probes: Probes, effort: int = 1) -> dict[str, Indicator]:
    """What each challenger that suits the model gains, and all together. `effort` scales their queries."""
    job, classifier, limit = probes.job, probes.job.classifier, most_gain(probes.job, probes.norm)
    attempt = -1 - probes.drawn.attempt
    if job.ensemble.proves:  # this search knows nothing of the trees, and so shares no fault in reading them
        return {
            "gradient-free": probes.challenge(remedy("black-box", _LEAST_BLACK_BOX_QUERIES, attempt), limit)
        }
    attacks = {name: remedy(name, effort * queries, attempt) for name, queries in _challengers(job).items()}
    if effort == 1 and job.can_tell_its_need and job.manifest.budget < FULL_BRACKET and probes.focus is None:
        # A further search as brief as the run may share its shortfall, so the default itself is the measure.
        attacks["more-steps"] = replace(
            attacks["more-steps"], attack=search_by_need, queries=MOST_QUERIES, afresh=True
        )
    found = {name: probes.challenge(attack, limit) for name, attack in attacks.items()}
    if job.manifest.model.fidelity is not None and (instability := probes.instability()):
        found["instability"] = instability
    if not classifier.is_random and not job.manifest.settings.fixed_radius:
        found["rounding"] = probes.rounding_share(_MOST_ROUNDING)
    if not classifier.has_gradients or _is_misled(probes):
        agreement = black_box_checks(probes)
    elif _is_rough(job, found) and not job.manifest.settings.fixed_radius:
        agreement = {"restart": _restart_disagreement(probes, effort)}
    else:
        agreement = {}
    together = probes.gain(probes.best["distance"], limit)
    # At one radius there is no distance to agree on, so there the challengers must break nothing.
    if "instability" in found and (agreement or (probes.focus is not None and not together.value)):
        found["instability"] = found["instability"].model_copy(update={"limit": None})
    return found | agreement | {ALL_CHALLENGERS: together}


def _restart_disagreement(probes: Probes, effort: int) -> Indicator:
    """With the default search once more, from scratch and with other draws."""
    manifest = probes.job.manifest
    again = restart(more_steps, effort * max(manifest.budget, FULL_BRACKET), probes.drawn.attempt)
    if manifest.model.has_steps:
        again = replace(again, then=replace(again, attack=remedies.cross_quantisation_steps, stream=""))
    shares = probes.disagreement(probes.distances_by(again), probes.norm.discrete)
    return probes.mean(shares, max(_MOST_DISAGREEMENT, probes.headroom / 2))


def _challengers(job: Job) -> dict[str, int]:
    """With their queries for each probe."""
    share = 0 if job.manifest.settings.fixed_radius else min(job.manifest.budget // 4, FULL_BRACKET)
    others = ["averaged-gradients", "nearest-class", "gradient-free", "decisions"]
    others += ["steps"] if job.manifest.model.has_steps else []
    brief = dict.fromkeys(others if job.classifier.has_gradients else (), 100 if job.is_plain else 200)
    if job.is_plain:  # there these two can find only a gross fault, which shows at once
        brief |= dict.fromkeys(("gradient-free", "decisions"), 50)
    count = len(job.classifier.views)
    views = {"other-views": min(LEAST_DESCENT * count, FULL_BRACKET)} if count > 1 else {}
    below = {"smaller-radius": FULL_BRACKET // 2} if job.manifest.model.has_steps else {}
    return {"more-steps": max(_least_queries(job), share)} | views | below | brief


def _is_misled(probes: Probes) -> bool:
    """Whether no gradient is known to describe the model at the points that were found."""
    faithful = [view for view in probes.job.classifier.views if view.is_faithful]
    vouching = (view.is_of_the_model or probes.boundary_gap(view) <= _MOST_BOUNDARY_GAP for view in faithful)
    return probes.job.classifier.misleads and not any(vouching)


def _is_rough(job: Job, found: dict[str, Indicator]) -> bool:
    """Whether a search may creep, so that a small gain says nothing."""
    is_unstable = "instability" in found and found["instability"].fires
    return is_unstable or job.classifier.capture is None or (job.manifest.model.fidelity or 0) < FAITHFUL
