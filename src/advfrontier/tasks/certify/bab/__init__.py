"""alpha-CROWN and branch and bound, on a network whose stable neurons are substituted away."""
