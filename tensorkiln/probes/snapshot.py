"""What a layout's reader gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Place(NamedTuple):
    layer: int
    chunk: int
    step: int

    def __str__(self) -> str:
        return f"layer {self.layer}, chunk {self.chunk}, step {self.step}"


@dataclass
class Snapshot:
    """What a file holds, unchecked. None stands for what its recorder does not save."""

    records: dict[Place, Any]
    prompt_id: int | None = None
    prompt: str | None = None
    seed: int = 0
    timesteps: NDArray[np.float32] | None = None
    coords: NDArray[np.int64] | None = None
