"""Exit codes. 1 is kept for a failed gate."""

BAD_INPUT = 2
INCONCLUSIVE = 3
