"""The run folder: a versioned manifest, per-sample tables, and atomic writes."""
