"""Arithmetic on tables of distances."""
