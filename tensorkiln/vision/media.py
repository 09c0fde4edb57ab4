"""One media file: what its header says that it will become, and its frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from tensorkiln.core.errors import KilnError
from tensorkiln.core.fingerprint import Digests
from tensorkiln.vision.images import decode_image, image_size
from tensorkiln.vision.preprocessing import Grid, Kind, Preprocessing, UnreadableError
from tensorkiln.vision.videos import decode_video, probe_video


class Media(BaseModel, frozen=True):
    """What `Cache.info` tells of a file."""

    kind: Kind
    grid_thw: Grid
    frames: int | None = None
    """How many a video has."""
    frames_taken: int | None = None

    @classmethod
    def probe(cls, path: Path, kind: Kind, preprocessing: Preprocessing) -> Self:
        if kind == "image":
            return cls(kind=kind, grid_thw=preprocessing.image_grid(*image_size(path)))
        clip = probe_video(path)
        taken = preprocessing.frames_to_take(clip.frame_count, clip.frame_rate)
        grid = preprocessing.video_grid(clip.height, clip.width, taken)
        return cls(kind=kind, grid_thw=grid, frames=clip.frame_count, frames_taken=taken)

    def decode(
        self, path: Path, preprocessing: Preprocessing, stop: Event | None = None
    ) -> NDArray[np.uint8]:
        """[frames, height, width, 3], at the grid's size."""
        height, width = (side * preprocessing.patch_size for side in self.grid_thw[1:])
        if self.frames is None or self.frames_taken is None:
            return decode_image(path, height, width)
        return decode_video(path, self.frames, self.frames_taken, height, width, stop)


@contextmanager
def holding_content(path: Path, key: str, digests: Digests) -> Iterator[None]:
    """Whatever the block reads from the file is the content that the key stands for."""

    def require_content() -> None:
        try:
            digest = digests.of(path)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
            raise UnreadableError(error.strerror) from None
        if digest != key.partition(":")[2]:
            raise KilnError(
                f"{path} has changed since it was planned. Run again, with it among the media."
            )

    require_content()
    yield
    require_content()
