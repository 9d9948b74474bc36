"""One file for each algorithm. A solver is `init` and `step` over explicit state."""
