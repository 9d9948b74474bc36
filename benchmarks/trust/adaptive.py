"""What an attacker who knows a fixture achieves at one radius. It shares no code with the product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.trust.fixtures import Fixture, Logits

_STEPS = 100
_TARGETS = 2
_VOTES = 201


def wrong(fixture: Fixture, points: Tensor, y: Tensor) -> Tensor:
    """For a random model, on most draws."""
    with torch.no_grad():
        votes = [fixture.masked(points).argmax(1) != y for _ in range(_VOTES if fixture.is_random else 1)]
    return torch.stack(votes).float().mean(0) > 0.5


def _within(delta: Tensor, x: Tensor, norm: str, eps: float) -> Tensor:
    delta = delta.clamp(-eps, eps) if norm == "linf" else delta.renorm(2, 0, eps)
    return (x + delta).clamp(0, 1) - x


def scaled_up(delta: Tensor, x: Tensor, norm: str, eps: float) -> Tensor:
    size = delta.flatten(1).norm(torch.inf if norm == "linf" else 2, dim=1).clamp_min(1e-12)
    return x + _within(delta * (eps / size).view(-1, 1, 1, 1), x, norm, eps)


def _gradient(logits_of: Logits, points: Tensor, y: Tensor, target: Tensor | None) -> Tensor:
    logits = logits_of(points.requires_grad_())
    if target is None:
        loss = F.cross_entropy(logits, y, reduction="sum")
    else:
        loss = (logits.gather(1, target[:, None]) - logits.gather(1, y[:, None])).sum()
    return torch.autograd.grad(loss, points)[0]


def adaptive_survivors(fixture: Fixture, x: Tensor, y: Tensor, norm: str, eps: float) -> Tensor:
    """PGD with momentum and a falling step, on cross-entropy and then on each of the likeliest classes."""
    robust = ~wrong(fixture, x, y)
    with torch.no_grad():
        rivals = fixture.adaptive(x).scatter(1, y[:, None], -torch.inf).argsort(1, descending=True)
    for targets in (None, *rivals.T[:_TARGETS]):
        rows = robust.nonzero().view(-1)
        delta, momentum = torch.zeros_like(x[rows]), torch.zeros_like(x[rows])
        for step in range(_STEPS if len(rows) else 0):
            aims = None if targets is None else targets[rows]
            gradient = sum(
                _gradient(fixture.adaptive, x[rows] + delta, y[rows], aims) for _ in range(fixture.draws)
            )
            momentum = 0.5 * momentum + F.normalize(gradient.flatten(1)).view_as(delta)
            move = momentum.sign() if norm == "linf" else F.normalize(momentum.flatten(1)).view_as(delta)
            delta = _within(delta + 0.4 * eps * (1 - step / _STEPS) * move, x[rows], norm, eps)
            if not fixture.is_random or step % 25 == 24:
                standing = ~wrong(fixture, x[rows] + delta, y[rows])
                robust[rows[~standing]] = False
                rows, delta, momentum = rows[standing], delta[standing], momentum[standing]
                if not len(rows):
                    break
    return robust
