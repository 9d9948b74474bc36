"""Small tables with an attacker's limits, and their exact distances by means that share no code with ours."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import torch
from problems import seeded
from scipy.optimize import LinearConstraint, linprog, minimize
from torch import nn

NAMES, TOP = list("abcdef"), 5
ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}
RULES = {"a": {"direction": "up"}, "b": {"cost": {"up": 3, "down": 0.5}}, "d": {"cost": {"down": 2}}}
WHOLE_RELATIONS = {
    "sums": ["a + b <= c + 2", "d <= e", "f <= 0 or a > 1"],
    "equal": ["a + b == c + d", "e != f"],
    "mixed": ["a * b <= 8", "c == 2 * d or (e < 2 and f >= c)", "abs(e - f) <= 2"],
}


def schema_of(relations, is_whole=True, **rules):
    default = {"range": [0, TOP], "integer": is_whole}
    return {"label": "y", "default": default, "columns": RULES | rules, "constraints": relations}


def network(seed, classes=2, hidden=24):
    """Its classes are about equally common."""
    layers = seeded(
        lambda: [nn.Linear(6, hidden or classes), nn.ReLU(), nn.Linear(hidden or 1, classes)], seed
    )
    model = nn.Sequential(*layers[: 3 if hidden else 1]).requires_grad_(False)
    model[0].bias -= model[0].weight.sum(1) * TOP / 2
    model[-1].bias -= model(TOP * seeded(lambda: torch.rand(500, 6), 0)).median(0).values
    return model.eval()


def table_of(model, x):
    return pd.DataFrame(x, columns=NAMES).assign(y=model(torch.tensor(x).float()).argmax(1).numpy())


def holds(relations, x):
    frame = pd.DataFrame(np.asarray(x, float), columns=NAMES)
    return np.logical_and.reduce([frame.eval(text, engine="python").to_numpy() for text in relations])


def costs_of(change):
    return change * np.where(change > 0, [1, 3, 1, 1, 1, 1], [1, 0.5, 1, 2, 1, 1]) / TOP


def enumerated(model, relations, count):
    """A table of valid rows, and by norm each one's exact distance."""
    grid = np.array(list(product(range(TOP + 1), repeat=6)), float)
    everything = table_of(model, grid[holds(relations, grid)])
    table, points = everything.sample(count, random_state=0), everything[NAMES].to_numpy()
    exact = {norm: [] for norm in ORDERS}
    for *row, label in table.to_numpy():
        changes = costs_of(points[(everything.y != label) & (everything.a >= row[0])] - row)
        for norm, order in ORDERS.items():
            exact[norm].append(np.linalg.norm(changes, order, axis=1).min(initial=np.inf))
    return table, exact


LINEAR_RELATIONS = ["a + b <= c + 2", "d + e == f + 1", "b <= 1 or e >= 2"]
_SUM, _EQUAL = ([1, 1, -1, 0, 0, 0], 2), ([0, 0, 0, 1, 1, -1], 1)
_BRANCHES = ([0, 1, 0, 0, 0, 0], 1), ([0, 0, 0, 0, -1, 0], -2)


def linear_rows(count):
    x = np.random.default_rng(0).integers(0, 64 * TOP, (100 * count, 6)) / 64
    x[:, 5] = x[:, 3] + x[:, 4] - 1
    return x[holds(LINEAR_RELATIONS, x) & (x[:, 5] >= 0) & (x[:, 5] <= TOP)][:count]


def linear_optimum(model, row, label, norm):
    """The least over each class and each branch. The variables are the rises, the falls and a size."""
    weight, bias = (part.double().numpy() for part in (model[0].weight, model[0].bias))
    split = np.c_[np.eye(6), -np.eye(6), np.zeros(6)]
    costs = np.abs(costs_of(split.T)).sum(1)
    room = np.r_[TOP - row, 0, row[1:], np.inf]
    equal, least = ([_EQUAL[0] @ split], [0]), np.inf
    for rival, branch in product(set(range(len(bias))) - {label}, _BRANCHES):
        sides = [_SUM, branch, (weight[label] - weight[rival], bias[rival] - bias[label])]
        matrix = np.array([normal for normal, _ in sides]) @ split
        bounds = np.array([bound - np.dot(normal, row) for normal, bound in sides])
        limits = np.c_[np.zeros(13), room]
        if not (plain := linprog(costs, matrix, bounds, *equal, limits)).success:
            continue
        if norm == "l0":
            subsets = (kept for size in range(1, int(min(least, 7))) for kept in combinations(range(6), size))
            for kept in subsets:
                if linprog(
                    costs,
                    matrix,
                    bounds,
                    *equal,
                    limits * np.isin(np.arange(13) % 6, kept)[:, None].clip(1e-12),
                ).success:
                    least = len(kept)
                    break
        elif norm == "l1":
            least = min(least, plain.fun)
        elif norm == "linf":
            within = np.c_[np.diag(costs[:12]), -np.ones(12)]
            wider = np.r_[matrix, within], np.r_[bounds, np.zeros(12)]
            least = min(least, linprog(np.eye(13)[12], *wider, *equal, limits).fun)
        else:
            sides = [LinearConstraint(matrix, ub=bounds), LinearConstraint(equal[0], 0, 0)]
            square = minimize(
                lambda v: np.sum((costs * v) ** 2), plain.x, bounds=limits, constraints=sides, tol=1e-12
            )
            least = min(least, square.fun**0.5)
    return least
