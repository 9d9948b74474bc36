"""Measurements beside peers. They read ../shared; docs/benchmarks.md says how to run them."""
