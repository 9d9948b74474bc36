"""The study of attack strategies that are composed from parts."""
