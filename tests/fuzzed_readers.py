"""Each reader with a valid folder for it. It reads as far as a user's command would before any search."""

import gzip
import json
import shutil
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
import torch
from PIL import Image
from scipy.io import wavfile

import advfrontier as af
from advfrontier.config.audit import read_configuration
from advfrontier.config.documents import write_document
from advfrontier.config.problem import Options
from advfrontier.data.bounds import domain_spec
from advfrontier.data.labels import Classes
from advfrontier.data.opening import open_samples
from advfrontier.data.value_check import ValueCheck
from advfrontier.engine.ensembles.tiers import TIER_FILE
from advfrontier.metrics.allocation import SCORES_FILE
from advfrontier.metrics.attack_results import read_attack_results
from advfrontier.metrics.leaderboard import Board
from advfrontier.metrics.ranking import POOL_FILE
from advfrontier.metrics.strategies import TimedThreat
from advfrontier.models.loaders.torch_files import load_weights
from advfrontier.models.loading import load_model
from advfrontier.reporting import run_tables
from advfrontier.reporting.attackbench import write_attackbench
from advfrontier.reporting.export import as_json, run_table, smoothed_table
from advfrontier.risks import Conditions
from advfrontier.risks.llm import LlmSettings, targets
from advfrontier.risks.llm.replies import NoReplyError
from advfrontier.risks.text.classifiers import read_corpus, read_synonyms
from advfrontier.runs.certificates import SETTINGS_FILE, Smoothed
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import open_run
from advfrontier.runs.verdict import read_review, write_review
from advfrontier.tasks.audit.baseline import read_baseline
from advfrontier.tasks.audit.opening import Memory
from advfrontier.tasks.strategies.results import read_results
from advfrontier.tasks.train.datasets import Source, read_mnist

STORED = Path(__file__).parent / "stored"
X = np.random.default_rng(0).integers(0, 256, (4, 6, 5), dtype=np.uint8)
Y = np.array([0, 1, 2, 1])
TABLE = "size,colour,count,label\n12.5,red,3,spam\n0.25,blue,-1,ham\n7,red,12,ham\n"
SCHEMA = """\
label: label
classes: [ham, spam]
drop: []
default: {range: [-20, 20], scale: 2}
columns:
  colour: {categories: [red, blue], immutable: true}
  count: {range: [-5, 15], integer: true}
"""
AUDIT = """\
version: 1
model: {path: "net.py:build", mean: [0.5, 0.4, 0.4], std: 0.25}
data: {path: test.npz, samples: 100, expect_accuracy: 0.85, bounds: [0, 1]}
goal: {top_k: 2}
threats:
  linf: {eps: 8/255, sweep: [2/255, 4/255], attacks: [pgd], certify: crown}
  l0: 5
  spatial: {degrees: 10, pixels: 2}
  brightness: 0.1
attack: {tier: exhaustive, time_limit: 2h, budget: 4k, seed: 1}
defences: {jpeg: 50, median: {}}
gates: {min_robust_accuracy: 0.30, min_threat_accuracy: {linf: 0.40}, min_clean_accuracy: 80%}
drift: {baseline: baseline.json}
"""
CALL = {"id": "1", "function": {"name": "send", "arguments": '{"to": ["a", 1]}'}}
MESSAGE = {"content": [{"text": "Hello"}], "tool_calls": [CALL]}


@dataclass(frozen=True)
class Reader:
    fill: Callable[[Path], object]
    read: Callable[[Path], object]
    files: str = "**/*"
    """Which to damage."""
    is_result: bool = False
    """Whether `read` gives figures by name, of which damage may raise none above its true value, or 0."""
    forged: bool = False


def texts(**files):
    """`a_csv` is the file a.csv."""
    return lambda folder: [(folder / k.replace("_", ".")).write_text(text) for k, text in files.items()]


def copies(*parts):
    return lambda folder: [shutil.copytree(STORED / part, folder, dirs_exist_ok=True) for part in parts]


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def fill_idx(folder, images=X, prefixes=("t",)):
    for prefix in prefixes:
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images), mtime=0))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(Y), mtime=0))


def fill_images(folder):
    names = ["a.png", "b.jpg", "c.bmp", "d.tif"]
    for name, image in zip(names, X, strict=True):
        Image.fromarray(image).save(folder / name)
    (folder / "labels.csv").write_text("file,label\n" + "".join(f"{name},{name[0]}\n" for name in names))


def fill_recordings(folder):
    wavfile.write(folder / "0_a.wav", 8000, X.ravel().astype(np.int16))
    wavfile.write(folder / "1_a.wav", 8000, X[0].ravel() / np.float32(255))


def saved_table(name, how, **options):
    frame = pd.DataFrame({"a": Y / 2, "b": list("abab"), "label": Y})
    return Reader(lambda folder: getattr(frame, how)(folder / name, **options), samples_in(name))


def samples_in(name, **options):
    def read(folder):
        given = Options(**{option: folder / file for option, file in options.items()})
        with open_samples(folder / name, None, given) as samples:
            features = samples.columns.features if samples.columns else ()
            check = ValueCheck(domain_spec(samples, given)[0], samples.shape, features)
            classes = Classes.of(samples.labels, samples.schema.class_indices if samples.schema else {}, ())
            samples.check_and_hash(check, classes.indices(samples.labels))

    return read


def fill_inconclusive_run(folder):
    """Its review is written anew, and alone makes it inconclusive."""
    copies("v3/rounded")(folder)
    review = read_review(RunFolder(folder), 100)["l2"]
    fired = review.indicators["more-steps"].model_copy(update={"value": 0.5})
    write_review(RunFolder(folder), "l2", review.model_copy(update={"indicators": {"more-steps": fired}}))


def figures_of_run(folder):
    result, run = af.load(folder), open_run(folder)
    json.dumps([as_json(run_table(run)), result.warnings, result.overhead, run_tables.setting(run.manifest)])
    figures = {"trusted": result.verdict == "trusted", "clean": result.clean_accuracy}
    for norm in result.norms:
        figures |= {f"{norm} {k}": size for k, size in enumerate(run.robust_distances(norm))}
        figures |= {f"{norm} proved {k}": size for k, size in enumerate(result.certified(norm))}
    return figures


def read_whole_run(folder):
    figures_of_run(folder)
    run = open_run(folder)
    run_tables.by_norm(run)
    for norm in run.norms:
        run.by_queries(norm), list(run.adversarial_shards(norm)), run.points(norm, [0]), run.inputs([0])
    af.rank(folder).to_dict()


def figures_of_smoothing(folder):
    rows = json.loads(as_json(smoothed_table(Smoothed.read(RunFolder(folder)))))
    return {f"{row['sample']} l2": row["certified"] or 0 for row in rows if row["norm"] == "l2"}


def rewritten(source, name, read):
    return lambda folder: write_document(folder / name, read(STORED / source / name))


def fill_smoothing(folder):
    copies("certified-v1")(folder)
    rewritten("certified-v1", "smoothing/settings.json", SETTINGS_FILE.read)(folder)


def fill_attackbench(folder):
    write_attackbench(Board(read_attack_results([STORED / "v1/bench"])), folder, "tiny")


def read_transform(folder):
    return open_run(folder).findings()


def read_board(folder):
    json.dumps(Board(read_attack_results([folder])).as_json(), allow_nan=False)


def read_sweeps(folder):
    for outcome in read_results(folder).outcomes:
        outcome.trials[0].budgets(TimedThreat("l2", 0.5))


def read_scores(folder):
    scores = SCORES_FILE.read(folder / "scores.json")
    return [scores.means(norm, False) for norm in scores.norms]


def read_reply(folder):
    class Replayed(targets.Endpoint):
        def _post(self, request):
            return 200, b"".join(map(Path.read_bytes, folder.iterdir())), ""

    target = Replayed(LlmSettings(target="http://127.0.0.1/v1"), Conditions(folder))
    try:
        reply = target.ask([], [], None)
    except NoReplyError as error:
        raise af.InputError(str(error)) from error
    "".join([reply.text, *(text for call in reply.calls for text in (call.name, call.id))]).encode()


def unchanged(read):
    """For files in which a change in either direction can favour a model."""
    return lambda folder: {read(folder).model_dump_json(): 1}


READERS = {
    "npz": Reader(lambda folder: np.savez_compressed(folder / "a.npz", x=X / 255, y=Y), samples_in("a.npz")),
    "npy": Reader(
        lambda folder: (np.save(folder / "x.npy", X), np.save(folder / "y.npy", Y)),
        samples_in("x.npy", labels="y.npy"),
    ),
    "safetensors": Reader(
        lambda folder: safetensors.numpy.save_file({"x": X, "y": Y}, folder / "a.safetensors"),
        samples_in("a.safetensors"),
    ),
    "idx": Reader(fill_idx, samples_in("t-images-idx3-ubyte.gz")),
    "mnist": Reader(
        partial(fill_idx, images=np.zeros((4, 28, 28)), prefixes=("train", "t10k")),
        lambda folder: read_mnist(Source(folder), "mnist"),
    ),
    "csv": Reader(texts(a_csv=TABLE), samples_in("a.csv")),
    "packed csv": saved_table("a.csv.gz", "to_csv", compression={"method": "gzip", "mtime": 0}),
    "json lines": saved_table("a.jsonl", "to_json", orient="records", lines=True),
    "parquet": saved_table("a.parquet", "to_parquet"),
    "feather": saved_table("a.feather", "to_feather"),
    "workbook": saved_table("a.xlsx", "to_excel"),
    "schema": Reader(texts(a_csv=TABLE, a_yaml=SCHEMA), samples_in("a.csv", schema="a.yaml"), "*.yaml"),
    "images": Reader(fill_images, samples_in("")),
    "recordings": Reader(fill_recordings, samples_in("")),
    "texts": Reader(
        texts(
            a_csv='text,label\n"Good, or so",1\nDull,0\n',
            a_tsv="Good\t1\nDull\t0\n",
            a_jsonl='{"text": "Good", "label": 1}\n{"text": "Dull", "label": 0}\n',
        ),
        lambda folder: ["".join(read_corpus(file)[1]).encode() for file in sorted(folder.iterdir())],
    ),
    "synonyms": Reader(
        texts(a_txt="film, movie\nbad\tpoor\n"), lambda folder: read_synonyms(folder / "a.txt")
    ),
    "audit": Reader(
        texts(a_yaml=AUDIT), lambda folder: read_configuration(folder / "a.yaml").plan.threats.budgets()
    ),
    "ensemble": Reader(copies("v1/fit"), lambda folder: TIER_FILE.read(folder / "ensemble.json"), "ens*"),
    "scores": Reader(copies("v1/fit"), read_scores, "scores*"),
    "pool": Reader(
        lambda folder: shutil.copy(STORED / "v1/pool.json", folder),
        lambda folder: af.rank(STORED / "v1/paper", pool=folder / "pool.json").to_dict(),
    ),
    "new pool": Reader(
        rewritten("v1", "pool.json", POOL_FILE.read),
        unchanged(lambda folder: POOL_FILE.read(folder / "pool.json")),
        is_result=True,
    ),
    "baseline": Reader(copies("audit-1/out"), lambda folder: read_baseline(folder).flags("union"), "base*"),
    "new baseline": Reader(
        rewritten("audit-1/out", "baseline.json", read_baseline), unchanged(read_baseline), is_result=True
    ),
    "memory": Reader(
        lambda folder: shutil.copy(STORED / "audit-1/memory.json", folder),
        lambda folder: Memory(folder / "memory.json", "threshold", {"linf": "0.15"}).promise("linf", "race"),
    ),
    "inconclusive run": Reader(fill_inconclusive_run, figures_of_run, is_result=True),
    "certified run": Reader(copies("v1/race", "certified-v1"), figures_of_run, "[cs][eh]*/*", is_result=True),
    "smoothing": Reader(fill_smoothing, figures_of_smoothing, "smoothing/*", is_result=True),
    "old smoothing": Reader(copies("certified-v1"), figures_of_smoothing, "smoothing/*.json"),
    "manifest": Reader(copies("v2/table"), read_whole_run, "*.json"),
    "old review": Reader(copies("v3/rounded"), read_whole_run, "review.json"),
    "forged run": Reader(copies("v3/rounded"), read_whole_run, "shards/*", forged=True),
    "forged certificates": Reader(
        copies("v1/race", "certified-v1"),
        lambda folder: (figures_of_run(folder), figures_of_smoothing(folder)),
        "*/*.[lv][2o][.t]*safetensors",
        forged=True,
    ),
    "sweep": Reader(copies("sweep-1"), read_sweeps),
    "forged sweep": Reader(copies("sweep-1"), read_sweeps, "**/*.safetensors", forged=True),
    "transform": Reader(copies("transform-1"), read_transform),
    "forged transform": Reader(copies("transform-1"), read_transform, forged=True),
    "benchmark": Reader(copies("v1/bench"), read_board, "**/*.json"),
    "attackbench": Reader(fill_attackbench, read_board, "**/1/*.json"),
    "network": Reader(
        lambda folder: shutil.copy(STORED / "network-2.safetensors", folder),
        lambda folder: load_model(folder / "network-2.safetensors", Options()),
    ),
    "weights": Reader(
        lambda folder: torch.save({"net": {"weight": torch.eye(2), "bias": torch.ones(2)}}, folder / "a.pt"),
        lambda folder: load_weights(torch.nn.Linear(2, 2), Options(weights=folder / "a.pt")),
    ),
    "reply": Reader(texts(reply_json=json.dumps({"choices": [{"message": MESSAGE}]})), read_reply),
}
