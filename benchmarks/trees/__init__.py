"""The exact search on tree ensembles, beside Veritas and a mixed-integer program."""
