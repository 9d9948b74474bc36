"""The configuration that `init` writes, and for a table its schema."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from advfrontier.config.problem import DataPlan, GoalPlan, ModelPlan, Options, located
from advfrontier.config.settings import settings_of
from advfrontier.engine.problem import Problem, open_problem
from advfrontier.runs.manifest import channel_axis
from advfrontier.tasks.audit.attacker import NormThreat
from advfrontier.tasks.audit.proposal import proposed_schema, quoted

_SAMPLES = 1000
_CIFAR_FEATURES = 3072

_REST = """
attack:
  tier: standard          # fast can only fail a model; exhaustive adds a larger budget and AutoAttack
  # time_limit: 1h        # an audit that runs out of time is inconclusive

# Each is put round the model, and attacked by someone who knows it. They are compared, not gated.
# defences: {bit_depth: 4, noise: 0.05}

# Exit codes: 0 passed or warned, 1 a gate failed, 2 bad input, 3 inconclusive.
gates:
  min_robust_accuracy: 0.40   # the share of samples that survive every threat, and its mean over the classes
  # min_clean_accuracy: 0.90
  # min_threat_accuracy: {linf: 0.50}
  # min_certified_accuracy: {linf: 0.30}   # needs a proof, as in linf: {eps: RADIUS, certify: crown}
  # min_class_accuracy: {"*": 0.20}   # for every class, or for some by name

# To fail when the model has got worse, keep the baseline.json of an audit that you accept.
# drift: {baseline: baseline.json}
"""
_FOR_IMAGES = """\
  # Use these only where the change keeps the true label:
  # spatial: {degrees: 10, pixels: 2}
  # brightness: 0.2
  # patch: 3
"""


def starter_for(model: str, data: str, options: Options, out: Path) -> dict[Path, str]:
    """The text of each file."""
    files, folder = {}, out.parent
    with open_problem(model, data, _SAMPLES, options) as problem:
        threats, samples = _threats_for(problem), problem.data.samples
        if schema := proposed_schema(problem):
            options = replace(options, schema=out.with_suffix(".schema.yaml"))
            files[out.with_suffix(".schema.yaml")] = schema
    moved = options.with_paths(lambda name: _relative(name, folder))
    given = {settings_of(Options)[name].key_name: value for name, value in moved.stated().items()}
    sections = (
        _section("model", ModelPlan, given | {"path": _relative(model, folder)}),
        _section("data", DataPlan, given | {"path": _relative(data, folder), "samples": samples}),
        _section("goal", GoalPlan, given),
    )
    text = (
        "# Run with: advfrontier audit THIS_FILE --out DIR. Paths are relative to this file.\n"
        f"version: 1\n{''.join(sections)}\n"
        "# These radii are only a start. Set them to the largest change that you must withstand.\n"
        f"threats:\n{threats}{_REST}"
    )
    return files | {out: text}


def _relative(name: str, folder: Path) -> str:
    if located(name, Path("/")) == name and not Path(name).is_absolute():  # a hub's name
        return name
    try:
        return Path(os.path.relpath(Path(name).expanduser(), folder.resolve())).as_posix()
    except ValueError:  # on another drive
        return str(Path(name).absolute())


def _section(name: str, schema: Any, given: dict[str, Any]) -> str:
    stated = [key for key in schema.model_fields if given.get(key) is not None]
    lines = "".join(f"  {key}: {quoted(given[key])}\n" for key in stated)
    return f"{name}:\n{lines}" if lines else ""


def _threats_for(problem: Problem) -> str:
    shape, unit = problem.data.shape, problem.domain.unit
    length = 0.5 * math.sqrt(math.prod(shape) / _CIFAR_FEATURES)
    if len(shape) < 2:
        threat = NormThreat(problem, "linf", 0.02 * unit)
        if not threat.reaches_another_value():
            return "  l0: 1\n"
        return f"  linf: {0.02 * unit:.3g}\n  {'' if threat.out_of_reach(if_whole=True) else '# '}l0: 1\n"
    is_grey = len(shape) == 2 or shape[channel_axis(shape) or 0] == 1
    linf, l2 = ("0.1", 6 * length) if is_grey else ("8/255", length)
    linf = linf if unit == 1 else f"{unit * (0.1 if is_grey else 8 / 255):.3g}"
    return f"  linf: {linf}\n  l2: {l2 * unit:.2g}\n" + (_FOR_IMAGES if problem.data.is_picture else "")
