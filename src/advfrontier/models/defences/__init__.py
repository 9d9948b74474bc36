"""Defences round a model. Subclass `Defence` for one of your own."""

from advfrontier.config.defences import Defence

__all__ = ["Defence"]
