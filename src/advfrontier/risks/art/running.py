"""From the settings to the function that runs the entry."""

import pkgutil
import warnings
from dataclasses import replace

from advfrontier.engine.opening import open_problem
from advfrontier.errors import InputError, needed
from advfrontier.models.model import seed_models
from advfrontier.risks import Conditions, RiskResult
from advfrontier.risks.art.entries import ENTRIES
from advfrontier.risks.art.job import Job
from advfrontier.risks.art.settings import Settings
from advfrontier.risks.guessing import if_guessing

_TESTED_VERSION = "1.20.1"
_ONE_ATTACK = "This is one attack. Where it failed, a stronger one may succeed."
_LEAST_LOADED = 200
"""Samples beyond those attacked serve as starting points and guides."""


def measure(settings: Settings, conditions: Conditions) -> RiskResult:
    entry = ENTRIES[settings.entry]
    plain_goal = replace(conditions.options, target=None, top_k=1, abstain=None)
    limit = max(3 * settings.samples, _LEAST_LOADED) if "samples" in entry.takes else None
    with (
        warnings.catch_warnings(action="ignore"),
        open_problem(settings.model, settings.data, limit, plain_goal) as problem,
    ):
        if problem.classifier.is_random:
            raise InputError("The model is random, so one pass cannot judge ART's points. Use `evaluate`.")
        art, *_ = (needed(name, settings.entry, "'advfrontier[art]'") for name in ("art", *entry.packages))
        job = Job(settings, replace(conditions, options=plain_goal), problem)
        job.check_needs()
        seed_models(conditions.seed)
        result: RiskResult = pkgutil.resolve_name(f"{__package__}.{entry.runner}")(job)
    untested = f"This is ART {art.__version__}. Only {_TESTED_VERSION} has been tested."
    notes = (*result.notes, _ONE_ATTACK, *[untested] * (art.__version__ != _TESTED_VERSION))
    guessing = if_guessing(job.y.cpu(), job.logits.argmax(1).cpu(), job.classes) if settings.is_gated else []
    return result.model_copy(update={"notes": notes, "problems": (*result.problems, *guessing)})
