"""A model's most fragile samples: each one clean, its change, and the adversarial input."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
from numpy.typing import NDArray

from advfrontier.report.charts.figure import COLOURS, Figure, plot
from advfrontier.report.pictures import as_image, change_url, image_url
from advfrontier.report.text import printable
from advfrontier.run import Run
from advfrontier.runs.inputs import as_float32
from advfrontier.runs.status import Status

_SAMPLES = 6
_SIDE = 104
_MOST_FEATURES = 16
_VIEWS = ["clean", "change", "adversarial"]


def fragile_samples(name: str, model: str, run: Run, norm: str) -> Figure | None:
    distances, broken = (
        run.column(norm, "distance"),
        np.flatnonzero(run.column(norm, "status") == Status.BROKEN),
    )
    samples = broken[np.argsort(distances[broken], kind="stable")[:_SAMPLES]].tolist()
    if not samples:
        return None
    predicted = run.column(norm, "predicted")
    captions = [
        f"sample {k}|class {run.clean.label[k]} to {predicted[k]}|{norm} = {distances[k]:.3g}"
        for k in samples
    ]
    clean, points = as_float32(run.inputs(samples)), run.points(norm, samples)
    columns, domain = run.manifest.columns, run.manifest.data.domain
    if as_image(clean[0]) is None:
        chart, subtitle = (
            _as_bars(captions, clean, points, columns.features if columns else ()),
            f"Up to {_MOST_FEATURES} values that changed most.",
        )
    else:
        chart, subtitle = (
            _as_pictures(
                captions,
                *((x - min(domain.low)) / (max(domain.high) - min(domain.low)) for x in (clean, points)),
            ),
            "Each change is scaled up: orange rises, blue falls.",
        )
    return Figure.of(name, chart, f"The most fragile samples of {model} in {norm}", [subtitle])


def _as_pictures(captions: list[str], clean: NDArray[Any], points: NDArray[Any]) -> Any:
    cells = [
        {"sample": caption, "view": view, "url": url}
        for caption, before, after in zip(captions, clean, points, strict=True)
        for view, url in zip(
            _VIEWS, (image_url(before), change_url(after - before), image_url(after)), strict=True
        )
    ]
    bare = {"ticks": False, "domain": False}
    top = {
        "orient": "top",
        "labelAngle": 0,
        "labelExpr": "split(datum.value, '|')",
        "labelPadding": 30,
        **bare,
    }
    return (
        plot(cells, width=alt.Step(_SIDE + 6), height=alt.Step(_SIDE + 6))
        .mark_image(width=_SIDE, height=_SIDE, smooth=False, aria=False)
        .encode(
            x=alt.X("sample:N", title=None, axis=top).scale(domain=captions),
            y=alt.Y("view:N", title=None, axis=bare).scale(domain=_VIEWS),
            url="url:N",
        )
    )


def _as_bars(captions: list[str], clean: NDArray[Any], points: NDArray[Any], names: Sequence[str]) -> Any:
    def panel(caption: str, before: NDArray[Any], after: NDArray[Any]) -> Any:
        largest = np.argsort(-np.abs(after - before), kind="stable")[:_MOST_FEATURES]
        bars = [
            {"feature": printable(names[k]) if names else int(k), "view": view, "value": float(value)}
            for k in largest[(after != before)[largest]]
            for view, value in zip(_VIEWS, (before[k], after[k] - before[k], after[k]), strict=True)
        ]
        return (
            plot(bars, width=340, height=110, title=alt.Title(caption.replace("|", ", "), fontSize=11))
            .mark_bar()
            .encode(
                x=alt.X("feature:O").axis(labelFontSize=8, labelAngle=-45 if names else 0),
                xOffset=alt.XOffset("view:N").scale(domain=_VIEWS),
                y="value:Q",
                color=alt.Color("view:N", title=None).scale(domain=_VIEWS, range=COLOURS),
            )
        )

    flat = (values.reshape(len(captions), -1) for values in (clean, points))
    return alt.concat(*map(panel, captions, *flat), columns=2).resolve_scale(xOffset="independent")
