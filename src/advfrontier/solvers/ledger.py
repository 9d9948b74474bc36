"""The account of one shard in one norm or threat: what each sample has spent, and the best point it has."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.doubles import in_precision_of
from advfrontier.runs.relations import Relations
from advfrontier.runs.table import MILESTONES
from advfrontier.threats.domain import Domain
from advfrontier.threats.goal import Goal
from advfrontier.threats.norms import Norm
from advfrontier.threats.rowwise import take

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

TALLIES = ("live_gradients", "detours", "non_finite")
"""Usable gradients; dead ones for which a random direction stood in; passes with non-finite logits."""
NEAR_MISS = "near miss"
"""The finder of a point that may fool a random model. It is no fault if that does not verify."""


class BudgetSpentError(Exception):
    """A query was asked for that a sample's budget does not cover. It was not made."""


class Doubles(NamedTuple):
    """Clean inputs that were given in float64."""

    raw: NDArray[np.float64]
    are_taken: bool
    """Whether the model takes them so."""


@dataclass(frozen=True)
class Shard:
    """The samples that are searched together. The model classifies each of them correctly."""

    ids: Indices
    """Positions in the data set."""
    clean: Tensor
    labels: Tensor
    logits: Tensor
    tolerance: Tensor
    """How far below 0 the margin must be before a point counts, so that rounding cannot undo it."""
    domain: Domain
    goal: Goal | None = None
    """`labels` and `logits` are as this shows them."""
    doubles: Doubles | None = None
    originals: Tensor | None = None
    """Under a threat beyond norms, points are its parameters: `clean` is zeros, and these are the inputs."""
    classes: int | None = None
    """The model's own, of which a goal's view may show fewer."""
    neighbours: tuple[Tensor, Tensor] | None = None
    """The inputs and labels of the samples that may serve as starting points, if not just its own."""
    spec: DomainSpec = field(default_factory=DomainSpec)
    """Of its domain."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def inputs(self) -> Tensor:
        """The clean inputs, as the model takes them."""
        return self.clean if self.originals is None else self.originals

    def inputs_at(self, index: Tensor, points: Tensor) -> Tensor:
        """What the model is given for these samples' points. A user's threat may hold weights of its own."""
        with torch.no_grad():
            return self.domain.inputs(self.inputs[index], points)

    def judged(self, index: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """What the user's own model is given for these samples' points, and whether each point is valid."""
        inputs, clean = self.inputs_at(index, points), self.clean[index]
        if self.doubles is None:
            return inputs, self.domain.is_valid(points, clean)
        raw, relations = self.doubles.raw[index.cpu().numpy()], Relations(self.spec)
        given = in_precision_of(raw, inputs.cpu().numpy(), self.spec)
        holds = (relations.hold(given) | ~relations.hold(raw.reshape(given.shape))).all(1)
        is_valid = self.domain.is_in_reach(points, clean) & torch.from_numpy(holds).to(clean.device)
        return torch.from_numpy(given if self.doubles.are_taken else given.astype(np.float32)).to(
            clean.device
        ), is_valid

    def index(self, samples: Indices | Mask) -> Tensor:
        return torch.from_numpy(samples).to(self.clean.device)

    def view_of(self, index: Tensor) -> Callable[[Tensor], Tensor]:
        """From the model's logits for these samples to those that the solvers see."""
        return (lambda logits: logits) if self.goal is None else self.goal.of_rows(index).view

    def answered(self, logits: Tensor, relative_tolerance: float, goal: Goal) -> "Shard":
        """The same inputs, for a model that gives them these logits."""
        tolerance = relative_tolerance * logits.abs().amax(1, keepdim=True)
        return Shard(self.ids, self.clean, goal.defended, goal.view(logits), tolerance, self.domain, goal)

    def rivals(self) -> Tensor:
        """Each sample's wrong classes, likeliest first."""
        wrong = self.logits.scatter(1, self.labels, -torch.inf)
        return wrong.argsort(dim=1, descending=True, stable=True)[:, :-1]


@dataclass
class Ledger:
    """Counts live on the host, so that the budget is enforced without waiting for the device."""

    shard: Shard
    norm: Norm
    budget: int
    on_charge: Callable[[int], None] = lambda queries: None
    focus: float | None = None
    """The one radius that matters, if there is only one."""
    part_of: "Ledger | None" = None
    """The ledger, in another norm, that these queries will be charged to. Its milestones are kept up."""
    spent: Indices = field(init=False)
    distance: NDArray[np.float64] = field(init=False)
    point: Tensor = field(init=False)
    finder: list[str] = field(init=False)
    """The solver that found each point."""
    tallies: dict[str, Indices] = field(init=False)
    """For each sample, how often each event of `TALLIES` happened."""
    backward: Indices = field(init=False)
    """How many of the queries spent were backward passes."""
    milestones: NDArray[np.float32] = field(init=False)
    """Each sample's distance by the time that it had spent each of `MILESTONES`."""

    def __post_init__(self) -> None:
        samples = len(self.shard)
        self.spent = np.zeros(samples, np.int64)
        self.distance = np.full(samples, np.inf)
        self.point = self.shard.clean.clone()
        self.finder = [""] * samples
        self.tallies = {name: np.zeros(samples, np.int64) for name in TALLIES}
        self.backward = np.zeros(samples, np.int64)
        self.milestones = np.full((samples, len(MILESTONES)), np.inf, np.float32)

    def charge(self, forward: Indices | int, backward: Indices | int = 0) -> None:
        queries = np.add(forward, backward)
        spent = self.spent + queries
        if spent.max() > self.budget:
            raise BudgetSpentError
        self.spent, self.backward = spent, self.backward + backward
        self.on_charge(int(queries.sum()))

    def offer(self, samples: Indices, distances: Tensor, points: Tensor, finder: str) -> None:
        """Keep those of the rows' points that beat what their samples have."""
        winners: dict[int, int] = {}
        for row, (sample, distance) in enumerate(zip(samples.tolist(), distances.tolist(), strict=True)):
            if distance < self.distance[sample]:
                self.distance[sample], self.finder[sample], winners[sample] = distance, finder, row
        if winners:
            improved, rows = np.array([list(winners), list(winners.values())], np.int64)
            self.point[self.shard.index(improved)] = take(points, self.shard.index(rows))
            ahead, reached = self.spent[improved, None] <= MILESTONES, self.distance[improved, None]
            self.milestones[improved] = np.fmin(self.milestones[improved], np.where(ahead, reached, np.nan))

    def enter_milestones(self, samples: Indices, spent: Indices, distances: NDArray[np.floating]) -> None:
        """Each of these samples, which may repeat, had that distance when it had spent so much."""
        reached = np.full((len(self.shard), len(MILESTONES) + 1), np.inf, np.float32)
        places = samples * reached.shape[1] + np.searchsorted(MILESTONES, spent)
        np.minimum.at(reached.reshape(-1), places, distances.astype(np.float32))
        self.milestones = np.minimum(self.milestones, np.minimum.accumulate(reached[:, :-1], axis=1))

    def adopt(self, other: "Ledger", finder: str) -> None:
        """Keep the better of what another ledger found. Its queries are not ours, so no milestone moves."""
        found, milestones = np.flatnonzero([bool(name) for name in other.finder]), self.milestones.copy()
        self.offer(found, torch.from_numpy(other.distance[found]), other.point[found], finder)
        self.milestones = milestones

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that undoes every entry made after now."""
        saved = {entry.name: deepcopy(getattr(self, entry.name)) for entry in fields(self) if not entry.init}
        return lambda: vars(self).update(saved)

    @property
    def good_enough(self) -> float:
        """A distance at or below which a sample needs no more work."""
        focus = self.focus or 0.0
        # Within a focus there must be room to spare, since verification measures the point again.
        return max(1.0, focus) if self.norm.discrete else focus * (1 - 1e-5)

    @property
    def still_open(self) -> Mask:
        return self.distance > self.good_enough

    def open_samples(self) -> Indices:
        return np.flatnonzero(self.still_open)
