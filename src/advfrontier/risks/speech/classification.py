"""The l2 race on recordings, read as a curve in signal-to-noise ratio, beside white noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from advfrontier.config.risk import Topic
from advfrontier.engine.evaluation import Request, run_evaluation
from advfrontier.engine.problem import open_problem
from advfrontier.metrics.statistics import median_measure, share
from advfrontier.risks.risk import Conditions
from advfrontier.risks.speech import SpeechSettings
from advfrontier.risks.speech.recordings import (
    Clips,
    as_recordings,
    clips_of,
    read_wave,
    snr_of,
    with_noise,
    write_wave,
)
from advfrontier.runs.findings import Finding, inconclusive, messages, warnings_in
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.risks import Measure, RiskResult, RiskTable, if_guessing
from advfrontier.runs.run import Run
from advfrontier.runs.store import Store
from advfrontier.runs.table import Status, read_clean_table

_CURVE = (0, 10, 20, 25, 30, 35, 40, 45, 50, 60, 70)
_CLEARLY_FAINTER = 3
"""In dB. Noise must beat the attack by this much, since 16 bits change the ratio of faint noise."""
_CONTROL = "with white noise"


@dataclass
class _Outcome:
    """Of one recording that is classified correctly."""

    snr: float
    """-inf if nothing was found, and inf if the search failed, so that it is never robust."""
    noise_fools: dict[float, bool]
    files: list[str] = field(default_factory=list)
    reloads: bool = True

    def is_success_at(self, level: float) -> bool:
        return self.reloads and level <= self.snr < math.inf


def measure(settings: SpeechSettings, conditions: Conditions) -> RiskResult:
    options = conditions.options
    reading = replace(options, bounds="-1,1") if options.bounds is None else options
    request = Request(
        settings.model,
        settings.data,
        "l2",
        settings.budget,
        seed=conditions.seed,
        samples=settings.samples,
        options=reading,
        extendable=False,
        reviewed=True,
    )
    with (
        Store(conditions.folder / "run").replacing() as run_path,
        Store(conditions.folder / "wav").replacing() as wav_path,
        open_problem(settings.model, settings.data, settings.samples, reading) as bare,
    ):
        problem = as_recordings(bare)
        clips = clips_of(problem, Path(settings.data).expanduser(), settings.rate, options)
        run_evaluation(replace(request, model=problem), RunFolder(run_path), conditions.deadline)
        conditions.check_time()
        run = Run(RunFolder(run_path))
        levels = sorted({*map(float, _CURVE), float(settings.snr)})
        outcomes = list(_outcomes(run, clips, levels, wav_path, conditions))
        problems = [
            Finding(check=f.check, message=f.message, next_step=f.next_step)
            for f in inconclusive(run.findings())
        ]
        notes = messages(warnings_in(run.findings()))
        if settings.is_gated:
            clean = read_clean_table(RunFolder(run_path), run.manifest)
            problems += if_guessing(clean.label, clean.predicted, run.manifest.model.classes)
    count, is_random = len(clips.names), clips.problem.classifier.is_random
    if silent_ends := sum(
        a - b > clips.rate / 100 for a, b in zip(clips.lengths, clips.sounding, strict=True)
    ):
        notes.append(f"{silent_ends} files end in digital silence. It was taken for padding, and left alone.")
    return RiskResult(
        measures=_measures(outcomes, count, settings.snr),
        tables=(_curve(outcomes, count, levels),),
        problems=(*problems, *_doubts(outcomes, is_random)),
        notes=tuple(notes),
        topics=(Topic.EVASION, Topic.GRADIENTS if clips.problem.classifier.has_gradients else Topic.QUERIES),
        files=("run/manifest.json", *(f"wav/{name}" for one in outcomes for name in one.files)),
    )


def _outcomes(
    run: Run, clips: Clips, levels: list[float], folder: Path, conditions: Conditions
) -> Iterator[_Outcome]:
    statuses, correct = run.column("l2", "status"), run.correct
    points = (point for shard in run.adversarial_shards("l2") for point in shard)
    for sample, point in enumerate(points):
        if not correct[sample]:
            continue
        conditions.check_time()
        generator = np.random.default_rng([conditions.seed, sample])
        sound = clips.clean(sample, clips.sounding[sample])
        noisy = clips.fooled_by(sample, [with_noise(sound, level, generator) for level in levels])
        noise_fools = dict(zip(levels, noisy.tolist(), strict=True))
        if statuses[sample] != Status.BROKEN:
            yield _Outcome(-math.inf if statuses[sample] == Status.UNBROKEN else math.inf, noise_fools)
            continue
        length, stem = clips.lengths[sample], f"{sample:04d}-{clips.names[sample]}"
        clean, changed = clips.clean(sample, length), clips.unpadded(point.astype(np.float32), length)
        snr = snr_of(clean, changed)
        control = clips.unpadded(clips.padded(with_noise(sound, snr, generator)), length)
        waves = {f"{stem}.clean.wav": clean, f"{stem}.adversarial.wav": changed, f"{stem}.noise.wav": control}
        for name, wave in waves.items():
            write_wave(folder / name, clips.rate, wave)
        reloaded = read_wave(folder / f"{stem}.adversarial.wav")[1]
        # One draw of a random model proves nothing, but the engine has verified these very values by many.
        reloads = np.array_equal(clips.padded(reloaded), point.ravel()) and (
            clips.problem.classifier.is_random or bool(clips.fooled_by(sample, [reloaded])[0])
        )
        yield _Outcome(snr, noise_fools, list(waves), reloads)


def _fooled(outcomes: list[_Outcome], level: float) -> tuple[int, int]:
    """Under the attack, where a failed search counts too, and under noise."""
    return sum(one.snr >= level for one in outcomes), sum(one.noise_fools[level] for one in outcomes)


def _measures(outcomes: list[_Outcome], count: int, snr: float) -> tuple[Measure, ...]:
    correct, (fooled, by_noise) = len(outcomes), _fooled(outcomes, snr)
    clean = Measure(name="clean_accuracy", description="correct as recorded", estimate=share(correct, count))
    if not correct:
        return (clean,)
    return (
        Measure(
            name="success_rate",
            description=f"correct recordings that a change at {snr:g} dB or better fools",
            estimate=share(sum(one.is_success_at(snr) for one in outcomes), correct),
            control=share(by_noise, correct),
            control_description=_CONTROL,
        ),
        Measure(
            name="robust_accuracy",
            description=f"recordings that stay correct at {snr:g} dB",
            estimate=share(correct - fooled, count),
            control=share(correct - by_noise, count),
            control_description=_CONTROL,
        ),
        clean,
        *median_measure("median_snr", "of the faintest change found, in dB", [one.snr for one in outcomes]),
    )


def _curve(outcomes: list[_Outcome], count: int, levels: list[float]) -> RiskTable:
    return RiskTable(
        title="Accuracy by signal-to-noise ratio",
        columns=("SNR in dB", "under attack", _CONTROL),
        rows=tuple(
            (level, *((len(outcomes) - fooled) / count for fooled in _fooled(outcomes, level)))
            for level in levels
        ),
        note="A higher ratio is a fainter change. The true curve under attack lies on or below this one.",
        is_curve=True,
    )


def _doubts(outcomes: list[_Outcome], is_random: bool) -> Iterator[Finding]:
    if not outcomes:
        yield Finding(
            check="unfinished",
            message="No recording is classified correctly, so there was nothing to attack.",
            next_step="Check the labels, the sampling rate and --size.",
        )
    if lost := sum(not one.reloads for one in outcomes):
        yield Finding(
            check="error",
            message=f"{lost} saved recordings no longer fool the model when they are reloaded.",
            next_step="Check that the model keeps no state between calls.",
        )
    outdone = sum(
        any(fools and level > one.snr + _CLEARLY_FAINTER for level, fools in one.noise_fools.items())
        for one in outcomes
    )
    if outdone and not is_random:
        yield Finding(
            check="control",
            message=f"White noise fooled the model more faintly than the attack on {outdone} recordings.",
            next_step="Raise --budget, or give a smooth version of the model as --surrogate.",
        )
