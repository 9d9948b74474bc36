"""The exact search on tree ensembles. docs/trees.md explains it."""
