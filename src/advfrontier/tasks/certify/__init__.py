"""Lower bounds on the distances, proved and not searched for."""
