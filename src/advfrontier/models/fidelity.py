"""How well a form's gradient tells where its answers change."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advfrontier.errors import ModelError
from advfrontier.models.classifier import Classifier
from advfrontier.models.model import Forward
from advfrontier.threats.domain import Domain
from advfrontier.threats.rowwise import total

_NUDGES = (1e-3, 1e-2, 1e-1, 1e-4, 0.3)
"""Of the input's range. Each model is nearly linear at its own scale, and a rounded one at a coarse one."""
EXACT = 0.95


@dataclass(frozen=True)
class Gradients:
    """A form's logits at the trial points, and the gradients of their leading margins."""

    classifier: Classifier
    forward: Forward
    points: Tensor
    logits: Tensor
    values: Tensor

    @classmethod
    def of(cls, classifier: Classifier, forward: Forward, points: Tensor) -> "Gradients":
        """Raises `ModelError` if there are none."""
        classifier.repeat_draw()
        logits, gradient = classifier.both_ways(points, forward)
        usable = gradient.isfinite().all(1) & (gradient != 0).any(1)
        if not usable.any():
            raise ModelError("Its backward pass gives only zeros, or values that are not finite.")
        return cls(classifier, forward, points, logits, gradient.nan_to_num(0, 0, 0) * usable[:, None])

    def point_like(self, other: "Gradients", share: float = 0.9) -> bool:
        """Whether the two have one direction, at so many of the points."""
        cosines = torch.cosine_similarity(self.values.double(), other.values.double(), eps=1e-300)
        neither = ~(self.values.any(1) | other.values.any(1))
        return float(((cosines > 0.99) | neither).float().mean()) >= share

    def fidelity(self, domain: Domain, along_gradient: bool = False) -> float | None:
        """The correlation of the changes that the gradients predict with the real ones, under random nudges.

        None if the model is random, and its draws cannot be repeated.
        """
        classifier, points, free = self.classifier, self.points, domain.relaxed()
        if classifier.is_random and not torch.allclose(self._at(points), self._at(points), 1e-4, 1e-6):
            return None
        gradient, contrast = domain.pull_back_(self.values.clone()), classifier.contrast(self.logits)
        noise = np.random.default_rng(0).standard_normal(tuple(points.shape), dtype=np.float32)
        direction = gradient.sign() if along_gradient else torch.from_numpy(noise).to(points)
        fidelity = -1.0
        for nudge in _NUDGES:
            ends = [free.place(points, sign * nudge * direction) for sign in (1, -1)]
            above, below = map(self._at, ends)
            real = total((above - below) * contrast).nan_to_num(0, 0, 0).cpu().double()
            predicted = total(gradient * free.offset(*ends)).cpu().double()
            sizes = real.norm() * predicted.norm()
            fidelity = max(fidelity, float((real * predicted).sum() / sizes) if sizes > 0 else 0.0)
            if fidelity >= EXACT:
                break
        return fidelity

    def _at(self, points: Tensor) -> Tensor:
        self.classifier.repeat_draw()
        with torch.no_grad():
            return self.classifier.logits(points, self.forward)
