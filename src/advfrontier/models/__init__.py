"""Loading and checking a model, its fast copy, and the metered oracle in front of it."""
