"""The settings of a latent cache."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from tensorkiln.core.settings import Settings
from tensorkiln.sources.media.settings import MediaSourceSettings
from tensorkiln.store.format.rows import MIRRORED
from tensorkiln.store.settings import CacheSettings

MAX_SIDE = 16_384


class LatentOptions(Settings):
    """What a picture becomes before the VAE sees it."""

    resolution: Annotated[list[str], Field(min_length=1)]
    """The target area, as 1024 or 960x544. Each further one gives the ids ID@512 and so on."""
    bucket_rule: Literal["musubi", "kohya"] = "musubi"
    """Whose list of buckets to use."""
    no_upscale: bool = False
    """A picture below the target area keeps its size, rounded down to the step."""
    bucket_step: PositiveInt | None = None
    """Sides are multiples of this. Default: 16 for musubi and 64 for kohya, or the VAE's least."""
    min_side: PositiveInt | None = None
    """With kohya's rule: a bucket's shortest side. Default: 256, or half the resolution."""
    max_side: Annotated[int, Field(gt=0, le=2 * MAX_SIDE)] | None = None
    """With kohya's rule: a bucket's longest side. Default: twice the resolution."""
    mirror: bool = False
    """Also cache each picture flipped from left to right, as ID@mirrored."""
    frames: PositiveInt = 81
    """The most frames taken from the start of a video."""
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Frames taken from each second of a video. Default: all."""

    @field_validator("resolution", mode="before")
    @classmethod
    def _as_sides(cls, given: object) -> object:
        return list(map(_resolution, given)) if isinstance(given, list | tuple) else given

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if len(set(map(area_of, self.resolution))) < len(self.resolution):
            raise ValueError("Two resolutions have the same area. Give each once.")
        if (self.min_side or self.max_side) and (self.bucket_rule != "kohya" or self.no_upscale):
            raise ValueError(
                "--min-side and --max-side need --bucket-rule kohya, and no --no-upscale."
            )
        return self

    def copies(self) -> list[str]:
        """The suffixes of a picture's ids."""
        sizes = ["", *(f"@{one}" for one in self.resolution[1:])]
        return [size + side for size in sizes for side in ("", MIRRORED)[: 1 + self.mirror]]


class LatentSettings(LatentOptions, MediaSourceSettings, CacheSettings):
    compute_fields: ClassVar[set[str]] = CacheSettings.compute_fields | {"pixel_budget"}

    model: str
    """A diffusers pipeline or a VAE, as a hub name or a folder."""
    pixel_budget: PositiveInt | None = None
    """The most pixels in a batch. Default: by the device."""


def area_of(resolution: str) -> int:
    width, _, height = resolution.partition("x")
    return int(width) * int(height or width)


def _resolution(given: object) -> str:
    sides = re.fullmatch(r"([1-9][0-9]{0,5})(?:x([1-9][0-9]{0,5}))?", str(given).lower())
    if not sides or any(int(side) > MAX_SIDE for side in filter(None, sides.groups())):
        raise ValueError(
            f"{given!r} is no resolution. Give a side of up to {MAX_SIDE}, such as 1024, or two, "
            "such as 960x544."
        )
    return sides[1] if sides[2] in (None, sides[1]) else sides[0]
