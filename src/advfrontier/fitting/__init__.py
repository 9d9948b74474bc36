"""Fitting ensembles with nested tiers to the trajectories of a whole pool of runs."""
