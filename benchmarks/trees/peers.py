"""Two other exact searches on a binary XGBoost model, for inputs in 0..1."""

import json
import math
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

Row = NDArray[np.float32]

_PRECISION = 1.002
_MARGIN = 1e-5
_MOST_SECONDS = 6


def _trees_and_base(booster: Any) -> tuple[list[dict[str, Any]], float]:
    learner = json.loads(booster.save_raw("json"))["learner"]
    share = float(learner["learner_model_param"]["base_score"].strip("[]"))
    return learner["gradient_booster"]["model"]["trees"], math.log(share / (1 - share))


class Veritas:
    """Bisection on the radius in linf, with its search as the test (Devos et al., 2021)."""

    def __init__(self, booster: Any) -> None:
        import veritas

        self._veritas, (trees, base) = veritas, _trees_and_base(booster)
        ensemble = veritas.AddTree(1, veritas.AddTreeType.REGR)
        ensemble.set_base_score(0, base)
        for given in trees:
            tree = ensemble.add_tree()
            pending = [(0, tree.root())]
            for node, own in pending:
                if (left := given["left_children"][node]) < 0:
                    tree.set_leaf_value(own, 0, given["split_conditions"][node])
                    continue
                tree.split(
                    own, given["split_indices"][node], float(np.float32(given["split_conditions"][node]))
                )
                pending += [(left, tree.left(own)), (given["right_children"][node], tree.right(own))]
        self._to_maximise = ensemble, ensemble.negate_leaf_values()

    def _may_break(self, x: Row, label: int, radius: float) -> bool:
        veritas = self._veritas
        config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
        config.ignore_state_when_worse_than, config.stop_when_num_solutions_exceeds = 0.0, 1
        config.max_focal_size, config.focal_eps = 1000, 0.2  # as in its own search for robustness
        box = [
            veritas.Interval(max(value - radius, 0), min(value + radius, 1) + 1e-9) for value in x.tolist()
        ]
        search = config.get_search(self._to_maximise[label], box)
        reason = search.step_for(_MOST_SECONDS, 100)
        return search.num_solutions() > 0 or reason != veritas.StopReason.NO_MORE_OPEN

    def distance(self, x: Row, label: int) -> float:
        """Within 0.2%. It starts from a small radius, where its tests are quick."""
        low, high = 0.0, 1e-3
        while high < 1 and not self._may_break(x, label, high):
            low, high = high, 2 * high
        while high > _PRECISION * low and high > 1e-9:
            middle = (low + high) / 2
            low, high = (low, middle) if self._may_break(x, label, middle) else (middle, high)
        return high


class Kantchelian:
    """The program of Kantchelian, Tygar and Joseph (2016), in SciPy's HiGHS.

    It has a binary variable for whether a feature is below each threshold, and a real one for each leaf.
    """

    def __init__(self, booster: Any) -> None:
        trees, self._base = _trees_and_base(booster)
        splits = sorted(
            {
                (feature, np.float32(threshold))
                for tree in trees
                for feature, threshold, left in zip(
                    tree["split_indices"], tree["split_conditions"], tree["left_children"], strict=True
                )
                if left >= 0
            }
        )
        self._feature, self._threshold = map(np.array, zip(*splits, strict=True))
        self._place, self._values = {split: k for k, split in enumerate(splits)}, [0.0] * len(splits)
        self._rows = [({k: 1, k + 1: -1}, -np.inf, 0) for k in np.flatnonzero(np.diff(self._feature) == 0)]
        for tree in trees:
            self._rows.append((dict.fromkeys(self._leaves_below(tree, 0), 1), 1, 1))
        entries = [(k, *entry) for k, (row, _, _) in enumerate(self._rows) for entry in row.items()]
        rows, columns, weights = zip(*entries, strict=True)
        _, low, high = zip(*self._rows, strict=True)
        self._consistency = LinearConstraint(sparse.csr_matrix((weights, (rows, columns))), low, high)

    def _leaves_below(self, tree: dict[str, Any], node: int) -> list[int]:
        if tree["left_children"][node] < 0:
            self._values.append(tree["split_conditions"][node])
            return [len(self._values) - 1]
        left, right = (self._leaves_below(tree, tree[f"{side}_children"][node]) for side in ("left", "right"))
        is_below = self._place[tree["split_indices"][node], np.float32(tree["split_conditions"][node])]
        self._rows.append((dict.fromkeys(left, 1) | {is_below: -1}, -np.inf, 0))
        self._rows.append((dict.fromkeys(right, 1) | {is_below: 1}, -np.inf, 1))
        return left + right

    def distance(self, x: Row, label: int, order: int) -> tuple[float, float]:
        """The best that it finds in six seconds, and the seconds that the solver took."""
        here, count = x[self._feature].astype(float), len(self._feature)
        is_clean_below = here < self._threshold
        edges = np.where(is_clean_below, self._threshold, np.nextafter(self._threshold, np.float32(-np.inf)))
        costs = np.abs(edges - here) ** order if order else np.ones(count)
        # Passing a threshold costs what it adds to passing the one before it, on the same side.
        is_alike = (np.diff(self._feature) == 0) & (is_clean_below[1:] == is_clean_below[:-1])
        before = np.where(
            is_clean_below, np.append(0, costs[:-1] * is_alike), np.append(costs[1:] * is_alike, 0)
        )
        steps, scale = costs - before, 1e4 if order else 1  # HiGHS's tolerances are absolute
        objective = np.pad(np.where(is_clean_below, -steps, steps), (0, len(self._values) - count))
        sign, offset = 1 - 2 * label, steps[is_clean_below].sum()
        flips = LinearConstraint(sign * np.array([self._values]), _MARGIN - sign * self._base, np.inf)
        low, high = np.zeros(len(objective)), np.ones(len(objective))
        low[:count], high[:count] = self._threshold > 1, self._threshold > 0
        began = time.perf_counter()
        found = milp(
            scale * objective,
            constraints=[self._consistency, flips],
            integrality=np.arange(len(objective)) < count,
            bounds=Bounds(low, high),
            options={"time_limit": _MOST_SECONDS, "mip_rel_gap": 1e-9},
        )
        cost = np.inf if found.x is None else max(objective @ found.x.round() + offset, 0)
        return cost ** (1 / max(order, 1)), time.perf_counter() - began
