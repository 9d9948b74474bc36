"""Norms as objects, and the domain in which a perturbed input must stay."""
