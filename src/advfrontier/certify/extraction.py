"""From the user's model to a network that can be bounded, checked against the model itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advfrontier.certify.maps import Selection
from advfrontier.certify.network import INPUT, Affine, Network, Relu
from advfrontier.certify.symbols import Opaque, Symbol
from advfrontier.certify.tracing import RefusalError, traced
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, describe
from advfrontier.models.classifier import Classifier

MOST_FEATURES = 1 << 16
_MOST_MISMATCH = 1e-3
"""Of the largest logit."""
_ROUNDING_FACTOR = 8
_HEADS: dict[tuple[str, ...], Callable[[Tensor], Tensor]] = {
    (): lambda logits: logits,
    ("sigmoid",): torch.sigmoid,
    **dict.fromkeys([("softmax",), ("log_softmax", "exp")], lambda logits: logits.softmax(1)),
    **dict.fromkeys([("log_softmax",), ("softmax", "log")], lambda logits: logits.log_softmax(1)),
}


@dataclass(frozen=True)
class Extracted:
    network: Network
    rounding: float
    """How far the model's own arithmetic may move a logit's lead, whatever the logits' size."""
    resolution: float
    """The same, as a share of the largest logit."""

    def allowance(self, logits: Tensor) -> float:
        """The lead that a proof must leave to the label."""
        return max(self.rounding, self.resolution * float(logits.topk(2).values.abs().max()))


def extract(problem: Problem) -> Extracted:
    classifier, trial, reading = problem.classifier, problem.trial, problem.classifier.reading
    _check_kind(classifier)
    points = _trial_points(problem)
    (scores, heads), (again, _) = (_without_heads(_traced(classifier, points[row])) for row in (0, -1))
    network = _network_of(scores)
    logits, repeated = (
        each.values(points.cpu().double())[each.output] for each in (network, _network_of(again))
    )
    if logits.shape != repeated.shape or not logits.equal(repeated):
        raise _refusal("computes something else on each pass, or gives values that are not finite")

    with torch.no_grad():
        real = classifier.scores(points, classifier.model.original).cpu().double()
    ranked = slice(None) if reading.masked is None else ~reading.masked.cpu()
    mismatch = float((_HEADS[heads](logits) - real)[:, ranked].abs().max())
    scale = float(logits[:, ranked].abs().max()) + bool(heads)
    if not mismatch <= _MOST_MISMATCH * scale:
        raise _refusal(f"differs by {mismatch:.3g} in a score from the layers that were read from it")
    rounding = max(trial.resolution * trial.scale, _ROUNDING_FACTOR * max(mismatch, trial.rounding))
    if (threshold := reading.threshold) is not None:
        if heads:
            if not 0 < threshold < 1:
                raise _refusal(f"ends in a sigmoid, which never passes the threshold {threshold:g}")
            rounding += trial.resolution / (threshold * (1 - threshold))
            threshold = math.log(threshold / (1 - threshold))
        network = _with_two_classes(network, threshold)
    return Extracted(network, rounding + trial.resolution * bool(heads), trial.resolution)


def _refusal(cause: str) -> InputError:
    return InputError(
        f"The model {cause}. ibp, crown and milp bound fixed ReLU networks alone. --method smoothing takes "
        "any model, and certifies its smoothed form."
    )


def _check_kind(classifier: Classifier) -> None:
    model = classifier.model
    causes = {
        "is random": classifier.is_random,
        "gives labels, not scores": classifier.reading.kind == "labels",
        "has no layers that torch can read, as with trees or a NumPy stage": not model.gradients,
        f"computes in {model.dtype}, which rounds too coarsely": torch.finfo(model.dtype).bits < 32,
        f"takes over {MOST_FEATURES:,} features, which is the limit": math.prod(classifier.shape)
        > MOST_FEATURES,
    }
    for cause, applies in causes.items():
        if applies:
            raise _refusal(cause)


def _trial_points(problem: Problem) -> Tensor:
    """On the data, near it, and far from it."""
    near, domain = problem.trial.points, problem.domain
    box = domain.box(near)
    shares = torch.from_numpy(np.random.default_rng(0).random(tuple(near.shape), np.float32)).to(near.device)
    far = box.lower.clamp_min(-1).lerp(box.upper.clamp_max(1), shares)
    return torch.cat([near, domain.place(near, far)])


def _traced(classifier: Classifier, point: Tensor) -> Symbol:
    try:
        return traced(lambda x: classifier.scores(x, classifier.model.forward), point[None])
    except RefusalError as error:
        raise _refusal(str(error)) from error
    except Exception as error:
        raise _refusal(f"cannot be traced ({describe(error)})") from error


def _without_heads(scores: Symbol) -> tuple[Symbol, tuple[str, ...]]:
    """What goes into a last softmax or sigmoid, which changes no decision."""
    inner, heads, count = scores, tuple[str, ...](), scores.names.numel()
    while True:
        owners, positions = inner.addresses()
        node = scores.graph.nodes[int(owners[0])]
        if not isinstance(node, Opaque) or not node.head or not node.argument or (owners != owners[0]).any():
            break
        is_one_row = node.argument.shape[-1:] == (count,) and len((positions // count).unique()) == 1
        if "softmax" in node.head and not is_one_row:
            break
        inner, heads = inner.with_names(node.argument.names.flatten()[positions]), (node.head, *heads)
    # Sigmoids of several large logits all round to 1, so that the first of them wins.
    fits = heads in _HEADS and (heads == ("sigmoid",)) == (count == 1)
    return (inner, heads) if fits else (scores, ())


def _network_of(scores: Symbol) -> Network:
    needed, nodes = {INPUT, output := scores.place()}, scores.graph.nodes
    for place in range(output, 0, -1):
        needed.update(nodes[place].sources if place in needed else ())
    kept = {place: nodes[place] for place in sorted(needed)}
    if layers := dict.fromkeys(node.layer for node in kept.values() if isinstance(node, Opaque)):
        raise _refusal(f"has an unsupported layer: {', '.join(list(layers)[:6])}")
    return Network({place: node for place, node in kept.items() if isinstance(node, Affine | Relu)})


def _with_two_classes(network: Network, threshold: float) -> Network:
    second = Selection(torch.tensor([0]), torch.tensor([1]), 1, 2)
    logits = Affine(2, ((network.output, second),), torch.tensor([0, -threshold], dtype=torch.float64))
    return Network(network.nodes | {network.output + 1: logits})
