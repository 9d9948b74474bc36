"""Finding poisoned rows. No detector is told the target class or the trigger."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score
from torch import Tensor

from advfrontier.risks.models import BATCH, Records
from advfrontier.risks.poisoning.attacks import pixel_places
from advfrontier.risks.poisoning.learner import Retrained, TrainTest

LEAST_CLASSES = 4
"""Among fewer, the median deviation cannot tell an outlier."""

_STEPS = 200
_INPUTS = 16
_ROUND = 5
_ENOUGH_SUCCESS = 0.95
_DEVIATIONS_IN_A_MAD = 1.4826
_SUSPECT_INDEX = 2

_SPECTRAL_EXCESS = 1.5
_COMPONENTS = 10
_LEAST_SILHOUETTE = 0.7
"""Along the line between the centres. Halves of one normal cluster have about 0.56."""
_OVERLAYS = 16
_FALSE_ALARMS = 0.01
_CALIBRATION_ROWS = 2000


@dataclass(frozen=True)
class Recovered:
    masks: Tensor
    """In 0..1, for each class and feature. All ones where no trigger was found."""
    patterns: Tensor
    widths: Tensor

    @property
    def anomaly(self) -> Tensor:
        """By how many deviations each class's mask is smaller than the median."""
        shortfall = self.masks.mean(1).quantile(0.5) - self.masks.mean(1)
        return shortfall / (_DEVIATIONS_IN_A_MAD * shortfall.abs().quantile(0.5)).clamp_min(1e-6)

    @property
    def suspects(self) -> list[int]:
        return (self.anomaly > _SUSPECT_INDEX).nonzero()[:, 0].tolist()

    def gap(self, label: int, points: Tensor) -> Tensor:
        weights = self.masks[label] / self.widths.where(self.widths > 0, torch.inf)
        return (points - self.patterns[label]).abs_() @ weights


def recover_triggers(splits: TrainTest, model: Retrained, seed: int) -> Recovered:
    """Neural Cleanse: a class with a backdoor is reached by an unusually small mask.

    Wang et al. (2019), https://doi.org/10.1109/SP.2019.00031.
    """
    low, high = splits.train.x.aminmax(dim=0)
    cells, pixels = torch.arange(len(low)), pixel_places(splits)
    if pixels is not None:  # a pixel's channels share a mask, and any pixel can be black or white
        cells[pixels] = torch.arange(pixels[0].numel()).view_as(pixels[0])
        low[pixels], high[pixels] = low[pixels].amin((1, 2), True), high[pixels].amax((1, 2), True)
    free = (high > low).index_fill(0, torch.tensor(splits.spec.immutable, dtype=torch.long), False)
    rng, classes = np.random.default_rng(seed), len(splits.classes)
    masks, patterns = torch.ones(classes, len(low)), low.repeat(classes, 1)
    for labels in torch.arange(classes).split(BATCH // _INPUTS):
        count, wanted = len(labels), labels.repeat_interleave(_INPUTS)
        opacity = torch.full((count, int(cells.max()) + 1), -2.0, requires_grad=True)
        shade = torch.zeros(count, len(low), requires_grad=True)
        optimiser = torch.optim.Adam([opacity, shade], lr=0.3, betas=(0.5, 0.9))
        penalty, success = torch.full((count,), 0.01), torch.zeros(count)
        for step in range(1, _STEPS + 1):
            x = splits.held_out.x[rng.integers(len(splits.held_out), size=_INPUTS)]
            mask, pattern = opacity.sigmoid()[:, cells] * free, low.lerp(high, shade.sigmoid())
            logits = model.differentiable_logits(x.lerp(pattern[:, None], mask[:, None]).flatten(0, 1))
            loss = F.cross_entropy(logits, wanted, reduction="sum") / _INPUTS
            loss = loss + penalty @ opacity.sigmoid().sum(1)
            opacity.grad, shade.grad = torch.autograd.grad(loss, [opacity, shade])
            optimiser.step()
            success += (logits.argmax(1) == wanted).view(count, -1).float().mean(1) / _ROUND
            if step % _ROUND == 0:  # a mask's penalty rises while it sends enough inputs to its class
                works = success >= _ENOUGH_SUCCESS
                better = works & (mask.sum(1) < masks[labels].sum(1))
                masks[labels[better]] = mask.detach()[better]
                patterns[labels[better]] = pattern.detach()[better]
                penalty, success = penalty * torch.where(works, 1.5, 1 / 1.5), torch.zeros(count)
    return Recovered(masks, patterns, high - low)


@dataclass(frozen=True)
class Defender:
    """Has the training rows, the model that they gave, and the held-out data, which is trusted."""

    splits: TrainTest
    train: Records
    model: Retrained
    expected: int
    """How many rows may be poisoned."""
    seed: int

    def flags(self, detector: str) -> Tensor:
        """For each training row, whether it is taken for poison."""
        flags = torch.zeros(len(self.train), dtype=torch.bool)
        for rows in getattr(self, f"_{detector}")():
            flags[rows] = True
        return flags

    @cached_property
    def recovered(self) -> Recovered:
        return recover_triggers(self.splits, self.model, self.seed)

    @cached_property
    def _components(self) -> list[tuple[Tensor, Tensor]]:
        """Each class's rows, and the leading principal components of their features."""
        found = []
        for label in self.train.y.unique():
            rows = (self.train.y == label).nonzero()[:, 0]
            features = self.model.features(self.train.x[rows]).double()
            left, sizes, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
            found.append((rows, (left * sizes)[:, :_COMPONENTS]))
        return found

    @cached_property
    def _trusted(self) -> Tensor:
        order = np.random.default_rng(self.seed).permutation(len(self.splits.held_out))
        return torch.as_tensor(self.splits.held_out.x[order[:_CALIBRATION_ROWS]])

    def _spectral(self) -> Iterator[Tensor]:
        """Tran et al. 2018, in the one class whose first component varies most, and at most half of it."""
        rows, components = max(self._components, key=lambda one: float(one[1][:, 0].square().mean()))
        count = min(math.ceil(_SPECTRAL_EXCESS * self.expected), len(rows) // 2)
        yield rows[components[:, 0].abs().topk(count).indices]

    def _clustering(self) -> Iterator[Tensor]:
        """Chen et al. 2018: the smaller of two clusters, in any class where they are well apart."""
        for rows, components in self._components:
            if len(rows) <= _COMPONENTS or components[:, 0].std() < 1e-9:
                continue
            means = KMeans(2, n_init=4, random_state=self.seed % 2**32).fit(components.numpy())
            clusters, along = means.labels_, components.numpy() @ np.diff(means.cluster_centers_, axis=0).T
            smaller = clusters == np.bincount(clusters).argmin()
            every = math.ceil(len(rows) / _CALIBRATION_ROWS)
            some = np.concatenate([np.flatnonzero(side)[::every] for side in (smaller, ~smaller)])
            if silhouette_score(along[some], clusters[some]) > _LEAST_SILHOUETTE:
                yield rows[smaller]

    def _strip(self) -> Iterator[Tensor]:
        """Gao et al. 2019: a triggered input keeps a sure answer whatever is laid over it."""
        domain = self.splits.domain
        overlays = domain.offset(self._trusted[:_OVERLAYS], self._trusted.median(0).values)

        def entropy(points: Tensor) -> Tensor:
            shares = (self.model.logits(domain.place(points, one)).double().softmax(1) for one in overlays)
            return torch.stack([torch.special.entr(share).sum(1) for share in shares]).mean(0)

        scores = torch.cat([entropy(part) for part in self.train.x.split(_CALIBRATION_ROWS)])
        yield scores < entropy(self._trusted).quantile(_FALSE_ALARMS)

    def _recovery(self) -> Iterator[Tensor]:
        """The rows of a suspect class that are nearer to its recovered trigger than trusted inputs are."""
        for label in self.recovered.suspects:
            least = self.recovered.gap(label, self._trusted).quantile(_FALSE_ALARMS)
            yield (self.train.y == label) & (self.recovered.gap(label, self.train.x) < least)
