"""Aspect-ratio buckets, by the rules of two trainers. Every size is (width, height)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from tensorkiln.media.errors import UnreadableError

Size = tuple[int, int]
Rule = Literal["musubi", "kohya"]

STEPS: dict[Rule, int] = {"musubi": 16, "kohya": 64}
_KOHYA_LEAST_SIDE = 256


class Fit(NamedTuple):
    """A picture is scaled to cover its bucket, and the centre is kept."""

    scaled: Size
    bucket: Size

    @property
    def crop(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom, in the scaled picture."""
        left, top = ((whole - kept) // 2 for whole, kept in zip(*self, strict=True))
        return left, top, left + self.bucket[0], top + self.bucket[1]

    @property
    def cropped_share(self) -> float:
        return 1 - math.prod(self.bucket) / math.prod(self.scaled)


@dataclass(frozen=True)
class Buckets:
    rule: Rule
    area: int
    step: int
    upscale: bool = True
    min_side: int | None = None
    max_side: int | None = None

    @cached_property
    def sizes(self) -> list[Size]:
        side = math.isqrt(self.area)
        if self.rule == "musubi":
            widths = range(max(self.step, self._down(side // 2)), side + self.step, self.step)
            found = {(width, self._down(self.area // width)) for width in widths}
        else:
            least = self.min_side or max(self.step, self._down(min(_KOHYA_LEAST_SIDE, side // 2)))
            most = self.max_side or self._down(2 * side)
            widths = range(least, most + 1, self.step)
            found = {(width, min(most, self._down(self.area // width))) for width in widths}
            found = {size for size in found if size[1] >= least} | {(self._down(side),) * 2}
        return sorted({turned for size in found if all(size) for turned in (size, size[::-1])})

    def fit(self, size: Size) -> Fit:
        small = math.prod(size) <= self.area
        if not self.upscale and self.rule == "kohya":
            scaled = size if small else self._shrunk(size)
            return Fit(scaled, self._whole_steps(scaled))
        if not self.upscale and small:
            bucket = self._whole_steps(size)
        elif size in self.sizes:
            bucket = size
        else:
            bucket = min(self.sizes, key=lambda one: abs(one[0] / one[1] - size[0] / size[1]))
        scale = max(bucket[0] / size[0], bucket[1] / size[1])
        return Fit((_rounded(size[0] * scale), _rounded(size[1] * scale)), bucket)

    def _shrunk(self, size: Size) -> Size:
        """To the area, with that side in whole steps which keeps the shape better."""
        ratio = size[0] / size[1]
        exact = math.sqrt(self.area * ratio)
        width, height = self._whole_steps((_rounded(exact), _rounded(self.area / exact)))
        by_width, by_height = (width, _rounded(width / ratio)), (_rounded(height * ratio), height)

        def distortion(scaled: Size) -> float:
            across, down = map(self._down, scaled)
            return abs(across / down - ratio) if down else math.inf

        return min(by_height, by_width, key=distortion)

    def _whole_steps(self, size: Size) -> Size:
        if min(size) < self.step:
            raise UnreadableError(
                f"at {size[0]} x {size[1]} it is narrower than one bucket step of {self.step}, "
                "and --no-upscale forbids enlarging it"
            )
        return self._down(size[0]), self._down(size[1])

    def _down(self, side: int) -> int:
        return side - side % self.step


def _rounded(side: float) -> int:
    return int(side + 0.5)
