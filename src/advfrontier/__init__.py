"""Whole robustness curves for a classifier, in l0, l1, l2 and linf."""

from advfrontier.api import evaluate
from advfrontier.errors import InputError, ModelError
from advfrontier.result import Result, load
from advfrontier.version import VERSION

__all__ = ["InputError", "ModelError", "Result", "evaluate", "load"]
__version__ = VERSION
