"""Certificates: against the attack over the zoo, published figures, exact distances and a linear model.

Run folders are kept in the cache, so an interrupted part resumes.
"""

import inspect
import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx
import torch
from onnx import numpy_helper

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.preparation import Request
from advfrontier.engine.problem import open_problem
from advfrontier.errors import InputError
from advfrontier.runs.certificates import Smoothed, SmoothingNoise, method_column
from advfrontier.runs.folder import RunFolder
from advfrontier.tasks.certify.bounds import Claim
from advfrontier.tasks.certify.certification import certify_run, certify_smoothed
from advfrontier.tasks.certify.extraction import extract
from advfrontier.tasks.certify.region import Region
from benchmarks import zoo
from benchmarks.exact import exact_distance
from benchmarks.measuring import (
    SOURCE,
    cache_path,
    cached,
    installed,
    print_table,
    runs_folder,
    this_boot,
)
from benchmarks.parts import run_parts

NORMS = ("l1", "l2", "linf")
SLOW_FOR_CROWN = ("cifar10-resnet20-standard", "mnist-smallcnn-ddn-l2", "mnist-smallcnn-trades")
RESNET, PUBLISHED = "cifar10-resnet2b-pgd", {2: 26.88, 1: 57.16}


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
        certify_run(request, method, 600, folder)
        return time.process_time() - start

    seconds = cached(f"certify/seconds-{method}", work, [folder.path.name])
    return np.array(
        [method_column(folder, folder.manifest(), norm, method) for norm in request.norms]
    ), seconds


def soundness() -> None:
    """Each median is of the certified radius as a share of the attack's distance."""

    def rows() -> Iterator[list[object]]:
        for model in sorted(path.stem for path in zoo.shared("zoo").glob("*.onnx")):
            request, folder, result = _attacked(model, NORMS, 4, 300)
            distances = np.array([result.distances(norm) for norm in NORMS])
            correct, cells, compared, above = distances[0] > 0, [], 0, 0
            try:
                for method in ("ibp", "crown")[: 1 if model in SLOW_FOR_CROWN else 2]:
                    radii = _certified(request, folder, method)[0][:, correct]
                    shares = radii / distances[:, correct]
                    cells.append(", ".join(f"{share:.2g}" for share in np.median(shares, axis=1)))
                    compared, above = compared + np.sum(radii > 0), above + np.sum(shares > 1)
            except InputError as error:
                cells = [f"refused: {str(error).partition('. ')[0]}"]
            yield [model, *[*cells, "-"][:2], compared, above]

    print_table(
        ["model", "ibp: l1, l2, linf", "crown: l1, l2, linf", "certificates", "above the attack"], rows()
    )


def published() -> None:
    """The bounds at just the two radii, which is how the figures were made."""

    def verified() -> list[float]:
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

    made_by = *zoo.makers(RESNET), SOURCE, verified, PUBLISHED
    shares = zip(PUBLISHED.items(), cached("certify/published", verified, made_by), strict=True)
    rows = [[f"{eps}/255", f"{ours:.1%}", f"{theirs}%"] for (eps, theirs), ours in shares]
    print_table(["eps", "crown on 1,000 images", "published, on 10,000"], rows)


def search() -> None:
    """The cost of a radius for each sample, as the command finds it."""
    request, folder, result = _attacked(RESNET, ["linf"], 200, 100)
    (radii,), seconds = _certified(request, folder, "crown")
    print_table(
        ["eps", "certified"], ([f"{eps}/255", f"{np.mean(radii > eps / 255):.1%}"] for eps in PUBLISHED)
    )
    print(
        f"\n{np.sum(radii > result.distances('linf'))} above the attack; {seconds:.0f} s of processor time."
    )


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
    run_parts("certify", __doc__, soundness, published, search, milp, smoothing)
