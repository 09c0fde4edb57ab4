"""Which of a module's tokens are kept, and where they lie."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorkiln.core.errors import InputError
from tensorkiln.probes.recorder.copies import to_device
from tensorkiln.probes.recorder.options import RecorderOptions, whole_number
from tensorkiln.probes.snapshots.grid import regular_grid, spread

Grid = tuple[int, int, int]


def checked_grid(grid: Any, max_tokens: int | None) -> Grid:
    if not isinstance(grid, Sequence) or len(grid) != 3:
        raise InputError(f"grid is {grid!r}. Give (frames, height, width), with 1 for a picture.")
    frames, height, width = (whole_number("A side of the grid", side, 1) for side in grid)
    if max_tokens and max_tokens < frames:
        raise InputError(f"max_tokens is {max_tokens}. Give at least {frames}, one for each frame.")
    return frames, height, width


def checked_coords(coords: Any) -> NDArray[np.int64]:
    try:
        array = np.asarray(coords.cpu() if isinstance(coords, torch.Tensor) else coords)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty(0)
    if array.shape[1:] != (3,) or not len(array) or array.dtype.kind not in "iu":
        raise InputError("coords are not integers of shape [tokens, 3]. Give a row for each token.")
    return array.astype(np.int64)


class TokenChoice:
    """The choice for one prompt."""

    def __init__(
        self, options: RecorderOptions, grid: Grid | None, coords: NDArray[np.int64] | None
    ) -> None:
        self._most, self._last, self._grid = options.max_tokens, options.last_tokens, grid
        self._coords = np.indices(grid).reshape(3, -1).T if grid else coords
        self._indexes: dict[tuple[int, torch.device], torch.Tensor] = {}

    def positions(self, count: int) -> NDArray[np.int64]:
        """The indexes to keep among so many tokens. With `last_tokens` they count from the end."""
        if self._last:
            return np.arange(-min(self._last, count), 0)
        if not self._most or count <= self._most:
            return np.arange(count)
        if self._grid:
            kept = regular_grid(self._grid, self._most)
            return np.asarray(np.ravel_multi_index(tuple(kept.T), self._grid))
        return spread(self._most, count).astype(np.int64)

    def coords(self) -> NDArray[np.int64] | None:
        return None if self._coords is None else self._coords[self.positions(len(self._coords))]

    def take(self, matrix: torch.Tensor) -> torch.Tensor:
        """Chosen on the model's device, so that only the kept tokens travel."""
        count = len(matrix)
        if self._coords is not None and count != len(self._coords):
            source = f"the grid {self._grid} has" if self._grid else "coords have"
            raise InputError(
                f"gave {count} tokens, but {source} {len(self._coords)}. Count them after "
                "patching, and cut off any text tokens with output=a function"
            )
        if self._last:
            return matrix[-self._last :]
        if not self._most or count <= self._most:
            return matrix
        if (key := (count, matrix.device)) not in self._indexes:
            self._indexes[key] = to_device(torch.from_numpy(self.positions(count)), matrix.device)
        return matrix.index_select(0, self._indexes[key])
