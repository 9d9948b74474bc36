"""The query counts at which a unit notes each sample's best distance. They are part of the format."""

import numpy as np

MILESTONES = np.array([step * 10**power for power in range(6) for step in (10, 15, 20, 30, 50, 70)])
