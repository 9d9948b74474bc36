"""What the tests of the threats beyond norms share."""

import numpy as np
import torch

import advfrontier as af
from advfrontier.config.problem import Options
from advfrontier.engine.evaluation import run_evaluation
from advfrontier.engine.preparation import Request
from advfrontier.runs.folder import RunFolder

NEEDS = np.array([0.05, 0.1, 0.15, 0.3], np.float32)


def attacked(model, data, name, settings, folder, tier="standard", seed=0, deadline=None, **options):
    """At one tier, as an audit does it."""
    search = {"threats": {name: settings}, "tier": tier, "seed": seed, "reviewed": tier != "fast"}
    run_evaluation(Request(model, data, options=Options(**options), **search), RunFolder(folder), deadline)
    return af.load(folder)


def survives(result):
    return result.statuses(*result.norms) == "unbroken"


def stages(result):
    return list(result._run.table(*result.norms).stages.values())


def checks(result):
    return {finding.check for finding in result.findings}


def by_mean(x):
    """Class 1 once the mean passes a half."""
    excess = 20 * (x.flatten(1).mean(1, keepdim=True) - 0.5)
    return torch.cat([0 * excess, excess], 1)


def greys(needs=NEEDS):
    """Images that need so much more brightness."""
    return np.tile((0.5 - needs)[:, None, None, None], (1, 1, 4, 4)), np.zeros(len(needs), int)
