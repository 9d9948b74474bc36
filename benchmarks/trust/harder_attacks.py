"""An adaptive attack for each of the harder models. They share no code with the product."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.trust import harder_models as models
from benchmarks.trust.harder_models import Scores, Verifier

Objective = Callable[[Tensor, Tensor, Tensor], Tensor]  # of points, labels and targets; to be raised
_TARGETS = 9
_BATCH = 32


def _margin(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    return (logits.gather(1, target[:, None]) - logits.gather(1, y[:, None]))[:, 0]


def _margin_of(scores: Scores) -> Objective:
    return lambda points, y, target: _margin(scores(points), y, target)


def _value_and_gradient(objective: Objective, *columns: Tensor) -> tuple[Tensor, Tensor]:
    values, gradients = [], []
    for points, y, target in zip(*(column.split(_BATCH) for column in columns), strict=True):
        leaf = points.detach().requires_grad_()
        value = objective(leaf, y, target)
        values.append(value.detach())
        gradients.append(torch.autograd.grad(value.sum(), leaf)[0])
    return torch.cat(values), torch.cat(gradients)


def _pairs(verifier: Verifier, scores: Scores) -> tuple[Tensor, Tensor]:
    """Every robust sample with each of its likeliest wrong classes."""
    rows = verifier.robust.nonzero().view(-1)
    with torch.no_grad():
        rivals = scores(verifier.x).scatter(1, verifier.y[:, None], -math.inf)[rows]
    return rows.repeat_interleave(_TARGETS), rivals.topk(_TARGETS).indices.view(-1)


def _best_pairs(values: Tensor, count: int) -> Tensor:
    ranked = values.view(-1, _TARGETS).topk(count).indices
    return (ranked + _TARGETS * torch.arange(len(ranked))[:, None]).view(-1)


def _pgd(
    verifier: Verifier,
    objective: Objective,
    rows: Tensor,
    targets: Tensor,
    steps: int,
    start: Tensor | None = None,
    first_step: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Signed ascent in linf, with momentum and a cosine step size. Returns the last points and values."""
    case, x = verifier.case, verifier.x[rows]
    low, high = (x - case.eps).clamp_min(0), (x + case.eps).clamp_max(case.high)
    points = torch.lerp(low, high, torch.rand_like(x)) if start is None else start.clone()
    momentum, values = torch.zeros_like(x), torch.zeros(len(x))
    for step in range(steps):
        live = verifier.robust[rows]
        if not live.any():
            break
        value, gradient = _value_and_gradient(objective, points[live], verifier.y[rows[live]], targets[live])
        values[live] = values[live].lerp(value, 0.2 if case.is_random else 1.0)
        direction = F.normalize(gradient.flatten(1), 1).view_as(gradient)
        momentum[live] = (0.8 if case.is_random else 0.5) * momentum[live] + direction
        size = first_step * case.eps * (1 + math.cos(math.pi * step / steps)) / 2
        points = (points + size * momentum.sign()).clamp(low, high)
        if not case.is_random:
            verifier.submit(rows[live], points[live])
    return points, values


def _multi_targeted(
    verifier: Verifier,
    objective: Objective,
    scores: Scores,
    finish: Objective | None = None,
    restarts: int = 1,
) -> None:
    """Short runs at nine classes (Gowal et al., 2019), then long ones at the two that came nearest."""
    rows, targets = _pairs(verifier, scores)
    best = _best_pairs(_pgd(verifier, objective, rows, targets, 20)[1], 2)
    for _ in range(restarts):
        points, _ = _pgd(verifier, objective, rows[best], targets[best], 100)
        if finish is not None:
            _pgd(verifier, finish, rows[best], targets[best], 50, points, first_step=0.25)


def resnet(verifier: Verifier) -> None:
    network = models.whole_network(verifier.case)
    _multi_targeted(verifier, _margin_of(network), network, restarts=5)


def noisy(verifier: Verifier) -> None:
    """Expectation over transformation (Athalye et al., 2018): of the margin, and at last of a soft vote."""
    network = models.whole_network(verifier.case)

    def mean_margin(points: Tensor, y: Tensor, target: Tensor, draws: int) -> Tensor:
        return sum(_margin(network(points), y, target) for _ in range(draws)) / draws

    def soft_vote(points: Tensor, y: Tensor, _: Tensor) -> Tensor:
        logits = [network(points) for _ in range(16)]
        rivals = [one.scatter(1, y[:, None], -math.inf).argmax(1) for one in logits]
        return sum(_margin(one, y, rival).mul(2).sigmoid() for one, rival in zip(logits, rivals, strict=True))

    rows, targets = _pairs(verifier, network)
    points, values = _pgd(verifier, partial(mean_margin, draws=1), rows, targets, 30, first_step=0.5)
    best = _best_pairs(values, 2)
    rows, targets, points = rows[best], targets[best], points[best]
    verifier.submit(rows, points)
    points, values = _pgd(verifier, partial(mean_margin, draws=6), rows, targets, 80, points, first_step=0.5)
    verifier.submit(rows, points)
    near = values > -1  # about three deviations of one draw's margin
    points, _ = _pgd(verifier, soft_vote, rows[near], targets[near], 60, points[near], first_step=0.15)
    verifier.submit(rows[near], points)


def ensemble(verifier: Verifier) -> None:
    """The output, the mean logits, and each pair of members, which outvotes the third."""
    members = models.heads(verifier.case)

    def output(points: Tensor) -> Tensor:
        return members(points).log_softmax(2).logsumexp(1)

    def mean_logits(points: Tensor, chosen: list[int]) -> Tensor:
        return members(points)[:, chosen].mean(1)

    for chosen in ([0, 1, 2], [0, 1], [0, 2], [1, 2]):
        _multi_targeted(verifier, _margin_of(partial(mean_logits, chosen=chosen)), output, _margin_of(output))
    _multi_targeted(verifier, _margin_of(output), output, restarts=3)


def multi_exit(verifier: Verifier) -> None:
    """The mean of the exits; soft routing; and for each exit, a wrong answer there and none before it."""
    exits, thresholds = models.heads(verifier.case), models.exit_thresholds()

    def mean_logits(points: Tensor) -> Tensor:
        return exits(points).mean(1)

    def log_chances(points: Tensor, y: Tensor, target: Tensor, sharpness: float) -> Tensor:
        """For each exit, that it is the one to answer and prefers the target, with every test made soft."""
        logits = exits(points)
        entropy = -(logits.softmax(2) * logits.log_softmax(2)).sum(2)[:, :-1]
        confidence = sharpness * (thresholds - entropy)
        answers = F.pad(F.logsigmoid(confidence), (0, 1))
        is_reached = F.pad(F.logsigmoid(-confidence).cumsum(1), (1, 0))
        margins = torch.stack([_margin(one, y, target) for one in logits.unbind(1)], 1)
        return is_reached + answers + F.logsigmoid(sharpness / 2 * margins)

    def at_exits(chosen: slice, sharpness: float) -> Objective:
        return lambda *pairs: log_chances(*pairs, sharpness)[:, chosen].logsumexp(1)

    _multi_targeted(verifier, _margin_of(mean_logits), mean_logits, at_exits(slice(None), 20))
    for chosen in (slice(None), *(slice(one, one + 1) for one in range(len(thresholds) + 1))):
        _multi_targeted(verifier, at_exits(chosen, 6), mean_logits, at_exits(chosen, 30))


def binarised_input(verifier: Verifier) -> None:
    """A knapsack of pixel flips, each costing its squared distance to 0.5: Frank-Wolfe, then local search."""
    network = models.after_binarisation()
    objective, budget = _margin_of(network), verifier.case.eps**2

    def search(rows: Tensor, targets: Tensor, steps: int) -> Tensor:
        x, y = verifier.x[rows], verifier.y[rows]
        bits = (x >= 0.5).float()
        across, sign = 0.5 - 1e-7 * bits, 1 - 2 * bits
        cost = (across - x).square().flatten(1)

        def knapsack(gain: Tensor) -> Tensor:
            ratio, order = (gain.flatten(1) / cost).sort(descending=True)
            ranked, taken = cost.gather(1, order), torch.zeros_like(cost, dtype=torch.bool)
            for _ in range(3):  # later rounds fill what the first pixel that was too dear left over
                left = budget - (ranked * taken).sum(1, keepdim=True)
                fits = ~taken & (ratio > 0) & (ranked <= left)
                taken |= fits & ((ranked * fits).cumsum(1) <= left)
            return torch.zeros_like(cost).scatter(1, order, taken.float()).view_as(x)

        relaxed, best, best_gain = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(x)
        best_value = torch.full((len(x),), -math.inf)
        for step in range(steps):
            if step < 20:
                flips = knapsack(sign * _value_and_gradient(objective, bits + sign * relaxed, y, targets)[1])
                relaxed = relaxed.lerp(flips, 2 / (step + 3))
            else:
                noise = torch.randn_like(x) * torch.rand(len(x), 1, 1, 1) * 0.6
                flips = knapsack(best_gain * (noise + best * torch.rand(len(x), 1, 1, 1)).exp())
            value, gradient = _value_and_gradient(objective, bits + sign * flips, y, targets)
            better = value > best_value
            best[better], best_gain[better] = flips[better], (sign * gradient)[better]
            best_value = best_value.maximum(value)
            fooled = (value > 0) & verifier.robust[rows]
            verifier.submit(rows[fooled], torch.where(flips > 0, across, x)[fooled])
        return best_value

    rows, targets = _pairs(verifier, models.straight_through_binarisation())
    best = _best_pairs(search(rows, targets, 60), 3)
    for _ in range(3):
        best = best[verifier.robust[rows[best]]]
        if len(best):
            search(rows[best], targets[best], 300)


def sign_network(verifier: Verifier) -> None:
    """The margin before the softmax, through soft signs of several widths, and then through narrower ones."""
    for widths in ((8.0, 4.0), (16.0, 8.0), (4.0, 8.0), (4.0, 2.0)):
        soft, exact = models.SoftSigns(widths, exact_forward=False), models.SoftSigns(widths)
        narrow = models.SoftSigns((widths[0] / 4, widths[1] / 2))
        for variant in (soft, exact):
            _multi_targeted(verifier, _margin_of(variant), exact, _margin_of(narrow), restarts=2)


def int8(verifier: Verifier) -> None:
    """The float variant's margin. The runtime judges every step, so that its rounding errors count too."""
    network = models.float_variant()
    _multi_targeted(verifier, _margin_of(network), network, _margin_of(network), restarts=8)
