"""Exact distances for a network with one hidden ReLU layer, by mixed-integer programming."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

Floats = NDArray[np.float64]

_SOLVED, _INFEASIBLE = 0, 2
_PRECISION = 1e-5


def exact_distance(layers: list[Floats], x: Floats, label: int, norm: str, upper: float) -> float:
    """`layers` is both layers' weights and biases. `upper` is any bound on the answer, to tighten big-M."""
    towards = partial(_distance_to_class, layers, x, label, norm)
    logits = layers[2] @ np.maximum(layers[0] @ x + layers[1], 0) + layers[3]
    best = np.inf
    for target in np.argsort(-logits):
        if target != label:
            best = min(best, towards(target, min(best, upper)))
    return best


def _largest_gain(weights: Floats, x: Floats, norm: str, radius: float) -> Floats:
    room, gains = np.where(weights > 0, 1 - x, x), np.abs(weights)
    if norm == "linf":
        return (gains * np.minimum(room, radius)).sum(1)
    order = np.argsort(-gains, axis=1)
    room, gains = np.take_along_axis(room, order, 1), np.take_along_axis(gains, order, 1)
    return (gains * np.clip(radius - (room.cumsum(1) - room), 0, room)).sum(1)


def _distance_to_class(
    layers: list[Floats], x: Floats, label: int, norm: str, target: int, radius: float
) -> float:
    """The variables are: rises, falls, hidden outputs, whether each unit is on, and the distance."""
    w1, b1, w2, b2 = layers
    hidden, features = w1.shape
    clean = w1 @ x + b1
    low = np.minimum(clean - _largest_gain(-w1, x, norm, radius), 0)
    high = np.maximum(clean + _largest_gain(w1, x, norm, radius), 0)
    moves = sparse.eye(features) if norm == "linf" else np.ones((1, features))
    unit, sizes = sparse.eye(hidden), moves.shape[0]
    blocks = [
        [moves, moves, None, None, -np.ones((sizes, 1))],
        [w1, -w1, -unit, None, None],
        [-w1, w1, unit, sparse.diags(-low), None],
        [None, None, unit, sparse.diags(-high), None],
        [None, None, (w2[label] - w2[target])[None], None, None],
    ]
    rows = sparse.bmat(
        [[None if part is None else sparse.coo_matrix(part) for part in row] for row in blocks]
    )
    limits = np.concatenate(
        [np.zeros(sizes), -clean, clean - low, np.zeros(hidden), [b2[target] - b2[label]]]
    )
    tops = np.concatenate([np.minimum(1 - x, radius), np.minimum(x, radius), high, np.ones(hidden), [radius]])
    whole = np.concatenate([np.zeros(2 * features + hidden), np.ones(hidden), [0]])
    distance, everything = np.eye(1, len(tops), len(tops) - 1)[0], LinearConstraint(rows, ub=limits)
    if norm == "l1":
        solution = _solve(distance, everything, Bounds(0, tops), whole)
        return np.inf if solution is None else solution[-1]

    # With a row for each feature, HiGHS takes minutes. At a fixed radius those rows are mere bounds, so
    # ask that program for a pattern of units, find the pattern's least radius, and repeat just inside it.
    at_radius = LinearConstraint(rows.tocsr()[sizes:], ub=limits[sizes:])
    witness = _solve(rows.tocsr()[-1].toarray()[0], at_radius, Bounds(0, tops), whole)
    if witness is None:
        return np.inf
    pattern = Bounds(whole * witness.round(), np.where(whole, witness.round(), tops))
    solution = _solve(distance, everything, pattern, 0 * whole)
    least = radius if solution is None else solution[-1]
    return min(least, _distance_to_class(layers, x, label, norm, target, least * (1 - _PRECISION)))


def _solve(costs: Floats, constraints: LinearConstraint, bounds: Bounds, whole: Floats) -> Floats | None:
    solution = milp(
        costs, constraints=constraints, bounds=bounds, integrality=whole, options={"mip_rel_gap": 1e-6}
    )
    if solution.status not in (_SOLVED, _INFEASIBLE):
        raise RuntimeError(f"The program was neither solved nor infeasible: {solution.message}")
    return solution.x
