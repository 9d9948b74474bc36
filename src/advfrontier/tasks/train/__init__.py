"""Training small models, plain and robust."""
