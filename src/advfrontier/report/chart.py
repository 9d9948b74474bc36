"""Robustness curves as a picture: a panel for each norm, a line for each run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import altair as alt
import vl_convert

from advfrontier.report.text import printable
from advfrontier.result import Run
from advfrontier.runs.atomic import write_atomically

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""

_MOST_CORNERS = 500


def write_curves(runs: Sequence[Run], folder: Path) -> Path:
    """Write curves.svg and curves.png, and return the path of the second."""
    specification = curves_chart(runs).to_dict()
    write_atomically(folder / "curves.svg", vl_convert.vegalite_to_svg(specification).encode())
    write_atomically(folder / "curves.png", vl_convert.vegalite_to_png(specification, scale=2))
    return folder / "curves.png"


def curves_chart(runs: Sequence[Run]) -> Any:
    manifest = runs[0].manifest
    subtitle = [
        f"{manifest.data.samples:,} samples; {printable(manifest.settings.ensemble)}, {manifest.budget:,} "
        "queries. The true curve lies on or below each line."
    ]
    for norm, radius in (manifest.settings.focus or {}).items():
        subtitle.append(f"Focused on {norm} radius {radius:.4g}: the curve below that radius is loose.")
    if any(run.faults() for run in runs):
        subtitle.append("Inconclusive: the attack failed or did not finish on some samples.")
    return (
        alt.concat(*(_panel(runs, norm) for norm in runs[0].norms), columns=2)
        .properties(title=alt.Title("Robust accuracy at every radius", subtitle=subtitle, anchor="start"))
        .configure_axis(gridColor="#ececec", titleFontWeight="normal")
        .configure_legend(orient="top", title=None, labelLimit=400)
        .configure_view(stroke=None)
    )


def _panel(runs: Sequence[Run], norm: str) -> Any:
    corners = {printable(run.manifest.model.name): run.curve(norm).corners(_MOST_CORNERS) for run in runs}
    end = 1.04 * max(radii[-1] for radii, _ in corners.values()) or 1.0
    points = [
        {"model": name, "radius": float(radius), "share": float(share)}
        for name, (radii, shares) in corners.items()
        for radius, share in zip([*radii, end], [*shares, shares[-1]], strict=True)
    ]
    whole = {"tickMinStep": 1, "format": "d"} if norm == "l0" else {}
    return (
        alt.Chart({"values": points}, width=320, height=200)
        .mark_line(interpolate="step-after", strokeWidth=2)
        .encode(
            x=alt.X("radius:Q", title=f"{norm} radius")
            .scale(domain=[0, float(end)], nice=False)
            .axis(tickCount=6, **whole),  # type: ignore[call-overload]
            y=alt.Y("share:Q", title="robust accuracy").scale(domain=[0, 1]).axis(format="%", tickCount=5),
            color=alt.Color("model:N", sort=None).scale(range=COLOURS),
        )
    )
