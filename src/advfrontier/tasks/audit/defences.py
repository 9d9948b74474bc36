"""Testing a defence by attacking through it, beside an attacker who does not know of it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier import progress
from advfrontier.config.defences import DefenceSpec
from advfrontier.engine.defended import behind_defence
from advfrontier.engine.evaluation import prepared
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.metrics.statistics import paired_fall
from advfrontier.runs.audit import DefenceResult, DefendedThreat
from advfrontier.runs.findings import Finding
from advfrontier.runs.manifest import CLEAN_DRAWS
from advfrontier.runs.run import Run
from advfrontier.runs.table import as_float32
from advfrontier.tasks.audit.attacks import attack_all, classify
from advfrontier.tasks.audit.gates import Flags, Survival, share_of, union_of
from advfrontier.tasks.audit.opening import Context, noting_failure
from advfrontier.threats.domain import Domain
from advfrontier.threats.goal import Goal
from advfrontier.threats.norms import Norm, norms_on

_SHARES_OF_THE_RADIUS = (0.5, 0.9, 1 - 1e-3, 1 - 1e-5, 1)
"""Rounding can put a scaled point outside the ball. The largest share that stays inside is used."""
_FRAGILE = 0.5
"""Of the defended model's clean accuracy."""
_SIGNIFICANCE = 0.05


def naive_survivors(problem: Problem, run: Run, norm: str, radius: float) -> NDArray[np.bool_]:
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
        for tried in _within_radius(problem.domain, measure, clean, points, radius):
            standing &= ~_fooled(problem, rows, tried, batch_rows)
        survivors[rows] &= standing
    return survivors


def _within_radius(
    domain: Domain, norm: Norm, clean: Tensor, points: Tensor, radius: float
) -> Iterator[Tensor]:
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


def _fooled(problem: Problem, rows: range, points: Tensor, batch_rows: int) -> NDArray[np.bool_]:
    """By the run's goal, so a point that is rejected fools nobody. For a random model, on most draws."""
    targets = None if problem.targets is None else torch.from_numpy(problem.targets[rows, None])
    goal = Goal(problem.data.goal, torch.from_numpy(problem.labels[rows, None]), targets)
    draws, fooled = CLEAN_DRAWS if problem.classifier.is_random else 1, np.zeros(len(rows), int)
    for _ in range(draws):
        seen = goal.view(problem.classifier.true_logits(points, batch_rows).cpu())
        fooled += (seen.amax(1) > seen.gather(1, goal.defended)[:, 0]).numpy()
    return 2 * fooled > draws


def attack_defence(
    context: Context, problem: Problem, name: str, spec: DefenceSpec, bare: Survival, run: Run | None
) -> DefenceResult:
    """`bare` is the union without the defence, and `run` holds the points that were found then."""
    progress.say(f"Attacking through {spec.describe()}.")
    problems = list[Finding]()
    with noting_failure(problems):
        context.deadline.check()
        request = replace(context.request, model=behind_defence(problem, name, spec))
        context = replace(context, request=request, defence=(name, spec.model_dump_json()))
        with prepared(request) as (job, defended):
            correct = classify(defended, job.manifest)[0]
            adaptive = attack_all(context, correct)[0]
            naive = {
                norm: naive_survivors(defended, run, norm, one.eps) & correct
                for norm, one in context.plan.threats.norms().items()
                if run is not None
            }
        adaptive |= {norm: adaptive[norm].less(~survives) for norm, survives in naive.items()}
        union = union_of(adaptive.values())
        threats = (
            DefendedThreat(
                threat=threat,
                naive=share_of(naive[threat]) if threat in naive else None,
                adaptive=one.accuracy,
                problems=one.problems,
            )
            for threat, one in adaptive.items()
        )
        return DefenceResult(
            name=name,
            description=spec.describe(),
            verdict=verdict_on_defence(union, bare, correct),
            clean=share_of(correct),
            union=union.accuracy,
            threats=tuple(threats),
        )
    return DefenceResult(
        name=name,
        description=spec.describe(),
        verdict="inconclusive",
        clean=None,
        union=None,
        problems=tuple(problems),
    )


def verdict_on_defence(
    defended: Survival, bare: Survival, correct: Flags
) -> Literal["fragile", "no gain", "helps", "inconclusive"]:
    """Only `helps` is a claim of robustness, so only it needs attacks that can be trusted."""
    if defended.at_best <= _FRAGILE * correct.mean():
        return "fragile"
    lost, gained = (defended.broken & bare.survives).sum(), (~defended.broken & ~bare.survives).sum()
    if paired_fall(int(gained), int(lost)) > _SIGNIFICANCE:
        return "no gain"
    return "inconclusive" if defended.problems or bare.problems else "helps"
