"""What `Cache.info` tells of a latent, and what all of a plan's add up to."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel

from tensorkiln.core.files.names import Kind
from tensorkiln.core.wording import counted
from tensorkiln.media.buckets import Fit, Size
from tensorkiln.store.format.rows import Row
from tensorkiln.store.pipeline import Summary

_MUCH_CROPPED = 0.1


class Info(BaseModel, frozen=True):
    kind: Kind
    resolution: str
    bucket: Size
    source_size: Size
    scaled: Size
    crop: tuple[int, int, int, int]
    mirrored: bool
    frames: int | None = None
    source_fps: float | None = None
    fps: float | None = None
    frames_taken: int | None = None
    frames_dropped: int | None = None
    unused: str | None = None

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls.model_validate_json(row.info or "")

    @property
    def fit(self) -> Fit:
        return Fit(self.scaled, self.bucket)

    def frame_numbers(self) -> list[int]:
        """The source's frames that lie nearest to the wanted times."""
        step, last = (self.source_fps or 1) / (self.fps or 1), (self.frames or 1) - 1
        return [min(last, int(at * step + 0.5)) for at in range(self.frames_taken or 1)]


def summarise(rows: Iterable[Row]) -> Summary:
    pictures, cropped, enlarged = Counter[Size](), dict[Size, float](), Counter[Size]()
    most_cropped, most_enlarged, much_cropped, dropped = (0.0, ""), (1.0, ""), 0, 0
    for row in rows:
        info = Info.of(row)
        share, scale = info.fit.cropped_share, info.scaled[1] / info.source_size[1]
        pictures[info.bucket] += 1
        cropped[info.bucket] = cropped.get(info.bucket, 0) + share
        enlarged[info.bucket] += scale > 1
        much_cropped += share > _MUCH_CROPPED
        most_cropped = max(most_cropped, (share, row.id), key=lambda pair: pair[0])
        most_enlarged = max(most_enlarged, (scale, row.id), key=lambda pair: pair[0])
        if "@" not in row.key:  # once for each clip
            dropped += info.frames_dropped or 0
    sizes = sorted(pictures, key=lambda size: (size[0] / size[1], size))
    buckets: list[dict[str, object]] = [
        {
            "bucket": list(size),
            "pictures": pictures[size],
            "cropped": round(cropped[size] / pictures[size], 4),
            "enlarged": enlarged[size],
        }
        for size in sizes
    ]
    mean = sum(cropped.values()) / max(1, pictures.total())
    sentences = [f"Cropping takes {mean:.1%} of a picture on average."]
    if much_cropped:
        sentences.append(
            f"It takes over {_MUCH_CROPPED:.0%} of {counted(much_cropped, 'pictures')}, "
            f"and {most_cropped[0]:.0%} of {most_cropped[1]!r}."
        )
    if enlarged.total():
        sentences.append(
            f"Enlarged: {counted(enlarged.total(), 'pictures')}, up to {most_enlarged[0]:.2f} "
            f"times ({most_enlarged[1]!r})."
        )
    if dropped:
        sentences.append(f"Dropped from the ends of videos: {counted(dropped, 'frames')}.")
    figures = {"cropped": round(mean, 4), "enlarged": enlarged.total(), "frames_dropped": dropped}
    table = [
        one | {"bucket": "{} x {}".format(*size), "cropped": f"{one['cropped']:.1%}"}
        for one, size in zip(buckets, sizes, strict=True)
    ]
    return Summary("buckets", table, sentences, figures | {"buckets": buckets})
