"""Certificates: against the attack over the zoo, published figures, exact distances and a linear model.

Run folders are kept in the cache, so an interrupted part resumes. The parts up to `soundness` run the command
with two workers of one thread, so a sample has its seconds on one core.
"""

import inspect
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import onnx
import psutil
import torch
from onnx import numpy_helper

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.preparation import Request
from advfrontier.engine.problem import open_problem
from advfrontier.errors import InputError
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.progress import Deadline
from advfrontier.runs.certificates import Smoothed, SmoothingNoise, method_column
from advfrontier.runs.folder import RunFolder
from advfrontier.tasks.certify.bab.branching import Outcome, Search
from advfrontier.tasks.certify.bab.radius_search import Bracket
from advfrontier.tasks.certify.bounds import Claim
from advfrontier.tasks.certify.certification import certify_run, certify_smoothed
from advfrontier.tasks.certify.effort import Effort
from advfrontier.tasks.certify.layers.extraction import extract
from advfrontier.tasks.certify.region import Region
from benchmarks import zoo
from benchmarks.exact import exact_distance
from benchmarks.measuring import (
    SOURCE,
    cache_path,
    cached,
    cell,
    installed,
    print_table,
    runs_folder,
    this_boot,
)
from benchmarks.parts import run_parts

NORMS = ("l1", "l2", "linf")
VERIFIED = {
    "mnist-cnna-pgd": (0.3, 71.0, 76.0),
    "cifar10-cnna-pgd2": (2 / 255, 45.5, 48.5),
    "cifar10-cnna-pgd4": (2 / 255, 46.5, 48.5),
    "cifar10-cnna-mix2": (2 / 255, 42.0, 48.0),
}
"""The radius, and the published per cent of beta-CROWN and of the best verifier, from the zoo's README."""
BANDS = ("mnist-convsmall-standard", "cifar10-cnna-pgd4", "cifar10-ovaldeep-certified")
BAND_SECONDS = {"linf": (15, 30, 15), "l2": (8, 8, 8), "l1": (8, 8, 8)}
"""For each sample of those models."""
OTHER_LAYERS = {
    "cifar10-vit-pgd": "attention",
    "mnist-mlp6x200-sigmoid-standard": "sigmoid",
    "cifar10-convsmall-sigmoid": "sigmoid",
    "mnist-smallcnn-trades": "max pooling",
    "cifar10-resnet4b-pgd": "residual",
}
HARD = {
    "mnist-cnna-pgd": 0.3,
    "mnist-madrytiny-pgd": 0.3,
    "cifar10-cnna-pgd2": 2 / 255,
    "cifar10-cnna-mix2": 2 / 255,
}
RESNET, PUBLISHED = "cifar10-resnet2b-pgd", {2: 26.88, 1: 57.16}


class Finished(NamedTuple):
    result: af.Result
    folder: RunFolder
    before: np.ndarray
    """The attack's own distances, a row for each norm."""
    seconds: float
    gigabytes: float
    """Of the command and its workers together."""

    def radii(self, norm: str, method: str) -> np.ndarray:
        return method_column(self.folder, self.folder.manifest(), norm, method)

    @property
    def costs(self) -> list[object]:
        return [cell("{:.0f}", self.seconds), cell("{:.1f}", self.gigabytes)]


def _attacked(
    model: str, norms: Sequence[str], count: int, budget: int
) -> tuple[Request, RunFolder, af.Result]:
    files = zoo.model_file(model), zoo.data_file(model)
    # A timing needs a folder with nothing to resume, so the two are keyed alike.
    folder = cache_path(f"certify/{model}-{count}", [*files, SOURCE, *installed("scipy"), this_boot()])
    result = af.evaluate(*files, norms, budget=budget, samples=count, out=folder)
    return Request(*files, norms), RunFolder(folder), result


def _certified(request: Request, folder: RunFolder, method: str) -> tuple[np.ndarray, float]:
    """The radii, a row for each norm, and the processor's seconds."""

    def work() -> float:
        start = time.process_time()
        certify_run(request, Effort(method, 600), folder)
        return time.process_time() - start

    seconds = cached(f"certify/seconds-{method}", work, [folder.path.name])
    return np.array(
        [method_column(folder, folder.manifest(), norm, method) for norm in request.norms]
    ), seconds


def _command(part: str, model: str, data: Path, *flags: object, **attack: Any) -> Finished:
    """Attacks, and then runs `certify` in a process of its own."""
    norms = [str(flags[place + 1]) for place, flag in enumerate(flags) if flag == "--norm"]
    folder = cache_path(f"certify/{part}-{model}", [zoo.model_file(model), data, SOURCE, flags, attack])
    before = cached(
        f"certify/attack-{folder.name}",
        lambda: _distances(af.evaluate(zoo.model_file(model), data, norms, out=folder, **attack)),
        [],
    )

    def work() -> list[Any]:
        arguments = "certify", zoo.model_file(model), data, *flags, "--workers", 2, "--out", folder
        line = [sys.executable, "-m", "advfrontier", *map(str, arguments)]
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(
            line, stdout=DEVNULL, stderr=DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(True)]))
            time.sleep(0.2)
        if process.returncode:
            sys.exit(f"{' '.join(line)} exited with {process.returncode}.")
        return [time.perf_counter() - began, peak / 1e9]

    seconds, gigabytes = cached(f"certify/command-{folder.name}", work, [])
    return Finished(af.load(folder), RunFolder(folder), np.array(before), seconds, gigabytes)


def _distances(result: af.Result) -> list[list[float]]:
    return [result.distances(norm).tolist() for norm in result.norms]


def _models(all_models: Iterable[str], wanted: Sequence[str]) -> list[str]:
    return [model for model in all_models if not wanted or any(part in model for part in wanted)]


def verified(*, models: Sequence[str] = ()) -> None:
    """Certified accuracy on the sdp200 samples, at 30 s for each undecided one."""

    def row(model: str) -> list[object]:
        eps, *theirs = VERIFIED[model]
        flags = "--norm", "linf", "--eps", eps, "--method", "bab", "--time-limit", 30
        done = _command("verified", model, zoo.data_file(model, "test-sdp200"), *flags)
        ours = np.mean(done.radii("linf", "crown") >= eps), done.result.certified_accuracy("linf", eps)
        shares = *ours, *(one / 100 for one in theirs), done.result.robust_accuracy("linf", eps)
        return [model, *(cell("{:.1%}", float(one)) for one in shares), *done.costs]

    headings = ["Model", "`crown`", "`bab`", "beta-CROWN", "Best published", "Attacked", "Seconds", "Peak GB"]
    print_table(headings, map(row, _models(VERIFIED, models)))


def bands(*, models: Sequence[str] = (), samples: int = 32) -> None:
    """The median band of the correct samples. Both are taken to the same distances, the last."""

    def row(norm: str, model: str) -> list[object]:
        seconds = BAND_SECONDS[norm][BANDS.index(model)]
        flags = "--norm", norm, "--method", "bab", "--time-limit", seconds
        done = _command("bands", model, zoo.data_file(model), *flags, samples=samples)
        correct = (distances := done.result.distances(norm)) > 0
        crown, ours = (
            float(np.median(1 - radii[correct] / distances[correct]))
            for radii in (done.radii(norm, "crown"), done.result.certified(norm))
        )
        widths = cell("{:.1%}", crown), cell("{:.1%}", ours), cell("{:.2f}", ours / crown)
        return [model, norm, seconds, *widths, done.costs[1]]

    headings = ["Model", "Norm", "Seconds each", "`crown`", "`bab`", "Ratio", "Peak GB"]
    print_table(headings, (row(norm, model) for norm in BAND_SECONDS for model in _models(BANDS, models)))


def other_layers(*, models: Sequence[str] = ()) -> None:
    """In linf, with time for `crown` and then as much for `bab`. Each radius is over the distance."""

    def row(model: str) -> list[object]:
        flags = "--norm", "linf", "--time-limit", 30
        done = _command("layers", model, zoo.data_file(model), *flags, samples=2)
        correct = (distances := done.result.distances("linf")) > 0
        both = done.radii("linf", "crown"), done.result.certified("linf")
        shares = (float(np.median(radii[correct] / distances[correct])) for radii in both)
        return [model, OTHER_LAYERS[model], *(cell("{:.2f}", one) for one in shares), done.costs[1]]

    print_table(["Model", "Layers", "`crown`", "`bab`", "Peak GB"], map(row, _models(OTHER_LAYERS, models)))


def hard(*, models: Sequence[str] = ()) -> None:
    """Images that a MIP solver broke where gradient attacks fail, at 60 s each."""

    def row(model: str) -> list[object]:
        flags = "--norm", "linf", "--eps", HARD[model], "--method", "bab", "--time-limit", 60
        done = _command("hard", model, zoo.shared("data", "hard", f"{model}.npz"), *flags)
        within = [
            np.sum(one <= ON_THE_BALL * HARD[model]) for one in (done.before, done.result.distances("linf"))
        ]
        certified = np.sum(done.result.certified("linf") >= HARD[model])
        return [model, done.before.size, *map(int, within), int(certified), *done.costs]

    headings = [
        "Model",
        "Images",
        "Broken by the race",
        "Broken after `bab`",
        "Certified",
        "Seconds",
        "Peak GB",
    ]
    print_table(headings, map(row, _models(HARD, models)))


def _briefly_certified(model: str, samples: int) -> Finished:
    """Raises `InputError` if the model cannot be bounded."""
    with open_problem(zoo.model_file(model), zoo.data_file(model), samples, Options()) as problem:
        extract(problem)
    flags = *(part for norm in NORMS for part in ("--norm", norm)), "--time-limit", 2
    return _command(
        "soundness", model, zoo.data_file(model), *flags, samples=samples, budget=300, remedies=False
    )


def _whole_zoo(wanted: Sequence[str]) -> list[str]:
    return _models(sorted(path.stem for path in zoo.shared("zoo").glob("*.onnx")), wanted)


def soundness(*, models: Sequence[str] = (), samples: int = 2) -> None:
    """Every method's radius against every verified point, with the median of their ratio in each norm."""

    def row(model: str) -> list[object]:
        try:
            done = _briefly_certified(model, samples)
        except InputError as error:
            return [model, f"refused: {str(error).partition('. ')[0]}", *["-"] * 5]
        distances = np.array(_distances(done.result))
        radii, correct = np.array(list(map(done.result.certified, NORMS))), distances[0] > 0
        medians = [
            cell("{:.2g}", float(one)) for one in np.median(radii[:, correct] / distances[:, correct], 1)
        ]
        return [model, *medians, int(np.sum(radii > 0)), int(np.sum(radii > distances)), done.costs[1]]

    print_table(["Model", *NORMS, "Certificates", "Above a point", "Peak GB"], map(row, _whole_zoo(models)))


@torch.no_grad()
def at_the_points(*, models: Sequence[str] = ()) -> None:
    """The command never tries `bab` at a known distance. Here it does, without its attack, and must fail."""
    counts = {norm: Counter[str]() for norm in NORMS}
    for model in _whole_zoo(models):
        with suppress(InputError), patch.object(Search, "_evolve"):
            result = _briefly_certified(model, 2).result
            with open_problem(zoo.model_file(model), zoo.data_file(model), 2, Options()) as problem:
                network, sample = extract(problem), int(np.argmax(result.distances("linf") > 0))
                point = zoo.samples(model, 2)[0][sample].flatten().double()
            for norm in NORMS:
                region, distance = Region.around(point, norm, problem.data), result.distances(norm)[sample]
                claim = Claim(network, point, int(problem.labels[sample]), region, {})
                bracket = Bracket(claim, 0, np.inf, None, point.device, True, Deadline.after(3))
                with patch.object(Search, "run", autospec=True, side_effect=Search.run) as run:
                    outcome = bracket.attempt(distance, 1)
                counts[norm].update(tried=1, branched=run.call_count, proved=int(outcome == Outcome.PROVED))
    rows = ([norm, *(own[name] for name in ("tried", "branched", "proved"))] for norm, own in counts.items())
    print_table(["Norm", "Models", "Came to branching", "Proved"], rows)


def published() -> None:
    """The bounds at just the two radii, which is how the figures were made."""

    def shares_proved() -> list[float]:
        files, counts = (zoo.model_file(RESNET), zoo.data_file(RESNET)), dict.fromkeys(PUBLISHED, 0)
        with open_problem(*files, None, Options()) as problem:
            model, (x, y) = extract(problem), zoo.samples(RESNET, 1000)
        for point, label in zip(x.flatten(1).double(), y.tolist(), strict=True):
            claim = Claim(model, point, label, Region.around(point, "linf", problem.data), {})
            holds, bounds = False, None
            for eps in PUBLISHED if (claim.gaps > 0).all() else ():
                bounds = bounds if holds else claim.bounds(eps / 255, True, bounds)
                holds = holds or bool(claim.gap_shares(bounds).max() < 1)
                counts[eps] += holds
        return [count / len(y) for count in counts.values()]

    made_by = *zoo.makers(RESNET), SOURCE, shares_proved, PUBLISHED
    shares = zip(PUBLISHED.items(), cached("certify/published", shares_proved, made_by), strict=True)
    rows = [[f"{eps}/255", f"{ours:.1%}", f"{theirs}%"] for (eps, theirs), ours in shares]
    print_table(["eps", "crown on 1,000 images", "published, on 10,000"], rows)


def milp() -> None:
    model, count, norms = "mnist-mlp2x20-standard", 10, ["l1", "linf"]
    request, folder, result = _attacked(model, norms, count, 1000)
    certified, seconds = _certified(request, folder, "milp")
    weights = onnx.load(zoo.model_file(model)).graph.initializer
    layers = [numpy_helper.to_array(part).astype(float) for part in weights]
    x, y = zoo.samples(model, count)

    def row(norm: str, radii: np.ndarray) -> list[object]:
        distances = result.distances(norm)
        correct = np.flatnonzero(distances)
        exact = [
            cached(
                f"certify/exact-{norm}-{k}",
                partial(
                    exact_distance, layers, x[k].flatten().double().numpy(), int(y[k]), norm, distances[k]
                ),
                [*zoo.makers(model), *installed("scipy"), inspect.getmodule(exact_distance)],
            )
            for k in correct
        ]
        band, short = 1 - radii[correct] / distances[correct], 1 - radii[correct] / exact
        return [
            norm,
            len(correct),
            *(f"{one:.3%}" for one in (np.median(band), band.max(), short.min(), short.max())),
        ]

    headings = [
        "norm",
        "correct samples",
        "median band",
        "widest band",
        "least below exact",
        "most below exact",
    ]
    print_table(headings, map(row, norms, certified))
    print(f"\n{seconds:.0f} s of processor time.")


def smoothing() -> None:
    """A linear classifier of two classes is its own smoothed form, so its radius is known."""
    generator = torch.Generator().manual_seed(0)
    normal, x = torch.randn(32, generator=generator), torch.rand(200, 32, generator=generator)

    def model(batch: torch.Tensor) -> torch.Tensor:
        return (batch - 0.5) @ normal / normal.norm()

    exact, sigma = model(x).abs().numpy(), 0.5

    def row(draws: int) -> list[object]:
        folder, noise = (
            RunFolder(runs_folder(f"certify/linear-{draws}")),
            SmoothingNoise(sigma=sigma, draws=draws, alpha=0.001, seed=0),
        )
        certify_smoothed(Request(model, (x, (model(x) > 0).long())), noise, folder)
        smoothed = Smoothed.read(folder)
        radii, cap = smoothed.radii("l2"), smoothed.settings.cap("l2") / sigma
        abstained = np.sum(smoothed.statuses == "abstained")
        return [
            f"{draws:,}",
            f"{radii.sum() / exact.sum():.1%}",
            np.sum(radii > exact),
            abstained,
            f"{cap:.2f}",
        ]

    headings = ["draws", "mean radius, of the exact one", "above it, of 200", "abstained", "cap, in sigmas"]
    print_table(headings, map(row, (100, 1000, 10_000, 100_000)))


if __name__ == "__main__":
    run_parts(
        "certify",
        __doc__,
        verified,
        bands,
        other_layers,
        hard,
        soundness,
        at_the_points,
        published,
        milp,
        smoothing,
    )
