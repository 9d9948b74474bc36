"""Defences that change the input, which lies in 0..1.

Each has a backward pass for an adaptive attack (BPDA: Athalye, Carlini and Wagner, 2018, arXiv:1802.00420).
"""

import io
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from advfrontier.models.graph.smoothing import with_backward_of

Transform = Callable[[Tensor], Tensor]

REACH = 1.5 / 255
"""About how far an attack moves a value for the sake of getting it rounded the other way."""
_LEAST_BLUR = 0.1
"""Of a step."""
_NEAR = 0.002
"""A pixel this close to the median shares in its gradient, since a small move makes it the median."""
_DUAL_STEP = 1 / 8
_DIFFERENCE_STEP = 1e-3
"""The root mean square of the finite difference."""
_TO_YCC = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
_BLOCK = 8


def rounding_derivative(values: Tensor, blur: Tensor) -> Tensor:
    """The derivative of rounding to whole numbers, after blurring it by a Cauchy kernel of this width.

    That is the Poisson kernel. It is 1 on average and never 0, and it peaks where a small move gains a whole
    step, which the usual derivative of 1 hides from an attack.
    """
    damping = torch.exp(-2 * torch.pi * blur)
    waves = values.detach().mul(2 * torch.pi).cos_()
    return waves.mul_(2 * damping).add_(1 + damping**2).reciprocal_().mul_(1 - damping**2)


def bit_depth(values: Tensor, bits: int) -> Tensor:
    """Xu, Evans and Qi (2018)."""
    top = 2**bits - 1
    return _stepped((values.detach() * top).round_().div_(top), values, top, 0)


def thermometer(values: Tensor, levels: int) -> Tensor:
    """The code of Buckman et al. (2018), decoded to the middle of its level.

    Bit k is set if the value is above k / levels, and bit 0 always. Decoding needs only the count of bits.
    """
    count = (values.detach() * levels).ceil_().clamp_(1, levels)
    return _stepped(count.sub_(0.5).div_(levels), values, levels, 0.5)


def _stepped(rounded: Tensor, values: Tensor, steps: int, shift: float) -> Tensor:
    if not values.requires_grad:
        return rounded
    blur = values.new_tensor(max(_LEAST_BLUR, REACH * steps))
    return with_backward_of(rounded, values * rounding_derivative(values.detach() * steps + shift, blur))


def noise(values: Tensor, sigma: float) -> Tensor:
    """It draws from the global generator, which the engine seeds, and over which it averages."""
    return torch.add(values, torch.randn_like(values), alpha=sigma).clamp(0, 1)


def median(images: Tensor, window: int) -> Tensor:
    before, after = window // 2, (window - 1) // 2
    for axis in (2, 3):
        edges = images.narrow(axis, 0, before), images.narrow(axis, images.shape[axis] - after, after)
        images = torch.cat([edges[0].flip(axis), images, edges[1].flip(axis)], axis)
    filtered: Tensor = _MedianFilter.apply(images, window)
    return filtered


def _shifts(padded: Tensor, window: int) -> list[Tensor]:
    height, width = (size - window + 1 for size in padded.shape[2:])
    return [padded[..., i : i + height, j : j + width] for i in range(window) for j in range(window)]


class _MedianFilter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padded: Tensor, window: int) -> Tensor:
        wires = _shifts(padded, window)
        for low, high, needs_low, needs_high in _selection_network(len(wires)):
            first, second = wires[low], wires[high]
            if needs_low:
                wires[low] = first.minimum(second)
            if needs_high:
                wires[high] = first.maximum(second)
        ctx.window, ctx.middle = window, wires[len(wires) // 2]
        ctx.save_for_backward(padded)
        return ctx.middle.clone()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (padded,) = ctx.saved_tensors
        gaps = torch.stack(_shifts(padded, ctx.window)).sub_(ctx.middle)
        shares = gaps.square_().add_(_NEAR**2).reciprocal_()
        shares.mul_(gradient / shares.sum(0))
        total = torch.zeros_like(padded)
        for shift, share in zip(_shifts(total, ctx.window), shares, strict=True):
            shift.add_(share)
        return total, None


@cache
def _selection_network(count: int) -> list[tuple[int, int, bool, bool]]:
    """The comparisons of a sorting network that the middle wire depends on, and which of their results.

    On whole images, minima and maxima are several times faster than `torch.median` along a short axis.
    """
    needed, kept = {count // 2}, []
    for low, high in reversed(list(_merge_exchange(count))):
        if low in needed or high in needed:
            kept.append((low, high, low in needed, high in needed))
            needed |= {low, high}
    return kept[::-1]


def _merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's sorting network (Knuth, volume 3, algorithm 5.2.2M)."""
    powers = [1 << power for power in reversed(range((count - 1).bit_length()))]
    for bit in powers:
        passes = [(bit, 0), *((power - bit, bit) for power in powers if power > bit)]
        for distance, wanted in passes:
            yield from ((i, i + distance) for i in range(count - distance) if i & bit == wanted)


def total_variation(images: Tensor, weight: float, steps: int) -> Tensor:
    """The z that minimises |z - x|^2 / 2 + weight * TV(z), channel by channel.

    TV is isotropic (Rudin, Osher and Fatemi, 1992). The solver is the fast gradient projection on the dual of
    Beck and Teboulle (2009), for a fixed number of steps.
    """
    denoised: Tensor = _Denoise.apply(images.contiguous(), weight, steps)
    return denoised.clamp(0, 1)


class _Denoise(torch.autograd.Function):
    """The minimiser is a proximal map, whose Jacobian is symmetric. So a backward pass is one more forward
    pass, a little way along the gradient, which is much cheaper than going back through the solver's steps.
    """

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: float, steps: int) -> Tensor:
        denoised, ctx.settings = _denoised(images, weight, steps), (weight, steps)
        ctx.save_for_backward(images, denoised)
        return denoised

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        images, denoised = ctx.saved_tensors
        size = gradient.square().mean((1, 2, 3), keepdim=True).sqrt_().clamp_min_(1e-20) / _DIFFERENCE_STEP
        moved = _denoised(torch.addcdiv(images, gradient, size).contiguous(), *ctx.settings)
        return moved.sub_(denoised).mul_(size), None, None


def _denoised(images: Tensor, weight: float, steps: int) -> Tensor:
    flow, ahead = images.new_zeros(2, 2, *images.shape)
    primal, lengths, pace = torch.empty_like(images), torch.empty_like(images), 1.0
    for _ in range(steps):
        _add_divergence(images, ahead, primal)
        _add_differences_(ahead, primal, _DUAL_STEP)
        torch.mul(ahead[0], ahead[0], out=lengths).addcmul_(ahead[1], ahead[1])
        ahead.mul_(lengths.clamp_min_(weight**2).rsqrt_().mul_(weight))
        earlier, pace = pace, (1 + math.sqrt(1 + 4 * pace**2)) / 2
        flow, ahead = ahead, flow.lerp_(ahead, 1 + (earlier - 1) / pace)
    return _add_divergence(images, flow, primal)


def _add_divergence(images: Tensor, flow: Tensor, out: Tensor) -> Tensor:
    """No flow leaves an image by its last row or column, so the whole batch can be shifted as one line."""
    line, width = torch.add(images, flow[0], out=out).add_(flow[1]).view(-1), images.shape[3]
    line[width:].sub_(flow[0].view(-1)[:-width])
    line[1:].sub_(flow[1].view(-1)[:-1])
    return out


def _add_differences_(flow: Tensor, images: Tensor, step: float) -> None:
    line = images.view(-1)
    for along, shift in zip(flow, (images.shape[3], 1), strict=True):
        along.view(-1)[:-shift].add_(line[shift:], alpha=step).sub_(line[:-shift], alpha=step)
    flow[0, :, :, -1], flow[1, :, :, :, -1] = 0, 0


def jpeg(images: Tensor, quality: int) -> Tensor:
    """By Pillow, with the backward pass of a differentiable codec (after Shin and Song, 2017)."""
    pixels = (images.detach() * 255).round_().clamp_(0, 255).byte().movedim(1, 3).contiguous().cpu().numpy()
    for picture in pixels if pixels.shape[3] == 3 else pixels[..., 0]:
        picture[:] = np.asarray(_recoded(picture, quality))
    decoded = torch.from_numpy(pixels).movedim(3, 1).contiguous().to(images).div_(255)
    return with_backward_of(decoded, _codec(images, quality)) if images.requires_grad else decoded


def _recoded(picture: np.ndarray, quality: int) -> Any:
    stream = io.BytesIO()
    Image.fromarray(picture).save(stream, "JPEG", quality=quality)
    return Image.open(stream, formats=["JPEG"])


def _codec(images: Tensor, quality: int) -> Tensor:
    """Only its derivative is of use: that of the real codec, with the steps of its rounding smoothed."""
    height, width = images.shape[2:]
    padded = F.pad(images, (0, -width % (2 * _BLOCK), 0, -height % (2 * _BLOCK)), "replicate") - 128 / 255
    of_brightness, of_colour = _steps(quality).to(images)
    if images.shape[1] == 1:
        return _through_rounding(padded, of_brightness)[..., :height, :width]
    mixing = images.new_tensor(_TO_YCC)
    planes = (mixing @ padded.flatten(2)).view_as(padded)
    colour = _through_rounding(F.avg_pool2d(planes[:, 1:], 2), of_colour)
    colour = F.interpolate(colour, scale_factor=2, mode="bilinear")
    planes = torch.cat([_through_rounding(planes[:, :1], of_brightness), colour], 1)
    return torch.matmul(mixing.inverse(), planes.flatten(2)).view_as(padded)[..., :height, :width]


def _through_rounding(planes: Tensor, steps: Tensor) -> Tensor:
    """A coefficient counts for more, the nearer it is to being rounded the other way."""
    basis = _basis().to(planes)
    blocks = planes.unflatten(3, (-1, _BLOCK)).unflatten(2, (-1, _BLOCK)).transpose(3, 4)
    coefficients = blocks.flatten(4) @ basis.T
    derivative = rounding_derivative(coefficients / steps, REACH / steps)
    blocks = torch.matmul(coefficients * derivative, basis).view(blocks.shape)
    return blocks.transpose(3, 4).reshape(planes.shape)


@cache
def _basis() -> Tensor:
    one_way = scipy.fft.dct(np.eye(_BLOCK), axis=0, norm="ortho")
    return torch.from_numpy(np.kron(one_way, one_way))


@cache
def _steps(quality: int) -> Tensor:
    """Pillow's own tables, for brightness and for colour."""
    tables = _recoded(np.zeros((_BLOCK, _BLOCK, 3), np.uint8), quality).quantization
    return torch.from_numpy(np.array([tables[0], tables[1]]) / 255)
