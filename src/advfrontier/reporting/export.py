"""The per-sample table and the adversarial inputs, in formats that other tools read."""

import csv
import json
import math
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np

from advfrontier.errors import InputError
from advfrontier.files import write_atomically
from advfrontier.reporting.pictures import png
from advfrontier.runs.certificates import Smoothed
from advfrontier.runs.manifest import channel_axis
from advfrontier.runs.run import Run
from advfrontier.runs.table import NO_CLASS, Status, as_float32

COLUMNS = ("sample", "norm", "label", "status", "distance", "queries", "solver", "predicted", "certified")

Cell = int | float | str | None


def run_rows(run: Run) -> Iterator[list[Cell]]:
    """A damaged certificate is refused before the first row is written."""
    proved = {norm: run.certified(norm).tolist() for norm in run.norms}
    return (row for norm in run.norms for row in _norm_rows(run, norm, proved[norm]))


def _norm_rows(run: Run, norm: str, proved: list[float]) -> Iterator[list[Cell]]:
    columns = [run.column(norm, name).tolist() for name in COLUMNS[3:-1]]
    for sample, (label, status, distance, queries, solver, predicted, certified) in enumerate(
        zip(run.clean.label.tolist(), *columns, proved, strict=True)
    ):
        yield [
            sample,
            norm,
            None if label == NO_CLASS else label,
            Status(status).name.lower(),
            None if math.isnan(distance) else distance,
            queries,
            solver or None,
            None if predicted < 0 else predicted,
            None if math.isnan(certified) else certified,
        ]


def smoothed_rows(smoothed: Smoothed) -> Iterator[list[Cell]]:
    """The smoothed classifier was not attacked, so it has no distances."""
    settings = smoothed.settings
    for norm in settings.norms:
        columns = smoothed.label, smoothed.statuses, smoothed.predicted, smoothed.radii(norm)
        for sample, (label, status, predicted, radius) in enumerate(
            zip(*(column.tolist() for column in columns), strict=True)
        ):
            if math.isnan(radius):
                yield [sample, norm, None, status, None, 0, None, None, None]
            else:
                answer = None if predicted < 0 else predicted
                yield [sample, norm, label, status, None, settings.queries, "smoothing", answer, radius]


def write_csv(rows: Iterable[list[Cell]], stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows(rows)


def write_json(rows: Iterable[list[Cell]], stream: TextIO) -> None:
    """A list with an object for each row. JSON has no infinity, so such a distance is null."""
    stream.write("[")
    for position, row in enumerate(rows):
        record = dict(zip(COLUMNS, (None if cell == math.inf else cell for cell in row), strict=True))
        stream.write(f"{',' if position else ''}\n{json.dumps(record, allow_nan=False)}")
    stream.write("\n]\n")


def write_pngs(run: Run, folder: Path) -> Iterator[str]:
    """`NORM/SAMPLE.png` for each point. Yields, for each norm, how many are still a success in 8 bits."""
    if not run.manifest.data.is_picture:
        raise InputError("These samples are not grey or RGB images in 0..1. Export them as npz.")
    channels_first = channel_axis(run.manifest.data.shape) == 0
    for norm in run.norms:
        distances = run.column(norm, "distance")
        found = np.isfinite(distances) & (distances > 0)
        for rows, points in zip(run.manifest.shards(), run.adversarial_shards(norm), strict=True):
            for sample in np.flatnonzero(found[rows]):
                image = np.moveaxis(points[sample], 0, 2) if channels_first else np.atleast_3d(points[sample])
                write_atomically(folder / norm / f"{rows[sample]:06d}.png", png(image))
        surviving = sum(int(part.sum()) for part in run.stored(norm, "survives_8_bit") if part is not None)
        advice = " Evaluate with --8-bit to keep them all." * bool(surviving < found.sum())
        yield f"{norm}: {surviving} of {found.sum()} images are known to survive rounding to 8 bits.{advice}"


def write_npz(run: Run, stream: BinaryIO, with_clean: bool = False) -> None:
    """One array for each norm, written a shard at a time."""
    shape = (run.manifest.data.samples, *run.manifest.data.shape)
    arrays = {norm: run.adversarial_shards(norm) for norm in run.norms}
    if with_clean:
        inputs = map(run.inputs, run.manifest.shards())
        arrays["clean"] = (raw if raw.dtype == np.float64 else as_float32(raw) for raw in inputs)
    with zipfile.ZipFile(stream, "w") as archive:
        for name, shards in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                dtype = None
                for points in shards:
                    if dtype is None:
                        dtype = points.dtype
                        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(member, header)
                    member.write(points.astype(dtype, copy=False).tobytes())
