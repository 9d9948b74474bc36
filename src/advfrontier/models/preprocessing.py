"""What happens to a batch between the point that is measured and the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.config.quantities import parse_numbers
from advfrontier.errors import InputError
from advfrontier.runs.domain_spec import Missing
from advfrontier.runs.manifest import spread

Axes = tuple[int, ...]
"""One number for each axis."""


@dataclass(frozen=True)
class Preprocessing:
    mean: Tensor | None = None
    std: Tensor | None = None
    axes: Axes | None = None
    shape: Axes | None = None
    steps: tuple[str, ...] = ()
    """In words."""
    gain: float | None = None
    """1 / std, if that is one whole number. Multiplying by 255 restores pixels exactly; dividing does not."""
    flag_of: Tensor | None = None
    """For each feature that the model takes, the place of its flag, or else -1."""
    exact: tuple[Tensor, Tensor] | None = None
    """The mean and the std in float64, for a batch of that type."""

    def __call__(self, batch: Tensor) -> Tensor:
        if self.flag_of is not None:
            is_missing = (batch[:, self.flag_of] > 0.5) & (self.flag_of >= 0)
            batch = batch[:, : len(self.flag_of)].masked_fill(is_missing, math.nan)
        if self.mean is not None and self.std is not None:
            mean, std = self.mean, self.std
            if self.exact is not None and batch.dtype == torch.float64:
                mean, std = (one.to(batch.device) for one in self.exact)
            batch = (batch - mean) / std if self.gain is None else (batch - mean) * self.gain
        if self.axes is not None:
            batch = batch.permute(self.axes).contiguous()
        return batch if self.shape is None else batch.reshape(-1, *self.shape)


def preprocessing_for(
    shape: Axes,
    wanted: Sequence[int | None] | None,
    options: Options,
    device: torch.device,
    missing: Sequence[Missing] = (),
) -> Preprocessing:
    """`wanted` is the shape of a sample as the model declares it, if it does."""
    if missing:
        flag_of = torch.full((shape[0] - len(missing),), -1)
        flag_of[[one.feature for one in missing]] = torch.tensor([one.flag for one in missing])
        return replace(
            preprocessing_for((len(flag_of),), wanted, options, device), flag_of=flag_of.to(device)
        )
    axes, reshaped = (None, None) if wanted is None else _arrangement(shape, wanted)
    steps = [f"moved the channels {'last' if axes[1] == 2 else 'first'}"] if axes else []
    steps += [f"reshaped to {reshaped}"] if reshaped else []
    if options.mean is None and options.std is None:
        return Preprocessing(None, None, axes, reshaped, tuple(steps))
    mean = parse_numbers(0 if options.mean is None else options.mean, "mean")
    std = parse_numbers(1 if options.std is None else options.std, "std")
    if min(std) <= 0:
        raise InputError(f"The std has the value {min(std):g}. Give numbers above 0.")
    shift, scale = (
        torch.from_numpy(spread(values, shape, what).reshape(shape))
        for values, what in ((mean, "mean"), (std, "std"))
    )
    step = f"subtracted {_listed(mean)} and divided by {_listed(std)}"
    gain = float(np.round(1 / std[0]))
    is_whole = len(set(std)) == 1 and math.isclose(gain * std[0], 1, rel_tol=1e-6)
    rounded = shift.float().to(device), scale.float().to(device)
    return Preprocessing(
        *rounded, axes, reshaped, (step, *steps), gain if is_whole else None, exact=(shift, scale)
    )


def keeps_units(options: Options) -> bool:
    """Whether the user has said, by a std of 1, that the data is in the model's own units."""
    return options.std is not None and parse_numbers(options.std, "std") == [1]


def _listed(values: list[float]) -> str:
    first = ", ".join(f"{value:g}" for value in values[:4])
    return first if len(values) <= 4 else f"{first}, ..."


def _arrangement(shape: Axes, wanted: Sequence[int | None]) -> tuple[Axes | None, Axes | None]:
    """Only what cannot scramble an input: moving the channels, axes of size 1, and flattening one plane."""

    def fits(given: Sequence[int]) -> bool:
        return len(given) == len(wanted) and all(w in (None, g) for g, w in zip(given, wanted, strict=True))

    if fits(shape):
        return None, None
    for axes in ((0, 2, 3, 1), (0, 3, 1, 2)) if len(shape) == 3 else ():
        channels = shape[0] if axes[1] == 2 else shape[2]
        if channels <= 4 and fits([shape[axis - 1] for axis in axes[1:]]):
            return axes, None
    sizes = tuple(size for size in wanted if size)
    long_axes = sorted(([size for size in own if size > 1] for own in (shape, sizes)), key=len)
    harmless = long_axes[0] == long_axes[1] or (len(long_axes[0]) == 1 and len(long_axes[1]) == 2)
    fills = len(sizes) == len(wanted) and math.prod(sizes) == math.prod(shape)
    return None, (sizes if harmless and fills else None)
