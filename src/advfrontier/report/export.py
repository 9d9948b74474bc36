"""The per-sample table and the adversarial inputs, in formats that other tools read."""

import csv
import json
import math
import zipfile
from collections.abc import Iterator
from typing import BinaryIO, TextIO

import numpy as np

from advfrontier.run import Run
from advfrontier.runs.status import Status
from advfrontier.runs.table import NO_CLASS

COLUMNS = ("sample", "norm", "label", "status", "distance", "queries", "solver", "predicted")

Cell = int | float | str | None


def _rows(run: Run) -> Iterator[list[Cell]]:
    for norm in run.norms:
        columns = [run.column(norm, name).tolist() for name in COLUMNS[3:]]
        for sample, (label, status, distance, queries, solver, predicted) in enumerate(
            zip(run.clean.label.tolist(), *columns, strict=True)
        ):
            yield [
                sample,
                norm,
                None if label == NO_CLASS else label,
                Status(status).name.lower(),
                None if math.isnan(distance) else distance,
                queries,
                solver or None,
                None if predicted == NO_CLASS else predicted,
            ]


def write_csv(run: Run, stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows(_rows(run))


def write_json(run: Run, stream: TextIO) -> None:
    """A list with an object for each row. JSON has no infinity, so such a distance is null."""
    stream.write("[")
    for position, row in enumerate(_rows(run)):
        record = dict(zip(COLUMNS, (None if cell == math.inf else cell for cell in row), strict=True))
        stream.write(f"{',' if position else ''}\n{json.dumps(record, allow_nan=False)}")
    stream.write("\n]\n")


def write_npz(run: Run, stream: BinaryIO) -> None:
    """One array for each norm, written a shard at a time."""
    shape = (run.manifest.data.samples, *run.manifest.data.shape)
    with zipfile.ZipFile(stream, "w") as archive:
        for norm in run.norms:
            with archive.open(f"{norm}.npy", "w", force_zip64=True) as member:
                dtype = None
                for points in run.adversarial_shards(norm):
                    if dtype is None:
                        dtype = points.dtype
                        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(member, header)
                    member.write(points.astype(dtype, copy=False).tobytes())
