"""The searches over a family's parameters. Each batches its samples, and drops those it is done with."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advfrontier.engine.transforms.arena import Arena
from advfrontier.engine.transforms.family import ImageFamily
from advfrontier.engine.transforms.judge import Aim

Candidates = Callable[[Tensor, Tensor], Tensor]
"""From the candidates' numbers and their samples' places in `rows` to parameters."""

_MOMENTUM = 0.5
_LAST_STEP = 0.05
_SHRINK = 0.95


def scan(arena: Arena, rows: Tensor, count: int, candidates: Candidates) -> None:
    """Try so many candidates in turn, up to each sample's first success."""
    places, start = torch.arange(len(rows), device=rows.device), 0
    while start < count and len(places):
        # Votes may overturn a random model's first success, and the next must then be tried.
        width = 1 if arena.judge.classifier.is_random else max(1, 2 * arena.judge.rows // len(places))
        numbers = torch.arange(start, min(start + width, count), device=rows.device)
        tried = candidates(numbers.repeat_interleave(len(places)), places.repeat(len(numbers)))
        margins = arena.margins(rows[places].repeat(len(numbers)), tried)
        first_or_nearest = margins.where(margins >= 0, -1).view(len(numbers), -1).argmin(0)
        chosen = first_or_nearest * len(places) + torch.arange(len(places), device=rows.device)
        places, start = places[~arena.record(rows[places], tried[chosen], margins[chosen])], start + width


def bisect(arena: Arena, rows: Tensor, steps: int) -> None:
    """Along the way from the identity to each winner."""
    winners = arena.winner[rows]
    low, high = torch.zeros_like(winners[:, :1]), torch.ones_like(winners[:, :1])
    for _ in range(steps if len(rows) else 0):
        middle = (low + high) / 2
        tried = arena.family.scaled(winners, middle)
        success = arena.record(rows, tried, arena.margins(rows, tried))[:, None]
        low, high = low.where(success, middle), middle.where(success, high)


def climb(arena: Arena, rows: Tensor, start: Tensor, aim: Aim, steps: int) -> tuple[Tensor, Tensor]:
    """Sign steps of falling size along the gradient, with momentum, up to each sample's first success.

    Returns each row's best parameters, and their margin against the aim.
    """
    best, least = start.clone(), torch.full_like(start[:, 0], torch.inf)
    places, now, momentum = torch.arange(len(rows), device=rows.device), start, torch.zeros_like(start)
    for step in range(steps):
        if not len(places):
            break
        margins, aimed, ascent = arena.slopes(rows[places], now, aim)
        left, better = ~arena.record(rows[places], now, margins), aimed < least[places]
        best[places[better]], least[places[better]] = now[better], aimed[better]
        now, momentum = _stepped(arena.family, now, momentum, ascent, _size(step, steps))
        places, now, momentum = places[left], now[left], momentum[left]
    return best, least


def descend(arena: Arena, rows: Tensor, start: Tensor, aim: Aim, steps: int) -> None:
    """`climb`, within less than the strength that broke each sample. `start` is at the full budget.

    The strength goes to where a line through the clean margin and the last one crosses 0.
    """
    family, full, momentum, leads = arena.family, start, torch.zeros_like(start), arena.clean_leads[rows]
    clean = leads.amin(1, keepdim=True) if isinstance(aim, str) else leads.gather(1, aim[rows])
    share = _SHRINK * family.share(arena.winner[rows])
    for step in range(steps):
        tried, size = family.scaled(full, share), _size(step, steps)
        margins, aimed, ascent = arena.slopes(rows, tried, aim)
        arena.record(rows, tried, margins)
        full, momentum = _stepped(family, full, momentum, ascent, size)
        crossing = (clean / (clean - aimed[:, None]).clamp_min(1e-30)).nan_to_num(1).clamp(0.5, 2)
        ceiling = (1 - (1 - _SHRINK) * size) * family.share(arena.winner[rows])
        share = (share * crossing * (1 + _LAST_STEP * size)).minimum(ceiling)


def _size(step: int, steps: int) -> float:
    return _LAST_STEP + (1 - _LAST_STEP) * (1 + math.cos(math.pi * step / steps)) / 2


def _stepped(
    family: ImageFamily, parameters: Tensor, momentum: Tensor, ascent: Tensor, size: float
) -> tuple[Tensor, Tensor]:
    ascent = ascent * family.reach
    momentum = _MOMENTUM * momentum + ascent / ascent.abs().sum(1, keepdim=True).clamp_min(1e-30)
    return family.clipped(parameters + size * family.pace * momentum.sign()), momentum


def wander(arena: Arena, rows: Tensor, start: Tensor, steps: int, shrinking: bool = False) -> None:
    """Random search by queries alone. It keeps a tie, since a model without gradients is often flat.

    When `shrinking`, it stays within less than the strength that broke each sample.
    """
    if not len(rows):
        return
    family, full, held = arena.family, start, torch.full_like(start[:, 0], torch.inf)
    throws, places = (
        arena.throws(rows, f"wander {shrinking}", steps),
        torch.arange(len(rows), device=rows.device),
    )
    for step in range(steps):
        proposal = family.proposed(full, throws[step, places], step / steps)
        proposal = full.where(held.isinf()[:, None], proposal) if shrinking or not step else proposal
        tried = family.scaled(proposal, _SHRINK * family.share(arena.winner[rows])) if shrinking else proposal
        success = arena.record(rows, tried, margins := arena.margins(rows, tried))
        full, held = proposal.where((margins <= held)[:, None], full), held.minimum(margins)
        if shrinking:
            held = held.masked_fill(success, torch.inf)
        elif success.all():
            return
        else:
            rows, places, full, held = rows[~success], places[~success], full[~success], held[~success]
