"""How much sooner the race finishes than the alternatives."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import altair as alt
import numpy as np
import torch
import vl_convert

import advfrontier as af
from advfrontier.config.quantities import parse_radius
from advfrontier.reporting.charts import COLOURS
from benchmarks import baselines, zoo
from benchmarks.measuring import cached, print_table, timed
from benchmarks.race.trials import excess

MODEL = "cifar10-cnna-pgd4"
CHART = Path(__file__).resolve().parents[2] / "docs" / "race.svg"

BESIDE_AUTOATTACK = (  # model, norm, eps, budget, and whether to focus
    ("cifar10-cnna-pgd4", "linf", "4/255", 250, False),
    ("cifar10-resnet2b-pgd", "linf", "2/255", 250, False),
    ("cifar10-cnna-pgd4", "l2", "0.5", 250, False),
    ("cifar10-cnna-pgd4", "l1", "4", 500, False),
    ("mnist-fastcnn-fgsm", "linf", "0.3", 2000, True),
    ("mnist-smallcnn-trades", "linf", "0.3", 1000, True),
)


def _ours(norm: str, ensemble: str, budget: int) -> dict[str, Any]:
    work = partial(af.evaluate, zoo.module(MODEL), zoo.correct_samples(MODEL, 64), norm, ensemble=ensemble)
    result, seconds = timed(partial(work, budget=budget))
    return {"distances": result.distances(norm).tolist(), "seconds": seconds}


def speed() -> None:
    """Also draws the chart."""
    _ours("l2", "race", 100)  # the first call pays for imports
    points = []

    def rows() -> Iterator[list[object]]:
        for norm in zoo.NORMS:
            runs = {("race", budget): _ours(norm, "race", budget) for budget in (100, 250, 500, 1000)}
            for budget in (4000, 12000):
                key = f"paper-timed/{MODEL}.{norm}.{budget}.threads-{torch.get_num_threads()}"
                runs["published tiers", budget] = cached(key, partial(_ours, norm, "paper", budget))
            runs["adv-lib", 12000] = baselines.adv_lib_12k(MODEL, norm, 64)
            reference = zoo.reference_distances(MODEL, norm)
            for (method, budget), run in runs.items():
                value = excess(np.array(run["distances"]), reference[reference > 0])
                points.append(
                    {
                        "norm": norm,
                        "method": method,
                        "queries": budget,
                        "seconds": run["seconds"],
                        "excess": value,
                    }
                )
            ours, *others = (
                runs[key]["seconds"]
                for key in [("race", 1000), ("published tiers", 12000), ("adv-lib", 12000)]
            )
            yield [norm, f"{ours:.2f}", *(f"{other:.1f} ({other / ours:.1f}x)" for other in others)]

    print_table([f"seconds on {MODEL}", "race, 1,000", "our 12k tier", "adv-lib, 12,000"], rows())
    CHART.write_text(vl_convert.vegalite_to_svg(_chart(points).to_dict()))


def _chart(points: list[dict[str, Any]]) -> Any:
    def panel(norm: str, cost: str, ticks: list[float]) -> Any:
        base = alt.Chart(
            {"values": [point for point in points if point["norm"] == norm]}, width=170, height=140
        )
        methods = alt.Scale(domain=["race", "published tiers", "adv-lib"], range=COLOURS[:3])
        lines = base.mark_line(point=alt.OverlayMarkDef(size=55)).encode(
            x=alt.X(f"{cost}:Q", title=cost)
            .scale(type="log", nice=False, padding=8)
            .axis(values=ticks, format="~r"),
            y=alt.Y("excess:Q", title="excess, %" if norm == zoo.NORMS[0] else None).scale(padding=8),
            color=alt.Color("method:N", scale=methods),
        )
        zero = base.mark_rule(color="#888", strokeDash=[3, 3]).encode(y=alt.datum(0))
        return (zero + lines).properties(title=norm if cost == "queries" else "")

    costs = {"queries": [100, 1000, 10000], "seconds": [0.1, 1, 10, 100]}
    grid = [alt.hconcat(*(panel(norm, cost, ticks) for norm in zoo.NORMS)) for cost, ticks in costs.items()]
    subtitle = (
        f"{MODEL}, first 64 test images. 0 is the best of twelve runs of 1,000 queries; lower is tighter."
    )
    return (
        alt.vconcat(*grid, title=alt.Title("Excess distance against cost", subtitle=subtitle, anchor="start"))
        .configure_axis(gridColor="#ececec", titleFontWeight="normal")
        .configure_legend(orient="top", title=None)
        .configure_view(stroke=None)
    )


def autoattack() -> None:
    def row(model: str, norm: str, text: str, budget: int, focused: bool) -> list[object]:
        eps = parse_radius(text)
        theirs = baselines.autoattack(model, norm, eps, 200)
        work = partial(af.evaluate, zoo.module(model), zoo.samples(model, 200), norm, budget=budget)
        result, seconds = timed(partial(work, focus=eps if focused else None))
        return [
            model,
            f"{norm} {text}",
            f"{budget}{', focused' * focused}",
            f"{np.sum(result.distances(norm) > eps)} / {len(theirs['survivors'])}",
            f"{seconds:.1f} / {theirs['seconds']:.0f}",
            f"{theirs['seconds'] / seconds:.1f}x",
        ]

    _ours("l2", "race", 100)
    headings = [
        "model",
        "radius",
        "budget",
        "left robust of 200, ours / its",
        "seconds, ours / its",
        "sooner",
    ]
    print_table(headings, (row(*case) for case in BESIDE_AUTOATTACK))
