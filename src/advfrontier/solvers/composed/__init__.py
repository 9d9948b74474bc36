"""Attacks composed of parts. What this exports is the extension point that docs/strategies.md describes."""

from advfrontier.solvers.composed.parts import Layer, Optimiser, Saliency, SaliencyMap, Variables, add_part

__all__ = ["Layer", "Optimiser", "Saliency", "SaliencyMap", "Variables", "add_part"]
