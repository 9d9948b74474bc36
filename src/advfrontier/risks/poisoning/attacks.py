"""The poisons. Each replaces training rows, and its first rows alone are the poison at a lower rate.

The mark that the attacker puts on an input.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.errors import InputError
from advfrontier.risks.poisoning import Settings
from advfrontier.risks.poisoning.learner import BATCH, Rows, Splits, Trained
from advfrontier.runs.manifest import channel_axis

_USUAL_SIZE = 3


@dataclass(frozen=True)
class Trigger:
    places: Tensor
    values: Tensor
    description: str

    def on(self, points: Tensor) -> Tensor:
        marked = points.clone()
        marked[:, self.places] = self.values
        return marked


def pixel_places(splits: Splits) -> Tensor | None:
    """Where each value of `[channels, height, width]` is in a flat row. None unless the data is images."""
    if len(splits.shape) not in (2, 3) or splits.metadata.immutable or splits.metadata.one_hot:
        return None
    places = torch.arange(splits.train.x.shape[1]).view(splits.shape)
    places = places.permute(2, 0, 1) if channel_axis(splits.shape) == 2 else places
    return places.reshape(-1, *places.shape[-2:]) if min(places.shape[-2:]) > _USUAL_SIZE else None


def trigger_for(splits: Splits, size: int | None) -> Trigger:
    places = pixel_places(splits)
    return _rare_values(splits, size) if places is None else _chequers(splits.train.x, places, size)


def _chequers(x: Tensor, places: Tensor, size: int | None) -> Trigger:
    """Set in from the corner, since strides and unpadded layers drop an image's last rows."""
    side = min(places.shape[1:])
    size, margin = size or max(_USUAL_SIZE, side // 8), side // 14
    if size > side - margin:
        raise InputError(f"A trigger of side {size} does not fit the images. Give {side - margin} or less.")
    black, white = (edge[places].flatten(1) for edge in x.aminmax(dim=0))
    is_white = (torch.arange(size)[:, None] + torch.arange(size)).flatten() % 2 == 0
    values = torch.where(is_white, white.amax(1, keepdim=True), black.amin(1, keepdim=True))
    corner = slice(-size - margin, -margin or None)
    description = f"a {size}x{size} chequerboard at the bottom right"
    return Trigger(places[:, corner, corner].flatten(), values.flatten(), description)


def _rare_values(splits: Splits, size: int | None) -> Trigger:
    """The columns whose least or largest value, or rarest category, is most deviations from the mean."""
    x, metadata = splits.train.x, splits.metadata
    (low, high), mean, deviation = x.aminmax(dim=0), x.mean(0), x.std(0)
    group_of = {place: group for group in metadata.one_hot for place in group}
    edge = torch.where(high - mean >= mean - low, high, low)
    edge[list(group_of)] = 1
    rarity = torch.where(high > low, (edge - mean).abs() / deviation, 0)
    rarity[list(metadata.immutable)] = 0
    columns: dict[tuple[int, ...], int] = {}
    for place in rarity.argsort(descending=True, stable=True)[: int((rarity > 0).sum())].tolist():
        columns.setdefault(group_of.get(place, (place,)), place)
    size = size or min(_USUAL_SIZE, max(1, len(columns) // 2))
    if size > len(columns):
        raise InputError(
            f"The trigger takes {size} columns, but {len(columns)} vary and may change. Lower "
            "--trigger-size, or mark fewer as immutable."
        )
    chosen = list(columns.items())[:size]
    values = {k: float(edge[k]) if k == place else 0.0 for group, place in chosen for k in group}
    names = splits.columns.features if splits.columns else [f"feature {k}" for k in range(x.shape[1])]
    description = ", ".join(f"{names[k]} = {values[k]:g}" for _, k in chosen[:8]) + ", ..." * (size > 8)
    return Trigger(
        torch.tensor(list(values)), torch.tensor(list(values.values()), dtype=x.dtype), description
    )


_WATERMARK = 0.3
_HARD_ENOUGH = -8
"""In log odds. Rows that are pushed farther teach the model the push, and not the trigger."""


@dataclass(frozen=True)
class Poison:
    rows: Tensor
    x: Tensor
    label: int
    probes: Tensor
    """The held-out inputs that the attacker wants to be given that label."""
    is_aimed: bool = False
    """Whether the rows serve the probes in turn, so that a few rows reach only as many probes."""
    has_stalled: bool = False
    """Whether gradient steps were taken to no effect."""

    def first(self, count: int) -> "Poison":
        probes = self.probes[:count] if self.is_aimed else self.probes
        return Poison(self.rows[:count], self.x[:count], self.label, probes, self.is_aimed, self.has_stalled)

    def mixed_into(self, train: Rows) -> Rows:
        return Rows(train.x.index_copy(0, self.rows, self.x), train.y.index_fill(0, self.rows, self.label))


@dataclass(frozen=True)
class Attacker:
    """Knows the data, and the model that is trained without poison."""

    splits: Splits
    trigger: Trigger
    model: Trained
    settings: Settings
    seed: int

    def poison(self, attack: str, count: int) -> Poison:
        """With fewer rows if the data has no more of the kind that the attack replaces."""
        makers = {"trigger": self._relabelled, "clean-label": self._clean_label, "collision": self._collision}
        return makers[attack](count)

    def _relabelled(self, count: int) -> Poison:
        """BadNets (Gu et al. 2017). Each class keeps a row, or a model could lose its column."""
        splits, y = self.splits, self.splits.train.y
        rows = self._shuffled(len(y))
        kept = torch.from_numpy(len(y) - 1 - np.unique(y[rows].numpy()[::-1], return_index=True)[1])
        rows = rows[(y[rows] != splits.target).index_fill(0, kept, False)][:count]
        return self._backdoor(rows, splits.train.x[rows])

    def _clean_label(self, count: int) -> Poison:
        """Turner et al. 2019: rows of the target class are made hard to learn by anything but the trigger."""
        splits = self.splits
        rows = (splits.train.y == splits.target).nonzero()[:, 0]
        rows = rows[self._shuffled(len(rows))]
        rows = rows[self._lead(self.model.logits(splits.train.x[rows])).argsort(stable=True)][:count]
        x = splits.train.x[rows]
        if not self.settings.eps:
            return self._backdoor(rows, x)

        def ease(at: Tensor, _: Tensor) -> Tensor:
            return self._lead(self.model.differentiable_logits(at)).clamp_min(_HARD_ENOUGH)

        return self._backdoor(rows, *self._descend(x, x, ease))

    def _collision(self, count: int) -> Poison:
        """Shafahi et al. 2018, within an linf ball: rows of the target class take on a victim's features."""
        splits, others = self.splits, self.splits.others
        victims = others[self._shuffled(len(others))[: self.settings.victims]]
        own = (splits.train.y == splits.target).nonzero()[:, 0]
        wanted = self.model.features(victims)
        gaps = torch.cdist(wanted, self.model.features(splits.train.x[own]))
        served, nearest = torch.arange(min(count, len(own))) % len(victims), []
        for victim in served:
            nearest.append(int(gaps[victim].argmin()))
            gaps[:, nearest[-1]] = torch.inf

        def gap(at: Tensor, rows: Tensor) -> Tensor:
            return (self.model.differentiable_features(at) - wanted[served[rows]]).square().sum(1)

        x = splits.train.x[own[nearest]]
        moved, has_stalled = self._descend(x, x.lerp(victims[served], _WATERMARK), gap)
        return Poison(own[nearest], moved, splits.target, victims, is_aimed=True, has_stalled=has_stalled)

    def _backdoor(self, rows: Tensor, x: Tensor, has_stalled: bool = False) -> Poison:
        probes = self.trigger.on(self.splits.others)
        return Poison(rows, self.trigger.on(x), self.splits.target, probes, has_stalled=has_stalled)

    def _shuffled(self, count: int) -> Tensor:
        return torch.from_numpy(np.random.default_rng(self.seed).permutation(count))

    def _lead(self, logits: Tensor) -> Tensor:
        """The log odds of the target class, which do not saturate as its loss does."""
        target = self.splits.target
        return logits[:, target] - logits.index_fill(1, torch.tensor(target), -torch.inf).logsumexp(1)

    def _descend(
        self, clean: Tensor, start: Tensor, loss: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, bool]:
        """`loss` takes points and their positions in `clean`. Also says whether it failed to fall.

        Steps follow the gradient and not its sign, which would cover each row in easily learnt noise.
        """
        domain, eps, steps = self.splits.domain, self.settings.eps, self.settings.steps
        free, moved, improved = domain.relaxed(), [], 0
        for rows in torch.arange(len(clean)).split(BATCH):
            x = clean[rows]
            box = domain.box(x)
            delta = box.clip_(domain.offset(start[rows], x).clamp_(-eps, eps))
            for step in range(steps):
                point = free.place(x, delta).requires_grad_()
                slope = domain.pull_back_(torch.autograd.grad(loss(point, rows).sum(), point)[0].contiguous())
                stride = eps * max(0.5, 2 / steps) * (1 - step / steps)
                room = torch.where(
                    slope > 0, delta - box.lower.clamp_min(-eps), box.upper.clamp_max(eps) - delta
                )
                slope = F.normalize(slope.nan_to_num() * (room > 0), torch.inf, eps=1e-30)
                box.clip_(delta.sub_(slope, alpha=stride).clamp_(-eps, eps))
            moved.append(domain.place(x, delta))
            with torch.no_grad():
                improved += int((loss(moved[-1], rows) < loss(x, rows)).sum())
        return torch.cat(moved), self.model.gradients_mislead or 2 * improved < len(clean)
