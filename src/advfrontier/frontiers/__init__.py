"""Rankings of models and of attacks: arithmetic on run folders."""
