"""The settings of a media cache."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from tensorkiln.core.files.names import Kind
from tensorkiln.sources.media.settings import MediaSourceSettings
from tensorkiln.store.settings import CacheSettings

_OPTIONS: dict[Kind, tuple[str, ...]] = {
    "image": ("min_pixels", "max_pixels"),
    "video": ("video_min_pixels", "video_max_pixels", "fps", "max_frames"),
}


class MediaSettings(MediaSourceSettings, CacheSettings):
    compute_fields: ClassVar[set[str]] = CacheSettings.compute_fields | {"patch_budget"}

    layer: list[int] | None = None
    """Indices into hidden_states, negative too, side by side. Default: last_hidden_state."""
    output: Literal["hidden", "pooled"] = "hidden"
    """A state for each token, or the model's pooled output."""
    min_pixels: PositiveInt | None = None
    """Ming: a smaller image is enlarged to this area. Default: the model's."""
    max_pixels: PositiveInt | None = None
    """Ming: a larger image is shrunk to this area. Default: the model's."""
    video_min_pixels: PositiveInt | None = None
    """Ming: the least area of a frame. Default: 131,072."""
    video_max_pixels: PositiveInt | None = None
    """Ming: the largest area of a frame. Default: 25,165,824 shared among a clip's frames."""
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2.0
    """Ming: frames taken from each second of a video."""
    max_frames: PositiveInt = 170
    """Ming: the most frames taken from one video."""
    patch_budget: PositiveInt | None = None
    """The most patches in one forward pass. Default: by the model and the device."""

    @model_validator(mode="after")
    def _limits_in_order(self) -> Self:
        for prefix in ("", "video_"):
            least, most = (getattr(self, f"{prefix}{end}_pixels") for end in ("min", "max"))
            if least and most and least > most:
                raise ValueError(f"{prefix}min_pixels is above {prefix}max_pixels. Lower it.")
        if self.layer and self.output == "pooled":
            raise ValueError("--output pooled has no layers. Give either it or --layer.")
        return self

    def options_by_kind(self) -> dict[Kind, list[str]]:
        """Those of Ming's flags that were given, by what they apply to."""
        changed = self.model_dump(exclude_defaults=True)
        return {
            kind: [f"--{name.replace('_', '-')}" for name in names if name in changed]
            for kind, names in _OPTIONS.items()
        }
