"""How hard each tier searches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    fineness: int
    """Of a grid: 0, 1 or 2."""
    draws: int
    steps: int
    """Of one run along the gradient."""
    rivals: int
    """Wrong classes that get a run of their own."""
    places: int
    """Of a patch, for each class."""
    queries: int
    """Of a random search."""
    bisections: int


EFFORTS = {
    "fast": Effort(fineness=0, draws=10, steps=10, rivals=0, places=6, queries=30, bisections=5),
    "standard": Effort(fineness=1, draws=200, steps=20, rivals=3, places=24, queries=200, bisections=10),
    "exhaustive": Effort(fineness=2, draws=2000, steps=50, rivals=9, places=64, queries=2000, bisections=14),
}
BLIND_FACTOR = 5
"""How many times longer a random search is where it has to stand in for gradients."""
