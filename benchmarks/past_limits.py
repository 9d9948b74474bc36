"""An input just past each stated limit, with its reader and the cause that the refusal must name."""

import gzip
import io
import json
import math
import os
import struct
import threading
import zipfile
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import torch
from PIL import Image
from scipy.io import wavfile
from torch import nn
from typer.main import get_command

import advfrontier as af
from advfrontier.cli.commands import app_for
from advfrontier.config.audit import read_configuration
from advfrontier.config.problem import Options
from advfrontier.config.quantities import parse_budget
from advfrontier.data.bounds import domain_spec
from advfrontier.data.opening import open_samples
from advfrontier.engine.ensembles.tiers import TIER_FILE
from advfrontier.engine.problem import open_problem
from advfrontier.errors import refusing
from advfrontier.metrics.allocation import SCORES_FILE
from advfrontier.metrics.attack_results import read_attackbench
from advfrontier.metrics.ranking import POOL_FILE
from advfrontier.models.loaders.torch_files import read_checkpoint
from advfrontier.models.loading import load_model
from advfrontier.risks import Conditions
from advfrontier.risks.llm import LlmSettings, trials
from advfrontier.risks.llm.targets import Endpoint
from advfrontier.risks.privacy.target import read_rows
from advfrontier.risks.text.classifiers import read_corpus, read_synonyms
from advfrontier.runs.certificates import SETTINGS_FILE
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.store import Record
from advfrontier.runs.verdict import read_review
from advfrontier.tasks.audit.baseline import read_baseline
from advfrontier.tasks.audit.opening import Memory
from advfrontier.tasks.certify.layers.extraction import extract
from advfrontier.tasks.certify.milp import check_fits_milp
from advfrontier.tasks.strategies.results import SWEEP
from advfrontier.tasks.train import datasets
from advfrontier.tasks.train.datasets import Source, read_mnist

MB, GB = 1 << 20, 1 << 30
Work = Callable[[Path], object]


class Case(NamedTuple):
    file: str
    write: Work
    read: Work
    cause: str


def sparse(size: int, start: bytes = b"") -> Work:
    """That many bytes follow the start, and take no room on the disk."""
    return lambda path: (path.write_bytes(start), os.truncate(path, len(start) + size))


def text(make: Callable[[], str]) -> Work:
    return lambda path: path.write_text(make())


def npy_header(shape: tuple[int, ...], fortran: bool = False) -> bytes:
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "|u1", "fortran_order": fortran, "shape": shape})
    return stream.getvalue()


def archive(claimed: int = 0, packing: int = zipfile.ZIP_DEFLATED, **members: bytes) -> Work:
    """Its directory says that each member unpacks to `claimed` bytes, as that of a bomb does."""

    def write(path: Path) -> None:
        with zipfile.ZipFile(path, "w", packing) as file:
            for name, start in members.items():
                file.writestr(f"{name}.npy", start + bytes(MB))
                file.filelist[-1].file_size = claimed or len(start) + MB

    return write


def tensors(**shapes: tuple[int, ...]) -> Work:
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "U8", "shape": shape, "data_offsets": [end, end := end + math.prod(shape)]}
    listing = json.dumps(header).encode()
    return sparse(end, struct.pack("<Q", len(listing)) + listing)


def idx_header(*shape: int) -> bytes:
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)


def gzip_bomb(start: bytes, size: int) -> Work:
    return lambda path: path.write_bytes(gzip.compress(start) + gzip.compress(bytes(MB)) * (size // MB + 1))


def picture(side: int, copies: int = 0) -> Work:
    def write(path: Path) -> None:
        Image.new("1", (side, side)).save(path)
        for copy in range(copies):
            path.with_name(f"{copy}.png").hardlink_to(path)

    return write


def long_recording(path: Path) -> None:
    wavfile.write(path, 8000, np.zeros(127 * MB, np.uint8))


def parquet(column: Callable[[], Any], groups: int) -> Work:
    def write(path: Path) -> None:
        table = pa.table({"label": column()})
        with pq.ParquetWriter(path, table.schema, compression="zstd", write_statistics=False) as writer:
            for _ in range(groups):
                writer.write_table(table)

    return write


def network(text: str) -> Work:
    metadata = {"advfrontier-network": text}
    return lambda path: safetensors.numpy.save_file({"a": np.zeros(1)}, path, metadata)


def read_data(data: object, then: Callable[..., object] = domain_spec, **options: Any) -> None:
    with open_samples(data, None, given := Options(**options)) as samples:
        samples.raw(range(1))
        then(samples, given)


def unlabelled(data: object, **options: Any) -> None:
    read_data(data, labels="model", **options)


def as_labels(path: Path) -> None:
    read_data(np.zeros((4, 2)), labels=path)


def as_schema(path: Path) -> None:
    unlabelled(np.zeros((4, 2)), schema=path)


def in_folder(path: Path) -> None:
    unlabelled(path.parent)


def as_model(path: Path) -> None:
    load_model(path, Options())


def as_result(path: Path) -> None:
    config = {"model": {"name": "a"}, "attack": {"threat_model": "l2"}}
    path.with_name("config.json").write_text(json.dumps(config))
    read_attackbench(path.parent)


def as_system_prompt(path: Path) -> None:
    trials.measure(LlmSettings(target="unused.py:chat", system_prompt=str(path)), Conditions(path.parent))


def repeated(*shape: int) -> np.ndarray:
    return np.broadcast_to(np.uint8(0), shape)


def certify(features: int, *layers: nn.Module) -> None:
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(2), nn.Flatten())
    with open_problem(model, torch.rand(2, 1, features), None, Options(labels="model")) as problem:
        check_fits_milp(extract(problem).network)


def command(line: str) -> Work:
    def run(path: Path) -> None:
        with refusing("The command line was refused", "Mend it."):
            get_command(app_for()).main([*line.split(), "--out", str(path)], standalone_mode=False)

    return run


class Endless(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        with suppress(OSError):
            while True:
                self.wfile.write(b" " * MB)


def endless_reply(path: Path) -> None:
    with HTTPServer(("127.0.0.1", 0), Endless) as server, refusing("There was no reply", "Mend it."):
        threading.Thread(target=server.handle_request, daemon=True).start()
        conditions = Conditions(path.parent)
        settings = LlmSettings(target=f"http://127.0.0.1:{server.server_port}/v1", max_reply_kb=16_384)
        Endpoint(settings, conditions).ask([], [], lambda name, arguments: "")


def given(read: Work, cause: str) -> Case:
    return Case("unused", lambda path: None, read, cause)


def too_large(file: str, megabytes: int, read: Work) -> Case:
    return Case(file, sparse(megabytes * MB + 1), read, f"limit of {megabytes} MB")


def alias_bomb() -> str:
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(14))


def hostile_yaml(noun: str, read: Work, most_bytes: int) -> dict[str, Case]:
    contents = {
        "alias bomb": (alias_bomb, "values, with aliases"),
        "alias of itself": (lambda: "a: &a [*a]", "16 levels"),
        "values": (lambda: "a: [" + "1," * (most_bytes // 2 - 4) + "]", "values, with aliases"),
        "nested brackets": (lambda: "[" * most_bytes, "16 levels|nesting depth"),
        "nested lists": (lambda: "- " * (most_bytes // 2), "16 levels"),
        "Python tag": (lambda: "label: !!python/object/apply:builtins.print [ran]", "the tag"),
    }
    return {
        f"{noun}: {name}": Case("a.yaml", text(make), read, cause) for name, (make, cause) in contents.items()
    }


_SIDE = 2**24 + 1
_HEADER_OF_4_GB = b"\x93NUMPY\x02\x00\xff\xff\xff\xff"
_DATA = {
    "npz: values in a sample": Case("a.npz", archive(GB, x=npy_header((9, _SIDE))), unlabelled, "16,777,216"),
    "npz: samples": Case("a.npz", archive(GB, x=npy_header((10**8 + 1, 1))), unlabelled, "100,000,000"),
    "npz: labels": Case(
        "a.npz", archive(3 * GB, x=npy_header((4, 2)), y=npy_header((4, GB // 2 + 1))), read_data, "2 GB"
    ),
    "npz: Fortran order": Case("a.npz", archive(3 * GB, x=npy_header((2049, MB), True)), unlabelled, "2 GB"),
    "npz: lying shape": Case("a.npz", archive(x=npy_header((10**9, 784))), unlabelled, "truncated"),
    "npz: header": Case("a.npz", archive(5 * GB, x=_HEADER_OF_4_GB), unlabelled, "10,000 bytes"),
    "npz: bzip2": Case(
        "a.npz", archive(0, zipfile.ZIP_BZIP2, x=npy_header((4, 2))), unlabelled, "compressed"
    ),
    "npy: values in a sample": Case("a.npy", sparse(_SIDE, npy_header((1, _SIDE))), unlabelled, "16,777,216"),
    "npy: header": Case("a.npy", sparse(5 * GB, _HEADER_OF_4_GB), unlabelled, "10,000 bytes"),
    "npy: labels": Case("a.npy", sparse(2 * GB + 1, npy_header((2 * GB + 1,))), as_labels, "2 GB"),
    "safetensors: values in a sample": Case("a.safetensors", tensors(x=(9, _SIDE)), unlabelled, "16,777,216"),
    "safetensors: size": Case("a.safetensors", tensors(x=(65537, MB)), unlabelled, "64 GB"),
    "safetensors: labels": Case("a.safetensors", tensors(x=(4, 2), y=(4, GB // 2 + 1)), read_data, "2 GB"),
    "IDX: size": Case("a-ubyte.gz", gzip_bomb(idx_header(65537, MB), GB), unlabelled, "past the limits"),
    "IDX: labels": Case("a-ubyte.gz", gzip_bomb(idx_header(2049, MB), 2 * GB), as_labels, "2 GB"),
    "data set: size": given(
        lambda path: unlabelled(torch.utils.data.Subset(repeated(9999, 2**24), range(9999))), "64 GB"
    ),
    "loader: size": given(
        lambda path: unlabelled(torch.utils.data.DataLoader(torch.zeros(1).expand(99_999, MB), 4)), "64 GB"
    ),
    "images: pixels": Case("a.png", picture(8945), in_folder, "80,000,000"),
    "images: values in a sample": Case("a.png", picture(8900, 99), in_folder, "16,777,216"),
    "images: --size": Case(
        "a.png", picture(8), lambda path: unlabelled(path.parent, size=99_999), "16,777,216"
    ),
    "images: size of a folder": Case("a.png", picture(4096, 4096), in_folder, "64 GB"),
    "images: depth": Case("a/b/c/d/a.png", picture(8), lambda path: unlabelled(path.parents[4]), "4 levels"),
    "recordings: size": too_large("a.wav", 128, in_folder),
    "recordings: values in a sample": Case("a.wav", long_recording, in_folder, "16,777,216"),
    "CSV: size": too_large("a.csv", 512, read_data),
    "CSV: values": Case("a.csv", text(lambda: "0,1,0,1\n" * (64 * MB - 1)), read_data, "200,000,000"),
    "CSV: one cell": Case("a.csv", text(lambda: "a" * (511 * MB)), read_data, "field limit"),
    "CSV: categories": Case(
        "a.csv", text(lambda: "a,label\n" + "".join(f"x{k},0\n" for k in range(1001))), read_data, "1,001"
    ),
    "CSV: values after encoding": Case(
        "a.csv",
        text(lambda: "a,label\n" + "".join(f"x{k},0\n" for k in range(1000)) * 201),
        read_data,
        "200,000,000",
    ),
    "CSV: columns": Case("a.csv", text(lambda: ("0," * 2**18 + "1\n") * 2), unlabelled, "262,144"),
    "Parquet: values": Case("a.parquet", parquet(lambda: pa.nulls(MB), 191), read_data, "200,000,000"),
    "Parquet: values in lists": Case(
        "a.parquet", parquet(lambda: pa.array([np.zeros(MB, bool)]), 191), read_data, "holds lists"
    ),
    "Parquet: unpacked size": Case(
        "a.parquet", parquet(lambda: pa.array(["a" * 64 * MB]), 33), read_data, "2 GB"
    ),
    "schema: features": given(lambda path: unlabelled(repeated(2, 2**18 + 1), schema={}), "262,144"),
    "schema: size": too_large("a.yaml", 8, as_schema),
    **hostile_yaml("schema", as_schema, 8 * MB),
    "texts: size": too_large("a.tsv", 512, read_corpus),
    "texts: one text": Case("a.tsv", text(lambda: "a" * 20_001 + "\t1"), read_corpus, "20,000"),
    "texts: nesting": Case("a.jsonl", text(lambda: "[" * (64 * MB)), read_corpus, "recursion"),
    "synonyms: size": too_large("a.txt", 512, read_synonyms),
    "synonyms: one group": Case("a.txt", text(lambda: "a," * 101), read_synonyms, "2 to 100"),
    "training: images": Case(
        "train-images-idx3-ubyte.gz",
        lambda path: (
            gzip_bomb(idx_header(3 * 10**6, 28, 28), GB)(path),
            path.with_name("train-labels-idx1-ubyte").touch(),
        ),
        lambda path: read_mnist(Source(path.parent), "mnist"),
        "2 GB",
    ),
    "training: ARFF": too_large("a.arff", 512, lambda path: datasets._read(path, "label", ())),
    "privacy: values": given(
        lambda path: unlabelled(repeated(1025, MB), then=lambda samples, _: read_rows(samples, None, None)),
        "1,073,741,824",
    ),
}
_MODELS = {
    "model: size": Case("a.onnx", sparse(64 * GB + 1), as_model, "64 GB"),
    "model: unpacked size": Case("a.pt", archive(65 * GB, data=b""), as_model, "64 GB"),
    "weights: size": Case("a.pt", sparse(64 * GB + 1), lambda path: read_checkpoint(path, False), "64 GB"),
    "network: architecture": Case("a.safetensors", network("[" + "0," * 8 * MB + "0]"), as_model, "1 MB"),
    "network: activations": Case(
        "a.safetensors",
        network('{"shape": [65536, 65536], "dense": [], "classes": 2}'),
        as_model,
        "16,777,216",
    ),
    "certify: features": given(lambda path: certify(2**16 + 1), "65,536"),
    "certify: values in a pass": given(lambda path: certify(2**16, *[nn.ReLU()] * 257), "16,777,216"),
    "certify: milp": given(lambda path: certify(10_001, nn.ReLU()), "20,000"),
}
_DOCUMENTS = {
    "audit: size": Case("a.yaml", sparse(64 * 1024 + 1), read_configuration, "64 KB"),
    **hostile_yaml("audit", read_configuration, 64 * 1024),
    "JSON: nesting": Case("a.json", text(lambda: "[" * (256 * MB)), POOL_FILE.read, "recursion"),
    "JSON: integer": Case("a.json", text(lambda: "9" * (256 * MB)), POOL_FILE.read, "limit"),
    "ensemble": too_large("a.json", 1, TIER_FILE.read),
    "pool": too_large("a.json", 256, POOL_FILE.read),
    "baseline": too_large("a.json", 256, read_baseline),
    "attack memory": too_large("a.json", 16, lambda path: Memory(path, "", {})),
    "AttackBench": too_large("info.json", 256, as_result),
    "manifest": too_large("manifest.json", 64, lambda path: af.load(path.parent)),
    "review": too_large("review.json", 1, lambda path: read_review(RunFolder(path.parent), 1)),
    "smoothing": too_large("a.json", 64, SETTINGS_FILE.read),
    "fitted scores": too_large("a.json", 64, SCORES_FILE.read),
    "sweep": too_large("a.json", 80, SWEEP.read),
    "shard: lying header": Case("a", sparse(GB, struct.pack("<Q", GB) + b"{"), Record.read, "damaged"),
    "system prompt": Case("a.txt", sparse(MB + 1), as_system_prompt, "1 MB"),
    "endpoint: endless reply": given(endless_reply, "max_reply_kb"),
}
_SETTINGS = {
    "--budget": given(lambda path: parse_budget("10001k"), "10,000,000"),
    "strategies --steps": given(command("strategies a b --steps 10001"), "10,000"),
    "strategies --samples": given(command("strategies a b --samples 5001"), "5,000"),
    "strategies --trials": given(command("strategies a b --trials 101"), "100"),
    "certify --draws": given(
        command("certify a b --method smoothing --sigma 1 --draws 1000000001"), "1,000,000,000"
    ),
}
CASES = _DATA | _MODELS | _DOCUMENTS | _SETTINGS
