"""Threats beyond norms: changes of geometry and colour, patches, and a universal perturbation."""

from advfrontier.engine.transforms.catalogue import check
from advfrontier.engine.transforms.outcome import Outcome, Stage
from advfrontier.engine.transforms.running import attack, rebuild

__all__ = ["Outcome", "Stage", "attack", "check", "rebuild"]
