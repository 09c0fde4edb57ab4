"""The settings of a media cache."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from tensorkiln.store.settings import CacheSettings


class MediaSettings(CacheSettings):
    compute_fields: ClassVar[set[str]] = CacheSettings.compute_fields | {"patch_budget"}

    media: Annotated[list[Path], Field(min_length=1)]
    """Files, folders, globs, or tables with the columns `id` and `image` or `video`."""
    min_pixels: PositiveInt | None = None
    """A smaller image is enlarged to this area. Default: the model's."""
    max_pixels: PositiveInt | None = None
    """A larger image is shrunk to this area. Default: the model's."""
    video_min_pixels: PositiveInt | None = None
    """The least area of a frame. Default: 131,072."""
    video_max_pixels: PositiveInt | None = None
    """The largest area of a frame. Default: 25,165,824 shared among a clip's frames."""
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2.0
    """Frames taken from each second of a video."""
    max_frames: PositiveInt = 170
    """The most frames taken from one video."""
    patch_budget: PositiveInt | None = None
    """The most patches in one forward pass. Default: by the device's free memory."""

    @model_validator(mode="after")
    def _limits_in_order(self) -> Self:
        for prefix in ("", "video_"):
            least, most = (getattr(self, f"{prefix}{end}_pixels") for end in ("min", "max"))
            if least and most and least > most:
                raise ValueError(f"{prefix}min_pixels is above {prefix}max_pixels. Lower it.")
        return self
