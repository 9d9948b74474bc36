"""A finished chart, and the look that all charts share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import altair as alt
import vl_convert

from advfrontier.report.text import printable
from advfrontier.runs.atomic import write_atomically

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
"""From Okabe and Ito's palette, which colour-blind readers can tell apart."""

_DASHES = [[1, 0], [7, 3], [2, 2]]
MOST_LINES = len(COLOURS) * len(_DASHES)


@dataclass(frozen=True)
class Figure:
    name: str
    """For files."""
    specification: dict[str, Any]

    @classmethod
    def of(cls, name: str, chart: Any, title: str, subtitle: Sequence[str] = ()) -> "Figure":
        heading = alt.Title(printable(title), subtitle=list(map(printable, subtitle)), anchor="start")
        styled = (
            chart.properties(title=heading)
            .configure_axis(gridColor="#ececec", titleFontWeight="normal", labelLimit=260, labelFontSize=11)
            .configure_legend(labelLimit=300, labelFontSize=11, symbolLimit=0, titleFontWeight="normal")
            .configure_title(subtitleColor="#555", offset=10)
            .configure_view(stroke=None)
        )
        return cls(name, styled.to_dict(validate=False))

    def svg(self) -> str:
        return vl_convert.vegalite_to_svg(self.specification, allowed_base_urls=[])

    def write(self, folder: Path, formats: Sequence[str] = ("svg", "pdf", "png")) -> None:
        svg = self.svg()
        renderers = {
            "svg": svg.encode,
            "pdf": lambda: vl_convert.svg_to_pdf(svg),
            "png": lambda: vl_convert.svg_to_png(svg, scale=3),
        }
        for suffix in formats:
            write_atomically(folder / f"{self.name}.{suffix}", renderers[suffix]())


def line_styles(field: str, names: Sequence[str], among: Sequence[str] = ()) -> dict[str, Any]:
    """A colour and a dash for each name, by its place in `among`, so that all charts agree."""
    among = among if 0 < len(among) <= MOST_LINES else names
    places, domain = [among.index(name) for name in names], list(map(printable, names))
    legend = alt.Legend(title=None, symbolType="stroke", symbolSize=500, symbolStrokeWidth=2)
    colours = alt.Scale(domain=domain, range=[COLOURS[k % len(COLOURS)] for k in places])
    dashes = alt.Scale(domain=domain, range=[_DASHES[k // len(COLOURS) % len(_DASHES)] for k in places])
    return {
        "color": alt.Color(f"{field}:N", scale=colours, legend=legend),
        "strokeDash": alt.StrokeDash(f"{field}:N", scale=dashes, legend=legend),
    }


def plot(values: Sequence[dict[str, Any]], **size: Any) -> Any:
    return alt.Chart({"values": values}, **size)


def only_first(count: int, noun: str) -> list[str]:
    return [f"Only the first {MOST_LINES} of {count} {noun} are drawn."] if count > MOST_LINES else []
