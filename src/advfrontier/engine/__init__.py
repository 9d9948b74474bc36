"""The one loop, the ensembles that drive it, and the units of work that make up a run."""
