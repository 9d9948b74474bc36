"""Real tables, a hub's model, and the gradient-free solvers beside their peers."""
