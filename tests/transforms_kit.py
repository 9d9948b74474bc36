"""What the tests of the threats beyond norms share."""

import math

import numpy as np
from scipy import ndimage

from advfrontier.config.problem import Options
from advfrontier.config.threats import TransformThreats
from advfrontier.engine.problem import open_problem
from advfrontier.engine.transforms import attack
from advfrontier.engine.transforms.catalogue import family_of
from advfrontier.progress import NO_DEADLINE


def spec(name, budget=""):
    return TransformThreats.model_validate({name: budget}).transforms()[name]


def opened(model, data, **options):
    return open_problem(model, data, None, Options(**options))


def family(problem, name, budget=""):
    return family_of(problem, name, spec(name, budget))


def attacked(model, data, name, budget, folder, tier="standard", seed=0, deadline=NO_DEADLINE, **options):
    with opened(model, data, **options) as problem:
        settings = {"seed": seed, "tier": tier, "deadline": deadline}
        return attack(problem, name, spec(name, budget), folder, **settings)


def turned_and_shifted(image, degrees, right, down):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    back, centre = np.array([[cos, sin], [-sin, cos]]), (np.array(image.shape[1:]) - 1) / 2
    offset = centre - back @ (centre + np.array([down, right]))
    return np.stack(
        [ndimage.affine_transform(plane, back, offset, order=1, mode="grid-constant") for plane in image]
    )
