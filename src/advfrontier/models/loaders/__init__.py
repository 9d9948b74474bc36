"""Readers of model formats, and their differentiable variants."""
