"""What `rank` costs as runs grow. The runs are one real run's files, refilled with random distances."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import advfrontier as af
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.store import Record
from benchmarks.measuring import print_table, timed

RUNS = 100
SHARD_SAMPLES = 128
"""What a small CIFAR-10 network gets on a CPU."""

_RANK = """
import sys
from advfrontier.cli.app import main
try:
    main()
finally:
    assert "torch" not in sys.modules
"""


def scale() -> None:
    def row(samples: int) -> list[object]:
        with TemporaryDirectory() as scratch:
            folders = _write_runs(Path(scratch), samples)
            command = [sys.executable, "-c", _RANK, "rank", "--json", *folders]
            ranking = min(
                timed(lambda: subprocess.run(command, check=True, capture_output=True))[1] for _ in range(2)
            )
            files = list(Path(scratch).glob("*/shards/*"))
            reading = timed(lambda: [len(file.read_bytes()) for file in files])[1]
        return [f"{samples:,}", f"{len(files):,}", f"{ranking:.1f}", f"{reading:.2f}"]

    headings = [f"samples in each of {RUNS} runs", "files", "rank, seconds", "reading the files, seconds"]
    print_table(headings, map(row, (1_000, 10_000, 100_000)))


def _write_runs(root: Path, samples: int) -> list[Path]:
    real = RunFolder(root / "real" / "run")
    af.evaluate(lambda x: x, ([[0.7, 0.3]], [0]), "linf", budget=100, out=real.path)
    inputs, unit, first = (
        Record.read(real.inputs_file(0)),
        Record.read(real.unit_file(0, "linf")),
        real.manifest(),
    )
    rng = np.random.default_rng(0)
    difficulty, folders = rng.lognormal(-4, 1, samples), [root / f"model-{k}" for k in range(RUNS)]
    for folder in map(RunFolder, folders):
        manifest = first.model_copy(
            update={
                "model": first.model.model_copy(update={"name": folder.path.name}),
                "data": first.data.model_copy(update={"samples": samples}),
                "layout": first.layout.model_copy(update={"shard_samples": SHARD_SAMPLES}),
            }
        )
        folder.write_manifest(manifest)
        distances = difficulty * rng.lognormal(rng.normal(0, 0.2), 0.5, samples)
        for shard, rows in enumerate(manifest.shards()):
            _repeated(inputs, len(rows)).write(folder.inputs_file(shard))
            _repeated(unit, len(rows), distance=distances[rows]).write(folder.unit_file(shard, "linf"))
    return folders


def _repeated(record: Record, count: int, **columns: np.ndarray) -> Record:
    return Record(
        {name: row.repeat(count, 0) for name, row in record.arrays.items()} | columns, record.metadata
    )
