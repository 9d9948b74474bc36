"""Inputs as PNG data URLs."""

import base64
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_SIDE = 8
_SIDE = 192
_RISE, _FALL, _NEUTRAL = np.array([213, 94, 0]) / 255, np.array([0, 114, 178]) / 255, np.full(3, 0.96)


def as_image(sample: NDArray[Any]) -> NDArray[Any] | None:
    """Height, width and 1 or 3 channels, or None if the sample is no image."""
    if sample.ndim == 2:
        sample = sample[..., None]
    elif sample.ndim == 3 and sample.shape[0] in (1, 3):
        sample = sample.transpose(1, 2, 0)
    is_image = sample.ndim == 3 and sample.shape[2] in (1, 3) and min(sample.shape[:2]) >= _LEAST_SIDE
    return sample if is_image else None


def image_url(sample: NDArray[Any]) -> str:
    return _png_url(_blocks(sample).mean(2))


def change_url(delta: NDArray[Any]) -> str:
    """Each pixel shows its largest change, so that a sparse one survives shrinking."""
    blocks = _blocks(delta)
    values = blocks.reshape(*blocks.shape[:2], -1)
    largest = np.take_along_axis(values, np.abs(values).argmax(2, keepdims=True), 2)
    strength = np.sqrt(np.abs(largest) / (np.abs(largest).max() or 1))
    return _png_url(_NEUTRAL + strength * (np.where(largest > 0, _RISE, _FALL) - _NEUTRAL))


def _blocks(sample: NDArray[Any]) -> NDArray[Any]:
    """`[rows, columns, pixels of a block, channels]`, with blocks that bound the picture's size."""
    image = as_image(sample)
    assert image is not None
    size = -(-max(image.shape[:2]) // _SIDE)
    image = np.pad(image, [(0, -image.shape[0] % size), (0, -image.shape[1] % size), (0, 0)], mode="edge")
    rows, columns = image.shape[0] // size, image.shape[1] // size
    return image.reshape(rows, size, columns, size, -1).swapaxes(1, 2).reshape(rows, columns, size * size, -1)


def _png_url(image: NDArray[Any]) -> str:
    zoom = _SIDE // max(image.shape[:2])  # since PDF viewers blur what they enlarge
    return "data:image/png;base64," + base64.b64encode(png(image.repeat(zoom, 0).repeat(zoom, 1))).decode()


def png(image: NDArray[Any]) -> bytes:
    """Of an image in 0..1 with 1 or 3 channels last."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    pixels = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2 if channels == 3 else 0, 0, 0, 0)
    lines = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines.tobytes())) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks
