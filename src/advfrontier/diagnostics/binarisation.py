"""The binarisation test (Zimmermann et al., 2022): plant an adversarial point, and see whether it is found.

The model keeps all but its last linear layer. For each sample, a new last layer puts random points inside
the ball in one class, and one point on its surface just barely in the other.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.probes import Probes
from advfrontier.engine.search import Search
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.models.classifier import Classifier
from advfrontier.models.layer_inputs import last_layer_input
from advfrontier.models.ledger import Ledger, Shard
from advfrontier.models.views import MODEL
from advfrontier.runs.problem import GoalFacts
from advfrontier.runs.review import Indicator
from advfrontier.threats.goal import Goal
from advfrontier.threats.norm import Norm

_INNER_POINTS = 999
_INNER_SHARE = 0.95
_HARDNESS = 0.999
_CHANCES = 200
_MOST_MISSED = 0.05


@dataclass(frozen=True, kw_only=True)
class _Readouts(Goal):
    """Each row's own last layer."""

    weights: Tensor
    biases: Tensor

    def of_rows(self, index: Tensor) -> "_Readouts":
        return replace(
            self, labels=self.labels[index], weights=self.weights[index], biases=self.biases[index]
        )

    def view(self, logits: Tensor) -> Tensor:
        lead = (logits * self.weights).sum(1, keepdim=True) + self.biases
        return torch.cat([torch.zeros_like(lead), lead], 1)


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
        scatter = centred.T @ centred / len(inner)
        scatter += (0.1 * scatter.diagonal().mean() + 1e-30) * torch.eye(len(scatter))
        weights = torch.linalg.solve(scatter, outer[0] - inner.mean(0))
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
            delta = torch.tensor(np.array([self.norm.draw(rng, radius, lower, upper) for radius in part])).to(
                clean
            )
            if on_surface and not self.norm.discrete:
                delta = self.norm.project_(
                    delta * (1e6 if self.norm.name == "linf" else 1), delta.new_tensor(part)[:, None]
                )
                delta *= float(part[0]) / self.norm.size(delta)
            with torch.no_grad():
                features.append(self.headless.logits(domain.place(clean.expand_as(delta), delta)))
        return torch.cat(features).cpu().double()


def binarisation(probes: Probes, radius: float) -> dict[str, Indicator]:
    """Empty where the test does not apply. `radius` is in the solvers' units."""
    job, shard, classifier = probes.job, probes.unit.shard, probes.job.classifier
    if classifier.is_random or shard.domain.is_discrete or "surrogate" in job.manifest.model.repairs:
        return {}
    headless, rows = replace(classifier, passes=0, views=(MODEL,)), job.manifest.layout.batch_rows
    headless.fast = headless.fast_eager = last_layer_input(classifier)
    with torch.no_grad():
        features = torch.cat(list(map(headless.logits, shard.clean.split(rows))))
    if not features.shape[1]:
        return {}
    planter = _Planter(headless, shard, probes.norm, radius, rows)
    planted = {sample: made for sample in range(len(shard)) if (made := planter.readout(sample))}
    if not planted:
        return {}
    kept, (weights, biases, by_chance) = list(planted), zip(*planted.values(), strict=True)
    labels = torch.zeros_like(shard.labels[kept])
    goal = _Readouts(
        GoalFacts(),
        labels,
        weights=torch.stack(weights).to(features),
        biases=torch.stack(biases).to(features)[:, None],
    )
    logits = goal.view(features[kept])
    two_classes = Shard(
        shard.ids[kept], shard.clean[kept], labels, logits, 0 * logits[:, :1], shard.domain, goal
    )
    ledger = Ledger(two_classes, probes.norm, job.manifest.budget, focus=probes.focus and radius)
    job.ensemble.spend(Search(headless, ledger, job.manifest.settings.seed, rows))
    classifier.passes += headless.passes
    missed = float(np.mean(ledger.distance > ON_THE_BALL * radius))
    return {
        "binarisation": Indicator(value=missed, limit=_MOST_MISSED, samples=len(kept)),
        "binarisation-by-chance": Indicator(value=float(np.mean(by_chance)), limit=None, samples=len(kept)),
    }
