"""Readers of model formats, and their differentiable forms."""
