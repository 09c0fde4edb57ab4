"""The model's rules for how large a picture becomes and which frames of a clip are taken."""

import math

from pydantic import BaseModel, PositiveFloat, PositiveInt

Grid = tuple[int, int, int]
"""Patches along time, height and width."""

_PIXELS_PER_CLIP = 2 * 12_582_912


class Preprocessing(BaseModel, frozen=True, allow_inf_nan=False):
    """The defaults hold where neither `preprocessor_config.json` nor an option says otherwise."""

    image_mean: tuple[float, float, float]
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    min_pixels: PositiveInt = 4096
    max_pixels: PositiveInt = 1_310_720
    video_min_pixels: PositiveInt = 131_072
    video_max_pixels: PositiveInt | None = None
    """Of one frame. None shares a fixed budget among a clip's frames."""
    fps: PositiveFloat = 2.0
    max_frames: PositiveInt = 170
    patch_size: PositiveInt = 16
    temporal_patch_size: PositiveInt = 2
    merge_size: PositiveInt = 2

    def image_grid(self, height: int, width: int) -> Grid:
        return 1, *self._patches_along(height, width, self.min_pixels, self.max_pixels)

    def video_grid(self, height: int, width: int, frames_taken: int) -> Grid:
        least = self.video_min_pixels
        most = self.video_max_pixels or max(_PIXELS_PER_CLIP / frames_taken, int(least * 1.05))
        steps = math.ceil(frames_taken / self.temporal_patch_size)
        return steps, *self._patches_along(height, width, least, most)

    def frames_to_take(self, frame_count: int, frame_rate: float) -> int:
        wanted = math.floor(frame_count / frame_rate * min(self.fps, frame_rate) + 0.5)
        return max(1, min(self.max_frames, wanted))

    def tokens(self, grid: Grid) -> int:
        return math.prod(grid) // self.merge_size**2

    def _patches_along(self, height: int, width: int, least: int, most: float) -> tuple[int, int]:
        block = self.patch_size * self.merge_size
        blocks = [max(1, round(side / block)) for side in (height, width)]
        area = math.prod(blocks) * block**2
        if area > most:
            scale = math.sqrt(height * width / most)
            blocks = [max(1, math.floor(side / scale / block)) for side in (height, width)]
        elif area < least:
            scale = math.sqrt(least / (height * width))
            blocks = [math.ceil(side * scale / block) for side in (height, width)]
        return blocks[0] * self.merge_size, blocks[1] * self.merge_size
