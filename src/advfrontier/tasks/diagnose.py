"""Every check on an evaluation: the usual ones at length, and those that cost too much for every run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from advfrontier import progress
from advfrontier.data.drawing import fair_rows
from advfrontier.engine.diagnostics.black_box import fit_substitute
from advfrontier.engine.diagnostics.challenges import challenges, most_gain
from advfrontier.engine.diagnostics.probes import Probes, draw
from advfrontier.engine.ensembles.race import Race
from advfrontier.engine.ensembles.sequence import RAY_STEPS, BlackBoxSequence
from advfrontier.engine.evaluation import evaluated
from advfrontier.engine.loop import Search
from advfrontier.engine.preparation import Request
from advfrontier.engine.problem import open_problem
from advfrontier.engine.unit import norms_of
from advfrontier.errors import InputError
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.metrics.statistics import rdi
from advfrontier.models.classifier import MODEL, Classifier
from advfrontier.models.inside import layer_input
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.manifest import GoalSpec
from advfrontier.runs.run import Run
from advfrontier.runs.table import NO_CLASS
from advfrontier.runs.verdict import Indicator, write_review
from advfrontier.solvers import losses
from advfrontier.solvers.ledger import Ledger, Shard
from advfrontier.solvers.oracle import Scores
from advfrontier.threats.domain import Box
from advfrontier.threats.goal import Goal
from advfrontier.threats.norms import Linf, Norm
from advfrontier.threats.rowwise import TINY, total

_INNER_POINTS, _INNER_SHARE = 999, 0.95
_HARDNESS = 0.999
_CHANCES = 200
_MOST_MISSED = 0.05
_TRANSFER_QUERIES = 300
_PROBES = 32
_EFFORT = 4
_MOST_RDI_SHARDS = 32


@dataclass(frozen=True, kw_only=True)
class _Readouts(Goal):
    """Each row's own last layer."""

    weights: Tensor
    biases: Tensor

    def of_rows(self, rows: Tensor) -> "_Readouts":
        return replace(self, labels=self.labels[rows], weights=self.weights[rows], biases=self.biases[rows])

    def view(self, logits: Tensor) -> Tensor:
        margin = (logits * self.weights).sum(1, keepdim=True) + self.biases
        return torch.cat([torch.zeros_like(margin), margin], 1)


@dataclass(frozen=True)
class _Planter:
    headless: Classifier
    shard: Shard
    norm: Norm
    radius: float
    rows: int

    def readout(self, sample: int) -> tuple[Tensor, Tensor, bool] | None:
        """Its weights and bias, and whether noise finds the planted class. None if inseparable."""
        rng = np.random.default_rng(int(self.shard.ids[sample]))
        radii = _INNER_SHARE * self.radius * np.append(0, rng.random(_INNER_POINTS - 1) ** 0.25)
        inner = self._features(sample, rng, radii, on_surface=False)
        outer = self._features(sample, rng, np.full(1 + _CHANCES, self.radius * (1 - 1e-4)), on_surface=True)
        centred = inner - inner.mean(0)
        # Fisher's direction, with enough shrinkage that no feature counts merely for never having moved.
        covariance = centred.T @ centred / len(inner)
        covariance += (0.1 * covariance.diagonal().mean() + 1e-30) * torch.eye(len(covariance))
        weights = torch.linalg.solve(covariance, outer[0] - inner.mean(0))
        highest, planted = (inner @ weights).max(), outer[0] @ weights
        if not planted > highest:
            return None
        threshold = highest + _HARDNESS * (planted - highest)
        scale = self.shard.logits[sample].std().cpu() / (threshold - inner[0] @ weights)
        return scale * weights, -scale * threshold, bool((outer[1:] @ weights > threshold).any())

    def _features(self, sample: int, rng: np.random.Generator, radii: np.ndarray, on_surface: bool) -> Tensor:
        domain, clean = self.shard.domain, self.shard.clean[sample, None]
        box = domain.box(clean)
        lower, upper = box.lower[0].cpu().numpy(), box.upper[0].cpu().numpy()
        features = []
        for part in np.array_split(radii, -(-len(radii) // self.rows)):
            draws = np.array([self.norm.draw(rng, radius, lower, upper) for radius in part])
            delta = torch.tensor(draws).to(clean)
            if on_surface and not self.norm.discrete:
                outside = 1e6 * delta if self.norm.name == "linf" else delta
                delta = self.norm.project_(outside, delta.new_tensor(part)[:, None])
                delta *= float(part[0]) / self.norm.size(delta)
            with torch.no_grad():
                features.append(self.headless.logits(domain.place(clean.expand_as(delta), delta)))
        return torch.cat(features).cpu().double()


def binarisation(probes: Probes, radius: float) -> dict[str, Indicator]:
    """Plant an adversarial point, and see whether the attack finds it (Zimmermann et al., 2022).

    The model keeps all but its last linear layer. For each sample, a new last layer puts random points inside
    the ball in one class, and one point on its surface just barely in the other. `radius` is in the solvers'
    units. Empty where the test does not apply.
    """
    job, shard, classifier = probes.job, probes.unit.shard, probes.job.classifier
    if classifier.is_random or shard.domain.is_discrete or "surrogate" in job.manifest.model.repairs:
        return {}
    headless = replace(classifier, variant=layer_input(classifier, last=True), views=(MODEL,))
    rows = job.manifest.layout.batch_rows
    with torch.no_grad():
        features = torch.cat(list(map(headless.logits, shard.clean.split(rows))))
    if not features.shape[1]:
        return {}
    planter = _Planter(headless, shard, probes.norm, radius, rows)
    planted = {sample: made for sample in range(len(shard)) if (made := planter.readout(sample))}
    if not planted:
        return {}
    kept, (*readouts, by_chance) = list(planted), zip(*planted.values(), strict=True)
    weights, biases = (torch.stack(part).to(features) for part in readouts)
    labels = torch.zeros_like(shard.labels[kept])
    goal = _Readouts(GoalSpec(), labels, weights=weights, biases=biases[:, None])
    logits = goal.view(features[kept])
    binary = Shard(shard.ids[kept], shard.clean[kept], labels, logits, 0 * logits[:, :1], shard.domain, goal)
    ledger = Ledger(binary, probes.norm, job.manifest.budget, focus=probes.focus and radius)
    job.ensemble.spend(Search(headless, ledger, job.manifest.settings.seed, rows))
    missed = float(np.mean(ledger.distance > ON_THE_BALL * radius))
    return {
        "binarisation": Indicator(value=missed, limit=_MOST_MISSED, samples=len(kept)),
        "binarisation-by-chance": Indicator(value=float(np.mean(by_chance)), limit=None, samples=len(kept)),
    }


def fosc(delta: Tensor, ascent: Tensor, radius: Tensor, norm: Norm, box: Box) -> Tensor:
    """How much of the margin a further linear step could take within the radius (Wang et al., 2019).

    In linf, features at the box's edge have none to give.
    """
    if isinstance(norm, Linf):
        return total((box.clip_(ascent.sign() * radius) - delta) * ascent)
    return radius * norm.dual(ascent) - total(delta * ascent)


def _cross_entropy(scores: Scores) -> tuple[Tensor, Tensor]:
    return scores.logits.logsumexp(1, keepdim=True) - scores.true, scores.logits.softmax(1) - scores.true_hot


def gradient_indicators(probes: Probes) -> dict[str, Indicator]:
    """They are shown, and decide nothing."""
    delta, norm, oracle = probes.changes, probes.norm, probes.oracle(4)
    lengths = oracle.query(torch.zeros_like(delta), _cross_entropy).gradient_norm
    found = {"gradient-norm": Indicator(value=float(lengths.mean()), limit=None, samples=len(delta))}
    if (moved := delta.any(1)).any() and not norm.discrete:
        ascent, radius = -oracle.query(delta, losses.margin).gradient, norm.size(delta)
        share = fosc(delta, ascent, radius, norm, oracle.box) / (radius * norm.dual(ascent)).clamp_min(TINY)
        found["fosc"] = Indicator(value=float(share[moved].mean()), limit=None, samples=int(moved.sum()))
    return found


@dataclass(frozen=True)
class Transfer:
    source: Classifier | None
    """None for a small substitute, fitted to the model's answers (Papernot et al., 2017)."""

    def spend(self, search: Search) -> None:
        ledger, shard = search.ledger, search.ledger.shard
        source = self.source or fit_substitute(search.classifier, shard, search.batch_rows)
        logits = shard.view_of(torch.arange(len(shard)))(source.true_logits(shard.clean))
        seen_by_source = replace(shard, logits=logits, tolerance=1e-4 * logits.abs().amax(1, True))
        there = Ledger(seen_by_source, ledger.norm, _TRANSFER_QUERIES)
        Race().spend(Search(source, there, search.seed, search.batch_rows))
        here = Ledger(shard, ledger.norm, RAY_STEPS)
        sequence = BlackBoxSequence(replace(search, ledger=here), RAY_STEPS)
        sequence.along(shard.domain.offset(there.point, shard.clean), "transfer")
        ledger.offer(np.arange(len(shard)), torch.from_numpy(here.distance), here.point, "transfer")


def run_diagnosis(request: Request, folder: RunFolder, transfer_from: object = None) -> None:
    """Evaluate or resume, and add the diagnosis to the folder's review."""
    request = replace(request, reviewed=True)
    with _source(transfer_from, request) as source, evaluated(request, folder) as dispatcher:
        job, run = dispatcher.job, Run(folder)
        for norm in norms_of(job):
            if (review := run.reviews.get(norm.name)) is None or not review.done:
                continue
            progress.say(f"{norm.name}: running every check on up to {_PROBES} samples.")
            before, drawn = job.classifier.passes, draw(run, norm.name, _PROBES, attempt=_PROBES)
            found = _on_probes(Probes(job, drawn), source) if len(drawn.ids) else {}
            index = separation(run, _MOST_RDI_SHARDS * run.manifest.layout.shard_samples)
            if index and not run.manifest.data.attack_class:  # it compares classes
                found["rdi"] = index
            passes = review.passes + job.classifier.passes - before
            diagnosed = review.model_copy(update={"diagnosis": found, "passes": passes})
            write_review(folder, norm.name, diagnosed)


@contextmanager
def _source(model: object, request: Request) -> Iterator[Classifier | None]:
    if model is None:
        yield None
        return
    options = replace(request.options, weights=None, surrogate=None, expect_accuracy=None)
    with open_problem(model, request.data, request.samples, options) as problem:
        if not problem.classifier.has_gradients:
            raise InputError("The model to transfer from gives no gradient. Give one that does.")
        yield problem.classifier


def _on_probes(probes: Probes, source: Classifier | None) -> dict[str, Indicator]:
    found = challenges(probes, _EFFORT)
    found["transfer"] = probes.challenge(Transfer(source), most_gain(probes.job, probes.norm))
    if probes.job.classifier.has_gradients:
        found |= gradient_indicators(probes)
    sizes = probes.norm.size(probes.changes).median()
    radius = float(sizes) if probes.focus is None else probes.focus / probes.unit.unit
    return found | binarisation(probes, radius)


def separation(run: Run, samples: int) -> Indicator | None:
    """RDI of so many samples' clean logits, grouped by the predicted class."""
    begun = np.flatnonzero(run.clean.label != NO_CLASS)
    logits = run.gathered(None, begun[fair_rows(run.clean.label[begun], samples)])["logits"]
    logits = logits[np.isfinite(logits).all(1)]
    value = rdi(logits, logits.argmax(1))
    return None if value is None else Indicator(value=value, limit=None, samples=len(logits))
