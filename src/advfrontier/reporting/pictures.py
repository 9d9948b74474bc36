"""Inputs as pictures, and the chart of a model's most fragile samples."""

import base64
from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
from numpy.typing import NDArray

from advfrontier.reporting.charts import COLOURS, Figure, plot
from advfrontier.reporting.export import png
from advfrontier.runs.run import Run
from advfrontier.runs.table import Status, as_float32

_LEAST_SIDE = 8
_SIDE = 192
_SAMPLES = 6
_CELL_SIDE = 104
_MOST_FEATURES = 16
_VIEWS = ["clean", "change", "adversarial"]
_RISE, _FALL, _NEUTRAL = np.array([213, 94, 0]) / 255, np.array([0, 114, 178]) / 255, np.full(3, 0.96)


def _as_image(sample: NDArray[Any]) -> NDArray[Any] | None:
    """Height, width and 1 or 3 channels, or None if the sample is no image."""
    if sample.ndim == 2:
        sample = sample[..., None]
    elif sample.ndim == 3 and sample.shape[0] in (1, 3):
        sample = sample.transpose(1, 2, 0)
    is_image = sample.ndim == 3 and sample.shape[2] in (1, 3) and min(sample.shape[:2]) >= _LEAST_SIDE
    return sample if is_image else None


def _change(delta: NDArray[Any]) -> NDArray[Any]:
    """Each pixel shows its largest change, so that a sparse one survives shrinking."""
    blocks = _blocks(delta)
    values = blocks.reshape(*blocks.shape[:2], -1)
    largest = np.take_along_axis(values, np.abs(values).argmax(2, keepdims=True), 2)
    strength = np.sqrt(np.abs(largest) / (np.abs(largest).max() or 1))
    return np.asarray(_NEUTRAL + strength * (np.where(largest > 0, _RISE, _FALL) - _NEUTRAL))


def _blocks(sample: NDArray[Any]) -> NDArray[Any]:
    """`[rows, columns, pixels of a block, channels]`, with blocks that bound the picture's size."""
    image = _as_image(sample)
    assert image is not None
    size = -(-max(image.shape[:2]) // _SIDE)
    image = np.pad(image, [(0, -image.shape[0] % size), (0, -image.shape[1] % size), (0, 0)], mode="edge")
    rows, columns = image.shape[0] // size, image.shape[1] // size
    return image.reshape(rows, size, columns, size, -1).swapaxes(1, 2).reshape(rows, columns, size * size, -1)


def _png_url(image: NDArray[Any]) -> str:
    zoom = _SIDE // max(image.shape[:2])  # since PDF viewers blur what they enlarge
    return "data:image/png;base64," + base64.b64encode(png(image.repeat(zoom, 0).repeat(zoom, 1))).decode()


def fragile_samples(name: str, model: str, run: Run, norm: str) -> Figure | None:
    distances = run.column(norm, "distance")
    broken = np.flatnonzero(run.column(norm, "status") == Status.BROKEN)
    samples = broken[np.argsort(distances[broken], kind="stable")[:_SAMPLES]].tolist()
    if not samples:
        return None
    was, now = run.clean.label, run.column(norm, "predicted")
    captions = [f"sample {k}|class {was[k]} to {now[k]}|{norm} = {distances[k]:.3g}" for k in samples]
    clean, points = as_float32(run.inputs(samples)), run.points(norm, samples)
    columns, domain = run.manifest.columns, run.manifest.data.domain
    if _as_image(clean[0]) is None:
        for one in domain.missing:  # a value that is missing on either side shows by its flag alone
            is_missing = np.maximum(clean[:, one.flag], points[:, one.flag]) > 0.5
            points[is_missing, one.feature] = clean[is_missing, one.feature]
        chart = _as_bars(captions, clean, points, columns.features if columns else ())
        subtitle = f"Up to {_MOST_FEATURES} values that changed most."
    else:
        low, high = min(domain.low), max(domain.high)
        chart = _as_pictures(captions, (clean - low) / (high - low), (points - low) / (high - low))
        subtitle = "Each change is scaled up: orange rises, blue falls."
    return Figure.of(name, chart, f"The most fragile samples of {model} in {norm}", [subtitle])


def _as_pictures(captions: list[str], clean: NDArray[Any], points: NDArray[Any]) -> Any:
    cells = []
    for caption, before, after in zip(captions, clean, points, strict=True):
        images = _blocks(before).mean(2), _change(after - before), _blocks(after).mean(2)
        for view, image in zip(_VIEWS, images, strict=True):
            cells.append({"sample": caption, "view": view, "url": _png_url(image)})
    bare = {"ticks": False, "domain": False}
    top = {"orient": "top", "labelAngle": 0, "labelExpr": "split(datum.value, '|')", "labelPadding": 30}
    x = alt.X("sample:N", title=None, axis=top | bare).scale(domain=captions)
    y = alt.Y("view:N", title=None, axis=bare).scale(domain=_VIEWS)
    chart = plot(cells, width=alt.Step(_CELL_SIDE + 6), height=alt.Step(_CELL_SIDE + 6))
    chart = chart.mark_image(width=_CELL_SIDE, height=_CELL_SIDE, smooth=False, aria=False)
    return chart.encode(x=x, y=y, url="url:N")


def _as_bars(captions: list[str], clean: NDArray[Any], points: NDArray[Any], names: Sequence[str]) -> Any:
    def panel(caption: str, before: NDArray[Any], after: NDArray[Any]) -> Any:
        largest = np.argsort(-np.abs(after - before), kind="stable")[:_MOST_FEATURES]
        bars = [
            {"feature": names[k] if names else int(k), "view": view, "value": float(value)}
            for k in largest[(after != before)[largest]]
            for view, value in zip(_VIEWS, (before[k], after[k] - before[k], after[k]), strict=True)
        ]
        chart = plot(bars, width=340, height=110, title=alt.Title(caption.replace("|", ", "), fontSize=11))
        return chart.mark_bar().encode(
            x=alt.X("feature:O").axis(labelFontSize=8, labelAngle=-45 if names else 0),
            xOffset=alt.XOffset("view:N").scale(domain=_VIEWS),
            y="value:Q",
            color=alt.Color("view:N", title=None).scale(domain=_VIEWS, range=COLOURS),
        )

    flat = (values.reshape(len(captions), -1) for values in (clean, points))
    return alt.concat(*map(panel, captions, *flat), columns=2).resolve_scale(xOffset="independent")
