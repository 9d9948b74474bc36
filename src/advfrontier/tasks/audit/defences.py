"""Testing a defence by attacking through it, beside an attacker who does not know of it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from advfrontier import progress
from advfrontier.engine.defended import behind_defence
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.metrics.statistics import paired_fall
from advfrontier.runs.audit import DefenceResult, DefendedThreat, Place
from advfrontier.runs.findings import Finding
from advfrontier.runs.manifest import CLEAN_DRAWS
from advfrontier.runs.run import Run
from advfrontier.runs.table import as_float32
from advfrontier.tasks.audit.attacks import attack_all, noting_failure
from advfrontier.tasks.audit.classes import Flags
from advfrontier.tasks.audit.gates import Survival, is_like_a_constant, union_of
from advfrontier.tasks.audit.opening import OpenAudit
from advfrontier.threats.domain import Domain
from advfrontier.threats.goal import Goal, is_success
from advfrontier.threats.norms import Norm, norms_on

_SHARES_OF_THE_RADIUS = (0.5, 0.9, 1 - 1e-3, 1 - 1e-5, 1)
"""Rounding can put a scaled point outside the ball. The largest share that stays inside is used."""
_FRAGILE = 0.5
"""Of the defended model's clean accuracy."""
_SIGNIFICANCE = 0.05


def naive_survivors(problem: Problem, run: Run, norm: str, radius: float) -> Flags:
    """Which samples the defended `problem` gets right when clean, and at the points of the bare model's run.

    Each point is tried as it was found, if that is within the radius, and scaled to the radius. A sample
    that the run did not finish does not survive.
    """
    if (run.manifest.data.sha256, run.manifest.data.domain) != (problem.data.sha256, problem.data.domain):
        raise InputError(f"{run.folder.path} is a run on other data. Evaluate the bare model on this data.")
    survivors, batch_rows = run.finished(norm), run.manifest.layout.batch_rows
    measure, device = norms_on(problem.data)[norm], problem.classifier.model.device
    for rows, found in zip(run.manifest.shards(), run.adversarial_shards(norm), strict=True):
        standing = problem.classify(rows, batch_rows)[1] == problem.labels[rows]
        clean = torch.from_numpy(problem.samples.flat(rows)).to(device)
        points = torch.from_numpy(as_float32(found)).flatten(1).to(device)
        for tried in _within(radius, measure, problem.domain, clean, points):
            standing &= ~_fooled(problem, rows, tried, batch_rows)
        survivors[rows] &= standing
    return survivors


def _within(radius: float, norm: Norm, domain: Domain, clean: Tensor, points: Tensor) -> Iterator[Tensor]:
    def size(tried: Tensor) -> Tensor:
        return norm.size(domain.change(tried.cpu().numpy(), clean.cpu().numpy()))

    def where_inside(tried: Tensor, otherwise: Tensor) -> Tensor:
        return tried.where((size(tried) <= ON_THE_BALL * radius).to(tried.device), otherwise)

    yield (farthest := where_inside(points, clean))
    if norm.discrete:
        return
    to_radius = domain.offset(points, clean) * (radius / size(points)).nan_to_num(0, 0).to(clean)
    for share in _SHARES_OF_THE_RADIUS:
        farthest = where_inside(domain.place(clean, share * to_radius), farthest)
    yield farthest


def _fooled(problem: Problem, rows: range, points: Tensor, batch_rows: int) -> Flags:
    """By the run's goal, so a point that is rejected fools nobody. For a random model, on most draws."""
    targets = None if problem.targets is None else torch.from_numpy(problem.targets[rows, None])
    goal = Goal(problem.data.goal, torch.from_numpy(problem.labels[rows, None]), targets)
    draws, fooled = CLEAN_DRAWS if problem.classifier.is_random else 1, np.zeros(len(rows), int)
    for _ in range(draws):
        seen = goal.view(problem.classifier.true_logits(points, batch_rows).cpu())
        fooled += is_success(seen, goal.defended).view(-1).numpy()
    return 2 * fooled > draws


def attack_defence(audit: OpenAudit, name: str, bare: Mapping[str, Survival]) -> DefenceResult:
    """`bare` is what the threats did without the defence."""
    spec = audit.plan.defences.chosen()[name]
    progress.say(f"Attacking through {spec.describe()}.")
    place, stopped = Place.of(audit.configuration.tree, ("defences", name)), list[Finding]()
    result = partial(DefenceResult, name=name, description=spec.describe(), place=place)
    with noting_failure(stopped, audit.deadline):
        audit.deadline.check()
        request = replace(audit.request, model=behind_defence(audit.request.model, name, spec))
        adaptive, clean = attack_all(behind := replace(audit, request=request, defence=name))
        naive, correct, share = {}, clean.correct, audit.samples.share
        for norm, threat in audit.plan.threats.norms().items():
            if run := bare[norm].run:
                survives = naive_survivors(request.model, run, norm, threat.eps) & correct
                naive[norm], adaptive[norm] = share(survives), adaptive[norm].less(~survives)
        threats = tuple(
            DefendedThreat(
                threat=key, naive=naive.get(key), adaptive=share(one.survives), problems=one.problems
            )
            for key, one in adaptive.items()
        )
        union = union_of(adaptive.values())
        verdict = verdict_on_defence(union, union_of(bare.values()), correct)
        unattacked, top_k = behind.clean_in(clean), clean.manifest.data.goal.top_k
        if audit.samples.attacked and verdict == "helps" and is_like_a_constant(unattacked, top_k):
            verdict = "no gain"  # to give every sample the attacked class is no defence
        return result(
            verdict=verdict, clean=unattacked.accuracy, union=share(union.survives), threats=threats
        )
    return result(verdict="inconclusive", clean=None, union=None, problems=tuple(stopped))


def verdict_on_defence(
    defended: Survival, bare: Survival, correct: Flags
) -> Literal["fragile", "no gain", "helps", "inconclusive"]:
    """Only `helps` is a claim of robustness, so only it needs attacks that can be trusted."""
    if np.mean(~defended.broken) <= _FRAGILE * correct.mean():
        return "fragile"
    lost, gained = (defended.broken & bare.survives).sum(), (~defended.broken & ~bare.survives).sum()
    if paired_fall(int(gained), int(lost)) > _SIGNIFICANCE:
        return "no gain"
    return "inconclusive" if defended.problems or bare.problems else "helps"
