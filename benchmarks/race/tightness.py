"""How near the race comes to the reference, to the 12k tier, and to the truth."""

from collections.abc import Iterator

import numpy as np

from benchmarks import baselines, zoo
from benchmarks.measuring import print_table
from benchmarks.race.trials import TUNING, excess, race, signed

HELD_OUT = {
    "cifar10-convsmall-sigmoid": 64,
    "cifar10-vit-pgd": 64,
    "cifar10-resnet4b-pgd": 64,
    "cifar10-lenetsmall-mmr-union": 64,
    "cifar10-resnet20-standard": 32,
    "mnist-mlp6x100-standard": 64,
    "mnist-cnna-pgd": 64,
    "mnist-smallcnn-trades": 32,
}

UNSEEN_IN_L0 = {
    "cifar10-convsmall-pgd": 64,
    "cifar10-kwsmall-certified-l2": 64,
    "cifar10-kwsmall-certified-linf8": 64,
    "cifar10-cnna-mix2": 64,
    "mnist-convsmall-standard": 64,
    "mnist-madrytiny-pgd": 64,
    "mnist-lenetsmall-mmr-union": 64,
    "mnist-smallcnn-ddn-l2": 32,
}

VERIFIED = (  # model, data, samples, radii, and the verified accuracy that the zoo's README cites
    ("cifar10-cnna-mix2", "test-sdp200", 200, {"linf": 2 / 255}, 48.0),
    ("cifar10-cnna-pgd2", "test-sdp200", 200, {"linf": 2 / 255}, 48.5),
    ("cifar10-cnna-pgd4", "test-sdp200", 200, {"linf": 2 / 255}, 48.5),
    ("mnist-cnna-pgd", "test-sdp200", 200, {"linf": 0.3}, 76.0),
    ("cifar10-lenetsmall-mmr-union", "test", 1000, {"l1": 2, "l2": 0.1, "linf": 2 / 255}, 35.4),
    ("mnist-lenetsmall-mmr-union", "test", 1000, {"l1": 1, "l2": 0.3, "linf": 0.1}, 79.2),
)


def tuning() -> None:
    def rows() -> Iterator[list[object]]:
        for norm in zoo.NORMS:
            for budget in (250, 500, 1000):
                values = [
                    excess(
                        race(model, norm, budget=budget).distances(norm), zoo.reference_distances(model, norm)
                    )
                    for model in TUNING
                ]
                yield [norm, budget, *signed([*values, np.mean(values)])]

    print_table(["norm", "budget", *(model.split("-")[1] for model in TUNING), "mean"], rows())


def held_out(models: dict[str, int] = HELD_OUT, norms: tuple[str, ...] = zoo.NORMS) -> None:
    def rows() -> Iterator[list[object]]:
        table = []
        for model, count in models.items():
            table.append(
                [
                    excess(race(model, norm, count).distances(norm), baselines.paper_12k(model, norm, count))
                    for norm in norms
                ]
            )
            yield [model, count, *signed(table[-1])]
        yield ["mean", "", *signed(np.mean(table, axis=0))]

    print_table(["excess over the 12k tier, %", "samples", *norms], rows())


def unseen() -> None:
    held_out(UNSEEN_IN_L0, ("l0",))


def exact() -> None:
    model = "mnist-mlp2x20-standard"

    def row(norm: str) -> list[object]:
        distances, optima = race(model, norm).distances(norm), baselines.exact_optima(model, norm, 24)
        found = distances[distances > 0][:24]
        gaps = [found.mean() / optima.mean(), *np.quantile(found / optima, [0, 1])]
        return [norm, *(f"{100 * (gap - 1):+.4f}" for gap in gaps)]

    print_table(["above the optimum, %", "mean", "least", "most"], map(row, ("linf", "l1")))


def verified() -> None:
    def row(model: str, variant: str, count: int, radii: dict[str, float], floor: float) -> list[object]:
        result = race(model, tuple(radii), count, variant, focus=radii)
        robust = np.all([result.distances(norm) > radius for norm, radius in radii.items()], axis=0)
        threat = ", ".join(f"{norm} {radius:.3g}" for norm, radius in radii.items())
        return [model, threat, count, f"{100 * robust.mean():.1f}", floor]

    print_table(["model", "radius", "samples", "robust, %", "verified, %"], (row(*case) for case in VERIFIED))
