"""Defences round a model, each with the backward pass of an attacker who knows it."""
