"""Models trained on the phishing and NSL-KDD files, with every point checked apart from the search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import advfrontier as af
from advfrontier.data.drawing import fair_rows
from benchmarks import zoo
from benchmarks.measuring import print_table

SAMPLES = 64
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}


@dataclass(frozen=True)
class Table:
    file: Path
    schema: dict[str, Any]
    x: pd.DataFrame
    """One-hot encoded, and read by pandas."""
    y: np.ndarray
    groups: list[list[str]]

    def marked(self, rule: str) -> list[str]:
        return [name for name, rules in self.schema["columns"].items() if rules.get(rule) and name in self.x]


def _table(file: Path, frame: pd.DataFrame, y: np.ndarray, fixed: list[str], **schema: Any) -> Table:
    features = frame.drop(columns=[schema["label"], *schema["drop"]])
    texts = [name for name in features if not pd.api.types.is_numeric_dtype(features[name])]
    parts = [pd.get_dummies(features[[name]]) for name in features]
    whole = [name for name in features if name not in texts and (features[name] % 1 == 0).all()]
    rules = {name: {"integer": name in whole, "immutable": name in fixed} for name in features}
    groups = [list(part) for name, part in zip(features, parts, strict=True) if name in texts]
    return Table(file, schema | {"columns": rules}, pd.concat(parts, axis=1).astype(float), y, groups)


def phishing() -> Table:
    frame = pd.read_csv(file := zoo.shared("data/tabular/phishing/Phishing_Legitimate_full.csv"))
    return _table(
        file,
        frame,
        frame.CLASS_LABEL.to_numpy(),
        ["NoHttps", "HostnameLength"],
        label="CLASS_LABEL",
        drop=["id"],
    )


def nsl_kdd() -> Table:
    names = [
        *pd.read_csv(zoo.shared("data/tabular/nsl-kdd/Field_Names.csv"), header=None)[0],
        "attack",
        "difficulty",
    ]
    frame = pd.read_csv(file := zoo.shared("data/tabular/nsl-kdd/KDDTest+.txt"), names=names)
    schema = {"names": names, "label": "attack", "drop": ["difficulty"], "classes": {"normal": 0, "*": 1}}
    return _table(file, frame, (frame.attack != "normal").to_numpy(int), ["protocol_type", "land"], **schema)


def network(x: np.ndarray, y: np.ndarray) -> tuple[Any, Callable[[np.ndarray], np.ndarray]]:
    torch.manual_seed(0)
    inputs, labels = torch.tensor(x).float(), torch.tensor(y)
    mean, std = inputs.mean(0), inputs.std(0) + 0.1
    layers = torch.nn.Sequential(torch.nn.Linear(x.shape[1], 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    optimiser = torch.optim.Adam(layers.parameters(), 0.01)
    for _ in range(150):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(layers((inputs - mean) / std), labels).backward()
        optimiser.step()

    def model(batch: torch.Tensor) -> torch.Tensor:
        return layers((batch - mean) / std)

    return model, lambda points: model(torch.tensor(points).float()).argmax(1).numpy()


def boosted(x: np.ndarray, y: np.ndarray) -> tuple[Any, Callable[[np.ndarray], np.ndarray]]:
    model = GradientBoostingClassifier(n_estimators=60, max_features=0.3, random_state=0).fit(x, y)
    return model, model.predict


def violations(table: Table, points: np.ndarray, predicted: np.ndarray, rows: np.ndarray) -> int:
    found, clean = pd.DataFrame(points, columns=table.x.columns), table.x.iloc[rows].reset_index(drop=True)
    fixed = [
        name
        for name in table.x
        if any(
            name == own or name.startswith(f"{own}_")
            for own, rules in table.schema["columns"].items()
            if rules["immutable"]
        )
    ]
    kept = [
        predicted != table.y[rows],
        ((found >= table.x.min()) & (found <= table.x.max())).all(axis=1),
        (found[fixed] == clean[fixed]).all(axis=1),
        (found[table.marked("integer")] % 1 == 0).all(axis=1),
        *(found[group].isin([0, 1]).all(axis=1) & (found[group].sum(axis=1) == 1) for group in table.groups),
    ]
    return int(np.sum(~np.all(kept, axis=0)))


def least_change(row: np.ndarray, weights: np.ndarray, gap: float, norm: str) -> float:
    """In the unit box, for `weights @ change >= gap`."""
    room, gains = np.where(weights > 0, 1 - row, row), np.abs(weights)
    if norm == "l0":
        return float(np.searchsorted(np.cumsum(np.sort(gains * room)[::-1]), gap) + 1)
    if norm == "l1":
        order = np.argsort(-gains)
        return float(
            np.interp(
                gap, np.append(0, np.cumsum((gains * room)[order])), np.append(0, np.cumsum(room[order]))
            )
        )
    speeds = gains if norm == "l2" else np.sign(gains)
    time = brentq(lambda t: gains @ np.minimum(t * speeds, room) - gap, 0, 1e9, xtol=1e-14, maxiter=500)
    return float(np.linalg.norm(np.minimum(time * speeds, room), ORDERS[norm]))


def tables() -> None:
    data = {"phishing": phishing(), "NSL-KDD": nsl_kdd()}

    def constrained() -> Iterator[list[object]]:
        for name, table in data.items():
            for train in (network, boosted):
                others = np.delete(np.arange(len(table.y)), fair_rows(table.y, SAMPLES))
                model, predict = train(table.x.to_numpy()[others], table.y[others])
                result = af.evaluate(model, table.file, schema=table.schema, samples=SAMPLES)
                broken = {norm: np.flatnonzero(result.statuses(norm) == "broken") for norm in ORDERS}
                points = {norm: result.adversarials(norm)[rows] for norm, rows in broken.items()}
                faults = sum(
                    violations(table, points[norm], predict(points[norm]), result.rows[broken[norm]])
                    for norm in ORDERS
                )
                means = (f"{result.distances(norm)[rows].mean():.3g}" for norm, rows in broken.items())
                correct = round(4 * SAMPLES * result.clean_accuracy)
                yield [
                    name,
                    train.__name__,
                    f"{sum(map(len, broken.values()))} of {correct}",
                    faults,
                    *means,
                ]

    def logistic() -> Iterator[list[object]]:
        for name, table in data.items():
            model = make_pipeline(MinMaxScaler(), LogisticRegression(max_iter=1000)).fit(
                x := table.x.to_numpy(), table.y
            )
            result, cells = af.evaluate(model, (x, table.y), schema={}, samples=SAMPLES), []
            rows, weights = (
                np.flatnonzero(result.distances("l2") > 0),
                model[1].coef_[0] * (np.ptp(x, axis=0) > 0),
            )
            clean = x[result.rows[rows]]
            margins, scaled = model.decision_function(clean), model[0].transform(clean)
            for norm in ORDERS:
                exact = [
                    least_change(row, -np.sign(margin) * weights, abs(margin), norm)
                    for row, margin in zip(scaled, margins, strict=True)
                ]
                gaps = 100 * (result.distances(norm)[rows] / exact - 1)
                cells.append(f"{gaps.min():.3f} to {gaps.max():.3f}")
            yield [name, *cells]

    print_table(["table", "model", "points", "faulty", *(f"mean {norm}" for norm in ORDERS)], constrained())
    print_table(["logistic regression, % above exact", *ORDERS], logistic())
