"""The race against the study's best strategies, each as a solver with the same 1,000 queries."""

import argparse
import warnings
from pathlib import Path

import numpy as np

import advfrontier as af
from advfrontier.config.strategies import solver_name
from advfrontier.metrics.strategies import MEASURES, SweepResult, TimedThreat
from advfrontier.tasks.strategies.results import read_results
from advfrontier.tasks.train.fit import test_file_of
from benchmarks.measuring import print_table


def _row(study: Path, outcome: SweepResult) -> list[str]:
    (model,) = study.glob(f"models/{outcome.dataset}-{'pgd' if outcome.robust else 'plain'}-*.safetensors")
    correct, cells = outcome.trials[0].correct, [outcome.title]
    for norm in MEASURES:
        best = outcome.numbers[outcome.areas_under(TimedThreat(norm, 0)).argmin()]
        race, strategy = (
            af.evaluate(model, test_file_of(model), norm, samples=len(correct), remedies=False, solver=solver)
            for solver in (None, solver_name(best))
        )
        ratios = strategy.distances(norm)[correct] / race.distances(norm)[correct]
        cells.append(f"{best}: {np.minimum(ratios, 2).mean() - 1:+.1%}")
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.strategies_race", description=__doc__)
    parser.add_argument("study", type=Path, help="the --out of `advfrontier strategies --study`")
    folder = parser.parse_args().study
    warnings.simplefilter("ignore", RuntimeWarning)  # that a strategy is weak
    print_table(["model", *MEASURES], (_row(folder, outcome) for outcome in read_results(folder).outcomes))
