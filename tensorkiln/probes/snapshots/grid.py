"""Which latent positions a recorder keeps when it samples tokens on a regular grid."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray


def regular_grid(grid: tuple[int, ...], max_tokens: int) -> NDArray[np.int64]:
    """`[tokens, 3]`: the frame, row and column of each token."""
    frames, height, width = grid
    rows, columns = height, width
    if frames * height * width > max_tokens:
        per_frame = max(1, max_tokens // frames)
        rows = min(max(round(math.sqrt(per_frame * height / width)), 1), height)
        columns = min(max(per_frame // rows, 1), width)
        while frames * rows * columns > max_tokens and rows * columns > 1:
            rows, columns = (rows, columns - 1) if columns > 1 else (rows - 1, columns)
    positions = itertools.product(range(frames), spread(rows, height), spread(columns, width))
    return np.array(list(positions), dtype=np.int64)


def spread(count: int, size: int) -> NDArray[np.float64]:
    return np.unique(np.linspace(0, size - 1, count).round())
