"""Marabou reads our VNN-LIB files, and its answers are held against our certificates and attack distances.

maraboupy is never required. Install it anywhere, with onnx and onnxruntime, and name its Python by --python.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import advfrontier as af
from advfrontier.reporting.vnnlib import Network, properties
from advfrontier.runs.run import Run, open_run
from advfrontier.runs.table import as_float32
from benchmarks import zoo
from benchmarks.measuring import cell, hardware, print_table, runs_folder

MODEL = "mnist-mlp2x20-standard"
RADII = (0.1, 0.2)
TOLERANCE = 1e-4
"""Marabou leaves a counterexample on the boundary. This is for its logits, and a hundredth for its box."""

_VERSION = """
import importlib.metadata, maraboupy.MarabouNetworkONNX
print(importlib.metadata.version("maraboupy"))
"""
_SOLVE = """
import json, sys
from maraboupy import Marabou
model, specification, seconds, out = sys.argv[1:]
network, options = Marabou.read_onnx(model), Marabou.createOptions(verbosity=0, timeoutInSeconds=int(seconds))
answer, values, _ = network.solve(verbose=False, options=options, propertyFilename=specification)
point = [values[int(k)] for k in network.inputVars[0].ravel()] if answer == "sat" else None
with open(out, "w") as file:
    json.dump([answer, point], file)
"""

Instance = tuple[Path, Path, int, float]
"""The network, the property, the sample and the radius."""


def _marabou(python: str, model: Path, specification: Path, seconds: int) -> Any:
    """Its answer and its counterexample. Each instance has a process, since a failed one may abort."""
    out = specification.with_suffix(".json")
    try:
        arguments = [python, "-c", _SOLVE, model, specification, str(seconds), out]
        subprocess.run(arguments, capture_output=True, check=True, timeout=2 * seconds + 30)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        return type(error).__name__, None
    return json.loads(out.read_text())


def _is_counterexample(run: Run, instance: Instance, values: list[float]) -> bool:
    model, _, sample, eps = instance
    clean, label = as_float32(run.inputs([sample])), run.clean.label[sample]
    point, session = np.reshape(values, clean.shape), onnxruntime.InferenceSession(model)
    inside = point.clip((clean - eps).clip(0), (clean + eps).clip(max=1))
    logits = session.run(None, {session.get_inputs()[0].name: inside.astype(np.float32)})[0][0]
    margin = logits[label] - np.delete(logits, label).max()
    return bool(np.abs(point - inside).max() <= TOLERANCE / 100 and margin <= TOLERANCE)


def _exported(samples: int, eps: float, folder: Path) -> Iterator[Instance]:
    """As a user gets them. The run's attack looks only within a tiny radius, so it decides no sample."""
    model, out = zoo.model_file(MODEL), folder / str(eps)
    weak = af.evaluate(model, zoo.data_file(MODEL), "linf", samples=samples, solver="pgd", eps=1e-6)
    af.export(weak, format="vnnlib", eps=eps, model=model, out=out)
    with (out / "instances.csv").open() as table:
        for network, name, _ in csv.reader(table):
            yield out / network, out / name, int(name.split("_")[1]), eps


def _at_own_radii(run: Run, radii: np.ndarray, folder: Path) -> Iterator[Instance]:
    network = Network.of(run.manifest, is_checked=False)
    for sample in np.flatnonzero(run.correct & np.isfinite(radii)).tolist():
        eps = float(radii[sample])
        (text,) = properties(run, network, np.array([sample]), eps)
        (file := folder / f"{sample}_{eps}.vnnlib").write_text(text)
        yield zoo.model_file(MODEL), file, sample, eps


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vnnlib", description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has maraboupy")
    parser.add_argument("--method", default="milp", help="of `certify`")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--seconds", type=int, default=15, help="Marabou's limit for each instance")
    options = parser.parse_args()
    asking = [options.python, "-c", _VERSION]
    if (version := subprocess.run(asking, capture_output=True, text=True, check=False)).returncode:
        sys.exit(f"{options.python} lacks maraboupy, onnx or onnxruntime. Name another by --python.")
    print(f"{hardware()}, maraboupy {version.stdout.split()[-1]}")

    files = zoo.model_file(MODEL), zoo.data_file(MODEL)
    folder = runs_folder(f"vnnlib/{options.method}-{options.samples}")
    af.evaluate(*files, "linf", budget=1000, samples=options.samples, out=folder)
    af.certify(*files, "linf", method=options.method, out=folder)
    run = open_run(folder)
    certified, distances = run.certified("linf"), run.column("linf", "distance")
    raw: list[dict[str, Any]] = []

    def row(name: str, instances: Iterator[Instance]) -> list[object]:
        start = len(raw)
        for instance in instances:
            model, specification, sample, eps = instance
            ours = "unsat" if certified[sample] >= eps else "sat" if distances[sample] <= eps else None
            answer, point = _marabou(options.python, model, specification, options.seconds)
            holds = answer == "sat" and _is_counterexample(run, instance, point)
            raw.append({"sample": sample, "eps": eps, "ours": ours, "marabou": answer, "holds": holds})
        pairs = [(one["ours"], one["marabou"]) for one in raw[start:]]
        answered = [(ours, theirs) for ours, theirs in pairs if theirs in ("sat", "unsat")]
        found = sum(theirs == "sat" for _, theirs in answered)
        return [
            name,
            len(pairs),
            pairs.count(("unsat", "unsat")),
            pairs.count(("sat", "sat")),
            sum(ours not in (None, theirs) for ours, theirs in answered),
            sum(ours is None for ours, _ in answered),
            len(pairs) - len(answered),
            cell("{} of {}", sum(one["holds"] for one in raw[start:]), found),
        ]

    def rows(scratch: Path) -> Iterator[list[object]]:
        for eps in RADII:
            yield row(f"{eps:g}", _exported(options.samples, eps, scratch))
        yield row("Each certified radius", _at_own_radii(run, certified, scratch))
        yield row("Each distance, plus 0.1%", _at_own_radii(run, 1.001 * distances, scratch))

    headings = ["eps", "Instances", "Both robust", "Both broken", "Disagree", "Only Marabou decides"]
    headings += ["No answer from Marabou", "Its counterexamples that hold"]
    with tempfile.TemporaryDirectory() as scratch:
        print_table(headings, rows(Path(scratch)), raw=raw)


if __name__ == "__main__":
    main()
