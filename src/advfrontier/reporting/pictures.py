"""Inputs as pictures, and the chart of a model's most fragile samples."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from advfrontier.reporting.charts import COLOURS, Figure, plot
from advfrontier.reporting.table import printable
from advfrontier.runs.run import Run
from advfrontier.runs.table import Status, as_float32

_LEAST_SIDE = 8
_SIDE = 192
_RISE, _FALL, _NEUTRAL = np.array([213, 94, 0]) / 255, np.array([0, 114, 178]) / 255, np.full(3, 0.96)


def as_image(sample: NDArray[Any]) -> NDArray[Any] | None:
    """Height, width and 1 or 3 channels, or None if the sample is no image."""
    if sample.ndim == 2:
        sample = sample[..., None]
    elif sample.ndim == 3 and sample.shape[0] in (1, 3):
        sample = sample.transpose(1, 2, 0)
    is_image = sample.ndim == 3 and sample.shape[2] in (1, 3) and min(sample.shape[:2]) >= _LEAST_SIDE
    return sample if is_image else None


def image_url(sample: NDArray[Any]) -> str:
    return _png_url(_blocks(sample).mean(2))


def change_url(delta: NDArray[Any]) -> str:
    """Each pixel shows its largest change, so that a sparse one survives shrinking."""
    blocks = _blocks(delta)
    values = blocks.reshape(*blocks.shape[:2], -1)
    largest = np.take_along_axis(values, np.abs(values).argmax(2, keepdims=True), 2)
    strength = np.sqrt(np.abs(largest) / (np.abs(largest).max() or 1))
    return _png_url(_NEUTRAL + strength * (np.where(largest > 0, _RISE, _FALL) - _NEUTRAL))


def _blocks(sample: NDArray[Any]) -> NDArray[Any]:
    """`[rows, columns, pixels of a block, channels]`, with blocks that bound the picture's size."""
    image = as_image(sample)
    assert image is not None
    size = -(-max(image.shape[:2]) // _SIDE)
    image = np.pad(image, [(0, -image.shape[0] % size), (0, -image.shape[1] % size), (0, 0)], mode="edge")
    rows, columns = image.shape[0] // size, image.shape[1] // size
    return image.reshape(rows, size, columns, size, -1).swapaxes(1, 2).reshape(rows, columns, size * size, -1)


def _png_url(image: NDArray[Any]) -> str:
    zoom = _SIDE // max(image.shape[:2])  # since PDF viewers blur what they enlarge
    return "data:image/png;base64," + base64.b64encode(png(image.repeat(zoom, 0).repeat(zoom, 1))).decode()


def png(image: NDArray[Any]) -> bytes:
    """Of an image in 0..1 with 1 or 3 channels last."""
    pixels, stream = np.rint(255 * image.clip(0, 1)).astype(np.uint8), io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(stream, "PNG")
    return stream.getvalue()


_SAMPLES = 6
_CELL_SIDE = 104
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
        plot(cells, width=alt.Step(_CELL_SIDE + 6), height=alt.Step(_CELL_SIDE + 6))
        .mark_image(width=_CELL_SIDE, height=_CELL_SIDE, smooth=False, aria=False)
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
