"""The exact search on tree ensembles: python -m benchmarks.trees. It needs xgboost and dtai-veritas."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xgboost

import advfrontier as af
from benchmarks import zoo
from benchmarks.measuring import cell, print_table, timed
from benchmarks.parts import run_parts
from benchmarks.trees.peers import Kantchelian, Veritas

_MODELS = ("diabetes-forest", "ijcnn-forest", "webspam-forest", "higgs-forest", "higgs-robust")
_PROVED = 0.998


def _beside_a_peer(name: str, norm: str, reference: Any) -> list[Any]:
    file, data = zoo.shared("trees", f"{name}.ubj"), np.load(zoo.shared("trees", f"{name}.npz"))
    x, y = data["x"][reference["sample"]], data["y"][reference["sample"]].astype(int)
    result, ours = timed(partial(af.evaluate, file, (x, y), norm, bounds=(0, 1)))
    booster = xgboost.Booster(model_file=file)
    if norm == "linf":
        theirs, seconds = timed(partial(list, map(Veritas(booster).distance, x, y)))
    else:
        program = partial(Kantchelian(booster).distance, order=int(norm[1]))
        theirs, times = zip(*map(program, x, y), strict=True)
        seconds = sum(times)
    found, proved, known = result.distances(norm), result.certified(norm), reference["distance"].to_numpy()
    is_exact = reference["exact"].to_numpy() == 1
    return [
        name,
        norm,
        cell("{:.4f}", (found / known).max()),
        cell("{:.6f}", (proved / known).max()),
        cell("{} of {}", np.sum((proved >= _PROVED * found)[is_exact]), is_exact.sum()),
        cell("{} / {}", np.sum(found < _PROVED * np.array(theirs)), np.sum(theirs < _PROVED * found)),
        cell("{:.2f} / {:.2f}", ours, seconds),
        result.verdict,
    ]


def peers(*, models: Sequence[str] = ("",)) -> None:
    """Our time is that of the whole call, with loading and checks. A peer's is that of its solver alone."""
    af.evaluate(xgboost.XGBClassifier().fit(*(tiny := (np.eye(2).repeat(8, 0), np.arange(16) // 8))), tiny)
    totals = {"linf, beside Veritas": np.zeros(2), "l0, l1 and l2, beside the MILP": np.zeros(2)}

    def rows() -> Iterator[list[Any]]:
        for name in (name for name in _MODELS if any(text in name for text in models)):
            for norm, reference in pd.read_csv(zoo.shared("trees", f"{name}.reference.csv")).groupby("norm"):
                row = _beside_a_peer(name, norm, reference)
                totals[list(totals)[norm != "linf"]] += row[-2].values
                yield row

    headings = ["Model", "Norm", "Largest distance / reference", "Largest bound / reference", "Proved"]
    print_table([*headings, "Rows nearer, ours / its", "Seconds, ours / its", "Verdict"], rows())
    sums = (
        [what, cell("{:.1f} / {:.1f}", *both), cell("{:.3f}", both[0] / both[1])]
        for what, both in totals.items()
        if both[1]
    )
    print_table(["Summed over the models", "Seconds, ours / its", "Ratio"], sums, "totals")


def phishing(*, samples: int = 1000) -> None:
    """500 trees of depth 6, trained on 8,000 rows and attacked on others, in each column's range."""
    table = pd.read_csv(zoo.shared("data", "tabular", "phishing", "Phishing_Legitimate_full.csv"))
    table = table.drop(columns="id").sample(frac=1, random_state=0)
    labels = table.pop("CLASS_LABEL")
    model = xgboost.XGBClassifier(n_estimators=500, max_depth=6, learning_rate=0.1)
    model.fit(table[2000:], labels[2000:])
    real = {name: {"range": [float(table[name].min()), float(table[name].max())]} for name in table}
    whole = {name: rule | {"integer": not (table[name] % 1).any()} for name, rule in real.items()}

    def rows() -> Iterator[list[Any]]:
        for kind, columns in (("whole", whole), ("real", real)):
            for norm in ("linf", "l1", "l2", "l0"):
                settings = {"samples": samples, "schema": {"columns": columns}}
                result, seconds = timed(
                    partial(af.evaluate, model, (table[:2000], labels[:2000]), norm, **settings)
                )
                correct = result.labels == result.predictions
                distances = result.distances(norm)[correct]
                widths = 1 - result.certified(norm)[correct] / distances
                yield [
                    kind,
                    norm,
                    cell("{:.3g}", np.median(distances)),
                    cell("{:.4%}", np.median(widths)),
                    cell("{} of {}", np.sum(widths <= 1 - _PROVED), len(widths)),
                    cell("{:.1f}", seconds),
                    result.verdict,
                ]

    print_table(
        ["Counts are", "Norm", "Median distance", "Median bracket", "Proved", "Seconds", "Verdict"], rows()
    )


if __name__ == "__main__":
    run_parts("trees", __doc__, peers, phishing)
