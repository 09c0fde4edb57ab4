"""Scaling and cropping a picture to its bucket: area averaging to shrink, Lanczos to enlarge."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tensorkiln.media.buckets import Fit

_STRIP_PIXELS = 1 << 18


def fitted(image: Image.Image, fit: Fit) -> NDArray[np.uint8]:
    """[height, width, 3], from an RGB or RGBX image."""
    if image.size != fit.scaled:
        if all(old >= new for old, new in zip(image.size, fit.scaled, strict=True)):
            return _shrunk(image, fit)
        image = image.resize(fit.scaled, Image.Resampling.LANCZOS)
    return np.array(image.crop(fit.crop).convert("RGB"))


def _shrunk(image: Image.Image, fit: Fit) -> NDArray[np.uint8]:
    """Pillow's box filter counts a source pixel wholly or not at all, which leaves jagged edges."""
    left, top, right, bottom = fit.crop
    columns, column_weights = _taps(image.width, fit.scaled[0], left, right)
    rows, row_weights = _taps(image.height, fit.scaled[1], top, bottom)
    pixels = np.empty((len(rows), len(columns), 3), np.uint8)
    step = max(1, _STRIP_PIXELS // image.width)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        first, last = int(rows[part].min()), int(rows[part].max())
        strip = np.asarray(image.crop((0, first, image.width, last + 1)).convert("RGB"))
        lower = _averaged(strip, rows[part] - first, row_weights[part])
        narrower = _averaged(np.ascontiguousarray(lower.swapaxes(0, 1)), columns, column_weights)
        pixels[part] = narrower.swapaxes(0, 1) + 0.5
    return pixels


def _taps(
    source: int, scaled: int, start: int, stop: int
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """For each new pixel in the range, the source pixels that it covers, and their shares."""
    edges = np.arange(start, stop + 1)[:, None] * source / scaled
    indices = edges[:-1].astype(np.intp) + np.arange(math.ceil(source / scaled) + 1)
    covered = np.minimum(edges[1:], indices + 1) - np.maximum(edges[:-1], indices)
    return indices.clip(max=source - 1), (covered.clip(0) * scaled / source).astype(np.float32)


def _averaged(
    lines: NDArray[np.uint8 | np.float32], indices: NDArray[np.intp], weights: NDArray[np.float32]
) -> NDArray[np.float32]:
    total = np.zeros((len(indices), *lines.shape[1:]), np.float32)
    for index, weight in zip(indices.T, weights.T, strict=True):
        total += lines[index] * weight[:, None, None]
    return total
