"""The usual defences, and PGD with a backward pass written for each. It shares no code with the product."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.ndimage import median_filter
from torch import Tensor

STEPS, TARGETS, DRAWS = 100, 2, 10
VOTES, FOOLED = 400, 0.55
"""The product's rule for a success on a random model."""
REJECTED = -1

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Reference:
    decide: Function
    attacked: tuple[Function, ...]
    """Each gives logits of shape [copies, rows, classes]. PGD runs on each, summing over the copies."""
    is_random: bool = False
    rejects: bool = False
    """Whether a target is also sought with confidence, and not only above the label."""


def _through(values: Tensor, stand_in: Tensor) -> Tensor:
    return values.detach() + (stand_in - stand_in.detach())


def _bits(x: Tensor, bits: int) -> Tensor:
    return _through((x * (2**bits - 1)).round() / (2**bits - 1), x)


def _thermometer(x: Tensor) -> Tensor:
    code = x[..., None] > torch.arange(1, 16) / 16
    return _through((code.sum(-1) + 0.5) / 16, x)


def _median(x: Tensor, window: int, exact_gradient: bool = True) -> Tensor:
    if not x.requires_grad:
        return torch.from_numpy(median_filter(x.numpy(), (1, 1, window, window)))
    padded = F.pad(x, (window // 2, (window - 1) // 2) * 2, "replicate")
    patches = padded.unfold(2, window, 1).unfold(3, window, 1).flatten(4)
    middle = patches.kthvalue(window**2 // 2 + 1).values
    return middle if exact_gradient else _through(middle, patches.mean(4))


def _jpeg(x: Tensor) -> Tensor:
    def recoded(image: np.ndarray) -> np.ndarray:
        Image.fromarray(image.squeeze()).save(stream := io.BytesIO(), "JPEG", quality=50)
        return np.atleast_3d(Image.open(stream))

    images = (x.detach().movedim(1, 3) * 255).round().byte().numpy()
    return torch.from_numpy(np.stack(list(map(recoded, images)))).movedim(3, 1).contiguous() / 255


def _low_frequencies(x: Tensor) -> Tensor:
    return F.avg_pool2d(F.pad(x, (1, 1, 1, 1), "replicate"), 3, 1)


def _denoised(x: Tensor) -> Tensor:
    def primal(down: Tensor, across: Tensor) -> Tensor:
        return x + down - F.pad(down, (0, 0, 1, -1)) + across - F.pad(across, (1, -1))

    flow = ahead = torch.zeros(2, *x.shape)
    pace = 1.0
    for _ in range(10):
        z = primal(*ahead)
        moved = ahead + torch.stack([F.pad(z.diff(dim=2), (0, 0, 0, 1)), F.pad(z.diff(dim=3), (0, 1))]) / 8
        moved = moved * 0.03 / moved.square().sum(0).clamp_min(0.03**2).sqrt()
        earlier, pace = pace, (1 + (1 + 4 * pace**2) ** 0.5) / 2
        flow, ahead = moved, moved + (earlier - 1) / pace * (moved - flow)
    return primal(*flow).clamp(0, 1)


def _in_front(bare: Function, *variants: Function) -> Reference:
    attacked = tuple(lambda x, variant=variant: bare(variant(x))[None] for variant in variants)
    return Reference(lambda x: bare(variants[0](x)).argmax(1), attacked)


def _detector(bare: Function, clean: Tensor) -> Reference:
    def copies(x: Tensor) -> Tensor:
        return torch.stack([bare(x), bare(_bits(x, 5)), bare(_median(x, 2))])

    def score(logits: Tensor) -> Tensor:
        shares = logits.double().softmax(2)
        return (shares[1:] - shares[0]).abs().sum(2).amax(0)

    def decide(x: Tensor) -> Tensor:
        return (logits := copies(x))[0].argmax(1).masked_fill(score(logits) > threshold, REJECTED)

    with torch.no_grad():
        highest = score(copies(clean)).topk(len(clean) // 20 + 1).values
    threshold = highest[-2:].mean()
    return Reference(decide, (copies, lambda x: bare(x)[None]), rejects=True)


def reference_for(name: str, bare: Function, clean: Tensor) -> Reference:
    def noisy(x: Tensor) -> Tensor:
        return bare((x + 0.05 * torch.randn_like(x)).clamp(0, 1))

    def confident(x: Tensor) -> Tensor:
        confidence, answer = bare(x).softmax(1).max(1)
        return answer.masked_fill(confidence < 0.9, REJECTED)

    plain = (lambda x: bare(x)[None],)
    references = {
        "bit_depth": _in_front(bare, lambda x: _bits(x, 4)),
        "median": _in_front(bare, lambda x: _median(x, 3), lambda x: _median(x, 3, exact_gradient=False)),
        "jpeg": _in_front(
            bare, lambda x: _through(_jpeg(x), x), lambda x: _through(_jpeg(x), _low_frequencies(x))
        ),
        "total_variation": _in_front(bare, _denoised, lambda x: _through(_denoised(x.detach()), x)),
        "thermometer": _in_front(bare, _thermometer),
        "noise": Reference(
            lambda x: noisy(x).argmax(1), (lambda x: torch.stack([noisy(x) for _ in range(DRAWS)]),), True
        ),
        "output_rounding": Reference(lambda x: bare(x).softmax(1).round(decimals=2).argmax(1), plain),
        "cutoff": Reference(confident, plain, rejects=True),
    }
    return _detector(bare, clean) if name == "detector" else references[name]


def _answers(reference: Reference, x: Tensor) -> Tensor:
    with torch.no_grad():
        return torch.stack([reference.decide(x) for _ in range(VOTES if reference.is_random else 1)])


def _log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    chosen = classes.view(1, -1, 1).expand(len(logits), -1, -1)
    return logits.gather(2, chosen).sum() - logits.scatter(2, chosen, -torch.inf).logsumexp(2).sum()


def _loss(logits: Tensor, y: Tensor, targets: Tensor | None, confident: bool) -> Tensor:
    if targets is None:
        return -_log_odds(logits, y)
    rows = torch.arange(len(y))
    return _log_odds(logits, targets) if confident else (logits[:, rows, targets] - logits[:, rows, y]).sum()


def pgd_survivors(reference: Reference, x: Tensor, y: Tensor, norm: str, eps: float) -> Tensor:
    """With momentum and a falling step; against the label, and then for each of the likeliest classes."""
    robust = (_answers(reference, x) == y).float().mean(0) > 0.5
    for attacked, confident in product(reference.attacked, (False, True)[: 1 + reference.rejects]):
        with torch.no_grad():
            rivals = attacked(x).mean(0).scatter(1, y[:, None], -torch.inf).argsort(1, descending=True)
        for targets in (None, *rivals.T[:TARGETS])[confident:]:
            rows = robust.nonzero().view(-1)
            delta, momentum = torch.zeros_like(x[rows]), torch.zeros_like(x[rows])
            for step in range(STEPS):
                if not len(rows):
                    break
                logits = attacked(points := (x[rows] + delta).requires_grad_())
                loss = _loss(logits, y[rows], None if targets is None else targets[rows], confident)
                gradient = torch.autograd.grad(loss, points)[0]
                momentum = 0.5 * momentum + F.normalize(gradient.flatten(1)).view_as(delta)
                move = momentum.sign() if norm == "linf" else F.normalize(momentum.flatten(1)).view_as(delta)
                delta = delta + 0.4 * eps * (1 - step / STEPS) * move
                delta = delta.clamp(-eps, eps) if norm == "linf" else delta.renorm(2, 0, eps)
                delta = (x[rows] + delta).clamp(0, 1) - x[rows]
                if not reference.is_random or step % 50 == 49 or step == 9:
                    answers = _answers(reference, x[rows] + delta)
                    fooled = ((answers != y[rows]) & (answers != REJECTED)).double().mean(0) >= FOOLED
                    robust[rows[fooled]] = False
                    rows, delta, momentum = rows[~fooled], delta[~fooled], momentum[~fooled]
    return robust
