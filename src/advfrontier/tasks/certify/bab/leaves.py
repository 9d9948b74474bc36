"""The best multipliers of a domain whose ReLUs are all stable, where the network is linear.

Gradient steps approach those slowly. The solvers here only propose them: the bound is computed as any other.
"""

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import linprog, minimize
from torch import Tensor

from advfrontier.metrics.curves import Floats
from advfrontier.progress import Deadline
from advfrontier.tasks.certify.bab.optimisation import gain_rows, input_rows, maximise
from advfrontier.tasks.certify.bab.relaxation import Domains, Relaxation
from advfrontier.tasks.certify.region import farthest

_LARGEST_MULTIPLIER = 1e3
"""With every row scaled to a range of 1. A domain that holds no point would take them without limit."""


def with_best_multipliers(
    relaxation: Relaxation, leaf: Domains, deadline: Deadline
) -> tuple[Domains, Tensor]:
    """Of one domain, with a split for every ReLU. Also the move at which the rival gains most."""
    inputs = torch.arange(len(leaf.low), device=leaf.low.device)
    signs, (gains, offset) = torch.where(leaf.low[:, 0] >= 0, 1.0, -1.0), gain_rows(relaxation, leaf)
    objective, constant = input_rows(relaxation, inputs, signs, len(relaxation.half))
    copies = leaf._replace(scales=0 * leaf.scales).taken(inputs.new_zeros(len(inputs) + 1))
    linear = maximise(
        relaxation, torch.cat([gains, objective], 1), torch.cat([offset, constant]), copies, 0, 0
    )

    norm, radius, rows = (
        relaxation.region.norm,
        relaxation.region.radius,
        linear.coefficients[: relaxation.features].T,
    )
    rise, fall = (farthest(norm, own, *relaxation.box, radius)[0] for own in (rows, -rows))
    widths = (rise + fall).maximum(linear.last.abs()).clamp_min(1e-30)
    matrix, constants, low, high = (
        part.cpu().double().numpy()
        for part in (
            rows * radius / widths[:, None],
            (linear.last - rise) / widths,
            *(end / radius for end in relaxation.box),
        )
    )
    if norm == "l2":
        multipliers, move = _in_l2(matrix, constants, low, high)
    else:
        multipliers, move = _by_linear_program(matrix, constants, low, high, norm, deadline)
    leaf = leaf._replace(
        splits=inputs[:, None],
        points=torch.zeros_like(leaf.low),
        scales=(signs * widths[0] / widths[1:])[:, None],
        multipliers=torch.from_numpy(multipliers).to(signs).clamp(0, _LARGEST_MULTIPLIER)[:, None],
    )
    return leaf, torch.from_numpy(move * radius).to(signs).clamp(*relaxation.box)


def _by_linear_program(
    matrix: Floats, constants: Floats, low: Floats, high: Floats, norm: str, deadline: Deadline
) -> tuple[Floats, Floats]:
    """Its variables are each feature's rise, each one's fall, and each split's breach."""
    splits, features = len(matrix) - 1, len(low)
    both = sparse.csr_array(np.hstack([-matrix[1:], matrix[1:]]))
    size = np.repeat([float(norm == "l1"), 0], [2 * features, splits])
    solution = linprog(
        np.concatenate([-matrix[0], matrix[0], np.full(splits, _LARGEST_MULTIPLIER)]),
        sparse.vstack([sparse.hstack([both, -sparse.eye_array(splits)]), size[None]]),
        np.append(constants[1:], 1),
        bounds=np.stack([np.zeros_like(size), np.concatenate([high, -low, np.full(splits, np.inf)])], 1),
        options={"time_limit": max(deadline.seconds_left, 0.01)},
    )
    if not solution.success:
        return np.zeros(splits), np.zeros(features)
    return -solution.ineqlin.marginals[:-1], solution.x[:features] - solution.x[features : 2 * features]


def _in_l2(matrix: Floats, constants: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """On the dual, which has the ball's multiplier last, and is smooth."""

    def move_at(multipliers: Floats) -> tuple[Floats, Floats]:
        row = matrix[0] + multipliers[:-1] @ matrix[1:]
        return row, np.clip(row / multipliers[-1], low, high)

    def dual(multipliers: Floats) -> tuple[float, Floats]:
        row, move = move_at(multipliers)
        room = (1 - move @ move) / 2
        value = row @ move + multipliers[:-1] @ constants[1:] + multipliers[-1] * room
        return value, np.append(matrix[1:] @ move + constants[1:], room)

    limits = [(0, _LARGEST_MULTIPLIER)] * (len(matrix) - 1) + [(1e-6, None)]
    start = np.append(np.zeros(len(matrix) - 1), 1)
    best = minimize(dual, start, jac=True, bounds=limits, method="L-BFGS-B", options={"maxiter": 300}).x
    move = move_at(best)[1]
    return best[:-1], move / max(float(np.linalg.norm(move)), 1)
