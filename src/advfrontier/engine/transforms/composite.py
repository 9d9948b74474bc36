"""Several changes in any order (Hsiung et al., 2023), and then noise."""

from itertools import permutations

import torch
from torch import Tensor

from advfrontier.config.threats import CompositeSpec
from advfrontier.engine.transforms import colour
from advfrontier.engine.transforms.canvas import Canvas
from advfrontier.engine.transforms.family import ROUNDING, ImageFamily, random_block, with_block
from advfrontier.engine.transforms.geometry import moved

_OPERATIONS: dict[str, colour.Operation] = {
    "hue": colour.hue,
    "saturation": colour.saturation,
    "brightness": colour.brightness,
    "contrast": colour.contrast,
    "rotation": lambda images, degrees: moved(images, degrees, 0 * degrees, 0 * degrees),
}
_PARTS = len(_OPERATIONS)
_ORDER = _PARTS
_NOISE = _PARTS + 1
_STEPS_A_SIDE = (2, 8, 24)
_REORDERINGS = 0.2


class Composite(ImageFamily):
    """The five amounts, the number of the order, and any noise as an image."""

    usual_gain = 0.15  # no gradient leads to a better order, or to a far hue

    def __init__(self, canvas: Canvas, spec: CompositeSpec) -> None:
        amounts = [getattr(spec, name) for name in _OPERATIONS]
        self._planes = (canvas.channels, canvas.height, canvas.width)
        self.needs_gradients = spec.linf > 0
        noise = [spec.linf] * (canvas.channels * canvas.height * canvas.width * self.needs_gradients)
        super().__init__(canvas, [*amounts, 0, *noise])
        self._used = [part for part, amount in enumerate(amounts) if amount]
        self._orders = torch.tensor(list(permutations(self._used)), device=canvas.device)
        self.pace = torch.cat([self.reach[:1] / 12, self.reach[1:_NOISE] / 3, self.reach[_NOISE:]])

    def change(self, images: Tensor, parameters: Tensor) -> Tensor:
        operations = list(_OPERATIONS.values())
        for parts in self._orders[parameters[:, _ORDER].long()].unbind(1):
            groups = [(part, (parts == part).nonzero()[:, 0]) for part in self._used]
            changed = [
                operations[part](images[rows], parameters[rows, part]) for part, rows in groups if len(rows)
            ]
            images = torch.cat(changed)[torch.cat([rows for _, rows in groups]).argsort()]
        return images + parameters[:, _NOISE:].view(-1, *self._planes) if self.needs_gradients else images

    def allows(self, parameters: Tensor) -> Tensor:
        order, within = parameters[:, _ORDER], parameters.abs() <= self.reach * ROUNDING
        within[:, _ORDER] = (order == order.round()) & (order >= 0) & (order < len(self._orders))
        return within.all(1)

    def grid(self, fineness: int) -> Tensor:
        """Each part alone."""
        steps, rows = _STEPS_A_SIDE[fineness], []
        for part in self._used:
            count = steps * (3 if part == 0 else 1)
            shares = torch.arange(1, count + 1).to(self.reach) / count
            rows.append(self.reach.new_zeros(2 * count, self.size))
            rows[-1][:, part] = torch.cat([shares, -shares]) * self.reach[part]
        nodes = torch.cat(rows) if rows else self.reach.new_zeros(0, self.size)
        return nodes[self.share(nodes)[:, 0].argsort(stable=True)]

    def drawn(self, throws: Tensor) -> Tensor:
        parameters = throws.new_zeros(len(throws), self.size)
        stretch = throws.new_tensor([1, 2, 2, 2, 2])  # the worst hue is anywhere, and the rest are extremes
        parameters[:, :_PARTS] = (2 * throws[:, :_PARTS] - 1) * stretch * self.reach[:_PARTS]
        parameters[:, _ORDER] = self._order_for(throws[:, _ORDER])
        return self.clipped(parameters)

    def proposed(self, parameters: Tensor, throws: Tensor, progress: float) -> Tensor:
        near, dice = parameters.clone(), throws[:, _NOISE, None]
        near[:, :_PARTS] += (2 * throws[:, :_PARTS] - 1) ** 3 * 0.8 * 0.1**progress * self.reach[:_PARTS]
        near[:, _ORDER] = self._order_for(throws[:, _ORDER]).where(dice[:, 0] < _REORDERINGS, near[:, _ORDER])
        if self.needs_gradients:
            block = random_block(self._planes, throws[:, _NOISE + 1 :], progress) * self.reach[_NOISE:]
            noisy = torch.cat([parameters[:, :_NOISE], with_block(parameters[:, _NOISE:], block)], 1)
            near = noisy.where(dice > 0.5, near)
        return self.clipped(near)

    def _order_for(self, throws: Tensor) -> Tensor:
        return (throws * len(self._orders)).floor().clamp_max(len(self._orders) - 1)
