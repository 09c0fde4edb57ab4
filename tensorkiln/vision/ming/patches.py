"""Frames -> the model's patch rows, and pictures -> batches."""

from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorkiln.compute.devices import to_device
from tensorkiln.vision.ming.preprocessing import Grid, Preprocessing


class Picture(NamedTuple):
    """An image, or one time step of a clip. The tower's attention never leaves one."""

    key: str
    step: int
    patches: Tensor
    """8-bit, a quarter of the bytes to queue and to send to the device."""
    grid: Grid


def to_patches(frames: NDArray[np.uint8], preprocessing: Preprocessing) -> Tensor:
    """[frames, height, width, 3] -> [time steps, patches, values]. The last frame fills a step."""
    size, merge = preprocessing.patch_size, preprocessing.merge_size
    span = preprocessing.temporal_patch_size
    count, height, width, channels = frames.shape
    rows, columns = height // (merge * size), width // (merge * size)
    steps = -(-count // span)
    patches = np.empty((steps, rows, columns, merge, merge, channels, span, size, size), np.uint8)
    for slot in range(steps * span):
        frame = frames[min(slot, count - 1)].reshape(rows, merge, size, columns, merge, size, -1)
        patches[slot // span, ..., slot % span, :, :] = frame.transpose(0, 3, 1, 4, 6, 2, 5)
    return torch.from_numpy(patches.reshape(steps, rows * columns * merge**2, -1))


def normalised(patches: Tensor, preprocessing: Preprocessing) -> Tensor:
    statistics = [preprocessing.image_mean, preprocessing.image_std]
    mean, std = to_device(statistics, patches.device)[:, :, None]
    return torch.unflatten(patches, -1, (3, -1)).float().div_(255).sub_(mean).div_(std).flatten(-2)


def pack(pictures: Iterable[Picture], budget: Callable[[], int]) -> Generator[list[Picture]]:
    """Batches, in order, of at most `budget()` patches. A larger picture goes alone."""
    batch: list[Picture] = []
    patches = 0
    for picture in pictures:
        if batch and patches + len(picture.patches) > budget():
            yield batch
            batch, patches = [], 0
        batch.append(picture)
        patches += len(picture.patches)
    if batch:
        yield batch
