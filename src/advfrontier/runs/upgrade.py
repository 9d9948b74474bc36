"""Every earlier format, brought up to today's as it is read. No other module knows of one.

A step takes the plain content of a file in one version, and returns it in the next. The file on disk
stays as it is. A step states its own constants, since it describes a format that no longer changes.
"""

import base64
import re
from collections.abc import Callable, Collection, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Document = dict[str, Any]
Arrays = dict[str, NDArray[Any]]

TRANSFORM = {"format": "advfrontier-transform", "version": 1}
"""The files in which an audit once kept each threat beyond norms."""
_COMPOSITE_PARTS = ("hue", "saturation", "brightness", "contrast", "rotation")
_NO_CAP = 10_000_000

FIRST_EXPORT_COLUMNS = "sample,norm,label,status,distance,queries,solver,predicted,certified"
_MOST_OUTPUT_BYTES = 64 << 20
_PAGE = rb"<!doctype html>.*Made by advfrontier \d"
_SIGNATURES = {
    "report": {"*": b"\n" + _PAGE},
    "audit": {
        "report.json": rb'{\s*"format": "advfrontier-audit"',
        "report.md": rb"## \S+ Robustness audit: ",
        "report.html": rb"\s*" + _PAGE,
        "report.sarif": rb'.{,500}"name": "advfrontier"',
        "report.xml": rb'.{,500}name="advfrontier audit"',
        "baseline.json": rb'{\s*"format": "advfrontier-baseline"',
    },
    "risk": {
        "risk.json": rb'.{,5000}"format": "advfrontier-risk"',
        "traces.jsonl": rb'{"format":"advfrontier-llm-trace"',
    },
    "allocate": {
        "ensemble.json": rb'{\s*"format": "advfrontier-ensemble".{,50}"name": "fitted-',
        "scores.json": rb'{\s*"format": "advfrontier-fit"',
    },
    "strategies": {
        "report.html": rb"\s*" + _PAGE,
        "areas.csv": rb"dataset,model,number,optimiser,random_start,",
        "hypotheses.csv": rb"models,family,first,second,condition,",
    },
}
"""By command and then by name, how a file began."""
_IN_REPLACEABLE_FOLDER = (
    r"\d+.*\.((clean|adversarial|noise)\.wav|safetensors)|adversarial\.jsonl|(manifest|review)\.json"
)


def _apply(steps: Mapping[int, Callable[[Document], Document]], document: Document) -> Document:
    """`steps` is by the version that each takes."""
    while (version := document["version"]) in steps:
        document = steps[version](document) | {"version": version + 1}
    return document


def _manifest_1_to_2(old: Document) -> Document:
    """Inputs lay in the unit box, and any wrong class was a success."""
    data = {"domain": {"low": [0.0], "high": [1.0]}, "goal": {"target": None}} | old["data"]
    return {"doubts": []} | old | {"data": data}


def _manifest_2_to_3(old: Document) -> Document:
    """No backward pass was repaired, and nothing checked the results."""
    return {"reviewed": False} | old | {"model": {"repairs": [], "fidelity": None} | old["model"]}


def _counting_columns(data: Document, norms: Collection[str]) -> Document:
    """l0 counted a switch of category as two changes. That matters only to results in l0."""
    domain = data["domain"]
    is_same = domain.get("one_hot") and domain.get("l0") != "pixels" and "l0" not in norms
    return data | {"domain": domain | {"l0": "columns"}} if is_same else data


def _manifest_3_to_4(old: Document) -> Document:
    return old | {"data": _counting_columns(old["data"], old["settings"]["norms"])}


def manifest(document: Document) -> Document:
    return _apply({1: _manifest_1_to_2, 2: _manifest_2_to_3, 3: _manifest_3_to_4}, document)


def sweep(document: Document) -> Document:
    return document | {"problem": manifest(document["problem"])}


def smoothing(document: Document) -> Document:
    """Version 2 adds optional keys to the model."""
    return _apply({1: dict}, document)


def _review_1_to_2(old: Document) -> Document:
    return old | {"norms": {norm: {"challengers": 1} | one for norm, one in old["norms"].items()}}


def review(document: Document, has_steps: Callable[[], bool]) -> Document:
    """With the first set of challengers, instability was not held against a model that rounds."""
    document = _apply({1: _review_1_to_2, 2: dict}, document)
    for one in document["norms"].values():
        if one["challengers"] == 1 and "instability" in one["indicators"] and has_steps():
            one["indicators"]["instability"]["limit"] = None
    return document


def _baseline_1_to_2(old: Document) -> Document:
    """It has no labels."""
    return old | {"data": _counting_columns(old["data"], old["threats"]), "labels": None}


def baseline(document: Document) -> Document:
    return _apply({1: _baseline_1_to_2, 2: lambda old: old | {"certified": {}}}, document)


def network(document: Document) -> Document:
    """Version 1, which need not state its number, has no strided blocks."""
    return _apply({1: lambda old: {"strided": False} | old}, {"version": 1} | document)


def record_metadata(metadata: Document, stamp: str) -> Document:
    """A shard from before stamps is taken to belong where it lies."""
    return {"stamp": stamp} | metadata


def transform_manifest(header: Document, description: str, unit: str) -> Document:
    """For a folder in which an audit kept one threat beyond norms, from the header of any of its files."""
    ((name, settings),), data = header["threat"].items(), header["data"]
    limit = 1 if name in ("spatial", "composite") else next(iter(settings.values()), 8 / 255)
    threat = {"description": description, "limit": limit, "unit": unit, "tier": header["tier"]}
    shard = min(max(2**19 // int(np.prod(data["shape"])), 16), 128)
    if name == "universal":
        shard, threat["is_universal"] = data["samples"], True
    search = {"ensemble": "threats", "ensemble_sha256": "", "seed": header["seed"], "trajectories": False}
    return {key: header[key] for key in ("model", "data", "preprocessing")} | {
        "version": 4,
        "settings": search | {"norms": [name], "focus": None, "threats": {name: threat}},
        "budget": _NO_CAP,
        "layout": {"shard_samples": shard, "batch_rows": shard, "fast_copy": "original"},
        "environment": {},
        "notes": ["An earlier release stored these results with no cap on queries, and no labels or inputs."],
        "doubts": [],
        "reviewed": False,
        "check_passes": 0,
    }


def transform_shard(header: Document, old: Arrays, limit: float) -> tuple[Arrays, Arrays, Document]:
    """The inputs, the unit and its metadata, from one such file. Its classes are unknown, and so negative."""
    ((name, settings),), status = header["threat"].items(), old["status"]
    parameters = np.zeros((len(status), old["parameters"].shape[1]), np.float32)
    parameters[status == 1] = old["parameters"]
    sizes = np.abs(parameters[:, 2:3] if name == "patch" else parameters).astype(float)
    if name in ("spatial", "composite"):  # a share of the bounds, of which the last serves all the rest
        keys = ["degrees", "pixels"] if name == "spatial" else [*_COMPOSITE_PARTS, "order", "linf"]
        sizes /= np.take([settings.get(key) or np.inf for key in keys], range(sizes.shape[1]), mode="clip")
    strength = limit if name == "universal" else sizes.max(1).clip(0, limit)
    distance = np.select([status == 0, status == 1, status == 2], [0, strength, np.inf], np.nan)
    classes = {"label": np.full(len(status), -3), "predicted": np.where(status == 0, -4, -3)}
    unit = {"status": status, "distance": distance, "queries": old["queries"], "parameters": parameters}
    unit |= {"predicted": classes["predicted"], "solver": 0 * status, "detours": old["dead"].astype(np.int64)}
    totals = itemgetter("access", "tried", "broke", "seconds")
    stages = {stage["name"]: totals(stage) for stage in header["stages"]}
    metadata = {"budget": _NO_CAP, "solvers": [""], "overhead": {}, "stages": stages}
    return classes, unit, metadata | {"seconds": sum(stage["seconds"] for stage in header["stages"])}


def is_short_unit(names: Collection[str]) -> bool:
    """Whether these are the arrays of a unit from before the three that `unit_arrays` adds."""
    is_unit = {"status", "distance", "solver"} <= set(names)
    return is_unit and not {"backward", "stretched", "milestones"} <= set(names)


def unit_arrays(arrays: Arrays, budget: int) -> Arrays:
    """The distance at a milestone below the budget is unknown. From the budget on, it is the last."""
    queries = np.outer(10 ** np.arange(6), (10, 15, 20, 30, 50, 70)).ravel()
    milestones = np.where(queries < budget, np.nan, arrays["distance"][:, None]).astype(np.float32)
    counts = {name: np.zeros(len(milestones), np.int64) for name in ("backward", "stretched")}
    return {"milestones": milestones, **counts, **arrays}


def is_unrecorded_output(path: Path, command: str, has_record: bool) -> bool:
    """Whether the command is known to have written this, though its record of outputs does not name it.

    Releases up to 0.3 kept no record. `has_record` is whether the command has one in this folder by now.
    """
    if command == "export" or (command == "audit" and has_record):
        return False
    if path.suffix in (".svg", ".png", ".pdf"):
        return _is_rendered_chart(path)
    if command == "risk" and re.fullmatch(_IN_REPLACEABLE_FOLDER, path.name):
        return any((folder / ".advfrontier").is_file() for folder in path.parents[:2])
    if command == "risk" and path.suffix == ".npz":  # if its own report or its audit's lists it
        reports = [path.with_name("risk.json")]
        if path.parent.parent.name == "risks":
            reports += [path.parents[2] / name for name in ("report.json", "previous/report.json")]
        listed = rb'"files": \[[^]]*"%b"' % re.escape(path.name.encode(errors="replace"))
        return any(re.search(listed, _start(file)) for file in reports)
    signatures = _SIGNATURES.get(command, {}).items()
    return any(path.match(name) and re.match(start, _start(path), re.DOTALL) for name, start in signatures)


def tables_in_page(page: Path) -> dict[str, bytes]:
    """A page offers each table for download, just as it was written beside the figures."""
    links = re.findall(rb'download="([\w.-]+)" href="data:text/plain;base64,([\w+/]+=*)"', _start(page))
    return {name.decode(): base64.b64decode(content + b"==") for name, content in links}


def _is_rendered_chart(path: Path) -> bool:
    """The PNG and the PDF were made from the SVG, so a change to any of them shows."""
    svg = _start(path.with_suffix(".svg")).decode(errors="replace")
    if not re.match(r'<svg [^>]*class="marks"', svg):
        return False
    import vl_convert

    try:
        if path.suffix == ".pdf":  # the order of its fonts varies, and with it a few digits
            pdf = _start(path)
            return b"svg2pdf" in pdf and abs(len(pdf) - len(vl_convert.svg_to_pdf(svg))) < 16
        return _start(path.with_suffix(".png")) == vl_convert.svg_to_png(svg, scale=3)
    except ValueError:
        return False


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as stream:
        return stream.read(_MOST_OUTPUT_BYTES)
