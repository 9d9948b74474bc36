"""An attack on a relaxation's own network, which is the model inside the region, at a part of its cost.

It keeps a population of points. Each trial disturbs one by a random amount, and climbs from there with
gradients that are smoothed by as much at first. Branching adds the points at which its bounds are worst, as
in BaB-Attack (Zhang et al. 2022, https://proceedings.mlr.press/v162/zhang22ae.html).
"""

import math

import torch
from torch import Tensor

from advfrontier.config.quantities import ORDERS
from advfrontier.progress import Deadline
from advfrontier.tasks.certify.bab.relaxation import Layer, Relaxation
from advfrontier.tasks.certify.region import farthest

_POPULATION, _TRIALS, _STEPS = 24, 48, 40
_DISTURBED, _STEP, _SMOOTHING, _MOMENTUM = 0.5, 0.6, 0.3, 0.3
"""At the largest scale: the share of the features, of the box's half-width, and of a ReLU's range."""
_SMALLEST_SCALE, _LAST_STEP = 0.02, 0.005
_FIRST_SHRINKING, _LEAST_SHRINKING = 0.004, 2e-4


class Population:
    """`needed` is the gain at which the rival has passed by more than rounding."""

    def __init__(self, relaxation: Relaxation, needed: float, generator: torch.Generator) -> None:
        self._relaxation, self._needed, self._generator = relaxation, needed, generator
        self._radius, self._zero = relaxation.region.radius, relaxation.half[: relaxation.features, :0]
        self._gains, self._moves, self._rivals = self._zero[0], self._zero, self._zero[0].long()

    @property
    def best(self) -> float:
        """From 0 on, there can be no proof."""
        return float(self._gains[0]) if len(self._gains) else -math.inf

    @property
    def has_counterexample(self) -> bool:
        return self.best >= self._needed

    def start(self, moves: Tensor, rivals: Tensor) -> None:
        """Climbs from these points, each as it is and disturbed, for as many trials as there are."""
        order = torch.arange(_TRIALS, device=rivals.device) % len(rivals)
        scales = _SMALLEST_SCALE ** self._draw(_TRIALS).square()
        starts = self._disturbed(moves[:, order], scales * (order != order.new_tensor(range(_TRIALS))))
        gains, moves = self._climb(starts, rivals[order], scales)
        self._keep(
            *(torch.cat(pair, -1) for pair in zip(self._members, (gains, moves, rivals[order]), strict=True))
        )

    def evolve(self) -> None:
        """A trial replaces only the point that it came from, so that the population stays varied."""
        parents = (self._draw(_TRIALS).square() * len(self._gains)).long()
        scales = _SMALLEST_SCALE ** self._draw(_TRIALS)
        gains, moves = self._climb(
            self._disturbed(self._moves[:, parents], scales), self._rivals[parents], scales
        )
        is_child = parents == torch.arange(len(self._gains), device=parents.device)[:, None]
        gains, children = gains.where(is_child, -math.inf).max(1)
        self._keep(
            gains.maximum(self._gains),
            moves[:, children].where(gains > self._gains, self._moves),
            self._rivals,
        )

    def nearest(self, deadline: Deadline) -> Tensor:
        """The moves of the counterexample, drawn in as far as the population can follow."""
        order, shrinking = ORDERS[self._relaxation.region.norm], _FIRST_SHRINKING
        found, has_failed = self._moves[:, 0], False
        while shrinking >= _LEAST_SHRINKING and deadline.seconds_left > 0:
            self._radius = float(found.norm(order)) * (1 - shrinking)
            moves = torch.cat([found[:, None], self._moves[:, 1:]], 1)
            moves, rivals = moves * (self._radius / moves.norm(order, dim=0)).clamp_max(1), self._rivals
            self._keep(self._gain(moves, rivals)[0], moves, rivals)
            if not self.has_counterexample:
                self.evolve()
            if self.has_counterexample:
                found = self._moves[:, 0]
            has_failed |= not self.has_counterexample
            shrinking = shrinking / 2 if has_failed else min(2 * shrinking, 0.5)
        return found

    @property
    def _members(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._gains, self._moves, self._rivals

    @property
    def _box(self) -> tuple[Tensor, Tensor]:
        low, high = self._relaxation.box
        return low.clamp_min(-self._radius)[:, None], high.clamp_max(self._radius)[:, None]

    def _keep(self, gains: Tensor, moves: Tensor, rivals: Tensor) -> None:
        order = gains.argsort(descending=True)[:_POPULATION]
        self._gains, self._moves, self._rivals = gains[order], moves[:, order], rivals[order]

    def _draw(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self._zero.device)

    def _towards(self, directions: Tensor) -> Tensor:
        low, high = self._box
        return farthest(self._relaxation.region.norm, directions.T, low.T, high.T, self._radius)[1].T

    def _disturbed(self, moves: Tensor, scales: Tensor) -> Tensor:
        anywhere = self._towards(self._draw(*moves.shape) - 0.5)
        if self._relaxation.region.norm == "linf":
            return anywhere.where(self._draw(*moves.shape) < _DISTURBED * scales, moves)
        return moves.lerp(anywhere, _DISTURBED * scales)

    def _climb(self, moves: Tensor, rivals: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """By signs in linf, and otherwise by Frank and Wolfe's steps, which need no projection."""
        relaxation, (low, high) = self._relaxation, self._box
        objective = relaxation.gains.matrix[rivals].T.contiguous()
        best, kept, direction = torch.full_like(scales, -math.inf), moves.clone(), torch.zeros_like(moves)
        for step in range(_STEPS):
            decay = (1 - step / _STEPS) ** 2
            gains, gradient = self._gain(moves, rivals, _SMOOTHING * decay * scales, objective)
            kept.lerp_(moves, (gains > best).float())
            best, length = best.maximum(gains), _STEP * (decay + _LAST_STEP) * scales
            direction.lerp_(gradient, 1 - _MOMENTUM)
            if relaxation.region.norm == "linf":
                moves.addcmul_(direction.sign().mul_(length / 2), high - low).clamp_(low, high)
            else:
                moves.lerp_(self._towards(direction), length)
        return best, kept.clamp_(low, high)

    def _gain(
        self, moves: Tensor, rivals: Tensor, smoothing: Tensor | float = 0.0, objective: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each point's gain, and its smoothed gradient."""
        relaxation = self._relaxation
        coefficients = (relaxation.gains.matrix[rivals].T if objective is None else objective).clone(
            memory_format=torch.contiguous_format
        )
        values = torch.empty_like(coefficients)
        values[: len(moves)] = moves
        gates = [self._forward(layer, values, smoothing) for layer in relaxation.layers]
        gains = torch.linalg.vecdot(coefficients, values, dim=0) + relaxation.gains.constant[rivals]
        for layer, gate in zip(reversed(relaxation.layers), reversed(gates), strict=True):
            layer.rows.transposed.add_times(
                gate.mul_(coefficients[layer.outputs]).flatten(0, -2), coefficients
            )
        return gains.nan_to_num_(-math.inf, -math.inf, -math.inf), coefficients[: len(moves)]

    def _forward(self, layer: Layer, values: Tensor, smoothing: Tensor | float) -> Tensor:
        """Enters the layer's outputs, and returns their derivatives."""
        inputs, root = layer.rows.at(values), self._relaxation.root
        if layer.curves is None:
            torch.clamp_min(inputs, 0, out=values[layer.outputs])
            if layer.leaks is not None:
                values[layer.outputs].addcmul_(inputs, layer.leaks, value=-1)
            inputs.div_(root.high[layer.inputs] - root.low[layer.inputs]).div_(smoothing + 1e-6)
            inputs.add_(0.5).clamp_(0, 1)
            return inputs if layer.leaks is None else inputs.sub_(layer.leaks)
        function, clean = layer.curves
        with torch.enable_grad():
            outputs = function(inputs := (clean + inputs.view(*clean.shape[:2], -1)).requires_grad_())
            (derivatives,) = torch.autograd.grad(outputs.sum(), inputs)
        values[layer.outputs] = outputs.detach() - function(clean)
        return derivatives.float()
