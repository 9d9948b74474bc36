"""The release gate: one configuration in, a verdict and its evidence out."""
