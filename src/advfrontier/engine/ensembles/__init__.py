"""Ensembles: each turns a budget into runs of solvers."""
