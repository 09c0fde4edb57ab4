"""One media file: what its header says that it will become, and its frames."""

from threading import Event
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from tensorkiln.core.files.members import Readable
from tensorkiln.core.files.names import Kind
from tensorkiln.media.formats.identify import kind_of
from tensorkiln.media.images import decode_image, probe_image
from tensorkiln.media.videos import decode_video, probe_video
from tensorkiln.vision.ming.preprocessing import Grid, Preprocessing


class Media(BaseModel, frozen=True):
    """What `Cache.info` tells of a file."""

    kind: Kind
    grid_thw: Grid
    frames: int | None = None
    """How many a video has."""
    frames_taken: int | None = None
    unused: str | None = None
    """Other pictures that the file holds, in words."""

    @classmethod
    def probe(cls, path: Readable, kind: Kind, preprocessing: Preprocessing) -> Self:
        """`kind` is what the file's name or a table says. Its bytes decide."""
        if kind_of(path, kind) == "image":
            height, width, unused = probe_image(path)
            grid = preprocessing.image_grid(height, width)
            return cls(kind="image", grid_thw=grid, unused=unused)
        clip = probe_video(path)
        taken = preprocessing.frames_to_take(clip.frame_count, clip.frame_rate)
        grid = preprocessing.video_grid(clip.height, clip.width, taken)
        return cls(
            kind="video",
            grid_thw=grid,
            frames=clip.frame_count,
            frames_taken=taken,
            unused=clip.unused,
        )

    def decode(
        self, path: Readable, preprocessing: Preprocessing, stop: Event | None = None
    ) -> NDArray[np.uint8]:
        """[frames, height, width, 3], at the grid's size."""
        height, width = (side * preprocessing.patch_size for side in self.grid_thw[1:])
        if self.frames is None or self.frames_taken is None:
            return decode_image(path, height, width, stop)
        return decode_video(path, self.frames, self.frames_taken, height, width, stop)
