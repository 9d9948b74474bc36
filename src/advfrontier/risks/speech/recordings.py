"""Recordings: 16-bit waveforms in -1..1, their padding, their domain, and signal-to-noise ratios."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.io import wavfile
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.data.media import files_and_labels, read_recording
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError
from advfrontier.files import replacing
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.threats.domain import Box, Domain
from advfrontier.threats.goal import Goal, is_success

Wave = NDArray[np.float32]

LEVELS = 32768
HIGHEST = (LEVELS - 1) / LEVELS

_MOST_CHANNELS = 8
_RULE = "Every change is in 16 bits, and leaves the zeros at the end of a recording alone."


def in_16_bits(wave: NDArray[np.floating]) -> Wave:
    return np.asarray((np.rint(wave * LEVELS) / LEVELS).clip(-1, HIGHEST), np.float32)


def read_wave(file: Path) -> tuple[int, Wave]:
    rate, wave = read_recording(file)
    return rate, wave.T


def save_wave(file: Path, rate: int, wave: Wave) -> Wave:
    """Writes a 16-bit file, and returns what is read back from it."""
    with replacing(file) as stream:
        wavfile.write(stream, rate, (in_16_bits(wave).T * LEVELS).astype(np.int16))
    return read_wave(file)[1]


def snr_of(clean: Wave, changed: Wave) -> float:
    """In dB. Silence that both share adds to neither energy."""
    change = float(np.linalg.norm(changed.astype(float) - clean))
    return 20 * math.log10(np.linalg.norm(clean.astype(float)) / change) if change else math.inf


def length_at(snr: float, clean: Wave) -> float:
    """The l2 length of a change with this ratio."""
    return float(np.linalg.norm(clean.astype(float)) * 10 ** (-snr / 20))


def with_noise(clean: Wave, snr: float, generator: np.random.Generator) -> Wave:
    """White noise, as a 16-bit file holds it."""
    noise = generator.standard_normal(clean.shape)
    return in_16_bits(clean + noise * (length_at(snr, clean) / np.linalg.norm(noise)))


@dataclass(frozen=True)
class Clips:
    problem: Problem
    rate: int
    names: list[str]
    lengths: list[int]
    """As recorded, unless the model takes less."""
    sounding: list[int]
    """Up to the last value that is not 0."""

    def unpadded(self, flat: Wave, length: int) -> Wave:
        return flat.reshape(-1, max(self.problem.samples.shape))[:, :length]

    def clean(self, sample: int, length: int) -> Wave:
        return self.unpadded(self.problem.samples.flat(range(sample, sample + 1)), length)

    def padded(self, wave: Wave) -> Wave:
        missing = max(self.problem.samples.shape) - wave.shape[-1]
        return np.pad(np.atleast_2d(wave), [(0, 0), (0, missing)]).ravel()

    def fooled_by(self, sample: int, waves: list[Wave]) -> NDArray[np.bool_]:
        """By the user's own unmodified model."""
        problem, rows = self.problem, [sample] * len(waves)
        points = torch.from_numpy(np.stack(list(map(self.padded, waves))))
        logits = problem.classifier.true_logits(points.to(problem.classifier.model.device), 16).cpu()
        targets = None if problem.targets is None else torch.from_numpy(problem.targets[rows, None])
        goal = Goal(problem.data.goal, torch.from_numpy(problem.labels[rows, None]), targets)
        return (is_success(goal.view(logits), goal.defended).view(-1) & logits.isfinite().all(1)).numpy()


def clips_of(problem: Problem, data: Path, rate: int | None, options: Options) -> Clips:
    count, width = len(problem.samples), max(problem.samples.shape)
    sounding = []
    for sample in range(count):
        moments = np.flatnonzero(problem.samples.flat(range(sample, sample + 1)).reshape(-1, width).any(0))
        if not len(moments):
            raise InputError(f"Sample {sample} is silent, and has no signal-to-noise ratio. Remove it.")
        sounding.append(int(moments[-1]) + 1)
    if problem.samples.bounds != (-1, 1):  # only a folder of recordings says so of itself
        if rate is None:
            raise InputError(f"{data} does not say its sampling rate. Give it in Hz, as in --rate 16000.")
        return Clips(problem, rate, ["sample"] * count, sounding, sounding)
    listed = files_and_labels(data, options)[0]
    files = listed[:count] if problem.samples.rows is None else [listed[row] for row in problem.samples.rows]
    rates, lengths = zip(*((own, wave.shape[-1]) for own, wave in map(read_wave, files)), strict=True)
    if rate not in (None, rates[0]):
        raise InputError(f"The recordings are at {rates[0]} Hz, not {rate}, and stay so. Leave out --rate.")
    names = [file.stem[:60] for file in files]
    return Clips(problem, rates[0], names, [min(length, width) for length in lengths], sounding)


@dataclass
class RecordingDomain(Domain):
    """The padding of a sample is the exact zeros at its end."""

    channels: int
    is_discrete: bool = True

    def sounding(self, clean: Tensor) -> Tensor:
        """1 up to each row's last sound, and 0 in its padding."""
        heard: Tensor = clean.unflatten(1, (self.channels, -1)).abs().amax(1).sign_()
        moments = torch.arange(1, heard.shape[1] + 1, dtype=heard.dtype, device=heard.device)
        ends = heard.mul_(moments).amax(1, keepdim=True)
        return (ends + 1 - moments).clamp_(0, 1).repeat(1, self.channels)

    def box(self, clean: Tensor) -> Box:
        free = self.sounding(clean)
        return Box((-1 - clean).mul_(free), (HIGHEST - clean).clamp_min_(0).mul_(free), 2.0)

    def place(self, clean: Tensor, delta: Tensor) -> Tensor:
        point = torch.addcmul(clean, delta, self.sounding(clean)).clamp_(-1, HIGHEST)
        return point.mul_(LEVELS).round_().div_(LEVELS) if self.is_discrete else point

    def is_valid(self, point: Tensor, clean: Tensor) -> Tensor:
        return (point.abs() <= self.sounding(clean)).all(1)

    def grain(self, like: Tensor) -> Tensor:
        return torch.full_like(like[0], self.is_discrete / LEVELS)

    def relaxed(self) -> Domain:
        return replace(self, is_discrete=False)


def as_recordings(problem: Problem) -> Problem:
    shape, spec = problem.samples.shape, problem.data.domain
    channels = math.prod(shape) // max(shape)
    if channels > _MOST_CHANNELS or (channels > 1 and shape[-1] != max(shape)):
        raise InputError(
            f"A sample has shape {shape}, which is no waveform. Give (time,) or (channels, time), and make "
            "any spectrogram a part of the model."
        )
    if spec != DomainSpec(low=(-1,), high=(1,), unit=spec.unit, l0=spec.l0):
        raise InputError("Waveforms are in -1..1. Scale them so, and give no other bounds, schema or 8 bits.")
    # Another hash keeps these distances from being ranked with, or continued by, a search without the rule.
    digest = hashlib.sha256(f"{problem.data.sha256} 16 bits, silent padding".encode()).hexdigest()
    data = problem.data.model_copy(update={"sha256": digest, "domain": spec.model_copy(update={"unit": 1.0})})
    return replace(problem, domain=RecordingDomain(channels), data=data, facts=(*problem.facts, _RULE))
