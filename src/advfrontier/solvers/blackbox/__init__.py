"""Solvers that need only a model's scores or labels."""
