"""The only way from a solver to the model. It counts, decides success, and keeps the best point."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advfrontier.errors import ModelError, describe
from advfrontier.models.classifier import MODEL, Classifier
from advfrontier.models.graph.repairs import CleanGaps
from advfrontier.models.graph.smoothing import with_backward_of
from advfrontier.models.model import input_gradient
from advfrontier.solvers.ledger import Indices, Ledger
from advfrontier.threats.domain import Box
from advfrontier.threats.goal import compare
from advfrontier.threats.rowwise import length, may_hold, not_finite, overwrite_, rows_of, take, total

_FIRST_STEP = 0.03
_STEPS = (0.002, 0.5)
"""The first, least and largest step of a `Correction`."""
_STEPS_PER_DIRECTION = 8
_NOISE_WINDOWS = 1 << 18
_PRIME = 1_000_037  # cubing permutes its residues, and their cubes fit in 64 bits


@dataclass
class Correction:
    """Each row's offset, which is added to the view's margin so that it is 0 at the model's own boundary.

    Where the two disagree, the offset moves the margin one step to the model's side. The step grows while
    they keep disagreeing in one direction, and shrinks once the model's boundary has been crossed.
    """

    offset: Tensor
    step: Tensor
    """A share of the margin's scale, with the sign of the last change."""

    @classmethod
    def starting_at(cls, offset: Tensor) -> "Correction":
        return cls(offset, torch.zeros_like(offset))

    def update(self, margin: Tensor, success: Tensor, scale: Tensor) -> Tensor:
        """The change of the offset. `margin` includes the offset so far."""
        direction = torch.where(success, -1.0, 1.0) * (success != (margin < 0))
        size = self.step.abs() * torch.where(self.step * direction > 0, 1.5, 0.4)
        size = torch.where(self.step == 0, _FIRST_STEP, size).clamp_(*_STEPS)
        is_across = success == (self.step > 0)
        self.step = torch.where(direction != 0, direction * size, self.step / (1 + is_across.float()))
        change = (direction * size * scale - margin).mul_(direction.abs()).nan_to_num_(0, 0, 0)
        self.offset = self.offset + change
        return change


@dataclass
class Jacobian:
    """`logits` and `delta` are differentiable, and so is whatever is made from them."""

    logits: Tensor
    true: Tensor
    """1.0 at each row's label, and 0.0 at the other classes."""
    success: Tensor
    _point: Tensor
    _oracle: "Oracle"

    @cached_property
    def delta(self) -> Tensor:
        return self._oracle.domain.offset(self._point, self._oracle.clean)

    def gradient(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """Of each row's weighted sum of `outputs`, in its perturbation. One query for each row."""
        oracle = self._oracle
        oracle.ledger.charge(0, oracle.rows_of_sample)
        oracle.classifier.counter.count += len(oracle.samples) * oracle.classifier.draws
        try:
            gradient = input_gradient(outputs, self._point, weights, keeps_graph=True)
        except Exception as error:
            raise ModelError(f"The model's backward pass raised {describe(error)}.") from error
        return oracle.domain.pull_back_at_(gradient.contiguous(), self._point, oracle.clean)


class Scores(NamedTuple):
    """What a loss is made from. `true` includes the safety tolerance, so margins are 0 where success is."""

    logits: Tensor
    wrong: Tensor
    """The logits, with the true class at minus infinity."""
    true: Tensor
    margin: Tensor
    """The true logit minus the best wrong one. A point is misclassified when it is negative."""
    rival: Tensor
    """That best wrong class."""
    true_hot: Tensor
    targets: Tensor | None


Loss = Callable[[Scores], tuple[Tensor, Tensor]]
"""Gives a value for each row, and its derivative in the logits."""


class Reply(NamedTuple):
    loss: Tensor
    gradient: Tensor
    """Of the loss; finite, and the solver's to overwrite."""
    gradient_norm: Tensor
    """The l2 length of the gradient."""
    margin: Tensor
    rival: Tensor
    success: Tensor
    size: Tensor
    """The distance of the point that was evaluated."""
    improved: Tensor
    """Whether that point is now the row's best."""
    refuted: Tensor | None = None
    """Where a view took the point for a success, and the model did not."""


@dataclass
class Best:
    """The nearest misclassified point that each row has evaluated."""

    distance: Tensor
    point: Tensor


class Oracle:
    """Answers for a batch of rows. Row `i` attacks sample `samples[i]` of the ledger's shard."""

    def __init__(
        self,
        classifier: Classifier,
        ledger: Ledger,
        samples: Indices,
        targets: Tensor | None = None,
        best: Best | None = None,
        correction: Correction | None = None,
    ) -> None:
        shard, index = ledger.shard, ledger.shard.index(samples)
        self.classifier, self.ledger, self.samples, self.targets = classifier, ledger, samples, targets
        self.view, self.index = classifier.view, index
        self.norm, self.domain, self._goal = ledger.norm, shard.domain, shard.view_of(index)
        self.clean = take(shard.clean, index)
        self._inputs = self.clean if shard.originals is None else take(shard.originals, index)
        self.labels, self._tolerance = take(shard.labels, index), take(shard.tolerance, index)
        # A further margin costs whole features in l0, which verification could not give back.
        self._mixed = None if self.norm.discrete or self.view is not MODEL else classifier.mixed_precision
        self._step_tolerance = self._tolerance + self._mixed.slack if self._mixed else self._tolerance
        self._true_hot = shard.logits.new_zeros(len(samples), shard.logits.shape[1]).scatter_(
            1, self.labels, 1.0
        )
        self._zero = torch.zeros_like(self._tolerance)
        self.correction = correction or Correction.starting_at(self._zero)
        self.last_change = torch.empty_like(self.clean)
        """The valid perturbation that was last evaluated, if any row succeeded with it."""
        self.last = (self.clean, self._zero, self._zero)
        """The point that was last evaluated, its margin, and its loss."""
        self._sound_steps = 0
        self._history: list[tuple[Indices, Tensor]] = []
        """Since the last `close`: what each sample had spent by a forward pass, and the rows' distances."""
        self.rows_of_sample = np.bincount(samples, minlength=len(shard))
        self.best = best or Best(torch.full_like(self._tolerance, torch.inf), self.clean.clone())
        self._tallies: defaultdict[str, Tensor] = defaultdict(partial(torch.zeros_like, self.labels))
        """Those that a row has added to since the last `close`."""
        self.ids = shard.index(shard.ids[samples, None])

    @cached_property
    def box(self) -> Box:
        return self.domain.box(self.clean)

    @cached_property
    def diameter(self) -> Tensor:
        """The largest distance that fits in each row's box."""
        return self.norm.size(self.box.reach())

    def likeliest_targets(self) -> Tensor:
        """For a solver that takes classes in turn: each row's own target, or else its 9 likeliest."""
        return self.ledger.shard.rivals()[self.index, :9] if self.targets is None else self.targets.clone()

    def query(self, delta: Tensor, loss: Loss, smoothing: Tensor | None = None) -> Reply:
        """One forward and one backward pass: two queries for each row.

        `smoothing` is each row's width of smoothing. It changes the gradient and nothing else.
        This is the only pass that a mixed-precision search makes in the lower precision.
        """
        self.ledger.charge(self.rows_of_sample, self.rows_of_sample)
        point = self.domain.place(self.clean, delta)
        leaf = point.detach().requires_grad_()
        with self._clean_gaps.in_use() if self.view.follows_change else nullcontext():
            logits = self._gradient_logits(self.domain.inputs(self._inputs, leaf), smoothing)
        real_margin = self._finite_margin(self._model_scores(point)) if self.view.has_own_margins else None
        tolerance = self._step_tolerance if real_margin is None else self.correction.offset
        value, derivative = loss(scores := self._scores(logits.detach(), tolerance))
        gradient = self.classifier.gradient(logits, leaf, derivative)
        gradient = self.domain.pull_back_at_(gradient, point, self.clean)
        gradient_norm, margin = length(gradient), scores.margin
        sound = not may_hold(not_finite(total(scores.logits).add_(gradient_norm.log())))
        if sound:
            self._sound_steps += 1
        else:
            value, margin = value.nan_to_num(0.0, 0.0, 0.0), self._finite_margin(scores)
        judged = margin if real_margin is None else real_margin
        success, size, improved = self._record(point, judged, self.ledger.spent - self.rows_of_sample)
        self.last = point, margin, value
        if not sound:
            gradient_norm = length(self._revive_(gradient, dead=not_finite(gradient_norm.log())))
        reply = Reply(value, gradient, gradient_norm, margin, scores.rival, success, size, improved)
        if real_margin is None:
            return reply
        # A step of 1 then asks for twice the radius. At the clean input only the logits give a scale.
        scale = total(gradient * self.last_change).abs_() + _spread(scores) * torch.where(size > 0, 0.1, 2)
        change = self.correction.update(margin, success, scale)
        return reply._replace(loss=value + change, margin=margin + change, refuted=change > 0)

    def clean_gradient(self, loss: Loss) -> Tensor:
        """At the clean inputs, and in their own features even under a threat. Two queries for each row."""
        self.ledger.charge(self.rows_of_sample, self.rows_of_sample)
        leaf = self._inputs.detach().requires_grad_()
        logits = self._goal(self.classifier.search_pass(leaf))
        derivative = loss(self._scores(logits.detach()))[1]
        return self.classifier.gradient(logits, leaf, derivative).nan_to_num_(0, 0, 0)

    @cached_property
    def _clean_gaps(self) -> CleanGaps:
        with torch.no_grad(), (gaps := CleanGaps(self.view.has_own_margins)).in_use():
            self.classifier.logits(self.clean, self.view.forward)
        return gaps

    def _gradient_logits(self, leaf: Tensor, width: Tensor | None) -> Tensor:
        classifier, view = self.classifier, self.view
        if view.has_own_margins:
            return self._view_logits(leaf, width)
        if view.noise and width is not None:
            with torch.no_grad():
                exact = classifier.search_pass(leaf.detach())
            near = classifier.smoothed_pass(self._with_noise(leaf, width), width, classifier.searched)
            near = near.view(view.draws, *exact.shape).mean(0)
            classifier.counter.count += (view.draws - 1) * len(leaf) * classifier.draws
            return self._goal(with_backward_of(exact, near))
        if view.forward is None:
            return self._goal(classifier.search_pass(leaf, width, mixed=self._mixed is not None))
        return self._goal(classifier.smoothed_pass(leaf, width, view.forward))

    def _view_logits(self, point: Tensor, width: Tensor | None) -> Tensor:
        assert self.view.forward is not None
        members = self.classifier.smoothed_pass(point, width, self.view.forward)
        return self.view.combined(torch.stack(list(map(self._goal, members))), self.labels)

    def _view_scores(self, point: Tensor, tolerance: Tensor) -> Scores:
        with torch.no_grad():
            return self._scores(self._view_logits(point, None), tolerance)

    def _model_scores(self, point: Tensor) -> Scores:
        forward = None if self.view.has_own_margins else self.view.forward
        with torch.no_grad():
            batch = self.domain.inputs(self._inputs, point)
            logits = self.classifier.logits(batch, forward) if forward else self.classifier.search_pass(batch)
        return self._scores(self._goal(logits))

    def _with_noise(self, leaf: Tensor, width: Tensor) -> Tensor:
        """Copies of the points, in pairs with opposite noise. That follows the sample and its queries."""
        windows, point = _noise(leaf.shape[1], leaf.device), leaf.detach()
        turn = self.ledger.shard.index(self.ledger.spent[self.samples]).view(-1, 1)
        place = 104_729 * self.ids + 7919 * turn + (0 if self.targets is None else 97 * self.targets)
        spread, free, copies = self.view.noise * width, self.domain.relaxed(), []
        for draw in range(self.view.draws):
            noise = windows.index_select(0, (place.view(-1) + 15_485 * (draw // 2)) % len(windows))
            copies.append(leaf + (free.place(point, noise.mul_(spread * (-1) ** draw)) - point))
        return torch.cat(copies)

    def jacobian(self, delta: Tensor) -> Jacobian:
        """One forward pass, and a backward pass for each gradient that is then asked of it."""
        self.ledger.charge(self.rows_of_sample)
        point = self.domain.place(self.clean, delta)
        leaf = point.detach().requires_grad_()
        logits = self._goal(self.classifier.logits(leaf))
        margin = self._finite_margin(self._scores(logits.detach()))
        success = self._record(point, margin, self.ledger.spent)[0]
        return Jacobian(logits, self._true_hot, success, leaf, self)

    def usable_(self, direction: Tensor) -> Tensor:
        """What a solver made of a Jacobian, counted and revived like the gradient of a query."""
        if may_hold(dead := not_finite(length(direction).log_())):
            return self._revive_(direction, dead)
        self._sound_steps += 1
        return direction

    def margin(self, delta: Tensor) -> Tensor:
        """One forward pass: one query for each row. Returns the margins, negative where misclassified."""
        margin, _, point = self._forward(delta)
        if not self.view.has_own_margins:
            return margin
        scores = self._view_scores(point, self.correction.offset)
        change = self.correction.update(scores.margin, margin < 0, 4 * _spread(scores))
        return scores.margin.nan_to_num(0, 0, 0) + change

    def view_margins(self, delta: Tensor) -> Tensor:
        """In a view with margins of its own, without the correction. The model is not asked."""
        return self._view_scores(self.domain.place(self.clean, delta), self._zero).margin

    def margin_at(self, point: Tensor) -> Tensor:
        """The model's, at a valid point that no perturbation reaches exactly."""
        return self._forward_at(point)[0]

    def class_margins(self, delta: Tensor) -> Tensor:
        """Like `margin`, but over each class."""
        _, scores, point = self._forward(delta)
        if self.view.has_own_margins:
            scores = self._view_scores(point, self._tolerance)
        return (scores.true - scores.logits).nan_to_num_(0.0, 0.0, 0.0)

    def clean_scores(self) -> Scores:
        """Known from the clean pass."""
        return self._scores(self.ledger.shard.logits[self.index])

    def clean_margin(self) -> Tensor:
        return self.clean_scores().margin

    def landing(self, delta: Tensor) -> Tensor:
        """The valid perturbation that a query of `delta` would evaluate."""
        return self.domain.offset(self.domain.place(self.clean, delta), self.clean)

    def close(self, finder: str) -> None:
        """Enter the rows' best points and faults in the ledger. The host waits for the device here."""
        self.ledger.offer(self.samples, self.best.distance.view(-1), self.best.point, finder)
        if self._history:
            self._enter_history()
        self.ledger.tallies["live_gradients"] += self._sound_steps * self.rows_of_sample
        self._sound_steps = 0
        for name, counts in self._tallies.items():
            np.add.at(self.ledger.tallies[name], self.samples, counts.view(-1).cpu().numpy())
        self._tallies.clear()

    def narrowed(self, rows: Indices) -> "Oracle":
        """An oracle for some of these rows. Close this one first."""
        index = self.ledger.shard.index(rows)
        targets = None if self.targets is None else self.targets[index]
        best, correction = rows_of(self.best, index), rows_of(self.correction, index)
        return Oracle(self.classifier, self.ledger, self.samples[rows], targets, best, correction)

    def _forward(self, delta: Tensor) -> tuple[Tensor, Scores, Tensor]:
        return self._forward_at(self.domain.place(self.clean, delta))

    def _forward_at(self, point: Tensor) -> tuple[Tensor, Scores, Tensor]:
        self.ledger.charge(self.rows_of_sample)
        scores = self._model_scores(point)
        if may_hold((margin := self._finite_margin(scores)) < self._zero):
            self._record(point, margin, self.ledger.spent)
        self.last = point, margin, margin
        return margin, scores, point

    def _scores(self, logits: Tensor, tolerance: Tensor | None = None) -> Scores:
        compared = compare(logits, self.labels, self._tolerance if tolerance is None else tolerance)
        return Scores(logits, *compared, self._true_hot, self.targets)

    def _finite_margin(self, scores: Scores) -> Tensor:
        """`margin_of`, with a count of the non-finite rows, whose margin is positive and not NaN."""
        if not may_hold(non_finite := not_finite(total(scores.logits))):
            return scores.margin
        self._tallies["non_finite"] += non_finite
        return torch.where(non_finite, self._tolerance, scores.margin)

    def _record(self, point: Tensor, margin: Tensor, spent: Indices) -> tuple[Tensor, Tensor, Tensor]:
        """`spent` leaves out the point's own backward pass, which comes after it is known."""
        success = margin < self._zero
        size = self.norm.size(self.domain.offset(point, self.clean, out=self.last_change))
        improved = (size < self.best.distance).logical_and_(success)
        if may_hold(improved):
            self.best.distance = torch.where(improved, size, self.best.distance)
            overwrite_(self.best.point, point, improved)
        if (whole := self.ledger.part_of) is None:
            self._history.append((spent, self.best.distance))
        else:
            self._history.append(
                (whole.spent + spent, whole.norm.size(self.last_change).where(success, torch.inf))
            )
        return success, size, improved

    def _enter_history(self) -> None:
        spent, distances = zip(*self._history, strict=True)
        found = torch.stack(distances).view(len(spent), -1).cpu().numpy()
        is_news = np.isfinite(found)
        is_news[1:] &= found[1:] != found[:-1]
        steps, rows = np.nonzero(is_news)
        samples, ledger = self.samples[rows], self.ledger.part_of or self.ledger
        ledger.enter_milestones(samples, np.array(spent)[steps, samples], found[steps, rows])
        self._history.clear()

    def _revive_(self, gradient: Tensor, dead: Tensor) -> Tensor:
        """Replace a dead gradient: by a random direction while the row is still searching, else by 0."""
        lost = dead & self.best.distance.isinf()
        self._tallies["live_gradients"] += ~dead
        self._tallies["detours"] += lost
        substitute = self._random_direction() * lost if may_hold(lost) else torch.zeros_like(gradient)
        overwrite_(gradient, substitute, dead)
        return gradient

    def _random_direction(self) -> Tensor:
        """Noise that is a function of the sample and the row's history, so the batch cannot affect it."""
        turn = self._tallies["detours"] // _STEPS_PER_DIRECTION
        if self.targets is not None:
            turn += 97 * self.targets
        features = torch.arange(self.clean.shape[1], device=self.clean.device)
        seed = (40503 * features + (69069 * self.ids + 104729 * turn + 12345)) % _PRIME
        return (seed * seed * seed % _PRIME) / (_PRIME / 2) - 1


@lru_cache(maxsize=1)
def _noise(features: int, device: torch.device) -> Tensor:
    """Windows on one long normal sequence."""
    draws = np.random.default_rng(0).standard_normal(_NOISE_WINDOWS + features, dtype=np.float32)
    return torch.from_numpy(draws).to(device).unfold(0, features, 1)


def _spread(scores: Scores) -> Tensor:
    return scores.logits.std(1, keepdim=True)
