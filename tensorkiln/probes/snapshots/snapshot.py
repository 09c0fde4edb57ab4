"""What a layout's reader gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Place(NamedTuple):
    layer: int | str
    chunk: int
    step: int

    def __str__(self) -> str:
        return f"layer {self.layer}, chunk {self.chunk}, step {self.step}"


class Contents(NamedTuple):
    """What a file lists itself, where other layouts need the settings to say it."""

    chunks: list[int]
    steps: list[int]
    positions: dict[str, NDArray[np.int64]]
    """For each layer, in order, which of the module's tokens were kept."""
    options: dict[str, Any]
    """What the recorder was told to keep."""


@dataclass
class Snapshot:
    """What a file holds, unchecked. None stands for what its recorder does not save."""

    records: dict[Place, Any]
    prompt_id: int | None = None
    prompt: str | None = None
    seed: int = 0
    timesteps: NDArray[np.float32] | None = None
    """`[steps]`, or `[chunks, steps]` in a file that lists its contents."""
    coords: NDArray[np.int64] | None = None
    contents: Contents | None = None
