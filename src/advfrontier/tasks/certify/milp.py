"""A sample's exact radius, by a mixed-integer linear program at each radius tried.

The program is that of Tjeng et al. (2019), https://arxiv.org/abs/1711.07356. Stable neurons are substituted
away. Variables and rows are scaled to about 1, since the solver's tolerances are absolute.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import Bounds as Limits
from scipy.optimize import LinearConstraint
from torch import Tensor

from advfrontier.config.quantities import ORDERS
from advfrontier.errors import InputError, TimeUpError
from advfrontier.metrics.curves import Floats
from advfrontier.progress import Deadline
from advfrontier.solvers.highs import branch_and_bound
from advfrontier.tasks.certify.bounds import Bounds, Claim
from advfrontier.tasks.certify.layers.network import INPUT, Network

MOST_NEURONS = 20_000
_PRECISION = 1e-4
_FIRST_GROWTH, _MOST_GROWTH = 0.02, 0.25
_LONGEST_JUMP, _SHARE_FOR_JUMPS = 2, 0.75
_SLACK = 1e-6
"""Of a rival's gap, for the solver's own rounding."""
_INFEASIBLE = 2


class UndecidedError(Exception):
    """The solver ran out of time, or failed. Nothing is proved."""


def solve(
    costs: Floats, constraints: Sequence[LinearConstraint], limits: Limits, whole: Any, deadline: Deadline
) -> Floats | None:
    """None only if the solver has shown that there is no solution, both with presolve and without.

    HiGHS has called feasible programs infeasible, mostly with presolve, but in one report only without it.
    """
    for presolve in (True, False):
        if (seconds := deadline.seconds_left) <= 0:
            raise UndecidedError
        options = {"time_limit": seconds, "mip_rel_gap": 0.01, "presolve": presolve}
        solution = branch_and_bound(costs, options, constraints=constraints, bounds=limits, integrality=whole)
        if solution.x is not None:
            return np.asarray(solution.x)
        # A program that HiGHS rejects has the status of an infeasible one, but another message.
        if solution.status != _INFEASIBLE or "infeasible" not in solution.message:
            raise UndecidedError
    return None


class Encoding:
    """A network near one point, as linear constraints. Its variables are shares from 0 to 1, in this order.

    - Each feature's rise, and each one's fall, of the radius.
    - For the unstable neurons: each output, of its largest; each input, of its range; whether each is on.
    - The change's size, of the radius.
    """

    def __init__(self, claim: Claim, bounds: Bounds) -> None:
        self._claim, self._bounds, region = claim, bounds, bounds.region
        self._unstable = {place: layer.is_unstable.nonzero()[:, 0] for place, layer in bounds.layers.items()}
        features, self._neurons = len(region.scale), sum(map(len, self._unstable.values()))
        self._whole = np.repeat([0, 1, 0], [2 * features + 2 * self._neurons, self._neurons, 1])
        self._tops = np.ones(len(self._whole))
        self._tops[: 2 * features] = torch.cat([region.rise, region.fall]).numpy() / region.radius
        self._relus = self._relu_constraints() if self._neurons else []
        moves = sparse.eye_array(features) if region.norm == "linf" else sparse.csr_array([[1.0] * features])
        rest = sparse.csr_array((moves.shape[0], 3 * self._neurons)), -np.ones((moves.shape[0], 1))
        self._size = LinearConstraint(sparse.hstack([moves, moves, *rest]), ub=0)

    def pattern_that_passes(self, rival: int, deadline: Deadline) -> Floats | None:
        """Which neurons are on at some point where the rival catches up. None proves that there is none."""
        passing = self._passing(rival)
        # In linf the ball is in the variables' limits. With a row for each feature, HiGHS takes minutes.
        constraints = [*self._relus, passing]
        if self._bounds.region.norm == "l1":
            constraints.append(self._size)
        point = solve(-passing.A.toarray()[0], constraints, Limits(0, self._tops), self._whole, deadline)
        return None if point is None else point[self._whole > 0].round()

    def pattern_of(self, values: dict[int, Tensor]) -> Floats:
        states = (values[place][0, neurons].numpy() > 0 for place, neurons in self._unstable.items())
        return np.concatenate([np.empty(0), *states])

    def nearest(self, rival: int, pattern: Floats, deadline: Deadline) -> float | None:
        """The least radius at which the rival catches up with just these neurons on."""
        lowest, highest = np.zeros_like(self._tops), self._tops.copy()
        lowest[self._whole > 0] = highest[self._whole > 0] = pattern
        costs = np.append(np.zeros(len(lowest) - 1), 1)
        constraints = [*self._relus, self._passing(rival), self._size]
        point = solve(costs, constraints, Limits(lowest, highest), None, deadline)
        return None if point is None else self._bounds.region.radius * float(point[-1])

    def _passing(self, rival: int) -> LinearConstraint:
        rows = self._claim.rivals[rival, None] / self._claim.gaps[rival]
        gain, constant = self._change(self._bounds.network.output, rows)
        return LinearConstraint(gain, lb=1 - _SLACK - constant)

    def _change(self, place: int, rows: Tensor) -> tuple[Any, Floats]:
        """The rows' products with the change in a node, as `matrix @ variables + constant`."""
        bounds, region = self._bounds, self._bounds.region
        outputs = {relu: rows.new_zeros(len(rows), len(neurons)) for relu, neurons in self._unstable.items()}
        constant = rows.new_zeros(len(rows))

        def at_relu(relu: int, own: Tensor) -> Tensor:
            layer, neurons = bounds.layers[relu], self._unstable[relu]
            outputs[relu] = own[:, neurons] * (layer.clean + layer.rise)[neurons]
            constant.sub_(own[:, neurons] @ layer.clean[neurons].relu())
            return own * layer.lines[0] * ~layer.is_unstable

        moves = bounds.network.pull_back(place, rows, at_relu) * region.scale * region.radius
        columns = [moves, -moves, *outputs.values(), rows.new_zeros(len(rows), 2 * self._neurons + 1)]
        return sparse.csr_array(torch.cat(columns, 1).numpy()), constant.numpy()

    def _relu_constraints(self) -> list[LinearConstraint]:
        """With input z in low..high: `a >= z`, `a <= z - low * (1 - on)` and `a <= high * on`."""
        network, matrices, columns = self._bounds.network, [], []
        for place, unstable in self._unstable.items():
            layer, source = self._bounds.layers[place], network.relus[place].source
            for neurons in (unstable[chunk] for chunk in network.chunks(len(unstable))):
                clean, fall, rise = (part[neurons] for part in (layer.clean, layer.fall, layer.rise))
                width = fall + rise
                rows = network.unit_rows(source, neurons, width.dtype) / width[:, None]
                matrix, constant = self._change(source, rows)
                matrices.append(matrix)
                columns.append([(fall / width).numpy() + constant, ((clean - fall) / width).numpy()])
        (start, low), size = np.concatenate(columns, 1), len(self._whole)
        output, share, on = (
            sparse.eye_array(self._neurons, size, k=size - 1 - back * self._neurons) for back in (3, 2, 1)
        )
        excess = sparse.diags_array(1 + low) @ output - share
        return [
            LinearConstraint(share - sparse.vstack(matrices), start, start),
            LinearConstraint(excess, lb=low),
            LinearConstraint(excess - sparse.diags_array(low) @ on, ub=0),
            LinearConstraint(output - on, ub=0),
        ]


def check_fits_milp(network: Network) -> None:
    if network.curved_layers:
        layers = ", ".join(network.curved_layers[:6])
        raise InputError(
            f"milp takes piecewise linear layers alone, and the model has {layers}. Use --method bab."
        )
    neurons = network.nodes[INPUT].size + sum(relu.size for relu in network.relus.values())
    if neurons > MOST_NEURONS:
        raise InputError(
            f"The model has {neurons:,} inputs and ReLUs, over milp's limit of {MOST_NEURONS:,}. Use "
            "--method bab."
        )


def exact_radius(
    claim: Claim, proved: float, seconds: float, adversarial: Tensor | None = None
) -> tuple[float, bool]:
    """From a radius that bounds have proved: the largest proved in time, and whether that is the end.

    A pattern of neurons that lets a rival pass has a nearest point, and the next proof is tried just inside
    it. While that is far off, or once it has been too slow, the radius grows from below instead.
    `adversarial` is a misclassified point, which only suggests the first pattern.
    """
    if not proved:
        return proved, True
    widest = claim.region.widest
    deadline, for_jumps = Deadline.after(seconds), Deadline.after(_SHARE_FOR_JUMPS * seconds)
    safe, growth, broken = np.full(len(claim.gaps), proved), _FIRST_GROWTH, math.inf
    with suppress(UndecidedError):
        broken = math.inf if adversarial is None else _nearest_like(claim, adversarial, for_jumps)
    while (proved := float(safe.min())) < min(widest, broken * (1 - 2 * _PRECISION)):
        jumps = broken < _LONGEST_JUMP * proved and for_jumps.seconds_left > 0
        radius = min(broken * (1 - _PRECISION), widest, math.inf if jumps else proved * (1 + growth))
        try:
            broken = min(broken, _try(claim, radius, safe, for_jumps if jumps else deadline))
        except UndecidedError:
            if not jumps:
                return float(safe.min()), False
            for_jumps = Deadline.after(0)
        growth = growth if jumps else min(2 * growth, _MOST_GROWTH)
    return proved, True


def _program(claim: Claim, radius: float, deadline: Deadline) -> tuple[Encoding, Floats]:
    try:
        deadline.check()
        bounds = claim.bounds(radius, is_linear=True, deadline=deadline)
    except TimeUpError:
        raise UndecidedError from None
    if not (gap_shares := claim.gap_shares(bounds)).isfinite().all():
        raise UndecidedError
    return Encoding(claim, bounds), gap_shares.numpy()


def _nearest_like(claim: Claim, point: Tensor, deadline: Deadline) -> float:
    network, region = claim.network, claim.region
    moves = ((point - claim.clean[INPUT]) / region.scale).where(region.scale > 0, 0)
    program, _ = _program(claim, (1 + _PRECISION) * float(moves.norm(ORDERS[region.norm])), deadline)
    values = network.values(point[None])
    rival = int((claim.rivals @ values[network.output][0]).argmax())
    return program.nearest(rival, program.pattern_of(values), deadline) or math.inf


def _try(claim: Claim, radius: float, safe: Floats, deadline: Deadline) -> float:
    """Raises each rival's `safe` radius where that is proved. Returns a radius that is not safe, or inf."""
    program, gap_shares = _program(claim, radius, deadline)
    for rival in np.argsort(-gap_shares).tolist():
        if safe[rival] < radius:
            pattern = program.pattern_that_passes(rival, deadline) if gap_shares[rival] >= 1 else None
            if pattern is not None:
                return program.nearest(rival, pattern, deadline) or radius
            safe[rival] = radius
    return math.inf
