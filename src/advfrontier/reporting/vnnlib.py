"""A run's undecided samples as VNN-LIB 1.0 properties (https://www.vnnlib.org), with a list of instances.

A property describes a counterexample, so `unsat` proves the sample robust. Whatever the format cannot say
exactly is widened, which keeps that true. The syntax is what both alpha-beta-CROWN and Marabou read: plain
decimals, comments on lines of their own, bounds on the inputs, and one disjunction of conjunctions.
"""

import csv
import io
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from advfrontier.config.quantities import Radius, parse_numbers
from advfrontier.errors import InputError, first_few, needed, refusing
from advfrontier.metrics.band import Band
from advfrontier.metrics.curves import ON_THE_BALL, Floats
from advfrontier.reporting.table import inert
from advfrontier.runs.certificates import EXACT_TREES
from advfrontier.runs.findings import Finding, warning
from advfrontier.runs.manifest import DataMetadata, GoalSpec, Manifest, spread
from advfrontier.runs.outputs import Outputs
from advfrontier.runs.run import Run
from advfrontier.runs.table import NO_CLASS, as_float32

INSTANCES = "instances.csv"
_SIX_DIGITS = 6e-6
"""The relative error of a number that the manifest gives in six digits, with float32's own on top."""
_MOST_DISJUNCTS = 1000
_COMPARED_SAMPLES, _AGREEMENT = 32, 1e-3
_LEAST_PROBABILITY = 1e-30
_NORMALISED = re.compile(r"subtracted (.+) and divided by (.+)")
_OUTPUT = re.compile(r"The model's output was read as (.+?)(?: above (\S+?))?(, from output .*)?\.", re.S)
_AXES = {"moved the channels last": (1, 2, 0), "moved the channels first": (2, 0, 1)}


@dataclass(frozen=True)
class Network:
    """What lies between the stored inputs and the network that a verifier reads, and how that decides."""

    shape: tuple[int, ...]
    outputs: int
    normalisation: tuple[Floats, Floats] | None
    axes: tuple[int, ...] | None
    threshold: float | None
    """Above this, the last output means class 1."""
    is_probability: bool
    """Whether the threshold is one."""

    @classmethod
    def of(cls, manifest: Manifest, is_checked: bool) -> Self:
        """A manifest has these steps in words alone. `is_checked` says that an ONNX file will be compared."""
        _check_is_a_network(manifest)
        shape, steps = manifest.data.shape, manifest.preprocessing
        read = next(filter(None, map(_OUTPUT.fullmatch, (*manifest.facts, *manifest.notes))), None)
        kind, threshold, key = read.groups() if read else ("logits", None, None)
        if not is_checked and key:
            raise InputError(
                "The model has named or several outputs, and a verifier reads one. Give --model, with an "
                "ONNX file whose only output is the scores."
            )
        if not is_checked and any(step.startswith("the model's own normalisation") for step in steps):
            raise InputError(
                "The model came with a normalisation, which a verifier needs too. Give --model, with an ONNX "
                "file that takes images in 0..1 and normalises them itself."
            )
        if threshold and kind.startswith("logits"):
            raise InputError(
                "A --threshold on two logits bounds their difference, which alpha-beta-CROWN cannot read. "
                "Evaluate a model that returns the difference as its one logit."
            )
        normalisation = None
        if given := next(filter(None, map(_NORMALISED.fullmatch, steps)), None):
            if "..." in given[0]:
                raise InputError(
                    "The run keeps only the first four values of --mean and --std, so the network's inputs "
                    "are not known. Make the normalisation a part of the model, and evaluate that."
                )
            mean, std = (spread(parse_numbers(text, "mean"), shape, "mean") for text in given.groups())
            normalisation = mean, std
        return cls(
            shape,
            outputs=1 if kind.startswith("one ") else manifest.model.classes,
            normalisation=normalisation,
            axes=next((_AXES[step] for step in steps if step in _AXES), None),
            threshold=float(threshold) if threshold else None,
            is_probability="probabilit" in kind,
        )

    def inputs(self, values: Floats, side: int = 0) -> Floats:
        """One flat sample as the network takes it. A `side` of -1 or 1 errs only downwards or upwards."""
        if self.normalisation:
            mean, std = self.normalisation
            values = (values - mean + side * _SIX_DIGITS * (np.abs(values - mean) + np.abs(mean))) / std
        return values.reshape(self.shape).transpose(self.axes or range(len(self.shape)))

    def agrees(self, scores: Floats, logits: Floats) -> bool:
        """Whether these outputs are the ones from which the run got these logits."""
        pairs = [(scores, logits)]
        if self.threshold is None and scores.min() >= 0:
            least = math.log(_LEAST_PROBABILITY)
            pairs.append((np.log(scores.clip(_LEAST_PROBABILITY)), logits.clip(least)))
        elif self.threshold is not None and self.is_probability:
            odds = logits[:, 1] + math.log(self.threshold / (1 - self.threshold))
            pairs = [(scores[:, -1], (1 + np.tanh(odds / 2)) / 2)]
        elif self.threshold is not None:
            pairs = [(scores[:, -1], logits[:, 1] + self.threshold)]
        return any(np.abs(own - stored).max() <= _AGREEMENT * np.abs(stored).max() for own, stored in pairs)


def _check_is_a_network(manifest: Manifest) -> None:
    model, domain = manifest.model, manifest.data.domain
    wrappers = [step for step in manifest.preprocessing if step.startswith(("defended by", "abstains where"))]
    if wrappers:
        raise InputError(
            f"The run's model is wrapped ({wrappers[0]}), and a verifier would read it bare. Make that a "
            "part of the ONNX file, and evaluate the file."
        )
    if model.draws > 1:
        raise InputError("The model is random, which VNN-LIB cannot say. Use `certify --method smoothing`.")
    if manifest.settings.ensemble == EXACT_TREES:
        raise InputError(
            "The model is a tree ensemble, and VNN-LIB is for networks. Its search proves its own bounds, so "
            "raise --budget to decide more samples."
        )
    if model.signature and set(model.signature) <= {0, 1}:  # a label becomes one-hot logits
        raise InputError("The model gives labels alone, and a verifier needs scores. Make it return them.")
    if domain.derived or domain.missing:
        raise InputError(
            "VNN-LIB's box cannot hold derived columns or missing values. Fill them in or compute them "
            "inside the model, and evaluate that."
        )
    if manifest.columns and manifest.columns.verbatim:
        names = first_few(list(manifest.columns.verbatim))
        raise InputError(f"The model takes {names} as given, and VNN-LIB has only numbers. Leave them out.")


def undecided(run: Run, eps: float) -> NDArray[np.int64]:
    """The correct samples that are neither broken nor certified at this radius in linf."""
    is_broken = run.column("linf", "distance") <= eps * ON_THE_BALL
    return np.flatnonzero(run.correct & ~is_broken & ~Band.of_run(run, "linf").certified(eps))


def box(raw: NDArray[Any], eps: float, data: DataMetadata) -> tuple[Floats, Floats]:
    """The least and the largest value of each feature of one stored sample, within this radius in linf."""
    domain = data.domain
    low, high, scale = (spread(one, data.shape, "domain") for one in (domain.low, domain.high, domain.scale))
    reach = np.tile(eps * scale, (2, 1))
    for feature, *costs in domain.costs:
        reach[:, feature] /= costs
    whole = [*domain.integer, *itertools.chain(*domain.one_hot)]
    reach[:, whole] = np.floor(reach[:, whole] * ON_THE_BALL)
    if domain.eight_bit:  # a distance counts levels, and each level has been rounded to float32
        reach += 2 * np.spacing(np.maximum(np.abs(low), np.abs(high)).astype(np.float32))
    rise, fall = reach
    rise[[*domain.immutable, *domain.falling]] = fall[[*domain.immutable, *domain.rising]] = 0
    # The search starts from the float32 value, and a float64 model gets the value as it was given.
    rounded = as_float32(raw).ravel().astype(float)
    exact = raw.ravel() if raw.dtype == np.float64 else rounded
    least, most = np.minimum(rounded, exact), np.maximum(rounded, exact)
    return np.minimum(np.maximum(least - fall, low), least), np.maximum(np.minimum(most + rise, high), most)


def _outwards(values: Floats, side: int) -> list[str]:
    """Rounded to float32, so that a verifier that works in that precision does not round them inwards."""
    with np.errstate(over="ignore"):
        near = values.ravel().astype(np.float32)
        beyond = np.nextafter(near, np.float32(side * np.inf))
    rounded = np.where(side * (near - values.ravel()) < 0, beyond, near)
    if not np.isfinite(rounded).all():
        raise InputError("The box reaches beyond the range of float32. Give a smaller --eps.")
    return [_decimal(value) for value in rounded.tolist()]


def _decimal(value: float) -> str:
    return np.format_float_positional(value + 0.0, trim="0")  # adding 0 takes the sign off -0.0


def _successes(network: Network, goal: GoalSpec, label: int, target: int | None) -> list[list[str]]:
    """The attack succeeds where all the comparisons of one list hold. A tie counts."""
    if network.threshold is not None:
        side = -1 if label == 0 else 1
        (edge,) = _outwards(np.array(network.threshold + side * _SIX_DIGITS * abs(network.threshold)), side)
        return [[f"({'>=' if label == 0 else '<='} Y_{network.outputs - 1} {edge})"]]
    if target is not None:
        return [[f"(>= Y_{target} Y_{other})" for other in range(network.outputs) if other != target]]
    guards = [label] if goal.abstain_class is None else [label, goal.abstain_class]
    rivals = [other for other in range(network.outputs) if other not in guards]
    if not rivals:
        raise InputError(
            "The model can only answer with the label or abstain, so there is nothing to verify."
        )
    if goal.top_k > 1 and (count := math.comb(len(rivals), goal.top_k)) > _MOST_DISJUNCTS:
        raise InputError(
            f"--top-k {goal.top_k} of {network.outputs} classes takes {count:,} cases in VNN-LIB, and the "
            f"limit is {_MOST_DISJUNCTS:,}. Export a run without --top-k, whose proofs hold for it too."
        )
    return [
        [f"(>= Y_{rival} Y_{guard})" for rival in ahead for guard in guards]
        for ahead in itertools.combinations(rivals, goal.top_k)
    ]


def properties(run: Run, network: Network, samples: NDArray[np.int64], eps: float) -> Iterator[str]:
    """The text of each sample's file. The samples must be in order."""
    data = run.manifest.data
    declarations = [f"(declare-const X_{k} Real)" for k in range(math.prod(data.shape))]
    declarations += ["", *(f"(declare-const Y_{k} Real)" for k in range(network.outputs))]
    for _, group in itertools.groupby(samples, lambda sample: sample // run.manifest.layout.shard_samples):
        stored = run.gathered(None, own := np.array(list(group)))
        for place, sample in enumerate(own):
            label = int(stored["label"][place])
            target = int(stored["target"][place]) if data.goal.target else None
            edges = zip(box(stored["x"][place], eps, data), (-1, 1), strict=True)
            lows, highs = (_outwards(network.inputs(edge, side), side) for edge, side in edges)
            lines = [
                f"; Sample {sample}, row {run.rows[sample]} of the data, label {label}, linf eps {eps!r}.",
                "; This describes a counterexample, so unsat means that the sample is robust.",
                "",
                *declarations,
                "",
            ]
            for k, (low, high) in enumerate(zip(lows, highs, strict=True)):
                lines += [f"(assert (<= X_{k} {high}))", f"(assert (>= X_{k} {low}))"]
            lines.append("")
            if len(cases := _successes(network, data.goal, label, target)) == 1:
                lines += [f"(assert {comparison})" for comparison in cases[0]]
            else:
                lines += ["(assert (or", *(f"    (and {' '.join(case)})" for case in cases), "))"]
            yield "\n".join(lines) + "\n"


def _check_onnx(file: Path, run: Run, network: Network) -> None:
    """The file must give the run's stored outputs, from the inputs as the properties have them."""
    if not file.is_file():
        raise InputError(f"The model file {file} does not exist. Check the path.")
    runtime = needed("onnxruntime", "--model", "'advfrontier[onnx]'")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    with refusing(f"{file} cannot be read as ONNX", "Verifiers read no other format, so export it to that."):
        session = runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    entries, exits = session.get_inputs(), session.get_outputs()
    if (len(entries), len(exits)) != (1, 1):
        raise InputError(
            f"{file} has {len(entries)} inputs and {len(exits)} outputs. Export it with one of each: the "
            "sample and the scores."
        )
    if not len(samples := np.flatnonzero(run.correct)[:_COMPARED_SAMPLES]):
        return
    if "logits" not in (stored := run.gathered(None, samples)):
        raise InputError("This run has stored no outputs to compare --model with. Run its evaluation again.")
    (entry,), rows = entries, []
    declared = [size if isinstance(size, int) and size > 0 else None for size in entry.shape]
    dtype = {"tensor(double)": np.float64, "tensor(float16)": np.float16}.get(entry.type, np.float32)
    fix = "Export the run's model with a batch size of 1, or a free one."
    with refusing(f"{file} does not take one of the run's samples and give {network.outputs} scores", fix):
        for raw in stored["x"]:
            given = network.inputs(
                (raw if raw.dtype == np.float64 else as_float32(raw)).ravel().astype(float)
            )
            shape = declared[1:] if declared[1:] and None not in declared[1:] else given.shape
            (scores,) = session.run(None, {entry.name: given.reshape([1, *shape]).astype(dtype)})
            rows.append(np.asarray(scores, float).reshape(network.outputs))
    if not network.agrees(np.array(rows), stored["logits"].astype(float)):
        raise InputError(
            f"{file} does not give the run's outputs on the run's samples, so a proof would be of another "
            "model. Give the model that was evaluated, without what --mean and --std did for it."
        )


def _listed_model(name: str, file: Path | None, folder: Path) -> str:
    """Verifiers take the paths in the list from its own folder."""
    if file is None:
        stem = re.sub(r"[^\w.-]", "_", name.removesuffix(".onnx"), flags=re.ASCII)
        return f"{stem.lstrip('.-')[:100] or 'model'}.onnx"
    real = file.parent.resolve() / file.name
    path = Path(os.path.relpath(real, folder.resolve()) if real.drive == folder.resolve().drive else real)
    return path.as_posix() if inert(str(path)) == str(path) else f"./{path.as_posix()}"


def _warnings(run: Run) -> Iterator[Finding]:
    domain, goal = run.manifest.data.domain, run.manifest.data.goal
    relaxed = {
        "whole numbers": domain.integer,
        "categories": domain.one_hot,
        "relations": domain.relations,
        "8-bit levels": domain.eight_bit,
        "abstention below a probability": goal.abstain_below,
    }
    if names := [name for name, present in relaxed.items() if present]:
        yield warning(
            f"The properties leave out {', '.join(names)}. So `unsat` still proves a sample robust, but a "
            "counterexample may be no valid attack."
        )
    if unread := int(np.sum(run.clean.label == NO_CLASS)):
        yield warning(f"{unread:,} samples are not in this folder yet, and have no property. Finish the run.")


def write_vnnlib(
    run: Run, radii: Sequence[Radius], folder: Path, model: Path | None, seconds: float
) -> tuple[list[str], list[Finding]]:
    """A property for each undecided sample and radius, and their list, in place of an earlier export's.

    Returns what to tell the user, and the warnings.
    """
    network = Network.of(run.manifest, is_checked=model is not None)
    if model:
        _check_onnx(model, run, network)
    texts = {radius.value: radius.text for radius in radii}
    samples = {eps: undecided(run, eps) for eps in texts}
    names = {eps: [f"vnnlib/sample_{k:06d}_eps_{eps!r}.vnnlib" for k in own] for eps, own in samples.items()}
    every = list(itertools.chain(*names.values()))
    outputs = Outputs(folder, "export", job="vnnlib")
    outputs.check(INSTANCES, *every)
    for eps, own in samples.items():  # a goal or a radius that is refused leaves the earlier export whole
        next(properties(run, network, own[:1], eps), None)
    outputs.remove(INSTANCES)  # so that an interrupted export lists no file of another run
    outputs.prune(keep=set(every))
    for eps, own in samples.items():
        for name, text in zip(names[eps], properties(run, network, own, eps), strict=True):
            outputs.write(name, text.encode())
    listed, table = _listed_model(run.manifest.model.name, model, folder), io.StringIO()
    timeout = np.format_float_positional(seconds, trim="-")
    csv.writer(table, lineterminator="\n").writerows((listed, name, timeout) for name in every)
    outputs.write(INSTANCES, table.getvalue().encode(errors="surrogateescape"))

    total, findings = run.manifest.data.samples, list(_warnings(run))
    lines = [
        f"linf {texts[eps]}: {len(own):,} of {total:,} samples are undecided." for eps, own in samples.items()
    ]
    if not every:
        return [*lines, f"There is nothing to verify, so {folder / INSTANCES} is empty."], findings
    lines.append(f"{folder / INSTANCES} lists their properties. `unsat` means that a sample is robust.")
    if network.normalisation:
        lines.append("The bounds are normalised by the run's --mean and --std, so the network must not be.")
    if model is None:
        unchecked = (
            f"The list names the model {listed}. Put its ONNX file there, in {folder}, or give --model FILE, "
            "which also checks that the file is the run's model."
        )
        findings.append(warning(unchecked))
    return lines, findings
