"""What each remedy would gain on the probes."""

from collections.abc import Callable, Mapping

from advfrontier.engine.probes import Probes
from advfrontier.engine.remedies import REMEDIES, Remedy
from advfrontier.engine.shards import Job
from advfrontier.runs.review import Indicator
from advfrontier.threats.dense import DenseNorm
from advfrontier.threats.norm import Norm

_FAITHFUL = 0.9
MOST_GAIN = 0.1
_MOST_GAIN_WHERE_ROUGH = 0.03
"""There a search creeps, so a small gain may be the first of many."""
_MOST_GAIN_BY_CHANCE = 0.02
"""On a smooth model, random search adds next to nothing to the race in l2 and linf."""


def challenges(
    probes: Probes, queries: Mapping[str, int], on_charge: Callable[[int], None], thorough: bool = False
) -> dict[str, Indicator]:
    """What each remedy that suits the model would gain with so many queries."""
    classifier, model = probes.job.classifier, probes.job.manifest.model
    found: dict[str, Indicator] = {}

    def challenge(name: str) -> None:
        remedy = Remedy(name, queries.get(name, queries["more-steps"]), -1 - probes.drawn.attempt)
        found[name] = probes.challenge(remedy, MOST_GAIN, on_charge)

    challenge("more-steps")
    if not classifier.has_gradients:
        return found
    challenge("gradient-free")
    if model.has_steps:
        challenge("steps")
    if model.fidelity is not None and (instability := probes.instability()):
        found["instability"] = instability
    rough = is_rough(probes.job, probes.norm, found)
    if rough or thorough:
        challenge("averaged-gradients")
    if rough and isinstance(probes.norm, DenseNorm) and probes.focus is None:
        stricter = {"limit": _MOST_GAIN_WHERE_ROUGH}
        found |= {name: found[name].model_copy(update=stricter) for name in found.keys() & REMEDIES.keys()}
    return found


def is_rough(job: Job, norm: Norm, indicators: Mapping[str, Indicator]) -> bool:
    fidelity, blind = job.manifest.model.fidelity, indicators.get("gradient-free")
    unstable = "instability" in indicators and indicators["instability"].fires
    is_default = job.ensemble.shares_points and isinstance(norm, DenseNorm)
    outdone = is_default and blind is not None and blind.value > _MOST_GAIN_BY_CHANCE
    return unstable or outdone or (fidelity is not None and fidelity < _FAITHFUL)
