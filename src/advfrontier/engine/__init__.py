"""The one loop, the ensembles that feed it, and the units of work that make up a run."""
