"""Runs a risk on a model and on arrays that a test holds in memory."""

import numpy as np
import pytest

from advfrontier.config.problem import Options
from advfrontier.progress import NO_DEADLINE
from advfrontier.risks import Conditions
from advfrontier.risks.catalogue import risk_named

HELD = {}


@pytest.fixture
def stored(tmp_path):
    """Gives a pair of arrays a file, and any other object a file.py:function that returns or calls it."""

    def store(key, value):
        if isinstance(value, tuple) and isinstance(value[0], np.ndarray):
            np.savez(tmp_path / f"{key}.npz", x=value[0], y=value[1])
            return str(tmp_path / f"{key}.npz")
        if key not in ("model", "train", "student") or isinstance(value, str):
            return value
        HELD[key] = (lambda: value) if key == "model" else value
        (tmp_path / f"{key}.py").write_text(f"from privacy_kit import HELD\nget = HELD[{key!r}]\n")
        return f"{tmp_path / key}.py:get"

    yield store
    HELD.clear()


@pytest.fixture
def run(tmp_path, stored):
    def measure(name, options=None, deadline=NO_DEADLINE, **settings):
        risk = risk_named(name)
        given = risk.settings.model_validate({key: stored(key, value) for key, value in settings.items()})
        return risk.run(given, Conditions(tmp_path, options=Options.of(options or {}), deadline=deadline))

    return measure


def by_name(result):
    assert not result.problems, result.problems
    return {measure.name: measure for measure in result.measures}


def covers(estimate, value):
    return estimate.low <= value <= estimate.high


def blobs(count, seed, features=20, classes=3, spread=0.15):
    """Gaussian classes in 0..1."""
    centres = np.random.default_rng(99).uniform(0.4, 0.6, (classes, features))
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=count)
    return (centres[y] + spread * rng.standard_normal((count, features))).clip(0, 1).astype(np.float32), y
