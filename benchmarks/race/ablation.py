"""What each part of the race is worth: the excess on the tuning models with that part taken away."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from advfrontier.engine.ensembles import race_plan
from advfrontier.engine.ensembles.race_plan import Entry, Round
from benchmarks import zoo
from benchmarks.measuring import print_table
from benchmarks.race.trials import TUNING, excess, race, signed

BUDGET = 1000
SAMPLES = 32


def _each_round(change: Callable[[Round], Round]) -> AbstractContextManager[object]:
    return patch.dict(
        race_plan.ROUNDS, {norm: tuple(map(change, all_)) for norm, all_ in race_plan.ROUNDS.items()}
    )


def _each_entry(change: Callable[[Entry], Entry]) -> AbstractContextManager[object]:
    return _each_round(lambda round_: replace(round_, entries=tuple(map(change, round_.entries))))


def _only(keep: Callable[[Round], tuple[Entry, ...]]) -> AbstractContextManager[object]:
    return _each_round(lambda round_: replace(round_, entries=keep(round_) or tuple(map(Entry, range(5)))))


WITHOUT: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "nothing": nullcontext,
    "smoothing": lambda: _each_round(lambda round_: replace(round_, smoothing=None)),
    "all but the likeliest target": lambda: _only(lambda r: r.entries[:1] if r.scouting else r.entries),
    "branches": lambda: _only(lambda r: tuple(entry for entry in r.entries if not entry.branches_off)),
    "inflation": lambda: _each_entry(lambda entry: replace(entry, inflation=min(entry.inflation, 1))),
    "noise": lambda: _each_entry(lambda entry: replace(entry, noise=0)),
    "halving": lambda: _only(lambda r: r.entries + tuple(map(Entry, range(len(r.entries), 9)))),
    "probers": lambda: _each_round(
        lambda r: replace(r, probing=False, entries=race_plan.ROUNDS["l0"][-1].entries) if r.probing else r
    ),
    "the last bisection": lambda: patch("advfrontier.engine.ensembles.race._LAST_LOOKS", 0),
}


def _mean_excess(groups: list[tuple[str, ...]]) -> list[float]:
    values: dict[str, list[float]] = {norm: [] for norm in zoo.NORMS}
    for model in TUNING:
        for norms in groups:
            result = race(model, norms, SAMPLES, budget=BUDGET)
            for norm in norms:
                values[norm].append(
                    excess(result.distances(norm), zoo.reference_distances(model, norm)[:SAMPLES])
                )
    return [float(np.mean(column)) for column in values.values()]


def ablation() -> None:
    def rows() -> Iterator[list[object]]:
        for part, removed in WITHOUT.items():
            with removed():
                yield [f"without {part}", *signed(_mean_excess([(norm,) for norm in zoo.NORMS]))]
        yield ["four norms in one run", *signed(_mean_excess([zoo.NORMS]))]
        with patch("advfrontier.engine.unit.Unit._known_point", lambda self, unit: None):
            yield ["the same, without starts from the last norm", *signed(_mean_excess([zoo.NORMS]))]

    print_table([f"mean excess at {BUDGET} queries, %", *zoo.NORMS], rows())
