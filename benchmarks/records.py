"""Each table as a results file, with the commit and the machine that it was measured on.

The files are in benchmarks/results, or in the folder that BENCHMARK_RESULTS names.
"""

import json
import math
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from advfrontier.files import write_atomically

VERSION = 1
ROOT = Path(__file__).resolve().parents[1]
COMMITTED = ROOT / "benchmarks" / "results"

_PACKAGES = (
    "torch",
    "numpy",
    "onnxruntime",
    "scikit-learn",
    "timm",
    "transformers",
    "xgboost-cpu",
    "adv-lib",
    "adversarial-robustness-toolbox",
    "dtai-veritas",
    "foolbox",
    "pyautoattack",
    "torchattacks",
)
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w.:/%)}\]])(?:/[\w.@+-]+)+/")


@dataclass(frozen=True)
class Cell:
    """A cell that is shown through a format, and stored with its numbers unrounded."""

    format: str
    values: tuple[Any, ...]

    def __str__(self) -> str:
        return self.format.format(*self.values)


def cell(format: str, *values: Any) -> Cell:
    """As in `cell("{:.1f} / {:.0f}", ours, theirs)`."""
    return Cell(format, values)


def markdown_head(headings: Sequence[str]) -> str:
    return f"{markdown_row(headings)}\n|{'---|' * len(headings)}"


def markdown_row(row: Iterable[object]) -> str:
    texts = (" ".join(str(one).split()).replace("|", r"\|") for one in row)
    return f"| {' | '.join(texts)} |"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor() or platform.machine()


def revision(root: Path = ROOT) -> dict[str, Any]:
    """The `commit`, and whether the code is `dirty`. Both are None outside a clone."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=root, capture_output=True, text=True, check=True).stdout

    try:
        changes = git("status", "--porcelain", "--", "src", "benchmarks", ":!benchmarks/results")
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(changes)}
    except (OSError, subprocess.CalledProcessError):
        return {"commit": None, "dirty": None}


def versions() -> dict[str, str]:
    """Of Python, and of those libraries and peers that are installed."""
    found = (one for name in _PACKAGES for one in metadata.distributions(name=name))
    return {"python": platform.python_version()} | {one.name.lower(): one.version for one in found}


def write(name: str, record: Mapping[str, Any]) -> Path:
    path = Path(os.environ.get("BENCHMARK_RESULTS") or COMMITTED) / f"{name}.json"
    fields = []
    for key, value in _plain({"version": VERSION, **record}).items():
        text = json.dumps(value, allow_nan=False)
        if key in ("rows", "raw") and value:  # a line for each, so that a diff can be read
            text = "[\n" + ",\n".join(f"    {json.dumps(row, allow_nan=False)}" for row in value) + "\n  ]"
        fields.append(f'  "{key}": {text}')
    write_atomically(path, ("{\n" + ",\n".join(fields) + "\n}\n").encode())
    return path


def read(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_text())
    if record.get("version") != VERSION:
        raise ValueError(f"{path.name} is of version {record.get('version')}, and this code reads {VERSION}")
    rows = [[Cell(**one) if isinstance(one, dict) else one for one in row] for row in record["rows"]]
    return record | {"rows": rows}


def stored_cell(value: object) -> object:
    """Numbers stay numbers wherever they give back the text that was printed."""
    if isinstance(value, Cell):
        values = _plain(value.values)
        if all(isinstance(one, int | float) for one in values):
            return {"format": value.format, "values": values}
    elif isinstance(value, int | float | np.number) and str(_plain(value)) == str(value):
        return value
    return str(value)


def _plain(value: Any) -> Any:
    """Strict JSON, in which a number that is not finite is text, and a path has lost its folders."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return _FOLDERS_OF_A_PATH.sub("", str(value))
