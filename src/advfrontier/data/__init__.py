"""Readers that give labelled samples, a shard at a time."""
