"""From a threat's settings to its transformation, if the data suits it; and the universal perturbation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.config import threats as specs
from advfrontier.config.fingerprint import fingerprint
from advfrontier.errors import InputError, refusing
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.runs.manifest import DataMetadata, channel_axis
from advfrontier.threats import colour, geometry
from advfrontier.threats.domain import Domain
from advfrontier.threats.rowwise import in_double
from advfrontier.threats.transformation import (
    Canvas,
    FewParameters,
    Field,
    ImageTransformation,
    Transformation,
    random_block,
    with_block,
)

_UNIVERSAL_BYTES = 72
"""At the peak of a fit, for each value of each sample."""
_ON_THE_GRID = 1 + 1e-5
_STEPS_A_SIDE = {1: (4, 16, 64), 2: (1, 8, 24), 3: (1, 4, 8)}
"""Of the grid of a user's threat, by its number of parameters, at each fineness."""


class Universal(Transformation):
    """One perturbation for every sample: Moosavi-Dezfooli et al. (2017), https://arxiv.org/abs/1610.08401.

    The parameters are the change of each feature, in the units of a distance. Its strength is always its
    radius, since a sample's least would belong to a perturbation that was fitted for another radius.
    """

    needs_gradients = True

    def __init__(
        self, name: str, spec: specs.UniversalSpec, data: DataMetadata, domain: Domain, device: torch.device
    ) -> None:
        if data.domain.one_hot:
            raise InputError(
                f"{name} adds one change to all samples, which categories cannot take. Leave it out."
            )
        shape, self._domain, self._is_linf = data.shape, domain, spec.norm == "linf"
        if data.domain.eight_bit and ON_THE_BALL * spec.radius < domain.unit / 255:
            raise InputError(
                f"{name} is below one level of 8 bits, so it allows no change. Give 1/255 or more."
            )
        if data.domain.has_limits:
            raise InputError(f"{name} cannot keep to this domain ({data.domain.describe()}). Leave it out.")
        import psutil

        most = psutil.virtual_memory().total // (_UNIVERSAL_BYTES * math.prod(shape))
        if data.samples > most:
            raise InputError(
                f"{name} holds all samples in memory, where {most:,} fit. Give --samples {most}."
            )
        if spec.linf is spec.l2 is None and domain.unit != 1:
            raise InputError(
                f"The usual radius of {name} is for inputs in 0..1. Give one in the data's own units, as in "
                f"{name}={8 * domain.unit / 255:.3g}."
            )
        super().__init__(name, [0] * math.prod(shape), spec.radius, device)
        self._field: tuple[int, ...] = shape if len(shape) == 3 else (1, self.dimension)
        self._is_last = channel_axis(self._field) == 2
        if self._is_last:
            self._field = (shape[2], *shape[:2])

    def size(self, delta: Tensor) -> Tensor:
        return torch.full_like(delta[:, :1], self.limit)

    def inputs(self, clean: Tensor, point: Tensor) -> Tensor:
        change, box = point / self._domain.unit, self._domain.box(clean)
        # A feature that is held at its bound gives no gradient.
        free = self._domain.pull_back_(change * ((change >= box.lower) & (change <= box.upper)))
        change = change.detach()
        if self._domain.is_discrete:  # rounding to the nearest level could leave the ball
            grain = self._domain.grain(clean)
            change = torch.where(grain > 0, (change / grain * _ON_THE_GRID).trunc() * grain, change)
        return self._domain.place(clean, change) + (free - free.detach())

    def stepped(self, parameters: Tensor, direction: Tensor, size: float) -> Tensor:
        """By a share of the radius, and back into the ball. In float64, so that an l2 length is exact."""
        radius = self.limit
        if self._is_linf:
            return (parameters + size * radius * direction.sign().to(parameters)).clamp(-radius, radius)
        moved: Tensor = in_double(parameters) + size * radius * F.normalize(in_double(direction), eps=1e-300)
        return (moved * min(1.0, radius / max(float(moved.norm()), 1e-300))).to(parameters)

    def proposed(self, parameters: Tensor, uniforms: Tensor, progress: float) -> Tensor:
        block = random_block(self._field, uniforms, progress)
        if self._is_last:
            block = block.view(1, *self._field).permute(0, 2, 3, 1).flatten(1)
        if self._is_linf:
            return with_block(parameters, block * self.limit)
        return self.stepped(parameters, block, 0.7 * 0.3**progress)


def _users_own(canvas: Canvas, threat: specs.Threat) -> ImageTransformation:
    with refusing(f"The bounds of the threat {canvas.threat} cannot be used", "Return a list of numbers."):
        bounds = np.array(threat.bounds(canvas.shape), float).ravel()
        if not (np.isfinite(bounds).all() and bounds.min(initial=0) >= 0 < bounds.max(initial=0)):
            raise ValueError("they must be finite and not negative, and one must be above 0")
    limit = float(bounds.max()) if len(set(bounds[bounds > 0])) == 1 else 1.0
    if len(bounds) in _STEPS_A_SIDE:
        steps = [[count] * len(bounds) for count in _STEPS_A_SIDE[len(bounds)]]
        built: ImageTransformation = FewParameters(canvas, threat.apply, bounds.tolist(), limit, steps)
    else:
        shape = canvas.shape if len(bounds) == math.prod(canvas.shape) else (1, len(bounds))
        built = Field(canvas, threat.apply, bounds.tolist(), limit, shape)
    built.signature = (*_signature_of(built), *bytes.fromhex(fingerprint(threat))[:8])
    return built


def _signature_of(threat: ImageTransformation) -> tuple[float, ...]:
    """Checks a user's threat on a fixed image, and gives figures that change if its effect does."""
    canvas, rng = threat.canvas, np.random.default_rng(0)
    images = torch.from_numpy(rng.random((1, *canvas.shape), np.float32)).to(canvas.device).repeat(3, 1, 1, 1)
    shares = torch.from_numpy(rng.uniform(0.5, 1, threat.dimension)).to(images)
    parameters = (images.new_tensor([[0], [1], [-1]]) * shares * threat.bounds).requires_grad_()
    with refusing(f"The threat {threat.name} cannot be used", "Mend its `apply`."):
        given = images.clone()
        changed = threat.apply(given, parameters if threat.needs_gradients else parameters.detach())
        if (changed.shape, changed.dtype) != (images.shape, images.dtype):
            raise ValueError(f"it returned {changed.dtype} {tuple(changed.shape)} for {tuple(images.shape)}")
        if not given.equal(images):
            raise ValueError("it writes into the images that it is given")
        if not torch.allclose(changed, threat.apply(given, parameters.detach()), atol=1e-5, equal_nan=True):
            raise ValueError("it is random, so what it does cannot be verified")
        if not torch.allclose(changed[0], images[0], atol=1e-3):
            raise ValueError("parameters of 0 must change nothing")
        if not changed.isfinite().all() or changed[1:].equal(changed[:1].expand(2, -1, -1, -1)):
            raise ValueError("parameters within its bounds must give another image, which is finite")
        if threat.needs_gradients and not changed.requires_grad:
            raise ValueError("with more than three parameters it must be differentiable in them")
    weights = torch.from_numpy(rng.exponential(size=canvas.shape)).to(images)  # so that the place counts
    return tuple((weights * (changed.detach() - images))[1:].flatten(1).norm(dim=1).tolist())


_BUILDERS: dict[type[specs.ThreatSpec], Callable[[Canvas, Any], ImageTransformation]] = {
    specs.SpatialSpec: geometry.spatial,
    specs.RotationSpec: geometry.rotation,
    specs.TranslationSpec: geometry.translation,
    specs.FlowSpec: geometry.Flow,
    specs.PatchSpec: geometry.Patch,
    specs.HueSpec: lambda canvas, spec: colour.adjustment(canvas, colour.hue, spec.degrees),
    specs.SaturationSpec: lambda canvas, spec: colour.adjustment(canvas, colour.saturation, spec.change),
    specs.BrightnessSpec: lambda canvas, spec: colour.adjustment(canvas, colour.brightness, spec.change),
    specs.ContrastSpec: lambda canvas, spec: colour.adjustment(canvas, colour.contrast, spec.change),
    specs.RecolourSpec: colour.recolouring,
    specs.CompositeSpec: colour.Composite,
    specs.Threat: _users_own,
}


def transformation_of(
    name: str, spec: specs.ThreatSpec, data: DataMetadata, domain: Domain, device: torch.device
) -> Transformation:
    """Raises `InputError` if the threat does not suit the data."""
    if isinstance(spec, specs.UniversalSpec):
        return Universal(name, spec, data, domain, device)
    canvas = Canvas(name, data, domain, device)
    canvas.check_channels(spec.channels)
    is_below_a_level = isinstance(spec, specs.BrightnessSpec) and spec.change < 0.5 / 255
    if data.domain.eight_bit and is_below_a_level:
        raise InputError(f"{name} rounds to no level of 8 bits, so it allows no change. Give 1/255 or more.")
    return next(_BUILDERS[kind] for kind in type(spec).__mro__ if kind in _BUILDERS)(canvas, spec)
