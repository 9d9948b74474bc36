"""Results in formats that other tools read: the per-sample table, and the adversarial inputs."""

import io
import json
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from advfrontier.config.quantities import ORDERS
from advfrontier.errors import InputError
from advfrontier.reporting.table import inert
from advfrontier.runs.certificates import Smoothed
from advfrontier.runs.manifest import channel_axis
from advfrontier.runs.outputs import Outputs
from advfrontier.runs.run import Run
from advfrontier.runs.table import NO_CLASS, Status, as_float32

if TYPE_CHECKING:
    from pandas import DataFrame

_FIRST = ("sample", "norm", "label", "status", "distance", "queries", "solver", "predicted")
_CLASSES = ("label", "predicted", "clean_predicted")
_NAMES = [f"{name}_name" for name in _CLASSES]


def run_table(run: Run) -> "DataFrame":
    """A row for each norm and sample, from which the DataFrame and every export come."""
    parts = {
        norm: {name: run.column(norm, name) for name in ("distance", "queries", "solver", "predicted")}
        | {"label": run.clean.label, "clean_predicted": run.clean.predicted, "row": run.rows}
        | {"status": status_names(run, norm), "certified": run.certified(norm)}
        for norm in run.norms
    }
    return _table(parts, run.manifest.classes)


def smoothed_table(smoothed: Smoothed) -> "DataFrame":
    """The same columns. A smoothed classifier was not attacked, so it has no distances."""
    settings, done = smoothed.settings, smoothed.label != NO_CLASS
    shared = {
        "label": smoothed.label,
        "row": smoothed.rows,
        "status": smoothed.statuses,
        "distance": math.nan,
    }
    shared |= {"queries": np.where(done, settings.queries, 0), "solver": np.where(done, "smoothing", "")}
    shared |= dict.fromkeys(("predicted", "clean_predicted"), smoothed.predicted)
    return _table({n: shared | {"certified": smoothed.radii(n)} for n in settings.norms}, {})


def _table(parts: Mapping[str, Mapping[str, Any]], classes: Mapping[str, int]) -> "DataFrame":
    import pandas as pd

    table = pd.concat({norm: pd.DataFrame(part) for norm, part in parts.items()}, names=["norm", "sample"])
    table = table.reset_index()
    table["solver"] = table["solver"].mask(table["solver"] == "")
    for name in _CLASSES:
        table[f"{name}_name"] = class_names(table[name].tolist(), classes)
        table[name] = table[name].astype("Int64").mask(table[name] < 0)
    table["row"] = table["row"].astype("Int64").mask(table["row"] < 0)
    return table[[*_FIRST, "certified", "clean_predicted", *_NAMES, "row"]]


def status_names(run: Run, norm: str) -> NDArray[np.str_]:
    return np.array([status.name.lower() for status in Status]).take(run.column(norm, "status"))


def class_names(indices: Iterable[int], classes: Mapping[str, int]) -> list[str | None]:
    """A class that has no name goes by its index. A negative index stands for no class."""
    names = {index: name for name, index in classes.items()}
    return [None if index < 0 else names.get(index, str(index)) for index in indices]


def adversarial_rows(run: Run, norm: str) -> "DataFrame":
    """The broken samples' points in the user's columns and values, indexed by their rows in the data."""
    if run.columns is None:
        raise InputError("These samples are not the rows of a table. Export them as npz or png.")
    found, points = _has_point(run, norm), np.concatenate(list(run.adversarial_shards(norm)))
    rows = run.columns.decoded(points[found]).set_axis(run.rows[found]).rename_axis("row")
    # A step of a pipeline computes in its column's precision, which decides beside a threshold.
    dtypes = {run.columns.features[k]: dtype for k, dtype in run.manifest.data.domain.narrow_floats.items()}
    return rows.astype({name: dtypes[name] for name in rows.select_dtypes("float64") if name in dtypes})


def rows_table(run: Run, is_csv: bool) -> "DataFrame":
    """Those of every norm. The first two columns say which point it is, under names that the data lacks."""
    import pandas as pd

    table = pd.concat({norm: adversarial_rows(run, norm) for norm in run.norms})
    names = ["norm", "row"]
    while set(names) & set(table.columns):
        names = [f"_{name}" for name in names]
    table = table.rename_axis(names).reset_index()
    if is_csv:  # the shortest digits of a float32 are another number when read as float64
        table = table.astype(dict.fromkeys(table.select_dtypes(["float16", "float32"]), np.float64))
    for name in [name for name, cells in table.items() if cells.dtype.kind not in "biuf"]:
        texts = table[name].astype(object).map(str, na_action="ignore")
        table[name] = texts.map(inert) if is_csv else texts
    return table.rename(columns=inert) if is_csv else table


def as_csv(table: "DataFrame") -> str:
    texts = {name: table[name].map(inert) for name in ("solver", *_NAMES) if name in table}
    return str(table.assign(**texts).to_csv(index=False, lineterminator="\n"))


def as_json(table: "DataFrame") -> str:
    """A list with an object for each row. JSON has no infinity, so such a distance is null.

    pandas' own writer would round the distances.
    """
    cells = table.astype(object).mask(table.isna() | table.isin([math.inf]), None)
    return "[\n" + ",\n".join(json.dumps(row, allow_nan=False) for row in cells.to_dict("records")) + "\n]\n"


def png(image: NDArray[Any]) -> bytes:
    """Of an image in 0..1 with 1 or 3 channels last."""
    from PIL import Image

    Image.fromarray(_pixels(image)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def _pixels(image: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(np.rint(255 * (image[..., 0] if image.shape[2] == 1 else image).clip(0, 1)), np.uint8)


def _has_pixels(file: Path, image: NDArray[Any]) -> bool:
    """Encoders differ in their bytes, so an export that has no record is known by its pixels."""
    from PIL import Image

    try:
        with Image.open(file, formats=["PNG"]) as found:
            return found.size == image.shape[1::-1] and np.array_equal(np.asarray(found), _pixels(image))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def write_pngs(run: Run, folder: Path) -> Iterator[str]:
    """`NORM/SAMPLE.png` for each point, in place of an earlier export's.

    Yields, for each norm, how many are still a success in 8 bits.
    """
    if not run.manifest.data.is_picture:
        raise InputError("These samples are not grey or RGB images in 0..1. Export them as npz.")
    outputs, names = Outputs(folder, "export", job="png"), set()
    for name, image in _images(run):
        names.add(name)
        if not outputs.may_replace(name) and _has_pixels(folder / name, image):
            outputs.expect(name, (folder / name).read_bytes())
    # Any other image that is named like ours would pass for one of this run.
    outputs.check(
        *sorted(names), *outputs.matching(f"{one}/{'[0-9]' * 6}.png" for one in {*ORDERS, *run.norms})
    )
    outputs.prune(keep=names)
    for name, image in _images(run):
        outputs.write(name, png(image))
    for norm in run.norms:
        found = _has_point(run, norm)
        surviving = sum(int(part.sum()) for part in run.stored(norm, "survives_8_bit") if part is not None)
        advice = " Evaluate with --8-bit to keep them all." if surviving < found.sum() else ""
        yield f"{norm}: {surviving} of {found.sum()} images are known to survive rounding to 8 bits.{advice}"


def _has_point(run: Run, norm: str) -> NDArray[np.bool_]:
    distances = run.column(norm, "distance")
    return np.asarray(np.isfinite(distances) & (distances > 0))


def _images(run: Run) -> Iterator[tuple[str, NDArray[Any]]]:
    channels_first = channel_axis(run.manifest.data.shape) == 0
    for norm in run.norms:
        found = _has_point(run, norm)
        for rows, points in zip(run.manifest.shards(), run.adversarial_shards(norm), strict=True):
            for sample in np.flatnonzero(found[rows]):
                image = np.moveaxis(points[sample], 0, 2) if channels_first else np.atleast_3d(points[sample])
                yield f"{norm}/{rows[sample]:06d}.png", image


def write_npz(run: Run, stream: BinaryIO, with_clean: bool = False) -> None:
    """One array for each norm, written a shard at a time."""
    arrays = {norm: run.adversarial_shards(norm) for norm in run.norms}
    if with_clean:
        inputs = map(run.inputs, run.manifest.shards())
        arrays["clean"] = (raw if raw.dtype == np.float64 else as_float32(raw) for raw in inputs)
    with zipfile.ZipFile(stream, "w") as archive:
        if run.is_drawn:
            with archive.open("row.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, run.rows)
        for name, shards in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                first = next(given := map(run.as_given, shards))
                shape = (run.manifest.data.samples, *first.shape[1:])
                header = {"descr": first.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for points in chain([first], given):
                    member.write(points.astype(first.dtype, copy=False).tobytes())
