"""One capture of a model at the level of operators, and the rewrites of it."""
